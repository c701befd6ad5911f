"""What the image and row comparisons share: the available baselines, and their cold starts."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from bcsdk.runtime.model import Model
from bcsdk_bench.baselines.backend import Backend
from bcsdk_bench.baselines.engines import NETWORK_LOADERS
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend
from bcsdk_bench.baselines.pipeline import BaselineCase, PipelineSpec
from bcsdk_bench.baselines.reference_backend import ReferenceBackend
from bcsdk_bench.measurement.process import ProcessMeasurement, measure_processes
from bcsdk_bench.measurement.timing import ROUND_COUNT
from bcsdk_bench.peers.backend_selection import select_implementations
from bcsdk_bench.peers.cache import PeerCache
from bcsdk_bench.peers.scores import Candidate, Measure, PeerReport
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.scenarios.workload import Case
from bcsdk_export.converters.members import Member

_MAX_COLD_START_SECONDS = 2.5  # the time budget of each candidate
# The key of a second optimized baseline, which may run slower but start faster or be smaller.
_ONLY_ONNXRUNTIME = "only ONNX Runtime"
_IMPLEMENTATION_TITLES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "mnn": "MNN",
    "native": "its training library",
    "numpy": "torchstain with NumPy",
    "torch": "torchstain with PyTorch",
}

type MemberLoader = Callable[[], Mapping[str, Member]]  # returns the trained models by file name
type _CommandKey = Candidate | str


@dataclass(frozen=True)
class ComparisonSettings:
    """The time budgets and thresholds of a comparison, and its process timer."""

    duration_fraction: float = 0.2  # of the target's duration, per image measure and thread count
    max_round_count: int = ROUND_COUNT
    min_int8_speedup: float = 1.05
    measure_processes: Callable[
        [Mapping[_CommandKey, Sequence[str]], float], dict[_CommandKey, ProcessMeasurement]
    ] = measure_processes


@dataclass(frozen=True)
class CandidateSet:
    """A benchmark target, the model that its baselines run, and the report of their comparison."""

    target: BenchmarkTarget
    source_model: Model  # the target's own model, or its teacher
    spec: PipelineSpec
    load_members: MemberLoader
    report: PeerReport
    settings: ComparisonSettings
    cache: PeerCache

    def tune_backend(
        self, spec: PipelineSpec, backend: OptimizedBackend, case: BaselineCase
    ) -> OptimizedBackend:
        """Return `backend` with the implementations that are fastest on the threads of one case."""
        key = (
            [stage.name for stage in spec.stages],
            backend.thread_count // backend.concurrency,
            None if case.rows is None else len(case.rows),
        )
        fp32_backend = replace(backend, int8_stages=frozenset())
        select = functools.partial(select_implementations, spec, fp32_backend, case)
        implementations = self.cache.get_or_compute("engines", key, dict[str, str], select)
        return replace(backend, implementations=implementations)

    def create_backends(
        self, spec: PipelineSpec, thread_count: int, case: BaselineCase
    ) -> dict[Candidate, Backend]:
        """Return the backends that can run `spec`, tuned on `case`.

        The reference backend is last, so that its spinning idle threads slow bcsdk and not a peer.
        """
        backends: dict[Candidate, Backend] = {}
        # A bundle's networks are ONNX graphs, but only bcsdk can read its forests.
        kinds_without_model = {stage.kind for stage in spec.stages if not stage.library}
        if "forest" not in kinds_without_model:
            backend = self.tune_backend(spec, OptimizedBackend(thread_count), case)
            backends[Candidate.OPTIMIZED] = backend
        if "paper" in self.target.skipped_parts and backends:
            return backends
        if kinds_without_model.isdisjoint({"forest", "network"}):
            backends[Candidate.REFERENCE] = ReferenceBackend(thread_count)
        else:
            self.report.add_notes(
                "A trained model of this bundle is not in the cache, so the reference baseline "
                "cannot run; if it is a forest, no peer can. `bcsdk train` caches the trained "
                "models of each user's most recent bundles."
            )
        return backends

    def describe_backend(self, title: str, backend: Backend | None) -> None:
        """Add a note that lists the implementations of an optimized backend."""
        if isinstance(backend, OptimizedBackend):
            choices = ", ".join(
                f"{name} on OpenVINO in INT8"
                if name in backend.int8_stages
                else f"{name} on {_IMPLEMENTATION_TITLES[implementation]}"
                for name, implementation in backend.implementations.items()
            )
            threads = f"threads {backend.thread_count}"
            if backend.concurrency > 1:
                threads += " with one case on each"
            self.report.add_notes(f"The {title}, {threads}, runs {choices}.")

    def measure_cold_starts(
        self,
        thread_count: int,
        spec: PipelineSpec,
        backends: Mapping[Candidate, Backend],
        case: Case,
        baseline_case: BaselineCase,
        misses_early_exits: bool = False,
    ) -> None:
        """Score the time to the first result and the peak memory of one case in a new process."""
        target = self.target
        if "processes" in target.skipped_parts:
            return
        variants: list[tuple[_CommandKey, Backend]] = list(backends.items())
        optimized = backends.get(Candidate.OPTIMIZED)
        if isinstance(optimized, OptimizedBackend):
            implementations = {
                name: "onnxruntime" if implementation in NETWORK_LOADERS else implementation
                for name, implementation in optimized.implementations.items()
            }
            if implementations != optimized.implementations:
                variants.append(
                    (_ONLY_ONNXRUNTIME, replace(optimized, implementations=implementations))
                )
        commands: dict[_CommandKey, Sequence[str]] = {
            Candidate.BCSDK: target.build_infer_argv(thread_count, [case])
        }
        for index, (key, backend) in enumerate(variants):
            path = target.scratch_directory / f"baseline-{index}.pickle"
            path.write_bytes(pickle.dumps((spec, backend, baseline_case)))
            commands[key] = ["-m", "bcsdk_bench.baselines", str(path)]
        if not baseline_case.path:
            commands[Candidate.IMPORTS] = ["-c", "import numpy, onnxruntime; print(flush=True)"]
        duration_seconds = min(0.25 * target.duration_seconds, _MAX_COLD_START_SECONDS)
        runs = self.settings.measure_processes(commands, duration_seconds)
        if alternative := runs.pop(_ONLY_ONNXRUNTIME, None):
            runs[Candidate.OPTIMIZED] = ProcessMeasurement(
                *map(min, runs[Candidate.OPTIMIZED], alternative, strict=True)
            )
        self.report.add_scores(
            Measure.COLD_START_NO_EXIT if misses_early_exits else Measure.COLD_START,
            thread_count,
            {Candidate(key): run.first_output_seconds for key, run in runs.items()},
            has_images=bool(baseline_case.path),
        )
        self.report.add_scores(
            Measure.MEMORY_NO_EXIT if misses_early_exits else Measure.MEMORY,
            thread_count,
            {Candidate(key): run.peak_memory_mb for key, run in runs.items()},
            has_images=bool(baseline_case.path),
        )
