# %% [markdown]
# # 5. Empirical and population risk
#
# We want a model that does well on data to come: a small **population risk** R(θ), the expected loss on a fresh
# example. All we can compute is the **empirical risk** Rₙ(θ), the mean loss on our n examples. This lesson measures
# the gap between the two, and draws a practical conclusion: there is a point past which optimizing is wasted work.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import optim

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})
rng = np.random.default_rng(0)

# %% [markdown]
# ## The smallest example
#
# Estimate a mean, with the loss ½(θ − z)². The population risk is least at E z, and the empirical risk at the sample
# mean z̄. Each sample gives a parabola of its own, with its bottom in a slightly wrong place. The price is the
# **excess risk** R(z̄) − min R = ½(z̄ − E z)², whose expectation is exactly Var(z)/(2n), for any distribution.
# Ours is exponential, with mean and variance 1.


# %%
def empirical_risk(theta, sample):
    return mg.mean((theta - sample) ** 2) / 2


thetas = np.linspace(0, 2, 100)
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
for i, sample in enumerate(rng.exponential(size=(6, 20))):
    best = optim.minimize(lambda theta, sample=sample: empirical_risk(theta, sample), 0.0)
    assert np.isclose(best.x, sample.mean())
    risks = mg.vmap(empirical_risk, in_axes=(0, None))(thetas, sample)
    left.plot(thetas, risks, color="C0", alpha=0.5, label=None if i else "empirical risks, n = 20")
    left.plot(best.x, best.value, "o", color="C0")
left.plot(thetas, ((thetas - 1) ** 2 + 1) / 2, "k", linewidth=2.5, label="population risk")
left.plot(1, 0.5, "ko")
left.set(xlabel="θ", ylabel="risk", title="Six samples, six minimizers")
left.legend()

sizes = 2 ** np.arange(1, 10)
excess = np.array([np.mean((rng.exponential(size=(4000, n)).mean(axis=1) - 1) ** 2) / 2 for n in sizes])
assert np.allclose(excess, 1 / (2 * sizes), rtol=0.15)
right.loglog(sizes, excess, "o", label="mean of 4,000 samples")
right.loglog(sizes, 1 / (2 * sizes), "k--", linewidth=1, label="Var / (2n)")
right.set(xlabel="sample size n", ylabel="excess risk", title="The price of a finite sample")
right.legend()
fig.savefig(OUT / "05_mean.png")

# %% [markdown]
# ## Three errors
#
# In general we choose a class of models, draw a sample, and run an optimizer for a while. Each of the three costs
# something. With R\* the least risk of any function at all, θ̂ the minimizer of Rₙ, and θ what the optimizer returns,
#
# $$R(\theta) - R^* = \underbrace{\min R - R^*}_{\text{approximation}} +
#   \underbrace{R(\hat\theta) - \min R}_{\text{estimation}} +
#   \underbrace{R(\theta) - R(\hat\theta)}_{\text{optimization}}.$$
#
# The class is too small, the sample is too small, and we stopped early.
#
# To see them, we need a problem whose population risk is known. Let x be uniform on [0, 1], and y = Σⱼ cⱼφⱼ(x) plus
# noise of deviation σ, with φⱼ(x) = √2·cos(πjx). These features are orthonormal, so for the loss
# ½(prediction − y)² the excess risk of coefficients θ is ½‖θ − c‖². Our class keeps the first d features. For now we
# optimize to the end, which leaves the first two errors.

# %%
NOISE = 0.5
j = np.arange(1, 101)
c = np.sin(2 * j) / j**1.5


def features(x, d):
    return np.sqrt(2) * np.cos(np.pi * np.outer(x, np.arange(1, d + 1)))


def draw_sample(n):
    x = rng.random(n)
    return x, features(x, len(c)) @ c + NOISE * rng.standard_normal(n)


def fit(x, y, d):
    return optim.minimize(optim.LinearSum(optim.losses.squared, features(x, d), y), np.zeros(d), optim.Newton())


n, widths = 120, np.array([1, 2, 3, 5, 8, 12, 17, 23, 30, 40])
samples = [draw_sample(n) for _ in range(20)]
fits = [[fit(x, y, d) for x, y in samples] for d in widths]
approximation = np.array([np.sum(c[d:] ** 2) / 2 for d in widths])
estimation = np.array([np.mean([np.sum((run.x - c[:d]) ** 2) / 2 for run in runs]) for d, runs in zip(widths, fits)])
total = approximation + estimation
best_width = widths[total.argmin()]
print(f"with {n} rows, the best class has {best_width} features")
assert widths[0] < best_width < widths[-1]

fig, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4))
grid = np.linspace(0, 1, 400)
left.plot(*samples[0], ".", color="0.7", label="a sample")
left.plot(grid, features(grid, len(c)) @ c, "k", label="the truth")
for d, color in [(1, "C4"), (best_width, "C2"), (40, "C3")]:
    left.plot(grid, features(grid, d) @ fit(*samples[0], d).x, color=color, linewidth=1.2, label=f"d = {d}")
