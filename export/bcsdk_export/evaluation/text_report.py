"""The tables of an evaluation report, for the terminal and for the HTML report."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from bcsdk.reporting.text import TextTable, escape_control_characters, format_estimate
from bcsdk_export.evaluation.analysis import EvaluationReport, MetricSummary

# The title and the definition of each metric, in display order.
_METRICS = {
    "accuracy": ("Accuracy", "predictions that are correct"),
    "sensitivity": ("Sensitivity", "malignant cases that are predicted malignant"),
    "specificity": ("Specificity", "benign cases that are predicted benign"),
    "precision": ("Precision (PPV)", "malignant predictions that are correct, at this prevalence"),
    "npv": ("NPV", "benign predictions that are correct, at this prevalence"),
    "f1": ("F1", "the harmonic mean of sensitivity and precision"),
    "mcc": ("MCC", "the correlation of predicted and true labels; 0 is chance"),
    "auc": ("ROC-AUC", "how often a malignant case scores above a benign one; 0.5 is chance"),
    "pr_auc": ("PR-AUC", "the mean precision over all sensitivities"),
    "brier": ("Brier score", "the mean squared error of the probability; lower is better"),
    "calibration_error": ("Calibration error", "the mean gap between predicted and observed risk"),
    "review_share": ("Sent to review", "cases that are flagged for review"),
    "accuracy_unreviewed": ("Accuracy of the rest", "the accuracy on cases that are not flagged"),
}
METRIC_TITLES = {name: title for name, (title, _) in _METRICS.items()}

MIN_RELIABLE_PATIENT_COUNT = 10  # with fewer patients, bootstrap intervals are too narrow

_SUMMARY_METRICS = ("accuracy", "sensitivity", "specificity", "auc")
_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc")
_MAX_LISTED_FAILURES = 10
_ROLE_SUFFIXES = {
    "whole": " (primary)",
    "member": " (member)",
    "rule": " (rule)",
    "unchanged": " (unchanged)",
    "baseline": "",
}


def render_text_report(report: EvaluationReport) -> str:
    """Render the report for a terminal."""
    tables = [
        create_metadata_table(report),
        create_results_table(report),
        *iter_detail_tables(report, _MAX_LISTED_FAILURES),
    ]
    paragraphs = [
        *report.data.notes,
        describe_intervals(report),
        *(f"Warning: {w}" for w in report.data.warnings),
    ]
    notes = "\n".join(textwrap.fill(escape_control_characters(text), 100) for text in paragraphs)
    title = escape_control_characters(report.data.title)
    return "\n\n".join([title, *map(TextTable.to_text, tables), notes])


def describe_intervals(report: EvaluationReport) -> str:
    """Return the note that explains how the intervals were computed."""
    unit = "cases" if report.primary.patient_count == report.primary.case_count else "patients"
    count = report.data.truth.resample_count
    return f"In brackets: 95% intervals, from {count:,} resamples of {unit}."


def create_metadata_table(report: EvaluationReport) -> TextTable:
    """Create the table of the bundle, the data and the case counts."""
    primary = report.primary
    counts = f"{primary.case_count:,}, of which {primary.malignant_count:,} are malignant"
    if report.data.per_patient:
        counts += f"; {primary.patient_count:,} patients"
    if report.data.failures:
        counts += f"; {len(report.data.failures):,} more failed, and are excluded from all metrics"
    return TextTable([*report.data.metadata.items(), ("Cases", counts)])


def create_results_table(report: EvaluationReport, with_definitions: bool = False) -> TextTable:
    """Create the table of the primary model's metrics, per case and per patient."""
    columns = {"per case": report.primary}
    note = ""
    if report.per_patient:
        columns["per patient"] = report.per_patient
        note = (
            "A patient is malignant if any of their cases is, and is predicted malignant if at "
            "least half of them are. The patient's probability is the mean over the cases."
        )
    headers = ["", *columns, "definition"] if with_definitions else ["", *columns]
    rows = [
        [title, *(format_metric(summary, name) for summary in columns.values()), definition]
        for name, (title, definition) in _METRICS.items()
        if name in report.primary.metrics
    ]
    return TextTable([row[: len(headers)] for row in rows], "Results", headers, note)


