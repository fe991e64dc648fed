"""Grader for lesson 4."""

from dataclasses import replace

import numpy as np

import minigrad as mg
from tutorials.grading import exercise, expect, expect_close, numbers, parts
from tutorials.own_work import TENSORS

ARITY = {"tanh": 1, "cos": 1, "add": 2, "multiply": 2, "subtract": 2}
SMALL = [("a", "tanh", ("x",)), ("b", "multiply", ("a", "y")), ("c", "tanh", ("x",)), ("d", "add", ("b", "c"))]


@exercise(
    hint="Near 0 the quotient's derivatives are lost to rounding. What simple function agrees with it there?",
    tools=replace(TENSORS, words="other tensor operations", without_functions=("sinc",)),
)
def sinc(answer):
    x = np.array([1.0, -2.5, 30.0, 0.4, 0.09, 0.011, -0.009, 1e-4, 1e-6, -1e-9, 0.0])
    numbers(answer(mg.Tensor(x)), "The result", x.shape)
    # sin(x)/x is the mean of cos(tx) over t in [0, 1], which has no trouble at 0.
    t, weights = np.polynomial.legendre.leggauss(60)
    t, weights = (t + 1) / 2, weights / 2
    function = answer
    for order, name in enumerate(["The value", "The first derivative", "The second derivative"]):
        wanted = (t**order * np.cos(np.outer(x, t) + order * np.pi / 2)) @ weights
        got = numbers(mg.jit(function)(x), name, x.shape)
        for point, yours, right in zip(x, got, wanted):
            expect_close(yours, right, f"{name} at x = {point:g}", atol=1e-6)
        function = mg.grad(lambda x, function=function: mg.sum(function(x)))


@exercise(hint="What one number must the loop carry from price to price, and what should it be before the first?")
def drawdowns(answer):
    rng = np.random.default_rng(0)
    compiled, lengths = mg.jit(answer), []
    for prices in [np.array([3.0, 1, 4, 2]), np.array([-5.0, -7, -2, -3]), *map(rng.standard_normal, (60, 100))]:
        numbers(answer(mg.Tensor(prices)), "The result")
        case = f"the prices {prices.tolist()}" if len(prices) < 9 else f"{len(prices)} random prices"
        expect_close(compiled(prices), np.maximum.accumulate(prices) - prices, f"For {case}, the result")
        lengths.append(len(compiled.source(prices).splitlines()))
    growth = f"{lengths[-2]} lines for 60 prices, and {lengths[-1]} for 100"
    expect(lengths[-1] < lengths[-2] + 20, f"The values are right, but the compiled code has {growth}.")


def random_program(rng, size):
    """Steps drawn from few choices, so that many repeat; then those that the output does not need are dropped."""
    names, program = ["x", "y"], []
    for i in range(size):
        operation = str(rng.choice(list(ARITY)))
        inputs = rng.choice(names[-5:], ARITY[operation]).tolist()
        program.append((f"v{i}", operation, tuple(inputs)))
        names.append(f"v{i}")
    needed = {names[-1]}
    for result, _, inputs in reversed(program):
        if result in needed:
            needed.update(inputs)
    return [step for step in program if step[0] in needed]


def formulas(program, case):
    """Each result as a number that is equal for equal formulas, and almost surely differs otherwise."""
    values = {"x": 1, "y": 2}
    for step in program:
        result, operation, inputs = parts(step, 3, "Each step")
        for name in inputs:
            expect(name in values, f"{case}, your step {result!r} reads {name!r}, which no earlier step makes.")
        operands = [values[name] for name in inputs]
        values[result] = hash((operation, *(sorted(operands) if operation in ("add", "multiply") else operands)))
    return [values[step[0]] for step in program]


def describe(program):
    return f"For the program {program}" if len(program) <= 6 else f"For a program of {len(program)} steps"


@exercise(hint="Keep a table of what is computed already. Once two steps are merged, their users may become equal too.")
def share_repeats(answer):
    def twice(operation):
        first = [("a", operation, ("x", "y")), ("b", operation, ("y", "x"))]
        return [*first, ("c", "cos", ("a",)), ("d", "cos", ("b",)), ("e", "add", ("c", "d"))]

    rng = np.random.default_rng(1)
    for program in [SMALL, *map(twice, ["add", "subtract", "multiply"]), *(random_program(rng, 60) for _ in range(20))]:
        case, got = describe(program), answer(list(program))
        expect(isinstance(got, list | tuple) and got, f"{case}, you return {got!r:.80}, not a list of steps.")
        before, after = formulas(program, case), formulas(got, case)
        expect(after[-1] == before[-1], f"{case}, your program has a different output.")
        for i, formula in enumerate(after):
            expect(after.index(formula) == i, f"{case}, {got[i][0]!r} still repeats {got[after.index(formula)][0]!r}.")


@exercise(hint="A result occupies its buffer from the step that writes it through the last step that reads it.")
def buffers_needed(answer):
    chain = [("a", "cos", ("x",)), ("b", "cos", ("a",)), ("c", "multiply", ("b", "b")), ("d", "cos", ("c",))]
    shortcut = [*chain, ("e", "add", ("a", "d"))]
    rng = np.random.default_rng(2)
    for program in [chain[:1], chain, shortcut, SMALL, *(random_program(rng, 40) for _ in range(20))]:
        # While a step runs, memory holds its result, and each earlier one that this step or a later one reads.
        made = lambda time, program=program: {result for result, _, _ in program[:time]}
        read = lambda time, program=program: {name for _, _, inputs in program[time:] for name in inputs}
        wanted = max(1 + len(made(time) & read(time)) for time in range(len(program)))
        expect_close(answer(list(program)), wanted, f"{describe(program)}, the number of buffers")
