"""`checkpoint` changes no result, and holds one block's inner values at a time."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((4, 3)), RNG.standard_normal((3, 3))


def network(wrap):
    def f(x, w):
        inner = wrap(lambda h: mg.jit(mg.sin)(h) * mg.grad(lambda h: (mg.tanh(h @ w) ** 2).sum())(h))

        @wrap
        def block(h, scale=1.0):
            h = mg.scan(lambda c, row: (mg.tanh(c * row + h), None), inner(h), w)[0]
            return {"h": scale * h, "best": h.argmax(), "same": x, "half": 0.5}

        first = block(x)
        return block(first["h"] + first["same"], scale=first["half"])["h"] * (1 + first["best"])

    return f


TOTAL = lambda f: lambda x, w: mg.sin(f(x, w)).sum()
TRANSFORMS = {
    "value": lambda f: f,
    "reverse": lambda f: mg.grad(TOTAL(f), (0, 1)),
    "reverse of jit": lambda f: mg.grad(TOTAL(mg.jit(f)), 1),
    "forward": lambda f: mg.jacfwd(f, 1),
    "hessian": lambda f: mg.hessian(TOTAL(f)),
    "reverse over forward": lambda f: mg.grad(lambda x, w: mg.jvp(TOTAL(f), (x, w), (x, w))[1], 1),
    "reverse over reverse": lambda f: mg.grad(lambda x, w: (mg.grad(TOTAL(f))(x, w) ** 2).sum(), 1),
    "vmap of reverse": lambda f: lambda x, w: mg.vmap(mg.grad(TOTAL(f), 1), (0, None))(x * X, w),
    "reverse of vmap": lambda f: mg.grad(lambda x, w: mg.vmap(f, (0, None))(x * X, w).sum(), 1),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_it_changes_no_result(transform, run, same):
    same(run(transform(network(mg.checkpoint)))(X[0], W), transform(network(lambda f: f))(X[0], W))


def test_it_runs_its_function_once_with_states_and_draws(run, same):
    w, scale, calls = mg.Tensor(np.ones(5), requires_grad=True), mg.State(2.0), []

    @mg.checkpoint
    def block():
        calls.append(1)
        y = w * scale.value * mg.random.uniform(5, np.float64)
        scale.value *= 10
        return y

    mg.random.seed(0)
    y = run(block)()
    following = mg.random.uniform()
    y.sum().backward()
    same(w.grad, y)
    mg.random.seed(0)
    same([2 * mg.random.uniform(5, np.float64), mg.random.uniform()], [y, following])
    assert scale.value == 20 and len(calls) == 1


def test_it_keeps_what_is_tracked_and_what_is_not(run):
    w = mg.Tensor(3.0, requires_grad=True)

    def f(x):
        with mg.no_grad():
            constant = x * w
        return constant * w * x

    for g in [f, mg.checkpoint(f)]:
        w.grad = None
        run(lambda x, g=g: mg.value_and_grad(g)(x)[0].backward())(2.0)
        assert w.grad == 12


def test_eager_code_may_branch_on_values(equals):
    f = mg.checkpoint(lambda x: x**3 if x > 0 else x[x < 0].sum())
    equals([mg.grad(f)(2.0), mg.grad(f)(-2.0)], [12, 1])


def test_it_holds_one_block_at_a_time(run):
    blocks, layers, x = 6, 4, RNG.standard_normal((512, 64))
    weights = [list(w) for w in RNG.standard_normal((blocks, layers, 64, 64)) / 8]

    def block(h, w):
        for i in range(layers):
            h = mg.tanh(h @ w[i])
        return h

    def peak(wrap):
        def loss(weights, h):
            for w in weights:
                h = wrap(block)(h, w)
            return h.sum()

        f = run(mg.grad(loss))
        if hasattr(f, "source"):
            return f._prepare((weights, x), {})[1].program.tape.arena_bytes
        tracemalloc.start()
        f(weights, x)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    # Each block's input, two values for each layer of one block, some temporaries; the weights and their gradients.
    room = (blocks + 2 * layers + 8) * x.nbytes + 3 * np.array(weights).nbytes
    assert peak(mg.checkpoint) < min(room, 0.6 * peak(lambda f: f))
