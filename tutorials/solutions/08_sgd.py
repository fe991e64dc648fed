"""Solutions for lesson 8."""

import math
from dataclasses import dataclass

import numpy as np

import minigrad as mg
import optim


def stock_reading(x, demand, shortage):
    # One more loaf is either left over or sold. The mean is 0 at the quantile shortage/(1 + shortage).
    return np.where(demand < x, 1.0, -shortage)


def mean_squared_error(x0, mu, sigma, lrs):
    error = x0**2
    for lr in lrs:  # x becomes (1 − γμ)x − γ·noise, and the two terms are uncorrelated
        error = (1 - lr * mu) ** 2 * error + (lr * sigma) ** 2
    return error


def plan(target, L, mu, sigma, gap):
    lr = min(1 / L, target * mu / (L * sigma**2)) if sigma else 1 / L
    room = target - lr * L * sigma**2 / (2 * mu)  # what the floor leaves for the start
    return lr, max(math.ceil(math.log(room / gap) / math.log(1 - mu * lr)), 0)


@dataclass(frozen=True)
class AMSGrad(optim.Rule):
    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def init(self, x):
        return mg.zeros_like(x), mg.zeros_like(x), mg.zeros_like(x)

    def update(self, x, g, state, lr, k):
        m, v, peak = state
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * g * g
        # The weights of the k + 1 gradients in a moving average add up to 1 − β^(k + 1).
        m_hat, v_hat = m / (1 - self.beta1 ** (k + 1)), v / (1 - self.beta2 ** (k + 1))
        peak = mg.maximum(peak, v_hat)
        return x - lr * m_hat / (self.eps + mg.sqrt(peak)), (m, v, peak)
