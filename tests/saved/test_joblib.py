"""What joblib pickled with a release opens, and the work goes on from it.

Each version wrote its own folder with `python -m tests.saved.test_joblib FOLDER`, format 2 at commit 35b2dc1. The files
are never written again. Each holds an object, and what that version made of it next.
"""

import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import minigrad as mg
import models
import optim
from minigrad.extend import flatten
from models import kernels
from optim import losses, schedules

FOLDERS = sorted(Path(__file__).parent.glob("format*/joblib"))
X = np.cos(np.arange(120.0) ** 2).reshape(40, 3)
Y = X @ [1.0, -2.0, 0.5] + np.sin(np.arange(40.0) ** 3) / 2
COUNTS = np.round(np.exp(Y / 2))
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y + np.cos(np.arange(40.0) ** 3), [-0.5, 0.5])]
IMAGES = np.cos(np.arange(6 * 36.0) ** 2).reshape(6, 6, 6, 1)
TOKENS = np.arange(24).reshape(4, 6) ** 2 % 7
PROBLEM = optim.LinearSum(losses.squared, X, Y)


def pipeline(estimator, y, use=lambda model: model.predict(X)):
    return lambda: make_pipeline(StandardScaler(), clone(estimator)).fit(X, y), use


def probabilities(model):
    return model.predict_proba(X)


def after_a_further_pass(y):
    return lambda model: [model.predict(X), model[-1].partial_fit(model[0].transform(X), y).predict(X)]


def convolutional():
    network = models.Sequential(
        models.Conv(1, 2, (3, 3), padding="same", seed=0),
        models.BatchNorm(2),
        mg.relu,
        models.MaxPool((2, 2)),
        models.ConvTranspose(2, 2, (2, 2), stride=2, seed=1),
        models.AvgPool((3, 3)),
        models.Flatten(),
        models.Dropout(0.5).eval(),
        models.Linear(8, 3, seed=2).freeze(),
        mg.jit(mg.gelu),
    )
    network(IMAGES)  # moves the running statistics
    return network


def before_and_after_a_batch(network):
    return [network.predict(IMAGES), network(IMAGES / 2).numpy(), network.predict(IMAGES), len(network.parameters())]


def sequential():
    return {
        "table": models.Embedding(7, 4, seed=0),
        "attention": models.Attention(4, 2, causal=True, seed=1),
        "norm": models.LayerNorm(4),
        "gru": models.GRU(4, 3, seed=2),
        "lstm": models.LSTM(3, 2, seed=3),
    }


def read(parts):
    x = parts["norm"](parts["attention"](parts["table"](TOKENS)))
    return parts["lstm"](parts["gru"](x)[0])[0].numpy()


def ensemble():
    members = [models.Sequential(models.Linear(3, 2, seed=seed), models.BatchNorm(2)) for seed in (0, 1)]
    return mg.tree_map(lambda *xs: mg.stack(xs), *members)


def with_gradient():
    w = mg.Tensor(X[0], requires_grad=True, name="w")
    (w * w).sum().backward()
    return w, mg.State(2.0), mg.grad(lambda m: m(X).sum())(models.Linear(3, 1, seed=0))


def step(network, optimizer):
    optimizer.zero_grad()
    mg.square(network(X) - Y[:, None]).mean().backward()
    optimizer.step()
    return network.predict(X)


def trainee(method, lr=None):
    def make():
        network = models.Sequential(models.Linear(3, 4, bias=False, seed=0), models.BatchNorm(4), mg.tanh)
        network = models.Sequential(network, models.MLP([4, 1], seed=0, dtype=np.float64))
        optimizer = optim.Optimizer(network, method)
        step(network, optimizer)
        step(network, optimizer)
        if lr is not None:
            optimizer.lr = lr
        return network, optimizer

    return make, lambda pair: [step(*pair), step(*pair)]


def sampled(method):
    run = lambda x, method, **more: optim.minimize(PROBLEM, x, method, steps=5, seed=0, **more)
    return lambda: run(np.zeros(3), method), lambda result: run(result.x, result.method, state=result.state).x


def searched(problem, method=None, **options):
    def again(result):
        method = result.method
        return [result.x, result.value, result.history["value"], optim.minimize(problem, result.x, method, **options).x]

    return lambda: optim.minimize(problem, np.zeros(3), method, **options), again


def penalized(penalty):
    return optim.LinearSum(losses.squared, X, Y, penalty=penalty)


