"""A report as one self-contained HTML document, with no scripts and no network requests.

The document is built as an element tree, so names and messages cannot inject markup.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from bcsdk.reporting.charts import CHART_CSS
from bcsdk.reporting.text import TextTable, escape_control_characters

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_DOCUMENT_CSS = """
:root { color-scheme: light dark }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
h2, figcaption { font-size: 1rem; font-weight: 600; margin: 0 0 .4rem }
section { margin: 1.5rem 0; overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #8884 }
td { vertical-align: top }
.marked { color: #d43c2c; font-weight: 600 }
.warning { border-left: 4px solid #d43c2c; background: #d43c2c18; padding: .5rem .8rem }
.note { font-size: .9rem; opacity: .8; margin: .4rem 0; max-width: 55rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)) }
figure { margin: 1rem 1.5rem 1rem 0; break-inside: avoid }
"""


class Plot(NamedTuple):
    """An SVG chart with the caption above it and an optional note below it."""

    caption: str
    svg: Element
    note: str = ""


def render_document(title: str, elements: Iterable[Element], allow_images: bool = False) -> bytes:
    """Return the UTF-8 document. `allow_images` lets it load local image files."""
    policy = _CONTENT_SECURITY_POLICY + ("; img-src 'self' file:" if allow_images else "")
    html = Element("html", lang="en")
    head = SubElement(html, "head")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    head.append(_create_text_element("title", title))
    SubElement(head, "style").text = _DOCUMENT_CSS + CHART_CSS
    SubElement(html, "body").extend([_create_text_element("h1", title), *elements])
    document = "<!doctype html>\n" + tostring(html, "unicode", method="html")
    return document.encode(errors="backslashreplace")


def create_paragraph(text: str, css_class: str = "") -> Element:
    """Return a paragraph. `css_class` is "note", "warning" or empty."""
    return _create_text_element("p", text, css_class)


def create_section(
    table: TextTable, is_highlighted: Callable[[Sequence[str]], bool] = lambda _: False
) -> Element:
    """Return `table` with its title and note. `is_highlighted` receives each row's cells."""
    section = Element("section")
    if table.title:
        section.append(_create_text_element("h2", table.title))
    table_element = SubElement(section, "table")
    for tag, rows in (("th", [table.headers] if table.headers else []), ("td", table.rows)):
        for row in rows:
            attributes = {"class": "marked"} if is_highlighted(row) else {}
            row_element = SubElement(table_element, "tr", attributes)
            row_element.extend([_create_text_element(tag, cell) for cell in row])
    if table.note:
        section.append(create_paragraph(table.note, "note"))
    return section


def create_gallery(plots: Iterable[Plot]) -> Element:
    """Return a responsive grid with one figure per plot."""
    gallery = Element("div", {"class": "plots"})
    for caption, svg, note in plots:
        svg.set("aria-label", caption)
        figure = SubElement(gallery, "figure")
        figure.extend([_create_text_element("figcaption", caption), svg])
        if note:
            figure.append(create_paragraph(note, "note"))
    return gallery


def _create_text_element(tag: str, text: str, css_class: str = "") -> Element:
    element = Element(tag, {"class": css_class} if css_class else {})
    element.text = escape_control_characters(text)
    return element