def iter_detail_tables(report: EvaluationReport, max_failures: int) -> Iterator[TextTable]:
    """Yield the tables that follow the results table. The last lists the failed cases, if any."""
    data = report.data
    table = _create_summary_table("Each class against the rest", report.classes, _CLASS_METRICS)
    macro_row = ["macro mean", "", *(format_estimate(report.macro[n]) for n in _CLASS_METRICS)]
    yield table._replace(rows=[*table.rows, macro_row])
    classes = data.truth.classes
    rows = [
        [f"true {name}", *(f"{count:,.0f}" for count in counts)]
        for name, counts in zip(classes, report.confusion, strict=True)
    ]
    yield TextTable(rows, "Confusion matrix", ["", *(f"predicted {name}" for name in classes)])
    if len(report.models) > 1:
        models = {
            name + _ROLE_SUFFIXES[data.predictions[name].role]: summary
            for name, summary in report.models.items()
        }
        yield _create_summary_table("All models", models, _SUMMARY_METRICS)
    if report.comparisons:
        yield from _iter_comparison_tables(report)
    metrics = [
        name for name in (*_SUMMARY_METRICS, "review_share") if name in report.primary.metrics
    ]
    for column, subgroups in report.subgroups.items():
        marked = {
            name
            if summary.patient_count >= MIN_RELIABLE_PATIENT_COUNT
            else f"{name} (few)": summary
            for name, summary in subgroups.items()
        }
        table = _create_summary_table(f"By {column}", marked, metrics)
        note = f"Few: under {MIN_RELIABLE_PATIENT_COUNT} patients, so the intervals are too narrow."
        yield table if marked.keys() == subgroups.keys() else table._replace(note=note)
    if dropout := {
        f"{percentage}% of {modality}": summary
        for modality, summaries in report.dropout.items()
        for percentage, summary in summaries.items()
    }:
        yield _create_summary_table("With an input withheld", dropout, _SUMMARY_METRICS)
    yield from data.tables
    if failures := list(data.failures[:max_failures]):
        if omitted_count := len(data.failures) - len(failures):
            failures.append(("", f"and {omitted_count:,} more, which --json lists"))
        yield TextTable(failures, f"Failed cases: {len(data.failures):,}", ("id", "error"))


def format_metric(summary: MetricSummary, name: str, sign: str = "") -> str:
    """Format the metric `name` with its interval. `sign` is the format spec's sign option."""
    return format_estimate(summary.metrics.get(name, (None,)), sign)


def format_p_value(value: float) -> str:
    """Format a p-value with three decimals, or NaN as "-"."""
    return "-" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def _iter_comparison_tables(report: EvaluationReport) -> Iterator[TextTable]:
    primary_name = next(iter(report.models))
    differences = {name: comparison.difference for name, comparison in report.comparisons.items()}
    title = f"Differences: {primary_name} minus each of these"
    yield _create_summary_table(title, differences, _SUMMARY_METRICS, "+")._replace(
        note=f"Above 0, {primary_name} is better. An interval that contains 0 shows no difference."
    )
    rows = [
        [name, f"{comparison.agreement:.3f}", *map(format_p_value, comparison.p_values.values())]
        for name, comparison in report.comparisons.items()
    ]
    headers = ["", "agreement", "DeLong", "McNemar"]
    headers += [f"{test}, {name}" for name in ("accuracy", "AUC") for test in ("Wilcoxon", "t")]
    folds = "random folds of patients" if report.data.folds is None else "folds"
    note = (
        "DeLong's test compares the AUC and McNemar's the accuracy; both cluster cases by patient. "
        f"Wilcoxon's test and the t-test are over {len(report.folds[primary_name]['auc'])} "
        f"{folds}. No p-value is adjusted for multiple comparisons."
    )
    if report.data.folds is not None:
        note += " If folds share training data, tests over them overstate the significance."
    yield TextTable(rows, "Paired tests: two-sided p-values", headers, note)


def _create_summary_table(
    title: str, summaries: Mapping[str, MetricSummary], metrics: Sequence[str], sign: str = ""
) -> TextTable:
    rows = [
        [name, f"{summary.case_count:,}", *(format_metric(summary, m, sign) for m in metrics)]
        for name, summary in summaries.items()
    ]
    return TextTable(rows, title, ["", "cases", *(METRIC_TITLES[name] for name in metrics)])
