import os
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from bcsdk import load
from bcsdk.cli.main import main
from bcsdk_export.common.config import load_config
from bcsdk_export.networks import cross_validation
from bcsdk_export.networks.schedule import Phase
from bcsdk_export.recipes import histology
from bcsdk_export.training.job import Job
from support.tissue import make_tissue_image, save_image, write_breakhis

TRAIN = ["train", "histology", "data", "-o", "out.bcsdk", "--config", "small.toml"]
TRAIN += ["--threads", "1"]
SMALL = """
backbone = "test_efficientnet"
size = 32
folds = 2
[training]
pretrained = false
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(SMALL)
    write_breakhis(tmp_path / "data")


def train_model(preset, **changes):
    config = load_config(histology.PRESETS[preset], "small.toml")
    config = replace(config, training=replace(config.training, **changes))
    return histology.train_image_model(Job("histology", "data", "out.bcsdk", config))


def test_interrupted_training_resumes_and_generalizes(monkeypatch, capsys):
    calls = []
    fit = cross_validation.fit

    def interrupt_once(*arguments, **options):
        calls.append(options["checkpoint"].stem)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return fit(*arguments, **options)

    monkeypatch.setattr(cross_validation, "fit", interrupt_once)
    assert main(TRAIN) == 130
    assert main(TRAIN) == 0
    assert calls == ["fold-0", "fold-1", "fold-1", "fold-2"]
    assert sorted(os.listdir()) == [
        "data",
        "out.bcsdk",
        "out.bcsdk.patients.json",
        "out.training.html",
        "small.toml",
    ]
    report = capsys.readouterr().out
    assert "12 patients, split by patient" in report
    assert "Differences: histology minus" in report
    assert "linear probe, reserved" in report

    model = load("out.bcsdk")
    for grade, label in enumerate(["benign", "malignant"]):
        assert [model.predict(make_tissue_image(grade, seed)).label for seed in (901, 902)] == [
            label
        ] * 2


def test_early_stopping_uses_disjoint_patients(monkeypatch):
    calls = []
    fit = cross_validation.fit

    def record_fit(networks, loader, labels, rows, schedule, validation, **options):
        calls.append((rows, validation))
        schedule = replace(schedule, phases=(Phase(2, 1e-3),))
        return fit(networks, loader, labels, rows, schedule, validation=validation, **options)

    monkeypatch.setattr(cross_validation, "fit", record_fit)
    model = train_model("paper")
    assert len(model.data.images) == 24  # 100x only
    groups = model.data.groups
    split = model.split
    held_out_sets = [*(held_out for _, held_out in split.folds), split.test]
    for (rows, validation), held_out in zip(calls, held_out_sets, strict=True):
        parts = [set(groups[part]) for part in (rows, validation, held_out)]
        assert all(parts)
        assert sum(map(len, parts)) == len(set.union(*parts))
        assert not set(groups[split.test]) & (parts[0] | parts[1])


def test_weights_are_independent_of_test_set():
    def get_weights(model):
        (member,) = model.result.builder.members.values()
        return member.network.state_dict()

    first = train_model("quick", views=1)
    for row in first.split.test:
        save_image(make_tissue_image(0.5, 1000 + row), Path(first.data.images[row].path))
    second = train_model("quick", views=1)
    np.testing.assert_array_equal(first.split.test, second.split.test)
    torch.testing.assert_close(get_weights(first), get_weights(second))
    assert first.result.builder.stages == second.result.builder.stages


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("folds = 9", "too few patients"),
        ('backbone = "efficientnet_b00"', "not a timm model"),
        ("magnifications = [400]", "no images at the magnifications"),
        ("[training.schedule]\nphases = []", "phases"),
        ("[training]\ndropout = 1.5", "dropout"),
    ],
)
def test_train_rejects_invalid_config(config, message, capsys):
    Path("small.toml").write_text(config if "folds" in config else f"folds = 2\n{config}")
    assert main(TRAIN) != 0
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["data", "small.toml"]
