"""Detect the format of a model file, and load it with its inputs."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bcsdk.bundle.input_spec import Column, ImageInput
from bcsdk.errors import UsageError
from bcsdk.inputs.tables.binding import format_names
from bcsdk.stages import Recode, Stage
from bcsdk.stages.graph import StageGraph
from bcsdk.types import Array
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.data import wdbc
from bcsdk_export.importers.boosters import BOOSTER_SIGNATURES, ImportedBooster, read_booster
from bcsdk_export.importers.categories import parse_numeric_categories
from bcsdk_export.importers.columns import (
    create_columns,
    is_wdbc_model,
    resolve_column_names,
    select_wdbc_columns,
)
from bcsdk_export.importers.graph_readers import SourceGraph, read_onnx, read_torch_program
from bcsdk_export.importers.model_config import apply_recorded_preprocessing, read_class_names
from bcsdk_export.importers.networks import (
    ImportedNetwork,
    create_image_transform,
    create_row_transform,
    get_input_size,
    import_network,
)
from bcsdk_export.importers.preprocessing import (
    create_image_input,
    create_preprocessing_stages,
    generate_images,
)
from bcsdk_export.importers.ranges import ColumnRanges, compute_forest_ranges, compute_onnx_ranges
from bcsdk_export.importers.spec import (
    ExportSpec,
    ImageSection,
    MemberSection,
    PreprocessingSection,
    SpecError,
)
from bcsdk_kernels.rows import MAX_MAGNITUDE

_SYNTHETIC_ROW_COUNT = 500
_ZIP_SIGNATURE = b"PK\3\4"
_PICKLE_SIGNATURE = b"\x80"
_MODEL_SUFFIXES = (".onnx", ".pt2", ".ubj", ".txt", ".json")


@dataclass(frozen=True)
class ImportedModel:
    """A member, with what the bundle must declare for it."""

    section: MemberSection
    member: ImportedBooster | ImportedNetwork
    class_names: tuple[str, ...] = ()  # in output order, if the model or its config has them
    probe_cases: Array | None = None  # a network's inputs, on which its label output is checked
    # Tabular models only.
    columns: Sequence[Column] = ()
    synthetic_rows: Array | None = None
    has_ranges: bool = False  # every column that the model reads has a range or a list of codes
    recode: Recode | None = None  # the stage before the member, with placeholder value names
    # Image models only.
    image_input: ImageInput | None = None
    stages: Sequence[Stage] = ()
    notes: list[str] = field(default_factory=list)  # assumptions, for the model card


def load_model_file(section: MemberSection, spec: ExportSpec) -> ImportedModel:
    """Load `section.file`, which is a member of `spec`."""
    if os.path.isdir(section.file):
        raise UsageError(
            f"it is a directory; pass the model's file{_list_model_files(section.file)}"
        )
    with open(section.file, "rb") as file:
        prefix = file.read(max(map(len, BOOSTER_SIGNATURES)))
        if prefix.startswith(BOOSTER_SIGNATURES):
            booster = read_booster(prefix + file.read(), section.table.categorical)
            return _load_booster(section, booster, spec.table.allow_missing)
    if prefix.startswith(_PICKLE_SIGNATURE):
        raise UsageError(
            "it is a pickle, which can execute code and is not loaded; write the model with "
            "save_model (LightGBM, XGBoost), torch.export.save, or a converter to ONNX"
        )
    read_graph = read_torch_program if prefix.startswith(_ZIP_SIGNATURE) else read_onnx
    source = read_graph(section.file, section.output_name)
    if len(source.input_shape) == 3 and (spec.image.subject or not section.table.columns):
        source = source.add_input_axis(_find_omitted_axis(source.input_shape, section.image))
    if len(source.input_shape) == 4:
        return _load_image_network(section, source, spec.image)
    if len(source.input_shape) == 2:
        return _load_table_network(section, source)
    raise UsageError(
        "the model's input must be rows, with 2 dimensions, or images, with 3 or 4; "
        f"got {len(source.input_shape)}"
    )


def _find_omitted_axis(shape: Sequence[int], section: PreprocessingSection) -> int:
    """Return the axis that an image input of 3 dimensions lacks: the batch or the channel."""
    if shape[2] in (1, 3) or (shape[0] == 3 and section.channels != "grey"):
        return 0
    return 3 if section.layout == "nhwc" else 1


def _load_booster(
    section: MemberSection, booster: ImportedBooster, allow_missing: bool
) -> ImportedModel:
    if section.table.mean or section.table.std:
        raise SpecError(
            "table.mean",
            "and std do not apply to trees",
            "set them only for the networks, each under its [[members]]",
        )
    model_names = booster.column_names
    notes = []
    if section.table.columns or booster.has_column_names:
        names = resolve_column_names(
            section.table.columns, len(model_names), model_names if booster.has_column_names else ()
        )
        columns = create_columns(names, booster.categories)
    elif is_wdbc_model(booster.predict_proba, len(model_names)):
        columns = [
            Column(name=name, aliases=(alias,))
            for name, alias in zip(wdbc.COLUMNS, model_names, strict=True)
        ]
        notes.append("has no column names. It fits WDBC, so it reads that table's 30 columns")
    else:
        columns = create_columns(model_names, booster.categories)
        notes.append(
            f"has no column names, so tables must use {model_names[0]} to {model_names[-1]}. "
            "Set table.columns in a spec to name them"
        )
    if booster.categories:
        names = [columns[index].name for index in booster.categories]
        notes.append(f"has the categorical columns {format_names(names)}")
    missing = section.table.missing
    if missing is not None:
        booster = dataclasses.replace(booster, may_have_sentinel=False)
    if booster.may_have_sentinel:
        notes.append(
            "was trained with missing values. If they were not NaN, its results are wrong until "
            "the spec has table.missing: the `missing` of training, or 0 for a sparse matrix"
        )
    ranges = compute_forest_ranges(booster.packed, booster.may_have_sentinel and not allow_missing)
    columns = _set_ranges(columns, ranges | booster.recorded_ranges)
    rows = _clip_to_ranges(booster.generate_rows(_SYNTHETIC_ROW_COUNT), columns)
    categories = []
    for index, values in booster.categories.items():
        if (numbers := parse_numeric_categories(values)) and numbers != tuple(range(len(numbers))):
            categories.append((index, tuple(map(float, numbers))))
            rows[:, index] = np.take(numbers, rows[:, index].astype(int))
    if missing is not None and abs(missing) <= MAX_MAGNITUDE:
        columns = [c if c.codes else replace(c, unknown_code=missing) for c in columns]
    else:
        missing = None  # NaN, or a value that no cell can hold
    recode = Recode(
        inputs=("rows",), outputs=("codes",), categories=tuple(categories), missing=missing
    )
    return ImportedModel(
        section,
        booster,
        class_names=booster.class_names,
        columns=columns,
        synthetic_rows=rows,
        has_ranges=True,
        recode=recode if categories or missing is not None else None,
        notes=notes,
    )


def _set_ranges(columns: Sequence[Column], ranges: ColumnRanges) -> list[Column]:
    return [
        column if column.codes else replace(column, training_range=ranges.get(index))
        for index, column in enumerate(columns)
    ]


def _clip_to_ranges(rows: Array, columns: Sequence[Column]) -> Array:
    bounds = np.array([column.training_range or (-np.inf, np.inf) for column in columns])
    return np.asarray(rows.clip(bounds[:, 0], bounds[:, 1]))


def _load_table_network(section: MemberSection, source: SourceGraph) -> ImportedModel:
    if section.table.missing is not None or section.table.categorical:
        raise SpecError(
            "table.missing",
            "and categorical apply only to LightGBM and XGBoost files",
            "set them only for those models, each under its [[members]]",
        )
    names = resolve_column_names(section.table.columns, source.input_shape[1])
    transform = create_row_transform(section.table, len(names))
    rows = np.random.default_rng(0).normal(size=(_SYNTHETIC_ROW_COUNT, len(names)))
    if transform.center is not None and transform.scale is not None:
        rows = transform.center + rows / transform.scale
    elif (wdbc_rows := select_wdbc_columns(names)) is not None:
        rows = wdbc_rows.mean(axis=0) + rows * wdbc_rows.std(axis=0)
    network = import_network(source, section, transform, rows[:9])
    ranges = compute_onnx_ranges(source.model.graph)
    if ranges and transform.center is not None and transform.scale is not None:
        center, scale = transform.center.tolist(), transform.scale.tolist()
        ranges = {
            index: (center[index] + low / scale[index], center[index] + high / scale[index])
            for index, (low, high) in ranges.items()
        }
    # The scale of the inputs may be unknown, so the probes have magnitudes from 0.01 to 10,000.
    rng = np.random.default_rng(0)
    probes = rng.uniform(-0.25, 1, rows.shape) * 10 ** rng.uniform(-2, 4, rows.shape)
    return ImportedModel(
        section,
        network,
        class_names=_get_class_names(section, source),
        probe_cases=np.concatenate([rows, probes]),
        columns=_set_ranges(create_columns(names, {}), ranges or {}),
        synthetic_rows=rows,
        has_ranges=ranges is not None,
    )


def _load_image_network(
    section: MemberSection, source: SourceGraph, image_section: ImageSection
) -> ImportedModel:
    image, notes = apply_recorded_preprocessing(
        section.image,
        section.file,
        source.metadata,
        size=get_input_size(source, section.image),
        takes_uint8=source.input_dtype == np.uint8,
        is_mammogram=image_section.subject == "mammogram",
    )
    section = replace(section, image=image)
    transform = create_image_transform(source, section.image)
    image_input = create_image_input(image_section, section.image.channels)
    height, width, _ = transform.case_shape
    stages = create_preprocessing_stages(section.image, height, width, str(section.name))
    context = create_training_context()
    graph = StageGraph(stages, [stages[-1].name], lambda stage: stage.build(context))
    batch = [
        np.atleast_3d(graph.prepare_image(image)[stages[-1].name])
        for image in generate_images(image_input)[:3]
    ]
    network = import_network(source, section, transform, np.stack(batch))
    return ImportedModel(
        section,
        network,
        class_names=_get_class_names(section, source),
        probe_cases=np.stack(batch),
        image_input=image_input,
        stages=stages,
        notes=notes,
    )


def _get_class_names(section: MemberSection, source: SourceGraph) -> tuple[str, ...]:
    """Return the graph's labels if they are names, and otherwise those of its config."""
    labels = source.class_labels
    has_names = not all(label.lstrip("-").isdigit() for label in labels)
    return labels if has_names else read_class_names(section.file, source.metadata) or labels


def _list_model_files(directory: str) -> str:
    paths = [
        str(path)
        for suffix in _MODEL_SUFFIXES
        for path in sorted(Path(directory).glob(f"*{suffix}"))
        if not path.name.endswith("config.json")
    ]
    return f", such as {paths[0]}" if paths else ": LightGBM, XGBoost, ONNX or torch.export"
