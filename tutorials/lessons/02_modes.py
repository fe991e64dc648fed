# %% [markdown]
# # 2. Forward and reverse mode
#
# The derivative of a program is a product of Jacobians, one for each operation. We can multiply them starting from
# the inputs or from the output. The answer is the same, and the costs can differ by a factor of the number of inputs.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import lambertw

import minigrad as mg

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

# %% [markdown]
# ## Forward mode, by hand
#
# Take f(a, b) = a·sin(ab). Move the inputs with velocities (da, db), and carry beside each value its own velocity,
# or **tangent**. Every line of the program gets a twin. The result is the Jacobian times a vector, Jv, which is
# why the library calls it `jvp`.


# %%
def f(a, b):
    return a * mg.sin(a * b)


def forward(a, b, da, db):
    u, du = a * b, da * b + a * db
    s, ds = np.sin(u), np.cos(u) * du
    return a * s, da * s + a * ds


a, b = 2.0, 0.5
by_forward = [forward(a, b, 1.0, 0.0)[1], forward(a, b, 0.0, 1.0)[1]]
print("two forward sweeps:", np.array(by_forward))
assert np.allclose(forward(a, b, 0.3, -2.0), mg.jvp(f, (a, b), (0.3, -2.0)))

# %% [markdown]
# One sweep gives the slope in one direction, so the gradient took two. Here is the first, for (da, db) = (1, 0).

# %%
picture = mg.draw(f, a, b, tangents=(1.0, 0.0))
picture.write(OUT / "02_forward.png")
picture

# %% [markdown]
# ## Reverse mode, by hand
#
# Now run the program first, keep its values, and go back through it. Beside each value we carry the derivative of
# the output with respect to it, its **cotangent**, written `u_bar` for u. The result is a vector times the Jacobian,
# `vjp`. One sweep gives both partial derivatives, at the price of remembering u and s.


# %%
def reverse(a, b, y_bar):
    u = a * b
    s = np.sin(u)
    s_bar = y_bar * a
    u_bar = s_bar * np.cos(u)
    return y_bar * s + u_bar * b, u_bar * a  # a was used twice, so it gets two terms


print("one reverse sweep: ", np.array(reverse(a, b, 1.0)))
value, pullback = mg.vjp(f, a, b)
assert np.allclose(reverse(a, b, 1.0), by_forward) and np.allclose(pullback(1.0), by_forward)

# %% [markdown]
# The library writes the same lines. Its rules are made of tensor operations, so a derivative is one more graph,
# which can be drawn, or differentiated again. The dashed arrows are the values that the backward pass takes from the
# forward one.

# %%
picture = mg.draw(mg.grad(f, argnums=(0, 1)), a, b)
picture.write(OUT / "02_reverse.png")
picture

# %% [markdown]
# ## What each costs
#
# A sweep in either direction does a bounded amount of work for each operation, so it costs a small multiple of f.
# For f from d inputs to m outputs, a forward sweep gives one **column** of the m × d Jacobian, and a reverse sweep
# one **row**. So the whole Jacobian takes d sweeps forward, or m in reverse.
#
# **Proof.** Let operation i take the tangents of its inputs to that of its result by the matrix Aᵢ, which leaves all
# other tangents alone. Then Jv = Aₙ⋯A₁v, and Jᵀw = A₁ᵀ⋯Aₙᵀw. Each product applies every Aᵢ once, and a matrix costs as
# much to apply as its transpose: one multiplication for each arrow. ∎
#
# To see it, we count every sine and cosine that is evaluated, in a function with one output and in one with one input.

# %%
tally = []


def counted(function):
    def evaluate(x):
        tally.append(x.size)
        return function(x)

    return evaluate


sin = mg.elementwise(counted(np.sin), lambda out, x: cos(x))
cos = mg.elementwise(counted(np.cos), lambda out, x: -sin(x))


def relative_costs(function, x):
    """The cost of the Jacobian by columns and by rows, in evaluations of the function."""
    tally.clear()
    y = function(x)
    once = sum(tally)

    tally.clear()
    columns = [mg.jvp(function, (x,), (direction,))[1] for direction in np.eye(x.size)]
    forward_cost = sum(tally)

    tally.clear()
    _, pullback = mg.vjp(function, x)
    rows = [pullback(direction)[0] for direction in np.eye(y.size)]
    assert np.allclose(np.transpose(columns), rows)
    return forward_cost / once, sum(tally) / once


