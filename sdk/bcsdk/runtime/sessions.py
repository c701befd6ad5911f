"""Engine sessions for the graphs of one bundle: tuned, cached, and opened on first use."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from bcsdk.bundle import LARGE_FILE_BYTES, Bundle
from bcsdk.engines import compiled_cache
from bcsdk.engines.base import RuntimeOptions, Session, get_engine_version
from bcsdk.engines.tuning_plan import EngineConfig, get_plan_key, load_plan
from bcsdk.errors import BundleError
from bcsdk.runtime.lazy_session import LazySession
from bcsdk.stages import BuildContext, Network
from bcsdk.stages.memory import create_memory_estimator
from bcsdk.system.fork import fork_guard
from bcsdk.system.memory import MemoryBudget, get_min_case_bytes
from bcsdk.types import Array

# Without a tuning plan. Each worker holds a decoded image and the networks' activations; a GPU
# needs more workers to keep it busy.
_MAX_WORKERS = {"cpu": 4, "cuda": 16}


def get_default_worker_count(options: RuntimeOptions) -> int:
    """Return how many batches run concurrently when there is no tuning plan."""
    min_workers = 2 if options.device == "cuda" else 1  # one decodes while the other uses the GPU
    return max(min(options.threads, _MAX_WORKERS[options.device]), min_workers)


def find_unsupported_graphs(bundle: Bundle, options: RuntimeOptions) -> dict[str, str]:
    """Return, by file, why the native engine leaves a graph to ONNX Runtime. It caches nothing."""
    reasons = {}
    files = dict.fromkeys(s.file for s in bundle.manifest.stages if isinstance(s, Network))
    for file in files if options.engine_name == "native" else ():
        sha256 = bundle.get_file_entry(file).sha256
        if file in bundle.omitted_files or compiled_cache.find_entry(sha256, options):
            continue
        graph = bundle.read_file(file)
        try:
            options.import_engine().open_session(graph, options)
        except BundleError as error:
            reasons[file] = str(error)
    return reasons


class SessionPool:
    """Holds one `LazySession` per graph and precision, and the memory budget that they share."""

    def __init__(self, bundle: Bundle, options: RuntimeOptions) -> None:
        self._bundle = bundle
        self._plan = options.plan or load_plan(bundle.digest, options.device, options.threads)
        self._budget = MemoryBudget(options.max_memory_mb) if options.max_memory_mb else None
        self.options = replace(options, plan=self._plan)
        self.worker_count = (
            options.worker_count or self._plan.worker_count or get_default_worker_count(options)
        )
        self.lazy_sessions: dict[str, LazySession] = {}  # by plan key
        self._read_graph = functools.cache(bundle.read_file)  # precisions share a file's bytes

    def create_build_context(self, int16: bool = False) -> BuildContext:
        """Return a context whose stages get their sessions from this pool."""
        open_session = functools.partial(self.open_session, int16=int16)
        return BuildContext(self.options, self._bundle.read_file, open_session)

    def open_session(
        self, file: str, bfloat16: bool = False, appended_outputs: bytes = b"", int16: bool = False
    ) -> Session:
        """Return a session for the graph in `file`. On a CPU, a large graph loads on first use.

        `bfloat16` and then `int16` apply where they are supported. `appended_outputs` is a
        serialized ONNX model that is appended to the file. Protobuf merges the two, so the graph
        gains its nodes and outputs.
        """
        lazy_session = self.get_lazy_session(file, bfloat16, appended_outputs, int16)
        if not lazy_session.is_large or self.options.device == "cuda":  # report GPU errors at load
            session = lazy_session.get_session()
            if len(session.shape) == 1:  # a row takes microseconds, so skip the indirection
                is_lock_free = lazy_session.options.engine == "native"  # on its one thread
                return session if is_lock_free else _guard_against_fork(session)
        return Session(lazy_session.run, None, (), lazy_session.get_image_batch_size)

    def get_lazy_session(
        self, file: str, bfloat16: bool = False, appended_outputs: bytes = b"", int16: bool = False
    ) -> LazySession:
        """Return the `LazySession` for a graph, and create it if it is new."""
        options = (
            (self.options.get_bfloat16_options(file) if bfloat16 else None)
            or (self.get_int16_options(file) if int16 else None)
            or self.options
        )
        key = get_plan_key(file, options.bfloat16, options.int16)
        if appended_outputs:  # this graph differs from the file's, so no plan entry applies
            key += f" + {hashlib.sha256(appended_outputs).hexdigest()}"
        if key not in self.lazy_sessions:
            if self.options.engine != "auto":
                options.import_engine()  # report a missing engine at load
            if self._bundle.get_file_entry(file).size <= LARGE_FILE_BYTES:
                options = replace(options, threads=1)  # it finishes before a second thread wakes
            tuned_options = self._apply_config(options, self._plan.configs.get(key))
            self.lazy_sessions[key] = LazySession(
                self._bundle,
                file,
                appended_outputs,
                options,
                tuned_options,
                self._budget,
                self._read_graph,
            )
        return self.lazy_sessions[key]

    def get_int16_options(self, file: str) -> RuntimeOptions | None:
        """Return the INT16 options for `file`, or None if it is known to run in FP32 only."""
        options = self.options.get_int16_options(file)
        sha256 = self._bundle.get_file_entry(file).sha256
        if options is None or compiled_cache.find_unsupported_reason(sha256, options) is not None:
            return None
        return options

    def list_engines(self) -> list[str]:
        """List the engines that the graphs run on."""
        return sorted({session.options.engine for session in self.lazy_sessions.values()})

    def list_graph_settings(self) -> list[tuple[str, str, int, bool, bool]]:
        """List each graph's file, engine, engine version and precision, which fix its outputs."""
        graphs = ((session.file, session.options) for session in self.lazy_sessions.values())
        return sorted(
            {
                (file, each.engine, get_engine_version(each.engine), each.bfloat16, each.int16)
                for file, each in graphs
            }
        )

    def apply_memory_budget(self) -> None:
        """Load every graph and fit `worker_count` to the budget, if there is one.

        Call this after the last `open_session`, while the bundle is open.
        """
        self._read_graph.cache_clear()
        if self._budget is None:
            return
        manifest = self._bundle.manifest
        has_images = manifest.inputs.image is not None
        if image := manifest.inputs.image:
            self._budget.estimate_stage_bytes = create_memory_estimator(
                manifest.stages, image.color
            )
        unloaded = [session for session in self.lazy_sessions.values() if not session.is_loaded]
        run_bytes = sum(session.run_bytes for session in unloaded)
        self._budget.require_bytes(run_bytes + get_min_case_bytes(has_images))
        # The largest graph compiles first, while the most memory is free.
        for session in sorted(unloaded, key=lambda session: -session.file_bytes):
            session.get_session()
        self._budget.allocate_workers(self.worker_count, has_images)
        self.worker_count = self._budget.worker_count

    def acquire_slot(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that waits until the memory budget allows one more batch.

        A fork waits for the context to end.
        """
        return self._budget.acquire_slot() if self._budget else fork_guard

    def warm_up(self) -> None:
        """Load every graph now, except the FP32 form of one that runs in INT16."""
        int16_files = {s.file for s in self.lazy_sessions.values() if s.options.int16}
        for key, session in self.lazy_sessions.items():
            if key not in int16_files:
                session.get_session()

    def fill_cache(self) -> None:
        """Compile the unused graphs into the cache, so that later starts need not read them."""
        for session in sorted(self.lazy_sessions.values(), key=lambda each: each.file_bytes):
            session.fill_cache()  # the largest is last, when the others' bytes have been freed

    def _apply_config(self, options: RuntimeOptions, config: EngineConfig | None) -> RuntimeOptions:
        # A budget that fits the default engine must not fail because a larger engine was faster.
        engine = options.engine_name if self._budget else options.engine
        if config is None or engine not in ("auto", config.engine):
            return options
        return replace(options, engine=config.engine, threads=min(config.threads, options.threads))


def _guard_against_fork(session: Session) -> Session:
    """The libraries take native locks during a run, which would stay locked in a child."""
    run_unguarded = session.run

    def run(batch: Array) -> Sequence[Array]:
        with fork_guard:
            return run_unguarded(batch)

    return Session(run, session.input_type, session.shape)
