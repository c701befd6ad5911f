"""Open a path, bytes or an array, and dispatch to the decoder for its format."""

import io
import os
import re
import stat
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.decoded import (
    WHOLE_SLIDE_MESSAGE,
    Picture,
    Pixels,
    Reduction,
    validate_dimensions,
    validate_file_size,
)
from bcsdk.images.display import create_picture
from bcsdk.images.memory import reserve_decoding_memory
from bcsdk.system.memory import reserve_dicom_library_memory

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Picture

# Format name -> (module, signature). Each module defines `decode_stream(stream, reduction)`.
# DICOM precedes the other file formats because its 128-byte preamble may contain their headers.
# Without a preamble, it starts with a tag of group 2 or 8.
_FORMATS = {
    "deidentified_dicom": ("dicom.deidentified", rb"\x89BARE"),
    "dicom": (
        "dicom",
        rb".{128}DICM|DICM|\x02\0[\0-\x10]\0|\x08\0[\0-\x70]\0|\0\x08\0[\0-\x70][A-Z]",
    ),
    "png": ("codecs.png", rb"\x89PNG\r\n\x1a\n"),
    "jpeg": ("codecs.jpeg", rb"\xff\xd8\xff"),
    "tiff": ("codecs.tiff", rb"II[*+]\0|MM\0[*+]"),
    "bmp": ("codecs.bmp", rb"BM.{13}\0\0\0"),
    "webp": ("codecs.webp", rb"RIFF.{4}WEBP"),
    "netpbm": ("codecs.netpbm", rb"P[2356]\s"),
}
_MAX_SIGNATURE_BYTES = 132

SLIDE_SUFFIXES = ("svs", "svslide", "ndpi", "vms", "vmu", "scn", "bif", "mrxs", "czi")
_IMAGE_SUFFIXES = {
    *SLIDE_SUFFIXES,
    *("png", "jpg", "jpeg", "jpe", "jfif", "tif", "tiff", "bmp", "pgm", "ppm", "pnm"),
    *("webp", "dcm", "dicom", "dic", "ima"),
    # Unsupported formats are listed so that they produce an error instead of being skipped.
    *("gif", "heif", "heic", "avif", "jp2", "j2k", "jxl", "ljpeg"),
}


def is_image_name(name: str | os.PathLike[str]) -> bool:
    """Return whether a directory scan should read the file `name` as an image.

    Names with no suffix or a numeric one are included, because DICOM files often have them.
    """
    name = os.path.basename(name).lower()
    if not name or name.startswith(".") or name == "dicomdir":
        return False
    _, dot, suffix = name.rpartition(".")
    return not dot or suffix in _IMAGE_SUFFIXES or suffix.isdigit()


def get_suffix(path: str | os.PathLike[str]) -> str:
    """Return the extension of `path` in lower case, without the dot."""
    return os.path.splitext(path)[1][1:].lower()


def read_image(source: ImageSource) -> Pixels:
    """Decode an image to its displayed pixels. The format is detected from the content.

    Args:
        source: A file path, a file's bytes, or a uint8 or uint16 array of shape (height, width)
            or (height, width, 1 to 4).

    Returns:
        A C-contiguous array of shape (height, width) for grayscale or (height, width, 3) for RGB.
        The dtype is uint8 or uint16, and white is its maximum value.

    Raises:
        InputError: `source` is unreadable, corrupt, unsupported or over a size limit. The message
            includes neither the path nor text from the file's header.
    """
    return read_picture(source).pixels


def read_picture(source: ImageSource, reduction: Reduction | None = None) -> Picture:
    """Decode an image as `read_image` does, and include the information from its DICOM header.

    Args:
        source: As for `read_image`. A `Picture` is returned as it is.
        reduction: Allows downscaled decoding of 8-bit JPEG and of grayscale JPEG 2000 DICOM.
            None decodes at full resolution.

    Returns:
        The pixels, with the findings from a DICOM header if there is one.

    Raises:
        InputError: As for `read_image`.
    """
    if isinstance(source, Picture):
        return source
    if isinstance(source, np.ndarray):
        return create_picture(_validate_array(source))
    with open_source(source) as stream:
        try:
            if format_name := detect_format(stream):
                if format_name.endswith("dicom"):
                    reserve_dicom_library_memory()
                decoder = import_module(f"bcsdk.images.{_FORMATS[format_name][0]}")
                image: Picture = decoder.decode_stream(stream, reduction)
                return image
        except OSError as error:
            raise InputError(
                f"cannot read the file: {error.strerror}", ErrorCode.FILE_UNREADABLE
            ) from None
        except MemoryError:
            raise InputError(
                "there is not enough memory to decode the image", ErrorCode.LIMIT_EXCEEDED
            ) from None
    raise InputError(
        "the file is not a PNG, JPEG, TIFF, WebP, BMP, PGM, PPM or DICOM image",
        ErrorCode.UNSUPPORTED_FORMAT,
    )


def open_source(source: ImageSource) -> BinaryIO:
    """Return a seekable stream for a path or bytes, after validating the size."""
    if isinstance(source, bytes | bytearray | memoryview):
        validate_file_size(memoryview(source).nbytes)
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path, bytes or an array, got {type(source).__name__}")
    if get_suffix(source) == "mrxs":  # the file itself is a JPEG preview, which may show the label
        raise InputError(WHOLE_SLIDE_MESSAGE, ErrorCode.UNSUPPORTED_FORMAT)
    file = open_regular_file(source)
    try:
        validate_file_size(os.fstat(file.fileno()).st_size)
    except BaseException:
        file.close()
        raise
    return file


def open_regular_file(path: str | os.PathLike[str]) -> BinaryIO:
    """Open `path` for reading. Raise InputError if that fails, or if it is not a regular file."""
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):  # opening a named pipe could block indefinitely
            return open(path, "rb")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"cannot open the file: {cause.lower()}", ErrorCode.FILE_UNREADABLE
        ) from None
    file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a device or pipe"
    raise InputError(f"expected an image file, got {file_type}", ErrorCode.FILE_UNREADABLE)


def detect_format(stream: BinaryIO) -> str | None:
    """Return the name of the format whose signature matches, or None. Rewind `stream`."""
    prefix = stream.read(_MAX_SIGNATURE_BYTES)
    stream.seek(0)
    return next(
        (name for name, (_, pattern) in _FORMATS.items() if re.match(pattern, prefix, re.DOTALL)),
        None,
    )


def is_tiled_tiff(source: ImageSource) -> bool:
    """Return whether `source`, which `read_picture` has accepted, is a TIFF file with tiles."""
    if isinstance(source, np.ndarray | Picture):
        return False
    with open_source(source) as stream:
        if detect_format(stream) != "tiff":
            return False
        from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
        from bcsdk.images.codecs.tiff_directories import find_main_directory

        with suppress_decoder_output("TIFF", "invalid directory"):
            return find_main_directory(stream).is_tiled


def _validate_array(array: NDArray[Any]) -> Pixels:
    """Return `array`, C-contiguous and in native byte order."""
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InputError(
            f"expected uint8 or uint16 pixels, got {array.dtype}; scale them to 0..255 or 0..65535",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
        raise InputError(
            f"expected an array of height x width, or height x width x 1 to 4 channels, "
            f"got shape {array.shape}",
            ErrorCode.UNSUPPORTED_FORMAT,
        )
    height, width, channel_count = np.atleast_3d(array).shape
    validate_dimensions(width, height)
    reserve_decoding_memory(width, height, channel_count, 8 * array.itemsize)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