sizes = 2 ** np.arange(9)
wide = np.array([relative_costs(lambda x: sin(sin(x).cumsum()).sum(keepdims=True), np.ones(d)) for d in sizes])
tall = np.array([relative_costs(lambda t, m=m: sin(sin(t * np.arange(m))), np.ones(1)) for m in sizes])
print(f"a gradient in {sizes[-1]} variables: {wide[-1, 0]:g} times f forward, {wide[-1, 1]:g} times f in reverse")
assert np.all(wide[:, 1] == 2) and np.all(wide[:, 0] == 2 * sizes)
assert np.all(tall[:, 0] == 2) and np.all(tall[:, 1] == sizes + 1)

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True)
for ax, costs in [(left, wide), (right, tall)]:
    ax.loglog(sizes, costs[:, 0], "o-", label="forward mode")
    ax.loglog(sizes, costs[:, 1], "s-", label="reverse mode")
    ax.loglog(sizes, sizes, "k--", linewidth=1, label="proportional to the size")
    ax.legend()
left.set(xlabel="inputs d", ylabel="cost of the Jacobian / cost of f", title="Many inputs, one output: a loss")
right.set(xlabel="outputs m", title="One input, many outputs: a curve")
fig.savefig(OUT / "02_cost.png")

# %% [markdown]
# Learning is the left panel: one loss, many parameters. Reverse mode gives all of their derivatives for a few times
# the price of the loss, whatever their number. `mg.jacfwd` and `mg.jacrev` do the loops above as one batched sweep,
# which shares the local slopes and saves Python's overhead, but still carries d tangents or m cotangents.
#
# ## Why not finite differences?
#
# (f(x + h) − f(x))/h needs one evaluation for each input, like forward mode, and is not even accurate. A large h
# bends with the function, an error of order h. A small h subtracts two nearly equal numbers, an error of order ε/h
# with ε ≈ 10⁻¹⁶. At best half of the digits survive. Autodiff has no h.

# %%
exact = np.sin(a * b) + a * b * np.cos(a * b)
steps = np.logspace(-15, -1, 57)
differences = ((f(a + steps, b) - f(a, b)) / steps).numpy()
autodiff_error = abs(mg.grad(f)(a, b) - exact)
print(f"least error of a difference: {abs(differences - exact).min():.0e}; error of autodiff: {autodiff_error:.0e}")
assert autodiff_error < 1e-15 and abs(differences - exact).min() > 1e-12

eps = np.finfo(float).eps
curvature = abs(mg.grad(mg.grad(f))(a, b))
fig, ax = plt.subplots(figsize=(6.5, 4))
ax.loglog(steps, abs(differences - exact), "o", markersize=4, label="finite difference")
ax.loglog(steps, curvature * steps / 2 + 2 * eps / steps, "k--", linewidth=1, label="|f''| h/2 + 2ε/h")
ax.axhline(eps, color="C2", label="rounding, ε: the level of autodiff")
ax.set(xlabel="step h", ylabel="error in ∂f/∂a", title="No step is both small enough and large enough")
ax.legend(loc="lower left", bbox_to_anchor=(0, 0.08))
fig.savefig(OUT / "02_differences.png")

# %% [markdown]
# ## Hessians
#
# The Hessian is the Jacobian of the gradient. Forward mode applied to reverse mode gives its product with a vector,
# `mg.hvp`, for a few times the cost of f and without ever forming the matrix.
#
# A loss is usually a composition G(F(x)) of a model F and a convex misfit G. With J the Jacobian of F,
#
# $$\nabla^2 (G \circ F) = J^\top \nabla^2 G\, J + \sum_i \partial_i G\, \nabla^2 F_i.$$
#
# The first term, the Gauss-Newton matrix, has no negative eigenvalue. Any negative curvature comes from the second,
# which is the model's own bending, weighted by the misfit. Here F is a network with three tanh units.

# %%
rng = np.random.default_rng(0)
inputs = np.linspace(-2, 2, 20)


