"""Convergence curves. matplotlib is optional and slow to import, so it loads with the first plot."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_AXES = {"passes": "passes over the data", "step": "steps", "time": "seconds"}


def plot_result(result: Any, ax: Any = None) -> Any:
    """Draw a run's objective, and its validation loss if it has one, against its steps. Returns the axes."""
    ax = axes_or_new(ax)
    history = result.history
    curves = {"training": history["value"]}
    if "validation" in history:
        curves["validation"] = history["validation"]
    for name, values in curves.items():
        ax.plot(history["step"], values, label=name, marker="o" if len(values) == 1 else None)

    shown = np.concatenate(list(curves.values()))
    shown = shown[np.isfinite(shown)]
    if shown.size and 0 < 10 * shown.min() < shown.max():
        ax.set_yscale("log")
    _label(ax, "step", "objective")
    if len(curves) > 1:
        ax.legend()
    return ax


def plot_runs(
    histories: Mapping[Any, Mapping[str, np.ndarray]],
    bounds: Mapping[Any, np.ndarray],
    x: str,
    on: str,
    optimum: float | None,
    ax: Any,
) -> Any:
    """Draw each run's gap or gradient on a log scale, and any bound dashed."""
    ax = axes_or_new(ax)
    lines, names, label = [], [], ""
    for name, history in histories.items():
        curve, label = _curve(history, on, optimum)
        (line,) = ax.plot(history[x], curve, label=str(name), marker="o" if len(curve) == 1 else None)
        lines.append(line)
        names.append(str(name))
        if name in bounds:
            names.append(f"{name}: bound")
            lines += ax.plot(history[x], bounds[name], "--", color=line.get_color(), linewidth=1, label=names[-1])

    shown = np.concatenate([line.get_ydata() for line in lines])
    shown = shown[np.isfinite(shown)]
    if shown.size and shown.min() > 0:
        # A run that diverges would flatten all the others.
        starts = [line.get_ydata()[np.isfinite(line.get_ydata())][:1] for line in lines]
        ceiling = 1e3 * np.concatenate(starts).max()
        if shown.max() > ceiling:
            ax.set_ylim(shown.min() / 3, ceiling)
        ax.set_yscale("log")
    _label(ax, x, label)
    for text in ax.legend(lines, names).get_texts():
        text.set_parse_math(False)  # a name is shown as typed, dollar signs included
    return ax


def check_axis(x: str) -> None:
    if x not in _AXES:
        raise ValueError(f"x must be one of {', '.join(map(repr, _AXES))}, not {x!r}")


def _curve(history: Mapping[str, np.ndarray], on: str, optimum: float | None) -> tuple[np.ndarray, str]:
    if on == "gradient":
        return _gap(np.fmin.accumulate(history["grad_norm"]) ** 2, 0.0), "least ‖∇f‖² so far"
    if optimum is None:
        return history["value"], "objective"
    return _gap(history["value"], optimum), "f(x) − min f"


def _gap(values: np.ndarray, optimum: float) -> np.ndarray:
    """The gap, raised to the size of f's rounding where it is below that: a log scale has no place for zero."""
    gap = values - optimum
    above = gap[gap > 0]
    floor = np.spacing(abs(optimum)) if optimum else above.min(initial=np.finfo(float).eps)
    return np.maximum(gap, floor)


def axes_or_new(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install 'minigrad[plot]'") from error
    return plt.subplots(layout="constrained")[1]


def _label(ax: Any, x: str, y: str) -> None:
    ax.set(xlabel=_AXES[x], ylabel=y)
    ax.grid(True, alpha=0.3)
