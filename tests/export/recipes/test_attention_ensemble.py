from pathlib import Path

import numpy as np
import pytest

from bcsdk import load
from bcsdk.cli.main import main
from bcsdk.stages import Clahe, Macenko
from bcsdk_export.common.config import load_config
from bcsdk_export.data.splits import plan_split
from bcsdk_export.networks.attention import MSCA, SMA
from bcsdk_export.recipes import load_recipe
from bcsdk_export.recipes.attention_ensemble.views import pool_views, select_view
from bcsdk_export.synthetic import generate_lesion
from bcsdk_export.training.job import Job
from bcsdk_kernels import stain_reference
from support.tissue import make_tissue_image, save_image, write_bach

TRAIN = ["train", "attention-ensemble", "data", "-o", "out.bcsdk", "--config", "small.toml"]
TRAIN += ["--threads", "1"]
SMALL = """
backbones = ["test_resnet", "test_efficientnet"]
folds = 2
training.pretrained = false
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_model(overrides, preset="quick"):
    Path("small.toml").write_text(SMALL + overrides)
    recipe = load_recipe("attention-ensemble")
    config = load_config(recipe.presets[preset], "small.toml")
    return recipe.train(Job("attention-ensemble", "data", "out.bcsdk", config))


def test_bach_trains_tiled_bundle_with_four_classes(capsys):
    write_bach(Path("data"))
    Path("small.toml").write_text(
        SMALL + 'preparation = {view = "tiled", size = 32, macenko = true}'
    )
    assert main(TRAIN) == 0
    assert "tiled view" in capsys.readouterr().out

    model = load("out.bcsdk")
    low, high = (model.predict(make_tissue_image(grade, 900, 96, 64)) for grade in (0, 1))
    assert low.probability < high.probability
    assert list(high.probabilities) == ["normal", "benign", "in_situ", "invasive"]
    malignant = high.probabilities["in_situ"] + high.probabilities["invasive"]
    assert high.probability == pytest.approx(malignant)
    assert list(high.members) == ["test_resnet", "test_efficientnet"]
    for result in model.predict_many(make_tissue_image(seed / 9, seed) for seed in range(10)):
        disagrees = np.std(list(result.members.values())) > 0.15
        assert ("the members disagree" in result.reasons) == disagrees


def test_paper_preset_trains_every_enabled_module():
    write_bach(Path("data"))
    save_image(make_tissue_image(0.5, 7), Path("stains.png"))
    builder = train_model(
        """
        binary = true
        attention.msca = false
        preparation.size = 64
        preparation.view = "whole"
        preparation.stain_image = "stains.png"
        training.schedule.patience = 0
        training.schedule.phases = [{epochs = 2, learning_rate = 1e-3, early_share = 0.1}]
        """,
        "paper",
    ).builder
    assert builder.classes == ("benign", "malignant")
    (stains,) = [stage for stage in builder.stages if isinstance(stage, Macenko)]
    assert stains.eosin == stain_reference(make_tissue_image(0.5, 7)).eosin
    for member in builder.members.values():
        modules = list(member.network.modules())
        assert not any(isinstance(module, MSCA) for module in modules)
        assert [bool(m.element.any()) for m in modules if isinstance(m, SMA)] == [True, True]


def test_mammograms_use_clahe_instead_of_stain_stages():
    for index in range(12):
        save_image(
            generate_lesion(40, 40, index),
            Path("data", ["benign", "malignant"][index % 2], f"{index}.png"),
        )
    builder = train_model('subject = "mammogram"\npreparation.size = 32').builder
    stage_types = {type(stage) for stage in builder.stages}
    assert Clahe in stage_types
    assert Macenko not in stage_types
    assert not builder.inputs.image.color


def test_pool_views_averages_tiles():
    probabilities = np.arange(8.0).reshape(4, 1, 2)
    views = pool_views(probabilities, np.array([0, 0, 0, 1]), "auto")
    assert views["whole"].tolist() == [[[0, 1]], [[6, 7]]]
    assert views["tiled"].tolist() == [[[2, 3]], [[6, 7]]]
    assert list(pool_views(probabilities, np.arange(4), "auto")) == ["whole"]


@pytest.mark.parametrize("better", ["whole", "tiled"])
def test_view_selection_is_independent_of_held_out_labels(better):
    generator = np.random.default_rng(0)
    labels = np.arange(100) % 2
    views = {view: generator.dirichlet([1, 1], (100, 3)) for view in ("whole", "tiled")}
    views[better] = 0.7 * views[better] + 0.3 * np.eye(2)[labels, None]
    split = plan_split(labels, np.arange(100), "bm", 4, 0)
    fused, selected = select_view(views, labels, split, "abc")
    assert selected.view == better

    held_out = np.concatenate([split.folds[0][1], split.test])
    labels[held_out] ^= 1
    refitted = select_view(views, labels, split, "abc")[0]
    np.testing.assert_array_equal(refitted[split.folds[0][1]], fused[split.folds[0][1]])
