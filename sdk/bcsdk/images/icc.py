"""Convert pixels to sRGB from an embedded ICC profile that is far from it.

A profile close to sRGB is ignored, so that the pixels stay exact. So is an invalid one, as in
viewers.
"""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

from bcsdk.images.decoded import Pixels, split_rows

# The mean change of the test colors, in 8-bit levels. Gamma 2.2 causes 2, and Display P3 10.
_MAX_MEAN_DEVIATION = 3.0
_TEST_LEVELS = np.arange(48, 241, 32, dtype=np.uint8)
_COLOR_SPACE_FIELD = slice(16, 20)
_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}


def is_far_from_srgb(profile: bytes) -> bool:
    """Return whether `profile` is valid, and displays colors visibly unlike sRGB."""
    return _build_transform(profile) is not None


def convert_to_srgb(pixels: Pixels, profile: bytes) -> Pixels | None:
    """Return `pixels` in sRGB, or None if they need a conversion but are 16-bit or from CMYK."""
    transform = _build_transform(profile)
    if transform is None or (transform.input_mode == "L") != (pixels.ndim == 2):
        return pixels
    if transform.input_mode == "CMYK" or pixels.dtype != np.uint8:
        return None
    converted = np.empty_like(pixels)
    for rows in split_rows(pixels):
        colors = np.asarray(transform.apply(Image.fromarray(pixels[rows])))
        converted[rows] = colors if pixels.ndim == 3 else colors[..., 1]
    return converted


@functools.lru_cache(maxsize=8)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `profile` is invalid or close to sRGB."""
    if not (mode := _MODES.get(profile[_COLOR_SPACE_FIELD])):
        return None
    try:
        # LittleCMS's cache of the last pixel is not thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None
    colors = np.stack(np.meshgrid(*[_TEST_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    image = Image.fromarray(colors).convert(mode)
    change = np.asarray(transform.apply(image), float) - np.asarray(image.convert("RGB"))
    return transform if np.abs(change).mean() > _MAX_MEAN_DEVIATION else None
