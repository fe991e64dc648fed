# %% [markdown]
# # 6. Gradient flow and gradient descent
#
# Gradient descent is one line, x ← x − γ∇f(x). How large may the step γ be, and how fast does it get there? The answers
# depend on what we know about f. We add one assumption at a time, and hold each theorem against a run.
#
# Throughout, Δₖ = f(xₖ) − min f is the gap after k steps, and D = ‖x₀ − x*‖ the distance from the start to a minimizer.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import optim
from optim import theory

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})


def descend(f, x0, step, steps, record=None):
    """The history of a run of gradient descent, at the steps in `record` or else at every step."""
    record = range(steps + 1) if record is None else record
    return optim.minimize(f, x0, optim.GD(step), steps=steps, tol=0, record=record).history


def contours(ax, f, first, second, levels):
    plane = np.stack(np.meshgrid(first, second), axis=-1)
    ax.contour(first, second, mg.vmap(mg.vmap(f))(plane), levels, colors="0.8", linewidths=0.8)
    ax.set(xlabel="$x_1$", ylabel="$x_2$")


# %% [markdown]
# ## The flow
#
# Let a point slide downhill with the velocity ẋ = −∇f(x). Along this **gradient flow**, df/dt = −‖∇f‖², so f can only
# fall. Gradient descent is Euler's method for it: step k stands for the time t = kγ, with an error of order γ.
# On the bowl f = (x₁² + 10x₂²)/2 the flow is known, since each coordinate decays as exp(−curvature·t).

# %%
curvatures = np.array([1.0, 10.0])
start = np.array([2.0, 1.0])


def bowl(x):
    return mg.sum(curvatures * x**2) / 2


def flow(times):
    return start * np.exp(-np.outer(times, curvatures))


fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
contours(left, bowl, np.linspace(-0.3, 2.3, 60), np.linspace(-1, 1.2, 60), np.linspace(0.3, 4, 9) ** 2 / 2)
left.plot(*flow(np.linspace(0, 5, 400)).T, "k", linewidth=2.5, label="the flow")
for step in (0.18, 0.08, 0.02):
    left.plot(*descend(bowl, start, step, round(4 / step))["x"].T, ".-", linewidth=1, label=f"γ = {step}")
left.set(title="Descent follows the flow")
left.legend(loc="upper left")

steps = 0.05 / 2 ** np.arange(5)
runs = [descend(bowl, start, step, round(0.5 / step)) for step in steps]
errors = [np.linalg.norm(run["x"] - flow(step * run["step"]), axis=1).max() for step, run in zip(steps, runs)]
assert np.isclose(errors[-2] / errors[-1], 2, rtol=0.05)
right.loglog(steps, errors, "o", label="measured")
right.loglog(steps, errors[-1] * steps / steps[-1], "k--", linewidth=1, label="proportional to γ")
right.set_xticks(steps, [f"1/{1 / step:.0f}" for step in steps])
right.set_xticks([], minor=True)
right.set(xlabel="step size γ", ylabel="greatest distance from the flow", title="Half the step, half the error")
right.legend()
fig.savefig(OUT / "06_flow.png")

# %% [markdown]
# ## Smoothness sets the step
#
# We do not want to follow the flow closely, only to arrive, so we want long steps. Call f **L-smooth** if its gradient
# changes by at most L times the distance moved. Then f lies below the parabola of curvature L that touches it at x,
# and putting one step into that parabola gives the descent lemma:
#
# $$f(x - \gamma \nabla f(x)) \le f(x) - \gamma (1 - \gamma L/2)\, \|\nabla f(x)\|^2.$$
#
# **Proof.** Along a move v, the slope ⟨∇f(x + tv), v⟩ exceeds its first value by at most tL‖v‖². Integrate over t from
# 0 to 1 to get f(x + v) ≤ f(x) + ⟨∇f(x), v⟩ + L‖v‖²/2, and take v = −γ∇f(x). ∎
#
# Any γ < 2/L makes progress, and γ = 1/L guarantees the most. The limit is real. On the bowl, a step multiplies each
# coordinate by 1 − γ·curvature: the flattest direction, of curvature μ, wants a long step, and the steepest, of
# curvature L, blows up past 2/L. The compromise gets worse as the condition number L/μ grows.

