"""The base of all problems, and the simplest one: a plain function.

All have one shape. A batch is a tuple of arrays, `problem.total(x, batch)` is the sum of its rows'
losses, and `problem.reduce` adds anything up over the data, one block of rows at a time. A plain
function is the case of one row that holds no arrays.

Rows in Dask arrays never come here. Whatever reads rows is a function that `problem.fold` takes to each chunk.
"""

import math
import operator
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, sandbox, why_not_compilable
from optim import methods
from optim.data import chunks
from optim.data.checks import checksum, is_plain
from optim.data.sources import Batch, Source, join
from optim.leaves import FIXED, Layout, Leaves, lists_as_arrays, number
from optim.penalties import Bounds, Box, Constraint, Penalty
from optim.problems.terms import Terms

Key = tuple[Any, Any]  # the seed and the step, which with the chunk and the block decide what `mg.random` draws


class Load(NamedTuple):
    """The work of one evaluation of a loss, where it is known."""

    ops: int = 0
    numbers: float = 0  # that they compute for each row


def _add(sums: Leaves, parts: Leaves) -> Leaves:
    return [total + part for total, part in zip(sums, parts)]


class Problem:
    """The base of all problems. A new kind gives `total`, and overrides the answers below that do not suit it.

    One with data gives `n` and `blocks`; one that can be sampled, `batch_size` and `source`.
    """

    total: Callable[[Any, Batch], Any]  # holds no data, so it can be sent to wherever the rows are
    n = 1
    penalty: Penalty | None = None
    columns: Sequence[list[Any] | None] = ()  # the names of the columns of each array that came as a data frame

    is_exact = True  # whether a method may see the exact value and gradient
    has_rows = False  # whether it is a mean over n fixed rows, which make an epoch
    is_endless = False  # whether rows come once each, so that there is no full pass
    runs_dry = False  # and whether they come to an end nonetheless, which may then be the budget
    has_objective = True  # an equation has none
    is_linear = False  # whether it is a `LinearSum`, with all that this offers
    has_residuals = False  # or a `LeastSquares`
    sparse = False
    chunked = False  # whether the rows are in Dask arrays
    parts = 1  # and in how many chunks
    first_row = 0  # of a part, in the whole
    is_piece = False  # whether it is one of a series of problems that differ in their rows; see `FiniteSum.as_piece`
    loss_name: Hashable = None  # equal for problems whose `total` is the same pure function, if that is known

    # Full passes

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        """All the data as consecutive batches, of at most `rows` rows if that is given. Not for a chunked problem."""
        yield ()

    def fold(self, f: Callable[[Any], Any], combine: Callable[[Any, Any], Any] = _add) -> Any:
        """f(part) for each part of the problem, combined. A part is a chunk of rows, or else the whole problem."""
        return chunks.fold(self, f, combine) if self.chunked else f(self)

    def probe(self, f: Callable[[Any], Any]) -> Any:
        """f(part) for one part, to try something out on a few rows."""
        return chunks.fold(self, f, None) if self.chunked else f(self)

    def reduce(self, term: Callable[..., Any], *args: Any, rows: int | None = None, key: Key = (0, FIXED)) -> Leaves:
        """Σ term(block, *args) over the blocks, for a term that returns a sequence of arrays."""
        return self.fold(partial(_sum_blocks, term, args, rows, key))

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

    def terms(self, layout: Layout, wrap: Callable[..., Any]) -> Terms:
        return Terms(self.total, layout, wrap, self.name_on(layout))

    def name_on(self, layout: Layout) -> Hashable:
        """What determines the loss as a function of the leaves of x and a batch. None if only a trace can tell."""
        return None if self.loss_name is None or layout.states else (self.loss_name, layout.kind, layout.evaluates)

    def pass_cost(self, size: int) -> tuple[int, float]:
        """The blocks in a pass, and the seconds of arithmetic on its data, for x of this size."""
        return 1, 0.0

    def __call__(self, x: Any) -> Any:
        """The objective at x, penalty included: a number, also for a module, but a Tensor for a Tensor."""
        x = lists_as_arrays(x)
        self.check(x)
        if self.chunked and isinstance(_evaluate(lambda x: sum(map(mg.sum, flatten(x)[0])), x), Tensor):
            raise TypeError("a derivative cannot be traced through Dask workers; give the problem itself to minimize")
        value = self.fold(partial(self._share, x), operator.add)
        return value if self.penalty is None else value + _evaluate(partial(self._penalty_value, self.penalty), x)

    def _share(self, x: Any, part: "Problem") -> Any:
        mean_part = lambda block, x: self.total(x, block) / self.n
        return sum(_evaluate(partial(mean_part, block), x) for block in part.blocks())

    def _penalty_value(self, penalty: Penalty, x: Any) -> Any:
        leaves = flatten(x)[0]
        value = penalty.value(self.penalized(leaves))
        if isinstance(penalty, Constraint):
            return mg.where(penalty.contains(self.constrained(leaves)), value, np.inf)
        return value

    # Sampling

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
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

    def whole_source(self, undivided: bool = False) -> Source:
        """For steps on all the rows: one batch, if they make one block that kernels can read or must be `undivided`."""
        blocks = [] if self.chunked else [join(list(self.blocks()))] if undivided else list(islice(self.blocks(), 2))
        is_one = len(blocks) == 1 and all(map(is_plain, blocks[0]))
        source = Source(self.n, blocks[0] if is_one else ())
        source.in_blocks = not is_one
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

    def origin(self) -> Any:
        """The point at which to measure, where none is given."""
        raise ValueError("this problem's curvature is only known at a point: call constants(problem, x)")

    def global_constants(self, x: Any = None) -> Any:
        """The `Constants` that hold everywhere, if any are known. Given an x, the loss may be measured for them."""

    def row_curvature(self, objective: Any, v: np.ndarray) -> float | None:
        """The greatest curvature of any one row at v, if there are rows."""

    def diagonal(self, objective: Any, v: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The Hessian's diagonal or, where that would be dear, its curvature along the gradient for all entries."""
        if v.size <= 200 and self.n * v.size**2 <= 1e7:
            return np.diag(objective.hessian(v))
        u = grad / (np.abs(grad).max() or 1.0)
        return np.full(v.size, u @ objective.hvp(v, u) / (u @ u or 1.0))

    # Checks, and the fingerprint

    def check(self, x: Any) -> None:
        """Refuse a point that does not suit the problem."""

    def try_loss(self, points: Callable[[], Iterator[Any]], head: Batch) -> Load:
        """Run the loss on a few rows to see what it costs, and refuse one that would give a wrong optimum silently."""
        return Load()

    def first_blocks(self, head: Batch, rows: int | None) -> Iterator[Batch]:
        """Batches to try something out on, and to know the data by."""
        return self.blocks(rows)

    def writes_state(self, layout: Layout, head: Batch) -> bool:
        """Whether the loss assigns any of the States in x."""
        with np.errstate(all="ignore"), mg.no_grad(), layout.isolated((0, FIXED)) as box:
            self.total(layout.build(list(map(Tensor, layout.start))), next(self.first_blocks(head, 32)))
        return bool(box.written)

    def why_not_compilable(self, layout: Layout, head: Batch) -> str | None:
        rows = next(self.first_blocks(head, 256))  # enough that two random masks will differ
        total = layout.isolated((0, FIXED))(lambda x, rows: self.total(layout.build(x), rows))
        return why_not_compilable(total, layout.start, rows)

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


def as_problem(problem: Any) -> Problem:
    return problem if isinstance(problem, Problem) else Function(problem)


def _sum_blocks(
    term: Callable[..., Any], args: tuple[Any, ...], rows: int | None, key: Key, problem: Problem
) -> Leaves:
    sums: list[np.ndarray] = []
    for index, block in enumerate(problem.blocks(rows)):
        with sandbox((*key, problem.first_row, index)):
            parts = term(block, *args)
        for running, part in zip(sums, parts):
            running += part
        sums = sums or [np.array(part, np.float64) for part in parts]
    return sums


def _evaluate(f: Callable[[Any], Any], x: Any) -> Any:
    """f(x) as a transform returns it, so that a module's own parameters do not make it a Tensor."""
    leaves, structure = flatten(x)
    if any(isinstance(leaf, Tensor) and not in_module for leaf, in_module in zip(leaves, structure.in_container)):
        return f(x)
    return mg.vjp(f, x)[0]


def _scalar(f: Callable[[Any], Any], x: Any, batch: Batch) -> Any:
    value = alone(f(x), "the function to minimize must return a scalar")
    if value is None or math.prod(np.shape(value)) != 1:
        got = f"shape {value.shape}" if isinstance(value, Tensor | np.ndarray) else repr(type(value).__name__)
        raise ValueError(f"the function to minimize must return a scalar, not {got}")
    return mg.reshape(value, ())


def alone(returned: Any, rule: str) -> Any:
    if isinstance(returned, tuple | list | dict):
        raise ValueError(f"{rule}, not a {type(returned).__name__}; to follow other quantities, pass them as `monitor`")
    return returned


def as_function(name: str, f: Any) -> Any:
    if not callable(f):
        raise TypeError(f"{name} must be a function, not {type(f).__name__}")
    return f


def as_penalty(penalty: Any) -> Penalty | None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be L2(a), L1(a), ElasticNet(l1, l2), Ball or Box, not {penalty!r}")
    return penalty
