"""Benchmark the engine configurations of a bundle, and plan the fastest that is correct."""

import contextlib
import functools
import itertools
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from bcsdk.bundle import Bundle
from bcsdk.engines import compiled_cache
from bcsdk.engines.base import (
    IMAGE_BATCH_SIZES,
    RuntimeOptions,
    Session,
    UnsupportedGraphError,
    list_available_engines,
)
from bcsdk.engines.tuning_plan import (
    EngineConfig,
    TuningPlan,
    get_plan_directory,
    get_plan_key,
    save_plan,
)
from bcsdk.errors import BundleError, Error, log_warning
from bcsdk.runtime.executor import is_balanced_faster
from bcsdk.runtime.model import CASE_BATCH_SIZE, create_local_model
from bcsdk.runtime.self_test import run_balanced_self_test, run_fast_self_test, run_self_test
from bcsdk.runtime.self_test_cases import TOLERANCE, get_self_test_cases
from bcsdk.runtime.sessions import SessionPool
from bcsdk.stages import Network, Stage
from bcsdk.stages.graph import select_stages
from bcsdk.system.cache import get_cache_path
from bcsdk.system.parallel import map_ordered
from bcsdk.types import Array

# Takes functions by key, and returns the seconds that one call of each takes.
type Timer = Callable[[Mapping[Any, Callable[[], object]]], dict[Any, float]]

# A candidate must take at most this fraction of the default's time: timings are noisy, and a
# second engine costs memory and start-up time.
_MAX_TIME_RATIO = 0.95
_MIN_ROUND_COUNT = 3
_IMAGE_BATCHES_PER_WORKER = 4
_ROWS_PER_WORKER = 1024


class _GraphKey(NamedTuple):
    file: str
    bfloat16: bool = False
    int16: bool = False


class TuningTrial(Struct, frozen=True):
    """The measurement of one graph under one configuration."""

    plan_key: str
    config: EngineConfig
    seconds: float | None = None
    rejection_reason: str | None = None


class TuningReport(Struct, frozen=True):
    """The output of `bcsdk tune --json`."""

    threads: int
    device: str
    saved: bool  # whether the plan was written to the cache
    plan: TuningPlan
    trials: list[TuningTrial]
    cases_per_second: dict[int, float]  # by worker count


def measure_min_seconds[Key](
    functions: Mapping[Key, Callable[[], object]], duration_seconds: float = 0.5
) -> dict[Key, float]:
    """Return each function's shortest time. They run round-robin, so load affects all alike."""
    min_seconds = dict.fromkeys(functions, math.inf)
    deadline = time.perf_counter() + duration_seconds
    for round_count in itertools.count():
        if round_count >= _MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for key, function in functions.items():
            start = time.perf_counter()
            function()
            min_seconds[key] = min(min_seconds[key], time.perf_counter() - start)
    return min_seconds


def tune_and_save(
    bundle_path: str, options: RuntimeOptions, timer: Timer = measure_min_seconds
) -> TuningReport:
    """Tune a bundle, and save the plan for later loads with the same device and thread count."""
    with Bundle(bundle_path) as bundle:
        report = tune_bundle(bundle, options, timer)
    return structs.replace(
        report, saved=save_plan(report.plan, bundle.digest, options.device, options.threads)
    )


def delete_tuning_plans(bundle_path: str) -> None:
    """Delete the bundle's saved plans for every device and thread count."""
    with Bundle(bundle_path) as bundle, contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(get_cache_path(get_plan_directory(bundle.digest)))


