"""`cond` and `while_loop`, against Python's own `if` and `while`."""

import os
import signal
import threading

import numpy as np
import pytest

import minigrad as mg
import optim

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # vmap runs both branches

A = np.array([[0.5, -1.0, 0.2], [0.3, 0.8, -0.6], [-0.4, 0.1, 0.9]])
POINTS = np.array([[0.3, -0.2, 0.5], [-0.4, 0.1, -0.9], [1.5, 2.0, -0.1]])


class Python:
    """The reference: control flow that the engine never sees."""

    @staticmethod
    def cond(pred, if_true, if_false, *args):
        return if_true(*args) if pred else if_false(*args)

    @staticmethod
    def while_loop(test, body, carry, max_steps=None):
        while test(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def scan(f, carry, xs):
        for x in xs:
            carry, _ = f(carry, x)
        return carry, None


def branch(x, w, flow):
    root = lambda d: {"a": mg.sqrt(d["x"].sum()) * (w @ d["x"]), "n": 1}  # NaN if it ran for a negative sum
    result = flow.cond(x.sum() > 0, root, lambda d: {"n": 2.5, "a": mg.sin(d["x"]) * x}, {"x": x})
    return result["a"] * result["n"]


def loop(x, w, flow, max_steps=12):
    body = lambda c: (c[0] + 1, 1.5 * c[1] + 0.1 * mg.tanh(w @ c[1]))
    count, y = flow.while_loop(lambda c: (c[1] ** 2).sum() < 5, body, (0, x), max_steps)
    return y * (1 + count)


def nested(x, w, flow):
    inner = lambda c: flow.cond(c[0] > 0, lambda: loop(c, w, flow) / 9, lambda: branch(c, w, flow))
    return flow.scan(lambda c, row: (inner(c) + 0.1 * row, None), x, w[:2])[0]


def derivatives(f):
    total = lambda x, w: mg.sin(f(x, w)).sum()
    return {
        "value": f,
        "reverse": mg.grad(total, (0, 1)),
        "forward": lambda x, w: mg.jvp(f, (x, w), (x, w))[1],
        "forward over reverse": mg.hessian(total),
        "reverse over forward": mg.grad(lambda x, w: mg.jvp(total, (x, w), (x, w))[1], 1),
        "reverse over reverse": mg.grad(lambda x, w: (mg.grad(total)(x, w) ** 2).sum(), 1),
    }


@pytest.mark.parametrize("which", derivatives(None))
@pytest.mark.parametrize("program", [branch, loop, nested])
def test_it_agrees_with_python(program, which, same):
    ours, reference = (lambda x, w, flow=flow: program(mg.add(x, 0), mg.add(w, 0), flow) for flow in (mg, Python))
    expected = [derivatives(reference)[which](x, A) for x in POINTS]
    stacked = mg.tree_map(lambda *rows: np.stack(rows), *expected)
    f = derivatives(ours)[which]
    for g in [f, mg.jit(f)]:
        same([g(x, A) for x in POINTS], expected)
    if program is not nested or "over" not in which:
        same(mg.vmap(f, (0, None))(POINTS, A), stacked)
        same(mg.jit(mg.vmap(f, (0, None)))(POINTS, A), stacked)
        same(derivatives(mg.jit(ours))[which](POINTS[0], A), expected[0])


@pytest.mark.parametrize("program", [branch, loop])
def test_a_derivative_of_a_batch(program, run, same):
    batch = lambda x, w: mg.vmap(lambda row: program(row, w, mg))(x).sum()
    reference = lambda x, w: sum(program(row, w, Python).sum() for row in x)
    same(run(mg.grad(batch, (0, 1)))(POINTS, A), mg.grad(reference, (0, 1))(POINTS, A))


def test_a_batch_that_shares_its_predicate(run, same):
    count = mg.State(0)

    def f(x, n):
        def double(c):
            count.value += 1
            return c[0] + 1, mg.cond(c[0] % 2, lambda y: 2 * y, lambda y: mg.ones_like(y) + x, c[1])

        return mg.while_loop(lambda c: c[0] < n, double, (0, np.zeros(3)))[1]

    same(run(mg.vmap(f, (0, None)))(POINTS, 4), 2 * (1 + POINTS))
    assert count.value == 4


def test_only_one_branch_runs(run):
    table = np.array([10.0, 20.0])
    look_up = lambda i, rows: mg.cond(i < 2, lambda j, rows: rows[j], lambda j, rows: -1, i, rows)
    assert [float(run(look_up)(i, table)) for i in (1, 5)] == [20, -1]
    assert run(lambda p: mg.cond(p, mg.linalg.inv, mg.negative, np.zeros((1, 1))))(False) == 0
    for rows, expected in [([5, 1, 0], [-1, 20, 10]), ([5, 6, 7], [-1] * 3), ([], [])]:
        assert run(mg.vmap(look_up, (0, None)))(np.array(rows, int), table).tolist() == expected


def test_examples_that_have_ended_stay_within_bounds(run, equals):
    def prefix_product(x, n):
        return mg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x[c[0]]), (0, 1.0), max_steps=3)[1]

    x, starts = np.array([2.0, 3.0, 5.0]), np.array([3, 0, 1])
    equals(run(mg.vmap(prefix_product, (None, 0)))(x, starts), [30, 1, 2])
    suffix = lambda x, i: mg.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x[c[0]]), (i, 1.0), 3)[1]
    equals(run(mg.vmap(mg.grad(suffix), (None, 0)))(x, starts), [[0, 0, 0], [15, 10, 6], [0, 5, 3]])


