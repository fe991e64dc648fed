"""Moved to `minigrad.core.trees`."""

from minigrad.core.trees import *  # noqa: F403
from minigrad.core.trees import _Branch, _Leaf  # noqa: F401
