import dataclasses

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC

import bcsdk
from bcsdk.bundle.input_spec import InputSpec
from bcsdk.bundle.manifest import Decision, ModelCard, OperatingPoint
from bcsdk.inputs.batch import CaseBatch
from bcsdk_export.bundling.builder import BundleBuilder, HeldOutPredictions, TrainingResult
from bcsdk_export.bundling.writer import export_bundle
from bcsdk_export.converters.members import SklearnMember
from bcsdk_export.data.wdbc import COLUMNS, create_table_input
from bcsdk_export.evaluation.text_report import render_text_report
from bcsdk_export.evaluation.training_summary import summarize_training
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.metrics.predictions import EvaluationData
from bcsdk_export.training.model_card import add_card_metrics, assign_roles
from support.tables import WDBC

ROWS = scale(WDBC.data)


def fit_classifier(classifier):
    return classifier.fit(ROWS, 1 - WDBC.target)


def create_mlp(**parameters):
    return MLPClassifier((8, 4), learning_rate_init=0.03, random_state=0, **parameters)


def create_result(member):
    builder = BundleBuilder(
        "one", ("benign", "malignant"), ("malignant",), InputSpec(table=create_table_input())
    )
    points = {"standard": OperatingPoint(0.5, (0.4, 0.6))}
    value = builder.add_member(member, "table", "member")
    builder.decisions["one"] = Decision(probabilities=value, operating_points=points)
    self_test_cases = [dict(zip(COLUMNS, ROWS.mean(axis=0), strict=True))]
    card = ModelCard(intended_use="tests", training_data="WDBC")
    return TrainingResult(builder, card, CaseBatch([None] * 569, ROWS), self_test_cases)


@pytest.mark.parametrize(
    ("classifier", "keeps_points"),
    [(create_mlp(), False), (CalibratedClassifierCV(SVC(), ensemble=False), True)],
)
def test_bundle_matches_scikit_learn(tmp_path, classifier, keeps_points):
    model = fit_classifier(classifier)
    path = tmp_path / "one.bcsdk"
    with export_bundle(create_result(SklearnMember((model,))), path) as bundle:
        assert bool(bundle.manifest.card.keeps_training_points) == keeps_points
    actual = bcsdk.load(path).predict_proba(ROWS)
    np.testing.assert_allclose(actual, model.predict_proba(ROWS), atol=1e-5)


@pytest.mark.parametrize("is_informative", [False, True])
def test_summary_warns_of_model_at_chance_level(is_informative):
    labels = np.arange(60) % 2
    generator = np.random.default_rng(0)
    malignancy = (np.repeat(generator.random(30), 2) + is_informative * labels) / 2
    predictions = assign_roles({"one": np.column_stack([1 - malignancy, malignancy])})
    truth = GroundTruth(labels, ("benign", "malignant"), ("malignant",))
    model = create_result(SklearnMember(()))
    model = dataclasses.replace(
        model, held_out=HeldOutPredictions([EvaluationData("", truth, predictions)])
    )
    report = summarize_training(
        model, model.builder.build_manifest(add_card_metrics(model).card), "one.bcsdk"
    )
    assert ("cannot be distinguished from chance" in render_text_report(report)) != is_informative


def test_export_writes_nothing_if_parity_check_fails(tmp_path):
    class Miscompiled(SklearnMember):
        def serialize(self):
            return SklearnMember((fit_classifier(create_mlp(alpha=0.1)),)).serialize()

    with pytest.raises(bcsdk.BundleError, match="would differ from the trained model"):
        export_bundle(
            create_result(Miscompiled((fit_classifier(create_mlp()),))), tmp_path / "one.bcsdk"
        )
    assert list(tmp_path.iterdir()) == []
