"""Solutions for lesson 1."""


def topological_order(graph, output):
    order, seen = [], {output}
    stack = [(output, iter(graph[output]))]  # each node on the current path, with the inputs still to visit
    while stack:
        node, inputs = stack[-1]
        unseen = next((name for name in inputs if name not in seen), None)
        if unseen is None:
            order.append(node)
            stack.pop()
        else:
            seen.add(unseen)
            stack.append((unseen, iter(graph[unseen])))
    return order


def backpropagate(graph, slopes, order):
    gradient = dict.fromkeys(order, 0.0)
    gradient[order[-1]] = 1.0
    for node in reversed(order):  # all of a node's users come before it, so its sum is complete
        for name, slope in zip(graph[node], slopes[node]):
            gradient[name] += gradient[node] * slope
    return gradient


def unbroadcast(gradient, shape):
    added = tuple(range(gradient.ndim - len(shape)))
    stretched = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return gradient.sum(axis=added).sum(axis=stretched, keepdims=True)
