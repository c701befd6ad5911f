"""Converts scikit-learn models other than trees to matrix products in ONNX.

skl2onnx would use the ai.onnx.ml operators, which OpenVINO lacks and which ONNX Runtime runs row
by row. Each converter assumes the estimator parameters that the recipes use; the parity check
rejects any others. To support another estimator, register a function with `convert_to_onnx`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

from bcsdk.types import Array
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder

_MIN_NEIGHBOR_WEIGHT = 1e-6  # gives equal weights when all neighbors are equidistant


def compute_tapered_weights(distances: Array) -> Array:
    """Return `KNeighborsClassifier` weights that fall linearly to zero at the last neighbor.

    With uniform weights the prediction is discontinuous where two points are equidistant, and
    rounding breaks the tie. These weights are continuous, so each engine agrees with scikit-learn.
    """
    return np.asarray(distances[:, -1:] - distances + _MIN_NEIGHBOR_WEIGHT)


def has_training_points(model: Any) -> bool:
    """Return whether the converted `model` contains training rows."""
    return isinstance(model, KNeighborsClassifier | CalibratedClassifierCV)


def convert_estimators(classifiers: Sequence[Any], transformer: Any, input_dtype: type) -> bytes:
    """Return a graph that outputs the transformed rows, if any, and then each prediction."""
    first = classifiers[0] if transformer is None else transformer
    graph = OnnxGraphBuilder(first.n_features_in_, input_dtype)
    rows = graph.input_name
    outputs = [] if transformer is None else [rows := convert_to_onnx(transformer, graph, rows)]
    return graph.serialize(outputs + [convert_to_onnx(model, graph, rows) for model in classifiers])


@functools.singledispatch
def convert_to_onnx(model: Any, graph: OnnxGraphBuilder, rows: str) -> str:
    """Add the `predict_proba` or `transform` of `model` to `graph`; return the output's name."""
    raise NotImplementedError(f"no ONNX converter is registered for {type(model).__name__}")


@convert_to_onnx.register
def _convert_mlp(model: MLPClassifier, graph: OnnxGraphBuilder, rows: str) -> str:
    for weights, bias in zip(model.coefs_[:-1], model.intercepts_[:-1], strict=True):
        rows = graph.add_node("Relu", graph.add_affine(rows, weights, bias))
    return add_softmax_layer(graph, rows, model.coefs_[-1], model.intercepts_[-1])


@convert_to_onnx.register
def _convert_svm(model: CalibratedClassifierCV, graph: OnnxGraphBuilder, rows: str) -> str:
    """Convert an RBF SVM with Platt scaling."""
    (calibrated,) = model.calibrated_classifiers_
    svm = calibrated.estimator
    (platt,) = calibrated.calibrators
    kernel = _add_rbf_kernel(graph, rows, svm.support_vectors_, svm._gamma)
    bias = -platt.a_ * svm.intercept_ - platt.b_
    return add_softmax_layer(graph, kernel, -platt.a_ * svm.dual_coef_.T, bias)


@convert_to_onnx.register
def _convert_naive_bayes(model: GaussianNB, graph: OnnxGraphBuilder, rows: str) -> str:
    scales = 1 / np.sqrt(2 * model.var_)
    offsets = np.log(model.class_prior_) + np.log(scales).sum(axis=1)
    squares = _add_squared_distances(graph, rows, model.theta_, scales)
    return graph.add_node("Softmax", graph.add_node("Sub", offsets, squares))


@convert_to_onnx.register
def _convert_knn(model: KNeighborsClassifier, graph: OnnxGraphBuilder, rows: str) -> str:
    """Convert a classifier whose `weights` is `compute_tapered_weights`."""
    squares = _add_squared_distances(graph, rows, model._fit_X.astype(float))
    nearest, indices = graph.add_multi_output_node(
        "TopK", 2, squares, [model.n_neighbors], largest=0, sorted=0
    )
    votes = graph.add_node("Gather", np.eye(len(model.classes_))[model._y], indices)
    distances = graph.add_node("Sqrt", nearest)
    weights = graph.add_node("Sub", graph.add_node("ReduceMax", distances, [1]), distances)
    weights = graph.add_node("Unsqueeze", graph.add_node("Add", weights, _MIN_NEIGHBOR_WEIGHT), [1])
    totals = graph.add_node("Flatten", graph.add_node("MatMul", weights, votes))
    return graph.add_node("Div", totals, graph.add_node("ReduceSum", totals, [1]))


def _add_squared_distances(
    graph: OnnxGraphBuilder, rows: str, points: Array, scales: Array | None = None
) -> str:
    """Add a (rows, points) value. Expanding the square would lose precision for close points."""
    differences = graph.add_node("Sub", graph.add_node("Unsqueeze", rows, [2]), points.T)
    if scales is not None:
        differences = graph.add_node("Mul", differences, scales.T)
    squares = graph.add_node("Mul", differences, differences)
    return graph.add_node("ReduceSum", squares, [1], keepdims=0)


def _add_rbf_kernel(graph: OnnxGraphBuilder, rows: str, points: Array, gamma: float) -> str:
    """Add exp(-gamma * |row - point|^2), with the square expanded into two matrix products."""
    squares = graph.add_node("Mul", rows, rows)
    norms = graph.add_affine(squares, np.full((points.shape[1], 1), -gamma), [0.0])
    products = graph.add_affine(rows, 2 * gamma * points.T, -gamma * (points**2).sum(axis=1))
    return graph.add_node("Exp", graph.add_node("Add", products, norms))


def add_softmax_layer(graph: OnnxGraphBuilder, rows: str, weights: Array, bias: Array) -> str:
    """Add a linear layer and a softmax. A single column is the second class's log odds."""
    if weights.shape[1] == 1:
        weights = np.pad(weights, [(0, 0), (1, 0)])
        bias = np.pad(bias, (1, 0))
    return graph.add_node("Softmax", graph.add_affine(rows, weights, bias))