def tune_bundle(bundle: Bundle, options: RuntimeOptions, timer: Timer) -> TuningReport:
    """Select a configuration per graph, then a worker count.

    Raise BundleError if the bundle fails its self-test before tuning.
    """
    manifest = bundle.manifest
    untuned_options = replace(options, plan=TuningPlan())
    run_self_test(bundle, untuned_options)
    outputs = [name for decision in manifest.decisions.values() for name in decision.value_names]
    exact_graphs = _list_graphs(select_stages(manifest.stages, outputs))
    has_fast = _can_run_fast_profile(bundle, untuned_options)
    graphs = exact_graphs + _list_int16_graphs(bundle, untuned_options)
    configs: dict[str, EngineConfig] = {}
    all_trials = []

    def find_self_test_error(graph: _GraphKey, trial: TuningTrial) -> str | None:
        trial_options = replace(options, plan=TuningPlan({**configs, trial.plan_key: trial.config}))
        try:
            if graph in exact_graphs:
                run_self_test(bundle, trial_options)
            if trial.config.int16:
                run_balanced_self_test(bundle, trial_options)
            if has_fast:
                run_fast_self_test(bundle, trial_options)
        except BundleError as error:
            return str(error)
        return None

    for graph in dict.fromkeys(graphs + (_list_graphs(manifest.stages) if has_fast else [])):
        candidates = _list_candidates(graph, options, configs)
        trials = _benchmark_graph(bundle, graph, candidates, options, graph in exact_graphs, timer)
        best = next(trial for trial in trials if trial.seconds is not None)
        for index, trial in sorted(enumerate(trials), key=lambda item: item[1].seconds or math.inf):
            if (trial.seconds or math.inf) > _MAX_TIME_RATIO * (best.seconds or 0):
                break
            if not (reason := find_self_test_error(graph, trial)):
                best = trial
                break
            trials[index] = structs.replace(trial, rejection_reason=reason)
        configs[best.plan_key] = best.config
        uses_openvino = best.config.engine == "openvino" and best.config.bfloat16 == graph.bfloat16
        if options.engine == "auto" and not (uses_openvino or graph.int16):
            compiled_cache.remove_entry(
                bundle.get_file_entry(graph.file).sha256,
                RuntimeOptions(1, "openvino", bfloat16=graph.bfloat16),
            )
        all_trials += trials
    worker_count, rates = _benchmark_workers(
        bundle, replace(options, plan=TuningPlan(configs)), timer
    )
    return TuningReport(
        options.threads, options.device, False, TuningPlan(configs, worker_count), all_trials, rates
    )


def _list_graphs(stages: Sequence[Stage]) -> list[_GraphKey]:
    """List bfloat16 graphs last: each competes with the best FP32 configuration of its file."""
    graphs = (_GraphKey(s.file, s.bfloat16) for s in stages if isinstance(s, Network))
    return sorted(graphs, key=lambda graph: graph.bfloat16)


def _list_int16_graphs(bundle: Bundle, options: RuntimeOptions) -> list[_GraphKey]:
    balanced = bundle.manifest.balanced
    if not (balanced and is_balanced_faster(bundle.manifest) and options.get_int16_options()):
        return []
    networks = (s for s in bundle.manifest.stages if isinstance(s, Network))
    return [_GraphKey(s.file, int16=True) for s in networks if s.name in balanced.margins]


def _can_run_fast_profile(bundle: Bundle, options: RuntimeOptions) -> bool:
    if not bundle.manifest.fast or options.device != "cpu":
        return False
    try:
        run_fast_self_test(bundle, options)
    except BundleError as error:
        log_warning("tuning only the exact profile: %s", error)
        return False
    return True


def _list_candidates(
    graph: _GraphKey, options: RuntimeOptions, selected: Mapping[str, EngineConfig]
) -> list[EngineConfig]:
    """List the configurations to benchmark, the default first."""
    is_cpu = options.device == "cpu"
    thread_counts = _list_thread_counts(options.threads) if is_cpu else [options.threads]
    fp32 = selected.get(graph.file, EngineConfig(options.engine_name, options.threads))
    if graph.int16:
        return [*(EngineConfig("native", count, int16=True) for count in thread_counts), fp32]
    if graph.bfloat16:
        bfloat16 = [EngineConfig("openvino", count, bfloat16=True) for count in thread_counts]
        # FP32 is recorded even as the only candidate, or a later load would select bfloat16.
        return [*bfloat16, fp32] if options.get_bfloat16_options() else [fp32]
    engines = list_available_engines() if is_cpu and options.engine == "auto" else []
    fallback = ["onnxruntime"] if options.engine_name == "native" else []  # for unsupported graphs
    engines = list(dict.fromkeys([options.engine_name, *fallback, *engines]))
    return [EngineConfig(engine, count) for engine in engines for count in thread_counts]


