# %% [markdown]
# # 8. Robbins-Monro and SGD
#
# An exact gradient costs a pass over all the data. The gradient of one row costs almost nothing, and is right on
# average. This lesson is about the price of that noise, and the ways to pay less: smaller steps, larger batches, and a
# step for each coordinate.
#
# Theorems about noise speak of expectations. To measure one, we use a trick throughout: a function that is a sum over
# coordinates is many independent problems, so one run in 1,000 dimensions is 1,000 runs in one.

# %%
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
import optim
from optim.schedules import power
from optim.theory import bound

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

COPIES = 1000


def log_steps(last):
    """About 40 step counts from 1 to `last`, evenly spaced on a logarithmic axis."""
    return np.unique(np.geomspace(1, last, 40).round().astype(int))


def late_slope(k, values):
    """The p for which the values behave like kᵖ, over the last factor of 10 in k."""
    late = k >= k[-1] / 10
    return np.polyfit(np.log(k[late]), np.log(values[late]), 1)[0]


# %% [markdown]
# ## Finding a root that you cannot see
#
# Robbins and Monro (1951) wanted to solve h(x) = 0, given only noisy readings of h. Their answer is to step against
# each reading, x ← x − γₖ(h(x) + noise), with steps such that
#
# - Σγₖ = ∞, so that x can travel any distance, and
# - Σγₖ² < ∞, so that all the noise it ever takes in has a finite variance.
#
# If some measure of the distance to the root (a Lyapunov function) falls along −h, x converges with probability 1.
# h need not be a gradient. For example, the 90% quantile of a stream of numbers z is the root of P(z ≤ x) − 0.9, and
# each z gives the reading [z ≤ x] − 0.9. No z is ever stored.

# %%
quantile = np.log(10)  # of the exponential distribution
rules = {
    "4/(k + 1)^0.8: both conditions hold": power(4, 0.8),
    "0.3: Σγₖ² is infinite": 0.3,
    "1/(k + 1)²: Σγₖ is finite": power(1, 2),
}


def reading(x, z):
    return (z <= x) - 0.9


def waiting_times(rng, n):
    return (rng.exponential(size=(n, 100)),)


fig, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True)
misses = []
for ax, (name, lr) in zip(axes, rules.items()):
    record = np.unique(np.geomspace(1, 10_000, 150).astype(int))
    run = optim.find_root(reading, np.zeros(100), waiting_times, optim.SGD(lr), steps=10_000, record=record)
    ax.semilogx(record, run.history["x"][1:, :8], linewidth=0.8)
    ax.axhline(quantile, color="k", linestyle="--", label="the quantile")
    ax.set(title=f"γₖ = {name}", xlabel="readings k")
    misses.append(np.sqrt(np.mean((run.x - quantile) ** 2)))
axes[0].set_ylabel("xₖ, in eight runs")
axes[2].legend()
fig.savefig(OUT / "08_quantile.png")

print("typical final error:", np.round(misses, 3))
assert 5 * misses[0] < min(misses[1:])

# %% [markdown]
# ## The noise floor
#
# Stochastic gradient descent is Robbins-Monro with h = ∇f: x ← x − γG, where G is unbiased and has a variance of at
# most σ². Put that step into the descent lemma of lesson 6, with γ ≤ 1/L, and take expectations:
#
# $$\mathbb E f(x_{k+1}) \le f(x_k) - \frac\gamma2 \|\nabla f(x_k)\|^2 + \frac{L\gamma^2\sigma^2}{2}.$$
#
# The gain is of order γ and fades near the minimum. The harm is of order γ² and stays. Under the Łojasiewicz
# condition ‖∇f‖² ≥ 2μ(f − min f), the gap Δₖ = f(xₖ) − min f therefore falls geometrically, but only to a floor:
#
# $$\mathbb E \Delta_k \le (1 - \mu\gamma)^k \Delta_0 + \frac{\gamma L \sigma^2}{2\mu}.$$
#
# To get through the floor, the step must shrink. γₖ = c/(k + 1) gives the best possible order, 1/k, but only if c is
# large enough: on f = μx²/2 the gap falls as k^(−2μc) when 2μc < 1, and as log k/k at the threshold. For a
# general f, ask for μc > 1.


# %%
def bowl(x):
    return (x * x).sum() / 2  # L = μ = 1


def mean_gap(f, sigma, start, method, k):
    """E f(xₖ) for one coordinate, at each of the steps k."""
    run = optim.minimize(optim.Noisy(f, sigma), np.full(COPIES, start), method, steps=k[-1], record=k)
    return run.history["value"][1:] / COPIES


k = log_steps(3000)
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
for lr in [1.0, 0.1, 0.01]:
    gaps = mean_gap(bowl, 1.0, 3.0, optim.SGD(lr), k)
    promised = bound(optim.SGD(lr), k, L=1, mu=1, gap=4.5, sigma=1)
    (line,) = left.loglog(k, gaps, label=f"γ = {lr}")
    left.loglog(k, promised, "--", color=line.get_color(), linewidth=1)
    assert np.all(gaps <= promised * (1 + 4 * np.sqrt(2 / COPIES)))  # four standard errors of our mean