# %%
known = theory.constants(bowl, start)
L, mu = known.L, known.mu
print(f"the bowl has L = {L:g} and μ = {mu:g}")

steps = np.linspace(0.01, 0.21, 21)
x = np.tile(start, (len(steps), 1))  # one run for each step size, side by side
for _ in range(60):
    previous, x = x, x - steps[:, None] * mg.vmap(mg.grad(bowl))(x)
factors = np.linalg.norm(x, axis=1) / np.linalg.norm(previous, axis=1)
assert np.allclose(factors, np.maximum(abs(1 - steps * mu), abs(1 - steps * L)), atol=0.01)

fine = np.linspace(0, 0.215, 200)
fig, ax = plt.subplots(figsize=(7, 4))
ax.plot(fine, abs(1 - fine * mu), "--", color="C1", label="|1 − γμ|: the flat direction")
ax.plot(fine, abs(1 - fine * L), "--", color="C2", label="|1 − γL|: the steep direction")
ax.plot(steps, factors, "o", color="C0", label="measured at step 60")
ax.axhspan(1, 1.2, color="C3", alpha=0.1)
ax.text(0.005, 1.09, "diverges", color="C3")
ax.set_xticks([0, 0.05, 1 / L, 0.15, 2 / L], ["0", "0.05", "1/L", "0.15", "2/L"])
ax.set(xlabel="step size γ", ylabel="distance to x*, after a step / before", ylim=(0, 1.2))
ax.set(title="The slower direction sets the rate")
ax.legend(loc="center", bbox_to_anchor=(0.47, 0.55))
fig.savefig(OUT / "06_steps.png")

# %% [markdown]
# ## Smooth, then convex
#
# **Smoothness alone.** Add up the descent lemma over k steps. The total fall cannot exceed Δ₀, so the gradients cannot
# all be large: the least ‖∇f(xᵢ)‖² over i < k is at most Δ₀/(kγ(1 − γL/2)). This promises a flat place, and not a low
# one. Our example is a sum of log(1 + (xᵢ/sᵢ)²)·sᵢ²/2, which is not convex and has L = 1.
#
# **Convexity.** If f also lies above its tangent planes, a small gradient near x* means a small gap, and for γ ≤ 1/L
# we get Δₖ ≤ D²/(2γk). Our example is a quadratic with curvatures spread from 1 down to 10⁻⁴. At each k, the
# directions with a curvature below 1/k have hardly moved, and they keep the run as slow as the bound says.
#
# `theory.bound` evaluates these theorems, given the constants that we are willing to assert.

# %%
k = np.arange(1, 301)
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))

scales = np.geomspace(0.01, 1, 12)


def dimple(x):
    return mg.sum(scales**2 * mg.log1p((x / scales) ** 2)) / 2


run = descend(dimple, np.ones(12), 1.0, k[-1])
least = np.minimum.accumulate(run["grad_norm"] ** 2)[:-1]
bound = theory.bound(optim.GD(1.0), k, on="gradient", L=1.0, gap=run["value"][0])
assert np.all(least <= bound)
left.loglog(k, bound, "k--", label="bound: Δ₀ / (kγ(1 − γL/2))")
left.loglog(k, least, label="gradient descent, γ = 1/L")
left.set(xlabel="steps k", ylabel="least ‖∇f‖² so far", title="Smooth, not convex")

spread = np.geomspace(1e-4, 1, 12)
run = descend(lambda x: mg.sum(spread * x**2) / 2, np.ones(12), 1.0, k[-1])
bound = theory.bound(optim.GD(1.0), k, L=1.0, D=np.sqrt(12))
slope = np.polyfit(np.log(k[10:]), np.log(run["value"][11:]), 1)[0]
print(f"on the convex problem the gap falls as k^{slope:.2f}")
assert np.all(run["value"][1:] <= bound) and abs(slope + 1) < 0.1
right.loglog(k, bound, "k--", label="bound: D² / (2γk)")
right.loglog(k, run["value"][1:], label="gradient descent, γ = 1/L")
right.set(xlabel="steps k", ylabel="gap f − min f", title="Smooth and convex")
left.legend()
right.legend()
fig.savefig(OUT / "06_bounds.png")

