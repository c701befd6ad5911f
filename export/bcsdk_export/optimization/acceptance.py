"""The acceptance test (the gate) that a fast profile must pass, once, on the test set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import beta, binomtest
from sklearn.metrics import roc_auc_score

from bcsdk.runtime.results import ResultBatch
from bcsdk.types import Array
from bcsdk_export.data.cohort import UNLABELED

MIN_AGREEMENT_BOUND = 0.95
MIN_CASE_COUNT = 59  # with fewer cases, even full agreement has a bound below MIN_AGREEMENT_BOUND
_TARGET_AGREEMENT_BOUND = 0.97  # of the search, with a margin over MIN_AGREEMENT_BOUND
_MAX_AUC_CHANGE = 0.01
_MAX_ADDED_REVIEW = 0.02


@dataclass(frozen=True)
class ProfilePredictions:
    """The predictions of one profile. A case that failed has the label -1."""

    labels: Array
    malignancy: Array
    review: Array

    @classmethod
    def from_results(cls, batches: Iterable[ResultBatch]) -> Self:
        """Concatenate result batches."""
        cases = [
            (-1, np.nan, False)
            if row in batch.errors
            else (batch.labels[row], batch.malignant_probabilities[row], row in batch.reasons)
            for batch in batches
            for row in range(len(batch))
        ]
        return cls(*map(np.array, zip(*cases, strict=True)))


@dataclass(frozen=True)
class AcceptanceTest:
    """The fast profile against the exact one. The fields are keys of `card.training["gate"]`."""

    cases: int
    agreeing: int
    bound: float  # the one-sided 95% Clopper-Pearson lower bound of the agreement
    missed: int  # cases that are malignant under exact, and benign without review under fast
    auc_change: float
    added_review: float  # the net change in the fraction of cases that are flagged for review
    dropped_reviews: int  # cases that only exact flags for review

    @property
    def failures(self) -> list[str]:
        """A description of each condition that is not met."""
        conditions = {
            f"the lower bound of the agreement is below {MIN_AGREEMENT_BOUND:.0%}": (
                self.bound >= MIN_AGREEMENT_BOUND
            ),
            "a malignant case was predicted benign without review": not self.missed,
            f"the AUC changed by more than {_MAX_AUC_CHANGE}": (
                abs(self.auc_change) <= _MAX_AUC_CHANGE
            ),
            "the review rate rose by more than 2 points": self.added_review <= _MAX_ADDED_REVIEW,
        }
        return [failure for failure, passed in conditions.items() if not passed]

    def format_summary(self) -> str:
        """Summarize the measurements as a phrase for the model card."""
        return (
            f"the same label as exact for {self.agreeing} of {self.cases} reserved images "
            f"(95% lower bound {self.bound:.1%}), {self.missed} malignant missed without review, "
            f"AUC {self.auc_change:+.4f}, review {100 * self.added_review:+.1f} points "
            f"({self.dropped_reviews} flagged by exact only)"
        )


def compute_tolerable_change_rate(case_count: int, probability: float) -> float:
    """Return the rate of changed labels that reaches the target bound with `probability`.

    If `case_count` cases cannot reach _TARGET_AGREEMENT_BOUND, return the rate at which all of them
    agree with `probability`.
    """
    counts = np.arange(case_count)
    bounds = beta.ppf(0.05, case_count - counts, counts + 1)
    max_count = counts[bounds >= _TARGET_AGREEMENT_BOUND].max(initial=0)
    return float(beta.ppf(1 - probability, max_count + 1, case_count - max_count))


def compare_profiles(
    exact: ProfilePredictions, fast: ProfilePredictions, labels: Array, is_malignant_class: Array
) -> AcceptanceTest:
    """Compare the profiles. A case that fails under only one of them counts as a disagreement.

    The AUC is computed against `labels`, or against `exact.labels` if `labels` does not include
    both benign and malignant cases.
    """
    either_succeeded = (exact.labels >= 0) | (fast.labels >= 0)
    both_succeeded = (exact.labels >= 0) & (fast.labels >= 0)
    case_count = int(either_succeeded.sum())
    agreeing_count = int((either_succeeded & (exact.labels == fast.labels)).sum())
    is_missed = is_malignant_class[exact.labels] & ~is_malignant_class[fast.labels] & ~fast.review
    auc_change = 0.0
    for reference in (labels, exact.labels):
        mask = both_succeeded & (reference != UNLABELED)
        if len(set(positive := is_malignant_class[reference[mask]])) == 2:
            before, after = (roc_auc_score(positive, p.malignancy[mask]) for p in (exact, fast))
            auc_change = float(after - before)
            break
    binomial_test = binomtest(agreeing_count, max(case_count, 1), alternative="greater")
    return AcceptanceTest(
        cases=case_count,
        agreeing=agreeing_count,
        bound=float(binomial_test.proportion_ci(0.95).low),
        missed=int((both_succeeded & is_missed).sum()),
        auc_change=auc_change,
        added_review=float(fast.review.sum() - exact.review.sum()) / max(case_count, 1),
        dropped_reviews=int((exact.review & ~fast.review).sum()),
    )
