"""Reads ONNX tensors and attributes."""

from typing import Any

import numpy as np

from bcsdk.types import Array

DTYPES: dict[int, Any] = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    6: np.int32,
    7: np.int64,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
}
_TYPED_FIELDS = {np.float32: "float_data", np.int64: "int64_data", np.float64: "double_data"}
_FLOAT, _INT, _STRING, _TENSOR, _FLOATS, _INTS = 1, 2, 3, 4, 6, 7  # AttributeProto.AttributeType


def read_tensor(tensor: Any) -> Array:
    """Return the values of a TensorProto."""
    if tensor.external_data or tensor.data_type not in DTYPES:
        raise ValueError(f"tensor {tensor.name!r} is external, or has type {tensor.data_type}")
    dtype = DTYPES[tensor.data_type]
    if raw_data := tensor.raw_data:
        values = np.frombuffer(raw_data, dtype)
    elif dtype == np.float16:
        values = np.array(tensor.int32_data, np.uint16).view(dtype)
    else:
        values = np.array(getattr(tensor, _TYPED_FIELDS.get(dtype, "int32_data")), dtype)
    return values.reshape(tuple(tensor.dims))


def read_attribute(attribute: Any) -> Any:
    """Return the value of an AttributeProto."""
    if attribute.type == _TENSOR:
        return read_tensor(attribute.t)
    if attribute.type == _STRING:
        return attribute.s.decode()
    if attribute.type in (_FLOAT, _INT):
        return attribute.f if attribute.type == _FLOAT else attribute.i
    if attribute.type in (_FLOATS, _INTS):
        return list(attribute.floats if attribute.type == _FLOATS else attribute.ints)
    raise ValueError(f"attribute {attribute.name!r} has type {attribute.type}")
