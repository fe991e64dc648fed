"""What the layers are made from: new parameters, and checked inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike, is_tracing, require
from models.checks import check_count

Seed = int | np.random.Generator | None


def as_generator(seed: Seed) -> np.random.Generator:
    """The source of a layer's first weights. Without a seed it comes from `mg.random`, so that one seed fixes all."""
    if seed is not None:
        return np.random.default_rng(seed)
    if is_tracing():
        raise mg.TraceError("a layer made under jit, vmap or scan gets its weights only once, so it needs a seed")
    return np.random.default_rng(mg.random.integers(2**63 - 1).item())


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        check_count(name, size)


def parameter(value: np.ndarray, name: str, dtype: DTypeLike) -> mg.Tensor:
    return mg.Tensor(value, requires_grad=True, name=name, dtype=dtype)


def weight_and_bias(
    shape: tuple[int, ...], fans: tuple[int, int], n_out: int, bias: bool, seed: Seed, dtype: DTypeLike
) -> tuple[mg.Tensor, mg.Tensor | None]:
    """A weight within ±√(6 / (fan in + fan out)) (Glorot and Bengio, 2010), and a bias within ±1/√(fan in) or None."""
    rng = as_generator(seed)
    weight = parameter(rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(fans)), "weight", dtype)
    return weight, parameter(rng.uniform(-1, 1, n_out) / math.sqrt(fans[0]), "bias", dtype) if bias else None


def as_input(x: TensorLike, layer: object, dtype: DTypeLike | None = None, finite: bool = True) -> mg.Tensor:
    """A layer's input as a Tensor, in the layer's dtype if it has one."""
    if isinstance(x, mg.Tensor):
        # Only data is checked. A NaN in a computed Tensor means divergence, which is the optimizer's to report.
        return x if dtype is None or x.dtype == dtype else x.astype(dtype)
    if isinstance(x, tuple) and x and isinstance(x[0], mg.Tensor) and x[0].ndim > getattr(x[-1], "ndim", 0):
        raise TypeError(f"{layer!r} takes one array, not a tuple; of a recurrent layer's (outputs, last), pick one")
    if type(x) is np.ndarray and x.dtype is dtype:
        x = mg.Tensor(x)
    else:
        with np.errstate(over="ignore"):
            x = mg.Tensor(as_scipy(x).toarray() if is_any_sparse(x) else x, dtype=dtype)
    if finite:
        require_finite(x.numpy(), layer)
    return x


def is_any_sparse(x: object) -> bool:
    return isinstance(x, mg.Sparse) or hasattr(x, "tocsr")


def as_scipy(x: Any) -> Any:
    """A sparse matrix of either kind as SciPy's."""
    from scipy.sparse import csc_array, csr_array

    if not isinstance(x, mg.Sparse):
        return x
    return (csc_array if x.is_transposed else csr_array)((x.data.numpy(), x.indices.numpy(), x.indptr.numpy()), x.shape)


def as_sparse_features(x: Any, layer: object, weight: mg.Tensor) -> mg.Sparse:
    """Sparse rows that stay so, in the dtype of the layer's weight, whose first axis they must match."""
    rows = mg.Sparse(x)
    if rows.shape[1] != len(weight):
        raise ValueError(f"{layer!r} needs {len(weight)} features on the last axis, but its input has shape {x.shape}")
    with np.errstate(over="ignore"):
        entries = rows.data.astype(weight.dtype)
    message = f"the input of {layer!r} has NaN, infinity or a number too large for {weight.dtype}"
    rows.data = require(entries, mg.isfinite(entries).all(), message)
    return rows


def as_features(x: TensorLike, layer: object, weight: mg.Tensor, finite: bool = True) -> mg.Tensor:
    """A layer's input, in the dtype of its weight, whose first axis it must match."""
    x, n = as_input(x, layer, weight.dtype, finite), len(weight)
    if x.shape[-1:] != (n,):
        hint = "; its channels seem to come first: np.moveaxis(x, 1, -1)" if x.ndim > 2 and x.shape[1] == n else ""
        raise ValueError(f"{layer!r} needs {n} features on the last axis, but its input has shape {x.shape}{hint}")
    return x


def as_sequences(x: TensorLike, layer: object, weight: mg.Tensor, finite: bool = True) -> mg.Tensor:
    """The same, for an input that must be (batch, time, features)."""
    x = as_input(x, layer, weight.dtype, finite)
    if x.ndim != 3:
        raise ValueError(f"{layer!r} needs sequences of shape (batch, time, {len(weight)}), not {x.shape}")
    return as_features(x, layer, weight)


def as_running(lengths: TensorLike, layer: object, batch: int, time: int) -> mg.Tensor:
    """Whether each position, (batch, time), lies within the length of its sequence."""
    lengths = as_input(lengths, layer, finite=False)
    if lengths.shape != (batch,):
        raise ValueError(f"{layer!r} needs lengths of shape ({batch},), one for each sequence, not {lengths.shape}")
    is_valid = (lengths >= 0) & (lengths <= time) & (lengths % 1 == 0)
    lengths = require(lengths, is_valid, f"the lengths given to {layer!r} must be whole numbers from 0 to {time}")
    return lengths[:, None] > np.arange(time)


def changed_settings(layer: object, **defaults: object) -> str:
    """The settings that differ from their defaults, as further arguments in a `repr`."""
    settings = {name: getattr(layer, name) for name in defaults}
    return "".join(f", {name}={value!r}" for name, value in settings.items() if value != defaults[name])


def require_finite(x: np.ndarray, layer: object) -> None:
    """Refuse an input with NaN or infinity, and say where the first one is."""
    finite = np.isfinite(x)
    if np.count_nonzero(finite) < finite.size:  # for small arrays, several times as fast as `all`
        index = tuple(int(i) for i in np.argwhere(~finite)[0])
        found = "NaN" if np.isnan(x[index]) else f"infinity, or a number too large for {x.dtype},"
        raise ValueError(f"the input of {layer!r} has {found} at index {index}; drop or fill in such values")
