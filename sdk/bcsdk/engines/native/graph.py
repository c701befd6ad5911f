"""The compiler's graph: a dozen kinds of nodes, each of which is also its one output value.

Shapes are in ONNX's order, and their first axis is the case. No node mixes cases.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bcsdk.engines.native.plan import IDENTITY, Activation, Operation, Window
from bcsdk.types import Array

type Shape = tuple[int, ...]
type Value = Node | Array  # an array is a constant

POINTWISE = (Window(), Window())


@dataclass(eq=False, kw_only=True, repr=False)
class Node:
    """A value that depends on the graph's input. `operands` are named as the fields of a layer."""

    shape: Shape
    operands: dict[str, Value] = field(default_factory=dict)
    dtype: type = np.float32  # in the ONNX graph; the executor stores every value as float32

    @property
    def source(self) -> Node:
        """The main operand."""
        source = self.operands["input"]
        if not isinstance(source, Node):
            raise TypeError("the first input must not be a constant")
        return source

    @property
    def case_size(self) -> int:
        """The number of values in one case."""
        return math.prod(self.shape[1:])

    def list_dependencies(self) -> list[Node]:
        """List the operands that are not constants."""
        return [operand for operand in self.operands.values() if isinstance(operand, Node)]


class Input(Node):
    """The graph's input."""


class Reshape(Node):
    """The same values in row-major order, in another shape."""


class Broadcast(Node):
    """The source, with axes of size 1 repeated."""


class SideOutput(Node):
    """The source's second result: a `TopK`'s indices, or a depthwise convolution's row means."""


@dataclass(eq=False, kw_only=True, repr=False)
class Transpose(Node):
    """The source, with its axes permuted."""

    permutation: Shape


@dataclass(eq=False, kw_only=True, repr=False)
class Slice(Node):
    """The source's `indices` along `axis`."""

    axis: int
    indices: range


@dataclass(eq=False, kw_only=True, repr=False)
class Concat(Node):
    """All operands in order, along `axis`. A constant is broadcast on the case axis."""

    axis: int


@dataclass(eq=False, kw_only=True, repr=False)
class Gather(Node):
    """The entries of `input` along `axis` whose indices are `second`."""

    axis: int


@dataclass(eq=False, kw_only=True, repr=False)
class Map(Node):
    """An elementwise operation with broadcasting. An affine one is `input * second + shift`."""

    operation: Operation
    activation: Activation = IDENTITY


@dataclass(eq=False, kw_only=True, repr=False)
class Reduce(Node):
    """A reduction that leaves `axis` with size 1."""

    operation: Operation
    axis: int


@dataclass(eq=False, kw_only=True, repr=False)
class TopK(Node):
    """The greatest or the least values along the last axis, in order."""

    operation: Operation


@dataclass(eq=False, kw_only=True, repr=False)
class WindowNode(Node):
    """A sliding window over an image, or over a row as an image of one pixel.

    With the operands `scale` and `shift`, it reads `max(input * scale + shift, input_minimum)`.
    """

    windows: tuple[Window, Window] = POINTWISE
    input_minimum: float = -math.inf


@dataclass(eq=False, kw_only=True, repr=False)
class Pool(WindowNode):
    """The maximum or the mean of each window, padding excluded."""

    operation: Operation


@dataclass(eq=False, kw_only=True, repr=False)
class Convolution(WindowNode):
    """`activation(weights * input + bias + second)`, with weights in ONNX's layout.

    A depthwise convolution may have a `producer`, which it first applies to its source.
    """

    weights: Array
    bias: Array
    group_count: int = 1
    activation: Activation = IDENTITY
    producer: Convolution | None = None

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads only its own input channel."""
        return self.group_count == len(self.weights) > 1 == self.weights.shape[1]

    @property
    def is_linear(self) -> bool:
        """Whether nothing follows the bias."""
        return self.activation == IDENTITY and "second" not in self.operands


class Graph(NamedTuple):
    """Nodes in the order of execution, with the input first."""

    nodes: list[Node]
    outputs: list[Node]


type IsExclusive = Callable[[Value], bool]
type Rule = Callable[[Node, IsExclusive], Node | None]


def create_graph(nodes: list[Node], outputs: list[Node]) -> Graph:
    """Return the graph of the input `nodes[0]` and all that `outputs` need, in `nodes`' order."""
    ordered: dict[Node, None] = {}
    for node in nodes:
        ordered.update(dict.fromkeys(_list_missing_nodes(node, ordered)))
    needed = {nodes[0], *outputs}
    for node in reversed(ordered):
        if node in needed:
            needed.update(node.list_dependencies())
    return Graph([node for node in ordered if node in needed], outputs)


def rewrite_graph(graph: Graph, rule: Rule) -> Graph:
    """Replace each node for which `rule` returns a new one, from the input on.

    A rule may merge a node with an operand that is exclusive, which means used nowhere else.
    """
    use_counts = Counter(operand for node in graph.nodes for operand in node.list_dependencies())
    use_counts.update(graph.outputs)
    replacements: dict[Node, Node] = {}

    def is_exclusive(value: Value) -> bool:
        return isinstance(value, Node) and use_counts[value] == 1

    for node in graph.nodes:
        node.operands = {
            name: replacements[operand] if isinstance(operand, Node) else operand
            for name, operand in node.operands.items()
        }
        replacements[node] = rule(node, is_exclusive) or node
        use_counts[replacements[node]] = use_counts[node]
    return create_graph(list(replacements.values()), [replacements[node] for node in graph.outputs])


def _list_missing_nodes(node: Node, known: dict[Node, None]) -> Iterator[Node]:
    if node not in known:
        for operand in node.list_dependencies():
            yield from _list_missing_nodes(operand, known)
        yield node
