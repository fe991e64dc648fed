"""A jitted function that has seen a call must still notice all that differs in the next. The reference is eager."""

import collections
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Container, assign, flatten

Pair = collections.namedtuple("Pair", "a b")
X = np.array([1.0, 2.0, 3.0])


class Box(Container):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def parameter(x):
    return mg.Tensor(x, requires_grad=True)


def frozen(x):
    (tensor := parameter(x)).requires_grad = False
    return tensor


def test_arguments_that_differ_little(same):
    def f(*args, **kwargs):
        leaves, structure = flatten((args, kwargs), buffers=True)
        return [x * np.int8(len(path) + 1) + np.float32(1) for x, path in zip(leaves, structure.paths)]

    w, strided = parameter(X), np.arange(6.0)[::2]
    unaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1)
    arguments = [X, strided, unaligned, X.astype(">f8"), X.astype(np.float32), X.astype(object), mg.Tensor(X), w]
    arguments += [2, 2.0, True, np.float64(2), np.array(2.0), None, list(X), tuple(X), [X, [X]], [[X], X]]
    arguments += [{"a": X, "bb": -X}, {"bb": X, "a": -X}, collections.OrderedDict(a=X), Pair(X, 2.0), (X, 2.0)]
    arguments += [Box(a=w, b=w), Box(a=w, b=parameter(-X)), Box(a=X, b=X), Box(a=X, b=2.0), Box(a=frozen(X))]
    arguments += [mg.tree_map(np.sum, Box(a=w)), mg.tree_map(lambda w: 2.0, Box(a=w)), Box(a=2.0)]
    compiled = mg.jit(f)
    for x in arguments * 3:
        with mg.no_grad():
            expected = f(np.asarray(x, float) if getattr(x, "dtype", None) in (">f8", object) else x)
            same(compiled(x), expected)
    for _ in range(2):
        same(compiled(X, bb=-X), f(X, bb=-X))
        same(compiled(X, {"bb": -X}), f(X, {"bb": -X}))


def test_a_module_that_changes_between_calls(equals):
    box = Box(w=parameter(X), options=types.SimpleNamespace(scale=2), power=1, total=mg.State(0.0))

    def f(box):
        box.total.value += 1
        return (box.options.scale * box.w**box.power).sum()

    slope, value = mg.jit(mg.grad(f)), mg.jit(f)
    changes = [lambda: setattr(box, "power", 2), lambda: setattr(box.options, "scale", 3), lambda: assign(box.w, -X)]
    for change in [*changes, lambda: setattr(box, "total", mg.State(0.0))]:
        change()
        expected = box.options.scale * box.power * box.w.numpy() ** (box.power - 1)
        for _ in range(3):
            equals(slope(box).w, expected)
            with mg.no_grad():
                assert isinstance(value(box), np.ndarray)
            box.w.grad = None
            value(box).backward()
            equals(box.w.grad, expected)
    assert box.total.value == 9


def test_a_state_that_is_an_argument_and_closed_over():
    mine, other = mg.State(1.0), mg.State(1.0)

    @mg.jit
    def f(state):
        mine.value += 1
        return state.value

    assert [f(other), f(other), f(other), f(mine), f(mine), f(other)] == [1, 1, 1, 5, 6, 1]


LOOKS = {
    "if": lambda w, x: x if (w * w).sum() > 10 else -x,
    "float": lambda w, x: x * float(np.linalg.norm(w)),
    "mask": lambda w, x: x[w > 1.5].sum() + x,
    "size": lambda w, x: x[: (w > 0.5).sum()].sum() + x,
    "numpy": lambda w, x: x * len(np.unique(np.floor(w))),
    "loop": lambda w, x: x * mg.scan(lambda c, v: (c + v, None), 0.0, w)[0].item(),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_python_may_look_at_what_comes_of_a_frozen_parameter(look, same):
    w = frozen(X)
    f = lambda x: look(w, x)
    inner = mg.jit(f)
    outer = mg.jit(lambda x: mg.vmap(inner)(x[None])[0])
    for value in [X, X, X / 4, X]:
        assign(w, value)
        same([inner(X), outer(X), mg.vmap(f)(X[None])[0]], [f(X)] * 3)
    w.requires_grad = True
    with pytest.raises(mg.TraceError):
        inner(X)


def test_python_may_not_look_once_anything_else_joins_in():
    w, state = frozen(X), mg.State(1.0)
    for other in [lambda x: x, lambda x: state.value, lambda x: parameter(X), lambda x: mg.random.uniform()]:
        with pytest.raises(mg.TraceError, match="Python asked a traced Tensor"):
            mg.jit(lambda x, other=other: float((w * other(x)).sum()))(X)
