"""Typical wrong answers for lesson 2."""

import numpy as np

import minigrad as mg


class Dual:
    def __init__(self, value, tangent):
        self.value, self.tangent = value, tangent

    def __add__(self, other):
        return Dual(self.value + other.value, self.tangent + other.tangent)

    def __mul__(self, other):
        return Dual(self.value * other.value, self.tangent * other.value + self.value * other.tangent)

    def __truediv__(self, other):
        quotient = self.value / other.value
        return Dual(quotient, (self.tangent - quotient * other.tangent) / other.value)

    def __pow__(self, other):
        # Takes the exponent for a constant.
        return Dual(self.value**other.value, other.value * self.value ** (other.value - 1) * self.tangent)


def solve_pullback(g, x, A):
    # No transpose.
    b_bar = np.linalg.solve(A, g)
    return -np.outer(b_bar, x), b_bar


def gauss_newton_product(F, G, x, v):
    # The whole Hessian, with the model's bending.
    return mg.hvp(lambda x: G(F(x)), x, v)


def kepler_slopes(E, M, e):
    # Differentiates E = M + e sin E as if the E on the right stood still.
    return mg.ones_like(E), mg.sin(E)