left.set(xlabel="step k", ylabel="mean gap", title="Constant steps, with their bounds dashed")
left.legend()

for c in [0.1, 0.25, 2.0]:
    gaps = mean_gap(bowl, 1.0, 3.0, optim.SGD(power(c, 1)), k)
    predicted = -min(2 * c, 1)
    (line,) = right.loglog(k, gaps, label=f"c = {c}: slope {late_slope(k, gaps):.2f}, theory {predicted:.2f}")
    right.loglog(k, gaps[-1] * (k / k[-1]) ** predicted, "--", color=line.get_color(), linewidth=1)
    assert abs(late_slope(k, gaps) - predicted) < 0.06
right.set(xlabel="step k", ylabel="mean gap", title="Steps c/(k + 1), with the predicted slopes dashed")
right.legend()
fig.savefig(OUT / "08_floor.png")

# %% [markdown]
# On the left, a tenth of the step gives a tenth of the floor, and takes ten times as long to reach it. At γ = 1 the
# bound is exact. On the right, guessing μ too high, and so c too low, costs not a constant but the rate itself.
#
# ## A rule that needs no μ
#
# Steps c/√(k + 1) are slower but safe. Without convexity they still bring the least E‖∇f‖² down as log k/√k. With it,
# the average of the iterates, each weighted by its step, has
#
# $$\mathbb E \Delta \le \frac{D^2 + \sigma^2 \sum_i \gamma_i^2}{2 \sum_i \gamma_i}, \qquad D = \|x_0 - x^*\|.$$
#
# We try it on √(1 + x²) − 1, which is convex and 1-smooth, but almost straight far from 0.


# %%
def funnel(x):
    return (mg.sqrt(1 + x * x) - 1).sum()


safe = optim.Averaged(optim.SGD(power(0.9, 0.5)), weights="lr")
gaps, promised = mean_gap(funnel, 1.0, 10.0, safe, k), bound(safe, k, L=1, D=10, sigma=1)
hasty = mean_gap(funnel, 1.0, 10.0, optim.SGD(power(0.9, 1)), k)

fig, ax = plt.subplots(figsize=(6.5, 4))
ax.loglog(k, gaps, label="0.9/√(k + 1), weighted average")
ax.loglog(k, promised, "C0--", linewidth=1, label="its bound")
ax.loglog(k, mean_gap(funnel, 1.0, 10.0, safe.method, k), label="0.9/√(k + 1), last iterate")
ax.loglog(k, hasty, label="0.9/(k + 1), last iterate")
ax.set(xlabel="step k", ylabel="mean gap", title="Convex, but not strongly convex")
ax.legend()
fig.savefig(OUT / "08_step_rules.png")

assert np.all(gaps <= promised) and hasty[-1] > promised[-1]

# %% [markdown]
# The steps 0.9/(k + 1) add up to less than 8 here, and the start is 10 away. The weighted average keeps its promise,
# though it pays for remembering the early iterates. Lesson 10 comes back to averaging.
#
# ## Batches
#
# The mean of b rows, drawn with replacement, has 1/b of one row's variance. Drawn without replacement from n rows, it
# has (n − b)/(b(n − 1)) of it, which is 0 at b = n. To watch the noise itself, take a step of 1 on the loss
# (x − y)²/2: each iterate is then exactly the mean of the last batch.

# %%
n = 60
y = np.random.default_rng(0).normal(size=(n, 100))  # 100 problems at once
mean_of_y = optim.FiniteSum(lambda x, y: ((x - y) ** 2).sum(axis=1) / 2, y)
sizes = np.array([1, 3, 10, 20, 30])
every_size = np.arange(1, n)
formulas = {"replace": lambda b: 1 / b, "shuffle": lambda b: (n - b) / (b * (n - 1))}

fig, ax = plt.subplots(figsize=(6.5, 4))
for sampling, formula in formulas.items():
    shares = []
    for b in sizes:
        options = {"steps": 30, "record": range(31), "batch_size": b, "sampling": sampling}
        batch_means = optim.minimize(mean_of_y, np.zeros(100), optim.SGD(1.0), **options).history["x"][1:]
        shares.append(np.mean((batch_means - y.mean(axis=0)) ** 2 / y.var(axis=0)))
    (dots,) = ax.loglog(sizes, shares, "o", label=f'sampling="{sampling}"')
    ax.loglog(every_size, formula(every_size), "--", color=dots.get_color(), linewidth=1, label="its formula")
    assert np.allclose(shares, formula(sizes), rtol=0.1)
ax.set(xlabel=f"batch size b, of n = {n} rows", ylabel="variance, relative to one row", title="The noise of a batch")
ax.legend()
fig.savefig(OUT / "08_batches.png")

# %% [markdown]
# A batch of b costs b gradients and lowers the floor b times, just as a step of γ/b does. So batches save no
# arithmetic. They save time, where b rows can be processed at once.
#
# ## Noise that dies away
#
# If the batches grow, the noise σₖ vanishes, and a constant step can converge. For convex f, SGD regains the 1/k of
# gradient descent if Σkσₖ² < ∞. Nesterov's update on G regains 1/k², but asks for much more: Σkσₖ < ∞. Inertia
# remembers errors as well as it remembers gradients. Here the curvatures span all scales, as in lesson 7.

