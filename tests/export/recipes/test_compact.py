from pathlib import Path

import numpy as np
import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk_export.common.config import apply_overrides
from bcsdk_export.networks import compact
from bcsdk_export.recipes import load_recipe
from bcsdk_export.synthetic import generate_lesion
from bcsdk_export.training.job import Job
from bcsdk_export.training.untrained import build_untrained_model, write_csv
from support.tissue import make_tissue_image, save_image

SMALL = """
folds = 3
[training]
backbone = "test_resnet"
pretrained = false
last_stage = 1
size = 32
schedule = {batch_size = 8, phases = [{epochs = 8, learning_rate = 0.01}]}
"""
PATIENT_COUNT = 20


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(create_image, extra_images=()):
    """Each patient has one image of each class."""
    images = [create_image(index % 2, index) for index in range(2 * PATIENT_COUNT)]
    rows = []
    for index, pixels in enumerate([*images, *extra_images]):
        save_image(pixels, Path(f"{index}.png"))
        rows.append((f"{index}.png", index % 2, index // 2))
    return write_csv(Path("data.csv"), ("path", "label", "patient"), rows)


def create_job(name, toml, data_path="data.csv"):
    config = apply_overrides(load_recipe(name).presets["quick"], toml)
    return Job(name, data_path, "out.bcsdk", config)


def test_lymph_node_skips_background_and_declares_tile_geometry(caplog, capsys):
    write_manifest(make_tissue_image, [np.full((64, 64, 3), 240, np.uint8)])
    Path("small.toml").write_text(f'mpp = 0.5\nnotes = ["License: CC0."]\n{SMALL}')
    argv = ["lymph-node", "data.csv", "-o", "out.bcsdk", "--config", "small.toml", "--threads=1"]
    assert main(["train", *argv]) == 0
    assert "skipped 1 of 41 images" in caplog.text + capsys.readouterr().err
    model = bcsdk.load("out.bcsdk")
    spec = model.manifest.inputs.image
    assert (spec.mpp, spec.tile_size) == (0.5, 64)
    assert "License: CC0." in model.manifest.card.notes
    assert model.manifest.card.metrics["lymph-node, reserved"]["auc"][0] > 0.9
    assert model.predict(make_tissue_image(1, 100)).label == "malignant"
    assert model.predict(make_tissue_image(0, 101)).label == "benign"
    assert "size_outlier" in model.predict(make_tissue_image(0, 102, 256, 256)).reason_codes


def test_lymph_node_rejects_tiles_of_different_sizes():
    write_manifest(make_tissue_image, [make_tissue_image(0, 0, 96, 96)])
    with pytest.raises(bcsdk.InputError, match="one size, but the sides range from 64 to 96"):
        load_recipe("lymph-node").train(create_job("lymph-node", SMALL))


def test_members_are_trained_without_their_fold_or_test_patients(monkeypatch):
    write_manifest(lambda _, seed: generate_lesion(48, 48, seed))
    training_rows = []
    monkeypatch.setattr(compact, "fit", lambda *args, **_: training_rows.append(args[3]))
    job = create_job("mammo-mass", f"members = 2\n{SMALL}")
    result = load_recipe("mammo-mass").train(job)
    split = job.plan_split(result.images.truth, 3)
    assert len(training_rows) == len(result.builder.members) == 2
    for rows, (_, validation) in zip(training_rows, split.folds, strict=False):
        assert set(rows // 2).isdisjoint(np.concatenate([validation, split.test]) // 2)
    validation_count = len(split.folds[0][1]) + len(split.folds[1][1])
    assert len(result.held_out.repeats[0].truth.labels) == validation_count
    assert len(result.held_out.test_set.truth.labels) == len(split.test)


def test_untrained_mammo_mass_keeps_every_member():
    job = create_job("mammo-mass", f"members = 3\n{SMALL}")
    assert len(build_untrained_model(load_recipe("mammo-mass"), job).builder.members) == 3


def test_config_rejects_more_members_than_folds():
    with pytest.raises(bcsdk.UsageError, match="members must be at most folds, 3; got 4"):
        create_job("mammo-mass", f"members = 4\n{SMALL}")


def test_train_rejects_missing_preset(capsys):
    assert main(["train", "lymph-node", "--untrained", "--preset=paper", "-o", "out.bcsdk"]) == 2
    assert "has no preset paper" in capsys.readouterr().err
