"""Assemble the models of a spec into a bundle's stage graph, decisions and model card."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from scipy.special import expit, logit

from bcsdk import __version__
from bcsdk.bundle.input_spec import Column, InputSpec
from bcsdk.bundle.manifest import Decision, ModelCard, OperatingPoint
from bcsdk.errors import UsageError
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.stages import Fuse, Select, Sinkhorn, Stage
from bcsdk.types import Array
from bcsdk_export.bundling.builder import RESEARCH_ONLY, BundleBuilder, TrainingResult
from bcsdk_export.bundling.size_check import SIZE_FLAG, SIZE_SCORE
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.converters.members import Names
from bcsdk_export.importers.boosters import ImportedBooster
from bcsdk_export.importers.classes import (
    UNNAMED_CLASSES,
    resolve_classes,
    resolve_malignant_classes,
)
from bcsdk_export.importers.columns import create_table_input, get_column_key
from bcsdk_export.importers.loading import ImportedModel, load_model_file
from bcsdk_export.importers.preprocessing import generate_images
from bcsdk_export.importers.spec import (
    ExportSpec,
    MemberSection,
    SpecError,
    ThresholdsSection,
    convert_section,
)
from bcsdk_kernels import RULES

_REVIEW_HALF_WIDTH = logit(0.6)  # of the review band around a threshold, in log odds
_SELF_TEST_ROW_COUNT = 8
# By the runtime, the outlier checks and `optimize`.
_RESERVED_VALUE_NAMES = "image", "table", "unfamiliar", "student", SIZE_SCORE, SIZE_FLAG


def assemble_bundle(
    spec: ExportSpec, sections: Sequence[MemberSection], default_name: str
) -> TrainingResult:
    """Load the model of each of `sections`, and return what `export_bundle` writes."""
    models = []
    class_orders = []
    for section in sections:
        with _add_member_to_errors(section):
            models.append(model := load_model_file(section, spec))
            class_orders.append(resolve_classes(model, spec))
    classes = spec.classes or class_orders[0]
    input_spec, rows = _merge_inputs(spec, models)
    is_unnamed = classes is UNNAMED_CLASSES
    malignant = classes[1:] if is_unnamed else resolve_malignant_classes(classes, spec.malignant)
    builder = BundleBuilder(
        spec.name or default_name, classes, malignant, input_spec, version=spec.version
    )
    member_values = {}
    for model, class_order in zip(models, class_orders, strict=True):
        with _add_member_to_errors(model.section):
            member_values[str(model.section.name)] = _add_model(builder, model, class_order)
    _add_decisions(builder, spec, models, member_values)
    card = ModelCard(
        intended_use=f"{spec.intended_use or 'Not stated.'} {RESEARCH_ONLY}",
        training_data=spec.training_data or "Not stated",
        notes=(
            *(
                f"{Path(model.section.file).name} {note}."
                for model in models
                for note in model.notes
            ),
            "The model was trained elsewhere. bcsdk has not measured or calibrated it.",
        ),
        training={
            "exported_from": {section.name: _hash_file(section.file) for section in sections},
            "bcsdk": __version__,
            **({"ranges_from": "splits"} if _has_ranges(models) else {}),
        },
        classes_assumed=is_unnamed,
    )
    return TrainingResult(builder, card, *_generate_test_cases(input_spec, rows))


@contextlib.contextmanager
def _add_member_to_errors(section: MemberSection) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        error.args = (f"for {section.name}, {error}",)
        raise
    except UsageError as error:
        raise UsageError(f"cannot export {section.file}: {error}") from None


def _merge_inputs(
    spec: ExportSpec, models: Sequence[ImportedModel]
) -> tuple[InputSpec, Array | None]:
    """Return the union of the models' inputs, and synthetic rows for its table."""
    image_inputs = {model.image_input for model in models if model.image_input}
    if len(image_inputs) > 1:
        raise SpecError(
            "image.channels", "is grey for only some members", "export them as separate bundles"
        )
    columns: dict[int | str, tuple[Column, Array]] = {}
    for model in models:
        column_values = () if model.synthetic_rows is None else model.synthetic_rows.T
        for column, values in zip(model.columns, column_values, strict=True):
            key = get_column_key(column.name)
            first, first_values = columns.setdefault(key, (column, values))
            if (first.codes, first.category_labels) != (column.codes, column.category_labels):
                raise UsageError(f"the members use different category codes for {column.name}")
            columns[key] = _merge_ranges(first, column), first_values
    for name, inputs in (("image", image_inputs), ("table", columns)):
        if not inputs and getattr(spec, name) != getattr(ExportSpec(), name):
            raise SpecError(name, "is specified, but no model has that input", "remove it")
    if spec.table.allow_missing and not all(
        isinstance(model.member, ImportedBooster) for model in models if model.columns
    ):
        raise SpecError("table.blanks", "is supported only for tree models", "remove the key")
    if not columns:
        return InputSpec(image_inputs.pop()), None
    table = create_table_input([column for column, _ in columns.values()], spec.table.allow_missing)
    rows = np.column_stack([values for _, values in columns.values()])
    return InputSpec(next(iter(image_inputs), None), table), rows


