"""Predict a batch: a runner computes the stage values, and `Pipeline` applies the decision."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from bcsdk.bundle import ImageInput, Manifest
from bcsdk.bundle.input_spec import Column
from bcsdk.errors import BundleError, ErrorCode, ErrorMessage, InputError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.tables.fields import create_row_checker
from bcsdk.reasons import ReasonCode, WarningCode, format_reason
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.results import ResultBatch, ResultMetadata
from bcsdk.stages import Stage, StageBuilder
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.types import Array
from bcsdk_kernels.rows import CELL_OUTLIER, ROW_EMPTY, RowChecker, find_invalid_probabilities

# The indices of some cases of a batch, or slice(None) for all, and those cases' stage values.
type CaseGroup = tuple[Array | slice, StageValues]

EXIT_INDEX = "early exit"  # the name of the value that holds each case's early exit
INVALID_OUTPUT_MESSAGE = "model output is not a probability in [0, 1]"

_HAS_IMAGE = 1
_HAS_ROW = 2
_INPUT_DESCRIPTIONS = {"image": "an image", "table": "a value in one of the model's columns"}


class Runner(Protocol):
    """Computes the stage values of a batch under one profile."""

    manifest: Manifest
    policy: DecisionPolicy
    output_widths: dict[str, int]  # the column count of each value that the pipeline reads
    member_outputs: list[str]  # the values that results report, one per `ResultMetadata.members`
    extra_outputs: Collection[str]  # the values to return in `ResultBatch.values`

    def create_metadata(self, digest: str) -> ResultMetadata:
        """Describe this runner's results."""

    def run_batch(self, batch: CaseBatch, errors: dict[int, str]) -> Iterator[CaseGroup]:
        """Yield the values of the cases that are not in `errors`, and add new failures to it.

        Review reasons from image validation go to `batch.reasons`.
        """


class ExactRunner:
    """Runs every stage that one rule needs. `build_stage` is called once per stage.

    `extra_outputs` names values of the manifest's other decisions to compute in the same pass.
    """

    def __init__(
        self,
        manifest: Manifest,
        build_stage: StageBuilder,
        rule: str | None = None,
        operating_point: str | None = None,
        extra_outputs: Collection[str] = (),
    ) -> None:
        self.manifest = manifest
        self.build_stage: StageBuilder = functools.cache(build_stage)
        self.rule = manifest.resolve_rule(rule)
        self.operating_point = manifest.resolve_operating_point(rule, operating_point)
        self.extra_outputs = extra_outputs
        decision = manifest.decisions[self.rule]
        self.policy = DecisionPolicy(
            decision, manifest.classes, manifest.malignant, self.operating_point
        )
        self.member_outputs = list(decision.members.values())
        decisions = manifest.decisions.values() if extra_outputs else [decision]
        flag_names = {name for candidate in decisions for name in candidate.flags}
        self.output_widths = {
            name: 1 if name in flag_names else len(manifest.classes)
            for name in (*decision.value_names, *extra_outputs)
        }
        self.graph = StageGraph(manifest.stages, self.output_widths, self.build_stage)

    def create_metadata(self, digest: str) -> ResultMetadata:
        """Describe this runner's results."""
        manifest = self.manifest
        return ResultMetadata(
            manifest.classes,
            tuple(self.policy.decision.members),
            model={
                "name": manifest.name,
                "version": manifest.version,
                "digest": digest,
                "rule": self.rule,
                "operating_point": self.operating_point,
            },
            profile="exact",
            has_modalities=bool(self.policy.decision.biopsy),
            positive_class=manifest.malignant[0] if manifest.card.classes_assumed else "malignant",
            warning_codes=(WarningCode.NO_TRAINING_CHECK.value,) if _is_unchecked(manifest) else (),
            has_slides=bool(manifest.inputs.image and manifest.inputs.image.mpp),
        )

    def run_batch(self, batch: CaseBatch, errors: dict[int, str]) -> Iterator[CaseGroup]:
        """Run the cases in groups that have the same inputs: an image, a row, or both."""
        input_spec = self.manifest.inputs
        prepared = prepare_images(batch, input_spec.image, errors, self.graph.prepare_image)
        if batch.table is None and 0 < len(prepared) == len(batch):
            # Each NumPy call below is slow after a network has evicted its code from the CPU cache.
            yield slice(None), self.graph.run(None, [prepared[i] for i in range(len(batch))])
            return
        input_masks = np.where(self.get_row_mask(batch), _HAS_ROW, 0)
        input_masks[list(prepared)] |= _HAS_IMAGE
        input_masks[list(errors)] = -1
        for index in np.flatnonzero(input_masks == 0).tolist():
            required = " or ".join(_INPUT_DESCRIPTIONS[name] for name in input_spec.names)
            errors[index] = ErrorMessage(f"the case needs {required}", ErrorCode.MISSING_INPUT)
        for mask in (_HAS_IMAGE, _HAS_ROW, _HAS_IMAGE | _HAS_ROW):
            indices = np.flatnonzero(input_masks == mask)
            if indices.size:
                images = [prepared[i] for i in indices.tolist()] if mask & _HAS_IMAGE else []
                rows = slice(None) if indices.size == len(batch) else indices  # a slice is no copy
                table = batch.table[rows] if batch.table is not None and mask & _HAS_ROW else None
                yield rows, self.graph.run(table, images)

    def get_row_mask(self, batch: CaseBatch) -> Array:
        """Return whether each case has a table row with at least one value."""
        table_spec = self.manifest.inputs.table
        if batch.table is None or table_spec is None:
            return np.zeros(len(batch), bool)
        if not table_spec.allow_missing:
            return np.ones(len(batch), bool)
        _, _, row_statuses = self._decoded_row_checker.check_rows(batch.table, False)
        return np.logical_not(row_statuses & ROW_EMPTY)

    @functools.cached_property
    def _decoded_row_checker(self) -> RowChecker:
        """It has no codes to search, because a batch's rows are already decoded."""
        table_spec = self.manifest.inputs.table
        assert table_spec
        return create_row_checker((Column(name=c.name) for c in table_spec.columns), True)


