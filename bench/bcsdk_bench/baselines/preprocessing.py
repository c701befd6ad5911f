"""The baseline stages that preprocess one image: NumPy around the operations of a backend."""

import itertools
from typing import Any

import numpy as np

from bcsdk_bench.baselines.backend import Array, Backend, StageFunction, StageSpec


def _create_disk(radius: int) -> Array:
    distances = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1])
    return np.asarray(distances <= radius, np.uint8)


def _resize_image(backend: Backend, image: Array, width: int, height: int, use_area: bool) -> Array:
    is_downscaling = image.shape[0] >= height and image.shape[1] >= width
    return backend.resize_image(image, width, height, use_area and is_downscaling)


def build_resize(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `resize` stage."""
    use_area = stage.method == "area"
    return lambda image: _resize_image(backend, image, stage.width, stage.height, use_area)


def build_pillow_resize(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `pillow_resize` stage. Only Pillow has its filters, so every backend uses it."""
    from PIL import Image

    def resize_and_crop(image: Array) -> Array:
        input_shape = np.array(image.shape[:2])
        crop_shape = np.array([stage.height, stage.width])
        shape = stage.shorter * input_shape // input_shape.min() if stage.shorter else crop_shape
        top, left = np.rint((shape - crop_shape) / 2).astype(int)
        method = Image.Resampling[stage.method.upper()]
        resized = np.asarray(Image.fromarray(image).resize((shape[1], shape[0]), method))
        return resized[top : top + stage.height, left : left + stage.width]

    return resize_and_crop


def build_tile_grid(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `tile_grid` stage."""
    max_tiles_per_side = stage.most

    def resize_to_grid(image: Array) -> Array:
        tile_counts = np.clip(np.array(image.shape[:2]) // stage.size, 1, max_tiles_per_side)
        row_count, column_count = tile_counts.tolist()
        return _resize_image(
            backend, image, column_count * stage.size, row_count * stage.size, True
        )

    return resize_to_grid


def build_tiles(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `tiles` stage."""
    min_tissue_fraction = stage.least_tissue

    def extract_tiles(overview: Array, grid: Array, mask: Array) -> Array:
        height, width = overview.shape[:2]
        shape = len(grid) // height, height, grid.shape[1] // width, width
        if shape[0] * shape[2] == 1:
            return overview[None]
        min_pixel_count = min_tissue_fraction * height * width
        has_tissue = np.count_nonzero(mask.reshape(shape), (1, 3)) >= min_pixel_count
        return np.concatenate([overview[None], grid.reshape(*shape, 3).swapaxes(1, 2)[has_tissue]])

    return extract_tiles


def build_tissue_mask(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `tissue_mask` stage."""
    footprint = _create_disk(stage.radius)
    background_level = stage.glass_level

    def find_tissue(image: Array) -> tuple[Array, Array]:
        green = np.ascontiguousarray(image[..., 1])
        threshold = int(max(backend.compute_otsu_threshold(green), background_level))
        mask = backend.apply_morphology((green <= threshold).view(np.uint8), "closing", footprint)
        mask = backend.apply_morphology(mask, "opening", footprint)
        if stage.whiten:
            image = image.copy()
            image[mask == 0] = 255
        return image, mask

    return find_tissue


def build_macenko(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `macenko` stage, which darkens a pale image before it normalizes the stains."""
    normalize = backend.build_macenko(stage)
    darkening_table = np.rint(240 * np.linspace(0, 1, 256) ** 2).astype(np.uint8)
    min_stained_fraction = stage.least_stained

    def has_enough_stain(image: Array, mask: Array) -> bool:
        max_channel = np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])
        stained_count = np.count_nonzero(max_channel <= 206)
        return bool(stained_count >= min_stained_fraction * np.count_nonzero(mask))

    def normalize_stain(image: Array, mask: Array) -> Any:
        if has_enough_stain(image, mask):
            return normalize(image)
        darkened = darkening_table[image]
        return normalize(darkened) if has_enough_stain(darkened, mask) else image

    return normalize_stain


def build_morphology(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `morphology` stage."""
    disk = _create_disk(stage.radius)
    footprint = np.ones_like(disk) if stage.footprint == "square" else disk
    return lambda image: backend.apply_morphology(image, stage.operation, footprint)


def build_breast_crop(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `breast` stage."""

    def crop_breast(image: Array) -> Any:
        stride = max(max(image.shape) // 256, 1)
        thumbnail = backend.apply_median(np.ascontiguousarray(image[::stride, ::stride]), 1)
        threshold = backend.compute_otsu_threshold(thumbnail)
        threshold = 0.75 * np.median(thumbnail[thumbnail <= threshold]) + 0.25 * threshold
        footprint = _create_disk(round(stage.opening * max(thumbnail.shape)))
        mask = backend.apply_morphology((thumbnail > threshold).view("u1"), "opening", footprint)
        mask = backend.apply_morphology(backend.find_largest_region(mask), "dilate", footprint)
        (top, bottom), (left, right) = (
            np.flatnonzero(mask.any(axis))[[0, -1]] + (0, 1) for axis in (1, 0)
        )
        crop = image[top * stride : bottom * stride, left * stride : right * stride]
        crop_mask = mask[top:bottom, left:right].repeat(stride, 1).repeat(stride, 0)
        return crop * crop_mask[: len(crop), : crop.shape[1]]

    return crop_breast


def build_lbp_histogram(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `lbp_histogram` stage. Every backend uses scikit-image for it."""
    from skimage import feature

    compute_codes: Any = feature.local_binary_pattern
    point_count = stage.points
    bin_counts = {"uniform": point_count + 2, "nri_uniform": point_count * (point_count - 1) + 3}
    bin_count = bin_counts.get(stage.method, 1 << point_count)

    def compute_histograms(image: Array) -> Any:
        row_ranges, column_ranges = (
            list(itertools.pairwise(np.arange(stage.cells + 1) * side // stage.cells))
            for side in image.shape
        )
        histograms = []
        for radius in stage.radii:
            codes = compute_codes(image, point_count, radius, stage.method).astype(np.intp)
            for row_range, column_range in itertools.product(row_ranges, column_ranges):
                cell = codes[slice(*row_range), slice(*column_range)].ravel()
                histograms.append(np.bincount(cell, minlength=bin_count) / cell.size)
        return np.sqrt(np.concatenate(histograms), dtype=np.float32)

    return compute_histograms


def build_color_statistics(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `color_statistics` stage: optical densities of background, tissue and nuclei."""

    def compute_statistics(image: Array) -> Array:
        row_step, column_step = (max(side // 56, 1) for side in image.shape[:2])
        density = -np.log((image[::row_step, ::column_step].reshape(-1, 3) + 1.0) / 256)
        density = density[density.sum(axis=1).argsort()]
        background, tissue, nuclei = (
            density[low * len(density) // 100 : high * len(density) // 100].mean(axis=0)
            for low, high in ((0, 2), (40, 60), (95, 100))
        )
        bands = np.array([tissue, nuclei, nuclei - background])
        totals = bands.sum(axis=1, keepdims=True) + 0.05
        hues = (bands[:, [0, 2]] - bands[:, [1]]) / totals
        return np.append(background, np.hstack([np.log(totals), hues])).astype(np.float32)

    return compute_statistics


def build_size_outlier(stage: StageSpec, backend: Backend) -> StageFunction:
    """Build the `odd_size` stage. Its `least` and `most` bound the image's longer side."""

    def compute_outlier_score(image: Array) -> Array:
        long_side = max(image.shape[:2])
        return np.array([float(max(stage.least - long_side, long_side - stage.most))])

    return compute_outlier_score
