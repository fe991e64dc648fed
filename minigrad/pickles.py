"""Pickles are stored data, so they name classes and functions by their public names, which no move of a file changes.

The first two releases named the file in which each was defined. `OLD_FILES` leads those names to today's.
"""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType


def publish(package: str, values: Iterable[tuple[str, object]]) -> None:
    """Give classes and functions the names under which a package exports them. Pickle stores those names.

    >>> import minigrad
    >>> minigrad.Tensor
    <class 'minigrad.Tensor'>
    """
    for name, value in values:
        if isinstance(value, ModuleType) and value.__name__ != f"{package}.{name}":  # as `minigrad.linalg` is
            publish(package, [(f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__])
        elif isinstance(value, (type, FunctionType)) and value.__module__.startswith(f"{package}."):
            value.__module__, value.__qualname__ = package, name


# By public package: the files of a release, and the names in them that its pickles hold. `old=new` is a renaming,
# and a name with no new one stands for an inner object that is not needed to go on.
OLD_FILES = {
    "minigrad": {
        "tensor core.tensor": "Tensor",
        "jitting transforms.jit": "Jitted=jit",
        "transforms.state": "State",
        "trees": "Structure= _Branch= _Leaf=",
    },
    "optim": {
        "methods.adaptive methods.first_order.adaptive": "AdaGrad Adam RMSProp",
        "methods.descent methods.first_order.descent": "GD SGD AcceleratedSGD Nesterov",
        "methods.first_order.groups": "Groups",
        "methods.variance_reduction methods.first_order.variance_reduction": "SAG SAGA SVRG",
        "methods.wrappers methods.first_order.wrappers": "Averaged AveragedAccelerated Clipped LocalSGD Richardson",
        "methods.backtracking methods.search.backtracking": "Backtracking",
        "methods.newton methods.search.newton": "Newton",
        "methods.proximal_newton methods.search.proximal_newton": "ProximalNewton",
        "methods.quasi_newton methods.search.quasi_newton": "LBFGS",
        "methods.search.coordinate": "CoordinateDescent",
        "methods.search.levenberg_marquardt": "LevenbergMarquardt",
        "inference.table": "Summary",
        "optimizer": "Optimizer",
        "penalties": "Ball Box ElasticNet L1 L2",
        "result": "Result",
    },
    "models": {
        "module nn.module": "Module",
        "layers": "MLP Embedding LayerNorm Linear Sequential",
        "nn.layers": "MLP Dropout Embedding Flatten Linear Sequential",
        "nn.attention": "Attention",
        "nn.convolution": "AvgPool Conv ConvTranspose MaxPool",
        "nn.normalization": "BatchNorm LayerNorm",
        "nn.recurrent": "GRU LSTM",
        "estimators.glm": "GLM",
        "estimators.paths": "PenaltyPath",
        "kernel_regressor estimators.kernel": "KernelRegressor",
        "linear estimators.linear": "LinearRegression LogisticRegression",
        "neural estimators.neural": "MLPClassifier MLPRegressor",
    },
    "models.kernels": {"functions": "Custom Gaussian Laplacian Matern Min PeriodicSpline Polynomial"},
}


class _Discarded:
    """Stands in for an inner object of an old pickle."""

    def __new__(cls, *fields: object) -> "_Discarded":
        return super().__new__(cls)


class _OldFileFinder:
    """Python asks this about a module that it finds nowhere else, as when a pickle names a file that is gone."""

    def __init__(self) -> None:
        self.files = {
            f"{package}.{file}": (package, names.split())
            for package, table in OLD_FILES.items()
            for files, names in table.items()
            for file in files.split()
        }

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_folder = "." in name and any(file.startswith(f"{name}.") for file in self.files)
        if name in self.files or is_folder:
            return ModuleSpec(name, self, is_package=is_folder)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package, entries = self.files.get(module.__name__, ("", []))
        for entry in entries:
            old, renamed, new = entry.partition("=")
            name = new if renamed else old
            setattr(module, old, getattr(import_module(package), name) if name else _Discarded)


sys.meta_path.append(_OldFileFinder())
