import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.runtime.decision import BORDERLINE, DISAGREEMENT, DecisionPolicy

POLICY = DecisionPolicy(
    Decision(
        probabilities="p",
        operating_points={"standard": OperatingPoint(0.5, (0.4, 0.6))},
        members={"a": "a", "b": "b"},
        max_spread=0.15,
    ),
    ("normal", "benign", "in_situ", "invasive"),
    ("in_situ", "invasive"),
)


@pytest.mark.parametrize(
    ("probabilities", "members", "expected_label", "expected_reasons"),
    [
        ([0.1, 0.7, 0.1, 0.1], [0.2, 0.2], 1, []),
        # The most probable class is normal, but the malignant classes sum to over the threshold.
        ([0.38, 0.0, 0.3, 0.32], [0.6, 0.6], 3, []),
        ([0.3, 0.2, 0.4, 0.1], [0.5, 0.5], 2, [BORDERLINE]),
        ([0.8, 0.0, 0.1, 0.1], [0.0, 0.4], 0, [DISAGREEMENT]),
    ],
)
def test_classify_values_returns_label_and_flags(
    probabilities, members, expected_label, expected_reasons
):
    values = {name: np.array([[1 - p, 0, p, 0]]) for name, p in zip("ab", members, strict=True)}
    actual = POLICY.classify_values({"p": np.array([probabilities]), **values})
    assert actual.labels.tolist() == [expected_label]
    assert actual.malignant_probabilities == pytest.approx([sum(probabilities[2:])])
    assert POLICY.classifier.collect_reasons(actual.flags).get(0, []) == expected_reasons


@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64]))
def test_classify_values_matches_numpy(seed, dtype):
    arrays = np.random.default_rng(seed).dirichlet(np.ones(4), (20, 3)).astype(dtype).swapaxes(0, 1)
    actual = POLICY.classify_values(dict(zip("pab", arrays, strict=True)))
    malignant, *members = arrays[:, :, 2:].sum(axis=2, dtype=np.float64)
    labels = np.where(malignant >= 0.5, 2 + arrays[0, :, 2:].argmax(1), arrays[0, :, :2].argmax(1))
    flags = [abs(malignant - 0.5) < 0.1, np.std(members, axis=0) > 0.15]
    np.testing.assert_array_equal(actual.labels, labels)
    np.testing.assert_array_equal(actual.flags.T, flags)
    np.testing.assert_array_equal(actual.review, flags[0] | flags[1])
    np.testing.assert_array_equal(actual.member_probabilities.T, members)


def test_absent_member_is_nan_and_sets_no_flag():
    probabilities = np.array([[1.0, 0, 0, 0]])
    actual = POLICY.classify_values({"p": probabilities, "b": probabilities})
    np.testing.assert_array_equal(actual.member_probabilities, [[np.nan, 0]])
    assert not actual.review.any()


def test_classify_values_rejects_wrong_shape():
    with pytest.raises(ValueError, match=r"must have shape \(2, 4\); got \(1, 4\)"):
        POLICY.classify_values({"p": np.ones((2, 4)), "a": np.ones((1, 4))})