class Pipeline:
    """Turns the stage values from a runner into results."""

    def __init__(self, runner: Runner, digest: str = "") -> None:
        self.runner = runner
        self.metadata = runner.create_metadata(digest)
        table_spec = runner.manifest.inputs.table
        self._columns = table_spec.columns if table_spec else ()
        self._has_ranges = any(column.training_range for column in self._columns)
        self.row_checker = create_row_checker(
            self._columns, table_spec is not None and table_spec.allow_missing
        )

    def predict_batch(self, batch: CaseBatch) -> ResultBatch:
        """Predict a batch on this thread. A case that fails gets an entry in `errors`."""
        errors = dict(batch.errors)
        if batch.images:  # the runner adds to this copy
            batch = replace(batch, reasons=dict(batch.reasons))
        values = self._gather_values(len(batch), self.runner.run_batch(batch, errors))
        policy = self.runner.policy
        labels, malignant_probabilities, flags, members = policy.classify_values(values)
        if self.runner.member_outputs != [*policy.decision.members.values()]:
            arrays = [values[name] for name in self.runner.member_outputs]
            members = policy.classifier.sum_malignant_classes(arrays, len(batch))
        reasons = policy.classifier.collect_reasons(flags)
        for index, reason in self._find_range_outliers(batch.table).items():
            reasons[index] = [reason, *reasons.get(index, ())]
        for index, input_reasons in batch.reasons.items():
            reasons[index] = [*dict.fromkeys([*reasons.get(index, ()), *input_reasons])]
        for index in find_invalid_probabilities(malignant_probabilities):
            message = f"{INVALID_OUTPUT_MESSAGE}; got {malignant_probabilities[index]:g}"
            errors.setdefault(index, ErrorMessage(message, ErrorCode.INVALID_OUTPUT))
        return ResultBatch(
            self.metadata,
            batch.ids,
            labels,
            malignant_probabilities,
            values[policy.decision.probabilities],
            members,
            reasons,
            {index: batch.add_source_location(index, error) for index, error in errors.items()},
            batch.get_sources(),
            batch.input_hashes or [None] * len(batch),
            values[EXIT_INDEX][:, 0] if EXIT_INDEX in values else None,
            {name: values[name] for name in self.runner.extra_outputs},
            {name: values[name] for name in policy.decision.flags},
        )

    def _gather_values(self, case_count: int, groups: Iterator[CaseGroup]) -> dict[str, Array]:
        """Merge the groups into one array per output, with NaN where a case has no value."""
        widths = self.runner.output_widths
        gathered: dict[str, Array] = {}
        for rows, values in groups:
            for name in widths.keys() & values.keys():
                if isinstance(rows, slice):
                    validate_output_shape(name, values[name], (case_count, widths[name]))
                    gathered[name] = values[name].astype(np.float64)
                    continue
                validate_output_shape(name, values[name], (len(rows), widths[name]))
                if name not in gathered:
                    gathered[name] = np.full((case_count, widths[name]), np.nan)
                gathered[name][rows] = values[name]
        for name in widths.keys() - gathered.keys():
            gathered[name] = np.full((case_count, widths[name]), np.nan)
        return gathered

    def _find_range_outliers(self, table: Array | None) -> dict[int, str]:
        """Return a review reason for each row with values far outside the training range."""
        if table is None or not self._has_ranges:
            return {}
        _, statuses, row_statuses = self.row_checker.check_rows(table, False)
        rows = np.flatnonzero(row_statuses & CELL_OUTLIER)
        names_by_row: dict[int, list[str]] = {}
        for index, column in np.argwhere(statuses[rows] == CELL_OUTLIER).tolist():
            names_by_row.setdefault(index, []).append(self._columns[column].name)
        return {
            row: format_reason(ReasonCode.VALUE_OUTLIER, ", ".join(names))
            for row, names in zip(rows.tolist(), names_by_row.values(), strict=True)
        }


