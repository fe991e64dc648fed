# %% [markdown]
# # 12. SGD as a Markov chain
#
# With a constant step γ, SGD never converges. But the next iterate depends only on the present one and on a fresh row,
# by a rule that never changes. That is a Markov chain, and a Markov chain can converge in another sense: its
# *distribution* settles. This lesson asks how fast it does, how wide the resulting cloud is, and where its centre lies.
# The centre is not quite the optimum, and knowing how it misses lets us cancel the miss.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.linalg import solve_continuous_lyapunov

import minigrad as mg
import optim
from optim.schedules import power
from optim.theory import constants, drift

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

truth = np.array([1.0, -1.0, 0.5, -0.5])


def sample(rng, n):
    X = rng.standard_normal((n, 4))
    return X, 1.0 * (rng.logistic(size=n) < X @ truth)


def loss(theta, X, y):
    return optim.losses.logistic(X @ theta, y)


stream = optim.Stream(loss, sample)  # a logistic regression whose optimum θ* is `truth`

# %% [markdown]
# ## It forgets its start
#
# Run two chains from different points *on the same rows*. The noise pushes both alike, and each step on a convex row
# draws them together. If the rows are L-smooth, their mean is μ-strongly convex, and γ < 1/L, a step multiplies the
# expected squared distance by at most 1 − 2μγ(1 − γL).
#
# **Proof.** Let u be the difference of the chains, and v that of their gradients on the drawn row. A step turns ‖u‖²
# into ‖u‖² − 2γ⟨u, v⟩ + γ²‖v‖². A smooth convex row has ‖v‖² ≤ L⟨u, v⟩, so the step takes off at least 2γ(1 − γL)⟨u,
# v⟩. And over the rows, the mean of ⟨u, v⟩ is at least μ‖u‖². ∎
#
# Now imagine that the second chain was started in the stationary distribution, where it stays for ever. The first one
# closes in on it, so its own distribution tends to the stationary one at that rate (in squared Wasserstein distance).
# For this experiment we fix 200 rows and add a penalty, which gives a μ that holds everywhere.

# %%
problem = optim.LinearSum(optim.losses.logistic, *sample(np.random.default_rng(0), 200), penalty=optim.L2(0.2))
known = constants(problem)
lr, k = 0.25 / known.L_max, np.arange(0, 801, 8)


def chain(start, seed):
    return optim.minimize(problem, start, optim.SGD(lr), steps=k[-1], record=k, seed=seed).history["x"]


first, second, stranger = chain(3 * truth, seed=0), chain(-3 * truth, seed=0), chain(-3 * truth, seed=1)
together, apart = np.sum((first - second) ** 2, axis=1), np.sum((first - stranger) ** 2, axis=1)
promised = together[0] * (1 - 2 * known.mu * lr * (1 - lr * known.L_max)) ** k

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
left.plot(k, first[:, 0], label="started at θ₁ = 3")
left.plot(k, second[:, 0], label="started at θ₁ = −3")
left.set(xlabel="step k", ylabel="θ₁", title="Two chains on the same rows merge")
left.legend()
right.semilogy(k, apart, color="0.5", label="different rows")
right.semilogy(k, together, "C2", label="the same rows")
right.semilogy(k, promised, "C2--", linewidth=1, label="its bound")
right.set(xlabel="step k", ylabel="squared distance between two chains", title="The start fades geometrically")
right.legend()
fig.savefig(OUT / "12_coupling.png")

assert np.all(together <= promised * (1 + 1e-9))
assert apart[-1] > 1000 * together[-1]

# %% [markdown]
# ## The stationary cloud
#
# Near θ\*, a step turns the error e into (I − γH)e + γ·noise, where H is the Hessian and the noise has the covariance C
# of the rows' gradients. In the stationary state the covariance of e must come out of a step as it went in. Call it γS,
# and drop the terms of higher order in γ:
#
# $$HS + SH = C.$$
#
# So the cloud's radius is of order √γ. A quarter of the step buys only half the distance. We get H and C from autodiff,
# and draw the ellipse that should hold 95% of the iterates.

# %%
X, y = sample(np.random.default_rng(0), 50_000)
H = mg.hessian(lambda theta: loss(theta, X, y).mean())(truth)
C = np.cov(mg.vmap(mg.grad(loss), in_axes=(None, 0, 0))(truth, X, y), rowvar=False)
S = solve_continuous_lyapunov(H, C)
angle = np.linspace(0, 2 * np.pi, 200)
circle = np.sqrt(-2 * np.log(0.05)) * np.array([np.cos(angle), np.sin(angle)])  # holds 95% of a standard normal

