"""The choice of an algorithm, and the packing and quantization of weights."""

import numpy as np
import pytest

from bcsdk.engines.native import weights
from bcsdk.engines.native.translation import translate_model
from support.networks import GraphBuilder


def create_convolution(shape, channel_count, size=(3, 3), **attributes):
    builder = GraphBuilder(shape)
    builder.add_convolution(builder.input, channel_count, size, **attributes)
    return translate_model(builder.serialize()).outputs[0]


@pytest.mark.parametrize("is_int16", [False, True])
def test_winograd_is_chosen_only_where_it_applies_and_saves_work(is_int16):
    def choose(shape, **attributes):
        return weights.choose_tile_size(create_convolution(shape, 64, **attributes), is_int16)

    assert choose((64, 56, 56)) == 4
    assert choose((64, 3, 3)) == 0
    assert choose((64, 56, 56), strides=[1, 2]) == 0
    assert choose((64, 56, 56), dilations=[2, 1]) == 0
    assert choose((64, 56, 56), size=(3, 5)) == 0


@pytest.mark.parametrize("is_int16", [False, True])
@pytest.mark.parametrize("tile_size", [0, 2, 4])
@pytest.mark.parametrize("depth", [1, 29, 257])
def test_packed_weights_have_the_declared_size(is_int16, tile_size, depth):
    node = create_convolution((2 * depth, 3, 3), 66, group=2)
    buffer = weights.create_product_weights(node, tile_size, is_int16)
    assert buffer.read_values().nbytes == 4 * buffer.word_count


@pytest.mark.parametrize("depth", [8, 100, 256])
def test_quantized_columns_are_accurate_and_within_the_norm(depth):
    rng = np.random.default_rng(depth)
    columns = [np.zeros(depth), *np.tri(depth), *rng.standard_cauchy((50, depth))]
    block = (np.transpose(columns) * rng.lognormal(0, 10, len(columns))).astype(np.float32)
    values, scales = weights.quantize_block(block)
    assert np.linalg.norm(values.astype(float), axis=0).max() <= weights.COLUMN_NORM
    assert np.all(np.abs(values * scales.astype(float) - block) <= 0.51 * scales)


def test_depthwise_weights_are_packed_by_panel_and_tap():
    array = np.arange(1.0, 1 + 33 * 6).reshape(33, 1, 2, 3)
    packed = weights.pack_depthwise_weights(array).reshape(2, 6, 32)
    np.testing.assert_array_equal(packed[0].T, array[:32].reshape(32, 6))
    np.testing.assert_array_equal(packed[1, :, 0], array[32].ravel())
    assert not packed[1, :, 1:].any()
