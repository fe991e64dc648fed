"""Modules with States, stacked into an ensemble or averaged. The reference is a loop over the members."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Container

X = np.array([1.0, -2.0, 4.0])  # as many features as members, so that a wrong axis would pass every check of shapes


class Member(Container):
    def __init__(self, i):
        self.w = mg.Tensor(X + i, requires_grad=True)
        self.mean, self.calls = mg.State(X * i), mg.State(i)

    def __call__(self, x):
        self.mean.value = (self.mean.value + self.w * x) / 2
        self.calls.value += 1
        return np.sin(self.w * (x - self.mean.value))


def stacked(members):
    return mg.tree_map(lambda *leaves: np.stack(leaves), *members)


def assert_states(ensemble, members, equals):
    equals(ensemble.mean.value, np.stack([m.mean.value.numpy() for m in members]))
    assert ensemble.calls.value.tolist() == [m.calls.value.item() for m in members]


@pytest.mark.parametrize("f", [lambda m: m(X), lambda m: mg.grad(lambda m: m(X).sum())(m).w], ids=["value", "grad"])
def test_each_member_reads_and_writes_its_own_states(f, run, equals):
    members = [Member(i) for i in range(3)]
    ensemble, mapped = pickle.loads(pickle.dumps(stacked(members))), run(mg.vmap(f))
    for _ in range(2):
        with mg.no_grad():
            equals(mapped(ensemble), np.stack([f(m) for m in members]))
        assert_states(ensemble, members, equals)


def test_an_ensemble_trains_and_comes_apart(run, equals):
    def step(m):
        return mg.tree_map(lambda w, g: w - 0.1 * g, m, mg.grad(lambda m: m(X).sum())(m))

    members = [Member(i) for i in range(3)]
    ensemble = stacked(members)
    for _ in range(2):
        ensemble, members = run(mg.vmap(step))(ensemble), [step(m) for m in members]
    assert_states(ensemble, members, equals)
    last = run(lambda e: mg.tree_map(lambda leaf: leaf[2], e))(ensemble)
    assert not last.mean.stacked
    equals(last(X), members[2](X).numpy())


def test_an_ensemble_of_ensembles(run, equals):
    grid = [[Member(i + 3 * j) for i in range(3)] for j in range(2)]
    ensemble = stacked([stacked(row) for row in grid])
    with mg.no_grad():
        equals(run(mg.vmap(mg.vmap(lambda m: m(X))))(ensemble), np.array([[m(X) for m in row] for row in grid]))


@pytest.mark.parametrize("order", [1, -1])
def test_scan_over_stacked_layers(order, run, equals):
    layers, x = [Member(i) for i in range(3)], X
    stack = stacked(layers)
    for layer in layers[::order]:
        x = layer(x)
    equals(run(lambda s: mg.scan(lambda h, layer: (layer(h), None), X, s, reverse=order < 0)[0])(stack), x.numpy())
    assert_states(stack, layers, equals)


def test_one_model_repeated(run, equals):
    rows, repeat = np.stack([X, 2 * X]), lambda leaf: np.stack([leaf] * 2)
    with pytest.raises(ValueError, match="states=True"):
        run(mg.vmap(Member.__call__))(mg.tree_map(repeat, Member(1)), rows)
    ensemble = mg.tree_map(repeat, Member(1), states=True)
    with mg.no_grad():
        equals(run(mg.vmap(Member.__call__))(ensemble, rows), np.array([Member(1)(x) for x in rows]))


def test_an_average_says_what_becomes_of_the_states(run, equals):
    average = lambda **options: run(lambda a, b: mg.tree_map(lambda a, b: (a + b) / 2, a, b, **options))
    with pytest.warns(UserWarning, match="differ at 'mean'.*states=True"):
        average()(Member(1), Member(3))
    with warnings.catch_warnings(action="error"):
        equals(average(states=True)(Member(1), Member(3)).mean.value, 2 * X)
        equals(average(states=False)(Member(1), Member(3)).mean.value, X)
        model = Member(1)
        velocity = mg.tree_map(np.zeros_like, model)
        model(X)
        equals(average()(model, velocity).mean.value, model.mean.value)


def test_stacking_warns_of_frozen_parameters_that_differ():
    members = [Member(0), Member(1)]
    for member in members:
        member.table = copy.copy(member.w)
        member.table.requires_grad = False
    with pytest.warns(UserWarning, match="differ at 'table'"):
        stacked(members)
