# %% [markdown]
# # 9. Variance reduction
#
# Gradient descent converges linearly, but each step reads all n rows. SGD reads one, but stalls at a noise floor: at
# the minimum the rows' gradients cancel only in their mean, and each still pulls its own way. When f is a mean over a
# *fixed* set of rows, f = (1/n) Σ fⱼ, we meet the same rows again, and can remember how each one pulls. That gives a
# linear rate at the price of one row a step.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer

import minigrad as mg
import optim
from optim.theory import bound, constants

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})


# %% [markdown]
# ## Control variates
#
# The idea comes from Monte Carlo integration. We want E[A], and can sample a second quantity B that moves with A and
# whose mean we know. Then
#
# $$Z = A - c\,(B - \mathbb E B)$$
#
# has the same mean as A for every c, and the variance Var A − 2c·Cov(A, B) + c²·Var B. At the best c, only the share
# 1 − ρ² of the variance is left, where ρ is the correlation. For example, let A = eᵁ and B = U, with U uniform on
# [0, 1].

# %%
rng = np.random.default_rng(0)
B = rng.random((2000, 50))  # 2,000 experiments of 50 samples
A = np.exp(B)
best = np.cov(A.ravel(), B.ravel())[0, 1] / B.var()
estimates = {c: (A - c * (B - 0.5)).mean(axis=1) for c in [0, 1, best]}

fig, ax = plt.subplots(figsize=(6.5, 4))
for c, values in estimates.items():
    ax.hist(values, bins=np.linspace(1.5, 1.95, 90), alpha=0.6, label=f"c = {c:.3g}: deviation {values.std():.3f}")
ax.axvline(np.e - 1, color="k", linestyle="--", label="the true mean, e − 1")
ax.set(xlabel="estimate of E[exp(U)] from 50 samples", ylabel="experiments", title="The same samples, less noise")
ax.legend()
fig.savefig(OUT / "09_control_variates.png")

left_over, predicted = estimates[best].var() / estimates[0].var(), 1 - np.corrcoef(A.ravel(), B.ravel())[0, 1] ** 2
print(f"share of the variance that is left: {left_over:.4f}; 1 − ρ² = {predicted:.4f}")
assert np.isclose(left_over, predicted, rtol=0.15)

# %% [markdown]
# ## An old gradient is a control variate
#
# Let A be the gradient of a random row j at x. For B take the gradient of *the same row* at an earlier point. The
# methods differ in which earlier point, and in how they know the mean of B.
#
# | Method | Steps along | Remembers |
# |---|---|---|
# | SVRG (Johnson and Zhang, 2013) | ∇fⱼ(x) − ∇fⱼ(x̃) + ∇f(x̃) | an anchor x̃ and its full gradient |
# | SAGA (Defazio, Bach and Lacoste-Julien, 2014) | ∇fⱼ(x) − tⱼ + mean(t) | each row's last gradient tⱼ |
# | SAG (Le Roux, Schmidt and Bach, 2012) | (∇fⱼ(x) − tⱼ)/n + mean(t) | the same |
#
# SVRG and SAGA are unbiased. SAG trusts the news n times less, which trades variance for bias.
#
# If every row is L_max-smooth, the variance of SVRG's estimate is at most L_max²‖x − x̃‖².
#
# **Proof.** The term ∇f(x̃) is the same for every row, so it adds no variance. The variance of the rest is at most its
# mean square, and ‖∇fⱼ(x) − ∇fⱼ(x̃)‖ ≤ L_max‖x − x̃‖ for each j. ∎
#
# So as the iterates settle, the noise falls, which lets them settle further. Let us watch that circle on a logistic
# regression of the breast cancer data. `vmap` gives the gradients of all rows at once, so the variance over j is exact.

# %%
X, y = load_breast_cancer(return_X_y=True)
X = (X - X.mean(axis=0)) / X.std(axis=0)
X /= np.linalg.norm(X, axis=1, keepdims=True)
n, d = X.shape
problem = optim.LinearSum(optim.losses.logistic, X, y, penalty=optim.L2(1 / n))
x0, known = np.zeros(d), constants(problem)
lr = 1 / (3 * known.L_max)
print(f"L = {known.L:.3f}, L_max = {known.L_max:.3f}, μ = {known.mu:.4f}")


def row_loss(w, row, label):
    return optim.losses.logistic(row @ w, label) + (w @ w) / (2 * n)


