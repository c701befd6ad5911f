"""Read an ONNX file or a `torch.export` program as an ONNX graph and a reference function."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime
from onnx_ir.passes import Sequential, common

from bcsdk.errors import UsageError
from bcsdk.types import Array
from bcsdk_export.converters.onnx_cleanup import OPSET, clean_onnx_graph
from bcsdk_export.importers.graph_precision import convert_to_float32
from bcsdk_export.importers.spec import SpecError

_INPUT_DTYPES = (np.float16, np.float32, np.float64, np.uint8)
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")


@dataclass(frozen=True)
class SourceGraph:
    """A model with one input and one output, the class scores."""

    model: onnx.ModelProto
    predict: Callable[[Array], Array]  # runs the unmodified model in its own library
    predict_labels: Callable[[Array], Array] | None = None  # the model's own label output
    class_labels: tuple[str, ...] = ()  # the label of each score, if the graph lists them
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def input_dtype(self) -> np.dtype[Any]:
        """The dtype of the input."""
        return onnx.helper.tensor_dtype_to_np_dtype(
            self.model.graph.input[0].type.tensor_type.elem_type
        )

    @property
    def input_shape(self) -> list[int]:
        """The shape of the input, with 0 for a dynamic dimension."""
        dimensions = self.model.graph.input[0].type.tensor_type.shape.dim
        return [max(dimension.dim_value, 0) for dimension in dimensions]

    def compute_scores(self, batch: Array) -> Array:
        """Return scores of shape (case count, score count)."""
        return self._run_chunks(self.predict, batch).astype(np.float64)

    def compute_label_indices(self, batch: Array) -> Array | None:
        """Return the index of the score that the model's own label names, if it has one."""
        if self.predict_labels is None:
            return None
        try:
            (labels,) = self._run_chunks(self.predict_labels, batch).T.tolist()
            if self.class_labels:
                return np.array([self.class_labels.index(str(label)) for label in labels])
            return np.array(labels, int)
        except ValueError:  # the output is not one known label per case
            return None

    def add_input_axis(self, axis: int) -> SourceGraph:
        """Return the model with an input that has another axis, of length 1."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        name = graph.input[0].name
        graph.input[0].name = "bcsdk/expanded"
        dimensions = graph.input[0].type.tensor_type.shape.dim
        dimensions.insert(axis, onnx.TensorShapeProto.Dimension(dim_value=1))
        # Unlike Squeeze, Gather has the same signature in every opset.
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "bcsdk/zero"))
        inputs = [graph.input[0].name, "bcsdk/zero"]
        graph.node.insert(0, onnx.helper.make_node("Gather", inputs, [name], axis=axis))
        predict_labels = self.predict_labels
        return replace(
            self,
            model=model,
            predict=lambda batch: self.predict(batch.squeeze(axis)),
            predict_labels=predict_labels and (lambda batch: predict_labels(batch.squeeze(axis))),
        )

    def _run_chunks(self, predict: Callable[[Array], Array], batch: Array) -> Array:
        """Run chunks of the model's batch size, and return one row of outputs per case."""
        batch_size = self.input_shape[0] or len(batch)
        inputs = batch.astype(self.input_dtype)
        chunks = (
            np.resize(inputs[start : start + batch_size], (batch_size, *inputs.shape[1:]))
            for start in range(0, len(inputs), batch_size)
        )
        outputs = [np.reshape(predict(chunk), (batch_size, -1)) for chunk in chunks]
        return np.concatenate(outputs)[: len(inputs)]


def read_onnx(path: str, output_name: str | None) -> SourceGraph:
    """Read an ONNX file. The reference is ONNX Runtime with optimizations disabled."""
    try:
        model = onnx.load(path, "protobuf")
        session = _open_session(path)
    except Exception as error:  # these libraries' exceptions have no other common base
        raise UsageError(
            "expected a LightGBM or XGBoost model file, an ONNX file or a torch.export program; "
            f"it cannot be read as ONNX ({error})"
        ) from None
    class_labels = _find_class_labels(model.graph)
    _remove_zip_maps(model.graph)

    def predict_output(batch: Array, output_index: int) -> Array:
        output = session.run(None, {session.get_inputs()[0].name: batch})[output_index]
        if isinstance(output, list):
            output = [
                [row[key] for key in sorted(row, key=lambda key: class_labels.index(str(key)))]
                for row in output
            ]
        return np.array(output)

    source = _create_source_graph(onnx_ir.from_proto(model), output_name, predict_output)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return replace(source, class_labels=class_labels, metadata=metadata)