def all_methods():
    plain = [optim.GD(0.1), optim.Nesterov(0.1), optim.AcceleratedSGD(0.01), optim.AdaGrad(0.1), optim.RMSProp(0.01)]
    return [
        *plain,
        optim.SVRG(0.05),
        optim.SAG(0.05),
        optim.SAGA(0.05),
        optim.Richardson(optim.Averaged(optim.SGD(0.05))),
    ]


def settings():
    penalties = [optim.L1(0.1), optim.L2(0.1), optim.ElasticNet(0.1, 0.2), optim.Ball(1.0), optim.Box(-1.0, 1.0)]
    return penalties, losses.squared, optim.LocalSGD(optim.SGD(0.1), 4), optim.AveragedAccelerated(0.01)


def all_kernels():
    radial = [kernels.Gaussian(1.0), kernels.Laplacian(1.0), kernels.Matern(1.0, nu=1.5)]
    return [*radial, kernels.Polynomial(2), kernels.Min(), kernels.PeriodicSpline(1)]


# name -> what was pickled, and what is done with it next
CASES = {
    "linear": pipeline(models.LinearRegression(), Y, after_a_further_pass(Y)),
    "lasso": pipeline(models.LinearRegression(l1="cv"), Y, lambda model: [model.predict(X), model[-1].l1_]),
    "logistic": pipeline(models.LogisticRegression(), LABELS, probabilities),
    "poisson": pipeline(models.GLM("poisson"), COUNTS),
    "huber": pipeline(models.GLM("huber"), Y),
    "classifier": pipeline(models.MLPClassifier(3, epochs=2, random_state=0), LABELS, probabilities),
    "regressor": pipeline(models.MLPRegressor(3, epochs=2, random_state=0), Y, after_a_further_pass(Y)),
    "kernel": pipeline(models.KernelRegressor(), Y),
    "kernel_sgd": pipeline(models.KernelRegressor(kernels.Gaussian(2.0), solver="asgd", random_state=0), Y),
    "convolutional": (convolutional, before_and_after_a_batch),
    "sequential": (sequential, read),
    "ensemble": (ensemble, lambda both: [mg.vmap(lambda m: m(X))(both), both.layers[1].mean.value.numpy()]),
    "tensors": (with_gradient, lambda x: [x[0].grad, x[0].name == "w", x[1].value.numpy(), x[2].parameters()]),
    "adam": trainee(optim.Clipped(optim.Adam(0.1, weight_decay=0.1), 1.0)),
    "new_lr": trainee(optim.SGD(0.1, momentum=0.9), lr=0.01),
    "zero_lr": trainee(optim.Adam(0.1), lr=0.0),
    "scheduled": trainee(optim.RMSProp(schedules.warmup(schedules.cosine(0.1, 10), 3))),
    "groups": trainee(optim.Groups({"layers.0.*": optim.SGD(0.1), "*": optim.Adam(0.01)})),
    "averaged": sampled(optim.Averaged(optim.SGD(schedules.power(0.1, 1)))),
    "lbfgs": searched(PROBLEM, optim.LBFGS()),
    "newton": searched(PROBLEM, optim.Newton(), bounds=(-1, 1)),
    "curve": searched(optim.LeastSquares(lambda w, X, y: X @ w - y, X, Y)),
    "proximal": searched(penalized(optim.L1(0.1)), optim.ProximalNewton()),
    "coordinates": searched(penalized(optim.L1(0.1)), optim.CoordinateDescent()),
    "ball": searched(penalized(optim.Ball(1.0))),
    "summary": (lambda: optim.summary(optim.minimize(PROBLEM, np.zeros(3))), lambda table: table.stderr),
    "methods": (all_methods, lambda x: [optim.minimize(PROBLEM, np.zeros(3), m, steps=3, seed=0).x for m in x]),
    "settings": (settings, lambda x: [optim.minimize(optim.LinearSum(x[1], X, Y, penalty=p), X[0]).x for p in x[0]]),
    "kernels": (all_kernels, lambda x: [np.asarray(kernel(X[:, :1] ** 2, X[:2, :1] ** 2)) for kernel in x]),
}


def numbers(tree):
    leaves = flatten(tree)[0]
    return np.concatenate([np.ravel(x.numpy() if isinstance(x, mg.Tensor) else x) for x in leaves], dtype=float)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning", "ignore::optim.ConvergenceWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
def test_a_pickle_goes_on(folder, name):
    stored, expected = joblib.load(folder / f"{name}.joblib")
    np.testing.assert_allclose(numbers(CASES[name][1](stored)), expected, atol=1e-5)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):
        for name, (make, use) in CASES.items():
            joblib.dump((make(), numbers(use(make()))), folder / f"{name}.joblib", compress=3)
