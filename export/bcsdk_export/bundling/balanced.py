"""Measures the INT16 errors of a bundle's networks, and adds the balanced profile."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle import BalancedProfile, Manifest
from bcsdk.bundle.manifest import MAX_BALANCED_VALUES
from bcsdk.engines import native
from bcsdk.engines.base import (
    RuntimeOptions,
    Session,
    UnsupportedGraphError,
)
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.runtime.early_exit.balanced import BalancedRunner
from bcsdk.runtime.early_exit.margins import compute_log_odds_errors, compute_score_errors
from bcsdk.runtime.pipeline import ExactRunner, prepare_images
from bcsdk.stages import (
    BuildContext,
    FeatureOutlier,
    LinearEstimator,
    Network,
    Select,
    Stage,
    StageBuilder,
    StageFunction,
)
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.types import Array
from bcsdk_export.common.progress import logger
from bcsdk_export.common.threads import get_thread_limit

MAX_IMAGE_COUNT = 32
# A margin is the larger of these multiples of the measured errors.
_RMS_FACTOR = 6.0
_MAX_FACTOR = 2.0
_MIN_MARGIN = 0.003
# With fewer real images, the errors say less about those of other images. An accurate network's
# error on real images can be over 4 times that on synthetic ones, so the minimum also rises.
_MIN_IMAGE_COUNT = 16
_FEW_IMAGES_FACTOR = 1.5
_FEW_IMAGES_MIN_MARGIN = 0.03
_SATURATED_MARGIN = 0.1  # for a network that is certain of every image, and so hides its error
_MAX_MARGIN = 0.5  # a network with a larger one stays in FP32


def add_balanced_profile(
    manifest: Manifest, files: Mapping[str, bytes], real_cases: CaseBatch | None
) -> Manifest:
    """Return `manifest` with new margins, or without the profile if no network qualifies.

    The errors are measured on the self-test images, and on some images of `real_cases` if any.
    """
    manifest = replace(manifest, balanced=None)
    if not manifest.self_test_images:
        return manifest
    outputs = [name for decision in manifest.decisions.values() for name in decision.value_names]
    stages = select_stages(manifest.stages, outputs)
    if not (sessions := _open_int16_sessions(stages, files)):
        return manifest
    logger.info("Measuring the error of INT16")
    context = BuildContext(RuntimeOptions(get_thread_limit(), "onnxruntime"), files.__getitem__)
    build_fp32: StageBuilder = functools.cache(lambda stage: stage.build(context))

    def build_int16(stage: Stage) -> StageFunction:
        if isinstance(stage, Network) and (session := sessions.get(stage)):
            return stage.wrap_session(session.run, session.input_type, "cpu")
        return build_fp32(stage)

    fp32_graph, int16_graph = (StageGraph(stages, outputs, b) for b in (build_fp32, build_int16))

    def prepare_cases(images: Sequence[ImageReference]) -> list[StageValues]:
        batch = CaseBatch([None] * len(images), images=dict(enumerate(images)))
        return [
            *prepare_images(batch, manifest.inputs.image, {}, fp32_graph.prepare_image).values()
        ]

    images = [*real_cases.images.values()] if real_cases else []
    count = min(len(images), MAX_IMAGE_COUNT)
    real = prepare_cases([images[index * len(images) // count] for index in range(count)])
    synthetic = prepare_cases([ImageReference(files[name]) for name in manifest.self_test_images])
    expected, actual = (graph.run(None, real + synthetic) for graph in (fp32_graph, int16_graph))
    margins = {}
    for network in sessions:
        errors = _measure_errors(network, manifest, stages, actual, expected)
        network_margins = {name: compute_margin(e, len(real)) for name, e in errors.items()}
        if network_margins and all(margin <= _MAX_MARGIN for margin in network_margins.values()):
            margins[network.name] = network_margins
    if not margins:
        return manifest
    profile = BalancedProfile(margins=margins, image_count=len(real))
    if real:
        real_values = {name: value[: len(real)] for name, value in actual.items()}
        fraction = _measure_rechecks(replace(manifest, balanced=profile), build_fp32, real_values)
        profile = replace(profile, recheck_fraction=round(fraction, 3))
    return replace(manifest, balanced=profile)


def compute_margin(errors: Array, real_count: int) -> float:
    """Return the margin for `errors` by image, of which the first `real_count` are of real ones.

    An error of 0 is that of a saturated probability, and is not a measurement.
    """
    if not errors.any():
        return _SATURATED_MARGIN
    real_errors = errors[:real_count][errors[:real_count] != 0]
    has_enough = len(real_errors) >= _MIN_IMAGE_COUNT
    samples = real_errors if has_enough else errors[errors != 0]
    rms = np.sqrt(np.mean(np.square(samples)))
    margin = np.max([_RMS_FACTOR * rms, _MAX_FACTOR * errors.max(), _MIN_MARGIN])
    if not has_enough:
        margin = np.maximum(_FEW_IMAGES_FACTOR * margin, _FEW_IMAGES_MIN_MARGIN)
    return float(f"{margin:.3g}")


def _open_int16_sessions(
    stages: Sequence[Stage], files: Mapping[str, bytes]
) -> dict[Network, Session]:
    """Open the image networks that the native engine supports, the largest first."""
    options = RuntimeOptions(get_thread_limit(), "native", int16=True)
    per_case_values = {"image"}.union(*(stage.outputs for stage in stages if stage.per_case))
    networks = [s for s in stages if isinstance(s, Network) and s.inputs[0] in per_case_values]
    sessions: dict[Network, Session] = {}
    for network in sorted(networks, key=lambda stage: -len(files[stage.file])):
        try:
            session = native.open_session(files[network.file], options)
        except UnsupportedGraphError as error:
            logger.info("%s runs on ONNX Runtime, in FP32: %s", network.name, error)
            continue
        if len(session.shape) > 1 and len(sessions) < MAX_BALANCED_VALUES:
            sessions[network] = session
    return sessions


def _measure_errors(
    network: Network,
    manifest: Manifest,
    stages: Sequence[Stage],
    actual: StageValues,
    expected: StageValues,
) -> dict[str, Array]:
    """Return the errors of the first probabilities and outlier scores that `network` leads to.

    Return none if its features also reach a stage whose error may be a step, such as a forest.
    """
    decision_inputs = {name for d in manifest.decisions.values() for name in d.value_names}
    errors = {}
    pending_names = list(network.outputs)
    while pending_names:
        name = pending_names.pop()
        consumers = [stage for stage in stages if name in stage.inputs]
        if not consumers and name not in decision_inputs:
            continue
        if _is_probabilities(expected[name], len(manifest.classes)):
            errors[name] = compute_log_odds_errors(actual[name], expected[name])
            continue
        if name in decision_inputs:
            return {}
        for stage in consumers:
            if isinstance(stage, FeatureOutlier):
                errors[stage.name] = compute_score_errors(actual[stage.name], expected[stage.name])
            elif isinstance(stage, LinearEstimator | Select) and len(stage.inputs) == 1:
                pending_names += stage.outputs
            else:
                return {}
    return errors


def _is_probabilities(value: Array, class_count: int) -> bool:
    is_distribution = (value >= 0).all() and np.allclose(value.sum(axis=-1), 1, atol=1e-3)
    return value.shape[1:] == (class_count,) and bool(is_distribution)


def _measure_rechecks(manifest: Manifest, build_fp32: StageBuilder, values: StageValues) -> float:
    """Return the fraction of INT16 runs that the default decision repeats, given their `values`."""
    recheck_counts = []

    def build_counted(stage: Stage) -> StageFunction:
        function = build_fp32(stage)

        def run_counted(images: list[Array]) -> object:
            recheck_counts.append(len(images))
            return function(images)

        is_int16 = manifest.balanced and stage.name in manifest.balanced.margins
        return run_counted if is_int16 else function

    runner = BalancedRunner(ExactRunner(manifest, build_counted), build_fp32)
    rows = np.arange(len(next(iter(values.values()))))
    list(runner.recheck_cases(rows, values))
    return sum(recheck_counts) / (len(rows) * max(len(runner.margins.networks), 1))
