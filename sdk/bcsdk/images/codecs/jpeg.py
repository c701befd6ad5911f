"""Decode JPEG with `bcsdk_kernels.jpeg`, or with simplejpeg if it is 8-bit but not plain baseline.

Both give the same pixels. simplejpeg's strict mode turns libjpeg-turbo's warnings about corrupt
data into errors.
"""

import contextlib
import re
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from msgspec import structs

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import (
    CorruptImageError,
    Picture,
    Pixels,
    Reduction,
    normalize_channels,
    scale_to_full_range,
    split_rows,
    validate_dimensions,
)
from bcsdk.images.display import create_picture
from bcsdk.images.memory import reserve_decoding_memory
from bcsdk_kernels.jpeg import decode_baseline_jpeg, decode_jpeg

_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_MARKERS = 0xC0, 0xC1
_DCT_MARKERS = *_SEQUENTIAL_MARKERS, 0xC2  # 0xC2 is progressive
_LOSSLESS_MARKER = 0xC3
_START_OF_SCAN_MARKER = 0xDA
_JFIF_MARKER = 0xE0
_EXIF_MARKER = 0xE1
_ICC_MARKER = 0xE2
_PARSED_MARKERS = {*_FRAME_MARKERS, _EXIF_MARKER, _ICC_MARKER}
_COLOR_SPACE_MARKERS = _JFIF_MARKER, 0xEE  # 0xEE is Adobe's
_ADOBE_NO_TRANSFORM_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\0\0\0\0\0"
_FULL_SPECTRAL_SELECTION = b"\x00\x3f\x00"
_MAX_DOWNSCALE_LEVELS = 3
# Any padding and fill bytes, a marker that has a payload, and its length.
_NEXT_SEGMENT = re.compile(rb"[^\xff]*+\xff++([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_PADDING_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x([0-9a-f]{2})")
_MAX_PADDING_REPAIRS = 32  # a progressive file has about 10 scans and 10 tables between them

type _Segment = tuple[int, int, int]  # marker, start offset and end offset