def row_gradients(w):
    return mg.vmap(mg.grad(row_loss), in_axes=(None, 0, 0))(w, X, y)


steps = np.arange(0, 8 * n, 20)
anchor_steps = steps // n * n  # the anchor moves to the current iterate every n steps
run = optim.minimize(problem, x0, optim.SVRG(lr), epochs=8, record=np.union1d(steps, anchor_steps))
iterate = dict(zip(run.history["step"], run.history["x"]))

plain, corrected, promised = [], [], []
for step, anchor_step in zip(steps, anchor_steps):
    now, then = row_gradients(iterate[step]), row_gradients(iterate[anchor_step])
    estimate = now - then + then.mean(axis=0)
    assert np.allclose(estimate.mean(axis=0), mg.grad(problem)(iterate[step]))  # unbiased
    plain.append(now.var(axis=0).sum())
    corrected.append(estimate.var(axis=0).sum())
    promised.append(known.L_max**2 * np.sum((iterate[step] - iterate[anchor_step]) ** 2))

fig, ax = plt.subplots(figsize=(6.5, 4))
ax.semilogy(steps[1:] / n, plain[1:], label="one row's gradient")
ax.semilogy(steps[1:] / n, corrected[1:], label="SVRG's estimate")
ax.semilogy(steps[1:] / n, promised[1:], "C1--", linewidth=1, label="its bound, L_max²‖x − x̃‖²")
ax.set(xlabel="epochs of n steps", ylabel="variance over the rows", title="Noise along one run of SVRG")
ax.legend()
fig.savefig(OUT / "09_variance.png")

assert np.all(np.array(corrected) <= np.array(promised) + 1e-25)
assert corrected[20] > plain[20] and corrected[-1] < 1e-5 * plain[-1]

# %% [markdown]
# One row's gradient stays as noisy as ever. SVRG's noise collapses at each new anchor, grows as x moves away from it,
# and is smaller in each epoch than in the one before. In the first epoch it is the *worse* of the two: the anchor is
# still the starting point, and a control variate that is poorly correlated only adds noise.
#
# ## The race
#
# The fair clock counts row gradients, in passes over the data. An epoch of SVRG costs three: one for the anchor, and
# two gradients at each step. For a μ-strongly convex f, each digit of accuracy takes on the order of n·L/μ row
# gradients by gradient descent, and n + L_max/μ with variance reduction. A product has become a sum.

# %%
least = optim.minimize(problem, x0, optim.Newton(), tol=1e-12).value
methods = {
    "GD": optim.GD(1 / known.L),
    "SGD": optim.SGD(lr),
    "SVRG": optim.SVRG(lr),
    "SAGA": optim.SAGA(lr),
    "SAG": optim.SAG(1 / known.L_max),
}
runs = optim.compare(problem, x0, methods, epochs=30, tol=0, record=31)

fig, ax = plt.subplots(figsize=(7.5, 4.5))
runs.plot(optimum=least, ax=ax)
ax.set(xlim=(0, 30), ylim=(1e-15, 10), title="Logistic regression, 569 rows")
fig.savefig(OUT / "09_race.png")


def passes_to(gap, history):
    return history["passes"][history["value"] - least <= gap].min(initial=np.inf)


patient = optim.minimize(problem, x0, methods["GD"], steps=500, tol=0, record=range(501))
needed = {name: passes_to(1e-10, run.history) for name, run in {**runs, "GD": patient}.items()}
for name, passes in needed.items():
    print(f"{name:5} passes to a gap of 1e-10: {passes:.0f}")
assert max(needed["SVRG"], needed["SAGA"], needed["SAG"]) < needed["GD"] / 10
assert runs["SGD"].value - least > 1e-3

# %% [markdown]
# SGD, with the very same step as SAGA and SVRG, is as quick as any for one pass and then never improves.
#
# ## What the theorems promise
#
# Here is one that needs no convexity of the rows, only the Łojasiewicz condition on f. Run SVRG with batches of b rows,
# J steps an epoch, and γ = η/L_max, where 4η²J²/b + η ≤ 1. After S epochs, the gap Δ = f − min f has
#
# $$\mathbb E \Delta \le (1 - \gamma\mu)^S \Delta_0.$$
#
# It is cautious, as it credits a whole epoch with the progress of one step. So we test it with short epochs, on four
# rows aⱼx²/2 + cⱼx of which two are concave. With no assumption on f, the same steps bring the least E‖∇f‖² down to
# 2Δ₀/(γJS).
#
# If the rows are convex, we can do without μ. The variance of the estimate is then at most 4·L_max/b times the gaps of
# x and of the anchor together, so the progress pays for the noise. With η ≤ 1 and 2η(J − 1) < b, the average of
# x₀, …, xₖ has the rate of gradient descent:
#
# $$\mathbb E \Delta \le \frac{\|x_0 - x^*\|^2}{2\gamma (k + 1) (1 - 2\eta (J - 1)/b)}.$$