# %%
curvatures = np.logspace(-8, 0, COPIES)
k = log_steps(2000)


def flat(x):
    return (curvatures * x * x).sum() / 2


fig, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
noises = {"σₖ = 0.01/(k + 1)^2.1": power(0.01, 2.1), "σₖ = 0.01": 0.01}
slopes = []
for ax, (title, sigma) in zip(axes, noises.items()):
    for name, method, exact in [
        ("SGD", optim.SGD(1.0), optim.GD(1.0)),
        ("AcceleratedSGD", optim.AcceleratedSGD(1.0), optim.Nesterov(1.0)),
    ]:
        gaps = mean_gap(flat, sigma, 1.0, method, k)
        slopes.append(late_slope(k, gaps))
        (line,) = ax.loglog(k, gaps, label=name)
        ax.loglog(k, bound(exact, k, L=1, D=1), "--", color=line.get_color(), linewidth=1, label="bound without noise")
    ax.set(xlabel="step k", title=title)
axes[0].set_ylabel("mean gap")
axes[0].legend()
fig.savefig(OUT / "08_vanishing_noise.png")

print("slopes with vanishing noise:", np.round(slopes[:2], 2), "and with lasting noise:", np.round(slopes[2:], 2))
assert np.allclose(slopes[:2], [-1, -2], atol=0.1) and slopes[3] > 0.5

# %% [markdown]
# Under lasting noise the accelerated method does not even have a floor: its friction fades, and its gap grows.
#
# ## A step for each coordinate, and a rule of your own
#
# One γ must suit the steepest coordinate, and is then far too short for the rest. Adaptive rules divide each coordinate
# of G by its own typical size:
#
# - **AdaGrad** (Duchi, Hazan and Singer, 2011): x ← x − γG/√ΣG², summed over the past. Under steady noise the sum grows
#   as k, so the rule 1/√k comes for free.
# - **Adam** (Kingma and Ba, 2015): x ← x − γm/√v, where m and v are moving averages of G and G², corrected for their
#   start at 0. It forgets, so its step does not shrink unless γ does.
#
# The bluntest such rule keeps only the sign of a moving average. To make it a method, subclass `optim.Rule`: `init`
# gives the state of one array of parameters, and `update` takes one step. Written in tensor ops, it is compiled with
# the loss and the loop, like any built-in rule.


# %%
@dataclass(frozen=True)
class SignMomentum(optim.Rule):
    lr: float = 0.01
    decay: float = 0.9

    def init(self, x):
        return mg.zeros_like(x)

    def update(self, x, g, average, lr, k):
        average = self.decay * average + (1 - self.decay) * g
        return x - lr * mg.sign(average), average


# %% [markdown]
# The test is a regression whose columns range in size from 1 to 1,000, so that its curvatures span a factor of a
# million. Every true weight is ±1.

# %%
rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 10)) * np.logspace(0, 3, 10)
weights = rng.choice([-1.0, 1.0], size=10)
problem = optim.LinearSum(optim.losses.squared, X, X @ weights + rng.normal(size=2000))
least = optim.minimize(problem, np.zeros(10), optim.Newton()).value

methods = {
    "SGD": optim.SGD(1 / optim.theory.constants(problem).L),
    "AdaGrad": optim.AdaGrad(0.3),
    "Adam": optim.Adam(0.03),
    "SignMomentum": SignMomentum(power(0.3, 0.8)),
}
runs = optim.compare(problem, np.zeros(10), methods, epochs=20, batch_size=32)

fig, ax = plt.subplots(figsize=(6.5, 4))
runs.plot(optimum=least, ax=ax)
ax.set_title("Columns of very different sizes")
fig.savefig(OUT / "08_adaptive.png")

errors = {name: np.abs(run.x - weights) for name, run in runs.items()}
for name, error in errors.items():
    print(f"{name:12}  error in the weight of the largest column {error[-1]:.4f}, of the smallest {error[0]:.4f}")
assert errors["SGD"][0] > 0.9
assert all(runs[name].value < runs["SGD"].value / 20 for name in ["AdaGrad", "Adam", "SignMomentum"])

# %% [markdown]
# SGD fits the large columns at once, and has hardly begun on the small ones. The other three move every weight at a
# similar pace. Their order among themselves depends on the steps that we chose. And they only rescale the axes: a
# narrow valley that runs diagonally, as correlated columns make, is as hard for them as for SGD.
#
# ## Exercises
#
# In `tutorials/exercises/08_sgd.py` you design a noisy equation, predict SGD's error exactly, choose a step from the
# bound, and write a rule that mends a flaw of Adam. Grade them with `python -m tutorials.check 08`.
#
# ## Sources
#
# The bounds and the rates of Robbins-Monro follow J. Fadili, *Stochastic optimization in machine learning* (CIMPA
# school, 2025).
