"""What a sampling run records by default, what that costs, and what validation and monitors see."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import models
import optim
from optim import SGD, FiniteSum, losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(64, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=64)
W0 = np.zeros(3)
backends = pytest.mark.parametrize("jit", [False, True])


def loss(w, X, y):
    return losses.squared(X @ w, y)


def gradient_norm(w, l2=0.0):
    return np.linalg.norm(X.T @ (X @ w - Y) / len(Y) + l2 * w)


@backends
@pytest.mark.parametrize(
    ("form", "method", "batch_size"),
    [(np.asarray, SGD(0.05), 16), (np.asarray, optim.SAGA(0.05), 4), (scipy.sparse.csr_array, optim.SVRG(0.05), 16)],
)
def test_inner_points_hold_the_mean_loss_of_the_steps_and_the_ends_are_exact(form, method, batch_size, jit):
    problem = optim.LinearSum(losses.squared, form(X), Y, penalty=optim.L2(0.1))
    run = lambda **more: minimize(problem, W0, method, epochs=10, batch_size=batch_size, sampling="order", **more)
    result, epoch = run(jit=jit), 64 // batch_size
    path = run(jit=jit, record=range(10 * epoch + 1)).history["x"]
    np.testing.assert_array_equal(result.x, path[-1])
    batches = np.arange(64 * 10).reshape(-1, batch_size) % 64
    seen = np.array([np.mean((X[rows] @ w - Y[rows]) ** 2) / 2 for w, rows in zip(path, batches)])
    inner = seen.reshape(10, epoch).mean(axis=1) + 0.05 * (path[epoch::epoch] ** 2).sum(axis=1)
    history = result.history
    np.testing.assert_allclose(history["value"], [problem(W0), *inner[:-1], problem(result.x)])
    np.testing.assert_allclose(history["grad_norm"], [gradient_norm(W0), *[np.nan] * 9, gradient_norm(result.x, 0.1)])
    assert (result.value, result.grad_norm) == (history["value"][-1], history["grad_norm"][-1])


def test_only_what_is_read_is_computed():
    passes = []

    def counted(w, X, y):
        passes.extend([len(y)] * (len(y) > 32))
        return loss(w, X, y)

    held_out = FiniteSum(counted, X[:40], Y[:40])
    result = minimize(FiniteSum(counted, X, Y), W0, SGD(0.05), epochs=3, batch_size=32, validation=held_out, jit=False)
    assert passes == [40] * 4 + [64]
    assert result.grad_norm == pytest.approx(gradient_norm(result.x)) and passes[5:] == [64]


def test_a_gradient_that_is_read_late_is_never_that_of_other_data():
    y = Y.copy()
    run = lambda: minimize(FiniteSum(loss, X, y), W0, SGD(0.05), steps=4, batch_size=16, jit=False)
    kept, late = pickle.loads(pickle.dumps(run())), run()
    y += 1
    assert kept.grad_norm == pytest.approx(gradient_norm(kept.x))
    assert np.isnan(late.grad_norm) and late.history["value"][-1] == kept.value and late.history["value"][0] > 0


@pytest.mark.parametrize(("lr", "message"), [(1e4, "step size"), (1e200, "step size"), (0.1, "at once")])
def test_divergence_is_seen_without_a_pass_at_the_start(lr, message):
    w0 = W0 + 1e308 * (message == "at once")
    with pytest.warns(optim.ConvergenceWarning, match=message), np.errstate(all="ignore"):
        result = minimize(FiniteSum(loss, X, Y), w0, SGD(lr), steps=6, batch_size=16, jit=False)
    assert result.status == "diverged" and np.isfinite(result.value) == (message != "at once")


@backends
def test_validation_may_be_any_function_of_x(jit):
    labels = (Y > 0).astype(int)
    error_rate = lambda net: float(np.mean(net.predict(X[48:]).argmax(axis=1) != labels[48:]))
    problem = FiniteSum(lambda net, X, y: losses.cross_entropy(net(X), y), X[:48], labels[:48])
    options = {"epochs": 50, "batch_size": 16, "validation": error_rate, "patience": 3, "jit": jit}
    result = minimize(problem, models.MLP([3, 2], seed=0), optim.Adam(0.05), monitor={"loss": problem}, **options)
    scores = result.history["validation"]
    assert result.status == "stopped" and error_rate(result.x) == scores.min() < scores[0]
    assert result.value == pytest.approx(problem(result.x)) == result.history["loss"][scores.argmin()]


def test_validation_gets_arrays_and_must_give_one_number():
    run = lambda f: minimize(FiniteSum(loss, X, Y), W0, SGD(0.1), steps=1, validation=f)
    assert run(lambda w: type(w) is np.ndarray).history["validation"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="one number"):
        run(lambda w: w)


@backends
@pytest.mark.parametrize("method", [optim.Averaged(optim.Adam(0.1), decay=0.999), optim.ScheduleFree(0.1)], ids=repr)
@pytest.mark.parametrize("streamed", [False, True])
def test_an_average_gets_the_statistics_of_its_own_weights(streamed, method, jit):
    layers = models.Linear(3, 4, seed=0), models.BatchNorm(4), mg.tanh, models.Linear(4, 1, seed=1)
    row_loss = lambda net, X, y: losses.squared(net(X)[:, 0], y)
    problem = optim.Stream(row_loss, [(X + 2, Y)]) if streamed else FiniteSum(row_loss, X + 2, Y)
    held_out = FiniteSum(row_loss, X + 2, Y)
    options = {"epochs": 20, "batch_size": 32, "sampling": "order", "validation": held_out, "record": 3, "jit": jit}
    result = minimize(problem, models.Sequential(*layers), method, **options)
    first, norm = result.x.layers[:2]
    halves = first.predict(X + 2).reshape(2, 32, 4)
    np.testing.assert_allclose(norm.mean.value.numpy(), halves.mean(axis=(0, 1)), atol=1e-4)
    np.testing.assert_allclose(norm.var.value.numpy(), halves.var(axis=1, ddof=1).mean(axis=0), rtol=1e-3)
    assert result.history["validation"][-1] == pytest.approx(held_out(result.x.eval()), rel=1e-5)
    assert not np.allclose(result.last.layers[1].mean.value.numpy(), norm.mean.value.numpy(), atol=1e-3)
