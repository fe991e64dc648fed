"""What is minimized: a function, a noisy one, a mean over rows, or a mean over an endless stream.

All have one shape. A batch is a tuple of arrays, `problem.total(x, batch)` is the sum of its rows'
losses, and `problem.reduce` adds anything up over the data, one block of rows at a time. A plain
function is the case of one row that holds no arrays.

Rows in Dask arrays never come here. Whatever reads rows is a function that `problem.fold` takes to each chunk.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten
from optim import losses
from optim.data import chunks
from optim.data.checks import as_plain, as_rows, as_table, check_number, column_names, is_sparse
from optim.leaves import Leaves, lists_as_arrays
from optim.penalties import Constraint, Penalty
from optim.schedules import Schedule

Batch = tuple[Any, ...]  # rows of each array, followed by their weights if there are any

_BLOCK_NUMBERS = 2**19  # a block stays in the processor's cache between the forward and the backward sweep


def _add(sums: Leaves, parts: Leaves) -> Leaves:
    return [total + part for total, part in zip(sums, parts)]


class Problem:
    """The base of all problems."""

    n = 1
    chunked = False  # whether the rows are in Dask arrays
    parts = 1  # and in how many chunks
    penalty: Penalty | None = None
    columns: Sequence[list[Any] | None] = ()  # the names of the columns of each array that came as a data frame
    total: Callable[[Any, Batch], Any]  # holds no data, so it can be sent to wherever the rows are

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        """All the data as consecutive batches, of at most `rows` rows if that is given. Not for a chunked problem."""
        yield ()

    def fold(self, f: Callable[[Any], Any], combine: Callable[[Any, Any], Any] = _add) -> Any:
        """f(part) for each part of the problem, combined. A part is a chunk of rows, or else the whole problem."""
        return chunks.fold(self, f, combine) if self.chunked else f(self)

    def probe(self, f: Callable[[Any], Any]) -> Any:
        """f(part) for one part, to try something out on a few rows."""
        return chunks.fold(self, f, None) if self.chunked else f(self)

    def reduce(self, term: Callable[..., Any], *args: Any, rows: int | None = None) -> list[np.ndarray]:
        """Σ term(block, *args) over the blocks, for a term that returns a sequence of arrays."""
        return self.fold(partial(_sum_blocks, term, args, rows))

    def penalized(self, x: Leaves) -> Leaves:
        """The leading leaves of x, to which the penalty applies."""
        return x

    def check(self, x: Any) -> None:
        """Refuse a point that does not suit the problem."""

    def __call__(self, x: Any) -> Any:
        """The objective at x, penalty included: a number, also for a module, but a Tensor for a Tensor."""
        x = lists_as_arrays(x)
        self.check(x)
        if self.chunked and isinstance(_evaluate(lambda x: sum(map(mg.sum, flatten(x)[0])), x), Tensor):
            raise TypeError("a derivative cannot be traced through Dask workers; give the problem itself to minimize")
        value = self.fold(partial(self._share, x), operator.add)
        return value if self.penalty is None else value + _evaluate(partial(self._penalty_value, self.penalty), x)

    def _share(self, x: Any, part: "Problem") -> Any:
        return sum(_evaluate(partial(self._mean_part, block), x) for block in part.blocks())

    def _mean_part(self, block: Batch, x: Any) -> Any:
        return self.total(x, block) / self.n

    def _penalty_value(self, penalty: Penalty, x: Any) -> Any:
        leaves = self.penalized(flatten(x)[0])
        if isinstance(penalty, Constraint):
            return mg.where(penalty.contains(leaves), 0.0, np.inf)
        return penalty.value(leaves)


class Function(Problem):
    """A plain function of x. `minimize` wraps one in this."""

    def __init__(self, f: Callable[[Any], Any]) -> None:
        self.f = _function("the problem", f)
        self.total = partial(_scalar, f)


class Noisy(Function):
    """f, seen through its gradient plus Gaussian noise of deviation `sigma` in each coordinate.

    `sigma` is a number or a function of the step count k. A batch of b averages b such gradients.
    In d dimensions the noise has the total deviation σ·√(d/b), which is what `theory.bound` calls `sigma`.
    """

    def __init__(self, f: Callable[[Any], Any], sigma: float | Schedule) -> None:
        if isinstance(f, Problem) and f.penalty and not f.penalty.smooth:
            raise ValueError("Noisy differentiates f as a whole, so f cannot have a non-smooth penalty")
        super().__init__(f)
        if not callable(sigma):
            check_number("sigma", sigma)
        self.sigma = sigma


class FiniteSum(Problem):
    """The mean over rows of `loss(x, *batch)`, plus a penalty.

    `loss` gets b rows of each array and returns their b losses or, if there are no weights, the mean.
    A row of weight 2 counts as two rows. The arrays are borrowed, not copied: do not change them meanwhile.
    They may be memory maps, or Dask arrays, whose rows stay on the workers.

    >>> problem = FiniteSum(lambda m, y: (m - y) ** 2, [0.0, 4.0], weights=[3, 1])
    >>> float(problem(1.0))
    3.0
    """

    first_row = 0  # of a part, in the whole

    def __init__(
        self, loss: Callable[..., Any], *arrays: Any, weights: Any = None, penalty: Penalty | None = None
    ) -> None:
        if not arrays:
            raise TypeError("FiniteSum needs at least one array of rows: FiniteSum(loss, X, y)")
        if any(is_sparse(array) for array in arrays):
            raise TypeError("FiniteSum takes dense arrays; for a sparse X use LinearSum, or X.toarray()")
        self.loss = _function("loss", loss)
        self._hold(loss, {f"array {i + 1}": array for i, array in enumerate(arrays)}, weights, penalty)

    def _hold(self, row_loss: Callable[..., Any], arrays: dict[str, Any], weights: Any, penalty: Any) -> None:
        self.penalty = _penalty(penalty)
        self.row_loss, self.columns = row_loss, column_names(arrays.values())
        self.total = partial(_total, row_loss, weights is not None)
        named = arrays if weights is None else arrays | {"weights": weights}
        self.chunked = any(map(chunks.is_chunked, named.values()))
        table = chunks.as_chunks(named) if self.chunked else as_table(named)
        self.parts = table[0].npartitions if self.chunked else 1
        self.arrays = table[: len(arrays)]
        self.n = table[0].shape[0]
        self.weights = None if weights is None else table[-1]
        self.data: Batch = self.arrays if weights is None else (*self.arrays, _relative(table[-1]))
        # How many numbers a row holds, on average.
        self.width = sum(a.nnz if is_sparse(a) else a.size for a in self.data) / self.n
        self.block_rows = min(max(int(_BLOCK_NUMBERS / max(self.width, 1)), 128), 2048)  # a model's layers may be wide

    def part(self, data: Batch, first_row: int) -> Self:
        """The problem on some of its rows, which have been checked and are at hand."""
        part = copy.copy(self)
        part.chunked, part.parts, part.first_row, part.n = False, 1, first_row, data[0].shape[0]
        part.data, part.arrays = data, data[: len(self.arrays)]
        part.weights = None if self.weights is None else data[-1]
        return part

    def rows(self, index: Any) -> Batch:
        """The batch at a slice or an array of row numbers."""
        return tuple(array[index] if is_sparse(array) else as_plain(array[index]) for array in self.data)

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        rows = min(rows or self.n, self.block_rows)
        if rows >= self.n and is_sparse(self.data[0]):
            yield self.data[0], *(as_plain(array) for array in self.data[1:])  # a slice of X would be a copy
            return
        for start in range(0, self.n, rows):
            yield self.rows(slice(start, start + rows))


class LinearSum(FiniteSum):
    """The mean of `loss(X @ w, y)`, plus a penalty, for a dense or a sparse X.

    w has shape (d,), or (d, classes). With `intercept`, x is the pair (w, b), the prediction is
    X @ w + b, and b is not penalized. Knowing the model to be linear lets SAG and SAGA store one number
    a row, a sparse step cost only the row's entries, and step sizes be computed exactly.

    >>> problem = LinearSum(losses.squared, [[1.0], [2.0]], [2.0, 4.0])
    >>> float(problem([2.0])), float(problem([0.0]))
    (0.0, 5.0)
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        X: Any,
        y: Any,
        weights: Any = None,
        penalty: Penalty | None = None,
        intercept: bool = False,
    ) -> None:
        if is_sparse(y):
            raise TypeError("y must be dense; use y.toarray()")
        self.loss = _function("loss", loss)
        self.intercept = bool(intercept)
        self.predict = partial(_predict, self.intercept)
        # The sum of the losses as a function of the predictions z: outer(z, (y,)) or outer(z, (y, weights)).
        self.outer = partial(_total, loss, weights is not None)
        self._hold(partial(_linear_loss, loss, self.predict), {"X": X, "y": y}, weights, penalty)
        if self.X.ndim != 2:
            raise ValueError(f"X must have shape (rows, columns), not {self.X.shape}; for one column use X[:, None]")
        if loss is losses.logistic and self.y.min() < 0 and not self.y.all():
            raise ValueError("the labels of the logistic loss must be 0 and 1, or -1 and 1, but y mixes both kinds")
        self.sparse = is_sparse(self.X)
        self.block_rows = self.n if self.sparse else max(int(_BLOCK_NUMBERS / max(self.width, 8)), 16)

    @property
    def X(self) -> Any:
        return self.arrays[0]

    @property
    def y(self) -> Any:
        return self.arrays[1]

    def penalized(self, x: Leaves) -> Leaves:
        return x[:1]

    def check(self, x: Any) -> None:
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        if is_pair != self.intercept or len(flatten(x)[0]) != 1 + self.intercept:
            expected = "the pair (w, b)" if self.intercept else "one array w; for a pair (w, b) pass intercept=True"
            raise ValueError(f"x must be {expected}")
        w, b = (np.shape(x[0]), np.shape(x[1])) if self.intercept else (np.shape(x), None)
        if len(w) not in (1, 2) or w[0] != self.X.shape[1]:
            d = self.X.shape[1]
            raise ValueError(f"X has {d} columns, so w must have shape ({d},) or ({d}, classes), not {w}")
        if b is not None and b != w[1:] and (b, len(w)) != ((1,), 1):
            raise ValueError(f"for w of shape {w}, the intercept must have shape {w[1:]}, not {b}")


