"""Each metric, curve and test against an independent library, or against its definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn.calibration import calibration_curve

from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.curves import compute_curves
from bcsdk_export.metrics.significance import run_delong_test, run_mcnemar_test


def make_scores(count=300, seed=0, decimals=9, separation=1.0):
    """Return labels, of which 40% are positive, and scores. Few `decimals` give many ties."""
    labels = (np.arange(count) % 5 < 2).astype(int)
    noise = np.random.default_rng(seed).normal(0, 1.5, count)
    return labels, expit(separation * (2 * labels - 1) + noise).round(decimals)


def make_truth(labels, groups=None, weights=None):
    return GroundTruth(labels, ("benign", "malignant"), ("malignant",), groups, weights)


@settings(max_examples=12)
@given(st.integers(40, 200), st.sampled_from([1, 9]), st.booleans())
def test_metrics_match_scikit_learn(count, decimals, is_weighted):
    labels, scores = make_scores(count, count, decimals)
    weights = np.random.default_rng(0).integers(1, 9, count) if is_weighted else None
    predicted = (scores >= 0.5).astype(int)
    review = abs(scores - 0.5) < 0.15
    weighted = {"sample_weight": weights}
    unreviewed = {"sample_weight": np.where(review, 0, weights if is_weighted else 1)}
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted, **weighted),
        "sensitivity": metrics.recall_score(labels, predicted, **weighted),
        "specificity": metrics.recall_score(labels, predicted, pos_label=0, **weighted),
        "precision": metrics.precision_score(labels, predicted, **weighted),
        "npv": metrics.precision_score(labels, predicted, pos_label=0, **weighted),
        "f1": metrics.f1_score(labels, predicted, **weighted),
        "mcc": metrics.matthews_corrcoef(labels, predicted, **weighted),
        "auc": metrics.roc_auc_score(labels, scores, **weighted),
        "pr_auc": metrics.average_precision_score(labels, scores, **weighted),
        "brier": metrics.brier_score_loss(labels, scores, **weighted),
        "review_share": np.average(review, weights=weights),
        "accuracy_unreviewed": metrics.accuracy_score(labels, predicted, **unreviewed),
    }
    truth = make_truth(labels, np.arange(count) // 3, weights)
    actual = truth.compute_metrics(predicted, scores, review)
    assert {name: actual[name].estimate for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("decimals", [1, 9])
def test_curves_match_scikit_learn(decimals):
    labels, scores = make_scores(250, decimals=decimals)
    curves = compute_curves(make_truth(labels), scores)
    fpr, tpr, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    # The ROC curve is not a function at its vertical steps, so compare only between them.
    is_between_steps = np.abs(np.subtract.outer(curves["roc"].x, fpr)).min(axis=1) > 1e-9
    differences = curves["roc"].y - np.interp(curves["roc"].x, fpr, tpr)
    assert is_between_steps.sum() > 100
    assert np.abs(differences[is_between_steps]).max() < 1e-9
    # With 100 malignant cases, each step of recall spans two points of the grid.
    area = np.mean(curves["precision_recall"].y[1:])
    assert area == pytest.approx(metrics.average_precision_score(labels, scores))
    observed, predicted = calibration_curve(labels, scores, n_bins=10)
    assert curves["calibration"].x == pytest.approx(predicted)
    assert curves["calibration"].y == pytest.approx(observed)
    bin_sizes = np.unique(np.linspace(0, 1, 11)[1:-1].searchsorted(scores), return_counts=True)[1]
    error = make_truth(labels).compute_metrics(labels, scores)["calibration_error"].estimate
    assert error == pytest.approx(np.average(abs(observed - predicted), weights=bin_sizes))
    for curve in curves.values():
        assert np.less_equal(curve.low, curve.high).all() and curve.low != curve.high


def test_decision_curve_matches_dcurves():
    import dcurves
    import pandas

    labels, scores = make_scores(decimals=2)
    curve = compute_curves(make_truth(labels), scores)["net_benefit"]
    table = dcurves.dca(pandas.DataFrame({"y": labels, "p": scores}), "y", ["p"], curve.x)
    assert curve.y == pytest.approx(table[table.model == "p"].net_benefit.tolist())


def test_interval_matches_scipy_and_resamples_patients():
    labels, scores = make_scores()
    predicted = (scores >= 0.5).astype(int)
    expected = stats.bootstrap([predicted == labels], np.mean, method="percentile", rng=0)
    rows = np.arange(300).repeat(5)  # five copies of a patient's case must not narrow the interval
    actual = make_truth(labels[rows], rows).compute_metrics(predicted[rows], scores[rows])
    interval = actual["accuracy"].to_metric_estimate()[1:]
    assert interval == pytest.approx(expected.confidence_interval, abs=0.008)


def test_perfect_score_has_exact_binomial_bound_over_patients():
    labels = np.repeat([0, 1], [30, 60])
    actual = make_truth(labels, np.arange(90) // 5).compute_metrics(labels, labels.astype(float))
    for name, patient_count in (("sensitivity", 12), ("specificity", 6)):
        expected = stats.binomtest(patient_count, patient_count).proportion_ci()
        assert actual[name].to_metric_estimate()[1:] == pytest.approx(expected)


@pytest.mark.parametrize("decimals", [1, 9])
def test_delong_matches_sum_over_all_pairs(decimals):
    labels, first = make_scores(120, 0, decimals)
    second = make_scores(120, 1, decimals, separation=0.5)[1]
    wins = [np.sign(np.subtract.outer(s[labels == 1], s[labels == 0])) / 2 for s in (first, second)]
    differences = wins[0] - wins[1]
    variance = sum(stats.sem(differences.mean(axis=axis)) ** 2 for axis in (0, 1))
    expected = stats.chi2.sf(differences.mean() ** 2 / variance, 1)
    assert run_delong_test(make_truth(labels), first, second) == pytest.approx(expected)
    rows = np.arange(120).repeat(4)
    clustered = run_delong_test(make_truth(labels[rows], rows), first[rows], second[rows])
    assert clustered == pytest.approx(expected)


def test_paired_tests_keep_significance_level_with_clustered_cases():
    rng = np.random.default_rng(0)
    patients = np.arange(60).repeat(8)
    truth = make_truth(patients % 2, patients)
    p_values = []
    for _ in range(400):
        scores = truth.labels + rng.normal(size=(2, 60))[:, patients]
        scores += rng.normal(0, 0.3, scores.shape)
        p_values.append([run_delong_test(truth, *scores), run_mcnemar_test(truth, *(scores > 0.5))])
    assert np.mean(np.less(p_values, 0.05), axis=0) == pytest.approx([0.05, 0.05], abs=0.025)
