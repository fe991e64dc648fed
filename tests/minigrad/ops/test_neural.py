"""The activations at their edges, and `one_hot`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "f, values, slopes",
    [
        (mg.silu, [0, 0, 1000], [0, 0.5, 1]),
        (lambda x: mg.elu(x, 2), [-2, 0, 1000], [0, 2, 1]),
        (lambda x: mg.leaky_relu(x, 0.25), [-250, 0, 1000], [0.25, 0.25, 1]),
    ],
)
def test_activations_at_zero_and_far_out(f, values, slopes, run, same):
    x = np.float32([-1000, 0, 1000])
    same(run(lambda x: mg.jvp(f, (x,), (np.ones(3, np.float32),)))(x), (np.float32(values), np.float32(slopes)))
    mg.check_grads(f, (np.array([-1.3, 0.4]),), order=2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_one_hot_picks_rows_of_the_identity(dtype, run):
    labels = np.array([[2, 0], [255, 2]])
    encoded = run(mg.vmap(lambda row: mg.one_hot(row, 300)))(labels.astype(dtype))
    assert_array_equal(encoded, np.eye(300, dtype=np.float32)[labels], strict=True)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan])
def test_one_hot_refuses_what_is_no_class(label, run):
    with pytest.raises(ValueError, match="from 0 to 2"):
        run(lambda labels: mg.one_hot(labels, 3))(np.array([0, label]))
