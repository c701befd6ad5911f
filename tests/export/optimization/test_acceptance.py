import dataclasses

import numpy as np
import pytest
from scipy.stats import beta, binom

from bcsdk_export.data.cohort import UNLABELED
from bcsdk_export.optimization.acceptance import (
    MIN_CASE_COUNT,
    ProfilePredictions,
    compare_profiles,
    compute_tolerable_change_rate,
)

IS_MALIGNANT_CLASS = np.array([False, True])


def make_predictions(malignancy, reviewed_rows=()):
    review = np.isin(np.arange(len(malignancy)), reviewed_rows)
    return ProfilePredictions((malignancy >= 0.5).astype(int), malignancy, review)


@pytest.mark.parametrize(
    ("changes", "reviewed_rows", "failure"),
    [
        ({}, [], None),
        ({49: 0.5}, [0, 1], None),
        ({48: 0.5, 49: 0.5}, [], "lower bound"),
        ({50: 0.499}, [], "benign without review"),
        ({50: 0.499}, [50], None),
        (dict.fromkeys(range(0, 20, 2), 0.499), [], "AUC"),
        ({}, [0, 1, 2], "review rate rose"),
    ],
)
def test_each_condition_fails_independently(changes, reviewed_rows, failure):
    exact = np.linspace(0, 1, 100)
    fast = exact.copy()
    fast[list(changes)] = list(changes.values())
    labels = (np.arange(100) % 2 | (exact > 0.8)).astype(int)
    actual = compare_profiles(
        make_predictions(exact), make_predictions(fast, reviewed_rows), labels, IS_MALIGNANT_CLASS
    )
    assert actual.bound == pytest.approx(beta.ppf(0.05, actual.agreeing, 101 - actual.agreeing))
    assert [failure in text for text in actual.failures] == ([True] if failure else [])


@pytest.mark.parametrize(("case_count", "max_changes"), [(64, 0), (102, 0), (232, 2), (1000, 20)])
def test_tolerable_change_rate_passes_with_requested_probability(case_count, max_changes):
    rate = compute_tolerable_change_rate(case_count, 0.9)
    assert binom.cdf(max_changes, case_count, rate) == pytest.approx(0.9)
    assert beta.ppf(0.05, case_count - max_changes - 1, max_changes + 2) < 0.97


@pytest.mark.parametrize(("count", "passes"), [(MIN_CASE_COUNT, True), (MIN_CASE_COUNT - 1, False)])
def test_full_agreement_passes_from_min_case_count_without_labels(count, passes):
    exact = make_predictions(np.linspace(0, 1, count))
    actual = compare_profiles(exact, exact, np.full(count, UNLABELED), IS_MALIGNANT_CLASS)
    assert (not actual.failures) == passes


def test_case_that_fails_only_under_fast_is_a_disagreement():
    exact = make_predictions(np.linspace(0, 1, MIN_CASE_COUNT))
    fast = dataclasses.replace(exact, labels=np.r_[-1, exact.labels[1:]])
    actual = compare_profiles(exact, fast, np.full(MIN_CASE_COUNT, UNLABELED), IS_MALIGNANT_CLASS)
    assert actual.failures and actual.agreeing == MIN_CASE_COUNT - 1
