"""One run of `bcsdk train`, and the variants of it that `--ablate` compares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

import bcsdk
from bcsdk_export.common import checkpoints
from bcsdk_export.common.config import to_config_dict
from bcsdk_export.data import splits
from bcsdk_export.metrics.classification import GroundTruth

_TRAINING_PERCENTS = (30, 50, 70)


@dataclass(frozen=True)
class Job[C]:
    """The inputs and settings of a training run. `C` is the recipe's config type."""

    recipe_name: str
    data_path: str
    output_path: str
    config: C
    preset: str = "quick"
    seed: int = 0
    risk_path: str | None = None
    is_ablation: bool = False  # only the cross-validation and the architecture are needed
    training_fraction: float | None = None  # of the development patients, for each fold

    @property
    def metadata(self) -> dict[str, Any]:
        """The settings, as the model card's `training` records them."""
        return {
            "recipe": self.recipe_name,
            "preset": self.preset,
            "seed": self.seed,
            "config": to_config_dict(self.config),
            "bcsdk": bcsdk.__version__,
        }

    def replace_config[T](self, config: T) -> Job[T]:
        """Return a copy with `config`, which may be another recipe's."""
        return replace(cast(Job[T], self), config=config)

    def plan_split(self, truth: GroundTruth, fold_count: int) -> splits.DataSplit:
        """Split the cases. An ablation gets the folds of a normal run, and an empty test set."""
        assert truth.groups is not None
        split = splits.plan_split(truth.labels, truth.groups, truth.classes, fold_count, self.seed)
        test = split.test[:0] if self.is_ablation else split.test
        return splits.DataSplit(split.development, test, self.subsample_folds(split.folds, truth))

    def subsample_folds(
        self, folds: Sequence[splits.Fold], truth: GroundTruth
    ) -> list[splits.Fold]:
        """Reduce each training set to `training_fraction` of each class's patients.

        The validation sets are unchanged. A larger fraction includes a smaller one's patients.
        """
        if self.training_fraction is None:
            return list(folds)
        assert truth.groups is not None
        subsampled = []
        for index, (train, validation) in enumerate(folds):
            generator = np.random.default_rng([self.seed, index])
            patients: list[int] = []
            for label in np.unique(truth.labels[train]):
                candidates, held_out = (
                    np.unique(truth.groups[rows[truth.labels[rows] == label]])
                    for rows in (train, validation)
                )
                count = math.ceil(self.training_fraction * (len(candidates) + len(held_out)))
                patients.extend(generator.permutation(candidates)[:count])
            subsampled.append((train[np.isin(truth.groups[train], patients)], validation))
        return subsampled

    def open_checkpoints(self, *dependencies: object) -> checkpoints.CheckpointStore:
        """Open the store for results that depend only on the seed and on `dependencies`.

        `dependencies` are data digests, splits and configs. Variants that agree on them share it.
        """
        return checkpoints.open_checkpoint_store(
            self.output_path, self.recipe_name, self.seed, *dependencies
        )

    def remove_checkpoints(self) -> None:
        """Delete every checkpoint and cached feature of `output_path`."""
        checkpoints.remove_checkpoints(self.output_path)


@dataclass(frozen=True)
class Variant:
    """A change to a job, whose effect an ablation measures."""

    overrides: str = ""  # TOML, applied to the config as `--config` is
    training_fraction: float | None = None
    members: tuple[str, ...] = ()  # members whose own metrics are also reported
    caveat: str = ""


def create_subsample_variants(fold_count: int, members: tuple[str, ...] = ()) -> dict[str, Variant]:
    """Return a variant for each training fraction below that of a full fold."""
    return {
        f"train-{percent}": Variant(training_fraction=percent / 100, members=members)
        for percent in _TRAINING_PERCENTS
        if percent * fold_count < 100 * (fold_count - 1)
    }


def create_toggle_variants(name: str, key: str) -> dict[str, Variant]:
    """Return a variant for each value of the boolean `key`. An ablation skips the current one."""
    return {name: Variant(f"{key} = true"), f"no-{name}": Variant(f"{key} = false")}