class Stream(Problem):
    """The expected loss on fresh rows, plus a penalty.

    `sample(rng, n)` returns a tuple of arrays of n new rows, drawn from the NumPy generator `rng` and from
    nothing else. Or `sample` is an iterable of such tuples, of any lengths, which is read once.
    """

    def __init__(
        self, loss: Callable[..., Any], sample: Callable[..., Any] | Iterable[Any], penalty: Penalty | None = None
    ) -> None:
        if not callable(sample) and not isinstance(sample, Iterable):
            raise TypeError(f"sample must be a function sample(rng, n) or an iterable of chunks, not {sample!r}")
        if isinstance(sample, tuple) and any(isinstance(chunk, np.ndarray) for chunk in sample):
            raise TypeError("sample is one chunk, not an iterable of them: wrap it in a list, or use a FiniteSum")
        self.loss = _function("loss", loss)
        self.sample = sample
        self.penalty = _penalty(penalty)
        self.total = partial(_total, loss, False)

    def blocks(self, rows: int | None = None) -> Iterator[Batch]:
        raise TypeError("a Stream has no fixed rows to evaluate; put a sample of it in a FiniteSum")


class Equation(Stream):
    """E h(x, *batch) = 0, the problem of `find_root`. Its `loss` is h, which stands in for the gradient."""


