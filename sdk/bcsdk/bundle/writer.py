"""Writes new bundles, and thin or signed copies of existing ones."""

import hashlib
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from bcsdk.bundle.archive import (
    LARGE_FILE_BYTES,
    MANIFEST_NAME,
    SIGNATURES_NAME,
    THIN_MARKER_NAME,
    Bundle,
)
from bcsdk.bundle.manifest import FORMAT_VERSION, FileEntry, Manifest
from bcsdk.bundle.partition import get_node_files


def write_bundle(output: BinaryIO, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Write a bundle in the current format, and list `files`. The output is reproducible."""
    entries = {
        name: FileEntry(len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()
    }
    manifest = msgspec.structs.replace(manifest, format_version=FORMAT_VERSION, files=entries)
    encoded = msgspec.json.encode(manifest)
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in {MANIFEST_NAME: msgspec.json.format(encoded, indent=1), **files}.items():
            _write_entry(archive, name, data)


def copy_bundle(
    bundle: Bundle, output: BinaryIO, *, thin: bool = False, signatures: bytes | None = None
) -> None:
    """Write a copy of `bundle` with the same digest, optionally thin or with new `signatures`."""
    omitted = bundle.omitted_files.union(get_omittable_files(bundle.manifest) if thin else ())
    with zipfile.ZipFile(output, "w") as archive:
        _write_entry(archive, MANIFEST_NAME, bundle.manifest_bytes)
        if signatures := signatures or bundle.signatures:
            _write_entry(archive, SIGNATURES_NAME, signatures)
        if omitted:
            _write_entry(archive, THIN_MARKER_NAME, b"")
        for name in bundle.manifest.files:
            if name not in omitted:
                _write_entry(archive, name, bundle.read_file(name))


def get_omittable_files(manifest: Manifest) -> frozenset[str]:
    """Return the large files that a node does not need when a server runs the networks."""
    large_files = {name for name, entry in manifest.files.items() if entry.size > LARGE_FILE_BYTES}
    return frozenset(large_files - get_node_files(manifest))


def _write_entry(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    is_weights = len(data) > LARGE_FILE_BYTES or name.endswith(".npy")
    archive.writestr(
        zipfile.ZipInfo(name), data, zipfile.ZIP_STORED if is_weights else zipfile.ZIP_DEFLATED
    )
