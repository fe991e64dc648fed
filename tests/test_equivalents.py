"""The rows of the page of equivalents, each against its peer. nn/test_pytorch.py has those of the layers."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_approximation, kernel_ridge, linear_model, neural_network, pipeline

import minigrad as mg
import models
import optim
from models import kernels

RNG = np.random.default_rng(0)
N = 80
X, LOGITS, LABELS = RNG.normal(size=(N, 3)), RNG.normal(size=(2, 5, 3)), RNG.integers(3, size=(2, 5))
Y = X @ [1.0, -0.5, 0.0] + 0.3 * RNG.normal(size=N)
COUNTS, TIGHT = RNG.poisson(np.exp(Y / 2)), {"tol": 1e-12, "max_iter": 10_000}
SMOOTH = kernels.Gaussian((2 * 0.3) ** -0.5)


@pytest.mark.parametrize(
    "theirs, ours, y",
    [
        (linear_model.LinearRegression(), models.LinearRegression(), Y),
        (linear_model.Ridge(2.0), models.LinearRegression(l2=2.0 / N), Y),
        (linear_model.Lasso(0.1, **TIGHT), models.LinearRegression(l1=0.1), Y),
        (linear_model.ElasticNet(0.2, l1_ratio=0.3, **TIGHT), models.LinearRegression(l1=0.06, l2=0.14), Y),
        (linear_model.LogisticRegression(**TIGHT), models.LogisticRegression(), Y > 0),
        (linear_model.LogisticRegression(C=0.1, **TIGHT), models.LogisticRegression(l2=10 / N), COUNTS.clip(0, 2)),
        (
            linear_model.LogisticRegression(solver="saga", **TIGHT),
            models.LogisticRegression(solver=optim.SAGA(), epochs=300),
            Y > 0,
        ),
        (linear_model.PoissonRegressor(alpha=0.1, **TIGHT), models.GLM("poisson", l2=0.1), COUNTS),
        (linear_model.GammaRegressor(alpha=0.1, **TIGHT), models.GLM("gamma", l2=0.1), np.exp(Y)),
        (
            kernel_ridge.KernelRidge(0.5, kernel="rbf", gamma=0.3),
            models.KernelRegressor(SMOOTH, l2=0.5 / N, fit_intercept=False),
            Y,
        ),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_estimator_gives_what_scikit_learn_does(theirs, ours, y):
    answer = lambda model: getattr(model.fit(X, y), "predict_proba", model.predict)(X)
    assert_allclose(answer(ours), answer(theirs), atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "theirs, ours",
    [
        (linear_model.LassoCV(), models.LinearRegression(l1="cv")),
        (linear_model.RidgeCV(cv=5), models.LinearRegression(l2="cv")),
        (linear_model.HuberRegressor(), models.GLM("huber")),
        (neural_network.MLPRegressor(hidden_layer_sizes=(9,), max_iter=999, random_state=0), models.MLPRegressor((9,))),
        (
            pipeline.make_pipeline(kernel_approximation.Nystroem(gamma=0.3, n_components=N), linear_model.Ridge(0.1)),
            models.KernelRegressor(SMOOTH, l2=0.1 / N, solver="nystrom"),
        ),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_estimator_with_choices_of_its_own_fits_as_well(theirs, ours):
    assert ours.fit(X, Y).score(X, Y) == pytest.approx(theirs.fit(X, Y).score(X, Y), abs=0.05)


def test_the_rows_on_pytorchs_functions():
    torch = pytest.importorskip("torch")
    F, z, y, weights = torch.nn.functional, torch.tensor(LOGITS), torch.tensor(LABELS), np.array([1.0, 2.0, 0.5])
    cross_entropy, window = partial(optim.losses.cross_entropy, LOGITS, LABELS), RNG.normal(size=(2, 2, 1, 4))
    options = {"weight": torch.tensor(weights), "ignore_index": 1, "label_smoothing": 0.2}
    for theirs, ours in [
        (F.cross_entropy(z.mT, y), cross_entropy(reduce=None).mean()),
        (F.cross_entropy(z[:1].mT, y[:1], **options), cross_entropy(0.2, weights, 1, "mean")[0]),
        (F.mse_loss(z, z**2), 2 * optim.losses.squared(LOGITS, LOGITS**2).sum() / LOGITS.size),
        (F.gelu(z, approximate="tanh"), mg.gelu(LOGITS)),
        (F.silu(z), mg.silu(LOGITS)),
        (F.one_hot(y, 3), mg.one_hot(LABELS, 3)),
        (F.max_pool2d(z[:, None], 2).movedim(1, -1), mg.max_pool(LOGITS[..., None], (2, 2))),
        (
            F.conv2d(z[:, None], torch.tensor(window).permute(3, 2, 0, 1)).movedim(1, -1),
            mg.conv(LOGITS[..., None], window),
        ),
    ]:
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)

    def gradients(w):
        hidden = w * 3
        hidden[0] = w[1] ** 2
        hidden.retain_grad()
        (hidden * hidden.detach()).sum().backward()
        return np.array([np.asarray(w.grad), np.asarray(hidden.grad)])

    assert_allclose(gradients(mg.Tensor(Y, requires_grad=True)), gradients(torch.tensor(Y, requires_grad=True)))


def test_the_rows_on_pytorchs_layers_with_settings():
    torch = pytest.importorskip("torch")
    nn, x, lengths = torch.nn, torch.tensor(LOGITS), [5, 3]

    def twin(theirs, ours):
        ours.load_state_dict(theirs.double().state_dict(), layout="torch")
        return theirs, ours

    theirs, ours = twin(
        nn.GRU(3, 2, 2, batch_first=True, bidirectional=True), models.GRU(3, 2, 0, float, layers=2, bidirectional=True)
    )
    outputs, last = theirs(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
    for a, b in zip(ours.predict(LOGITS, lengths=lengths), (nn.utils.rnn.pad_packed_sequence(outputs, True)[0], last)):
        assert_allclose(a, b.detach().numpy(), atol=1e-12)

    block = nn.TransformerEncoderLayer(3, 1, 12, dropout=0, norm_first=True, batch_first=True)
    theirs, ours = twin(block, models.TransformerBlock(3, 1, activation="relu", dtype=float))
    mask = np.tri(5, dtype=bool)
    assert_allclose(ours.predict(LOGITS, mask=mask), theirs(x, torch.tensor(~mask)).detach().numpy(), atol=1e-12)

    theirs, ours = twin(nn.BatchNorm1d(3), models.BatchNorm(3, dtype=float))
    assert_allclose(ours(X).numpy(), theirs(torch.tensor(X)).detach().numpy(), atol=1e-12)
    assert_allclose([ours.mean.value.numpy(), ours.var.value.numpy()], [theirs.running_mean, theirs.running_var])


@pytest.mark.parametrize(
    "name, options, method",
    [
        ("AdamW", {"weight_decay": 0.1}, optim.Adam(0.1, weight_decay=0.1)),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, optim.SGD(0.1, 0.9, True, 0.1)),
        ("SGD", {}, optim.Clipped(optim.SGD(0.1), 0.5)),
        ("SGD", {}, optim.SGD(optim.schedules.one_cycle(0.1, 10))),
        ("SparseAdam", {"eps": 1e-12}, optim.Adam(0.1, eps=1e-12, lazy=True)),
        ("Muon", {"weight_decay": 0.1}, optim.Muon(0.1, weight_decay=0.1)),
    ],
)
def test_the_rows_on_pytorchs_optimizers(name, options, method):
    torch = pytest.importorskip("torch")
    theirs, ours = torch.tensor(X[:5].T.copy(), requires_grad=True), mg.Tensor(X[:5].T, requires_grad=True)
    own, opt = getattr(torch.optim, name)([theirs], 0.1, **options), optim.Optimizer([ours], method)
    cycle = callable(method.lr) and torch.optim.lr_scheduler.OneCycleLR(own, 0.1, 10, cycle_momentum=False)
    if name == "Muon":  # PyTorch's matrix is (n_out, n_in)
        opt = optim.Optimizer([ours := mg.Tensor(X[:5], requires_grad=True)], method)
    for k, g in enumerate(np.random.default_rng(0).normal(size=(9, 3, 5))):
        g[k % 3] *= name != "SparseAdam"
        theirs.grad = torch.tensor(g).to_sparse(1) if name == "SparseAdam" else torch.tensor(g)
        ours.grad = g.T if name == "Muon" else g
        if isinstance(method, optim.Clipped):
            torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        own.step()
        opt.step()
        if cycle:
            cycle.step()
    found, atol = (ours.numpy().T, 0.02) if name == "Muon" else (ours.numpy(), 1e-6)  # theirs works in bfloat16
    assert_allclose(found, theirs.detach().numpy(), atol=atol)


def test_the_rows_on_jax():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    x = np.float32(Y[:3])

    def results(np, library, lax, tree_map):
        f, g = lambda x: (np.sin(x) * lax.stop_gradient(x) + x**3).sum(), lambda x: np.tanh(x) * x[0]
        branch = lambda x: lax.cond(x[0] > 0, f, np.sum, x)
        return [
            *[getattr(library, name)(f)(x) for name in ("grad", "hessian", "jit")],
            *[getattr(library, name)(g)(x) for name in ("jacfwd", "jacrev")],
            *library.value_and_grad(library.checkpoint(branch))(x),
            *library.jvp(g, (x,), (x,)),
            *library.vjp(g, x)[1](x),
            library.vmap(g)(np.stack([x, -x])),
            *lax.scan(lambda total, row: (total + row, total * row), x[0], x),
            lax.while_loop(lambda x: (x * x).sum() < 99, lambda x: 2 * x, x),
            tree_map(np.add, {"a": x}, {"a": x})["a"],
        ]

    for ours, theirs in zip(
        results(np, mg, mg, mg.tree_map), results(jax.numpy, jax, jax.lax, jax.tree.map), strict=True
    ):
        assert_allclose(np.asarray(ours), theirs, atol=1e-5)

    f, free = lambda x: ((x - 1) ** 4).sum(), optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1)
    for rule, method in [
        (optax.lion(0.1, weight_decay=0.1), optim.Lion(0.1, weight_decay=0.1)),
        (free, optim.ScheduleFree(0.1, weight_decay=0.1)),
    ]:
        point, state = x, rule.init(x)
        for _ in range(5):
            update, state = rule.update(jax.grad(f)(point), state, point)
            point = optax.apply_updates(point, update)
        point = optax.contrib.schedule_free_eval_params(state, point) if rule is free else point
        assert_allclose(optim.minimize(f, x, method, steps=5).x, point, atol=1e-4)
