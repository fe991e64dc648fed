# %% [markdown]
# # 11. SGD in a kernel's function space
#
# The finer bound of lesson 10 never mentions the dimension, so let it be infinite: we now learn a whole function g from
# noisy values y = g\*(x) + ε. With infinitely many parameters, no penalty and a single pass, what stops the fit from
# chasing the noise? The step size does. This lesson finds the right one from two numbers, one for the kernel and one
# for the target.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import optim
from models import KernelRegressor
from models.kernels import Gaussian, Min, PeriodicSpline, accelerated_step, averaged_step, eigenvalue_decay, online_step

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

NOISE = 0.1
grid = (np.arange(500)[:, None] + 0.5) / 500
bernoulli = {  # Bernoulli's polynomials: wrapped around a circle, B₁ has a jump, B₂ a kink, and B₃ neither
    1: lambda x: x - 1 / 2,
    2: lambda x: x**2 - x + 1 / 6,
    3: lambda x: x**3 - 3 / 2 * x**2 + x / 2,
}


def sample(target, n, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((n, 1))
    return X, target(X[:, 0]) + NOISE * rng.standard_normal(n)


def one_pass(kernel, lr, X, y):
    return KernelRegressor(kernel, solver="asgd", lr=lr, fit_intercept=False, random_state=0).fit(X, y)


def risk(model, target):
    """The mean squared distance from the target, for x uniform on [0, 1]."""
    return np.mean((model.predict(grid) - target(grid[:, 0])) ** 2)


# %% [markdown]
# ## One bump a row
#
# A kernel K defines a space of functions in which evaluation is an inner product: g(x) = ⟨g, K(x, ·)⟩. So fitting g is
# linear least squares, where the "row" for x is the bump K(x, ·). A step of SGD adds a multiple of that bump:
#
# $$g_n = g_{n-1} + a_n K(x_n, \cdot), \qquad a_n = -\gamma\, (g_{n-1}(x_n) - y_n).$$
#
# We store one number a row and never form the n × n kernel matrix; the pass takes O(n²) kernel values. As in lesson 10,
# the answer is the mean of g₀ = 0, g₁, …, gₙ. The longest safe step is about γ₀ = 1/K(x, x), which makes gₙ pass
# exactly through the newest point.

# %%
kernel, target = PeriodicSpline(1), bernoulli[2]
base = 1 / kernel(grid[:1]).item()
X, y = sample(target, 400, seed=0)
steps = {"too short": base / 400, "the rule of this lesson": averaged_step(400, 2, 0.75, base), "too long": base}

fig, axes = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True)
found = []
for ax, (name, lr) in zip(axes, steps.items()):
    model = one_pass(kernel, lr, X, y)
    found.append(risk(model, target))
    ax.plot(X, y, ".", color="0.8", markersize=4, label="400 rows")
    ax.plot(grid, target(grid), "k--", label="target B₂")
    ax.plot(grid, model.predict(grid), "C1", label="averaged SGD")
    ax.set(xlabel="x", title=f"γ = {lr:.2g}, {name}\nrisk {found[-1]:.1e}")
axes[0].set_ylabel("y")
axes[0].legend()
fig.savefig(OUT / "11_fits.png")

assert found[1] < min(found[0], found[2])

# %% [markdown]
# ## The representer theorem
#
# SGD stays in the span of the n bumps, and loses nothing by it. For any loss that sees g only through g(x₁), …, g(xₙ),
# and any λ > 0, every minimizer of the loss plus λ‖g‖²/2 lies in that span.
#
# **Proof.** Split g into its projection on the span and a remainder h at right angles to it. Then h(xᵢ) = ⟨h, K(xᵢ,
# ·)⟩ = 0, so h changes no prediction on the data. It only adds λ‖h‖²/2, so a minimizer has h = 0. ∎
#
# To test it, we need a space that we can search whole. Take the functions ⟨w, φ(x)⟩ of 60 waves φ, whose kernel is
# ⟨φ(x), φ(x′)⟩ and whose norm is ‖w‖. We fit 8 rows with a loss that is not a square, from a random start.

