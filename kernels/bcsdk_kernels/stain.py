"""Macenko stain normalization of H&E images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bcsdk_kernels import _native
from bcsdk_kernels.cpu import resolve_thread_count
from bcsdk_kernels.images import validate_image_array

TISSUE_CRITERIA = ("dense", "stained")  # in the order of the BCSDK_TISSUE constants


class NoTissueError(ValueError):
    """The image has too little stained tissue to separate two stains."""


@dataclass(frozen=True)
class StainReference:
    """The two stains of an image, as estimated by `stain_reference`.

    `StainReference(**dataclasses.asdict(reference))` is a copy, also after a JSON round trip.

    Args:
        hematoxylin: A unit vector of RGB optical density.
        eosin: A unit vector of RGB optical density.
        max_concentrations: The 99th percentile of each stain's concentration.

    Raises:
        ValueError: A field has the wrong length or is not finite.
    """

    hematoxylin: tuple[float, float, float]
    eosin: tuple[float, float, float]
    max_concentrations: tuple[float, float]

    def __post_init__(self) -> None:
        for name, length in (("hematoxylin", 3), ("eosin", 3), ("max_concentrations", 2)):
            values = tuple(map(float, getattr(self, name)))
            if len(values) != length or not all(map(math.isfinite, values)):
                raise ValueError(f"{name} must be {length} finite numbers; got {values}")
            object.__setattr__(self, name, values)


def stain_reference(
    image: ArrayLike, *, tissue: str = "dense", threads: int | None = None
) -> StainReference:
    """Estimate the stains of an image, as a normalization target for `macenko`.

    Args:
        image: uint8 RGB, with shape (height, width, 3).
        tissue: "dense" or "stained"; see `macenko`.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        The stain vectors and their maximum concentrations.

    Raises:
        NoTissueError: Under 2% of the pixels, or fewer than 32, are stained, or `image` has only
            one hue.
        TypeError: `image` is not uint8.
        ValueError: `image` has the wrong shape, or `tissue` is unknown.
    """
    values = _call_kernel(
        _native.macenko_fit,
        _validate_rgb_image(image),
        _get_tissue_index(tissue),
        resolve_thread_count(threads),
    )
    return StainReference(values[:3], values[3:6], values[6:])  # type: ignore[arg-type]


def macenko(
    image: ArrayLike,
    reference: StainReference,
    *,
    tissue: str = "dense",
    threads: int | None = None,
) -> NDArray[np.uint8]:
    """Normalize an H&E image to the stains of `reference`.

    Args:
        image: uint8 RGB, with shape (height, width, 3).
        reference: The target stains, from `stain_reference`.
        tissue: The pixels from which the stains of `image` are estimated. "dense" selects optical
            density above 0.15 in every channel, as torchstain does. "stained" selects density
            above 0.3 in any channel, which avoids overexposed results for bright slides.
        threads: The maximum thread count. The default is `available_threads()`.

    Returns:
        uint8 RGB, with the shape of `image`.

    Raises:
        NoTissueError: Under 2% of the pixels, or fewer than 32, are stained, or `image` has only
            one hue.
        TypeError: `image` is not uint8, or `reference` is not a `StainReference`.
        ValueError: `image` has the wrong shape, `tissue` is unknown, or `reference` is invalid.
    """
    if not isinstance(reference, StainReference):
        raise TypeError(
            f"reference must be a StainReference; got {type(reference).__name__}. "
            "Create one with stain_reference(image)"
        )
    pixels = _validate_rgb_image(image)
    result = np.empty(pixels.shape, np.uint8)
    _call_kernel(
        _native.macenko,
        pixels,
        _get_tissue_index(tissue),
        reference.hematoxylin + reference.eosin + reference.max_concentrations,
        result,
        resolve_thread_count(threads),
    )
    return result


def _validate_rgb_image(image: ArrayLike) -> NDArray[np.generic]:
    description = "RGB, (height, width, 3),"
    pixels = validate_image_array(image, (np.uint8,), (3,), description)
    if pixels.shape[2] != 3:
        raise ValueError(f"image must be {description} without alpha; got shape {pixels.shape}")
    return pixels


def _get_tissue_index(tissue: str) -> int:
    if tissue not in TISSUE_CRITERIA:
        raise ValueError(f"tissue must be one of {', '.join(TISSUE_CRITERIA)}; got {tissue!r}")
    return TISSUE_CRITERIA.index(tissue)


def _call_kernel[*Arguments, R](kernel: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Call a binding, and convert its NoTissueError to the public class."""
    try:
        return kernel(*arguments)
    except _native.NoTissueError as error:
        raise NoTissueError(str(error)) from None
