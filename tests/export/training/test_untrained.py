import json
import os

import pytest

import bcsdk
from bcsdk.cli.main import main
from bcsdk_export.recipes import PRESET_NAMES, RECIPE_NAMES, load_recipe
from bcsdk_export.recipes.histology_risk.image_model import load_image_model
from bcsdk_export.training.job import Job
from bcsdk_export.training.untrained import minimize_config
from support.cli import run_cli


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("untrained")
    (directory / "small.toml").write_text('backbone = "test_efficientnet"\nsize = 32')
    argv = ["histology", "--untrained", "--preset=paper", f"--config={directory}/small.toml"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail())
        assert main(["train", *argv, "--threads=1", "-o", f"{directory}/untrained.bcsdk"]) == 0
    assert sorted(path.name for path in directory.iterdir()) == ["small.toml", "untrained.bcsdk"]
    return directory / "untrained.bcsdk"


def test_infer_and_load_reject_untrained_bundle(bundle, capsys):
    with pytest.raises(bcsdk.BundleError, match="is untrained"):
        bcsdk.load(bundle)
    assert main(["infer", str(bundle), "-"]) == 2
    assert capsys.readouterr().out == ""


def test_fusion_rejects_untrained_image_bundle(bundle):
    with pytest.raises(bcsdk.UsageError, match="is untrained"):
        load_image_model(str(bundle), "slides", (), 2, 0)


def test_bench_and_self_test_accept_untrained_bundle(bundle):
    assert main(["inspect", str(bundle), "--check"]) == 0
    completed = run_cli("bench", bundle, "--json", "--threads=1", "--duration=1")
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout)["peak_memory_mb"] > 0


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_minimal_config_disables_downloads_and_copies_preset(recipe):
    for preset in load_recipe(recipe).presets.values():
        before = repr(preset)
        assert "pretrained=True" not in repr(minimize_config(preset))
        assert repr(preset) == before


@pytest.mark.parametrize("argv", [[], ["data.csv", "--untrained"]])
def test_train_requires_either_data_or_untrained(argv, tmp_path, capsys):
    assert main(["train", "wdbc", *argv, "-o", f"{tmp_path}/x.bcsdk"]) == 2
    assert "--untrained" in capsys.readouterr().err


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_recipe_has_default_preset_and_writes_synthetic_data(name, tmp_path):
    recipe = load_recipe(name)
    assert tuple(recipe.presets) in (PRESET_NAMES, PRESET_NAMES[:1])
    job = recipe.create_untrained_job(Job(name, "", "out", recipe.presets["quick"]), tmp_path)
    assert os.path.getsize(job.data_path) > 0
    assert bool(job.risk_path) == recipe.requires_risk_table


def test_untrained_attention_ensemble_uses_tiled_view(tmp_path):
    recipe = load_recipe("attention-ensemble")
    job = Job("attention-ensemble", "", "out", recipe.presets["quick"])
    assert job.config.preparation.view == "auto"
    assert recipe.create_untrained_job(job, tmp_path).config.preparation.view == "tiled"
