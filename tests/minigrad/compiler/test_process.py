"""Compiled code in the processes that users really have: threads, forks, signals, quotas and odd installations."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg

ROOT = Path(mg.__file__).parents[1]


def run(script, path=ROOT, **settings):
    """What a script prints in a new process."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {"PYTHONPATH": os.pathsep.join([str(path), *filter(None, sys.path)]), **settings}
    command = [sys.executable, "-P", "-c", f"import os, threading, time, numpy as np\n{script}"]
    return subprocess.check_output(command, env=environment, timeout=200, text=True).split()


def test_threads_that_call_at_once_start_each_helper_once():
    script = """
import minigrad as mg
from minigrad.compiler.cpu import threads

running, twice, submit = {}, [], threads._pool.submit
def slow_submit(code, board, number):
    time.sleep(0.02)
    twice.append(number in running and not running[number].done())
    running[number] = submit(code, board, number)
    return running[number]
threads._pool.submit = slow_submit

x = np.random.default_rng(0).normal(size=(2000, 200))
f, gate, good = mg.jit(lambda x: np.tanh(x - x.mean(1, keepdims=True)).sum(1)), threading.Barrier(4), []
def call(scale):
    gate.wait()
    y = scale * x
    good.append(np.allclose(f(y), np.tanh(y - y.mean(1, keepdims=True)).sum(1)))
callers = [threading.Thread(target=call, args=[i]) for i in range(1, 5)]
[caller.start() for caller in callers], [caller.join() for caller in callers]
print(good.count(True), bool(twice), any(twice))
"""
    assert run(script, NUMBA_NUM_THREADS="3") == ["4", "True", "False"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_compiler_that_logs():
    script = """
from minigrad.transforms import forks
import logging
import minigrad as mg

def compile_slowly():
    with forks.lock:
        holds.set()
        time.sleep(0.3)
        logging.getLogger("as numba does when it is imported")
holds = threading.Event()
threading.Thread(target=compile_slowly).start()
holds.wait()
if (child := os.fork()) == 0:
    os._exit(int(mg.jit(lambda x: x + x)(3.0)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run(script) == ["6"]


def test_a_quota_bounds_the_threads():
    script = """
import joblib
os.cpu_count, joblib.cpu_count = lambda: 64, lambda: 3
import minigrad as mg
mg.jit(lambda x: np.tanh(x).sum())(np.ones(1_000_000))
from minigrad.compiler.cpu import threads
print(len(threads._helpers))
"""
    assert run(script) == ["2"]


def test_from_a_zip_and_with_numba_switched_off(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "packages"), "zip", ROOT, "minigrad")
    script = """
import minigrad as mg
from minigrad import extend

@extend.native
def first(x):
    return int(x[0])
print(".zip" in mg.__file__, mg.jit(lambda x: x + x)(3.0), first(np.array([7.0])))
"""
    settings = {"NUMBA_DISABLE_JIT": "1", "MINIGRAD_CACHE_DIR": str(tmp_path)}
    assert run(script, archive, **settings) == ["True", "6.0", "7"]


def test_lapack_with_long_integers():
    """NumPy's wheels bring such a LAPACK, which here stands in for SciPy's."""
    found = [*Path(np.__file__).parents[1].glob("numpy.libs/libscipy_openblas64*")]
    if not found or not hasattr(ctypes.CDLL(str(found[0])), "scipy_ilaver_64_"):
        pytest.skip("NumPy has no such library")
    script = f"""
import ctypes
import minigrad as mg
from minigrad.compiler.cpu import symbols

library, usual = ctypes.CDLL({str(found[0])!r}), symbols.address
def address(name):
    if not name.startswith(("lapack.", "blas.")):
        return usual(name)
    return ctypes.cast(library[f"scipy_{{name.split('.')[-1]}}_64_"], ctypes.c_void_p).value
symbols.address = address

a = np.random.default_rng(0).normal(size=(3, 30, 30))
def f(a):
    la, s = np.linalg, a @ a.mT
    return la.solve(a, s), la.det(a), la.cholesky(s), la.eigvalsh(s), la.svd(a)[1], abs(la.qr(a)[1])
print(symbols.lapack_integer(), all(map(np.allclose, mg.jit(f)(a), f(a))))
"""
    assert run(script) == ["int64", "True"]


def test_ctrl_c_ends_any_long_loop():
    """Each of these would run for hours."""
    script = """
import signal
import minigrad as mg

def interrupted(f, x):
    f = mg.jit(f)
    f.source(x)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    try:
        f(x)
    except KeyboardInterrupt:
        print("interrupted")

signal.signal(signal.SIGINT, signal.default_int_handler)
repeat = lambda step, count: lambda x: mg.scan(lambda x, _: (step(x), None), x, length=count)[0]
interrupted(repeat(np.sin, 10**13), 1.0)
interrupted(repeat(repeat(np.sin, 10**13), 5), np.ones(3))
interrupted(repeat(np.sin, 10**9), np.ones(200_000))
interrupted(repeat(lambda x: np.sin(x + x.mean()), 10**9), np.ones(200_000))
interrupted(lambda x: mg.while_loop(lambda x: x < 2, np.sin, x), 1.0)
interrupted(mg.vmap(lambda x: mg.while_loop(lambda x: x.sum() < 99, np.sin, x)), np.ones((500, 40)))
"""
    assert run(script, NUMBA_NUM_THREADS="2") == ["interrupted"] * 6


FAILURES = {
    "inverse": (lambda a: np.linalg.inv(a * 0 + 1).sum(), np.linalg.LinAlgError),
    "zeros": (lambda a: np.linalg.cholesky(np.zeros_like(a)).sum(), np.linalg.LinAlgError),
    "constant": (lambda a: mg.linalg.inv(np.ones((2, 2))).sum(), np.linalg.LinAlgError),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("guard", ["cond", "while_loop", "cond in a scan"])
def test_an_op_that_fails_on_constants_raises_only_if_it_runs(name, guard):
    fail, error = FAILURES[name]

    def f(x, a):
        branch = lambda x: mg.cond(x > 0, lambda: fail(a) + x, lambda: x)
        if guard == "while_loop":
            return mg.while_loop(lambda x: x > 0, lambda x: fail(a) + x, x)
        return branch(x) if guard == "cond" else mg.scan(lambda x, _: (branch(x), None), x, length=100)[0]

    assert mg.jit(f)(-1.0, np.eye(2)) == -1
    with pytest.raises(error):
        mg.jit(f)(1.0, np.eye(2))
