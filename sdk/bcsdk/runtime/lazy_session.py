"""One graph of a bundle, opened on first use from the cache, on the first engine that loads it."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import LARGE_FILE_BYTES, Bundle, wrap_bundle_errors
from bcsdk.engines import compiled_cache
from bcsdk.engines.base import (
    IMAGE_BATCH_SIZES,
    ROW_BATCH_SIZE,
    RuntimeOptions,
    Session,
    UnsupportedGraphError,
)
from bcsdk.errors import BundleError, Error, log_warning
from bcsdk.system.fork import fork_guard, is_library_inherited, retain_after_fork
from bcsdk.system.memory import MemoryBudget
from bcsdk.system.parallel import get_concurrency
from bcsdk.types import Array

# An engine's peak memory, as a multiple of the graph's file size.
_COMPILE_MEMORY_FACTORS = {"native": 4, "onnxruntime": 4, "openvino": 7}
_RUN_MEMORY_FACTORS = {"native": 1.3, "onnxruntime": 1, "openvino": 2}
# The native engine's memory does not grow with a batch, and a call per small tile would cost 5%.
_NATIVE_BATCH_SIZE = 64


class _SessionSource(NamedTuple):
    options: RuntimeOptions
    is_cache: bool  # whether it opens the compiled cache entry, or else the ONNX graph


class LazySession:
    """One graph, with an engine session for each level of concurrency at which it has run.

    It holds either the open cache entry or the graph's bytes from `read_file`, so the bundle's file
    may be replaced before the graph loads.
    """

    def __init__(
        self,
        bundle: Bundle,
        file: str,
        appended_outputs: bytes,
        default_options: RuntimeOptions,
        tuned_options: RuntimeOptions,
        budget: MemoryBudget | None,
        read_file: Callable[[str], bytes],
    ) -> None:
        self.file = file
        self._bundle = bundle
        self._appended_outputs = appended_outputs
        self._default_options = default_options
        self._budget = budget
        file_entry = bundle.get_file_entry(file)
        self._sha256 = file_entry.sha256
        if appended_outputs:
            self._sha256 = hashlib.sha256(self._sha256.encode() + appended_outputs).hexdigest()
        self.file_bytes = file_entry.size
        self.is_large = file_entry.size > LARGE_FILE_BYTES
        # In order of preference. A source that fails is dropped, so neither a bad cache entry nor
        # a bad tuning plan causes an error.
        self._sources = self._list_sources(tuned_options)
        self._cache_entry = self._find_entry()
        if self.options.engine == "native" and self._cache_entry is None:
            reason = compiled_cache.find_unsupported_reason(self._sha256, self.options)
            if reason is not None:
                self._drop_native_sources(reason)
        # Under a budget, `apply_memory_budget` reads the graphs one at a time.
        self._graph = None if self._cache_entry or budget else read_file(file) + appended_outputs
        self._sessions: dict[int, Session] = {}  # by concurrency
        is_cuda = default_options.device == "cuda"
        self._has_single_session = budget is not None or is_cuda
        self._open_lock = threading.Lock()
        # A GPU gains nothing from two concurrent batches, and would need memory for both.
        self._run_lock = threading.Lock() if is_cuda else contextlib.nullcontext()

    @property
    def options(self) -> RuntimeOptions:
        """The engine and precision in use, or those that will be tried first."""
        return self._sources[0].options

    @property
    def run_bytes(self) -> int:
        """An estimate of the memory of the loaded graph's weights."""
        if self.options.engine == "native" and self._cache_entry:
            return self._cache_entry.size_bytes
        size_bytes = int(self.file_bytes * _RUN_MEMORY_FACTORS[self.options.engine])
        return size_bytes // 2 if self.options.int16 else size_bytes

    @property
    def is_loaded(self) -> bool:
        """Whether an engine session is open."""
        return bool(self._sessions)

    def run(self, batch: Array) -> Sequence[Array]:
        """Run the graph in the session for the calling thread's concurrency."""
        session = self.get_session(get_concurrency())
        with fork_guard, self._run_lock:
            return session.run(np.ascontiguousarray(batch, session.input_type))

    def get_image_batch_size(self) -> int:
        """Return how many images one call should take. The graph loads, to settle the engine."""
        self.get_session(get_concurrency())
        options = self.options
        return (
            _NATIVE_BATCH_SIZE if options.engine == "native" else IMAGE_BATCH_SIZES[options.device]
        )

    def get_session(self, concurrency: int = 1) -> Session:
        """Return the engine session for `concurrency` callers, and open it if necessary."""
        if session := self._sessions.get(concurrency):
            return session
        with fork_guard, self._open_lock, wrap_bundle_errors(self._bundle.origin):
            if concurrency in self._sessions:
                return self._sessions[concurrency]
            if self._sessions and (self._has_single_session or self._is_engine_inherited()):
                session = next(iter(self._sessions.values()))
            else:
                session = self._open_session(concurrency)
                if list(self._sessions) == [1] and not self._has_single_session:
                    self._sessions = {}  # concurrent work has begun, and may never need it again
            retain_after_fork(session.run)
            self._sessions[concurrency] = session
            return session

    def fill_cache(self) -> None:
        """Compile the graph into the cache if it is held in memory, and then release it."""
        try:
            self._store_entry()
        except UnsupportedGraphError as error:
            self._record_unsupported(error)
            self.fill_cache()

    def _list_sources(self, tuned_options: RuntimeOptions) -> list[_SessionSource]:
        candidates = [tuned_options, self._default_options]
        if self._default_options.engine_name == "native":
            candidates.append(self._default_options.get_reference_options())
        sources = []
        for options in dict.fromkeys(replace(c, engine=c.engine_name) for c in candidates):
            # A small graph loads quickly, except that the native compiler is slow to import.
            is_worth_caching = self.is_large or options.engine == "native"
            if is_worth_caching and options.device == "cpu" and self._bundle.path is not None:
                sources.append(_SessionSource(options, True))
            sources.append(_SessionSource(options, False))
        return sources

    def _find_entry(self) -> compiled_cache.CompiledEntry | None:
        is_cache = self._sources[0].is_cache
        return compiled_cache.find_entry(self._sha256, self.options) if is_cache else None

    def _store_entry(self) -> None:
        if self._sources[0].is_cache and self._graph:
            self._cache_entry = compiled_cache.store_entry(self._graph, self._sha256, self.options)
            if self._cache_entry:
                self._graph = None

    def _record_unsupported(self, error: UnsupportedGraphError) -> None:
        compiled_cache.record_unsupported(self._sha256, self.options, str(error))
        self._drop_native_sources(str(error))

    def _drop_native_sources(self, reason: str) -> None:
        if self._default_options.engine == "native":
            log_warning("%s runs on ONNX Runtime: %s", self.file, reason)
        self._sources = [source for source in self._sources if source.options.engine != "native"]
        self._cache_entry = self._find_entry()

    def _is_engine_inherited(self) -> bool:
        return is_library_inherited(self.options.engine)

    def _open_session(self, concurrency: int) -> Session:
        if self._is_engine_inherited():
            log_warning("%s runs on ONNX Runtime: OpenVINO cannot load it after a fork", self.file)
            self._sources = [_SessionSource(self._default_options.get_reference_options(), False)]
        session = self._open_first_source(concurrency)
        if self.is_large:
            self._graph = None
            # Sessions share the weights only if those are mapped from the cache.
            self._has_single_session |= not self._sources[0].is_cache
        if self._budget:
            self._budget.measure_first_run(lambda: self._run_sample(session))
        elif self.options.device == "cuda":
            self._run_sample(session)  # cuDNN initializes on the first run, and may fail there
        return session

    def _open_first_source(self, concurrency: int) -> Session:
        native_failure = None
        while True:
            source = self._sources[0]
            try:
                session = self._open_source(source, concurrency)
                break
            except UnsupportedGraphError as error:
                self._record_unsupported(error)
            except (Error, ImportError) as error:
                if len(self._sources) == 1:
                    if isinstance(error, BundleError):
                        raise BundleError(f"{error} (in {self.file})") from None
                    raise
                if source.is_cache:
                    compiled_cache.remove_entry(self._sha256, source.options)
                elif source.options.engine == "native":
                    native_failure = str(error)
                del self._sources[0]
                self._cache_entry = self._find_entry()
        if native_failure:
            log_warning("%s runs on ONNX Runtime: %s", self.file, native_failure)
        return session

    def _open_source(self, source: _SessionSource, concurrency: int) -> Session:
        options = source.options
        if concurrency > 1:
            options = replace(
                options, threads=self._default_options.threads, concurrency=concurrency
            )
        if not source.is_cache:
            return options.import_engine().open_session(self._read_graph(), options)
        if self._cache_entry is None or self._cache_entry.buffer is None:
            self._read_graph()
            self._store_entry()
        if self._cache_entry is None or self._cache_entry.buffer is None:
            raise Error(f"{self.file} cannot be compiled into the cache")
        return options.import_engine().open_compiled(self._cache_entry.buffer, options)

    def _read_graph(self) -> bytes:
        if self._graph is None:
            if self._budget:
                is_cache = self._sources[0].is_cache
                self._budget.require_bytes(
                    self.file_bytes * _COMPILE_MEMORY_FACTORS[self.options.engine],
                    f" to compile {self.file}",
                    "first run `bcsdk tune`, which compiles it once" if is_cache else "",
                )
            # Without a budget, this runs after the bundle has been closed.
            read_file = self._bundle.read_file if self._budget else self._bundle.reopen_and_read
            self._graph = read_file(self.file) + self._appended_outputs
        return self._graph

    def _run_sample(self, session: Session) -> None:
        device = self._default_options.device
        batch_size = ROW_BATCH_SIZE if len(session.shape) == 1 else IMAGE_BATCH_SIZES[device]
        try:
            session.run(session.create_sample(batch_size))
        except Exception as error:  # the engines' exception types have no other common base
            raise Error(f"{self.file} does not run on {device}: {error}") from None