def read_torch_program(path: str, output_name: str | None) -> SourceGraph:
    """Read a `torch.export` program and convert it to ONNX. The reference is PyTorch."""
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
        try:
            program = torch.export.load(file)
        except Exception:
            raise UsageError(
                f"PyTorch {torch.__version__} cannot load it as a program; write it with "
                "torch.export.save, not torch.save or torch.jit.save"
            ) from None
        if any(map(_is_training_node, program.graph.nodes)):
            raise UsageError("the program is in training mode; call eval() before torch.export")
        try:
            converted = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise UsageError(f"PyTorch cannot convert the program to ONNX: {cause}") from None
        assert converted is not None
        module = program.module()
    pytree = torch.utils._pytree

    def predict_output(batch: Array, output_index: int) -> Array:
        args, kwargs = pytree.tree_unflatten([torch.tensor(batch)], program.call_spec.in_spec)
        with torch.no_grad():
            return np.asarray(pytree.tree_leaves(module(*args, **kwargs))[output_index].numpy())

    return _create_source_graph(converted.model, output_name, predict_output)


def _open_session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _is_training_node(node: Any) -> bool:
    """Return whether `node` is an active dropout, or a batch norm that updates its statistics.

    A batch norm without running statistics has `training` set in both modes. Weight
    standardization is written that way.
    """
    operator = str(node.target)
    if operator.startswith(("aten.dropout", "aten.feature_dropout")):
        return all(node.args[1:3])
    return operator.startswith("aten.batch_norm") and node.args[3] is not None and node.args[5]


def _create_source_graph(
    model: onnx_ir.Model, output_name: str | None, predict_output: Callable[[Array, int], Array]
) -> SourceGraph:
    """Prune `model` to its score output. `predict_output` computes an output by original index."""
    graph = model.graph
    score_index = _find_score_output(graph.outputs, output_name)
    label_indices = [
        index
        for index, value in enumerate(graph.outputs)
        if value.dtype is not None and not value.dtype.is_floating_point()
    ]
    graph.outputs[:] = [graph.outputs[score_index]]
    Sequential(
        common.RemoveInitializersFromInputsPass(),
        common.InlinePass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.IdentityEliminationPass(),
    )(model)
    inputs = [(value.name, value.dtype.numpy() if value.dtype else None) for value in graph.inputs]
    if len(inputs) != 1 or inputs[0][1] not in _INPUT_DTYPES:
        raise UsageError(
            "the model must have one input, of float16, float32, float64 or uint8; got "
            + ", ".join(f"{name} ({dtype})" for name, dtype in inputs)
        )
    input_name, input_dtype = inputs[0]
    has_float16 = convert_to_float32(model)
    data = clean_onnx_graph(model)
    source = SourceGraph(onnx.load_from_string(data), lambda x: predict_output(x, score_index))
    if has_float16:  # whose rounding errors exceed the tolerance, and differ between engines
        session = _open_session(data)
        source = replace(source, predict=lambda x: session.run(None, {input_name: x})[0])
    if len(label_indices) == 1:
        source = replace(
            source, predict_labels=lambda x: predict_output(x.astype(input_dtype), *label_indices)
        )
    return source


def _find_class_labels(graph: onnx.GraphProto) -> tuple[str, ...]:
    """Return the labels that the last ZipMap, classifier or lookup of an argmax lists."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for node in reversed(graph.node):
        labels = [
            label
            for attribute in node.attribute
            if attribute.name in _LABEL_ATTRIBUTES
            for label in onnx.helper.get_attribute_value(attribute)
        ]
        if (
            node.op_type in ("ArrayFeatureExtractor", "Gather")
            and node.input[0] in constants
            and producers.get(node.input[1]) == "ArgMax"
        ):
            labels = onnx.numpy_helper.to_array(constants[node.input[0]]).ravel().tolist()
        if labels:
            return tuple(
                label.decode(errors="replace") if isinstance(label, bytes) else str(label)
                for label in labels
            )
    return ()


def _remove_zip_maps(graph: onnx.GraphProto) -> None:
    """Replace the ZipMap nodes with which skl2onnx turns each row of probabilities into a map."""
    zip_maps = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    for output in graph.output:
        if node := zip_maps.get(output.name):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))


def _find_score_output(outputs: Sequence[onnx_ir.Value], output_name: str | None) -> int:
    float_outputs = {
        value.name: index
        for index, value in enumerate(outputs)
        if value.dtype is None or value.dtype.is_floating_point()
    }
    if not float_outputs:
        raise UsageError("the model outputs labels but no scores; export it with its probabilities")
    if output_name is None and len(float_outputs) == 1:
        return float_outputs.popitem()[1]
    if output_name not in float_outputs:
        raise SpecError(
            "output_name",
            f"is {output_name}, which is not a float output" if output_name else "is missing",
            f"select the class scores from {', '.join(map(str, float_outputs))}",
        )
    return float_outputs[output_name]
