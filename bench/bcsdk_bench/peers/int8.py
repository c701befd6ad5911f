"""INT8 in the optimized baseline, where it is faster and keeps the profile's promise."""

import contextlib
import io
import itertools
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.early_exit.margins import MAX_PROBABILITY_ERROR
from bcsdk_bench.baselines.backend import Array, StageSpec
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.baselines.pipeline import BaselineCase, BaselinePipeline, PipelineSpec, StageValues
from bcsdk_bench.baselines.stages import STAGE_BUILDERS, to_batch
from bcsdk_bench.measurement.affinity import pin_threads
from bcsdk_bench.measurement.timing import time_calls
from bcsdk_bench.peers.backend_selection import SELECTION_SECONDS
from bcsdk_bench.peers.candidates import CandidateSet
from bcsdk_export.data.cohort import UNLABELED
from bcsdk_export.optimization.acceptance import ProfilePredictions, compare_profiles

CALIBRATION_CASE_COUNT = 16
# To show 95% agreement, the test needs 59 cases if all agree, and 93 if one differs.
MIN_CASE_COUNT = CALIBRATION_CASE_COUNT + 59
MAX_CASE_COUNT = CALIBRATION_CASE_COUNT + 93


class CaseDecision(NamedTuple):
    """What the acceptance test compares for one case."""

    label: int
    malignant_probability: float
    needs_review: bool


def select_int8_stages(
    candidates: CandidateSet,
    spec: PipelineSpec,
    backend: OptimizedBackend,
    cases: Iterator[BaselineCase],
    case_count: int,
) -> frozenset[str]:
    """Return the names of the stages to run in INT8, and add notes on the search to the report.

    Against the balanced profile, INT8 must keep its promise. Otherwise it must pass the fast
    profile's acceptance test. `cases` yields up to `case_count` cases, and is consumed only
    while the test can still pass.
    """
    report = candidates.report
    if case_count < MIN_CASE_COUNT:
        report.add_notes(
            f"INT8 was not evaluated: calibration and the acceptance test require at least "
            f"{MIN_CASE_COUNT} images; got {case_count}."
        )
        return frozenset()
    fp32_pipeline = BaselinePipeline(spec, backend)
    calibration_cases = itertools.islice(cases, CALIBRATION_CASE_COUNT)
    calibration = [_prepare_case(fp32_pipeline, case) for case in calibration_cases]
    saved_seconds = {}
    for stage in spec.stages:
        if stage.kind == "network" and to_batch(calibration[0].get(stage.inputs[0], ())).ndim > 2:
            fp32_seconds, int8_seconds = _quantize_and_time(stage, backend, calibration)
            speedup = fp32_seconds / int8_seconds
            report.add_notes(f"INT8 runs {stage.name} at {speedup:.2f}x its speed in FP32.")
            if speedup >= candidates.settings.min_int8_speedup:
                saved_seconds[stage.name] = fp32_seconds - int8_seconds
    int8_pipeline = BaselinePipeline(spec, replace(backend, int8_stages=frozenset(saved_seconds)))
    subsets = [
        names
        for size in range(1, len(saved_seconds) + 1)
        for names in itertools.combinations(saved_seconds, size)
    ]
    subsets.sort(key=lambda names: -sum(saved_seconds[name] for name in names))
    policy = candidates.source_model.policy
    is_malignant = policy.sum_malignant_classes(np.eye(len(candidates.source_model.classes))) > 0
    test_count = min(case_count, MAX_CASE_COUNT) - CALIBRATION_CASE_COUNT
    test_cases = (_TestCase(fp32_pipeline, case) for case in itertools.islice(cases, test_count))
    is_balanced = report.profile == "balanced"
    test_name = "the balanced profile's promise" if is_balanced else "the acceptance test"

    def find_failure(pairs: Sequence[Sequence[CaseDecision]], remaining_count: int) -> str | None:
        if is_balanced:
            return find_broken_promise(*pairs[-1])
        return find_acceptance_failure(pairs, is_malignant, remaining_count)

    for names, subset_cases in zip(subsets, itertools.tee(test_cases, len(subsets)), strict=True):
        pairs = []
        for case in subset_cases:
            outputs = case.fp32_values, case.compute_mixed_values(int8_pipeline, names)
            pairs.append([_classify_case(values, policy) for values in outputs])
            if failure := find_failure(pairs, test_count - len(pairs)):
                break
        else:
            failure = find_failure(pairs, 0)
        outcome = f"fails {test_name}: {failure}" if failure else f"passes {test_name}"
        report.add_notes(f"INT8 for {', '.join(names)}, after {len(pairs)} images, {outcome}.")
        if not failure:
            return frozenset(names)
    return frozenset()


