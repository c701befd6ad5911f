"""Validate an imported network against its spec, and convert it to a bundle member."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import UsageError, log_warning
from bcsdk.runtime.self_test_cases import TOLERANCE
from bcsdk.stages import Network, Stage, StageFunction
from bcsdk.types import Array
from bcsdk_export.converters.members import Member, Names
from bcsdk_export.importers.graph_adapter import InputTransform, OutputTransform, adapt_graph
from bcsdk_export.importers.graph_readers import SourceGraph
from bcsdk_export.importers.spec import (
    ColumnsSection,
    MemberSection,
    PreprocessingSection,
    SpecError,
)

_PROBABILITY_TOLERANCE = 1e-3
# Operators in which skl2onnx stores training rows.
_TRAINING_POINT_OPERATORS = {"SVMClassifier", "SVMRegressor", "CDist", "Scan"}
_PASS_THROUGH_OPERATORS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"}


@dataclass(frozen=True)
class ImportedNetwork(Member):
    """An ONNX graph with its input and output transforms built in."""

    graph: bytes
    source: SourceGraph
    input_transform: InputTransform
    output_transform: OutputTransform
    is_external_graph = True

    @property
    def keeps_training_points(self) -> bool:
        return any(
            node.op_type in _TRAINING_POINT_OPERATORS for node in self.source.model.graph.node
        )

    @property
    def class_count(self) -> int:
        """The number of probabilities per case. A single score yields two."""
        return max(self.output_transform.score_count, 2)

    def create_stage(self, file_stem: str, inputs: Names, outputs: Names) -> Network:
        return Network(inputs=inputs, outputs=outputs, file=f"{file_stem}.onnx")

    def serialize(self) -> bytes:
        return self.graph

    def build_reference(self, stage: Stage) -> StageFunction:
        assert isinstance(stage, Network)
        return stage.wrap_session(lambda batch: [self.predict_proba(batch)], None, "cpu")

    def predict_proba(self, batch: Array) -> Array:
        """Return the source library's probabilities, of shape (case count, class count)."""
        return self.output_transform(self.source.compute_scores(self.input_transform(batch)))


def import_network(
    source: SourceGraph, section: MemberSection, input_transform: InputTransform, batch: Array
) -> ImportedNetwork:
    """Adapt the graph, and verify on the synthetic cases in `batch` that it matches `source`."""
    is_image = bool(input_transform.channel_indices)
    try:
        scores = source.compute_scores(input_transform(batch))
    except Exception as error:  # the libraries' exceptions have no other common base
        raise SpecError(
            "image.size" if is_image else "table.columns",
            f"specifies an input on which the model fails ({error})",
        ) from None
    output_transform = _create_output_transform(source, section.output, scores)
    expected = output_transform(scores)
    alone = output_transform(source.compute_scores(input_transform(batch[:1])))
    if np.abs(alone - expected[:1]).max() > _PROBABILITY_TOLERANCE:
        raise UsageError(
            "a case's scores depend on the other cases of its batch, or are random; export the "
            "model in evaluation mode, with running statistics in each batch norm"
        )
    # On a CPU, images run one at a time, so a fixed batch size of 1 is an acceptable fallback.
    for has_dynamic_batch in (True, False) if is_image and source.input_shape[0] == 1 else (True,):
        model = adapt_graph(source, input_transform, output_transform, has_dynamic_batch)
        case_count = len(batch) if has_dynamic_batch else 1
        if not (problem := _verify_graph(model, batch[:case_count], expected[:case_count])):
            if not has_dynamic_batch:
                log_warning("%s has a fixed batch size of 1, which CUDA cannot use", section.file)
            return ImportedNetwork(
                model.SerializeToString(), source, input_transform, output_transform
            )
    raise UsageError(
        f"on a batch of {case_count}, the graph {problem}; export the model in evaluation mode and "
        "with a dynamic batch size (dynamic_shapes, in PyTorch)"
    )


def create_row_transform(section: ColumnsSection, column_count: int) -> InputTransform:
    """Return the transform that standardizes rows, if the spec has `mean` or `std`."""
    if section.mean is None and section.std is None:
        return InputTransform((column_count,))
    mean, std = _get_mean_and_std(section, "table", column_count, "columns")
    return InputTransform((column_count,), center=mean, scale=1 / std)


def get_input_size(source: SourceGraph, section: PreprocessingSection) -> tuple[int, ...] | None:
    """Return the height and width that the spec or the graph fixes, if either does."""
    shape = source.input_shape
    sides = shape[2:] if _resolve_layout(shape, section.layout) == "nchw" else shape[1:3]
    return section.size or (tuple(sides) if all(sides) else None)


