"""Write a directory per case: overlays, charts, an HTML page, and the explanation as JSON."""

import collections
import copy
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element, SubElement

import msgspec

from bcsdk.errors import UsageError
from bcsdk.explain.explanation import (
    ActivationMaps,
    Attribution,
    Explanation,
    TransportExplanation,
)
from bcsdk.reporting.charts import draw_bar_chart, draw_heatmap, render_svg
from bcsdk.reporting.html import (
    Plot,
    create_gallery,
    create_paragraph,
    create_section,
    render_document,
)
from bcsdk.reporting.text import TextTable, escape_control_characters
from bcsdk.runtime.model import CLASSES_ASSUMED_WARNING
from bcsdk.system.files import open_output

_PAGE_NAME = "index.html"

_MAX_NAME_LENGTH = 80
_MAX_BAR_COUNT = 15
_CAPTION_LINE_LENGTH = 72
_CAPTION_LINE_HEIGHT = 18
_DISCLAIMER = (
    "This shows what the model responded to, which need not be the disease. Research software, "
    "not a medical device."
)


class FileNameAllocator:
    """Derives file names from untrusted text: ASCII, no separators, unique ignoring case."""

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self._counts = collections.Counter(name.lower() for name in reserved_names)

    def allocate_name(self, text: str, suffix: str = "") -> str:
        """Return an unused name for `text`, with a number appended if necessary."""
        # The end of a path is its most specific part.
        sanitized = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[-_MAX_NAME_LENGTH:].strip("_-") or "case"
        name = stem = sanitized + suffix
        while self._counts[name.lower()]:
            self._counts[stem.lower()] += 1
            name = f"{stem}-{self._counts[stem.lower()]}"
        self._counts[name.lower()] = 1
        return name


class ReportWriter:
    """Creates a new directory for each case, so it never overwrites a file or follows a link."""

    def __init__(self, output_directory: str) -> None:
        os.makedirs(output_directory, exist_ok=True)
        self._output_directory = output_directory
        self._names = FileNameAllocator()

    def write_case(self, explanation: Explanation, images: Mapping[str, bytes]) -> str:
        """Write one case, set `explanation.directory`, and return the path of its HTML page."""
        name = (explanation.result.id or "").rpartition("/")[2]
        while True:
            explanation.directory = self._names.allocate_name(name)
            try:
                os.mkdir(directory := os.path.join(self._output_directory, explanation.directory))
                break
            except FileExistsError:
                continue
        charts = dict(_create_charts(explanation))
        files = {
            **images,
            **{file_name: _render_captioned_svg(chart) for file_name, chart in charts.items()},
            _PAGE_NAME: _render_page(explanation, charts.values()),
            "explanation.json": msgspec.json.encode(explanation),  # last: it marks completion
        }
        for file_name, data in files.items():
            with open_output(os.path.join(directory, file_name), "xb") as file:
                file.write(data)
        return os.path.join(directory, _PAGE_NAME)


def validate_output_directory(output_directory: str, input_paths: Iterable[str]) -> None:
    """Raise UsageError if `output_directory` is a file, or lies in an input directory."""
    if os.path.exists(output_directory) and not os.path.isdir(output_directory):
        raise UsageError(f"{output_directory} is a file; the output must be a directory")
    real_output = os.path.join(os.path.realpath(output_directory), "")
    for path in input_paths:
        if os.path.isdir(path) and real_output.startswith(os.path.join(os.path.realpath(path), "")):
            raise UsageError(
                f"{output_directory} is inside the input directory {path}, so its images would be "
                "read as cases; choose another directory"
            )


def _render_captioned_svg(plot: Plot) -> bytes:
    """Render a chart with its caption, so that it can be read without the page."""
    svg = copy.deepcopy(plot.svg)
    *_, width, height = map(int, svg.attrib["viewBox"].split())
    caption = escape_control_characters(f"{plot.caption}. {plot.note}")
    for line in textwrap.wrap(caption, _CAPTION_LINE_LENGTH):
        height += _CAPTION_LINE_HEIGHT
        SubElement(svg, "text", x="8", y=str(height)).text = line
    svg.set("viewBox", f"0 0 {width} {height + _CAPTION_LINE_HEIGHT // 2}")
    return render_svg(svg)


