import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression

from bcsdk_kernels.fusion import LOGISTIC_FLOOR, RULES, Fusion, fuse

TOLERANCE = {np.float32: 2e-6, np.float64: 1e-14}


def make_parameters(rule, member_count, class_count):
    rng = np.random.default_rng(member_count)
    return {
        "weighted": {"weights": rng.uniform(0.1, 2, member_count)},
        "logistic": {
            "weights": rng.uniform(-0.3, 1, member_count),
            "bias": rng.normal(size=class_count),
        },
        "entropy_f1": {"f1": rng.uniform(0.5, 1, (member_count, class_count))},
    }.get(rule, {})


def compute_reference(probabilities, rule, weights=None, bias=None, f1=None):
    is_present = ~np.isnan(probabilities).any(axis=1)
    class_count = probabilities.shape[1]
    probabilities = probabilities[is_present].astype(np.float64)
    if not is_present.any():
        return np.full(class_count, np.nan)
    predicted = class_count - 1 - probabilities[:, ::-1].argmax(axis=1)
    if rule == "sum":
        score = probabilities.sum(axis=0)
    elif rule == "max":
        score = probabilities.max(axis=0)
    elif rule == "product":
        score = softmax(np.log(np.maximum(probabilities, 1e-30)).sum(axis=0))
    elif rule == "weighted":
        score = weights[is_present] @ probabilities
    elif rule == "logistic":
        score = softmax(weights[is_present] @ np.log(np.maximum(probabilities, 1e-7)) + bias)
    elif rule == "majority":
        score = np.bincount(predicted, minlength=class_count).astype(float)
        tied = score == score.max()
        score[tied] = (
            score[tied].sum()
            * probabilities.sum(axis=0)[tied]
            / probabilities.sum(axis=0)[tied].sum()
        )
    else:
        confidence = np.exp(-entropy(probabilities, axis=1))
        performance = f1[is_present][np.arange(len(probabilities)), predicted]
        confidence_weight, performance_weight = (0.6, 0.4) if weights is None else weights
        score = (
            confidence_weight * confidence / confidence.sum()
            + performance_weight * performance / performance.sum()
        ) @ probabilities
    return score / score.sum()


def make_probabilities(case_count, member_count, class_count, dtype=np.float64):
    rng = np.random.default_rng(case_count)
    probabilities = rng.dirichlet(np.ones(class_count), (case_count, member_count)).astype(dtype)
    probabilities[rng.random((case_count, member_count)) < 0.2, rng.integers(class_count)] = np.nan
    return probabilities


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("rule", RULES)
def test_rules_match_reference_around_vector_width(isa, rule, dtype):
    for member_count, class_count in [(1, 2), (3, 2), (4, 2), (2, 3), (3, 4), (7, 13)]:
        options = make_parameters(rule, member_count, class_count)
        probabilities = make_probabilities(49, member_count, class_count, dtype)
        expected = np.array([compute_reference(case, rule, **options) for case in probabilities])
        fusion = Fusion(rule, **options)
        for case_count in [*range(19), 31, 32, 33, 49]:
            fused = fusion(probabilities[:case_count])
            assert fused.dtype == dtype
            assert fused.shape == (case_count, class_count)
            assert np.allclose(fused, expected[:case_count], 0, TOLERANCE[dtype], equal_nan=True)


@pytest.mark.parametrize("rule", RULES)
@given(
    arrays(
        st.sampled_from([np.float32, np.float64]),
        array_shapes(min_dims=3, max_dims=3, min_side=2),
        elements=st.sampled_from([0.0, 1.0, 0.5, 2.0**-140]),
    )
)
def test_fuse_returns_probabilities_for_zeros_and_ones(rule, probabilities):
    fused = fuse(probabilities, rule, **make_parameters(rule, *probabilities.shape[1:]))
    assert ((fused >= 0) & (fused <= 1)).all()
    np.testing.assert_allclose(fused.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_product_rule_does_not_underflow(isa, dtype):
    probabilities = np.array([[[1, 0]] * 500 + [[0, 1]] * 500 + [[0.25, 0.75]]], dtype)
    np.testing.assert_allclose(fuse(probabilities), [[0.25, 0.75]], atol=1e-5)


def test_majority_rule_breaks_ties():
    assert fuse([[[0.5, 0.5]]], "majority").tolist() == [[0, 1]]
    np.testing.assert_allclose(fuse([[[0.9, 0.1], [0.4, 0.6]]], "majority"), [[0.65, 0.35]])
    minority_case = [[[1, 0], [0.49, 0.51], [0.49, 0.51]]]
    np.testing.assert_allclose(fuse(minority_case, "majority"), [[1 / 3, 2 / 3]])


def test_logistic_rule_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 200)
    malignant = np.clip(rng.normal(0.3 + 0.4 * labels[:, None], 0.3, (200, 3)), 0, 1)
    probabilities = np.stack([1 - malignant, malignant], axis=-1)
    logits = np.diff(np.log(np.maximum(probabilities, LOGISTIC_FLOOR)))[..., 0]
    model = LogisticRegression().fit(logits, labels)
    fused = fuse(probabilities, "logistic", weights=model.coef_[0], bias=[0, model.intercept_[0]])
    np.testing.assert_allclose(fused, model.predict_proba(logits), atol=1e-12)


