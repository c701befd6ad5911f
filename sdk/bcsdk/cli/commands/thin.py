"""`bcsdk thin`."""

import os

import click

from bcsdk.cli import options
from bcsdk.jobs.bundles import write_thin_bundle


@click.command()
@options.bundle_argument()
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    required=True,
    metavar="THIN",
    help="The path of the thin bundle.",
)
def thin_command(bundle_path: str, output_path: str) -> None:
    """Copy a bundle without its large networks, for a node that sends its cases to a server.

    \b
    Example:
      bcsdk thin model.bcsdk -o thin.bcsdk

    The copy keeps the manifest, the digest and the signatures. It runs only with --cloud URL.
    """
    names = ", ".join(write_thin_bundle(bundle_path, output_path))
    contents = f"without {names}" if names else "complete: it has no large network to omit"
    print(f"Wrote {output_path}, {os.path.getsize(output_path) / 1e6:.1f} MB, {contents}")
