# %% [markdown]
# # 10. Averaging and acceleration for least squares
#
# In lesson 8 we shrank the step to silence the noise, and that also slowed the descent. For least squares there is a
# better way: keep the step large, let the iterates rattle around the optimum, and report their mean. One pass over the
# data is then as accurate as statistics allows, and even tells us how far to trust it.
#
# Each step sees a fresh row x with the label y = ⟨θ\*, x⟩ + ε, where ε has the deviation σ. With Σ = E[xxᵀ], the
# *excess risk* of θ is ‖Σ^½(θ − θ\*)‖²: how much worse than θ\* it predicts, in mean square.

# %%
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import optim
from optim.schedules import power
from optim.theory import bound

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})

d, COPIES = 25, 16
ranks = np.arange(1, d + 1)
target = np.full(d, d**-0.5)  # θ*, at a distance D = 1 from 0


def risks(problem, spectrum, method, start, n):
    """The excess risk after each n. Σ is diagonal, and each column of θ is a run with label noise of its own."""
    theta0 = np.outer(start, np.ones(COPIES))
    monitor = {"risk": lambda theta: np.mean(spectrum @ (theta - target[:, None]) ** 2)}
    return optim.minimize(problem, theta0, method, steps=n[-1], record=n, monitor=monitor).history["risk"][1:]


# %% [markdown]
# ## Bias and variance
#
# A step of SGD is θ ← θ − γ(⟨θ, x⟩ − y)x. For the error e = θ − θ\*, that reads
#
# $$e_n = (I - \gamma x_n x_n^\top)\, e_{n-1} + \gamma\, \varepsilon_n x_n.$$
#
# This is linear, so the error is the sum of two parts that we can run apart. The **bias** is what remains of the start
# when the labels have no noise. The **variance** is what the noise does to a run that starts at θ\*. For the mean θ̄ₙ
# of θ₀, …, θₙ and a step γ ≤ 1/(4R²), where R² is about the squared length of a row (Bach and Moulines, 2013),
#
# $$\mathbb E\, \text{risk}(\bar\theta_n) \le \frac{4\sigma^2 d}{n} + \frac{4 D^2}{\gamma n}.$$
#
# The reason shows if we replace xxᵀ by its mean Σ. Add up n steps: the errors telescope, and leave Σē = (e₀ −
# eₙ)/(γn) + mean(εx) for the mean error ē. Multiply by Σ^(−½). The last term then has the mean square σ²d/n, with no γ
# in it. Without noise, a direction with the eigenvalue λ has |ē| ≤ |e₀|·min(1, 1/(γλn)), and so λē² ≤ e₀²/(γn).
#
# The least eigenvalue of Σ appears nowhere. And γ is absent from the variance term, so the longest safe step is the
# best one for this bound.

# %%
n = np.unique(np.geomspace(1, 100_000, 41).round().astype(int))
spectrum = 1.0 / ranks**2
R2 = spectrum.sum() + 2 * spectrum.max()  # for Gaussian rows
sgd = optim.SGD(1 / (4 * R2))
averaged = optim.Averaged(sgd)


def regression(sigma):
    def sample(rng, size):
        X = rng.standard_normal((size, d)) * np.sqrt(spectrum)
        return X, (X @ target)[:, None] + sigma * rng.standard_normal((size, COPIES))

    return optim.Stream(lambda theta, X, y: optim.losses.squared(X @ theta, y), sample)


total = risks(regression(1.0), spectrum, averaged, np.zeros(d), n)
bias = risks(regression(0.0), spectrum, averaged, np.zeros(d), n)
variance = risks(regression(1.0), spectrum, averaged, target, n)
last = risks(regression(1.0), spectrum, sgd, np.zeros(d), n)

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
left.loglog(n, last, color="0.5", label="last iterate")
left.loglog(n, total, "C0", label="average")
left.loglog(n, bound(averaged, n, R2=R2, sigma=1, D=1, d=d), "C0--", linewidth=1, label="its bound")
left.loglog(n, d / n, "k:", label="the statistical limit, σ²d/n")
left.set(xlabel="rows n", ylabel="excess risk", title="One constant step, two answers", ylim=(1e-6, 10))
left.legend()
right.loglog(n, total, "C0", label="average")
right.loglog(n, bias, "C1", label="its bias")
right.loglog(n, bound(averaged, n, R2=R2, sigma=0, D=1, d=d), "C1--", linewidth=1, label="4D²/(γn)")
right.loglog(n, variance, "C2", label="its variance")
right.loglog(n, bound(averaged, n, R2=R2, sigma=1, D=0, d=d), "C2--", linewidth=1, label="4σ²d/n")
right.set(xlabel="rows n", title="The two parts")
right.legend()
fig.savefig(OUT / "10_bias_variance.png")