def _benchmark_graph(
    bundle: Bundle,
    graph: _GraphKey,
    candidates: list[EngineConfig],
    options: RuntimeOptions,
    is_exact: bool,
    timer: Timer,
) -> list[TuningTrial]:
    def open_session(config: EngineConfig) -> Session:
        untuned = RuntimeOptions(config.threads, config.engine, options.device, plan=TuningPlan())
        lazy_session = SessionPool(bundle, untuned).get_lazy_session(
            graph.file, config.bfloat16, int16=config.int16
        )
        session = lazy_session.get_session()
        if (lazy_session.options.engine, lazy_session.options.int16) != (
            config.engine,
            config.int16,
        ):
            raise UnsupportedGraphError("the engine does not support it")
        return session

    runs: dict[EngineConfig, Callable[[], Sequence[Array]]] = {}
    errors = {}
    expected_outputs: Sequence[Array] = ()
    for config in candidates:
        try:
            session = open_session(config)
            run = functools.partial(session.run, session.create_sample(1))
            outputs = run()
            expected_outputs = expected_outputs or outputs
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                if is_exact:  # engines round INT8 differently; the fast self-test covers that
                    _validate_output(actual, expected)
            runs[config] = run
        except (Error, RuntimeError) as error:
            if not runs and not isinstance(error, UnsupportedGraphError):
                raise
            errors[config] = str(error).strip().partition("\n")[0]
    seconds = timer(runs)
    return [TuningTrial(get_plan_key(*graph), c, seconds.get(c), errors.get(c)) for c in candidates]


def _validate_output(actual: Array, expected: Array) -> None:
    """Compare one graph's output, which may barely affect what the self-test compares."""
    difference = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1)
    if not difference <= TOLERANCE:
        raise BundleError(f"its output is off by {difference:.2g}")


def _benchmark_workers(
    bundle: Bundle, options: RuntimeOptions, timer: Timer
) -> tuple[int, dict[int, float]]:
    """Return the best worker count, and the cases per second of each, with decoding included."""
    model = create_local_model(bundle, options, profile=None)
    model.warm_up()
    worker_counts = dict.fromkeys([model.worker_count, *_list_thread_counts(options.threads)])
    image_batch_size = IMAGE_BATCH_SIZES[options.device]
    images_per_worker = _IMAGE_BATCHES_PER_WORKER * image_batch_size
    cases_per_worker = images_per_worker if bundle.manifest.inputs.image else _ROWS_PER_WORKER
    case_count = cases_per_worker * max(worker_counts) + 1
    cases = list(itertools.islice(itertools.cycle(get_self_test_cases(bundle)), case_count))

    def predict_cases(worker_count: int) -> Array:
        batches = model.parser.iter_batches(cases, CASE_BATCH_SIZE, image_batch_size)
        outputs = map_ordered(model.predict_batch, batches, worker_count)
        return np.array([result.probability for batch in outputs for result in batch], float)

    expected = predict_cases(1)
    valid_counts = [
        n for n in worker_counts if np.allclose(predict_cases(n), expected, 0, TOLERANCE)
    ]
    seconds = timer({count: functools.partial(predict_cases, count) for count in valid_counts})
    best_count = min(
        seconds, key=lambda n: seconds[n] * (_MAX_TIME_RATIO if n == model.worker_count else 1)
    )
    return best_count, {count: case_count / seconds[count] for count in sorted(seconds)}


def _list_thread_counts(max_threads: int) -> list[int]:
    """List `max_threads`, half of it, a quarter of it, and so on down to 1."""
    return [max_threads >> shift for shift in range(max_threads.bit_length())]
