import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from bcsdk import InputError
from bcsdk.images import read_image
from bcsdk_export.data.cbis import read_cbis
from bcsdk_export.recipes.preprocessing import load_mammograms
from bcsdk_export.synthetic import generate_breast, generate_lesion
from support.images import make_dicom_dataset

HEADER = ["patient_id", "pathology", "image file path", "cropped image file path"]
TABLE_NAME = "mass_case_description_train_set.csv"
# The patient, the view, the lesion number and the pathology.
LESIONS = [
    ("P_00001", "LEFT_CC", 1, "MALIGNANT"),
    ("P_00001", "LEFT_CC", 2, "BENIGN"),
    ("P_00001", "LEFT_MLO", 1, "MALIGNANT"),
    ("P_00002", "RIGHT_CC", 1, "BENIGN_WITHOUT_CALLBACK"),
]


def write_dicom(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_dicom_dataset(pixels).save_as(path, enforce_file_format=True)


def make_crop(seed):
    return generate_lesion(40, 30, seed).astype(np.uint16) * 200


@pytest.fixture
def cbis_directory(tmp_path):
    """A download, whose directory and file names differ from those in the table."""
    root = tmp_path / "manifest-1/CBIS-DDSM"
    rows = []
    for seed, (patient, view, number, pathology) in enumerate(LESIONS):
        name = f"Mass-Training_{patient}_{view}"
        whole_path = root / name / "07-20-2016-DDSM-NA-1/1.000000-full mammogram images-2/1-1.dcm"
        write_dicom(whole_path, generate_breast(160, 200, seed))
        study = root / f"{name}_{number}/07-21-2016-DDSM-NA-3"
        # Either file may sort first, be the larger one, or be in a separate series.
        mask = np.tri(20 if seed % 2 else 200, dtype=np.uint8) * 255
        write_dicom(study / f"1.000000-ROI mask images-4/1-{seed % 2 + 1}.dcm", mask)
        series = "cropped images-5" if seed == 2 else "ROI mask images-4"
        write_dicom(study / f"1.000000-{series}/1-{2 - seed % 2}.dcm", make_crop(seed))
        suffix = "1.3.6.1/1.3.6.2/000000.dcm\n"
        rows.append([patient, pathology, f"{name}/{suffix}", f"{name}_{number}/{suffix}"])
    with open(tmp_path / TABLE_NAME, "w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])
    return tmp_path


def test_crops_are_distinguished_from_masks_by_content(cbis_directory):
    image_set = load_mammograms("test", str(cbis_directory), "auto").data
    assert (image_set.spec.framing, image_set.spec.side_range) == ("crop", (40, 40))
    assert image_set.truth.labels.tolist() == [1, 0, 1, 0]
    assert image_set.groups.tolist() == [0, 0, 0, 1]
    for row in range(len(LESIONS)):
        assert np.corrcoef(image_set.read_pixels(row).ravel(), make_crop(row).ravel())[0, 1] > 0.999


def test_box_is_stretched_like_training_crops(cbis_directory):
    task = load_mammograms("test", str(cbis_directory), "crop")
    stage = task.builder.stages[-1]
    assert stage.name == task.source
    unstretched = generate_lesion(40, 30, 0)  # as a box in a whole image
    expected = read_image(task.data.images[0].source) / 257
    assert np.abs(unstretched - expected).max() > 30
    np.testing.assert_allclose(task.builder.build_reference(stage)(unstretched), expected, atol=1)


def test_whole_image_is_malignant_if_any_lesion_is(cbis_directory):
    image_set = load_mammograms("test", str(cbis_directory / TABLE_NAME), "whole").data
    assert image_set.truth.labels.tolist() == [1, 1, 0]
    assert image_set.sizes.tolist() == [[200, 160]] * 3


def test_table_saved_by_spreadsheet_is_read(cbis_directory):
    path = cbis_directory / TABLE_NAME
    text = path.read_text().replace(",", ";").replace("/", "\\").replace("pathology", "Pathology")
    path.write_text("Masses\n\n" + text, "utf-16")
    image_set = load_mammograms("test", str(cbis_directory), "auto").data
    assert image_set.truth.labels.tolist() == [1, 0, 1, 0]


def test_partial_download_is_read_with_warning(cbis_directory, caplog):
    shutil.rmtree(next(cbis_directory.rglob("*_LEFT_MLO_1")))
    assert len(load_mammograms("test", str(cbis_directory), "auto").data.images) == 3
    assert "skipped 1 of 4 lesions" in caplog.text


def test_lesion_without_crop_is_rejected(cbis_directory):
    shutil.rmtree(next(cbis_directory.rglob("*cropped images*")))
    with pytest.raises(InputError, match="P_00001_LEFT_MLO_1: expected a cropped image"):
        load_mammograms("test", str(cbis_directory), "auto")


def test_official_tables_are_read(real_data):
    with pytest.raises(InputError, match="none of the 2864 lesions"):
        load_mammograms("test", str(real_data / "cbis-descriptions"), "auto")


def add_calcification(directory, pathology):
    """List P_00002's mammogram, whose mass is benign, again with a calcification."""
    name = "Calc-Test_P_00002_RIGHT_CC"
    shutil.copytree(next(directory.rglob("*_P_00002_RIGHT_CC")), directory / name)
    with open(directory / "calc_case_description_test_set.csv", "w", newline="") as file:
        row = ["P_00002", pathology, f"{name}/1/2/0.dcm", f"{name}_1/1/3/0.dcm"]
        csv.writer(file).writerows([HEADER, row])


@pytest.mark.parametrize("table_name", ["", TABLE_NAME])
@pytest.mark.parametrize(("pathology", "label"), [("BENIGN", "benign"), ("MALIGNANT", "malignant")])
def test_image_in_both_sets_is_one_case(cbis_directory, table_name, pathology, label):
    add_calcification(cbis_directory, pathology)
    labeled = read_cbis(str(cbis_directory / table_name), whole_images=True)
    assert sorted(zip(labeled.patients, labeled.labels, strict=True)) == [
        *[("P_00001", "malignant")] * 2,
        ("P_00002", label),
    ]


def test_manifest_of_nbia_paths_is_grouped_by_patient_and_image(cbis_directory):
    add_calcification(cbis_directory, "MALIGNANT")
    rows = [
        (path, "benign" if "Mass" in str(path) and "MLO" in str(path) else "malignant")
        for path in sorted(cbis_directory.rglob("*full mammogram*/*.dcm"))
    ]
    rows[-1] = rows[-1][0], "benign"  # P_00002's mass
    with open(path := cbis_directory / "images.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    image_set = load_mammograms("test", str(path), "whole").data
    assert image_set.patients == ["P_00002", "P_00001", "P_00001"]
    assert image_set.truth.labels.tolist() == [1, 1, 0]


@pytest.mark.parametrize("data_path", ["", "csv", f"csv/{TABLE_NAME}"])
def test_kaggle_jpeg_copy_is_read(tmp_path, data_path):
    def write_jpeg(name, pixels):
        (path := tmp_path / "jpeg" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)

    rows = []
    for seed, (patient, view, number, pathology) in enumerate(LESIONS):
        name = f"Mass-Training_{patient}_{view}"
        write_jpeg(f"1.3.{seed}/1-1.jpg", generate_breast(160, 200, seed))
        # The mask is the smaller file, and the second crop is in its mask's series.
        write_jpeg(f"1.4.{seed}/1-2.jpg", np.tri(12, dtype=np.uint8) * 255)
        write_jpeg(f"1.{5 if seed == 1 else 4}.{seed}/2-3.jpg", generate_lesion(80, 60, seed))
        series = f"{name}/1.2/1.3", f"{name}_{number}/1.2/1.4", f"{name}_{number}/1.2/1.5"
        rows.append([patient, pathology, *(f"{path}.{seed}/000000.dcm\n" for path in series)])
    (tmp_path / "csv").mkdir()
    with open(tmp_path / "csv" / TABLE_NAME, "w", newline="") as file:
        csv.writer(file).writerows([[*HEADER, "ROI mask file path"], *rows])
    crops = load_mammograms("test", str(tmp_path / data_path), "auto").data
    assert crops.sizes.tolist() == [[60, 80]] * 4
    assert (crops.truth.labels.tolist(), crops.groups.tolist()) == ([1, 0, 1, 0], [0, 0, 0, 1])
    whole_images = load_mammograms("test", str(tmp_path / data_path), "whole").data
    assert whole_images.truth.labels.tolist() == [1, 1, 0]


def test_official_whole_images_are_merged_across_sets(real_data):
    views = {
        (row["patient_id"], row["left or right breast"], row["image view"])
        for path in (real_data / "cbis-descriptions").iterdir()
        for row in csv.DictReader(path.read_text().splitlines(keepends=True))
    }
    with pytest.raises(InputError, match=f"none of the {len(views)} whole images"):
        read_cbis(str(real_data / "cbis-descriptions"), whole_images=True)
