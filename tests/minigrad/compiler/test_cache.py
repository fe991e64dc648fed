"""The kernel cache, seen from fresh processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad

SCRIPT = """
import numpy as np, minigrad as mg
from minigrad.compiler.cpu import cache

compiled, compile_kernel = [], cache._compile
cache._compile = lambda *args: compiled.append(1) or compile_kernel(*args)
x = np.linspace(-1, 1, 12).reshape(3, 4)
f = mg.grad(lambda x: np.tanh(x @ x.T).sum())
assert np.allclose(mg.jit(f)(x), f(x))
print(len(compiled))
"""


def start(folder, script=SCRIPT):
    root = Path(minigrad.__file__).parents[1]
    environment = {**os.environ, "MINIGRAD_CACHE_DIR": str(folder), "PYTHONPATH": str(root)}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)


def kernels_compiled(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return int(output)


def test_four_processes_fill_a_cache_that_survives_damage(tmp_path):
    assert sum(map(kernels_compiled, [start(tmp_path) for _ in range(4)])) > 0
    assert kernels_compiled(start(tmp_path)) == 0

    entries = sorted(tmp_path.iterdir())
    assert len(entries) >= 4 and all(entry.suffix == ".kernel" for entry in entries)
    flipped = bytearray(entries[0].read_bytes())
    flipped[1000] ^= 1
    entries[0].write_bytes(flipped)
    entries[1].write_bytes(entries[1].read_bytes()[:-1])
    entries[2].write_bytes(entries[3].read_bytes())  # whole, but another kernel
    entries[3].write_bytes(b"")
    assert kernels_compiled(start(tmp_path)) == 4
    assert kernels_compiled(start(tmp_path)) == 0


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert kernels_compiled(start(tmp_path / "file" / "cache")) > 0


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
