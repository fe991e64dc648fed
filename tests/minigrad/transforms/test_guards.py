"""A compiled call gives what the eager one would, or raises, however its function reaches what has changed."""

import gc
import itertools
import os
import random
import sys
import threading
import time
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import scipy.stats

import minigrad as mg
import models
import optim
from minigrad import extend

X = np.array([1.0, 2.0, 3.0])

IMPORTS = """
import collections, contextvars, dataclasses, enum, functools, os, sys, threading, types, weakref
import numpy as np, pandas as pd, scipy.interpolate, scipy.sparse
import minigrad as mg, models, optim
from minigrad import extend
"""
# Each program defines f(x), and change(), after which f gives another result. It runs as a notebook would run it.
PROGRAMS = {
    "a global": """
        a = 2.0
        f = lambda x: a * x
        def change(): global a; a += 1
    """,
    "a type alone": """
        a = 1
        f = lambda x: x * (2 if a is True else 3)
        def change(): global a; a = True if a is not True else 1
    """,
    "the sign of zero": """
        a = 0.0
        f = lambda x: x * np.copysign(1, a)
        def change(): global a; a = -a
    """,
    "a cell": """
        def make():
            a = 2.0
            def change(): nonlocal a; a += 1
            return lambda x: a * x, change
        f, change = make()
    """,
    "a default": """
        def f(x, a=2.0, *, b=[1.0]): return a * x + b[0]
        def change(): f.__kwdefaults__["b"][0] += 1
    """,
    "a helper's helper": """
        a = 2.0
        inner = lambda: sum(a for _ in range(2))
        outer = lambda x: inner() * x
        f = lambda x: outer(x)
        def change(): global a; a += 1
    """,
    "a helper that is defined again": """
        helper = lambda x: x
        f = lambda x: helper(x)
        def change(): global helper; helper = (lambda old: lambda x: 2 * old(x))(helper)
    """,
    "a builtin that is shadowed": """
        f = lambda x: abs(x)
        def change(): globals().pop("abs", None) or globals().update(abs=lambda x: -x)
    """,
    "recursion": """
        a = [2.0]
        def power(n): return 1 if n == 0 else a[0] * power(n - 1)
        f = lambda x: power(3) * x
        def change(): a[0] += 1
    """,
    "a dict in a list": """
        table = [{"a": 2.0}, None]
        f = lambda x: table[0]["a"] * x
        def change(): table[0]["a"] += 1
    """,
    "a key that comes and goes": """
        table = {}
        f = lambda x: table.get("a", 1.0) * x
        def change(): table.pop("a", None) or table.update(a=5.0)
    """,
    "keys in two closures": """
        table = {"a": 1.0, "b": 2.0}
        make = lambda key: lambda x: table[key] * x
        g, h = make("a"), make("b")
        f = lambda x: g(x) + h(x)
        def change(): table["b"] += 1
    """,
    "a key that changes": """
        table, i = [1.0, 2.0, 3.0, 4.0], 0
        f = lambda x: table[i] * x
        def change(): global i; i += 1
    """,
    "a length": """
        items = [0]
        f = lambda x: len(items) * x
        def change(): items.append(0)
    """,
    "a loop over a long list": """
        items = [[float(i)] for i in range(500)]
        f = lambda x: sum(item[0] for item in items) * x
        def change(): items[321][0] += 1
    """,
    "a set and a deque": """
        seen, recent = {1}, collections.deque([1.0], 2)
        f = lambda x: (3 in seen) + recent[-1] * x
        def change(): recent.append(recent[-1] + 1) if 3 in seen else seen.add(3)
    """,
    "a local name for it": """
        config = types.SimpleNamespace(inner=types.SimpleNamespace(a=2.0))
        def f(x):
            inner = config.inner
            return (lambda: inner.a)() * x
        def change(): config.inner.a += 1
    """,
    "an argument of a helper": """
        config = types.SimpleNamespace(a=2.0)
        helper = lambda x, settings: settings.a * x
        f = lambda x: helper(x, config)
        def change(): config.a += 1
    """,
    "a dict that a helper reads": """
        table = {"a": [2.0]}
        deeper = lambda items: items[0]
        helper = lambda x, settings, n: deeper(settings["a"]) * x + n
        f = lambda x: helper(-x * 2, table, len(table) + 1)
        def change(): table["a"][0] += 1
    """,
    "a conditional expression": """
        one, other, flag = types.SimpleNamespace(a=2.0), types.SimpleNamespace(a=3.0), True
        f = lambda x: (one if flag else other).a * x
        def change(): one.a += 1
    """,
    "getattr": """
        config = types.SimpleNamespace(a1=2.0)
        f = lambda x: getattr(config, "a" + str(1)) * x
        def change(): config.a1 += 1
    """,
    "asdict": """
        Config = dataclasses.make_dataclass("Config", ["a"])
        config = Config(2.0)
        f = lambda x: sum(dataclasses.asdict(config).values()) * x
        def change(): config.a += 1
    """,
    "a pattern": """
        Config = dataclasses.make_dataclass("Config", ["a"])
        config = Config(2.0)
        def f(x):
            match config:
                case Config(scale): return scale * x
        def change(): config.a += 1
    """,
    "a named tuple": """
        config = collections.namedtuple("Config", "a")(2.0)
        f = lambda x: config.a * x
        def change(): global config; config = config._replace(a=config.a + 1)
    """,
    "an enum": """
        Kind = enum.Enum("Kind", "one two")
        kind = Kind.one
        f = lambda x: x if kind is Kind.one else -x
        def change(): global kind; kind = Kind.two if kind is Kind.one else Kind.one
    """,
    "a module of settings": """
        config = types.ModuleType("config"); config.lr = 2.0
        f = lambda x: config.lr * x
        def change(): config.lr += 1
    """,
    "an import inside": """
        config = sys.modules["some_settings"] = types.ModuleType("some_settings"); config.lr = 2.0
        def f(x):
            from some_settings import lr
            return lr * x
        def change(): config.lr += 1
    """,
    "the environment": """
        os.environ["SOME_SCALE"] = "1"
        f = lambda x: float(os.getenv("SOME_SCALE")) * x
        def change(): os.environ["SOME_SCALE"] += "1"
    """,
    "a method": """
        class A:
            a = 2.0
            def scale(self): return self.a
            def f(self, x): return self.scale() * x
        one = A(); f = one.f
        def change(): one.a += 1
    """,
    "a method that is replaced": """
        class A:
            def scale(self): return 1.0
        one = A()
        f = lambda x: one.scale() * x
        def change(): A.scale = lambda self, old=A.scale: old(self) + 1
    """,
    "a class attribute": """
        class A:
            a = 2.0
            @classmethod
            def get(cls): return cls.a
            @staticmethod
            def more(): return A.get()
        f = lambda x: A.more() * x
        def change(): A.a += 1
    """,
    "an object that is made inside": """
        a = 2.0
        class A:
            def __init__(self): self.scale = a
            def __mul__(self, x): return self.scale * x
        f = lambda x: A() * x
        def change(): global a; a += 1
    """,
    "a callable object with slots": """
        class A:
            __slots__ = ("a",)
            def __call__(self, x): return self.a * x
        f = A(); f.a = 2.0
        def change(): f.a += 1
    """,
    "a property": """
        class A:
            inner = types.SimpleNamespace(a=2.0)
            settings = property(lambda self: self.inner)
        one = A()
        f = lambda x: one.settings.a * x
        def change(): A.inner.a += 1
    """,
    "a cached property": """
        class A:
            a = 2.0
            twice = functools.cached_property(lambda self: 2 * self.a)
        one = A()
        f = lambda x: one.twice * x
        def change(): one.a += 1; del one.twice
    """,
    "__getattr__": """
        class A:
            def __init__(self): self.items = {"a": 2.0}
            def __getattr__(self, name): return self.items[name]
        one = A()
        f = lambda x: one.a * x
        def change(): one.items["a"] += 1
    """,
    "a dict with attributes": """
        class A(dict):
            __getattr__ = dict.__getitem__
        one = A(a=2.0)
        f = lambda x: one.a * x
        def change(): one["a"] += 1
    """,
    "a descriptor": """
        class Setting:
            value = 2.0
            def __get__(self, instance, owner): return self.value
        setting = Setting()
        class A:
            a = setting
        one = A()
        f = lambda x: one.a * x
        def change(): setting.value += 1
    """,
    "super": """
        class A:
            def f(self, x): return self.a * x
        class B(A):
            def f(self, x): return super().f(x) + 1
        one = B(); one.a = 2.0; f = one.f
        def change(): one.a += 1
    """,
    "a method of the base that is replaced": """
        class A:
            def f(self, x): return x
        class B(A):
            def f(self, x): return super().f(x) + 1
        f = B().f
        def change(): A.f = lambda self, x, old=A.f: 2 * old(self, x)
    """,
    "views of a dict": """
        table = {"a": 2.0}
        numbers, proxy = table.values(), types.MappingProxyType(table)
        f = lambda x: sum(numbers) * x + proxy["a"]
        def change(): table["a"] += 1
    """,
    "an attribute of a function": """
        def f(x): return f.a * x
        f.a = 2.0
        def change(): f.a += 1
    """,
    "a partial": """
        a = [2.0]
        f = functools.partial(lambda x, scale: scale[0] * x, scale=a)
        def change(): a[0] += 1
    """,
    "decorators": """
        a = 2.0
        @mg.no_grad()
        @mg.checkpoint
        @mg.jit
        def g(x): return a * x * x
        f = mg.vmap(mg.grad(g))
        def change(): global a; a += 1
    """,
    "a rule of one's own": """
        a = 2.0
        f = mg.vmap(mg.grad(mg.custom_vjp(np.sin, lambda g, out, x: (a * g,))))
        def change(): global a; a += 1
    """,
    "an op of one's own": """
        a = 2.0
        f = mg.elementwise(lambda x: a * x, lambda out, x: a)
        def change(): global a; a += 1
    """,
    "a local of a thread": """
        local = threading.local(); local.a = 2.0
        f = lambda x: local.a * x
        def change(): local.a += 1
    """,
    "a context variable": """
        a = contextvars.ContextVar("a"); a.set(2.0)
        f = lambda x: a.get() * x
        def change(): a.set(a.get() + 1)
    """,
    "a weak reference": """
        class A: a = 2.0
        one = A(); link = weakref.ref(one)
        f = lambda x: link().a * x
        def change(): one.a += 1
    """,
    "a small array": """
        A = np.ones(3)
        f = lambda x: A * x
        def change(): A[1] += 1
    """,
    "what NumPy computes of an array": """
        A = np.arange(60_000.0).reshape(-1, 3)
        f = lambda x: A.std(0) * x
        def change(): A[12_345, 1] += 1e6
    """,
    "a large array, refilled": """
        A = np.ones((100_000, 3))
        f = lambda x: (A @ x).sum() / A.max() * x + A.min()
        def change(): A[:] += 5
    """,
    "one element of a large array": """
        A = np.zeros((100_001, 3))
        f = mg.grad(lambda x: np.tanh(A @ x).sum())
        def change(): A[777, 1] += 0.1
    """,
    "one element, in a loop and through views": """
        A = np.asfortranarray(np.zeros((100_001, 3)))
        f = lambda x: mg.scan(lambda c, _: (c + (x @ A.T).sum() + (A[::-2, 1] * c[0]).sum(), None), x, length=2)[0]
        def change(): A[778, 1] += 0.1
    """,
    "a small part of a large array": """
        A = np.zeros((1000, 1000))
        f = lambda x: A[3, 4] * x + A[7, :3]
        def change(): A[7, 1] += 1
    """,
    "a large array that NumPy has scaled": """
        A = np.ones((50_000, 3))
        f = lambda x: ((A / 2) @ x).sum()
        def change(): A[777, 1] += 1
    """,
    "a Tensor": """
        T = mg.Tensor(np.ones((20, 3)))
        f = lambda x: (T * x).sum(0)
        def change(): extend.assign(T, T + 1)
    """,
    "one element of a large Tensor": """
        T = mg.Tensor(np.zeros(200_001))
        f = lambda x: T.sum() * x
        def change(): T[777] += 1
    """,
    "hundreds of nested functions": """
        a = [2.0]
        f = lambda x: a[0] * x
        for _ in range(400): f = (lambda g: lambda x: g(x))(f)
        def change(): a[0] += 1
    """,
    "a masked array": """
        A = np.ma.array([1.0, 2.0, 4.0, 8.0])
        f = lambda x: A.mean() * x
        def change(): A[A.count() - 1] = np.ma.masked
    """,
    "a data frame": """
        frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": list("xyz")})
        f = lambda x: frame["a"].to_numpy() * x
        def change(): frame.loc[1, "a"] += 1
    """,
    "a sparse matrix": """
        S = scipy.sparse.eye_array(3, format="csr")
        f = lambda x: S.sum() * x
        def change(): S.data[0] += 1
    """,
    "a spline": """
        spline = scipy.interpolate.CubicSpline([0, 1, 2], [0.0, 1.0, 4.0])
        f = lambda x: spline(0.5) * x
        def change(): spline.c[-1] += 1
    """,
    "a trained model": """
        model = models.Linear(3, 3, seed=0, dtype=float)
        f = lambda x: model(x)
        def change():
            global model
            model = optim.minimize(lambda m: (m(np.ones(3)) ** 2).sum(), model, optim.GD(0.01), steps=1, tol=0).x
    """,
    "a swapped layer": """
        model = models.Sequential(models.Linear(3, 3, seed=0, dtype=float), np.sin)
        f = lambda x: model(x)
        def change(): model.layers[1] = np.cos if model.layers[1] is np.sin else np.sin
    """,
    "a layer's setting": """
        class Mine(models.LayerNorm):
            def forward(self, x): return 2 * super().forward(x)
        f = Mine(3, dtype=float)
        def change(): f.eps += 1
    """,
    "the parameters of a module": """
        model = models.Module(); model.a = mg.Tensor(1.0, requires_grad=True); model.rest = []
        f = lambda x: sum(model.parameters()) * x
        def change(): model.rest.append(mg.Tensor(1.0, requires_grad=True))
    """,
    "two names for one State": """
        a = b = mg.State(1.0)
        def f(x):
            a.value, b.value = 1.0, 2.0
            return a.value * x
        def change(): global b; b = mg.State(1.0) if a is b else a
    """,
}


