"""The objective on a plane: the paths of runs on its contours, and the landscape around a point."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optim.data.rows import Streamed
from optim.leaves import Layout, Tree
from optim.problems.base import Problem
from optim.problems.objective import Objective
from optim.run.plots import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

    from optim.result import Result

Runs = Mapping[Any, "Result"]  # by name; a lone run has the name None

FINE_GRID, COARSE_GRID = 61, 25  # points on a side, for up to two variables and for more; each costs a pass
LEVELS = 16
MARGIN = 0.2  # around the paths, as a share of their extent
MOST_MARKERS = 120  # beyond that, the dots of a path hide its line
MOST_FRAMES, FRAMES_A_SECOND = 60, 12


class Plane(NamedTuple):
    """The points origin + a·directions[0] + b·directions[1]. For one variable it is a line."""

    origin: np.ndarray
    directions: np.ndarray
    labels: list[str]


def plot_landscape(
    problem: Problem | Callable[[Tree], Any], x: Tree, ax: "Axes | None" = None, *, radius: float = 1.0, seed: int = 0
) -> "Axes":
    """Draw the objective around x, along two random directions (Li et al., 2018). Returns the matplotlib axes.

    Each filter of a direction, that is, all the weights of one output, has the length of that filter in x. So the
    picture does not change when a layer is rescaled in a way that the network undoes. Biases and gains stay fixed; an
    x with no matrix moves as a whole. At `radius` 1 a filter has moved by its own length. It takes 625 passes.
    """
    if not 0 < radius < np.inf:
        raise ValueError(f"radius must be a positive number, not {radius!r}")
    objective = _objective(problem, x)
    layout, rng = objective.layout, np.random.default_rng(seed)
    directions = np.array([_filter_direction(layout, rng) for _ in range(2)])
    plane = Plane(layout.join(layout.start), directions, ["first random direction", "second random direction"])
    ax = axes_or_new(ax)
    side = np.linspace(-radius, radius, COARSE_GRID)
    _draw_contours(ax, objective, plane, side, side)
    ax.plot(0, 0, "*", color="C3", markersize=12)
    ax.set_aspect("equal")
    ax.locator_params(nbins=4)
    return ax


def plot_paths(runs: Runs, ax: "Axes | None") -> "Axes":
    """Draw the runs' recorded iterates on the contours of their objective."""
    return _draw_paths(runs, ax)[0]


def animate_paths(runs: Runs, path: str | os.PathLike[str]) -> Path:
    """Write a GIF file in which the paths grow, each from its start to its end in the same time."""
    if Path(path).suffix.lower() != ".gif":
        raise ValueError(f"an animation is a GIF file, so its name must end in .gif, unlike {os.fspath(path)!r}")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {os.fspath(Path(path).parent)!r}")
    ax, lines = _draw_paths(runs, None)
    import matplotlib.pyplot as plt
    from matplotlib.animation import PillowWriter

    figure, writer = ax.figure, PillowWriter(fps=FRAMES_A_SECOND)
    assert isinstance(figure, plt.Figure)
    plt.close(figure)  # or a notebook would show its last frame
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the frames share one layout
    tracks = [np.array(line.get_xydata()) for line in lines]
    with writer.saving(figure, Path(path), dpi=80):
        for share in np.linspace(0, 1, min(max(map(len, tracks)), MOST_FRAMES)):
            for line, track in zip(lines, tracks):
                line.set_data(*track[: 1 + round(share * (len(track) - 1))].T)
            writer.grab_frame()
    return Path(path)


def _draw_paths(runs: Runs, ax: "Axes | None") -> tuple["Axes", list["Line2D"]]:
    # A run that diverges would shrink the others to a dot, so it does not choose the view.
    sound = [name for name, run in runs.items() if run.status != "diverged"] or list(runs)
    best = runs[min(sound, key=lambda name: np.nan_to_num(runs[name].value, nan=np.inf))]
    if best.problem is None:
        raise ValueError("a result that was stored has lost its problem; set result.problem to draw its path")
    objective = _objective(best.problem, best.x)
    paths = {name: _iterates(run, objective) for name, run in runs.items()}
    in_view = np.concatenate([paths[name] for name in sound])
    plane = _plane_of(in_view, objective.flatten(best.x), objective.layout)
    project = lambda points: (points - plane.origin) @ plane.directions.T
    sides = [_side(column, FINE_GRID if objective.size <= 2 else COARSE_GRID) for column in project(in_view).T]

    ax = axes_or_new(ax)
    if objective.size == 1:
        ax.plot(sides[0], _values(objective, sides[0][:, None]), color="0.6")
        ax.set(xlabel=plane.labels[0], ylabel="objective")
        tracks = [np.column_stack([points, _values(objective, points)]) for points in paths.values()]
    else:
        _draw_contours(ax, objective, plane, *sides)
        tracks = [project(points) for points in paths.values()]
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    lines = [ax.plot(*track.T, marker="." if len(track) <= MOST_MARKERS else "")[0] for track in tracks]
    ax.plot(*tracks[0][0], "o", color="black", markerfacecolor="white")
    if None not in runs:
        for text in ax.legend(lines, [str(name) for name in runs]).get_texts():
            text.set_parse_math(False)  # a name is shown as typed, dollar signs included
    return ax, lines