# %%
a, c = np.array([1.0, -0.6, 1.0, -0.6]), np.array([1.0, 2.0, -3.0, 0.0])  # their mean is x²/10
mixed = optim.FiniteSum(lambda x, a, c: a * x * x / 2 + c * x, a, c)
J, eta = 2, 0.2
svrg, k = optim.SVRG(eta, epoch_length=J), J * np.arange(0, 61, 3)


def mean_gap(method):
    trials = [optim.minimize(mixed, 10.0, method, steps=k[-1], record=k, seed=seed) for seed in range(10)]
    return np.mean([trial.history["value"] for trial in trials], axis=0)


gaps, promised = mean_gap(svrg), bound(svrg, k, L_max=1, mu=0.2, gap=10)

fig, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4))
left.semilogy(k / J, gaps, label="SVRG")
left.semilogy(k / J, promised, "C0--", linewidth=1, label="its bound")
left.semilogy(k / J, mean_gap(optim.SGD(eta)), label="SGD, the same step")
left.set(xlabel="epochs S, of 2 steps", ylabel="mean gap of 10 runs", title="Rows that are not convex")
left.legend()
assert np.all(gaps <= promised * (1 + 1e-12))

average = optim.Averaged(optim.SVRG(2 * lr, epoch_length=5))  # η = 2/3
record = np.unique(np.geomspace(1, 2000, 30).astype(int))
runs = optim.compare(problem, x0, {"SVRG": average}, steps=2000, batch_size=16, sampling="replace", record=record)
runs.plot("step", optimum=least, ax=middle)
middle.set(xscale="log", xlim=(1, 2000), title="Convex rows: the average, on the cancer data")
seen, promised = (line.get_ydata() for line in middle.lines)
assert np.all(seen <= promised)

rows = rng.normal(size=(300, 10))
rows /= np.linalg.norm(rows, axis=1, keepdims=True)  # L_max = 1
squares = optim.LinearSum(optim.losses.squared, rows, rng.normal(size=300))
methods = {
    "SAG, 1/L_max": optim.SAG(1.0),
    "SAG, 1/(16 L_max)": optim.SAG(1 / 16),
    "SAGA, 1/(3 L_max)": optim.SAGA(1 / 3),
}
runs = optim.compare(squares, np.zeros(10), methods, epochs=25, record=26)
runs.plot(ax=right)
right.set_title("Least squares: SAG needs its short step")
fig.savefig(OUT / "09_guarantees.png")

assert runs["SAG, 1/L_max"].grad_norm > 10 * runs["SAG, 1/(16 L_max)"].grad_norm

# %% [markdown]
# The right panel is a warning. The step 1/L_max served SAG well in the race, because the logistic loss is much flatter
# near its minimum than L_max allows for. A squared loss is that curved everywhere. SAG's guarantee is for 1/(16·L_max),
# and for rows drawn with replacement; `minimize` refuses to shuffle for it.
#
# ## Which one?
#
# A table of n gradients holds n·d numbers. But in a linear model ∇fⱼ is a number times row j, so on a `LinearSum` SAGA
# and SAG store only that number. There, use SAGA. For any other `FiniteSum`, SVRG needs just two more vectors. And
# remember lesson 5: if one pass of SGD already reaches the estimation error, ten more digits buy nothing.
#
# ## On paper
#
# 1. Find the c that minimizes the variance of A − c(B − EB), and show that it leaves the share 1 − ρ².
# 2. Show that SAGA's estimate is unbiased for any table, and find the expectation of SAG's.
#
# ## Exercises
#
# In `tutorials/exercises/09_variance_reduction.py` you combine several control variates, and write SVRG and a SAGA step
# on a batch. Grade them with `python -m tutorials.check 09`.
#
# ## Sources
#
# The lesson and SVRG's bounds follow J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025). The
# data are the Wisconsin diagnostic breast cancer set of Wolberg, Street and Mangasarian, as shipped with scikit-learn.
