"""What a `Model` delegates inference to, and the executor that runs a bundle in this process."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NoReturn, Protocol

from msgspec import Struct
from msgspec.structs import replace

from bcsdk.bundle import Bundle, Manifest, wrap_bundle_errors
from bcsdk.bundle.verification import verify_files_cached
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError, UsageError, log_warning, validate_choice
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.parser import CaseParser
from bcsdk.runtime.pipeline import ExactRunner, Pipeline
from bcsdk.runtime.results import ResultBatch, ResultMetadata
from bcsdk.runtime.self_test_cases import find_engine_failure, find_failure_once
from bcsdk.runtime.sessions import SessionPool
from bcsdk.runtime.single_row import SingleRowPredictor, supports_single_row
from bcsdk.stages import Network, Stage, StageBuilder, StageFunction
from bcsdk.system.memory import MemoryBudgetError, reserve_image_memory
from bcsdk_kernels import network

if TYPE_CHECKING:
    from bcsdk.runtime.early_exit.balanced import BalancedRunner
    from bcsdk.runtime.early_exit.cascade import CascadeRunner

PROFILES = ("exact", "balanced", "fast")

type StageWrapper = Callable[[Stage, StageFunction], StageFunction]


class Executor(Protocol):
    """Predicts parsed batches. Every method is thread-safe."""

    metadata: ResultMetadata
    options: RuntimeOptions  # with the tuning plan resolved
    worker_count: int  # how many batches to run concurrently
    fallback: str | None  # why the requested or default profile does not run

    def predict_batch(self, batch: CaseBatch, *, exact: bool = False) -> ResultBatch:
        """Predict a batch on this thread. With `exact`, use that profile whichever is loaded."""

    def warm_up(self) -> None:
        """Load the networks that predictions need."""

    def validate_free_memory(self, size_bytes: int, description: str) -> None:
        """Raise InputError if the memory budget leaves less than `size_bytes` for images."""

    def create_single_row_predictor(self, parser: CaseParser) -> SingleRowPredictor | None:
        """Return the single-row fast path, or None if this executor has none."""


class LocalExecutor:
    """Runs `cascade_runner` (fast), or else `balanced_runner`, or else `exact_runner`.

    `bundle` must still be open, and the runners' stages must have been built from `sessions`.
    """

    def __init__(
        self,
        bundle: Bundle,
        sessions: SessionPool,
        exact_runner: ExactRunner,
        balanced_runner: BalancedRunner | None = None,
        cascade_runner: CascadeRunner | None = None,
    ) -> None:
        verify_files_cached(bundle)
        sessions.apply_memory_budget()
        self.sessions = sessions
        self.exact_runner = exact_runner
        self.balanced_runner = balanced_runner
        self.cascade_runner = cascade_runner
        self._exact_pipeline = Pipeline(exact_runner, bundle.digest)
        self._pipeline = Pipeline(cascade_runner or balanced_runner or exact_runner, bundle.digest)
        self.metadata = self._pipeline.metadata
        self.options = sessions.options
        self.worker_count = sessions.worker_count
        self.fallback: str | None = None

    def predict_batch(self, batch: CaseBatch, *, exact: bool = False) -> ResultBatch:
        """Predict a batch on this thread, once the memory budget has a free slot."""
        with self.sessions.acquire_slot():
            return (self._exact_pipeline if exact else self._pipeline).predict_batch(batch)

    def validate_free_memory(self, size_bytes: int, description: str) -> None:
        """Raise InputError if the memory budget leaves less than `size_bytes` for images."""
        with self.sessions.acquire_slot():
            reserve_image_memory(size_bytes, description)

    def warm_up(self) -> None:
        """Load every network, except those that only a recheck needs."""
        self.sessions.warm_up()

    def create_single_row_predictor(self, parser: CaseParser) -> SingleRowPredictor | None:
        """Return the single-row fast path, if the model supports it."""
        if not supports_single_row(self._pipeline):
            return None
        return SingleRowPredictor(parser, self._pipeline, self.exact_runner.graph)


def create_local_executor(
    bundle: Bundle,
    options: RuntimeOptions,
    *,
    rule: str | None = None,
    operating_point: str | None = None,
    profile: str | None = None,
    wrap_stage: StageWrapper | None = None,
    extra_outputs: Collection[str] = (),
    thin_exit_count: int | None = None,
) -> LocalExecutor:
    """Build the stages of an open bundle, under the requested profile if it is eligible.

    The self-tests of the native engine and of the profile run here, once for each CPU.

    Args:
        bundle: The bundle. It may be closed once this function returns.
        options: The device, engine, thread count and memory budget.
        rule: The fusion rule; by default the first.
        operating_point: The rule's operating point; by default the first.
        profile: One of `PROFILES`; by default balanced if it is present and faster, or else exact.
        wrap_stage: Receives each stage and its function at build time, and returns the function
            to run.
        extra_outputs: Values of any of the bundle's decisions to return in `ResultBatch.values`.
            The fast profile returns none, because its early exits skip members.
        thin_exit_count: For a thin bundle that lacks some of the networks: how many early exits
            to build and self-test. Stages whose files are omitted then fail only if they run.
    """
    manifest = bundle.manifest
    validate_choice("the profile", profile or "exact", PROFILES)
    if profile and profile not in list_profiles(manifest):
        raise UsageError(f"this bundle has no {profile} profile; use exact, or `bcsdk optimize` it")
    builder = _ExecutorBuilder(
        bundle, options, rule, operating_point, wrap_stage, extra_outputs, thin_exit_count
    )
    try:
        return builder.select_executor(profile)
    except _EngineFailure as failure:
        if options.engine == "native":
            with wrap_bundle_errors(bundle.origin):
                raise BundleError(str(failure)) from None
        log_warning("running ONNX Runtime: %s", str(failure))
    return replace(builder, options=options.get_reference_options()).select_executor(profile)


def select_engine(
    bundle: Bundle, options: RuntimeOptions, rule: str | None = None
) -> RuntimeOptions:
    """Return `options`, changed to ONNX Runtime if the native engine fails the self-test here."""
    if options.engine_name != "native":
        return options
    return create_local_executor(bundle, options, rule=rule, profile="exact").options


def list_profiles(manifest: Manifest) -> list[str]:
    """List the profiles that a bundle has, in the order of `PROFILES`."""
    is_present = {"exact": True, "balanced": manifest.balanced, "fast": manifest.fast}
    return [name for name in PROFILES if is_present[name]]


def is_balanced_faster(manifest: Manifest) -> bool:
    """Return whether a bundle has a balanced profile that is faster than exact on this CPU."""
    return (
        manifest.balanced is not None and manifest.balanced.is_faster and network.has_fast_int16()
    )


class _EngineFailure(Exception):
    """The native engine fails a bundle's self-test on this device."""


