"""Grader for lesson 12."""

import numpy as np

import minigrad as mg
import optim
from tutorials.grading import exercise, expect, expect_close, numbers
from tutorials.own_work import AUTODIFF


@exercise(
    hint="A step must leave the covariance as it is. H and C need not commute: try the basis where H is diagonal."
)
def stationary_covariance(answer):
    rng = np.random.default_rng(0)
    for d, share in [(1, 0.5), (2, 0.1), (2, 1.5), (5, 0.8)]:
        A, B = rng.normal(size=(2, d, d))
        H, C = A @ A.T + np.eye(d), B @ B.T
        lr = share / np.linalg.norm(H, 2)
        wanted = _settled_covariance(H, C, lr)
        expect_close(answer(H, C, lr), wanted, f"In dimension {d} with lr = {share}/L, the covariance")


def _settled_covariance(H, C, lr):
    step, covariance = np.eye(len(H)) - lr * H, np.zeros_like(H)
    for _ in range(3000):  # follow the chain's covariance until it has settled
        covariance = step @ covariance @ step + lr**2 * C
    return covariance


@exercise(
    hint="In one dimension, H, C, S and f‴ are numbers. C is a variance over the rows. What is S, then?", tools=AUTODIFF
)
def drift(answer):
    rng = np.random.default_rng(1)
    losses = {
        "exp(x) − zx": lambda x, z: mg.exp(x) - z * x,
        "(x − z)²/2": lambda x, z: (x - z) ** 2 / 2,
        "(x − z)⁴": lambda x, z: (x - z) ** 4,
        "log cosh(x − z)": lambda x, z: mg.log(mg.cosh(x - z)),
    }
    for name, loss in losses.items():
        data = rng.exponential(2, size=30)
        problem = optim.FiniteSum(loss, data)
        x_star = float(optim.minimize(problem, 1.0, optim.Newton()).x)
        wanted = optim.theory.drift(problem, x_star)
        expect_close(answer(loss, x_star, data.copy()), wanted, f"For the loss {name} on 30 numbers, Δ")


@exercise(hint="Put the expansion into the weighted sum. Each power of γ, from 0 on, gives one linear equation.")
def richardson_weights(answer):
    for multiples in [[1, 2], [1, 3], [1, 2, 4], [1], [3, 1, 2], [0.5, 1, 1.5, 2, 4]]:
        case = f"For the multiples {multiples},"
        steps = np.array(multiples, float)
        weights = numbers(answer(steps.copy()), f"{case} the array of weights", steps.shape)
        expect(abs(weights.sum() - 1) < 1e-8, f"{case} your combination tends to {weights.sum():.6g}·θ* as γ → 0.")
        for order in range(1, len(steps)):
            left = weights @ steps**order
            expect(abs(left) < 1e-7, f"{case} the term of order {order} in γ is left, with the factor {left:.6g}.")
