"""BRIDGE"""

from optim.linear.problem import LinearSum  # noqa: F401
