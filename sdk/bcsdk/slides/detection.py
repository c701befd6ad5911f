"""Recognizes the files of slides, and hashes them. This module imports no image library."""

import contextlib
import hashlib
import os

from bcsdk.bundle.input_spec import MIN_SLIDE_TILES_PER_SIDE
from bcsdk.images.reader import SLIDE_SUFFIXES, detect_format, get_suffix

_SAMPLE_BYTES = 1 << 18
_MAX_SAMPLE_COUNT = 64


def is_slide_file(path: str, tile_size: int) -> bool:
    """Return whether a model with tiles of `tile_size` pixels reads `path` as a slide."""
    if get_suffix(path) in SLIDE_SUFFIXES:
        return True
    if (format_name := _detect_file_format(path)) not in ("tiff", "dicom"):
        return False
    from openslide import OpenSlide

    from bcsdk.slides.tiff_levels import read_tiff_directories

    # By its tiles, a truncated pyramid is still a slide, although OpenSlide does not recognize it.
    if format_name == "tiff" and (directories := read_tiff_directories(path)):
        return max(max(item.size) for item in directories) >= MIN_SLIDE_TILES_PER_SIDE * tile_size
    return OpenSlide.detect_format(path) is not None


class SeriesFilter:
    """Selects one file of each DICOM slide, whose levels and label are separate files."""

    def __init__(self) -> None:
        self._first_paths: dict[tuple[str, str], str] = {}  # by directory and series

    def is_repeated(self, path: str) -> bool:
        """Return whether an earlier call named another file of the slide at `path`."""
        if (series_uid := _read_series_uid(path)) is None:
            return False
        key = os.path.dirname(os.path.abspath(path)), series_uid
        return self._first_paths.setdefault(key, path) != path


def compute_slide_hash(path: str, *settings: object) -> str:
    """Return a 64-bit hash of a slide's files and of `settings`.

    Reading a large file whole could take longer than its prediction, so it contributes samples of
    its content, and its modification time.
    """
    from isal import isal_zlib

    digest = hashlib.blake2b(repr(settings).encode(), digest_size=8)
    for file_path in _list_slide_files(path):
        with contextlib.suppress(OSError), open(file_path, "rb") as file:
            status = os.fstat(file.fileno())
            step = max(_SAMPLE_BYTES, status.st_size // _MAX_SAMPLE_COUNT)
            is_sampled = step > _SAMPLE_BYTES
            digest.update(repr((status.st_size, is_sampled and status.st_mtime_ns)).encode())
            for offset in range(0, status.st_size, step):
                sample = os.pread(file.fileno(), _SAMPLE_BYTES, offset)
                digest.update(isal_zlib.crc32(sample).to_bytes(4))
    return digest.hexdigest()


def _list_slide_files(path: str) -> list[str]:
    """Return `path`, and the data files of a MIRAX slide or the other files of a DICOM series."""
    paths = [path]
    if get_suffix(path) == "mrxs":
        paths += [p for p in _list_paths(os.path.splitext(path)[0]) if p.endswith(".dat")]
    elif series_uid := _read_series_uid(path):
        siblings = _list_paths(os.path.dirname(os.path.abspath(path)))
        paths = [
            sibling for sibling in siblings if _read_series_uid(sibling) == series_uid
        ] or paths
    return list(filter(os.path.isfile, paths))


def _list_paths(directory: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
    return []


def _read_series_uid(path: str) -> str | None:
    if _detect_file_format(path) != "dicom":
        return None
    import pydicom

    from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output

    # Opening the slide reports an invalid header.
    with contextlib.suppress(ValueError), suppress_decoder_output("DICOM", "invalid header"):
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(header.SeriesInstanceUID)
    return None


def _detect_file_format(path: str) -> str | None:
    if os.path.isfile(path):  # opening a named pipe could block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return detect_format(file)
    return None
