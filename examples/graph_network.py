"""A graph convolutional network (Kipf and Welling, 2017) labels a large sparse graph from a few labelled nodes.

Each node's own features say little about its community. Two products with the adjacency matrix pool them over its
neighbours. The same network with no edges is the baseline.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse

import minigrad as mg
import optim

CLASSES, FEATURES, HIDDEN = 3, 8, 16


def communities(n, rng):
    """A graph in which most edges join nodes of one class, with noisy features and the classes."""
    labels = np.arange(n) % CLASSES
    first, second = rng.integers(n, size=(2, 12 * n))
    kept = (first != second) & ((labels[first] == labels[second]) | (rng.random(len(first)) < 0.05))
    edges = scipy.sparse.coo_array((np.ones(kept.sum()), (first[kept], second[kept])), (n, n))
    return (
        (edges + edges.T > 0).astype(float),
        np.eye(CLASSES, FEATURES)[labels] + rng.normal(size=(n, FEATURES)),
        labels,
    )


def normalized(adjacency):
    """D^(-1/2) (A + I) D^(-1/2), where D holds the degrees of A + I."""
    looped = adjacency + scipy.sparse.eye_array(adjacency.shape[0])
    scale = scipy.sparse.diags_array(looped.sum(axis=1) ** -0.5)
    return mg.Sparse(scale @ looped @ scale)


def logits(weights, A, X):
    hidden = mg.relu(A @ (X @ weights[0]))
    return A @ (hidden @ weights[1])


def loss(weights, A, X, known_labels):
    """The labelled nodes come first."""
    return optim.losses.cross_entropy(logits(weights, A, X)[: len(known_labels)], known_labels).mean()


def initial_weights(rng):
    return [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in [(FEATURES, HIDDEN), (HIDDEN, CLASSES)]]


@mg.jit
def step(weights, A, X, known_labels, lr=0.5):
    gradient = mg.grad(loss)(weights, A, X, known_labels)
    return mg.tree_map(lambda w, g: w - lr * g, weights, gradient)


def main(out=Path("out"), n=20_000, labelled=60, steps=200):
    rng = np.random.default_rng(0)
    adjacency, X, labels = communities(n, rng)
    graphs = {"with edges": normalized(adjacency), "without": mg.Sparse(scipy.sparse.eye_array(n))}
    figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    accuracy = {}
    for (name, A), ax in zip(graphs.items(), axes):
        weights = initial_weights(rng)
        for _ in range(steps):
            weights = step(weights, A, X, labels[:labelled])
        scores = logits(weights, A, X).numpy()
        accuracy[name] = np.mean(scores.argmax(axis=1)[labelled:] == labels[labelled:])
        print(f"{name}: {accuracy[name]:.1%} of {n - labelled} unlabelled nodes are right")
        ax.scatter(*(scores[:, 1:] - scores[:, :1]).T, c=labels, s=2)
        ax.set(title=f"{name}: {accuracy[name]:.1%}", xlabel="log odds of class 1", ylabel="log odds of class 2")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "graph_network.png")
    plt.close(figure)
    return {"accuracy": accuracy["with edges"], "baseline": accuracy["without"]}


if __name__ == "__main__":
    main()
