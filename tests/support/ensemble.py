"""A small ensemble of real convolutional graphs and a data set for it, built without training."""

import csv

import cv2
import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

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
from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.model import create_local_model
from bcsdk.stages import Fuse, Network, Resize
from bcsdk_export.bundling.writer import create_in_memory_bundle
from bcsdk_export.data.images import load_images
from bcsdk_export.data.splits import DataSplit
from support.tissue import make_tissue_image

IMAGE_SPEC = ImageInput(subject="histology", color=True)
INPUT_SIZE = 32
# A stem, a residual block, and a dense block with its batch norm.
_GRAPH_TEXT = """
<ir_version: 9, opset_import: ["" : 18]>
net (uint8[n, 32, 32, {channels}] pixels) => (float[n, 2] probabilities, float[n, 16] features) {{
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    floats = Cast <to = 1> (planes)
    centered = Sub (floats, mean)
    scaled = Mul (centered, scale)
    a = Conv <strides = [2, 2]> (scaled, wa, ba)
    ra = Relu (a)
    b = Conv <pads = [1, 1, 1, 1]> (ra, wb)
    sum = Add (b, ra)
    rb = Relu (sum)
    normed = BatchNormalization (rb, gain, ba, center, gain)
    rn = Relu (normed)
    c = Conv (rn, wc)
    joined = Concat <axis = 1> (rb, c)
    pooled = GlobalAveragePool (joined)
    features = Flatten (pooled)
    logits = Gemm (features, head, bias)
    probabilities = Softmax (logits)
}}
"""


def make_graph(seed, channels=3, head=None, bias=(0, 0)):
    """Return a serialized network with random weights."""
    rng = np.random.default_rng(seed)
    channel_scales = np.geomspace(0.05, 2, 8)[:, None, None, None]
    initializers = {
        "mean": np.reshape([124, 116, 104], (3, 1, 1)),
        "scale": np.reshape([1 / 58, 1 / 57, 1 / 56], (3, 1, 1)),
        "wa": rng.normal(0, 0.2, (8, 3, 3, 3)) * channel_scales,
        "ba": rng.normal(0, 0.02, 8),
        "wb": rng.normal(0, 0.1, (8, 8, 3, 3)) * channel_scales,
        "gain": rng.uniform(0.5, 2, 8),
        "center": rng.normal(0, 0.02, 8),
        "wc": rng.normal(0, 0.3, (8, 8, 1, 1)),
        "head": rng.normal(size=(16, 2)) if head is None else head,
        "bias": bias,
    }
    model = onnx.parser.parse_model(_GRAPH_TEXT.format(channels=channels))
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    return model.SerializeToString()


def _make_fitted_graph(seed):
    """Return a network whose log odds range from about -5 at grade 0 to 5 at grade 1."""
    grades = np.linspace(0, 1, 60)
    images = [make_tissue_image(grade, 500 + index) for index, grade in enumerate(grades)]
    size = INPUT_SIZE, INPUT_SIZE
    inputs = np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images])
    features = RuntimeOptions(1).open_session(make_graph(seed)).run(inputs)[1]
    centered = features - features.mean(axis=0)
    weights = np.linalg.solve(
        centered.T @ centered + np.eye(16) / 50, centered.T @ (10 * grades - 5)
    )
    head = np.column_stack([0 * weights, weights])
    return make_graph(seed, head=head, bias=(0, -features.mean(axis=0) @ weights))


def write_dataset(directory, image_count=260):
    """Write JPEG files of twice INPUT_SIZE, two per patient. Return the path of their manifest."""
    grades = np.random.default_rng(0).random(image_count)
    with open(directory / "data.csv", "w") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "patient"])
        for index, grade in enumerate(grades):
            cv2.imwrite(str(directory / f"{index}.jpg"), make_tissue_image(grade, index)[..., ::-1])
            writer.writerow([f"{index}.jpg", "M" if grade > 0.5 else "B", f"p{index // 2}"])
    return directory / "data.csv"


def write_ensemble(path, data, trained_count=100, extra_stages=(), decision=None, **changes):
    """Write a bundle with the members "light" and "heavy", and the rules "sum" and "product".

    Its card lists the first `trained_count` images of `data` as training data, and the others as
    the test set. `decision` overrides fields of the rule "sum", which is then the only rule.
    `changes` overrides fields of the manifest, except that `files` adds files.
    """
    image_set = load_images(str(data), IMAGE_SPEC)
    rows = np.arange(len(image_set.images))
    split = DataSplit(rows[:trained_count], rows[trained_count:], [])
    points = {
        "standard": OperatingPoint(0.5, (0.45, 0.55)),
        "screening": OperatingPoint(0.2, (0.15, 0.25)),
    }
    members = {"light": "light", "heavy": "heavy"}
    size = {"width": INPUT_SIZE, "height": INPUT_SIZE}
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        name="tiny",
        version="1",
        classes=("benign", "malignant"),
        malignant=("malignant",),
        inputs=InputSpec(IMAGE_SPEC),
        stages=(
            Resize(inputs=("image",), outputs=("small",), method="area", **size),
            *(Network(inputs=("small",), outputs=(n,), file=f"{n}.onnx") for n in members),
            *(Fuse(inputs=(*members,), outputs=(rule,), rule=rule) for rule in ("sum", "product")),
        ),
        decisions={
            rule: Decision(probabilities=rule, operating_points=points, members=members)
            for rule in ("sum", "product")
        },
        card=ModelCard(
            intended_use="tests",
            training_data="synthetic",
            training={"patients": image_set.hash_patients(split)},
        ),
    )
    if decision:
        changes["decisions"] = {"sum": replace(manifest.decisions["sum"], **decision)}
    graphs = {f"{name}.onnx": _make_fitted_graph(seed) for seed, name in enumerate(members)}
    files = changes.pop("files", {}) | graphs
    files["test.png"] = cv2.imencode(".png", make_tissue_image(0.4, 999)[..., ::-1])[1].tobytes()
    manifest = replace(manifest, stages=(*manifest.stages, *extra_stages), **changes)
    expected = {}
    with create_in_memory_bundle(manifest, files) as bundle:
        for rule in manifest.decisions:
            model = create_local_model(bundle, RuntimeOptions(1), rule=rule)
            expected[rule] = tuple(model.predict(files["test.png"]).probabilities.values())
    manifest = replace(manifest, self_test=(SelfTestCase(image="test.png", expected=expected),))
    with open(path, "wb") as file:
        write_bundle(file, manifest, files)
    return path