def as_problem(problem: Any) -> Problem:
    return problem if isinstance(problem, Problem) else Function(problem)


def _sum_blocks(term: Callable[..., Any], args: tuple[Any, ...], rows: int | None, problem: Problem) -> Leaves:
    sums: list[np.ndarray] = []
    for block in problem.blocks(rows):
        parts = term(block, *args)
        sums = sums or [np.zeros(np.shape(part)) for part in parts]
        for running, part in zip(sums, parts):
            running += part
    return sums


def check_mean(loss: Callable[..., Any], points: list[Any], batches: Iterable[Batch]) -> None:
    """Refuse a loss that adds its rows up where it should average them: it doubles when they are repeated.

    A loss of 0 does not tell, so this goes on through the batches and the points until it finds another.
    """
    with np.errstate(all="ignore"), mg.no_grad():
        for rows in batches:
            for x in points:
                try:
                    once = loss(x, *rows)
                except (ValueError, ArithmeticError):  # outside the domain; at x0 the run itself will report that
                    continue
                if not isinstance(once, Tensor | np.generic | np.ndarray | float) or np.ndim(once):
                    return
                if 0 < abs(once := float(once)) < math.inf:
                    twice = float(loss(x, *(np.concatenate([array, array]) for array in rows)))
                    if math.isclose(twice, 2 * once, rel_tol=1e-4):
                        raise ValueError(
                            "the loss returns the sum over the batch; return one loss a row, or their mean"
                        )
                    return


