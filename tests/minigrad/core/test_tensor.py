"""The Tensor as Python and NumPy see it: what is recorded, what is refused, and that no gradient is lost."""

import copy
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import minigrad as mg
from minigrad.extend import as_number, assign, require


def parameter(data=(1.0, 2.0)):
    return mg.Tensor(data, requires_grad=True, name="w")


def test_the_ways_out(equals):
    w = parameter()
    equals(w.numpy(), [1, 2])
    assert w[0].item() == 1 and w.tolist() == [1, 2] and float(w[0].detach()) == 1 and f"{w[0]:.2f}" == "1.00"
    with mg.no_grad():
        equals(np.asarray(w), [1, 2])
    with pytest.raises(ValueError, match="read-only"):
        w.numpy()[0] = 5


def test_arrays_and_pandas_leave_their_operators_to_the_tensor(equals):
    for other in (np.array([2.0, 3.0]), pd.Series([2.0, 3.0]), pd.DataFrame([[2.0, 3.0]]), [2, 3]):
        equals(mg.grad(lambda t, other=other: (other * t).sum())(np.ones(2)), [2, 3])


def test_other_array_types_are_left_their_turn(run):
    class Operators:
        __array_ufunc__ = None
        __rmul__ = __rmatmul__ = __gt__ = __eq__ = lambda self, other: "mine"

    class Duck:
        __array_ufunc__ = __array_function__ = lambda self, *args, **kwargs: "mine"

    def f(t):
        found = [t * Operators(), t @ Operators(), t < Operators(), t == Operators()]
        assert [*found, np.add(t, Duck()), t + Duck(), Duck() - t, np.concatenate([t, Duck()])] == ["mine"] * 8

    run(f)(parameter())


def test_advice_on_a_function_that_we_lack():
    with pytest.raises(TypeError, match=r"has no unique, and NumPy would lose the gradient. Write it with"):
        np.unique(parameter())
    for f in (np.unique, np.nonzero):
        with pytest.raises(mg.TraceError, match=f"minigrad has no {f.__name__}, and NumPy cannot take over"):
            mg.jit(f)(np.ones(2))


def test_augmented_assignment(equals):
    w = alias = parameter()
    with pytest.raises(ValueError, match="no_grad"):
        w -= 1
    with mg.no_grad():
        w -= 1
    assert w is alias and w.requires_grad and w.name == "w"
    equals(w, [0, 1])


NO_OPS = [
    np.copy, lambda w: +w, lambda w: w[:], lambda w: w.T, np.ravel, lambda w: w.astype(float), lambda w: w.sum(()),
    lambda w: np.broadcast_to(w, 2), lambda w: w.clip(None, None), lambda w: np.diff(w, 0), lambda w: np.squeeze(w),
    lambda w: np.einsum("i", w), mg.vmap(lambda w: w),
]  # fmt: skip


@pytest.mark.parametrize("f", NO_OPS)
def test_an_op_with_nothing_to_do_still_gives_a_new_value(f, run, equals):
    w = parameter()
    kept = run(f)(w)
    with mg.no_grad():
        assert not getattr(run(f)(w), "requires_grad", False)
    assign(w, [5.0, 6.0])
    equals(kept, [1, 2])
    kept.sum().backward()
    equals(w.grad, [1, 1])


def test_only_what_is_tracked_is_recorded():
    x = mg.exp(mg.Tensor([1.0, 2.0]))
    value = weakref.ref(x.node.value)
    y, mask = x * 2, parameter() > x
    del x
    assert value() is None and not y.requires_grad and not mask.requires_grad


def test_writable_arrays_are_copied_and_read_only_ones_borrowed():
    x = np.ones(3)
    assert not np.shares_memory(mg.Tensor(x).numpy(), x)
    x.flags.writeable = False
    assert np.shares_memory(mg.Tensor(x).numpy(), x)


def test_each_gradient_is_an_array_of_its_own(run, equals):
    a, b, seed = parameter(), parameter(), np.ones(2)
    run(mg.add)(a, b).backward(seed)
    a.grad += 1
    equals([a.grad, b.grad, seed], [[2, 2], [1, 1], [1, 1]])
    g, h = run(mg.grad(lambda a, b: (a + b).sum(), (0, 1)))(seed, seed)
    g += 1
    equals(h, [1, 1])


def test_backward_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="scalar"):
        parameter().backward()
    with pytest.raises(ValueError, match="shape"):
        parameter().backward(np.ones(3))
    with pytest.raises(ValueError, match="requires_grad"):
        mg.Tensor(1.0).backward()


