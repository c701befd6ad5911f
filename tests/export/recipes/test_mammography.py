"""Both mammography recipes end to end, on synthetic images and tiny random networks."""

import collections
import functools
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn

import bcsdk
from bcsdk.cli.main import main
from bcsdk_export.networks.backbones import Backbone, Block
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.recipes.mammo_fusion import recipe as mammo_fusion
from bcsdk_export.recipes.mammo_fusion.branches import create_small_cnn
from bcsdk_export.recipes.mammo_stack import recipe as mammo_stack
from bcsdk_export.recipes.mammo_stack.meta_learners import CLASSIFIER_NAMES, ClassifierConfig
from bcsdk_export.synthetic import generate_breast, generate_lesion
from bcsdk_export.training.job import Job
from bcsdk_export.training.particle_swarm import SwarmConfig

FUSION = """
size = 32
folds = 2
rule = "sum"
lbp = {radii = [1], cells = 1, views = 2}
features = {views = 1}
cnn = {size = 32, activation = "leaky_relu", schedule = {phases = [{epochs = 2, learning_rate = 0.01}], optimizer = "sgd"}}
"""  # noqa: E501
STACK = """
size = 32
folds = 2
inner_folds = 2
swarm = {particles = 2, iterations = 1}
classifiers = {forest_trees = 5}
start = {n_estimators = 50, min_child_weight = 1}
training = {views = 1, schedule = {phases = [{epochs = 1, learning_rate = 1}]}}
"""


def create_tiny_backbone(name, pretrained):
    layers = [nn.Sequential(nn.Conv2d(a, b, 3, 2), nn.ReLU()) for a, b in ((3, 8), (8, 48))]
    return Backbone(name, [Block(layers[0], 1, 8), Block(layers[1], 2, 48)])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for recipe in (mammo_fusion, mammo_stack):
        monkeypatch.setattr(recipe, "load_backbone", create_tiny_backbone)


