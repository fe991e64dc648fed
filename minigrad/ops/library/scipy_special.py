"""How an op reaches a function of `scipy.special`: by name on arrays, and by address in a kernel."""

from __future__ import annotations

from types import ModuleType

from minigrad.ops.pointwise import Lowering


def scipy() -> ModuleType:
    import scipy.special  # at first use: it takes longer to import than all of minigrad

    return scipy.special


def in_scipy(name: str) -> Lowering:
    """The lowering that calls the function of this name."""
    return lambda k, *xs: k.library(f"special.{name}", *xs)
