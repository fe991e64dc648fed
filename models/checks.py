"""Checks of single arguments. They need no scikit-learn, so the layers can use them too."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_number(name: str, value: Any, optional: bool = False, least: float = 0, positive: bool = False) -> None:
    """Refuse anything but a finite number of at least `least`, which is not 0 if `positive`, or None if `optional`."""
    if value is None and optional:
        return
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= float(value) < math.inf or (positive and value == 0):
        kind = "positive number" if positive else f"number of at least {least}" if least else "non-negative number"
        raise ValueError(f"{name} must be a {kind}{' or None' * optional}, not {value!r}")


def check_share(name: str, value: Any) -> None:
    """Refuse anything but a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")


def check_scale(name: str, size: float) -> None:
    """Refuse a size whose square would overflow or vanish."""
    if size > 1e150 or 0 < size < 1e-150:
        raise ValueError(
            f"{name}, {size:.0e}, is too large or too small to be squared (beyond 1e±150); rescale the data"
        )


def check_count(name: str, value: Any, optional: bool = False) -> None:
    """Refuse anything but a positive integer, or None if that is allowed."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer{' or None' * optional}, not {value!r}")


def check_flag(name: str, value: Any) -> None:
    """Refuse anything but True and False: the string "False" would count as true."""
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name} must be True or False, not {value!r}")