def find_broken_promise(fp32: CaseDecision, int8: CaseDecision) -> str | None:
    """Return how INT8 changes a case more than the balanced profile may, or None."""
    if (int8.label, int8.needs_review) != (fp32.label, fp32.needs_review):
        return "a label or review flag changed"
    change = abs(int8.malignant_probability - fp32.malignant_probability)
    return f"a probability changed by {change:.2g}" if change > MAX_PROBABILITY_ERROR else None


def find_acceptance_failure(
    pairs: Sequence[Sequence[CaseDecision]], is_malignant: Array, remaining_count: int = 0
) -> str | None:
    """Return why (FP32, INT8) decisions fail, even if `remaining_count` ideal cases follow."""
    ideal_pairs = [((0, 0.0, True), (0, 0.0, False))] * remaining_count
    fp32, int8 = (
        ProfilePredictions(*map(np.array, zip(*decisions, strict=True)))
        for decisions in zip(*pairs, *ideal_pairs, strict=True)
    )
    test = compare_profiles(fp32, int8, np.full(len(fp32.labels), UNLABELED), is_malignant)
    # The AUC is known only after the last case.
    return "; ".join((replace(test, auc_change=0) if remaining_count else test).failures) or None


def _prepare_case(pipeline: BaselinePipeline, case: BaselineCase) -> StageValues:
    """Keep only the batch stages' inputs: a hundred full mammograms would exhaust the memory."""
    names = {name for stage in pipeline.spec.stages if not stage.per_case for name in stage.inputs}
    values = pipeline.prepare_cases([case], case.rows)
    return {name: value for name, value in values.items() if name in names}


class _TestCase:
    """The FP32 values of one case, with a cache of each network's INT8 outputs for all subsets."""

    def __init__(self, pipeline: BaselinePipeline, case: BaselineCase) -> None:
        self._pipeline = pipeline
        self.fp32_values = pipeline.run_batch_stages(_prepare_case(pipeline, case))
        self._int8_values: dict[str, StageValues] = {}

    def compute_mixed_values(
        self, int8_pipeline: BaselinePipeline, int8_stages: Sequence[str]
    ) -> StageValues:
        """Return the values with `int8_stages` in INT8, and the other stages in FP32."""
        stale_names: set[str] = set()
        int8_outputs: StageValues = {}
        for stage in self._pipeline.spec.stages:
            if stage.name in int8_stages:
                if stage.name not in self._int8_values:
                    inputs = self._copy_values_except(stage.outputs)
                    self._int8_values[stage.name] = int8_pipeline.run_batch_stages(inputs)
                int8_outputs |= {
                    name: self._int8_values[stage.name][name] for name in stage.outputs
                }
            if stage.name in int8_stages or not stale_names.isdisjoint(stage.inputs):
                stale_names.update(stage.outputs)
        return self._pipeline.run_batch_stages(self._copy_values_except(stale_names) | int8_outputs)

    def _copy_values_except(self, names: Collection[str]) -> StageValues:
        return {name: value for name, value in self.fp32_values.items() if name not in names}


def _classify_case(values: StageValues, policy: DecisionPolicy) -> CaseDecision:
    names = values.keys() & policy.decision.value_names
    case = policy.classify_values({name: np.reshape(values[name], (1, -1)) for name in names})
    return CaseDecision(case.labels.item(), case.malignant_probabilities.item(), case.review.item())


def _quantize_and_time(
    stage: StageSpec, backend: OptimizedBackend, calibration: Sequence[StageValues]
) -> list[float]:
    """Write the stage's INT8 model, and return its seconds per case in FP32 and in INT8."""
    if not os.path.exists(f"{stage.path_stem}.int8.xml"):
        with pin_threads(backend.thread_count):  # on exit, this reverts the pinning by NNCF
            _quantize_network(stage, calibration)
    backends = backend, replace(backend, int8_stages=frozenset([stage.name]))
    sample = calibration[0][stage.inputs[0]]
    calls = (partial(STAGE_BUILDERS[stage.kind](stage, each), sample) for each in backends)
    return list(time_calls(dict(enumerate(calls)), SELECTION_SECONDS).values())


def _quantize_network(stage: StageSpec, calibration: Sequence[StageValues]) -> None:
    """Use NNCF: ONNX Runtime's quantizer is no faster, and its DenseNet crashes OpenVINO."""
    images = [values[stage.inputs[0]][0] for values in calibration]
    if stage.tiled:
        images = [tiles[index % len(tiles)] for index, tiles in enumerate(images)]
    logging.disable(logging.WARNING)  # NNCF warns about CUDA and the sample size
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # NNCF prints progress bars
            import nncf
            import openvino as ov

            dataset = nncf.Dataset([to_batch([image]) for image in images])
            graph = ov.Core().read_model(f"{stage.path_stem}.onnx")
            quantized = nncf.quantize(graph, dataset, subset_size=len(images))
        ov.save_model(quantized, f"{stage.path_stem}.int8.xml", compress_to_fp16=False)
    finally:
        logging.disable(logging.NOTSET)