left.set(xlabel="x", ylabel="y", ylim=(-3.5, 3.5), title="Too stiff, about right, too free")
left.legend(ncols=3, loc="lower left")
right.loglog(widths, approximation, "o-", label="approximation")
right.loglog(widths, estimation, "o-", label="estimation")
right.loglog(widths, total, "ko-", label="their sum")
right.loglog(widths, NOISE**2 * widths / (2 * n), "--", color="C1", linewidth=1, label="σ²d/(2n): the noise alone")
right.set(xlabel="features d", ylabel="excess risk", title=f"Mean of {len(samples)} samples of {n} rows")
right.legend()
fig.savefig(OUT / "05_errors.png")

# %% [markdown]
# A larger class approximates better and estimates worse. The dashed line is Var/(2n) once for each coefficient. The
# measured error leaves it at both ends: for small d the features left out act as more noise, and for large d some
# directions are barely sampled.
#
# ## Rademacher complexity
#
# For one fixed θ, Rₙ(θ) is within about 1/√n of R(θ). But θ̂ was chosen because it looks good on this sample, so we need
# the **uniform deviation**, sup (R − Rₙ) over the class. There is a way to gauge it without knowing R. Give each
# example a random sign sᵢ = ±1, and ask how well the class can line its losses up with pure noise:
#
# $$\text{Rad}_n = \mathbb E \sup_\theta \frac1n \sum_i s_i\, \text{loss}_i(\theta).$$
#
# The expected uniform deviation is at most 2·Radₙ. The reason is that R is the mean of Rₙ over a second, imaginary
# sample, and that swapping examples between two samples changes nothing but signs. For a loss in [0, 1], it follows
# that with probability 1 − p the estimation error is at most 4·Radₙ + √(2·log(2/p)/n).
#
# We test both on the classifiers "1 if x > t", with the loss 1 for a mistake. The true threshold is ½, and a fifth
# of the labels are flipped, so R(t) = 0.2 + 0.6·|t − ½|. With 101 thresholds, each supremum is a plain maximum.

# %%
thresholds = np.linspace(0, 1, 101)
population = 0.2 + 0.6 * abs(thresholds - 0.5)


def one_sample(x, flipped, signs):
    label = (x > 0.5) != flipped
    losses = mg.where((x > thresholds[:, None]) != label, 1.0, 0.0)  # one row for each threshold
    empirical = losses.mean(axis=1)
    return mg.max(population - empirical), mg.max((losses * signs).mean(axis=1)), mg.argmax(-empirical)


sizes, p = np.array([10, 25, 60, 150, 400]), 0.05
measured = []
for n in sizes:
    shape = (200, n)
    draws = rng.random(shape), rng.random(shape) < 0.2, rng.choice([-1.0, 1.0], shape)
    deviations, correlations, chosen = mg.vmap(one_sample)(*draws)
    measured.append([deviations.mean(), correlations.mean(), np.quantile(population[chosen] - 0.2, 1 - p)])
deviation, rademacher, estimation = np.transpose(measured)
guarantee = 4 * rademacher + np.sqrt(2 * np.log(2 / p) / sizes)
slope = np.polyfit(np.log(sizes), np.log(rademacher), 1)[0]
print(f"the Rademacher complexity falls as n^{slope:.2f}")
assert np.all(deviation <= 2 * rademacher) and np.all(estimation <= guarantee) and abs(slope + 0.5) < 0.1

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
left.loglog(sizes, 2 * rademacher, "k--", label="bound: 2 Rad, from random signs")
left.loglog(sizes, deviation, "o-", label="mean of 200 samples")
left.set(xlabel="sample size n", ylabel="sup (R − $R_n$)", title="The uniform deviation")
right.loglog(sizes, guarantee, "k--", label=r"bound: 4 Rad + $\sqrt{2 \log(2/p) / n}$")
right.loglog(sizes, estimation, "o-", label="95th percentile of 200 samples")
right.set(xlabel="sample size n", ylabel="estimation error", title="The guarantee for p = 0.05")
left.legend()
right.legend()
fig.savefig(OUT / "05_rademacher.png")

# %% [markdown]
# The first bound is tight to a small factor. The second holds with much room, and the error even falls faster than
# 1/√n: the bound must cover every distribution, and this one is kind.
#
# For least squares no signs are needed. Rₙ − R is a quadratic in θ, whose coefficients are the errors of three sample
# means: of φφᵀ, yφ and y². Each is of order 1/√n, and so is the uniform deviation over any ball ‖θ‖ ≤ c.
#
# ## Risk under a constraint
#
# Dropping features is one way to shrink a class. Another keeps them all, and minimizes Rₙ subject to ‖θ‖ ≤ ρ. If the
# features have ‖φ‖ ≤ B and the loss has a slope of at most G in the prediction, then Radₙ ≤ GBρ/√n, whatever the
# dimension.
#
# **Proof.** The slope costs a factor G (the contraction lemma, which we take on trust). What is left is the supremum of
# ⟨θ, Σsᵢφᵢ⟩/n over the ball, which is ρ‖Σsᵢφᵢ‖/n. The signs are independent, so the mean square of that norm is Σ‖φᵢ‖²
# ≤ nB². ∎
#
# So the radius trades approximation for estimation, as d did. And a constraint is a penalty in disguise. At a minimizer
# on the sphere, the gradient must point straight inwards, ∇Rₙ(θ) = −λθ with λ ≥ 0, which says that θ also minimizes the
# convex function Rₙ + λ‖θ‖²/2.

