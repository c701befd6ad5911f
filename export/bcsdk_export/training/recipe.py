"""The interface of a recipe, and the function that trains one into a bundle."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from bcsdk.bundle.manifest import Manifest
from bcsdk_export.bundling import model_cache
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.bundling.writer import export_bundle
from bcsdk_export.training.job import Job, Variant
from bcsdk_export.training.model_card import add_card_metrics

logger = logging.getLogger(__name__)


class Recipe[C](Protocol):
    """A system that `bcsdk train` builds. `C` is its config type.

    To add one, subclass this protocol and list the class in `bcsdk_export.recipes`.
    """

    presets: Mapping[str, C]  # "quick", and "paper" if the system is a published one
    requires_risk_table: bool = False  # whether `train` reads `job.risk_path`

    def train(self, job: Job[C]) -> TrainingResult:
        """Cross-validate the model, then train it for the bundle."""

    def list_variants(self, config: C) -> dict[str, Variant]:
        """Return the variants of `config` that `--ablate` compares, by name."""

    def create_untrained_job(self, job: Job[C], directory: Path) -> Job[C]:
        """Write synthetic data to `directory`, and return a copy of `job` that trains on it."""


def train_bundle[C](
    recipe: Recipe[C], job: Job[C], version: str
) -> tuple[TrainingResult, Manifest]:
    """Train `job` and write its bundle. Return the recipe's result and the bundle's manifest."""
    result = recipe.train(job)
    result.builder.version = version
    logger.info("Checking the bundle against the trained model")
    with export_bundle(add_card_metrics(result), job.output_path) as bundle:
        model_cache.write_members(bundle.digest, result.builder.members)
    job.remove_checkpoints()
    logger.info("Wrote %s", job.output_path)
    return result, bundle.manifest
