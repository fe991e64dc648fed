"""How a later call finds the compiled loop of an earlier one without tracing its whole step again.

A user's function may read anything, so the loss and the penalty are traced. Their gradient and the update, which are
nine tenths of the work, follow from that graph and a few settings, as long as the code between them is ours. A loss
with a name, such as an estimator's own, is known not to change, and is not traced again either.
"""

import pickle
from collections.abc import Callable
from typing import Any

from minigrad import extend
from optim import methods
from optim.data.sources import Batch, Draws
from optim.leaves import number
from optim.methods.first_order.base import State
from optim.methods.first_order.wrappers import layers
from optim.penalties import L1, L2, ElasticNet, Penalty
from optim.problems.base import Function
from optim.problems.linear import LinearSum
from optim.problems.noisy import Noisy
from optim.problems.stream import Equation, Stream
from optim.problems.sums import FiniteSum
from optim.run.step import Step

# These read nothing but their fields. A subclass might.
_OURS: set[type] = {Function, Noisy, FiniteSum, LinearSum, Stream, Equation}
_OURS |= {kind for kind in vars(methods).values() if isinstance(kind, type)}
_NOT_SETTINGS = ("lr", "method", "groups")  # a step size comes with the draws, and the others are parts


def applies(problem: Any, method: Any) -> bool:
    return {type(part) for part in (problem, *_parts(method))} <= _OURS


def outline(step: Step, check: Callable[[], None]) -> extend.Outline:
    """What determines the step of a run that this `applies` to."""
    objective, layout, method = step.objective, step.objective.layout, step.method

    def forward(state: State, draw: Draws, fixed: Batch) -> Any:
        x, batch = method.iterate(state["method"]), step.source.batch(draw, fixed)
        if method.rule.keeps_table and not objective.problem.is_linear:  # the loss then sees one row at a time
            batch = tuple(array[:1] for array in batch)
        with layout.isolated(step.key(draw), state["cells"]):
            return objective.problem.total(layout.build(x), batch), layout.cells(), step.prox(x, number(draw["lr"]))

    fields = [(type(part), {k: v for k, v in vars(part).items() if k not in _NOT_SETTINGS}) for part in _parts(method)]
    settings = pickle.dumps([type(objective.problem), fields, step.penalized])
    name, penalty = objective.problem.name_on(layout), objective.penalty
    is_known = name is not None and type(penalty) in (Penalty, L1, L2, ElasticNet)  # l2 comes with the draws
    return extend.Outline(forward, settings, check, (name, penalty.l1, objective.seed) if is_known else None)


def _parts(method: Any) -> list[Any]:
    """The method and all the methods inside it."""
    *wrappers, inner = layers(method)
    members = inner.groups.values() if isinstance(inner, methods.Groups) else []
    return [*wrappers, inner, *(part for member in members for part in layers(member))]