@pytest.fixture
def notebook():
    """Runs some code in a namespace of its own."""

    def run(text):
        lines = [line.removeprefix(" " * 8) for line in text.splitlines()]
        exec(IMPORTS + "\n".join(lines), namespace := {"__name__": "__main__"})
        return namespace

    yield run
    sys.modules.pop("some_settings", None)
    os.environ.pop("SOME_SCALE", None)


def values(x):
    return np.array(x.numpy() if isinstance(x, mg.Tensor) else x)


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_a_change_is_seen(text, notebook):
    program = notebook(text)
    compiled, results = mg.jit(program["f"]), []
    for _ in range(3):
        got = [values(compiled(X)), values(compiled(X)), values(mg.jit(program["f"])(X))]
        results.append(values(program["f"](mg.Tensor(X))))
        np.testing.assert_allclose(got, [results[-1]] * 3, rtol=1e-10)
        program["change"]()
    assert not np.array_equal(results[0], results[1])


class World:
    """A function that reaches many kinds of things by many ways, and changes to them."""

    def __init__(self, rng):
        self.rng = rng
        self.scope = {"np": np}
        self.scope |= {"model": self.network(), "A": np.ones((6, 3)), "total": mg.State(0.0), "scale": 1.0}
        self.scope |= {"options": {"shifts": [0.0], "inner": types.SimpleNamespace(power=1)}}
        exec("helper = lambda y: scale * y ** options['inner'].power + sum(options['shifts'])", self.scope)
        exec("def main(x): total.value += 1; return helper(model(A * x)).sum() + total.value", self.scope)
        self.offset = mg.Tensor(np.zeros(3))

    def network(self):
        seed = int(self.rng.integers(100))
        return models.Sequential(self.layer(seed), np.tanh, models.BatchNorm(3, dtype=float), self.layer(seed + 1))

    def layer(self, seed):
        return models.Linear(3, 3, seed=seed, dtype=float)

    def f(self, x):
        return self.scope["main"](x + self.offset)

    def change(self):
        rng, scope = self.rng, self.scope
        model, options, number = scope["model"], scope["options"], float(rng.integers(1, 4))
        weight = model.layers[0].weight
        changes = [
            lambda: scope.update(model=self.network()),
            lambda: scope.update(scale=number),
            lambda: scope.update(total=mg.State(number)),
            lambda: scope.update(A=rng.normal(size=(6, 3))),
            lambda: np.copyto(scope["A"], rng.normal(size=(6, 3))),
            lambda: model.layers.__setitem__(3, self.layer(int(number))),
            lambda: model.layers.__setitem__(3, model.layers[0]),
            lambda: model.train(number < 3),
            lambda: setattr(weight, "requires_grad", not weight.requires_grad),
            lambda: extend.assign(weight, rng.normal(size=(3, 3))),
            lambda: setattr(scope["total"], "value", number),
            lambda: options.update(shifts=[number] * int(number)),
            lambda: options["shifts"].append(number),
            lambda: setattr(options["inner"], "power", int(number) % 2 + 1),
            lambda: setattr(self, "offset", mg.Tensor(rng.normal(size=3), requires_grad=number > 2)),
            lambda: extend.assign(self.offset, rng.normal(size=3)),
        ]
        changes[rng.integers(len(changes))]()

    def observe(self, f):
        """The result of a call, and all that it and its `backward` leave behind."""
        model = self.scope["model"]
        tensors = [self.offset, *(layer.weight for layer in model.layers[::3])]
        for tensor in tensors:
            tensor.grad = None
        result = f(X)
        result.backward()
        gradients = [np.nan if tensor.grad is None else tensor.grad for tensor in tensors]
        return [values(result), *gradients, values(self.scope["total"].value), *model.state_dict().values()]


