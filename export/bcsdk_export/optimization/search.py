"""The search for the order of networks, and the exits between them, with the lowest mean time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import qmc

from bcsdk.runtime.early_exit.cascade import compute_error_factors
from bcsdk.runtime.early_exit.criterion import ExitDecision
from bcsdk.types import Array
from bcsdk_export.optimization.acceptance import compute_tolerable_change_rate
from bcsdk_export.optimization.regression import MemberEstimator
from bcsdk_export.optimization.sampling import DOWNSCALED_DECODE, FULL_DECODE, ViewSamples
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher

type CascadeState = tuple[CandidateNetwork, ...]  # the networks that have run

# With both signs and this scale, the error samples reach about 2.2 standard deviations in any
# direction. More samples would slow every exit: a stack runs its classifiers on each of them.
_ERROR_SAMPLE_COUNT = 16
_ERROR_SAMPLE_SCALE = 1.1
# An exit scales its errors by the first factor at which it changes at most _MAX_CHANGE_RATE of the
# labels, and predicts no malignant view as benign without review. The gate allows about 0.01.
_WIDENING_FACTORS = (1.0, 1.2, 1.5, 2.0, 3.0, 5.0)
_MAX_CHANGE_RATE = 0.002
# Once every member has run in some precision, labels change only inside the review band. Such an
# exit may narrow its errors, while the changes fit the budget that still lets the gate pass.
_NARROWING_FACTORS = (0.4, 0.55, 0.75)
_GATE_PASS_PROBABILITY = 0.9
_MAX_CHANGE_BUDGET = 0.01
_SEARCH_VIEW_COUNT = 250
_ALL_VIEWS = slice(None)
_MIN_EXIT_FRACTION = 0.02  # an exit that fewer views take saves too little for its risk
_EXIT_OVERHEAD_SECONDS = 2e-4
_OUTLIER_FRACTION = 0.02  # of future cases; an outlier takes no exit
_MAX_TIME_FRACTION = 0.95  # of the exact profile's time


@dataclass(frozen=True)
class ExitPoint:
    """An early exit after the networks of `state`."""

    state: CascadeState
    error_samples: Array  # (samples, members, classes)
    view_fraction: float  # the fraction of views that take this exit


@dataclass(frozen=True)
class CascadePlan:
    """The exits of a fast profile, and its estimated cost."""

    exits: list[ExitPoint]
    seconds: float  # the mean per image
    exact_seconds: float
    change_rate: float  # the fraction of views whose label differs from the exact profile's


class CascadeSearch:
    """Searches over orders of the teacher's members and their `approximations`."""

    def __init__(
        self, teacher: Teacher, approximations: Sequence[CandidateNetwork], views: ViewSamples
    ) -> None:
        self._teacher = teacher
        self._views = views
        self.estimator = MemberEstimator(teacher, views)
        self._is_downscaled = DOWNSCALED_DECODE in views.seconds
        self._candidates = [*approximations, *([] if self._is_downscaled else teacher.members)]
        probabilities = views.stack_probabilities(teacher.members)
        self._exact_labels = teacher.classify_cases(views.values, probabilities).labels
        # An exit requires a network that detects outliers as well as the exact profile does.
        min_score = max(views.score_outlier_detection(teacher, m) for m in teacher.members)
        self._outlier_detectors = {
            n for n in self._candidates if views.score_outlier_detection(teacher, n) >= min_score
        }
        # The last views are augmented, so they differ the most from the teacher's training data.
        self._search_indices = np.arange(len(views.rows))[-_SEARCH_VIEW_COUNT:]
        self._get_exit_mask = functools.cache(self._compute_exit_mask)
        rate = compute_tolerable_change_rate(len(teacher.cohort.test), _GATE_PASS_PROBABILITY)
        # Subtract one view, because a count of zero changes does not prove a rate of zero.
        self.change_budget = min(rate, _MAX_CHANGE_BUDGET) - 1 / len(views.rows)
        self._exact_seconds = views.get_exact_seconds(teacher)
        self._decode_seconds = views.seconds.get(DOWNSCALED_DECODE, views.seconds[FULL_DECODE])

    def run(self) -> CascadePlan | None:
        """Return the best plan, or None if none is both accurate enough and faster than exact."""
        pending = np.ones(len(self._search_indices), bool)
        limit = _MAX_TIME_FRACTION * self._exact_seconds
        return self.create_plan(self._search_order((), pending, self._decode_seconds, limit)[1])

    def create_plan(self, order: Sequence[CascadeState]) -> CascadePlan | None:
        """Fit an exit to each state of `order` on all views, and keep the exits that are useful."""
        exits: list[ExitPoint] = []
        executed: set[CandidateNetwork] = set()
        pending = np.ones(len(self._exact_labels), bool)
        seconds = self._decode_seconds
        change_rate = 0.0
        for state in (*order, *(self._list_intermediate_states(order[-1]) if order else ())):
            budget = self.change_budget - change_rate
            if (errors := self.scale_errors(state, self._sample_errors(state), budget)) is None:
                continue
            decision = self._evaluate_exit(state, errors)
            exiting = pending & decision.confident
            added = set(state) - executed
            # An exit after exact members only adds no work, and new patients reach it far more
            # often than the views do.
            is_free = not self._skips_members(state) and all(n.kind == "exact" for n in added)
            if exiting.mean() >= _MIN_EXIT_FRACTION or (exits and is_free):
                cost = sum(self._views.seconds[network.name] for network in added)
                seconds += _get_reach_fraction(pending) * (cost + _EXIT_OVERHEAD_SECONDS)
                change_rate += np.mean(exiting & (decision.labels != self._exact_labels))
                exits.append(ExitPoint(state, errors, float(exiting.mean())))
                pending &= ~exiting
                executed.update(state)
        seconds += _get_reach_fraction(pending) * self._get_remaining_seconds(tuple(executed))
        if not exits or seconds > _MAX_TIME_FRACTION * self._exact_seconds:
            return None
        return CascadePlan(exits, seconds, self._exact_seconds, change_rate)

    def scale_errors(self, state: CascadeState, errors: Array, budget: float) -> Array | None:
        """Scale `errors` by the smallest factor at which the exit is accurate enough, if any is.

        A factor below 1 may change the labels of at most the fraction `budget` of the views.
        """
        labels = self._exact_labels
        # Only a view whose point estimate has a different label can change, so only these views
        # need the error samples.
        indices = np.flatnonzero(self._evaluate_exit(state, errors[:0]).labels != labels)
        can_narrow = not self._skips_members(state) and budget >= 0
        factors = _NARROWING_FACTORS + _WIDENING_FACTORS if can_narrow else _WIDENING_FACTORS
        if not len(indices):
            return errors * factors[0]
        is_malignant = self._teacher.cohort.image_set.truth.is_malignant_label
        for factor in factors:
            decision = self._evaluate_exit(state, errors * factor, indices)
            is_missed = is_malignant(labels[indices]) & ~is_malignant(decision.labels)
            is_missed &= decision.confident & ~decision.review
            max_rate = _MAX_CHANGE_RATE if factor >= 1 else budget
            if decision.confident.sum() / len(labels) <= max_rate and not is_missed.any():
                return errors * factor
        return None

    def _list_intermediate_states(self, state: CascadeState) -> list[CascadeState]:
        """List the states between `state` and exact, replacing the least accurate network first."""
        if self._is_downscaled or self._skips_members(state):
            return []
        states = [state]
        for index in np.argsort(-self._sample_errors(state).std(axis=(0, 2))):
            if next_state := _add_network(states[-1], self._teacher.members[index]):
                states.append(next_state)
        return states[1:-1]

    def _search_order(
        self, state: CascadeState, pending: Array, elapsed_seconds: float, limit_seconds: float
    ) -> tuple[float, list[CascadeState]]:
        """Branch and bound: return the lowest mean time below the limit, and its exit states."""
        reach = _get_reach_fraction(pending)
        best_seconds = min(
            limit_seconds, elapsed_seconds + reach * self._get_remaining_seconds(state)
        )
        best_order: list[CascadeState] = []
        for network in self._candidates:
            next_state = _add_network(state, network)
            seconds = elapsed_seconds + reach * self._views.seconds[network.name]
            if next_state is None or seconds >= best_seconds:
                continue
            exiting = pending & self._get_exit_mask(next_state)
            if exiting.mean() >= _MIN_EXIT_FRACTION:
                seconds += reach * _EXIT_OVERHEAD_SECONDS
                remaining = pending & ~exiting
                seconds, order = self._search_order(next_state, remaining, seconds, best_seconds)
                order = [next_state, *order]
            elif network.kind != "student":  # the student must have an exit, which results name
                seconds, order = self._search_order(next_state, pending, seconds, best_seconds)
            else:
                continue
            if seconds < best_seconds:
                best_seconds = seconds
                best_order = order
        return best_seconds, best_order

    def _get_remaining_seconds(self, state: CascadeState) -> float:
        """Return the time to complete the exact profile from `state`."""
        decode_seconds = self._views.seconds[FULL_DECODE] if self._is_downscaled else 0
        return decode_seconds + sum(
            self._views.seconds[m.name] for m in self._teacher.members if m not in state
        )

    def _compute_exit_mask(self, state: CascadeState) -> Array:
        """Return which of the search's views could exit at `state`."""
        if not self._outlier_detectors.isdisjoint(state) and self._get_remaining_seconds(state):
            errors = self.scale_errors(state, self._sample_errors(state), self.change_budget / 2)
            if errors is not None:
                return self._evaluate_exit(state, errors, self._search_indices).confident
        return np.zeros(len(self._search_indices), bool)

    def _sample_errors(self, state: CascadeState) -> Array:
        """Draw quasi-random normal samples with the second moments of the out-of-fold residuals."""
        residuals = self.estimator.targets - self.estimator.predict_out_of_fold(state)
        matrix = residuals.reshape(len(residuals), -1)
        _, scales, directions = np.linalg.svd(matrix / np.sqrt(len(matrix)), full_matrices=False)
        samples = qmc.MultivariateNormalQMC(np.zeros(len(scales)), rng=0).random(
            _ERROR_SAMPLE_COUNT
        )
        samples *= _ERROR_SAMPLE_SCALE / np.sqrt(np.square(samples).mean(axis=0))
        return np.reshape((samples * scales) @ directions, (len(samples), *residuals.shape[1:]))

    def _evaluate_exit(
        self, state: CascadeState, errors: Array, indices: Array | slice = _ALL_VIEWS
    ) -> ExitDecision:
        criterion = self._teacher.criterion
        values = self._views.values
        return criterion.evaluate(
            {name: values[name][indices] for name in criterion.required_inputs if name in values},
            softmax(self.estimator.predict_out_of_fold(state)[indices], axis=2),
            compute_error_factors(errors),
            self._skips_members(state),
        )

    def _skips_members(self, state: CascadeState) -> bool:
        return sum(n.member_index is not None for n in state) < len(self._teacher.members)


def _get_reach_fraction(pending: Array) -> float:
    """Estimate the fraction of cases that have not exited, from the mask of such views."""
    return float(_OUTLIER_FRACTION + (1 - _OUTLIER_FRACTION) * pending.mean())


def _add_network(state: CascadeState, network: CandidateNetwork) -> CascadeState | None:
    """Return the state after `network` runs.

    Return None if its member has run with at least its fidelity, or if the student is not first.
    """
    if network.kind == "student":
        return None if state else (network,)
    if any(
        n.member_index == network.member_index and n.fidelity >= network.fidelity for n in state
    ):
        return None
    others = [other for other in state if other.member_index != network.member_index]
    return tuple(sorted([*others, network], key=lambda candidate: candidate.name))
