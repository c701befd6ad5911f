"""Whether the fast profile may run: with its accepted settings, and if it passes its self-test."""

import hashlib
from collections.abc import Callable

import msgspec
import numpy as np

from bcsdk.bundle import Bundle, Manifest
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import Error
from bcsdk.inputs.batch import ImageReference
from bcsdk.runtime.early_exit.cascade import CascadeRunner
from bcsdk.types import Array

_MIN_PROBABILITY = 1e-3  # below this, a large change in the logarithm changes no label


def compute_model_hash(manifest: Manifest) -> str:
    """Hash everything that the result of the acceptance test depends on.

    Bundles store this hash, so any change to the encoded JSON disables their fast profile.
    """
    assert manifest.fast
    fast = msgspec.structs.replace(manifest.fast, model_hash="")
    files = [manifest.files.get(stage.files[0] if stage.files else "") for stage in manifest.stages]
    model = manifest.classes, manifest.malignant, manifest.inputs, manifest.stages, files
    encoded = msgspec.json.encode([model, manifest.decisions[fast.rule], fast])
    return hashlib.sha256(encoded).hexdigest()


def find_mismatch(
    manifest: Manifest, options: RuntimeOptions, rule: str | None, operating_point: str | None
) -> str | None:
    """Return how the settings or the model differ from those of the acceptance test, or None."""
    fast = manifest.fast
    assert fast
    if (
        manifest.resolve_rule(rule) != fast.rule
        or manifest.resolve_operating_point(rule, operating_point) != fast.operating_point
    ):
        return (
            f"fast passed its gate for the rule {fast.rule} and the operating point "
            f"{fast.operating_point} only; `bcsdk optimize` takes --rule and --operating-point"
        )
    if options.device != fast.device:
        return f"fast passed its gate on {fast.device} only; `bcsdk optimize` takes --device"
    if compute_model_hash(manifest) != fast.model_hash:
        return "the model has changed since fast passed its gate; run `bcsdk optimize` again"
    return None


def compute_log_odds(probabilities: Array, floor: float = _MIN_PROBABILITY) -> Array:
    """Return log probabilities minus their mean over the classes, which are the last axis."""
    logs = np.log(np.maximum(probabilities, floor, dtype=np.float64))
    return np.asarray(logs - logs.mean(axis=-1, keepdims=True))


def compute_self_test_estimates(
    manifest: Manifest, read_file: Callable[[str], bytes], runner: CascadeRunner
) -> list[Array]:
    """Return the (images, estimates, classes) log odds of the self-test images at each exit."""
    images = (ImageReference(read_file(file)) for file in manifest.self_test_images)
    estimates_by_exit = zip(*map(runner.compute_all_estimates, images), strict=True)
    return [compute_log_odds(np.stack(estimates)) for estimates in estimates_by_exit]


def find_self_test_failure(bundle: Bundle, runner: CascadeRunner) -> str | None:
    """Run the self-test of each of the runner's exits, and describe the first failure."""
    try:
        estimates = compute_self_test_estimates(bundle.manifest, bundle.read_file, runner)
    except Error as error:
        return f"fast fails its self-test on this device: {error}"
    if not estimates:
        return "fast has no self-test images"
    for number, (level, actual) in enumerate(zip(runner.levels, estimates, strict=True), 1):
        expected = level.early_exit.expected
        difference = (
            np.abs(actual.ravel() - expected).max() if actual.size == len(expected) else np.inf
        )
        if not difference <= level.early_exit.tolerance:
            return (
                f"fast fails its self-test on this device: at exit {number} the log odds are off "
                f"by {difference:.2g}; the tolerance is {level.early_exit.tolerance:.2g}"
            )
    return None