@pytest.mark.filterwarnings("ignore:jit has traced")
@pytest.mark.parametrize("seed", range(2))
def test_calls_between_random_changes_agree_with_eager_ones(seed):
    eager, compiled = World(np.random.default_rng(seed)), World(np.random.default_rng(seed))
    kept = mg.jit(compiled.f)
    for step in range(60):
        f = mg.jit(lambda x: compiled.f(x)) if step % 3 == 0 else kept
        for ours, theirs in zip(compiled.observe(f), eager.observe(eager.f), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10, err_msg=f"at step {step}")
        if step % 4:
            eager.change()
            compiled.change()


def test_keys_and_numbers_that_are_equal_but_not_the_same():
    identity = mg.jit(lambda tree: tree)
    assert [type(*identity({key: X})) for key in (1, True, 1.0, 1)] == [int, bool, float, int]


def test_a_function_that_is_made_anew_is_not_traced_again(equals):
    traces = []

    def fit(seed):
        model, options = models.Linear(3, 1, seed=seed, dtype=float), {"rate": 0.5}
        opt = optim.Optimizer(model, optim.SGD(0.1))

        def step(x):
            traces.append(None)
            (options["rate"] * model(x).sum()).backward()
            opt.step()

        before = model.weight.numpy()
        mg.jit(step)(X)
        equals(model.weight, before - 0.05 * X[:, None])

    for seed in range(4):
        fit(seed)
    assert len(traces) == 1


