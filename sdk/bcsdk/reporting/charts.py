"""SVG charts. They are built as element trees, so labels cannot inject markup."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from bcsdk.reporting.text import escape_control_characters

type NumberFormatter = Callable[[float], str]
type Numbers = Iterable[float]
type Point = tuple[float, float]

# The CSS classes `main`, `second`, `third` and `plain` set a mark's color.
CHART_CSS = """
svg { font: 13px system-ui, sans-serif }
.main { color: #2f7bc4 } .second { color: #d9730d } .third { color: #1a9670 } .plain { color: #888 }
text, rect, circle, polygon { fill: currentColor }
polygon { opacity: .2 }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }
.faint { opacity: .45 }
.dashed { stroke-dasharray: 5 4; stroke-width: 1.5 }
line { stroke: #8884 }
"""

# Lengths are in SVG user units.
_WIDTH = 520
_ROW_HEIGHT = 24
_LABEL_COLUMN_WIDTH = 200
_VALUE_COLUMN_WIDTH = 70
_LEFT_MARGIN = 76
_RIGHT_MARGIN = 24
_TOP_MARGIN = 12
_BOTTOM_MARGIN = 46
_CHARACTER_WIDTH = 7.0  # approximate
_MAX_LABEL_LENGTH = 28  # characters


class Axis(NamedTuple):
    """A linear axis from `low` to `high`."""

    title: str
    low: float = 0.0
    high: float = 1.0
    format_value: NumberFormatter = "{:g}".format

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` on the axis, clamped to [0, 1]."""
        return min(max((value - self.low) / (self.high - self.low or 1), 0), 1)

    def get_ticks(self) -> list[float]:
        """Return up to six ticks, whose step is 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low or 1) / 5.5
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_step)
        return [
            index * step
            for index in range(
                math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1
            )
        ]


class Chart:
    """A plot area with two axes, in `svg`. A series with a `label` is added to the legend."""

    def __init__(self, x_axis: Axis, y_axis: Axis, height: int = 280) -> None:
        self._x_axis = x_axis
        self._y_axis = y_axis
        self._height = height
        bottom = _TOP_MARGIN + height
        self._legend_cursor = float(_LEFT_MARGIN), bottom + _BOTTOM_MARGIN + 14
        self.svg = svg = _create_canvas(bottom + _BOTTOM_MARGIN)
        for tick in y_axis.get_ticks():
            _, y = self._to_point(x_axis.low, tick)
            _add_element(svg, "line", x1=_LEFT_MARGIN, x2=_WIDTH - _RIGHT_MARGIN, y1=y, y2=y)
            tick_label = y_axis.format_value(tick) if tick else "0"
            _add_text(svg, _LEFT_MARGIN - 6, y + 4, tick_label, "end")
        for tick in x_axis.get_ticks():
            x, _ = self._to_point(tick, y_axis.low)
            _add_element(svg, "line", x1=x, x2=x, y1=_TOP_MARGIN, y2=bottom)
            _add_text(svg, x, bottom + 18, x_axis.format_value(tick) if tick else "0")
        _add_text(svg, (_LEFT_MARGIN + _WIDTH - _RIGHT_MARGIN) / 2, bottom + 38, x_axis.title)
        _add_text(svg, -_TOP_MARGIN - height / 2, 16, y_axis.title).set("transform", "rotate(-90)")

    def add_line(self, xs: Numbers, ys: Numbers, css_class: str = "main", label: str = "") -> None:
        """Draw a polyline through the points that have no NaN coordinate."""
        _add_shape(self.svg, "polyline", css_class, self._to_points(xs, ys))
        if label:
            x, y = self._add_legend_entry(label)
            _add_shape(self.svg, "polyline", css_class, [(x, y), (x + 20, y)])

    def add_points(
        self, xs: Numbers, ys: Numbers, css_class: str = "main", label: str = ""
    ) -> None:
        """Draw a circle at each point that has no NaN coordinate."""
        for x, y in self._to_points(xs, ys):
            _add_element(self.svg, "circle", css_class, cx=x, cy=y, r=4)
        if label:
            x, y = self._add_legend_entry(label)
            _add_element(self.svg, "circle", css_class, cx=x + 10, cy=y, r=4)

    def add_band(self, xs: Numbers, lows: Numbers, highs: Numbers, css_class: str = "main") -> None:
        """Shade the area between `lows` and `highs`."""
        xs = list(xs)
        _add_shape(
            self.svg,
            "polygon",
            css_class,
            self._to_points(xs, lows) + self._to_points(xs, highs)[::-1],
        )

    def _to_point(self, x: float, y: float) -> Point:
        return (
            _LEFT_MARGIN
            + self._x_axis.normalize_value(x) * (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN),
            _TOP_MARGIN + self._height - self._y_axis.normalize_value(y) * self._height,
        )

    def _to_points(self, xs: Numbers, ys: Numbers) -> list[Point]:
        return [self._to_point(x, y) for x, y in zip(xs, ys, strict=True) if not math.isnan(x + y)]

    def _add_legend_entry(self, label: str) -> Point:
        """Add `label` to the legend, and return the position for the series' marker."""
        x, y = self._legend_cursor
        label = _truncate_label(label, 2 * _MAX_LABEL_LENGTH)
        width = 40 + _CHARACTER_WIDTH * len(label)
        if x + width > _WIDTH and x > _LEFT_MARGIN:
            x = _LEFT_MARGIN
            y += 20
        self._legend_cursor = x + width, y
        self.svg.set("viewBox", f"0 0 {_WIDTH} {y + 12}")
        _add_text(self.svg, x + 26, y + 4, label, "start")
        return x, y


def draw_bar_chart(values: Sequence[tuple[str, float]], format_value: NumberFormatter) -> Element:
    """Draw a horizontal bar per (label, value). Negative bars point left, in the second color."""
    svg = _create_canvas(_ROW_HEIGHT * len(values))
    numbers = [0, *(value for _, value in values)]
    value_range = max(numbers) - min(numbers) or 1
    scale = (_WIDTH - _LABEL_COLUMN_WIDTH - _VALUE_COLUMN_WIDTH) / value_range
    zero_x = _LABEL_COLUMN_WIDTH - min(numbers) * scale
    for row_index, (label, value) in enumerate(values):
        top = row_index * _ROW_HEIGHT
        width = max(abs(value) * scale, 1)
        left, css_class = (zero_x - width, "second") if value < 0 else (zero_x, "main")
        _add_text(svg, _LABEL_COLUMN_WIDTH - 8, top + 16, _truncate_label(label), "end")
        _add_element(svg, "rect", css_class, x=left, y=top + 3, width=width, height=_ROW_HEIGHT - 6)
        _add_text(svg, left + width + 6, top + 16, format_value(value), "start")
    return svg


def draw_interval_chart(
    rows: Sequence[tuple[str, float, float, float, Numbers]],
    axis: Axis,
    row_height: int = _ROW_HEIGHT,
) -> Element:
    """Draw each (label, estimate, low, high, samples) as a marker, a line and circles."""
    bottom = row_height * len(rows) + 4
    svg = _create_canvas(bottom + _BOTTOM_MARGIN)
    left = 20 + _CHARACTER_WIDTH * max(len(_truncate_label(label)) for label, *_ in rows)

    def to_x(value: float) -> float:
        return left + axis.normalize_value(value) * (_WIDTH - left - _VALUE_COLUMN_WIDTH)

    for tick in axis.get_ticks():
        _add_element(svg, "line", x1=to_x(tick), x2=to_x(tick), y1=0, y2=bottom)
        _add_text(svg, to_x(tick), bottom + 18, axis.format_value(tick))
    _add_text(svg, to_x((axis.low + axis.high) / 2), bottom + 38, axis.title)
    for row_index, (label, estimate, low, high, samples) in enumerate(rows):
        y = (row_index + 0.5) * row_height + 2
        _add_text(svg, left - 10, y + 4, _truncate_label(label), "end")
        _add_shape(svg, "polyline", "main", [(to_x(low), y), (to_x(high), y)])
        for sample in samples:
            _add_element(svg, "circle", "main", cx=to_x(sample), cy=y, r=4, opacity=0.4)
        _add_element(svg, "rect", "second", x=to_x(estimate) - 2, y=y - 8, width=4, height=16)
        _add_text(svg, _WIDTH - _VALUE_COLUMN_WIDTH + 12, y + 4, f"{estimate:.3f}", "start")
    return svg


def draw_heatmap(
    cells: Sequence[Sequence[tuple[float, str]]],
    labels: Sequence[str],
    row_title: str,
    column_title: str,
) -> Element:
    """Draw a square matrix with `labels` on both axes. A cell is (intensity in [0, 1], text)."""
    left = 130
    top = 48
    width = (_WIDTH - left - _RIGHT_MARGIN) / len(labels)
    height = max(240 / len(labels), _ROW_HEIGHT)
    svg = _create_canvas(top + height * len(labels) + 4)
    _add_text(svg, left + width * len(labels) / 2, 16, column_title)
    _add_text(svg, -top - height * len(labels) / 2, 16, row_title).set("transform", "rotate(-90)")
    for index, (label, row) in enumerate(zip(labels, cells, strict=True)):
        column_label = _truncate_label(label, int(width / _CHARACTER_WIDTH))
        _add_text(svg, left + (index + 0.5) * width, top - 8, column_label)
        y = top + index * height
        _add_text(svg, left - 8, y + height / 2 + 4, _truncate_label(label, 14), "end")
        for column_index, (intensity, text) in enumerate(row):
            x = left + column_index * width
            opacity = 0.06 + 0.6 * intensity
            _add_element(
                svg, "rect", "main", x=x, y=y, width=width - 2, height=height - 2, opacity=opacity
            )
            _add_text(svg, x + width / 2, y + height / 2 + 4, text)
    return svg


def render_svg(chart: Element) -> bytes:
    """Return `chart` as a standalone SVG file with a white background."""
    svg = Element("svg", chart.attrib, xmlns="http://www.w3.org/2000/svg", style="background:#fff")
    SubElement(svg, "style").text = CHART_CSS
    svg.extend(chart)
    return tostring(svg, "unicode").encode(errors="backslashreplace")


def _truncate_label(label: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    return label if len(label) <= max_length else label[: max(max_length - 1, 1)] + "…"


def _create_canvas(height: float) -> Element:
    return Element("svg", viewBox=f"0 0 {_WIDTH} {height:.0f}", role="img")


def _add_element(svg: Element, tag: str, css_class: str = "", **numbers: float) -> Element:
    attributes = {name: f"{value:.2f}" for name, value in numbers.items()}
    return SubElement(svg, tag, attributes | ({"class": css_class} if css_class else {}))


def _add_shape(svg: Element, tag: str, css_class: str, points: Sequence[Point]) -> None:
    _add_element(svg, tag, css_class).set("points", " ".join(f"{x:.1f},{y:.1f}" for x, y in points))


def _add_text(svg: Element, x: float, y: float, text: str, anchor: str = "middle") -> Element:
    element = _add_element(svg, "text", x=x, y=y)
    element.set("text-anchor", anchor)
    element.text = escape_control_characters(text)
    return element
