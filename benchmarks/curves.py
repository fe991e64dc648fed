"""How often `LeastSquares` solves the classic hard curve fits, beside SciPy: `python -m benchmarks.curves`.

nist.json holds the data, starts and certified results of the 27 nonlinear regression problems among NIST's
Statistical Reference Datasets, which are in the public domain. The other problems are from J. Moré, B. Garbow and
K. Hillstrom, "Testing unconstrained optimization software" (1981), from 1, 10 and 100 times their usual starts.
"""

import json
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import scipy.optimize
from numpy import arctan, cos, exp, pi, sin

import minigrad as mg
import optim

NIST = json.loads(Path(__file__).with_name("nist.json").read_text())
BUDGET = 1000  # steps, or for SciPy twice as many evaluations


def rational(b, x):
    powers = [x**i for i in range(len(b) // 2 + 1)]
    above = sum(b[i] * power for i, power in enumerate(powers))
    return above / (1 + sum(b[len(powers) + i] * power for i, power in enumerate(powers[1:])))


def cycles(b, x):
    wave = lambda period, a, b: a * cos(2 * pi * x / period) + b * sin(2 * pi * x / period)
    return b[0] + wave(12, b[1], b[2]) + wave(b[3], b[4], b[5]) + wave(b[6], b[7], b[8])


peak = lambda b, x: b[0] * exp(-(((x - b[1]) / b[2]) ** 2))
MODELS = {  # by the start of a problem's name
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    ("BoxBOD", "Misra1a"): lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss": lambda b, x: b[0] * exp(-b[1] * x) + peak(b[2:5], x) + peak(b[5:], x),
    ("Hahn1", "Kirby2", "Thurber"): rational,
    "Lanczos": lambda b, x: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),  # of log y
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


def nist(name):
    """The residual and its arrays."""
    model = next(model for start, model in MODELS.items() if name.startswith(start))
    x, y = np.array(NIST[name]["x"]), np.array(NIST[name]["y"])
    return lambda b, x, y: model(b, x) - y, x, np.log(y) if name == "Nelson" else y


def helix(x):
    turn = arctan(x[1] / x[0]) / (2 * pi) + 0.5 * (x[0] < 0)
    return [10 * (x[2] - 10 * turn), 10 * (np.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


def bard(x):
    y = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.1, 4.39]
    u, v = upto(15), 16 - upto(15)
    return [x[0] + u / (v * x[1] + np.minimum(u, v) * x[2]) - np.array(y)]


def gulf(x):
    t = upto(10) / 100
    return [exp(-(abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t]


def wood(x):
    valleys = [10 * (x[1] - x[0] ** 2), 1 - x[0], 90**0.5 * (x[3] - x[2] ** 2), 1 - x[2]]
    return [*valleys, 10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5]


def brown_dennis(x):
    t = upto(20) / 5
    return [(x[0] + t * x[1] - exp(t)) ** 2 + (x[2] + x[3] * sin(t) - cos(t)) ** 2]


def biggs(x):
    t = upto(13) / 10
    curve = lambda x: x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4])
    return [curve(x) - curve([1, 10, 1, 5, 4, 3])]


def watson(x):
    powers = (upto(29) / 29)[:, None] ** np.arange(9)
    return [powers[:, :-1] @ (upto(8) * x[1:]) - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1]


def chebyquad(x):
    T = [np.ones(8), 2 * x - 1]
    for _ in range(7):
        T.append(2 * T[1] * T[-1] - T[-2])
    return [T[i].mean() + (0 if i % 2 else 1 / (i * i - 1)) for i in range(1, 9)]


upto = lambda n: np.arange(1.0, n + 1)
TENTHS = upto(10) / 10
MGH = {  # the residuals, the usual start, and the least sum of squares that the paper lists as reached from it
    "Rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], 0),
    "Freudenstein and Roth": (
        lambda x: [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]],
        [0.5, -2],
        48.9842,
    ),
    "Powell, badly scaled": (lambda x: [1e4 * x[0] * x[1] - 1, exp(-x).sum() - 1.0001], [0, 1], 0),
    "Brown, badly scaled": (lambda x: [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2], [1, 1], 0),
    "Beale": (lambda x: [np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** upto(3))], [1, 1], 0),
    "Jennrich and Sampson": (
        lambda x: [2 + 2 * upto(10) - exp(upto(10) * x[0]) - exp(upto(10) * x[1])],
        [0.3, 0.4],
        124.362,
    ),
    "helical valley": (helix, [-1, 0, 0], 0),
    "Bard": (bard, [1, 1, 1], 8.21487e-3),
    "Gulf": (gulf, [5, 2.5, 0.15], 0),
    "Box": (
        lambda x: [exp(-TENTHS * x[0]) - exp(-TENTHS * x[1]) - x[2] * (exp(-TENTHS) - exp(-10 * TENTHS))],
        [0, 10, 20],
        0,
    ),
    "Powell, singular": (
        lambda x: [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2],
        [3, -1, 0, 1],
        0,
    ),
    "Wood": (wood, [-3, -1, -3, -1], 0),
    "Brown and Dennis": (brown_dennis, [25, 5, -5, -1], 85822.2),
    "Biggs": (biggs, [1, 2, 1, 1, 1, 1], 5.65565e-3),
    "Watson": (watson, np.zeros(9), 1.39976e-6),
    "penalty": (lambda x: [1e-5**0.5 * (x - 1), x @ x - 0.25], upto(10), 7.08765e-5),
    "variably dimensioned": (lambda x: [x - 1, upto(10) @ (x - 1), (upto(10) @ (x - 1)) ** 2], 1 - TENTHS, 0),
    "trigonometric": (lambda x: [10 - cos(x).sum() + upto(10) * (1 - cos(x)) - sin(x)], np.full(10, 0.1), 2.79506e-5),
    "Brown, almost linear": (lambda x: [(x + x.sum() - 11)[:-1], np.prod(x) - 1], np.full(10, 0.5), 0),
    "Chebyquad": (chebyquad, upto(8) / 9, 3.51687e-3),
}


def shifted_cases():
    """Those from the usual starts, with shifted variables."""
    for group, name, arguments, x0, is_solved in cases(factors=[1]):
        arguments, x0, shift = shifted(arguments, x0, NIST[name]["estimate"] if group == "NIST" else x0)
        yield (
            f"{group}, shifted",
            name,
            arguments,
            x0,
            partial(lambda check, by, x, f: check(x - by, f), is_solved, shift),
        )


def cases(factors=(1, 10, 100)):
    """(group, name, arguments of `LeastSquares`, start, whether an x and its sum of squares solve it)."""
    for name, certified in NIST.items():
        for start in certified["starts"]:
            yield "NIST", name, nist(name), np.array(start), partial(has_four_digits, certified["estimate"])
    for factor in factors:
        for name, (residuals, start, least) in MGH.items():
            x0 = factor * np.array(start, float) if np.any(start) or factor == 1 else np.full(len(start), factor * 1.0)
            yield f"MGH, {factor} times the start", name, (residuals,), x0, partial(is_least, least)


def shifted(arguments, x0, scale):
    """The arguments and the start for variables whose origin is 10,000 times their scale away, and that shift."""
    residual, *arrays = arguments
    shift = 1e4 * np.where(np.equal(scale, 0), 1, np.abs(scale))
    return (lambda x, *rows: residual(x - shift, *rows), *arrays), x0 + shift, shift


def has_four_digits(certified, x, squares):
    return np.allclose(x, certified, rtol=1e-4, atol=0)


def is_least(least, x, squares):
    return squares <= least * (1 + 1e-5) + 1e-12


def ours(arguments, x0):
    result = optim.minimize(optim.LeastSquares(*arguments), x0, steps=BUDGET, jit=False, record=2)
    return result.x, 2 * result.problem.n * result.value


def peer(arguments, x0, **options):
    """With exact Jacobians and tight tolerances, both of which help it."""
    residual, *arrays = arguments
    parts = lambda x: [residual(x, *arrays)] if arrays else residual(x)
    f = lambda x: np.concatenate([np.reshape(part, -1) for part in parts(x)])
    options |= {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 2 * BUDGET}
    try:
        found = scipy.optimize.least_squares(f, x0, mg.jacfwd(f), **options)
    except ValueError:  # the residuals are not finite
        return x0, np.inf
    return found.x, 2 * found.cost


SOLVERS = {"minigrad": ours, "SciPy trf": partial(peer, method="trf"), "SciPy lm": partial(peer, method="lm")}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for solver, solve in SOLVERS.items():
        solved, total, missed = Counter(), Counter(), []
        for group, name, arguments, x0, is_solved in [*cases(), *shifted_cases()]:
            total[group] += 1
            if is_solved(*solve(arguments, x0)):
                solved[group] += 1
            else:
                missed.append(name)
        print(f"{solver}:", "; ".join(f"{group}: {solved[group]} of {total[group]}" for group in total), flush=True)
        print("  missed:", "; ".join(missed))
