"""Draws the tiles' probabilities over a slide's thumbnail, with a color bar and a scale bar."""

import math

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bcsdk.slides.grid import TileGrid
from bcsdk.slides.records import DAMAGED, split_rows
from bcsdk.slides.tissue import Thumbnail
from bcsdk.types import Array

# A pixel's code is 0 without a tile, then rises with the probability. The largest code wins.
_MAX_PROBABILITY_CODE = 254
_DAMAGED_CODE = 255
# From blue through yellow to red, which also differ for color-blind readers.
_COLOR_STOPS = (44, 96, 190), (130, 195, 230), (255, 240, 140), (245, 130, 50), (190, 0, 25)
_DAMAGED_COLOR = 0, 0, 0
_OPACITY = 0.7
_MIN_SIDE = 768  # a smaller thumbnail is enlarged
_LEGEND_WIDTH_UNITS = 48  # a unit is the font's size
_LEGEND_HEIGHT_UNITS = 6


class Heatmap:
    """Receives a slide's records. `threshold` is marked on the color bar."""

    def __init__(
        self, thumbnail: Thumbnail, grid: TileGrid, threshold: float, positive_class: str
    ) -> None:
        zoom = math.ceil(_MIN_SIDE / max(thumbnail.pixels.shape[:2]))
        gray = cv2.cvtColor(thumbnail.pixels, cv2.COLOR_RGB2GRAY)
        self._gray = cv2.resize(gray, None, fx=zoom, fy=zoom)
        self._codes = np.zeros_like(self._gray)
        self._downsample = thumbnail.downsample / zoom
        self._grid = grid
        self._threshold = threshold
        self._title = f"p({positive_class})"
        self._row_edges = self._get_cell_edges(grid.row_count, self._gray.shape[0])
        self._column_edges = self._get_cell_edges(grid.column_count, self._gray.shape[1])

    def add_records(self, records: Array) -> None:
        """Paint the tiles. Each fills a cell around its center, whose side is the stride."""
        edges = self._column_edges
        widths = np.diff(edges)
        for row in split_rows(records):
            codes = np.zeros(self._grid.column_count, np.uint8)
            codes[row["column"]] = np.where(
                row["label"] == DAMAGED, _DAMAGED_CODE, _to_codes(row["probability"])
            )
            line = np.zeros(self._codes.shape[1], np.uint8)
            line[edges[0] : edges[-1]] = np.repeat(codes, widths)
            # A cell that is smaller than a pixel must not vanish.
            np.maximum.at(line, edges[row["column"]], codes[row["column"]])
            top, bottom = self._row_edges[row["row"][0] :][:2]
            target = self._codes[top : max(bottom, top + 1)]
            np.maximum(target, line, out=target)

    def encode_png(self) -> bytes:
        """Return the image, with the legend below it."""
        height, width = self._gray.shape
        legend = self._draw_legend(max(width, _MIN_SIDE))
        canvas = np.full((height + len(legend), legend.shape[1], 3), 255, np.uint8)  # in BGR
        canvas[height:] = legend[..., ::-1]
        cv2.cvtColor(self._gray, cv2.COLOR_GRAY2BGR, canvas[:height, :width])
        left, top, width, height = cv2.boundingRect(self._codes)
        if width:
            area = slice(top, top + height), slice(left, left + width)
            colors = cv2.applyColorMap(self._codes[area], _create_palette()[:, None, ::-1])
            cv2.addWeighted(colors, _OPACITY, canvas[area], 1 - _OPACITY, 0, colors)
            cv2.copyTo(colors, self._codes[area], canvas[area])
        return cv2.imencode(".png", canvas)[1].tobytes()

    def _get_cell_edges(self, cell_count: int, pixel_count: int) -> Array:
        stride = self._grid.stride
        edges = (self._grid.tile_side - stride) / 2 + np.arange(cell_count + 1) * stride
        pixels: Array = np.rint(edges / self._downsample).astype(int).clip(0, pixel_count)
        pixels[:-1] = np.minimum(pixels[:-1], pixel_count - 1)
        return pixels

    def _draw_legend(self, width: int) -> Array:
        unit = width // _LEGEND_WIDTH_UNITS
        image = Image.new("RGB", (width, _LEGEND_HEIGHT_UNITS * unit), "white")
        draw = ImageDraw.Draw(image)
        font = ImageFont.load_default(unit)
        top = 5 * unit // 2
        bottom = top + unit

        def draw_caption(x: float, text: str) -> None:
            draw.text((x, top - unit // 2), text, "black", font, "ls")

        left = 2 * unit
        bar_width = 24 * unit
        colors = _create_palette()[_to_codes(np.linspace(0, 1, bar_width))]
        image.paste(Image.fromarray(np.repeat(colors[None], unit, axis=0)), (left, top))
        draw_caption(left, f"{self._title}; threshold {self._threshold:.3g}")
        for value in 0, 0.25, 0.5, 0.75, 1:
            position = left + value * bar_width, bottom + unit // 2
            draw.text(position, f"{value:g}", "black", font, "mt")
        x = left + self._threshold * bar_width
        draw.line((x, top - unit // 4, x, bottom + unit // 4), "black", unit // 6)

        if self._codes.max() == _DAMAGED_CODE:
            draw_caption(29 * unit, "damaged")
            draw.rectangle((29 * unit, top, 30 * unit, bottom), _DAMAGED_COLOR)

        mm_per_pixel = self._downsample * self._grid.mpp / 1000
        length_mm = _round_down_length(10 * unit * mm_per_pixel)
        left = 36 * unit
        draw_caption(left, f"{length_mm:g} mm")
        draw.rectangle((left, top, left + length_mm / mm_per_pixel, top + unit // 4), "black")
        return np.asarray(image)


def _to_codes(probabilities: Array) -> Array:
    return np.asarray(np.rint(1 + probabilities.clip(0, 1) * (_MAX_PROBABILITY_CODE - 1)), int)


def _create_palette() -> Array:
    """Return the RGB color of each code."""
    stops = np.linspace(1, _MAX_PROBABILITY_CODE, len(_COLOR_STOPS))
    channels = [np.interp(np.arange(256), stops, values) for values in np.transpose(_COLOR_STOPS)]
    palette = np.column_stack(channels).round().astype(np.uint8)
    palette[_DAMAGED_CODE] = _DAMAGED_COLOR
    return palette


def _round_down_length(length: float) -> float:
    """Return the largest number up to `length` that is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(length))
    return max((digit * power for digit in (2, 5) if digit * power <= length), default=power)
