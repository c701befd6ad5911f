"""Which crops, boxes and whole images each kind of bundle accepts."""

import csv
import io
import json
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from pydicom import uid

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.cli.main import main
from bcsdk.images import Picture, read_picture
from bcsdk.inputs import image_validation
from bcsdk.inputs.image_validation import detect_whole_mammogram
from bcsdk.stages import Join, LbpHistogram, Network
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_export.synthetic import generate_breast, generate_lesion
from support.bundles import write_image_bundle
from support.images import encode_dicom, make_dicom_dataset

WHOLE_IMAGE = generate_breast(256, 256, 0)
BOXES = (20, 100, 40, 40), (60, 90, 30, 50)


def write_texture_bundle(path, framing, side_range, **spec_fields):
    builder = OnnxGraphBuilder(10)
    logits = builder.add_affine(
        builder.input_name, np.random.default_rng(0).normal(0, 3, (10, 2)), [0, 0]
    )
    spec = ImageInput(
        subject="mammogram", color=False, framing=framing, side_range=side_range, **spec_fields
    )
    points = {"standard": OperatingPoint(0.5, (0.5, 0.5))}
    return write_image_bundle(
        path,
        onnx.load_from_string(builder.serialize([builder.add_node("Softmax", logits)])),
        inputs=InputSpec(spec),
        stages=(
            LbpHistogram(inputs=("image",), outputs=("lbp",)),
            Join(inputs=("lbp",), outputs=("rows",)),
            Network(inputs=("rows",), outputs=("net",), file="net.onnx"),
        ),
        decisions={"net": Decision(probabilities="net", operating_points=points)},
    )


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(WHOLE_IMAGE).save("whole.png")
    write_texture_bundle("whole.bcsdk", "whole", (256, 256))
    write_texture_bundle("crop.bcsdk", "crop", (12, 126))


@pytest.fixture
def model():
    return bcsdk.load("crop.bcsdk")


def crop_box(box):
    x, y, width, height = box
    return WHOLE_IMAGE[y : y + height, x : x + width]


def run_infer(*argv):
    status = main(["infer", *argv, "-o", "out.jsonl"])
    with open("out.jsonl") as file:
        return status, [json.loads(line) for line in file]


@pytest.mark.parametrize(
    "pixels",
    [
        WHOLE_IMAGE,
        WHOLE_IMAGE[:, ::-1],
        WHOLE_IMAGE.astype(np.uint16) * 257,
        WHOLE_IMAGE.clip(14),
        WHOLE_IMAGE[16:-16, :160],
        np.pad(WHOLE_IMAGE, 16, constant_values=255),
    ],
    ids=["left", "right", "16 bits", "gray background", "cropped to the breast", "white border"],
)
def test_crop_model_rejects_whole_breast(model, pixels):
    with pytest.raises(bcsdk.InputError, match=r"whole breast.*--roi"):
        model.predict(pixels)


def test_crop_model_rejects_full_field_without_background(model):
    dataset = make_dicom_dataset(
        generate_lesion(64, 64, 0), uid.ExplicitVRLittleEndian, SeriesDescription="full mammogram"
    )
    dataset.save_as("scan.dcm", enforce_file_format=True)
    with pytest.raises(bcsdk.InputError, match="full-field"):
        model.predict("scan.dcm")
    assert model.predict({"image": "scan.dcm", "roi": "0,0,32,32"}).status == "ok"
    with pytest.raises(bcsdk.InputError, match="1600 pixels long, where training had 126"):
        model.predict(np.tile(generate_lesion(100, 100, 0), (16, 12)))


def test_crop_model_accepts_crops(model):
    near_skin = generate_breast(1024, 1024, 0)[120:420, 200:500]
    assert (near_skin == 0).mean() > 0.15
    for pixels in (
        generate_lesion(34, 34, 0),
        generate_lesion(900, 700, 0),
        WHOLE_IMAGE[60:180, 90:210],
    ):
        assert model.predict(pixels).status == "ok"
    assert detect_whole_mammogram(Picture(near_skin), max_crop_side=800) is None


def test_whole_image_model_rejects_boxes_and_crops(capsys):
    model = bcsdk.load("whole.bcsdk")
    assert model.predict("whole.png").status == "ok"
    for case in (
        {"image": "whole.png", "roi": BOXES[0]},
        crop_box(BOXES[0]),
        generate_lesion(300, 300, 0),
    ):
        with pytest.raises(bcsdk.InputError, match="requires whole mammograms"):
            model.predict(case)
    assert main(["infer", "whole.bcsdk", "whole.png", "--roi", "1,2,30,40"]) == 2
    assert "whole mammograms" in capsys.readouterr().err


