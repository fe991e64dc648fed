"""Reductions that skip NaN. Each is its namesake with a mask, so a missing value gets the derivative 0."""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from minigrad.core.tensor import Axis, Tensor, TensorLike, as_tensor
from minigrad.ops import reductions
from minigrad.ops.arithmetic import isnan
from minigrad.ops.dispatch import all_on_need
from minigrad.ops.pointwise import where as select


def _skipping(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def skipping(
        a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, where: TensorLike = True, **options: object
    ) -> Tensor:
        return reduce(a, axis, dtype, where=~isnan(a) & where, **options)

    return skipping


def _spread(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Where no degree of freedom is left, NumPy has NaN here and inf in `var`."""

    def spread(
        a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        is_present = ~isnan(a)
        result = reduce(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=is_present)
        return select(is_present.sum(axis, keepdims=keepdims) > ddof, result, math.nan)

    return spread


def _extreme(reduce: Callable[..., Tensor], neutral: float) -> Callable[..., Tensor]:
    def extreme(a: TensorLike, axis: Axis = None, *, keepdims: bool = False, initial: float | None = None) -> Tensor:
        a = as_tensor(a)
        if a.dtype.kind != "f":
            return reduce(a, axis, keepdims=keepdims, initial=initial)
        result = reduce(select(isnan(a), neutral, a), axis, keepdims=keepdims, initial=initial)
        return select(isnan(a).all(axis, keepdims=keepdims), math.nan, result) if initial is None else result

    return extreme


all_on_need(
    nansum=_skipping(reductions.sum),
    nanprod=_skipping(reductions.prod),
    nanmean=_skipping(reductions.mean),
    nanvar=_spread(reductions.var),
    nanstd=_spread(reductions.std),
    nanmax=_extreme(reductions.max, -math.inf),
    nanmin=_extreme(reductions.min, math.inf),
)