class FrameHeader(NamedTuple):
    """The start-of-frame segment of a JPEG or JPEG-LS codestream."""

    marker: int
    precision: int
    height: int
    width: int
    channel_count: int

    @property
    def is_lossless(self) -> bool:
        """Whether the frame uses lossless JPEG (process 14)."""
        return self.marker == _LOSSLESS_MARKER

    @property
    def copy_count(self) -> int:
        """The decoder's temporary memory, as a multiple of the samples' size."""
        if self.channel_count == 4:  # the RGB copy of CMYK, or the coefficients
            return 1 if self.marker in _SEQUENTIAL_MARKERS else 2
        if self.precision > 8:
            return 1
        return 0 if self.marker in _SEQUENTIAL_MARKERS else 2  # 16-bit coefficients or samples


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a JPEG file and apply its EXIF orientation and ICC profile."""
    data = stream.read()
    segments = [segment for segment in _iter_segments(data) if segment[0] in _PARSED_MARKERS]
    frame = _find_frame_header(data, segments)
    validate_dimensions(frame.width, frame.height)
    levels = 0
    if reduction and frame.precision == 8 and frame.marker in _DCT_MARKERS:
        levels = min(
            reduction.select_levels("jpeg", frame.height, frame.width), _MAX_DOWNSCALE_LEVELS
        )
    orientation = None
    if exif_blocks := _find_payloads(data, segments, _EXIF_MARKER, b"Exif\0\0"):
        from bcsdk.images.exif import read_orientation

        orientation = read_orientation(exif_blocks[0])
    icc_profile = _join_icc_profile(data, segments)
    reserve_decoding_memory(
        frame.width,
        frame.height,
        frame.channel_count,
        frame.precision,
        copy_count=frame.copy_count,
        buffer_bytes=2 * len(data),
        orientation=orientation,
        icc_profile=icc_profile,
    )
    pixels = decode_samples(data, frame, levels)
    if frame.precision != 8:
        pixels = scale_to_full_range(pixels, 2**frame.precision - 1)
    image = create_picture(pixels, orientation, icc_profile)
    return structs.replace(image, codec="jpeg", downscale_levels=levels) if levels else image


def read_icc_profile(data: bytes) -> bytes:
    """Return the embedded profile, or no bytes."""
    return _join_icc_profile(data, _iter_segments(data))


def parse_frame_header(data: bytes) -> FrameHeader:
    """Return the first frame header. Raise CorruptImageError if it is missing or invalid."""
    return _find_frame_header(data, _iter_segments(data))


def decode_samples(data: bytes, frame: FrameHeader, downscale_levels: int = 0) -> Pixels:
    """Return grayscale or RGB samples of `frame.precision` bits."""
    if frame.precision == 8 and frame.marker in _SEQUENTIAL_MARKERS and not downscale_levels:
        with contextlib.suppress(ValueError):  # libjpeg decodes the file, or reports the cause
            shape = frame.height, frame.width, frame.channel_count
            return normalize_channels(decode_baseline_jpeg(data, *shape))
    data = _repair_header(data, frame)
    if frame.precision != 8:
        return normalize_channels(_decode_with_kernel(data, frame))
    color_space = {1: "GRAY", 3: "RGB", 4: "CMYK"}[frame.channel_count]
    # simplejpeg selects the smallest scale that yields at least this size; 0 means full size.
    height, width = (
        -(-side >> downscale_levels) if downscale_levels else 0
        for side in (frame.height, frame.width)
    )
    samples = _decode_strictly(data, color_space, height, width)
    return _convert_cmyk(samples) if color_space == "CMYK" else normalize_channels(samples)


def has_color_space_marker(data: bytes) -> bool:
    """Return whether a JFIF or Adobe segment specifies the color space."""
    return any(marker in _COLOR_SPACE_MARKERS for marker, _, _ in _iter_segments(data))


def disable_color_transform(data: bytes) -> bytes:
    """Rewrite the markers so that the three channels decode without color conversion."""
    for marker, start, end in reversed(list(_iter_segments(data))):
        if marker in _COLOR_SPACE_MARKERS:
            data = data[:start] + data[end:]
    return data[:2] + _ADOBE_NO_TRANSFORM_SEGMENT + data[2:]


def _join_icc_profile(data: bytes, segments: Iterable[_Segment]) -> bytes:
    """Each part starts with its number and the count."""
    parts = sorted(_find_payloads(data, segments, _ICC_MARKER, b"ICC_PROFILE\0"))
    return b"".join([part[2:] for part in parts])


def _find_frame_header(data: bytes, segments: Iterable[_Segment]) -> FrameHeader:
    for marker, start, end in segments:
        if marker in _FRAME_MARKERS and end - start >= 10:
            frame = FrameHeader(marker, *struct.unpack_from(">BHHB", data, start + 4))
            if 2 <= frame.precision <= 16 and frame.channel_count in (1, 3, 4):
                return frame
            break
    raise CorruptImageError("JPEG", "missing or invalid frame header")


def _convert_cmyk(samples: Pixels) -> Pixels:
    """CMYK is stored inverted, so RGB is the stored CMY multiplied by the stored K."""
    import cv2

    pixels: Pixels = np.empty((*samples.shape[:2], 3), np.uint8)
    for rows in split_rows(samples):
        black = (samples[rows].view("<u4") >> 24) * 0x010101
        colors = cv2.multiply(samples[rows], black.view(np.uint8), scale=1 / 255)
        cv2.cvtColor(colors, cv2.COLOR_RGBA2RGB, pixels[rows])
    return pixels


def _decode_with_kernel(data: bytes, frame: FrameHeader) -> Pixels:
    is_sequential_grayscale = frame.marker in _SEQUENTIAL_MARKERS and frame.channel_count == 1
    if not (frame.is_lossless or is_sequential_grayscale):
        raise InputError(
            f"{frame.precision}-bit JPEG is supported only if it is lossless, or grayscale and not "
            "progressive; save it as PNG, or decompress the DICOM",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    try:
        samples = decode_jpeg(data, frame.height, frame.width, frame.channel_count)
    except ValueError as error:
        raise CorruptImageError("JPEG", error) from None
    return samples if frame.precision > 8 else samples.astype(np.uint8)


def _decode_strictly(data: bytes, color_space: str, height: int, width: int) -> Pixels:
    """Decode with libjpeg-turbo. Zero padding after a scan is the only warning that is allowed."""
    import simplejpeg

    for _ in range(_MAX_PADDING_REPAIRS):
        try:
            samples: Pixels = simplejpeg.decode_jpeg(
                data, color_space, min_height=height, min_width=width, strict=True
            )
            return samples
        except ValueError as error:
            cause = str(error)
        if not (match := _PADDING_WARNING.search(cause)):
            break
        marker = b"\xff" + bytes.fromhex(match[2])
        *_, (_, _, scan_start) = _iter_segments(data)
        padding_bytes = int(match[1])
        if (start := data.find(bytes(padding_bytes) + marker, scan_start)) < 0:
            break
        data = data[:start] + data[start + padding_bytes :]
    raise CorruptImageError("JPEG", cause)


def _repair_header(data: bytes, frame: FrameHeader) -> bytes:
    """Remove the deviations that libjpeg warns about, but that do not affect the pixels.

    They are padding between segments, a JFIF version other than 1, and wrong values in three
    fields that sequential scans ignore.
    """
    parts = [data[:2]]
    end = 2
    for marker, start, end in _iter_segments(data):
        segment = data[start:end]
        if marker == _JFIF_MARKER and segment.startswith(b"JFIF\0", 4) and len(segment) > 9:
            segment = segment[:9] + b"\1" + segment[10:]
        elif marker == _START_OF_SCAN_MARKER and frame.marker in _SEQUENTIAL_MARKERS:
            segment = segment[:-3] + _FULL_SPECTRAL_SELECTION
        parts.append(segment)
    header = b"".join(parts)
    return data if header == data[:end] else header + data[end:]


def _find_payloads(
    data: bytes, segments: Iterable[_Segment], marker: int, signature: bytes
) -> list[bytes]:
    """Return what follows `signature` in each segment that has it and `marker`."""
    return [
        data[start + 4 + len(signature) : end]
        for segment_marker, start, end in segments
        if segment_marker == marker and data.startswith(signature, start + 4)
    ]


def _iter_segments(data: bytes) -> Iterator[_Segment]:
    """Yield each segment through the first scan header."""
    end = 2
    marker = 0
    while marker != _START_OF_SCAN_MARKER and (match := _NEXT_SEGMENT.match(data, end)):
        marker = match[1][0]
        end = match.end(1) + int.from_bytes(match[2])
        if not match.end() <= end <= len(data):
            return
        yield marker, match.start(1) - 1, end
