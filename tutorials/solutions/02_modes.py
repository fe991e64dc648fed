"""Solutions for lesson 2."""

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
        power = self.value**other.value  # = exp(exponent · log base)
        return Dual(power, power * (other.tangent * np.log(self.value) + other.value * self.tangent / self.value))


def solve_pullback(g, x, A):
    # From Ax = b comes dx = A⁻¹(db − dA x), and so ⟨g, dx⟩ = ⟨A⁻ᵀg, db⟩ − ⟨A⁻ᵀg xᵀ, dA⟩.
    b_bar = np.linalg.solve(A.T, g)
    return -np.outer(b_bar, x), b_bar


def gauss_newton_product(F, G, x, v):
    z, Jv = mg.jvp(F, (x,), (v,))
    _, pullback = mg.vjp(F, x)
    return pullback(mg.hvp(G, z, Jv))[0]


def kepler_slopes(E, M, e):
    # Differentiate the equation: (1 − e cos E) dE = dM + sin E de.
    stiffness = 1 - e * mg.cos(E)
    return 1 / stiffness, mg.sin(E) / stiffness
