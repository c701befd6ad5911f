"""`bcsdk models`."""

import click
import msgspec

from bcsdk.jobs.bundles import list_shipped_models
from bcsdk.reporting.text import align_columns


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array, with paths and digests.")
def models_command(as_json: bool) -> None:
    """List the bundles that ship in the package. Any command takes their names as BUNDLE.

    \b
    Examples:
      bcsdk models
      bcsdk models --json

    `bcsdk inspect NAME` shows a model's training data, license, limits and measured accuracy.
    """
    models = list_shipped_models()
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(models)).decode())
        return
    rows = [
        (model.name, model.version, f"{model.size_bytes / 1e6:.1f} MB", model.intended_use)
        for model in models
    ]
    print(align_columns([("name", "version", "size", "intended use"), *rows]))
