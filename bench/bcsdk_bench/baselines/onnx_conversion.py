"""Conversion of trained models to ONNX, with each library's customary converter."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxmltools
import skl2onnx
from onnx import helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from bcsdk_bench.baselines.backend import Array, StageSpec

_OPSETS = {"": 15, "ai.onnx.ml": 1}


def convert_classifier(model: Any, library: str | None) -> onnx.ModelProto:
    """Return a graph from float32 `rows` to `label` and `probabilities`, without a slow ZipMap."""
    shape = [None, model.n_features_in_]
    inputs = [("rows", onnxmltools.convert.common.data_types.FloatTensorType(shape))]
    graph: onnx.ModelProto
    if library == "LightGBM":
        graph = onnxmltools.convert_lightgbm(model, initial_types=inputs, zipmap=False)
    elif library == "XGBoost":
        graph = onnxmltools.convert_xgboost(model, initial_types=inputs)
    else:
        inputs = [("rows", skl2onnx.common.data_types.FloatTensorType(shape))]
        # skl2onnx reads SVM attributes that scikit-learn has deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            graph = skl2onnx.convert_sklearn(
                model, initial_types=inputs, options={"zipmap": False}, target_opset=_OPSETS
            )
    return graph


def build_wdbc_graph(
    transformer: Any, member_graphs: Mapping[str, onnx.ModelProto], fusion_stage: StageSpec
) -> bytes:
    """Serialize the `wdbc` pipeline as one graph: hybrid features, members and meta-model."""
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def add_node(op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        input_names = []
        for value in inputs:
            if not isinstance(value, str):
                array = value.astype(np.float32) if value.dtype.kind == "f" else value
                constants.append(numpy_helper.from_array(array, f"constant{len(constants)}"))
            input_names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(op_type, input_names, [f"value{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    scaler = transformer.scaler
    z_scores = add_node("Mul", add_node("Sub", "rows", scaler.mean_), 1 / scaler.scale_)
    hidden = add_node("Relu", add_node("Gemm", z_scores, *transformer.encoder[0]))
    hybrid = add_node("Concat", z_scores, add_node("Gemm", hidden, *transformer.encoder[1]), axis=1)
    features = add_node("Gather", hybrid, transformer.selected, axis=1)
    for name, member_graph in member_graphs.items():
        subgraph = onnx.compose.add_prefix_graph(member_graph.graph, f"{name}/")
        nodes += [helper.make_node("Identity", [features], [f"{name}/rows"]), *subgraph.node]
        constants += subgraph.initializer
    stacked = add_node("Concat", *(f"{name}/probabilities" for name in fusion_stage.inputs), axis=1)
    log_probabilities = add_node("Log", add_node("Max", stacked, np.array(fusion_stage.floor)))
    weights = np.kron(np.array(fusion_stage.weights)[:, None], np.eye(2))
    logits = add_node("Gemm", log_probabilities, weights, np.array(fusion_stage.bias))
    graph_input, graph_output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, width])
        for name, width in (("rows", transformer.n_features_in_), (add_node("Softmax", logits), 2))
    )
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    graph = helper.make_graph(nodes, "wdbc", [graph_input], [graph_output], constants)
    model = onnx_ir.from_proto(helper.make_model(graph, opset_imports=opsets, ir_version=8))
    RemoveUnusedNodesPass()(model)  # removes each member's label output
    return bytes(onnx_ir.to_proto(model).SerializeToString())
