"""Moved to `minigrad.core.cells`."""

from minigrad.core.cells import *  # noqa: F403
from minigrad.core.graph import Field

SCOPE, COPYING = Field("scope"), Field("copying")
