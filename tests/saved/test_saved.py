"""What a release saved opens in every later one, and the work goes on from it.

Each folder holds the files of one format version, written by that version with `python -m tests.saved.test_saved
FOLDER`. They are never written again. Format 1 is from commit 75d24e9, format 2 from 35b2dc1 or shortly
before it, and format 3 from the commit that added its folder.
"""

import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import minigrad as mg
import models
import optim
from minigrad.extend import flatten
from optim import losses

FOLDERS = sorted(Path(__file__).parent.glob("format*"))
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)

# Whole numbers divided by a power of two: the same bits on every platform, which a checkpoint's checksum needs.
X = ((np.arange(40)[:, None] * [7, 11, 13, 17] + [0, 3, 5, 2]) % 23 - 11) / 8
TARGETS = X @ [1.0, -2.0, 0.5, 0.0] + (np.arange(40) * 5 % 7 - 3) / 4
LABELS = (TARGETS + (np.arange(40) * 3 % 5 - 2) > 0).astype(float)
SPARSE = sparse.csr_array(X * (np.arange(160).reshape(40, 4) % 3 == 0))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def squared_error(p, X, y):
    return (X @ p["w"] + p["b"] - y) ** 2 / 2


def logistic(rows=X, penalty=optim.L2(0.05)):  # noqa: B008 (penalties are immutable)
    return optim.LinearSum(losses.logistic, rows, LABELS, penalty=penalty)


def regression(rows=slice(None)):
    return optim.FiniteSum(squared_error, X[rows], TARGETS[rows])


def bowl(x):
    return (np.cosh(x - X[0]) * [1, 2, 3, 4]).sum()


def growth():
    return optim.LeastSquares(lambda p, t, y: p[0] * np.exp(p[1] * t) - y, X[:, 0], np.exp(X[:, 0] / 2) + X[:, 1] / 8)


def dropped_and_centred(p, X, y):
    p["centre"].value = 0.75 * p["centre"].value + 0.25 * X.mean(axis=0)
    return squared_error(p, (X - p["centre"].value) * mg.random.bernoulli(0.75, X.shape), y)


