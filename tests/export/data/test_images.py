import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import bcsdk
from bcsdk import InputError
from bcsdk.bundle.input_spec import ImageInput
from bcsdk_export.common.threads import limit_threads
from bcsdk_export.data.images import find_images, load_images
from bcsdk_export.data.splits import DataSplit
from bcsdk_export.synthetic import stained_tissue
from support.bundles import WEIGHTS, write_image_bundle

SPEC = ImageInput(subject="histology", color=True)


def write_images(directory, *names):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stained_tissue(64, 48, seed)).save(directory / name)
    return str(directory)


def test_load_images_reads_breakhis_layout(tmp_path):
    root = write_images(
        tmp_path,
        "breast/benign/SOB/adenosis/SOB_B_A_14-22549AB/100X/SOB_B_A-14-22549AB-100-001.png",
        "breast/benign/SOB/adenosis/SOB_B_A_14-22549CD/40X/SOB_B_A-14-22549CD-40-001.png",
        "breast/malignant/SOB/ductal/SOB_M_DC_14-2523/100X/SOB_M_DC-14-2523-100-001.png",
    )
    image_set = load_images(root, SPEC)
    assert image_set.patients == ["14-22549", "14-22549", "14-2523"]
    assert image_set.truth.labels.tolist() == [0, 0, 1]
    text = image_set.describe_split(DataSplit(np.array([2]), np.array([0, 1]), []))
    assert text.endswith("2 patients, split by patient. Patients reserved: 1 benign, 0 malignant")
    assert len(load_images(root, SPEC, magnifications=[100]).images) == 2


def test_load_images_respects_thread_limit(tmp_path, monkeypatch):
    root = write_images(
        tmp_path, "benign/0.png", "benign/1.png", "malignant/0.png", "malignant/1.png"
    )
    monkeypatch.setattr("threading.Thread.start", lambda _: pytest.fail("a thread was started"))
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    with limit_threads(1):
        assert len(load_images(root, SPEC).images) == 4


def test_load_images_reads_bach_layout(tmp_path):
    names = (f"Photos/{name}/1.tif" for name in ("Benign", "InSitu", "Invasive", "Normal"))
    root = write_images(tmp_path, *names)
    image_set = load_images(root, SPEC, binary=False)
    assert image_set.truth.classes == ("normal", "benign", "in_situ", "invasive")
    assert image_set.truth.labels.tolist() == [1, 2, 3, 0]
    assert "split by image" in image_set.describe_split(DataSplit(np.arange(3), np.array([3]), []))
    assert load_images(root, SPEC).truth.labels.tolist() == [0, 1, 1, 0]


def test_duplicate_images_in_manifest_share_group(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    Image.open(tmp_path / "a.png").save(tmp_path / "copy.bmp")
    (tmp_path / "m.csv").write_text("Path;Patient;LABEL\na.png;1;B\nb.png;2;M\ncopy.bmp;3;benign\n")
    groups = load_images(str(tmp_path / "m.csv"), SPEC).groups
    assert groups[0] == groups[2] != groups[1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["benign/a.png", "malignant/b.png", "other/c.png"], "c.png: no label"),
        (["benign/a.png", "benign/b.png"], "has only benign"),
        ([], "holds no images"),
    ],
)
def test_load_images_rejects_invalid_directory(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        load_images(write_images(tmp_path, *names), SPEC)


def test_error_lists_every_unreadable_file(tmp_path):
    root = write_images(tmp_path, "benign/a.png", "malignant/b.png")
    for name in ("benign/x.png", "malignant/y.jpg"):
        (tmp_path / name).write_bytes(b"broken")
    with pytest.raises(InputError, match=r"(?s)x\.png.*y\.jpg"):
        load_images(root, SPEC)


def test_root_directory_name_is_not_a_label(tmp_path):
    root = write_images(tmp_path / "cancer", "0/a.png", "1/b.png")
    assert load_images(root, SPEC).truth.labels.tolist() == [0, 1]
    write_images(tmp_path / "cancer", "healthy/c.png")
    with pytest.raises(InputError, match=r"c\.png: no label"):
        load_images(root, SPEC)


@pytest.mark.parametrize("label", ["-1", "\N{MINUS SIGN}1", ".1", "<1", "malignant?"])
def test_label_with_significant_punctuation_is_rejected(tmp_path, label):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "m.csv").write_text(f"path,label\na.png,0\nb.png,{label}\n", encoding="utf-8")
    with pytest.raises(InputError, match="row 3: the label must be"):
        load_images(str(tmp_path / "m.csv"), SPEC)


def test_duplicate_images_with_different_labels_are_rejected(tmp_path):
    root = write_images(tmp_path, "benign/a.png", "malignant/b.png")
    Image.open(tmp_path / "benign/a.png").save(tmp_path / "malignant/copy.bmp")
    with pytest.raises(InputError, match=r"copy.bmp is labeled malignant, .*a.png, .* benign"):
        load_images(root, SPEC)


def test_prepare_images_matches_inference_preprocessing(tmp_path):
    model = bcsdk.load(write_image_bundle(tmp_path / "model.bcsdk"))
    image_set = load_images(write_images(tmp_path, "benign/a.jpg", "malignant/b.png"), SPEC)
    prepared = image_set.prepare_images(model.manifest.stages, "small")
    for image, pixels in zip(image_set.images, prepared, strict=True):
        rgb = np.asarray(Image.open(image.path))
        assert (pixels == cv2.resize(rgb, (16, 16), interpolation=cv2.INTER_LINEAR_EXACT)).all()
        expected = softmax(pixels.mean(axis=(0, 1)) @ WEIGHTS)[1]
        assert model.predict(image.path).probability == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("allow_unlabeled", [False, True])
def test_bach_slides_and_test_set_are_skipped(tmp_path, caplog, allow_unlabeled):
    photos = [f"ICIAR2018_BACH_Challenge/Photos/{name}/1.tif" for name in ("Benign", "InSitu")]
    for name in (
        *photos,
        "ICIAR2018_BACH_Challenge/WSI/A01.svs",
        "ICIAR2018_BACH_Challenge/WSI/gt_thumbnails/A01.png",
        "ICIAR2018_BACH_Challenge_TestDataset/Photos/test0.tif",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    spec = ImageInput(subject="histology", color=True)
    for root in tmp_path, tmp_path / "ICIAR2018_BACH_Challenge":
        labeled = find_images(str(root), spec, allow_unlabeled=allow_unlabeled)
        assert labeled.labels == ["benign", "in_situ"]
    assert "WSI: skipped 2 files" in caplog.text
