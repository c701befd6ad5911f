import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import logsumexp

from bcsdk_kernels.transport import sinkhorn

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-9}


def make_problem(row_count, column_count, dtype=np.float64, seed=0, batch=()):
    rng = np.random.default_rng([row_count, column_count, seed])
    a = rng.dirichlet(np.ones(row_count), batch)
    b = rng.dirichlet(np.ones(column_count), batch)
    x = rng.random((*batch, row_count, 1, 2))
    y = rng.random((*batch, 1, column_count, 2))
    return a.astype(dtype), b.astype(dtype), ((x - y) ** 2).sum(axis=-1).astype(dtype)


def solve_reference(a, b, cost, reg, iterations=150):
    g = np.zeros(len(b))
    for _ in range(iterations):
        f = np.log(a) - logsumexp(g - cost / reg, axis=1)
        g = np.log(b) - logsumexp(f[:, None] - cost / reg, axis=0)
    return np.exp(f[:, None] + g - cost / reg)


def compute_marginal_error(plan, a, b):
    plan, a, b = (array.astype(np.float64) for array in (plan, a, b))
    deviations = (
        np.abs(plan.sum(axis=1) - a).sum(),
        np.abs(plan.sum(axis=0) - b * a.sum() / b.sum()),
    )
    return (deviations[0] + deviations[1].sum()) / a.sum()


@pytest.fixture(scope="module")
def solved_problems():
    sides = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33]
    shapes = [*zip(sides, sides, strict=True), *zip(sides, sides[::-1], strict=True), (261, 70)]
    return [(p, solve_reference(*p, 0.2, 60)) for p in (make_problem(*shape) for shape in shapes)]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_sinkhorn_matches_log_domain_reference_around_vector_width(isa, solved_problems, dtype):
    for arrays, expected in solved_problems:
        a, b, cost = (array.astype(dtype) for array in arrays)
        result = sinkhorn(a, b, cost, 0.2)
        assert result.converged
        assert result.plan.dtype == dtype
        assert result.error == pytest.approx(compute_marginal_error(result.plan, a, b), abs=1e-14)
        assert np.abs(result.plan - expected).sum() < 3 * TOLERANCE[dtype]


@pytest.mark.parametrize("reg", [0.1, 0.01, 0.002])
@pytest.mark.parametrize("shape", [(2, 2), (20, 30)])
def test_sinkhorn_matches_pot(shape, reg):
    ot = pytest.importorskip("ot")
    a, b, cost = make_problem(*shape)
    expected = ot.sinkhorn(a, b, cost, reg, "sinkhorn_log", numItermax=50_000, stopThr=1e-11)
    np.testing.assert_allclose(sinkhorn(a, b, cost, reg).plan, expected, atol=1e-8)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("reg", [1e-4, 1e-8, 1e-12])
def test_sinkhorn_matches_linear_program_at_small_reg(isa, reg, dtype):
    a, b, cost = make_problem(19, 23)
    constraints = np.vstack([np.kron(np.eye(19), np.ones(23)), np.kron(np.ones(19), np.eye(23))])
    optimal_cost = linprog(cost.ravel(), A_eq=constraints, b_eq=np.append(a, b)).fun
    result = sinkhorn(a.astype(dtype), b.astype(dtype), cost.astype(dtype), reg)
    assert result.converged
    assert (result.plan * cost).sum() == pytest.approx(optimal_cost, abs=reg + 4 * TOLERANCE[dtype])


@given(
    st.tuples(st.integers(1, 24), st.integers(1, 24)),
    st.sampled_from(list(TOLERANCE)),
    st.floats(-6, 2),
    st.sampled_from([1, 8, 40]),
)
def test_sinkhorn_converges_with_empty_and_nearly_empty_bins(shape, dtype, log_reg, power):
    a, b, cost = make_problem(*shape)
    a[1::3] = b[2::4] = 0
    a, b = ((x / x.max()) ** power for x in (a, b))
    a, b, cost = (x.astype(dtype) for x in (7 * a / a.sum(), 7 * b / b.sum(), cost))
    result = sinkhorn(a, b, cost, 10**log_reg)
    assert result.converged
    assert compute_marginal_error(result.plan, a, b) <= TOLERANCE[dtype]
    assert (result.plan >= 0).all()
    assert not result.plan[a == 0].any()
    assert not result.plan[:, b == 0].any()


def test_plan_is_invariant_to_row_and_column_cost_offsets():
    a, b, cost = make_problem(9, 12)
    shifted = cost + 1e3 * np.arange(9)[:, None] - 50 * np.arange(12)
    expected = sinkhorn(a, b, cost, 0.01).plan
    np.testing.assert_allclose(sinkhorn(a, b, shifted, 0.01).plan, expected, atol=1e-8)


def test_large_cost_excludes_pair():
    a, b, cost = make_problem(9, 9)
    is_excluded = np.eye(9, dtype=bool)
    result = sinkhorn(a, b, np.where(is_excluded, 1e30, cost), 0.2)
    assert result.converged
    expected = solve_reference(a, b, np.where(is_excluded, np.inf, cost), 0.2)
    np.testing.assert_allclose(result.plan, expected, atol=1e-8)


