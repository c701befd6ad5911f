import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

from bcsdk.cli.main import main
from bcsdk.errors import InputError
from bcsdk_export.ablation.cost import CostMeter
from bcsdk_export.ablation.runner import run_ablation, select_variants
from bcsdk_export.common.config import apply_overrides
from bcsdk_export.data.splits import create_folds
from bcsdk_export.forests import compile_forest
from bcsdk_export.forests.packed import count_nodes
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.networks import cross_validation
from bcsdk_export.recipes import RECIPE_NAMES, load_recipe
from bcsdk_export.recipes.histology import train_image_model
from bcsdk_export.recipes.wdbc import recipe as wdbc
from bcsdk_export.training.job import Job
from support.tables import WDBC, to_csv
from support.tissue import make_tissue_image, save_image, write_bach, write_breakhis

ABLATE_ARGV = ["train", "wdbc", "data.csv", "--ablate", "--config", "small.toml", "--threads", "1"]
HISTOLOGY_CONFIG = (
    'backbone = "test_efficientnet"\nsize = 32\nfolds = 2\ntraining.pretrained = false\n'
)
ENSEMBLE_CONFIG = """
backbones = ["test_resnet", "test_efficientnet"]
folds = 2
binary = true
preparation = {size = 32, view = "whole"}
training = {pretrained = false, views = 1}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = zip(WDBC.data[::3].tolist(), WDBC.target[::3], strict=True)
    cells = [[*map(repr, row), "MB"[label]] for row, label in cases]
    Path("data.csv").write_text(to_csv([[*WDBC.feature_names, "diagnosis"], *cells]))
    Path("small.toml").write_text("folds = 2\ntrees = 5\n")


@pytest.fixture
def ablate(monkeypatch):
    """Run an ablation without measuring costs, because exporting the networks is slow."""
    monkeypatch.setattr(CostMeter, "measure_cost", lambda *_: None)

    def run(recipe_name, toml, patterns):
        recipe = load_recipe(recipe_name)
        config = apply_overrides(recipe.presets["quick"], toml)
        variants = select_variants(recipe.list_variants(config), config, patterns)
        return run_ablation(Job(recipe_name, "data", "out", config), recipe.train, variants)

    return run


def get_probabilities(ablation, name):
    return next(iter(ablation.results[name].repeats[0].predictions.values())).probabilities


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_variants_have_distinct_configs(recipe_name):
    recipe = load_recipe(recipe_name)
    for config in recipe.presets.values():
        variants = select_variants(recipe.list_variants(config), config, None)
        assert {"train-30", "train-50", "train-70"} < set(variants)
        settings = [
            repr((apply_overrides(config, variant.overrides), variant.training_fraction))
            for variant in variants.values()
        ]
        assert len({repr((config, None)), *settings}) == len(variants) + 1


def test_interrupted_ablation_resumes_and_preserves_bundle(monkeypatch, capsys):
    latent_sizes = []
    fit_model = wdbc.fit_model

    def interrupt_fifth_fit(rows, labels, groups, config, seed):
        latent_sizes.append(config.latent)
        if len(latent_sizes) == 5:
            raise KeyboardInterrupt
        return fit_model(rows, labels, groups, config, seed)

    monkeypatch.setattr(wdbc, "fit_model", interrupt_fifth_fit)
    Path("mine.bcsdk").write_text("a bundle")
    argv = [*ABLATE_ARGV, "--variants", "plain-*", "-o", "mine.bcsdk"]
    assert main(argv) == 130
    assert main(argv) == 0
    # Each run fits two folds and the model that is timed. No completed fold is refitted.
    assert latent_sizes == [8, 8, 8, 0, 0, 8, 0, 0]
    assert Path("mine.bcsdk").read_text() == "a bundle"
    assert sorted(Path().glob("mine.ab*")) == [Path(f"mine.ablation.{s}") for s in ("html", "json")]
    output = capsys.readouterr()
    assert "latent = 0; features = 30" in output.out
    assert "Variant 1 of 1: plain-features" in output.err

    rows = {row["name"]: row for row in json.loads(Path("mine.ablation.json").read_text())["rows"]}
    variant = rows["plain-features"]
    reference = rows["reference"]
    for metric, (difference, low, high) in variant["difference"].items():
        expected = variant["metrics"][metric][0] - reference["metrics"][metric][0]
        assert difference == pytest.approx(expected, abs=2e-4)
        assert low <= difference <= high
    assert variant["metrics"]["accuracy"][0] > 0.9
    assert variant["parameters"] != reference["parameters"]
    assert variant["latency_ms"] > 0
    assert rows["reference: KNN alone"]["against"] == "reference"


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        ([*ABLATE_ARGV, "--variants", "no-smote"], "no-smoteenn, no-autoencoder"),
        ([*ABLATE_ARGV, "--variants", "train-70"], "got 'train-70'"),  # two folds train on half
        ([*ABLATE_ARGV, "--report", "data.csv"], "would overwrite data.csv"),
        ([*ABLATE_ARGV[:3], "-o", "a.bcsdk", "--variants", "train-30"], "requires --ablate"),
        ([*ABLATE_ARGV[:3], "-o", "a.bcsdk", "--report", "a.bcsdk"], "a separate HTML file"),
        ([*ABLATE_ARGV[:3], "-o", "a.bcsdk", "--report", "missing/a.html"], "cannot write"),
        (ABLATE_ARGV[:3], "needs -o BUNDLE"),
    ],
)
def test_invalid_usage_is_rejected_before_training(argv, expected_message, capsys):
    assert main(argv) == 2
    assert expected_message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["data.csv", "small.toml"]


def test_reference_matches_training_and_ignores_test_set(ablate):
    write_breakhis(Path("data"))
    toml = (
        HISTOLOGY_CONFIG
        + "training.views = 1\ntraining.schedule.phases = [{epochs=2, learning_rate=0.01}]"
    )
    config = apply_overrides(load_recipe("histology").presets["quick"], toml)
    model = train_image_model(Job("histology", "data", "bundle", config))
    for row in model.split.test:
        save_image(make_tissue_image(0.5, 1000 + row), Path(model.data.images[row].path))
    ablation = ablate("histology", toml, "cbam,train-30")
    expected = model.held_out[model.split.development]
    np.testing.assert_allclose(get_probabilities(ablation, "reference"), expected, atol=1e-6)
    for name in ("cbam", "train-30"):
        (data,) = ablation.results[name].repeats
        np.testing.assert_array_equal(data.folds, model.result.held_out.repeats[0].folds)
        assert not np.array_equal(
            get_probabilities(ablation, name), get_probabilities(ablation, "reference")
        )
        assert roc_auc_score(data.truth.labels, get_probabilities(ablation, name)[:, 1]) > 0.9


def test_weighting_variants_reuse_networks_and_failure_is_isolated(ablate, monkeypatch):
    write_bach(Path("data"), images_per_class=3)
    member_counts = []
    fit = cross_validation.fit

    def record_fit(networks, *arguments, **options):
        member_counts.append(len(networks))
        if len(networks) == 1:
            raise InputError("too few patients")
        return fit(networks, *arguments, **options)

    monkeypatch.setattr(cross_validation, "fit", record_fit)
    ablation = ablate("attention-ensemble", ENSEMBLE_CONFIG, "weighting-*,*-test_resnet")
    assert member_counts == [2, 2, 1, 3, 3]
    assert ablation.failures == {"only-test_resnet": "too few patients"}
    assert (
        len({get_probabilities(ablation, name).tobytes() for name in ablation.results})
        == len(ablation.results)
        == 6
    )
    assert "test_resnet_3" in ablation.results["three-test_resnet"].repeats[0].predictions


@given(st.integers(0, 1000))
def test_subsampled_folds_are_nested_and_keep_validation_sets(seed):
    groups = np.random.default_rng(seed).permutation(np.arange(120) % 40)
    truth = GroundTruth(groups % 2, "bm", "m", groups)
    larger = folds = create_folds(truth.labels, groups, np.arange(120), 5, seed)
    for fraction in (0.7, 0.5, 0.3):
        smaller = Job("", "", "", None, seed=seed, training_fraction=fraction).subsample_folds(
            folds, truth
        )
        for (train, validation), (larger_train, larger_validation) in zip(
            smaller, larger, strict=True
        ):
            assert validation is larger_validation
            assert set(train) <= set(larger_train)
            assert np.bincount(truth.labels[train]).tolist() == [round(60 * fraction)] * 2
        larger = smaller


def test_node_count_matches_sklearn():
    forest = RandomForestClassifier(3, random_state=0).fit(WDBC.data, WDBC.target)
    expected = sum(tree.tree_.node_count for tree in forest.estimators_)
    assert count_nodes(compile_forest(forest)) == expected