def test_what_is_never_read_is_not_guarded():
    scale_of = lambda table: table["scale"]

    class Trainer:
        def __init__(self):
            self.model = models.Linear(3, 1, seed=0)
            self.model.history, self.losses, self.traces = [0.0], [], 0
            self.table = {"scale": 2.0, "data": list(range(1000))}

        def loss(self, x):
            self.traces += 1
            return optim.losses.squared(self.model(x), np.ones(1) * scale_of(self.table)).sum()

    trainer = Trainer()
    loss = mg.jit(trainer.loss)
    for i in range(3):
        trainer.losses.append(loss(X))
        trainer.model.history.append(i)
        trainer.table["data"].append(i)
    assert trainer.traces == 1
    assert "['scale']" in loss.guards(X) and not any(name in loss.guards(X) for name in ("data", "history", "losses"))


def test_a_file_is_read_at_each_call_but_writing_a_log_does_not_trace_again(tmp_path):
    path = str(tmp_path / "file.txt")

    @mg.jit
    def logging(x):
        with open(path, "a") as log:
            log.write("1")
        return 2 * x

    @mg.jit
    def reading(x):
        with open(path) as file:
            return x * float(file.read())

    assert [float(logging(x)) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert float(reading(1.0)) == 1
    (tmp_path / "file.txt").write_text("5")
    assert float(reading(1.0)) == 5


def test_a_file_whose_name_looks_like_a_mode_is_read_at_each_call(tmp_path):
    folder = str(tmp_path)

    @mg.jit
    def reading(x):
        with open(os.path.join(folder, "w")) as file:
            return x * float(file.read())

    for weight in (1, 5):
        (tmp_path / "w").write_text(str(weight))
        assert float(reading(1.0)) == weight


def test_a_static_argument_picks_what_is_guarded():
    rows = [np.full(3, float(i)) for i in range(100)]
    f = mg.jit(lambda x, i: x * rows[i], static_argnums=1)
    assert f(X, 7)[0] == 7 and f(X, 8)[0] == 8 and "rows[7]" in f.guards(X, 7) and "rows[8]" not in f.guards(X, 7)
    rows[7][0] = -1
    assert f(X, 7)[0] == -1


def test_a_cycle_through_hundreds_of_shapes_traces_each_once():
    traces = []
    f = mg.jit(lambda x: traces.append(None) or x + 1)
    for n in [*range(2, 200)] * 2:
        f(np.zeros(n))
    assert len(traces) == 198


def test_a_name_that_keeps_changing_is_named_once():
    scale = 0.0
    f = mg.jit(lambda x: scale * x)
    with pytest.warns(UserWarning, match=r"scale keeps changing.*mg\.State") as caught:
        for scale in map(float, range(30)):
            assert f(1.0) == scale
    assert len(caught) == 1 and caught[0].filename == __file__


RNG, LEGACY, PYTHONS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
DRAWS = {
    "a generator": lambda: RNG.normal(),
    "a legacy one": lambda: LEGACY.normal(),
    "NumPy's global one": lambda: np.random.normal(),  # noqa: NPY002
    "Python's": lambda: PYTHONS.random(),
    "Python's global one": lambda: random.random(),
    "a bound method": RNG.normal,
    "through SciPy": lambda: scipy.stats.norm.rvs(random_state=RNG),
    "SciPy's default": lambda: scipy.stats.norm.rvs(),
}


@pytest.mark.parametrize("transform", [mg.jit, mg.vmap])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_from_another_generator_is_refused_and_taken_back(draw, transform):
    def states():
        legacy = [state[2:] for state in (LEGACY.get_state(), np.random.get_state())]  # noqa: NPY002
        return RNG.bit_generator.state, legacy, PYTHONS.getstate(), random.getstate()

    before = states()
    with pytest.raises(mg.TraceError, match=r"mg\.random"):
        transform(lambda x: x + draw())(X)
    assert states() == before


def test_a_generator_that_is_seeded_inside_is_a_constant(equals):
    f = lambda x: x + np.random.default_rng(1).normal()
    equals(mg.jit(f)(X), f(X))


def counting():
    count = 0

    def next_number():
        nonlocal count
        count += 1
        return count

    return next_number


def iterating():
    numbers = itertools.count()
    return lambda: next(numbers)


def unseeded():
    seed = None
    return lambda: np.random.default_rng(seed).random()


VARYING = [counting, iterating, unseeded, lambda: lambda: np.random.default_rng().random(), lambda: time.perf_counter]


@pytest.mark.parametrize("make", VARYING)
def test_what_differs_at_every_call_does_so_compiled(make):
    number = make()
    f = lambda x: x + number()
    compiled = mg.jit(f)
    assert len({float(compiled(0.0)) for _ in range(4)}) == 4
    with pytest.raises(mg.TraceError):
        extend.prepare(f, 0.0)


def test_a_refused_function_leaves_no_change_and_is_not_tried_again():
    log, count, box, tries = [], 0, types.SimpleNamespace(), []

    def f(x):
        nonlocal count
        count += 1
        log.append(x)
        box.last = x
        return count * x

    for _ in range(3):
        with pytest.raises(mg.TraceError, match="it changes") as caught:
            extend.prepare(f, X)
        tries.append(any(entry.name == "_trace_strictly" for entry in caught.traceback))
    assert (log, count, vars(box), tries) == ([], 0, {}, [True, False, False])


def test_a_traced_value_cannot_be_carried_in_an_attribute(equals):
    box = types.SimpleNamespace(u=X)

    def step(dt):
        box.u = box.u + dt * box.u

    with pytest.raises(mg.TraceError, match=r"box\.u.*mg\.State"):
        mg.jit(step)(0.5)
    assert box.u is X

    def stash(x):
        box.last = 2 * x
        return box.last + 1

    compiled = mg.jit(stash)
    equals([compiled(x) for x in (1.0, 2.0, 3.0)], [3, 5, 7])
    with pytest.raises(mg.TraceError, match="after its trace ended"):
        mg.jit(lambda x: x + box.last)(1.0)


def test_a_body_may_count_its_traces_but_not_its_iterations():
    traces = 0

    def f(xs, counts):
        clock = types.SimpleNamespace(t=0)

        def body(carry, x):
            nonlocal traces
            traces += 1
            if counts:
                clock.t += 1
            return carry + x, None

        return mg.scan(body, np.zeros(()), xs)[0] + clock.t

    assert mg.jit(f, 1)(X, False) == 6 and traces == 1
    with pytest.raises(mg.TraceError, match=r"changes clock\.t"):
        mg.jit(f, 1)(X, True)


def test_a_value_cannot_leave_a_body_by_the_side():
    def f(xs):
        seen = []
        mg.scan(lambda carry, x: (carry, seen.append(2 * x)), 0.0, xs)
        return seen[-1]

    with pytest.raises(mg.TraceError, match="return it instead"):
        mg.jit(f)(X)


def test_vmap_refuses_a_generator_without_a_seed():
    with pytest.raises(mg.TraceError, match=r"mg\.random"):
        mg.vmap(lambda x: x * np.random.default_rng().normal())(X)


def test_only_a_function_that_cannot_be_traced_is_refused(monkeypatch):
    for f in (lambda x: x if x[0] > 0 else -x), (lambda x: x.flags), (lambda x: scipy.stats.norm.fit(x)):
        with pytest.raises(mg.TraceError):
            extend.prepare(f, X)
    monkeypatch.setattr(extend.trace(np.sin, [extend.Spec((), X.dtype)]).graph.nodes[0].op, "infer", None)
    with pytest.raises(TypeError, match="not callable") as caught:
        extend.prepare(lambda x: np.sin(x), X)
    assert not isinstance(caught.value, mg.TraceError)


def test_compiling_waits_until_it_repays(equals):
    kinds = set()
    f = lambda x: x * isinstance(x, mg.Tensor)
    results = [extend.auto_jit(f, seconds=0.04)(X)[0] for _ in range(6)]
    assert results == [0, 0, 0, 1, 1, 1]
    impure = extend.auto_jit(lambda x: kinds.add(type(x)) or x, seconds=1.0)
    equals([impure(X), impure(X)], [X, X])
    assert kinds == {np.ndarray}


@pytest.mark.parametrize("with_callback", [False, True])
def test_the_cache_keeps_nothing_alive(with_callback):
    def train():
        model, data, state = models.MLP([3, 4, 1], seed=0), np.ones((50, 3)), mg.State(np.zeros(40))
        options = type("Options", (), {"scale": 2.0})()
        opt = optim.Optimizer(model, optim.Adam(0.1))
        double = mg.custom_vjp(lambda x: 2 * x, lambda g, out, x: (options.scale * g,))

        def step(x):
            rows = mg.scan(lambda c, row: (c, model(row * x) + (data * c).sum()), 1.0, data)[1]
            state.value += mg.callback(lambda x: options.scale, 0.0, x) if with_callback else 1
            double(rows).sum().backward()
            opt.step()

        first = model.parameters()[0].node.value
        mg.jit(step)(X)
        mg.jit(lambda x: model(data * x))(X)
        return [weakref.ref(x) for x in (model, data, state, options, type(options), opt, step, first)]

    references = train()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_many_shapes_share_one_large_array():
    A = np.ones((1000, 1000))
    f = mg.jit(mg.grad(lambda x: np.tanh(A @ x).sum()))
    f(np.ones((1000, 1)))
    tracemalloc.start()
    try:
        for n in range(2, 6):
            f(np.ones((1000, n)))
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < A.nbytes


def in_threads(*functions):
    threads = [threading.Thread(target=f) for f in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_no_write_to_a_state_is_lost():
    total = mg.State(0)

    def add(by):
        total.value += by

    adders = mg.jit(add), mg.jit(lambda by: add(by))
    in_threads(*[lambda f=f: [f(1) for _ in range(200)] for f in adders * 2])
    assert total.value == 800


def test_a_trace_is_invisible_to_other_threads(equals):
    model = models.Linear(3, 1, seed=0, dtype=float)
    opt, before, seen = optim.Optimizer(model, optim.SGD(0.1)), model.predict(X), []

    def step():
        model(X).sum().backward()
        opt.step()
        in_threads(lambda: seen.extend([model.predict(X), values(mg.jit(model)(X))]))
        return model(X)

    after = mg.jit(step)()
    equals(seen, [before, before])
    equals([after, model.predict(X)], [before - 0.1 * (X @ X + 1)] * 2)
