"""Writes a pyramidal TIFF of any size in seconds: a square of repeating tissue, on glass."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import simplejpeg
import tifffile

from bcsdk.types import Array

TEXTURE_TILES_PER_SIDE = 32

_STORED_TILE_SIDE = 256
_LEVEL_FACTOR = 4  # as in Aperio's files
_MAX_LAST_LEVEL_SIDE = 2048
_JPEG_QUALITY = 85
_GLASS_COLOR = 243, 242, 244


def create_texture(tiles: Sequence[Array], tile_side: int) -> Array:
    """Return a square mosaic of the RGB `tiles`, repeated as needed and resized to `tile_side`."""
    count = min(TEXTURE_TILES_PER_SIDE, max(4096 // tile_side, 1))
    sources = itertools.islice(itertools.cycle(tiles), count**2)
    cells = np.array([cv2.resize(tile, (tile_side, tile_side)) for tile in sources])
    grid = cells.reshape(count, count, tile_side, tile_side, 3).swapaxes(1, 2)
    return grid.reshape(count * tile_side, count * tile_side, 3)


def write_slide(
    path: str, texture: Array, tile_side: int, mpp: float, pixel_count: int, tissue_fraction: float
) -> None:
    """Write a square slide of at least `pixel_count` pixels, whose tissue lies on the tile grid."""
    side = math.ceil(math.sqrt(pixel_count) / _STORED_TILE_SIDE) * _STORED_TILE_SIDE
    tissue_side = max(round(side * math.sqrt(tissue_fraction) / tile_side), 1) * tile_side
    start = max(side - tissue_side, 0) // 2 // tile_side * tile_side
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (_LEVEL_FACTOR**level for level in itertools.count()):
            level_side = side // downsample
            scale = 1 / downsample
            level_texture = cv2.resize(texture, None, None, scale, scale, cv2.INTER_AREA)
            tissue = range(start // downsample, (start + tissue_side) // downsample)
            tiff.write(
                _encode_level(level_texture, level_side, tissue),
                shape=(level_side, level_side, 3),
                dtype=np.uint8,
                tile=(_STORED_TILE_SIDE, _STORED_TILE_SIDE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                subfiletype=int(downsample > 1),
                resolution=(1e4 / (mpp * downsample),) * 2,
                resolutionunit="centimeter",
                metadata=None,
            )
            if level_side <= _MAX_LAST_LEVEL_SIDE:
                return


def _encode_level(texture: Array, side: int, tissue: range) -> Iterator[bytes]:
    """Yield each stored tile. Equal ones are encoded once."""

    def locate_tissue(offset: int) -> tuple[int, int, int] | None:
        """Return where tissue starts and ends along a tile's axis, and the texture's phase."""
        start = max(tissue.start - offset, 0)
        end = min(tissue.stop - offset, _STORED_TILE_SIDE)
        return (start, end, offset % len(texture)) if start < end else None

    @functools.lru_cache(1024)
    def encode_tile(*spans: tuple[int, int, int]) -> bytes:
        pixels = np.full((_STORED_TILE_SIDE, _STORED_TILE_SIDE, 3), _GLASS_COLOR, np.uint8)
        if spans:
            indices = (np.arange(start, end) + phase for start, end, phase in spans)
            rows, columns = (index % len(texture) for index in indices)
            pixels[tuple(slice(*span[:2]) for span in spans)] = texture[np.ix_(rows, columns)]
        return bytes(simplejpeg.encode_jpeg(pixels, _JPEG_QUALITY, colorsubsampling="420"))

    spans = list(map(locate_tissue, range(0, side, _STORED_TILE_SIDE)))
    for row, column in itertools.product(spans, spans):
        yield encode_tile(row, column) if row and column else encode_tile()
