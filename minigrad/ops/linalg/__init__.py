"""Linear algebra on matrices and stacks of them. LAPACK does the work, in compiled code too."""

from minigrad.ops.linalg.decompositions import eigh, eigvalsh, qr, svd
from minigrad.ops.linalg.determinants import SlogdetResult, det, slogdet  # noqa: F401 (pickles name it here)
from minigrad.ops.linalg.exponential import expm
from minigrad.ops.linalg.least_squares import lstsq, pinv
from minigrad.ops.linalg.norms import norm
from minigrad.ops.linalg.systems import cho_solve, cholesky, inv, matrix_power, solve, solve_triangular
from minigrad.ops.products import multi_dot

__all__ = [
    "cho_solve", "cholesky", "det", "eigh", "eigvalsh", "expm", "inv", "lstsq", "matrix_power", "multi_dot", "norm",
    "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd",
]  # fmt: skip
