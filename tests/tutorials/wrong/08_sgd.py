"""Typical wrong answers for lesson 8."""

import math
from dataclasses import dataclass

import numpy as np

import minigrad as mg
import optim


def stock_reading(x, demand, shortage):
    # The signed cost, and not its slope.
    return np.where(demand < x, 1.0, shortage) * (x - demand)


def mean_squared_error(x0, mu, sigma, lrs):
    # Forgets that later steps shrink earlier noise.
    lrs = np.array(lrs)
    return x0**2 * np.prod(1 - lrs * mu) ** 2 + sigma**2 * np.sum(lrs**2)


def plan(target, L, mu, sigma, gap):
    # Forgets that the floor uses up part of the target.
    lr = min(1 / L, target * mu / (L * sigma**2)) if sigma else 1 / L
    return lr, max(math.ceil(math.log(target / gap) / math.log(1 - mu * lr)), 0)


@dataclass(frozen=True)
class AMSGrad(optim.Rule):
    # Feeds the maximum back into the moving average.
    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def init(self, x):
        return mg.zeros_like(x), mg.zeros_like(x)

    def update(self, x, g, state, lr, k):
        m = self.beta1 * state[0] + (1 - self.beta1) * g
        v = mg.maximum(state[1], self.beta2 * state[1] + (1 - self.beta2) * g * g)
        m_hat, v_hat = m / (1 - self.beta1 ** (k + 1)), v / (1 - self.beta2 ** (k + 1))
        return x - lr * m_hat / (self.eps + mg.sqrt(v_hat)), (m, v)