def _objective(problem: Problem | Callable[[Tree], Any], x: Tree) -> Objective:
    objective = Objective(problem, x)
    if isinstance(objective.problem.rows, Streamed):
        raise ValueError("a Stream has no fixed objective to draw; put a sample of it in a FiniteSum")
    objective.problem = objective.problem.in_blocks(objective.layout, objective.problem.survey(objective.layout))
    return objective


def _iterates(run: "Result", objective: Objective) -> np.ndarray:
    """The recorded points, as rows."""
    if "x" in run.history:
        return np.asarray(run.history["x"], np.float64).reshape(-1, objective.size)
    if not run.trail:
        raise ValueError(f"this run has kept no iterates of its {objective.size:,} variables; try plot_landscape")
    return np.array([*run.trail, objective.flatten(run.x)], np.float64)


def _plane_of(points: np.ndarray, end: np.ndarray, layout: Layout) -> Plane:
    """The variables themselves, or else the plane through `end` that lies nearest to the points."""
    if layout.size <= 2:
        return Plane(np.zeros(layout.size), np.eye(layout.size), layout.names())
    moves = np.vstack([points - end, np.zeros(layout.size)])  # so that even one point gives two directions
    _, lengths, directions = np.linalg.svd(moves / (abs(moves).max() or 1), full_matrices=False)
    shares = lengths**2 / (lengths @ lengths or 1)
    labels = [f"{name} main direction ({share:.1%} of the motion)" for name, share in zip(["first", "second"], shares)]
    return Plane(end, directions[:2], labels)


def _side(coordinates: np.ndarray, count: int) -> np.ndarray:
    low, high = coordinates.min(), coordinates.max()
    scale = max(abs(low), abs(high), 1)
    has_moved = high - low > scale * np.finfo(float).eps ** 0.75
    margin = MARGIN * (high - low if has_moved else scale)
    return np.linspace(low - margin, high + margin, count)


def _filter_direction(layout: Layout, rng: np.random.Generator) -> np.ndarray:
    has_filters = any(leaf.ndim >= 2 and leaf.any() for leaf in layout.start)
    if not has_filters:
        noise = rng.standard_normal(layout.size)
        return noise * (np.linalg.norm(layout.join(layout.start)) or 1) / np.linalg.norm(noise)
    parts = []
    for leaf in layout.start:
        if leaf.ndim < 2 or not leaf.size:
            parts.append(np.zeros(leaf.shape))
            continue
        filters = leaf.reshape(-1, leaf.shape[-1])  # a weight's last axis runs over its outputs
        noise = rng.standard_normal(filters.shape)
        parts.append(noise * np.linalg.norm(filters, axis=0) / np.linalg.norm(noise, axis=0))
    return layout.join(parts)


def _values(objective: Objective, points: np.ndarray) -> np.ndarray:
    """The objective at each point, or at the nearest one within the bounds. NaN where it is not finite."""
    with np.errstate(all="ignore"):
        values = np.array([objective.value(v) + objective.kink(v) for v in map(objective.layout.inside, points)])
    return np.where(np.isfinite(values), values, np.nan)


def _draw_contours(ax: "Axes", objective: Objective, plane: Plane, first: np.ndarray, second: np.ndarray) -> None:
    from matplotlib.colors import BoundaryNorm

    along, across = plane.directions
    values = np.array([_values(objective, plane.origin + b * across + np.outer(first, along)) for b in second])
    if objective.size == 2 and objective.limits:
        grid = plane.origin + np.stack(np.meshgrid(first, second), axis=-1) @ plane.directions
        values[(objective.layout.inside(grid) != grid).any(axis=-1)] = np.nan
    ax.set(xlim=first[[0, -1]], ylim=second[[0, -1]])
    ax.set_xlabel(plane.labels[0], parse_math=False)
    ax.set_ylabel(plane.labels[1], parse_math=False)
    # Levels by rank show a narrow valley and its steep walls alike. Squared, they are evenly spaced rings on a bowl.
    finite = values[np.isfinite(values)]
    levels = np.unique(np.quantile(finite, np.linspace(0, 1, LEVELS) ** 2)) if finite.size else finite
    if len(levels) < 2:
        return
    shades = ax.contourf(first, second, values, levels, cmap="bone_r", norm=BoundaryNorm(levels, 90))  # its pale part
    ax.contour(first, second, values, levels[1:-1], colors="0.45", linewidths=0.4, linestyles="solid")
    ax.figure.colorbar(shades, ax=ax, label="objective", format="%.3g")
