"""Resolve the class name of each model output, and which classes are malignant."""

import re

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import minmax_scale, scale

from bcsdk.errors import UsageError
from bcsdk.types import Array
from bcsdk_export.converters.members import Names
from bcsdk_export.data.labels import (
    BINARY_CLASSES,
    KNOWN_CLASSES,
    MALIGNANT_CLASSES,
    parse_class_name,
)
from bcsdk_export.importers.boosters import ImportedBooster
from bcsdk_export.importers.columns import compute_wdbc_accuracy, load_wdbc, select_wdbc_columns
from bcsdk_export.importers.loading import ImportedModel
from bcsdk_export.importers.networks import ImportedNetwork
from bcsdk_export.importers.spec import ExportSpec, SpecError

# For a model whose malignant class is unknown. A result's `probability` is then the second's.
UNNAMED_CLASSES = ("class_0", "class_1")
_MIN_PLAUSIBLE_AUC = 0.3  # a lower AUC indicates reversed classes
_MIN_WDBC_SCORE = 0.85  # the accuracy or AUC at which a model is considered to fit WDBC
_MIN_LABEL_AUC = 0.8  # of a score for the model's own label; a multiclass SVM's votes are below 1
_MAX_CONTRADICTED_PROBABILITY = 0.1
_PLACEHOLDER_NAME = re.compile(r"(?:label|class)?[_ ]?[-\d.]+|true|false", re.IGNORECASE)


def resolve_malignant_classes(classes: Names, spec_malignant: Names | None) -> Names:
    """Validate `spec_malignant`, or infer it if every class has a diagnostic name.

    "invasive" is a diagnostic name. "1" and "positive" are not: they could mean either class.
    """
    if len(set(classes)) < len(classes):
        raise SpecError("classes", "has a duplicate name")
    is_malignant = {
        name: known_class in MALIGNANT_CLASSES
        for name in classes
        if (known_class := parse_class_name(name))
        and name.casefold()[:2] == known_class[:2]
        and len(name) > 1
    }
    if spec_malignant is None and len(is_malignant) < len(classes):
        raise SpecError("malignant")
    malignant = spec_malignant or [name for name in classes if is_malignant[name]]
    if not malignant or not set(malignant) < set(classes):
        raise SpecError("malignant", f"must be some, but not all, of {', '.join(classes)}")
    for name, expected in is_malignant.items():
        if expected != (name in malignant):
            raise SpecError("malignant", f"contradicts the name of the class {name}")
    return tuple(name for name in classes if name in malignant)


def resolve_classes(model: ImportedModel, spec: ExportSpec) -> Names:
    """Return the class names in output order. Append each assumption to `model.notes`."""
    spec_classes = model.section.classes
    recorded = model.class_names if len(model.class_names) == model.member.class_count else ()
    if spec_classes is None and not all(map(_PLACEHOLDER_NAME.fullmatch, recorded)):
        spec_classes = recorded
    is_binary_booster = isinstance(model.member, ImportedBooster) and model.member.class_count == 2
    if spec_classes is None and not is_binary_booster:
        raise SpecError(
            "classes", f"is missing, and the model has {model.member.class_count} classes"
        )
    if spec_classes and len(spec_classes) != model.member.class_count:
        raise SpecError(
            "classes",
            f"has {len(spec_classes)} names, but the model has {model.member.class_count}",
        )
    if recorded and model.section.classes:
        _validate_recorded_names(model.section.classes, recorded, spec)
    if isinstance(model.member, ImportedNetwork):
        _validate_label_output(model, model.member)
    classes = spec_classes or BINARY_CLASSES
    if isinstance(model.member, ImportedNetwork) and model.member.output_transform.score_count == 1:
        model.notes.append(f"outputs one score, which is treated as that of {classes[1]}")
    rows = select_wdbc_columns([column.name for column in model.columns]) if model.columns else None
    auc = 0.5
    if rows is not None:
        is_malignant = np.isin(classes, resolve_malignant_classes(classes, spec.malignant))
        # A model that was trained on scaled values predicts one class for all the unscaled rows.
        probabilities = [
            model.member.predict_proba(variant)[:, is_malignant].sum(axis=1)
            for variant in (rows, scale(rows), minmax_scale(rows))
        ]
        fits = [compute_wdbc_accuracy(values >= 0.5) >= _MIN_WDBC_SCORE for values in probabilities]
        auc = roc_auc_score(load_wdbc()[1], probabilities[np.argmax(fits)])
        if spec_classes:
            validate_class_order(auc, "WDBC")
        if not fits[0]:
            model.notes.append(
                "has WDBC's columns but low accuracy on that table. If it was trained on scaled "
                "values, it must be given scaled values"
            )
    if spec_classes:
        return spec_classes
    if max(auc, 1 - auc) >= _MIN_WDBC_SCORE:
        index = 1 if auc > 0.5 else 0
        model.notes.append(f"has class {index} as malignant, according to its predictions on WDBC")
        return BINARY_CLASSES if index else BINARY_CLASSES[::-1]
    if spec != ExportSpec():  # its thresholds and fusion rules would depend on an assumption
        raise SpecError("classes", "is missing, and the file does not specify which is malignant")
    model.notes.append(
        "does not specify which class is malignant, so results are class_0 or class_1, and "
        "`probability` is class_1's. For a diagnosis, pass a --spec with `classes`"
    )
    return UNNAMED_CLASSES


