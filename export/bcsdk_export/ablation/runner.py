"""Selection of a recipe's variants, and their cross-validation."""

import fnmatch
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bcsdk.errors import InputError, UsageError
from bcsdk_export.ablation.cost import CostMeter, InferenceCost
from bcsdk_export.bundling.builder import TrainingResult
from bcsdk_export.common.config import apply_overrides
from bcsdk_export.data.tables import compute_digest
from bcsdk_export.metrics.predictions import EvaluationData
from bcsdk_export.training.job import Job, Variant

REFERENCE = "reference"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VariantResult:
    """The held-out predictions of a variant, and its inference cost."""

    variant: Variant
    repeats: Sequence[EvaluationData]
    cost: InferenceCost | None  # None if only the training fraction differs from the reference


@dataclass(frozen=True)
class Ablation:
    """The results of all variants, by name."""

    data_description: str
    results: dict[str, VariantResult]  # starts with the reference
    failures: dict[str, str]  # the error message of each variant that could not be trained


def select_variants(
    variants: Mapping[str, Variant], config: Any, patterns: str | None
) -> dict[str, Variant]:
    """Return the variants that differ from `config`, and match a comma-separated glob pattern."""
    variants = {
        name: variant
        for name, variant in variants.items()
        if variant.training_fraction or apply_overrides(config, variant.overrides) != config
    }
    selected_names: set[str] = set()
    for pattern in ("*" if patterns is None else patterns).split(","):
        if not (matches := fnmatch.filter(variants, pattern.strip())):
            raise UsageError(
                f"--variants must match a variant that differs from this config: "
                f"{', '.join(variants)}; got {pattern!r}"
            )
        selected_names.update(matches)
    return {name: variant for name, variant in variants.items() if name in selected_names}


def run_ablation(
    job: Job[Any], train: Callable[[Job[Any]], TrainingResult], variants: Mapping[str, Variant]
) -> Ablation:
    """Cross-validate the reference and `variants`. A variant that fails does not stop the rest."""
    job = replace(job, is_ablation=True)

    def cross_validate(variant: Variant) -> TrainingResult:
        config = apply_overrides(job.config, variant.overrides)
        return train(replace(job, config=config, training_fraction=variant.training_fraction))

    def measure_variant(variant: Variant, result: TrainingResult | None = None) -> VariantResult:
        result = result or cross_validate(variant)
        assert result.held_out
        cost = None if variant.training_fraction else cost_meter.measure_cost(result)
        return VariantResult(variant, result.held_out.repeats, cost)

    for caveat in dict.fromkeys(variant.caveat for variant in variants.values() if variant.caveat):
        logger.info("%s", caveat)
    logger.info("Training the %s, then %s", REFERENCE, ", ".join(variants))
    # The reference always runs, from its own fold checkpoints. Its predictions are part of the
    # checkpoint key, so changed data invalidates the variants' checkpoints.
    reference = cross_validate(Variant())
    cost_meter = CostMeter(reference)
    store = job.open_checkpoints(job.config, _hash_predictions(reference))
    measure_reference = functools.partial(measure_variant, Variant(), reference)
    results = {REFERENCE: store.get_or_compute(REFERENCE, measure_reference)}
    failures = {}
    reference_caches = set(store.feature_cache_directory.iterdir())
    for number, (name, variant) in enumerate(variants.items(), 1):
        logger.info("Variant %d of %d: %s", number, len(variants), name)
        try:
            results[name] = store.get_or_compute(name, functools.partial(measure_variant, variant))
        except (InputError, UsageError) as error:
            failures[name] = str(error)
        # Each variant's feature cache is as large as the reference's.
        for cache_path in set(store.feature_cache_directory.iterdir()) - reference_caches:
            cache_path.unlink()
    return Ablation(reference.card.training_data, results, failures)


def _hash_predictions(result: TrainingResult) -> str:
    assert result.held_out
    data = result.held_out.repeats[0]
    primary = next(iter(data.predictions.values()))
    return compute_digest(primary.probabilities, data.truth.labels)
