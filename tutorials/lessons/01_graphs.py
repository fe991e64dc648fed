# %% [markdown]
# # 1. Tensors and computation graphs
#
# However long a program is, it computes its result by small operations whose derivatives we know. If we write down
# which operation used which values, the chain rule does the rest. This lesson is about that record, the computation
# graph, and about the order in which it has to be read.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

# %% [markdown]
# ## An array that remembers
#
# A `Tensor` holds a NumPy array. If it has `requires_grad=True`, whatever is computed from it also keeps the
# operation that made it and that operation's inputs. Take
#
# $$u = ab, \qquad v = u^2, \qquad y = v + u.$$
#
# In the picture, each node shows its value and, as "grad", the derivative of y with respect to that node.
# Each arrow shows its local slope.

# %%
a = mg.Tensor(2.0, requires_grad=True, name="a")
b = mg.Tensor(3.0, requires_grad=True, name="b")
u = a * b
v = mg.square(u)
y = v + u
u.name, v.name, y.name = "u", "v", "y"

picture = mg.draw(y, grads=True, slopes=True)
picture.write(OUT / "01_graph.png")
picture

# %% [markdown]
# Read the gradients from right to left. The derivative of y in itself is 1. Each arrow has a local slope, such as
# ∂v/∂u = 2u = 12, and hands back the gradient at its head times that slope.
#
# Two arrows leave u. A small change in u reaches y along both, and to first order the two effects add:
# 1·12 through v, plus 1 directly, makes 13. That is the whole algorithm:
#
# > The gradient of a node is the **sum**, over its uses, of the user's gradient times the local slope.
#
# **Proof.** Treat a node u as an input, and move it by ε. Only its users feel that directly, each by its local slope
# times ε, and a user's gradient is by definition the rate at which it moves y. Differentiable functions add such
# effects, up to terms smaller than ε. ∎
#
# `backward` runs the rule, and leaves the results in `.grad` of the leaves, the nodes that have no inputs.

# %%
y.backward()
print(f"dy/da = {a.grad}, dy/db = {b.grad}")
assert a.grad == 13 * 3 and b.grad == 13 * 2

# %% [markdown]
# Now watch it happen. Step forward through the values and then backward through the gradients, and predict each number
# before it appears.

# %%
picture.write(OUT / "01_steps.html")
picture.explore()

# %% [markdown]
# ## The order matters
#
# A node may pass its gradient on only when its own sum is complete, that is, after all of its users. A list in
# which each node comes after its inputs is a **topological order**, and the backward pass reads one from its end.
# Here is the same graph as plain data, read in a good order and in a bad one.

# %%
slopes = {"y": {"v": 1, "u": 1}, "v": {"u": 12}, "u": {"a": 3, "b": 2}}


def sweep(order):
    gradient = {"y": 1, "v": 0, "u": 0, "a": 0, "b": 0}
    for node in order:
        for source, slope in slopes[node].items():
            gradient[source] += gradient[node] * slope
    return gradient["a"]


print("dy/da in the order y, v, u:", sweep("yvu"))
print("dy/da in the order y, u, v:", sweep("yuv"), "(u spoke before it had heard from v)")
assert sweep("yvu") == a.grad and sweep("yuv") != a.grad

# %% [markdown]
# One could do without an order, by sending each contribution on at once, all the way to the leaves. That follows
# every path from the output separately. It gives the right answer, but paths multiply: repeat h ← sin h + cos h
# n times, and a graph of 3n operations has 2ⁿ paths.
#
# Let us count the local slopes that each approach evaluates. `mg.elementwise(value, slope)` declares an operation
# (lesson 2 says more), so we can make a sine and a cosine whose slopes keep a tally.

# %%
tally = []


def counted(slope):
    tally.append(1)
    return slope


sin = mg.elementwise(np.sin, lambda out, x: counted(mg.cos(x)))
cos = mg.elementwise(np.cos, lambda out, x: counted(-mg.sin(x)))


def in_order(start, depth):
    h = x = mg.Tensor(start, requires_grad=True)
    for _ in range(depth):
        h = sin(h) + cos(h)
    h.backward()
    return x.grad


def path_by_path(start, depth):
    values = [start]
    for _ in range(depth):
        values.append(np.sin(values[-1]) + np.cos(values[-1]))

    def send(gradient, level):
        if level == 0:
            return gradient
        h = values[level - 1]
        return send(gradient * counted(np.cos(h)), level - 1) + send(gradient * counted(-np.sin(h)), level - 1)

    return send(1.0, depth)


def cost(differentiate, depth):
    tally.clear()
    differentiate(0.3, depth)
    return len(tally)


depths = np.arange(1, 15)
ordered = np.array([cost(in_order, n) for n in depths])
unordered = np.array([cost(path_by_path, n) for n in depths])
assert np.isclose(in_order(0.3, 8), path_by_path(0.3, 8))
assert np.array_equal(ordered, 2 * depths) and np.array_equal(unordered, 2 ** (depths + 1) - 2)

fig, ax = plt.subplots(figsize=(6.5, 4))
ax.semilogy(depths, unordered, "o", color="C3", label="path by path, counted")
ax.semilogy(depths, 2 ** (depths + 1) - 2, "--", color="C3", label="$2^{n+1} - 2$")
ax.semilogy(depths, ordered, "o", color="C0", label="backward(), counted")
ax.semilogy(depths, 2 * depths, "--", color="C0", label="$2n$")
ax.set(xlabel="depth n", ylabel="slopes of sin and cos evaluated", title="The same derivative, at two prices")
ax.legend()
fig.savefig(OUT / "01_paths.png")

