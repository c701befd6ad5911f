"""An evaluation report as one HTML page of tables and plots, for clinical readers."""

from collections.abc import Iterator, Sequence

import numpy as np

from bcsdk.reporting.charts import Axis, Chart, draw_heatmap, draw_interval_chart
from bcsdk.reporting.html import (
    Plot,
    create_gallery,
    create_paragraph,
    create_section,
    render_document,
)
from bcsdk_export.data.labels import BINARY_CLASSES
from bcsdk_export.evaluation.analysis import EvaluationReport
from bcsdk_export.evaluation.text_report import (
    METRIC_TITLES,
    create_metadata_table,
    create_results_table,
    describe_intervals,
    format_metric,
    iter_detail_tables,
)
from bcsdk_export.metrics.curves import Curve

_MAX_LISTED_FAILURES = 1000
_BAND_NOTE = "The band is the 95% interval."


def render_html_report(report: EvaluationReport) -> bytes:
    """Render the report as a self-contained HTML page."""
    data = report.data
    elements = [
        *(create_paragraph(f"Warning: {text}", "warning") for text in data.warnings),
        create_section(create_metadata_table(report)),
        create_paragraph(_summarize_errors(report)),
        create_section(create_results_table(report, with_definitions=True)),
        *(create_paragraph(text, "note") for text in (describe_intervals(report), *data.notes)),
        create_gallery(_iter_plots(report)),
        *map(create_section, iter_detail_tables(report, _MAX_LISTED_FAILURES)),
        create_paragraph("Research software, not a medical device.", "note"),
    ]
    return render_document(data.title, elements)


def _summarize_errors(report: EvaluationReport) -> str:
    positive = np.isin(report.data.truth.classes, report.data.truth.malignant)
    counts = np.array(report.confusion)
    text = (
        f"Of {counts[positive].sum():,.0f} malignant cases, the model missed "
        f"{counts[positive][:, ~positive].sum():,.0f}. Of {counts[~positive].sum():,.0f} benign "
        f"cases, it predicted {counts[~positive][:, positive].sum():,.0f} as malignant."
    )
    if review := report.primary.metrics.get("review_share"):
        text += f" It flagged {review.estimate:.1%} of all cases for review."
    return text


def _iter_plots(report: EvaluationReport) -> Iterator[Plot]:
    data = report.data
    prevalence = float(np.average(data.truth.is_malignant, weights=data.truth.case_weights))
    yield _plot_roc_curve(report)
    yield _plot_precision_recall(report, prevalence)
    yield _plot_calibration(report)
    yield _plot_decision_curve(report.curves["net_benefit"], prevalence)
    yield _plot_confusion_matrix(report)
    yield _plot_fold_metrics(report)
    aucs = {name: summary.metrics["auc"] for name, summary in report.models.items()}
    rows = [(name, *auc, ()) for name, auc in aucs.items() if not np.isnan(auc.estimate)]
    if len(report.models) > 1 and rows:
        svg = draw_interval_chart(rows, Axis("ROC-AUC", _get_axis_start([row[2] for row in rows])))
        yield Plot("All models", svg, "The primary model is first. Lines are 95% intervals.")
    if data.transport_plan is not None:
        cells = [[(mass, f"{mass:.1%}") for mass in row] for row in data.transport_plan.tolist()]
        yield Plot(
            "Mean transport plan",
            draw_heatmap(cells, BINARY_CLASSES, "image model", "risk model"),
            "How the probabilities of the two models were matched. On the diagonal they agree. The "
            "upper right raises the probability of malignancy, and the lower left lowers it.",
        )
    if report.dropout:
        yield _plot_dropout(report)
    if len(data.fitness_curve):
        yield _plot_fitness(data.fitness_curve)


def _create_percent_axis(title: str, high: float = 1.0) -> Axis:
    return Axis(title, 0.0, high, "{:.0%}".format)


def _add_curve(chart: Chart, curve: Curve) -> None:
    chart.add_band(curve.x, curve.low, curve.high)
    chart.add_line(curve.x, curve.y, label="model")


def _plot_roc_curve(report: EvaluationReport) -> Plot:
    metrics = report.primary.metrics
    chart = Chart(_create_percent_axis("1 - specificity"), _create_percent_axis("sensitivity"))
    _add_curve(chart, Curve(*([0.0, *values] for values in vars(report.curves["roc"]).values())))
    chart.add_line((0, 1), (0, 1), "plain dashed", "chance")
    point = [1 - metrics["specificity"].estimate], [metrics["sensitivity"].estimate]
    chart.add_points(*point, "second", "operating point")
    note = f"True and false positive rates at each threshold. Upper left is best. {_BAND_NOTE}"
    return Plot(f"ROC curve: area {format_metric(report.primary, 'auc')}", chart.svg, note)


