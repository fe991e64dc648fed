"""Moved to `minigrad.core.trees`."""

from minigrad.core.trees import *  # noqa: F403
