"""Small synthetic bundles, for testing the runtime without training."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import (
    FORMAT_VERSION,
    Decision,
    Manifest,
    ModelCard,
    OperatingPoint,
    SelfTestCase,
)
from bcsdk.bundle.writer import write_bundle
from bcsdk.stages import Network, Resize
from bcsdk.system import cache
from bcsdk_export.synthetic import stained_tissue
from support.images import encode_image, make_noise
from support.tissue import make_tissue_image

# The color model's logits are the mean red, green and blue, times these.
WEIGHTS = np.array([[0, 0.03], [0, -0.01], [0, -0.02]], np.float32)
RELEASE_IMAGE = make_noise((16, 16, 3))
LARGE_BUNDLE_IMAGES = [stained_tissue(16, 16, seed) for seed in range(7)]


def _create_model(name, nodes, weights):
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["n", 16, 16, 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["n", 2])],
        [numpy_helper.from_array(array, key) for key, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def create_color_graph():
    """Return an ONNX model that classifies 16x16 images by their mean color."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["mean"], axes=[1, 2], keepdims=0),
        helper.make_node("MatMul", ["mean", "weights"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    return _create_model("color", nodes, {"weights": WEIGHTS})


def write_image_bundle(path, graph=None, files=(), **changes):
    """Write a bundle of one network, with `changes` applied to its manifest, and return `path`."""
    points = {
        "standard": OperatingPoint(0.5, (0.45, 0.55)),
        "screening": OperatingPoint(0.01, (0.005, 0.02)),
    }
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        name="colour",
        version="1",
        classes=("benign", "malignant"),
        malignant=("malignant",),
        inputs=InputSpec(ImageInput(subject="histology", color=True)),
        stages=(
            Resize(inputs=("image",), outputs=("small",), width=16, height=16),
            Network(inputs=("small",), outputs=("net",), file="net.onnx"),
        ),
        decisions={"net": Decision(probabilities="net", operating_points=points)},
        card=ModelCard(intended_use="tests", training_data="none"),
    )
    files = {"net.onnx": (graph or create_color_graph()).SerializeToString(), **dict(files)}
    with open(path, "wb") as file:
        write_bundle(file, replace(manifest, **changes), files)
    return path


def _encode_png(pixels):
    return cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()


def create_png(seed):
    """Return a synthetic tissue image as PNG bytes."""
    return _encode_png(make_tissue_image(seed % 10 / 10, seed))


def write_self_test_bundle(path, error=0.0, **changes):
    """Write the image bundle with a self-test that expects its own prediction plus `error`."""
    result = bcsdk.load(write_image_bundle(path, **changes), threads=1).predict(create_png(0))
    expected = {"net": tuple(p + error for p in result.probabilities.values())}
    case = SelfTestCase(image="test.png", expected=expected)
    return write_image_bundle(path, files={"test.png": create_png(0)}, self_test=(case,), **changes)


def write_release(path, version, error=0.0, large=False, **changes):
    """Atomically write a `version` whose self-test expects NumPy's prediction plus `error`."""
    graph = create_color_graph()
    graph.doc_string = "weights " * 200_000 if large else ""
    malignant = (1 / (1 + np.exp(-RELEASE_IMAGE.mean(axis=(0, 1)) @ WEIGHTS[:, 1])) + error).item()
    case = SelfTestCase(image="test.png", expected={"net": (1 - malignant, malignant)})
    files = {"test.png": encode_image(RELEASE_IMAGE, "PNG")}
    temporary_path = path.with_name("temporary")
    write_image_bundle(temporary_path, graph, files, version=version, self_test=(case,), **changes)
    return temporary_path.replace(path)


def _create_large_weights(seed):
    rng = np.random.default_rng(seed)
    return {
        "w0": rng.normal(0, 2e-4, (768, 400)).astype(np.float32),  # 1.2 MB: large enough to cache
        "w1": rng.normal(0, 0.1, (400, 2)).astype(np.float32),
    }


def compute_large_bundle_probabilities(seed=0):
    """Return the malignant probabilities of LARGE_BUNDLE_IMAGES, computed with NumPy."""
    first, second = _create_large_weights(seed).values()
    rows = np.reshape(LARGE_BUNDLE_IMAGES, (-1, 768))
    logits = np.maximum(rows @ first.astype(float), 0) @ second
    return 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))


def write_large_bundle(path, seed=0):
    """Write a bundle whose network is loaded lazily, and compiled into the cache."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["rows"]),
        helper.make_node("MatMul", ["rows", "w0"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["activations"]),
        helper.make_node("MatMul", ["activations", "w1"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    graph = _create_model("large", nodes, _create_large_weights(seed))
    malignant = float(compute_large_bundle_probabilities(seed)[0])
    case = SelfTestCase(image="case.png", expected={"net": (1 - malignant, malignant)})
    files = {"case.png": _encode_png(LARGE_BUNDLE_IMAGES[0])}
    return write_image_bundle(path, graph, files, self_test=(case,))


def assert_large_bundle_predictions(model, seed=0):
    actual = [result.probability for result in model.predict_many(LARGE_BUNDLE_IMAGES)]
    np.testing.assert_allclose(actual, compute_large_bundle_probabilities(seed), atol=1e-5)


def list_cache_entries(kind="compiled"):
    return [path for path in Path(cache.get_cache_path(kind)).rglob("*") if path.is_file()]


def forbid_calls(monkeypatch, *names):
    """Fail the test if any of the functions with these dotted `names` is called."""
    for name in names:
        monkeypatch.setattr(name, lambda *_, name=name: pytest.fail(f"{name} was called"))
