import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from bcsdk_kernels.resampling import bootstrap, resample_counts, resample_sums


def make_predictions(case_count, seed=0, decimals=2):
    rng = np.random.default_rng(seed)
    labels = np.arange(case_count) % 3 == 0
    scores = np.clip(rng.normal(0.35 + 0.3 * labels, 0.25), 0, 1).round(decimals)
    return labels, scores, rng


@given(st.integers(30, 700), st.sampled_from([0, 1, 9]), st.booleans(), st.booleans())
def test_bootstrap_metrics_match_scikit_learn(case_count, decimals, weighted, grouped):
    labels, scores, rng = make_predictions(case_count, case_count, decimals)
    weights = rng.integers(0, 50, case_count) if weighted else np.ones(case_count)
    groups = rng.integers(0, case_count // 2, case_count).astype(str) if grouped else None
    thresholds = [0.5, 0, 0.3, 0.5, 0.99]
    draw_options = {"groups": groups, "resamples": 2, "seed": case_count}
    result = bootstrap(labels, scores, weights=weights, thresholds=thresholds, **draw_options)
    for row, counts in enumerate(resample_counts(case_count, **draw_options)):
        y_true, y_score, sample_weight = (
            np.repeat(column, counts) for column in (labels, scores, weights)
        )
        for actual, reference_metric in [
            (result.auc, metrics.roc_auc_score),
            (result.pr_auc, metrics.average_precision_score),
            (result.brier, metrics.brier_score_loss),
        ]:
            assert actual[row] == pytest.approx(
                reference_metric(y_true, y_score, sample_weight=sample_weight), abs=1e-12
            )
        for column, threshold in enumerate(thresholds):
            tn, fp, fn, tp = (
                np.bincount(2 * y_true + (y_score >= threshold), sample_weight, 4)
                / sample_weight.sum()
            )
            assert result.net_benefit[row, column] == pytest.approx(
                tp - fp * threshold / (1 - threshold)
            )
            assert result.sensitivity[row, column] == pytest.approx(tp / (tp + fn))
            assert result.specificity[row, column] == pytest.approx(tn / (tn + fp))
            assert result.accuracy[row, column] == pytest.approx(tp + tn)


def test_resample_counts_are_multinomial():
    counts = resample_counts(600, resamples=2000)
    assert (counts.sum(axis=1) == 600).all()
    assert stats.chisquare(counts.sum(axis=0)).pvalue > 0.001
    frequencies = np.bincount(counts.ravel())[:5] / counts.size
    np.testing.assert_allclose(frequencies, stats.binom.pmf(range(5), 600, 1 / 600), atol=2e-3)


def test_bootstrap_std_matches_standard_error_of_mean():
    labels, scores, _ = make_predictions(500)
    expected = np.std((scores - labels) ** 2) / np.sqrt(500)
    assert bootstrap(labels, scores, resamples=4000).brier.std() == pytest.approx(
        expected, rel=0.04
    )


def test_bootstrap_auc_is_unchanged_by_duplicates_within_group():
    labels, scores, _ = make_predictions(100)
    duplicated = bootstrap(labels.repeat(5), scores.repeat(5), groups=np.arange(100).repeat(5))
    np.testing.assert_allclose(duplicated.auc, bootstrap(labels, scores).auc)


def test_bootstrap_draws_depend_on_seed_but_not_scores_or_threads():
    labels, scores, _ = make_predictions(600)
    auc = bootstrap(labels, scores, seed=3, threads=1).auc
    np.testing.assert_allclose(bootstrap(labels, 1 - scores, seed=3).auc, 1 - auc)
    np.testing.assert_array_equal(bootstrap(labels, scores, seed=3, threads=2).auc, auc)
    assert (bootstrap(labels, scores, seed=4).auc != auc).mean() > 0.99


def test_bootstrap_auc_is_nan_for_single_class_resample():
    result = bootstrap([0, 1], [0.2, 0.7], resamples=50, thresholds=[])
    counts = resample_counts(2, resamples=50)
    np.testing.assert_array_equal(result.auc, np.where(counts.all(axis=1), 1, np.nan))
    np.testing.assert_array_equal(result.pr_auc, np.where(counts[:, 1], 1, np.nan))
    np.testing.assert_allclose(result.brier, counts @ [0.04, 0.09] / 2)
    assert result.net_benefit.shape == (50, 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": [0, 2]}, "labels must be 0 or 1; got 2.0 at index 1"),
        ({"labels": [], "scores": []}, "at least one case"),
        ({"scores": [0.1, np.nan]}, "scores must be in"),
        ({"scores": [[0.1, 0.9], [0.2, 0.8]]}, r"shape \(2,\); got \(2, 2\)"),
        ({"weights": [1, -1]}, "non-negative"),
        ({"weights": [0, 0]}, "weight above 0"),
        ({"groups": [1]}, "groups must have one value per case"),
        ({"groups": ["a", None]}, "missing value"),
        ({"thresholds": [1]}, "thresholds must be in"),
        ({"resamples": 0}, "resamples must be from 1"),
        ({"resamples": 10**12}, "resamples must be from 1"),
        ({"seed": -1}, "seed must be non-negative"),
    ],
)
def test_bootstrap_rejects_invalid_arguments(overrides, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(**{"labels": [0, 1], "scores": [0.1, 0.9], **overrides})


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_jit_runs_without_writable_cache_directory(tmp_path):
    # No directory can be created under a regular file, even by root.
    blocking_file = tmp_path / "file"
    blocking_file.touch()
    (tmp_path / "__pycache__").touch()
    (tmp_path / "installed.py").write_text(
        "from bcsdk_kernels.jit import jit\n@jit\ndef double(x):\n    return 2 * x\n"
    )
    completed = run_python(
        f"import sys; sys.path.append({str(tmp_path)!r}); from installed import double;"
        "print(double(21), double.stats.cache_path)",
        **dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file / "home")),
    )
    assert completed.stdout == "42 None\n", completed.stderr


def test_missing_numba_error_includes_install_command():
    completed = run_python(
        "import sys; sys.modules['numba'] = None; import bcsdk_kernels.resampling"
    )
    assert "pip install 'bcsdk[numba]'" in completed.stderr


def test_resample_sums_and_original_row_match_resample_counts():
    labels, scores, rng = make_predictions(90)
    cells = rng.integers(0, 5, 90)
    draw_options = {"groups": np.arange(90) // 4, "resamples": 7}
    counts = [np.ones(90), *resample_counts(90, **draw_options)]
    expected = [np.bincount(cells, scores * row, 6) for row in counts]
    assert resample_sums(cells, scores, 6, original=True, **draw_options) == pytest.approx(
        np.array(expected)
    )
    expected_aucs = [metrics.roc_auc_score(labels, scores, sample_weight=row) for row in counts]
    assert bootstrap(labels, scores, original=True, **draw_options).auc == pytest.approx(
        expected_aucs
    )
    with pytest.raises(ValueError, match=r"integers in \[0, 4\); got 4"):
        resample_sums(cells, scores, 4)
