"""Writes a model's `bcsdk_model` struct, which kernels/native/include/bcsdk/model.h declares."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import Bundle, Column, SelfTestCase
from bcsdk.codegen.c_source import Code, Constants
from bcsdk.codegen.stage_calls import PlanSource, StageTranslator, get_kernel_families
from bcsdk.codegen.weights import Block, WeightsBuilder, compute_crc32
from bcsdk.engines.base import RuntimeOptions
from bcsdk.images import read_picture
from bcsdk.images.decoded import MAX_PIXELS
from bcsdk.inputs.image_validation import composite_background
from bcsdk.reasons import ReasonCode, format_reason, get_reason_code
from bcsdk.runtime.drift import OUTLIER_CODES
from bcsdk.runtime.early_exit.margins import MAX_PROBABILITY_ERROR, ErrorMargins
from bcsdk.runtime.pipeline import ExactRunner, select_dependent_stages
from bcsdk.runtime.self_test_cases import IMAGE_TOLERANCE, TOLERANCE
from bcsdk.stages import BuildContext, FeatureOutlier, PillowResize
from bcsdk.stages.graph import select_stages
from bcsdk_kernels.stages import FRAMINGS

# The arena is address space, of which only the used pages take memory, so these are generous.
_BASE_SCRATCH_BYTES = 64 << 20
_FILTER_BYTES_PER_PIXEL = 16
_FIXED_SIZE_FACTOR = 16  # a network may read its input as float32, converted through float64


class ModelDefinition(NamedTuple):
    """The parts of a project that depend on the bundle."""

    source: str
    weights: list[Block]
    kernel_families: set[str]


class DefinitionBuilder:
    """Translates the rule and operating point of `runner`, which belongs to the open `bundle`.

    With `margins`, the model runs the balanced profile.
    """

    def __init__(
        self,
        bundle: Bundle,
        runner: ExactRunner,
        margins: ErrorMargins | None,
        get_plan: PlanSource,
    ) -> None:
        self._bundle = bundle
        self._manifest = bundle.manifest
        self._runner = runner
        self._margins = margins
        self._outputs = runner.policy.decision.value_names
        self._stages = select_stages(self._manifest.stages, self._outputs)
        self._columns = table.columns if (table := self._manifest.inputs.table) else ()
        self._constants = Constants()
        self._weights = WeightsBuilder()
        context = BuildContext(RuntimeOptions(1), bundle.read_file)
        self._translator = StageTranslator(
            self._stages,
            context,
            get_plan,
            margins.networks if margins else (),
            self._constants,
            self._weights,
        )

    def build(self, forces_int16: bool) -> ModelDefinition:
        """Return the definition. Without `forces_int16`, it runs exact where INT16 is no faster."""
        families = {family for stage in self._stages for family in get_kernel_families(stage)}
        translator = self._translator
        function = translator.format_function()
        add_array = self._constants.add_array
        tests = [self._describe_self_test(case) for case in self._manifest.self_test]
        weights_id = self._weights.compute_id()
        weights = self._weights.get_parts(weights_id)
        fields: dict[str, object] = {
            "layout_version": Code("BCSDK_MODEL_LAYOUT_VERSION"),
            "info": self._describe_model(),
            "run_stages": Code("run_stages"),
            "value_count": translator.value_count,
            "embedded_weights": Code("EMBEDDED_WEIGHTS"),
            "weights_size": self._weights.size,
            "weights_id": tuple(weights_id),
            "weights_crc32": compute_crc32(weights),
            "resources": add_array("bcsdk_resource", "resources", translator.resources),
            "resource_count": len(translator.resources),
            **self._describe_image_input(),
            "table": self._describe_table(),
            **self._describe_decision(),
            "balanced": self._margins and self._add_balanced_profile(self._margins, forces_int16),
            "self_test_cases": add_array("bcsdk_self_test_case", "self_test_cases", tests),
            "self_test_case_count": len(tests),
        }
        self._constants.definitions.append(function)
        self._constants.add_struct("bcsdk_model", "model", fields)
        source = "\n".join([translator.format_value_enum(), *self._constants.definitions])
        return ModelDefinition(source, weights, families)

    def _describe_model(self) -> dict[str, object]:
        constants = self._constants
        inputs = self._manifest.inputs
        metadata = self._runner.create_metadata(self._bundle.digest)
        columns = [self._describe_column(column) for column in self._columns]
        return {
            **metadata.model,
            "classes": constants.add_strings("classes", metadata.classes),
            "class_count": len(metadata.classes),
            "members": constants.add_strings("members", metadata.members),
            "member_count": len(metadata.members),
            "columns": constants.add_array("bcsdk_column_info", "columns", columns),
            "column_count": len(columns),
            "allows_missing_values": bool(inputs.table and inputs.table.allow_missing),
            "image_channel_count": (3 if inputs.image.color else 1) if inputs.image else 0,
            "warning_codes": constants.add_strings("warning_codes", metadata.warning_codes),
            "warning_count": len(metadata.warning_codes),
        }

    def _describe_column(self, column: Column) -> tuple[object, ...]:
        labels = column.category_labels
        source_names = [*column.label_aliases]
        if measurement := column.measurement:
            source_names += measurement.name, *measurement.aliases
        return (
            column.name,
            column.format_allowed_values() if column.codes else "a number",
            self._constants.add_strings("aliases", column.aliases),
            len(column.aliases),
            self._constants.add_strings("source_names", source_names),
            len(source_names),
            self._constants.add_array("bcsdk_category_label", "labels", labels.items()),
            len(labels),
            column.has_internal_codes,
        )

    def _describe_table(self) -> tuple[object, ...]:
        table = self._manifest.inputs.table
        limits = [
            (
                *(column.training_range or (-math.inf, math.inf)),
                self._constants.add_array("double", "codes", map(float, column.codes)),
                len(column.codes),
                math.nan if column.unknown_code is None else float(column.unknown_code),
            )
            for column in self._columns
        ]
        columns = self._constants.add_array("bcsdk_column", "column_limits", limits)
        return columns, len(limits), bool(table and table.allow_missing)

    def _describe_image_input(self) -> dict[str, object]:
        spec = self._manifest.inputs.image
        if spec is None:
            return {"scratch_bytes": _BASE_SCRATCH_BYTES}
        # An output's size is either fixed, or at most that of the image.
        filters = [s for s in self._stages if s.outputs_image and s.keeps_resolution]
        image_count = 1 + sum(len(stage.outputs) for stage in filters)
        temporary_bytes = _FILTER_BYTES_PER_PIXEL if filters else 0
        return {
            "scratch_bytes": _BASE_SCRATCH_BYTES + _FIXED_SIZE_FACTOR * self._count_fixed_bytes(),
            "scratch_bytes_per_pixel": temporary_bytes + 3 * image_count,
            "default_max_pixels": MAX_PIXELS,
            "image_spec": {
                "is_color": spec.color,
                "is_histology": spec.subject == "histology",
                "framing": FRAMINGS.index(spec.framing),
                "max_crop_side": spec.side_range[1] if spec.side_range else 0,
                "box_margin": spec.box_margin,
            },
        }

    def _count_fixed_bytes(self) -> int:
        """Bound the bytes of the images that a resize stage produces, and of their copies."""
        shapes = [
            (stage.height, stage.width)
            if isinstance(stage, PillowResize)
            else stage.min_input_shape
            for stage in self._stages
        ]
        return 3 * max(map(math.prod, shapes)) * len(self._stages)

    def _describe_decision(self) -> dict[str, object]:
        policy = self._runner.policy
        decision = policy.decision
        is_malignant = [name in self._manifest.malignant for name in self._manifest.classes]
        reasons = map(_describe_reason, policy.review_reasons)
        return {
            "decision": (
                len(is_malignant),
                self._constants.add_array("uint8_t", "is_malignant", is_malignant),
                policy.operating_point.threshold,
                *policy.operating_point.review,
                len(decision.members),
                -1 if decision.max_spread is None else decision.max_spread,
                [*decision.members].index(decision.biopsy) if decision.biopsy else -1,
                len(decision.flags),
            ),
            "probabilities_index": self._translator.value_constants[decision.probabilities],
            "member_indices": self._add_value_list("member_indices", decision.members.values())[0],
            "score_indices": self._add_value_list("score_indices", decision.flags)[0],
            "flag_reasons": self._constants.add_array("bcsdk_reason", "flag_reasons", reasons),
            "outlier_reason": _describe_reason(format_reason(ReasonCode.VALUE_OUTLIER)),
            "drift_reason": _describe_reason(format_reason(ReasonCode.DRIFT)),
        }

    def _add_balanced_profile(self, margins: ErrorMargins, forces_int16: bool) -> Code:
        add_array = self._constants.add_array
        rechecks = []
        for index, network in enumerate(margins.networks):
            pending = margins.networks[index:]
            scores = [
                (self._translator.value_constants[name], margin)
                for name, margin in margins.scores.items()
                if margins.sources[name] in pending
            ]
            factors = (
                margins.create_error_factors(pending) if margins.probabilities else np.empty(0)
            )
            rechecks.append(
                (
                    self._add_stale_values(network.outputs),
                    add_array("bcsdk_score_margin", "score_margins", scores),
                    len(scores),
                    add_array("double", "error_factors", factors.ravel().tolist()),
                    len(factors),
                )
            )
        score_names = [stage.name for stage in self._stages if isinstance(stage, FeatureOutlier)]
        fields: dict[str, object] = {
            "rechecks": add_array("bcsdk_recheck", "rechecks", rechecks),
            "recheck_count": len(rechecks),
            "perturbed_values": self._add_value_list("perturbed_values", margins.probabilities),
            "ignored_scores": self._add_value_list("ignored_scores", score_names),
            "stale_values": self._add_stale_values([*margins.probabilities, *score_names]),
            "max_probability_error": MAX_PROBABILITY_ERROR,
            "is_enabled": None if forces_int16 else Code("bcsdk_network_has_fast_int16"),
        }
        return self._constants.add_struct("bcsdk_balanced_profile", "balanced_profile", fields)

    def _add_stale_values(self, changed_names: Collection[str]) -> tuple[Code, int]:
        names = select_dependent_stages(self._stages, self._outputs, changed_names)[1]
        return self._add_value_list("stale_values", sorted(names))

    def _add_value_list(self, array_name: str, names: Iterable[str]) -> tuple[Code, int]:
        indices = [self._translator.value_constants[name] for name in names]
        return self._constants.add_array("size_t", array_name, indices), len(indices)

    def _describe_self_test(self, case: SelfTestCase) -> dict[str, object]:
        add_array = self._constants.add_array
        row = [case.row.get(column.name, math.nan) for column in self._columns] if case.row else []
        fields: dict[str, object] = {
            "row": add_array("double", "row", row),
            "expected_probabilities": add_array(
                "double", "expected", case.expected[self._runner.rule]
            ),
            "tolerance": IMAGE_TOLERANCE if case.image else TOLERANCE,
        }
        if case.image and (spec := self._manifest.inputs.image):
            image = read_picture(self._bundle.read_file(case.image))
            pixels = np.atleast_3d(composite_background(image, spec))
            height, width, channel_count = pixels.shape
            fields["image_offset"] = self._weights.add_block(pixels.tobytes())
            fields["image"] = None, width, height, channel_count, pixels.itemsize, 0
        return fields


def _describe_reason(text: str) -> tuple[str, str, bool]:
    code = get_reason_code(text)
    return text, code, code in OUTLIER_CODES