def create_image_transform(source: SourceGraph, section: PreprocessingSection) -> InputTransform:
    """Validate the spec's `image` keys against the graph's input, and return their transform."""
    shape = source.input_shape
    is_channels_first = _resolve_layout(shape, section.layout) == "nchw"
    channel_count, *sides = np.roll(shape[1:], 0 if is_channels_first else 1).tolist()
    size = section.size or tuple(sides)
    if not all(size) or any(
        fixed not in (0, side) for fixed, side in zip(sides, size, strict=True)
    ):
        value = list(section.size) if section.size else "missing"
        raise SpecError("image.size", f"is {value}, and the model takes {_format_shape(shape)}")
    if section.channels is None:
        raise SpecError("image.channels")
    indices = {"rgb": (0, 1, 2), "bgr": (2, 1, 0), "grey": (0,) * (channel_count or 1)}[
        section.channels
    ]
    if channel_count not in (0, len(indices)):
        raise SpecError("image.channels", f"is {section.channels}, but the model takes one channel")
    case_shape = (*size, max(indices) + 1)
    if source.input_dtype != np.uint8:
        center, scale = _compute_normalization(section, len(indices))
        return InputTransform(case_shape, indices, is_channels_first, center, scale)
    if section.mean or section.std or section.range not in (None, (0, 255)):
        raise SpecError(
            "image.range,",
            "mean and std do not apply, because the model takes uint8",
            "remove these keys",
        )
    return InputTransform(case_shape, indices, is_channels_first)


def _verify_graph(model: onnx.ModelProto, batch: Array, expected: Array) -> str | None:
    """Return why the graph is unusable. Otherwise record its output widths, and return None."""
    try:
        session = RuntimeOptions(1, "onnxruntime").open_session(model.SerializeToString())
        outputs = session.run(np.ascontiguousarray(batch, session.input_type))
    except Exception as error:
        return f"fails ({error})"
    if outputs[0].shape != expected.shape or np.abs(outputs[0] - expected).max() > TOLERANCE:
        return "does not match the model's outputs"
    for output_info, output in zip(model.graph.output, outputs, strict=True):
        output_info.type.tensor_type.shape.dim[1].dim_value = output.shape[1]
    return None


def _create_output_transform(
    source: SourceGraph, output_type: str | None, scores: Array
) -> OutputTransform:
    """Validate the spec's `output` against the `scores` that the model produced."""
    if not np.isfinite(scores).all():
        raise UsageError(
            "the model outputs NaN or infinity; check its weights and the spec's scaling"
        )
    may_be_probabilities = bool(np.all(np.abs(scores - 0.5) <= 0.5 + _PROBABILITY_TOLERANCE))
    if scores.shape[1] > 1:
        may_be_probabilities &= np.allclose(scores.sum(axis=1), 1, atol=_PROBABILITY_TOLERANCE)
        must_be_probabilities = may_be_probabilities
    else:
        nodes = [
            node for node in source.model.graph.node if node.op_type not in _PASS_THROUGH_OPERATORS
        ]
        must_be_probabilities = bool(nodes) and nodes[-1].op_type == "Sigmoid"
    example = scores[np.abs(scores - 0.5).max(axis=1).argmax()][:8].round(3).tolist()
    if output_type is None:
        raise SpecError("output", f"is missing, for scores such as {example}")
    if output_type == "logits" and must_be_probabilities:
        raise SpecError(
            "output", f"is logits, and the model gives probabilities, such as {example}"
        )
    if output_type == "probabilities" and not may_be_probabilities:
        raise SpecError("output", f"is probabilities, and the model gives scores such as {example}")
    return OutputTransform(output_type == "logits", scores.shape[1])


def _resolve_layout(shape: Sequence[int], layout: str | None) -> str:
    channel_counts = {"nchw": shape[1], "nhwc": shape[3]}
    candidates = [name for name, count in channel_counts.items() if count in (1, 3)]
    candidates = candidates or [name for name, count in channel_counts.items() if not count]
    if not candidates:
        raise UsageError(
            f"expected images of 1 or 3 channels; the model takes {_format_shape(shape)}"
        )
    if (layout not in candidates) if layout else len(candidates) > 1:
        raise SpecError(
            "image.layout", f"is {layout or 'missing'}, and the model takes {_format_shape(shape)}"
        )
    return layout or candidates[0]


def _compute_normalization(
    section: PreprocessingSection, channel_count: int
) -> tuple[Array, Array]:
    """Fold `range`, `mean` and `std` into one center and scale for 8-bit pixel values."""
    if section.range is None:
        raise SpecError("image.range")
    black, white = section.range
    if not black < white:
        raise SpecError("image.range", "must be increasing")
    mean, std = _get_mean_and_std(section, "image", channel_count, "channels")
    span = white - black
    if section.mean and not (black <= mean.min() and mean.max() <= white):
        raise SpecError("image.range", f"is {[black, white]}, but mean lies outside it")
    # An image's standard deviation is about a quarter of its range. A std of 1 means no scaling.
    if np.any((std != 1) & ((std < span / 100) | (std > span))):
        raise SpecError("image.range", f"is {[black, white]}, but std is for another range")
    return (mean - black) * 255 / span, span / 255 / std


def _get_mean_and_std(
    section: PreprocessingSection | ColumnsSection, section_key: str, count: int, unit: str
) -> tuple[Array, Array]:
    """Broadcast `mean` and `std` to `count` values each. `unit` is "channels" or "columns"."""
    for key, values in (("mean", section.mean), ("std", section.std)):
        if values is not None and len(values) not in (1, count):
            raise SpecError(f"{section_key}.{key}", f"has {len(values)} values for {count} {unit}")
    return np.resize(section.mean or 0.0, count), np.resize(section.std or 1.0, count)


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join(str(size or "any") for size in shape)
