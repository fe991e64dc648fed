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
# large enough: on f = μx²/2 the gap falls as k^(−2μc) when 2μc < 1, and as log k/k at the threshold. For any schedule,
# `bound` applies the inequality for one step k times over, and on this f that is exact.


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
    promised = bound(optim.SGD(power(c, 1)), k, L=1, mu=1, gap=4.5, sigma=1)
    right.loglog(k, promised, "--", color=line.get_color(), linewidth=1)
    assert abs(late_slope(k, gaps) - predicted) < 0.06 and np.allclose(gaps, promised, rtol=4 * np.sqrt(2 / COPIES))
right.set(xlabel="step k", ylabel="mean gap", title="Steps c/(k + 1), with their bounds dashed")
right.legend()
fig.savefig(OUT / "08_floor.png")

# %% [markdown]
# On the left, a tenth of the step gives a tenth of the floor, and takes ten times as long to reach it. At γ = 1 the
# bound is exact. On the right, guessing μ too high, and so c too low, costs not a constant but the rate itself.
#
# ## Two lemmas that do the work
#
# Nearly every proof about SGD has two halves. The first finds an inequality for one step, as we just did. The second
# forgets SGD, and asks what any sequence rₖ ≥ 0 that obeys such an inequality must do. Two lemmas cover most cases.
#
# **Robbins and Siegmund's lemma says that a run converges.** Suppose that, given everything up to step k,
#
# $$\mathbb E\, r_{k+1} \le (1 + \alpha_k)\, r_k - a_k + \beta_k,$$
#
# where no term is negative, and Σαₖ and Σβₖ are finite. Then with probability 1, rₖ has a limit and Σaₖ is finite.
# Up to pushes whose total is finite, rₖ falls on average and cannot pass 0, so it can only pay for so much progress aₖ.
#
# For SGD, take the gap as rₖ, aₖ = γₖ‖∇f(xₖ)‖²/2 and βₖ = Lγₖ²σ²/2. The condition Σγₖ² < ∞ is just what the lemma asks
# for. It answers that f(xₖ) settles and that Σγₖ‖∇f(xₖ)‖² is finite, and as Σγₖ = ∞, the gradient cannot stay away
# from 0. No convexity is needed. But the limit may differ from run to run, and nothing is said of speed.
#
# Two corollaries sharpen this. The gradient changes by about γₖ a step, so it cannot dart away from 0 and back without
# paying in Σγₖ‖∇f‖²: along a bounded run it tends to 0. And if the progress is a share of rₖ itself, aₖ = cₖrₖ with
# Σcₖ = ∞, the limit of rₖ can only be 0.
#
# Nothing here needs h to be a gradient. Any smooth Lyapunov function V can stand in for the gap, provided that
# ⟨∇V, h⟩ ≥ κ‖∇V‖² and ‖h‖² ≤ τ(1 + ‖∇V‖²). So each theorem of this lesson about smooth or Łojasiewicz functions has a
# twin for Robbins-Monro, with κγ for the gain and τ + σ² for the noise.
#
# **Chung's lemmas say how fast.** They are about plain numbers, such as rₖ = EΔₖ under the Łojasiewicz condition. Let
#
# $$r_{k+1} \le \left(1 - \frac{A}{k^s}\right) r_k + \frac{B}{k^{s + p}}, \qquad A, B, p > 0.$$
#
# | Case | For large k, rₖ is at most | Because |
# |---|---|---|
# | 0 < s < 1 | about (B/A)/kᵖ | the start is soon forgotten, and rₖ sits where gain and harm cancel |
# | s = 1, A > p | about B/((A − p)kᵖ) | the same, but rₖ lags behind that falling level |
# | s = 1, A = p | of order log k/kᵖ | the noise of every decade of steps counts alike |
# | s = 1, A < p | of order 1/k^A | the start fades more slowly than the noise |
#
# On x²/2 with σ = 1, the steps c/kˢ give A ≈ 2c, B = c²/2 and p = s. So the last three rows are the threshold 2μc = 1
# of the previous figure. The first row is the way round it: with s < 1, any c gets the rate 1/kˢ in the end.


# %%
def wells(x):
    return 1 - mg.cos(2 * x) + x * x / 10  # for each coordinate: a deep well at 0, and shallower ones beside it