def test_requires_grad_can_be_set_on_leaves_only(equals):
    w = mg.Tensor([1.0, 2.0], name="w")
    w.requires_grad = True
    (w * w).sum().backward()
    equals(w.grad, [2, 4])
    with pytest.raises(ValueError, match="leaf"):
        (w * w).requires_grad = False
    with pytest.raises(ValueError, match="transform"):
        mg.grad(lambda x: setattr(x, "requires_grad", True))(1.0)
    w.requires_grad = False
    assert not (w * w).requires_grad and w.name == "w"
    with pytest.raises(TypeError, match="int64"):
        mg.Tensor([1]).requires_grad = True


@pytest.mark.parametrize("data", [np.float16([1]), [1j], ["a"], [None], sparse.eye(2), np.ma.masked_less([1, 2], 2)])
def test_unsupported_data_is_refused(data, run):
    with pytest.raises(TypeError):
        mg.Tensor(data)
    if not isinstance(data, list):
        with pytest.raises(TypeError):
            run(mg.grad(mg.sum))(data)


def test_data_as_users_hold_it(run, same):
    clean = np.array([[1.0, 2.0], [3.0, 4.0]])
    f = run(mg.grad(lambda x: (x @ x).trace()))
    frames = pd.DataFrame(clean), pd.DataFrame({"a": [1, 3], "b": [2.0, 4.0]}).astype({"a": "Int64"})
    for x in (clean.astype(int), np.asfortranarray(clean), clean.astype(">f8"), clean[::-1].copy()[::-1], *frames):
        same(f(x), 2 * clean.T)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_duplicate_is_a_parameter_of_its_own(duplicate, equals):
    w = parameter()
    twin = duplicate(w)
    (twin * w.numpy()).sum().backward()
    assert w.grad is None and twin.name == "w"
    equals(twin.grad, [1, 2])


def test_public_functions_pickle_by_name():  # a module may hold one as its activation
    for name in set(mg.__all__) - {"linalg"}:
        assert pickle.loads(pickle.dumps(getattr(mg, name))) is getattr(mg, name)


def test_repr():
    assert (
        repr(mg.Tensor([1, 2], True, "w", np.float32))
        == "Tensor([1., 2.], dtype=float32, requires_grad=True, name='w')"
    )


@pytest.mark.parametrize("index", [3, -4, [0, 3], [-4], (0, [2]), ([0], [-3]), (slice(None), [2])])
def test_a_bad_index_raises(index, run):
    x = mg.Tensor(np.ones((3, 2)))
    index = index if isinstance(index, tuple) else (index,)
    arrays = [np.array(i) for i in index if not isinstance(i, slice)]
    whole = lambda arrays: (*index[: len(index) - len(arrays)], *arrays)
    read = lambda x, arrays: x[whole(arrays)].sum()
    for f in (read, mg.grad(read), lambda x, arrays: x.at[whole(arrays)].add(1)):
        with pytest.raises(IndexError):
            run(f)(x, arrays)
        with pytest.raises(IndexError):  # nor may it reach into the next example
            run(mg.vmap(f))(mg.stack([x, x]), [np.stack([i, 0 * i]) for i in arrays])


def test_other_bad_indices():
    x = mg.Tensor(np.ones(3))
    for index in (1.0, np.ones(2), (0, 0), np.array([True]), (..., ...)):
        with pytest.raises(IndexError):
            x[index]
    with pytest.raises(TypeError, match="astype"):
        mg.Tensor([1, 2]).at[0].set(0.5)


def test_iterating_over_many_rows(run, equals):
    x = np.arange(240.0).reshape(120, 2)
    f = lambda x: sum(row @ row for row in list(x)[::50])
    expected = np.where(np.arange(120)[:, None] % 50 == 0, 2 * x, 0)
    for mode in (mg.jacrev, mg.jacfwd):
        equals(run(mode(f))(x), expected)
    equals(run(lambda x: mg.hvp(f, x, x))(x), expected)


def test_require_and_as_number(run, equals):
    f = run(lambda x, k: require(x, x > 0, "x must be positive", ArithmeticError) * as_number(k))
    assert f(mg.Tensor(np.float32([1, 2])), np.float64(3)).dtype == np.float32
    equals(mg.grad(lambda x: f(x, 3.0))(2.0), 3)
    with pytest.raises(ArithmeticError, match="must be positive"):
        f(np.array([1.0, -2.0]), 3.0)


def test_an_intermediate_result_may_keep_its_gradient(equals):
    w = parameter()
    h = 3 * w
    y = (h * h).sum()
    h.retain_grad()
    y.backward()
    y.backward()
    equals([h.grad, w.grad], [[12, 24], [36, 72]])
    alive = weakref.ref(h)
    del h
    assert alive() is None
