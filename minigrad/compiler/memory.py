from minigrad.compiler.kernels.memory import FIRST, aligned_empty  # noqa: F401
