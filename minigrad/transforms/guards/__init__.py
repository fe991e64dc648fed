"""Guards: a trace states what it assumed of all that its function reaches, and each call checks that.

`reach.py` walks from a function to what it may read, as `bytecode.py` tells it. `checks.py` turns what it finds into
one Python function. `changes.py` and `hazards.py` are about what no guard can make right.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from minigrad.core.graph import TraceError
from minigrad.transforms.guards.hazards import draws_from
from minigrad.transforms.guards.reach import Reach
from minigrad.transforms.scopes import open_traces

__all__ = ["fixed_generators"]


@contextmanager
def fixed_generators(*reached: object) -> Iterator[None]:
    """A block in which a body is traced that stands for many iterations or examples, or for a branch that may not run.

    Its Python runs once. So this raises if that draws from a generator, or changes a number that is read elsewhere.
    """
    reach = Reach(thorough=False)
    reach.start(reached)
    outside = next((scope.references for scope in open_traces()), None)
    yield
    reach.hazards.refuse_draws()
    if reach.hazards.unseeded is not None:
        raise draws_from(reach.hazards.unseeded)
    for watch in reach.watches:
        if outside is not None and watch.place not in outside.only_written and watch.has_new_number():
            watch.restore()
            raise TraceError(
                f"the body of a loop, a branch or vmap changes {watch.name}, but under jit its Python runs just once. "
                "Return the value, as a part of the carry in a loop, or keep it in an mg.State."
            )
