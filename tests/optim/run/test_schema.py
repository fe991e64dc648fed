"""Checkpoints and states hold what the page on files states, and nothing that a rename in the code would change."""

from dataclasses import dataclass

import numpy as np
import pytest

import minigrad as mg
import optim
from optim import minimize

PROBLEM = optim.LinearSum(optim.losses.squared, [[1.0], [2.0], [4.0]], [1.0, 1.0, 2.0], intercept=True)
FINGERPRINT = {"call", "rows", "loss", "witness"}
START = (np.zeros(1), 0.0)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        (optim.SVRG(0.01), "method.x.# memory.anchor.# memory.mean.#"),
        (optim.SAGA(0.01), "method.x.# memory.mean.# table.0"),
        (optim.Nesterov(0.01), "method.x.# method.rule.#.x"),
        (
            optim.Averaged(optim.Adam(), "lr"),
            "method.inner.x.# method.inner.rule.#.0 method.inner.rule.#.1 method.mean.# method.weight",
        ),
    ],
)
def test_a_checkpoint_has_the_stated_names(method, names, tmp_path):
    state = minimize(PROBLEM, START, method, steps=3, tol=0, checkpoint=tmp_path / "run").state
    saved = mg.load(tmp_path / "run")
    assert saved.keys() == {"kind", "format", "steps", "seconds", "run", "history"} | FINGERPRINT
    assert saved["run"]["arrays"].keys() == {name.replace("#", leaf) for name in names.split() for leaf in "01"}
    assert {f"method.{name}" for name in state["method"]} <= saved["run"]["arrays"].keys()
    assert saved["format"] == state["format"] == 3


def test_a_newer_format_is_refused(tmp_path):
    call = {"problem": PROBLEM, "x0": START, "method": optim.SGD(0.01), "steps": 3}
    state = minimize(**call, checkpoint=tmp_path / "run").state
    mg.save(tmp_path / "run", mg.load(tmp_path / "run") | {"format": 4})
    for more in {"checkpoint": tmp_path / "run"}, {"state": state | {"format": 4}}:
        with pytest.raises(ValueError, match="newer format 4"):
            minimize(**call, **more)


def test_a_field_that_a_file_lacks_takes_its_default(tmp_path):
    @dataclass(frozen=True)
    class Old(optim.Rule):
        lr: float = 0.01
        saved_as = "Plain"

        def update(self, x, g, state, lr, k):
            return x - lr * g, state

    @dataclass(frozen=True)
    class Renamed(Old):
        gain: float = 1.0
        saved_as = "Plain"

    run = lambda method, steps, **more: minimize(PROBLEM, START, method, steps=steps, **more)
    run(Old(), 3, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="another method"):
        run(Renamed(gain=2.0), 6, checkpoint=tmp_path / "run")
    assert run(Renamed(gain=float("1")), 6, checkpoint=tmp_path / "run").x == run(Old(), 6).x