def _evaluate(f: Callable[[Any], Any], x: Any) -> Any:
    """f(x) as a transform returns it, so that a module's own parameters do not make it a Tensor."""
    leaves, structure = flatten(x)
    if any(isinstance(leaf, Tensor) and not in_module for leaf, in_module in zip(leaves, structure.in_container)):
        return f(x)
    return mg.vjp(f, x)[0]


def _scalar(f: Callable[[Any], Any], x: Any, batch: Batch) -> Any:
    value = _alone(f(x), "the function to minimize must return a scalar")
    if value is None or math.prod(np.shape(value)) != 1:
        got = f"shape {value.shape}" if isinstance(value, Tensor | np.ndarray) else repr(type(value).__name__)
        raise ValueError(f"the function to minimize must return a scalar, not {got}")
    return mg.reshape(value, ())


def _total(loss: Callable[..., Any], weighted: bool, x: Any, batch: Batch) -> Any:
    rows = batch[0].shape[0]
    values = _alone(loss(x, *(batch[:-1] if weighted else batch)), "the loss must return one value a row")
    shape = np.shape(values)
    if shape == (rows,):
        return (values * batch[-1].astype(values.dtype) if weighted else values).sum()
    if shape == () and not weighted and values is not None:
        return values * rows
    allowed = "as there are weights" if weighted else "or their mean"
    raise ValueError(f"the loss must return one value a row, shape ({rows},), {allowed}; it returned shape {shape}")


def _alone(returned: Any, rule: str) -> Any:
    if isinstance(returned, tuple | list | dict):
        raise ValueError(f"{rule}, not a {type(returned).__name__}; to follow other quantities, pass them as `monitor`")
    return returned


def _predict(intercept: bool, x: Any, X: Any) -> Any:
    w = x[0] if intercept else x
    if is_sparse(X):  # each entry adds its multiple of one row of w to one row of the result
        owners = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        entries = X.data.astype(w.dtype).reshape(-1, *[1] * (w.ndim - 1))
        z = Tensor(np.zeros((X.shape[0], *w.shape[1:]), w.dtype)).at[owners].add(entries * w[X.indices])
    else:
        z = mg.matmul(X if X.dtype.kind == "f" else X.astype(w.dtype), w)
    return z + x[1] if intercept else z


def _linear_loss(loss: Callable[..., Any], predict: Callable[..., Any], x: Any, X: Any, y: Any) -> Any:
    return loss(predict(x, X), y)


def _relative(weights: Any) -> Any:
    """The weights scaled to mean 1, so that a uniformly drawn row gives an unbiased gradient."""
    if weights.ndim != 1:
        raise ValueError(f"weights must be one number a row, not of shape {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("weights must not be negative, and not all zero")
    relative = weights.astype(np.float64)
    relative /= float(weights.max())
    relative /= float(relative.mean())
    return relative if chunks.is_chunked(relative) else as_rows("weights", relative)


def _function(name: str, f: Any) -> Any:
    if not callable(f):
        raise TypeError(f"{name} must be a function, not {type(f).__name__}")
    return f


def _penalty(penalty: Any) -> Penalty | None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(f"penalty must be L2(a), L1(a), ElasticNet(l1, l2), Ball or Box, not {penalty!r}")
    return penalty