print(f"after {n[-1]:,} rows the risk is {total[-1] * n[-1] / d:.2f} σ²d/n")
assert np.all(total <= bound(averaged, n, R2=R2, sigma=1, D=1, d=d))
assert abs(total[-1] * n[-1] / d - 1) < 0.25 and last[-1] > 100 * total[-1]

# %% [markdown]
# The average ends on σ²d/n, the risk of exact least squares on all the rows, which no estimator improves on in general.
#
# Why is it *below* that line early on? A direction with the eigenvalue λ takes about 1/(γλ) steps to move. Until then
# it has learned nothing, but it has taken in no noise either. So d should be replaced by the number of directions with
# λ > 1/(γn). A finer bound does that (Dieuleveut and Bach, 2015): for any a > 1 and 0 ≤ r ≤ ½,
#
# $$\mathbb E\, \text{risk}(\bar\theta_n) \le \frac{4\sigma^2 (\gamma n)^{1/a} \operatorname{tr} \Sigma^{1/a}}{n} +
#   \frac{4 \|\Sigma^{1/2 - r} (\theta_0 - \theta^*)\|^2}{(\gamma n)^{2r}}.$$
#
# It has no d at all, so it survives in infinite dimension, where lesson 11 will take it.

# %%
finer = np.full(len(n), np.inf)
for a, r in itertools.product([1.01, 1.5, 2, 4, 50], [0, 0.25, 0.5]):
    trace, source = np.sum(spectrum ** (1 / a)), np.linalg.norm(spectrum ** (0.5 - r) * target)
    finer = np.minimum(finer, bound(averaged, n, R2=R2, sigma=1, a=a, trace=trace, r=r, D=source))

for i in np.searchsorted(n, [10, 100, 1000]):
    first = bound(averaged, n[i], R2=R2, sigma=1, D=1, d=d)
    print(f"n = {n[i]:4}: risk {total[i]:.3f}, finer bound {finer[i]:.3f}, first bound {first:.3f}")
assert np.all(total <= finer)

# %% [markdown]
# ## Both optimal rates at once
#
# The variance cannot improve, but the bias can: lesson 7 turned 1/n into 1/n² by inertia. Lesson 8 then showed that
# inertia piles up noise. Averaging turns out to cancel just that. Take full inertia,
#
# $$\theta_n = \nu_{n-1} - \gamma G(\nu_{n-1}), \qquad \nu_n = \theta_n + (\theta_n - \theta_{n-1}),$$
#
# so that the iterates swing like a pendulum without friction, and report the centre of the swing. If the noise in G has
# a covariance of at most τ²Σ, and γ ≤ 1/λ_max (Dieuleveut, Flammarion and Bach, 2016),
#
# $$\mathbb E\, \text{risk}(\bar\theta_n) \le \frac{8\tau^2 d}{n + 1} + \frac{36 D^2}{\gamma (n + 1)^2}.$$
#
# There is a catch: the noise must be *additive*, the same wherever θ is. The gradient of one row, xxᵀθ − yx, has a
# noise that grows with θ, and feeds the swing until it diverges. If Σ is known, say from plenty of unlabelled rows, we
# can use Σθ − yx instead. Only the product yx is then sampled, and below we model it as Σθ\* plus Gaussian noise.

# %%
steep = 1.0 / ranks**3
n = n[n <= 10_000]


def known_covariance(tau):
    def sample(rng, size):
        noise = tau * np.sqrt(steep)[:, None] * rng.standard_normal((size, d, COPIES))
        return ((steep * target)[:, None] + noise,)

    return optim.Stream(lambda theta, yx: (steep[:, None] * theta**2 / 2 - yx * theta).sum(axis=(1, 2)), sample)


accelerated = optim.AveragedAccelerated(1.0)
final = {}

fig, axes = plt.subplots(1, 3, figsize=(11, 4), sharey=True)
for ax, tau in zip(axes, [0, 0.01, 1]):
    slow = risks(known_covariance(tau), steep, optim.Averaged(optim.SGD(1.0)), np.zeros(d), n)
    fast = risks(known_covariance(tau), steep, accelerated, np.zeros(d), n)
    promised = bound(accelerated, n, L=1, D=1, tau=tau, d=d)
    ax.loglog(n, slow, label="averaged")
    ax.loglog(n, fast, label="averaged and accelerated")
    ax.loglog(n, promised, "C1--", linewidth=1, label="its bound")
    ax.set(xlabel="steps n", title=f"noise τ = {tau}")
    assert np.all(fast <= promised)
    final[tau] = slow[-1], fast[-1]
    print(f"τ = {tau:<4}  averaged {slow[-1]:.1e}, accelerated {fast[-1]:.1e}")