def test_weighted_rule_returns_nan_when_present_weights_are_zero():
    assert np.isnan(fuse([[[0.2, 0.8], [np.nan, np.nan]]], "weighted", weights=[0, 1])).all()


def test_fuse_is_independent_of_layout_and_dtype():
    probabilities = make_probabilities(40, 3, 2)
    read_only = probabilities.copy()
    read_only.flags.writeable = False
    misaligned = np.frombuffer(b"." + probabilities.tobytes(), offset=1).reshape(
        probabilities.shape
    )
    strided = np.repeat(probabilities, 2, axis=0)[::2]
    for view in (
        read_only,
        misaligned,
        strided,
        np.asfortranarray(probabilities),
        probabilities.astype(">f8"),
        probabilities.tolist(),
    ):
        np.testing.assert_array_equal(fuse(view), fuse(probabilities))
    assert fuse([[[0, 1], [0, 1]]], "sum").tolist() == [[0, 1]]


def test_fuse_treats_masked_value_as_missing():
    probabilities = make_probabilities(40, 3, 2, np.float32)
    masked = np.ma.masked_array(np.nan_to_num(probabilities), np.isnan(probabilities))
    np.testing.assert_array_equal(fuse(masked), fuse(probabilities), strict=True)


def test_fuse_output_and_errors_are_independent_of_thread_count():
    probabilities = make_probabilities(200_001, 3, 2, np.float32)
    np.testing.assert_array_equal(fuse(probabilities, threads=2), fuse(probabilities, threads=1))
    probabilities[-1, -1, -1] = 2
    with pytest.raises(ValueError, match="got 2"):
        fuse(probabilities, threads=2)


@pytest.mark.parametrize("value", [-0.01, 1.01, np.inf, -np.inf])
@pytest.mark.parametrize("case", [0, 39])
def test_fuse_rejects_values_outside_unit_interval(isa, value, case):
    probabilities = make_probabilities(40, 3, 2)
    probabilities[case, 1] = np.nan, value
    with pytest.raises(ValueError, match=r"must be in \[0, 1\]"):
        fuse(probabilities)


def test_fuse_clips_rounding_error_outside_unit_interval():
    assert fuse(np.float32([[[-1e-7, 1.0000001]]]), "sum").tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 3), {}, r"shape \(cases, members, classes\); got \(4, 3\)"),
        ((4, 0, 2), {}, "at least 1 member"),
        ((4, 3, 1), {}, "at least 2 classes"),
        ((4, 3, 2), {"rule": "mean"}, "one of sum, product"),
        ((4, 3, 2), {"weights": [1, 1, 1]}, "only accepted by these rules: weighted, logistic"),
        ((4, 3, 2), {"rule": "weighted"}, "requires weights"),
        ((4, 3, 2), {"rule": "weighted", "weights": [1, 1]}, "2 members"),
        ((4, 3, 2), {"rule": "weighted", "weights": [1, -1, 1]}, "between 0 and"),
        ((4, 3, 2), {"rule": "weighted", "weights": [0, 0, 0]}, "not all 0"),
        ((4, 1, 2), {"rule": "logistic", "weights": [np.nan]}, "weights must be between"),
        ((4, 1, 2), {"rule": "logistic", "weights": [1], "bias": [0, 0, 0]}, "3 classes"),
        ((4, 1, 2), {"rule": "entropy_f1", "f1": [1]}, r"\(members, classes\); got \(1,\)"),
        ((4, 1, 2), {"rule": "entropy_f1", "f1": [[1, 1]], "weights": [1]}, "confidence, perf"),
        ((4, 1, 2), {"rule": "entropy_f1", "f1": [[1, 1]], "weights": [0, 0]}, "not both 0"),
        ((4, 1, 2), {"rule": "entropy_f1", "f1": [[90, 95]]}, "f1 must be in"),
        ((4, 3, 2), {"threads": 0}, "threads must be"),
    ],
)
def test_fuse_rejects_invalid_arguments(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fuse(np.full(shape, 0.5), **options)


@pytest.mark.parametrize("values", [[[["a", "b"]]], np.ones((1, 1, 2), complex), None])
def test_fuse_rejects_non_real_values(values):
    with pytest.raises(TypeError, match="real numbers"):
        fuse(values)


def test_built_in_rules_do_not_import_numba():
    code = (
        "import sys; from bcsdk_kernels import fusion; fusion.fuse([[[0, 1]]]);"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (0.3, 0.7)])
def test_entropy_f1_rule_applies_custom_weights(isa, weights):
    probabilities = make_probabilities(40, 3, 4)
    options = make_parameters("entropy_f1", 3, 4) | {"weights": weights}
    expected = [compute_reference(case, "entropy_f1", **options) for case in probabilities]
    np.testing.assert_allclose(fuse(probabilities, "entropy_f1", **options), expected, atol=1e-14)
