"""Run the races and our own costs, print them as Markdown, and draw out/speed.png."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import (
    costs,
    engine,
    equations,
    estimator_calls,
    estimators,
    fits,
    kernels,
    likelihoods,
    loops,
    networks,
    recipes,
    report,
    scale,
    shipping,
    short_runs,
    solvers,
    steps,
    training,
)
from benchmarks.harness import run_race
from benchmarks.training import GROUPS, KINDS

RACES = {
    **{kind: [partial(training.race, kind, shape) for shape in range(len(KINDS[kind][2]))] for kind in KINDS},
    "tiny": [networks.tiny],
    "small": [networks.small],
    "wide": [networks.wide],
    "fused": [
        partial(engine.fused, dtype, formula) for dtype in (np.float32, np.float64) for formula in engine.FORMULAS
    ],
    "loops": loops.RACES,
    "equations": equations.RACES,
    "eager": [engine.eager],
    "by-hand": steps.RACES,
    "saga": [solvers.saga],
    "partial_fit": [solvers.partial_fits, solvers.linear_partial_fits],
    "dense": [solvers.dense],
    "sparse": [solvers.sparse],
    **estimators.RACES,
    "estimator-calls": estimator_calls.RACES,
    "kernel": [partial(kernels.friedman, tuned=True), partial(kernels.friedman, tuned=False)],
    "likelihoods": likelihoods.RACES,
    "shipping": shipping.RACES,
    "short-runs": short_runs.RACES,
    **recipes.RACES,
    "fits": fits.RACES,
    "others": networks.OTHERS,
    "torch.compile": [
        partial(training.race, *one, ("minigrad", "PyTorch compile")) for one in training.COMPILES.items()
    ],
}
COSTS = {
    "first": training.first_calls,
    "start": costs.start,
    "growth": costs.growth,
    "memory": costs.memory,
    "checkpoint": steps.checkpointing,
    "validation": short_runs.validation,
    **recipes.COSTS,
    "scale": scale.scale,
}


def main() -> None:
    names = [*RACES, *COSTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(names)}; the groups {', '.join(GROUPS)}; by default, all"
    )
    parser.add_argument("--rounds", type=int, help="at most so many rounds of each race, for a quicker and rougher run")
    options = parser.parse_args()
    chosen = [one for name in options.names or names for one in GROUPS.get(name, [name])]
    if unknown := set(chosen) - set(names):
        parser.error(f"no such benchmark: {', '.join(unknown)}")

    print(report.machine(), report.RACE_HEADER, sep="\n\n", flush=True)
    results = []
    for make in (make for name in chosen for make in RACES.get(name, [])):
        race = make()
        results.append(run_race(replace(race, rounds=min(race.rounds, options.rounds or race.rounds))))
        print(report.rows(results[-1]), flush=True)
    for group in GROUPS.values():
        print(report.kinds([result for result in results if result["kind"] in group]), end="")
    print("\n| Cost | Measured |\n|---|---|")
    for name in filter(COSTS.get, chosen):
        for what, measured in COSTS[name]():
            print(f"| {what} | {measured} |", flush=True)
    if results:
        Path("out").mkdir(exist_ok=True)
        report.chart(results, Path("out/speed.png"))


if __name__ == "__main__":  # Dask's workers import this module too
    main()
