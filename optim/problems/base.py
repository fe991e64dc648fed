"""The base of all problems, and the simplest one: a plain function.

A problem is a loss and its rows. A batch is a tuple of arrays, `problem.total(x, batch)` is the sum of its rows'
losses, and `problem.reduce` adds anything up over the rows, one block at a time. A plain function has no rows, and
its one batch is empty.
"""

import math
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, sandbox
from optim import methods
from optim.data.checks import checksum, is_plain
from optim.data.rows import Streamed, Table
from optim.data.sources import Batch, Source
from optim.leaves import FIXED, Layout, Leaves, Tree, lists_as_arrays, number
from optim.penalties import Bounds, Box, Constraint, Penalty
from optim.problems.survey import Survey, remembered, shapes_held_by, survey_function
from optim.problems.terms import Terms, Wrap

if TYPE_CHECKING:
    from optim.problems.objective import Objective
    from optim.problems.smoothness import Constants

T = TypeVar("T")
Key = tuple[int, int]  # the seed and the step, which with the chunk and the block decide what `mg.random` draws


def _add(sums: Leaves, parts: Leaves) -> Leaves:
    return [total + part for total, part in zip(sums, parts)]


class Problem:
    """The base of all problems. A new kind gives `total`, and overrides the answers below that do not suit it.

    One with data gives `n` and `blocks`; one that can be sampled, `batch_size` and `source`.
    """

    total: Callable[[Tree, Batch], Any]  # holds no data, so it can be sent to wherever the rows are
    rows: Table | Streamed | None = None
    n = 1
    penalty: Penalty | None = None
    columns: Sequence[list[Any] | None] = ()  # the names of the columns of each array that came as a data frame
    is_exact = True  # whether a method may see the exact value and gradient

    # Full passes

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        """All the data as consecutive batches, of at most `rows` rows if that is given. Not for rows on Dask."""
        yield ()

    def whole(self) -> Batch | None:
        """All the data as one batch, if it makes one block that kernels can read."""
        blocks = list(islice(self.blocks(), 2))
        return blocks[0] if len(blocks) == 1 and all(map(is_plain, blocks[0])) else None

    def fold(self, f: Callable[[Self], T], combine: Callable[[Any, Any], Any] = _add) -> T:
        """f(part) for each part of the problem, combined. A part is a chunk of rows, or else the whole problem."""
        return self.rows.fold(self, f, combine) if isinstance(self.rows, Table) else f(self)

    def probe(self, f: Callable[[Self], T]) -> T:
        """f(part) for one part, to try something out on a few rows."""
        return self.rows.fold(self, f, None) if isinstance(self.rows, Table) else f(self)

    def reduce(self, term: Callable[..., Any], *args: object, rows: int | None = None, key: Key = (0, FIXED)) -> Leaves:
        """Σ term(block, *args) over the blocks, for a term that returns a sequence of arrays."""
        return self.fold(partial(_sum_blocks, term, args, rows, key))

    def survey(self, layout: Layout, head: Batch = ()) -> Survey:
        """Try the loss out, and refuse one that would give a wrong optimum silently. A stream gives its `head`."""
        total, batch = self.total, self.example(head)
        look = partial(survey_function, lambda x, *batch: total(x, batch), layout, batch)
        return remembered(total, total, layout, batch, look)

    def example(self, head: Batch) -> Batch:
        """A batch to try the loss on."""
        return next(self.first_blocks(head, 32))

    def in_blocks(self, layout: Layout, survey: Survey, is_sampled: bool = False) -> Self:
        """The problem with the blocks that this loss allows. If it `is_sampled`, its full passes only report."""
        return self

    def penalized(self, x: Leaves) -> Leaves:
        """The leading leaves of x, to which the penalty applies."""
        return x

    def constrained(self, x: Leaves) -> Leaves:
        """The leading leaves of x on which the proximal map acts. Unlike a penalty, bounds may cover an intercept."""
        return x if isinstance(self.penalty, Bounds) else self.penalized(x)

    def limits(self, layout: Layout) -> tuple[np.ndarray, np.ndarray] | None:
        """The least and the greatest value of each entry of the flat x, if there are bounds."""
        if not isinstance(self.penalty, Box):
            return None
        sides = self.penalty.sides(self.constrained(layout.start))
        sides += [(np.array(-np.inf), np.array(np.inf))] * (len(layout.start) - len(sides))
        spread = lambda side: layout.join(list(map(np.broadcast_to, side, map(np.shape, layout.start))))
        low, high = map(spread, zip(*sides))
        return low, high

    def terms(self, layout: Layout, wrap: Wrap) -> Terms:
        return Terms(self.total, layout, wrap)

    def pass_cost(self, size: int) -> tuple[int, float]:
        """The blocks in a pass, and the seconds of arithmetic on its data, for x of this size."""
        return 1, 0.0

    def __call__(self, x: Tree) -> Any:
        """The objective at x, penalty included: a number, also for a module, but a Tensor for a Tensor."""
        x = lists_as_arrays(x)
        self.check(x)
        value = self._for_point(x).fold(partial(self._share, x), operator.add)
        return value if self.penalty is None else value + at_point(partial(self._penalty_value, self.penalty), x)

    def _for_point(self, x: Tree) -> Self:
        """The problem with the blocks in which `__call__` takes it at x."""
        return self

    def _share(self, x: Tree, part: "Problem") -> Any:
        mean_part = lambda block, x: self.total(x, block) / self.n
        return sum(at_point(partial(mean_part, block), x) for block in part.blocks())

    def _penalty_value(self, penalty: Penalty, x: Tree) -> Any:
        leaves = flatten(x)[0]
        value = penalty.value(self.penalized(leaves))
        if isinstance(penalty, Constraint):
            return mg.where(penalty.contains(self.constrained(leaves)), value, np.inf)
        return value

    # Sampling

    def default_method(self, objective: "Objective", batch_size: int | None) -> methods.Method | methods.SearchMethod:
        """What `method=None` stands for."""
        if not self.is_exact:
            return methods.Averaged(methods.SGD())
        if objective.penalty.smooth or objective.penalty.is_box:
            return methods.LBFGS()
        return methods.Backtracking(methods.Nesterov(), restart=True)

    def batch_size(self, asked: int | None, default: int | None) -> int | None:
        """The rows in a step, given the user's wish and the method's. None is all of them."""
        if asked is not None:
            raise ValueError("a plain function has no rows to put in batches; drop batch_size, or use a FiniteSum")
        return default and 1

    def source(self, x: Leaves, batch_size: int, sampling: str, seed: int) -> Source:
        """Where the batches of a sampling method come from."""
        return Source(batch_size)

    def whole_source(self) -> Source:
        """For steps on all the rows."""
        whole = self.whole()
        source = Source(self.n, whole or ())
        source.in_blocks = whole is None
        return source

    def gradient(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Any, Leaves]:
        """The mean loss of a batch, and its gradient, in tensor ops."""
        rows = batch[0].shape[0] if batch else 1
        total = lambda x: self.total(layout.build(x), batch)
        return mg.value_and_grad(total if rows == 1 else lambda x: total(x) * number(1 / rows))(x)

    # Curvature. See smoothness.py, which measures at a point whatever these leave open.

    def stand_in(self, head: Batch = ()) -> "Problem":
        """A problem with the same curvature, and with full passes to measure it by. `head` is a stream's first rows."""
        return self

    def origin(self) -> Tree:
        """The point at which to measure, where none is given."""
        raise ValueError("this problem's curvature is only known at a point: call constants(problem, x)")

    def global_constants(self, x: Tree = None) -> "Constants | None":
        """The `Constants` that hold everywhere, if any are known. Given an x, the loss may be measured for them."""

    def row_curvature(self, objective: "Objective", v: np.ndarray) -> float | None:
        """The greatest curvature of any one row at v, if there are rows."""

    # Checks, and the fingerprint

    def check(self, x: Tree) -> None:
        """Refuse a point that does not suit the problem."""

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        """Batches to try something out on, and to know the data by."""
        return self.blocks(rows)

    def fingerprint(self, head: Batch) -> dict[str, Any]:
        """What a checkpoint must match, by names that a message can show. It tries the loss out besides."""
        # Where chunks are cut counts too, since that changes the rounding of a sum.
        chain = lambda crc, more: zlib.crc32(more.to_bytes(4), crc)
        data = self.fold(lambda part: checksum(part.first_blocks(head, None)), chain)
        return {"data": data, "penalty": self.penalty}


