# %% [markdown]
# # 4. From graph to kernel
#
# So far each operation ran as soon as Python reached it. That costs twice: some microseconds of bookkeeping for each
# operation, which swamps small arrays, and a trip through memory for each intermediate result, which slows large
# ones. Given the whole graph first, a compiler can avoid both. This lesson follows a function through `mg.jit`.

# %%
import timeit
import tracemalloc
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})
rng = np.random.default_rng(0)

# %% [markdown]
# ## Tracing
#
# To get the graph, `jit` calls your function on stand-ins that have a shape and a dtype but no values. It keeps what
# it compiles, so your Python runs again only for a new shape or dtype. A side effect shows this.

# %%
traced = []


@mg.jit
def norm(x):
    traced.append(x.shape)
    return np.sqrt(np.sum(x * x))


for x in ([3.0, 4.0], [5.0, 12.0], [8.0, 15.0], [1.0, 2.0, 2.0]):
    print(f"norm({x}) = {norm(np.array(x))}")
print("four calls, but Python ran only for the shapes", traced)
assert traced == [(2,), (3,)]

# %% [markdown]
# A stand-in cannot answer `if x > 0`, since one graph must serve every x. Put the choice in the graph with `mg.where`,
# which computes both branches and selects.

# %%
try:
    mg.jit(lambda x: x if x > 0 else 0.1 * x)(-2.0)
except mg.TraceError as error:
    print("TraceError:", error)

assert mg.jit(lambda x: mg.where(x > 0, x, 0.1 * x))(-2.0) == -0.2

# %% [markdown]
# ## Simplifying and fusing
#
# The function below is careless on purpose: it computes tanh(x) twice, and a cosine that it never uses. Here is the
# graph as written.


# %%
def f(x):
    np.cos(x)
    return np.sum(np.tanh(x) * np.exp(-x) + np.tanh(x))


x = rng.standard_normal(1000)
picture = mg.draw(f, x)
picture.write(OUT / "04_written.png")
picture

# %% [markdown]
# The cosine has gone already, as no path leads from it to the result. The compiler then merges nodes that apply the
# same operation to the same inputs. Next it **fuses**: entry i of each of these operations needs only entry i of its
# inputs, so one loop can take a number through all of them and add it to the sum. Each box is one such loop, a kernel.

# %%
compiled = mg.jit(f)
picture = mg.draw(compiled, x)
picture.write(OUT / "04_fused.png")
picture

# %% [markdown]
# ## The code that it writes
#
# The compiler writes each kernel in a small language of loops, loads and stores, which prints like Python and which
# LLVM turns into machine code. `.source` shows the kernels, and then the order of their calls. Look for these things:
#
# - There is one loop, and it takes a short vector of numbers at a time, as the processor does. A `load` reads as
#   many as its name says, and `live` says how many are left, so that the last turn stops at the end of the array.
# - Intermediate values are local variables, which can stay in registers. No array is made for them.
# - The length is an argument. So the kernel serves every size, and is compiled once and then kept on disk.

# %%
print(compiled.source(x))


def kernels(function, *args):
    """The generated functions, without the comments that list their calls."""
    return [line for line in function.source(*args).splitlines() if not line.startswith("#")]


assert np.isclose(compiled(x), f(x))
assert "".join(kernels(compiled, x)).count("tanh(") == 1 and "cos(" not in compiled.source(x)
assert kernels(compiled, x) == kernels(compiled, np.ones(50_000))

# %% [markdown]
# ## What it buys
#
# We measure the time and the peak memory of one call. The times are your machine's, and they leave out the first
# call, which compiles. NumPy must hold at least two arrays of n numbers at once here; the kernel holds none.


