# %% [markdown]
# # 15. Curvature, from Newton to Muon
#
# Gradient descent is slow when f curves much more in some directions than in others. The cure is to multiply the
# gradient by a matrix, a **preconditioner**, that undoes the difference. The inverse Hessian is ideal, and costs d²
# numbers and d³ operations. Each method of this lesson is a cheaper guess at it, down to those that train networks with
# billions of weights.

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
# ## Newton's method
#
# Replace f by its Taylor polynomial of degree 2, with the gradient g and the Hessian H, and jump to where that is flat:
# x ← x − H⁻¹g. Near a minimizer, the number of correct digits doubles at each step. If H has no eigenvalue below μ, and
# changes by at most M times the distance moved, then
#
# $$\|x_{k+1} - x^*\| \le \frac{M}{2\mu} \|x_k - x^*\|^2.$$
#
# **Proof.** With e = x − x\*, the gradient is H̄e, where H̄ is the mean of the Hessian along the segment from x\* to x.
# The new error is H⁻¹(H − H̄)e, and H differs from H̄ by at most M‖e‖/2. ∎
#
# The method does not care about units either. Substitute x = Az: the gradient becomes Aᵀg and the Hessian AᵀHA, so the
# step in z is A⁻¹ times the step in x. No condition number can slow it down.


# %%
def newton(f, x, steps):
    path = [x]
    for _ in range(steps):
        x = x - np.linalg.solve(mg.hessian(f)(x), mg.grad(f)(x))
        path.append(x)
    return np.array(path)


def slide(x):
    return mg.sum(mg.exp(x) - x)  # least at 0; for x between 0 and 1, μ = 1 and M = e


start = np.array([1.0, 0.5])
path = newton(slide, start, 5)
errors = np.linalg.norm(path, axis=1)
print("distance to the minimizer:", *(f"{error:.0e}" for error in errors))
assert np.all(errors[1:] <= np.e / 2 * errors[:-1] ** 2) and errors[-1] < 1e-11

A = np.array([[100.0, 3.0], [0.0, 0.1]])
assert np.allclose(newton(lambda z: slide(A @ z), np.linalg.solve(A, start), 5) @ A.T, path)

# %% [markdown]
# But it seeks a flat point of any kind. Along a direction of negative curvature it steps *uphill*, so the strict saddle
# of lesson 6, which gradient descent escapes, attracts it. `optim.Newton` guards its step, and goes down.


# %%
def wells(x):
    return x[0] ** 2 / 2 + (x[1] ** 2 - 1) ** 2 / 4  # minima at (0, ±1), and a saddle at 0


start = np.array([1.0, 0.3])
plain, guarded = newton(wells, start, 6)[-1], optim.minimize(wells, start, optim.Newton()).x
print("plain Newton ends at", plain.round(6) + 0, "and the guarded one at", guarded.round(6) + 0)
assert np.allclose(plain, 0) and np.allclose(abs(guarded), [0, 1], atol=1e-6)

# %% [markdown]
# ## Gauss-Newton
#
# For a sum of squares f = ‖r(x)‖²/2, lesson 2 split the Hessian into JᵀJ and a term that is weighted by the residuals
# r. Gauss-Newton drops the second. What is left needs only first derivatives, has no negative curvature, and is exact
# where the fit is perfect. Where JᵀJ is nearly singular the step would be huge, so Levenberg and Marquardt add a
# damping λ:
#
# $$x \leftarrow x - (J^\top J + \lambda I)^{-1} J^\top r.$$
#
# With λ = 0 this is Gauss-Newton, and with a large λ it is a short step down the gradient. The method lowers λ after a
# good step and raises it after a bad one. Rosenbrock's valley is a sum of two squares.


# %%
def residuals(x):
    return mg.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


valley, bottom = optim.LeastSquares(residuals), np.ones(2)
J = mg.jacfwd(residuals)(bottom)
assert np.allclose(J.T @ J, mg.hessian(lambda x: mg.sum(residuals(x) ** 2) / 2)(bottom))