def test_header_that_says_cropped_overrides_size(model):
    data = encode_dicom(
        np.tile(generate_lesion(100, 100, 0), (15, 15)), SeriesDescription="cropped"
    )
    assert model.predict(data).status == "ok"
    with pytest.raises(bcsdk.InputError, match="header says that it is a crop"):
        bcsdk.load("whole.bcsdk").predict(data)


def test_special_view_needs_review(model):
    pixels = generate_lesion(64, 64, 0)
    assert not model.predict(encode_dicom(pixels)).review
    result = model.predict(encode_dicom(pixels, PartialView="YES"))
    assert result.review
    assert list(result.reasons) == ["the image is not a standard screening view: partial"]


def test_all_box_formats_select_same_crop(model):
    box = BOXES[1]
    box_columns = dict(zip(("x", "y", "width", "height"), box, strict=True))
    forms = [
        box_columns,
        *({"roi": r} for r in (box, list(box), np.array(box), "60, 90,30,50", box_columns)),
    ]
    results = list(model.predict_many({"image": "whole.png", **form} for form in forms))
    assert {result.id for result in results} == {"whole.png@60,90,30,50"}
    assert {result.probability for result in results} == {model.predict(crop_box(box)).probability}


@pytest.mark.parametrize(
    ("box", "padded_box"),
    [
        ((60, 90, 20, 40), (50, 80, 40, 60)),
        ((4, 100, 40, 20), (0, 90, 54, 40)),
        ((20, 170, 80, 80), (0, 150, 120, 106)),
    ],
)
def test_box_margin_is_added_and_clipped_to_image(model, box, padded_box):
    write_texture_bundle("margin.bcsdk", "crop", (12, 126), box_margin=0.25)
    padding_model = bcsdk.load("margin.bcsdk")
    expected = model.predict(crop_box(padded_box)).probability
    assert padding_model.predict({"image": "whole.png", "roi": box}).probability == expected
    assert padding_model.predict(crop_box(padded_box)).probability == expected


@pytest.mark.parametrize(
    ("box_fields", "message"),
    [
        ({"roi": "1,2,3"}, "needs all of x, y, width and height"),
        ({"roi": [list(box) for box in BOXES]}, "needs all of"),
        ({"roi": 7}, "needs all of"),
        ({"roi": "a,b,c,d"}, "in pixels; got 'a,b,c,d'"),
        ({"roi": (250, 0, 30, 30)}, "does not lie inside the 256x256"),
        ({"roi": BOXES[0], "x": 1}, "seems to belong to a box"),
        ({"roi": BOXES[0], "x": 1, "y": 1, "width": 30, "height": 30}, "given twice"),
    ],
)
def test_invalid_box_fails_only_its_case(model, box_fields, message):
    (result,) = model.predict_many([{"id": "one", "image": "whole.png", **box_fields}])
    assert (result.id, result.status) == ("one", "error")
    assert message in result.error


def test_boxes_of_one_file_decode_it_once(model, monkeypatch):
    expected = [model.predict(crop_box(box)).probability for box in BOXES]
    decoded_paths = []
    monkeypatch.setattr(
        image_validation, "read_picture", lambda s: decoded_paths.append(s) or read_picture(s)
    )
    status, results = run_infer(
        "crop.bcsdk", "whole.png", "--roi=20,100,40,40", "--roi=60,90,30,50"
    )
    assert (status, decoded_paths) == (0, ["whole.png"])
    assert [r["id"] for r in results] == ["whole.png@20,100,40,40", "whole.png@60,90,30,50"]
    assert [r["probability"] for r in results] == pytest.approx(expected, abs=1e-5)


def test_case_box_overrides_roi_option(monkeypatch):
    lines = b'whole.png\n{"image": "whole.png", "roi": [60, 90, 30, 50]}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    _, results = run_infer("crop.bcsdk", "-", "--roi", "20,100,40,40")
    assert [r["id"] for r in results] == ["whole.png@20,100,40,40", "whole.png@60,90,30,50"]


def test_real_crops_are_accepted_and_real_whole_images_detected(real_data, model):
    directory = real_data / "cbis-mass"
    with open(directory / "whole.csv") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        path = directory / row.pop("path")
        (crop,) = (directory / "crops").glob(f"{path.stem}_*")
        assert model.predict({"image": path, **row}).probability == model.predict(crop).probability
        assert detect_whole_mammogram(read_picture(path))
    assert all(
        r.status == "ok" for r in model.predict_many(sorted((directory / "crops").iterdir()))
    )
    (crop,) = (real_data / "dicom/mammograms").glob("Calc-*")
    assert model.predict(crop).status == "ok"


def test_real_crops_beside_skin_are_not_whole_images(real_data):
    paths = sorted((real_data / "cbis-crops/images").iterdir())
    assert paths and not [path for path in paths if detect_whole_mammogram(read_picture(path))]
