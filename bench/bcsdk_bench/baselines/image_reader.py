"""Decoding of image files to 8-bit pixels. Unlike bcsdk, a baseline does not validate them."""

import functools

import numpy as np

from bcsdk_bench.baselines.backend import Array, Backend

type Box = tuple[int, ...]  # x, y, width and height; empty for the complete image


def read_pixels(backend: Backend, path: str, box: Box, color: bool) -> Array:
    """Return the uint8 pixels inside `box`."""
    with open(path, "rb") as file:
        is_dicom = file.read(132).endswith(b"DICM")
    pixels, lookup_table = (
        _read_dicom(backend, path) if is_dicom else (backend.read_image(path, color), None)
    )
    if box:
        x, y, width, height = box
        pixels = pixels[y : y + height, x : x + width]
    if lookup_table is None and pixels.dtype != np.uint8:
        lookup_table = _create_uint8_table()
    return np.ascontiguousarray(pixels) if lookup_table is None else lookup_table.take(pixels)


@functools.cache
def _create_uint8_table() -> Array:
    return np.rint(np.arange(1 << 16) / 257).astype(np.uint8)


def _read_dicom(backend: Backend, path: str) -> tuple[Array, Array | None]:
    """Return the stored values, and a lookup table from them to display values.

    Windowing a table is much faster than windowing a floating-point copy of the image.
    """
    import pydicom
    from pydicom.pixels.processing import apply_modality_lut, apply_voi_lut

    dataset = pydicom.dcmread(path)
    pixels = backend.decode_dicom(dataset)
    if pixels.ndim == 3:
        return pixels, None
    indices = pixels.view(f"u{pixels.itemsize}")
    stored_values = np.arange(1 << 8 * pixels.itemsize, dtype=indices.dtype).view(pixels.dtype)
    modality_values = apply_modality_lut(stored_values, dataset)
    if "WindowCenter" in dataset or "VOILUTSequence" in dataset:
        with np.errstate(over="ignore"):  # a sigmoid window overflows far from its center
            table = apply_voi_lut(modality_values, dataset).astype(float)
            bounds = apply_voi_lut(np.array([-1 << 20, 1 << 20]), dataset)
    else:
        table = modality_values.astype(float)
        bounds = table if pixels.itemsize == 1 else table[np.array([pixels.min(), pixels.max()])]
    table = ((table - bounds.min()) / np.ptp(bounds)).clip(0, 1)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        table = 1 - table
    return indices, np.rint(255 * table).astype(np.uint8)
