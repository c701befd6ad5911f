"""Comparison of each variant with the reference, as JSON, text and HTML."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from bcsdk.reporting import charts, html
from bcsdk.reporting.text import TextTable, escape_control_characters, format_estimate
from bcsdk_export.ablation.runner import REFERENCE, Ablation
from bcsdk_export.evaluation.analysis import compare_predictions
from bcsdk_export.evaluation.text_report import METRIC_TITLES, format_p_value
from bcsdk_export.metrics.classification import CardMetrics
from bcsdk_export.metrics.predictions import EvaluationData, Prediction
from bcsdk_export.training.model_card import average_metrics, compute_card_metrics

_COMPARED_METRICS = ("accuracy", "auc")
_OTHER_METRICS = ("sensitivity", "specificity", "brier")
_TEST_TITLES = {"t_accuracy": "p, t test", "wilcoxon_accuracy": "p, Wilcoxon"}
_METHOD_NOTE = (
    "Every row is measured on the same held-out cases. Brackets are 95% intervals from a "
    "bootstrap over patients. Differences are paired, and the tests compare accuracy over the "
    "folds. The p values are not adjusted for multiple comparisons. Each tree node counts as one "
    "parameter. Latency is the CPU time of the compiled model for one case, on one thread."
)


class AblationRow(
    msgspec.Struct,
    frozen=True,
    rename={
        "baseline_name": "against",
        "overrides": "changes",
        "parameter_count": "parameters",
    },
):
    """The metrics of a variant, or of one of its members."""

    name: str
    metrics: CardMetrics
    baseline_name: str | None = None  # the row that this one is compared with
    difference: CardMetrics | None = None
    p_values: dict[str, float] | None = None
    # The remaining fields are None for a member.
    overrides: str | None = None
    training_fraction: float | None = None
    parameter_count: int | None = None
    latency_ms: float | None = None


@dataclass(frozen=True)
class AblationReport:
    """The output of `bcsdk train --ablate`. The field names are its JSON keys."""

    title: str
    data: str
    training: dict[str, Any]  # the reference's settings
    rows: list[AblationRow]
    warnings: list[str]
    failures: dict[str, str]

    def to_json(self) -> bytes:
        """Encode the report as indented JSON."""
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def to_text(self) -> str:
        """Format the report for the terminal."""
        title = escape_control_characters(f"{self.title}: {self.data}")
        tables = [table.to_text() for table in self._iter_tables()]
        notes = [textwrap.fill(text, 100) for text in (_METHOD_NOTE, *self.warnings)]
        return "\n\n".join([title, *tables, *notes])

    def to_html(self) -> bytes:
        """Render the report as a self-contained HTML document."""
        elements = [
            html.create_paragraph(self.data),
            *(html.create_paragraph(warning, "warning") for warning in self.warnings),
            html.create_gallery(self._iter_plots()),
            *map(html.create_section, self._iter_tables()),
            html.create_paragraph(_METHOD_NOTE, "note"),
        ]
        return html.render_document(self.title, elements)

    def _iter_tables(self) -> Iterator[TextTable]:
        titles = [METRIC_TITLES[name] for name in _COMPARED_METRICS + _OTHER_METRICS]
        headers = ["", *titles, "Parameters", "Latency, ms"]
        yield TextTable([_format_metrics(row) for row in self.rows], "Cross-validation", headers)
        headers = [
            "",
            "minus",
            *titles[: len(_COMPARED_METRICS)],
            *_TEST_TITLES.values(),
            "Changes",
        ]
        rows = [_format_comparison(row) for row in self.rows if row.baseline_name]
        yield TextTable(rows, "Differences", headers)
        if self.failures:
            yield TextTable(list(self.failures.items()), "Not trained")

    def _iter_plots(self) -> Iterator[html.Plot]:
        variants = [row for row in self.rows if row.overrides is not None]
        for metric in _COMPARED_METRICS:
            intervals: list[Any] = [
                (row.name, *row.difference[metric], ()) for row in variants if row.difference
            ]
            extent = max((abs(bound) for row in intervals for bound in row[2:4]), default=0) or 0.01
            chart = charts.draw_interval_chart(
                intervals, charts.Axis("difference", -extent, extent)
            )
            yield html.Plot(f"{METRIC_TITLES[metric]} minus the {REFERENCE}'s", chart)
        latencies = [(row.name, row.latency_ms) for row in variants if row.latency_ms]
        yield html.Plot("Latency", charts.draw_bar_chart(latencies, "{:.3g} ms".format))


def create_ablation_report(ablation: Ablation, training_record: dict[str, Any]) -> AblationReport:
    """Compute a row for each variant, and for each member that it reports.

    A variant is compared with the reference, and its member with the same member of the reference.
    The reference's own members, rules and baselines are compared with the reference.
    """
    reference = ablation.results[REFERENCE]
    truth = reference.repeats[0].truth
    folds = reference.repeats[0].folds
    assert folds is not None
    predictions_by_row: dict[str, list[Prediction]] = {}
    rows = []

    def add_row(
        name: str, repeats: Sequence[EvaluationData], model: str, baseline_name: str, **fields: Any
    ) -> None:
        predictions = predictions_by_row[name] = [data.predictions[model] for data in repeats]
        if name != baseline_name:
            pairs = list(zip(predictions, predictions_by_row[baseline_name], strict=True))
            fields.update(
                baseline_name=baseline_name,
                difference=average_metrics([compute_card_metrics(truth, *pair) for pair in pairs]),
                # Only the first repeat: the others have the same cases, so are not independent.
                p_values=compare_predictions(truth, *pairs[0], folds).p_values,
            )
        metrics = average_metrics([compute_card_metrics(truth, each) for each in predictions])
        rows.append(AblationRow(name, metrics, **fields))

    for name, result in ablation.results.items():
        variant = result.variant
        primary_model, *other_models = result.repeats[0].predictions
        fields: dict[str, Any] = {
            "overrides": variant.overrides,
            "training_fraction": variant.training_fraction,
        }
        if (cost := result.cost) and reference.cost:
            ratio = 1 if name == REFERENCE else cost.seconds / cost.reference_seconds
            latency_ms = 1000 * reference.cost.seconds * ratio
            fields.update(parameter_count=cost.parameter_count, latency_ms=latency_ms)
        add_row(name, result.repeats, primary_model, REFERENCE, **fields)
        for model in other_models if name == REFERENCE else variant.members:
            baseline_name = REFERENCE if name == REFERENCE else f"{REFERENCE}: {model}"
            add_row(f"{name}: {model}", result.repeats, model, baseline_name)
    rows.sort(key=lambda row: row.name.startswith(f"{REFERENCE}: "))  # those rows go last
    caveats = dict.fromkeys(result.variant.caveat for result in ablation.results.values())
    return AblationReport(
        title=f"Variants of {training_record['recipe']}",
        data=ablation.data_description,
        training=training_record,
        rows=rows,
        warnings=[*reference.repeats[0].warnings, *filter(None, caveats)],
        failures=ablation.failures,
    )


def _format_metrics(row: AblationRow) -> list[str]:
    return [
        row.name,
        *(format_estimate(row.metrics[name]) for name in _COMPARED_METRICS),
        *(format_estimate(row.metrics[name][:1]) for name in _OTHER_METRICS),
        "" if row.parameter_count is None else f"{row.parameter_count:,}",
        "" if row.latency_ms is None else f"{row.latency_ms:.3g}",
    ]


def _format_comparison(row: AblationRow) -> list[str]:
    assert row.baseline_name and row.difference and row.p_values
    return [
        row.name,
        row.baseline_name,
        *(format_estimate(row.difference[name], "+") for name in _COMPARED_METRICS),
        *(format_p_value(row.p_values[name]) for name in _TEST_TITLES),
        f"trains on {row.training_fraction:.0%} of the patients"
        if row.training_fraction
        else "; ".join((row.overrides or "").splitlines()),
    ]