# %%
frequencies = np.arange(1, 31)
few_X, few_y = sample(target, 8, seed=1)
angles = 2 * np.pi * few_X * frequencies
waves = np.hstack([np.cos(angles) / frequencies, np.sin(angles) / frequencies])  # row i is the bump of xᵢ


def penalized(w):
    return np.log(np.cosh(10 * (waves @ w - few_y))).mean() + 0.1 * (w @ w) / 2


def outside_the_span(w):
    return np.linalg.norm(w - waves.T @ np.linalg.lstsq(waves.T, w)[0]) / np.linalg.norm(w)


first = np.random.default_rng(0).standard_normal(60)
last = optim.minimize(penalized, first, optim.LBFGS()).x
print(
    f"share of w outside the span: {outside_the_span(first):.2f} at the start, {outside_the_span(last):.0e} at the end"
)
assert outside_the_span(first) > 0.8 and outside_the_span(last) < 1e-4

# %% [markdown]
# ## Two numbers
#
# The covariance Σ of lesson 10 becomes an operator on functions. Its eigenvalues λᵢ are about those of the kernel
# matrix divided by n. For our periodic kernels its eigenfunctions are sines and cosines, of ever higher frequency.
#
# - **The decay a** describes the kernel: λᵢ falls as i^(−a). A large a means few directions that matter.
#   `PeriodicSpline(m)` has a = 2m, `Min` has a = 2, and the Gaussian kernel beats every power.
# - **The smoothness r** describes the target, *as this kernel sees it*. If cᵢ are the target's coefficients on the
#   eigenfunctions, r is the limit up to which Σcᵢ²/λᵢ^(2r) is finite. From r = ½ on, the target belongs to the kernel's
#   space. Bₖ has cᵢ of order i^(−k), so r = (2k − 1)/(2a).

# %%
points = np.random.default_rng(0).random((600, 1))
ranks = np.arange(1, 61)
kernels = {
    "Min": (Min(), 2),
    "PeriodicSpline(1)": (PeriodicSpline(1), 2),
    "PeriodicSpline(2)": (PeriodicSpline(2), 4),
    "Gaussian(0.1)": (Gaussian(0.1), None),
}

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
for name, (each, a) in kernels.items():
    eigenvalues = np.linalg.eigvalsh(each(points) / len(points))[::-1][: len(ranks)]
    (dots,) = left.loglog(ranks, eigenvalues, ".", label=name)
    if a:
        left.loglog(ranks, eigenvalues[19] * (ranks / 20) ** -a, "--", color=dots.get_color(), linewidth=1)
        print(f"{name}: a = {a}, estimated {eigenvalue_decay(each, points):.2f}")
        assert abs(eigenvalue_decay(each, points) - a) < 0.3
left.set(xlabel="rank i", ylabel="eigenvalue λᵢ", title="Kernels, with i^(−a) dashed", ylim=(1e-12, 2))
left.legend()

for k, polynomial in bernoulli.items():
    coefficients = np.abs(np.fft.rfft(polynomial(grid[:, 0])))[ranks] / len(grid)
    (dots,) = right.loglog(ranks, coefficients, ".", label=f"$B_{k}$")
    right.loglog(ranks, coefficients[0] / ranks**k, "--", color=dots.get_color(), linewidth=1)
    assert np.allclose(coefficients, coefficients[0] / ranks**k, rtol=0.1)
right.set(xlabel="frequency i", ylabel="size of the coefficient cᵢ", title="Targets, with i^(−k) dashed")
right.legend()
fig.savefig(OUT / "11_spectra.png")

# %% [markdown]
# ## The step is the regularizer
#
# After n steps, SGD has learned the directions with λᵢ > 1/(γn), and barely touched the rest. There are about
# (γn)^(1/a) of the first kind, and each has taken in a noise of σ²/n. The rest are missing from the fit. So
#
# $$\text{risk} \approx \underbrace{\frac{\sigma^2 (\gamma n)^{1/a}}{n}}_{\text{variance}} +
#   \underbrace{\frac{1}{(\gamma n)^{2r}}}_{\text{bias}},$$
#
# up to constants and for r ≤ 1. So 1/(γn) plays the part of a ridge penalty. The two terms balance at
#
# $$\gamma = \gamma_0\, n^{(a - 1 - 2ar)/(2ar + 1)}, \qquad \text{where the risk is of order } n^{-2ar/(2ar + 1)}.$$
#
# No estimator has a better rate on all such targets. `averaged_step(n, a, r, base)` is this step. The pass is linear in
# the labels, so we can measure the bias from clean labels, and the variance from pure noise.


