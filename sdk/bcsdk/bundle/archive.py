"""Reads a bundle file: a zip archive of manifest.json and the data files that it lists."""

import contextlib
import hashlib
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO, BinaryIO, Self, cast

from bcsdk.bundle.manifest import FileEntry, parse_manifest
from bcsdk.bundle.onnx_validation import validate_onnx_graph
from bcsdk.bundle.trust import enforce_trust_policy
from bcsdk.errors import BundleError
from bcsdk.stages import Network
from bcsdk.system.files import get_file_signature

MANIFEST_NAME = "manifest.json"
# The manifest lists neither of these two entries, so they do not affect the digest.
SIGNATURES_NAME = "signatures.json"
THIN_MARKER_NAME = "thin"  # an empty entry, which marks absent files as deliberately omitted
MAX_SIGNATURES_BYTES = 16 << 10
MAX_MANIFEST_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 2 << 30
# Larger files are weights. They compress poorly, and decompressing them would slow every start.
LARGE_FILE_BYTES = 1 << 20
SHIPPED_BUNDLES = {
    name: os.path.join(os.path.dirname(os.path.dirname(__file__)), "bundles", f"{name}.bcsdk")
    for name in ("wdbc", "lymph-node", "mammo-mass")
}


def resolve_bundle_path(name: str | os.PathLike[str]) -> str:
    """Return the path of the shipped bundle called `name`, or else `name` itself."""
    path = os.fspath(name)
    return SHIPPED_BUNDLES.get(path, path)


@contextlib.contextmanager
def wrap_bundle_errors(origin: str) -> Iterator[None]:
    """Convert bundle, I/O and zip errors in the block to a BundleError that names `origin`."""
    prefix = f"cannot use {origin}: "
    try:
        yield
    except BundleError as error:
        raise BundleError(prefix + str(error).removeprefix(prefix)) from None
    except OSError as error:
        raise BundleError(prefix + str(error.strerror or error)) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise BundleError(f"{prefix}it is damaged or not a bundle ({error})") from None


class Bundle:
    """An open bundle. Every file is verified against its checksum when it is read.

    Args:
        source: A path, the name of a shipped bundle, or a binary file.
        allow_thin: Accept a bundle whose large networks are omitted.
        verify_signature: Enforce the device's trusted keys. Disable this only for a bundle that
            the caller has just created or is about to sign.

    Attributes:
        origin: The bundle's name in messages.
        manifest_bytes: The content of manifest.json.
        digest: The SHA-256 of the manifest, which contains the SHA-256 of every file.
        signatures: The content of signatures.json, if there is one.
        signed_at: The time of the latest trusted signature, or "" if none was required.
        file_signature: The state of the file when it was opened, if `source` is a path.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | BinaryIO,
        *,
        allow_thin: bool = False,
        verify_signature: bool = True,
    ) -> None:
        file = resolve_bundle_path(source) if isinstance(source, str | os.PathLike) else source
        self.origin = file if isinstance(file, str) else "the bundle"
        self.path = os.path.abspath(file) if isinstance(file, str) else None
        self._verified_files: set[str] = set()
        with wrap_bundle_errors(self.origin):
            self._archive = zipfile.ZipFile(file)
            self.file_signature = (
                get_file_signature(cast(IO[bytes], self._archive.fp).fileno(), include_ctime=True)
                if self.path
                else None
            )
            self.manifest_bytes = self._read_entry(MANIFEST_NAME, MAX_MANIFEST_BYTES)
            self.digest = hashlib.sha256(self.manifest_bytes).hexdigest()
            entry_names = self._archive.NameToInfo.keys()
            self.signatures = (
                self._read_entry(SIGNATURES_NAME, MAX_SIGNATURES_BYTES)
                if SIGNATURES_NAME in entry_names
                else None
            )
            # The signature is verified first, so that an untrusted manifest is never parsed.
            self.signed_at = (
                enforce_trust_policy(self.signatures, self.digest) if verify_signature else ""
            )
            self.manifest = parse_manifest(self.manifest_bytes)
            total_bytes = sum(entry.size for entry in self.manifest.files.values())
            if total_bytes > MAX_UNPACKED_BYTES:
                raise BundleError(
                    f"it unpacks to {total_bytes >> 20} MB; "
                    f"the limit is {MAX_UNPACKED_BYTES >> 20} MB"
                )
            self.omitted_files = frozenset(
                self.manifest.files.keys() - entry_names if THIN_MARKER_NAME in entry_names else ()
            )
            if self.omitted_files and not allow_thin:
                raise BundleError(
                    "it is a thin bundle, without its large networks; use it with --cloud URL, "
                    "or get the full bundle"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def get_file_entry(self, name: str) -> FileEntry:
        """Return the manifest's entry for the file `name`."""
        if name not in self.manifest.files:
            raise BundleError(f"its manifest uses {name} and does not list it")
        return self.manifest.files[name]

    def read_file(self, name: str) -> bytes:
        """Return a file's content, after verifying its checksum and validating an ONNX graph."""
        with wrap_bundle_errors(self.origin):
            if name in self.omitted_files:
                raise BundleError(f"it is a thin bundle, without {name}; use the full bundle")
            data = self._read_entry(name, self.get_file_entry(name).size)
            self._verify_checksum(name, hashlib.sha256(data).hexdigest())
            if any(isinstance(s, Network) and s.file == name for s in self.manifest.stages):
                validate_onnx_graph(name, data)
        return data

    def reopen_and_read(self, name: str) -> bytes:
        """Return a file's content after this bundle has been closed."""
        # The digest must match, and its signature was verified when this bundle was opened.
        with Bundle(self.path or self.origin, allow_thin=True, verify_signature=False) as reopened:
            if reopened.digest != self.digest:
                raise BundleError("it was replaced while in use; load it again")
            return reopened.read_file(name)

    def verify_files(self, skipped_files: Collection[str] = ()) -> None:
        """Verify the checksums of the files that have not been read, except `skipped_files`."""
        unverified = self.manifest.files.keys() - self._verified_files - self.omitted_files
        for name in unverified.difference(skipped_files):
            size = self.manifest.files[name].size
            with wrap_bundle_errors(self.origin), self._open_entry(name, size) as file:
                self._verify_checksum(name, hashlib.file_digest(file, "sha256").hexdigest())

    def _verify_checksum(self, name: str, sha256: str) -> None:
        if sha256 != self.get_file_entry(name).sha256:
            raise BundleError(f"{name} does not match its checksum; copy the bundle again")
        self._verified_files.add(name)

    def _read_entry(self, name: str, max_bytes: int) -> bytes:
        with self._open_entry(name, max_bytes) as file:
            return file.read(max_bytes + 1)  # bounded even if the entry's header is false

    def _open_entry(self, name: str, max_bytes: int) -> zipfile.ZipExtFile:
        if (entry := self._archive.NameToInfo.get(name)) is None:
            raise BundleError(f"the archive has no entry {name}")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BundleError(f"{name} must be stored or deflated")
        if entry.file_size > max_bytes:
            raise BundleError(f"{name} has {entry.file_size} bytes; expected at most {max_bytes}")
        return cast(zipfile.ZipExtFile, self._archive.open(entry))
