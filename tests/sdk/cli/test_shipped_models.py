"""The bundles in the package, used as a newcomer uses them."""

import json
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest

import bcsdk
from bcsdk.bundle import SHIPPED_BUNDLES, Bundle
from bcsdk.cli.main import main
from bcsdk_export.bundling.patient_file import is_patient_list_missing, read_manifest_with_patients
from bcsdk_export.synthetic import generate_breast

EXAMPLES = Path(__file__).parents[3] / "examples"
IMAGE_MODELS = ["lymph-node", "mammo-mass"]


def test_models_lists_every_bundle_under_12_mb(capsys):
    assert main(["models", "--json"]) == 0
    models = json.loads(capsys.readouterr().out)
    assert [model["name"] for model in models] == ["wdbc", *IMAGE_MODELS]
    assert all(Path(m["path"]).stat().st_size == m["size_bytes"] < 12e6 for m in models)
    assert main(["models"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["name", "wdbc", *IMAGE_MODELS]


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_bundle_passes_self_test_and_matches_its_config(name):
    assert main(["inspect", name, "--check", "--threads=1"]) == 0
    config = tomllib.loads((EXAMPLES / f"shipped-models/{name}.toml").read_text())
    with Bundle(SHIPPED_BUNDLES[name]) as bundle:
        manifest = read_manifest_with_patients(bundle)
    assert manifest.balanced and not is_patient_list_missing(manifest)
    assert config["credit"] in manifest.card.training_data
    assert set(config["notes"]) <= set(manifest.card.notes)


def test_lymph_node_labels_example_tiles_and_slide(tmp_path):
    model = bcsdk.load("lymph-node", threads=1)
    assert model.predict(EXAMPLES / "tiles/normal.jpg").label == "benign"
    assert model.predict(EXAMPLES / "tiles/metastasis.jpg").label == "malignant"
    assert model.predict_slide(EXAMPLES / "lymph-node.tif", tmp_path).label == "malignant"
    assert (tmp_path / "lymph-node/heatmap.png").exists()


def test_mammo_mass_pads_and_scales_box_as_its_training_crops():
    model = bcsdk.load("mammo-mass", threads=1, profile="exact")
    image = generate_breast(1024, 1024, 0)
    crop = cv2.normalize(image[360:600, 60:260], None, 0, 255, cv2.NORM_MINMAX)
    assert not np.array_equal(crop, image[360:600, 60:260])
    result = model.predict({"image": image, "roi": (100, 400, 120, 160)})
    assert result.probability == pytest.approx(model.predict(crop).probability, abs=1e-6)
