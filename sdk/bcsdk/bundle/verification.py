"""Checksum verification that is cached between runs, for a fast start."""

from bcsdk.bundle.archive import LARGE_FILE_BYTES, Bundle
from bcsdk.system import cache

_CACHE_KIND = "verified"


def verify_files_cached(bundle: Bundle) -> None:
    """Verify a bundle's files, skipping large ones if the unchanged bundle has passed before.

    `Bundle.read_file` still verifies every file that it returns.
    """
    large_files = [n for n, entry in bundle.manifest.files.items() if entry.size > LARGE_FILE_BYTES]
    if not large_files or (signature := bundle.file_signature) is None:
        bundle.verify_files()
        return
    # The device and inode are not in the key, because they can change when a volume is remounted.
    name = cache.compute_fingerprint(
        bundle.digest, (signature.size, signature.mtime_ns, signature.ctime_ns)
    )
    if cache.read_entry(_CACHE_KIND, name) is None:
        bundle.verify_files()
        cache.write_entry(_CACHE_KIND, name, b"")
    else:
        bundle.verify_files(skipped_files=large_files)
