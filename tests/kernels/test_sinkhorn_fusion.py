import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcsdk_kernels.transport import fusion_plan, sinkhorn, sinkhorn_fusion

GRID = np.linspace(0, 1, 201)
P = GRID[:, None]
Q = GRID
TOLERANCE = {np.float32: 1e-6, np.float64: 1e-14}

SHIFT_WEIGHTS = st.tuples(st.floats(0, 1), st.floats(0, 1)).map(
    lambda x: {"up": max(x), "down": min(x)}
)


def make_transport_problem(p, q, blend):
    a = np.stack([1 - p, p], axis=-1)
    b = np.stack([1 - q, q], axis=-1)
    if blend == "confidence":
        blend = (2 * abs(p - 0.5) / (2 * abs(p - 0.5) + 2 * abs(q - 0.5) + 1e-8))[:, None, None]
    squares = (a[:, :, None] - b[:, None, :]) ** 2
    return a, b, blend * squares + (1 - blend) * np.array([[0, 1.2], [1.8, 0]])


@pytest.mark.parametrize("blend", [0.1, 1, "confidence"])
def test_fusion_plan_matches_pot(blend):
    ot = pytest.importorskip("ot")
    p, q = np.random.default_rng(0).uniform(0.02, 0.98, (2, 20))
    expected = [
        ot.sinkhorn(*problem, 0.15, numItermax=20_000, stopThr=1e-12)
        for problem in zip(*make_transport_problem(p, q, blend), strict=True)
    ]
    np.testing.assert_allclose(fusion_plan(p, q, blend=blend), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("blend", [0.1, "confidence"])
@pytest.mark.parametrize("reg", [1e-3, 0.15, 5])
def test_closed_form_matches_iterative_solver(isa, dtype, blend, reg):
    p, q = np.random.default_rng(1).random((2, 35)).astype(dtype)
    a, b, cost = make_transport_problem(p.astype(float), q.astype(float), blend)
    # An empty third row prevents the solver from using the closed form.
    a = np.pad(a, [(0, 0), (0, 1)])
    cost = np.pad(cost, [(0, 0), (0, 1), (0, 0)])
    plans = sinkhorn(a, b, cost, reg, tolerance=1e-14).plan[:, :2]
    fused = p + 0.5 * plans[:, 0, 1] - 0.2 * plans[:, 1, 0]
    for case_count in range(36):
        for function, expected in [(fusion_plan, plans), (sinkhorn_fusion, fused)]:
            result = function(p[:case_count], q[:case_count], reg=reg, blend=blend)
            assert result.dtype == dtype
            np.testing.assert_allclose(
                result, expected[:case_count], rtol=0, atol=2 * TOLERANCE[dtype]
            )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("reg", [1e-300, 1e-3, 0.15, 1e300])
@pytest.mark.parametrize("blend", [0.1, 1, "confidence"])
def test_fusion_plan_has_input_marginals(dtype, reg, blend):
    plans = fusion_plan(P.astype(dtype), Q.astype(dtype), reg=reg, blend=blend)
    assert (plans >= 0).all()
    assert np.abs(plans[..., 1, :].sum(axis=-1) - P).max() < TOLERANCE[dtype]
    assert np.abs(plans[..., :, 1].sum(axis=-1) - Q).max() < TOLERANCE[dtype]
    assert np.abs(plans.sum(axis=(-1, -2)) - 1).max() < TOLERANCE[dtype]


@given(SHIFT_WEIGHTS, st.floats(0.01, 10))
def test_sinkhorn_fusion_is_bounded_and_monotonic(shift, reg):
    z = sinkhorn_fusion(P, Q, reg=reg, **shift)
    assert ((z >= 0) & (z <= 1)).all()
    assert np.diff(z, axis=0).min() > -1e-14
    assert np.diff(z, axis=1).min() > -1e-14


def test_sinkhorn_fusion_shifts_by_up_and_down_weights():
    piecewise_linear = P + 0.5 * np.maximum(Q - P, 0) - 0.2 * np.maximum(P - Q, 0)
    assert np.abs(sinkhorn_fusion(P, Q) - piecewise_linear).max() < 2e-5
    assert np.abs(sinkhorn_fusion(P, Q, reg=1) - piecewise_linear).max() > 1e-2
    assert sinkhorn_fusion(0.2, 0.8) == pytest.approx(0.5)


def test_fusion_plan_depends_only_on_sum_of_error_costs():
    swapped = fusion_plan(P, Q, false_negative=1.2, false_positive=1.8)
    np.testing.assert_array_equal(swapped, fusion_plan(P, Q))
    assert np.abs(fusion_plan(P, Q, false_negative=0) - swapped).max() > 1e-3


def test_sinkhorn_fusion_returns_other_input_when_one_is_missing(isa):
    np.testing.assert_array_equal(sinkhorn_fusion(GRID, np.nan), GRID)
    np.testing.assert_array_equal(sinkhorn_fusion(np.nan, GRID), GRID)
    assert np.isnan(sinkhorn_fusion(np.nan, np.nan))
    assert np.isnan(fusion_plan([np.nan, 0.3], [0.3, np.nan])).all()


def test_fusion_plan_is_independent_of_layout_and_thread_count():
    p, q = np.random.default_rng(2).random((300_001, 2)).T
    expected = fusion_plan(p.copy(), q.copy(), threads=1)
    np.testing.assert_array_equal(fusion_plan(p, q, threads=2), expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"p": [0.5, 1.5]}, r"p must be in \[0, 1\], or NaN where missing; got 1.5"),
        ({"p": np.nan, "q": -np.inf}, "q must be in"),
        ({"q": [0.1, 0.2, 0.3]}, "must broadcast"),
        ({"up": 0.1}, "1 >= up >= down >= 0"),
        ({"down": np.nan}, "1 >= up >= down >= 0"),
        ({"reg": -1}, "reg must be"),
        ({"blend": 2}, "blend must be"),
        ({"blend": "auto"}, "'confidence'"),
        ({"false_negative": -1}, "false_negative and false_positive must be"),
    ],
)
def test_sinkhorn_fusion_rejects_invalid_arguments(overrides, message):
    with pytest.raises(ValueError, match=message):
        sinkhorn_fusion(**{"p": [0.5, 0.6], "q": 0.5, **overrides})
