"""`bcsdk sign`."""

import os
import sys
from pathlib import PurePath

import click

from bcsdk.bundle import signing
from bcsdk.bundle.archive import SHIPPED_BUNDLES
from bcsdk.cli import options
from bcsdk.errors import UsageError
from bcsdk.jobs.bundles import sign_bundle
from bcsdk.reporting.text import escape_control_characters


@click.command()
@options.bundle_argument(required=False, metavar="[BUNDLE]")
@click.option(
    "--key",
    "existing_key_path",
    type=options.PATH,
    metavar="FILE",
    help="The secret key to sign with. Without BUNDLE, print its public key.",
)
@click.option(
    "--new-key",
    "new_key_path",
    type=options.PATH,
    metavar="FILE",
    help="Write a new secret key to this file, and print its public key.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    metavar="BUNDLE",
    help="Write a signed copy. Default: sign in place.",
)
def sign_command(
    bundle_path: str | None,
    existing_key_path: str | None,
    new_key_path: str | None,
    output_path: str | None,
) -> None:
    """Sign a bundle, or create a signing key.

    \b
    Examples:
      bcsdk sign --new-key release.key > trusted-keys
      bcsdk sign model.bcsdk --key release.key

    A device that lists public keys in /etc/bcsdk/trusted-keys, or in the file that
    BCSDK_TRUSTED_KEYS names, accepts only bundles that one of them has signed. Signing does not
    change the digest.
    """
    key_path = existing_key_path or new_key_path
    if not key_path or (existing_key_path and new_key_path):
        raise UsageError("exactly one of --key and --new-key is required")
    if bundle_path in SHIPPED_BUNDLES and not output_path:
        raise UsageError(f"{bundle_path} is part of the package; use -o FILE for a signed copy")
    if output_path and not bundle_path:
        raise UsageError("-o names the signed copy, so it requires BUNDLE")
    if output_path and os.path.realpath(output_path) == os.path.realpath(key_path):
        raise UsageError(f"the output would overwrite the key {key_path}; choose another path")
    key = signing.create_key_file(key_path) if new_key_path else signing.read_secret_key(key_path)
    if new_key_path or not bundle_path:
        print(signing.format_public_key(key), escape_control_characters(PurePath(key_path).stem))
    if bundle_path:
        digest = sign_bundle(bundle_path, key, output_path or bundle_path)
        print(f"Signed {output_path or bundle_path}, digest {digest}", file=sys.stderr)
