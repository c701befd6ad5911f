"""Decode WebP with Pillow."""

from typing import BinaryIO

from PIL.WebPImagePlugin import WebPImageFile

from bcsdk.errors import ErrorCode, InputError
from bcsdk.images.codecs.backends.pillow import extract_samples, reserve_pillow_memory
from bcsdk.images.codecs.backends.warning_filter import suppress_decoder_output
from bcsdk.images.decoded import Picture, Reduction, validate_dimensions
from bcsdk.images.display import create_picture
from bcsdk.images.exif import read_orientation


def decode_stream(stream: BinaryIO, reduction: Reduction | None) -> Picture:
    """Decode a WebP file at full resolution."""
    with suppress_decoder_output("WebP", "decoding failed"):
        image = WebPImageFile(stream)
        validate_dimensions(*image.size)
        if image.is_animated:
            raise InputError(
                "the file is an animated WebP; save a single frame", ErrorCode.UNSUPPORTED_FORMAT
            )
        orientation = read_orientation(image.info.get("exif", b""))
        icc_profile = image.info.get("icc_profile")
        # libwebp holds the file, an RGBA canvas and its own planes.
        buffer_bytes = stream.tell() + 5 * image.width * image.height
        reserve_pillow_memory(image, buffer_bytes, orientation, icc_profile)
        return create_picture(extract_samples(image), orientation, icc_profile)
