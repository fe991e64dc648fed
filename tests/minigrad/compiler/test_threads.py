"""Large steps that several cores share: the same bits whoever takes which piece."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import extend

SCRIPT = """
import os
import numpy as np
import minigrad as mg

x = np.random.default_rng(0).standard_normal((700, 700))
f = mg.jit(lambda x: np.tanh(x).sum() + np.exp(x).mean(0).max())
total = float(f(x))
assert abs(total - np.tanh(x).sum() - np.exp(x).mean(0).max()) < 1e-9
if hasattr(os, "fork"):
    if (child := os.fork()) == 0:  # while the helpers are still at the board
        os._exit(0 if all(f(x) == total for _ in range(20)) else 1)
    assert os.waitpid(child, 0)[1] == 0
assert all(f(x) == total for _ in range(200))
print(total.hex())
"""


def test_any_number_of_threads_gives_the_same_bits_also_after_a_fork():
    def run(count):
        environment = {**os.environ, "NUMBA_NUM_THREADS": str(count)}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, timeout=300)

    assert run(1) == run(2) == run(8)


@pytest.mark.parametrize("bad", [0, 1_500_000, -1])
def test_an_error_in_any_piece_is_raised_once(bad):
    x = np.full(3_000_000, 2.0)
    f = mg.jit(lambda x: np.log(extend.require(x, x > 0, "not positive")).sum())
    assert "in 16 pieces" in f.source(x)
    for _ in range(5):
        x[bad] = 0
        with pytest.raises(ValueError, match="not positive"):
            f(x)
        x[bad] = 2
        assert f(x) == pytest.approx(len(x) * np.log(2), rel=1e-12)


def test_callers_that_want_the_helpers_at_once_get_their_own_answers():
    f = mg.jit(lambda x: mg.scan(lambda c, _: (np.floor(c) + 1, np.abs(c).sum()), x, np.zeros(10))[1])
    assert "pieces" in f.source(np.zeros(500_000))

    def call(start):
        np.testing.assert_array_equal(f(np.full(500_000, float(start))), 500_000 * (start + np.arange(10)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(60)))


@pytest.mark.parametrize("rows", [16, 19])
def test_a_recurrence_of_few_rows_is_shared_in_both_directions(rows, same):
    rng = np.random.default_rng(0)
    w, xs = rng.normal(0, 0.1, (60, 60)), rng.normal(size=(30, rows, 60))
    f = mg.grad(lambda w: mg.scan(lambda h, x: (np.tanh(h @ w + x), None), xs[0], xs)[0].sum())
    assert len(re.findall(r"in 2 pieces:\n(#.*point.*\n)*#.*open_loop", mg.jit(f).source(w))) == 2
    same(mg.jit(f)(w), f(w))


LIMITS = {
    "none": ({"NUMBA_NUM_THREADS": "2"}, "call()"),
    "OpenMP's": ({"OMP_NUM_THREADS": "1"}, "call()"),
    "numba's": ({"NUMBA_NUM_THREADS": "2"}, "import numba; numba.set_num_threads(1); call()"),
    "a Dask worker's": (
        {"NUMBA_NUM_THREADS": "2"},
        "from distributed import Client\n"
        "with Client(processes=False, threads_per_worker=1, n_workers=1, dashboard_address=None) as client:\n"
        "    client.submit(call).result()",
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_helpers_start_only_where_no_limit_forbids_them(limit):
    if "Dask" in limit:
        pytest.importorskip("distributed")
    settings, call = LIMITS[limit]
    script = f"""
import threading, numpy as np, minigrad as mg
call = lambda: float(mg.jit(lambda x: np.tanh(x).sum())(np.ones(1_000_000)))
{call}
print(sum(thread.name.startswith("minigrad") for thread in threading.enumerate()))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")} | settings
    assert int(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=300)) == (
        limit == "none"
    )


def test_small_chains_that_share_nothing_are_tasks(same):
    rng = np.random.default_rng(0)
    pairs = [rng.normal(size=(2, 40, 40)) for _ in range(5)]
    f = lambda pairs, rate: [a - rate / 2 * np.tanh(a @ b) for a, b in pairs]
    assert mg.jit(f).source(pairs, 0.1).count(" pieces:") == 1
    same(mg.jit(f)(pairs, 0.1), f(pairs, 0.1))
