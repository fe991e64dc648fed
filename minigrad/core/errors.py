"""What goes wrong where a Tensor meets code that takes only arrays, and how to say what to write instead.

NumPy and SciPy often replace our error by one of their own, or fail on a Tensor's elements without asking us. The
transforms pass whatever their function raises through `explain`, which brings the advice back.
"""

from __future__ import annotations

import dis
import re
from types import FrameType

from minigrad.core.context import is_tracing
from minigrad.core.graph import Node, TraceError, ancestors, clock


class LostGradient(TypeError):
    """A tracked Tensor would have become plain numbers, and its derivative would have been lost."""


TO_FILL = "To fill an array with tracked values, make it with np.zeros_like(t) or np.zeros(shape, like=t)."
BLACK_BOX = "Wrap code that needs plain numbers in mg.numeric, or a scalar function in mg.elementwise."
UNKNOWN = "values are unknown under jit, vmap and a compiled scan"

# NumPy's complaints about an array of objects.
_OF_OBJECTS = re.compile(
    r"dtype\('O'\)|dtype\(object\)|[oO]bject (array|dtype)|dtype object|type object|loop of ufunc|'(float|int)' object "
    r"has no attribute|not supported for the input types|read-only"
)
_OF_AN_INDEX = re.compile("must be of integer|only integers, slices")
_last_unpacked = -1  # when a Tensor was last handed to NumPy as an array of objects, on the nodes' clock


def note_unpacking() -> None:
    """Remember that NumPy has got an array of 0-d Tensors, which may be to blame for its next error."""
    global _last_unpacked
    _last_unpacked = next(clock)


def has_unpacked() -> bool:
    """Whether NumPy has ever got an array of 0-d Tensors."""
    return _last_unpacked >= 0


def check_comparison_with_nan(name: str, operands: list[Node], caller: FrameType) -> None:
    """Refuse if it is NumPy that asks. It orders objects by comparisons alone, so its `max` would drop the NaN."""
    if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "COMPARE_OP":  # written out, as in `t >= 0`
        return
    if not any(node.tags and node.order < _last_unpacked for node in ancestors(operands)):
        return  # nothing was unpacked since this computation began
    # Ufuncs leave no frame, but they ask `>=` and `<=`, where Python's `max` and `sorted` ask `>` and `<`.
    if name.endswith("_equal") or caller.f_globals.get("__name__", "").startswith("numpy."):
        raise ValueError(
            "np.array and np.asarray of tracked Tensors give an array of objects, in which NumPy cannot order a NaN. "
            "Write np.stack([t, u]) or np.array([t, u], like=t), which give a Tensor, and t itself for np.asarray(t)."
        )


def explain(error: Exception, began: int) -> None:
    """Raise a better error in place of one from a function that `began` then, if a Tensor is to blame."""
    if isinstance(error, (LostGradient, TraceError)):
        return
    cause: BaseException | None = error
    while isinstance(cause, (ValueError, SystemError)):  # as NumPy's "setting an array element with a sequence"
        cause = cause.__cause__
    if isinstance(cause, (LostGradient, TraceError)):
        raise type(cause)(*cause.args).with_traceback(error.__traceback__) from None
    if _last_unpacked < began:
        return
    if is_tracing() and _OF_AN_INDEX.search(str(error)):
        raise TraceError(
            f"a plain array cannot be indexed by a traced Tensor, since {UNKNOWN}. Write mg.Tensor(A)[i] for A[i], "
            f"and mg.where in place of a mask. {TO_FILL}"
        ) from error
    if _OF_OBJECTS.search(str(error)):
        raise (TraceError if is_tracing() else LostGradient)(
            "np.array and np.asarray of tracked or traced Tensors give an array of objects, which this call cannot "
            f"take ({error}). Write np.stack([t, u]) or np.array([t, u], like=t), which give a Tensor, and t itself "
            f"for np.asarray(t). {TO_FILL}"
        ) from error