class _ExecutorBuilder(Struct, frozen=True):
    """The arguments of `create_local_executor`, and the steps that select a profile."""

    bundle: Bundle
    options: RuntimeOptions
    rule: str | None
    operating_point: str | None
    wrap_stage: StageWrapper | None
    extra_outputs: Collection[str]
    thin_exit_count: int | None

    def select_executor(self, profile: str | None) -> LocalExecutor:
        """Build the first eligible profile of: the requested one, balanced, and exact."""
        reasons = []
        if profile == "balanced" and (reason := self._find_int16_mismatch()):
            reasons.append(reason)
        is_balanced = profile != "exact" and not reasons and self._is_int16_used(profile)
        is_fast = profile == "fast"
        if is_fast:
            from bcsdk.runtime.early_exit.eligibility import find_mismatch

            settings = self.options, self.rule, self.operating_point
            if reason := find_mismatch(self.bundle.manifest, *settings):
                reasons.append(reason)
                is_fast = False
        while True:
            # A rejected executor is freed first, or the next one's memory budget would count its
            # sessions as the host program's.
            try:
                outcome = self._try_executor(is_balanced, is_fast)
            except MemoryBudgetError:
                if profile == "balanced" or not is_balanced:
                    raise
                outcome = "balanced", "the memory budget is too small for balanced"
            if isinstance(outcome, LocalExecutor):
                break
            is_balanced &= outcome[0] != "balanced"
            is_fast &= outcome[0] != "fast"
            reasons.append(outcome[1])
        if reasons and outcome.metadata.profile != profile:
            outcome.fallback = reasons[0]
            log_warning("running %s: %s", outcome.metadata.profile, outcome.fallback)
        return outcome

    def _find_int16_mismatch(self) -> str | None:
        """Return why no network of the balanced profile can run in INT16, or None."""
        manifest = self.bundle.manifest
        if self.options.engine_name != "native":
            return f"balanced needs the native engine, and {self.options.engine_name} is running"
        margins = manifest.balanced.margins if manifest.balanced else {}
        sessions = SessionPool(self.bundle, self.options)
        files = (s.file for s in manifest.stages if isinstance(s, Network) and s.name in margins)
        if not any(map(sessions.get_int16_options, files)):
            return "no network runs in INT16 on this device; see `bcsdk inspect` and `bcsdk tune`"
        return None

    def _is_int16_used(self, profile: str | None) -> bool:
        manifest = self.bundle.manifest
        if manifest.balanced is None or (self.thin_exit_count is not None and profile != "fast"):
            return False
        if profile == "balanced":
            return True
        return not self._find_int16_mismatch() and is_balanced_faster(manifest)

    def _try_executor(self, is_balanced: bool, is_fast: bool) -> LocalExecutor | tuple[str, str]:
        """Return the executor, or the profile that fails its self-test and a description."""
        bundle = self.bundle
        sessions = SessionPool(bundle, self.options)
        builder = replace(self, extra_outputs=()) if is_fast else self
        exact_runner, balanced_runner = builder._create_runners(
            sessions, is_balanced, self.wrap_stage
        )
        cascade_runner = None
        if is_fast:
            from bcsdk.runtime.early_exit.cascade import CascadeRunner

            with wrap_bundle_errors(bundle.origin):
                cascade_runner = CascadeRunner(
                    balanced_runner or exact_runner, sessions.options, self.thin_exit_count
                )
        executor = LocalExecutor(bundle, sessions, exact_runner, balanced_runner, cascade_runner)

        def run_test(profile: str, find_failure: Callable[[], str | None]) -> str | None:
            subject = profile, exact_runner.rule, self.thin_exit_count
            return find_failure_once(bundle, sessions, subject, find_failure)

        if self.thin_exit_count is None:  # otherwise the self-test needs omitted networks
            is_native = "native" in sessions.list_engines() and bundle.manifest.self_test
            if is_native and (failure := run_test("exact", lambda: self._test_engine(sessions))):
                raise _EngineFailure(failure)
            if is_balanced and (
                failure := run_test("balanced", lambda: self._test_int16(sessions))
            ):
                return "balanced", failure
        if cascade_runner and cascade_runner.levels:
            from bcsdk.runtime.early_exit.eligibility import find_self_test_failure

            if failure := run_test("fast", lambda: find_self_test_failure(bundle, cascade_runner)):
                return "fast", failure
        if is_balanced or is_fast:
            sessions.fill_cache()
        return executor

    def _test_engine(self, sessions: SessionPool) -> str | None:
        sessions.fill_cache()  # compiling needs the most memory, so no network is loaded yet
        return find_engine_failure(self.bundle, self._create_runners(sessions)[0])

    def _test_int16(self, sessions: SessionPool) -> str | None:
        from bcsdk.runtime.early_exit.balanced import find_margin_failure

        _, runner = self._create_runners(sessions, is_balanced=True)
        assert runner
        return find_margin_failure(self.bundle, runner)

    def _create_runners(
        self, sessions: SessionPool, is_balanced: bool = False, wrap: StageWrapper | None = None
    ) -> tuple[ExactRunner, BalancedRunner | None]:
        omitted_files = (
            self.bundle.omitted_files if self.thin_exit_count is not None else frozenset()
        )

        def create_stage_builder(int16: bool) -> StageBuilder:
            context = sessions.create_build_context(int16)

            def build_stage(stage: Stage) -> StageFunction:
                if not omitted_files.isdisjoint(stage.files):
                    return lambda *_: _raise_omitted_stage(stage)
                return wrap(stage, stage.build(context)) if wrap else stage.build(context)

            return build_stage

        settings = self.rule, self.operating_point, self.extra_outputs
        with wrap_bundle_errors(self.bundle.origin):
            runner = ExactRunner(self.bundle.manifest, create_stage_builder(False), *settings)
            if not is_balanced:
                return runner, None
            from bcsdk.runtime.early_exit.balanced import BalancedRunner

            return runner, BalancedRunner(runner, create_stage_builder(True))


def _raise_omitted_stage(stage: Stage) -> NoReturn:
    raise BundleError(f"this thin bundle omits the stage {stage.name}")