def create_image(generate_image, side, seed, malignant):
    """Return an image, with coarse noise if it is malignant."""
    pixels = generate_image(side, side, seed)
    noise = (
        np.random.default_rng(seed).integers(-40, 41, (side // 4,) * 2).repeat(4, 0).repeat(4, 1)
    )
    return (pixels + malignant * noise * (pixels > 0)).clip(0, 255).astype(np.uint8)


def write_data(generate_image, side, box=""):
    """Write 40 patients with two images each."""
    with open("data.csv", "w") as file:
        print("path,patient,label" + ",x,y,width,height" * bool(box), file=file)
        for seed in range(80):
            Image.fromarray(create_image(generate_image, side, seed, seed % 2)).save(f"{seed}.png")
            print(f"{seed}.png,p{seed % 40},{seed % 2}{box}", file=file)


def run_train(recipe, config, generate_image=generate_lesion, side=48, box=""):
    write_data(generate_image, side, box)
    with open("config.toml", "w") as file:
        file.write(config)
    return main(["train", recipe, "data.csv", "-o", "out.bcsdk", "--config", "config.toml"])


def compute_held_out_auc(model, generate_image, side):
    results = model.predict_many(
        create_image(generate_image, side, seed, seed % 2) for seed in range(100, 120)
    )
    return roc_auc_score(np.arange(20) % 2, [result.probability for result in results])


def test_fusion_on_whole_images_has_three_rules():
    assert (
        run_train("mammo-fusion", 'framing = "whole"' + FUSION, generate_breast, 160, ",5,50,30,30")
        == 0
    )
    models = {rule: bcsdk.load("out.bcsdk", rule=rule) for rule in (None, "product", "majority")}
    manifest = models[None].manifest
    assert list(manifest.decisions) == ["sum", "product", "majority"]
    assert (manifest.inputs.image.framing, manifest.inputs.image.side_range) == (
        "whole",
        (160, 160),
    )
    assert compute_held_out_auc(models["product"], generate_breast, 160) > 0.9

    cases = [create_image(generate_breast, 160, seed, seed % 2) for seed in range(100, 112)]
    for rule, fuse in ((None, np.mean), ("product", lambda p: np.prod(p / (1 - p)))):
        results = sorted(models[rule].predict_many(cases), key=lambda result: result.probability)
        fused = [fuse(np.array(list(result.members.values()))) for result in results]
        assert fused == sorted(fused)
    assert len({result.probability for result in models["majority"].predict_many(cases)}) <= 4

    # Neither extra background nor a label on it affects the prediction.
    padded = np.pad(cases[0], [(0, 0), (0, 2)])
    padded[5:20, 130:150] = 255
    assert models[None].predict(padded).members == models[None].predict(cases[0]).members
    assert "size is unlike" in " ".join(models[None].predict(generate_breast(600, 600, 0)).reasons)


class LeakDetector:
    """Wraps a level's model, and records which cases each of its outputs may belong to.

    It fails if all of those cases are from patients that the model was trained on.
    """

    def __init__(self, level, depth, provenance, groups, inputs, rows):
        self.depth = depth
        self.provenance = provenance
        self.groups = groups
        for values, row in zip(inputs, rows, strict=True):
            assert row in self.get_cases(values), "trained on an input that is not out of fold"
        self.wrapped = level(inputs, rows)
        self.training_groups = set(groups[rows])

    def get_cases(self, values):
        return self.provenance[self.depth - 1, *values.tolist()] if self.depth else {values}

    def predict(self, inputs):
        outputs = self.wrapped.predict(inputs)
        for values, output in zip(inputs, outputs, strict=True):
            held_out = {
                row
                for row in self.get_cases(values)
                if self.groups[row] not in self.training_groups
            }
            assert held_out, "predicted a patient that it was trained on"
            self.provenance[self.depth, *output.tolist()] |= held_out
        return outputs

    def __getattr__(self, name):
        return getattr(self.wrapped, name)


@pytest.fixture
def provenance(monkeypatch):
    provenance = collections.defaultdict(set)
    levels = mammo_stack.StackTrainer.create_levels

    def create_checked_levels(self, *settings):
        numbered = enumerate(levels(self, *settings))
        return [
            functools.partial(LeakDetector, level, i, provenance, self.tuner.data.groups)
            for i, level in numbered
        ]

    monkeypatch.setattr(mammo_stack.StackTrainer, "create_levels", create_checked_levels)
    return provenance


def test_leak_detector_catches_overlapping_folds(provenance, monkeypatch):
    folds = mammo_stack.StackTrainer.get_folds

    def get_overlapping_folds(self, rows, count):
        return [(rows, validation) for _, validation in folds(self, rows, count)]

    monkeypatch.setattr(mammo_stack.StackTrainer, "get_folds", get_overlapping_folds)
    with pytest.raises(AssertionError, match="trained on"):
        run_train("mammo-stack", STACK)


def test_stack_trains_each_level_on_out_of_fold_predictions(provenance):
    assert run_train("mammo-stack", STACK) == 0
    assert {depth for depth, *_ in provenance} == {0, 1, 2, 3}

    model = bcsdk.load("out.bcsdk", operating_point="screening")
    card = model.manifest.card
    assert model.manifest.inputs.image.framing == "crop"
    assert compute_held_out_auc(model, generate_lesion, 48) > 0.9
    assert {*CLASSIFIER_NAMES, "resnet50", "stack less fixed settings"} <= set(card.metrics)
    assert card.training["search"]["evaluations"] == card.training["search"]["particles"] == 2
    assert card.keeps_training_points
    assert "best fitness so far" in Path("out.training.html").read_text()
    with pytest.raises(bcsdk.InputError, match="--roi"):
        model.predict(generate_breast(256, 256, 0))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("start = {max_depth = 9}", "start.max_depth must lie from low 1 to high 6"),
        ("high = {dropout = 1}", "dropout"),
        ("training = {dropout = 0.1}", "in [start], [low] and [high]"),
        ("swarm = {fitness = {accuracy = 0, precision = 0, recall = 0, f1 = 0}}", "above 0"),
    ],
)
def test_stack_rejects_invalid_config(config, message, capsys):
    assert run_train("mammo-stack", config) == 2
    assert message in capsys.readouterr().err


def test_small_cnn_has_shape_from_paper():
    network = ImageClassifier(create_small_cnn(224, "relu"), 2)
    filters = [m.out_channels for m in network.modules() if isinstance(m, nn.Conv2d)]
    assert (filters, network.head.linear.in_features) == ([8, 16, 32], 28 * 28 * 32)


def test_paper_preset_searches_trainable_block_count():
    """Unlike `quick`, this covers uncached augmentation, fine-tuning and early stopping."""
    write_data(generate_lesion, 32)
    config = replace(
        mammo_stack.PRESETS["paper"],
        size=32,
        folds=2,
        inner_folds=2,
        swarm=SwarmConfig(particles=2, iterations=1),
        classifiers=ClassifierConfig(forest_trees=2),
        training=replace(
            mammo_stack.PRESETS["paper"].training,
            schedule=Schedule((Phase(1, 1),), early_stopping_epochs=1),
        ),
    )
    result = mammo_stack.MammoStackRecipe().train(Job("mammo-stack", "data.csv", "out", config))
    best = result.card.training["search"]["best"]
    network = result.builder.members["members/tf_efficientnet_b7.onnx"].network
    assert network.frozen_block_count == max(2 - best["trainable"], 0)
    assert network.head.dropout.p == best["dropout"]


def test_fusion_rejects_oversized_histogram(capsys):
    assert run_train("mammo-fusion", "lbp = {points = 12, cells = 16}") == 2
    assert "at most 65,536 bins" in capsys.readouterr().err
