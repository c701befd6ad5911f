"""Evaluation of a bundle, optionally against a baseline or with recalibration."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from bcsdk.bundle import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import InputError, UsageError, log_warning
from bcsdk.inputs.batch import escape_surrogates
from bcsdk.loading import LoadOptions
from bcsdk.runtime.executor import PROFILES, list_profiles
from bcsdk.runtime.model import Model, create_local_model
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk.system.files import atomic_write
from bcsdk_export.bundling.patient_file import read_manifest_with_patients
from bcsdk_export.evaluation.analysis import EvaluationReport, compute_report
from bcsdk_export.evaluation.dataset import COARSE_LABEL, EvaluationDataset, read_dataset
from bcsdk_export.evaluation.html_report import render_html_report
from bcsdk_export.evaluation.inference import collect_predictions
from bcsdk_export.evaluation.recalibration import (
    RecalibrationTargets,
    Recalibrator,
    write_recalibrated_bundle,
)
from bcsdk_export.evaluation.run import EvaluationRun, make_unique_name
from bcsdk_export.metrics.classification import to_card_metrics
from bcsdk_export.metrics.predictions import EvaluationData

_IN_SAMPLE_WARNING = (
    "It is recalibrated on its own training patients, so the targets may not hold for new patients."
)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The data to evaluate on, and the optional comparison and outputs."""

    data_path: str
    label_column: str | None = None
    subgroup_columns: Sequence[str] = ()
    column_headers: Sequence[tuple[str, str]] = ()
    slide_options: SlideOptions = field(default_factory=SlideOptions)
    baseline: str | None = None  # another bundle, or one of PROFILES
    report_path: str | None = None  # the HTML report
    cases_path: str | None = None  # the CSV file with one row per case
    recalibrated_path: str | None = None  # if set, recalibrate to `targets` and write this bundle
    targets: RecalibrationTargets


def evaluate_bundle(
    bundle_path: str, load_options: LoadOptions, options: EvaluationOptions
) -> EvaluationReport:
    """Evaluate a bundle, write the files that `options` names, and return the report."""
    with contextlib.ExitStack() as stack:
        bundle = stack.enter_context(_open_bundle(bundle_path))
        model, baseline = _load_models(bundle, load_options, options, stack)
        dataset = read_dataset(
            options.data_path,
            bundle.manifest,
            options.label_column,
            options.subgroup_columns,
            options.column_headers,
        )
        if options.recalibrated_path and dataset.has_slides:
            raise UsageError(
                "--recalibrate fits the probabilities of tiles, but DATA has whole slides; pass "
                "labeled tiles"
            )
        dataset = baseline_dataset = replace(dataset, slide_options=options.slide_options)
        if baseline and baseline.manifest.inputs != model.manifest.inputs:
            baseline_dataset = _read_baseline_dataset(baseline, dataset, options)
        labels = np.delete(dataset.labels, list(dataset.cases.errors))
        if options.recalibrated_path and COARSE_LABEL in labels:
            raise InputError(
                "recalibration needs each label to be one of the bundle's classes "
                f"({', '.join(model.classes)}), but some are only benign or malignant"
            )
        run = EvaluationRun.from_model(model, dataset, baseline)
        if path := options.recalibrated_path:
            runtime_options = load_options.to_runtime_options()
            run, data = _recalibrate_bundle(run, bundle, runtime_options, options.targets, path)
        else:
            data = run.to_evaluation_data(f"Evaluation of {bundle.manifest.name}")
        metadata = {"Bundle": _describe_model(model), "Data": escape_surrogates(options.data_path)}
        data = replace(data, metadata={**metadata, **data.metadata})
        if baseline and options.baseline:
            name = escape_surrogates(options.baseline)
            data = _add_baseline(data, run, baseline, baseline_dataset, name)

    report = compute_report(data)
    if options.report_path:
        with atomic_write(options.report_path) as file:
            file.write(render_html_report(report))
    if options.cases_path:
        with atomic_write(options.cases_path) as file:
            file.write(run.to_csv(next(iter(data.predictions.values()))))
    return report


def _open_bundle(path: str) -> Bundle:
    """Open a bundle whose manifest includes the lists of its patient file."""
    bundle = Bundle(path)
    bundle.manifest = read_manifest_with_patients(bundle)
    return bundle


def _load_models(
    bundle: Bundle,
    load_options: LoadOptions,
    options: EvaluationOptions,
    stack: contextlib.ExitStack,
) -> tuple[Model, Model | None]:
    """Load the model to evaluate, and the baseline if any. `stack` closes the baseline's bundle."""
    if options.baseline in PROFILES:
        default = list_profiles(bundle.manifest)[-1] if options.baseline == "exact" else "exact"
        names = load_options.profile or default, options.baseline
        model, baseline = (_load_model(bundle, replace(load_options, profile=n)) for n in names)
        if reason := model.fallback or baseline.fallback:
            raise UsageError(f"there is no second profile to compare: {reason}")
        if model.profile == baseline.profile:
            raise UsageError("this bundle has no fast profile and no balanced profile to compare")
        return model, baseline
    profile = "exact" if options.recalibrated_path else load_options.profile
    model = _load_model(bundle, replace(load_options, profile=profile))
    if not options.baseline:
        return model, None
    baseline_bundle = stack.enter_context(_open_bundle(options.baseline))
    has_profile = load_options.profile in list_profiles(baseline_bundle.manifest)
    profile = load_options.profile if has_profile else None
    return model, _load_model(baseline_bundle, replace(load_options, rule=None, profile=profile))