@pytest.mark.parametrize("side", [2, 5])
def test_zero_mass_gives_zero_plan(side):
    result = sinkhorn(np.zeros(side), np.zeros(side), np.eye(side), 0.1)
    assert result.converged
    assert not result.plan.any()


def test_subnormal_mass_is_transported_or_reported_unconverged():
    result = sinkhorn([1e-320] * 3, [1e-320] * 3, np.eye(3), 1)
    assert result.plan.any() or not result.converged


def test_sinkhorn_converges_with_low_mass_bins():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 1000, 20)) ** 40
    a = a / a.sum(axis=1, keepdims=True)
    b = b / b.sum(axis=1, keepdims=True)
    assert sinkhorn(a, b, rng.random((1000, 20, 20)), 1e-7).converged.all()


@pytest.mark.parametrize("limit", [1, 2, 5, 9, 30])
def test_sinkhorn_reports_exhausted_max_iterations(limit):
    a, b, cost = make_problem(30, 30)
    result = sinkhorn(a, b, cost, 1e-4, max_iterations=limit)
    assert not result.converged
    assert result.iterations == limit
    assert result.error == pytest.approx(compute_marginal_error(result.plan, a, b))


def test_reg_below_cost_precision_gives_feasible_unconverged_plan():
    result = sinkhorn(*make_problem(12, 12), 1e-200)
    assert not result.converged
    assert result.error < 1e-8


@pytest.mark.parametrize("shape", [(2, 2), (5, 6)])
def test_sinkhorn_broadcasts_leading_axes(isa, shape):
    a, _, _ = make_problem(*shape, batch=(3, 1))
    _, b, cost = make_problem(*shape, batch=(67,))
    for costs in (cost, cost[0]):
        result = sinkhorn(a, b, costs, 0.05)
        assert result.plan.shape == (3, 67, *shape)
        assert result.converged.shape == result.error.shape == result.iterations.shape == (3, 67)
        assert result.converged.all()
        assert result.iterations.any() == (shape != (2, 2))
        for i, j in [(0, 0), (1, 63), (2, 66)]:
            unbatched = sinkhorn(a[i, 0], b[j], np.broadcast_to(costs, cost.shape)[j], 0.05)
            np.testing.assert_array_equal(result.plan[i, j], unbatched.plan)
    assert sinkhorn(a[:0], b, cost, 0.05).plan.shape == (0, 67, *shape)


def test_sinkhorn_is_independent_of_thread_count():
    for arrays in (make_problem(1500, 1400, np.float32), make_problem(16, 16, batch=(300,))):
        serial, parallel = (sinkhorn(*arrays, 0.05, threads=threads) for threads in (1, 2))
        assert serial.converged.all()
        np.testing.assert_array_equal(serial.plan, parallel.plan)


def test_sinkhorn_accepts_views_and_mixed_dtypes():
    a, b, cost = make_problem(6, 9)
    cost.flags.writeable = False
    expected = sinkhorn(a, b, cost, 0.1).plan
    np.testing.assert_allclose(
        sinkhorn(b[::-1], list(a), cost.T[::-1], 0.1).plan[::-1].T, expected, atol=1e-8
    )
    assert sinkhorn(a.astype(np.float32), b, cost, 0.1).plan.dtype == np.float64


def test_sinkhorn_restores_flush_to_zero_mode():
    sinkhorn(*make_problem(3, 3), 0.1)
    assert np.float64(1e-300) * 1e-20 > 0


@pytest.mark.parametrize("side", [2, 3])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a", -0.1, "a must contain non-negative masses; got -0.1"),
        ("b", np.nan, "b must contain non-negative masses"),
        ("a", np.inf, "finite sum"),
        ("b", 5, "same sum"),
        ("cost", np.nan, "cost must be finite"),
        ("cost", np.inf, "cost must be finite"),
        ("cost", -np.inf, "cost must be finite"),
    ],
)
def test_sinkhorn_rejects_invalid_array_values(side, name, value, message):
    arrays = dict(zip(["a", "b", "cost"], make_problem(side, side), strict=True))
    arrays[name].flat[-1] = value
    with pytest.raises(ValueError, match=message):
        sinkhorn(**arrays, reg=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"reg": 0}, "reg must be"),
        ({"reg": np.nan}, "reg must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"max_iterations": 0}, "max_iterations must be"),
        ({"cost": np.ones((4, 3))}, r"got \(3,\), \(4,\) and \(4, 3\)"),
        ({"a": 1.0}, "must have shapes"),
        ({"a": [], "cost": np.ones((0, 4))}, "at least 1 bin"),
        ({"a": np.ones((2, 3)), "b": np.ones((3, 4))}, "must broadcast"),
    ],
)
def test_sinkhorn_rejects_invalid_arguments(overrides, message):
    a, b, cost = make_problem(3, 4)
    with pytest.raises(ValueError, match=message):
        sinkhorn(**{"a": a, "b": b, "cost": cost, "reg": 0.1, **overrides})
