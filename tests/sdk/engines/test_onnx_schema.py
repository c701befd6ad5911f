"""The ONNX schema table, against the descriptors generated from onnx.proto."""

import onnx
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from bcsdk.engines import onnx_schema
from bcsdk.engines.onnx_schema import MESSAGES, create_model_class
from support.bundles import create_color_graph


def get_descriptor(message_name):
    parents = {"Tensor": onnx.TypeProto, "Dimension": onnx.TensorShapeProto}
    return getattr(parents.get(message_name, onnx), message_name).DESCRIPTOR


def can_contain_node_or_tensor(descriptor, ancestors=()):
    return descriptor.name in ("NodeProto", "TensorProto") or any(
        can_contain_node_or_tensor(field.message_type, (*ancestors, descriptor))
        for field in descriptor.fields
        if field.message_type and field.message_type not in ancestors
    )


@pytest.mark.parametrize("message_name", MESSAGES)
def test_fields_match_onnx_proto(message_name):
    for name, (number, declaration) in MESSAGES[message_name].items():
        field = get_descriptor(message_name).fields_by_name[name]
        if field.message_type:
            kind = field.message_type.name if field.message_type.name in MESSAGES else "bytes"
        else:
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = "int32" if kind == "enum" else kind
        assert (number, declaration) == (field.number, f"*{kind}" if field.is_repeated else kind)


@pytest.mark.parametrize("message_name", MESSAGES)
def test_schema_has_every_field_that_can_contain_node_or_tensor(message_name):
    """Validation follows only the listed fields, so an omitted one could hide external data."""
    for field in get_descriptor(message_name).fields:
        if field.message_type and can_contain_node_or_tensor(field.message_type):
            assert field.name in MESSAGES[message_name]
            assert field.message_type.name in MESSAGES


def test_enum_values_match_onnx_proto():
    assert onnx_schema.FLOAT == onnx.TensorProto.FLOAT
    assert onnx_schema.INT64 == onnx.TensorProto.INT64
    assert onnx_schema.INTS == onnx.AttributeProto.INTS


def test_model_class_preserves_unlisted_fields():
    model = create_color_graph()
    data = create_model_class().FromString(model.SerializeToString()).SerializeToString()
    assert onnx.load_from_string(data) == model
