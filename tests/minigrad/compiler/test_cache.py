"""The kernel cache, seen from fresh processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad
from minigrad.compiler.cpu import cache, ir

SCRIPT = """
import numpy as np, minigrad as mg
from minigrad.compiler.cpu import cache

compiled, compile_kernel = [], cache.compile_module
cache.compile_module = lambda *args: compiled.append(1) or compile_kernel(*args)
x = np.linspace(-1, 1, 12).reshape(3, 4)
f = mg.grad(lambda x: np.tanh(x @ x.T).sum())
assert np.allclose(mg.jit(f)(x), f(x))
print(len(compiled))
"""


def start(folder, script=SCRIPT, **settings):
    root = Path(minigrad.__file__).parents[1]
    environment = {**os.environ, "MINIGRAD_CACHE_DIR": str(folder), "PYTHONPATH": str(root), **settings}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)


def printed(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.split()


def kernels_compiled(process):
    return int(*printed(process))


def test_four_processes_fill_a_cache_that_survives_damage(tmp_path):
    assert sum(map(kernels_compiled, [start(tmp_path) for _ in range(4)])) > 0
    assert kernels_compiled(start(tmp_path)) == 0

    entries = sorted(tmp_path.iterdir())
    assert len(entries) >= 4 and all(entry.suffix == ".kernel" for entry in entries)
    flipped = bytearray(entries[0].read_bytes())
    flipped[500] ^= 1
    entries[0].write_bytes(flipped)
    entries[1].write_bytes(entries[1].read_bytes()[:-1])
    entries[2].write_bytes(entries[3].read_bytes())  # whole, but another kernel
    entries[3].write_bytes(b"")
    assert kernels_compiled(start(tmp_path)) == 4
    assert kernels_compiled(start(tmp_path)) == 0


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert kernels_compiled(start(tmp_path / "file" / "cache")) > 0


def test_no_setting_leaves_entries_that_harm_another(tmp_path):
    first = kernels_compiled(start(tmp_path, NUMBA_OPT="0"))
    assert kernels_compiled(start(tmp_path)) == 0  # that setting is numba's, and shapes no kernel
    assert kernels_compiled(start(tmp_path, NUMBA_CPU_NAME="generic")) >= first - 1
    assert kernels_compiled(start(tmp_path)) == 0


NATIVE = """
import os, sys, numpy as np
from minigrad import extend

K = int(os.environ["K"])
scaled = lambda k: extend.native(lambda x: x * k)
print(scaled(2)(10), scaled(3)(10), extend.native(lambda x: x + K)(10), "numba" in sys.modules)
"""
ALLOCATES = "print(extend.native(lambda n: len(np.zeros(n)))(4))"


def test_a_native_function_is_known_by_all_that_it_reads(tmp_path):
    assert printed(start(tmp_path, NATIVE + ALLOCATES, K="1", NUMBA_OPT="0")) == ["20", "30", "11", "True", "4"]
    assert printed(start(tmp_path, NATIVE + ALLOCATES, K="1")) == ["20", "30", "11", "True", "4"]
    assert printed(start(tmp_path, NATIVE, K="1")) == ["20", "30", "11", "False"]
    assert printed(start(tmp_path, NATIVE + ALLOCATES, K="5")) == ["20", "30", "15", "True", "4"]


def test_a_missing_symbol_is_a_python_error():
    kernel = ir.Kernel("lacking")
    kernel.do(ir.call("no_such_function"))
    with pytest.raises(RuntimeError, match="no_such_function"):
        cache.address(kernel)
    text = "declare i64 @no_such_function()\ndefine i64 @f() { %r = call i64 @no_such_function()\n ret i64 %r }"
    with pytest.raises(RuntimeError):  # as when LLVM itself decides to call a library
        cache.compiled(text, lambda: cache.Module(text, "f", []))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile(tmp_path):
    script = """
import os, signal, threading, time, numpy as np, minigrad as mg
def compile_many():
    for f in np.tanh, np.exp, np.sin, np.cos, np.arctan, np.log1p, np.expm1:
        mg.jit(mg.grad(lambda x: f(x @ x).sum()))(np.ones((9, 9)))
thread = threading.Thread(target=compile_many)
thread.start()
for _ in range(4):
    time.sleep(0.02)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int(mg.jit(lambda x: np.sqrt(x) + 1)(4.0)))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
thread.join()
"""
    assert printed(start(tmp_path, script)) == ["3"] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_shared_loops(tmp_path):
    script = """
import multiprocessing, numpy as np, minigrad as mg
f, x = mg.jit(lambda x: (x * x).sum()), np.ones(3_000_000)
def child(_):
    return int(f(x))
f(x)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(child, (0,)))
"""
    assert start(tmp_path, script).communicate(timeout=300)[0].split() == ["3000000"]


def test_slow_libraries_load_at_first_use(tmp_path):
    script = "import sys, minigrad, optim, models; models.MLP([2, 2]); print(*sys.modules)"
    loaded = start(tmp_path, script).communicate(timeout=300)[0].split()
    assert not {"numba", "sklearn", "scipy", "matplotlib", "dask", "tqdm"} & set(loaded)
