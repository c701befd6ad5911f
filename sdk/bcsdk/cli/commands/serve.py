"""`bcsdk serve`."""

from typing import Any

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError, require_extra
from bcsdk.loading import LoadOptions
from bcsdk.server.settings import ServerSettings, get_default_audit_path
from bcsdk.service.endpoint import Endpoint

_DEFAULT_REPLICA_COUNT = 2


@click.command()
@options.bundle_argument("bundle_paths", nargs=-1, required=True, metavar="BUNDLE...")
@options.address_options(8000, "TLS and tokens")
@click.option(
    "--tokens",
    "tokens_path",
    type=options.PATH,
    metavar="FILE",
    help="Accept only the nodes that `bcsdk token` has added to this file.",
)
@click.option(
    "--audit",
    "audit_path",
    type=options.PATH,
    metavar="FILE",
    help="The audit log. Default: ~/.local/state/bcsdk/audit.jsonl.",
)
@click.option("--no-audit", is_flag=True, help="Write no audit log.")
@click.option(
    "--max-body-mb",
    type=options.POSITIVE_INT,
    default=ServerSettings.max_body_mb,
    show_default=True,
    metavar="MB",
    help="Reject larger requests. All request buffers together are limited to four times this.",
)
@click.option(
    "--max-queue",
    type=options.POSITIVE_INT,
    default=ServerSettings.max_queue,
    show_default=True,
    metavar="N",
    help="Respond with 429 while this many images are queued.",
)
@options.ray_option
@click.option(
    "--replicas",
    "replica_count",
    type=options.POSITIVE_INT,
    metavar="N",
    help=f"The replica count, with --ray. Default: {_DEFAULT_REPLICA_COUNT}.",
)
@options.model_options
@options.allow_untrained_option
def serve_command(
    bundle_paths: tuple[str, ...],
    host: str,
    port: int,
    certificate_path: str | None,
    key_path: str | None,
    tokens_path: str | None,
    audit_path: str | None,
    no_audit: bool,
    max_body_mb: int,
    max_queue: int,
    ray_address: str | None,
    replica_count: int | None,
    **load_options: Any,
) -> None:
    """Serve bundles over HTTP, with the Open Inference Protocol (KServe v2).

    \b
    Examples:
      bcsdk serve wdbc
      bcsdk serve histology.bcsdk mammo.bcsdk --port 9000
      bcsdk serve model.bcsdk --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem --tokens tokens

    A new file at a BUNDLE's path is self-tested and then replaces the loaded model. SIGTERM or
    Ctrl-C stops the server once the accepted requests are complete.
    """
    if no_audit and audit_path is not None:
        raise UsageError("--audit and --no-audit are mutually exclusive")
    if replica_count and not ray_address:
        raise UsageError("--replicas requires --ray")
    with require_extra("serve", "bcsdk serve"):
        from bcsdk.server.transport import run_server

    endpoint = Endpoint(host, port, certificate_path, key_path)
    settings = ServerSettings(
        bundle_paths,
        LoadOptions(**load_options),
        tokens_path,
        None if no_audit else audit_path or get_default_audit_path(),
        max_body_mb,
        max_queue,
    )
    if ray_address:
        from bcsdk.cluster.replicas import run_replicas

        run_replicas(ray_address, replica_count or _DEFAULT_REPLICA_COUNT, settings, endpoint)
    else:
        run_server(settings, endpoint)
