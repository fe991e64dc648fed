"""The ops. Each primitive is one declaration; everything else is composed of primitives."""

from minigrad.ops import dispatch  # noqa: F401 (it registers NumPy's hooks)
