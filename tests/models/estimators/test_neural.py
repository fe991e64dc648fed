"""The neural estimators, against scikit-learn's and against what their arguments promise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_score
from sklearn.preprocessing import scale

import optim
from models import MLPClassifier, MLPRegressor

X, Y = datasets.make_friedman1(100, noise=1, random_state=0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_scores_on_raw_columns_match_scikit_learns_on_raw_and_scaled_ones(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    ours, peer = MLPClassifier, neural_network.MLPClassifier
    if name == "diabetes":
        ours, peer = MLPRegressor, neural_network.MLPRegressor

    def score(kind, X):
        return cross_val_score(kind(random_state=0), X, y, cv=KFold(3, shuffle=True, random_state=0)).mean()

    best = max(score(peer, X), score(peer, scale(X)))
    standard_error = 0 if name == "diabetes" else np.sqrt(best * (1 - best) / len(y))
    assert score(ours, X) >= best - standard_error


def test_the_default_penalty_follows_the_noise():
    X, y = datasets.load_diabetes(return_X_y=True)
    noisy = MLPRegressor(random_state=0).fit(X[:300], y[:300])
    assert noisy.score(X[300:], y[300:]) > 0.85 * LinearRegression().fit(X[:300], y[:300]).score(X[300:], y[300:])
    t = np.linspace(-3, 3, 200)[:, None]
    assert MLPRegressor(random_state=0).fit(t[::2], np.sin(t[::2, 0])).score(t[1::2], np.sin(t[1::2, 0])) > 0.995


def test_units_and_sparsity_change_nothing():
    fit = lambda X, y: MLPRegressor(8, epochs=20, tol=0, random_state=0).fit(X, y).predict(X)
    expected = fit(X, Y)
    assert_allclose(fit(X * np.logspace(-6, 6, 10) + 1, 1000 * Y + 5), 1000 * expected + 5, rtol=1e-6)
    assert_allclose(fit(sparse.csr_array(X), Y), expected)


def test_without_hidden_layers_it_is_least_squares():
    weights = np.arange(100) % 3
    model = MLPRegressor((), l2=0, solver=optim.LBFGS(), tol=1e-10).fit(X, Y, weights)
    assert_allclose(model.predict(X), LinearRegression().fit(X, Y, weights).predict(X))


def test_class_weights_set_the_probabilities():
    model = MLPClassifier((), l2=0, solver=optim.Newton(), tol=1e-10, class_weight={"a": 3})
    assert_allclose(model.fit([[0], [0]], ["a", "b"]).predict_proba([[0]]), [[0.75, 0.25]])


def test_early_stopping_returns_the_best_network():
    noise = np.random.default_rng(0).normal(size=100)
    result = MLPRegressor(l2=0, early_stopping=True, random_state=0).fit(X, noise).result_
    best = result.history["validation"].argmin()
    assert result.success and len(result.history["step"]) == best + 11
    assert result.value == result.history["value"][best]


def test_early_stopping_refuses_three_rows():
    with pytest.raises(ValueError, match="early_stopping holds out a tenth"):
        MLPRegressor(early_stopping=True).fit(X[:3], Y[:3])


def test_partial_fit_goes_on_from_a_fit():
    model = MLPRegressor(8, epochs=20, tol=0, random_state=0).fit(X, Y)
    before = model.predict(X)
    assert_allclose(model.set_params(solver=optim.SGD(1e-12)).partial_fit(X, Y).predict(X), before)
    score = model.score(X, Y)
    assert model.set_params(solver=optim.SGD(0.02)).partial_fit(X, Y).score(X, Y) > score


@pytest.mark.parametrize("solver", [optim.SVRG(0.05), optim.SAG(0.05), optim.Averaged(optim.RMSProp(0.01))], ids=str)
def test_any_method_trains_it_repeatably(solver):
    model = MLPClassifier(8, solver=solver, batch_size=10, epochs=10, tol=0, random_state=0)
    labels = X[:, 0] > 0.5
    first = model.fit(X, labels).decision_function(X)
    assert model.score(X, labels) > 0.7
    assert_array_equal(model.fit(X, labels).decision_function(X), first)


def test_a_huge_sparse_table_is_refused():
    with pytest.raises(ValueError, match="too large to expand"):
        MLPRegressor().fit(sparse.eye_array(20_000, format="csr"), np.arange(20_000))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "rule, noise",
    [(lambda X: X[:, :6].sum(axis=1), 0.7), (lambda X: X[:, 0], 1.0), (lambda X: X[:, 0] * X[:, 1], 0.0)],
    ids=["noisy", "very noisy", "clean and curved"],
)
def test_the_held_out_log_loss_is_no_worse_than_scikit_learns(rule, noise):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (3000, 13))
    y = rule(X) + noise * rng.logistic(size=3000) > 0
    ours, peers = (
        log_loss(y[250:], kind(random_state=0).fit(X[:250], y[:250]).predict_proba(X[250:]))
        for kind in (MLPClassifier, neural_network.MLPClassifier)
    )
    assert ours <= peers


def test_early_stopping_trains_on_a_class_of_one_row():
    labels = np.repeat([0, 1, 2], [25, 1, 24])  # in the order of the labels, row 25 is the one to be held out
    rows = 5 * np.eye(3)[labels] + X[:50, :3]
    assert_array_equal(MLPClassifier(early_stopping=True, random_state=0).fit(rows, labels).predict(rows), labels)


@pytest.mark.parametrize("kind, y", [(MLPRegressor, Y), (MLPClassifier, Y > 14)])
def test_partial_fit_keeps_the_objective_of_a_fit(kind, y):
    model = kind(8, epochs=20, tol=0, random_state=0).fit(X, y)
    value = model.result_.value
    model.set_params(solver=optim.SGD(1e-12))
    for _ in range(2):
        assert model.partial_fit(X, y).result_.value == pytest.approx(value)


def test_weights_count_as_rows_in_the_choice_of_the_penalty():
    labels, counts = X[:, 0] + np.random.default_rng(0).normal(size=100) > 0.5, 1 + np.arange(100) % 3
    model = MLPClassifier(8, epochs=100, tol=0, random_state=0)
    repeated = model.fit(X.repeat(counts, axis=0), labels.repeat(counts)).predict_proba(X)
    assert_allclose(model.fit(X, labels, counts).predict_proba(X), repeated, atol=1e-6)


def test_partial_fit_goes_on_from_parameters_that_were_assigned_or_frozen():
    model = MLPRegressor(4, random_state=0).partial_fit(X, Y)
    model.result_.x.layers[1].bias = np.array([50.0])
    assert model.partial_fit(X, Y).result_.x.layers[1].bias.item() == pytest.approx(50, abs=0.01)
    model.result_.x.layers[0].freeze()
    frozen = model.result_.x.layers[0].weight.numpy().copy()
    model.partial_fit(X, Y).partial_fit(X, Y)
    assert_array_equal(model.result_.x.layers[0].weight.numpy(), frozen)
    assert model.result_.state["k"] == 8
