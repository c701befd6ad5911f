"""Find the full-resolution image among a TIFF file's directories."""

import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import TiffImagePlugin as tiff

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import WHOLE_SLIDE_MESSAGE, CorruptImageError

type Tags = dict[int, Any]

_MAX_DIRECTORY_COUNT = 32
_MAX_THUMBNAIL_SIDE = 512
_MIN_THUMBNAIL_REDUCTION = 4
_MIN_SLIDE_SIDE = 4097  # of a tiled image that has no pyramid
_SUBFILE_TYPE_TAG = 254
_REDUCED_BIT = 1
_MASK_BIT = 4
_OLD_SUBFILE_TYPE_TAG = 255
_OLD_REDUCED_TYPE = 2
_IMAGE_DEPTH_TAG = 32997
_METAMORPH_PLANES_TAG = 33629  # has one value per plane
_HAMAMATSU_SLIDE_TAG = 65420
# ImageJ and tifffile can store a stack under one directory, and say so in its description.
_STACK_DESCRIPTION = re.compile(r'(?s)ImageJ=.*\nimages=(?![01]\b)\d|\{.*"truncated": true')
_LONG8_TYPE = 16
_IFD8_TYPE = 18
_UNSIGNED_DTYPES = {3: "u2", 4: "u4", _LONG8_TYPE: "u8"}  # by TIFF type


class _DirectoryParser(tiff.ImageFileDirectory_v2):
    """Also reads the type IFD8, which BigTIFF uses for SubIFDs and Pillow skips."""

    _load_dispatch = tiff.ImageFileDirectory_v2._load_dispatch | {
        _IFD8_TYPE: tiff.ImageFileDirectory_v2._load_dispatch[_LONG8_TYPE]
    }

    def get_tags(self, array_tags: Collection[int]) -> Tags:
        """Return the values. Those of `array_tags` are arrays: Pillow takes 1 us per integer."""
        return {
            tag: np.frombuffer(self._get_tag_data(tag), self._endian + dtype)
            if tag in array_tags and (dtype := _UNSIGNED_DTYPES.get(self.tagtype[tag]))
            else self[tag]
            for tag in self
        }


@dataclass(frozen=True)
class TiffDirectory:
    """An image file directory. `tags` is empty if it is unreadable."""

    tags: Tags
    offset: int
    is_subdirectory: bool

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.tags.get(tiff.IMAGEWIDTH, 0), self.tags.get(tiff.IMAGELENGTH, 0)

    @property
    def is_tiled(self) -> bool:
        """Whether the pixels are stored in tiles rather than strips."""
        return tiff.TILEWIDTH in self.tags

    @property
    def is_reduced(self) -> bool:
        """Whether the tags mark it as a lower resolution of another image."""
        is_marked = bool(self.tags.get(_SUBFILE_TYPE_TAG, 0) & _REDUCED_BIT)
        return is_marked or self.tags.get(_OLD_SUBFILE_TYPE_TAG) == _OLD_REDUCED_TYPE

    def is_thumbnail_of(self, image: TiffDirectory) -> bool:
        """Return whether it is small, much smaller than `image`, and of the same aspect ratio."""
        reduction = max(image.size) / max(self.size)
        return (
            max(self.size) <= _MAX_THUMBNAIL_SIDE
            and max(self.size) <= -(-max(image.size) // _MIN_THUMBNAIL_REDUCTION)
            and all(abs(a / reduction - b) < 2 for a, b in zip(image.size, self.size, strict=True))
        )


def find_main_directory(stream: BinaryIO) -> TiffDirectory:
    """Return the largest image. Raise InputError for a slide, a stack or several pages."""
    directories = read_directories(stream)
    main, *others = sorted(
        (
            d
            for d in directories
            if all(d.size) and not d.tags.get(_SUBFILE_TYPE_TAG, 0) & _MASK_BIT
        ),
        key=lambda directory: (-directory.size[0] * directory.size[1], directory.is_reduced),
    )
    if main.is_reduced and not all(directory.tags for directory in directories):
        raise CorruptImageError("TIFF", "only its thumbnail is readable")
    if _is_slide(main, others):
        raise InputError(WHOLE_SLIDE_MESSAGE, ErrorCode.UNSUPPORTED_FORMAT)
    if not all(other.is_reduced or other.is_thumbnail_of(main) for other in others):
        raise InputError(
            "the file is a multi-page TIFF; save a single page", ErrorCode.UNSUPPORTED_FORMAT
        )
    if _is_stack(main.tags):
        raise InputError(
            "the TIFF is a stack of several planes; save a single plane",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    return main


def read_with_first_directory(stream: BinaryIO, directory: TiffDirectory) -> bytearray:
    """Return the file, with its header changed to point to `directory`."""
    stream.seek(0)
    data = bytearray(stream.read())
    byte_order = "<" if data.startswith(b"II") else ">"
    code, position = ("Q", 8) if data.startswith(b"II+") else ("I", 4)
    struct.pack_into(byte_order + code, data, position, directory.offset)
    return data


def read_directories(stream: BinaryIO, array_tags: Collection[int] = ()) -> list[TiffDirectory]:
    """Return the directories in the main chain and in SubIFDs, with `array_tags` as arrays."""
    header = stream.read(16)
    if header.startswith(b"MM\0+"):
        raise InputError(
            "big-endian BigTIFF is not supported; save it as TIFF or PNG",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    parser = _DirectoryParser(header if header[2:3] == b"+" else header[:8])
    pending = [(parser.next, False)]
    directories: dict[int, TiffDirectory] = {}
    while pending and len(directories) < _MAX_DIRECTORY_COUNT:
        offset, is_subdirectory = pending.pop()
        if not offset or offset in directories:
            continue
        stream.seek(offset)
        parser.next = 0  # stays 0 if the directory is truncated
        parser.load(stream)
        directories[offset] = TiffDirectory(parser.get_tags(array_tags), offset, is_subdirectory)
        pending.append((parser.next, is_subdirectory))
        pending += [(child, True) for child in _get_values(directories[offset].tags, tiff.SUBIFD)]
    return [*directories.values()]


def _is_slide(main: TiffDirectory, others: list[TiffDirectory]) -> bool:
    """A slide has a pyramid, a scanner's tags, or a large tiled image with associated images."""
    levels = [d for d in others if (d.is_tiled or d.is_subdirectory) and d.size != main.size]
    has_pyramid = len(levels) > 1 or any(
        not level.is_thumbnail_of(main) or (level.is_tiled and level.is_subdirectory)
        for level in levels
        if level.is_tiled or max(level.size) * _MIN_THUMBNAIL_REDUCTION > max(main.size)
    )
    is_from_scanner = _HAMAMATSU_SLIDE_TAG in main.tags or (
        main.is_tiled and _get_description(main.tags).startswith("Aperio")
    )
    is_large = main.is_tiled and max(main.size) >= _MIN_SLIDE_SIDE
    return has_pyramid or (bool(others) and (is_from_scanner or is_large))


def _is_stack(tags: Tags) -> bool:
    return (
        bool(_STACK_DESCRIPTION.match(_get_description(tags)))
        or max(_get_values(tags, _IMAGE_DEPTH_TAG), default=1) > 1
        or len(_get_values(tags, _METAMORPH_PLANES_TAG)) > 1
    )


def _get_description(tags: Tags) -> str:
    return str(tags.get(tiff.IMAGEDESCRIPTION, ""))


def _get_values(tags: Tags, tag: int) -> tuple[Any, ...]:
    value = tags.get(tag, ())
    return value if isinstance(value, tuple) else (value,)