def _plot_precision_recall(report: EvaluationReport, prevalence: float) -> Plot:
    metrics = report.primary.metrics
    chart = Chart(
        _create_percent_axis("sensitivity (recall)"), _create_percent_axis("precision (PPV)")
    )
    _add_curve(chart, report.curves["precision_recall"])
    chart.add_line((0, 1), (prevalence, prevalence), "plain dashed", "chance")
    point = [metrics["sensitivity"].estimate], [metrics["precision"].estimate]
    chart.add_points(*point, "second", "operating point")
    return Plot(
        f"Precision and recall: area {format_metric(report.primary, 'pr_auc')}",
        chart.svg,
        f"Upper right is best. {prevalence:.1%} of these cases are malignant; at a lower "
        f"prevalence, precision is lower. {_BAND_NOTE}",
    )


def _plot_calibration(report: EvaluationReport) -> Plot:
    curve = report.curves["calibration"]
    chart = Chart(
        _create_percent_axis("predicted probability of malignancy"),
        _create_percent_axis("observed malignant"),
    )
    chart.add_line((0, 1), (0, 1), "plain dashed", "perfect")
    for x, low, high in zip(curve.x, curve.low, curve.high, strict=True):
        chart.add_line((x, x), (low, high), "main faint")
    chart.add_points(curve.x, curve.y, label="cases, in bins of 10%")
    return Plot(
        f"Calibration: error {format_metric(report.primary, 'calibration_error')}",
        chart.svg,
        "Predicted probability against observed frequency. Above the diagonal the model "
        "underestimates the risk. Lines are 95% intervals, and are long in bins with few cases.",
    )


def _plot_decision_curve(curve: Curve, prevalence: float) -> Plot:
    top = max(prevalence, *curve.high) * 1.05
    y_axis = Axis("net benefit per 100 cases", -top / 8, top, lambda value: f"{value * 100:g}")
    chart = Chart(_create_percent_axis("threshold probability"), y_axis)
    _add_curve(chart, curve)
    # Treating all has net benefit p - (1 - p) * t / (1 - t). Draw it until it leaves the chart.
    thresholds = np.linspace(0, (prevalence - y_axis.low) / (1 - y_axis.low), 60)
    net_benefits = (prevalence - thresholds) / (1 - thresholds)
    chart.add_line(thresholds, net_benefits, "second dashed", "treat all")
    chart.add_line((0, 1), (0, 0), "plain dashed", "treat none")
    note = (
        "True positives minus false positives, weighted by the odds of the threshold. The model is "
        f"useful where it lies above both dashed lines. {_BAND_NOTE}"
    )
    return Plot("Decision curve", chart.svg, note)


def _plot_confusion_matrix(report: EvaluationReport) -> Plot:
    cells = [
        [(n / sum(row), f"{n:,.0f} ({n / sum(row):.0%})") if n else (0, "0") for n in row]
        for row in report.confusion
    ]
    return Plot(
        "Confusion matrix",
        draw_heatmap(cells, report.data.truth.classes, "true class", "predicted class"),
        "Case counts, and their percentage of the row. The diagonal is correct.",
    )


def _plot_fold_metrics(report: EvaluationReport) -> Plot:
    metrics = {
        METRIC_TITLES[name]: [value for value in values if not np.isnan(value)]
        for name, values in next(iter(report.folds.values())).items()
    }
    rows = [(name, float(np.mean(v)), min(v), max(v), v) for name, v in metrics.items() if v]
    svg = draw_interval_chart(rows, Axis("", _get_axis_start([row[2] for row in rows])), 48)
    note = "Each dot is a fold, and the bar is their mean."
    if report.data.folds is None:
        note = f"The patients were assigned to folds at random. {note}"
    return Plot(f"Variation over {len(metrics['Accuracy'])} folds", svg, note)


def _plot_dropout(report: EvaluationReport) -> Plot:
    lines = {
        modality: {percentage / 100: s.metrics["auc"] for percentage, s in summaries.items()}
        for modality, summaries in report.dropout.items()
    }
    max_fraction = max(fraction for line in lines.values() for fraction in line)
    min_auc = _get_axis_start([auc.low for line in lines.values() for auc in line.values()])
    chart = Chart(
        _create_percent_axis("cases without the input", max_fraction), Axis("ROC-AUC", min_auc)
    )
    for (modality, line), css_class in zip(
        lines.items(), ("main", "second", "third"), strict=False
    ):
        aucs, lows, highs = zip(*line.values(), strict=True)
        chart.add_band(line, lows, highs, css_class)
        chart.add_line(line, aucs, css_class, f"without {modality}")
        chart.add_points(line, aucs, css_class)
    note = "One input is withheld from randomly selected cases. Bands are 95% intervals."
    return Plot("Modality dropout", chart.svg, note)


def _plot_fitness(curve: Sequence[float]) -> Plot:
    iterations = range(1, len(curve) + 1)
    margin = max((max(curve) - min(curve)) / 4, 0.01)
    chart = Chart(
        Axis("iteration", 0, max(len(curve), 5)),
        Axis("best fitness so far", min(curve) - margin, max(curve) + margin),
    )
    chart.add_line(iterations, curve)
    chart.add_points(iterations, curve)
    note = "The hyperparameter search during training, measured on the training data."
    return Plot("Particle swarm fitness", chart.svg, note)


def _get_axis_start(values: Sequence[float]) -> float:
    """Return a multiple of 0.05 at or below all `values`, for an axis that ends at 1."""
    return float(np.floor(np.nanmin([*values, 0.96]) * 20) / 20)