# %% [markdown]
# A bound describes the worst function of its class. The run on the left beats it by far, while the run on the right
# has the bound's slope, so no better power of k holds for all convex functions.
#
# ## What convexity gives
#
# At a minimum the gradient is 0 (Fermat's rule), but so it is at a saddle. A convex f lies above its tangent planes, so
# there the converse holds: a flat point is a global minimum. And f of a mean is at most the mean of f (Jensen's
# inequality), which will let us judge an average of iterates by their values.
#
# The proofs in the coming lessons all measure the height of f above a tangent plane, B = f(z) − f(x) − ⟨∇f(x), z − x⟩.
# It can be bounded by the distance, or by the change in the gradient, g = ∇f(z) − ∇f(x):
#
# | f is | its curvature is | B is at least | B is at most |
# |---|---|---|---|
# | convex and L-smooth | between 0 and L | ‖g‖²/(2L) | L‖z − x‖²/2 |
# | μ-strongly convex | at least μ | μ‖z − x‖²/2 | ‖g‖²/(2μ) |
#
# With x = x\*, B is the gap at z. The last row then says that the gap grows at least as the squared distance, and that
# a large gap needs a large gradient. The second of these is worth a name, and it implies the first.
#
# ## Do the iterates converge?
#
# A gap that closes does not yet say that xₖ settles: it might wander along a flat bottom for ever. For a convex f that
# has a minimizer, and γ ≤ 1/L, it does settle. One inequality gives both that and the rate above.
#
# **Proof.** Let g = ∇f(xₖ), and let x\* be any minimizer. The descent lemma gives f(xₖ₊₁) ≤ f(xₖ) − γ‖g‖²/2, and
# convexity gives Δₖ ≤ ⟨g, xₖ − x\*⟩. Add them, and complete the square:
#
# $$2\gamma \Delta_{k+1} \le \|x_k - x^*\|^2 - \|x_{k+1} - x^*\|^2.$$
#
# The right sides add up to at most D², and the gaps only fall, so 2γkΔₖ ≤ D². And as the left side is not negative, no
# step moves away from *any* minimizer. So the iterates are bounded, and some of them tend to a point z, where the gap
# must be 0. Now take x\* = z. The distance to it never grows, and comes as near to 0 as we like, so xₖ → z. ∎
#
# Here the minimizers fill a triangle. We watch the distance to each of its corners.

# %%
sides, offsets = np.array([[-1.0, 0.0], [0.0, -1.0], [0.6, 0.8]]), np.array([0.0, 0.0, 2.4])
corners = np.array([[0.0, 0.0], [4.0, 0.0], [0.0, 3.0]])


def trespass(x):
    return mg.sum(mg.relu(sides @ x - offsets) ** 2) / 2  # convex, with L = 2


fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
run = optim.minimize(trespass, [7.0, -3.0], optim.GD(0.5), steps=250, tol=0, record=range(251))
path = run.history["x"]
distances = np.linalg.norm(path[:, None] - corners, axis=2)
assert np.all(np.diff(distances, axis=0) <= 1e-12) and np.ptp(path[-20:], axis=0).max() < 1e-6

contours(left, trespass, np.linspace(-1, 8, 60), np.linspace(-4, 4, 60), np.linspace(0.3, 4, 9) ** 2 / 2)
left.fill(*corners.T, color="C2", alpha=0.3, label="the minimizers")
left.plot(*path.T, ".-")
left.set(title="One limit among many minimizers")
left.legend()
right.plot(distances[:30], label=[f"to ({a:g}, {b:g})" for a, b in corners])
right.set(xlabel="steps k", ylabel="distance", title="No corner ever gets further away")
right.legend()
fig.savefig(OUT / "06_iterates.png")

