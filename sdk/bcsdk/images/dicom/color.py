"""Render RGB, YBR and palette DICOM as RGB."""

import numpy as np
from pydicom.pixels.processing import apply_color_lut

from bcsdk.images.decoded import Pixels, apply_lookup_table, scale_to_full_range, split_rows
from bcsdk.images.dicom.codecs import DecodedSamples
from bcsdk.images.dicom.header import DicomHeader, PixelLayout

# Rows Y, Cb, Cr; columns R, G, B (PS3.3 C.7.6.3.1.2).
_YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def render_color(samples: DecodedSamples, header: DicomHeader, layout: PixelLayout) -> Pixels:
    """Return full-range RGB pixels. `samples.codes` may be overwritten."""
    stored_values = samples.build_value_table(layout)
    if layout.color_space == "PALETTE COLOR":
        return apply_lookup_table(_build_palette(stored_values, header), samples.codes)
    pixels = samples.codes
    table = scale_to_full_range(stored_values.clip(0)[None], 2**layout.bits_stored - 1)[0]
    if table.dtype != pixels.dtype or (table != np.arange(len(table))).any():
        pixels = apply_lookup_table(table, pixels, in_place=True)
    if layout.color_space.startswith("YBR_FULL") and not samples.is_rgb:
        white = np.iinfo(pixels.dtype).max
        chroma_offset = np.array([0, 1, 1], np.float32) * ((white + 1) // 2)
        for rows in split_rows(pixels):
            pixels[rows] = np.rint((pixels[rows] - chroma_offset) @ _YBR_TO_RGB).clip(0, white)
    return pixels


def _build_palette(stored_values: Pixels, header: DicomHeader) -> Pixels:
    colors: Pixels = apply_color_lut(stored_values, header.dataset)[:, :3]
    if colors.dtype.itemsize == 2 and colors.max() < 256:  # 8-bit entries in 16-bit words
        return colors.astype(np.uint8)
    return np.ascontiguousarray(colors, colors.dtype.newbyteorder("="))
