"""Terminal tables, HTML documents and SVG charts."""

import math
from xml.etree import ElementTree

import pytest

from bcsdk.reporting.charts import Axis, Chart, draw_bar_chart, render_svg
from bcsdk.reporting.html import Plot, create_gallery, create_section, render_document
from bcsdk.reporting.text import TextTable, format_estimate


def test_text_table_aligns_escaped_cells():
    table = TextTable([("a\nb", "1")], title="Title", headers=("id", "count"))
    assert table.to_text().splitlines() == ["Title", "  id    count", r"  a\nb  1"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.5, 0.25, 0.75), "0.500 (0.250, 0.750)"),
        ((1, 1, 1), "1.000"),
        ((-1e-9,), "0.000"),
        ((math.nan, 0, 1), "-"),
        ((0.5, None, None), "0.500"),
    ],
)
def test_estimate_omits_undefined_or_empty_interval(values, expected):
    assert format_estimate(values) == expected


def test_document_escapes_markup_in_all_text():
    text = "<em>name</em>"
    section = create_section(TextTable([(text,)], text, (text,), text))
    gallery = create_gallery([Plot(text, draw_bar_chart([(text, 1)], str), text)])
    document = render_document(text, [section, gallery]).decode()
    assert document.count("&lt;em&gt;name&lt;/em&gt;") == 9
    assert "img-src" not in document


def test_chart_skips_nan_and_clamps_to_axes():
    chart = Chart(Axis("x"), Axis("y"))
    chart.add_points([1, 7, math.nan], [0.5, 0.5, 0.5])
    first, second = ElementTree.fromstring(render_svg(chart.svg)).findall("{*}circle")
    assert first.attrib == second.attrib