def _render_page(explanation: Explanation, charts: Iterable[Plot]) -> bytes:
    maps = explanation.maps
    elements = [
        _create_summary(explanation),
        *(create_paragraph(note, "warning") for note in explanation.notes),
        *(_create_evidence_elements(maps) if maps else ()),
        create_gallery(charts),
        *(_create_attention_elements(maps) if maps else ()),
        create_paragraph(_DISCLAIMER, "note"),
    ]
    return render_document(
        explanation.result.id or explanation.directory, elements, allow_images=True
    )


def _create_summary(explanation: Explanation) -> Element:
    result = explanation.result
    if result.error:
        return create_paragraph(result.error, "warning")
    is_assumed = CLASSES_ASSUMED_WARNING in explanation.notes
    members = (f"{name} {value:.3f}" for name, value in result.members.items() if value is not None)
    rows = [
        ("label", result.label),
        ("probability" if is_assumed else "probability of malignancy", f"{result.probability:.3f}"),
        ("members", ", ".join(members)),
        ("review", "; ".join(result.reasons)),
        ("model", f"{result.model['name']} {result.model['digest'][:12]}, {result.profile}"),
    ]
    table = TextTable([(name, text) for name, text in rows if text])
    return create_section(table, is_highlighted=lambda row: row[0] == "review")


def _create_image_plot(caption: str, file_name: str, note: str = "") -> Plot:
    style = "width: 100%; max-height: 36rem; object-fit: contain; object-position: left"
    return Plot(caption, Element("img", src=file_name, alt=caption, style=style), note)


def _create_evidence_elements(maps: ActivationMaps) -> Iterator[Element]:
    if maps.consensus:
        legend = (
            f"Orange is evidence for {maps.target}, and blue is evidence against. Each network's "
            "colors are scaled to its strongest cell."
        )
        plots = [_create_image_plot(name, network.file) for name, network in maps.networks.items()]
        if len(plots) > 1:
            legend += " The consensus is their mean."
            plots.insert(0, _create_image_plot("consensus", maps.consensus))
        yield create_paragraph(legend)
        yield create_gallery(plots)
    for name, reason in maps.missing.items():
        yield create_paragraph(f"No map for {name}: {reason}.", "note")


def _create_attention_elements(maps: ActivationMaps) -> Iterator[Element]:
    plots = [
        _create_image_plot(
            f"{name}, attention {number}",
            gate.file,
            f"{gate.min_value:.4f} to {gate.max_value:.4f}",
        )
        for name, network in maps.networks.items()
        for number, gate in enumerate(network.attention, 1)
    ]
    if plots:
        yield create_paragraph(
            "Attention is not specific to a class. Green marks a gate's maximum, and purple its "
            "minimum. A gate that stays near 0.5 has little effect, however strong its colors are."
        )
        yield create_gallery(plots)


def _create_charts(explanation: Explanation) -> Iterator[tuple[str, Plot]]:
    if explanation.transport:
        yield explanation.transport.file, _create_transport_chart(explanation.transport)
    for attribution in explanation.shap.values():
        yield attribution.file, _create_shap_chart(attribution)


def _create_shap_chart(attribution: Attribution) -> Plot:
    bars = sorted(attribution.values.items(), key=lambda item: -abs(item[1]))
    if len(bars) > _MAX_BAR_COUNT:
        others = bars[_MAX_BAR_COUNT - 1 :]
        bars[_MAX_BAR_COUNT - 1 :] = [(f"{len(others)} others", sum(value for _, value in others))]
    svg = draw_bar_chart(bars, "{:+.4f}".format)
    for rectangle, (_, value) in zip(svg.iter("rect"), bars, strict=True):
        rectangle.set("class", "second" if value > 0 else "main")  # the colors of the maps
    note = (
        f"SHAP values: orange raises it and blue lowers it, from {attribution.base:.4f} to "
        f"{attribution.prediction:.4f}. The base value is the output for {attribution.background}."
    )
    return Plot(attribution.title, svg, note)


def _create_transport_chart(transport: TransportExplanation) -> Plot:
    cells = [[(mass, f"{mass:.3f}") for mass in row] for row in transport.plan]
    note = (
        f"The record's risk of {transport.risk:.3f} counts as {transport.risk_at_image_prior:.3f} "
        f"among biopsied patients. It moved the probability by {transport.moved:+.3f}, from "
        f"{transport.image:.3f} to {transport.fused:.3f}: up by {transport.up:g} of the top right "
        f"cell, and down by {transport.down:g} of the bottom left. The image alone is "
        f"{transport.label_of_image_alone}."
    )
    return Plot(
        "Transport plan", draw_heatmap(cells, ("benign", "malignant"), "image", "risk record"), note
    )
