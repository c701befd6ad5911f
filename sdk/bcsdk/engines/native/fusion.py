"""Rules that merge nodes, so that fewer passes over memory remain. Each matches one pattern."""

import math
from dataclasses import replace

import numpy as np

from bcsdk.engines.native.graph import (
    POINTWISE,
    Convolution,
    Graph,
    IsExclusive,
    Map,
    Node,
    Pool,
    Reduce,
    SideOutput,
    Value,
    WindowNode,
    rewrite_graph,
)
from bcsdk.engines.native.plan import IDENTITY, Activation, Function, Operation
from bcsdk.types import Array

# Merging (x - mean) * scale into x * scale + shift loses about 1e-7 of the shift to cancellation.
_MAX_MERGED_SHIFT = 64
_MAX_SPLIT_CHANNELS = 8
_HARD_SIGMOID = (np.float32(1 / 6), np.float32(0.5))


def fuse_nodes(graph: Graph) -> Graph:
    """Apply every rule, in an order in which each prepares the next."""
    for rule in (
        split_single_filter,
        recognize_swish,
        merge_affine_maps,
        fold_output_affine,
        fuse_residual,
        fuse_activation,
        pool_before_convolution,
        fuse_input_transform,
        fuse_producer,
        fuse_row_means,
    ):
        graph = rewrite_graph(graph, rule)
    return graph


def split_single_filter(node: Node, _: IsExclusive) -> Node | None:
    """One wide filter on a few channels, as in spatial attention, would fill one lane of a vector.

    A depthwise convolution fills one for each channel, and their sum is the same.
    """
    if not (isinstance(node, Convolution) and len(node.weights) == 1 and node.windows != POINTWISE):
        return None
    channel_count = node.weights.shape[1]
    if not 1 < channel_count <= _MAX_SPLIT_CHANNELS:
        return None
    depthwise = replace(
        node,
        shape=(node.shape[0], channel_count, *node.shape[2:]),
        weights=node.weights.swapaxes(0, 1),
        bias=np.pad(node.bias, (0, channel_count - 1)),
        group_count=channel_count,
    )
    return Reduce(shape=node.shape, operands={"input": depthwise}, operation=Operation.ADD, axis=1)


def recognize_swish(node: Node, _: IsExclusive) -> Node | None:
    """`x * sigmoid(x)` is SiLU, and `x * hard_sigmoid(x)` is hard swish."""
    for value, gate in _list_operand_orders(node, Operation.MULTIPLY):
        if not (isinstance(gate, Map) and gate.operands["input"] is value):
            continue
        if gate.operation == Operation.SIGMOID:
            function = Function.SILU
        elif _is_hard_sigmoid(gate):
            function = Function.HARD_SWISH
        else:
            continue
        return Map(
            shape=node.shape,
            operands={"input": value},
            operation=Operation.COPY,
            activation=Activation(function),
        )
    return None


