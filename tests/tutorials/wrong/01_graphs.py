"""Typical wrong answers for lesson 1."""


def topological_order(graph, output):
    # Breadth first: a node can be reached by a short path before a longer one.
    order = [output]
    for node in order:
        order += [name for name in dict.fromkeys(graph[node]) if name not in order]
    return order[::-1]


def backpropagate(graph, slopes, order):
    # Overwrites where it should add.
    gradient = {order[-1]: 1.0}
    for node in reversed(order):
        for name, slope in zip(graph[node], slopes[node]):
            gradient[name] = gradient[node] * slope
    return gradient


def unbroadcast(gradient, shape):
    # Forgets the axes of length 1.
    return gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
