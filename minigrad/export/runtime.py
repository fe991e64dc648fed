"""onnxruntime: what it can run, and whether it gives our numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

OPSET, IR_VERSION = 20, 9  # ONNX 1.15's
ROUNDINGS = 1000  # an error of so many roundings of the largest result passes at once
CONDITION = 30  # beyond that, so many times what a rounding of the inputs does to the result

Function = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def as_type(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@cache
def _kernels() -> dict[str, set[str]]:
    """For each op, the types that the CPU provider takes as its data."""
    types: dict[str, set[str]] = {}
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain and first <= OPSET <= last:
            constraints = kernel.type_constraints
            data: list[str] = next((constraints[key] for key in ("T", "T1", "V") if key in constraints), [])
            types.setdefault(kernel.op_name, set()).update(data)
    return types


def has_kernel(kind: str, dtype: np.dtype) -> bool:
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    return f"tensor({name})" in _kernels().get(kind, ())


def disagreement(
    model: onnx.ModelProto, f: Function, examples: Sequence[Sequence[np.ndarray]], eps: float
) -> str | None:
    """How onnxruntime's results differ from f's, or None if they differ only by roundings of size eps."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised, and need not be printed too
    names = [x.name for x in model.graph.input]
    session = None
    for number, inputs in enumerate(examples):
        try:
            expected = f(inputs)
        except Exception:
            if number:  # the further examples are our own invention, and need not suit f
                continue
            raise
        try:
            session = session or onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            results = session.run(None, {name: np.array(x, order="C") for name, x in zip(names, inputs)})
        except Exception as error:  # onnxruntime's errors have no base class of their own
            return f"onnxruntime cannot run it: {error}"
        for i, (output, result, wanted) in enumerate(zip(model.graph.output, results, expected)):
            if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
                return f"'{output.name}' is {result.dtype}{[*result.shape]}, and not {wanted.dtype}{[*wanted.shape]}"
            gap = _gap(result, wanted)
            if gap > _rounding(wanted, eps) and gap > CONDITION * _sensitivity(f, inputs, wanted, i, eps):
                return f"'{output.name}' differs from ours by {gap:.2g}"
    return None


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference. A NaN or an infinity on one side alone makes it infinite."""
    with np.errstate(invalid="ignore"):
        differs = (a != b) & ((a == a) | (b == b))
        gaps = abs(a[differs].astype(np.float64) - b[differs])
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0) or differs.any())


def _rounding(y: np.ndarray, eps: float) -> float:
    return ROUNDINGS * eps * abs(y[np.isfinite(y)]).max(initial=0) if y.dtype.kind == "f" else 0


def _sensitivity(f: Function, inputs: Sequence[np.ndarray], result: np.ndarray, i: int, eps: float) -> float:
    """How far result i moves when the inputs move in their last bits, as one that cancels to near 0 does."""
    rng = np.random.default_rng(0)
    noise = lambda x: 4 * eps * rng.uniform(-1, 1, x.shape)
    nudged = [np.asarray(x * (1 + noise(x)), x.dtype) if x.dtype.kind == "f" else x for x in inputs]
    moved = _gap(f(nudged)[i], result)
    return moved if moved < np.inf and result.dtype.kind == "f" else 0
