"""Comparison with the baselines on images, from the file to the probabilities."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from bcsdk.runtime.model import Model
from bcsdk_bench.baselines.backend import Backend
from bcsdk_bench.baselines.image_reader import read_pixels
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.baselines.pipeline import BaselineCase, BaselinePipeline
from bcsdk_bench.baselines.reference_backend import ReferenceBackend
from bcsdk_bench.measurement.timing import compute_max_difference, time_warm_calls
from bcsdk_bench.peers.candidates import CandidateSet
from bcsdk_bench.peers.model_files import restrict_to_inputs
from bcsdk_bench.peers.scores import PEER_TITLES, Candidate, Measure
from bcsdk_bench.scenarios.throughput import warm_up_workers
from bcsdk_bench.scenarios.workload import ImageCase, get_exit_number, get_row, vary_paths

type CasePair = tuple[ImageCase, BaselineCase]  # one case, as bcsdk and as a baseline take it
type ChunkPredictor = Callable[[Sequence[CasePair]], object]

_PILOT_CASE_COUNT = 4  # these check the outputs, and estimate the time per case
# A chunk is the cases that one candidate runs before the next candidate starts.
_MAX_CHUNK_SIZE = 32
_LATENCY_CHUNK_SECONDS = 0.25  # of all candidates together
_REFERENCE_BATCH_SIZE = 8  # typical of a data loader


class ImageComparison:
    """Scores latency, throughput and cold start on the same images at every thread count."""

    def __init__(self, candidates: CandidateSet) -> None:
        self._candidates = candidates
        self._target = target = candidates.target
        self._has_rows = any(
            to_baseline_case(target.model, case).rows is not None for case in target.workload.images
        )
        input_names = ["image", "table"] if self._has_rows else ["image"]
        self._spec = restrict_to_inputs(candidates.spec, input_names)
        self._is_readable = functools.cache(self._check_peers_can_read)
        self._int8_stages: frozenset[str] | None = None
        self._thread_count = 1
        self._sample: list[CasePair] = []
        self._cold_start_cases: dict[bool, CasePair] = {}  # by whether it misses the early exits

    def run(self, model: Model) -> None:
        """Add the scores at the thread count of `model`."""
        candidates = self._candidates
        self._thread_count = thread_count = model.options.threads
        if not (pilot := list(itertools.islice(self._iter_pairs(), _PILOT_CASE_COUNT))):
            return
        if not (backends := self._create_backends(pilot[0][1])):
            return
        pipelines = {peer: BaselinePipeline(self._spec, each) for peer, each in backends.items()}
        predictors: dict[Candidate, ChunkPredictor] = {
            Candidate.BCSDK: lambda pairs: [model.predict(case) for case, _ in pairs],
            **{peer: _create_sequential_predictor(each) for peer, each in pipelines.items()},
        }
        model.warm_up()
        for predict in predictors.values():  # the first call of an engine is slow
            predict(pilot[:1])
        start_time = time.perf_counter()
        expected = [list((model.predict(case).probabilities or {}).values()) for case, _ in pilot]
        differences = {
            peer: compute_max_difference(expected, [pipeline.predict(case)[0] for _, case in pilot])
            for peer, pipeline in pipelines.items()
        }
        case_seconds = (time.perf_counter() - start_time) / len(pilot)
        duration_seconds = candidates.settings.duration_fraction * self._target.duration_seconds
        call_count = duration_seconds / case_seconds
        if not self._sample:
            self._draw_sample(model, max(int(call_count), len(pilot)))
        round_count = max(round(call_count / len(self._sample)), 1)
        round_count = min(round_count, candidates.settings.max_round_count)
        chunk_size = min(math.ceil(_LATENCY_CHUNK_SECONDS / case_seconds), _MAX_CHUNK_SIZE)
        latencies = _time_predictors(predictors, self._sample, round_count, chunk_size)
        candidates.report.add_scores(Measure.LATENCY, thread_count, latencies, differences)
        self._measure_throughput(model, pipelines, round_count, latencies)
        backends.pop(Candidate.OPTIMIZED_INT8, None)
        for misses_exits, pair in self._cold_start_cases.items():
            candidates.measure_cold_starts(thread_count, self._spec, backends, *pair, misses_exits)

    def _measure_throughput(
        self,
        model: Model,
        pipelines: Mapping[Candidate, BaselinePipeline],
        round_count: int,
        latencies: Mapping[Candidate, float],
    ) -> None:
        thread_count = self._thread_count
        pairs = self._sample * math.ceil(2 * thread_count / len(self._sample))
        warm_up_workers(model, [case for case, _ in self._sample])
        with ThreadPoolExecutor(thread_count) as pool:
            predictors: dict[Candidate, ChunkPredictor] = {
                Candidate.BCSDK: lambda chunk: list(
                    model.predict_many(vary_paths(case for case, _ in chunk))
                )
            }
            for peer, pipeline in pipelines.items():
                predictors[peer] = self._create_bulk_predictor(peer, pipeline, pool)
                predictors[peer](pairs[:thread_count])
            durations = _time_predictors(predictors, pairs, round_count, _MAX_CHUNK_SIZE)
        # A peer is scored by its sequential loop if that is faster. On one thread, the optimized
        # baseline's two loops are the same.
        for peer in pipelines:
            if thread_count > 1 or peer is Candidate.REFERENCE:
                durations[peer] = min(durations[peer], latencies[peer])
        self._candidates.report.add_scores(Measure.THROUGHPUT, thread_count, durations)

    def _create_bulk_predictor(
        self, peer: Candidate, pipeline: BaselinePipeline, pool: ThreadPoolExecutor
    ) -> ChunkPredictor:
        """The optimized baseline runs one case per thread. The reference baseline runs batches."""
        if not isinstance(backend := pipeline.backend, OptimizedBackend):
            return lambda pairs: [
                predict_baseline_batch(pipeline, [case for _, case in batch])
                for batch in itertools.batched(pairs, _REFERENCE_BATCH_SIZE, strict=False)
            ]
        backend = replace(backend, concurrency=backend.thread_count)
        backend = self._candidates.tune_backend(self._spec, backend, self._sample[0][1])
        self._candidates.describe_backend(PEER_TITLES[peer], backend)
        shared = BaselinePipeline(self._spec, backend)
        return lambda pairs: list(pool.map(shared.predict, (case for _, case in pairs)))

    def _iter_pairs(self) -> Iterator[CasePair]:
        """Yield the cases that every candidate can run, checking each image on demand."""
        model = self._target.model
        workload = self._target.workload
        for case in itertools.chain(workload.images, workload.iter_extra_images(model)):
            baseline_case = to_baseline_case(model, case)
            # In a batch of the reference baseline, either all cases have a row or none does.
            has_row = baseline_case.rows is not None
            if has_row == self._has_rows and self._is_readable(case["image"]):
                yield case, baseline_case

    def _check_peers_can_read(self, path: str) -> bool:
        try:
            for backend_class in (ReferenceBackend, OptimizedBackend):
                read_pixels(backend_class(self._thread_count), path, (), self._spec.color)
        except Exception as error:  # each library raises its own exception types
            cause = str(error).partition("\n")[0]
            self._candidates.report.add_notes(f"Skipped {path}, which a peer cannot read: {cause}")
            return False
        return True

    def _draw_sample(self, model: Model, case_count: int) -> None:
        """Take the first cases of the seeded order, regardless of the exits that they take."""
        self._sample = list(itertools.islice(self._iter_pairs(), case_count))
        note = f"Latency and throughput are means over {len(self._sample)} images"
        misses_exits = [False]
        if model.profile == "fast":
            batches = (model.parser.parse_cases([case]) for case, _ in self._sample)
            misses_exits = [not get_exit_number(each) for each in model.predict_batches(batches)]
            note += f", of which {misses_exits.count(False)} took an early exit"
        self._cold_start_cases = {
            key: self._sample[misses_exits.index(key)] for key in sorted(set(misses_exits))
        }
        self._candidates.report.add_notes(f"{note}.")

    def _create_backends(self, case: BaselineCase) -> dict[Candidate, Backend]:
        candidates = self._candidates
        backends = candidates.create_backends(self._spec, self._thread_count, case)
        if "int8" in self._target.skipped_parts:
            candidates.report.add_notes("INT8 was not evaluated, because --skip includes int8.")
        elif candidates.report.profile == "exact":
            candidates.report.add_notes("INT8 was not evaluated: it cannot match FP32 to 1e-4.")
        elif isinstance(optimized := backends.get(Candidate.OPTIMIZED), OptimizedBackend):
            if self._int8_stages is None:
                self._int8_stages = self._select_int8_stages(optimized, case)
            if self._int8_stages:
                quantized = replace(optimized, int8_stages=self._int8_stages)
                backends = {Candidate.OPTIMIZED_INT8: quantized, **backends}
        for peer, backend in backends.items():
            candidates.describe_backend(PEER_TITLES[peer], backend)
        return backends

    def _select_int8_stages(self, backend: OptimizedBackend, case: BaselineCase) -> frozenset[str]:
        workload = self._target.workload
        case_count = len(workload.images) + len(workload.unchecked_images)
        predict = functools.partial(BaselinePipeline(self._spec, backend).predict, case)
        report = self._candidates.report

        def search_stages() -> tuple[frozenset[str], list[str]]:
            from bcsdk_bench.peers import int8  # slow to import

            case_seconds = time_warm_calls({"": predict}, 1)[""]
            is_slow = int8.MAX_CASE_COUNT * case_seconds > self._target.duration_seconds
            cases = (baseline_case for _, baseline_case in self._iter_pairs())
            count = min(case_count, int8.MIN_CASE_COUNT) if is_slow else case_count
            note_count = len(report.notes)
            stages = int8.select_int8_stages(self._candidates, self._spec, backend, cases, count)
            return stages, report.notes[note_count:]

        key = report.profile, [stage.name for stage in self._spec.stages], case.path, case_count
        stages, notes = self._candidates.cache.get_or_compute(
            "int8", key, tuple[frozenset[str], list[str]], search_stages
        )
        report.add_notes(*notes)
        return stages


def _time_predictors(
    predictors: Mapping[Candidate, ChunkPredictor],
    pairs: Sequence[CasePair],
    round_count: int,
    chunk_size: int,
) -> dict[Candidate, float]:
    """Return the mean seconds per case. Candidates alternate by chunk, to share changes in load."""
    durations = dict.fromkeys(predictors, 0.0)
    chunk_count = math.ceil(len(pairs) / chunk_size)
    for chunk in (pairs[start::chunk_count] for start in range(chunk_count)):
        calls = {key: functools.partial(predict, chunk) for key, predict in predictors.items()}
        for key, seconds in time_warm_calls(calls, round_count).items():
            durations[key] += seconds / len(pairs)
    return durations


def to_baseline_case(model: Model, case: ImageCase) -> BaselineCase:
    """Convert a case from the form that bcsdk takes."""
    batch = model.parser.parse_cases([case])
    rows = None if get_row(batch, 0) is None else batch.table
    box = batch.images[0].box
    if box and (spec := model.manifest.inputs.image):
        box = spec.pad_box(box, sys.maxsize, sys.maxsize)  # slicing clips it to the image
    return BaselineCase(case["image"], box or (), rows)


def _create_sequential_predictor(pipeline: BaselinePipeline) -> ChunkPredictor:
    return lambda pairs: [pipeline.predict(case) for _, case in pairs]


def predict_baseline_batch(pipeline: BaselinePipeline, cases: Sequence[BaselineCase]) -> object:
    """Predict `cases` as one batch. Either all of them have a row, or none does."""
    rows = [case.rows for case in cases if case.rows is not None]
    return pipeline.predict_batch(cases, np.concatenate(rows) if rows else None)
