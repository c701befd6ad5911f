"""The balanced profile's error margins, and the perturbations that cover them."""

import itertools
from collections.abc import Collection

import numpy as np

from bcsdk.bundle import Manifest
from bcsdk.bundle.manifest import MAX_BALANCED_VALUES
from bcsdk.errors import BundleError
from bcsdk.runtime.pipeline import select_dependent_stages
from bcsdk.stages import FeatureOutlier, Network, Stage, TreeEnsemble
from bcsdk.stages.graph import select_stages
from bcsdk.types import Array

MAX_PROBABILITY_ERROR = 0.01
# A tree or a KNN can change its output and change it back within the margin. So the errors before
# one are also tested at these fractions of the margin, down to their typical size.
_INNER_SCALES = (0.5, 0.2)
# A smaller probability may have been computed as 1 - p, which has a large relative error.
_MIN_MEASURED_PROBABILITY = 1e-4


class ErrorMargins:
    """The margins of `manifest.balanced` that matter to one rule.

    Attributes:
        networks: The stages that run in INT16, the one with the largest margin first.
        probabilities: The margin of each value that holds class probabilities.
        scores: The margin of each outlier score.
        sources: The network on which each of those values depends.
        has_steps: Whether a model that may be a step function reads the probabilities.
    """

    def __init__(self, manifest: Manifest, rule: str | None = None) -> None:
        margins = manifest.balanced.margins if manifest.balanced else {}
        outputs = manifest.get_decision(rule).value_names
        stages = select_stages(manifest.stages, outputs)
        score_names = {stage.name for stage in stages if isinstance(stage, FeatureOutlier)}
        used_names = set(outputs).union(*(stage.inputs for stage in stages))
        networks = [s for s in stages if isinstance(s, Network) and s.name in margins]
        self.probabilities: dict[str, float] = {}
        self.scores: dict[str, float] = {}
        self.sources: dict[str, Stage] = {}
        for network in networks:
            dependent_names = select_dependent_stages(stages, outputs, network.outputs)[1]
            for name, margin in margins[network.name].items():
                if name in dependent_names & used_names:
                    (self.scores if name in score_names else self.probabilities)[name] = margin
                    self.sources[name] = network
        for stage in select_stages(stages, outputs, self.sources):
            if stage in networks:
                raise BundleError(f"the balanced profile lacks a margin for {stage.name}")
        if len(self.probabilities) > MAX_BALANCED_VALUES:
            raise BundleError(f"the balanced profile has over {MAX_BALANCED_VALUES} margins")
        ranked_names = sorted(self.probabilities, key=self.probabilities.__getitem__, reverse=True)
        self.networks = list(dict.fromkeys(self.sources[n] for n in (*ranked_names, *self.scores)))
        self._is_malignant = np.isin(manifest.classes, manifest.malignant)
        downstream_stages = select_dependent_stages(stages, outputs, self.probabilities)[0]
        self.has_steps = any(isinstance(s, Network | TreeEnsemble) for s in downstream_stages)

    def create_error_factors(self, networks: Collection[Stage] | None = None) -> Array:
        """Return multipliers of shape (samples, `probabilities`, classes). The first are all ones.

        Only the outputs of `networks`, by default all, are perturbed. The networks' errors are
        independent, so the samples lie on the ellipsoid whose semi-axes are the margins.
        """
        margins = np.array(
            [
                margin if networks is None or self.sources[name] in networks else 0.0
                for name, margin in self.probabilities.items()
            ]
        )
        axes = np.eye(len(margins))[margins > 0]
        corners = np.array([*itertools.product((1, -1), repeat=len(axes))]) @ axes
        corners /= np.sqrt(max(len(axes), 1))
        directions = [corners, *(scale * corners for scale in _INNER_SCALES if self.has_steps)]
        if len(axes) > 1:
            directions += axes, -axes
        errors = [np.concatenate(directions)[:, :, None] * self._is_malignant]
        if len(self._is_malignant) > 2:  # the label also depends on the order within each group
            unanimous = corners[[0, -1], :, None]
            errors += [unanimous * one_class for one_class in np.eye(len(self._is_malignant))]
        no_error = np.zeros_like(errors[0][:1])
        return np.asarray(np.exp(margins[:, None] * np.concatenate([no_error, *errors])))


def compute_log_odds_errors(actual: Array, expected: Array) -> Array:
    """Return each row's largest error in the log odds of two classes, or 0 if it is saturated."""
    is_measured = expected >= _MIN_MEASURED_PROBABILITY
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.log(actual / expected, dtype=np.float64)
        highest = errors.max(axis=1, where=is_measured, initial=-np.inf)
        return np.asarray(highest - errors.min(axis=1, where=is_measured, initial=np.inf))


def compute_score_errors(actual: Array, expected: Array) -> Array:
    """Estimate the error that each outlier score would have at 0, where it decides a review.

    A score is a squared distance minus 1, so its error is twice that of the distance.
    """
    distances = np.sqrt(np.maximum([actual[:, 0], expected[:, 0]], -1, dtype=np.float64) + 1)
    return np.asarray(2 * np.abs(distances[0] - distances[1]) / distances[1].clip(min=1))