fig, axes = plt.subplots(1, 3, figsize=(11, 4), sharex=True, sharey=True)
for ax, parts in zip(axes, [4, 16, 64]):
    lr = 1 / parts
    cloud = optim.minimize(stream, truth, optim.SGD(lr), steps=8000 * parts, record=1000).history["x"]
    ellipse = truth[:2, None] + np.linalg.cholesky(lr * S[:2, :2]) @ circle
    ax.plot(*cloud[:, :2].T, ".", markersize=3, alpha=0.5, label="iterates")
    ax.plot(*ellipse, "C1", label="predicted 95%")
    ax.plot(*truth[:2], "k*", markersize=9, label="θ*")
    ax.set(xlabel="θ₁", title=f"γ = 1/{parts}", aspect="equal")
    seen, predicted = np.mean(np.sum((cloud - truth) ** 2, axis=1)), lr * np.trace(S)
    print(f"γ = 1/{parts:<2}  mean squared distance {seen:.3f}, predicted {predicted:.3f}")
    assert np.isclose(seen, predicted, rtol=0.1 + lr)  # sampling error, and the terms that we dropped
axes[0].set_ylabel("θ₂")
axes[2].legend()
fig.savefig(OUT / "12_cloud.png")

# %% [markdown]
# The clouds are round because this model is the true one. Then C = H, and so S = I/2, whatever the curvature. But look
# at the largest one: it sits off centre, away from the origin.
#
# ## The drift
#
# The average of the iterates converges to the centre of the cloud. Where is that? A stationary chain goes nowhere on
# average, so E∇f(θ) = 0 over the cloud. For least squares ∇f is linear, so the centre is exactly θ\*, and that is why
# lesson 10 could keep its step. Otherwise, expand ∇f to second order:
#
# $$0 = H\, \mathbb E[e] + \tfrac12 f'''(\theta^*)[\gamma S] + O(\gamma^2), \quad\text{so}\quad
#   \mathbb E[\theta] = \theta^* + \gamma\Delta + O(\gamma^2), \qquad \Delta = -\tfrac12 H^{-1} f'''(\theta^*)[S].$$
#
# In words: where one wall of the valley is steeper, it throws the chain back harder, and the chain spends more time on
# the gentle side. `optim.theory.drift` computes Δ by differentiating three times. Here it is for f(x) = eˣ − x, with
# 10,000 independent chains as the coordinates of one run.


# %%
def lopsided(x):
    return (mg.exp(x) - x).sum()


noisy = optim.Noisy(lopsided, sigma=2.0)
delta = drift(noisy, np.zeros(1)).item()
lrs = np.array([0.025, 0.05, 0.1, 0.15, 0.2])
runs = [optim.minimize(noisy, np.zeros(10_000), optim.Averaged(optim.SGD(lr), start=200), steps=400) for lr in lrs]
centres = np.array([run.x.mean() for run in runs])

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
x = np.linspace(-3, 1.5, 200)
left.hist(runs[-1].last, bins=x[::3], density=True, color="C0", alpha=0.5, label="the cloud's density")
left.plot(x, (np.exp(x) - x - 1) / 2, "k", label="(f − min f)/2")
left.axvline(0, color="k", linestyle=":", label="the minimum")
left.axvline(centres[-1], color="C1", label="the cloud's centre")
left.set(xlabel="x", ylabel="density, or height of f", title="γ = 0.2: the cloud leans to the gentle side")
left.set_ylim(0, 1.5)
left.legend(loc="upper left")
right.plot(lrs, centres, "C1o", label="measured")
right.plot([0, lrs[-1]], [0, delta * lrs[-1]], "k--", label=f"γΔ, with Δ = {delta:.2f}")
right.set(xlabel="step γ", ylabel="centre of the cloud", title="The miss is γΔ, up to O(γ²)")
right.legend()
fig.savefig(OUT / "12_drift.png")

assert np.all(np.abs(centres / (lrs * delta) - 1) < 0.05 + 1.5 * lrs)

# %% [markdown]
# ## Logistic regression beside least squares
#
# We now have two choices to make: a constant or a decaying step, and the last iterate or the average. Here are all four
# on the same inputs and the same θ\*, once with the squared loss and once with the logistic loss. The logistic loss
# curves at most a quarter as much, so its steps are four times as long. Each column of θ is a run with its own labels.

# %%
RUNS, n = 12, np.unique(np.geomspace(1, 100_000, 41).astype(int))
monitor = {"error": lambda theta: np.mean(np.sum((theta - truth[:, None]) ** 2, axis=0))}


def regression(loss, labels):
    def sample(rng, size):
        X = rng.standard_normal((size, 4))
        return X, labels((X @ truth)[:, None], rng, (size, RUNS))

    return optim.Stream(lambda theta, X, y: loss(X @ theta, y), sample)


least_squares = regression(optim.losses.squared, lambda z, rng, shape: z + rng.standard_normal(shape))
logistic = regression(optim.losses.logistic, lambda z, rng, shape: 1.0 * (rng.logistic(size=shape) < z))
panels = {  # the problem, its scale of steps, and n times the squared error of the exact fit to n rows
    "Least squares": (least_squares, 1 / 4, 4),
    "Logistic regression": (logistic, 1, np.trace(np.linalg.inv(H))),
}

