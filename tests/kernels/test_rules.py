import numba
import numpy as np
import pytest

from bcsdk_kernels.fusion import Fusion, fuse

WEIGHTS = np.array([3.0, 1.0, 2.0])


@pytest.fixture
def probabilities():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(4), (20_001, 3))
    probabilities[rng.random(probabilities.shape[:2]) < 0.3, 1] = np.nan
    probabilities.flags.writeable = False
    return probabilities


def test_custom_rule_receives_only_present_members(probabilities):
    @numba.njit
    def sum_rows(rows):
        for row in rows[1:]:
            for class_index in range(len(row)):
                rows[0, class_index] += row[class_index]
        return rows[0]

    fusion = Fusion(sum_rows, threads=2)
    np.testing.assert_allclose(fusion(probabilities), fuse(probabilities, "sum"), atol=1e-15)
    fused_float32 = fusion(probabilities[::-2].astype(np.float32))
    assert fused_float32.dtype == np.float32
    np.testing.assert_allclose(fused_float32, fuse(probabilities[::-2], "sum"), atol=1e-6)


def test_custom_rule_receives_member_indices(probabilities):
    def compute_weighted_scores(rows, members):
        scores = np.zeros(rows.shape[1])
        for i, member in enumerate(members):
            for class_index in range(len(scores)):
                scores[class_index] += WEIGHTS[member] * rows[i, class_index]
        return scores

    np.testing.assert_allclose(
        fuse(probabilities, compute_weighted_scores),
        fuse(probabilities, "weighted", weights=WEIGHTS),
        atol=1e-15,
    )
    with pytest.raises(ValueError, match=r"must be in \[0, 1\]"):
        fuse(probabilities + 1, compute_weighted_scores)


def test_custom_rule_may_return_tuple():
    def select_max_malignancy(rows):
        return 1 - rows[:, 1].max(), rows[:, 1].max()

    assert fuse([[[0.75, 0.25], [0.5, 0.5]]], select_max_malignancy).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda rows: rows[0, :1], ValueError, "one score per class"),
        (lambda rows: (-1.0, 1.0, 1.0, 1.0), ValueError, "finite, non-negative scores"),
        (lambda rows: rows[7], IndexError, "out of bounds"),
        (lambda rows: rows[0, 0], TypeError, "must return a 1-D array"),
        (lambda rows: open("file"), TypeError, "that Numba supports"),  # noqa: SIM115
        (lambda: 1, TypeError, "requires 0 arguments"),
        (np.mean, TypeError, "def or lambda"),
    ],
)
def test_fuse_rejects_invalid_custom_rule(probabilities, rule, error, message):
    with pytest.raises(error, match=message):
        fuse(probabilities, rule)