# %% [markdown]
# ## Critical points and saddles
#
# Without convexity, the iterates of a bounded run still approach the **critical set**, where ∇f = 0: their distance to
# it tends to 0.
#
# **Proof.** By the descent lemma Σ‖∇f(xₖ)‖² is finite, so the gradient tends to 0. If infinitely many iterates kept a
# distance ε from the critical set, some of them would tend to a point at that distance. But ∇f is continuous, so it
# would vanish there. ∎
#
# A critical point need not be a minimum. At a **strict saddle** the Hessian has an eigenvalue −λ < 0. A step multiplies
# the offset along that direction by 1 + γλ, so an offset ε escapes in about log(1/ε)/log(1 + γλ) steps, and only a
# start with no offset at all is caught. At a **flat saddle** the Hessian has no negative eigenvalue, though f goes
# lower nearby. That can catch a whole region of starts: on x³/3, every small x₀ > 0 creeps towards 0 as 1/(γk).


# %%
def wells(x):
    return x[0] ** 2 / 2 + (x[1] ** 2 - 1) ** 2 / 4  # minima at (0, ±1), and a strict saddle at 0 with λ = 1


def ledge(x):
    return x[0] ** 2 / 2 + x[1] ** 3 / 3  # a flat saddle at 0


critical = np.array([[0.0, -1.0], [0.0, 0.0], [0.0, 1.0]])
fig, axes = plt.subplots(1, 3, figsize=(13, 4))
for offset in (0, 1e-8, 1e-2):
    path = descend(wells, [1.5, offset], 0.2, 160)["x"]
    distance = np.linalg.norm(path[:, None] - critical, axis=2).min(axis=1)
    axes[1].semilogy(distance, "-" if offset else "k:", zorder=2 if offset else 3, label=f"offset {offset:g}")
    assert distance[-1] < 1e-6
    if offset:
        assert abs(np.argmax(path[:, 1] > 0.5) - np.log(0.5 / offset) / np.log(1.2)) < 3
    else:
        assert np.allclose(path[-1], 0)
axes[1].set(xlabel="steps k", ylabel="distance to the critical set", title="It lingers, unless it is caught")
axes[1].legend()

escaped = optim.minimize(wells, [1.5, 1e-3], optim.GD(0.2), steps=100, tol=0, record=101)
escaped.plot_path(axes[0])
caught = optim.minimize(ledge, [1.5, 1.0], optim.GD(0.2), steps=500, tol=0, record=range(501))
caught.plot_path(axes[2])
assert (
    np.isclose(caught.x[1], 1 / (0.2 * 500), rtol=0.05) and np.linalg.eigvalsh(mg.hessian(ledge)(np.zeros(2)))[0] == 0
)
axes[0].set_title("A strict saddle lets go")
axes[2].set_title("A flat saddle holds on")
fig.savefig(OUT / "06_saddles.png")

# %% [markdown]
# ## The Łojasiewicz condition
#
# For a geometric rate we need the gradient to be large wherever the gap is:
#
# $$\|\nabla f(x)\|^2 \ge 2\mu\, (f(x) - \min f).$$
#
# This is the Polyak-Łojasiewicz condition. Put it into the descent lemma with γ = 1/L, and each step removes a share
# μ/L of the gap: Δₖ ≤ (1 − μ/L)ᵏΔ₀. A curvature of at least μ everywhere, or strong convexity, implies it. But it asks
# for neither convexity nor a single minimizer, which makes it a better picture of a network with weights to spare.
#
# Take f = r², with r = sin x₁ − x₂, whose minimizers fill a winding valley. Here ‖∇f‖² = 4r²(1 + cos²x₁) ≥ 4f, so
# μ = 2. The curvature is at most 4 + 2|r|, and |r| only falls, so L = 8 serves for any start with |r| ≤ 2.


# %%
def valley(x):
    return (mg.sin(x[0]) - x[1]) ** 2


starts = np.array([[-2.0, 1.0], [0.3, -1.6], [1.5, -1.0], [3.4, 1.6]])
assert np.linalg.eigvalsh(mg.hessian(valley)(starts[2]))[0] < 0  # so f is not convex

