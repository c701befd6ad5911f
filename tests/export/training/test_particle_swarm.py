import numpy as np
import pytest
from sklearn import metrics
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from bcsdk.types import StrictStruct
from bcsdk_export.common.checkpoints import CheckpointStore
from bcsdk_export.data.splits import create_folds
from bcsdk_export.training.particle_swarm import (
    FitnessWeights,
    SearchSpace,
    SwarmConfig,
    run_search,
)
from bcsdk_export.training.stacking import fit_stack, run_stack


class Parameters(StrictStruct, frozen=True):
    rate: float
    depth: int
    fixed: float = 1.0


SPACE = SearchSpace(Parameters(0.5, 9), Parameters(1e-5, 1), Parameters(1.0, 9))


def compute_fitness(parameters):
    return -((np.log10(parameters.rate) + 3) ** 2) - (parameters.depth - 4) ** 2


def search_space(directory, fitness=compute_fitness, seed=0, **settings):
    directory.mkdir(exist_ok=True)
    swarm = SwarmConfig(**{"particles": 8, "iterations": 15} | settings)
    return run_search(fitness, SPACE, swarm, seed, CheckpointStore(directory), "test")


def test_search_finds_optimum(tmp_path):
    result = search_space(tmp_path)
    assert result.scores[0] == compute_fitness(SPACE.start)
    assert (result.best.depth, result.best.fixed) == (4, 1.0)
    assert result.best.rate == pytest.approx(1e-3, rel=0.3)
    curve = result.to_metadata(8)["fitness_curve"]
    assert len(curve) == 15
    assert curve == sorted(curve)


def test_resumed_search_matches_uninterrupted_search(tmp_path):
    calls = []

    def interrupt_once(parameters):
        calls.append(parameters)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return compute_fitness(parameters)

    with pytest.raises(KeyboardInterrupt):
        search_space(tmp_path / "a", interrupt_once, budget=43)
    resumed = search_space(tmp_path / "a", interrupt_once, budget=43)
    assert len(calls) == 43 + 1
    assert resumed == search_space(tmp_path / "b", budget=43)
    assert resumed != search_space(tmp_path / "c", budget=43, seed=1)


def test_search_keeps_start_without_improvement(tmp_path):
    assert search_space(tmp_path / "a", lambda parameters: 0.5, iterations=2).best == SPACE.start
    assert search_space(tmp_path / "b", iterations=0).best == SPACE.start


def test_fitness_is_weighted_mean_of_four_metrics():
    truth, predicted = np.random.default_rng(0).random((2, 50)) > [[0.4], [0.7]]
    scores = metrics.accuracy_score, metrics.precision_score, metrics.recall_score, metrics.f1_score
    expected = np.average([score(truth, predicted) for score in scores], weights=[1, 2, 5, 1])
    assert FitnessWeights(precision=2, recall=5).compute_fitness(truth, predicted) == pytest.approx(
        expected
    )


def test_two_levels_match_stacking_classifier():
    generator = np.random.default_rng(0)
    labels = np.arange(120) % 2
    groups = np.arange(120) % 60
    rows = generator.normal(size=(120, 4)) + labels[:, None]
    folds = create_folds(labels, groups, np.arange(120), 3, 0)

    class Model:
        def __init__(self, estimator_type, get_features, inputs, indices):
            fitted = estimator_type().fit(get_features(inputs), labels[indices])
            self.predict = lambda arguments: fitted.predict_proba(get_features(arguments))[:, 1:]

    levels = [
        lambda *arguments: Model(GaussianNB, rows.__getitem__, *arguments),
        lambda *arguments: Model(LogisticRegression, np.asarray, *arguments),
    ]
    actual = run_stack(fit_stack(levels, folds), np.arange(120))[-1]
    reference = StackingClassifier([("nb", GaussianNB())], cv=folds).fit(rows, labels)
    np.testing.assert_allclose(actual, reference.predict_proba(rows)[:, 1:], atol=1e-9)