# %%
def bias_and_variance(kernel, lr, target, n):
    """One pass over many columns of labels: the first is the clean target, and the others are pure noise."""
    rng = np.random.default_rng(0)
    X = rng.random((n, 1))
    labels = np.column_stack([target(X), NOISE * rng.standard_normal((n, 20))])
    fits = one_pass(kernel, lr, X, labels).predict(grid)
    return np.mean((fits[:, :1] - target(grid)) ** 2), np.mean(fits[:, 1:] ** 2)


n, lrs = 1000, base * np.geomspace(1e-3, 1, 10)
bias, variance = np.transpose([bias_and_variance(kernel, lr, target, n) for lr in lrs])
chosen = averaged_step(n, a=2, r=0.75, base=base)

fig, ax = plt.subplots(figsize=(8.5, 4.2))
ax.loglog(lrs, bias + variance, "o-", label="risk")
ax.loglog(lrs, bias, label="bias")
ax.loglog(lrs, bias[5] * (lrs / lrs[5]) ** -1.5, "C1--", linewidth=1, label="slope −2r = −1.5")
ax.loglog(lrs, variance, label="variance")
ax.loglog(lrs, variance[5] * (lrs / lrs[5]) ** 0.5, "C2--", linewidth=1, label="slope 1/a = 0.5")
ax.axvline(chosen, color="k", linestyle=":", label="averaged_step")
ax.set(xlabel="step γ", ylabel="mean squared error", title="PeriodicSpline(1) on B₂, 1,000 rows", ylim=(1e-6, 1e-2))
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
fig.savefig(OUT / "11_trade_off.png")

price = np.interp(chosen, lrs, bias + variance) / np.min(bias + variance)
print(f"the rule's step has {price:.1f} times the risk of the best step")
assert price < 3

# %% [markdown]
# The rule lands near the bottom, not on it: it knows the right power of n, but not the best constant, which depends on
# the sizes of the noise and of the target.
#
# ## The rates, and where they end
#
# The rule is optimal for (a − 1)/(2a) ≤ r ≤ 1, and fails at each end for its own reason.
#
# - A **rougher** target asks for a step that grows with n, which would diverge. The step stays at γ₀, the bias
#   dominates, and the rate is n^(−2r).
# - A **smoother** target gains nothing. The mean gives the poor first iterates a weight of 1/n, so its bias cannot fall
#   faster than 1/(γn)². The rate *saturates* at that of r = 1.


# %%
def predicted_slope(a, r):
    r = min(r, 1)
    return -min(2 * r, 2 * a * r / (2 * a * r + 1))


sizes = np.array([400, 800, 1600, 3200, 6400])
cases = [(1, 2, "in range"), (2, 2, "in range"), (1, 3, "saturated"), (2, 1, "too rough")]

fig, axes = plt.subplots(2, 2, figsize=(10.5, 7))
for ax, (m, k, regime) in zip(axes.flat, cases):
    spline, a, r = PeriodicSpline(m), 2 * m, (2 * k - 1) / (4 * m)
    risks = []
    for size in sizes:
        lr = averaged_step(size, a, r, base=1 / spline(grid[:1]).item())
        risks.append(sum(bias_and_variance(spline, lr, bernoulli[k], size)))
    seen, predicted = np.polyfit(np.log(sizes), np.log(risks), 1)[0], predicted_slope(a, r)
    ax.loglog(sizes, risks, "o-", label=f"measured: slope {seen:.2f}")
    ax.loglog(sizes, risks[-1] * (sizes / sizes[-1]) ** predicted, "k--", label=f"theory: slope {predicted:.2f}")
    ax.set(xlabel="rows n", ylabel="risk", title=f"PeriodicSpline({m}) on $B_{k}$: r = {r}, {regime}")
    ax.set_xticks(sizes, labels=sizes)
    ax.set_xticks([], minor=True)
    ax.legend()
    print(f"a = {a}, r = {r:<5}  slope {seen:.2f}, predicted {predicted:.2f}")
    assert abs(seen - predicted) < 0.2
