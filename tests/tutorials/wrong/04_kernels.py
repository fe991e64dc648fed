"""Typical wrong answers for lesson 4."""

import minigrad as mg


def sinc(x):
    # The right value at 0, but a constant has no curvature.
    return mg.where(x == 0, 1.0, mg.sin(x) / x)


def drawdowns(prices):
    # A Python loop is unrolled.
    peak, falls = prices[0], []
    for price in prices:
        peak = mg.maximum(peak, price)
        falls.append(peak - price)
    return mg.stack(falls)


def share_repeats(program):
    # Compares steps before renaming their inputs, so it misses the repeats that a merge reveals.
    kept, first, renamed = [], {}, {}
    for result, operation, inputs in program:
        key = (operation, tuple(sorted(inputs)) if operation in ("add", "multiply") else inputs)
        renamed[result] = first.setdefault(key, result)
        if renamed[result] == result:
            kept.append((result, operation, tuple(renamed.get(name, name) for name in inputs)))
    return kept


def buffers_needed(program):
    # Frees a buffer at its first read, not its last.
    live, most = set(), 0
    for result, _, inputs in program:
        live.add(result)
        most = max(most, len(live))
        live -= set(inputs)
    return most
