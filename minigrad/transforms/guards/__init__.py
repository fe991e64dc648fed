"""Guards: a trace states what it assumed of all that its function reaches, and each call checks that.

`reach.py` walks from a function to what it may read, with the help of `bytecode.py` and `libraries.py`. `checks.py`
turns what it finds into one Python function. `changes.py` sees what the function changed while it was traced.
"""

from minigrad.transforms.guards.reach import fixed_generators

__all__ = ["fixed_generators"]
