"""From data as users hold it to checked arrays. scikit-learn converts; the checks here name the cause of a refusal."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite, check_array, column_or_1d, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from models.checks import check_scale
from models.estimators import blockwise
from models.estimators.base import Estimator
from models.tables import Column, Matrix, Table

EPSILONS = {"float16": 2.0**-10, "float32": 2.0**-23}  # every other type becomes float64
ROUNDINGS = 4  # a column is taken to be exact but for this many units in its last place
_PRECISIONS = {np.dtype(kind): np.array([ROUNDINGS * np.finfo(kind).eps], float) for kind in (np.float32, np.float64)}
_FEW_NUMBERS = 2**22  # beside more, scikit-learn's checks cost nothing


class Data(NamedTuple):
    """Checked training data."""

    X: Matrix
    y: Column  # floats, or the numbers of the classes
    weights: Column | None  # None if all are 1
    precision: np.ndarray  # the relative error that rounding may have left in X, in all columns or in each
    shape: tuple[int, ...]  # of the scores that are predicted for one row
    names: np.ndarray | None = None  # of the columns
    class_factors: np.ndarray | None = None  # the class weights, which `weights` includes


def for_training(
    estimator: Estimator, X: Table, y: Table, sample_weight: Table | None, reset: bool = True, chunks: bool = False
) -> Data:
    """The data of a fit. With `reset`, the estimator remembers X's columns. With `chunks`, Dask arrays stay so."""
    is_regressor = isinstance(estimator, RegressorMixin)
    is_plain = _is_plain(X) and is_plain_column(y, len(X), "biuf" if is_regressor else "biufU")
    if is_plain and (reset or _has_columns_of(estimator, X)) and not blockwise.is_chunked(sample_weight):
        estimator.n_features_in_ = X.shape[1]
        y = y.astype(np.float64, copy=False) if is_regressor else y
        return Data(X, y, as_weights(sample_weight, len(X)), _PRECISIONS[X.dtype], ())

    precision = ROUNDINGS * np.array([_epsilon(dtype) for dtype in _dtypes(X)])
    names = _names(X)
    _refuse_categories(X, "X")
    if is_regressor:
        _refuse_categories(y, "y")
    if chunks and blockwise.is_chunked(X, y, sample_weight):
        rows, y, weights = blockwise.aligned(X, y, sample_weight)
        blockwise.check_columns(estimator, X if hasattr(X, "columns") else rows, reset)
        return Data(rows, y, weights, precision, y.shape[1:], names)

    _refuse_dask(X, y, sample_weight)
    if y is not None:
        check_no_gaps(y)
    X, y = validate_data(estimator, _canonical(X), y, reset=reset, multi_output=True, **_conversion(estimator, X))
    _check_finite(estimator, X)
    if sparse.issparse(y):
        raise TypeError("y must be dense; call y.toarray()")
    if y.ndim > 1 and not get_tags(estimator).target_tags.multi_output:
        y = column_or_1d(y, warn=True)
    if is_regressor:
        if y.dtype.kind in "OUS" and not _holds_numbers(y):
            raise ValueError("y holds text, but a regressor predicts numbers; use a classifier for labels")
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    return Data(X, y, as_weights(sample_weight, X.shape[0]), precision, y.shape[1:], names)


def for_prediction(estimator: Estimator, X: Table) -> Matrix:
    """X as floats, if the estimator is fitted and the columns are those that it saw."""
    if _is_plain(X) and _has_columns_of(estimator, X):
        return X
    check_is_fitted(estimator)
    _refuse_dask(X)
    _refuse_categories(X, "X")
    X = validate_data(estimator, _canonical(X), reset=False, **_conversion(estimator, X))
    _check_finite(estimator, X)
    return X


def _is_plain(X: Table) -> bool:
    """Whether scikit-learn would pass X as it is. Asking it takes as long as a small fit."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype not in _PRECISIONS:
        return False
    return 0 < X.size <= _FEW_NUMBERS and np.count_nonzero(np.isfinite(X)) == X.size


def is_plain_column(y: Table, n: int, kinds: str) -> bool:
    """The same for y, which must have one of these kinds of dtype."""
    if type(y) is not np.ndarray or y.shape != (n,) or y.dtype.kind not in kinds:
        return False
    return y.dtype.kind != "f" or np.count_nonzero(np.isfinite(y)) == n


def _has_columns_of(estimator: Estimator, X: np.ndarray) -> bool:
    known = vars(estimator)
    return known.get("n_features_in_") == X.shape[1] and "feature_names_in_" not in known


def _names(X: Table) -> np.ndarray | None:
    """Of a frame's columns. The one labelled 5 is x5, wherever it stands."""
    if not hasattr(type(X), "columns"):
        return None
    return np.array([label if isinstance(label, str) else f"x{label}" for label in X.columns], object)


