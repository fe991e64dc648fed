"""Exercises for lesson 1: build reverse mode from nothing. Grade with `python -m tutorials.check 01`.

A graph here is a dict from each node's name to the list of its inputs. A leaf has none, and an input may be
repeated. This is y = (x * x) + x:

    {"y": ["square", "x"], "square": ["x", "x"], "x": []}
"""


def topological_order(graph, output):
    """List `output` and the nodes that it depends on, once each, with every node after all of its inputs.

    The graph may be a chain of 5,000 nodes, which is too deep for recursion.
    """
    raise NotImplementedError


def backpropagate(graph, slopes, order):
    """Return a dict with the derivative of the output with respect to each node of `order`.

    `order` is a topological order that ends with the output. `slopes[node][i]` is the partial derivative of `node`
    in its input `graph[node][i]`. There may be 2**60 paths, so you cannot follow them one by one.
    """
    raise NotImplementedError


def unbroadcast(gradient, shape):
    """An array x of this `shape` was broadcast to `gradient.shape`. From the gradient there, return that of x."""
    raise NotImplementedError