def test_a_number_takes_the_dtype_of_what_it_meets(run):
    x = np.ones(2, np.float32)
    f = lambda x: x * mg.cond(x[0] > 0, lambda: 0, lambda: x[1]) * mg.cond(x[0] > 0, lambda: 1, lambda: 0.5)
    assert run(f)(x).dtype == np.float32
    assert run(lambda x: mg.while_loop(lambda c: c < 3, lambda c: c + x[0], 0))(x).dtype == np.float32


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: mg.cond(x > 0, mg.exp, mg.exp, x), r"scalar, but has shape \(2,\)"),
        (lambda x: mg.cond(x[0] > 0, x, x), "two functions"),
        (lambda x: mg.cond(x[0] > 0, mg.exp, mg.sum, x), r"float64\[2\] in if_true and float64\[\] in if_false"),
        (lambda x: mg.cond(x[0] > 0, mg.exp, lambda x: x.astype("f4"), x), "float32"),
        (lambda x: mg.cond(x[0] > 0, lambda: 0.5, lambda: x.argmax()), "same shapes and dtypes"),
        (lambda x: mg.cond(x[0] > 0, lambda: (x, x), lambda: x), "one structure"),
        (lambda x: mg.cond(x[0] > 0, lambda: None, lambda: x), "no array"),
        (lambda x: mg.while_loop(lambda c: c < 1, mg.exp, x), "test of while_loop must be a scalar"),
        (lambda x: mg.while_loop(lambda c: c.sum() < 9, lambda c: c[1:], x), "must keep its shape"),
        (mg.grad(lambda x: mg.while_loop(lambda c: c < 9, mg.exp, x[0])), "needs max_steps"),
    ],
)
def test_mistakes_are_named(f, message):
    with pytest.raises(TypeError, match=message):
        mg.jit(f)(np.ones(2))


def test_forward_mode_needs_no_bound(same):
    f = lambda x: nested_without_bound(x, A)
    nested_without_bound = lambda x, w: mg.scan(lambda c, _: (loop(c, w, mg, None) / 9, None), x, length=2)[0]
    for g in [mg.jit(mg.jacfwd(f)), mg.jacfwd(mg.jit(f))]:
        same(g(POINTS[0]), mg.jacrev(f)(POINTS[0]))


@pytest.mark.parametrize("transform", [lambda f: f, mg.grad, lambda f: lambda x: mg.vmap(f)(mg.stack([x, 5.0]))[0]])
def test_a_loop_that_would_exceed_its_bound_raises(transform, run):
    f = run(transform(lambda x: mg.while_loop(lambda c: c < 8, lambda c: 2 * c, x, max_steps=3)))
    assert f(1.0) == 8 and f(9.0) in (9, 1)
    with pytest.raises(RuntimeError, match="max_steps=3"):
        f(0.9)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_an_endless_loop_answers_ctrl_c():
    count = mg.State(0)

    def body(x):
        count.value += 1
        return x

    f = mg.jit(lambda x: mg.while_loop(lambda x: x > 0, body, x))
    f(0.0)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        f(1.0)
    assert count.value == 0


