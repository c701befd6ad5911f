"""A bundle's predictions for a data set, with those of its members and rules from the same pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bcsdk.bundle import Decision, Manifest
from bcsdk.inputs.batch import CaseBatch
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.model import Model
from bcsdk.runtime.slides.options import SlideOptions
from bcsdk.runtime.slides.router import SlideRouter
from bcsdk.stages import Sinkhorn, Stage
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.types import Array
from bcsdk_export.common.progress import track_progress
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.metrics.predictions import Prediction, Role

DROPOUT_PERCENTAGES = (0, 20, 50, 100)

_BATCH_SIZE = 4096


@dataclass(frozen=True)
class BundlePredictions:
    """The outputs of one bundle, with one row per case."""

    manifest: Manifest
    rule: str
    operating_point: str
    probabilities: Array
    labels: Array
    review: Array
    is_outlier: Array  # flagged for review because of its input, whatever the prediction
    # The model's `extra_outputs`. Empty under the fast profile, because early exits skip members.
    values: StageValues

    @property
    def decision(self) -> Decision:
        """The decision of the selected rule."""
        return self.manifest.decisions[self.rule]

    def take(self, rows: Array) -> Self:
        """Select cases by index or by mask."""
        return replace(
            self,
            probabilities=self.probabilities[rows],
            labels=self.labels[rows],
            review=self.review[rows],
            is_outlier=self.is_outlier[rows],
            values={name: value[rows] for name, value in self.values.items()},
        )

    def to_prediction(self, role: Role) -> Prediction:
        """Return the output of the selected rule."""
        return Prediction(self.probabilities, role, self.labels, self.review)

    def iter_components(self) -> Iterator[tuple[str, Prediction]]:
        """Yield each member, at the standard threshold, and each other rule, at its own."""
        if not self.values:
            return
        for member, output in self.decision.members.items():
            if output != self.decision.probabilities:
                yield member, Prediction(self.values[output], "member")
        for rule, decision in self.manifest.decisions.items():
            if rule != self.rule:
                is_defined = self.operating_point in decision.operating_points
                point = self.operating_point if is_defined else None
                labels, _ = classify_values(self.manifest, decision, self.values, point)
                yield rule, Prediction(self.values[decision.probabilities], "rule", labels)

    def compute_transport_plan(self) -> Array | None:
        """Return the mean Sinkhorn plan over the cases with both an image and a risk record."""
        if not (stage := self._find_fusion_stage()):
            return None
        inputs = (self.values[name][self._has_all_inputs(stage), 1] for name in stage.inputs)
        return np.asarray(stage.compute_plans(*inputs).mean(axis=0))

    def simulate_dropout(self) -> dict[str, dict[int, Prediction]]:
        """Predict with one modality withheld from a percentage of the cases that have both."""
        if not (stage := self._find_fusion_stage()):
            return {}
        draws = np.random.default_rng(0).random(len(self.labels)) * 100
        draws[~self._has_all_inputs(stage)] = np.inf
        output = self.decision.probabilities

        def predict_without(name: str, percentage: int) -> Prediction:
            is_withheld = (draws < percentage)[:, None]
            values = self.values | {name: np.where(is_withheld, np.nan, self.values[name])}
            values[output] = recompute_output(self.manifest.stages, output, values, stage.inputs)
            labels, _ = classify_values(self.manifest, self.decision, values, self.operating_point)
            return Prediction(values[output], labels=labels)

        return {
            modality: {
                percentage: predict_without(name, percentage) for percentage in DROPOUT_PERCENTAGES
            }
            for modality, name in zip(("images", "risk records"), stage.inputs, strict=True)
        }

    def _find_fusion_stage(self) -> Sinkhorn | None:
        """Return the stage that fuses an image with a risk record, if any case has both."""
        for stage in select_stages(self.manifest.stages, [self.decision.probabilities]):
            if isinstance(stage, Sinkhorn) and self.values.keys() >= set(stage.inputs):
                return stage if self._has_all_inputs(stage).any() else None
        return None

    def _has_all_inputs(self, stage: Stage) -> Array:
        return np.asarray(_get_presence_mask(self.values, stage.inputs).all(axis=1))


def collect_predictions(
    model: Model, cases: CaseBatch, slide_options: SlideOptions | None = None
) -> tuple[BundlePredictions, dict[int, str]]:
    """Predict all cases. Return the predictions, NaN for a failed case, and the errors by row."""
    rows = range(len(cases))
    batches = (
        cases.select_cases(rows[start : start + _BATCH_SIZE]) for start in rows[::_BATCH_SIZE]
    )
    errors: dict[int, str] = {}
    results = []
    review, is_outlier = np.zeros((2, len(cases)), bool)
    policy_reasons = set(model.policy.review_reasons)
    pending_rows = iter(track_progress(rows, "predicting"))
    router = SlideRouter(model.manifest, model.executor, slide_options)
    for result in router.predict_batches(router.split_batches(batches), model.predict_batches):
        result_rows = [next(pending_rows) for _ in result.ids]
        errors |= {result_rows[index]: message for index, message in result.errors.items()}
        for index, reasons in result.reasons.items():
            review[result_rows[index]] = True
            is_outlier[result_rows[index]] = not policy_reasons.issuperset(reasons)
        results.append(result)
    probabilities = np.concatenate([result.probabilities for result in results])
    probabilities[list(errors)] = np.nan
    value_names = [name for name in results[0].values if all(name in r.values for r in results)]
    predictions = BundlePredictions(
        model.manifest,
        model.rule,
        model.operating_point,
        probabilities,
        np.concatenate([result.labels for result in results]),
        review,
        is_outlier,
        {name: np.concatenate([r.values[name] for r in results]) for name in value_names},
    )
    return predictions, errors


def classify_values(
    manifest: Manifest, decision: Decision, values: StageValues, operating_point: str | None = None
) -> tuple[Array, Array]:
    """Apply `decision` to stage outputs, and return the labels and the review flags."""
    policy = DecisionPolicy(decision, manifest.classes, manifest.malignant, operating_point)
    classification = policy.classify_values(values)
    return classification.labels, classification.review


def recompute_output(
    stages: Sequence[Stage], output: str, values: Mapping[str, Array], provided: Sequence[str]
) -> Array:
    """Compute `output` from the `provided` values, in which a row of NaN is a missing input."""
    context = create_training_context(thread_count=1)
    graph = StageGraph(stages, [output], lambda stage: stage.build(context), provided)
    result = np.full_like(values[provided[0]], np.nan)
    # Bit i of a case's pattern is set if it has provided[i].
    patterns = _get_presence_mask(values, provided) @ (1 << np.arange(len(provided)))
    for pattern in np.unique(patterns[patterns > 0]):
        mask = patterns == pattern
        inputs = {name: values[name][mask] for i, name in enumerate(provided) if pattern >> i & 1}
        result[mask] = graph.run_batch_stages(inputs)[output]
    return result


def _get_presence_mask(values: Mapping[str, Array], names: Sequence[str]) -> Array:
    """Return a (cases, names) mask of the values that are not NaN."""
    return ~np.isnan([values[name][:, 0] for name in names]).T
