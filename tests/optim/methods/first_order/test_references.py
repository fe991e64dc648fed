"""Each first-order method against its formula in plain NumPy, step by step."""

import numpy as np
import pytest
import scipy.sparse

import minigrad as mg
import optim

N, D, STEPS, RIDGE = 7, 3, 24, 0.1
rng = np.random.default_rng(0)
X, Y, X0 = rng.normal(size=(N, D)), rng.choice([-1.0, 1.0], N), rng.normal(size=D)
WEIGHTS = np.array([1, 0, 2, 1, 3, 1, 1.0])


def row_gradient(x, j):
    return -WEIGHTS[j] / WEIGHTS.mean() * Y[j] * X[j] / (1 + np.exp(Y[j] * X[j] @ x))


def gradient(x, rows):
    return np.mean([row_gradient(x, j) for j in rows], axis=0) + RIDGE * x


def soft(x, reach):
    return np.sign(x) * np.maximum(np.abs(x) - reach, 0)


def sgd(batches, lr=lambda k: 0.2, momentum=0.0, l1=0.0, clip=np.inf):
    x, v = X0, 0
    for k, rows in enumerate(batches):
        g = gradient(x, rows)
        v = momentum * v + g * min(1, clip / np.linalg.norm(g))
        x = soft(x - lr(k) * v, lr(k) * l1)
        yield x


def inertial(batches, beta, l1=0.0, reg=0.0):
    x = previous = X0
    for k, rows in enumerate(batches):
        y = x + beta(k) * (x - previous)
        x, previous = soft(y - 0.2 * gradient(y, rows) - 0.2 * reg * (y - X0), 0.2 * l1), x
        yield x


def adagrad(batches):
    x, total = X0, 0
    for rows in batches:
        g = gradient(x, rows)
        total = total + g**2
        x = x - 0.2 * g / (1e-3 + np.sqrt(total))
        yield x


def rmsprop(batches):
    x, v = X0, 0
    for rows in batches:
        g = gradient(x, rows)
        v = 0.8 * v + 0.2 * g**2
        x = x - 0.05 * g / (1e-3 + np.sqrt(v))
        yield x


def adam(batches):
    x, m, v = X0, 0, 0
    for t, rows in enumerate(batches, start=1):
        g = gradient(x, rows)
        m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g**2
        x = x - 0.05 * (m / (1 - 0.8**t) / (1e-3 + np.sqrt(v / (1 - 0.95**t))) + 0.3 * x)
        yield x


def svrg(batches, l1=0.0):
    x = X0
    for k, rows in enumerate(batches):
        if k % 5 == 0:
            anchor = x
        x = soft(x - 0.2 * (gradient(x, rows) - gradient(anchor, rows) + gradient(anchor, range(N))), 0.2 * l1)
        yield x


def tabled(batches, biased, l1=0.0):
    x, table = X0, np.zeros((N, D))
    for rows in batches:
        g = np.mean([row_gradient(x, j) - table[j] for j in rows], axis=0) + table.mean(axis=0)
        table[rows] = [row_gradient(x, j) for j in rows]
        x = soft(x - 0.2 * ((table.mean(axis=0) if biased else g) + RIDGE * x), 0.2 * l1)
        yield x


def averaged(iterates, weight=lambda i: 1, start=0):
    xs = [X0, *iterates]
    for k in range(1, len(xs)):
        kept = range(min(start, k), k + 1)
        yield np.average([xs[i] for i in kept], axis=0, weights=[weight(i) for i in kept] if k > start else None)


def richardson(batches, factors):
    chains = [averaged(sgd(batches, lambda k, i=i: 0.05 * 2**i)) for i in range(len(factors))]
    return [np.dot(factors, means) for means in zip(*chains)]


def falling(k):
    return 0.5 / (k + 1) ** 0.5


def staircase(k):
    return 0.3 if k < 10 else 0.1


