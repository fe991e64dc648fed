"""Fixtures that the engine's tests share."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.extend import flatten


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """`run(f)` is f as it is in one round of the test, and jitted in the other."""
    return mg.jit if request.param == "compiled" else lambda f: f


def _array(x):
    return x.numpy() if isinstance(x, mg.Tensor) else np.asarray(x)


@pytest.fixture
def same():
    """Assert that two trees have the same shapes, dtypes and values, to rounding, with NaN and inf in place."""

    def check(actual, expected):
        for a, b in zip(flatten(actual)[0], flatten(expected)[0], strict=True):
            a, b = _array(a), _array(b)
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            if b.dtype.kind == "f":
                tolerance = 2e-5 if b.dtype == np.float32 else 1e-11
                np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(a, b)

    return check


@pytest.fixture
def equals():
    """Assert that a result has the value and shape worked out by hand."""

    def check(actual, expected):
        assert _array(actual).shape == np.shape(expected)
        np.testing.assert_allclose(_array(actual), expected, rtol=1e-12, atol=1e-14)

    return check
