"""The core stands alone: it can be read without the compiler or the transforms."""

import ast
import subprocess
import sys
from pathlib import Path

import minigrad

# The package's own __init__ imports everything, so a bare stand-in takes its place.
SCRIPT = """
import sys, types
sys.modules["minigrad"] = package = types.ModuleType("minigrad")
package.__path__ = [sys.argv[1]]
import minigrad.ops.arithmetic, minigrad.ops.reductions
from minigrad.core.autodiff import grad, jvp
cube = lambda x: x * x * x
assert jvp(grad(cube), (2.0,), (1.0,)) == (12, 12)
print(*sys.modules)
"""


def test_both_modes_run_without_the_compiler_or_the_transforms():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT, Path(minigrad.__file__).parent], text=True).split()
    outside = ("minigrad.compiler", "minigrad.transforms", "minigrad.drawing", "minigrad.debug", "numba", "llvmlite")
    assert "minigrad.core.sweeps" in loaded and [name for name in loaded if name.startswith(outside)] == []


def test_the_package_loads_scipy_and_the_compiler_only_at_first_use():
    script, root = "import sys, minigrad; print(*sys.modules)", Path(minigrad.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split()
    assert [name for name in loaded if name.startswith(("scipy", "numba", "llvmlite", "minigrad.compiler"))] == []


def test_the_core_imports_nothing_above_it():
    for file in (Path(minigrad.__file__).parent / "core").glob("*.py"):
        imports = [x.module for x in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(x, ast.ImportFrom)]
        assert [name for name in imports if name.startswith("minigrad") and not name.startswith("minigrad.core.")] == []
