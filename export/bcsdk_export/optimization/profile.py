"""The steps that add a fast profile: approximation, screening, search and the acceptance test."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle.manifest import Manifest
from bcsdk.engines.base import IMAGE_BATCH_SIZES
from bcsdk.errors import InputError, UsageError
from bcsdk.reporting.text import align_columns
from bcsdk.runtime.early_exit.eligibility import compute_log_odds, compute_model_hash
from bcsdk.runtime.pipeline import Pipeline
from bcsdk_export.bundling.writer import FAST_NOTE_PREFIX
from bcsdk_export.common.progress import logger
from bcsdk_export.optimization.acceptance import (
    MIN_CASE_COUNT,
    ProfilePredictions,
    compare_profiles,
)
from bcsdk_export.optimization.assembly import assemble_fast_profile
from bcsdk_export.optimization.quantization.float16 import convert_to_float16
from bcsdk_export.optimization.quantization.int8 import quantize_graph
from bcsdk_export.optimization.sampling import (
    DOWNSCALED_DECODE,
    FULL_DECODE,
    SamplingOptions,
    ViewSampler,
    ViewSamples,
)
from bcsdk_export.optimization.search import CascadePlan, CascadeSearch
from bcsdk_export.optimization.student import create_student
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher

_MAX_DOWNSCALE_LEVELS = {"jpeg": 3, "jpeg2000": 5}
_CALIBRATION_IMAGE_COUNT = 48
_SCREENING_VIEW_COUNT = 24
# An approximation passes the screening if it meets these three limits.
_MAX_TIME_FRACTION = 0.9  # of its member's time
_MIN_SAVING_FRACTION = 0.01  # of the exact profile's time
_MAX_RELATIVE_ERROR = 0.5  # of the standard deviation of its member's log odds
_MIN_DECODE_SAVING_FRACTION = 0.1  # of the exact profile's time, for downscaling to be searched


class OptimizationResult(NamedTuple):
    """A manifest, which has a fast profile only if one passed the gate, and the explanation."""

    manifest: Manifest
    summary: str


def add_fast_profile(
    teacher: Teacher, student_backbone: str | None, options: SamplingOptions, output_path: str
) -> OptimizationResult:
    """Write the teacher's bundle to `output_path`, with a fast profile if one passes the gate."""
    if (count := len(teacher.cohort.test)) < MIN_CASE_COUNT:
        raise InputError(
            f"the gate needs at least {MIN_CASE_COUNT} images of patients that the bundle was not "
            f"trained on, but the data has {count}; add more, with or without labels"
        )
    if not teacher.manifest.self_test_images:
        raise UsageError("the bundle has no self-test images, so no device could verify fast")
    if manifest := search_fast_profile(teacher, student_backbone, options):
        result = _run_acceptance_test(teacher, manifest, options.seed)
    else:
        summary = "No cascade is both faster than exact and accurate enough, so no gate was run."
        result = OptimizationResult(teacher.manifest, summary)
    teacher.save_bundle(result.manifest, output_path)
    return result


def search_fast_profile(
    teacher: Teacher, student_backbone: str | None, options: SamplingOptions
) -> Manifest | None:
    """Find the fastest profile that agrees with the exact one on the development images."""
    logger.info("Creating approximations of the networks")
    approximations = _create_approximations(teacher, student_backbone)
    screening = ViewSampler(teacher, approximations, _MAX_DOWNSCALE_LEVELS).collect_views(
        dataclasses.replace(options, cpu_seconds=0, max_view_count=_SCREENING_VIEW_COUNT)
    )
    seconds = screening.seconds
    exact_seconds = screening.get_exact_seconds(teacher)
    approximations = _screen_approximations(teacher, approximations, screening)
    searches: list[tuple[Mapping[str, int], list[CandidateNetwork]]] = [({}, approximations)]
    decode_saving = seconds[FULL_DECODE] - seconds.get(DOWNSCALED_DECODE, exact_seconds)
    if decode_saving >= _MIN_DECODE_SAVING_FRACTION * exact_seconds:
        copies = [teacher.create_approximation(member, "fp32") for member in teacher.members]
        searches.append((_MAX_DOWNSCALE_LEVELS, [*approximations, *copies]))

    options = dataclasses.replace(options, cpu_seconds=options.cpu_seconds / len(searches))
    best_manifest = None
    best_seconds = np.inf
    for max_levels, networks in searches:
        views = ViewSampler(teacher, networks, max_levels).collect_views(options)
        logger.info(
            "Searching %d views of %d development images%s",
            len(views.rows),
            len(views.original_indices),
            ", with downscaled decoding" if max_levels else "",
        )
        search = CascadeSearch(teacher, networks, views)
        if plan := search.run():
            logger.info(_format_plan(plan))
            if plan.seconds < best_seconds:
                best_seconds = plan.seconds
                best_manifest = assemble_fast_profile(
                    teacher, plan, search.estimator, views, max_levels
                )
    return best_manifest


