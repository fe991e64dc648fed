"""The rest of NumPy and SciPy, by subject. Nearly all of it is composed of the ops in the folder above."""

from minigrad.ops.library import arrangement, elementary, methods, missing, order, sequences, special  # noqa: F401
