"""Solutions for lesson 4."""

import numpy as np

import minigrad as mg


def sinc(x):
    # Near 0 the quotient's derivatives cancel to noise, and a constant there would have no curvature: use the series.
    small = mg.abs(x) < 0.01
    safe = mg.where(small, 1.0, x)
    return mg.where(small, 1 - x**2 / 6 + x**4 / 120, mg.sin(safe) / safe)


def drawdowns(prices):
    def step(peak, price):
        peak = mg.maximum(peak, price)
        return peak, peak - price

    return mg.scan(step, np.float64(-np.inf), prices)[1]


def share_repeats(program):
    kept, first, renamed = [], {}, {}
    for result, operation, inputs in program:
        inputs = tuple(renamed.get(name, name) for name in inputs)  # one merge can reveal the next
        key = (operation, tuple(sorted(inputs)) if operation in ("add", "multiply") else inputs)
        if key in first:
            renamed[result] = first[key]
        else:
            first[key] = result
            kept.append((result, operation, inputs))
    return kept


def buffers_needed(program):
    last_read = {name: time for time, (_, _, inputs) in enumerate(program) for name in inputs}
    live, most = set(), 0
    for time, (result, _, inputs) in enumerate(program):
        live.add(result)
        most = max(most, len(live))
        live -= {name for name in inputs if last_read[name] == time}
    return most
