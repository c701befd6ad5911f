"""Checks a bundle against the trained model that it was converted from."""

import copy
import dataclasses
import functools
import hashlib
import pickle
from typing import Any

import numpy as np

from bcsdk.bundle.archive import Bundle
from bcsdk.engines.base import RuntimeOptions, list_available_engines
from bcsdk.errors import BundleError, log_warning
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.pipeline import ExactRunner, Pipeline, prepare_images
from bcsdk.runtime.self_test_cases import TOLERANCE
from bcsdk.stages import BuildContext, Stage, StageBuilder, StageFunction
from bcsdk.stages.graph import StageGraph
from bcsdk.types import Array
from bcsdk_export.bundling.builder import BundleBuilder
from bcsdk_export.common.threads import get_thread_limit

# A tree over a network's output is a step function, so rounding may flip a rare case.
MIN_AGREEMENT_FRACTION = 0.99
_IMAGE_BATCH_SIZE = 8
_ERROR_PREFIX = "no bundle was written: "


def check_parity(builder: BundleBuilder, bundle: Bundle, cases: CaseBatch) -> dict[str, float]:
    """Return, for each installed engine, the largest difference of any member on `cases`.

    Raises:
        BundleError: A difference exceeds the tolerance, or a case fails.
    """
    engines = list_available_engines()
    cases = _preprocess_cases(builder, cases)
    try:
        return _compare_engines(builder, bundle, cases, engines)
    except BundleError as error:
        has_external_graph = any(member.is_external_graph for member in builder.members.values())
        if "openvino" not in engines or not has_external_graph:
            raise
        cause = str(error).partition("\n")[0].removeprefix(_ERROR_PREFIX)
    # A graph that another tool wrote is not required to run on OpenVINO.
    engines.remove("openvino")
    max_differences = _compare_engines(builder, bundle, cases, engines)
    log_warning("do not run this bundle with --engine openvino (%s)", cause)
    return max_differences


def _preprocess_cases(builder: BundleBuilder, cases: CaseBatch) -> CaseBatch:
    """Decode and preprocess each image once: the result is the same for every rule and engine."""
    outputs = [name for decision in builder.decisions.values() for name in decision.value_names]
    graph = StageGraph(builder.stages, outputs, builder.build_reference)
    prepared = prepare_images(cases, builder.inputs.image, {}, graph.prepare_image)
    images = {row: cases.images[row].with_prepared(values) for row, values in prepared.items()}
    return dataclasses.replace(cases, images=cases.images | images)


def _compare_engines(
    builder: BundleBuilder, bundle: Bundle, cases: CaseBatch, engines: list[str]
) -> dict[str, float]:
    def create_stage_builder(engine: str) -> StageBuilder:
        context = BuildContext(RuntimeOptions(get_thread_limit(), engine), bundle.read_file)
        return _memoize_stages(lambda stage: stage.build(context))

    stage_builders = {engine: create_stage_builder(engine) for engine in engines}
    max_differences = dict.fromkeys(engines, 0.0)

    @_memoize_stages
    def build_checked_reference(stage: Stage) -> StageFunction:
        reference = builder.build_reference(stage)

        def run(*inputs: Any) -> Any:
            expected = reference(*inputs)
            for engine, build_stage in stage_builders.items():
                difference = _compute_difference(stage, build_stage(stage)(*inputs), expected)
                if not difference <= TOLERANCE:  # also true for NaN
                    raise _create_mismatch_error(engine, f"{stage.name} is off by {difference:.2g}")
                max_differences[engine] = max(max_differences[engine], difference)
            return expected

        return run if builder.get_member(stage) else reference

    def predict_probabilities(build_stage: StageBuilder, rule: str) -> Array:
        pipeline = Pipeline(ExactRunner(bundle.manifest, build_stage, rule))
        results = [pipeline.predict_batch(part) for part in cases.split_by_files(_IMAGE_BATCH_SIZE)]
        if errors := [message for batch in results for message in batch.errors.values()]:
            raise BundleError(f"{_ERROR_PREFIX}it fails on training data: {errors[0]}")
        return np.concatenate([batch.probabilities for batch in results])

    for rule in builder.decisions:
        expected = predict_probabilities(build_checked_reference, rule)
        for engine, build_stage in stage_builders.items():
            differences = np.abs(predict_probabilities(build_stage, rule) - expected).max(axis=1)
            if (fraction := np.mean(differences <= TOLERANCE)) < MIN_AGREEMENT_FRACTION:
                raise _create_mismatch_error(engine, f"only {fraction:.1%} of cases agree")
    return max_differences


def _memoize_stages(build_stage: StageBuilder) -> StageBuilder:
    """Build each stage once, and run a member once per input, however many rules use it."""

    @functools.cache
    def build_memoized(stage: Stage) -> StageFunction:
        function = build_stage(stage)
        outputs: dict[bytes, Any] = {}

        def run(*inputs: Any) -> Any:
            if (key := hashlib.sha256(pickle.dumps(inputs)).digest()) not in outputs:
                outputs[key] = copy.deepcopy(function(*inputs))  # an engine may reuse its buffers
            return outputs[key]

        return run if stage.files else function

    return build_memoized


def _compute_difference(stage: Stage, actual: Any, expected: Any) -> float:
    """Return the largest error, relative to the row's largest magnitude where that exceeds 1."""
    pairs = zip(actual, expected, strict=True) if len(stage.outputs) > 1 else [(actual, expected)]
    errors = [
        np.abs(output - reference) / np.abs(reference).max(axis=1, keepdims=True).clip(min=1)
        for output, reference in pairs
    ]
    return float(np.max([error.max() for error in errors]))


def _create_mismatch_error(engine: str, detail: str) -> BundleError:
    return BundleError(
        f"{_ERROR_PREFIX}it would differ from the trained model: on {engine}, {detail} "
        f"(the tolerance is {TOLERANCE:g})"
    )
