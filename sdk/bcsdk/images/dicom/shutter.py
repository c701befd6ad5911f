"""The pixels that a display shutter hides (PS3.3 C.7.6.11 and C.7.6.15).

Coordinates in the header start at 1. A shape with missing or degenerate parameters is ignored.
"""

import numpy as np
from pydicom import Dataset

from bcsdk.images.decoded import Pixels
from bcsdk.images.dicom.header import DicomHeader, PixelLayout, find_number, get_values

_OVERLAY_ORIGIN_ELEMENT = 0x0050
_OVERLAY_DATA_ELEMENT = 0x3000


def compute_shutter_mask(header: DicomHeader, layout: PixelLayout) -> Pixels | None:
    """Return a mask that is true for each hidden pixel, or None if no pixel is hidden."""
    group = header.get_functional_group("FrameDisplayShutterSequence")
    shapes = {str(shape).strip().upper() for shape in get_values(group, "ShutterShape")}
    if not shapes:
        return None
    hidden = np.zeros((layout.height, layout.width), bool)
    for shape in shapes & _SHAPE_FUNCTIONS.keys():
        _SHAPE_FUNCTIONS[shape](hidden, group)
    return hidden if hidden.any() else None


def _hide_outside_rectangle(hidden: Pixels, group: Dataset) -> None:
    for lines, keywords in (
        (hidden, ("ShutterUpperHorizontalEdge", "ShutterLowerHorizontalEdge")),
        (hidden.T, ("ShutterLeftVerticalEdge", "ShutterRightVerticalEdge")),
    ):
        first, last = sorted(
            max(int(find_number(group, keyword) or default), 1)
            for keyword, default in zip(keywords, (1, len(lines)), strict=True)
        )
        if first < last:
            lines[: first - 1] = lines[last:] = True


def _hide_outside_circle(hidden: Pixels, group: Dataset) -> None:
    center = get_values(group, "CenterOfCircularShutter")
    radius = find_number(group, "RadiusOfCircularShutter") or 0
    if len(center) == 2 and radius > 0:
        rows, columns = np.ogrid[1 : len(hidden) + 1, 1 : hidden.shape[1] + 1]
        hidden |= (columns - float(center[1])) ** 2 > radius**2 - (rows - float(center[0])) ** 2


def _hide_outside_polygon(hidden: Pixels, group: Dataset) -> None:
    coordinates = get_values(group, "VerticesOfThePolygonalShutter")  # row, column, row, ...
    if len(coordinates) >= 6 and len(coordinates) % 2 == 0:
        import cv2

        # Limit the coordinates, because OpenCV iterates over rows outside the image too.
        vertices = np.array(coordinates, float).reshape(-1, 2)[:, ::-1].clip(-(2**17), 2**17) - 1
        outside = cv2.fillPoly(np.ones(hidden.shape, np.uint8), [vertices.astype(np.int32)], 0)
        hidden |= outside.view(bool)


def _hide_under_bitmap(hidden: Pixels, group: Dataset) -> None:
    overlay_group = int(find_number(group, "ShutterOverlayGroup") or 0)
    if (overlay_group, _OVERLAY_DATA_ELEMENT) in group:
        origin = group.get((overlay_group, _OVERLAY_ORIGIN_ELEMENT))
        top, left = (value - 1 for value in (origin.value if origin else (1, 1)))
        bitmap = group.overlay_array(overlay_group)[max(-top, 0) :, max(-left, 0) :]
        region = hidden[max(top, 0) :, max(left, 0) :][: len(bitmap), : bitmap.shape[1]]
        region |= bitmap[: len(region), : region.shape[1]].astype(bool)


_SHAPE_FUNCTIONS = {
    "RECTANGULAR": _hide_outside_rectangle,
    "CIRCULAR": _hide_outside_circle,
    "POLYGONAL": _hide_outside_polygon,
    "BITMAP": _hide_under_bitmap,
}
