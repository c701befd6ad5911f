"""Writes a slide's directory: tiles.csv, tiles.geojson and heatmap.png."""

import contextlib
import csv
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from bcsdk.errors import log_warning
from bcsdk.inputs.batch import escape_surrogates
from bcsdk.inputs.files import SLIDE_OUTPUT_MARKER
from bcsdk.slides.grid import TileGrid
from bcsdk.slides.heatmap import Heatmap
from bcsdk.slides.records import DAMAGED
from bcsdk.system.files import atomic_write
from bcsdk.system.spreadsheets import escape_formula
from bcsdk.types import Array

_CSV_HEADER = b"minx,miny,width,height,probability,label,review\n"
_GEOJSON_HEADER = b'{"type":"FeatureCollection","features":['
_GEOJSON_FOOTER = b"\n]}\n"
# QuPath's colors for a class.
_POSITIVE_COLOR = 200, 0, 0
_NEGATIVE_COLOR = 70, 110, 200


def create_slide_directory(output_directory: str, slide_path: str) -> str:
    """Create and return the directory for one slide, which is named after its file's stem.

    If another slide that still exists has that directory, the name gains -2, -3 and so on.
    """
    real_path = os.fsencode(os.path.realpath(slide_path))
    # A stem of dots would name the output directory or its parent.
    stem = Path(slide_path).stem if Path(slide_path).stem.strip(".") else "slide"
    for number in itertools.count(1):
        directory = Path(output_directory, stem if number == 1 else f"{stem}-{number}")
        marker = directory / SLIDE_OUTPUT_MARKER
        owner = marker.read_bytes() if marker.exists() else real_path
        if owner == real_path or not os.path.exists(owner):
            break
    directory.mkdir(parents=True, exist_ok=True)
    marker.write_bytes(real_path)
    if number > 1:
        paths = map(escape_surrogates, (slide_path, str(directory)))
        log_warning("%s has the name of another slide, so its files are in %s", *paths)
    return str(directory)


@contextlib.contextmanager
def open_slide_outputs(
    directory: str,
    grid: TileGrid,
    heatmap: Heatmap,
    classes: Sequence[str],
    positive_labels: Sequence[int],
) -> Iterator[Callable[[Array], None]]:
    """Yield a function that takes sorted records. The files appear when the block has ended."""
    encoder = _TileEncoder(grid, classes, positive_labels)
    with (
        atomic_write(os.path.join(directory, "tiles.csv")) as csv_file,
        atomic_write(os.path.join(directory, "tiles.geojson")) as geojson_file,
        atomic_write(os.path.join(directory, "heatmap.png")) as heatmap_file,
    ):
        csv_file.write(_CSV_HEADER)
        geojson_file.write(_GEOJSON_HEADER)

        def write_records(records: Array) -> None:
            heatmap.add_records(records)
            if len(predicted := records[records["label"] != DAMAGED]):
                csv_file.write(encoder.encode_rows(predicted))
                is_first = geojson_file.tell() == len(_GEOJSON_HEADER)
                geojson_file.write(b"\n" if is_first else b",\n")
                geojson_file.write(encoder.encode_features(predicted))

        yield write_records
        geojson_file.write(_GEOJSON_FOOTER)
        heatmap_file.write(heatmap.encode_png())


class _TileEncoder:
    """Formats records as text. A general encoder would take a tenth of a small network's time."""

    def __init__(
        self, grid: TileGrid, classes: Sequence[str], positive_labels: Sequence[int]
    ) -> None:
        self._grid = grid
        self._label_cells = [_format_csv_cell(name) for name in classes]
        self._classifications = [
            msgspec.json.encode(
                {
                    "name": name,
                    "color": _POSITIVE_COLOR if index in positive_labels else _NEGATIVE_COLOR,
                }
            ).decode()
            for index, name in enumerate(classes)
        ]

    def encode_rows(self, records: Array) -> bytes:
        """Return the lines of tiles.csv."""
        side = self._grid.tile_side
        return "".join(
            f"{left},{top},{side},{side},{probability:.6f},{self._label_cells[label]},"
            f"{'true' if reasons else 'false'}\n"
            for left, top, probability, label, reasons in self._iter_tiles(records, 0, 0)
        ).encode()

    def encode_features(self, records: Array) -> bytes:
        """Return QuPath's tile objects. QuPath's origin is the corner of the scanned area."""
        grid = self._grid
        features = []
        for x, y, probability, label, reasons in self._iter_tiles(records, grid.left, grid.top):
            right = x + grid.tile_side
            bottom = y + grid.tile_side
            features.append(
                '{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
                f"[[[{x},{y}],[{right},{y}],[{right},{bottom}],[{x},{bottom}],[{x},{y}]]]}},"
                '"properties":{"objectType":"tile",'
                f'"classification":{self._classifications[label]},'
                f'"measurements":{{"probability":{probability:.6f},"review":{reasons > 0:d}}}}}}}'
            )
        return ",\n".join(features).encode()

    def _iter_tiles(
        self, records: Array, origin_x: int, origin_y: int
    ) -> Iterator[tuple[int, int, float, int, int]]:
        lefts, tops = self._grid.get_origins(records["row"], records["column"])
        values = (records[name] for name in ("probability", "label", "reasons"))
        columns = lefts - origin_x, tops - origin_y, *values
        return zip(*(column.tolist() for column in columns), strict=True)


def _format_csv_cell(text: str) -> str:
    csv.writer(buffer := io.StringIO()).writerow([escape_formula(text)])
    return buffer.getvalue().removesuffix("\r\n")
