"""`LeastSquares` and `LevenbergMarquardt`."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import optim
from benchmarks import curves
from optim import LeastSquares, minimize, summary

rng = np.random.default_rng(0)
T = np.linspace(0, 4, 50)
SIGMA = 0.05 * (1 + T)
decay = lambda t, a, rate, floor: a * np.exp(-rate * t) + floor
Y = decay(T, 2.5, 1.3, 0.5) + SIGMA * rng.normal(size=50)
residual = lambda p, t, y: decay(t, *p) - y
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


@pytest.mark.parametrize("name", curves.NIST)
def test_the_certified_estimates_and_errors_of_nist_are_met_from_the_far_start(name):
    certified = curves.NIST[name]
    result = minimize(LeastSquares(*curves.nist(name)), certified["starts"][0], jit=False, record=2)
    assert result.status == "converged"
    assert_allclose(result.x, certified["estimate"], rtol=1e-6)
    if name != "Lanczos1":  # whose residuals are rounding
        assert_allclose(summary(result, cov="model").stderr, certified["stderr"], rtol=1e-5)


@pytest.mark.parametrize("name", curves.MGH)
def test_the_problems_of_more_garbow_and_hillstrom_are_solved(name):
    residuals, x0, least = curves.MGH[name]
    result = minimize(LeastSquares(residuals), x0, jit=False, record=2)
    assert result.status == "converged" and curves.is_least(least, result.x, 2 * result.value)


@pytest.mark.parametrize("name", ["BoxBOD", "Eckerle4", "MGH10", "Rat43", "Bard", "Box", "Brown, almost linear"])
def test_the_hard_ones_are_solved_with_their_origin_far_away(name):
    _, _, arguments, x0, is_solved = next(case for case in curves.shifted_cases() if case[1] == name)
    result = minimize(LeastSquares(*arguments), x0, jit=False, record=2)
    assert result.status == "converged" and is_solved(result.x, 2 * result.value)


@pytest.mark.parametrize("jit", [False, True])
def test_a_weighted_fit_and_its_covariance_are_those_of_curve_fit(jit):
    result = minimize(LeastSquares(residual, pd.Series(T), list(Y), weights=SIGMA**-2), [1, 1, 0], jit=jit)
    estimate, cov = scipy.optimize.curve_fit(decay, T, Y, [1, 1, 0], sigma=SIGMA, **TIGHT)
    assert result.method == optim.LevenbergMarquardt() and result.steps < 20
    assert_allclose(result.x, estimate, 1e-7)
    assert_allclose(summary(result, cov="model", weights="sampling").cov, cov, 1e-5)


def test_it_is_the_finite_sum_of_half_the_squares_for_any_method():
    problem = LeastSquares(residual, T, Y, weights=np.arange(50) % 3, penalty=optim.L2(0.01))
    plain = optim.FiniteSum(
        lambda *args: residual(*args) ** 2 / 2, T, Y, weights=problem.weights, penalty=optim.L2(0.01)
    )
    reference = minimize(plain, np.ones(3), optim.Newton())
    for method in None, optim.LBFGS():
        result = minimize(problem, np.ones(3), method)
        assert_allclose([result.value, *result.x], [reference.value, *reference.x], 1e-6)
    assert_allclose(summary(result).cov, summary(minimize(problem, np.ones(3))).cov, 1e-5)
    # The corrections for leverage differ by the residuals' curvature, which only the plain sum takes in.
    assert_allclose(summary(result).stderr, summary(reference).stderr, 2e-2)
    sampled = [minimize(each, np.ones(3), optim.Adam(0.1), steps=5, batch_size=4).x for each in (problem, plain)]
    assert_allclose(*sampled)


@pytest.mark.parametrize("low, high", [(0, [2, 9, 9]), ([0, 1.6, 0], np.inf), ([3, 0, -1], [4, 1, 0.1]), (-9, 9)])
def test_bounds_give_the_optimum_of_scipy_and_are_never_left(low, high):
    def watched(p, t, y):
        seen.append(mg.stop_gradient(p).numpy())
        return residual(p, t, y)

    seen = []
    result = minimize(LeastSquares(watched, T, Y), np.ones(3), bounds=(low, high), jit=False)
    peer = scipy.optimize.least_squares(
        residual, np.clip(np.ones(3), low, high), bounds=(low, high), args=(T, Y), **TIGHT
    )
    assert result.status == "converged" and result.method == optim.LevenbergMarquardt()
    assert_allclose(result.x, peer.x, 1e-6)
    assert np.all(np.array(seen) >= low) and np.all(np.array(seen) <= high)


@pytest.mark.parametrize("shape", [(40, 6), (5, 12)])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_an_l1_penalty_gives_the_lasso(shape, start):
    rng = np.random.default_rng(1)
    X, y, penalty = rng.normal(size=shape), rng.normal(size=shape[0]), optim.L1(0.1)
    result = minimize(LeastSquares(lambda w, X, y: X @ w - y, X, y, penalty=penalty), np.full(shape[1], start))
    reference = minimize(optim.LinearSum(optim.losses.squared, X, y, penalty=penalty), np.zeros(shape[1]))
    assert result.status == "converged" and result.method == optim.LevenbergMarquardt()
    assert_allclose(result.x, reference.x, atol=1e-7)
    assert_array_equal(result.x == 0, reference.x == 0)


def test_a_row_may_have_several_residuals_and_x_may_be_a_tree():
    circle = lambda p, t: p["centre"] + p["radius"] * mg.stack([np.cos(t), np.sin(t)], axis=1)
    points = circle({"centre": np.array([1, 2]), "radius": 3}, T).numpy() + 0.1 * np.cos(np.arange(100)).reshape(50, 2)
    result = minimize(LeastSquares(lambda p, t, y: circle(p, t) - y, T, points), {"centre": [0, 0], "radius": 1})
    J = np.column_stack([np.tile(np.eye(2), (50, 1)), np.column_stack([np.cos(T), np.sin(T)]).ravel()])
    estimate, (squares,), *_ = np.linalg.lstsq(J, points.ravel())
    table = summary(result, cov="model")
    assert list(table.names) == ["centre[0]", "centre[1]", "radius"] and table.df == 97
    assert_allclose(table.estimate, estimate)
    assert_allclose(table.cov, squares / 97 * np.linalg.inv(J.T @ J))


@pytest.mark.parametrize("units", [[1e-9, 1e9, 1e-3], [1e12, 1e-6, 1e12]])
@pytest.mark.parametrize("factor", [1e-15, 1e15])
def test_units_do_not_matter(units, factor):
    scaled = LeastSquares(lambda p, t, y: factor * residual(p / np.array(units), t, y), T, Y)
    result = minimize(scaled, np.array([1, 1, 0]) * units)
    assert result.status == "converged"
    assert_allclose(result.x / units, minimize(LeastSquares(residual, T, Y), [1, 1, 0]).x, 1e-6)


@pytest.mark.parametrize(
    "x0", [np.zeros(3), np.full(3, 1e-9), [1, 1, 1e-30], [100, 20, -5], np.ones(3, np.float32)], ids=str
)
def test_awkward_starts(x0):
    result = minimize(LeastSquares(residual, T, Y), x0)
    assert result.status == "converged" and result.x.dtype == np.result_type(np.asarray(x0), 1.0)
    assert_allclose(result.x, scipy.optimize.curve_fit(decay, T, Y, **TIGHT)[0], 1e-3)


def test_redundant_parameters_are_fitted_and_named_by_the_summary():
    result = minimize(LeastSquares(lambda p, t, y: p[0] * np.exp(p[1] - p[2] * t) - y, T, Y), np.ones(3))
    assert result.status == "converged"
    with pytest.raises(ValueError, match=r"collinear .*: x\[0\], x\[1\]\. "):
        summary(result)


def test_a_parameter_on_a_plateau_is_named_by_the_summary():
    with pytest.raises(ValueError, match=r"do not depend on x\[1\].*plateau"):
        summary(minimize(LeastSquares(residual, T, Y), [1, 1e5, 0]))


def test_blocks_and_chunks_give_the_fit_of_all_rows():
    da = pytest.importorskip("dask.array")
    expected = minimize(LeastSquares(residual, T, Y), np.ones(3)).x
    for arrays in (np.tile(T, 100), np.tile(Y, 100)), (da.from_array(T, 24), da.from_array(Y, 24)):
        assert_allclose(minimize(LeastSquares(residual, *arrays), np.ones(3), jit=False).x, expected, 1e-7)


def test_a_checkpoint_resumes_exactly(tmp_path):
    run = lambda **options: minimize(LeastSquares(residual, T, Y), np.full(3, 5.0), bounds=(0.6, None), **options)
    run(steps=3, tol=0, checkpoint=tmp_path / "run.npz")
    assert_array_equal(run(checkpoint=tmp_path / "run.npz").x, run().x)


@pytest.mark.parametrize(
    "problem, message",
    [
        (LeastSquares(lambda p, t, y: (residual(p, t, y) ** 2).sum(), T, Y), "neither squared nor summed"),
        (LeastSquares(residual, T[:, None], Y), r"\(50, 1\) with one of shape \(50,\)"),
        (LeastSquares(lambda p, t, y: residual(p, T[:9], Y[:9]), T, Y), "each of the .* rows"),
        (LeastSquares(lambda p, t, y: (t, y), T, Y), "one array"),
        (optim.FiniteSum(residual, T, Y), "as a LeastSquares"),
    ],
)
def test_what_is_no_residual_is_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        minimize(problem, np.ones(3), optim.LevenbergMarquardt())


def test_many_parameters_fall_to_lbfgs():
    problem = LeastSquares(lambda x: x - 1)
    assert minimize(problem, np.zeros(2001)).method == optim.LBFGS()
    with pytest.raises(ValueError, match="at most 2000"):
        minimize(problem, np.zeros(2001), optim.LevenbergMarquardt())


def test_metrics_beside_the_residuals_are_refused_by_name():
    with pytest.raises(ValueError, match="not a dict.*monitor"):
        minimize(LeastSquares(lambda x: (x - 1, {"size": x})), [0.0])


@pytest.mark.parametrize("dtype", ["float32", "Float64"])
def test_a_gap_in_a_frame_is_named_by_its_column(dtype):
    frame = pd.DataFrame({"dose": [1.0, 2.0], "age": [3.0, np.nan]}).astype(dtype)
    with pytest.raises(ValueError, match="column 'age'"):
        LeastSquares(lambda w, X: X @ w, frame)