steps, lr = np.arange(3001), power(0.2, 0.7)
noisy_wells = optim.Noisy(lambda x: wells(x).sum(), 2.0)  # its curvature is at most 4.2
path = optim.minimize(noisy_wells, np.full(12, 1.65), optim.SGD(lr), steps=steps[-1], record=steps).history["x"]
heights, gradients = np.asarray(wells(path)), mg.grad(lambda x: wells(x).sum())(path)
progress = np.cumsum(0.2 / (steps[:, None] + 1) ** 0.7 * gradients**2 / 2, axis=0)

fig, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 4))
left.semilogx(steps + 1, heights, linewidth=0.8)
left.set(xlabel="step k + 1", ylabel="f(xₖ), in twelve runs", title="Robbins-Siegmund: each run has a limit")
middle.semilogx(steps + 1, progress, linewidth=0.8)
middle.set(xlabel="step k + 1", ylabel="a₀ + … + aₖ", title="and a finite total of progress")
assert np.ptp(heights[-1000:], axis=0).max() < 0.1 and np.ptp(heights[-1]) > 0.5
assert np.all(progress[-1] - progress[-1000] < 0.02 * progress[-1])

for c, s in [(0.25, 1), (0.25, 0.6), (2, 1)]:
    gaps = mean_gap(bowl, 1.0, 3.0, optim.SGD(power(c, s)), k)
    (line,) = right.loglog(k, gaps, label=f"γₖ = {c}/(k + 1)^{s}")
    A, B = 2 * c, c**2 / 2
    if s < 1 or A > 1:  # the two cases in which the lemma gives the constant too
        promised = B / (A if s < 1 else A - 1) / k**s
        right.loglog(k, promised, "--", color=line.get_color(), linewidth=1)
        assert abs(gaps[-1] / promised[-1] - 1) < 4 * np.sqrt(2 / COPIES)
right.set(xlabel="step k", ylabel="mean gap", title="Chung: the rate and its constant, dashed")
right.legend()
fig.savefig(OUT / "08_lemmas.png")

# %% [markdown]
# The twelve runs start on a ridge, and the noise decides which well each ends in. On the right, c = 0.25 is too small
# for steps of order 1/k, and does well with the exponent 0.6.
#
# ## Without convexity
#
# In those wells we cannot hope for the lowest point, only for a flat one. Add up the inequality for one step over
# i < k. In all, f cannot fall by more than Δ₀, so the gradient cannot have been large throughout:
#
# $$\min_{i<k} \mathbb E \|\nabla f(x_i)\|^2 \le \frac{\Delta_0 + L\sigma^2 \sum_i \gamma_i^2 / 2}
# {\sum_i \gamma_i (1 - L\gamma_i/2)}.$$
#
# A constant step leaves a floor of about γLσ²/2. If you know that you will take K steps, γ = c/√K balances the two
# terms, and gives 1/√K. If you do not, γₖ = c/√(k + 1) costs only a factor log k more. `compare` draws this bound with
# `on="gradient"`, once we state L and min f.

# %%
methods = {"γ = 0.2": optim.SGD(0.2), "γ = 0.2/√3000": optim.SGD(0.2 / 3000**0.5)}
methods["γₖ = 0.2/√(k + 1)"] = optim.SGD(power(0.2, 0.5))
runs = optim.compare(noisy_wells, np.full(COPIES, 1.0), methods, steps=3000, record=k)

fig, ax = plt.subplots(figsize=(7.5, 4.5))
runs.plot("step", optimum=0, ax=ax, on="gradient", L=4.2)
ax.set(xscale="log", xlim=(1, 3000), ylim=(3, 1e7), title="A flat point of a function with many wells")
fig.savefig(OUT / "08_nonconvex.png")

for name, run in runs.items():
    known = {"L": 4.2, "gap": run.history["value"][0], "sigma": 2 * np.sqrt(COPIES)}
    assert np.min(run.history["grad_norm"] ** 2) < bound(methods[name], 3000, on="gradient", **known)

