"""Importing ONNX files and torch.export programs."""

from pathlib import Path

import cv2
import lightgbm
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from scipy.special import expit, softmax
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import bcsdk
import bcsdk_kernels
from bcsdk.stages import PillowResize
from bcsdk_export.synthetic import generate_lesion, stained_tissue
from bcsdk_kernels.stages import shift_prior
from support.slides import read_tiles, write_tiff
from support.tables import WDBC

IMAGE = stained_tissue(16, 16, 7)
WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (3 * 16 * 16, 2)).astype(np.float32)
MEAN, STD = [0.5, 0.4, 0.6], [0.2, 0.3, 0.25]
SPEC_KEYS = {
    "classes": '["benign", "malignant"]',
    "output": '"logits"',
    "image.subject": '"histology"',
    "image.resize": '"area"',
    "image.channels": '"rgb"',
    "image.range": "[0, 1]",
    "image.mean": MEAN,
    "image.std": STD,
}


def format_spec(**changes):
    keys = SPEC_KEYS | {key.replace("__", "."): value for key, value in changes.items()}
    return "".join(f"{key} = {value}\n" for key, value in keys.items() if value is not None)


def write_linear_model(
    shape="n, 3, 16, 16", last_operator="Identity", width=2, batch_size=-1, outputs=""
):
    """Each input value has its own weight, so any layout error changes the output."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13]>
        net (float[{shape}] x) => (float[{shape.split(",")[0]}, {width}] y {outputs}) {{
            shape = Constant <value = int64[2] {{{batch_size}, 768}}> ()
            flat = Reshape (x, shape)
            scores = MatMul (flat, weights)
            y = {last_operator} (scores)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[:, :width].copy(), "weights"))
    onnx.save(model, "m.onnx")
    return "m.onnx"


def normalize_and_flatten(pixels):
    return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1).ravel()


@pytest.mark.parametrize(
    ("graph", "changes", "model_input"),
    [
        ({}, {}, normalize_and_flatten(IMAGE)),
        ({}, {"image__channels": '"bgr"'}, normalize_and_flatten(IMAGE[..., ::-1])),
        ({"last_operator": "Softmax"}, {"output": '"probabilities"'}, normalize_and_flatten(IMAGE)),
        ({"last_operator": "LogSoftmax"}, {}, normalize_and_flatten(IMAGE)),
        ({"shape": "1, 3, 16, 16", "batch_size": 1}, {}, normalize_and_flatten(IMAGE)),
        ({"shape": "4, 3, 16, 16", "batch_size": 4}, {}, normalize_and_flatten(IMAGE)),
        ({"shape": "n, 3, h, w"}, {"image__size": [16, 16]}, normalize_and_flatten(IMAGE)),
        ({"outputs": ", float[n, 768] flat"}, {"output_name": '"y"'}, normalize_and_flatten(IMAGE)),
        (
            {"shape": "n, 16, 16, 3"},
            {"image__range": [-1, 1], "image__mean": None, "image__std": None},
            IMAGE.ravel() / 127.5 - 1,
        ),
    ],
)
def test_image_is_preprocessed_as_specified(export_model, graph, changes, model_input):
    actual = (
        export_model(write_linear_model(**graph), spec=format_spec(**changes))
        .predict(IMAGE)
        .probability
    )
    assert actual == pytest.approx(softmax(model_input @ WEIGHTS)[1], abs=1e-5)


def test_single_logit_on_filtered_grayscale_matches_reference(export_model):
    changes = {"image__subject": '"mammogram"', "image__framing": '"crop"'}
    changes |= {"image__channels": '"grey"', "image__steps": '[{kind = "median", radius = 1}]'}
    model, image = (
        export_model(write_linear_model(width=1), spec=format_spec(**changes)),
        generate_lesion(16, 16, 0),
    )
    assert "one score, which is treated as that of malignant" in export_model.stderr
    expected = expit(normalize_and_flatten(cv2.medianBlur(image, 3)[..., None]) @ WEIGHTS[:, 0])
    assert model.predict(image).probability == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("graph", "changes", "message"),
    [
        *(({}, {key: None}, f"{key} is missing") for key in list(SPEC_KEYS)[:6]),
        ({}, {"output": '"probabilities"'}, "output is probabilities, and the model gives scores"),
        ({"last_operator": "Softmax"}, {}, "output is logits, and the model gives probabilities"),
        ({"last_operator": "Sigmoid", "width": 1}, {}, "output is logits"),
        ({}, {"image__size": [32, 32]}, "image.size is [32, 32], and the model takes anyx3x16x16"),
        ({"shape": "n, 3, h, w"}, {}, "image.size is missing"),
        (
            {"shape": "n, 3, h, w"},
            {"image__size": [9, 9]},
            "image.size specifies an input on which",
        ),
        ({}, {"image__layout": '"nhwc"'}, "image.layout is nhwc"),
        ({}, {"image__range": [0, 255]}, "std is for another range"),
        ({}, {"image__mean": [124, 116, 104]}, "mean lies outside it"),
        ({}, {"image__mean": [0.5, 0.5]}, "image.mean has 2 values for 3 channels"),
        ({}, {"image__subject": '"mammogram"'}, "image.framing is missing"),
        ({}, {"image__shorter": 20}, "image.shorter is 20"),
        ({}, {"image__steps": '[{kind = "clahe"}]'}, "image.steps[0].kind is clahe"),
        ({}, {"image__steps": '[{kind = "median"}]'}, "image.steps[0].radius is missing"),
        (
            {"outputs": ", float[n, 768] flat"},
            {},
            "output_name is missing; select the class scores",
        ),
        ({}, {"classes": '["normal", "benign", "invasive"]'}, "classes has 3 names"),
    ],
)
def test_mismatched_spec_is_rejected(export_model, graph, changes, message):
    assert message in export_model.get_error(
        write_linear_model(**graph), spec=format_spec(**changes)
    )


@pytest.mark.parametrize("estimator_type", [LogisticRegression, DecisionTreeClassifier])
def test_skl2onnx_model_with_standardization_matches_source(export_model, estimator_type):
    scaler = StandardScaler().fit(WDBC.data)
    rows = scaler.transform(WDBC.data).astype(np.float32)
    source = estimator_type(random_state=0).fit(rows, WDBC.target)
    onnx.save(to_onnx(source, rows[:1]), "m.onnx")
    spec_text = 'classes = ["malignant", "benign"]\noutput = "probabilities"\n'
    assert "table.columns is missing" in export_model.get_error("m.onnx", spec=spec_text)
    spec_text += (
        f'[table]\ncolumns = "wdbc"\nmean = {scaler.mean_.tolist()}\nstd = {scaler.scale_.tolist()}'
    )
    actual = export_model("m.onnx", spec=spec_text).predict_proba(WDBC.data)
    np.testing.assert_allclose(actual, source.predict_proba(rows), atol=1e-5)


def test_sinkhorn_fuses_network_and_risk_model(export_model):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    data = lightgbm.Dataset(rows, rows[:, 0] > 1, feature_name=["age", "density"])
    risk = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, data, 5)
    risk.save_model("risk.txt")
    spec_text = format_spec(
        members=f'[{{file = "{write_linear_model()}"}}, {{file = "risk.txt"}}]',
        table__blanks="true",
        image__mpp=1,
    )
    spec_text += "[fusion.sinkhorn]\nimage_prior = 0.5\nrisk_prior = 0.2\nup = 0.6\ndown = 0.3"
    model = export_model(spec=spec_text)
    image_probability = softmax(normalize_and_flatten(IMAGE) @ WEIGHTS)[1:]
    shifted = shift_prior(risk.predict([[2, 0]]), 0.2, 0.5)
    (expected,) = bcsdk_kernels.sinkhorn_fusion(image_probability, shifted, up=0.6, down=0.3)
    actual = model.predict({"image": IMAGE, "age": 2, "density": 0})
    assert actual.probability == pytest.approx(expected, abs=1e-5)
    assert model.predict(IMAGE).probability == pytest.approx(image_probability[0], abs=1e-5)
    slide_path = write_tiff("a.tif", np.tile(IMAGE, (4, 4, 1)), compression="zlib")
    actual = model.predict({"image": slide_path, "age": 2, "density": 0})
    assert (actual.probability, actual.slide["tile_count"]) == (
        pytest.approx(expected, abs=1e-5),
        16,
    )


@pytest.mark.parametrize("graph", [{}, {"shape": "1, 3, 16, 16", "batch_size": 1}])
def test_network_with_mpp_takes_slides(export_model, tmp_path, graph):
    spec = format_spec(image__mpp=0.5, image__tile_size=32)
    model = export_model(write_linear_model(**graph), spec=spec)
    pixels = np.tile(IMAGE.repeat(2, axis=0).repeat(2, axis=1), (3, 4, 1))
    result = model.predict_slide(write_tiff("a.tif", pixels, 0.5, compression="zlib"), tmp_path)
    expected = softmax(normalize_and_flatten(IMAGE) @ WEIGHTS)[1]
    actual = [float(row["probability"]) for row in read_tiles(tmp_path / "a").values()]
    assert [result.probability, *actual] == pytest.approx([expected] * 13, abs=1e-5)


@pytest.mark.parametrize(
    "changes", [{"image__mpp": 0}, {"image__mpp": 353}, {"image__tile_size": 32}]
)
def test_invalid_resolution_is_rejected(export_model, changes):
    assert "image.mpp" in export_model.get_error(write_linear_model(), spec=format_spec(**changes))


def test_members_share_identical_preprocessing(export_model):
    names = [f'{{file = "{write_linear_model()}", name = "{name}"}}' for name in "ab"]
    names.append('{file = "m.onnx", name = "c", image.resize = "pillow_bicubic"}')
    model = export_model(spec=format_spec(members=f"[{', '.join(names)}]", fusion__sum="{}"))
    assert sum(stage.per_case for stage in model.manifest.stages) == 2


@pytest.mark.parametrize("size", [(70, 46), (45, 91), (20, 20)])
def test_pillow_resize_matches_torchvision(size):
    from torchvision import transforms

    image = stained_tissue(*size, 0)
    stage = PillowResize(inputs=("a",), outputs=("b",), width=28, height=28, shorter_side=33)
    expected = transforms.CenterCrop(28)(transforms.Resize(33)(Image.fromarray(image)))
    np.testing.assert_array_equal(stage.build(None)(image), expected)
    with pytest.raises(bcsdk.InputError, match="narrow"):
        stage.build(None)(np.zeros((8, 9000), np.uint8))


def test_training_mode_program_and_checkpoint_are_rejected(export_model):
    import torch

    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 2))
    torch.export.save(torch.export.export(module, (torch.zeros(2, 3),)), "m.pt2")
    assert "call eval()" in export_model.get_error("m.pt2")
    torch.save(module.state_dict(), "m.pt")
    assert "torch.export.save" in export_model.get_error("m.pt")


def test_weight_standardization_in_evaluation_mode_is_accepted(export_model):
    import torch
    from timm.layers import StdConv2d

    nn = torch.nn
    layers = StdConv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(1024, 2)
    module = nn.Sequential(*layers)
    example = (torch.zeros(2, 3, 16, 16),)
    torch.export.save(torch.export.export(module, example), "m.pt2")
    assert "call eval()" in export_model.get_error("m.pt2")
    torch.export.save(torch.export.export(module.eval(), example), "m.pt2")
    pixels = torch.tensor(normalize_and_flatten(IMAGE).reshape(1, 3, 16, 16)).float()
    actual = export_model("m.pt2", spec=format_spec()).predict(IMAGE).probability
    assert actual == pytest.approx(module(pixels).softmax(1)[0, 1].item(), abs=1e-5)
    module[1] = nn.BatchNorm2d(4, track_running_stats=False)
    torch.export.save(torch.export.export(module.eval(), example), "m.pt2")
    assert "other cases of its batch" in export_model.get_error("m.pt2", spec=format_spec())


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_float16_graph_runs_in_float32(export_model, keep_io_types):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(write_linear_model())
    onnx.save(convert_float_to_float16(model, keep_io_types=keep_io_types), "m.onnx")
    expected = softmax(normalize_and_flatten(IMAGE) @ WEIGHTS.astype(np.float16))[1]
    actual = export_model("m.onnx", spec=format_spec()).predict(IMAGE).probability
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("shape", "axes"), [("3, 16, 16", (2, 0, 1)), ("16, 16, 3", (0, 1, 2))])
def test_image_input_without_batch_axis_is_accepted(export_model, shape, axes):
    model = onnx.load(write_linear_model(shape))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, "m.onnx")
    expected = softmax(((IMAGE / 255 - MEAN) / STD).transpose(axes).ravel() @ WEIGHTS)[1]
    actual = export_model("m.onnx", spec=format_spec()).predict(IMAGE).probability
    assert actual == pytest.approx(expected, abs=1e-5)


def format_mammogram_spec(framing):
    return format_spec(
        image__subject='"mammogram"',
        image__framing=f'"{framing}"',
        image__channels='"grey"',
        image__mean=None,
        image__std=None,
    )


@pytest.mark.parametrize("batch_size", ["n", "1", "4"])
def test_image_input_without_channel_axis_is_accepted(export_model, batch_size):
    path = write_linear_model(f"{batch_size}, 24, 32")
    image = generate_lesion(32, 24, 0)
    actual = export_model(path, spec=format_mammogram_spec("crop")).predict(image).probability
    assert actual == pytest.approx(softmax(image.ravel() / 255 @ WEIGHTS)[1], abs=1e-5)


def test_mammogram_size_is_checked_as_in_trained_bundles(export_model):
    def predict_crop(side):
        return model.predict({"image": generate_lesion(side, side, 0), "roi": (0, 0, side, side)})

    path, spec = write_linear_model(), format_mammogram_spec("crop")
    model = export_model(path, spec=spec)
    assert "size_outlier" not in predict_crop(300).reason_codes
    assert "size_outlier" in predict_crop(1600).reason_codes
    assert "no_training_check" in predict_crop(300).warning_codes
    Path("data").mkdir()
    for seed in range(12):
        cv2.imwrite(f"data/{seed}.png", generate_lesion(60 + seed, 50, seed))
    model = export_model(path, "--trained-on", "data", spec=spec)
    assert model.manifest.inputs.image.side_range == (60, 71)
    assert "size_outlier" not in predict_crop(64).reason_codes
    assert "size_outlier" in predict_crop(300).reason_codes
    assert "size_outlier" in predict_crop(20).reason_codes
    assert not predict_crop(64).warning_codes
    with pytest.raises(bcsdk.InputError, match="training had 71"):
        model.predict(generate_lesion(1600, 1600, 0))
