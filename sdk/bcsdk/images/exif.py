"""Read and apply the EXIF orientation."""

from contextlib import suppress

from PIL import Image, TiffImagePlugin  # noqa: F401  (the TIFF plugin parses EXIF)

from bcsdk.errors import InputError
from bcsdk.images.codecs.backends.warning_filter import install_log_filter, suppress_decoder_output
from bcsdk.images.decoded import Pixels

install_log_filter("PIL")

ORIENTATION_TAG = 274
# Orientation -> cv2.flip code: 1 flips horizontally, 0 vertically, and -1 both.
_FLIP_CODES: dict[object, int] = {2: 1, 6: 1, 4: 0, 8: 0, 3: -1, 7: -1}


def apply_orientation(pixels: Pixels, orientation: object) -> Pixels:
    """Return `pixels` rotated and flipped for display. Values outside 2 to 8 change nothing."""
    if orientation not in range(2, 9):
        return pixels
    import cv2  # NumPy would copy color images one byte at a time

    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else pixels


def read_orientation(exif_block: bytes) -> object:
    """Return the orientation tag's value, or None if it is absent or the block is invalid.

    An invalid block is not an error, because viewers display such an image as it is stored.
    """
    with suppress(InputError), suppress_decoder_output("EXIF", "invalid block"):
        exif = Image.Exif()
        exif.load(exif_block)
        return exif.get(ORIENTATION_TAG)
    return None