# %% [markdown]
# In topological order, paths that meet are added up before they go on, so each arrow is crossed once.
#
# ## Broadcasting is reuse
#
# Nodes hold whole arrays, which keeps graphs small. When NumPy broadcasts a bias over four rows, it uses each entry
# four times, and the rule for several uses applies: the bias gets the sum of the four rows' gradients. So a
# gradient always has the shape of its node. (Of a gradient too large to print, the picture gives the norm, |grad|.)

# %%
rows = np.arange(12.0).reshape(4, 3)
bias = mg.Tensor(np.zeros(3), requires_grad=True, name="bias")
loss = mg.square(mg.Tensor(rows, name="rows") + bias).sum()

picture = mg.draw(loss, grads=True)
picture.write(OUT / "01_broadcast.png")
picture

# %%
loss.backward()
print("the gradient of the bias:", bias.grad)
assert np.array_equal(bias.grad, (2 * rows).sum(axis=0))

# %% [markdown]
# ## Leaves keep adding
#
# `backward` adds to `.grad` and does not overwrite it. This is the same rule once more: the gradient of a sum of
# losses is the sum of their gradients, so data too large for one graph can go through in pieces. It is also the
# classic bug, because a training loop that forgets to clear `.grad` steps along the sum of all its past gradients.

# %%
whole = bias.grad.copy()
bias.grad = None
for piece in (rows[:2], rows[2:]):
    mg.square(piece + bias).sum().backward()
print("in two pieces:   ", bias.grad)
assert np.array_equal(bias.grad, whole)

loss.backward()
print("without clearing:", bias.grad)
assert np.array_equal(bias.grad, 2 * whole)

# %% [markdown]
# ## The graph is whatever ran
#
# The record is made while Python runs, so loops and branches need no special treatment: each input gets the graph
# of the path that it took. Heron's method for √x loops until it is satisfied, and we can differentiate it all the
# same. `mg.grad(f)` is the function that makes a leaf, calls f and returns the gradient, with no `.grad` to clear.


# %%
def heron(x, tolerance):
    root = (x + 1) / 2
    while abs(root * root - x) > tolerance:
        root = (root + x / root) / 2
    return root


grid = np.linspace(0.05, 6, 300)
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
for tolerance in (0.5, 1e-10):
    values, derivatives = np.transpose([mg.value_and_grad(heron)(x, tolerance) for x in grid])
    left.plot(grid, values, ".", markersize=4, label=f"tolerance {tolerance:g}")
    right.plot(grid, derivatives, ".", markersize=4, label=f"tolerance {tolerance:g}")
assert np.allclose(derivatives, 0.5 / np.sqrt(grid))

left.plot(grid, np.sqrt(grid), "k--", linewidth=1, label=r"$\sqrt{x}$")
right.plot(grid, 0.5 / np.sqrt(grid), "k--", linewidth=1, label=r"$1 / (2\sqrt{x})$")
left.set(xlabel="x", ylabel="heron(x)", title="The program")
right.set(xlabel="x", ylabel="derivative of heron(x)", title="Its derivative")
left.legend()
right.legend()
fig.savefig(OUT / "01_heron.png")

# %% [markdown]
# With a tight tolerance we get the derivative of √x, though nobody supplied it. With a loose one we get the exact
# derivative of a poor approximation, which jumps where the number of rounds changes. Autodiff differentiates the
# program that you wrote, not the function that you meant.
#
# ## At a kink
#
# The chain rule needs each operation to be differentiable at the value that it meets. At 0, |x| and relu(x) are not.
# The engine then uses a convention: their slope there is 0, and a tie in `maximum` gives half to each side. It
# multiplies and adds these as usual, so the result need not be a slope of your function at all. Here are three programs
# for the one smooth function f(x) = x.

# %%
programs = {
    "x": lambda x: x,
    "relu(x) − relu(−x)": lambda x: mg.relu(x) - mg.relu(-x),
    "x + 7(relu(x) − maximum(x, 0))": lambda x: x + 7 * (mg.relu(x) - mg.maximum(x, 0)),
}
for name, program in programs.items():
    print(f"{name:31} slope at 0: {mg.grad(program)(0.0):4g}, and at 1e-9: {mg.grad(program)(1e-9):g}")
    assert mg.grad(program)(1e-9) == mg.grad(program)(-1e-9) == 1
assert [mg.grad(program)(0.0) for program in programs.values()] == [1, 0, -2.5]

# %% [markdown]
# At the kink we can get any number that we like, and right beside it every program is right. Random weights almost
# never land on one. Round numbers do: a relu network that starts at zero gets no gradient in its hidden layers, and
# never leaves.
#
# ## On paper
#
# 1. Draw the graph of y = x·x·x as two products, and run the backward pass at x = 2. How many terms does the gradient
#    of x add up?
# 2. Show that the derivative of the output in a leaf is the sum, over all paths between them, of the product of the
#    local slopes along the path.
#
# ## Exercises
#
# Build the backward pass yourself: a topological sort, the sweep, and the rule for broadcasting. Fill in
# `tutorials/exercises/01_graphs.py`, and grade it with `python -m tutorials.check 01`.
#
# ## Sources
#
# J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025).
# A. Karpathy's micrograd showed how small such an engine can be.