# %%
x, y = draw_sample(60)
Phi = features(x, 40)
radii = np.geomspace(0.2, 1.6, 8)
excess = []
for radius in radii:
    problem = optim.LinearSum(optim.losses.squared, Phi, y, penalty=optim.Ball(radius))
    theta = optim.minimize(problem, np.zeros(40), steps=20_000, tol=1e-7).x
    excess.append((np.sum((theta - c[:40]) ** 2) + np.sum(c[40:] ** 2)) / 2)
    strength = -theta @ Phi.T @ (Phi @ theta - y) / len(y) / (theta @ theta)  # λ
    ridge = np.linalg.solve(Phi.T @ Phi / len(y) + strength * np.eye(40), Phi.T @ y / len(y))
    assert strength > -1e-6 and np.allclose(theta, ridge, atol=1e-4)
assert min(excess) < min(excess[0], excess[-1]) / 1.5

fig, ax = plt.subplots(figsize=(6.5, 4))
ax.plot(radii, excess, "o-", label="the minimizer in the ball")
ax.axvline(np.linalg.norm(c), color="k", linestyle="--", linewidth=1, label="the length of the truth")
ax.set(xlabel="radius ρ", ylabel="excess risk", title="40 features and 60 rows, under a constraint")
ax.legend()
fig.savefig(OUT / "05_constraint.png")

# %% [markdown]
# ## When to stop optimizing
#
# An optimizer sees only Rₙ, and can push Rₙ(θ) − min Rₙ down to rounding. But once that gap is below the estimation
# error, further digits describe the accidents of the sample. We run gradient descent on the regression problem with
# 12 features, and `monitor` the one thing that it cannot see, R(θ) − min R.

# %%
d = 12
fig, axes = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True)
for ax, n in zip(axes, (100, 10_000)):
    x, y = draw_sample(n)
    exact = fit(x, y, d)
    floor = np.sum((exact.x - c[:d]) ** 2) / 2
    monitor = {"excess": lambda theta: np.sum((theta - c[:d]) ** 2) / 2}
    problem = optim.LinearSum(optim.losses.squared, features(x, d), y)
    run = optim.minimize(problem, np.zeros(d), optim.GD(0.1), steps=100, tol=0, record=range(101), monitor=monitor)

    gap, excess = run.history["value"] - exact.value, run.history["excess"]
    enough = np.argmax(gap < floor / 10)
    print(f"n = {n:,}: R − min R is {excess[enough]:.1e} after {enough} steps, and {floor:.1e} at the exact minimizer")
    assert excess[enough] < 2 * floor and gap[-1] < gap[enough] / 100

    ax.semilogy(gap, label="$R_n$(θ) − min $R_n$: what the optimizer sees")
    ax.semilogy(excess, label="R(θ) − min R: what we care about")
    ax.axhline(floor, color="k", linestyle="--", linewidth=1, label="estimation error")
    ax.axvline(enough, color="0.5", linestyle=":", label="the gap is a tenth of it")
    ax.set(xlabel="step", title=f"n = {n:,}")
axes[0].set(ylabel="excess risk")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
fig.savefig(OUT / "05_stopping.png")

# %% [markdown]
# Past the dotted line the optimizer gains digit after digit, and the model gains next to nothing. It can even lose: the
# optimization term R(θ) − R(θ̂) may be negative, which is why stopping early can help. In practice held-out rows stand
# in for R, and `minimize(..., validation=, patience=)` stops when they no longer improve.
#
# So an accuracy of order 1/√n in general, or d/n for least squares, is all that learning asks of an optimizer. That is
# the case for the cheap, rough steps of stochastic gradient descent in lesson 8.
#
# ## On paper
#
# 1. Prove that the estimation error R(θ̂) − min R is at most 2·sup |R − Rₙ|.
# 2. Show that the training loss flatters: E min Rₙ ≤ min R. By how much does it, for the mean of the first section?
#
# ## Exercises
#
# Split an excess risk into its three errors, beat the sample mean, and compute two Rademacher complexities. Fill in
# `tutorials/exercises/05_risk.py`, and grade it with `python -m tutorials.check 05`.
#
# ## Sources
#
# J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025), and A. Dieuleveut, *Stochastic
# approximation in Hilbert spaces* (thesis defence, 2017).
