"""Axis orders, concatenations in place, and the layers that lowering adds or avoids."""

import pytest

from bcsdk.engines.native.layout import create_image_view, to_image_operand
from bcsdk.engines.native.plan import Kind
from bcsdk.engines.native.views import create_view
from support.networks import GraphBuilder, assert_matches_reference, create_program


def list_layer_kinds(builder):
    assert_matches_reference(builder)
    return [layer.kind for layer in create_program(builder.serialize()).layers]


def create_image_builder():
    """Return a builder, and its input as an image whose channels are adjacent."""
    builder = GraphBuilder((5, 5, 8))
    return builder, builder.add("Transpose", builder.input, perm=[0, 3, 1, 2])


@pytest.mark.parametrize(("channel_count", "stride"), [(3, 3), (255, 255), (256, 272), (512, 528)])
def test_pixel_stride_avoids_cache_conflicts(channel_count, stride):
    view = create_image_view((2, channel_count, 4, 5))
    assert view.strides == (20 * stride, 1, 5 * stride, stride)


def test_image_operand_needs_equidistant_pixels():
    image = create_image_view((2, 8, 4, 5))
    assert to_image_operand(image.slice(1, range(2, 5))).shape == (2, 1, 4, 5, 3)
    assert to_image_operand(image.slice(3, range(4))) is None
    assert to_image_operand(image.slice(1, range(0, 8, 2))) is None
    assert to_image_operand(create_view((2, 8, 4, 5))) is None


def test_dense_block_copies_nothing():
    builder, image = create_image_builder()
    features = [builder.add_convolution(image, 8)]
    for _ in range(3):
        features.append(builder.add_convolution(builder.add("Concat", *features, axis=1), 4))
    builder.add("GlobalMaxPool", builder.add("Concat", *features, axis=1))
    assert list_layer_kinds(builder) == [Kind.CONVOLUTION] * 4 + [Kind.REDUCE] * 2


def test_value_that_is_concatenated_twice_is_copied_once():
    builder, image = create_image_builder()
    value = builder.add_convolution(image, 8)
    builder.add("GlobalMaxPool", builder.add("Concat", value, value, axis=1))
    assert list_layer_kinds(builder) == [Kind.CONVOLUTION, Kind.MAP, Kind.REDUCE, Kind.REDUCE]


def test_planar_input_and_output_are_converted():
    builder = GraphBuilder((8, 5, 5))
    builder.add_convolution(builder.input, 8)
    assert list_layer_kinds(builder) == [Kind.MAP, Kind.CONVOLUTION, Kind.MAP]


@pytest.mark.parametrize(
    ("shape", "expected"), [((30,), 128), ((4, 64, 64), 4), ((3, 224, 224), 1)]
)
def test_small_cases_run_together(shape, expected):
    builder = GraphBuilder(shape)
    builder.add("Relu", builder.input)
    assert create_program(builder.serialize()).input.shape[0] == expected


def test_int16_is_used_only_for_deep_convolutions():
    builder, image = create_image_builder()
    image = builder.add_convolution(builder.add_convolution(image, 32), 32)
    builder.add("MatMul", builder.add("Flatten", image), builder.draw_normal(800, 2))
    layers = create_program(builder.serialize(), int16=True).layers
    actual = [layer.is_int16 for layer in layers if layer.kind == Kind.CONVOLUTION]
    assert actual == [False, True, False]
