import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from bcsdk.engines.base import RuntimeOptions
from bcsdk_export.converters.sklearn import compute_tapered_weights, convert_estimators


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_knn_and_naive_bayes_match_scikit_learn(engine, class_count):
    pytest.importorskip(engine)
    generator = np.random.default_rng(0)
    labels = generator.integers(class_count, size=400)
    rows = (generator.random((400, 6)) + 0.2 * labels[:, None]).astype(np.float32)
    models = [GaussianNB(), KNeighborsClassifier(25, weights=compute_tapered_weights)]
    models = [model.fit(rows[:300].astype(float), labels[:300]) for model in models]
    session = RuntimeOptions(1, engine).open_session(convert_estimators(models, None, np.float32))
    for batch in (rows, rows[-1:]):  # includes the training rows
        for actual, model in zip(session.run(batch), models, strict=True):
            np.testing.assert_allclose(actual, model.predict_proba(batch.astype(float)), atol=1e-5)
