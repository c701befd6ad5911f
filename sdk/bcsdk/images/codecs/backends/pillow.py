"""Decode with Pillow."""

import ctypes
import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, _imaging

from bcsdk.images.codecs.backends.warning_filter import install_log_filter
from bcsdk.images.decoded import Pixels, split_rows
from bcsdk.images.memory import reserve_decoding_memory

install_log_filter("PIL")

# Pillow has no setting to stop libtiff from printing its errors. It still raises them.
with suppress(AttributeError):
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)

_MODE_CONVERSIONS = {"1": "L", "PA": "RGBA", "La": "LA", "RGBa": "RGBA"}


def reserve_pillow_memory(
    image: Image.Image,
    buffer_bytes: int = 0,
    orientation: object = None,
    icc_profile: object = None,
) -> None:
    """Reserve the memory for `extract_samples`, plus the decoder's own `buffer_bytes`."""
    is_16_bit = image.mode.startswith("I;16")
    is_grayscale = is_16_bit or image.mode in ("1", "L")
    channel_count = 1 if is_grayscale else 4 if "A" in image.mode.upper() else 3
    # Pillow stores 4 bytes per pixel for several channels, and a conversion makes another image.
    copy_count = 1 if is_grayscale else 4 / channel_count
    if not is_16_bit and image.mode not in ("L", "LA", "RGB", "RGBA"):
        copy_count *= 2
    reserve_decoding_memory(
        *image.size,
        channel_count,
        16 if is_16_bit else 8,
        copy_count=copy_count,
        buffer_bytes=buffer_bytes,
        orientation=orientation,
        icc_profile=icc_profile,
    )


def extract_samples(image: Image.Image) -> Pixels:
    """Load an opened image, and return its grayscale or RGB channels and any alpha channel."""
    image.load()  # also applies a TIFF's orientation
    is_16_bit = image.mode.startswith("I;16")
    if not is_16_bit and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert(_MODE_CONVERSIONS.get(image.mode, "RGB"))
    width, height = image.size
    samples = np.empty((height, width, len(image.getbands())), np.uint16 if is_16_bit else np.uint8)
    # Converting the whole image in one call would make three more copies of it.
    for rows in split_rows(samples):
        chunk = image.crop((0, rows.start, width, min(rows.stop, height)))
        samples[rows] = np.atleast_3d(np.asarray(chunk))
    return samples


def decode_downscaled_jpeg2000(data: bytearray, downscale_levels: int) -> Pixels:
    """Decode at 1/2**downscale_levels scale. Samples are shifted left to fill 8 or 16 bits."""
    from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

    image: Any = Jpeg2KImageFile(io.BytesIO(data))
    # Pillow's `reduce` rounds the size to the nearest integer, but OpenJPEG rounds it up.
    image._size = tuple(-(-side >> downscale_levels) for side in image.size)
    (tile,) = image.tile
    decoder_arguments = (tile.args[0], downscale_levels, *tile.args[2:])
    image.tile = [tile._replace(extents=(0, 0, *image.size), args=decoder_arguments)]
    return np.asarray(image)
