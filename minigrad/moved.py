"""The modules of the first release, under their old paths. A pickle names each class by the module that it was in."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_homes: dict[str, list[str]] = {}


class _OldPaths:
    """Python asks this about a module that it finds nowhere else."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in map(import_module, _homes[module.__name__]):
            vars(module).update({name: x for name, x in vars(home).items() if not name.startswith("__")})


def moved(package: str, homes: dict[str, str]) -> None:
    """Let each old module of a package be imported, with the contents of its new homes, which spaces separate."""
    _homes.update({f"{package}.{old}": [f"{package}.{home}" for home in new.split()] for old, new in homes.items()})


sys.meta_path.append(_OldPaths())  # type: ignore[arg-type]
moved(
    "minigrad",
    {
        "anomaly": "debug.anomaly",
        "autodiff": "core.autodiff transforms.jacobians",
        "batching": "transforms.vmap",
        "checking": "debug.checking",
        "control": "transforms.control",
        "custom": "transforms.custom",
        "graph": "core.graph",
        "jitting": "transforms.jit",
        "tensor": "core.tensor",
    },
)