POWER = optim.schedules.power(0.5, 0.5)
ROOT = np.sqrt(0.2 * 0.1)
CASES = {
    "gd": (optim.GD(0.2), sgd),
    "nesterov": (optim.Nesterov(0.2, alpha=4), lambda b: inertial(b, lambda k: k / (k + 4))),
    "nesterov mu": (optim.Nesterov(0.2, mu=0.1), lambda b: inertial(b, lambda k: (1 - ROOT) / (1 + ROOT))),
    "sgd": (optim.SGD(POWER), lambda b: sgd(b, falling)),
    "sgd, branching schedule": (optim.SGD(staircase), lambda b: sgd(b, staircase)),
    "heavy ball": (optim.SGD(0.2, momentum=0.7), lambda b: sgd(b, momentum=0.7)),
    "accelerated": (optim.AcceleratedSGD(0.2), lambda b: inertial(b, lambda k: k / (k + 3))),
    "adagrad": (optim.AdaGrad(0.2, eps=1e-3), adagrad),
    "rmsprop": (optim.RMSProp(0.05, decay=0.8, eps=1e-3), rmsprop),
    "adam": (optim.Adam(0.05, (0.8, 0.95), 1e-3, weight_decay=0.3), adam),
    "svrg": (optim.SVRG(0.2, epoch_length=5), svrg),
    "saga": (optim.SAGA(0.2), lambda b: tabled(b, biased=False)),
    "sag": (optim.SAG(0.2), lambda b: tabled(b, biased=True)),
    "clipped": (optim.Clipped(optim.SGD(0.2), 0.3), lambda b: sgd(b, clip=0.3)),
    "uniform": (optim.Averaged(optim.SGD(0.2)), lambda b: averaged(sgd(b))),
    "tail": (optim.Averaged(optim.SGD(0.2), start=6), lambda b: averaged(sgd(b), start=6)),
    "by lr": (optim.Averaged(optim.SGD(POWER), "lr"), lambda b: averaged(sgd(b, falling), falling)),
    "tail by lr": (optim.Averaged(optim.SGD(POWER), "lr", 4), lambda b: averaged(sgd(b, falling), falling, 4)),
    "linear": (optim.Averaged(optim.SAGA(0.2), "linear"), lambda b: averaged(tabled(b, False), lambda i: i + 1)),
    "two chains": (optim.Richardson(optim.SGD(0.05)), lambda b: richardson(b, [2, -1])),
    "three chains": (optim.Richardson(optim.SGD(0.05), 3), lambda b: richardson(b, [8 / 3, -2, 1 / 3])),
    "averaged accelerated": (
        optim.AveragedAccelerated(0.2, momentum=0.9, reg=0.5),
        lambda b: averaged(inertial(b, lambda k: 0.9, reg=0.5)),
    ),
}
PROXIMAL = {
    "ista": (optim.GD(0.2), lambda b: sgd(b, l1=0.15)),
    "fista": (optim.Nesterov(0.2), lambda b: inertial(b, lambda k: k / (k + 3), l1=0.15)),
    "sgd": (optim.SGD(POWER), lambda b: sgd(b, falling, l1=0.15)),
    "svrg": (optim.SVRG(0.2, epoch_length=5), lambda b: svrg(b, l1=0.15)),
    "saga": (optim.SAGA(0.2), lambda b: tabled(b, biased=False, l1=0.15)),
    "sag": (optim.SAG(0.2), lambda b: tabled(b, biased=True, l1=0.15)),
}


def make_problem(form, penalty):
    if form == "general":
        loss = lambda w, X, y: optim.losses.logistic(X @ w, y)
        return optim.FiniteSum(loss, X, Y, weights=WEIGHTS, penalty=penalty)
    design = scipy.sparse.csr_array(X) if form == "sparse" else X
    return optim.LinearSum(optim.losses.logistic, design, Y, weights=WEIGHTS, penalty=penalty)


def check(problem, method, reference, batch_size, jit):
    if method.default_batch is None:
        batch_size, batches = None, [range(N)] * STEPS
    else:
        batches = problem.source([X0], batch_size, "replace", 3).draw(0, STEPS)[1]["rows"]
        assert batch_size == 1 or any(len(set(rows)) < batch_size for rows in batches)
    options = {"steps": STEPS, "batch_size": batch_size, "seed": 3, "tol": 0, "record": range(STEPS + 1)}
    result = optim.minimize(problem, X0, method, jit=jit, **options)
    assert result.backend == ("numba" if jit else "numpy")
    np.testing.assert_allclose(result.history["x"], [X0, *reference(batches)], rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_method_follows_its_formula(name, jit):
    check(make_problem("general", optim.L2(RIDGE)), *CASES[name], batch_size=4, jit=jit)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("form", ["general", "dense", "sparse"])
@pytest.mark.parametrize("name", PROXIMAL)
def test_proximal_method_follows_its_formula(name, form, batch_size, jit):
    check(make_problem(form, optim.ElasticNet(0.15, RIDGE)), *PROXIMAL[name], batch_size, jit)


@pytest.mark.parametrize("jit", [False, True])
def test_any_rule_runs_on_sparse_rows(jit):
    check(make_problem("sparse", optim.L2(RIDGE)), *CASES["adam"], batch_size=4, jit=jit)


def test_random_scaling_variance_follows_its_definition():
    method = optim.Averaged(optim.SGD(POWER))
    result = optim.minimize(make_problem("dense", None), X0, method, steps=STEPS, record=range(STEPS + 1))
    means, n = result.history["x"], STEPS + 1
    assert result.averaged_steps == n
    np.testing.assert_allclose(result.scaling, np.arange(1, n + 1) ** 2 @ (means - means[-1]) ** 2 / n**2)


@pytest.mark.parametrize("name", ["sgd", "heavy ball", "adagrad", "rmsprop", "adam", "clipped"])
def test_optimizer_follows_the_same_formulas(name):
    method, reference = CASES[name]
    w = mg.Tensor(X0, requires_grad=True)
    optimizer = optim.Optimizer([w], method)
    batches = [[k % N, 0] for k in range(STEPS)]
    for rows, expected in zip(batches, reference(batches)):
        optimizer.zero_grad()
        losses = optim.losses.logistic(X[rows] @ w, Y[rows]) * WEIGHTS[rows] / WEIGHTS.mean()
        (losses.mean() + RIDGE / 2 * (w * w).sum()).backward()
        optimizer.step()
        np.testing.assert_allclose(w.numpy(), expected, rtol=1e-11)
