"""The rules for networks against their recursions in NumPy, under `minimize` and `Optimizer`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
import models
import optim
from optim import schedules

RNG = np.random.default_rng(0)
X, Y, W0, B0 = RNG.normal(size=(9, 3)), RNG.normal(size=(9, 4)), RNG.normal(size=(3, 4)), RNG.normal(size=4)
STEPS, DECAY = 8, 0.2


def loss(layer):
    return ((mg.tanh(layer(X)) - Y) ** 2).sum() / 2


def gradients(w, b):
    out = np.tanh(X @ w + b)
    error = (out - Y) * (1 - out**2)
    return X.T @ error, error.sum(0)


def make_layer():
    layer = models.Linear(3, 4, seed=0, dtype=float)
    layer.weight, layer.bias = W0, B0
    return layer


# A reference is a generator for one leaf. It is sent each gradient, and yields the next point and the answer.


def sgd(x, decay):
    v = 0
    while True:
        g = (yield x, x) + decay * x
        v = 0.8 * v + g
        x = x - 0.05 * (g + 0.8 * v)


def lion(x, decay):
    m = 0
    while True:
        g = yield x, x
        x, m = x - 0.05 * (np.sign(0.7 * m + 0.3 * g) + decay * x), 0.9 * m + 0.1 * g


def adam(x, decay, betas=(0.9, 0.999)):
    m = v = 0
    for t in range(1, 99):
        g = yield x, x
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        x = x - 0.05 * (m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + 1e-8) + decay * x)


def muon(x, decay):
    if x.ndim < 2:
        yield from adam(x, decay)
    m = 0
    while True:
        g = yield x, x
        m = 0.95 * m + g
        u, s, vt = np.linalg.svd(g + 0.95 * m, full_matrices=False)
        s = s / np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        x = x - 0.05 * (np.sqrt(4 / 3) * (u * s) @ vt + decay * x)


def soap(x, decay):
    if x.ndim < 2:
        yield from adam(x, decay, (0.95, 0.95))
    g = yield x, x
    left, right, m, v = 0.05 * g @ g.T, 0.05 * g.T @ g, 0, 0
    p, q = (np.linalg.eigh(gram)[1][:, ::-1] for gram in (left, right))
    for t in range(1, 99):
        g = yield x, x
        m, v = 0.95 * m + 0.05 * g, 0.95 * v + 0.05 * (p.T @ g @ q) ** 2
        x = x - 0.05 * (p @ (p.T @ m @ q / (1 - 0.95**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)) @ q.T + decay * x)
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if t % 3 == 0:
            rows, columns = np.argsort(-np.diag(p.T @ left @ p)), np.argsort(-np.diag(q.T @ right @ q))
            p, q, v = np.linalg.qr(left @ p[:, rows])[0], np.linalg.qr(right @ q[:, columns])[0], v[rows][:, columns]


def schedule_free(x, decay):
    z, v, total = x, 0, 0
    for t in range(1, 99):
        y, lr = 0.1 * z + 0.9 * x, 0.05 * min(t / 3, 1)
        g = yield y, x
        v, total = 0.999 * v + 0.001 * g**2, total + lr**2
        z = z - lr * (g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * y)
        x = x + lr**2 / total * (z - x)


def averaged_adam(x, decay):
    steps, mean, g = adam(x, decay), x, None
    while True:
        x = steps.send(g)[0]
        mean = 0.7 * mean + 0.3 * x
        g = yield x, mean


CASES = {
    "sgd": (optim.SGD(0.05, 0.8, nesterov=True, weight_decay=DECAY), sgd),
    "lion": (optim.Lion(0.05, (0.7, 0.9), DECAY), lion),
    "muon": (optim.Muon(0.05, weight_decay=DECAY), muon),
    "soap": (optim.SOAP(0.05, weight_decay=DECAY, every=3), soap),
    "schedule_free": (optim.ScheduleFree(schedules.warmup(0.05, 3), weight_decay=DECAY), schedule_free),
    "averaged": (optim.Averaged(optim.Adam(0.05, weight_decay=DECAY), decay=0.7), averaged_adam),
}


def expected(reference):
    leaves, g = [reference(W0, DECAY), reference(B0, 0)], [None, None]
    for _ in range(STEPS + 1):
        points, answers = zip(*(leaf.send(part) for leaf, part in zip(leaves, g)))
        g = gradients(*points)
    return answers


def assert_at(layer, point):
    assert_allclose(layer.weight.numpy(), point[0], rtol=1e-7)
    assert_allclose(layer.bias.numpy(), point[1], rtol=1e-7)


def take_steps(model, opt, steps, f=loss):
    for _ in range(steps):
        opt.zero_grad()
        f(model).backward()
        opt.step()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_minimize_follows_the_recursion_and_resumes_to_the_same_bits(name, jit, tmp_path):
    method, reference = CASES[name]
    run = lambda steps, **more: optim.minimize(loss, make_layer(), method, steps=steps, tol=0, jit=jit, **more).x
    whole = run(STEPS)
    assert_at(whole, expected(reference))
    run(4, checkpoint=tmp_path / "run")
    mg.tree_map(assert_array_equal, run(STEPS, checkpoint=tmp_path / "run").state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", CASES)
def test_optimizer_follows_the_recursion_and_resumes_to_the_same_bits(name, tmp_path):
    method, reference = CASES[name]
    layer = make_layer()
    opt = optim.Optimizer(layer, method)
    take_steps(layer, opt, 4)
    mg.save(tmp_path / "run", {"layer": layer, "state": opt.state})
    pickled = pickle.loads(pickle.dumps((layer, opt)))
    saved = mg.load(tmp_path / "run", like={"layer": make_layer(), "state": None})
    loaded = saved["layer"], optim.Optimizer(saved["layer"], method)
    loaded[1].state = saved["state"]
    ends = []
    for model, own in (layer, opt), pickled, loaded:
        take_steps(model, own, STEPS - 4)
        ends.append(own.average() if name in ("averaged", "schedule_free") else model)
    assert_at(ends[0], expected(reference))
    for end in ends[1:]:
        mg.tree_map(assert_array_equal, end.state_dict(), ends[0].state_dict())


class Gated(models.Module):
    def __init__(self, seed):
        self.body = models.Sequential(models.Linear(3, 4, seed=seed, dtype=float), models.LayerNorm(4, dtype=float))
        self.gains = [mg.Tensor(np.full(4, seed + 1.0), requires_grad=True)]

    def forward(self, x):
        return self.body(x) * self.gains[0]


@pytest.mark.parametrize("name", ["sgd", "lion", "muon", "soap", "averaged"])
def test_each_member_of_an_ensemble_moves_as_it_would_alone(name):
    method, members = CASES[name][0], [Gated(0), Gated(1)]
    stack = lambda *leaves: mg.Tensor(np.stack([leaf.numpy() for leaf in leaves]), requires_grad=True)
    ensemble, total = mg.tree_map(stack, *members), lambda ensemble: mg.vmap(loss)(ensemble).sum()
    run = lambda f, x: optim.minimize(f, x, method, steps=3, tol=0, jit=False)
    alone = mg.tree_map(stack, *[run(loss, member).last for member in members])
    together = run(total, ensemble).last
    take_steps(ensemble, optim.Optimizer(ensemble.parameters(), method), 3, total)
    for found in together, ensemble:
        mg.tree_map(lambda a, b: assert_allclose(a, b, atol=1e-6), found.state_dict(), alone.state_dict())


def test_muon_gives_a_table_to_adam_and_folds_a_convolution_into_a_matrix():
    run = lambda f, x, method: optim.minimize(f, x, method, steps=2, tol=0, jit=False).x
    table, f = models.Embedding(5, 3, seed=0), lambda table: (table([1, 3]) ** 3).sum()
    assert_array_equal(*(run(f, table, method).weight.numpy() for method in (optim.Muon(0.1), optim.Adam(0.1))))
    w = RNG.normal(size=(2, 3, 4))
    folded, flat = (run(lambda w: (w**3).sum(), x, optim.Groups({"*": optim.Muon()})) for x in (w, w.reshape(6, 4)))
    assert_allclose(folded.reshape(6, 4), flat)


@pytest.mark.parametrize("method", [optim.Muon(), optim.SOAP(max_side=3), optim.ScheduleFree()], ids=repr)
def test_no_gradient_moves_nothing_and_nan_is_divergence(method):
    assert_array_equal(optim.minimize(lambda w: 0 * w.sum(), W0, method, steps=3, tol=0).x, W0)
    with pytest.warns(optim.ConvergenceWarning):
        assert optim.minimize(lambda w: mg.sqrt(w).sum(), abs(W0), method.with_lr(9.0), steps=30).status == "diverged"


def test_schedule_free_stays_within_bounds():
    result = optim.minimize(
        lambda x: (mg.sqrt(x) * x).sum(), np.ones(2), optim.ScheduleFree(1.0), bounds=(0, 2), steps=99
    )
    assert result.status != "diverged" and (result.x >= 0).all() and (result.x < 1e-2).all()


class Factors(models.Module):
    def __init__(self):
        self.table, self.head = models.Embedding(40, 2, seed=0, dtype=float), models.Linear(2, 1, seed=0, dtype=float)
        self.offsets = mg.Tensor(np.zeros(40), requires_grad=True)

    def forward(self, ids):
        return self.head(self.table(ids[:, 0]) * self.table(ids[:, 1]))[:, 0] + self.offsets[ids[:, 0] - 40]


@pytest.mark.parametrize("way", ["eager", "compiled", "optimizer", "step"])
def test_lazy_adam_moves_only_the_rows_that_were_looked_up(way):
    batches, method = RNG.integers(9, size=(5, 3, 2)), optim.Adam(0.1, weight_decay=DECAY, lazy=True)
    f = lambda model, ids: ((model(ids) - 1) ** 2).mean()
    reference = Factors()
    point = reference.state_dict()
    m, v = ({name: np.zeros_like(x) for name, x in point.items()} for _ in range(2))
    for t, ids in enumerate(batches, 1):
        reference.load_state_dict(point)
        for name, g in mg.grad(f)(reference, ids).state_dict().items():
            rows = {"table.weight": np.unique(ids), "offsets": np.unique(ids[:, 0])}.get(name, ...)
            m[name][rows], v[name][rows] = (
                0.9 * m[name][rows] + 0.1 * g[rows],
                0.999 * v[name][rows] + 0.001 * g[rows] ** 2,
            )
            move = m[name][rows] / (1 - 0.9**t) / (np.sqrt(v[name][rows] / (1 - 0.999**t)) + 1e-8)
            point[name][rows] -= 0.1 * (move + DECAY * (g.ndim > 1) * point[name][rows])

    model = Factors()
    if way in ("eager", "compiled"):
        problem = optim.FiniteSum(f, batches.reshape(-1, 2))
        model = optim.minimize(
            problem, model, method, epochs=1, batch_size=3, sampling="order", jit=way == "compiled"
        ).x
    else:
        opt = optim.Optimizer(model, method)
        step = lambda ids: take_steps(model, opt, 1, lambda model: f(model, ids))
        list(map(mg.jit(step) if way == "step" else step, batches))
    mg.tree_map(lambda a, b: assert_allclose(a, b, rtol=1e-9), model.state_dict(), point)


def test_the_rows_of_a_traced_lookup_are_found_without_the_whole_gradient():
    from minigrad.gradients import nonzero_rows

    gradient = mg.grad(lambda table, ids: (table[ids] ** 2).sum() + table[ids[:1] + 1].sum())
    table, ids = RNG.normal(size=(50, 2)), np.array([7, 3, 7, -1])
    rows, values = mg.jit(lambda table, ids: nonzero_rows(gradient(table, ids)))(table, ids)
    assert sorted(rows) == [3, 7, 7, 8, 49]
    assert_allclose(values, gradient(table, ids)[rows])


def test_the_new_schedules_follow_their_formulas_and_pickle():
    k = np.arange(12)
    rising, falling = 0.04 + 0.96 * np.sin(np.pi * k / 4) ** 2, np.cos(np.pi * np.minimum(k - 2, 7) / 14) ** 2
    for schedule, values in [
        (schedules.linear(1.0, 10, 0.5), np.interp(k, [0, 10], [1, 0.5])),
        (schedules.step(2.0, 5, 0.5), [2] * 5 + [1] * 5 + [0.5] * 2),
        (schedules.one_cycle(1.0, 10), np.where(k < 2, rising, 4e-6 + (1 - 4e-6) * falling)),
    ]:
        assert_allclose(schedule(k), values)
        assert_allclose([pickle.loads(pickle.dumps(schedule))(int(i)) for i in k], values)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: optim.SGD(0.1, nesterov=True), "momentum"),
        (lambda: optim.SGD(0.1, weight_decay=-1), "weight_decay"),
        (lambda: optim.Lion(betas=0.9), "pair"),
        (lambda: optim.SOAP(every=0), "every"),
        (lambda: optim.Adam(lazy="no"), "True or False"),
        (lambda: optim.minimize(mg.sum, W0, optim.Muon(), bounds=(0, 1)), "cannot honour"),
        (lambda: optim.Optimizer(make_layer(), optim.Adam()).average(), "keeps no average"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize("method", [optim.Averaged(optim.Adam(0.1), decay=0.9), optim.ScheduleFree(0.1)], ids=repr)
def test_the_average_of_an_optimizer_gets_statistics_of_its_own(method):
    model = models.Sequential(make_layer(), models.BatchNorm(4, dtype=float))
    opt = optim.Optimizer(model, method)
    take_steps(model, opt, 3)
    before, average = model.state_dict(), opt.average(X)
    hidden = average[0].predict(X)
    assert_allclose(
        [average[1].mean.value.numpy(), average[1].var.value.numpy()], [hidden.mean(0), hidden.var(0, ddof=1)]
    )
    mg.tree_map(assert_array_equal, model.state_dict(), before)
