"""For libraries built on the engine, such as `optim` and `models`. Programs that only use them need none of this."""

from minigrad.ops.pointwise import as_number, require
from minigrad.tensor import assign
from minigrad.trees import Container, flatten

__all__ = ["Container", "as_number", "assign", "flatten", "require"]
