"""Measuring the margins of the balanced profile."""

import numpy as np
import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.bundle import Bundle
from bcsdk.runtime.early_exit.margins import compute_log_odds_errors
from bcsdk.stages import Join
from bcsdk_export.bundling.balanced import add_balanced_profile, compute_margin
from support.bundle_edits import rewrite_bundle
from support.cli import run_cli


def measure_profile(path, edit_manifest=lambda manifest: manifest):
    with Bundle(path) as bundle:
        files = {name: bundle.read_file(name) for name in bundle.manifest.files}
    return add_balanced_profile(edit_manifest(bundle.manifest), files, None).balanced


@pytest.mark.parametrize("has_real_images", [True, False])
def test_margins_cover_errors_of_other_images(
    balanced_bundle, held_out_images, tmp_path, has_real_images
):
    path = balanced_bundle
    if not has_real_images:
        balanced = measure_profile(path)
        path = rewrite_bundle(path, tmp_path / "b.bcsdk", lambda m: replace(m, balanced=balanced))
    runner = bcsdk.load(path, profile="balanced").executor.balanced_runner
    assert (runner.manifest.balanced.image_count > 0) == has_real_images
    images = [runner.graph.prepare_image(bcsdk.images.read_image(p)) for p in held_out_images]
    actual, expected = (r.graph.run(None, images) for r in (runner, runner.exact_runner))
    assert runner.margins.probabilities.keys() == {"light", "heavy"}
    for name, margin in runner.margins.probabilities.items():
        assert 0 < compute_log_odds_errors(actual[name], expected[name]).max() < margin


def test_network_whose_features_reach_another_stage_stays_in_fp32(exact_bundle):
    def read_features(manifest):
        resize, light, *stages = manifest.stages
        join = Join(inputs=("features",), outputs=("joined",))
        decision = replace(manifest.get_decision(), flags={"joined": "reason"})
        stages = resize, replace(light, outputs=("light", "features")), *stages, join
        return replace(manifest, stages=stages, decisions={"sum": decision})

    assert measure_profile(exact_bundle, read_features).margins.keys() == {"heavy"}


def test_margin_is_wider_with_less_evidence():
    errors = np.full(20, 0.004)
    assert compute_margin(errors, 16) == pytest.approx(0.024)
    assert compute_margin(errors, 15) == pytest.approx(0.036)
    assert compute_margin(errors / 10, 0) == pytest.approx(0.03)
    assert compute_margin(np.append(errors, 0.03), 16) == pytest.approx(0.06)
    assert compute_margin(0 * errors, 16) == 0.1
    assert np.isnan(compute_margin(np.append(errors, np.nan), 16))


def test_optimize_adds_profile_and_keeps_fast(fast_bundle, ensemble_data, tmp_path):
    path = rewrite_bundle(fast_bundle, tmp_path / "old.bcsdk", lambda m: replace(m, balanced=None))
    argv = "optimize", path, ensemble_data, "-o", path, "--profile", "balanced"
    completed = run_cli(*argv, in_process=True)
    assert completed.returncode == 0
    assert "with a balanced profile" in completed.stdout
    for profile in ("balanced", "fast"):
        assert bcsdk.load(path, profile=profile).profile == profile
