"""Batch inference on Ray Data. This process lists the cases; workers read images and predict."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import socket
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bcsdk.cluster.connection import connect_to_cluster, get_worker_resources, translate_ray_errors
from bcsdk.errors import Error, InputError, UsageError, require_extra
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.hashing import add_input_hashes
from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.model import Model
from bcsdk.runtime.results import ResultBatch
from bcsdk.runtime.slides.tiles import SlideTask, TilePredictor
from bcsdk.slides.grid import Block
from bcsdk.slides.reader import Slide
from bcsdk.types import Array

with require_extra("ray", "--ray"):
    from ray.data import DataContext, from_items

# A task is long enough to amortize scheduling, and short enough to retry.
TASK_IMAGE_COUNT = 16
TASK_ROW_COUNT = 16_384
TASK_BLOCK_COUNT = 4  # of a slide
# Ray Data needs its whole input at the start, so a large input is processed in windows.
MAX_WINDOW_TASKS = 1024
MAX_WINDOW_BYTES = 64 << 20
_MAX_RETRIES = 3  # Ray's default is unlimited, even if an image crashes the worker
_SHARED_PATH_HINT = "every machine must see it at the same path"


@dataclass(frozen=True)
class _WorkerConfig:
    bundle_path: str
    options: LoadOptions
    working_directory: str  # relative paths stay relative, since results quote them
    digest: str
    profile: str


class _Task(NamedTuple):
    run: Callable[[Model], list[Any]]  # on a worker
    signatures: dict[str, tuple[int, int] | None]  # of the files that it reads


class ClusterPredictor:
    """Predicts as `model` would, which is `bundle_path` loaded with `options`.

    It connects to `address` on first use, and stays connected until `close`.
    """

    def __init__(self, address: str, bundle_path: str, model: Model, options: LoadOptions) -> None:
        options = replace(options, threads=options.threads or 1)  # workers share their machine
        options = replace(options, profile=options.profile or model.profile)  # defaults vary by CPU
        self._address = address
        self._config = _WorkerConfig(bundle_path, options, os.getcwd(), model.digest, model.profile)
        self._connection = contextlib.ExitStack()
        self._task_options: dict[str, Any] = {}

    def close(self) -> None:
        """Disconnect from the cluster."""
        self._connection.close()

    def predict_batches(self, batches: Iterable[CaseBatch]) -> Iterator[ResultBatch]:
        """Yield the results of `batches`, with their input hashes."""
        return self._run_tasks(_iter_case_tasks(batches))

    def predict_blocks(self, slide_task: SlideTask, blocks: Iterable[Block]) -> Generator[Array]:
        """Yield the records of a slide's `blocks`, which are divided among the workers."""
        signatures = _stat_files([slide_task.path])
        return self._run_tasks(
            _Task(functools.partial(_predict_blocks, slide_task, group), signatures)
            for group in itertools.batched(blocks, TASK_BLOCK_COUNT, strict=False)
        )

    def _run_tasks(self, tasks: Iterable[_Task]) -> Generator[Any]:
        config = self._config
        with translate_ray_errors():
            if not self._task_options:
                self._connection.enter_context(connect_to_cluster(self._address))
                _configure_ray_data()
                # Without max_calls, a GPU worker would exit after each task and lose its model.
                self._task_options = {"max_retries": _MAX_RETRIES, "max_calls": 0}
                self._task_options |= get_worker_resources(config.options)
            for window in _iter_windows(tasks):
                rows = from_items([{"task": t} for t in window], override_num_blocks=len(window))
                outcomes = rows.map(lambda row: _run_task(row, config), **self._task_options)
                for row in outcomes.iter_rows():
                    outcome = pickle.loads(row["outcome"])
                    if isinstance(outcome, Error):
                        raise outcome
                    yield from outcome


def _configure_ray_data() -> None:
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # Ray 2.64 removes this way to set max_retries without a replacement, so the extra excludes it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")


def _iter_windows(tasks: Iterable[_Task]) -> Iterator[list[bytes]]:
    window, size_bytes = [], 0
    for task in tasks:
        window.append(pickle.dumps(task))
        size_bytes += len(window[-1])
        if len(window) == MAX_WINDOW_TASKS or size_bytes >= MAX_WINDOW_BYTES:
            yield window
            window, size_bytes = [], 0
    if window:
        yield window


def _iter_case_tasks(batches: Iterable[CaseBatch]) -> Iterator[_Task]:
    parts, image_count, row_count = [], 0, 0
    for part in (part for batch in batches for part in batch.split_by_files(TASK_IMAGE_COUNT)):
        parts.append(part)
        image_count += len(part.images)
        row_count += len(part)
        if image_count >= TASK_IMAGE_COUNT or row_count >= TASK_ROW_COUNT:
            yield _create_case_task(parts)
            parts, image_count, row_count = [], 0, 0
    if parts:
        yield _create_case_task(parts)


def _create_case_task(batches: list[CaseBatch]) -> _Task:
    paths = (image.path for batch in batches for image in batch.images.values())
    return _Task(functools.partial(_predict_cases, batches), _stat_files(filter(None, paths)))


def _stat_files(paths: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    """Return each file's size and mtime, to detect another file at the same path on a worker."""
    signatures: dict[str, tuple[int, int] | None] = dict.fromkeys(paths)
    for path in signatures:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            signatures[path] = status.st_size, int(status.st_mtime)
    return signatures


def _run_task(row: dict[str, Any], config: _WorkerConfig) -> dict[str, bytes]:
    """Runs on a worker. An error is returned as a value, so the user sees no traceback."""
    task: _Task = pickle.loads(row["task"])
    outcome: list[Any] | Error
    try:
        model = _load_worker_model(config)
        for path, signature in _stat_files(task.signatures).items():
            if signature != task.signatures[path]:
                raise UsageError(f"{path} is missing or differs here; {_SHARED_PATH_HINT}")
        outcome = task.run(model)
    except InputError as error:  # it fails one slide, wherever that runs
        outcome = error
    except Error as error:
        outcome = type(error)(f"on the worker {socket.gethostname()}: {error}")
    return {"outcome": pickle.dumps(outcome)}


def _predict_cases(batches: list[CaseBatch], model: Model) -> list[ResultBatch]:
    return list(model.predict_batches(map(add_input_hashes, batches)))


def _predict_blocks(slide_task: SlideTask, blocks: Iterable[Block], model: Model) -> list[Array]:
    with Slide(slide_task.path) as slide:
        return list(TilePredictor(model.executor, slide, slide_task).predict_blocks(blocks))


@functools.lru_cache(1)
def _load_worker_model(config: _WorkerConfig) -> Model:
    with contextlib.suppress(OSError):  # it matters only for relative paths, which are checked
        os.chdir(config.working_directory)
    model = load_model(config.bundle_path, config.options)
    if model.digest != config.digest:
        raise UsageError(f"{config.bundle_path} is another bundle here; {_SHARED_PATH_HINT}")
    if model.profile != config.profile:
        raise UsageError(f"the {model.profile} profile would run here; pass --profile exact")
    return model
