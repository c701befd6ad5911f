"""Seeded random CNNs, made of the blocks that the native engine fuses and of irregular ones."""

import functools
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from support.networks import GraphBuilder, run_reference

_CHANNEL_COUNTS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 49, 64, 65)
_DEEP_CHANNEL_COUNTS = (127, 129, 256, 257, 300, 515)  # around the depths of one and two blocks
_MAX_DEEP_PIXELS = 100


class RandomNetwork(NamedTuple):
    graph: bytes
    batch: np.ndarray
    expected_outputs: list[np.ndarray]  # from ONNX Runtime


class RandomBuilder(GraphBuilder):
    """Each `add_*_block` method takes an image, and returns another."""

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def choose_channel_count(self, value):
        _, height, width = self.get_shape(value)
        is_deep = height * width <= _MAX_DEEP_PIXELS and self.rng.random() < 0.3
        return self.choose(*(_DEEP_CHANNEL_COUNTS if is_deep else _CHANNEL_COUNTS))

    def choose_window(self, value, is_pool=False):
        """Return a window's size, and attributes with which it fits the image."""
        sides = np.array(self.get_shape(value)[1:])
        size = self.choose([3, 3], [5, 5], self.rng.integers(1, 8, 2), self.rng.integers(1, 4, 2))
        size = np.array(size)
        strides = np.array(self.choose([1, 1], [1, 1], [2, 2], self.rng.integers(1, 5, 2)))
        if self.rng.random() < 0.2:
            auto_pad = self.choose("SAME_UPPER", "SAME_LOWER", "VALID")
            size = np.minimum(size, sides) if auto_pad == "VALID" else size
            strides = np.minimum(strides, size)
            return size.tolist(), {"strides": strides.tolist(), "auto_pad": auto_pad}
        dilations = self.rng.integers(1, 4, 2) if not is_pool and self.rng.random() < 0.3 else 1
        pads = self.rng.integers(size + (0 if is_pool else 2), size=(2, 2))
        size = np.minimum(size, (sides + pads.sum(axis=0) - 1) // dilations + 1)
        attributes = {"strides": strides.tolist(), "pads": pads.ravel().tolist()}
        return size.tolist(), attributes | {"dilations": np.resize(dilations, 2).tolist()}

    def add_activation(self, value):
        """ReLU makes the next layer's rows sparse, and the others keep them dense."""
        match self.choose("Relu", "Relu", "HardSwish", "LeakyRelu", "Identity", "Clip", "SiLU"):
            case "Clip":
                return self.add("Clip", value, *self.choose((0.0, 6.0), (-0.5, 1.0)))
            case "SiLU":
                return self.add("Mul", value, self.add("Sigmoid", value))
            case operator:
                return self.add(operator, value)

    def add_convolution_block(self, value):
        input_count = self.get_shape(value)[0]
        group = self.choose(1, self.choose(*(n for n in range(1, 10) if input_count % n == 0)))
        size, attributes = self.choose_window(value)
        channel_count = group * self.choose(*_CHANNEL_COUNTS[: 6 if input_count > 100 else None])
        value = self.add_convolution(value, channel_count, size, group, **attributes)
        return self.add_activation(self.add_batch_norm(value))

    def add_pointwise_block(self, value):
        return self.add_activation(self.add_convolution(value, self.choose_channel_count(value)))

    def add_residual_block(self, value):
        channel_count = self.get_shape(value)[0]
        group = self.choose(*(n for n in (1, 2, 3) if channel_count % n == 0))
        hidden_count = group * self.choose(8, 17, 30)
        hidden = self.add_convolution(value, hidden_count, (3, 3), group, pads=[1] * 4)
        size = self.choose(1, 3)
        hidden = self.add_convolution(
            self.add_activation(hidden), channel_count, (size, size), group, pads=[size // 2] * 4
        )
        return self.add_activation(self.add("Add", *self.choose((value, hidden), (hidden, value))))

    def add_sparse_block(self, value):
        """AVX2 skips the zeros of long rows, if it finds enough of them."""
        value = self.add_convolution(value, self.choose(50, 99, 128, 130, 261))
        value = self.add("Relu", self.add("Sub", value, self.choose(0.0, 0.5, 1.0)))
        size = self.choose(1, 1, 3)
        return self.add_convolution(value, self.choose(33, 64), (size, size), pads=[size // 2] * 4)

    def add_depthwise_block(self, value):
        size, attributes = self.choose_window(value)
        return self.add_activation(self.add_depthwise(value, size, **attributes))

    def add_gate_block(self, value):
        hidden = self.add_convolution(self.add("GlobalAveragePool", value), self.choose(1, 6, 20))
        gate = self.add_convolution(self.add_activation(hidden), self.get_shape(value)[0])
        return self.add("Mul", value, self.add(self.choose("Sigmoid", "HardSigmoid"), gate))

    def add_inverted_block(self, value):
        value = self.add_depthwise_block(self.add_pointwise_block(value))
        return self.add_pointwise_block(self.choose(str, self.add_gate_block)(value))

    def add_dense_block(self, value):
        features = [value]
        for _ in range(self.choose(1, 2, 3)):
            hidden = self.add("Relu", self.add_batch_norm(self.add("Concat", *features, axis=1)))
            features.append(self.add_convolution(hidden, self.choose(3, 8, 12)))
        return self.add("Concat", *features, axis=1)

    def add_pool_block(self, value):
        value = self.choose(str, self.add_batch_norm, self.add_gate_block)(value)
        size, attributes = self.choose_window(value, is_pool=True)
        operator = self.choose("MaxPool", "AveragePool")
        if "pads" in attributes:
            attributes["ceil_mode"] = self.choose(0, 1)
            if operator == "AveragePool":
                attributes["count_include_pad"] = self.choose(0, 1)
        return self.add(operator, value, kernel_shape=size, **attributes)

    def add_transition_block(self, value):
        value = self.add("Relu", self.add_batch_norm(value))
        value = self.add_convolution(value, self.choose_channel_count(value))
        return self.add("AveragePool", value, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4)

    def add_spatial_gate_block(self, value):
        statistics = [self.add(name, value, [1]) for name in ("ReduceMean", "ReduceMax")]
        gate = self.add_convolution(
            self.add("Concat", *statistics, axis=1), 1, (7, 7), pads=[3] * 4
        )
        return self.add("Mul", self.add("Sigmoid", gate), value)

    def add_padding_block(self, value):
        top, left, bottom, right = self.rng.integers(3, size=4).tolist()
        mode, filler = self.choose(("constant", 0.0), ("constant", 0.5), ("edge", 0.0))
        value = self.add("Pad", value, [0, 0, top, left, 0, 0, bottom, right], filler, mode=mode)
        return self.choose(self.add_convolution_block, self.add_depthwise_block)(value)

    def add_view_block(self, value):
        axis = self.choose(1, 2, 3)
        size = self.get_shape(value)[axis - 1]
        start = int(self.rng.integers((size + 1) // 2))
        part = self.add("Slice", value, [start], [size], [axis], [self.choose(1, 2)])
        value = self.choose(part, self.add("Concat", part, value, axis=axis))
        return self.choose(value, self.add("Transpose", value, perm=[0, 1, 3, 2]))

    def add_stem(self):
        if self.dtype != np.uint8:
            return self.input
        pixels = self.add("Transpose", self.input, perm=[0, 3, 1, 2])
        pixels = self.add("Cast", pixels, to=TensorProto.FLOAT)
        mean = self.rng.uniform(100, 150, (self.shape[2], 1, 1))
        return self.add("Mul", self.add("Sub", pixels, mean), 1 / 64)

    def add_classifier(self, value):
        features = self.add("Flatten", self.add("GlobalAveragePool", value))
        weights = self.draw_normal(3, channel_count := self.get_shape(value)[0]) / channel_count
        return self.add("Softmax", self.add("Gemm", features, weights, [0.0, 1, -1], transB=1))


BLOCKS = [name for name in vars(RandomBuilder) if name.endswith("_block")]


@functools.cache
def create_random_network(seed):
    """Return a few random blocks on a small image of a random size."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, rng.choice([10, 34]), size=2).tolist()
    if seed % 3:
        builder = RandomBuilder((int(rng.choice(_CHANNEL_COUNTS)), height, width), seed=seed)
    else:
        builder = RandomBuilder((height, width, int(rng.choice([1, 3]))), np.uint8, seed)
    values = [builder.add_stem()]
    for _ in range(rng.integers(2, 5)):
        values.append(getattr(builder, builder.choose(*BLOCKS))(values[-1]))
    # Most values are not outputs, because an output cannot be fused or overwritten.
    outputs = (values[-1], builder.add_classifier(builder.choose(*values)))
    return _finish_network(builder, outputs, case_count=3)


@functools.cache
def create_large_network():
    """Return every block once, with enough multiplications for several threads."""
    builder = RandomBuilder((40, 31, 37))
    stem = builder.add_convolution(builder.input, 72, (3, 3), pads=[1] * 4)
    stem = builder.add_convolution(builder.add("Relu", stem), 65, (3, 2))
    outputs = [getattr(builder, name)(stem) for name in BLOCKS]
    # A small image with many channels is divided by its channels, and not by its rows.
    deep = builder.add("MaxPool", stem, kernel_shape=[5, 5], strides=[5, 5])
    deep = builder.add_depthwise(builder.add_convolution(deep, 515), pads=[1] * 4)
    outputs.append(builder.add_convolution(builder.add_gate_block(deep), 200))
    return _finish_network(builder, outputs, case_count=2)


def _finish_network(builder, outputs, case_count):
    graph, batch = builder.serialize(*dict.fromkeys(outputs)), builder.draw_batch(case_count)
    return RandomNetwork(graph, batch, run_reference(graph, batch))
