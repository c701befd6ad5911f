"""The target of a benchmark: a bundle, its load options and its workload."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.model import Model
from bcsdk.types import Box
from bcsdk_bench.scenarios.stage_profile import StageProfiler, StageTime
from bcsdk_bench.scenarios.workload import Case, Workload, collect_workload, read_inputs

_MAX_CHECK_SECONDS = 10


@dataclass(frozen=True)
class BenchmarkTarget:
    """A loaded model with the cases to time it on. Create one with `open_target`."""

    bundle_path: str
    load_options: LoadOptions
    model: Model
    workload: Workload
    uses_self_test: bool
    duration_seconds: float  # the total of all scenarios
    scratch_directory: Path
    skipped_parts: Collection[str]
    profiler: StageProfiler | None  # set if it wraps the stages of `model`

    def load_with_threads(self, thread_count: int) -> Model:
        """Return the model on `thread_count` threads.

        Request the counts in descending order: loading a model never enlarges OpenCV's thread pool.
        """
        if thread_count == self.model.options.threads:
            return self.model
        return load_model(self.bundle_path, replace(self.load_options, threads=thread_count))

    def measure_stages(self, duration_seconds: float) -> list[StageTime]:
        """Time each stage, on a second model unless `model` already has a profiler."""
        profiler = self.profiler or StageProfiler()
        model = self.model
        if not self.profiler:
            model = load_model(self.bundle_path, self.load_options, wrap_stage=profiler.wrap_stage)
        return profiler.measure_stages(model, self.workload.cases, duration_seconds)

    def build_argv(self, command: str, thread_count: int, *arguments: str) -> list[str]:
        """Return Python's arguments for a bcsdk `command` with this bundle and its load options."""
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in asdict(replace(self.load_options, threads=thread_count)).items()
            if value
        ]
        return ["-m", "bcsdk", command, self.bundle_path, *arguments, *flags]

    def build_infer_argv(self, thread_count: int, cases: Sequence[Case]) -> list[str]:
        """Return Python's arguments for `bcsdk infer` on `cases`, valid until the next call."""
        input_path = self.workload.write_input(cases, self.scratch_directory / "cases.csv")
        return self.build_argv("infer", thread_count, input_path)


@contextlib.contextmanager
def open_target(
    bundle_path: str,
    inputs: Sequence[str],
    load_options: LoadOptions,
    duration_seconds: float,
    skipped_parts: Collection[str] = (),
    boxes: Sequence[Box] = (),
) -> Iterator[BenchmarkTarget]:
    """Load a bundle, which may be untrained, and collect its workload from `inputs`.

    Without inputs, the workload is the bundle's self-test. `boxes` apply to images that have none.
    """
    load_options = replace(load_options, allow_untrained=True)
    # A memory budget has no capacity for a second model, so the only one must accept the profiler's
    # overhead, which is one function call per stage.
    profiler = (
        StageProfiler() if load_options.max_memory_mb and "stages" not in skipped_parts else None
    )
    model = load_model(
        bundle_path, load_options, wrap_stage=profiler.wrap_stage if profiler else None
    )
    with tempfile.TemporaryDirectory(prefix="bcsdk-bench-") as directory:
        batches = read_inputs(model, bundle_path, inputs, Path(directory))
        workload = collect_workload(
            model,
            (batch.apply_boxes(boxes) if boxes else batch for batch in batches),
            min(duration_seconds / 10, _MAX_CHECK_SECONDS),
        )
        yield BenchmarkTarget(
            bundle_path,
            load_options,
            model,
            workload,
            not inputs,
            duration_seconds,
            Path(directory),
            skipped_parts,
            profiler,
        )