def _load_model(bundle: Bundle, options: LoadOptions) -> Model:
    """Load a model whose results include the inputs of every rule's decision."""
    if bundle.manifest.card.untrained:
        raise UsageError(f"{bundle.origin} is untrained, so there is nothing to evaluate")
    return create_local_model(
        bundle,
        options.to_runtime_options(),
        rule=options.rule,
        operating_point=options.operating_point,
        profile=options.profile,
        extra_outputs=[
            name for decision in bundle.manifest.decisions.values() for name in decision.value_names
        ],
    )


def _read_baseline_dataset(
    baseline: Model, dataset: EvaluationDataset, options: EvaluationOptions
) -> EvaluationDataset:
    """Read the data again for a baseline with different inputs, which must give the same cases."""
    try:
        other = read_dataset(
            options.data_path, baseline.manifest, options.label_column, (), options.column_headers
        )
    except InputError as error:
        raise InputError(f"for {options.baseline}: {error}") from None
    if other.label_texts != dataset.label_texts:
        raise UsageError(
            f"the two bundles read different cases from {options.data_path} "
            f"({len(dataset.cases):,} and {len(other.cases):,}), such as lesions and whole images; "
            "evaluate each separately"
        )
    return other


def _describe_model(model: Model) -> str:
    return (
        f"{model.manifest.name} {model.manifest.version} ({model.digest[:12]}), profile "
        f"{model.profile}, rule {model.rule}, {model.operating_point} threshold "
        f"{model.policy.operating_point.threshold:.3g}"
    )


def _add_baseline(
    data: EvaluationData, run: EvaluationRun, baseline: Model, dataset: EvaluationDataset, name: str
) -> EvaluationData:
    """Run `baseline` on the cases of `run`, and add its prediction to `data` under `name`."""
    cases = dataset.cases.select_cases(run.rows.tolist())
    outputs, errors = collect_predictions(baseline, cases, run.dataset.slide_options)
    warnings = list(data.warnings)
    if errors:
        message = f"{name} failed on {len(errors):,} of the {len(run.rows):,} cases"
        if len(errors) == len(run.rows):
            raise InputError(f"{message}; first: {errors[0]}")
        warnings.append(f"{message}, which the comparison excludes; first: {errors[min(errors)]}")
    if name not in PROFILES:
        warnings += run.iter_leakage_warnings(baseline.manifest, name)
    prediction = run.map_classes(outputs.to_prediction("baseline"), baseline.manifest)
    return replace(
        data,
        predictions={**data.predictions, make_unique_name(name, data.predictions): prediction},
        metadata={**data.metadata, "Against": _describe_model(baseline)},
        warnings=warnings,
    )


def _recalibrate_bundle(
    run: EvaluationRun,
    bundle: Bundle,
    runtime_options: RuntimeOptions,
    targets: RecalibrationTargets,
    output_path: str,
) -> tuple[EvaluationRun, EvaluationData]:
    """Write the recalibrated bundle.

    Return the cases that were used, and their cross-fitted predictions next to the original ones.
    """
    original = bundle.manifest
    rule = run.predictions.rule
    notes = []
    is_trained = run.match_training_patients(original)
    # The model is overconfident on its training patients, which would bias the thresholds.
    if is_trained.any() and not is_trained.all():
        run = run.take(~is_trained)
        notes.append(f"{is_trained.sum():,} cases of the bundle's training patients are excluded.")
        log_warning("%s", notes[-1])
    truth = replace(run, is_binary=False).truth
    recalibrator = Recalibrator(run.predictions, truth, targets)
    if warning := run.detect_reversed_labels():  # a calibration is monotonic, so it would be flat
        raise InputError(f"recalibration cannot reverse a model, so nothing is written. {warning}")
    cross_fitted = recalibrator.cross_fit()

    summary = (
        f"on {len(truth.labels):,} cases of {truth.patient_indices.max() + 1:,} patients, for "
        f"{targets}. That holds on average, for new patients like these."
    )
    warnings = [_IN_SAMPLE_WARNING] if is_trained.all() else []
    assert cross_fitted.labels is not None
    malignancy = truth.classify_cases(cross_fitted.probabilities)[1]
    manifest = recalibrator.build_manifest(
        to_card_metrics(truth.compute_metrics(cross_fitted.labels, malignancy)),
        " ".join([summary, *warnings]),
        asdict(targets) | {"source": bundle.digest, "patients": run.patients.to_hashes()},
    )
    write_recalibrated_bundle(bundle, manifest, runtime_options, output_path)

    point = manifest.decisions[rule].operating_points[manifest.resolve_operating_point(rule)]
    low, high = point.review
    band = f"review between {low:.3g} and {high:.3g}" if low < high else "no review band is needed"
    notes += [
        f"Recalibrated {summary}",
        "Metrics are cross-fitted: each case is predicted with a calibration, threshold and review "
        "band fitted without its patient. Pooling these calibrations lowers the AUC slightly.",
        "The output bundle is fitted on all the cases. It is not signed.",
    ]
    if original.fast:
        notes.append("Its fast profile is dropped. `bcsdk optimize` builds and tests a new one.")
    if len(original.decisions) > 1:
        notes.append(f"It contains only the rule {rule}; --rule selects another.")
    data = run.to_evaluation_data(f"Recalibration of {original.name}")
    return run, replace(
        data,
        predictions={
            "recalibrated": run.map_classes(cross_fitted),
            "before": run.map_classes(run.predictions.to_prediction("unchanged")),
        },
        metadata={
            "Wrote": f"{escape_surrogates(output_path)}: threshold {point.threshold:.3g}, {band}"
        },
        notes=[*notes, *data.notes],
        warnings=[*data.warnings, *warnings],
        transport_plan=None,
        dropout={},
    )
