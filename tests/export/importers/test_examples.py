"""The manual's import commands, on the models that examples/own-models trains."""

import json
import re
import runpy
import shutil
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import torch

from bcsdk.cli.main import main

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_command(capfd, command, expected_statuses=(0,)):
    assert main(command.split()) in expected_statuses
    return capfd.readouterr().out


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples") / "own-models")


def test_tree_example_matches_lightgbm(example_directory, capfd):
    runpy.run_path("trees.py")
    run_command(capfd, "export lightgbm.txt -o trees.bcsdk")
    lines = run_command(capfd, "infer trees.bcsdk ../cases.csv --format jsonl").splitlines()
    rows = np.loadtxt("../cases.csv", delimiter=",", skiprows=1, usecols=range(1, 31))
    expected = lightgbm.Booster(model_file="lightgbm.txt").predict(rows)
    np.testing.assert_allclose([json.loads(line)["probability"] for line in lines], expected, 1e-5)
    run_command(capfd, "export --spec ensemble.toml -o ensemble.bcsdk")
    run_command(
        capfd, "infer ensemble.bcsdk ../cases.csv --rule weighted --operating-point screening"
    )
    assert "Self-test passed" in run_command(capfd, "inspect ensemble.bcsdk --check")


def test_network_example_matches_pytorch(example_directory, capfd):
    example = runpy.run_path("network.py", run_name="__main__")
    paths = sorted(Path("slides/new").rglob("*.png"))[::20]
    with torch.no_grad():
        logits = example["model"](torch.stack([*map(example["preprocess_image"], paths)]))
    for name, data in (("network.pt2", "--trained-on slides/train"), ("network.onnx", "")):
        run_command(capfd, f"export {name} --spec network.toml -o {name}.bcsdk {data}")
        lines = run_command(capfd, f"infer {name}.bcsdk {' '.join(map(str, paths))} --format jsonl")
        actual = [json.loads(line)["probability"] for line in lines.splitlines()]
        np.testing.assert_allclose(actual, logits.softmax(1)[:, 1], atol=1e-4)
    # Such a small network may have no faster profile, in which case the status is 1.
    run_command(
        capfd,
        f"optimize {name}.bcsdk slides/new -o fast.bcsdk --student none --minutes 0.01",
        (0, 1),
    )
    assert "training patients are not known" in run_command(capfd, "inspect fast.bcsdk --check")
    warnings = json.loads(run_command(capfd, "evaluate fast.bcsdk slides/new --json"))["warnings"]
    assert re.search("was optimi[sz]ed on", warnings[0])
