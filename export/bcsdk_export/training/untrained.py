"""A recipe's architecture with random weights, for sizing a device before there is any data.

The recipe itself runs, on a few synthetic cases and with the shortest possible schedule. The
stages are therefore those that real training writes, and no architecture is described twice.
"""

import copy
import csv
import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from bcsdk.bundle.manifest import ModelCard
from bcsdk.types import Array
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.data.labels import BINARY_CLASSES
from bcsdk_export.training.job import Job
from bcsdk_export.training.recipe import Recipe

# TOML keys, in any table, that affect the cost of training but not the architecture.
_MINIMAL_SETTINGS = {
    "pretrained": False,
    "trainable": 0,
    "views": 1,
    "epochs": 1,
    "patience": 0,
    "decay": "none",
    "folds": 2,
    "inner_folds": 2,
    "repeats": 1,
    "iterations": 0,
    "magnifications": (),
}
_IMAGE_COUNT = 40


def build_untrained_model[C](recipe: Recipe[C], job: Job[C]) -> TrainingResult:
    """Return the architecture of `job.config` with random weights. `job.data_path` is not read."""
    with tempfile.TemporaryDirectory(prefix="bcsdk-untrained-") as directory:
        minimal_job = dataclasses.replace(
            job, config=minimize_config(job.config), output_path=f"{directory}/bundle"
        )
        result = recipe.train(recipe.create_untrained_job(minimal_job, Path(directory)))
    for member in result.builder.members.values():
        member.randomize_weights()
    card = ModelCard(
        intended_use="For sizing a device with `bcsdk bench`. Its predictions are meaningless.",
        training_data="None: the weights are random, or fitted to synthetic cases.",
        training=job.metadata,
        untrained=True,
    )
    return dataclasses.replace(result, card=card, images=None)


def minimize_config(config: Any) -> Any:
    """Return a copy of `config` with the same architecture and the shortest training."""
    if isinstance(config, tuple):
        return tuple(map(minimize_config, config))
    if not isinstance(config, msgspec.Struct):
        return config
    # `replace` would run `__post_init__`, whose constraints are for a user's config.
    minimal = copy.copy(config)
    for field in msgspec.structs.fields(config):
        value = minimize_config(getattr(config, field.name))
        value = _MINIMAL_SETTINGS.get(field.encode_name, value)
        msgspec.structs.force_setattr(minimal, field.name, value)
    return minimal


def write_synthetic_images(
    directory: Path, generate_image: Callable[[int, int, int], Array], min_side: int, max_side: int
) -> str:
    """Write labeled images from `generate_image(width, height, seed)`; return their manifest."""
    for index, side in enumerate(np.linspace(min_side, max_side, _IMAGE_COUNT, dtype=int).tolist()):
        pixels = np.atleast_3d(generate_image(side, side, index))
        cv2.imwrite(str(directory / f"{index}.png"), pixels[..., ::-1])
    rows = ((f"{index}.png", BINARY_CLASSES[index % 2], index) for index in range(_IMAGE_COUNT))
    return write_csv(directory / "images.csv", ("path", "label", "patient"), rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Write a CSV file, and return its path."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)
