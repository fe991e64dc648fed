"""What the kernels need to know of the processor. numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

import numpy as np

from minigrad.transforms.forks import lock


class Target(NamedTuple):
    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int
    has_masks: bool  # whether part of a vector is loaded as quickly as all of it

    def lanes(self, dtype: np.dtype) -> int:
        """How many numbers fill a register."""
        return self.vector_bytes // dtype.itemsize


@cache
def target() -> Target:
    with lock:
        import llvmlite.binding as llvm

        name, triple = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name(), llvm.get_process_triple()
        features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", features)
    has = features.split(",")
    if triple.startswith(("aarch64", "arm64")):  # NEON
        return Target(triple, name, features, 16, 32, False)
    if "+avx512f" in has:
        return Target(triple, name, features, 64, 32, True)
    if "+avx2" in has or (name in ("haswell", "x86-64-v3") and "-avx2" not in has):  # a name implies its features
        return Target(triple, name, features, 32, 16, True)
    return Target(triple, name, features, 16, 16, False)
