"""Replace a node's bundle with the one that its server runs, or roll back to the previous one.

The bundle's path changes only by an atomic rename, so it always holds a complete, tested bundle.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec

from bcsdk import wire
from bcsdk.bundle import Manifest
from bcsdk.bundle.archive import (
    MAX_MANIFEST_BYTES,
    MAX_UNPACKED_BYTES,
    SHIPPED_BUNDLES,
    Bundle,
    wrap_bundle_errors,
)
from bcsdk.bundle.trust import get_trusted_keys_path
from bcsdk.bundle.writer import get_omittable_files
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError, LinkError, UsageError
from bcsdk.fog.client import HttpClient
from bcsdk.fog.executor import FogExecutor
from bcsdk.runtime.model import Model
from bcsdk.runtime.self_test import run_model_self_test, run_self_test
from bcsdk.system.files import atomic_write, lock_file, move_durably, name_os_errors, write_durably

MAX_DOWNLOAD_BYTES = MAX_UNPACKED_BYTES + 2 * MAX_MANIFEST_BYTES
_MAX_METADATA_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


@contextlib.contextmanager
def open_updater(path: str) -> Iterator[BundleUpdater]:
    """Yield an updater for `path`, holding a lock that excludes other updates of it."""
    if path in SHIPPED_BUNDLES:
        raise UsageError(f"{path} is part of the package; give a file path, and --name")
    real_path = Path(os.path.realpath(path))
    if real_path.is_dir() or not real_path.parent.is_dir():
        raise UsageError(f"{path} must name a file in an existing directory")
    with lock_file(Path(f"{real_path}.lock"), f"another `bcsdk update` of {path} is running"):
        yield BundleUpdater(real_path)


class BundleUpdater:
    """Updates one bundle file. Each public method returns a one-line summary of its effect."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._previous_path = Path(f"{path}.previous")
        self._rolled_back_path = Path(f"{path}.rolled-back")  # holds a digest not to install again

    def update(
        self,
        client: HttpClient,
        options: RuntimeOptions,
        *,
        name: str | None = None,
        thin: bool | None = None,
    ) -> str:
        """Download, verify, self-test and install the server's bundle.

        `name` and `thin` default to those of the installed bundle.
        """
        if get_trusted_keys_path() is None:
            raise UsageError(
                "this device has no trusted keys, so it cannot verify the signature of an update; "
                "see `bcsdk sign --help`"
            )
        installed = _open_unverified(self._path)
        if not (name := name or (installed.manifest.name if installed else None)):
            raise UsageError(f"there is no bundle at {self._path} yet; give the model's --name")
        thin = bool(installed and installed.omitted_files) if thin is None else thin
        route = f"/v2/models/{quote(name, safe='')}"
        identity = _fetch_identity(client, route)
        verified = _open_verified(self._path)
        if verified and verified.digest == identity.digest:
            expected_omitted = get_omittable_files(verified.manifest) if thin else frozenset()
            if verified.omitted_files == expected_omitted:
                return f"{self._path} is up to date: {_describe_bundle(verified)}"
        rolled_back = self._rolled_back_path
        if rolled_back.exists() and identity.digest in rolled_back.read_text().split():
            return f"Skipping the bundle that was rolled back; delete {rolled_back} to allow it"
        download_path = Path(f"{self._path}.offered")
        try:
            _download_bundle(
                client, route + ("/bundle?thin=1" if thin else "/bundle"), download_path
            )
            with Bundle(download_path, allow_thin=thin) as new, wrap_bundle_errors(new.origin):
                if new.digest != identity.digest:
                    raise BundleError("its digest differs from the server's metadata; try again")
                _validate_successor(new.manifest, name, installed.manifest if installed else None)
                _validate_signing_time(new, self._path)
                new.verify_files()
                _run_update_self_test(new, options, client, identity)
            if verified and verified.digest != new.digest:
                with self._path.open("rb") as source, atomic_write(self._previous_path) as backup:
                    shutil.copyfileobj(source, backup)
                shutil.copymode(self._path, self._previous_path)
            if self._path.exists():
                shutil.copymode(self._path, download_path)
            move_durably(download_path, self._path)
        except BundleError as error:  # the message must not name a file that is about to be deleted
            raise BundleError(
                str(error).replace(str(download_path), "the server's bundle")
            ) from None
        finally:
            download_path.unlink(missing_ok=True)
        return f"Updated {self._path} to {_describe_bundle(new)}"

    def roll_back(self) -> str:
        """Restore the bundle that the last update replaced."""
        if not self._previous_path.exists():
            raise UsageError(
                f"cannot roll back without {self._previous_path}, which an update saves"
            )
        with Bundle(self._previous_path, allow_thin=True) as previous:
            previous.verify_files()
        if (installed := _open_unverified(self._path)) and installed.digest != previous.digest:
            # Otherwise a scheduled update would undo the rollback.
            write_durably(self._rolled_back_path, f"{installed.digest}\n".encode())
        move_durably(self._previous_path, self._path)
        return f"Rolled {self._path} back to {_describe_bundle(previous)}"


