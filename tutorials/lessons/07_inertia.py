# %% [markdown]
# # 7. Inertia
#
# Gradient descent has no memory. Its step must be short enough for the steepest direction, so along a flat one it
# crawls, asking for nearly the same gradient again and again. Give the iterate some mass, and those small pushes add
# up. This lesson measures what that buys, explains it by a differential equation, and shows that no method built on
# gradients can do much better.
#
# As in lesson 6, f is convex and L-smooth, γ is the step, Δₖ = f(xₖ) − min f is the gap, and D = ‖x₀ − x\*‖.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import j1

import optim
from optim.theory import bound

OUT = Path("out")
OUT.mkdir(exist_ok=True)
plt.rcParams.update({"figure.constrained_layout.use": True, "savefig.dpi": 120})


def history(f, x0, method, steps):
    """Run for exactly this many steps, and keep every one."""
    return optim.minimize(f, x0, method, steps=steps, tol=0, record=range(steps + 1)).history


def quadratic(curvatures):
    return lambda x: (curvatures * x * x).sum() / 2


# %% [markdown]
# ## Coast, then look
#
# Nesterov's method (1983) first coasts along its last move, and only then asks for a gradient:
#
# $$y = x_k + \beta_k (x_k - x_{k-1}), \qquad x_{k+1} = y - \gamma \nabla f(y), \qquad \beta_k = \frac{k}{k + \alpha}.$$
#
# A step still costs one gradient. The inertia βₖ starts at 0 and creeps up to 1; the usual α is 3. Here are 40 steps
# in a valley that is 50 times more curved across than along.

# %%
valley, start = quadratic(np.array([0.02, 1.0])), np.array([-10.0, 2.0])
paths = {
    "gradient descent": history(valley, start, optim.GD(0.5), 40)["x"],
    "Nesterov": history(valley, start, optim.Nesterov(0.5), 40)["x"],
}

along, across = np.meshgrid(np.linspace(-11, 3, 200), np.linspace(-1.5, 2.5, 100))
fig, axes = plt.subplots(2, figsize=(8, 5), sharex=True)
for ax, color, (name, path) in zip(axes, ["C0", "C1"], paths.items()):
    ax.contour(along, across, np.sqrt(0.02 * along**2 + across**2), levels=10, colors="0.8", linewidths=0.8)
    ax.plot(*path.T, ".-", color=color)
    ax.plot(0, 0, "k*", markersize=10, label="minimum")
    ax.set(title=f"40 steps of {name}", ylabel="x₂, across the valley")
axes[1].set_xlabel("x₁, along the valley")
axes[0].legend()
fig.savefig(OUT / "07_valley.png")

assert paths["gradient descent"][-1, 0] < -6  # a third of the way
assert paths["Nesterov"][-1, 0] > 0  # there, and beyond

# %% [markdown]
# Nesterov's steps lengthen as it rolls, and it overshoots. It is not a descent method: f can rise for a while.
#
# ## What it buys
#
# With γ ≤ 1/L, and α ≥ 3:
#
# | f is | gradient descent | Nesterov |
# |---|---|---|
# | convex | Δₖ ≤ D²/(2γk) | Δₖ ≤ (α − 1)²D²/(2γ(k + α − 2)²) |
# | μ-strongly convex, γ = 1/L | Δₖ ≤ (1 − μ/L)ᵏΔ₀ | Δₖ ≤ (1 − √(μ/L))ᵏ(Δ₀ + μD²/2) |
#
# In both rows, the number of steps to a given accuracy falls to about its square root. The second row needs the
# constant inertia β = (1 − √(γμ))/(1 + √(γμ)), which `Nesterov(mu=...)` uses.
#
# To see the first row we need a function on which no method converges linearly within our budget: a quadratic with
# curvatures at every scale from 10⁻⁸ to 1. For the second, the curvatures stop at μ = 0.001.

# %%
k = np.arange(601)
x0 = np.full(100, 0.1)  # D = 1
flat, curved = quadratic(np.logspace(-8, 0, 100)), quadratic(np.logspace(-3, 0, 100))


