"""What a model's file or config records about its labels and preprocessing."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from scipy.special import softmax
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bcsdk_export.synthetic import stained_tissue

RNG = np.random.default_rng(0)
ROWS = RNG.normal([60, 2.5], [14, 1], (200, 2)).astype(np.float32)
LABELS = ((ROWS[:, 0] - 60) / 14 + ROWS[:, 1] - 3 + RNG.normal(0, 0.5, 200) > 0).astype(int)
CLASSES = 'classes = ["benign", "malignant"]\n'
COLUMNS = 'table.columns = ["age", "density"]\n'
IMAGE = stained_tissue(52, 40, 3)
WEIGHTS = RNG.normal(0, 0.03, (3 * 16 * 16, 2)).astype(np.float32)
IMAGE_SPEC = 'output = "logits"\nimage.subject = "histology"\n'
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TIMM_CONFIG = {
    "input_size": [3, 16, 16],
    "interpolation": "bicubic",
    "crop_pct": 0.8,
    "crop_mode": "center",
    "mean": MEAN,
    "std": STD,
}


def save_estimator(estimator, labels=LABELS, **options):
    model = make_pipeline(StandardScaler(), estimator).fit(ROWS, labels)
    onnx.save(to_onnx(model, ROWS[:1], options={id(estimator): options}), "m.onnx")
    return model


def save_image_model(path="m.onnx", **metadata):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        net (float[n, 3, 16, 16] x) => (float[n, 2] y) {
            flat = Flatten (x)
            y = MatMul (flat, weights)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def assert_input_equals(model, expected_input):
    expected = softmax(np.ravel(expected_input) @ WEIGHTS)[1]
    assert model.predict(IMAGE).probability == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_scores_that_contradict_label_output_are_rejected(export_model, kernel):
    save_estimator(SVC(kernel=kernel))
    error = export_model.get_error("m.onnx", spec=CLASSES + COLUMNS + 'output = "logits"')
    assert "scores contradict its own label output" in error


@pytest.mark.parametrize(
    ("estimator", "output"),
    [
        (LogisticRegression(), "logits"),
        (CalibratedClassifierCV(SVC(), ensemble=False), "probabilities"),
        (KNeighborsClassifier(), "probabilities"),
    ],
)
@pytest.mark.parametrize("labels", [LABELS, 2 + 2 * LABELS], ids=["0 and 1", "2 and 4"])
def test_consistent_estimator_keeps_its_labels(export_model, estimator, output, labels):
    source = save_estimator(
        estimator, labels, **({"raw_scores": True} if output == "logits" else {})
    )
    model = export_model("m.onnx", spec=f'{CLASSES}{COLUMNS}output = "{output}"')
    actual = [result.label == "malignant" for result in model.predict_many(ROWS)]
    assert actual == (source.predict(ROWS) == labels.max()).tolist()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator", [LogisticRegression(), MLPClassifier(4, random_state=0)])
@pytest.mark.parametrize("has_zip_map", [True, False])
@pytest.mark.parametrize("names", [("normal", "cancer"), ("healthy", "Malignant"), ("b", "M")])
def test_class_names_of_graph_are_checked(export_model, estimator, has_zip_map, names):
    # scikit-learn sorts the names, so the malignant class is the first output.
    source = save_estimator(estimator, np.take(names, LABELS), zipmap=has_zip_map)
    spec = COLUMNS + 'output = "probabilities"\n'
    assert f"names its outputs {names[1]}, {names[0]}" in export_model.get_error(
        "m.onnx", spec=spec + CLASSES
    )
    for keys in ('classes = ["malignant", "benign"]', f'malignant = ["{names[1]}"]'):
        actual = [
            r.probability for r in export_model("m.onnx", spec=spec + keys).predict_many(ROWS)
        ]
        np.testing.assert_allclose(actual, source.predict_proba(ROWS)[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("config", "metadata"),
    [
        ({"id2label": {"1": "benign", "0": "malignant"}}, {}),
        ({"label_names": ["malignant", "benign"]}, {}),
        ({}, {"names": "{0: 'malignant', 1: 'benign'}"}),
    ],
)
def test_class_names_of_config_are_checked(export_model, config, metadata):
    Path("config.json").write_text(json.dumps(config | {"pretrained_cfg": TIMM_CONFIG}))
    path = save_image_model(**metadata)
    assert "names its outputs" in export_model.get_error(path, spec=IMAGE_SPEC + CLASSES)
    assert export_model(path, spec=IMAGE_SPEC).manifest.classes == ("malignant", "benign")


@pytest.mark.parametrize("changes", [{}, {"crop_mode": "squash", "crop_pct": 1.0}])
def test_timm_config_matches_timm_transform(export_model, changes):
    from timm.data import create_transform

    Path("config.json").write_text(json.dumps({"pretrained_cfg": TIMM_CONFIG | changes}))
    model = export_model(save_image_model(), spec=IMAGE_SPEC + CLASSES)
    assert_input_equals(model, create_transform(**TIMM_CONFIG | changes)(Image.fromarray(IMAGE)))


@pytest.mark.parametrize(
    ("config", "scaled_size"),
    [
        ({"size": 16}, (16, 16)),
        ({"size": {"height": 16, "width": 16}}, (16, 16)),
        ({"size": 16, "crop_pct": 0.8}, (26, 20)),
        ({"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16}, (26, 20)),
    ],
)
def test_processor_config_supplies_preprocessing(export_model, config, scaled_size):
    config |= {"resample": 2, "image_mean": MEAN, "image_std": STD}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    Path("onnx").mkdir()
    model = export_model(save_image_model("onnx/model.onnx"), spec=IMAGE_SPEC + CLASSES)
    pixels = np.asarray(Image.fromarray(IMAGE).resize(scaled_size, Image.Resampling.BILINEAR))
    left, top = ((side - 16) // 2 for side in scaled_size)
    pixels = pixels[top : top + 16, left : left + 16]
    assert_input_equals(model, ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1))


@pytest.mark.parametrize(
    "line",
    [
        'channels = "bgr"',
        "mean = [0.5]",
        "std = [1]",
        'resize = "area"',
        "shorter = 16",
        "range = [0, 255]",
    ],
)
def test_key_that_contradicts_config_is_rejected(export_model, line):
    Path("config.json").write_text(json.dumps({"pretrained_cfg": TIMM_CONFIG}))
    error = export_model.get_error(save_image_model(), spec=f"{IMAGE_SPEC}{CLASSES}image.{line}")
    assert f"image.{line.replace(' =', ' is')[:8]}" in error and "but config.json has" in error


def test_equivalent_normalization_is_accepted(export_model):
    config = TIMM_CONFIG | {"mean": [0.5] * 3, "std": [0.5] * 3}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": config}))
    export_model(save_image_model(), spec=IMAGE_SPEC + CLASSES + "image.range = [-1, 1]")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not valid JSON"),
        ('{"size": [1]}', "preprocessor_config.json is not valid"),
        ('{"size": 16, "resample": 1}', "lanczos interpolation, which bcsdk does not reproduce"),
    ],
)
def test_unusable_config_is_named(export_model, content, message):
    Path("preprocessor_config.json").write_text(content)
    assert message in export_model.get_error(save_image_model(), spec=IMAGE_SPEC + CLASSES)


def test_onnx_image_metadata_supplies_channels_and_range(export_model):
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}
    path = save_image_model(**metadata)
    spec = IMAGE_SPEC + CLASSES + 'image.resize = "pillow_bicubic"\n'
    assert "ONNX metadata has" in export_model.get_error(path, spec=spec + 'image.channels = "rgb"')
    pixels = np.asarray(Image.fromarray(IMAGE).resize((16, 16)))[..., ::-1]
    assert_input_equals(export_model(path, spec=spec), pixels.transpose(2, 0, 1) / 127.5 - 1)