def _open_unverified(path: Path) -> Bundle | None:
    """Read which model the node is meant to run, whoever signed the bundle."""
    with (
        contextlib.suppress(BundleError),
        Bundle(path, allow_thin=True, verify_signature=False) as bundle,
    ):
        return bundle
    return None


def _open_verified(path: Path) -> Bundle | None:
    """Return the bundle if it is intact and trusted. Any other is replaced without a backup."""
    with contextlib.suppress(BundleError), Bundle(path, allow_thin=True) as bundle:
        bundle.verify_files()
        return bundle
    return None


def _describe_bundle(bundle: Bundle) -> str:
    text = f"{bundle.manifest.name}, version {bundle.manifest.version}, digest {bundle.digest[:12]}"
    return f"{text}, thin" if bundle.omitted_files else text


def _fetch_identity(client: HttpClient, route: str) -> wire.ModelIdentity:
    with client.open_stream(route) as response:
        body = response.read(_MAX_METADATA_BYTES)
    try:
        return msgspec.json.decode(body, type=wire.ModelMetadata).parameters
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError(f"{client.url} returned invalid model metadata: {error}") from None


def _download_bundle(client: HttpClient, route: str, path: Path) -> None:
    with client.open_stream(route) as response, name_os_errors(path), path.open("wb") as file:
        for chunk in response.stream(_CHUNK_BYTES):
            if file.tell() + len(chunk) > MAX_DOWNLOAD_BYTES:
                raise BundleError(f"the server's bundle exceeds {MAX_DOWNLOAD_BYTES >> 20} MB")
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def _validate_successor(new: Manifest, name: str, old: Manifest | None) -> None:
    """Check that `new` suits this node. One key signs many models, so a signature is not enough."""
    if new.name != name:
        raise BundleError(f"it contains the model {new.name}; expected {name}")
    if new.card.untrained:
        raise BundleError("it is untrained, so its predictions are meaningless")
    if old and old.name == name and _describe_input(old) != _describe_input(new):
        raise BundleError(
            f"input mismatch: the update has {_describe_input(new)}, and the installed bundle has "
            f"{_describe_input(old)}; download it to a different path"
        )


def _describe_input(manifest: Manifest) -> str:
    image = manifest.inputs.image
    return f"subject={image.subject}, framing={image.framing}" if image else "no image input"


def _validate_signing_time(new: Bundle, path: Path) -> None:
    """Reject a downgrade: a withdrawn bundle is still signed, so a server could offer it again."""
    try:
        with Bundle(path, allow_thin=True) as old:
            if old.digest == new.digest or old.signed_at <= new.signed_at:
                return
    except BundleError:  # no bundle is installed, or no trusted key signed it
        return
    raise BundleError(
        f"it was signed at {new.signed_at}, before the installed bundle ({old.signed_at}); to "
        "downgrade, sign it again and publish that"
    )


def _run_update_self_test(
    bundle: Bundle, options: RuntimeOptions, client: HttpClient, identity: wire.ModelIdentity
) -> None:
    if not bundle.omitted_files:
        run_self_test(bundle, options)
        return
    # A thin bundle is tested as it will be used: preprocessing here, and inference on the server.
    executor = FogExecutor(
        bundle,
        options,
        client,
        placement="split",
        rule=identity.rule,
        operating_point=identity.operating_point,
        profile="exact",
    )
    run_model_self_test(bundle, Model(bundle.manifest, executor), "this node and the server")