def merge_affine_maps(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """Two affine maps in a row are one."""
    if not ((outer := _get_affine(node)) and is_exclusive(first := node.source)):
        return None
    if not ((inner := _get_affine(first)) and _is_unactivated(first)):
        return None
    if np.broadcast(*inner, *outer).size > max(array.size for array in (*inner, *outer)):
        return None  # broadcasting them together could exhaust memory
    shift = inner[1] * outer[0] + outer[1]
    if not np.all(np.abs(shift) <= _MAX_MERGED_SHIFT):
        return None
    operands = {"input": first.source, "second": inner[0] * outer[0], "shift": shift}
    return replace(node, operands=operands)


def fold_output_affine(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """A scale and shift of each channel, such as batch normalization, goes into the weights."""
    if not (isinstance(node, Map) and (affine := _get_channel_affine(node))):
        return None
    source = node.source
    if not (isinstance(source, Convolution) and source.is_linear and is_exclusive(source)):
        return None
    scale, shift = affine
    weights = source.weights * scale[:, None, None, None]
    bias = source.bias * scale + shift
    return replace(source, weights=weights, bias=bias, activation=node.activation)


def fuse_residual(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """A convolution adds a tensor to its result."""
    for source, residual in _list_operand_orders(node, Operation.ADD):
        if (
            isinstance(source, Convolution)
            and source.is_linear
            and not source.is_depthwise
            and is_exclusive(source)
            and source.shape == residual.shape
        ):
            return replace(source, operands=source.operands | {"second": residual})
    return None


def fuse_activation(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """A convolution or a map applies the activation that follows it."""
    if not (isinstance(node, Map) and node.operation == Operation.COPY):
        return None
    source = node.source
    if isinstance(source, Convolution | Map) and _is_unactivated(source) and is_exclusive(source):
        return replace(source, activation=node.activation)
    return None


def pool_before_convolution(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """Averaging commutes with a linear pointwise convolution, which then has fewer pixels."""
    if not (isinstance(node, Pool) and node.operation == Operation.MEAN):
        return None
    source = node.source
    if not (_is_pointwise(source) and is_exclusive(source)):
        return None
    if not (isinstance(source, Convolution) and source.is_linear):
        return None
    shape = (*source.source.shape[:2], *node.shape[2:])
    pool = replace(node, shape=shape, operands=dict(source.operands))
    return replace(source, shape=node.shape, operands={"input": pool})


def fuse_input_transform(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """A pointwise convolution or a pool normalizes or gates its input as it reads it."""
    if not (isinstance(node, WindowNode) and (isinstance(node, Pool) or _is_pointwise(node))):
        return None
    source = node.source
    if not (isinstance(source, Map) and is_exclusive(source)):
        return None
    function, minimum, maximum = source.activation
    affine = _get_channel_affine(source)
    if affine and function in (Function.IDENTITY, Function.CLIP) and maximum == math.inf:
        scale, shift = affine
        operands: dict[str, Value] = {"input": source.source, "scale": scale, "shift": shift}
        return replace(node, operands=node.operands | operands, input_minimum=minimum)
    for image, gate in _list_operand_orders(source, Operation.MULTIPLY):
        if image.shape == source.shape and gate.shape == (*source.shape[:2], 1, 1):
            return replace(node, operands=node.operands | {"input": image, "scale": gate})
    return None


def fuse_producer(node: Node, is_exclusive: IsExclusive) -> Node | None:
    """A depthwise convolution computes the convolution before it, a row at a time."""
    if not (isinstance(node, Convolution) and node.is_depthwise):
        return None
    source = node.source
    if not (isinstance(source, Convolution) and is_exclusive(source)):
        return None
    has_few_taps = source.windows == POINTWISE or source.weights.shape[1] <= 4
    if source.group_count == 1 and len(source.operands) == 1 and has_few_taps:
        return replace(node, operands=dict(source.operands), producer=source)
    return None


def fuse_row_means(node: Node, _: IsExclusive) -> Node | None:
    """A depthwise convolution also writes the mean of each row, for squeeze and excitation."""
    if not (isinstance(node, Reduce) and (node.operation, node.axis) == (Operation.MEAN, 3)):
        return None
    if isinstance(node.source, Convolution) and node.source.is_depthwise:
        return SideOutput(shape=node.shape, operands=node.operands)
    return None


def _list_operand_orders(node: Node, operation: Operation) -> list[tuple[Node, Node]]:
    """List both orders of the operands, if `node` is `operation` of two nodes and nothing else."""
    if not (isinstance(node, Map) and node.operation == operation and _is_unactivated(node)):
        return []
    operands = node.list_dependencies()
    return [(operands[0], operands[1]), (operands[1], operands[0])] if len(operands) == 2 else []


def _is_unactivated(node: Node) -> bool:
    return isinstance(node, Convolution | Map) and node.activation == IDENTITY


def _is_pointwise(node: Value) -> bool:
    return (
        isinstance(node, Convolution)
        and node.windows == POINTWISE
        and node.shape[2:] == node.source.shape[2:]
        and not node.is_depthwise
    )


def _is_hard_sigmoid(node: Map) -> bool:
    affine = _get_affine(node)
    return (
        affine is not None
        and node.shape == node.source.shape
        and node.activation == Activation(Function.CLIP, 0, 1)
        and all(np.allclose(a, b, 1e-6, 0) for a, b in zip(affine, _HARD_SIGMOID, strict=True))
    )


def _get_affine(node: Node) -> tuple[Array, Array] | None:
    """Return the constant scale and shift of an affine map."""
    if isinstance(node, Map) and node.operation == Operation.AFFINE:
        return np.asarray(node.operands["second"]), np.asarray(node.operands["shift"])
    return None


def _get_channel_affine(node: Node) -> tuple[Array, Array] | None:
    """Return the scale and shift as vectors, if they vary only by channel."""
    affine = _get_affine(node)
    if not affine or len(node.shape) < 2 or node.shape != node.source.shape:
        return None
    if any(array.size != array.shape[1] for array in affine):
        return None
    scale, shift = (np.broadcast_to(array.ravel(), node.shape[1]) for array in affine)
    return scale, shift
