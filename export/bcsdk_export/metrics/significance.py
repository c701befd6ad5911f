"""Paired tests of two models on the same cases. Each returns two-sided p-values, or NaN."""

import warnings

import numpy as np
import scipy  # loads `scipy.stats` lazily: it is slow to import, and most reports run no test

from bcsdk.types import Array
from bcsdk_export.metrics.classification import GroundTruth


def run_delong_test(truth: GroundTruth, first_scores: Array, second_scores: Array) -> float:
    """Run DeLong's test of two AUCs, with Obuchowski's correction for clustering by patient."""
    masks = truth.is_malignant, ~truth.is_malignant
    weights = truth.case_weights
    patient_counts = [len(np.unique(truth.patient_indices[mask])) for mask in masks]
    if min(patient_counts) < 2:
        return np.nan
    influence = np.empty(len(weights))
    for mask, sign, count in zip(masks, (1, -1), patient_counts, strict=True):
        differences = _compute_placement_values(sign * first_scores, mask, weights)
        differences -= _compute_placement_values(sign * second_scores, mask, weights)
        fractions = weights[mask] / weights[mask].sum()
        auc_difference = fractions @ differences  # equal for both masks
        influence[mask] = fractions * (differences - auc_difference) * np.sqrt(count / (count - 1))
    return _run_z_test(auc_difference, np.bincount(truth.patient_indices, influence))


def run_mcnemar_test(truth: GroundTruth, first_labels: Array, second_labels: Array) -> float:
    """Run McNemar's test on each patient's net count of discordant cases.

    The test is exact if every net count is -1, 0 or 1. Otherwise it uses the normal approximation.
    """
    differences = (first_labels == truth.labels).astype(int) - (second_labels == truth.labels)
    net_counts = np.bincount(truth.patient_indices, differences * truth.case_weights)
    net_counts = net_counts[net_counts != 0]
    if len(net_counts) and (np.abs(net_counts) == 1).all():
        return float(scipy.stats.binomtest(int((net_counts > 0).sum()), len(net_counts)).pvalue)
    return _run_z_test(net_counts.sum(), net_counts)


def run_fold_tests(first_values: Array, second_values: Array) -> tuple[float, float]:
    """Run Wilcoxon's signed-rank test and the paired t-test on a metric's value in each fold."""
    differences = (first_values - second_values).round(12)  # so that equal differences tie exactly
    differences = differences[~np.isnan(differences)]
    if len(differences) < 2:
        return np.nan, np.nan
    if not differences.any():
        return 1.0, 1.0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for zero variance
        return (
            float(scipy.stats.wilcoxon(differences).pvalue),
            float(scipy.stats.ttest_1samp(differences, 0).pvalue),
        )


def _compute_placement_values(scores: Array, mask: Array, weights: Array) -> Array:
    """For each case in `mask`, return the fraction of the others with a lower score (ties: 1/2)."""
    order = np.argsort(scores[~mask])
    other_scores = scores[~mask][order]
    cumulative = np.append(0, weights[~mask][order].cumsum())
    below = cumulative[other_scores.searchsorted(scores[mask], "left")]
    below_or_tied = cumulative[other_scores.searchsorted(scores[mask], "right")]
    return np.asarray((below + below_or_tied) / (2 * cumulative[-1]))


def _run_z_test(estimate: float, influence: Array) -> float:
    """Test `estimate` against 0. `influence` holds each patient's contribution to its error."""
    if not (standard_error := np.sqrt(influence @ influence)):
        return np.nan if estimate else 1.0
    return float(2 * scipy.stats.norm.sf(abs(estimate) / standard_error))
