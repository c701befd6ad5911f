"""The offline scenarios: throughput in bulk, and by batch size."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bcsdk.runtime.model import Model
from bcsdk_bench.scenarios.workload import Case, Workload, vary_paths

BULK_ROW_COUNT = 20_000
_IMAGE_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_ROW_BATCH_SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_MAX_BATCHES_PER_ITERATION = 64
_MIN_IMAGES_PER_THREAD = 4  # amortizes the time to fill and drain the workers


@dataclass(frozen=True)
class BatchSweepPoint:
    """The speed at one batch size. The field names are JSON keys."""

    size: int
    seconds: float  # per batch
    cases_per_second: float


def measure_throughput(model: Model, workload: Workload, duration_seconds: float) -> float:
    """Return cases per second: for images through `predict_many`, or else for rows in bulk."""
    if not workload.images:
        return measure_row_throughput(model, workload, duration_seconds)
    image_by_exit = dict(zip(workload.exit_numbers, workload.images, strict=True))
    warm_up_workers(model, list(image_by_exit.values()))
    min_count = _MIN_IMAGES_PER_THREAD * model.options.threads
    start_time = time.perf_counter()
    indexed_cases = itertools.takewhile(
        lambda item: item[0] < min_count or time.perf_counter() - start_time < duration_seconds,
        enumerate(vary_paths(itertools.cycle(workload.images))),
    )
    case_count = sum(1 for _ in model.predict_many(case for _, case in indexed_cases))
    return case_count / (time.perf_counter() - start_time)


def warm_up_workers(model: Model, images: Sequence[Case]) -> None:
    """Open all sessions. Concurrent workers have separate ones, which open on first use."""
    if model.worker_count > 1:
        list(model.predict_many(itertools.islice(itertools.cycle(images), len(images) + 2)))
    model.warm_up()
    model.predict(images[0])


def measure_row_throughput(model: Model, workload: Workload, duration_seconds: float) -> float:
    """Return the rows per second of `predict_proba` on BULK_ROW_COUNT rows."""
    rows = workload.create_matrix(BULK_ROW_COUNT)
    model.predict_proba(rows)
    return len(rows) / _time_batches(model.predict_proba, [rows], duration_seconds)


def sweep_batch_sizes(
    model: Model, workload: Workload, duration_seconds: float, seconds_per_case: float
) -> list[BatchSweepPoint]:
    """Time the same cases at each batch size, omitting image batches that would take too long."""
    cases: Any
    if workload.images:
        max_size = max(duration_seconds / seconds_per_case / len(_IMAGE_BATCH_SIZES), 4)
        sizes = [size for size in _IMAGE_BATCH_SIZES if size <= max_size]
        cases = list(itertools.islice(vary_paths(itertools.cycle(workload.images)), sizes[-1]))
    else:
        sizes = list(_ROW_BATCH_SIZES)
        cases = workload.create_matrix(sizes[-1])

    def predict_batch(batch: Any) -> object:
        return list(model.predict_many(batch)) if workload.images else model.predict_proba(batch)

    points = []
    for size in sizes:
        case_count = min(len(cases), size * _MAX_BATCHES_PER_ITERATION)
        batches = [cases[start : start + size] for start in range(0, case_count, size)]
        seconds = _time_batches(predict_batch, batches, duration_seconds / len(sizes))
        points.append(BatchSweepPoint(size, seconds, size / seconds))
    return points


def _time_batches(
    predict: Callable[[Any], object], batches: Sequence[Any], duration_seconds: float
) -> float:
    """Return the mean seconds per batch, over complete iterations through `batches`."""
    iteration_count = 0
    start_time = time.perf_counter()
    while not iteration_count or time.perf_counter() - start_time < duration_seconds:
        for batch in batches:
            predict(batch)
        iteration_count += 1
    return (time.perf_counter() - start_time) / iteration_count / len(batches)
