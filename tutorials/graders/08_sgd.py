"""Grader for lesson 8."""

import numpy as np

import optim
from optim.theory import bound
from tutorials.grading import exercise, expect, expect_close, numbers, parts


@exercise(hint="Write down the cost of one day. What does one more loaf change if demand is below x, and if above?")
def stock_reading(answer):
    rng = np.random.default_rng(0)
    for x, shortage in [(50.0, 1.0), (42.5, 3.0), (80.0, 9.0), (10.0, 0.25)]:
        demand = rng.gamma(5, 10, size=200)
        more, fewer = (np.maximum(made - demand, shortage * (demand - made)).mean() for made in (x + 1e-6, x - 1e-6))
        readings = numbers(answer(x, demand, shortage), "The array of readings", demand.shape)
        case = f"With x = {x} and shortage = {shortage}, your mean reading over 200 days"
        wanted = (more - fewer) / 2e-6
        expect_close(readings.mean(), wanted, case, atol=1e-6)


@exercise(hint="Square one step and take its expectation. What becomes of the term in x times the noise?")
def mean_squared_error(answer):
    cases = [
        (3.0, 1.0, 0.0, [0.5]),
        (0.0, 1.0, 2.0, [0.25]),
        (1.0, 1.0, 1.0, [0.5, 0.25]),
        (-2.0, 0.7, 1.5, [2 / (k + 1) for k in range(50)]),
        (5.0, 3.0, 0.4, [0.1] * 200),
    ]
    for x0, mu, sigma, lrs in cases:
        # The last iterate is a weighted sum of x0 and of the independent noises.
        shrink = 1 - mu * np.array(lrs)
        weights = np.array([lr * shrink[k + 1 :].prod() for k, lr in enumerate(lrs)])
        wanted = (x0 * shrink.prod()) ** 2 + sigma**2 * weights @ weights
        steps = f"the steps {lrs}" if len(lrs) < 3 else f"{len(lrs)} steps"
        expect_close(answer(x0, mu, sigma, lrs), wanted, f"From {x0}, with mu={mu}, sigma={sigma} and {steps}, E[x²]")


@exercise(hint="Two things limit the step. Then see how much of the target its floor leaves for the other term.")
def plan(answer):
    cases = [(0.01, 2, 1, 1, 5), (1e-3, 10, 0.5, 0.3, 2), (0.5, 4, 1, 0.6, 90), (1e-6, 3, 1, 0, 1), (2, 2, 1, 3, 0.1)]
    for case in cases:
        target, L, mu, sigma, gap = case
        lr, steps = parts(answer(*case), 2, f"plan{case}")
        lr, steps = float(numbers(lr, "lr", ())), float(numbers(steps, "steps", ()))
        said = f"plan{case} gives lr = {lr:.6g} and {steps:g} steps"
        floor = lr * L * sigma**2 / (2 * mu)
        expect(0 < lr * L <= 1 + 1e-9, f"{said}, but the theorem does not hold for that lr.")
        expect(floor <= target / 2 * (1 + 1e-9), f"{said}, but its floor of {floor:.3g} is over half the target.")
        expect(max(lr * L, 2 * floor / target) > 1 - 1e-6, f"{said}, but a longer step would do.")
        expect(steps >= 0 and steps.is_integer(), f"{said}, which is not a count.")
        before, after = bound(optim.SGD(lr), [max(steps - 1, 0), steps], L=L, mu=mu, sigma=sigma, gap=gap)
        expect(after <= target, f"{said}, after which the bound is still {after:.6g}.")
        expect(steps == 0 or before > target, f"{said}, but fewer would do.")


@exercise(hint="The state has three parts, and v never sees the peak. What do a moving average's weights add up to?")
def AMSGrad(answer):
    rng = np.random.default_rng(1)
    for lr, beta1, beta2, eps in [(0.1, 0.9, 0.999, 1e-8), (0.3, 0.5, 0.8, 1e-2)]:
        gradients = rng.standard_t(2, size=(25, 3)) * [1, 100, 0.01]
        scripted = optim.FiniteSum(lambda x, g: g @ x, gradients)  # step k sees gradients[k]
        options = {"steps": 25, "batch_size": 1, "sampling": "order", "record": range(26), "jit": False}
        rule = answer(lr=lr, beta1=beta1, beta2=beta2, eps=eps)
        moves = -np.diff(optim.minimize(scripted, np.zeros(3), rule, **options).history["x"], axis=0)
        wanted = _amsgrad_moves(gradients, lr, beta1, beta2, eps)
        for k, move in enumerate(moves):
            expect_close(move, wanted[k], f"With beta1={beta1} and beta2={beta2}, what step k = {k} takes from x")
        expect(len(moves) == 25, f"After {len(moves)} steps, x is no longer finite. Do you divide by 0?")


def _amsgrad_moves(gradients, lr, beta1, beta2, eps):
    moves, peak = [], 0
    for k in range(len(gradients)):
        # A corrected moving average is a weighted mean of all the gradients so far.
        seen, ages = gradients[: k + 1], np.arange(k, -1, -1)
        peak = np.maximum(peak, np.average(seen**2, axis=0, weights=beta2**ages))
        moves.append(lr * np.average(seen, axis=0, weights=beta1**ages) / (eps + np.sqrt(peak)))
    return np.array(moves)