def _create_approximations(
    teacher: Teacher, student_backbone: str | None
) -> list[CandidateNetwork]:
    is_gpu = teacher.options.device == "cuda"
    sampler = ViewSampler(teacher, [], {})
    networks = [create_student(teacher, student_backbone, is_gpu)] if student_backbone else []
    for member in teacher.members:
        graph = teacher.files[member.stage.file]
        if is_gpu:
            networks.append(
                teacher.create_approximation(member, "float16", convert_to_float16(graph))
            )
            continue
        inputs = sampler.sample_inputs(member, _CALIBRATION_IMAGE_COUNT)
        inputs = inputs[:: max(len(inputs) // _CALIBRATION_IMAGE_COUNT, 1)]  # subsample the tiles
        for kind in ("int8", "mixed"):
            quantized = quantize_graph(graph, inputs, mixed_precision=kind == "mixed")
            networks.append(teacher.create_approximation(member, kind, quantized))
        if teacher.options.get_bfloat16_options():
            networks.append(teacher.create_approximation(member, "bfloat16"))
    return networks


def _screen_approximations(
    teacher: Teacher, networks: list[CandidateNetwork], views: ViewSamples
) -> list[CandidateNetwork]:
    """Keep the `networks` that are fast and accurate enough to search, and log a table of all."""
    accepted = []
    rows = [(m.name, f"{1000 * views.seconds[m.name]:.1f}", "-", "") for m in teacher.members]
    for network in networks:
        max_seconds = views.get_exact_seconds(teacher) / 2  # for the student
        error = 0.0
        if network.member_index is not None:
            member = teacher.members[network.member_index]
            actual, expected = (compute_log_odds(views.values[n.name]) for n in (network, member))
            error = np.sqrt((actual - expected).var(0).sum() / (expected.var(0).sum() + 1e-12))
            max_seconds = min(
                _MAX_TIME_FRACTION * views.seconds[member.name],
                views.seconds[member.name]
                - _MIN_SAVING_FRACTION * views.get_exact_seconds(teacher),
            )
        seconds = views.seconds[network.name]
        rejection = "" if error <= _MAX_RELATIVE_ERROR else "inaccurate"
        if not (rejection := "too slow" if seconds > max_seconds else rejection):
            accepted.append(network)
        error_text = "-" if network.kind == "student" else f"{error:.2f}"
        rows.append((network.name, f"{1000 * seconds:.1f}", error_text, rejection))
    logger.info(align_columns([("network", "ms", "error", ""), *rows], "  "))
    return accepted


def _format_plan(plan: CascadePlan) -> str:
    rows = [
        (
            f"exit {number}",
            f"{point.view_fraction:.0%}",
            f"after {', '.join(n.name for n in point.state)}",
        )
        for number, point in enumerate(plan.exits, 1)
    ]
    return (
        f"{align_columns(rows, '  ')}\n  {1000 * plan.seconds:.1f} ms per image, against "
        f"{1000 * plan.exact_seconds:.1f} ms for exact; {plan.change_rate:.2%} of labels change"
    )


def _run_acceptance_test(teacher: Teacher, manifest: Manifest, seed: int) -> OptimizationResult:
    """Run the gate on the test set. Keep only the exits and downscale levels that it exercised."""
    cohort = teacher.cohort
    fast = manifest.fast
    assert fast
    logger.info("Running the gate on %d reserved images", len(cohort.test))
    batch_size = IMAGE_BATCH_SIZES[teacher.options.device]
    batches = list(cohort.get_cases(cohort.test, seed).split_by_files(batch_size))
    exact = Pipeline(teacher.create_exact_runner(manifest))
    runner = teacher.create_cascade_runner(manifest)
    results = list(map(Pipeline(runner).predict_batch, batches))
    test = compare_profiles(
        ProfilePredictions.from_results(map(exact.predict_batch, batches)),
        ProfilePredictions.from_results(results),
        cohort.image_set.truth.labels[cohort.test],
        np.isin(manifest.classes, manifest.malignant),
    )
    exit_indices = np.concatenate([r.exit_indices for r in results if r.exit_indices is not None])
    exit_counts = [int((exit_indices == index).sum()) for index in range(len(fast.exits))]
    summary = (
        f"{test.format_summary()}. Early exits took {' + '.join(map(str, exit_counts))} of them."
    )
    if failures := test.failures + ([] if any(exit_counts) else ["no image took an exit"]):
        summary = f"The gate failed, because {' and '.join(failures)}: {summary}"
        return OptimizationResult(teacher.manifest, summary)

    max_levels: dict[str, int] = {}
    for row in cohort.test[~np.isnan(exit_indices)] if fast.downscale_levels else ():
        image = runner.decoder.decode_and_prepare(cohort.image_set.images[row])[1]
        if image.downscale_levels > max_levels.get(image.codec, 0):
            max_levels[image.codec] = image.downscale_levels
    exits = tuple(replace(e, disabled=not n) for e, n in zip(fast.exits, exit_counts, strict=True))
    fast = replace(fast, exits=exits, downscale_levels=max_levels, agreement_bound=test.bound)
    note = f"{FAST_NOTE_PREFIX} passed its gate with {summary} It runs only on request."
    training = manifest.card.training | {"gate": dataclasses.asdict(test) | {"exits": exit_counts}}
    card = replace(manifest.card, notes=(*manifest.card.notes, note), training=training)
    manifest = replace(manifest, card=card, fast=fast)
    # The hash covers the checksums of the files, which only a written bundle lists.
    with teacher.create_bundle(manifest) as bundle:
        fast = replace(fast, model_hash=compute_model_hash(bundle.manifest))
    return OptimizationResult(replace(manifest, fast=fast), note)