def F(x):
    return mg.tanh(np.outer(inputs, x[:3])) @ x[3:]


def G(z):
    return mg.mean((z - np.sin(2 * inputs)) ** 2) / 2


x = rng.standard_normal(6)
z, J = F(x).numpy(), mg.jacfwd(F)(x)
gauss_newton = J.T @ mg.hessian(G)(z) @ J
bending = np.einsum("i,ijk->jk", mg.grad(G)(z), mg.jacfwd(mg.jacrev(F))(x))
hessian = mg.hessian(lambda x: G(F(x)))(x)

direction = rng.standard_normal(6)
assert np.allclose(hessian, gauss_newton + bending)
assert np.allclose(mg.hvp(lambda x: G(F(x)), x, direction), hessian @ direction)
assert np.linalg.eigvalsh(gauss_newton)[0] > -1e-12 and np.linalg.eigvalsh(hessian)[0] < -0.01

matrices = {"Hessian": hessian, "= Gauss-Newton": gauss_newton, "+ the model's bending": bending}
limit = max(abs(matrix).max() for matrix in matrices.values())
fig, axes = plt.subplots(1, 3, figsize=(10.5, 3.6))
for ax, (name, matrix) in zip(axes, matrices.items()):
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
    least = np.linalg.eigvalsh(matrix)[0]
    ax.set(xlabel="parameter", ylabel="parameter", title=f"{name}\nleast eigenvalue {least:z.2f}")
fig.colorbar(image, ax=axes, label="second derivative")
fig.savefig(OUT / "02_hessian.png")

# %% [markdown]
# ## Your own operation
#
# Lambert's W(x) is the w that solves w·eʷ = x. SciPy computes it in compiled code that we cannot record, but we do not
# need to. Differentiating the equation gives W′ = e⁻ʷ/(1 + w), and `mg.elementwise` joins the value to that slope.
# The slope receives the output and then the inputs. As it is written in tensor operations, this one declaration
# serves both modes and every order.
#
# `mg.check_grads` compares both modes with finite differences. Use it on every rule that you write.

# %%
W = mg.elementwise(lambda x: lambertw(x).real, lambda w, x: mg.exp(-w) / (1 + w))
mg.check_grads(W, (np.array([0.0, 0.5, 3.0]),), order=2)

careless = mg.elementwise(lambda x: lambertw(x).real, lambda w, x: mg.exp(-w))
try:
    mg.check_grads(careless, (0.5,))
except AssertionError as error:
    print("a wrong rule is caught:", error)

# %% [markdown]
# Nesting `grad` gives the Taylor series of W at 0, whose n-th derivative is known to be (−n)ⁿ⁻¹.

# %%
grid = np.linspace(-0.35, 0.6, 200)
fig, ax = plt.subplots(figsize=(6.5, 4))
ax.plot(grid, W(grid).numpy(), "k", linewidth=2.5, label="W")

derivative, series, factorial = W, np.zeros_like(grid), 1
for n in range(1, 5):
    derivative, factorial = mg.grad(derivative), factorial * n
    assert np.isclose(derivative(0.0), (-n) ** (n - 1))
    series = series + derivative(0.0) * grid**n / factorial
    ax.plot(grid, series, label=f"Taylor polynomial of degree {n}")
ax.set(xlabel="x", ylabel="W(x)", title="Four derivatives from one rule")
ax.legend()
fig.savefig(OUT / "02_taylor.png")

# %% [markdown]
# For an operation that is not elementwise, `mg.custom_vjp(f, pullback)` takes the reverse rule.
#
# ## On paper
#
# 1. Derive the reverse rule of C = AB for matrices: given the cotangent of C, find those of A and B.
# 2. A program goes from 1,000 inputs to 1 number, and from that number to 1,000 outputs. How many sweeps does its
#    Jacobian take in each mode? Find a way to get it with two.
#
# ## Exercises
#
# Write forward mode with dual numbers, the reverse rule of a linear solve, a Gauss-Newton product, and an operation
# for Kepler's equation. Fill in `tutorials/exercises/02_modes.py`, and grade it with `python -m tutorials.check 02`.
#
# ## Sources
#
# J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025).
# The names `jvp` and `vjp`, and rules written in the engine's own operations, follow Autograd and JAX.
