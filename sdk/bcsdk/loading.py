"""Load a bundle as a `Model` that runs locally or through a server."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bcsdk.bundle import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError, UsageError, log_warning, validate_choice
from bcsdk.runtime.executor import Executor, StageWrapper, create_local_executor
from bcsdk.runtime.model import CLASSES_ASSUMED_WARNING, Model
from bcsdk_kernels import available_threads

if TYPE_CHECKING:
    from bcsdk.fog.circuit_breaker import RetryPolicy
    from bcsdk.fog.client import HttpClient

PLACEMENTS = ("split", "cloud", "auto")

_SERVER_OPTION_NAMES = ("token_file", "ca_file", "timeout", "retries", "placement")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keyword arguments of `load`, which documents each of them."""

    threads: int | None = None
    device: str = "cpu"
    engine: str = "auto"
    profile: str | None = None
    rule: str | None = None
    operating_point: str | None = None
    max_memory_mb: int | None = None
    allow_untrained: bool = False
    cloud: str | None = None
    placement: str | None = None
    token_file: str | os.PathLike[str] | None = None
    ca_file: str | os.PathLike[str] | None = None
    timeout: float | None = None
    retries: int | None = None

    def to_runtime_options(self) -> RuntimeOptions:
        """Return the options that the engines read, with the default thread count resolved."""
        threads = available_threads() if self.threads is None else self.threads
        return RuntimeOptions(threads, self.engine, self.device, self.max_memory_mb)


def load(
    bundle: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: str = "cpu",
    engine: str = "auto",
    profile: str | None = None,
    rule: str | None = None,
    operating_point: str | None = None,
    max_memory_mb: int | None = None,
    allow_untrained: bool = False,
    cloud: str | None = None,
    placement: str | None = None,
    token_file: str | os.PathLike[str] | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    retries: int | None = None,
) -> Model:
    """Load a bundle for inference.

    Large networks load on first use, or at `Model.warm_up`. The first load of a bundle on a CPU
    compiles them into the cache, and runs the bundle's self-test.

    Args:
        bundle: The path of a bundle file, or a shipped one: "wdbc", "lymph-node", "mammo-mass".
        threads: The number of CPU threads. The default is the smaller of the CPU affinity and the
            container's quota.
        device: "cpu" or "cuda".
        engine: "native", "onnxruntime", "openvino", or "auto", which is native on a CPU unless
            `bcsdk tune` chose another. ONNX Runtime runs the graphs that native does not support.
        profile: "exact", "balanced" or "fast". The default is balanced where the bundle has it and
            it is faster, or else exact; the placement "auto" requests fast. `Model.profile` names
            the profile that runs.
        rule: One of the bundle's fusion rules, which `bcsdk inspect` lists. The default is the
            first.
        operating_point: One of the rule's operating points. The default is the first.
        max_memory_mb: A limit on peak memory. With it, every network loads immediately.
        allow_untrained: Whether to accept a bundle with random weights, for benchmarks.
        cloud: The URL of a `bcsdk serve` that runs the same bundle. With it, `bundle` may be thin,
            and each result has a `judged` field that says where it was computed.
        placement: What is sent to `cloud`. "split", the default, sends preprocessed pixels;
            "cloud" sends the de-identified image; "auto" sends the preprocessed pixels of the
            cases that take no early exit on this node.
        token_file: The file that holds the token for `cloud`. The default is to read the
            environment variable BCSDK_TOKEN.
        ca_file: A PEM file of the only certificate authorities to trust for `cloud`. The default
            is the system's.
        timeout: How many seconds the server may stay silent. The default is 30.
        retries: How many times a failed request is repeated. The default is 2.

    Returns:
        A thread-safe model.

    Raises:
        BundleError: The bundle is missing, corrupt, untrusted or untrained, or does not load on
            this device.
        UsageError: An option is invalid, or the model does not fit in `max_memory_mb`.
    """
    return load_model(
        bundle,
        LoadOptions(
            threads=threads,
            device=device,
            engine=engine,
            profile=profile,
            rule=rule,
            operating_point=operating_point,
            max_memory_mb=max_memory_mb,
            allow_untrained=allow_untrained,
            cloud=cloud,
            placement=placement,
            token_file=token_file,
            ca_file=ca_file,
            timeout=timeout,
            retries=retries,
        ),
    )


def load_model(
    source: str | os.PathLike[str],
    options: LoadOptions,
    *,
    wrap_stage: StageWrapper | None = None,
    retry_policy: RetryPolicy | None = None,
    column_headers: Sequence[tuple[str, str]] = (),
) -> Model:
    """Load a bundle as `load` does. See `create_local_executor` for `wrap_stage`.

    `column_headers` is for the cases that `Model.parser` reads from files; see `ColumnAliases`.
    """
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "seek"):
        raise UsageError(f"the bundle must be a path or a name; got {type(source).__name__}")
    for name in _SERVER_OPTION_NAMES:
        if options.cloud is None and getattr(options, name) is not None:
            raise UsageError(
                f"--{name.replace('_', '-')} is for use with a server; give its URL with --cloud"
            )
    runtime_options = options.to_runtime_options()
    with Bundle(source, allow_thin=options.cloud is not None) as bundle:
        if bundle.manifest.card.untrained and not options.allow_untrained:
            raise BundleError(
                f"{bundle.origin} is untrained, so its predictions are meaningless; time it with "
                "`bcsdk bench`, or train the recipe on data"
            )
        if bundle.manifest.card.classes_assumed:
            log_warning("warning: %s", CLASSES_ASSUMED_WARNING)
        if options.cloud is None:
            executor: Executor = create_local_executor(
                bundle,
                runtime_options,
                rule=options.rule,
                operating_point=options.operating_point,
                profile=options.profile,
                wrap_stage=wrap_stage,
            )
        else:
            from bcsdk.fog.executor import FogExecutor

            placement = "split" if options.placement is None else options.placement
            validate_choice("the placement", placement, PLACEMENTS)
            executor = FogExecutor(
                bundle,
                runtime_options,
                create_http_client(options, retry_policy),
                placement=placement,
                rule=options.rule,
                operating_point=options.operating_point,
                profile=options.profile,
                wrap_stage=wrap_stage,
            )
    return Model(bundle.manifest, executor, column_headers)


def create_http_client(options: LoadOptions, retry_policy: RetryPolicy | None = None) -> HttpClient:
    """Create a client for `options.cloud`. `options.retries` overrides the policy's count."""
    from bcsdk.fog.circuit_breaker import RetryPolicy
    from bcsdk.fog.client import HttpClient

    retry_policy = retry_policy or RetryPolicy()
    if options.retries is not None:
        retry_policy = replace(retry_policy, retry_count=options.retries)
    return HttpClient(
        options.cloud or "",
        token_file=options.token_file,
        ca_file=options.ca_file,
        timeout=options.timeout,
        retry_policy=retry_policy,
    )
