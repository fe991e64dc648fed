"""The arguments of `minimize`, its result, its refusals, and cases that trip solvers up."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

import minigrad as mg
import models
import optim
from optim import losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3))
Y = X @ [1.0, -2.0, 0.0] + rng.normal(size=30)
W0 = np.zeros(3)
PROBLEM = optim.LinearSum(losses.squared, X, Y)
LASSO = optim.LinearSum(losses.squared, X, Y, penalty=optim.L1(0.1))
STREAM = optim.Stream(lambda x, z: (x - z) ** 2 / 2, lambda rng, n: (2 + rng.normal(size=n),))
SOLVERS = [None, optim.GD(), optim.Nesterov(), optim.LBFGS(), optim.Newton(), optim.SVRG(), optim.SAG(), optim.SAGA()]


def bowl(x):
    return (x * x).sum() / 2


def classifier(X, y):
    return optim.FiniteSum(lambda model, X, y: losses.cross_entropy(model(X), y), X, y)


@pytest.mark.parametrize("method", SOLVERS, ids=repr)
class TestHardCases:
    def test_large_weights(self, method):
        problem = optim.LinearSum(losses.logistic, [[1], [1]], [1, 0], weights=[200, 100])
        assert minimize(problem, [0], method).x == pytest.approx([np.log(2)], abs=1e-6)

    @pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
    def test_intercept_far_from_zero(self, method, convert):
        problem = optim.LinearSum(losses.squared, convert([[0], [0], [1], [2]]), [100, 100, 102, 104], intercept=True)
        result = minimize(problem, ([0], 0), method, jit=method in SOLVERS[5:])
        assert np.append(*result.x) == pytest.approx([2, 100], abs=1e-6)

    def test_data_term_may_rise(self, method):
        problem = optim.LinearSum(losses.squared, [[1], [2]], [2, 4], penalty=optim.L2(2.5))
        assert minimize(problem, [2], method).x == pytest.approx([1], abs=1e-7)


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_saga_does_not_mistake_empty_rows_for_convergence(convert):
    problem = optim.LinearSum(losses.squared, convert([[0], [0], [0], [2]]), [0, 0, 0, 4], penalty=optim.L1(0.5))
    for seed in range(100):
        assert minimize(problem, [0], optim.SAGA(), seed=seed, tol=1e-4, jit=True).x == pytest.approx([1.5], abs=2e-4)


def test_badly_scaled_columns_are_solved_by_default():
    scales = np.array([1e-4, 1, 1e4])
    result = minimize(optim.LinearSum(losses.squared, X * scales, Y), W0)
    np.testing.assert_allclose(result.x * scales, np.linalg.lstsq(X, Y)[0], rtol=1e-6)


@pytest.mark.parametrize("method", [None, optim.LBFGS(), optim.GD(), optim.SAGA()], ids=repr)
def test_small_units_are_not_mistaken_for_convergence(method):
    result = minimize(optim.LinearSum(losses.squared, X * 1e-6, Y * 1e-6), W0, method)
    np.testing.assert_allclose(result.x, np.linalg.lstsq(X, Y)[0], atol=1e-6)


def test_large_units_are_not_mistaken_for_failure():
    result = minimize(optim.LinearSum(losses.squared, X * 1e3, Y * 1e7), W0)
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, 1e4 * np.linalg.lstsq(X, Y)[0])


@pytest.mark.parametrize("method", SOLVERS[:5], ids=repr)
def test_start_at_an_exact_fit_returns_at_once(method):
    y = X @ [0.1, 0.2, 0.3]
    assert minimize(optim.LinearSum(losses.squared, X, y), np.linalg.lstsq(X, y)[0], method).steps == 0


@pytest.mark.parametrize("method", [optim.LBFGS(), optim.GD()], ids=repr)
def test_unbounded_objective_is_named(method):
    with pytest.warns(optim.ConvergenceWarning, match="unbounded below"):
        minimize(lambda x: -x, 0.0, method)


def test_step_far_too_large_is_named_even_if_gradients_are_bounded():
    with pytest.warns(optim.ConvergenceWarning, match="step size"):
        minimize(optim.LinearSum(losses.logistic, X, Y > 0), W0, optim.SGD(1e4), epochs=3)


def test_long_search_goes_over_to_compiled_passes(tmp_path):
    valley = lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
    run = lambda steps, **options: minimize(valley, [-1.2, 1], optim.GD(), steps=steps, tol=0, **options)
    assert run(100, checkpoint=tmp_path / "run").backend == "numpy"
    resumed, whole = run(2000, checkpoint=tmp_path / "run"), run(2000)
    assert whole.backend == "numba" and np.array_equal(resumed.x, whole.x)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("steps", [4, 5000])
def test_divergence_names_the_step(steps, jit):
    with pytest.warns(optim.ConvergenceWarning, match=r"Diverged.*step size \(lr=50\)"):
        result = minimize(PROBLEM, W0, optim.SGD(50.0), steps=steps, jit=jit)
    assert (result.status, result.success) == ("diverged", False)
    assert np.isfinite(result.value) and result.value == pytest.approx(PROBLEM(result.x))
    assert np.isfinite(result.history["value"]).all()


def test_iterates_that_swing_around_a_good_average_have_not_diverged():
    curvatures = 1 / np.arange(1, 26) ** 3
    loss = lambda x, noise: (curvatures * x * x / 2 - noise * x).sum(axis=1)
    stream = optim.Stream(loss, lambda rng, n: (100 * np.sqrt(curvatures) * rng.normal(size=(n, 25)),))
    result = minimize(stream, np.zeros(25), optim.AveragedAccelerated(1.0), steps=10_000)
    assert result.success and result.value > optim.run.status.BLOWN_UP
    assert curvatures @ result.x**2 < 8 * 100**2 * 25 / 10_000  # the bound 8τ²d/n


def test_unmet_tolerance_warns():
    with pytest.warns(optim.ConvergenceWarning, match="did not converge"):
        result = minimize(PROBLEM, W0, optim.SGD(0.1), epochs=2, tol=1e-9)
    assert (result.status, result.success, result.steps, result.epochs) == ("budget", False, 60, 2)


@pytest.mark.parametrize("method", [optim.GD(), optim.Nesterov()], ids=repr)
def test_backtracking_finds_the_step_at_any_scale(method):
    for scale in (1e-6, 1e6):
        result = minimize(lambda x, scale=scale: scale * (x - mg.log(x)).sum(), [30.0, 0.1], method, tol=1e-7 * scale)
        np.testing.assert_allclose(result.x, 1, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.SGD(-0.1), "step size lr must be positive"),
        (lambda: optim.Adam(np.nan), "step size lr"),
        (lambda: optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: optim.Averaged(optim.LBFGS()), "first-order"),
        (lambda: optim.Richardson(optim.SAGA()), "no bias"),
        (lambda: minimize(PROBLEM, W0, optim.SGD(lambda k: 0.1 - k / 50), steps=9), "at step 6"),
        (lambda: minimize(PROBLEM, W0, optim.Adam), r"Adam\(\)"),
        (lambda: minimize(PROBLEM, W0, "adam"), "method must be"),
        (lambda: minimize(PROBLEM, W0 * np.nan), "x0 contains NaN"),
        (lambda: minimize(PROBLEM, W0, steps=1, epochs=1), "not both"),
        (lambda: minimize(PROBLEM, W0, steps=-1), "steps"),
        (lambda: minimize(PROBLEM, W0, batch_size=0), "batch_size"),
        (lambda: minimize(PROBLEM, W0, sampling="random"), "sampling must be"),
        (lambda: minimize(PROBLEM, W0, patience=3), "give validation"),
        (lambda: minimize(PROBLEM, W0, monitor={"value": bowl}), "already uses"),
        (lambda: minimize(PROBLEM, W0, optim.LBFGS(), batch_size=4), "no batch_size"),
        (lambda: minimize(PROBLEM, W0, optim.SAG(), sampling="shuffle"), "with replacement"),
        (lambda: minimize(PROBLEM, W0, optim.AveragedAccelerated()), "additive noise"),
        (lambda: minimize(PROBLEM, W0, optim.Richardson(optim.SGD(lambda k: 0.1))), "constant step"),
        (lambda: minimize(LASSO, W0, optim.LBFGS()), "cannot honour"),
        (lambda: minimize(LASSO, W0, optim.Adam()), "cannot honour"),
        (lambda: minimize(LASSO, W0, optim.SGD(0.1, momentum=0.9)), "cannot honour"),
        (lambda: minimize(bowl, W0, optim.SAGA()), "needs a FiniteSum"),
        (lambda: minimize(lambda x: x, W0), "must return a scalar"),
        (lambda: minimize(lambda x: x.sum(), W0, optim.SGD()), "give the method an lr"),
        (lambda: minimize(optim.Noisy(bowl, 1), W0, optim.Newton()), "exact values"),
        (lambda: minimize(STREAM, 0.0), "give a budget"),
        (lambda: minimize(STREAM, 0.0, epochs=1), "no epochs"),
        (lambda: minimize(STREAM, 0.0, steps=1, tol=1e-3), "stream does not have"),
        (lambda: minimize(STREAM, 0.0, optim.GD(0.1), steps=1), "no end"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_table_that_would_not_fit_is_refused_and_svrg_named():
    problem = optim.FiniteSum(lambda w, a: a * w.sum(), np.ones(10**6))
    with pytest.raises(ValueError, match="Use SVRG"):
        minimize(problem, np.zeros(10**5), optim.SAGA())


def rows_seen(sampling, steps, batch_size, n=10):
    seen = []

    def loss(x, row):
        seen.append(row)
        return x * row

    options = {"steps": steps, "batch_size": batch_size, "sampling": sampling, "record": 2, "jit": False}
    minimize(optim.FiniteSum(loss, np.arange(n)), 0.0, optim.SGD(1e-9), **options)
    return np.concatenate([rows for rows in seen if len(rows) == batch_size])


def test_sampling():
    assert rows_seen("order", 10, 3).tolist() == list(range(10)) * 3
    epochs = rows_seen("shuffle", 10, 3).reshape(3, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len({tuple(epoch) for epoch in epochs}) == 3
    counts = np.bincount(rows_seen("replace", 50, 1000))
    assert counts.std() > 0 and np.abs(counts - 5000).max() < 4 * np.sqrt(5000)


@pytest.mark.parametrize("sampling", ["replace", "shuffle", "order"])
def test_cuts_across_blocks_change_nothing(sampling):
    method = optim.Averaged(optim.SGD(optim.schedules.power(0.1, 0.6)))
    options = {"steps": 30_000, "batch_size": 3, "sampling": sampling}
    whole, cut = (minimize(PROBLEM, W0, method, record=record, **options) for record in (2, 37))
    np.testing.assert_array_equal(whole.x, cut.x)


def test_history():
    result = minimize(PROBLEM, W0, optim.Averaged(optim.SVRG(0.01)), epochs=2, record=[45, 3], monitor={"norm": bowl})
    history = result.history
    assert history["step"].tolist() == [0, 3, 45]
    assert history["passes"] == pytest.approx([0, 1.2, 5])  # two gradients a row, and the anchors
    assert history["value"] == pytest.approx([PROBLEM(x) for x in history["x"]])
    assert history["norm"] == pytest.approx([bowl(x) for x in history["x"]])
    assert (np.diff(history["time"]) > 0).all()
    assert not np.array_equal(result.last, result.x)
    assert minimize(PROBLEM, W0, optim.SGD(), steps=40, record=5).history["step"].tolist() == [0, 10, 20, 30, 40]
    assert "x" not in minimize(bowl, np.ones(500)).history


def test_history_of_an_open_ended_run_stays_within_its_size():
    result = minimize(lambda x: (np.arange(1, 30) * x * x).sum(), np.ones(29), optim.GD(), record=10)
    steps = result.history["step"]
    assert result.steps > 50 and 5 <= len(steps) <= 10 and (steps[0], steps[-1]) == (0, result.steps)


def test_callback_sees_each_record_and_may_stop():
    seen = []

    def callback(result):
        seen.append(result.steps)
        assert result.value == result.history["value"][-1] == pytest.approx(PROBLEM(result.x))
        return result.steps >= 20

    result = minimize(PROBLEM, W0, optim.SGD(0.01), steps=100, record=11, callback=callback)
    assert (seen, result.status, result.steps, result.success) == ([0, 10, 20], "stopped", 20, True)


def test_patience_returns_the_best_point():
    halfway = optim.LinearSum(losses.squared, X, Y / 2)
    result = minimize(PROBLEM, W0, optim.SGD(0.005), epochs=100, validation=halfway, patience=3)
    scores = result.history["validation"]
    assert result.status == "stopped" and 0 < scores.argmin() == len(scores) - 4
    assert halfway(result.x) == pytest.approx(scores.min()) and result.value == pytest.approx(PROBLEM(result.x))


def test_progress_bar_only_on_request(capsys):
    minimize(PROBLEM, W0, optim.SGD(), steps=5)
    assert capsys.readouterr().err == ""
    minimize(PROBLEM, W0, optim.SGD(), steps=5, progress=True)
    assert "100%" in capsys.readouterr().err


def test_result_reads_well_and_pickles_without_the_data():
    result = minimize(PROBLEM, W0)
    assert "converged" in repr(result) and len(repr(result).splitlines()) < 10
    copy = pickle.loads(pickle.dumps(result))
    assert copy.problem is None and result.problem is PROBLEM and np.array_equal(copy.x, result.x)


def test_auto_runs_eagerly_what_is_tiny_or_cannot_be_traced():
    noise = np.random.default_rng(0)
    branching = lambda x: x * x if x > 0 else 2 * x * x
    random = lambda x: (x - noise.normal()) ** 2
    assert minimize(bowl, W0, optim.SGD(0.1), steps=20).backend == "numpy"
    assert minimize(bowl, W0, optim.SGD(0.1), steps=2000).backend == "numba"
    for f in (branching, random):
        assert minimize(f, 1.0, optim.SGD(0.1), steps=2000).backend == "numpy"
        with pytest.raises(mg.TraceError, match="cannot be compiled"):
            minimize(f, 1.0, optim.SGD(0.1), steps=2, jit=True)


def test_digits_network_trains_compiled():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = order[:1350], order[1350:]
    model = models.MLP([64, 64, 10], seed=0)
    before = model.predict(images / 16)
    result = minimize(classifier(images[train] / 16, labels[train]), model, optim.Adam(3e-3), epochs=30)
    assert result.backend == "numba"
    assert np.mean(result.x.predict(images[test] / 16).argmax(axis=1) == labels[test]) >= 0.96
    np.testing.assert_array_equal(model.predict(images / 16), before)
    assert all(p.requires_grad for p in result.x.parameters())


@pytest.mark.parametrize("method", [optim.SVRG(0.3), optim.SAGA(0.3)], ids=repr)
def test_variance_reduction_trains_a_network(method):
    labels = (X[:, 0] * X[:, 1] > 0).astype(int)
    result = minimize(classifier(X, labels), models.MLP([3, 16, 2], "tanh", seed=0), method, epochs=400, batch_size=5)
    assert result.value < 0.02


def test_weight_decay_skips_biases_and_frozen_layers():
    model = models.Sequential(models.Linear(3, 2, seed=0), models.Linear(2, 1, seed=1))
    frozen, _, weight, bias = model.parameters()
    frozen.requires_grad = False
    model = mg.tree_map(lambda p: mg.Tensor(p.numpy() + 1, requires_grad=True), model)
    flat_loss = optim.FiniteSum(lambda model, X: 0 * model(X)[:, 0], X)
    trained = minimize(flat_loss, model, optim.Adam(0.5, weight_decay=1), steps=1).x
    assert len(trained.parameters()) == 3
    np.testing.assert_allclose(trained.parameters()[1].numpy(), (weight.numpy() + 1) / 2)
    np.testing.assert_allclose(trained.parameters()[2].numpy(), bias.numpy() + 1)


@pytest.mark.parametrize("jit", [False, True])
def test_noise_has_the_deviation_asked_for(jit):
    problem = optim.Noisy(lambda x: 0 * x.sum(), lambda k: 3.0 if k == 1 else 0.0)
    result = minimize(problem, np.zeros(20_000), optim.SGD(1.0), steps=3, batch_size=4, jit=jit)
    assert result.x.std() == pytest.approx(1.5, rel=0.02)


def test_stream_by_default_reaches_the_population_optimum():
    result = minimize(STREAM, 0.0, steps=100_000, record=3)
    assert result.x == pytest.approx(2, abs=0.02)
    assert result.value == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("jit", [False, True])
def test_chunks_of_any_length_give_the_same_batches(jit):
    def chunks():
        buffer_X, buffer_y = np.empty_like(X), np.empty_like(Y)  # refilled, as a reader may do
        for start, stop in zip([0, 1, 1, 3, 17], [1, 1, 3, 17, 30]):
            buffer_X[: stop - start], buffer_y[: stop - start] = X[start:stop], Y[start:stop]
            yield buffer_X[: stop - start], buffer_y[: stop - start]

    stream = optim.Stream(lambda w, X, y: losses.squared(X @ w, y), chunks())
    result = minimize(stream, W0, optim.SGD(0.1), batch_size=4, jit=jit)
    w = W0
    for A, y in zip(np.split(X, range(4, 30, 4)), np.split(Y, range(4, 30, 4))):  # the last batch has two rows
        w = w - 0.1 * A.T @ (A @ w - y) / len(y)
    np.testing.assert_allclose(result.x, w)
    assert result.steps == 8 and result.success
    with pytest.raises(ValueError, match="read only once"):
        minimize(stream, W0, optim.SGD(0.1))


@pytest.mark.parametrize(
    ("second", "message"),
    [((np.array([np.nan]),), "NaN"), ((np.ones((1, 2)),), "changed shape"), ((np.array([0.5]),), "floats")],
)
def test_stream_that_goes_bad_is_named(second, message):
    with pytest.raises(ValueError, match=message):
        minimize(optim.Stream(STREAM.loss, [(np.array([1, 2]),), second]), 0.0, optim.SGD(0.1))


def test_root_of_a_field_that_is_no_gradient():
    A, root = np.array([[1.0, 2.0], [-2.0, 1.0]]), np.array([3.0, -1.0])
    sample = lambda rng, n: (rng.normal(size=(n, 2)),)
    result = optim.find_root(lambda x, noise: A @ (x - root) + noise, np.zeros(2), sample, steps=50_000)
    np.testing.assert_allclose(result.x, root, atol=0.02)


def test_optimizer_state_can_be_saved_and_assigned(tmp_path):
    def train(w, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            losses.squared(X @ w, Y).mean().backward()
            optimizer.step()

    w = mg.Tensor(W0, requires_grad=True)
    optimizer = optim.Optimizer([w], optim.Adam(optim.schedules.cosine(0.1, 10)))
    train(w, optimizer, 3)
    mg.save(tmp_path / "state.npz", optimizer.state)
    twin = mg.Tensor(w.numpy(), requires_grad=True)
    resumed = optim.Optimizer([twin], optimizer.method)
    resumed.state = mg.load(tmp_path / "state.npz")
    train(w, optimizer, 3)
    train(twin, resumed, 3)
    np.testing.assert_array_equal(twin.numpy(), w.numpy())


def test_optimizer_leaves_old_graphs_and_unused_parameters_alone():
    w, unused = mg.Tensor(3.0, requires_grad=True), mg.Tensor(1.0, requires_grad=True)
    optimizer = optim.Optimizer([w, unused, w], optim.SGD(0.5))
    with pytest.raises(RuntimeError, match="backward"):
        optimizer.step()
    loss = w * w
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.backward()
    assert (w.item(), unused.item(), w.grad) == (0, 1, 6)
    for method in (optim.SAGA(0.1), optim.LBFGS()):
        with pytest.raises(TypeError, match="with minimize"):
            optim.Optimizer([w], method)


@pytest.mark.parametrize("pack", [dict, lambda **parts: tuple(parts.values())], ids=["dict", "tuple"])
def test_a_weight_in_two_modules_stays_tied(pack):
    first, second = (models.Linear(1, 1, bias=False, seed=0, dtype=float) for _ in range(2))
    second.weight = first.weight
    both = lambda x: list(x.values()) if isinstance(x, dict) else x
    f = lambda x: sum((layer.weight.sum() - target) ** 2 for layer, target in zip(both(x), [1, 3]))
    a, b = both(minimize(f, pack(first=first, second=second)).x)
    assert a.weight is b.weight and a.weight.item() == pytest.approx(2)
