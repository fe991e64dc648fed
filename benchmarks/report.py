"""The results as Markdown and as a chart."""

from __future__ import annotations

import os
import platform
import timeit
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import llvmlite.binding
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

LIBRARIES = ["numpy", "scipy", "numba", "torch", "jax", "optax", "autograd", "scikit-learn", "cyanure", "glum"]
RACE_HEADER = "| Work | Ours | Our peak memory | Peer | Its time | Ratio (least–most) | Target |\n" + "|---" * 7 + "|"


def machine() -> str:
    versions = {package.name: package.version for package in distributions()}
    libraries = ", ".join(f"{name} {versions[name]}" for name in LIBRARIES if name in versions)
    hardware = f"{os.cpu_count()} cores ({llvmlite.binding.get_host_cpu_name()}), {platform.system()}"
    return f"{hardware}, Python {platform.python_version()}, {libraries}"


def duration(seconds: float) -> str:
    """To three digits, so that 999.6 µs is 1 ms."""
    unit, scale = next((pair for pair in [("s", 1), ("ms", 1e-3)] if seconds >= 0.9995 * pair[1]), ("µs", 1e-6))
    return f"{seconds / scale:.3g} {unit}"


def rows(result: dict[str, Any]) -> str:
    lines = []
    for name, peer in result["peers"].items():
        ratio = "{:.3g}× ({:.3g}–{:.3g})".format(peer["ratio"], *peer["spread"])
        target = peer["target"] and f"{peer['target']:g}×" + ", **missed**" * (peer["ratio"] < peer["target"])
        lines.append(f"{name} | {duration(peer['seconds'])} | {ratio} | {target or ''} |")
    lines += [f"{name} | skipped: not installed | | |" for name in result["skipped"]]
    ours = f"| {result['title']} | {duration(result['seconds'])} | {result['peak'] / 1e6:.1f} MB | "
    return ours + "\n| | | | ".join(lines)


def kinds(results: list[dict[str, Any]]) -> str:
    """For each kind of model the ratio to the faster peer at each shape, and then the mean over the kinds."""
    races = defaultdict(list)
    for result in results:
        if result["kind"] and result["peers"]:
            races[result["kind"]].append(result)
    if not races:
        return ""
    peak, means = _arithmetic_rate(), []
    lines = [
        "",
        f"| Kind | Against the faster peer | Mean | Target | Share of {peak / 1e9:.0f} GFLOP/s |",
        "|---" * 5 + "|",
    ]
    for kind, own in races.items():
        ratios = [min(peer["ratio"] for peer in race["peers"].values()) for race in own]
        shares = [
            f"{2 * race['multiplications'] / race['seconds'] / peak:.0%}" for race in own if race["multiplications"]
        ]
        target = next(iter(own[0]["peers"].values()))["target"]
        means.append(geometric_mean(ratios))
        cells = [kind, ", ".join(f"{x:.2f}×" for x in ratios), f"{means[-1]:.2f}×"]
        cells += f"{target}×" + ", **missed**" * (means[-1] < target), ", ".join(shares)
        lines.append(f"| {' | '.join(cells)} |")
    overall = geometric_mean(min(mean, 5) for mean in means)
    return "\n".join([*lines, f"| All, none counted above 5× | | {overall:.2f}× | 3× | |", ""])


def _arithmetic_rate(n: int = 2000) -> float:
    """Of NumPy's BLAS on a large float32 product."""
    a = np.ones((n, n), np.float32)
    return 2 * n**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=5))


def chart(results: list[dict[str, Any]], path: Path) -> None:
    """One bar for each race: the ratio to its fastest peer."""
    results = [result for result in results if result["peers"]]
    figure = Figure((11, 0.9 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        name, peer = min(result["peers"].items(), key=lambda item: item[1]["ratio"])
        axes.barh(row, peer["ratio"] - 1, 0.6, left=1, color="tab:blue" if peer["ratio"] >= 1 else "tab:red")
        axes.plot(peer["spread"], [row, row], color="black", linewidth=1)
        axes.text(max(peer["spread"][1], 1) * 1.06, row, f"{peer['ratio']:.1f}× {name}", va="center", fontsize=8)
    axes.set_yticks(range(len(results)), [result["title"].replace("`", "") for result in results], fontsize=8)
    axes.set(xscale="log", ylim=(len(results) - 0.5, -0.5))
    axes.set_xlim(0.8 * axes.dataLim.xmin, 7 * axes.dataLim.xmax)  # with room for the last label
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("the fastest peer's time over ours (median and range)")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=110)