def test_states_are_carried(run):
    even, odd, tests = mg.State(0), mg.State(0), mg.State(0)

    def counting(state, f):
        def g(n):
            state.value += 1
            return f(n)

        return g

    body = lambda n: mg.cond(n % 2, counting(odd, lambda n: 3 * n + 1), counting(even, lambda n: n // 2), n)
    collatz = run(lambda n: mg.while_loop(counting(tests, lambda n: n > 1), body, n))
    assert collatz(27) == collatz(1) == 1
    assert (even.value, odd.value, tests.value) == (70, 41, 113)
    for f in [body, collatz]:
        with pytest.raises(ValueError, match="State that all examples share"):
            run(mg.vmap(f))(np.array([3, 4]))
    assert (even.value, odd.value) == (70, 41)


def test_a_branch_may_return_a_state(run):
    state = mg.State(1.0)
    assert run(lambda p: mg.cond(p, lambda s: s, lambda s: s, state))(True) is state
    choose = run(lambda p: mg.cond(p, lambda s: mg.State(s.value + 1), lambda s: s, state))
    assert (choose(True).value, choose(False).value, state.value) == (2, 1, 1)


def test_draws_are_keyed_by_branch_and_turn(same):
    draw = lambda: mg.random.uniform((), np.float64)

    def f(p):
        chosen = mg.cond(p, draw, draw)
        seen = mg.while_loop(lambda c: c[0] + draw() < 3, lambda c: (c[0] + 1, c[1].at[c[0]].set(draw())), (0, A[0]))
        return mg.concatenate([mg.stack([chosen, draw()]), seen[1]])

    def from_seed(g, p):
        mg.random.seed(0)
        return np.asarray(g(p))

    true, false = (from_seed(f, p) for p in (True, False))
    assert true[0] != false[0] and list(true[1:]) == list(false[1:]) and len({*true, *false}) == 6
    same([from_seed(mg.jit(f), p) for p in (True, False)], [true, false])
    rows = from_seed(mg.vmap(f), np.array([True, False, True]))
    assert len(np.unique(rows)) == rows.size
    same(from_seed(mg.jit(mg.vmap(f)), np.array([True, False, True])), rows)


def test_a_derivative_sees_the_draws_of_its_loop(run, same):
    noisy = lambda c: (
        c[0] + 1,
        mg.cond(mg.random.bernoulli(0.5), lambda y: y * mg.random.uniform(), mg.negative, c[1]),
    )
    value, slope = run(mg.value_and_grad(lambda x: mg.while_loop(lambda c: c[0] < 5, noisy, (0, x), 9)[1]))(np.ones(()))
    same(slope, value)


def test_a_step_in_a_branch_or_a_loop(run):
    w = mg.Tensor(8.0, requires_grad=True)
    opt = optim.Optimizer([w], optim.SGD(0.25))

    def step(carry=None):
        opt.zero_grad()
        (w * w).backward()
        opt.step()

    step()
    maybe = run(lambda p: mg.cond(p, step, lambda: None))
    maybe(True), maybe(False)
    assert (w.item(), w.grad, opt.state["k"]) == (2, 8, 2)
    until = run(lambda limit: mg.while_loop(lambda _: w > limit, step, None))
    until(0.3), until(0.3)
    assert (w.item(), w.grad, opt.state["k"]) == (0.25, 1, 5)
    with pytest.raises(mg.TraceError, match="None"):
        mg.jit(lambda p: mg.cond(p, opt.zero_grad, lambda: None))(True)


def test_a_pullback_in_a_branch(run, equals):
    cube = mg.custom_vjp(lambda x: x**3, lambda g, out, x: (3 * g * out / x,))

    def f(x):
        _, pullback = mg.vjp(cube, x)
        return mg.cond(x > 0, lambda: pullback(1.0)[0], lambda: x)

    equals(run(f)(2.0), 12)
    equals(mg.grad(run(f))(2.0), 12)


def newton_root(a):
    return mg.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a, max_steps=50)


@pytest.mark.parametrize("compiled", [lambda f: f, mg.jit])
def test_an_example_never_runs_a_branch_that_it_did_not_take(compiled):
    signed_root = lambda a: mg.cond(a > 0, newton_root, lambda a: -newton_root(-a), a)
    np.testing.assert_allclose(compiled(mg.vmap(signed_root))(np.array([-9.0, 4.0])), [-3, 2])
    slopes = compiled(mg.grad(lambda a: mg.vmap(signed_root)(a).sum()))(np.array([-9.0, 4.0]))
    np.testing.assert_allclose(slopes, [1 / 6, 1 / 4])

    f = mg.vmap(lambda x: mg.cond(x.min() > 0, lambda x: np.sqrt(x) @ np.sqrt(x), np.sum, x))
    np.testing.assert_allclose(compiled(mg.grad(lambda x: f(x).sum()))(np.array([[1.0, 1], [-1, 1]])), np.ones((2, 2)))

    inverse = mg.vmap(lambda A: mg.cond(np.linalg.det(A) != 0, np.linalg.inv, np.zeros_like, A))
    np.testing.assert_allclose(compiled(inverse)(np.array([np.ones((2, 2)), 2 * np.eye(2)]))[:, 0, 0], [0, 0.5])


@pytest.mark.parametrize("compiled", [lambda f: f, mg.jit])
def test_an_example_that_has_ended_runs_no_further_iteration(compiled):
    def total(x, n):  # one more iteration would read past the end, and take the root of a negative number
        step = lambda c: (c[0] + 1, c[1] + np.sqrt((n - c[0] - 0.5) * x) @ np.sqrt(x) * x[c[0]] / x[c[0]])
        return mg.while_loop(lambda c: c[0] < n, step, (0, 0.0), max_steps=3)[1]

    x, n = np.arange(1.0, 10).reshape(3, 3), np.array([3, 0, 2])
    expected = [np.sqrt(np.arange(k) + 0.5).sum() for k in n]
    slopes = compiled(mg.grad(lambda x: mg.vmap(total)(x, n).sum()))(x)
    np.testing.assert_allclose(slopes, np.outer(expected, np.ones(3)), atol=1e-12)
    np.testing.assert_allclose(compiled(mg.vmap(mg.grad(total)))(x, n), slopes, atol=1e-12)


@pytest.mark.parametrize("inv", [np.linalg.inv, mg.linalg.inv])
def test_an_error_on_constants_waits_until_its_branch_runs(inv):
    singular = np.ones((2, 2))
    fails, works = lambda x: inv(singular) @ x, lambda x: 2 * x
    for f in (
        lambda x: mg.cond(x[0] > 0, fails, works, x),
        lambda x: mg.cond(x[0] <= 0, works, fails, x),
        lambda x: works(mg.while_loop(lambda x: x[0] > 0, fails, x)),
    ):
        np.testing.assert_array_equal(mg.jit(f)(-np.ones(2)), [-2, -2])
        with pytest.raises(np.linalg.LinAlgError):
            mg.jit(f)(np.ones(2))


@pytest.mark.parametrize("max_steps", [9, 10**4, 10**9])
def test_every_derivative_of_a_loop_of_unknown_length(max_steps):
    def power(x, n):
        return mg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, x), max_steps)[1]

    x, n = np.array([0.9, 1.1, 1.2]), np.array([0, 9, 4])
    first = mg.grad(power)
    np.testing.assert_allclose(mg.jit(first)(1.1, 9), 10 * 1.1**9)
    np.testing.assert_allclose(mg.jit(mg.vmap(first))(x, n), (n + 1) * x**n)
    if max_steps != 10**4:
        np.testing.assert_allclose(mg.vmap(mg.grad(first))(x, n), (n + 1) * n * x ** (n - 1))
        np.testing.assert_allclose(mg.jit(mg.grad(first))(1.1, 9), 90 * 1.1**8)
        np.testing.assert_allclose(mg.jit(mg.jacfwd(first))(1.1, 9), 90 * 1.1**8)


def test_reverse_mode_through_many_chunks_of_iterations():
    grow = lambda x, n: mg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, x), 10**6)[1]
    for n in 1000, 1001, 1002, 5000:
        np.testing.assert_allclose(mg.jit(mg.grad(grow))(1.0001, n), (n + 1) * 1.0001**n)
