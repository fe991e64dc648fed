"""Pickles of the first release open and go on. It wrote the file here with `python tests/saved/test_pickles.py`."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
import models
import optim

PATH = Path(__file__).parent / "format1" / "objects.pickle"
X = np.cos(np.arange(36.0) ** 2).reshape(12, 3)
Y = X @ [1.0, -2.0, 0.5]
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y, [-0.5, 0.5])]
PROBLEM = optim.LinearSum(optim.losses.squared, X, Y)


def step(network, optimizer):
    optimizer.zero_grad()
    mg.square(network(X) - Y[:, None]).mean().backward()
    optimizer.step()
    return network.predict(X)


def trainee():
    network = models.Sequential(models.Linear(3, 4, seed=0), models.LayerNorm(4), mg.tanh, models.MLP([4, 1], seed=0))
    step(network, optimizer := optim.Optimizer(network.parameters(), optim.Adam(0.1)))
    return network, optimizer


# name -> what was pickled, and what is done with it next
CASES = {
    "optimizer": (trainee, lambda pair: step(*pair)),
    "result": (
        lambda: optim.minimize(PROBLEM, np.zeros(3), optim.Averaged(optim.SGD(optim.schedules.power(0.1, 1))), steps=5),
        lambda result: optim.minimize(PROBLEM, result.x, result.method, steps=5, state=result.state).x,
    ),
    "logistic": (
        lambda: models.LogisticRegression().fit(X, LABELS),
        lambda model: model.partial_fit(X, LABELS).predict_proba(X),
    ),
    "network": (
        lambda: models.MLPRegressor(3, epochs=2, random_state=0).fit(X, Y),
        lambda model: np.append(model.predict(X), model._l2()),  # the first release forgot this in partial_fit
    ),
    "network_in_pieces": (
        lambda: models.MLPRegressor(3, random_state=0).partial_fit(X, Y),
        lambda model: model.partial_fit(X, Y).predict(X),
    ),
    "kernel": (lambda: models.KernelRegressor().fit(X, Y), lambda model: model.predict(X)),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_pickle_of_the_first_release_goes_on(name):
    pickled, expected = pickle.loads(PATH.read_bytes())[name]
    np.testing.assert_allclose(CASES[name][1](pickle.loads(pickled)), expected, atol=1e-5)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        PATH.write_bytes(
            pickle.dumps({name: (pickle.dumps(make()), use(make())) for name, (make, use) in CASES.items()})
        )