START = {"w": np.zeros(4), "b": 0.0}
SAMPLING = {"batch_size": 4, "seed": 3, "tol": 0}
# name -> the step at which it was saved, a later step, and the call
RUNS = {
    "averaged_adam": (30, 70, (regression(), START, optim.Averaged(optim.Clipped(optim.Adam(0.05), 1.0))), SAMPLING),
    "momentum_compiled": (
        30,
        70,
        (regression(), START, optim.SGD(optim.schedules.power(0.05, 0.5), momentum=0.5)),
        SAMPLING | {"jit": True, "sampling": "shuffle"},
    ),
    "validated": (
        30,
        70,
        (regression(slice(30)), START, optim.SGD(0.02)),
        SAMPLING | {"validation": regression(slice(30, 40)), "patience": 20, "record": range(0, 100, 5)},
    ),
    "svrg": (25, 70, (logistic(), np.zeros(4), optim.SVRG(0.1)), SAMPLING),
    "saga": (25, 70, (logistic(), np.zeros(4), optim.SAGA(0.1)), SAMPLING),
    "saga_any_loss": (25, 70, (regression(), START, optim.SAGA(0.05)), SAMPLING),
    "sparse_saga": (
        25,
        70,
        (logistic(SPARSE, optim.ElasticNet(0.01, 0.05)), np.zeros(4), optim.SAGA(0.1)),
        SAMPLING | {"jit": True},
    ),
    "lbfgs": (6, 200, (rosenbrock, np.array([-1.25, 1.0, 0.5]), optim.LBFGS()), {}),
    "newton": (3, 200, (rosenbrock, np.array([-1.25, 1.0, 0.5]), optim.Newton()), {}),
    "bounded_lbfgs": (4, 200, (rosenbrock, np.array([-1.25, 1.0, 0.5]), optim.LBFGS()), {"bounds": (-2, 0.75)}),
    "bounded_newton": (2, 200, (rosenbrock, np.array([-1.25, 0.5, 0.5]), optim.Newton()), {"bounds": (-2, 0.75)}),
    "levenberg_marquardt": (2, 200, (growth(), np.array([3.0, -1.0]), optim.LevenbergMarquardt()), {}),
    "proximal_newton": (1, 200, (logistic(penalty=optim.L1(0.02)), np.zeros(4), optim.ProximalNewton()), {}),
    "coordinate_descent": (1, 200, (logistic(penalty=optim.L1(0.02)), np.zeros(4), optim.CoordinateDescent()), {}),
    "backtracking": (3, 2000, (bowl, np.full(4, 2.0), optim.GD()), {}),
    "backtracking_nesterov": (3, 2000, (bowl, np.full(4, 2.0), optim.Nesterov()), {}),
    "ball": (3, 2000, (logistic(penalty=optim.Ball(0.5)), np.ones(4)), {}),
    "kinks": (40, 2000, (lambda x: abs(x - X[0]).max() + abs(x[0] - X[0, 0]), np.full(4, 2.0)), {}),
    "sparse_saga_in_a_ridge": (25, 70, (logistic(SPARSE), np.zeros(4), optim.SAGA(0.1)), SAMPLING | {"jit": True}),
    "states_and_groups": (
        30,
        70,
        (
            optim.FiniteSum(dropped_and_centred, X, TARGETS),
            START | {"centre": mg.State(np.zeros(4))},
            optim.Averaged(optim.Groups({"w": optim.Adam(0.05), "*": optim.SGD(0.1)}), decay=0.9),
        ),
        SAMPLING | {"validation": regression(slice(30, 40)), "patience": 20, "record": range(0, 100, 5)},
    ),
}
SINCE = dict.fromkeys(list(RUNS)[list(RUNS).index("newton") + 1 :], "format2")
ESTIMATORS = {
    "classifier": lambda: (models.MLPClassifier(hidden=(5,), random_state=0), LABELS, {"classes": [0.0, 1.0]}),
    "regressor": lambda: (models.MLPRegressor(hidden=(5,), random_state=0), TARGETS, {}),
}


def run(name, steps, **more):
    _, _, args, options = RUNS[name]
    with warnings.catch_warnings(action="ignore", category=optim.ConvergenceWarning):
        return optim.minimize(*args, steps=steps, **options, **more)


def in_a_box(**options):
    return optim.minimize(logistic(penalty=optim.Box(-0.5, 0.5)), np.ones(4), validation=logistic(), **options)


