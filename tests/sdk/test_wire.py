"""The codec of request and response bodies."""

import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import bcsdk
from bcsdk import wire
from support.bundles import create_png

NUMERIC_DTYPES = [dtype for dtype in wire.DATATYPES if not dtype.hasobject]


def decode_body(body, headers):
    return wire.decode_request(body, headers.get(wire.JSON_LENGTH_HEADER))


def encode_tensor(tensor, data=b""):
    header = json.dumps({"inputs": [{"name": "x", **tensor}]}).encode()
    return header + data, {wire.JSON_LENGTH_HEADER: str(len(header))}


@given(
    arrays.arrays(st.sampled_from(NUMERIC_DTYPES), arrays.array_shapes(max_dims=5)),
    st.lists(st.binary(), min_size=1),
    st.booleans(),
)
def test_tensors_round_trip(array, strings, pack):
    inputs = {"a": array.T, "b": wire.to_bytes_tensor(strings)}
    actual = decode_body(*wire.encode_request(inputs, wire.RequestParameters(), pack)).inputs
    assert (actual["a"].dtype, actual["a"].shape) == (array.dtype, array.T.shape)
    assert actual["a"].tobytes() == array.T.tobytes()
    assert actual["b"].tolist() == strings


def test_packed_pixels_are_about_as_small_as_png():
    body, _ = wire.encode_request(
        {"a": bcsdk.read_image(create_png(4))[None]}, wire.RequestParameters(), True
    )
    assert len(body) < 1.2 * len(create_png(4))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"datatype": "FP64", "shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}, "its data's"),
        ({"datatype": "FP64", "shape": [1], "data": ["1.5"]}, "Expected `float"),
        ({"datatype": "UINT8", "shape": [1], "data": [256]}, "out of bounds"),
        ({"datatype": "INT32", "shape": [1], "data": [1.5]}, "Expected `int"),
        ({"datatype": "FP64", "shape": [2], "data": [1]}, "needs 2 values"),
        ({"datatype": "FP64", "shape": [2**20, 2**20], "data": [1]}, "over the limit"),
        ({"datatype": "FP64", "shape": [1], "data": [0] * 2**19}, "send binary"),
        ({"datatype": "FP64", "shape": [1]}, "needs data"),
    ],
)
def test_tensor_that_contradicts_its_header_is_rejected(tensor, message):
    with pytest.raises(bcsdk.InputError, match=message):
        decode_body(*encode_tensor(tensor))


def test_packed_data_inflates_no_further_than_its_shape():
    compressed = zlib.compress(bytes(1 << 24))
    parameters = {"binary_data_size": len(compressed), "packing": "delta-deflate"}
    with pytest.raises(bcsdk.InputError, match="does not inflate to its shape"):
        decode_body(
            *encode_tensor(
                {"datatype": "UINT8", "shape": [1, 8, 8], "parameters": parameters}, compressed
            )
        )
