"""Kernels, each callable as `K(X, Y)`, and what theory says about learning with them."""

from minigrad.extend import publish as _publish
from models.kernels.functions import Custom, Gaussian, Kernel, Laplacian, Matern, Min, PeriodicSpline, Polynomial
from models.kernels.rates import accelerated_step, averaged_step, eigenvalue_decay, online_step

__all__ = [
    "Custom", "Gaussian", "Kernel", "Laplacian", "Matern", "Min", "PeriodicSpline", "Polynomial",
    "accelerated_step", "averaged_step", "eigenvalue_decay", "online_step",
]  # fmt: skip

_publish(__name__, [(name, globals()[name]) for name in __all__])
