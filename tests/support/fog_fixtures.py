"""Fixtures for split inference: a full and a thin bundle, images, a server and a fault proxy."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from bcsdk.bundle.archive import LARGE_FILE_BYTES, Bundle
from bcsdk.bundle.input_spec import Column, ImageInput, InputSpec, TableInput
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.bundle.writer import copy_bundle
from bcsdk.fog.client import TOKEN_VARIABLE
from bcsdk.stages import Fuse, Network, Resize
from support.bundles import create_color_graph, write_image_bundle
from support.fault_proxy import start_fault_proxy
from support.server import start_server
from support.tissue import make_tissue_image, save_image


def _create_risk_graph():
    graph = helper.make_graph(
        [helper.make_node("Softmax", ["row"], ["probabilities"])],
        "risk",
        [helper.make_tensor_value_info("row", TensorProto.FLOAT, ["n", 2])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["n", 2])],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


@pytest.fixture(scope="session")
def full_bundle(tmp_path_factory):
    """A bundle that takes an image, a row, or both. Its image network counts as large."""
    graph = create_color_graph()
    padding = numpy_helper.from_array(np.zeros(LARGE_FILE_BYTES, np.uint8), "unused")
    graph.graph.initializer.append(padding)
    operating_points = {
        "standard": OperatingPoint(0.5, (0.45, 0.55)),
        "screening": OperatingPoint(0.01, (0.005, 0.02)),
    }
    members = {"net": "net", "risk": "risk"}
    return write_image_bundle(
        tmp_path_factory.mktemp("bundles") / "full.bcsdk",
        graph,
        {"risk.onnx": _create_risk_graph().SerializeToString()},
        inputs=InputSpec(
            ImageInput(subject="histology", color=True),
            TableInput(columns=(Column(name="a"), Column(name="b")), allow_missing=True),
        ),
        stages=(
            Resize(inputs=("image",), outputs=("small",), width=16, height=16),
            Network(inputs=("small",), outputs=("net",), file="net.onnx"),
            Network(inputs=("table",), outputs=("risk",), file="risk.onnx"),
            *(Fuse(inputs=(*members,), outputs=(rule,), rule=rule) for rule in ("sum", "product")),
        ),
        decisions={
            rule: Decision(probabilities=rule, operating_points=operating_points, members=members)
            for rule in ("sum", "product")
        },
    )


@pytest.fixture(scope="session")
def thin_bundle(full_bundle):
    """`full_bundle` without its image network."""
    path = full_bundle.with_name("thin.bcsdk")
    with Bundle(full_bundle) as bundle, open(path, "wb") as file:
        copy_bundle(bundle, file, thin=True)
    return path


@pytest.fixture(scope="session")
def image_paths(tmp_path_factory):
    """24 PNG files. Their names contain "Zebedee", which must never reach a server."""
    directory = tmp_path_factory.mktemp("images")
    for index in range(24):
        save_image(make_tissue_image(index / 24, index), directory / f"Zebedee-{index:02}.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def fog_server(full_bundle):
    """A server for `full_bundle` and wdbc."""
    with start_server(full_bundle, "wdbc") as client:
        yield client


@pytest.fixture
def fault_proxy(fog_server, monkeypatch):
    """A `FaultProxy` in front of `fog_server`."""
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with start_fault_proxy(fog_server.url) as proxy:
        yield proxy