# %% [markdown]
# ## A rule that needs no μ
#
# So steps c/√(k + 1) are slower but safe. If f is convex, they also close the gap. The average of the iterates, each
# weighted by its step, has
#
# $$\mathbb E \Delta \le \frac{D^2 + \sigma^2 \sum_i \gamma_i^2}{2 \sum_i \gamma_i}, \qquad D = \|x_0 - x^*\|.$$
#
# **Proof.** Expand E‖xᵢ₊₁ − x\*‖². For γᵢ ≤ 1/L the term γᵢ²‖∇f‖² eats at most half of the gain 2γᵢ⟨∇f, xᵢ − x\*⟩,
# which is at least 2γᵢΔᵢ. So γᵢEΔᵢ is at most the fall in the squared distance, plus γᵢ²σ². Add these up, and apply
# Jensen's inequality. That gives the bound up to a factor 2, which a sharper count removes. ∎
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
# ## Every run settles
#
# For convex f, more is true than a small gap on average. If f is L-smooth and has a minimizer, Σγₖ = ∞ and Σγₖ² < ∞,
# then with probability 1 the iterates themselves converge to a minimizer. Which one is left to chance.
#
# **Proof.** Let rₖ = ‖xₖ − x\*‖² for a minimizer x\*, and expand one step. The noise has mean 0, convexity gives
# ⟨∇f(xₖ), xₖ − x\*⟩ ≥ Δₖ, and smoothness gives ‖∇f(xₖ)‖² ≤ L²rₖ. So
#
# $$\mathbb E\, r_{k+1} \le (1 + L^2 \gamma_k^2)\, r_k - 2\gamma_k \Delta_k + \gamma_k^2 \sigma^2.$$
#
# By Robbins and Siegmund, rₖ has a limit and ΣγₖΔₖ is finite. That holds at once for a countable dense set of
# minimizers, and so for all. The run is then bounded, and as Σγₖ = ∞, some of its iterates tend to a minimizer z. The
# distance to z has a limit, which can only be 0. ∎
#
# Here every point of [−1, 1] is a minimizer. The second rule has Σγₖ² = ∞: its gap closes too, but it never stops
# wandering.


# %%
def tub(x):
    return (mg.relu(abs(x) - 1) ** 2).sum() / 2


fig, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True)
record = np.unique(np.geomspace(1, 10_000, 200).astype(int))
wandering = []
for ax, exponent in zip(axes, [0.8, 0.4]):
    method = optim.SGD(power(0.9, exponent))
    path = optim.minimize(optim.Noisy(tub, 1.0), np.full(20, 2.0), method, steps=10_000, record=record).history["x"][1:]
    wandering.append(np.ptp(path[record > 5000], axis=0).mean())
    assert abs(path[-1]).max() < 1.3 and np.ptp(path[-1]) > 0.5
    ax.axhspan(-1, 1, color="0.92")
    ax.semilogx(record, path, linewidth=0.7)
    ax.set(xlabel="step k", title=f"γₖ = 0.9/(k + 1)^{exponent}")
axes[0].set_ylabel("xₖ in twenty runs; minimizers in grey")
fig.savefig(OUT / "08_iterates.png")

print("range of a run over its second half:", np.round(wandering, 2))
assert wandering[0] < 0.15 and wandering[1] > 1

# %% [markdown]
# ## Online learning
#
# So far only the final answer was judged. An online learner is judged all along: it commits to xᵢ₋₁, then meets the
# observation zᵢ and pays for it, and only then takes its step. Its score is the **cumulative loss**
#
# $$\frac1k \sum_{i=1}^k \ell(x_{i-1}, z_i).$$
#
# Each zᵢ is still unseen when it is scored, so this is a test error that needs no held-out rows. For independent
# observations, its expectation is the mean population risk of x₀, …, xₖ₋₁. If the loss is convex, the risk of their
# average is no higher: a good online learner gives a good final answer too.
#
# Take ℓ = (x − z)²/2, where z has mean 1 and variance 1, so that the least risk is ½. With γₖ = 1/(k + 1), xₖ is the
# mean of the observations so far, and lesson 5 gave its excess risk, 1/(2k). Adding these up from x₀ = 0, the
# cumulative loss exceeds ½ by about log k/(2k): early mistakes stay on the bill. A constant step never gets below the
# excess γ/(2(2 − γ)). But it keeps listening, which pays when the world changes.

# %%
seen = np.arange(1, 1001)
noise = np.random.default_rng(0).standard_normal((len(seen), COPIES))
worlds = {"The mean stays at 1": np.ones(len(seen)), "The mean jumps to 2 at k = 300": np.where(seen < 300, 1.0, 2.0)}
learners = {"γₖ = 1/(k + 1)": lambda k: 1 / (k + 1), "γ = 0.1": lambda k: 0.1}

fig, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
bills = []
for ax, (title, mean) in zip(axes, worlds.items()):
    for name, lr in learners.items():
        x, paid = np.zeros(COPIES), []
        for i, z in enumerate(mean[:, None] + noise):
            paid.append(np.mean((x - z) ** 2 - noise[i] ** 2) / 2)  # beyond what one who knows the mean pays
            x = x - lr(i) * mg.grad(bowl)(x - z)
        bills.append(np.cumsum(paid) / seen)
        ax.loglog(seen, bills[-1], label=name)
    ax.set(xlabel="observations k", title=title)