class Function(Problem):
    """A plain function of x. `minimize` wraps one in this."""

    saved_as = "Function"

    def __init__(self, f: Callable[[Any], Any]) -> None:
        self.f = as_function("the problem", f)
        self.total = partial(_scalar, f)

    def survey(self, layout: Layout, head: Batch = ()) -> Survey:
        look = lambda: survey_function(lambda x: self.total(x, ()), layout, held=shapes_held_by(self.f))
        return remembered(self.f, self.total, layout, (), look)


def as_problem(problem: Problem | Callable[[Tree], Any]) -> Problem:
    return problem if isinstance(problem, Problem) else Function(problem)


def _sum_blocks(
    term: Callable[..., Any], args: tuple[object, ...], rows: int | None, key: Key, problem: Problem
) -> Leaves:
    sums: list[np.ndarray] = []
    first_row = problem.rows.first_row if isinstance(problem.rows, Table) else 0
    for index, block in enumerate(problem.blocks(rows)):
        with sandbox((*key, first_row, index)):
            parts = term(block, *args)
        for running, part in zip(sums, parts):
            running += part
        sums = sums or [np.array(part, np.float64) for part in parts]
    return sums


def at_point(f: Callable[[Tree], Any], x: Tree) -> Any:
    """f(x) as a transform returns it, so that a module's own parameters do not make it a Tensor."""
    leaves, structure = flatten(x)
    if any(isinstance(leaf, Tensor) and not in_module for leaf, in_module in zip(leaves, structure.in_container)):
        return f(x)
    return mg.vjp(f, x)[0]


def _scalar(f: Callable[[Tree], Any], x: Tree, batch: Batch) -> Any:
    value = alone(f(x), "the function to minimize must return a scalar")
    if value is None or math.prod(np.shape(value)) != 1:
        got = f"shape {value.shape}" if isinstance(value, Tensor | np.ndarray) else repr(type(value).__name__)
        raise ValueError(f"the function to minimize must return a scalar, not {got}")
    return mg.reshape(value, ())


def alone(returned: T, rule: str) -> T:
    if isinstance(returned, tuple | list | dict):
        raise ValueError(f"{rule}, not a {type(returned).__name__}; to follow other quantities, pass them as `monitor`")
    return returned


def as_function(name: str, f: T) -> T:
    if not callable(f):
        raise TypeError(f"{name} must be a function, not {type(f).__name__}")
    return f


def as_penalty(penalty: object) -> Penalty | None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be an optim.Penalty, such as L2(a), L1(a), Box or Simplex, not {penalty!r}")
    return penalty
