"""Conversion of a cascade plan to the stages and exits of a manifest."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle import EarlyExit, FastProfile, Manifest
from bcsdk.inputs.batch import ImageReference
from bcsdk.runtime.early_exit.downscaling import DownscaledDecoder
from bcsdk.runtime.early_exit.eligibility import compute_log_odds, compute_self_test_estimates
from bcsdk.stages import FeatureOutlier
from bcsdk.stages.graph import StageGraph
from bcsdk.types import Array
from bcsdk_export.bundling.outlier_detection import DetectorFitter
from bcsdk_export.optimization.regression import MemberEstimator
from bcsdk_export.optimization.sampling import ViewSamples
from bcsdk_export.optimization.search import CascadePlan, CascadeState
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher

_DECIMALS = 5
_MIN_TOLERANCE = 0.05  # in log odds: preprocessing can differ by one gray level between CPUs


def assemble_fast_profile(
    teacher: Teacher,
    plan: CascadePlan,
    estimator: MemberEstimator,
    views: ViewSamples,
    max_levels: Mapping[str, int],
) -> Manifest:
    """Return the teacher's manifest with a fast profile that has not yet passed the gate."""
    stages: dict[str, Any] = {stage.name: stage for stage in teacher.manifest.stages}
    names = [member.name for member in teacher.members]
    exits = []
    for number, point in enumerate(plan.exits, 1):
        estimated = [i for i, member in enumerate(teacher.members) if member not in point.state]
        estimator_stage = estimator.create_stage(point.state, estimated, f"exit{number}")
        outlier_stage = _select_outlier_stage(teacher, point.state, views, stages)
        for stage in (*(network.stage for network in point.state), estimator_stage, outlier_stage):
            stages.setdefault(stage.name, stage)
        errors = point.error_samples[:, estimated].reshape(len(point.error_samples), -1)
        executed = {network.member_index for network in point.state}
        exits.append(
            EarlyExit(
                estimates=dict(
                    zip([names[i] for i in estimated], estimator_stage.outputs, strict=True)
                ),
                skipped=tuple(names[i] for i in estimated if i not in executed),
                outlier_score=outlier_stage.name,
                error_samples=tuple(map(tuple, errors.round(_DECIMALS).tolist())),
            )
        )
    fast = FastProfile(
        rule=teacher.rule,
        operating_point=teacher.operating_point,
        exits=tuple(exits),
        student=[network.kind for network in plan.exits[0].state] == ["student"],
        downscale_levels=dict(max_levels),
        device="cuda" if teacher.options.device == "cuda" else "cpu",
    )
    return _add_self_test(teacher, replace(teacher.manifest, stages=(*stages.values(),), fast=fast))


def fit_outlier_stage(
    teacher: Teacher, network: CandidateNetwork, views: ViewSamples, name: str
) -> FeatureOutlier:
    """Fit outlier detection to the features of `network`, and add its file to `teacher.files`."""
    indices = views.original_indices
    # An approximation's stage is not in the teacher's manifest.
    stages = list(dict.fromkeys([*teacher.manifest.stages, network.stage]))
    feature_name = network.feature_output
    fitter = DetectorFitter(stages, feature_name, teacher.build_stage, teacher.cohort.image_set)
    stage, content, _ = fitter.fit_stage(
        views.rows[indices], views.values[feature_name][indices], name, f"fast/{name}.npy"
    )
    teacher.files[stage.file] = content
    return stage


def _select_outlier_stage(
    teacher: Teacher, state: CascadeState, views: ViewSamples, stages: Mapping[str, Any]
) -> FeatureOutlier:
    """Use the exact profile's outlier stage if its network has run. Otherwise fit a new one.

    The exact stage cannot score an approximation, whose rounding alone makes every case an outlier.
    One that an earlier exit added to `stages` is not fitted again.
    """
    feature_outputs = {network.feature_output for network in state}
    for stage in teacher.manifest.stages:
        if isinstance(stage, FeatureOutlier) and stage.inputs[0] in feature_outputs:
            return stage
    best = max(state, key=lambda network: views.score_outlier_detection(teacher, network))
    name = f"{best.name}_guard"
    return stages.get(name) or fit_outlier_stage(teacher, best, views, name)


def _add_self_test(teacher: Teacher, manifest: Manifest) -> Manifest:
    """Add the expected estimates for the self-test images, and a tolerance, to each exit.

    Another engine or CPU may deviate by the exit's largest error sample. An approximation may be
    less accurate on synthetic images than on real ones, so twice its error there is allowed too.
    """
    assert manifest.fast
    runner = teacher.create_cascade_runner(manifest)
    estimates = compute_self_test_estimates(manifest, teacher.files.__getitem__, runner)
    exact = _compute_exact_log_odds(teacher)
    exits = []
    for early_exit, log_odds in zip(manifest.fast.exits, estimates, strict=True):
        deviations = [
            2 * np.abs(log_odds[:, index] - exact[name]).max()
            for index, name in enumerate(early_exit.estimates)
            if name not in early_exit.skipped
        ]
        tolerance = float(max(np.abs(early_exit.error_samples).max(), _MIN_TOLERANCE, *deviations))
        expected = tuple(log_odds.ravel().round(_DECIMALS).tolist())
        exits.append(replace(early_exit, expected=expected, tolerance=round(tolerance, _DECIMALS)))
    return replace(manifest, fast=replace(manifest.fast, exits=tuple(exits)))


def _compute_exact_log_odds(teacher: Teacher) -> dict[str, Array]:
    """Return each member's log odds for the self-test images."""
    names = [member.name for member in teacher.members]
    spec = teacher.cohort.image_set.spec
    decoder = DownscaledDecoder(teacher.manifest.stages, names, teacher.build_stage, spec, {})
    prepared = [
        decoder.decode_and_prepare(ImageReference(teacher.files[file]))[0]
        for file in teacher.manifest.self_test_images
    ]
    values = StageGraph(teacher.manifest.stages, names, teacher.build_exact_stage).run(
        None, prepared
    )
    return {name: compute_log_odds(values[name]) for name in names}
