"""Decode images to their displayed pixels. Each decoder is imported on first use."""

import os

from bcsdk.images.decoded import MAX_FILE_BYTES, MAX_PIXELS, Picture, Pixels, Reduction
from bcsdk.images.reader import ImageSource, is_image_name, read_image, read_picture

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_PIXELS",
    "ImageSource",
    "Picture",
    "Pixels",
    "Reduction",
    "is_image_name",
    "read_image",
    "read_picture",
]

# codecs/jpeg2000.py sets this variable for each image. Replacing a value is safe while other
# threads call getenv, but adding a variable is not, so it is created here.
os.environ.setdefault("OPJ_NUM_THREADS", "0")
