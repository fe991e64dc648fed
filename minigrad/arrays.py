"""Moved to `minigrad.core.arrays`."""

from minigrad.core.arrays import *  # noqa: F403