fig.savefig(OUT / "11_rates.png")

# %% [markdown]
# The theory is about large n, and these samples are small, so the slopes agree only roughly.
#
# ## Inertia for rough targets
#
# Where a longer step would diverge, inertia can do its job. The averaged and accelerated method of lesson 10 learns the
# directions with λᵢ > 1/(γn²), so it reaches much further in one pass. With `accelerated_step` it keeps the optimal
# rate down to r = (a − 2)/(4a). It needs Σ, so `solver="accelerated"` works in a finite basis, and takes Σ from the
# inputs. For the very smooth kernel `PeriodicSpline(3)`, even B₂ is rough: a = 6 and r = ¼.

# %%
smooth, a, r = PeriodicSpline(3), 6, 0.25
sizes = np.array([400, 1600, 6400, 25_600])
solvers = {
    "asgd": (averaged_step, predicted_slope(a, r)),
    "accelerated": (accelerated_step, -2 * a * r / (2 * a * r + 1)),
}

fig, ax = plt.subplots(figsize=(6.5, 4.2))
final = {}
for solver, (rule, predicted) in solvers.items():
    risks = []
    for size in sizes:
        rng = np.random.default_rng(0)
        X = rng.random((size, 1))
        lr = rule(size, a, r, base=1 / smooth(grid[:1]).item())
        model = KernelRegressor(smooth, solver=solver, lr=lr, n_components=60, fit_intercept=False, random_state=0)
        model.fit(X, target(X) + NOISE * rng.standard_normal((size, 20)))  # 20 sets of labels
        risks.append(np.mean((model.predict(grid) - target(grid)) ** 2))
    seen, final[solver] = np.polyfit(np.log(sizes), np.log(risks), 1)[0], risks[-1]
    (line,) = ax.loglog(sizes, risks, "o-", label=f"{solver}: slope {seen:.2f}")
    guide = risks[-1] * (sizes / sizes[-1]) ** predicted
    ax.loglog(sizes, guide, "--", color=line.get_color(), linewidth=1, label=f"theory: slope {predicted:.2f}")
    print(f"{solver}: slope {seen:.2f}, predicted {predicted:.2f}")
    assert abs(seen - predicted) < 0.2
ax.set(xlabel="rows n", ylabel="risk", title="PeriodicSpline(3) on B₂")
ax.legend()
fig.savefig(OUT / "11_accelerated.png")

assert final["accelerated"] < final["asgd"]

# %% [markdown]
# On this many rows the plain average still does a little better than its limiting slope, but the gap is opening.
#
# ## The map
#
# One picture holds all these cases. Say that a pass learns the directions with λᵢ > 1/n^q, and call q its *reach*. Its
# bias is then of order n^(−2rq) and its variance of order n^(q/a − 1), and the two balance at q = a/(2ar + 1). A
# shorter step lowers the reach at will, but the longest stable step gives averaging only q = 1, and acceleration
# q = 2. A method is optimal where it can reach the balance, and where the target does not saturate it.
#
# We let each method try every reach that it has, keep its best rate, and compare that with the optimal one.

# %%
decays, smoothnesses = np.meshgrid(np.linspace(1.01, 8, 141), np.linspace(0.005, 1.4, 141))
optimal = 2 * decays * smoothnesses / (2 * decays * smoothnesses + 1)


def best_rate(longest_reach):
    """The greatest p for which the risk is of order n^(−p), at each point of the map."""
    rates = np.zeros_like(optimal)
    for q in np.linspace(0, longest_reach, 2001):
        rates = np.maximum(rates, np.minimum(2 * np.minimum(smoothnesses, 1) * q, 1 - q / decays))
    return rates