def train(parameters, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        squared_error(parameters, X, TARGETS).mean().backward()
        optimizer.step()


def trainee(values=START):
    parameters = {name: mg.Tensor(value, requires_grad=True) for name, value in values.items()}
    return parameters, optim.Optimizer(parameters.values(), optim.Adam(0.05))


def arrays_of(tree):
    values = [x.value if isinstance(x, mg.State) else x for x in flatten(tree, states=True)[0]]
    return [x.numpy() if isinstance(x, mg.Tensor) else x for x in values]


def assert_close(actual, expected, tolerance=1e-9):
    for a, b in zip(arrays_of(actual), arrays_of(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def write(folder):
    """Save each piece of work half done, and in `later.npz` what the same version made of it afterwards."""
    made = {}
    for name, (saved_at, steps, _, _) in RUNS.items():
        run(name, saved_at, checkpoint=folder / f"checkpoint_{name}.npz")
        made[name] = run(name, steps).x
    in_a_box(steps=3, tol=0, checkpoint=folder / "checkpoint_box.npz")

    parameters, optimizer = trainee()
    train(parameters, optimizer, 5)
    values = {name: p.numpy() for name, p in parameters.items()}
    mg.save(folder / "optimizer_state.npz", {"parameters": values, "state": optimizer.state})

    first = optim.minimize(regression(), START, optim.Adam(0.05), steps=20, **SAMPLING)
    mg.save(folder / "result_state.npz", {"x": first.x, "state": first.state})
    made["state"] = optim.minimize(regression(), first.x, optim.Adam(0.05), steps=20, state=first.state, **SAMPLING).x

    for name, make in ESTIMATORS.items():
        estimator, y, options = make()
        for _ in range(3):
            estimator.partial_fit(X[:20], y[:20], **options)
        models.save(folder / f"partial_fit_{name}.npz", estimator)
        made[name] = [outputs(estimator), outputs(estimator.partial_fit(X[20:], y[20:]))]
    lasso = models.LinearRegression(l1="cv").fit(X, TARGETS)
    models.save(folder / "lasso_path.npz", lasso)
    made["lasso_path"] = [outputs(lasso), vars(lasso.path_)]
    mg.save(folder / "later.npz", made)


def later(folder):
    """What the version that wrote a folder made of each file. Runs that were added afterwards have a second list."""
    return {name: x for path in folder.glob("later*.npz") for name, x in mg.load(path).items()}


def outputs(estimator):
    return getattr(estimator, "predict_proba", estimator.predict)(X)


@pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder in FOLDERS for name in RUNS if folder.name >= SINCE.get(name, "")],
    ids=lambda part: getattr(part, "name", part),
)
def test_a_checkpoint_resumes(folder, name, tmp_path):
    saved_at, steps, _, _ = RUNS[name]
    path = shutil.copy(folder / f"checkpoint_{name}.npz", tmp_path)
    seen = []
    result = run(name, steps, checkpoint=path, callback=lambda so_far: seen.append(so_far.steps))
    assert min(seen) >= saved_at  # it did not start again
    assert result.history["step"][0] == 0
    assert_close(result.x, later(folder)[name], 1e-9 if "batch_size" in RUNS[name][3] else 1e-7)


@each_format
def test_a_checkpoint_in_a_box_goes_on_with_the_present_default_method(folder, tmp_path):
    path, seen = shutil.copy(folder / "checkpoint_box.npz", tmp_path), []
    result = in_a_box(checkpoint=path, callback=lambda so_far: seen.append(so_far.steps))
    assert min(seen) >= 3 and result.status == "converged"
    assert_close(result.x, in_a_box().x, 1e-6)


@each_format
def test_a_checkpoint_still_refuses_another_run(folder, tmp_path):
    path = shutil.copy(folder / "checkpoint_saga.npz", tmp_path)
    with pytest.raises(ValueError, match="another method"):
        optim.minimize(logistic(), np.zeros(4), optim.SAGA(0.2), steps=70, checkpoint=path, **SAMPLING)
    with pytest.raises(ValueError, match="another data"):
        optim.minimize(logistic(X[::-1]), np.zeros(4), optim.SAGA(0.1), steps=70, checkpoint=path, **SAMPLING)


@each_format
def test_an_optimizer_goes_on_from_its_state(folder):
    saved = mg.load(folder / "optimizer_state.npz")
    parameters, optimizer = trainee(saved["parameters"])
    optimizer.state = saved["state"]
    train(parameters, optimizer, 7)
    unbroken, optimizer = trainee()
    train(unbroken, optimizer, 12)
    assert_close(parameters, unbroken)


@each_format
def test_minimize_goes_on_from_a_state(folder):
    saved = mg.load(folder / "result_state.npz")
    result = optim.minimize(regression(), saved["x"], optim.Adam(0.05), steps=20, state=saved["state"], **SAMPLING)
    assert_close(result.x, later(folder)["state"])


@each_format
@pytest.mark.parametrize("name", ESTIMATORS)
def test_partial_fit_goes_on_from_a_file(folder, name):
    estimator, y = models.load(folder / f"partial_fit_{name}.npz"), ESTIMATORS[name]()[1]
    before, after = later(folder)[name]
    assert_close(outputs(estimator), before, 1e-5)
    assert_close(outputs(estimator.partial_fit(X[20:], y[20:])), after, 1e-5)
    assert np.abs(after - before).max() > 1e-4


def test_a_penalty_path_opens_whole():
    folder = Path(__file__).parent / "format2"
    lasso, (predictions, path) = models.load(folder / "lasso_path.npz"), later(folder)["lasso_path"]
    assert_close(outputs(lasso), predictions)
    for name, saved in path.items():
        np.testing.assert_array_equal(getattr(lasso.path_, name), saved)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
