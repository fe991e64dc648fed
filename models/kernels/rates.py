"""Step sizes with the optimal rate for one pass over n rows (Dieuleveut and Bach, 2016; with Flammarion, 2017).

Two numbers describe a problem: the kernel's eigenvalues fall as i^(−a), and the target has smoothness r, where
r = ½ means that it just belongs to the kernel's space. No method has a smaller risk than n^(−2ar/(2ar + 1)).
In each rule `base` is the largest stable step, about 1/K(x, x).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import optim
from models.checks import check_count, check_number
from models.kernels.functions import Kernel, as_kernel, as_rows
from models.kernels.pairwise import Pair
from models.tables import Table

_SAMPLE = 1000


def averaged_step(n: int, a: float, r: float, base: float = 1.0) -> float:
    """The constant step of averaged SGD for n rows: base · n^((a − 1 − 2ar)/(2ar + 1)).

    It is optimal for (a − 1)/(2a) ≤ r ≤ 1. A rougher target gets `base`, and a smoother one the step of r = 1.

    >>> round(averaged_step(10_000, a=2, r=0.75), 6)
    0.01
    """
    check_count("n", n)
    _check(a, r, base)
    return base * n ** -_averaged_decay(a, min(r, 1))


def online_step(a: float, r: float, base: float = 1.0) -> Callable[[Any], Any]:
    """The decreasing step of averaged SGD for an unknown number of rows, as a function of k = 0, 1, …

    Step k is the one for k + 1 rows. The large early steps are not forgotten, so smoothness beyond
    r = (2a − 1)/(2a) brings nothing, and the step never falls faster than 1/√k.

    >>> online_step(a=2, r=0.75)(np.array([0, 3, 99]))
    array([1. , 0.5, 0.1])
    """
    _check(a, r, base)
    return optim.schedules.power(base, min(_averaged_decay(a, r), 0.5))


def accelerated_step(n: int, a: float, r: float, base: float = 1.0) -> float:
    """The constant step of averaged accelerated SGD for n rows: base · n^(−(4ar + 2 − a)/(2ar + 1)).

    It goes with the penalty 1/(step·n²), and stays optimal down to r = (a − 2)/(4a), where it reaches `base`.

    >>> round(accelerated_step(10_000, a=6, r=0.25), 6)
    0.01
    """
    check_count("n", n)
    _check(a, r, base)
    r = min(r, 1)
    return base * n ** -max((4 * a * r + 2 - a) / (2 * a * r + 1), 0)


def eigenvalue_decay(kernel: Kernel | Pair, X: Table) -> float:
    """Estimate a, such that the eigenvalues of the kernel on rows like those of X fall as i^(−a).

    It is the slope, on logarithmic axes, of the leading eigenvalues of the kernel matrix of up to 1,000 rows.
    Where they fall faster than any power, as the Gaussian kernel's do, it is large and grows with the sample.

    >>> from models.kernels import Min
    >>> round(eigenvalue_decay(Min(), np.linspace(0, 1, 500)[:, None]))
    2
    """
    X = as_rows("X", X)
    sample = X[np.random.default_rng(0).permutation(len(X))[:_SAMPLE]].astype(np.float64)
    eigenvalues = np.linalg.eigvalsh(as_kernel(kernel)(sample))[::-1]
    # A sample says little about the late eigenvalues, and the first few do not follow the law yet.
    last = min(len(sample) // 10, int(np.sum(eigenvalues > 1e-13 * eigenvalues[0])))
    if last < 4:
        raise ValueError("a slope needs at least 40 rows, and a kernel with at least 4 non-zero eigenvalues on them")
    ranks = np.arange(last // 8 + 1, last + 1)
    return float(-np.polyfit(np.log(ranks), np.log(eigenvalues[ranks - 1]), 1)[0])


def _averaged_decay(a: float, r: float) -> float:
    return max((2 * a * r + 1 - a) / (2 * a * r + 1), 0)


def _check(a: float, r: float, base: float) -> None:
    check_number("a", a, least=1)
    check_number("r", r)
    check_number("base", base, positive=True)