def _merge_ranges(first: Column, second: Column) -> Column:
    """Return `first` with the union of both ranges, and a sentinel only if both members read it."""
    bounds = [*(first.training_range or ()), *(second.training_range or ())]
    return replace(
        first,
        training_range=(min(bounds), max(bounds)) if bounds else None,
        unknown_code=first.unknown_code if first.unknown_code == second.unknown_code else None,
    )


def _has_ranges(models: Sequence[ImportedModel]) -> bool:
    """Return whether there are tabular models, and each one's splits give its columns' ranges."""
    return {model.has_ranges for model in models if model.columns} == {True}


def _add_model(builder: BundleBuilder, model: ImportedModel, class_order: Names) -> str:
    """Add the model's stages. Return the value that has its probabilities in the bundle's order."""
    name = str(model.section.name)
    output = f"{name}_model" if name in _RESERVED_VALUE_NAMES else name
    if model.image_input:
        model_input = _add_shared_stages(builder, model.stages)
    else:
        assert builder.inputs.table
        keys = [get_column_key(column.name) for column in builder.inputs.table.columns]
        indices = [keys.index(get_column_key(column.name)) for column in model.columns]
        model_input = _add_selection(builder, "table", f"{output}.columns", indices, len(keys))
        if model.recode:
            stage = replace(model.recode, inputs=(model_input,), outputs=(f"{output}.codes",))
            model_input = builder.add_stages(stage)
    builder.add_member(model.member, model_input, output)
    if set(class_order) != set(builder.classes):
        raise SpecError("members.classes", f"must be {', '.join(builder.classes)} in some order")
    indices = list(map(class_order.index, builder.classes))
    return _add_selection(builder, output, f"{output}.ordered", indices, len(class_order))


def _add_selection(
    builder: BundleBuilder, value: str, output: str, indices: list[int], column_count: int
) -> str:
    """Add a stage that selects the columns `indices` of `value`, unless that is the identity."""
    if indices == list(range(column_count)):
        return value
    return builder.add_stages(Select(inputs=(value,), outputs=(output,), columns=tuple(indices)))


def _add_shared_stages(builder: BundleBuilder, stages: Sequence[Stage]) -> str:
    """Add `stages`, reusing any equal stage of an earlier member. Return the last one's value."""
    renames: dict[str, str] = {}
    for stage in stages:
        stage = replace(stage, inputs=tuple(renames.get(name, name) for name in stage.inputs))
        shared = next(
            (other for other in builder.stages if replace(other, outputs=stage.outputs) == stage),
            None,
        )
        if shared is None:
            builder.add_stages(shared := stage)
        renames.update(zip(stage.outputs, shared.outputs, strict=True))
    return renames[stages[-1].name]


