"""Opens a slide with OpenSlide, and reads regions of its levels.

Only the levels are read. The label and the macro image may show the patient's name, and so may
OpenSlide's error messages, which quote the header: none of them is passed on.
"""

import collections
import contextlib
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

import cv2
import numpy as np
import openslide
from PIL import Image
from PIL.TiffImagePlugin import IMAGEDESCRIPTION

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.reader import open_regular_file
from bcsdk.slides.tiff_levels import DamagedRegionError, JpegLevel, read_tiff_directories
from bcsdk.types import Array, Box

MAX_SLIDE_SIDE = 1 << 20

_CACHE_BYTES = 16 << 20  # of decoded tiles, for all handles of one slide
_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")  # whose stored tiles abut
_ASSOCIATED_IMAGE_PATTERN = re.compile(r"(?im)^(label|macro)\b")
_MAX_SCALE_MISMATCH = 0.02  # between a level's axes, beyond the rounding of its size
_PROBE_SIDE = 16
_STRIP_HEIGHT = 256  # OpenSlide's pixels are copied three times, so a call reads few of them


class Level(NamedTuple):
    """One resolution of a slide. `downsample` is the side of its pixels in level-0 pixels."""

    number: int
    width: int
    height: int
    downsample: float


class Slide:
    """An open slide. Reading is thread-safe. Raises InputError if `path` is not a valid slide.

    Attributes:
        levels: From the finest to the coarsest.
        bounds: The scanned area, in level-0 pixels.
        recorded_mpp: The width and height of a level-0 pixel in micrometers, if the file has them.
        is_identifying: Whether a DICOM header says that the pixels identify the patient.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = open_regular_file(path)
        self._cache = openslide.OpenSlideCache(_CACHE_BYTES)
        self._idle_handles = collections.deque[openslide.OpenSlide]()
        self._jpeg_levels: dict[int, JpegLevel] = {}
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file and the handles."""
        self._file.close()
        while self._idle_handles:
            self._idle_handles.pop().close()

    def read_region(self, level: Level, box: Box) -> Array:
        """Return the RGB pixels of `box`, in pixels of `level`. Unscanned pixels are white.

        Raise DamagedRegionError if a stored tile is unreadable.
        """
        left, top, width, height = box
        if left >= level.width or top >= level.height:
            return np.full((height, width, 3), 255, np.uint8)
        inside = left, top, min(width, level.width - left), min(height, level.height - top)
        jpeg_level = self._jpeg_levels.get(level.number)
        pixels = jpeg_level.read_region(inside) if jpeg_level else None
        if pixels is None:
            pixels = self._read_with_openslide(level, inside)
        if inside == box:
            return pixels
        margins = 0, height - inside[3], 0, width - inside[2]
        return cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=(255, 255, 255))

    def _read_header(self) -> None:
        try:
            with self._borrow_handle() as handle:
                properties = dict(handle.properties)
                sizes = zip(handle.level_dimensions, handle.level_downsamples, strict=True)
        except openslide.OpenSlideError:
            raise InputError(
                "the slide is truncated, corrupt, or in a format that OpenSlide does not read; "
                "copy it again with any files that belong to it, or save it as a tiled TIFF",
                ErrorCode.CORRUPT_FILE,
            ) from None
        levels = [Level(number, *size, scale) for number, (size, scale) in enumerate(sizes)]
        _, width, height, _ = levels[0]
        if max(width, height) > MAX_SLIDE_SIDE:
            raise InputError(
                f"the slide is {width}x{height}, over the limit of {MAX_SLIDE_SIDE:,} pixels per "
                "side",
                ErrorCode.LIMIT_EXCEEDED,
            )
        self.levels = [level for level in levels if _has_same_aspect_ratio(level, levels[0])]
        self.bounds = _parse_bounds(properties, width, height)
        self.recorded_mpp = _parse_mpp(properties)
        self.is_identifying = properties.get("dicom.BurnedInAnnotation") == "YES"
        if properties[openslide.PROPERTY_NAME_VENDOR] in _TIFF_VENDORS:
            self._read_tiff_levels()

    def _read_tiff_levels(self) -> None:
        """Prepare direct reading, and drop a tiled label that OpenSlide takes for a level."""
        directories = {d.size: d for d in reversed(read_tiff_directories(self._path))}
        for level in list(self.levels):
            if (directory := directories.get((level.width, level.height))) is None:
                continue
            description = str(directory.tags.get(IMAGEDESCRIPTION, ""))
            if level.number and _ASSOCIATED_IMAGE_PATTERN.search(description):
                self.levels.remove(level)
                continue
            # OpenSlide is the reference for the colors, and reads a level that fails this check.
            # At the origin it does not interpolate.
            probe = 0, 0, min(level.width, _PROBE_SIDE), min(level.height, _PROBE_SIDE)
            with contextlib.suppress(DamagedRegionError, OverflowError, TypeError, ValueError):
                jpeg_level = JpegLevel(self._file, directory)
                pixels = jpeg_level.read_region(probe)
                if pixels is not None and (pixels == self._read_with_openslide(level, probe)).all():
                    self._jpeg_levels[level.number] = jpeg_level

    def _read_with_openslide(self, level: Level, box: Box) -> Array:
        left, top, width, height = box
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            with self._borrow_handle() as handle:
                for start in range(0, height, _STRIP_HEIGHT):
                    strip = pixels[start : start + _STRIP_HEIGHT]
                    x, y = (round(edge * level.downsample) for edge in (left, top + start))
                    region = handle.read_region((x, y), level.number, (width, len(strip)))
                    cv2.cvtColor(_composite_over_white(region), cv2.COLOR_RGBA2RGB, strip)
        except openslide.OpenSlideError:
            raise DamagedRegionError from None
        return pixels

    @contextlib.contextmanager
    def _borrow_handle(self) -> Iterator[openslide.OpenSlide]:
        """One error makes a handle fail forever, so threads share none, and a failed one closes."""
        try:
            handle = self._idle_handles.pop()
        except IndexError:
            handle = openslide.OpenSlide(os.path.abspath(self._path))
            handle.set_cache(self._cache)
        try:
            yield handle
        except BaseException:
            handle.close()
            raise
        self._idle_handles.append(handle)


def _composite_over_white(region: Image.Image) -> Array:
    pixels = np.asarray(region)
    if cv2.extractChannel(pixels, 3).min() == 255:
        return pixels
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))


def _has_same_aspect_ratio(level: Level, base: Level) -> bool:
    """A level with other proportions is an associated image, or is padded."""
    error = abs(level.width * base.height - level.height * base.width) / max(
        base.width, base.height
    )
    return error <= 1 + _MAX_SCALE_MISMATCH * min(level.width, level.height)


def _parse_bounds(properties: dict[str, str], width: int, height: int) -> Box:
    defaults = {"x": 0, "y": 0, "width": width, "height": height}
    x, y, bounds_width, bounds_height = (
        int(properties.get(f"openslide.bounds-{name}", default))
        for name, default in defaults.items()
    )
    left = max(x, 0)
    top = max(y, 0)
    return left, top, min(x + bounds_width, width) - left, min(y + bounds_height, height) - top


def _parse_mpp(properties: dict[str, str]) -> tuple[float, float] | None:
    x, y = (float(properties.get(f"openslide.mpp-{axis}", "nan")) for axis in "xy")
    return (x, y) if math.isfinite(x + y) else None
