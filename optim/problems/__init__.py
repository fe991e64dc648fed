"""What is minimized. Each kind of problem answers for its own sampling, curvature and fingerprint."""

from typing import Any

import optim


def __getattr__(name: str) -> Any:
    """In the first release this was one module, which held them all."""
    if name in ("FiniteSum", "LinearSum", "Noisy", "Problem", "Stream"):
        return getattr(optim, name)
    raise AttributeError(f"module 'optim.problems' has no attribute {name!r}")