def plot_with_bound(ax, name, f, method, color, **constants):
    gaps = history(f, x0, method, k[-1])["value"]
    promised = bound(method, k, L=1, D=1, gap=f(x0), **constants)
    assert np.all(gaps <= promised)
    ax.plot(k[1:], gaps[1:], color=color, label=name)
    ax.plot(k[1:], promised[1:], "--", color=color, linewidth=1, label="its bound")
    return gaps


fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
slow = plot_with_bound(left, "GD", flat, optim.GD(1.0), "C0")
fast = plot_with_bound(left, "Nesterov", flat, optim.Nesterov(1.0), "C1")
plot_with_bound(right, "GD", curved, optim.GD(1.0), "C0", mu=1e-3)
plot_with_bound(right, "Nesterov, told μ", curved, optim.Nesterov(1.0, mu=1e-3), "C2", mu=1e-3)
right.plot(k[1:], history(curved, x0, optim.Nesterov(1.0), k[-1])["value"][1:], color="C1", label="Nesterov, α = 3")
left.set(xscale="log", yscale="log", xlabel="step k", ylabel="f(xₖ) − min f", title="Convex: 1/k against 1/k²")
right.set(yscale="log", xlabel="step k", ylabel="f(xₖ) − min f", title="Strongly convex, L/μ = 1000")
left.legend()
right.legend()
fig.savefig(OUT / "07_rates.png")

for name, gaps, expected in [("GD", slow, -1), ("Nesterov", fast, -2)]:
    slope = np.polyfit(np.log(k[50:]), np.log(gaps[50:]), 1)[0]
    print(f"{name}: the gap falls as k^{slope:.2f}")
    assert abs(slope - expected) < 0.1

# %% [markdown]
# The slopes on the left are those of the bounds. The curves lie well below them, because a bound must hold even if
# all of D sits in the one direction that is worst for step k. On the right, α = 3 keeps up at first and then falls
# behind: its inertia goes on growing past the value that suits μ. An exercise repairs that without knowing μ.
#
# ## A ball with fading friction
#
# Gradient descent follows the flow ẋ = −∇f, and a step advances time by γ. Write Nesterov's update as
#
# $$\frac{x_{k+1} - 2x_k + x_{k-1}}{\gamma} + \frac{1 - \beta_k}{\sqrt\gamma} \cdot \frac{x_k - x_{k-1}}{\sqrt\gamma} +
#   \nabla f(y) = 0.$$
#
# If a step advances time by √γ, the first term is an acceleration and the second a velocity times about α/t. So as
# γ → 0 the iterates follow (Su, Boyd and Candès, 2016)
#
# $$\ddot x + \frac{\alpha}{t} \dot x + \nabla f(x) = 0:$$
#
# a ball in the bowl f, with a friction that fades. For a small γ, √γ is much more time than γ, and that is the whole
# speed-up. For f = x²/2 and α = 3, the ball released at 1 is at 2J₁(t)/t, where J₁ is a Bessel function.
#
# The rate comes from an energy, E(t) = t²(f(x) − min f) + 2‖x − x\* + tẋ/2‖². For α = 3 its derivative is
# 2t(f(x) − min f − ⟨∇f(x), x − x\*⟩), which by convexity is never positive. So t²Δ ≤ E(t) ≤ E(0) = 2D², and
# t = (k + 1)√γ turns this into the bound of the table.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
errors = []
for lr in [0.25, 0.025, 0.0025]:
    run = history(quadratic(1.0), 1.0, optim.Nesterov(lr), round(15 / lr**0.5))
    t, x = run["step"][1:] * lr**0.5, run["x"][1:]
    errors.append(np.abs(x - 2 * j1(t) / t).max())
    left.plot(t, x, label=f"γ = {lr}")
left.plot(t, 2 * j1(t) / t, "k--", label="the equation: 2J₁(t)/t")
left.set(xlabel="time t = k√γ", ylabel="x", title="Nesterov on x²/2")
left.legend()

velocity = np.diff(run["x"]) / lr**0.5  # of the last and finest run
scaled_gap = t**2 * x**2 / 2
energy = scaled_gap + 2 * (x + t * velocity / 2) ** 2
right.plot(t, energy, color="C2", label="energy E(t)")
right.plot(t, scaled_gap, color="C4", label="t²(f(x) − min f)")
right.axhline(2, color="k", linestyle="--", label="2D²")
right.set(xlabel="time t = k√γ", ylabel="energy", title="f swings, but the energy only falls", ylim=(0, 2.2))
right.legend(loc="center right")
fig.savefig(OUT / "07_equation.png")

