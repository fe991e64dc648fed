"""Exercises for lesson 2: both modes by hand. Grade with `python -m tutorials.check 02`."""

import numpy as np

import minigrad as mg


class Dual:
    """A value with its tangent: forward mode with no graph at all. Addition is done; write the other three.

    Both operands are always Duals, and the base of a power is positive. Note that the exponent has a tangent too.
    """

    def __init__(self, value, tangent):
        self.value, self.tangent = value, tangent

    def __add__(self, other):
        return Dual(self.value + other.value, self.tangent + other.tangent)

    def __mul__(self, other):
        raise NotImplementedError

    def __truediv__(self, other):
        raise NotImplementedError

    def __pow__(self, other):
        raise NotImplementedError


def solve_pullback(g, x, A):
    """The reverse rule of x = solve(A, b), in NumPy. Given the cotangent g of x, return those of A and of b.

    A is square and invertible, but not symmetric. x and g are vectors.
    """
    raise NotImplementedError


def gauss_newton_product(F, G, x, v):
    """Return Jᵀ ∇²G J v, where J is the Jacobian of F at x, and ∇²G the Hessian of G at F(x).

    F maps vectors to vectors, and G maps vectors to a number. Three sweeps will do, with no matrix formed: use
    `mg.jvp`, `mg.hvp` and `mg.vjp`.
    """
    raise NotImplementedError


def kepler_slopes(E, M, e):
    """A planet's eccentric anomaly E solves Kepler's equation E − e·sin(E) = M, which has no closed form.

    Given the solution E, return (∂E/∂M, ∂E/∂e). The grader hands your slopes to `mg.elementwise` and takes second
    derivatives, so write them in tensor operations.
    """
    raise NotImplementedError
