"""Estimate the noises of a drifting level by the likelihood of a Kalman filter, written as a textbook writes it.

The reference uses no filter. The observations are jointly Gaussian, and SciPy maximizes that density directly.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from scipy import stats

import minigrad as mg
import optim

F = np.array([[1.0, 1.0], [0.0, 1.0]])  # the state is a level and its slope
H = np.array([1.0, 0.0])  # and the level is observed
PRIOR = 10 * np.eye(2)
TRUTH = np.array([0.6, 0.1, 1.0])  # the deviations of the level's noise, the slope's and the observation's


def kalman_filter(log_deviations, ys):
    """The log-likelihood of each observation given the earlier ones, and the filtered level."""
    level_noise, slope_noise, R = np.exp(2 * log_deviations)
    Q = np.zeros((2, 2), like=log_deviations)
    Q[0, 0] = level_noise
    Q[1, 1] = slope_noise

    def step(belief, y):
        x, P = belief
        innovation, S = y - H @ x, H @ P @ H + R
        gain = P @ H / S
        x += gain * innovation
        P -= np.outer(gain, gain) * S
        return (F @ x, F @ P @ F.T + Q), (-(np.log(2 * np.pi * S) + innovation**2 / S) / 2, x[0])

    return mg.scan(step, (np.zeros(2), PRIOR), ys)[1]


def covariance(deviations, n):
    """Of all observations: each is the first level and slope, and the noises so far, carried forward."""
    lags = np.subtract.outer(np.arange(n), np.arange(n))
    levels, slopes = (lags >= 0).astype(float), np.maximum(lags, 0)
    variances = lambda i: np.r_[PRIOR[i, i], np.full(n - 1, deviations[i] ** 2)]
    return levels * variances(0) @ levels.T + slopes * variances(1) @ slopes.T + deviations[2] ** 2 * np.eye(n)


def main(out: Path = Path("out"), n: int = 120):
    ys = np.linalg.cholesky(covariance(TRUTH, n)) @ np.random.default_rng(1).standard_normal(n)
    result = optim.minimize(lambda p: -kalman_filter(p, ys)[0].sum(), np.zeros(3), jit=True)
    direct = lambda p: -stats.multivariate_normal(cov=covariance(np.exp(p), n)).logpdf(ys)
    reference = scipy.optimize.minimize(direct, np.log(TRUTH), jac="3-point", options={"finite_diff_rel_step": 1e-4})
    print("deviations:", np.exp(result.x).round(4), result.status)
    print("SciPy:     ", np.exp(reference.x).round(4))

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.plot(ys, "k.", markersize=3, label="observations")
    axes.plot(kalman_filter(result.x, ys)[1], label="filtered level")
    axes.set(xlabel="time", title="A Kalman filter with fitted noises")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "kalman.png")
    plt.close(figure)
    return {"status": result.status, "difference": abs(result.x - reference.x).max()}


if __name__ == "__main__":
    main()
