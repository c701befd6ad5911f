"""What all decoders share: the result type, the size limits and the sample conversions.

Decoders check the limits against the header, before allocating.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from bcsdk.errors import ErrorCode, InputError
from bcsdk.system.memory import reserve_image_memory

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 512 * 2**20
WHOLE_SLIDE_REMEDY = (
    "give its path to `bcsdk infer` with a bundle that declares mpp, such as lymph-node, or export "
    "regions of interest from it"
)
WHOLE_SLIDE_MESSAGE = f"the file is a whole-slide image; {WHOLE_SLIDE_REMEDY}"

type Pixels = NDArray[Any]
"""Shape (height, width) for grayscale or (height, width, 3) for RGB; uint8 or uint16."""


class Picture(Struct, frozen=True, eq=False):
    """A decoded image, with the header information that a mammography model needs.

    Attributes:
        pixels: The image as displayed; see `read_image`.
        objection: Why a mammography model must reject the image, or None.
        full_field: Whether the header identifies a whole mammogram rather than a crop. False if
            the header does not specify it.
        codec: "jpeg" or "jpeg2000" if that decoder downscaled the image, otherwise empty.
        downscale_levels: `pixels` has 1/2**downscale_levels of the full width and height. It is 0
            unless a `Reduction` was passed to `read_picture`.
        is_crop: Whether the header states that the image is a crop.
        special_views: The ways in which the header says that the image is not a standard
            screening view, such as "magnification".
        is_identifying: Whether the header says that the pixels identify the patient.
        alpha: The opacity of each pixel, or None if all are opaque. `pixels` is composited over
            white.
        has_unapplied_profile: Whether an ICC profile that is far from sRGB could not be applied.
    """

    pixels: Pixels
    objection: str | None = None
    full_field: bool = False
    codec: str = ""
    downscale_levels: int = 0
    is_crop: bool = False
    special_views: tuple[str, ...] = ()
    is_identifying: bool = False
    alpha: Pixels | None = None
    has_unapplied_profile: bool = False

    @property
    def long_side(self) -> int:
        """The length of the longer side at full resolution, in pixels."""
        return int(max(self.pixels.shape[:2])) << self.downscale_levels

    def composite_over_black(self) -> Pixels:
        """Return the pixels as displayed on a black background."""
        if self.alpha is None:
            return self.pixels
        background = ~self.alpha if self.pixels.ndim == 2 else ~self.alpha[..., None]
        composited: Pixels = self.pixels - np.minimum(self.pixels, background)
        return composited

    def compute_hash(self) -> str:
        """Return the SHA-256 of the displayed pixels and of the findings from the header."""
        import hashlib

        digest = hashlib.sha256()
        for value in structs.astuple(self):
            if isinstance(value, np.ndarray):
                digest.update(np.ascontiguousarray(value))
                value = value.shape, value.dtype.name
            digest.update(repr(value).encode())
        return digest.hexdigest()


class Reduction(Struct, frozen=True):
    """Options for decoding at 1/2**n scale, which is faster than decoding and then resizing.

    Attributes:
        min_side: Both sides of the decoded image stay at least this many pixels long.
        max_levels: The maximum n for each codec, "jpeg" or "jpeg2000". The default is 0.
    """

    min_side: int
    max_levels: Mapping[str, int]

    def select_levels(self, codec: str, height: int, width: int) -> int:
        """Return the largest n that these options allow for an image of this codec and size."""
        size_limit = (min(height, width) // self.min_side).bit_length() - 1
        return max(min(size_limit, self.max_levels.get(codec, 0)), 0)


class CorruptImageError(InputError):
    """A file that is truncated or violates its format."""

    def __init__(self, format_name: str, cause: object) -> None:
        super().__init__(
            f"the {format_name} file is truncated or corrupt ({cause}); copy or export it again",
            ErrorCode.CORRUPT_FILE,
        )
        self._arguments = format_name, str(cause)

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), self._arguments


def validate_dimensions(width: int, height: int) -> None:
    """Raise InputError unless the image has 1 to MAX_PIXELS pixels."""
    if width < 1 or height < 1:
        raise InputError(f"the image is {width}x{height} and has no pixels", ErrorCode.CORRUPT_FILE)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the image is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels; "
            "split it into regions",
            ErrorCode.LIMIT_EXCEEDED,
        )


def validate_file_size(size_bytes: int) -> None:
    """Raise InputError unless `size_bytes` is 1 to MAX_FILE_BYTES, and reserve that memory."""
    if size_bytes == 0:
        raise InputError("the file is empty", ErrorCode.CORRUPT_FILE)
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(
            f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB for one image; "
            f"if it is a whole-slide image, {WHOLE_SLIDE_REMEDY}",
            ErrorCode.LIMIT_EXCEEDED,
        )
    reserve_image_memory(size_bytes, "the file")


def split_rows(pixels: Pixels) -> list[slice]:
    """Return row slices of about 64K samples each, so that temporaries fit in the CPU cache."""
    row_count = max(1, 2**16 // pixels[0].size)
    return [slice(start, start + row_count) for start in range(0, len(pixels), row_count)]


def to_native_byte_order(samples: Pixels) -> Pixels:
    """Convert `samples` in place. `ndarray.byteswap` is several times slower."""
    native = samples.view(samples.dtype.newbyteorder("="))
    if not samples.dtype.isnative:
        for rows in split_rows(samples):
            native[rows] = samples[rows].astype(native.dtype)
    return native


def apply_lookup_table(table: Pixels, indices: Pixels, in_place: bool = False) -> Pixels:
    """Return `table[indices]` without NumPy's 8-byte copy of every index.

    With `in_place`, the result overwrites `indices` if both arrays have the same dtype.
    """
    can_reuse = in_place and table.dtype == indices.dtype
    result = indices if can_reuse else np.empty(indices.shape + table.shape[1:], table.dtype)
    for rows in split_rows(indices):
        table.take(indices[rows], axis=0, out=result[rows], mode="clip")
    return result


def scale_to_full_range(samples: Pixels, max_value: int) -> Pixels:
    """Scale [0, max_value] to the full range of uint8, or of uint16 if `max_value` exceeds 255."""
    dtype = np.uint8 if max_value < 256 else np.uint16
    white = np.iinfo(dtype).max
    if max_value == white:
        return samples.astype(dtype, copy=False)
    table = (np.arange(max_value + 1) * white + max_value // 2) // max_value
    return apply_lookup_table(table.astype(dtype), samples)


def normalize_channels(samples: Pixels) -> Pixels:
    """Composite an alpha channel over white, and drop the channel axis of grayscale."""
    channel_count = samples.shape[2] if samples.ndim == 3 else 1
    if channel_count in (2, 4):
        white = np.iinfo(samples.dtype).max
        alpha = samples[..., -1:]
        # NumPy copies whole planes several times faster than runs of three samples.
        samples = np.stack([samples[..., index] for index in range(channel_count - 1)], axis=2)
        if alpha.min() < white:
            for rows in split_rows(samples):
                inverted = (white - samples[rows]).astype(np.uint32)
                samples[rows] = white - (inverted * alpha[rows] + white // 2) // white
    return samples.reshape(samples.shape[:2]) if channel_count < 3 else samples
