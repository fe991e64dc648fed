"""What a loss states of itself, what is measured where it states nothing, and soft labels."""

import pickle
from functools import partial, wraps

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, log_softmax, softmax

import minigrad as mg
import optim
from optim import losses, minimize

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
Y = 20 * X @ [1.0, -2.0, 0.5] + rng.normal(size=40)
CLASSES = rng.integers(4, size=40)
P = softmax(rng.normal(size=(40, 4)), axis=1)
BUILT_IN = {
    "squared": (losses.squared, Y, ()),
    "huber": (partial(losses.huber, delta=0.3), Y, ()),
    "logistic": (losses.logistic, CLASSES > 1, ()),
    "cross_entropy": (partial(losses.cross_entropy, smoothing=0.1), CLASSES, (4,)),
    "poisson": (losses.poisson, CLASSES, ()),
}
each = pytest.mark.parametrize("name", BUILT_IN)


@each
def test_measuring_a_loss_finds_what_it_states(name):
    loss, y, outputs = BUILT_IN[name]
    stated = losses.stated(loss)
    measured = optim.LinearSum(lambda z, y: loss(z, y), X, y).loss_shape(np.zeros((3, *outputs)))
    assert measured.curvature == pytest.approx(stated.curvature, rel=0.02)
    assert stated.convex and measured.convex
    assert (measured.strictly_convex, measured.saturates) == (stated.strictly_convex, stated.saturates)


@pytest.mark.parametrize("name", ["squared", "huber", "logistic", "cross_entropy"])
@pytest.mark.parametrize("start", [0.0, 30.0])
def test_a_wrapped_loss_gets_the_step_and_the_method_of_the_bare_one(name, start):
    loss, y, outputs = BUILT_IN[name]
    w, found = np.full((3, *outputs), start), []
    for f in (loss, lambda z, y: loss(z, y)):
        default = minimize(optim.LinearSum(f, X, y, penalty=optim.L1(0.1)), w, steps=0, tol=0).method
        found.append((type(default), minimize(optim.LinearSum(f, X, y), w, optim.SAG(), steps=0).method.lr))
    assert found[1][0] is found[0][0] and found[1][1] == pytest.approx(found[0][1], rel=0.02)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: mg.log1p((z - y) ** 2),
        lambda z, y: mg.abs(z - y),
        lambda z, y: z - y * mg.log(z),
        lambda z, y: (mg.sigmoid(z) - y) ** 2,
    ],
    ids=["Cauchy", "kinked", "half a domain", "squashed"],
)
def test_what_is_not_smooth_and_convex_is_not_measured_to_be(loss):
    measured = optim.LinearSum(loss, X, CLASSES > 1).loss_shape(np.zeros(3))
    assert not measured.strictly_convex and measured.curvature[1] == np.inf


def test_a_loss_of_ones_own_can_state_its_curvature_and_a_wrapper_does_not_inherit_it():
    tenfold = wraps(losses.squared)(lambda z, y: 10 * losses.squared(z, y))
    largest = 10 * np.linalg.eigvalsh(X.T @ X / 40)[-1]
    for loss, kind in [(tenfold, "local"), (losses.Loss(tenfold, curvature=(10, 10)), "exact")]:
        found = optim.theory.constants(optim.LinearSum(loss, X, Y)).L
        assert (found, found.kind) == (pytest.approx(largest), kind)
    with pytest.raises(ValueError, match="least, greatest"):
        losses.Loss(tenfold, curvature=(1, 0))
    assert pickle.loads(pickle.dumps(losses.huber)) is losses.huber


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
class TestSoftLabels:
    def test_logistic(self, wrap):
        z, y = np.array([-800, -3, 0, 0.5, 2, 40, 800.0]), np.array([0.2, 1, 0.5, -1, 0.9, 1, 0.75])
        p = np.maximum(y, 0)
        expected = p * np.logaddexp(0, -z) + (1 - p) * np.logaddexp(0, z)
        np.testing.assert_allclose(wrap(losses.logistic)(z, y), expected, rtol=1e-12)
        np.testing.assert_allclose(wrap(mg.grad(lambda z: losses.logistic(z, y).sum()))(z), expit(z) - p, atol=1e-15)
        assert np.array_equal(wrap(losses.logistic)(np.array([np.inf, -np.inf]), np.array([1.0, 0.0])), [0, 0])

    @pytest.mark.parametrize("smoothing", [0, 0.2, 1])
    @pytest.mark.parametrize("labels", [P, CLASSES, np.eye(4, dtype=int)[CLASSES]], ids=["soft", "hard", "one-hot"])
    def test_cross_entropy(self, labels, smoothing, wrap):
        z, loss = X @ rng.normal(size=(3, 4)), partial(losses.cross_entropy, smoothing=smoothing)
        p = (1 - smoothing) * (labels if labels.ndim == 2 else np.eye(4)[labels]) + smoothing / 4
        np.testing.assert_allclose(wrap(loss)(z, labels), -(p * log_softmax(z, axis=1)).sum(axis=1))
        np.testing.assert_allclose(wrap(mg.grad(lambda z: loss(z, labels).sum()))(z), softmax(z, 1) - p, atol=1e-15)

    def test_a_probability_of_zero_adds_zero(self, wrap):
        f = mg.value_and_grad(lambda z: losses.cross_entropy(z, np.array([[0.25, 0.75, 0]])).sum())
        value, slopes = wrap(f)(np.array([[0, 0, -np.inf]]))
        assert value == pytest.approx(np.log(2)) and slopes == pytest.approx(np.array([[0.25, -0.25, 0]]))

    @pytest.mark.parametrize("labels", [[[2.0, -1.0]], [[0.5, 0.1]], [[np.nan, 1.0]]])
    def test_what_is_no_probability_is_refused(self, labels, wrap):
        with pytest.raises(ValueError, match="are probabilities"):
            wrap(losses.cross_entropy)(np.zeros((1, 2)), np.array(labels))


