"""The report at the end of training: the evaluation report of the cross-validation."""

from dataclasses import replace

from bcsdk.bundle import Manifest
from bcsdk.reporting.text import TextTable, format_estimate
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.evaluation.analysis import EvaluationReport, compute_report
from bcsdk_export.evaluation.text_report import METRIC_TITLES
from bcsdk_export.training.model_card import TEST_SET_SUFFIX


def summarize_training(
    result: TrainingResult, manifest: Manifest, bundle_path: str
) -> EvaluationReport:
    """Compute the report from a recipe's unmodified `result` and the manifest written from it."""
    assert result.held_out
    data, *other_repeats = result.held_out.repeats
    notes = list(manifest.card.notes)
    if other_repeats:
        # The repeats contain the same cases, which the tests would treat as independent samples.
        notes.append("The report covers the first seed; the card's metrics are the mean of all.")
    extra_metrics = {
        title: metrics
        for title, metrics in manifest.card.metrics.items()
        if other_repeats or title in result.card.metrics or title.endswith(TEST_SET_SUFFIX)
    }
    names = list(dict.fromkeys(name for metrics in extra_metrics.values() for name in metrics))
    rows = [
        [title, *(format_estimate(metrics.get(name, ())) for name in names)]
        for title, metrics in extra_metrics.items()
    ]
    headers = ["", *(METRIC_TITLES[name] for name in names)]
    warnings = list(data.warnings)
    auc = manifest.card.metrics[result.held_out.prefix + next(iter(data.predictions))]["auc"]
    if len(auc) > 1 and (auc[1] or 0) <= 0.5:
        warnings.append(
            "The model cannot be distinguished from chance: the lower bound of its AUC is at most "
            "0.5. Do not rely on its predictions, whether or not they are flagged for review; add "
            "patients, or train for longer."
        )
    return compute_report(
        replace(
            data,
            title=f"Cross-validation of {manifest.name}",
            metadata={"Bundle": bundle_path, "Data": manifest.card.training_data},
            notes=notes,
            warnings=warnings,
            tables=[TextTable(rows, "Also on the model card", headers)] if rows else [],
        )
    )