methods = {
    "Newton": optim.Newton(),
    "Levenberg-Marquardt": optim.LevenbergMarquardt(),
    "BFGS": optim.BFGS(),
    "gradient descent": optim.GD(0.002),
}
runs = optim.compare(valley, [-1.2, 1.0], methods, steps=100, tol=0, record=101)
for name, run in runs.items():
    arrived = np.linalg.norm(run.history["x"] - bottom, axis=1) < 1e-6
    print(f"{name}:", f"there in {arrived.argmax()} steps" if arrived.any() else "far to go after 100 steps")
    assert arrived[:60].any() == (name != "gradient descent")

fig, ax = plt.subplots(figsize=(8.5, 5.5))
runs.plot_path(ax)
ax.set_title("Four ways along Rosenbrock's valley")
fig.savefig(OUT / "15_valley.png")

# %% [markdown]
# ## BFGS
#
# BFGS got there without any second derivative. A step s that changes the gradient by y reveals the curvature
# along s, since y ≈ Hs. BFGS keeps an estimate B of H⁻¹, and after each step corrects it so that By = s, the **secant
# equation**:
#
# $$B \leftarrow V^\top B V + \frac{s s^\top}{s^\top y}, \qquad V = I - \frac{y s^\top}{s^\top y}.$$
#
# On a quadratic in d variables, with exact line searches, B is H⁻¹ after d steps.
#
# **Proof.** Suppose that Byᵢ = sᵢ for all earlier steps i, and that the gradient g is at right angles to them. The new
# step s is a multiple of Bg, so ⟨s, yᵢ⟩ is a multiple of ⟨g, sᵢ⟩ = 0. By the symmetry of H, ⟨y, sᵢ⟩ = 0 too. So the
# update keeps the old equations, and the new gradient is again at right angles to every step. After d steps, BH is the
# identity on d independent vectors. ∎

# %%
d = 6
rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
H = rotation @ np.diag(np.geomspace(0.1, 10, d)) @ rotation.T
x, B = rng.standard_normal(d), np.eye(d)
for k in range(1, d + 1):
    direction = -B @ H @ x
    s = -direction * (direction @ H @ x) / (direction @ H @ direction)
    y = H @ s
    V = np.eye(d) - np.outer(y, s) / (s @ y)
    x, B = x + s, V.T @ B @ V + np.outer(s, s) / (s @ y)
    learned = np.isclose(np.linalg.eigvals(B @ H), 1).sum()
    print(f"after step {k}, B undoes H in {learned} of {d} directions")
    assert learned == k
assert np.allclose(B, np.linalg.inv(H)) and np.allclose(x, 0)

# %% [markdown]
# `optim.LBFGS` stores only the last few pairs (s, y), and so serves millions of variables. But y is a small difference
# of two gradients, which the noise of a batch would swamp. Networks need something else.
#
# ## Muon
#
# A layer's weight W is a matrix, and what matters about a change in it is how far the layer's output can move: its
# largest singular value. Among all steps with a largest singular value of 1, which one goes down fastest? If the
# gradient is G = USVᵀ, it is −UVᵀ: the gradient with every singular value set to 1.
#
# **Proof.** A step D changes f by about ⟨G, D⟩ = Σsᵢ⟨uᵢ, Dvᵢ⟩. No inner product in that sum is below −1, and D = −UVᵀ
# makes each −1. ∎
#
# So rare directions move as fast as common ones. Muon takes this step from a moving average of gradients, and avoids
# the decomposition. The product XXᵀX has the singular vectors of X and the cubes of its singular values, so an odd
# polynomial in X acts on these alone. Repeating s ← (3s − s³)/2 draws every s between 0 and 1 towards 1, a
# **Newton-Schulz iteration**. Muon uses five rounds of a steeper polynomial, which only comes near.

# %%
U, V = (np.linalg.qr(rng.standard_normal((12, 12)))[0] for _ in range(2))
spectrum = np.geomspace(0.01, 1, 12)
G = U @ np.diag(spectrum) @ V.T
singular_values = lambda X: np.diag(U.T @ X @ V)

fig, ax = plt.subplots(figsize=(7, 4))
X = G / np.linalg.norm(G)
for rounds in range(21):
    if rounds in (0, 5, 10):
        ax.loglog(spectrum, singular_values(X), ".-", label=f"{rounds} rounds of the cubic")
    X = (3 * X - X @ X.T @ X) / 2
