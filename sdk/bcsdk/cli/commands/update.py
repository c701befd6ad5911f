"""`bcsdk update`."""

from typing import Any

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError
from bcsdk.loading import LoadOptions, create_http_client
from bcsdk.reporting.text import escape_control_characters


@click.command()
@options.bundle_argument(help="The node's bundle file.")
@click.option("--cloud", metavar="URL", help="A `bcsdk serve` that serves the model.")
@click.option(
    "--rollback",
    is_flag=True,
    help="Restore the bundle from before the last update, and never install the current one again.",
)
@click.option("--name", metavar="NAME", help="The model's name. Default: the name in BUNDLE.")
@click.option(
    "--thin/--no-thin",
    default=None,
    help="Download the bundle without its large networks. Default: thin if BUNDLE is.",
)
@options.connection_options
@options.runtime_options
def update_command(
    bundle_path: str, rollback: bool, name: str | None, thin: bool | None, **keywords: Any
) -> None:
    """Download the signed bundle that a server runs, test it on this device, and replace BUNDLE.

    \b
    Examples:
      bcsdk update mammo.bcsdk --cloud https://hub.example:8000 --token-file token
      bcsdk update new.bcsdk --cloud https://hub.example:8000 --name mammo-stack --thin
      bcsdk update mammo.bcsdk --rollback

    The device must have trusted keys (see `bcsdk sign`). If any step fails, BUNDLE is unchanged. A
    `bcsdk listen` or `bcsdk serve` that runs BUNDLE loads the new file without a restart.
    """
    from bcsdk.fog.update import open_updater

    if rollback == (keywords["cloud"] is not None):
        raise UsageError("exactly one of --cloud and --rollback is required")
    with open_updater(bundle_path) as updater:
        if rollback:
            message = updater.roll_back()
        else:
            load_options = LoadOptions(**keywords)
            message = updater.update(
                create_http_client(load_options),
                load_options.to_runtime_options(),
                name=name,
                thin=thin,
            )
    print(escape_control_characters(message))