# %%
def seconds(function, x):
    calls = max(1, 20_000 // (x.size + 500))
    return min(timeit.repeat(lambda: function(x), number=calls, repeat=5)) / calls


def peak_bytes(function, x):
    tracemalloc.start()
    function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def plain(x):
    """f without its waste, so that the race is fair."""
    t = np.tanh(x)
    return np.sum(t * np.exp(-x) + t)


runners = {"eager Tensors": lambda x: plain(mg.Tensor(x)), "plain NumPy": plain, "jit": mg.jit(plain)}
sizes = 10 ** np.arange(1, 7)
arrays = [rng.standard_normal(n) for n in sizes]
times, memory = {}, {}
for name, run in runners.items():
    assert all(np.isclose(run(x).item(), plain(x)) for x in arrays)
    times[name] = np.array([seconds(run, x) for x in arrays])
    memory[name] = np.array([peak_bytes(run, x) for x in arrays])
    print(f"{name:14} n = {sizes[-1]:,}: {1e3 * times[name][-1]:5.1f} ms, {memory[name][-1]:>10,} bytes")
assert memory["plain NumPy"][-1] >= 16 * sizes[-1] > 100 * memory["jit"][-1]

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
for name in runners:
    left.loglog(sizes, 1e6 * times[name], "o-", label=name)
    right.loglog(sizes, memory[name], "o-", label=name)
right.loglog(sizes, 16 * sizes, "k--", linewidth=1, label="two arrays of n numbers")
left.set(xlabel="length n", ylabel="microseconds a call", title="Time")
right.set(xlabel="length n", ylabel="peak bytes allocated", title="Memory")
left.legend()
right.legend()
fig.savefig(OUT / "04_cost.png")

# %% [markdown]
# The time curves start flat: there we pay for the call and not for the arithmetic. A compiled call has a fixed price
# too, so for a few operations on a few numbers plain NumPy wins. We come back to that below.
#
# ## Where fusion stops
#
# An entry of a matrix product needs a whole row and a whole column, and whatever uses a sum has to wait until the sum
# is complete. Such operations cut the graph into several kernels, and a product has one of its own. A gradient is a
# graph like any other, so it compiles in the same way. In this one, look for a kernel that mixes the end of the forward
# pass with the start of the backward pass.


# %%
def loss(W, X, Y):
    return np.sum(np.square(np.tanh(X @ W) - Y))


W, X, Y = rng.standard_normal((20, 30)), rng.standard_normal((64, 20)), rng.standard_normal((64, 30))
gradient = mg.jit(mg.grad(loss))
assert np.allclose(gradient(W, X, Y), mg.grad(loss)(W, X, Y))

picture = mg.draw(gradient, W, X, Y)
picture.write(OUT / "04_gradient.png")
picture

# %% [markdown]
# The arrows between boxes are the only arrays that are stored. The compiler knows when each is first written and last
# read, so it gives them places in one block of memory, and reuses a place once its array is no longer needed.
# `.profile` shows what each kernel costs, and which line it came from.

# %%
print(gradient.profile(W, X, Y))

# %% [markdown]
# ## Compile the loop too
#
# Training is a small step repeated many times, so the price of the call is what matters. Tracing a Python `for` would
# copy its body into the graph once for each round. `mg.scan(step, carry, xs)` stays a loop: it calls
# `step(carry, x) -> (carry, y)` for each row x of xs, and returns the last carry and the stacked ys. Here is
# stochastic gradient descent on least squares, run in three ways.

# %%
truth = rng.standard_normal(8)
rows = rng.standard_normal((1000, 8))
data = (rows, rows @ truth)


def step(w, example):
    row, target = example
    value, slope = mg.value_and_grad(lambda w: (row @ w - target) ** 2 / 2)(w)
    return w - 0.05 * slope, value


def python_loop(step):
    w = np.zeros(8)
    for example in zip(*data):
        w, _ = step(w, example)
    return w


compiled_step = mg.jit(step)
compiled_loop = mg.jit(lambda w, data: mg.scan(step, w, data)[0])
loops = {
    "eager step,\nPython loop": lambda: python_loop(step),
    "compiled step,\nPython loop": lambda: python_loop(compiled_step),
    "compiled loop\n(scan)": lambda: compiled_loop(np.zeros(8), data),
}
for run in loops.values():
    assert np.allclose(run(), truth)
per_step = [1e6 * min(timeit.repeat(run, number=1, repeat=3)) / len(rows) for run in loops.values()]

fig, ax = plt.subplots(figsize=(7, 3))
bars = ax.barh(list(loops), per_step, log=True)
ax.bar_label(bars, [f"{time:.3g} µs" for time in per_step], padding=4)
ax.set(xlabel="microseconds a step", xlim=(min(per_step) / 3, 5 * max(per_step)), title="The same 1,000 steps of SGD")
ax.invert_yaxis()
fig.savefig(OUT / "04_loop.png")

# %% [markdown]
# `optim.minimize` does the last of these for you, with your own loss and your own update rule.
#
# ## On paper
#
# 1. For sum(exp(x)·y + y) on vectors of n numbers, count the numbers that are read from memory and written to it, with
#    one loop for each operation and with one fused loop.
# 2. Why can x/sum(x) not be computed in one pass that stores nothing? Find a way to compute log Σ exp(xᵢ) in one pass,
#    without overflow.
#
# ## Exercises
#
# Make a branch and a loop fit for `jit`, then write two passes of a compiler: sharing repeated work, and reusing
# memory. Fill in `tutorials/exercises/04_kernels.py`, and grade it with `python -m tutorials.check 04`.
#
# ## Sources
#
# Tracing on stand-ins, `jit` and `scan` follow JAX. numba and LLVM make the machine code. The compiler itself is in
# `minigrad/compiler/`: read `passes/simplify.py`, and then `fusion.py`, `lowering.py` and `memory.py` in `schedule/`.