def _refuse_categories(table: Table, name: str) -> None:
    """pandas would turn a category into its label, which need be no quantity even where it is a number."""
    is_frame = hasattr(table, "columns") and hasattr(getattr(table, "dtypes", None), "items")
    for column, dtype in table.dtypes.items() if is_frame else [(None, getattr(table, "dtype", None))]:
        if getattr(dtype, "name", None) == "category":
            raise ValueError(
                f"{f'column {column!r} of ' * is_frame}{name} holds text or labels: it is categorical. Encode it, as "
                "with sklearn.preprocessing.OneHotEncoder, or use .astype(float) if its labels are quantities"
            )


def _dtypes(X: Table) -> Iterable[DTypeLike]:
    """The types that X came in: one for each column of a frame, or else one for all."""
    if hasattr(X, "columns") and hasattr(X, "dtypes"):
        return X.dtypes
    while isinstance(X, list | tuple) and X:  # of rows, or of their numbers
        X = X[0]
    return [getattr(X, "dtype", float)]


def _epsilon(dtype: DTypeLike) -> float:
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))  # inside pandas' Arrow and sparse types
    return EPSILONS.get(str(getattr(plain, "name", plain)).lower(), 2.0**-52)


def check_no_gaps(y: Table) -> None:
    if _has_gaps(y):
        where = f"column {y.isna().any().idxmax()!r} of y" if hasattr(y, "columns") else "y"
        raise ValueError(f"{where} has missing values (NaN or None); drop those rows")


def _conversion(estimator: Estimator, X: Table) -> dict[str, object]:
    """How scikit-learn is to convert X, after the checks for which its own messages name no cause."""
    if np.ma.is_masked(X):
        raise ValueError("X has masked entries; fill them in or drop their rows")
    for name, dtype in getattr(getattr(X, "dtypes", None), "items", tuple)():
        if dtype.kind not in "biuf" and not _holds_numbers(X[name]):
            advice = "encode it, for example with sklearn.preprocessing.OneHotEncoder"
            if dtype.kind in "mM":
                advice = "make it a number, such as the days since some start"
            raise ValueError(
                f"column {name!r} of X holds text or other values that are not numbers ({dtype}); {advice}, or drop it"
            )
    stays_mapped = estimator._reads_blocks and blockwise.is_mapped(X)
    dtype = None if stays_mapped else [np.float64, np.float32]
    return {"dtype": dtype, "accept_sparse": "csr", "ensure_all_finite": False}


def _check_finite(estimator: Estimator, X: Table) -> None:
    try:
        assert_all_finite(X)
    except ValueError:
        with np.errstate(invalid="ignore"):
            column = int(np.isnan(np.zeros(X.shape[0], X.dtype) @ X).argmax())  # 0·inf is NaN too
        name = getattr(estimator, "feature_names_in_", range(X.shape[1]))[column]
        raise ValueError(f"column {name!r} of X contains NaN or infinity; fill them in or drop their rows") from None


def _canonical(X: Table) -> Table:
    """A sparse X with sorted indices and no duplicates. Many of SciPy's operations would make it so in place."""
    if not sparse.issparse(X):
        return X
    rows = X.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def as_column(name: str, values: Table, n: int) -> np.ndarray:
    """One finite float for each of n rows. A single number stands for all."""
    if is_plain_column(values, n, "biuf"):
        return values.astype(np.float64, copy=False)
    values = np.full(n, values) if isinstance(values, Real) else values
    column = check_array(values, dtype=np.float64, ensure_2d=False, input_name=name)
    if column.shape != (n,):
        raise ValueError(f"{name} must have one number for each of the {n} rows, not shape {column.shape}")
    return column


def as_weights(sample_weight: Table | None, n: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = as_column("sample_weight", sample_weight, n)
    if weights.min() < 0:
        raise ValueError("sample_weight must not be negative")
    check_scale("sample_weight", weights.max())
    if not weights.any():
        raise ValueError("the weights in sample_weight are all zero, so there is nothing to fit")
    return weights


def _refuse_dask(*arrays: Table) -> None:
    if blockwise.is_chunked(*arrays):
        raise TypeError(
            "this would load a Dask array whole; call .compute() on it if it fits. Dask arrays go to the fit of "
            "the linear models, or to optim.FiniteSum, which trains a network with LocalSGD"
        )


def _has_gaps(y: Table) -> bool:
    if np.ma.is_masked(y):
        return True
    if hasattr(y, "isna"):
        return bool(np.any(y.isna()))
    if isinstance(y, np.ndarray) and y.dtype != object:
        return False  # scikit-learn finds NaN among numbers, but among text it would become the label "nan"
    return any(
        value is None or (isinstance(value, float) and math.isnan(value)) for value in np.asarray(y, object).flat
    )


def _holds_numbers(column: Table) -> bool:
    return all(value is None or isinstance(value, (Real, np.bool_)) for value in np.asarray(column, object).flat)
