import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics

from bcsdk import InputError
from bcsdk_export.data import splits
from bcsdk_export.data.tables import assign_groups
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.training.calibration import (
    OperatingTargets,
    apply_fusion,
    cross_fit,
    fit_capped_threshold,
    fit_logistic,
    fit_operating_points,
    to_binary_probabilities,
)

CLASSES = ("benign", "malignant")


def simulate_cases(count=4000):
    generator = np.random.default_rng(0)
    malignancy = expit(generator.normal(0, 2, count))
    return malignancy, (generator.random(count) < malignancy).astype(int)


@given(st.integers(0, 2**31 - 1))
def test_split_keeps_each_patient_in_one_fold(seed):
    groups = np.random.default_rng(seed).permutation(np.arange(200) % 30)
    labels = (groups % 3 > 0).astype(int)
    split = splits.plan_split(labels, groups, CLASSES, 4, seed)
    assert 4 <= len(set(groups[split.test])) <= 8
    held_out = [
        set(groups[rows]) for rows in (split.test, *(held_out for _, held_out in split.folds))
    ]
    assert sum(map(len, held_out)) == len(set.union(*held_out)) == 30
    for train, rows in split.folds:
        assert sorted([*train, *rows]) == sorted(split.development)


def test_split_rejects_too_few_patients():
    groups = np.arange(100) % 10
    with pytest.raises(InputError, match="need 7 of each class, and benign has 3"):
        splits.plan_split((groups > 2).astype(int), groups, CLASSES, 5, 0)


def test_duplicate_images_merge_patient_groups():
    groups = assign_groups(["a", "A", "b", "c", "", ""], [b"1", b"2", b"2", b"3", b"4", b"3"])
    assert groups[0] == groups[1] == groups[2]
    assert groups[3] == groups[5]
    assert len(set(groups)) == 3


def test_calibration_corrects_overconfidence():
    malignancy, labels = simulate_cases()
    member = to_binary_probabilities(expit(3 * logit(malignancy) + 1))[:, None]
    calibrated = apply_fusion(fit_logistic(member, labels, ["member"], "calibrated"), member)
    np.testing.assert_allclose(calibrated[:, 1], malignancy, atol=0.03)


def test_cross_fit_is_independent_of_own_label():
    malignancy, labels = simulate_cases(200)
    folds = splits.create_folds(labels, np.arange(200), np.arange(200), 4, 0)
    held_out = folds[0][1]
    flipped = labels.copy()
    flipped[held_out] ^= 1
    first, second = (
        cross_fit(to_binary_probabilities(malignancy)[:, None], y, folds) for y in (labels, flipped)
    )
    np.testing.assert_array_equal(first[held_out], second[held_out])
    assert not np.allclose(first, second)


def test_operating_points_reach_targets():
    malignancy, labels = simulate_cases()
    points = fit_operating_points(
        malignancy, labels, OperatingTargets(sensitivity=0.97, specificity=0.9)
    )
    assert 0.97 <= np.mean(malignancy[labels == 1] >= points["screening"].threshold) < 0.975
    assert 0.9 <= np.mean(malignancy[labels == 0] < points["confirming"].threshold) < 0.905
    for point in points.values():
        low, high = point.review
        assert low < point.threshold < high
        assert np.mean((malignancy > low) & (malignancy < high)) <= 0.201


def test_capped_threshold_bounds_false_positive_rate():
    samples = np.random.default_rng(0).random((2000, 300))
    rates = [1 - fit_capped_threshold(benign, 0.02) for benign in samples]
    assert 0.018 < np.mean(rates) < 0.0205
    assert fit_capped_threshold(samples[0] / 4, 0.02) == 0.5


def test_card_metrics_match_scikit_learn():
    malignancy, labels = simulate_cases(500)
    weights = np.random.default_rng(1).integers(1, 9, 500)
    actual = GroundTruth(
        labels, CLASSES, CLASSES[1:], np.arange(500) // 5, weights
    ).compute_card_metrics(to_binary_probabilities(malignancy))
    predicted = malignancy >= 0.5
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "auc": metrics.roc_auc_score(labels, malignancy, sample_weight=weights),
        "sensitivity": metrics.recall_score(labels, predicted, sample_weight=weights),
        "specificity": metrics.recall_score(labels, predicted, pos_label=0, sample_weight=weights),
        "brier": metrics.brier_score_loss(labels, malignancy, sample_weight=weights),
    }
    for name, (estimate, low, high) in actual.items():
        assert estimate == pytest.approx(expected[name], abs=1e-4)
        assert low < estimate < high < low + 0.15