def _validate_recorded_names(classes: Names, recorded: Names, spec: ExportSpec) -> None:
    """Raise SpecError if the `recorded` names have another order or diagnosis than `classes`."""
    malignant = resolve_malignant_classes(spec.classes or classes, spec.malignant)
    keys = [_get_class_key(name) for name in classes]
    for name, key, recorded_name in zip(classes, keys, recorded, strict=True):
        recorded_key = _get_class_key(recorded_name)
        is_misplaced = recorded_key != key and recorded_key in keys
        is_diagnosis = recorded_key in KNOWN_CLASSES
        if is_misplaced or (
            is_diagnosis and (recorded_key in MALIGNANT_CLASSES) != (name in malignant)
        ):
            raise SpecError(
                "classes",
                f"is {', '.join(classes)}, but the model names its outputs {', '.join(recorded)}",
            )


def _get_class_key(name: str) -> str:
    """Return the known class that `name` spells, if it can mean no other; else the folded name."""
    key = name.strip().casefold()
    is_ambiguous = key in ("positive", "negative") or _PLACEHOLDER_NAME.fullmatch(key)
    return key if is_ambiguous else parse_class_name(name) or key


def _validate_label_output(model: ImportedModel, network: ImportedNetwork) -> None:
    """Raise UsageError if the scores contradict the graph's own label output.

    The label need not be the argmax: an SVM's probabilities are fitted after its decision function.
    """
    batch = model.probe_cases
    assert batch is not None
    labels = network.source.compute_label_indices(network.input_transform(batch))
    if labels is None or not set(labels.tolist()) <= set(range(network.class_count)):
        return
    probabilities = network.predict_proba(batch)
    is_finite = np.isfinite(probabilities).all(axis=1)
    labels, probabilities = labels[is_finite], probabilities[is_finite]
    is_different = probabilities.argmax(axis=1) != labels
    if not is_different.any():
        return
    counts = f"{is_different.sum()} of {len(labels)} synthetic cases"
    if _contradicts_labels(probabilities, labels, network.output_transform.has_logits):
        raise UsageError(
            f"its scores contradict its own label output, on {counts}; export a model that "
            "outputs class probabilities. For scikit-learn's SVC, use CalibratedClassifierCV"
        )
    model.notes.append(
        f"has a label output that is not its highest score on {counts}. The bundle's labels follow "
        "the scores and `thresholds`"
    )


def _contradicts_labels(probabilities: Array, labels: Array, has_logits: bool) -> bool:
    """Return whether a class's probability fails to rank the cases with its label first."""
    indices = np.unique(labels).tolist()
    if len(indices) == 1:
        limit = 1 / probabilities.shape[1] if has_logits else _MAX_CONTRADICTED_PROBABILITY
        return bool(np.median(probabilities[:, indices[0]]) < limit)
    scores = [roc_auc_score(labels == index, probabilities[:, index]) for index in indices]
    return bool(np.mean(scores) < _MIN_LABEL_AUC)


def validate_class_order(auc: float, data_description: str) -> None:
    """Raise SpecError if `auc` is so low that the classes are probably reversed."""
    if auc < _MIN_PLAUSIBLE_AUC:
        raise SpecError(
            "classes",
            f"seems to be in the wrong order: on {data_description} the AUC would be {auc:.2f}",
        )
