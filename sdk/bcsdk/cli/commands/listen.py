"""`bcsdk listen`."""

from pathlib import Path
from typing import Any

import click

from bcsdk.cli import options
from bcsdk.errors import require_extra
from bcsdk.loading import LoadOptions
from bcsdk.service.endpoint import Endpoint

spool_option = click.option(
    "--spool",
    "spool_directory",
    type=click.Path(readable=False, path_type=Path),
    default="bcsdk-spool",
    show_default=True,
    metavar="DIRECTORY",
    help="The listener's directory of images and results.",
)


@click.command()
@options.bundle_argument()
@click.option(
    "--allow",
    "allowed_titles",
    multiple=True,
    required=True,
    metavar="AE_TITLE",
    help="Accept images from the client with this AE title. Repeat it for more clients.",
)
@spool_option
@click.option(
    "--max-spool-mb",
    type=options.POSITIVE_INT,
    default=4096,
    show_default=True,
    metavar="MB",
    help="Reject an image if the spooled images would exceed this size.",
)
@options.address_options(11112, "--tls-cert and --caller-ca")
@click.option(
    "--caller-ca",
    "client_ca_path",
    type=options.PATH,
    metavar="FILE",
    help="Require a client certificate that this certificate authority signed.",
)
@options.model_options
@options.cloud_options
def listen_command(
    bundle_path: str,
    allowed_titles: tuple[str, ...],
    spool_directory: Path,
    max_spool_mb: int,
    host: str,
    port: int,
    certificate_path: str | None,
    key_path: str | None,
    client_ca_path: str | None,
    **load_options: Any,
) -> None:
    """Receive DICOM images from a scanner or PACS, and predict on each.

    \b
    Examples:
      bcsdk listen mammo.bcsdk --allow PACS --spool spool
      bcsdk listen thin.bcsdk --allow PACS --cloud https://hub.example:8000 --token-file token
      bcsdk listen mammo.bcsdk --allow PACS --host 0.0.0.0 --port 2762 \\
          --tls-cert node.pem --tls-key node.key --caller-ca scanners.pem

    An image is acknowledged once it is on disk, and deleted once it has a prediction. Reports,
    volumes and other objects that the model cannot take are recorded as skipped. `bcsdk results`
    prints the results. A new file at BUNDLE's path replaces the loaded model.
    """
    with require_extra("serve", "bcsdk listen"):
        from bcsdk.listener.worker import run_listener

    run_listener(
        bundle_path,
        LoadOptions(**load_options),
        Endpoint(host, port, certificate_path, key_path),
        allowed_titles=allowed_titles,
        client_ca_path=client_ca_path,
        spool_directory=spool_directory,
        max_spool_bytes=max_spool_mb << 20,
    )
