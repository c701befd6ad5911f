"""Synthetic images, so that the self-test of a bundle contains no patient data."""

import cv2
import numpy as np

from bcsdk.types import Array

# The optical densities of hematoxylin and eosin in red, green and blue.
_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])


def stained_tissue(width: int, height: int, seed: int) -> Array:
    """Generate an image of H&E-stained tissue: dark nuclei on pink stroma, with background gaps.

    Args:
        width: Image width in pixels.
        height: Image height in pixels.
        seed: Random seed. Equal arguments give equal images.

    Returns:
        A uint8 RGB array of shape (height, width, 3).
    """
    rng = np.random.default_rng(seed)
    nuclei = (_generate_noise(rng, width, height, 7) - rng.uniform(0, 0.8)).clip(0, 1) * 1.5 + 0.1
    stroma = (_generate_noise(rng, width, height, 25) * 0.3 + 0.6).clip(0.1)
    tissue = (_generate_noise(rng, width, height, 90) * 4 + 5).clip(0, 1)
    density = np.stack([nuclei * tissue, stroma * tissue], axis=-1) @ _STAIN_VECTORS
    return _to_uint8(245 * np.exp(-density) + rng.normal(0, 2, (height, width, 3)))


def generate_lesion(width: int, height: int, seed: int) -> Array:
    """Generate a grayscale lesion crop: a bright mass on a noisy background."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    mass = np.exp(-(x**2 + y**2) / rng.uniform(0.1, 0.4))
    noise = _generate_noise(rng, width, height, max(width // 10, 2))
    return _to_uint8(100 + 80 * mass + 12 * noise)


def generate_breast(width: int, height: int, seed: int) -> Array:
    """Generate a grayscale whole mammogram: a half ellipse of tissue at the left edge, on black."""
    y, x = np.ogrid[-1 : 1 : height * 1j, 0 : 1 : width * 1j]
    thickness = (4 - 4 * (x / 0.6) ** 2 - 4 * (y / 0.85) ** 2).clip(0, 1) ** 0.5
    return _to_uint8(thickness * generate_lesion(width, height, seed))


def _generate_noise(rng: np.random.Generator, width: int, height: int, cell_size: int) -> Array:
    """Interpolate Gaussian noise from a grid with one sample per `cell_size` pixels."""
    grid = rng.normal(size=(height // cell_size + 2, width // cell_size + 2))
    return cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)


def _to_uint8(values: Array) -> Array:
    return np.asarray(values.round().clip(0, 255), np.uint8)