ends = {}
fig, axes = plt.subplots(1, 2, figsize=(10.5, 4.6), sharey=True)
for ax, (title, (rows, scale, limit)) in zip(axes, panels.items()):
    for rule, lr, color in [("constant", scale / 4, "C0"), ("1/√k", power(scale, 0.5), "C1")]:
        for answer, method, style in [("last", optim.SGD(lr), "--"), ("average", optim.Averaged(optim.SGD(lr)), "-")]:
            run = optim.minimize(rows, np.zeros((4, RUNS)), method, steps=n[-1], record=n, monitor=monitor)
            ax.loglog(n, run.history["error"][1:], style, color=color, label=f"{rule} step, {answer}")
            ends[title, rule, answer] = run.history["error"][-1] * n[-1] / limit
            print(f"{title:19}  {rule:8}  {answer:7}  ends at {ends[title, rule, answer]:6.1f} times the limit")
    ax.loglog(n, limit / n, "k:", label="the statistical limit")
    ax.set(xlabel="rows n", title=title, ylim=(1e-5, 10))
axes[0].set_ylabel("mean squared distance to θ*")
axes[0].legend(loc="lower left")
fig.savefig(OUT / "12_two_losses.png")

assert ends["Least squares", "constant", "average"] < 2 and ends["Logistic regression", "constant", "average"] > 50
assert all(ends[title, "1/√k", "average"] < 2 < ends[title, "1/√k", "last"] for title in panels)
assert all(ends[title, "constant", "last"] > 1000 for title in panels)

# %% [markdown]
# The last iterate behaves alike on both: its squared distance is of the order of the current step, so it stalls or
# falls as 1/√n. The averages differ. On least squares the constant step reaches the statistical limit. On the logistic
# loss it stalls at the squared drift, of order γ², and only the decaying step gets there, by shrinking the drift too.
#
# ## Richardson extrapolation
#
# More rows do not cure this miss, and a shorter step forgets the start more slowly. But we know the miss is γΔ, even if
# we do not know Δ. Run a second chain with the step 2γ. It misses by 2γΔ, so
#
# $$2\,\bar\theta(\gamma) - \bar\theta(2\gamma) = \theta^* + O(\gamma^2).$$
#
# A third chain cancels the next order too: (8/3)θ̄(γ) − 2θ̄(2γ) + (1/3)θ̄(4γ). All chains read the same rows. Their
# sampling errors are then nearly equal, and as the weights sum to 1, the combination is hardly noisier than one chain.

# %%
lr, n = 1 / 8, np.unique(np.geomspace(100, 2_000_000, 40).astype(int))
methods = {
    "last iterate": optim.SGD(lr),
    "average": optim.Averaged(optim.SGD(lr)),
    "Richardson, 2 chains": optim.Richardson(optim.SGD(lr)),
    "Richardson, 3 chains": optim.Richardson(optim.SGD(lr), chains=3),
}
predicted = lr * np.linalg.norm(drift(stream, truth))
sampling_error = np.sqrt(np.trace(np.linalg.solve(H, np.linalg.solve(H, C).T)) / n)  # the sandwich of lesson 10

misses = {}
fig, ax = plt.subplots(figsize=(7.5, 4.5))
for name, method in methods.items():
    path = optim.minimize(stream, np.zeros(4), method, steps=n[-1], record=n).history["x"][1:]
    distances = np.linalg.norm(path - truth, axis=1)
    ax.loglog(n, distances, label=name)
    misses[name] = distances[-1]
    print(f"{name:21} ends {distances[-1]:.3f} from θ*")
ax.loglog(n, np.full(len(n), np.sqrt(lr * np.trace(S))), "C0--", linewidth=1, label="the cloud's radius, √(γ tr S)")
ax.loglog(n, np.full(len(n), predicted), "C1--", linewidth=1, label="the drift, γ‖Δ‖")
ax.loglog(n, sampling_error, "k:", label="the statistical limit")
ax.set(xlabel="rows n", ylabel="distance to θ*", title="Logistic regression with γ = 1/8")
ax.legend(loc="lower left")
fig.savefig(OUT / "12_richardson.png")

assert np.isclose(misses["average"], predicted, rtol=0.15)
assert misses["average"] > 5 * misses["Richardson, 2 chains"]
assert misses["Richardson, 3 chains"] < 2 * sampling_error[-1]

# %% [markdown]
# Each curve stops at its own floor: √γ for the last iterate, γ for the average, and γ² for two chains. With three, the
# floor is still below what two million rows can resolve. (The statistical limit is a root mean square over all runs, so
# a single run may dip under it.)
#
# ## On paper
#
# 1. In one dimension, let f″ = h and f‴ = t at the optimum, and let the noise have the variance C. Find S and Δ. What
#    are they for f(x) = eˣ − x?
# 2. If the two chains of Richardson's method read independent rows, and each average has the variance v, what is the
#    variance of their combination? What if their errors are equal?
#
# ## Exercises
#
# In `tutorials/exercises/12_markov_chain.py` you find the cloud's covariance without dropping any term, compute a drift
# by autodiff, and extrapolate from any set of steps. Grade them with `python -m tutorials.check 12`.
#
# ## Sources
#
# The lesson follows A. Dieuleveut, *Stochastic approximation in Hilbert spaces* (thesis defence, 2017), which presents
# joint work with A. Durmus and F. Bach.