@pytest.mark.parametrize(("form", "method"), [(np.asarray, None), (scipy.sparse.csr_array, optim.SAGA())])
def test_a_model_is_recovered_from_its_own_probabilities(form, method):
    W = np.array([[1.0, 0, -1], [0.5, -1, 0.5], [0, 0, 0]])
    cases = [(losses.cross_entropy, softmax(X @ W, axis=1), W), (losses.logistic, expit(X @ W[0]), W[0])]
    for loss, y, truth in cases:
        w = minimize(optim.LinearSum(loss, form(X), y), 0 * truth, method).x
        np.testing.assert_allclose(w - w.mean(axis=1, keepdims=True) if w.ndim == 2 else w, truth, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("cross_entropy", [0, 2]),
        ("cross_entropy", [[1, 1], [0, 1]]),
        ("logistic", [[0, 2]] * 2),
        ("poisson", -np.eye(2)),
    ],
)
def test_a_compiled_gradient_checks_the_labels_though_it_needs_no_value(loss, labels):
    slope = mg.jit(mg.grad(lambda z, y: getattr(losses, loss)(z, y).sum()))
    with pytest.raises(ValueError, match="label|target"):
        slope(np.zeros((2, 2)), np.array(labels))


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("ignore", [-100, 1])
def test_cross_entropy_weights_classes_and_ignores_a_label(ignore, wrap):
    z, weights = np.random.default_rng(0).normal(size=(3, 4, 3)), np.array([0.5, 1.0, 3.0])
    y = np.array([[0, 2, 2, ignore], [ignore] * 4, [2, ignore, 0, 0]])
    each, sizes = np.zeros(y.shape), np.zeros(y.shape)
    for at in zip(*np.nonzero(y != ignore)):
        p = 0.9 * np.eye(3)[y[at]] + 0.1 / 3
        each[at], sizes[at] = (weights * p) @ (np.log(np.exp(z[at]).sum()) - z[at]), weights[y[at]]
    z[y == ignore] = np.nan
    for reduce, expected in {None: each, "sum": each.sum(1), "mean": each.sum(1) / sizes.sum(1).clip(1e-9)}.items():
        loss = partial(losses.cross_entropy, smoothing=0.1, class_weight=weights, ignore=ignore, reduce=reduce)
        np.testing.assert_allclose(np.asarray(wrap(loss)(z, y)), expected)
    assert np.isfinite(mg.grad(lambda z: loss(z, y).sum())(z)).all()
    assert losses.stated(loss).curvature == (0, 1.5)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"ignore": 2}, "unknown class"),
        ({"ignore": "pad"}, "unknown class"),
        ({"class_weight": [1.0]}, "each of the 2 classes"),
        ({"class_weight": [1.0, -1.0]}, "non-negative"),
        ({"reduce": "none"}, "reduce must be"),
    ],
)
def test_bad_options_of_cross_entropy_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        losses.cross_entropy([[0.0, 1.0]], [1], **options)


def test_the_absolute_loss_finds_the_median_and_the_hinge_the_widest_margin():
    median = optim.minimize(optim.LinearSum(losses.absolute, np.ones((3, 1)), [1.0, 2.0, 90.0]), [0.0])
    margin = optim.minimize(optim.LinearSum(losses.hinge, [[-2.0], [4.0]], [False, True], penalty=optim.L2(0.1)), [0.0])
    np.testing.assert_allclose([median.x[0], margin.x[0]], [2, 0.5], atol=1e-5)
    with pytest.raises(ValueError, match="labels of the hinge"):
        losses.hinge([1.0], [2])