def _add_decisions(
    builder: BundleBuilder,
    spec: ExportSpec,
    models: Sequence[ImportedModel],
    member_values: dict[str, str],
) -> None:
    operating_points = _create_operating_points(spec.thresholds)
    if not spec.fusion:
        if len(member_values) > 1:
            raise SpecError("fusion")
        ((name, value),) = member_values.items()
        builder.decisions[name] = Decision(
            probabilities=value, operating_points=operating_points, members=member_values
        )
    for rule, parameters in spec.fusion.items():
        values = parameters | {"inputs": [*member_values.values()], "outputs": [f"fused.{rule}"]}
        is_sinkhorn = rule == "sinkhorn"
        builder.decisions[rule] = Decision(
            probabilities=builder.add_stages(
                _create_sinkhorn_stage(builder, models, values)
                if is_sinkhorn
                else _create_fusion_stage(rule, values, len(builder.classes))
            ),
            operating_points=operating_points,
            members=member_values,
            biopsy=models[0].section.name if is_sinkhorn else None,
        )


def _create_fusion_stage(rule: str, values: dict[str, Any], class_count: int) -> Stage:
    key = f"fusion.{rule}"
    if rule not in RULES:
        raise SpecError(key, "is not a fusion rule", f"use one of {', '.join(RULES)}, sinkhorn")
    remedy = "weights has one value per member, bias one per class, and f1 one per member and class"
    stage = convert_section(values | {"rule": rule}, Fuse, key, remedy)
    uniform = np.full((len(stage.inputs), 1, class_count), 1 / class_count)
    try:
        fused = stage.build(create_training_context())(*uniform)
    except ValueError as error:
        raise SpecError(key, f"is not valid ({error})", remedy) from None
    if not np.isfinite(fused).all():
        raise SpecError(key, "produces NaN or infinity", "set at least one weight above 0")
    return stage


def _create_sinkhorn_stage(
    builder: BundleBuilder, models: Sequence[ImportedModel], values: dict[str, Any]
) -> Stage:
    key = "fusion.sinkhorn"
    if [bool(model.image_input) for model in models] != [True, False]:
        raise SpecError(key, "requires two members", "list an image model, then a tabular model")
    if builder.classes[1:] != builder.malignant or len(builder.classes) != 2:
        raise SpecError(
            "classes",
            "is not valid for sinkhorn",
            "list two classes, benign first; a member may list its own in another order",
        )
    remedy = "set image_prior, risk_prior, up and down, each from 0 to 1, with down <= up"
    return convert_section(values, Sinkhorn, key, remedy)


def _create_operating_points(section: ThresholdsSection) -> dict[str, OperatingPoint]:
    if not (section.screening or 0) <= section.standard <= (section.confirming or 1):
        raise SpecError("thresholds", "are out of order", "screening <= standard <= confirming")
    offsets = np.array([-_REVIEW_HALF_WIDTH, _REVIEW_HALF_WIDTH])
    return {
        name: OperatingPoint(threshold, tuple(expit(logit(threshold) + offsets).round(9).tolist()))
        for name, threshold in asdict(section).items()
        if threshold is not None
    }


def _generate_test_cases(
    input_spec: InputSpec, rows: Array | None
) -> tuple[CaseBatch, list[dict[str, Any]]]:
    """Return synthetic cases for the parity check, and for the bundle's self-test."""
    images = generate_images(input_spec.image) if input_spec.image else []
    self_test_cases: list[dict[str, Any]] = [{"image": image} for image in images] or [
        {} for _ in range(_SELF_TEST_ROW_COUNT)
    ]
    if input_spec.table and rows is not None:
        names = [column.name for column in input_spec.table.columns]
        for case, row in zip(self_test_cases, rows.tolist(), strict=False):
            case.update(zip(names, row, strict=True))
        if input_spec.table.allow_missing:
            rows = np.where(np.random.default_rng(0).random(rows.shape) < 0.1, np.nan, rows)
            rows = rows[~np.isnan(rows).all(axis=1)]
        rows = rows[: len(images) or None]
    case_count = len(images) if rows is None else len(rows)
    references = dict(enumerate(map(ImageReference, images)))
    return CaseBatch([None] * case_count, rows, references), self_test_cases


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
