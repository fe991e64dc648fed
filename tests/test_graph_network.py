"""The example's graph network trains as one in dense NumPy does, whose gradient is derived on paper."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.special import softmax


def test_training_matches_a_dense_reference():
    example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/graph_network.py")))
    rng, known = np.random.default_rng(0), 12
    adjacency, X, labels = example.communities(60, rng)
    looped = adjacency.toarray() + np.eye(60)
    A = looped / np.sqrt(np.outer(looped.sum(0), looped.sum(0)))
    found = first, second = example.initial_weights(rng)
    for _ in range(20):
        found = example.step(found, example.normalized(adjacency), X, labels[:known])
        hidden = np.maximum(A @ X @ first, 0)
        errors = (softmax(A @ hidden @ second, 1) - np.eye(3)[labels])[:known] / known
        pooled = A[:known].T @ errors
        first, second = first - 0.5 * (A @ X).T @ (pooled @ second.T * (hidden > 0)), second - 0.5 * hidden.T @ pooled
    for a, b in zip(found, [first, second]):
        np.testing.assert_allclose(a, b, atol=1e-12)