axes[0].set_ylabel("excess risk")
axes[0].legend()
fig.savefig(OUT / "10_acceleration.png")

assert final[0][1] < final[0][0] / 1000 and final[1][1] > final[1][0]

# %% [markdown]
# Acceleration wins by as much as the bias dominates. With loud noise it is somewhat worse, because it wakes the flat
# directions sooner, and each one that is awake collects noise.
#
# ## How far to trust the answer
#
# For any smooth loss, the minimizer on n rows is nearly normal around θ\*, with the covariance H⁻¹CH⁻¹/n. In this
# *sandwich*, H is the Hessian and C the covariance of the rows' gradients, and autodiff supplies both. An averaged pass
# with steps c/k^0.505 has the same limit (Polyak and Juditsky, 1992), but we would rather not keep d × d matrices. The
# way in which its running mean has wavered holds the same information (Lee, Liao, Seo and Shin, 2022):
#
# $$\bar\theta_n \pm 6.747 \sqrt{V/n}, \qquad V = \frac1{n^2} \sum_k k^2 (\bar\theta_k - \bar\theta_n)^2$$
#
# is a 95% interval for each coordinate. The factor is not 1.96 because V stays random however large n is, which gives
# the method its name, *random scaling*. `optim.confidence_interval` picks the method that fits the run. We test both on
# labels whose noise grows with the input, where the textbook formula σ²Σ⁻¹/n is wrong.

# %%
ROWS, EXPERIMENTS, slope = 2000, 150, 2.0


def uneven(rng, size):
    """Each column is an experiment of its own: a regression on one input."""
    x = rng.standard_normal((size, EXPERIMENTS))
    return x, slope * x + np.abs(x) * rng.standard_normal((size, EXPERIMENTS))


def loss(theta, x, y):
    return optim.losses.squared(x * theta, y)


x, y = uneven(np.random.default_rng(0), ROWS)
data, theta0 = optim.FiniteSum(loss, x, y), np.zeros(EXPERIMENTS)
exact = optim.minimize(data, theta0, optim.LBFGS())
one_pass = optim.minimize(data, theta0, optim.Averaged(optim.SGD(power(0.5, 0.505))), epochs=1, sampling="order")
textbook = 1.96 * (y - x * exact.x).std(axis=0) / np.sqrt(np.sum(x * x, axis=0))
intervals = {
    "textbook": (exact.x - textbook, exact.x + textbook),
    "sandwich": optim.confidence_interval(exact),
    "random scaling": optim.confidence_interval(one_pass),
}

coverage, shown = {}, np.arange(50)
fig, axes = plt.subplots(1, 3, figsize=(11, 4), sharey=True)
for ax, (name, (low, high)) in zip(axes, intervals.items()):
    covers = (low <= slope) & (slope <= high)
    coverage[name] = covers.mean()
    ax.vlines(shown, low[shown], high[shown], colors=np.where(covers[shown], "C0", "C3"))
    ax.axhline(slope, color="k", linestyle="--", linewidth=1)
    ax.set(xlabel=f"the first 50 of {EXPERIMENTS} experiments", title=f"{name}: {covers.mean():.0%} cover the truth")
axes[0].set_ylabel("95% interval for the slope (misses in red)")
fig.savefig(OUT / "10_intervals.png")

print(", ".join(f"{name} {share:.1%}" for name, share in coverage.items()))
assert coverage["textbook"] < 0.85 and min(coverage["sandwich"], coverage["random scaling"]) > 0.9

# %% [markdown]
# Random scaling pays for its single pass with intervals that are wider on average, and uneven.
#
# ## On paper
#
# 1. In one dimension, let eₖ = (1 − γλ)eₖ₋₁ + γξₖ, with independent noises of variance s². Show that n times the
#    variance of the mean of e₁, …, eₙ tends to s²/λ², whatever the stable step γ.
# 2. For least squares, suppose that the noise ε is independent of x. Show that the sandwich is then σ²Σ⁻¹/n, and that
#    the excess risk is σ²d/n.
#
# ## Exercises
#
# In `tutorials/exercises/10_averaging.py` you keep a weighted mean in constant memory, compute the bias exactly, and
# build both kinds of interval. Grade them with `python -m tutorials.check 10`.
#
# ## Sources
#
# The bounds follow A. Dieuleveut, *Stochastic approximation in Hilbert spaces* (thesis defence, 2017), and the papers
# on them are dated as they are there.
