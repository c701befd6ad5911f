"""The histology model and a stack of risk models, fused through an optimal transport plan."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from bcsdk.bundle.input_spec import InputSpec, TableInput
from bcsdk.bundle.manifest import ModelCard
from bcsdk.errors import UsageError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.stages import Sinkhorn
from bcsdk.stages.transport import TransportCost
from bcsdk.types import StrictStruct
from bcsdk_export.bundling.builder import RESEARCH_ONLY, HeldOutPredictions, TrainingResult
from bcsdk_export.data.bcsc import (
    BIOPSY_COLUMN,
    PREDICTORS,
    TARGET_COLUMN,
    RiskRecords,
    read_risk_records,
)
from bcsdk_export.recipes import histology
from bcsdk_export.recipes.histology_risk.cross_validation import train_risk_model
from bcsdk_export.recipes.histology_risk.image_model import ImageModel, load_image_model
from bcsdk_export.recipes.histology_risk.risk_model import RiskConfig, validate_records
from bcsdk_export.recipes.histology_risk.simulation import (
    cross_validate_rules,
    fit_sinkhorn,
    simulate_pairs,
)
from bcsdk_export.recipes.preprocessing import write_synthetic_histology
from bcsdk_export.training.job import Job, Variant, create_subsample_variants
from bcsdk_export.training.model_card import add_card_metrics
from bcsdk_export.training.recipe import Recipe
from bcsdk_export.training.untrained import write_csv

_PARITY_RECORD_COUNT = 2000
_SYNTHETIC_RECORD_COUNT = 4000
_RISK_VARIANTS = {  # the values are those of `RiskConfig.variant`
    "no-biophx": (False, False),
    "telling-blanks": (False, True),
    "biophx": (True, True),
}


class Config(StrictStruct, frozen=True, kw_only=True):
    """The config of `histology-risk`."""

    image: histology.Config
    image_bundle: str = ""  # a histology bundle to use instead of training one
    risk: RiskConfig = RiskConfig()
    cost: TransportCost = TransportCost()
    pairs: Annotated[int, Meta(ge=1, le=1000)] = 20  # records sampled for each image
    credit: str = ""  # the source of the risk table, for the model card


PRESETS = {name: Config(image=preset) for name, preset in histology.PRESETS.items()}


class HistologyRiskRecipe(Recipe[Config]):
    """Two models trained on separate cohorts, and a fusion fitted on simulated pairs."""

    presets = PRESETS
    requires_risk_table = True

    def train(self, job: Job[Config]) -> TrainingResult:
        config = job.config
        assert job.risk_path
        table = read_risk_records(job.risk_path)
        validate_records(table, config.risk)
        image = _create_image_model(job)
        risk = train_risk_model(job, table, config.risk)
        records = risk.records
        builder = image.result.builder

        (image_decision,) = builder.decisions.values()
        fusion = Sinkhorn(
            inputs=(image_decision.probabilities, risk.model.add_stages(builder, "risk")),
            outputs=("sinkhorn",),
            image_prior=image.prevalence,
            risk_prior=records.prevalence,
            up=0,
            down=0,
            cost=config.cost,
        )
        cases = np.concatenate([validation for _, validation in image.folds]).repeat(config.pairs)
        pairs = simulate_pairs(image.held_out, image.truth, cases, risk.held_out, records, job.seed)
        simulated = cross_validate_rules(pairs, image.folds, fusion, job.seed)
        rules = simulated.predictions
        best_rule = min(rules, key=lambda name: pairs.compute_brier_score(rules[name]))
        fusion = fit_sinkhorn(pairs, fusion)

        builder.name = job.recipe_name
        table_input = TableInput(columns=records.columns, allow_missing=True)
        builder.inputs = InputSpec(builder.inputs.image, table_input)
        # Keep the image model's thresholds: unlike the pairs, they come from real patients.
        builder.decisions = {
            "sinkhorn": replace(
                image_decision,
                probabilities=builder.add_stages(fusion),
                members=dict(zip(("image", "risk"), fusion.inputs, strict=True)),
                biopsy="image",
            )
        }

        image_card = add_card_metrics(image.result).card
        hashes = image_card.training.get("patients")
        card = ModelCard(
            intended_use="Benign or malignant, from a micrograph of breast tissue stained with "
            "haematoxylin and eosin, and the patient's risk factors where they are known. Risk "
            f"factors alone are not a diagnosis. {RESEARCH_ONLY}",
            training_data=f"{image_card.training_data} {records.weights.sum():,.0f} risk records, "
            f"{records.prevalence:.1%} with an earlier breast cancer. {config.credit}".strip(),
            metrics=image_card.metrics | risk.metrics,
            notes=(*image_card.notes, *_format_notes(config, fusion, best_rule)),
            training=job.metadata | ({"patients": hashes | {"held_out": {}}} if hashes else {}),
        )
        return TrainingResult(
            builder,
            card,
            _create_parity_cases(image.result.parity_cases, records),
            _create_self_test_cases(image.result, records),
            HeldOutPredictions((simulated,), prefix="simulated: "),
            image.result.images,
        )

    def list_variants(self, config: Config) -> dict[str, Variant]:
        risk_variants = {
            name: Variant(
                "risk = {{biophx = {}, telling_blanks = {}}}".format(*flags).lower(),
                members=("risk",),
            )
            for name, flags in _RISK_VARIANTS.items()
            if flags != config.risk.variant
        }
        subsampled = create_subsample_variants(config.image.folds, ("image",))
        return {
            "confidence-blend": Variant('cost.blend = "confidence"'),
            **risk_variants,
            **({} if config.image_bundle else subsampled),
        }

    def create_untrained_job(self, job: Job[Config], directory: Path) -> Job[Config]:
        generator = np.random.default_rng(job.seed)
        count = _SYNTHETIC_RECORD_COUNT
        codes = np.column_stack([generator.choice(column.codes, count) for column in PREDICTORS])
        risk = 1 / (1 + np.exp(1 - (codes - codes.mean(axis=0)).sum(axis=1) / 4))
        rows = np.column_stack([codes, generator.random(count) < risk, np.ones(count, int)])
        header = *(column.name for column in PREDICTORS), TARGET_COLUMN, "count"
        return dataclasses.replace(
            job,
            config=replace(job.config, image_bundle=""),
            data_path=write_synthetic_histology(directory),
            risk_path=write_csv(directory / "risk.csv", header, rows.tolist()),
        )


def _create_image_model(job: Job[Config]) -> ImageModel:
    config = job.config.image
    if path := job.config.image_bundle:
        if os.path.realpath(path) == os.path.realpath(job.output_path):
            raise UsageError(f"the bundle would overwrite {path}; choose another output")
        return load_image_model(path, job.data_path, config.magnifications, config.folds, job.seed)
    model = histology.train_image_model(job.replace_config(config))
    truth = model.data.truth
    prevalence = float(truth.labels[model.split.development].mean())
    return ImageModel(model.result, truth, model.held_out[:, 1], model.split.folds, prevalence)


def _format_notes(config: Config, fusion: Sinkhorn, best_rule: str) -> tuple[str, ...]:
    usage = "ignores it"
    if config.risk.biophx:
        usage = "uses it, and so overestimates the risk of anyone who has had a biopsy"
    return (
        f"'table' rows are from {config.risk.folds}-fold cross-validation grouped by combination "
        "of predictors and weighted by count. The target is an earlier diagnosis, which leaks "
        f"through {BIOPSY_COLUMN} (an earlier biopsy). This bundle {usage}. Its rows come first.",
        "With 'telling blanks', as in the paper's variant, a model learns which registries omit "
        "which values. It scores higher on the table, and misinterprets a clinic's missing values.",
        "'simulated' rows are a simulation, not patients: each held-out image is paired with "
        f"{config.pairs} held-out records of its label. The lowest Brier score: {best_rule}. The "
        f"bundle fuses by Sinkhorn, with up {fusion.up:g} and down {fusion.down:g}.",
    )


def _create_parity_cases(images: CaseBatch, records: RiskRecords) -> CaseBatch:
    """Return images alternately without and with a record, then records without an image."""
    nonempty_rows = records.rows[~np.isnan(records.rows).all(axis=1)]
    rows = np.random.default_rng(0).choice(nonempty_rows, len(images) + _PARITY_RECORD_COUNT)
    rows[: len(images) : 2] = np.nan
    return CaseBatch([None] * len(rows), rows, images.images)


def _create_self_test_cases(image: TrainingResult, records: RiskRecords) -> list[dict[str, Any]]:
    """Return images with synthetic records, those records alone, and one image alone."""
    generator = np.random.default_rng(0)
    rows = [
        {column.name: generator.choice(column.codes) for column in records.columns[:column_count]}
        for column_count in (None, None, 6, 3)
    ]
    pairs = [case | row for case, row in zip(image.self_test_cases, rows, strict=False)]
    return [*pairs, *rows, *image.self_test_cases[:1]]