def prepare_images(
    batch: CaseBatch,
    image_spec: ImageInput | None,
    errors: dict[int, str],
    prepare_image: Callable[[Array], StageValues],
) -> dict[int, StageValues]:
    """Decode, validate and preprocess each image.

    A case that fails is added to `errors`, and one that needs review to `batch.reasons`.
    """
    if image_spec is None:
        return {}
    # Imported here to keep the image code out of a table model's start-up.
    from bcsdk.inputs.image_validation import iter_validated_images

    images = {index: image for index, image in batch.images.items() if index not in errors}
    prepared = {index: image.prepared for index, image in images.items() if image.prepared}
    undecoded = {index: image for index, image in images.items() if index not in prepared}
    for index, pixels in iter_validated_images(undecoded, image_spec, batch.reasons):
        try:
            if isinstance(pixels, str):
                raise InputError(pixels)
            prepared[index] = prepare_image(pixels)
        except InputError as error:
            errors[index] = images[index].format_error(error)
    return prepared


def select_dependent_stages(
    stages: Sequence[Stage], required_outputs: Iterable[str], varied_values: Collection[str]
) -> tuple[list[Stage], set[str]]:
    """Select the stages to run again when `varied_values` change, and all values that then vary."""
    varying = set(varied_values)
    selected = []
    for stage in select_stages(stages, required_outputs, varied_values):
        if not varying.isdisjoint(stage.inputs):
            varying.update(stage.outputs)
            selected.append(stage)
    return selected, varying


def validate_output_shape(name: str, value: Array, expected_shape: tuple[int, ...]) -> None:
    """Raise BundleError unless the stage output `name` has `expected_shape`."""
    if value.shape != expected_shape:
        raise BundleError(f"stage {name} returned shape {value.shape}; expected {expected_shape}")


def _is_unchecked(manifest: Manifest) -> bool:
    """Return whether an imported model has an input that nothing compares with training data."""
    training = manifest.card.training
    if "exported_from" not in training:
        return False
    # A size flag is no evidence: without training data, it has default limits.
    flags = {name for decision in manifest.decisions.values() for name in decision.flags}
    if manifest.inputs.image and flags <= {"odd_size"}:
        return True
    columns = manifest.inputs.table.columns if manifest.inputs.table else ()
    has_unbounded = any(not column.codes and not column.training_range for column in columns)
    return has_unbounded and not training.get("ranges_from")