k = np.arange(26)
bound = theory.bound(optim.GD(1 / 8), k, L=8.0, mu=2.0, gap=1.0)
fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
first = np.linspace(-3, 4.5, 100)
contours(left, valley, first, np.linspace(-2, 2, 60), np.linspace(0.4, 2.8, 7) ** 2)
left.plot(first, np.sin(first), "k", label="the minimizers")
right.semilogy(k, bound, "k--", label="bound: $(1 - μ/L)^k$")
for x0 in starts:
    run = descend(valley, x0, 1 / 8, k[-1])
    assert run["value"][0] <= 4 and np.all(run["value"] / run["value"][0] <= bound)
    left.plot(*run["x"].T, ".-")
    right.semilogy(k, run["value"] / run["value"][0], ".-", label=f"from ({x0[0]:g}, {x0[1]:g})")
left.set(title="Four starts, four minimizers")
right.set(xlabel="steps k", ylabel="gap / first gap", title="A geometric rate without convexity")
left.legend(loc="upper center")
right.legend()
fig.savefig(OUT / "06_valley.png")

# %% [markdown]
# Łojasiewicz's general inequality has an exponent, ‖∇f‖ ≥ c·Δ^q with ½ ≤ q < 1, and every analytic function satisfies
# one near a minimizer. It measures how flat the bottom is. Along the flow it gives dΔ/dt ≤ −c²Δ^(2q), so q = ½, the
# case above, is geometric, and a larger q gives only Δ = O(t^(−1/(2q − 1))). For f = |x|ᵖ/p we have q = 1 − 1/p, and
# the rate is k^(−p/(p − 2)).

# %%
k = np.unique(np.geomspace(1, 1000, 40).round().astype(int))
late = k[k >= 30]
fig, ax = plt.subplots(figsize=(6.5, 4))
for p, color in [(3, "C0"), (4, "C1"), (8, "C2")]:
    gap = descend(lambda x, p=p: abs(x) ** p / p, 1.0, 1 / (p - 1), k[-1], k)["value"][1:]  # L = p − 1 on [−1, 1]
    rate = -p / (p - 2)
    slope = np.log(gap[-1] / gap[-2]) / np.log(k[-1] / k[-2])
    print(f"p = {p}: the gap falls as k^{slope:.2f}, and the exponent predicts k^{rate:.2f}")
    assert abs(slope - rate) < 0.05
    ax.loglog(k, gap, color=color, label=f"p = {p}")
    ax.loglog(late, 2 * gap[-1] * (late / k[-1]) ** rate, "--", color=color, linewidth=1, label=f"slope {rate:.3g}")
ax.set(xlabel="steps k", ylabel="gap f − min f", title="The flatter the bottom of $|x|^p / p$, the slower")
ax.legend(ncols=3, loc="lower left")
fig.savefig(OUT / "06_exponent.png")

# %% [markdown]
# ## When L is unknown
#
# The descent lemma can be tested as we go: try a step, and shorten it until f falls by as much as the lemma would
# promise. This is **backtracking**, and `optim.GD()` uses it when it is given no step and knows no L. It also adapts.
# Far out, cosh is so steep that a safe fixed step is tiny, and that step is much too timid near the bottom.


# %%
def steep(x):
    return mg.sum(mg.cosh(x) - 1)


x0 = np.array([5.0, -3.0])
safe = 1 / theory.constants(steep, x0).L  # the curvature only falls from here on
fixed = optim.minimize(steep, x0, optim.GD(safe), steps=5000, tol=1e-3)
searched = optim.minimize(steep, x0, optim.GD(), steps=5000, tol=1e-3)
print(f"steps to a gradient of 0.001: {fixed.steps:,} with γ = {safe:.4f}, and {searched.steps} with backtracking")
assert fixed.success and searched.success and 10 * searched.steps < fixed.steps

# %% [markdown]
# ## On paper
#
# 1. On a quadratic with curvatures between μ and L, find the constant step with the best worst-case factor, and that
#    factor.
# 2. Prove that a μ-strongly convex function satisfies ‖∇f‖² ≥ 2μ(f − min f).
#
# ## Exercises
#
# Find L for logistic regression and μ for a problem with many minimizers, solve a flow exactly, and write the
# backtracking search. Fill in `tutorials/exercises/06_descent.py`, and grade it with `python -m tutorials.check 06`.
#
# ## Sources
#
# J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025). The condition is named after
# B. Polyak and S. Łojasiewicz, who each stated a form of it in 1963.
