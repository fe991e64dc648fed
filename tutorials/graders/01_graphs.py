"""Grader for lesson 1."""

import copy

import numpy as np

from tutorials.grading import exercise, expect, expect_close
from tutorials.own_work import NUMPY

SMALL = {"y": ["square", "x"], "square": ["x", "x"], "x": []}


def random_graph(rng, size):
    """Nodes n0, n1, ...: each takes the one before it and an earlier one, so the last depends on them all."""
    graph = {"n0": []}
    for i in range(1, size):
        graph[f"n{i}"] = [f"n{j}" for j in rng.permutation([i - 1, rng.integers(i)])]
    return graph


def describe(graph):
    return f"For the graph {graph}" if len(graph) <= 6 else f"For a graph of {len(graph)} nodes"


@exercise(
    hint="A node is ready when its last input is finished, not when you first meet it. Keep a stack of your own.",
    tools=NUMPY,
)
def topological_order(answer):
    rng = np.random.default_rng(0)
    cases = [(SMALL, "y", set(SMALL)), (SMALL, "square", {"square", "x"})]
    for size in (1, 5, 6, 40, 5000):
        graph = random_graph(rng, size)
        shuffled = {name: graph[name] for name in rng.permutation(list(graph)).tolist()}
        cases.append((shuffled, f"n{size - 1}", set(graph)))
    for graph, output, needed in cases:
        order = answer(copy.deepcopy(graph), output)
        case = f"{describe(graph)} with output {output!r}"
        expect(isinstance(order, list | tuple), f"{case}, you return a {type(order).__name__}, not a list.")
        place = {name: i for i, name in enumerate(order)}
        expect(len(place) == len(order), f"{case}, a node is listed twice.")
        expect(needed <= set(place), f"{case}, {sorted(needed - set(place))[:3]} is missing.")
        expect(set(place) <= needed, f"{case}, you list a node that the output does not depend on.")
        for node in order:
            for name in graph[node]:
                expect(place[name] < place[node], f"{case}, {node!r} comes before its input {name!r}.")


@exercise(
    hint="Start from the output, whose derivative in itself you know. What if two nodes use the same input?",
    tools=NUMPY,
)
def backpropagate(answer):
    rng = np.random.default_rng(1)
    cases = [(SMALL, {"y": [1.0, 1.0], "square": [3.0, 3.0], "x": []}, ["x", "square", "y"])]
    for size in (1, 4, 6, 30):
        graph = random_graph(rng, size)
        slopes = {node: rng.uniform(-2, 2, len(inputs)).round(1).tolist() for node, inputs in graph.items()}
        cases.append((graph, slopes, list(graph)))
    ladder = {"n0": []} | {f"n{i}": [f"n{i - 1}"] * 2 for i in range(1, 61)}
    cases.append((ladder, {node: [0.4, 0.7][: len(inputs)] for node, inputs in ladder.items()}, list(ladder)))

    for graph, slopes, order in cases:
        wanted = _sums_over_paths(graph, slopes, order)
        got = answer(*copy.deepcopy((graph, slopes, order)))
        case = describe(graph) + (f" with slopes {slopes}" if len(graph) <= 6 else "")
        expect(isinstance(got, dict), f"You return a {type(got).__name__}, not a dict.")
        for node, derivative in reversed(list(zip(order, wanted))):
            expect(node in got, f"{case}, there is no entry for {node!r}.")
            expect_close(got[node], derivative, f"{case}, the derivative in {node!r}")


def _sums_over_paths(graph, slopes, order):
    """With A the matrix of slopes, the sum over all paths is I + A + A² + ... = (I - A)⁻¹."""
    A = np.zeros((len(order), len(order)))
    for node in order:
        for name, slope in zip(graph[node], slopes[node]):
            A[order.index(node), order.index(name)] += slope
    return np.linalg.inv(np.eye(len(order)) - A)[-1]


@exercise(
    hint="Each copy of an entry is one more use of it. Broadcasting makes copies in two different ways.", tools=NUMPY
)
def unbroadcast(answer):
    rng = np.random.default_rng(2)
    cases = [((3,), (2, 3)), ((2, 1), (2, 3)), ((3, 3), (3, 3)), ((), (4,)), ((3,), (3, 3)), ((1, 3, 1), (2, 4, 3, 5))]
    for shape, wide in cases:
        gradient = rng.integers(1, 10, wide).astype(float)
        source = np.broadcast_to(np.arange(int(np.prod(shape))).reshape(shape), wide)
        wanted = np.bincount(source.ravel(), gradient.ravel()).reshape(shape)
        expect_close(answer(gradient, shape), wanted, f"The gradient of a {shape} array that was broadcast to {wide}")
