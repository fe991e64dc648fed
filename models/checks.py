"""Checks of single arguments. They need no scikit-learn, so the layers can use them too."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_number(name: str, value: Any, optional: bool = False) -> None:
    """Refuse anything but a finite number that is not negative, or None if that is allowed."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a non-negative number{' or None' * optional}, not {value!r}")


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
