import json
import re

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

from bcsdk_export.evaluation.analysis import assign_folds, compute_report
from bcsdk_export.evaluation.html_report import render_html_report
from bcsdk_export.evaluation.subgroups import assign_subgroups
from bcsdk_export.evaluation.text_report import render_text_report
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.predictions import EvaluationData, Prediction


def make_truth(labels, groups=None):
    return GroundTruth(labels, ("benign", "malignant"), ("malignant",), groups)


def make_prediction(scores, role="whole"):
    return Prediction(np.stack([1 - scores, scores], axis=1), role)


def compute_json_report(truth, predictions, **fields):
    return json.loads(compute_report(EvaluationData("", truth, predictions, **fields)).to_json())


def test_class_metrics_and_macro_average_match_scikit_learn():
    labels = np.arange(240) % 4
    scores = softmax(np.eye(4)[labels] + np.random.default_rng(0).normal(size=(240, 4)), axis=1)
    truth = GroundTruth(labels, tuple("abcd"), ("c", "d"))
    predicted = truth.classify_cases(scores)[0]
    report = compute_json_report(truth, {"net": Prediction(scores, "whole")})
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(labels > 1, scores[:, 2:].sum(1)))
    assert report["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted)
    expected = {
        "precision": precision,
        "sensitivity": recall,
        "f1": f1,
        "auc": metrics.roc_auc_score(labels, scores, multi_class="ovr", average=None),
        "pr_auc": metrics.average_precision_score(labels, scores, average=None),
    }
    for name, values in expected.items():
        assert [row[name] for row in report["classes"].values()] == pytest.approx(values)
        assert report["macro"][name] == pytest.approx(values.mean())


def test_paired_comparison_matches_scipy():
    labels = (np.arange(400) % 5 < 2).astype(int)
    folds = np.arange(400) // 50
    noise = np.random.default_rng(0).normal(0, 1.5, (2, 400))
    first, second = expit([[1.0], [0.7]] * (2 * labels - 1) + noise)
    models = {"first": make_prediction(first), "second": make_prediction(second, "baseline")}
    actual = compute_json_report(make_truth(labels), models, folds=folds)["comparisons"]["second"]
    first_correct, second_correct = ((scores >= 0.5) == labels for scores in (first, second))
    wins = int((first_correct & ~second_correct).sum())
    losses = int((second_correct & ~first_correct).sum())
    aucs = [
        [metrics.roc_auc_score(labels[folds == fold], scores[folds == fold]) for fold in range(8)]
        for scores in (first, second)
    ]
    p_values = actual["p_values"]
    assert actual["difference"]["accuracy"] == pytest.approx((wins - losses) / 400)
    assert p_values["mcnemar"] == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    assert p_values["wilcoxon_auc"] == pytest.approx(stats.wilcoxon(*aucs).pvalue)
    assert p_values["t_auc"] == pytest.approx(stats.ttest_rel(*aucs).pvalue)


def test_patient_prediction_is_majority_of_cases():
    labels = np.array([1, 1, 1, 0, 1, 0, 0, 0, 0, 0])
    scores = np.array([0.9, 0.2, 0.3, 0.1, 0.8, 0.9, 0.1, 0.1, 0.3, 0.2])
    truth = make_truth(labels, np.array([7, 7, 7, 3, 3, 5, 5, 5, 0, 0]))
    actual = compute_json_report(truth, {"net": make_prediction(scores)})["per_patient"]
    assert (actual["cases"], actual["sensitivity"], actual["specificity"]) == (4, 0.5, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scores", [[0.0, 1.0], [1.0, 0.0], [0.5, 0.5], [0.0, 0.0], [1.0, 1.0]])
def test_report_on_two_cases_has_no_nan_or_warning(scores):
    models = {
        "a": make_prediction(np.array(scores)),
        "b": make_prediction(np.array(scores), "baseline"),
        "c": make_prediction(np.array([np.nan, 0.5]), "baseline"),
        "d": make_prediction(np.full(2, np.nan), "member"),
    }
    data = EvaluationData("t", make_truth(np.arange(2)), models, subgroups={"site": ["x", "y"]})
    report = compute_report(data)
    assert json.loads(report.to_json())["subgroups"]["site"]["x"]["auc"] is None
    text = render_text_report(report) + render_html_report(report).decode()
    assert not re.search(r"\b(nan|inf)\b", text)


def test_assign_folds_groups_patients_and_stratifies_classes():
    patients = np.random.default_rng(0).integers(0, 40, 500)
    labels = (patients < 6).astype(int)
    folds = assign_folds(make_truth(labels, patients))
    assert len(set(zip(folds, patients, strict=True))) == 40
    assert len(set(zip(folds, labels, strict=True))) == 2 * 6


def test_assign_subgroups_cuts_numbers_into_quartiles_and_keeps_names():
    ages = list(map(str, range(41, 61)))
    quartiles = np.repeat(["41 to 45", "46 to 50", "51 to 55", "56 to 60"], 5).tolist()
    assert assign_subgroups("age", [*ages, "", "NA"]) == [*quartiles, "(missing)", "(missing)"]
    assert assign_subgroups("age", [*ages, ">89"]) == [*quartiles, ">89"]
    assert assign_subgroups("kind", ["none", "4", "4a"]) == ["none", "4", "4a"]
    assert assign_subgroups("site", ["Ko\u0308ln\xa0Ost", "Köln  Ost"]) == ["Köln Ost"] * 2
