"""A pickle holds public names and stated keys alone, so that no private rename can break it."""

import io
import pickle
import sys
import warnings
from importlib import import_module

import numpy as np
import pytest

import minigrad as mg
import models
import optim
from minigrad.pickles import OLD_FILES
from tests.saved.test_joblib import CASES, X, numbers

PUBLIC = ("minigrad", "optim", "optim.losses", "optim.schedules", "models", "models.kernels")


class Strict(pickle.Unpickler):
    def find_class(self, module, name):
        if module.split(".")[0] in PUBLIC:
            assert module in PUBLIC and name.split(".")[0] in [*sys.modules[module].__all__, "special"], (module, name)
        return super().find_class(module, name)


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_names_only_what_is_public(name):
    make, use = CASES[name]
    with warnings.catch_warnings(action="ignore"):
        original = make()
        copy = Strict(io.BytesIO(pickle.dumps(original))).load()
        np.testing.assert_allclose(numbers(use(copy)), numbers(use(original)), atol=1e-6)


def test_functions_pickle_under_their_public_names():
    functions = [mg.abs, mg.special.erf, mg.linalg.norm, optim.minimize, models.PenaltyPath]
    assert Strict(io.BytesIO(pickle.dumps(functions))).load() == functions


def test_every_old_name_leads_to_todays_class():
    for package, table in OLD_FILES.items():
        for files, names in table.items():
            for file in files.split():
                for name in [name for name in names.split() if "=" not in name]:
                    assert getattr(import_module(f"{package}.{file}"), name).__name__ == name


class Counting(optim.Optimizer):
    def step(self):
        self._count = getattr(self, "_count", 0) + 1
        super().step()


class Scaled(models.LinearRegression):
    def fit(self, X, y):
        self._factor = 2.0
        return super().fit(X, y * self._factor)


def test_a_subclass_keeps_its_own_attributes():
    w = mg.Tensor(1.0, requires_grad=True)
    optimizer = Counting([w], optim.SGD(0.25))
    (w * w).backward()
    optimizer.step()
    w.requires_grad = False
    optimizer, estimator = pickle.loads(pickle.dumps([optimizer, Scaled().fit(X, X[:, 0])]))
    assert (optimizer._count, optimizer.parameters[0].item(), estimator._factor) == (1, 0.5, 2.0)
    np.testing.assert_allclose(estimator.predict(X), 2 * X[:, 0], atol=1e-6)
