"""Seeded synthetic images for the benchmarks of the image kernels."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def _create_noise(
    rng: np.random.Generator, height: int, width: int, feature_size: int
) -> NDArray[np.float64]:
    """Return smooth noise in [0, 1], with features about `feature_size` pixels wide."""
    noise = rng.random((height // feature_size + 2, width // feature_size + 2))
    for length in (height, width):
        cell, fraction = np.divmod(np.arange(length) / feature_size, 1)
        rows = cell.astype(int)
        noise = (noise[rows] * (1 - fraction[:, None]) + noise[rows + 1] * fraction[:, None]).T
    return np.ascontiguousarray(noise)


def create_grayscale_texture(side: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Return smooth noise plus white noise, over the range of an integer `dtype` or over [0, 1]."""
    rng = np.random.default_rng(side)
    image = 0.9 * _create_noise(rng, side, side, 12) + 0.1 * rng.random((side, side))
    max_value = 1 if np.dtype(dtype).kind == "f" else 256 ** np.dtype(dtype).itemsize - 1
    return (image * max_value).astype(dtype)


def create_stained_tissue(height: int, width: int, seed: int = 0) -> NDArray[np.uint8]:
    """Return nuclei, stroma and background, in two stains whose colors depend on `seed`."""
    rng = np.random.default_rng(seed)
    stains = np.array([[0.65, 0.70, 0.29], [0.22, 0.85, 0.45]]) + rng.uniform(-0.04, 0.04, (2, 3))
    nuclei = np.clip(4 * _create_noise(rng, height, width, 6) - 2.4, 0.05, None)
    stroma = 0.3 + _create_noise(rng, height, width, 16) / (1 + 4 * nuclei)
    coverage = np.clip(6 * _create_noise(rng, height, width, 24) - 1.2, 0, 1)
    densities = (np.stack([nuclei, stroma], -1) * coverage[..., None]) @ stains
    intensities = 240 * np.exp(-densities) + rng.normal(0, 1.5, densities.shape)
    return np.asarray(np.clip(intensities, 0, 255), np.uint8)
