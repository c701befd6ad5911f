"""Decide whether estimated member outputs give the result that the exact networks would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.pipeline import select_dependent_stages, validate_output_shape
from bcsdk.stages import FeatureOutlier, Stage, StageBuilder
from bcsdk.stages.graph import StageGraph, StageValues
from bcsdk.types import Array

# A case may exit if the fraction of its samples that need review is at least the minimum when the
# estimate itself needs review, or at most the maximum when it does not.
_MIN_REVIEW_FRACTION = 0.9
_MAX_REVIEW_FRACTION = 0.5


class ExitDecision(NamedTuple):
    """The outcome of one early exit for each case."""

    confident: Array  # whether the case may exit
    labels: Array
    review: Array
    values: StageValues  # the decision's inputs, computed from the unperturbed estimates


class ExitCriterion:
    """Perturbs the estimates with sampled errors, and checks that the result stays the same.

    It runs the bundle's own downstream stages and decision, so it works for any fusion rule, stack
    or risk record.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        policy: DecisionPolicy,
        estimated_outputs: Sequence[str],
        build_stage: StageBuilder,
    ) -> None:
        self._policy = policy
        self._estimated_outputs = estimated_outputs
        # These scores are taken as 0, because each exit checks an outlier score of its own.
        self._outlier_outputs = [s.name for s in stages if isinstance(s, FeatureOutlier)]
        outputs = policy.decision.value_names
        downstream_stages, sampled = select_dependent_stages(
            stages, outputs, {*estimated_outputs, *self._outlier_outputs}
        )
        inputs = set(outputs).union(*(stage.inputs for stage in downstream_stages))
        self.required_inputs = sorted(inputs - sampled)  # values that are used unperturbed
        self._graph = StageGraph(downstream_stages, outputs, build_stage)

    def evaluate(
        self, values: StageValues, estimates: Array, error_factors: Array, has_skipped_members: bool
    ) -> ExitDecision:
        """Decide which cases may exit.

        Args:
            values: Stage values that include those of `required_inputs` which the cases have.
            estimates: Probabilities of shape (cases, estimated outputs, classes).
            error_factors: Multipliers of shape (samples, estimated outputs, classes). The first
                sample must be all ones.
            has_skipped_members: Whether any member has not run in any precision.
        """
        case_count = len(estimates)
        sample_count, _, class_count = error_factors.shape
        row_count = case_count * sample_count
        samples = self._propagate_errors(values, estimates, error_factors)

        decision = self._policy.decision
        names = [name for name in decision.value_names if name in samples]
        for name in names:
            width = 1 if name in decision.flags else class_count
            validate_output_shape(name, samples[name], (row_count, width))
        missing = np.full((row_count, class_count), np.nan)
        classification = self._policy.classify_values({decision.probabilities: missing} | samples)
        labels = classification.labels.reshape(case_count, sample_count)
        review = classification.review.reshape(case_count, sample_count)
        review_fraction = review.mean(axis=1)
        # A case that needs review exits only after every member has run.
        may_exit_with_review = (review_fraction >= _MIN_REVIEW_FRACTION) & (not has_skipped_members)
        confident = (
            np.where(review[:, 0], may_exit_with_review, review_fraction <= _MAX_REVIEW_FRACTION)
            & (labels == labels[:, :1]).all(axis=1)
            & np.isfinite(classification.malignant_probabilities[::sample_count])
        )
        # Such as a size or stain outlier, which downscaling may cause.
        for name in decision.flags.keys() & samples.keys():
            confident &= ~(samples[name][::sample_count, 0] > 0)
        unperturbed = {name: samples[name][::sample_count] for name in names}
        return ExitDecision(confident, labels[:, 0], review[:, 0], unperturbed)

    def find_stable_cases(
        self, values: StageValues, estimates: Array, error_factors: Array, tolerance: float
    ) -> Array:
        """Return whether each case has the same label and review flags under every error.

        Its probability must also stay within `tolerance`. See `evaluate` for the other arguments.
        """
        result = self._policy.classify_values(
            self._propagate_errors(values, estimates, error_factors)
        )
        shape = len(estimates), len(error_factors), -1
        # A label or a flag that changes does so by at least 1, which exceeds any tolerance.
        columns = result.labels[:, None], result.flags, result.malignant_probabilities[:, None]
        outcomes = np.concatenate(columns, axis=1).reshape(shape)
        changes = abs(outcomes - outcomes[:, :1]).max(axis=(1, 2))
        return np.asarray((changes <= tolerance) & np.isfinite(estimates.sum(axis=(1, 2))))

    def _propagate_errors(
        self, values: StageValues, estimates: Array, error_factors: Array
    ) -> StageValues:
        """Run the downstream stages, with a row for each case and then for each sample."""
        sample_count, _, class_count = error_factors.shape
        row_count = len(estimates) * sample_count
        perturbed = (estimates[:, None] * error_factors).reshape(row_count, -1, class_count)
        perturbed /= perturbed.sum(axis=2, keepdims=True)
        samples = {
            name: values[name].repeat(sample_count, axis=0)
            for name in self.required_inputs
            if name in values
        }
        samples.update(zip(self._estimated_outputs, perturbed.swapaxes(0, 1), strict=True))
        samples.update(dict.fromkeys(self._outlier_outputs, np.zeros((row_count, 1))))
        return self._graph.run_batch_stages(samples)
