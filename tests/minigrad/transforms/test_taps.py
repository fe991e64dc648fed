"""`tap` calls its function once for each time that its line runs. The reference is the eager run."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import Loop, sandbox

X = np.array([1.0, -2.0, 3.0])


def unused(look, x):
    look(x)
    look(2 * x)
    look(np.float64(7))
    return (x * x).sum()


def in_a_scan(look, x):
    def body(carry, row):
        look(1.0)
        return np.sin(look(carry) + row), None

    return mg.scan(body, 0.5, x)[0]


def in_a_branch(look, x):
    return sum(mg.cond(row > 0, lambda v: look(v) ** 2, lambda v: -look(10 * v), row) for row in x)


def in_a_while_loop(look, x):
    return mg.while_loop(lambda v: v < 20, lambda v: 2 * look(v), (x * x).sum() / 4, max_steps=9)


def in_a_checkpoint(look, x):
    return mg.checkpoint(lambda x: np.sin(look(np.sin(x))))(x).sum()


def in_a_sandbox(look, x):
    with sandbox():
        return look(x).sum()


TRANSFORMS = {
    "jit": mg.jit,
    "jit of grad": lambda f: mg.jit(mg.value_and_grad(f)),
    "grad of jit": lambda f: mg.value_and_grad(mg.jit(f)),
    "jit of jvp": lambda f: mg.jit(lambda x: mg.jvp(f, (x,), (x,))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("program", [unused, in_a_scan, in_a_branch, in_a_while_loop, in_a_checkpoint, in_a_sandbox])
def test_each_tap_runs_once_and_in_order(program, transform, same):
    seen = []
    f = lambda x: program(lambda value: mg.tap(seen.append, value), x)
    compiled = transform(f)
    for x in X, X + 0.5:
        value = f(mg.Tensor(x))
        expected = seen.copy()
        seen.clear()
        result = compiled(x)
        assert expected and all(type(array) is np.ndarray for array in expected + seen)
        same([result[0] if isinstance(result, tuple) else result, seen], [value, expected])
        seen.clear()


def test_a_derivative_passes_through(run, equals):
    equals(run(mg.grad(lambda x: (mg.tap(id, x) ** 2).sum()))(X), 2 * X)


def test_under_vmap_it_sees_each_example_of_a_tree(run):
    seen = []
    run(mg.vmap(lambda x: mg.tap(seen.append, {"x": x, "label": "row"})["x"]))(X)
    assert seen == [{"x": x, "label": "row"} for x in X]


def test_a_function_that_is_made_anew_reports_to_its_own_list():
    def fit():
        log = []
        mg.jit(lambda x: mg.tap(log.append, x))(1.0)
        return log

    assert [fit(), fit(), fit()] == [[1.0]] * 3


def test_in_a_solvers_loop():
    seen = []
    loop = Loop(lambda total, x, fixed: mg.tap(seen.append, total) + x, 0.0, X)
    loop.run(X)
    assert seen == [0, 1, -1] and loop.state == 2


def test_under_vmap_it_sees_only_the_examples_that_reach_it(run):
    seen = []
    look = lambda x: mg.tap(seen.append, x)
    f = lambda x: mg.cond(x > 0, lambda x: mg.while_loop(lambda x: x < 4, lambda x: 2 * look(x), x), lambda x: x, x)
    run(mg.vmap(mg.vmap(f)))(np.stack([X, -X, X]))
    assert sorted(seen) == [1, 1, 2, 2, 2, 3, 3]
