"""Translates each stage to a call of a function in kernels/native/project/stages."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from bcsdk import stages
from bcsdk.codegen.c_source import Code, Constants, format_call, format_struct, to_identifier
from bcsdk.codegen.weights import Block, WeightsBuilder
from bcsdk.errors import BundleError
from bcsdk.stages import BuildContext, Stage
from bcsdk.types import Array

type PlanSource = Callable[[str, bool], Block]  # from a graph's file, and whether it is INT16

OPENCV = "opencv"
# The kernel families that each stage calls, directly or not. A family is a prefix of file names.
_KERNEL_FAMILIES: dict[type[Stage], tuple[str, ...]] = {
    stages.BreastCrop: ("breast", "morphology"),
    stages.Clahe: (OPENCV,),
    stages.ColorStatistics: ("outliers",),
    stages.FeatureOutlier: ("outliers",),
    stages.Fuse: ("fusion",),
    stages.Gaussian: (OPENCV,),
    stages.HistologyOutlier: ("outliers",),
    stages.Join: (),
    stages.LbpHistogram: ("lbp",),
    stages.Macenko: ("macenko", "tissue", "morphology"),
    stages.Median: (OPENCV,),
    stages.Morphology: ("morphology",),
    stages.Network: ("network",),
    stages.PillowResize: ("antialias",),
    stages.Recode: ("recode",),
    stages.Resize: ("resize",),
    stages.Select: (),
    stages.Sinkhorn: ("sinkhorn",),
    stages.SizeOutlier: ("outliers",),
    stages.StainOutlier: ("outliers",),
    stages.Stretch: (OPENCV,),
    stages.TileGrid: ("resize", "tissue", "morphology", OPENCV),
    stages.Tiles: ("tissue", "morphology"),
    stages.TissueMask: ("tissue", "morphology"),
    stages.TreeEnsemble: ("forest",),
}


def get_kernel_families(stage: Stage) -> tuple[str, ...]:
    """Return the kernel families that `stage` needs. Raise BundleError if it cannot be compiled."""
    if type(stage) not in _KERNEL_FAMILIES:
        raise BundleError(
            f"stage {stage.name} is of the kind {stage.kind}, which cannot be compiled"
        )
    if isinstance(stage, stages.Network) and stage.bfloat16:
        raise BundleError(f"stage {stage.name} has the option half, which cannot be compiled")
    is_area_resize = isinstance(stage, stages.Resize) and stage.method == "area"
    return _KERNEL_FAMILIES[type(stage)] + ((OPENCV,) if is_area_resize else ())


class StageTranslator:
    """Writes the function `run_stages`, and adds what it reads to `constants` and `weights`.

    Args:
        graph: The stages to run, in order.
        context: The source of the bundle's files.
        get_plan: The source of the native engine's plans.
        int16_networks: The networks of the balanced profile, in the order of their rechecks.

    Attributes:
        value_constants: The C constant that indexes each value.
        resources: The initializers of the `bcsdk_resource` structs.
    """

    def __init__(
        self,
        graph: Sequence[Stage],
        context: BuildContext,
        get_plan: PlanSource,
        int16_networks: Sequence[Stage],
        constants: Constants,
        weights: WeightsBuilder,
    ) -> None:
        self._graph = graph
        self._context = context
        self._get_plan = get_plan
        self._int16_networks = int16_networks
        self._constants = constants
        self._weights = weights
        self.resources: list[tuple[object, ...]] = []
        self.value_constants = {
            "image": Code("BCSDK_VALUE_IMAGE"),
            "table": Code("BCSDK_VALUE_TABLE"),
        }
        self._output_names = [name for stage in graph for name in stage.outputs]
        self.value_count = 2 + len(self._output_names)
        for index, name in enumerate(self._output_names, 2):
            self.value_constants[name] = Code(f"VALUE_{index}_{to_identifier(name).upper()}")

    def format_value_enum(self) -> str:
        """Return the definition of the constants of the stages' outputs."""
        lines = [
            f"  {self.value_constants[name]} = {index},\n"
            for index, name in enumerate(self._output_names, 2)
        ]
        return f"enum {{\n{''.join(lines)}}};\n"

    def format_function(self) -> str:
        """Return the definition of `run_stages`."""
        statements = []
        for stage in self._graph:
            operator = " || " if stage.accepts_missing else " && "
            has_inputs = operator.join(f"is_present({v})" for v in self._get_values(stage.inputs))
            (output,) = self._get_values([stage.name])
            call = (
                self._format_image_call(stage) if stage.per_case else self._format_row_call(stage)
            )
            statements.append(f"  if (!is_present({output}) && ({has_inputs}))\n    TRY({call});\n")
        return (
            "static bcsdk_error run_stages(const bcsdk_stage_state* state) {\n"
            "  bcsdk_value* const values = state->values;\n"
            f"{''.join(statements)}"
            "  return BCSDK_ERROR_NONE;\n"
            "}\n"
        )

    def _get_values(self, names: Sequence[str]) -> list[Code]:
        return [Code(f"&values[{self.value_constants[name]}]") for name in names]

    def _format_call(
        self,
        stage: Stage,
        function: str,
        *parameters: object,
        input_count: int = 1,
        output_count: int = 1,
    ) -> str:
        """Pass the inputs, `parameters` and the outputs. An `input_count` of 0 passes an array."""
        inputs = self._get_values(stage.inputs)
        _validate_arity(stage, input_count or len(inputs), output_count)
        if not input_count:
            inputs = [format_struct("const bcsdk_value*[]", *inputs)]
        return format_call(function, *inputs, *parameters, *self._get_values(stage.outputs))

    def _format_image_call(self, stage: Stage) -> str:
        def call_opencv(strength: float = 0, size: int = 0) -> str:
            operation = Code(f"BCSDK_OPENCV_{stage.kind.upper()}")
            return call("run_opencv_filter", operation, strength, size)

        call = functools.partial(self._format_call, stage)
        match stage:
            case stages.Resize():
                return call(f"run_{stage.method}_resize", stage.width, stage.height)
            case stages.PillowResize():
                fields = (
                    stage.width,
                    stage.height,
                    stage.shorter_side or 0,
                    stage.method == "bicubic",
                )
                return call("run_pillow_resize", format_struct("bcsdk_antialias_options", *fields))
            case stages.Clahe():
                return call_opencv(stage.clip_limit, stage.grid)
            case stages.Stretch():
                return call_opencv()
            case stages.Gaussian():
                return call_opencv(stage.sigma)
            case stages.Median():
                return call_opencv(size=stage.radius)
            case stages.Morphology():
                operation = Code(f"BCSDK_{stage.operation.upper()}")
                return call("run_morphology", operation, stage.radius, stage.footprint == "disk")
            case stages.TissueMask():
                options = format_struct(
                    "bcsdk_tissue_options",
                    stage.background_level,
                    stage.radius,
                    stage.min_tissue_fraction,
                )
                return call("run_tissue_mask", options, stage.whiten, output_count=2)
            case stages.Macenko():
                reference = format_struct(
                    "bcsdk_stains", (stage.hematoxylin, stage.eosin), stage.max_concentrations
                )
                return call("run_macenko", reference, stage.min_stained_fraction, input_count=2)
            case stages.TileGrid():
                return call("run_tile_grid", stage.size, stage.max_tiles_per_side)
            case stages.Tiles():
                return call("run_tiles", stage.min_tissue_fraction, input_count=3)
            case stages.BreastCrop():
                return call("run_breast_crop", stage.opening)
            case stages.LbpHistogram():
                pattern = stage.points, Code(f"BCSDK_LBP_{stage.method.upper()}")
                radii = self._constants.add_array("double", "radii", stage.radii), len(stage.radii)
                return call("run_lbp_histogram", *pattern, *radii, stage.cells, stage.bin_count)
            case stages.ColorStatistics():
                return call("run_color_statistics")
            case stages.SizeOutlier():
                return call("run_size_outlier", float(stage.min_side), float(stage.max_side))
            case stages.StainOutlier():
                return call("run_stain_outlier", stage.limit)
        raise NotImplementedError(stage.kind)

    def _format_row_call(self, stage: Stage) -> str:
        call = functools.partial(self._format_call, stage)
        match stage:
            case stages.Network():
                return self._format_network_call(stage)
            case stages.TreeEnsemble():
                forest = self._add_resource("forest", self._context.read_file(stage.file))
                return call("run_forest", forest)
            case stages.HistologyOutlier():
                matrices = map(self._add_matrices, stage.read_model(self._context))
                model = format_struct("bcsdk_histology_model", *matrices)
                return call("run_histology_outlier", model, input_count=2)
            case stages.FeatureOutlier():
                fields = self._add_matrices(stage.read_parameters(self._context))
                return call("run_feature_outlier", format_struct("bcsdk_matrices", *fields))
            case stages.Select():
                columns = self._constants.add_array("size_t", "columns", stage.columns)
                return call("run_select", columns, len(stage.columns))
            case stages.Join():
                return call("run_join", len(stage.inputs), input_count=0)
            case stages.Recode():
                missing_value = math.nan if stage.missing is None else stage.missing
                return call(
                    "run_recode", self._add_categories(stage), len(stage.categories), missing_value
                )
            case stages.Fuse():
                return call("run_fuse", self._format_fusion(stage), stage.floor, input_count=0)
            case stages.Sinkhorn():
                *transport, image_prior, risk_prior = stage.get_kernel_parameters()
                fusion = format_struct(
                    "bcsdk_risk_fusion", tuple(transport), image_prior, risk_prior
                )
                return call("run_sinkhorn", fusion, input_count=2)
        raise NotImplementedError(stage.kind)

    def _format_network_call(self, stage: stages.Network) -> str:
        _validate_arity(stage, 1, len(stage.outputs))
        session = self._add_resource("network", self._get_plan(stage.file, False))
        if stage in self._int16_networks:
            int16_session = self._add_resource("network", self._get_plan(stage.file, True))
            is_rechecked = f"state->recheck_count > {self._int16_networks.index(stage)}"
            session = Code(f"{is_rechecked} ? {session} : {int16_session}")
        outputs = format_struct("bcsdk_value*[]", *self._get_values(stage.outputs))
        inputs = self._get_values(stage.inputs)
        return format_call("run_network", *inputs, session, outputs, len(stage.outputs))

    def _format_fusion(self, stage: stages.Fuse) -> Code:
        f1 = stage.f1 or ()
        weights = stage.weights or ()
        member_count = len(stage.inputs)
        # The kernel trusts the lengths of these arrays, and Python checks them only when it runs.
        if (len(f1) or len(weights) or member_count) != member_count:
            raise BundleError(f"stage {stage.name} must have parameters for {member_count} members")
        return format_struct(
            "bcsdk_fusion",
            Code(f"BCSDK_RULE_{to_identifier(stage.rule).upper()}"),
            member_count,
            len(f1[0] if f1 else stage.bias or ()),
            self._constants.add_array("double", "weights", weights),
            self._constants.add_array("double", "bias", stage.bias or ()),
            self._constants.add_array("double", "f1", (score for row in f1 for score in row)),
        )

    def _add_categories(self, stage: stages.Recode) -> Code:
        add_array = self._constants.add_array
        categories = [
            (
                column,
                add_array("double", "values", values),
                add_array("double", "codes", codes),
                len(values),
            )
            for column, values, codes in stage.create_lookups()
        ]
        return add_array("bcsdk_categories", "categories", categories)

    def _add_resource(self, kind: str, data: Block) -> Code:
        offset = self._weights.add_block(data)
        self.resources.append((offset, len(data), Code(f"load_{kind}"), Code(f"free_{kind}")))
        return Code(f"state->resources[{len(self.resources) - 1}]")

    def _add_matrices(self, matrices: Array) -> tuple[object, ...]:
        offset = self._weights.add_block(matrices.astype(np.dtype("<f4")).tobytes())
        values = Code(f"(const float*)(state->weights + {offset})")
        return values, math.prod(matrices.shape[:-2]), *matrices.shape[-2:]


def _validate_arity(stage: Stage, input_count: int, output_count: int) -> None:
    if (len(stage.inputs), len(stage.outputs)) != (input_count, output_count):
        raise BundleError(
            f"stage {stage.name} cannot be compiled: its numbers of inputs and outputs must be "
            f"{input_count} and {output_count}; got {len(stage.inputs)} and {len(stage.outputs)}"
        )