edge = decays[0]
fig, axes = plt.subplots(1, 2, figsize=(11, 4.6), sharey=True)
for ax, (name, reach, formula, roughest) in zip(
    axes,
    [
        ("Averaging", 1, "r = (a − 1)/(2a)", (edge - 1) / (2 * edge)),
        ("Averaging with acceleration", 2, "r = (a − 2)/(4a)", (edge - 2) / (4 * edge)),
    ],
):
    shortfall = optimal - best_rate(reach)
    colors = ["#d5ecd4", *plt.get_cmap("Oranges")(np.linspace(0.1, 0.7, 5))]
    shades = ax.contourf(decays, smoothnesses, shortfall, [0, 0.001, 0.03, 0.1, 0.2, 0.3, 0.45], colors=colors)
    ax.plot(edge, roughest, "k", label=formula)
    ax.axhline(1, color="k", linestyle="--", label="r = 1")
    for height, words in [(1.25, "saturated"), (0.7, "optimal"), (0.07, "too rough")]:
        ax.text(6.5, height, words, ha="center", fontsize=12)
    tried = [(2 * m, (2 * k - 1) / (4 * m)) for m, k, _ in cases] if reach == 1 else []
    ax.plot(*np.transpose([*tried, (a, r)]), "C0o", label="our experiments")
    ax.set(xlabel="eigenvalue decay a", title=name, ylim=(0, 1.4))
    ax.legend(loc="center", bbox_to_anchor=(0.42, 0.57))
    assert np.all(shortfall[(roughest <= smoothnesses) & (smoothnesses <= 1)] < 0.001)
    assert np.all(shortfall[(smoothnesses < roughest - 0.05) | (smoothnesses > 1.05)] > 0.001)
axes[0].set_ylabel("smoothness r of the target")
fig.colorbar(shades, ax=axes, label="optimal exponent, less the method's best")
fig.savefig(OUT / "11_map.png")

# %% [markdown]
# Averaging is optimal for every target in the kernel's space (r ≥ ½) until it saturates. It loses when a very smooth
# kernel meets a rough target, since the directions that matter then have tiny eigenvalues. Acceleration wins back more
# than half of that band, and all of it for a ≤ 2. The theorems promise neither method a better rate above r = 1.
#
# ## When you do not know n
#
# On a stream there is no n to put in the rule. `online_step` gives row k the step that would suit a pass of k rows, and
# `partial_fit` takes the rows as they come.

# %%
X, y = sample(target, 3200, seed=0)
online = KernelRegressor(kernel, solver="asgd", lr=online_step(a=2, r=0.75, base=base), fit_intercept=False)
risks = []
for start, stop in [(0, 200), (200, 800), (800, 3200)]:
    risks.append(risk(online.partial_fit(X[start:stop], y[start:stop]), target))
    planned = risk(one_pass(kernel, averaged_step(stop, 2, 0.75, base), X[:stop], y[:stop]), target)
    print(f"{stop:5} rows: risk {risks[-1]:.1e} online, {planned:.1e} with n known in advance")
    assert risks[-1] < 2 * planned
assert risks[0] > risks[1] > risks[2]

# %% [markdown]
# Not knowing n costs nothing here. The online steps are even ahead, as they are longer, and we saw that the rule errs
# on the short side for this target.
#
# In practice a and r are unknown too, and one pass is the cheapest fit, not the most accurate. By default
# `KernelRegressor` solves a ridge regression, with a penalty chosen by cross-validation.
#
# ## On paper
#
# 1. Use the representer theorem to show that the minimizer of Σ(g(xᵢ) − yᵢ)²/(2n) + λ‖g‖²/2 has the coefficients (K +
#    nλI)⁻¹y, where K is the kernel matrix.
# 2. Balance the variance (γn)^(1/a)/n against the bias (γn)^(−2r), and derive the step and the rate of the lesson.
#
# ## Exercises
#
# In `tutorials/exercises/11_kernels.py` you write the pass, read a target's smoothness from its coefficients, and work
# out the rate of any step rule. Grade them with `python -m tutorials.check 11`.
#
# ## Sources
#
# The rates follow A. Dieuleveut, *Stochastic approximation in Hilbert spaces* (thesis defence, 2017), which presents
# joint work with F. Bach and N. Flammarion, and credits their optimality to Caponnetto and De Vito (2007). The slides
# end acceleration's range at r = (a − 2)/(2a); we use (a − 2)/(4a), where their step stops shrinking.