print("largest distance from the equation's solution:", np.round(errors, 3))
assert errors[0] > 2 * errors[1] > 4 * errors[2]
assert np.all(energy <= np.minimum.accumulate(energy) + 1e-3) and energy[0] <= 2

# %% [markdown]
# With α > 3 the energy loses a little more, and the gap is even o(1/k²) (Attouch and Peypouquet, 2016).
#
# ## Nobody can do much better
#
# Could a cleverer use of past gradients reach 1/k³? Take any method whose iterate stays in the span of the gradients it
# has seen, start it at 0, and give it this chain of springs, pulled at one end (L = 1):
#
# $$f(x) = \tfrac14 \Big( \sum_i x_i^2 - \sum_i x_i x_{i+1} - x_1 \Big).$$
#
# The gradient at 0 touches only x₁. The next one can touch x₂, and so on: news travels one link a step. But the minimum
# x\*ᵢ = 1 − i/(d + 1) stretches over all d links. With d = 2k + 1, half of the chain has not heard anything after k
# steps, and that alone costs Δₖ ≥ 3LD²/(32(k + 1)²).


# %%
def chain(x):
    return ((x * x).sum() - (x[1:] * x[:-1]).sum() - x[0]) / 4


methods = {"GD": optim.GD(1.0), "Nesterov": optim.Nesterov(1.0)}
budgets = np.array([5, 15, 50, 150, 500])
relative_gaps = {name: [] for name in methods}

fig, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
for steps in budgets:  # each budget gets its own worst function
    links = np.arange(1, 2 * steps + 2)
    x_star = 1 - links / (len(links) + 1)
    for name, method in methods.items():
        result = optim.minimize(chain, np.zeros(len(links)), method, steps=steps, tol=0, record=2)
        assert not result.x[steps:].any()
        relative_gaps[name].append((result.value - chain(x_star)) / (x_star @ x_star))
        if steps == 50:
            left.plot(links, result.x, label=name)
    if steps == 50:
        left.plot(links, x_star, "k", label="the minimum")
        left.axvspan(steps + 0.5, links[-1], color="0.9", label="out of reach")
left.set(xlabel="link i", ylabel="xᵢ", title="The chain after 50 steps")
left.legend()

floor = 3 / (32 * (budgets + 1) ** 2)
for name, values in relative_gaps.items():
    right.loglog(budgets, values, "o-", label=name)
right.loglog(budgets, bound(methods["Nesterov"], budgets, L=1, D=1), "C1--", label="Nesterov's upper bound")
right.loglog(budgets, floor, "k--", label="lower bound for every method")
right.set(xlabel="budget k, on a chain of 2k + 1 links", ylabel="Δₖ / LD²", title="Caught between two bounds")
right.legend()
fig.savefig(OUT / "07_lower_bound.png")

for name, values in relative_gaps.items():
    print(f"{name}, in multiples of the lower bound:", np.round(values / floor, 1))
    assert np.all(values >= floor)
assert np.all(relative_gaps["Nesterov"] < 4 * floor)

# %% [markdown]
# Nesterov's method stays within a small factor of what is possible, while gradient descent falls ever further behind.
# Note the small print: the dimension must exceed the number of steps. With many more steps than dimensions, methods
# that learn the curvature, such as `optim.LBFGS`, win easily.
#
# ## On paper
#
# 1. Differentiate the energy E(t) along the equation with α = 3, and confirm the derivative that the lesson states.
# 2. A ball with constant friction obeys ẍ + aẋ + μx = 0. Which a brings it to rest fastest, and at what rate? Compare
#    with the flow ẋ = −μx, for a small μ.
#
# ## Exercises
#
# In `tutorials/exercises/07_inertia.py` you write the method, work out its exact rate on a quadratic, restart it, and
# sharpen the lower bound. Grade them with `python -m tutorials.check 07`.
#
# ## Sources
#
# The lesson follows J. Fadili, *Stochastic optimization in machine learning* (CIMPA school, 2025). The method and the
# chain are Y. Nesterov's (1983, 2004), and lower bounds of this kind go back to Nemirovski and Yudin (1983).