harmonic = np.cumsum(1 / np.maximum(seen - 1, 1)) / (2 * seen)
axes[0].loglog(seen, harmonic, "k--", linewidth=1, label="(1 + 1 + 1/2 + … + 1/(k − 1))/(2k)")
axes[0].axhline(0.1 / (2 * 1.9), color="k", linestyle=":", linewidth=1, label="γ/(2(2 − γ))")
axes[0].set_ylabel("cumulative loss, less that of the true mean")
axes[0].legend()
fig.savefig(OUT / "08_online.png")

assert np.isclose(bills[0][-1], harmonic[-1], rtol=0.1)
assert bills[0][-1] < bills[1][-1] / 5 and bills[3][-1] < bills[2][-1] / 3

# %% [markdown]
# The shrinking step is the best in a world that stands still, and the slowest to notice that it has moved.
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
# If the batches grow, the noise σₖ vanishes, and a constant step γ ≤ 1/L can converge. For convex f, find an energy
# that exact steps never raise: kγΔₖ + ‖xₖ − x*‖²/2 does for gradient descent. Noise adds its variance at each step, so
#
# $$\mathbb E \Delta_k \le \frac{D^2 + \gamma^2 \sum_{i<k} \sigma_i^2 (1 + (i + 1) L\gamma)}{2\gamma k}.$$
#
# SGD regains the 1/k of gradient descent if Σkσₖ² < ∞. In Nesterov's energy the gap has the weight k², and so has the
# noise. His update on G regains 1/k², but asks for more: Σk²σₖ² < ∞, for which Σkσₖ < ∞ is enough. Inertia remembers
# errors as well as it remembers gradients. (An error that may be biased is bounded through its product with the
# distance to x\*. A discrete Gronwall lemma unties that: if aₖ² ≤ c + Σbᵢaᵢ, then aₖ ≤ √c + Σbᵢ. That proof needs
# Σkσₖ < ∞.)
#
# Here the curvatures span all scales, as in lesson 7.

# %%
curvatures = np.logspace(-8, 0, COPIES)
k = log_steps(2000)


def flat(x):
    return (curvatures * x * x).sum() / 2


fig, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
noises = {"σₖ = 0.01/(k + 1)^2.1": power(0.01, 2.1), "σₖ = 0.01": 0.01}
slopes = []
for ax, (title, sigma) in zip(axes, noises.items()):
    for name, method in {"SGD": optim.SGD(1.0), "AcceleratedSGD": optim.AcceleratedSGD(1.0)}.items():
        gaps = mean_gap(flat, sigma, 1.0, method, k)
        slopes.append(late_slope(k, gaps))
        (line,) = ax.loglog(k, gaps, label=name)
        promised = bound(method, k, L=1, D=1, sigma=sigma)
        ax.loglog(k, promised, "--", color=line.get_color(), linewidth=1, label="its bound")
        assert np.all(gaps <= promised)
    ax.set(xlabel="step k", title=title)
axes[0].set_ylabel("mean gap")
axes[0].legend()
fig.savefig(OUT / "08_vanishing_noise.png")

print("slopes with vanishing noise:", np.round(slopes[:2], 2), "and with lasting noise:", np.round(slopes[2:], 2))
assert np.allclose(slopes[:2], [-1, -2], atol=0.1) and slopes[3] > 0.5

# %% [markdown]
# Under lasting noise the accelerated method does not even have a floor: its friction fades, and its gap grows. Both
# bounds grow, but SGD's is only pessimistic: it counts each error as if it were never corrected.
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
# ## On paper
#
# 1. Run SGD on (x − z)²/2 with the steps γₖ = 1/(k + 1), from any start. Prove that xₖ is the mean of the first k
#    observations.
# 2. Find the exact floor of the expected gap for a constant step γ on f = μx²/2, with noise of variance σ². When does
#    it equal the lesson's bound?
#
# ## Exercises
#
# In `tutorials/exercises/08_sgd.py` you design a noisy equation, predict SGD's error exactly, choose a step from the
# bound, and write a rule that mends a flaw of Adam. Grade them with `python -m tutorials.check 08`.
#
# ## Sources
#
# The bounds, the rates of Robbins-Monro, the two lemmas and the cumulative loss follow J. Fadili, *Stochastic
# optimization in machine learning* (CIMPA school, 2025). For proofs of the lemmas he refers to Robbins and Siegmund's
# paper on almost supermartingales, and to chapter 2 of B. Polyak's *Introduction to optimization*.