assert np.allclose(X, U @ V.T)

step = -optim.minimize(lambda W: mg.sum(G * W), np.zeros((12, 12)), optim.Muon(1.0), steps=1).x
assert np.all(abs(singular_values(step) - 1) < 0.35)
ax.loglog(spectrum, singular_values(step), "ko-", label="Muon's step")
ax.set(xlabel="singular value of the gradient", ylabel="singular value of the step", title="Every direction alike")
ax.legend()
fig.savefig(OUT / "15_muon.png")

# %% [markdown]
# ## SOAP
#
# Adam divides each entry of G by its typical size. That is a diagonal preconditioner, which helps only if the valleys
# run along the axes. Shampoo finds better axes cheaply: the eigenvectors P of the mean of GGᵀ for the rows, and Q of
# the mean of GᵀG for the columns. For an m × n weight these take m² + n² numbers, where a Hessian takes m²n². SOAP runs
# Adam on PᵀGQ, and turns the step back.
#
# We fit a linear layer twice. The inputs have curvatures from 0.001 to 1, first along the axes and then rotated. The
# two problems are the same but for the names of the directions.

# %%
truth, scales = rng.standard_normal((12, 12)), np.geomspace(1e-3, 1, 12) ** 0.5
steps = 200
fading = lambda peak: lambda k: peak * (1 - k / steps)
methods = {
    "Adam": optim.Adam(fading(0.1)),
    "Muon": optim.Muon(fading(0.2), 0.8),
    "SOAP": optim.SOAP(fading(0.1), (0.9, 0.99)),
}

final = {}
fig, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True)
for ax, (title, turn) in zip(axes, {"along the axes": np.eye(12), "rotated": U}.items()):

    def misfit(W, turn=turn):
        return mg.sum((scales[:, None] * (turn @ W - truth)) ** 2) / 2

    for name, method in methods.items():
        run = optim.minimize(misfit, np.zeros((12, 12)), method, steps=steps, tol=0, record=51, jit=False)
        final[name, title] = run.value
        ax.semilogy(run.history["step"], run.history["value"], label=name)
    ax.set(xlabel="step k", title=f"Valleys {title}" if title != "rotated" else "The same valleys, rotated")
axes[0].set_ylabel("loss")
axes[0].legend()
fig.savefig(OUT / "15_rotation.png")

for name in methods:
    print(f"{name}: {final[name, 'along the axes']:.1e} along the axes, {final[name, 'rotated']:.1e} rotated")
assert final["Adam", "rotated"] > 1000 * final["Adam", "along the axes"]
assert max(final["Muon", "rotated"], final["SOAP", "rotated"]) < final["Adam", "rotated"] / 10

# %% [markdown]
# Adam is excellent when it is handed the right axes, and loses that when they turn. Muon and SOAP find their own.
#
# | Method | Needs | Keeps | Suits |
# |---|---|---|---|
# | `Newton` | exact Hessians, or their products | up to d² numbers | many digits, on smooth problems |
# | `LevenbergMarquardt` | the residuals' Jacobian | d² | curve fits |
# | `BFGS`, `LBFGS` | exact gradients | d², or a few times d | most smooth problems without noise |
# | `Muon` | noisy gradients | d | the matrices of a network |
# | `SOAP` | noisy gradients | 2d, and two squares for each side | the same, at a higher price for a step |
#
# ## On paper
#
# 1. Apply Newton's method to √(1 + x²). Show that a step takes x to −x³. From which starts does it converge?
# 2. Show that the BFGS update satisfies the secant equation, and keeps B positive definite when ⟨s, y⟩ > 0.
#
# ## Exercises
#
# In `tutorials/exercises/15_curvature.py` you write the heart of each method: a Newton step that shuns saddles, a
# damped Gauss-Newton step, L-BFGS without its matrix, Muon's orthogonal step and SOAP's turned one. Grade them with
# `python -m tutorials.check 15`.
#
# ## Sources
#
# The first three sections are classical; see J. Nocedal and S. Wright, *Numerical optimization* (2006). Muon is from
# Jordan and others (2024), Shampoo from Gupta, Koren and Singer (2018), and SOAP from Vyas and others (2024).
