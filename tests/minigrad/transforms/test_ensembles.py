"""Modules with States, stacked into an ensemble or averaged. The reference is a loop over the members."""

import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Container, flatten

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


def average(a, b, **options):
    return mg.tree_map(lambda a, b: (a + b) / 2, a, b, **options)


def frozen(member):
    member.w.requires_grad = False
    return member


@pytest.mark.filterwarnings("error")
def test_an_average_of_models_takes_in_their_states_and_a_step_does_not(run, equals):
    mean = run(average)(Member(1), Member(3))
    equals(mean.mean.value, 2 * X)
    assert mean.calls.value.item() == 1
    equals(run(lambda a, b: average(a, b, states=False))(Member(1), Member(3)).mean.value, X)
    model = Member(1)
    velocity = mg.tree_map(np.zeros_like, model)
    model(X)
    equals(run(average)(model, velocity).mean.value, model.mean.value)


def test_a_running_average_goes_on_but_a_sum_must_say_what_it_means(run, equals):
    equals(run(average)(average(Member(1), Member(3)), Member(6)).mean.value, 4 * X)
    with pytest.raises(ValueError, match="differ at 'mean'.*states=True"):
        run(lambda a, b: mg.tree_map(np.add, a, b))(Member(1), Member(3))


@pytest.mark.filterwarnings("error")
def test_a_frozen_target_follows_a_model_and_stays_frozen(run, equals):
    target, model = frozen(Member(0)), Member(4)
    for expected in (2, 3):
        target = run(average)(target, model)
        equals(target.w, X + expected)
        equals(target.mean.value, X * expected)
        assert flatten(target)[0] == [] and not getattr(target.w, "requires_grad", False)


def test_a_frozen_layer_takes_no_step(equals):
    model = Member(1)
    model.table = mg.Tensor(X)
    gradient = mg.grad(lambda m: m(m.table).sum())(model)
    equals(mg.tree_map(lambda w, g: w - g, model, gradient).table, X)


def test_frozen_weights_that_differ_are_averaged_but_cannot_be_stacked(equals):
    members = [Member(0), Member(2)]
    for member in members:
        member.table = member.w.detach()
    equals(average(*members).table, X + 1)
    with pytest.raises(ValueError, match="differ at 'table'"):
        stacked(members)


MIXES = [lambda a: a[::-1], lambda a: a[np.array([0, 2, 1])], lambda a: np.roll(a, 1, 0), lambda a: 0 * a + a[2]]


@pytest.mark.parametrize("f", MIXES)
def test_moving_the_members_of_an_ensemble_never_leaves_their_states_behind(f, run, equals):
    ensemble = stacked([Member(i) for i in range(3)])
    with pytest.raises(ValueError, match="states="):
        run(lambda e: mg.tree_map(f, e))(ensemble)
    equals(run(lambda e: mg.tree_map(f, e, states=True))(ensemble).mean.value, f(np.outer(range(3), X)))


@pytest.mark.parametrize("f", [np.zeros_like, lambda a: 2 * a, lambda a: a - a.mean(1, keepdims=True)])
def test_a_map_of_each_member_alone_keeps_the_states(f, run, equals):
    ensemble = stacked([Member(i) for i in range(3)])
    equals(run(lambda e: mg.tree_map(f, e))(ensemble).mean.value, np.outer(range(3), X))


def test_a_weight_that_two_modules_share_stays_tied(run, equals):
    first, second = Member(0), Member(1)
    second.w = first.w
    loss = lambda pair: np.sum(pair["a"].w) + 2 * np.sum(pair["b"].w)
    step = lambda pair: mg.tree_map(lambda w, g: w - g, pair, mg.grad(loss)(pair))
    pair = run(step)({"a": first, "b": second})
    equals(pair["a"].w, X - 3)
    assert pair["a"].w is pair["b"].w
    assert [len(flatten(tree)[0]) for tree in ([first, second], (first, second), [first, first])] == [1, 2, 2]
    assert len(flatten((first, [second, first], first.w), tied=True)[0]) == 1
