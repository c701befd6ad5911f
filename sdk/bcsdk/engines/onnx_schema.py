"""The subset of onnx.proto that is needed to validate, extend and compile a graph.

The onnx package is too large for the base install. A test compares this table with its
descriptors, and checks that it has every field that can contain a node or a tensor.
"""

import functools
from typing import Any

FLOAT = 1  # TensorProto.DataType
INT64 = 7  # TensorProto.DataType
INTS = 7  # AttributeProto.AttributeType

# Message -> field name -> (field number, type). "*" marks a repeated field. A message type that
# is not a key here is left unparsed, as bytes.
MESSAGES = {
    "ModelProto": {
        "ir_version": (1, "int64"),
        "graph": (7, "GraphProto"),
        "opset_import": (8, "*OperatorSetIdProto"),
        "training_info": (20, "*TrainingInfoProto"),
        "functions": (25, "*FunctionProto"),
    },
    "OperatorSetIdProto": {"domain": (1, "string"), "version": (2, "int64")},
    "TrainingInfoProto": {"initialization": (1, "GraphProto"), "algorithm": (2, "GraphProto")},
    "FunctionProto": {"node": (7, "*NodeProto"), "attribute_proto": (11, "*AttributeProto")},
    "GraphProto": {
        "node": (1, "*NodeProto"),
        "name": (2, "string"),
        "initializer": (5, "*TensorProto"),
        "input": (11, "*ValueInfoProto"),
        "output": (12, "*ValueInfoProto"),
        "sparse_initializer": (15, "*SparseTensorProto"),
    },
    "NodeProto": {
        "input": (1, "*string"),
        "output": (2, "*string"),
        "op_type": (4, "string"),
        "attribute": (5, "*AttributeProto"),
        "domain": (7, "string"),
    },
    "AttributeProto": {
        "name": (1, "string"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "t": (5, "TensorProto"),
        "g": (6, "GraphProto"),
        "floats": (7, "*float"),
        "ints": (8, "*int64"),
        "tensors": (10, "*TensorProto"),
        "graphs": (11, "*GraphProto"),
        "type": (20, "int32"),
        "sparse_tensor": (22, "SparseTensorProto"),
        "sparse_tensors": (23, "*SparseTensorProto"),
    },
    "SparseTensorProto": {"values": (1, "TensorProto"), "indices": (2, "TensorProto")},
    "TensorProto": {
        "dims": (1, "*int64"),
        "data_type": (2, "int32"),
        "float_data": (4, "*float"),
        "int32_data": (5, "*int32"),
        "int64_data": (7, "*int64"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "double_data": (10, "*double"),
        "external_data": (13, "*bytes"),
    },
    "ValueInfoProto": {"name": (1, "string"), "type": (2, "TypeProto")},
    "TypeProto": {"tensor_type": (1, "Tensor")},
    "Tensor": {"elem_type": (1, "int32"), "shape": (2, "TensorShapeProto")},
    "TensorShapeProto": {"dim": (1, "*Dimension")},
    "Dimension": {"dim_value": (1, "int64")},
}


@functools.cache
def create_model_class() -> Any:
    """Return a protobuf class for ModelProto. It preserves fields that `MESSAGES` omits."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="bcsdk_onnx.proto")
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            kind = declaration.removeprefix("*")
            keywords = {"type_name": kind} if kind in MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_OPTIONAL" if kind == declaration else "LABEL_REPEATED"
            message.field.add(name=name, number=number, label=label, **keywords)
    return message_factory.GetMessages([file])["ModelProto"]
