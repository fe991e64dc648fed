"""The update rules, for a training loop that you write yourself."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import assign, flatten
from optim.data.checks import check_number
from optim.leaves import number
from optim.methods.first_order.base import Clock, Method, Oracle
from optim.methods.first_order.wrappers import Clipped, layers
from optim.run.states import FORMAT, check_format
from optim.run.step import as_buffer, conform
from optim.schedules import Cosine, Schedule


class Optimizer:
    """Applies a rule, which may be `Clipped`, to the gradients that `backward` has left in `parameters`.

    A parameter without a gradient is left alone. If there are matrices among the parameters, weight decay skips
    the vectors, as in a module. Under Nesterov's rules the parameters hold the look-ahead point.
    `lr` and `state` can be read and assigned.

    >>> from optim import SGD
    >>> w = Tensor(1.0, requires_grad=True)
    >>> opt = Optimizer([w], SGD(0.25))
    >>> opt.zero_grad(); (w * w).backward(); opt.step()
    >>> w.item()
    0.5
    """

    def __init__(self, parameters: Iterable[Tensor], method: Method) -> None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.parameters = list({id(parameter): parameter for parameter in listed}.values())
        if not listed or not all(isinstance(p, Tensor) and p.requires_grad for p in listed):
            raise ValueError("Optimizer needs Tensors with requires_grad=True, such as model.parameters()")
        is_rule = isinstance(method, Method) and not method.rule.remembers
        if not is_rule or not all(isinstance(m, Clipped) or m is method.rule for m in layers(method)):
            raise TypeError(f"Optimizer takes an update rule such as SGD or Adam; run {method!r} with minimize")
        if method.rule.lr is None:
            raise ValueError("Optimizer does not see the problem, so it cannot derive a step size; give an lr")
        self.method = method
        with mg.no_grad():
            self._rule_states = mg.tree_map(as_buffer, [method.rule.init(p.detach()) for p in self.parameters])
        self._k = 0

    @property
    def lr(self) -> float:
        """The size of the next step. Assign a number, which may be 0, or a schedule; the rule's state is kept."""
        lr: Any = self.method.rule.lr
        return float(lr(self._k) if callable(lr) else lr)

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        if not callable(lr):
            check_number("the step size lr", lr)
        # A method refuses the number 0 as a mistake, but takes a schedule that reaches it.
        self.method = self.method.with_lr(lr or Cosine(0.0, 1, 0.0))

    @property
    def state(self) -> dict[str, Any]:
        """The step count and the rule's arrays, as a tree for `mg.save`. Assign it to continue from there."""
        arrays = [as_buffer(leaf) for leaf in flatten(self._rule_states)[0]]
        return {"format": FORMAT, "k": self._k, "rule": arrays, "keeps": self.method.rule.keeps}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        check_format(state, "this state")
        old, structure = flatten(self._rule_states)
        is_foreign = old and state.get("keeps", self.method.rule.keeps) != self.method.rule.keeps
        if is_foreign or [np.shape(leaf) for leaf in state["rule"]] != [leaf.shape for leaf in old]:
            raise ValueError("this state belongs to another rule, or to parameters of other shapes")
        self._rule_states = structure.build(np.array(new, was.dtype) for new, was in zip(state["rule"], old))
        self._k = int(state["k"])

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name not in ("lr", "method")
            and "method" in vars(self)
            and any(name in vars(m) for m in layers(self.method))
        ):
            raise AttributeError(f"{name} belongs to the method, which is frozen; assign another to `method`")
        super().__setattr__(name, value)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        moving = [i for i, p in enumerate(self.parameters) if p.grad is not None and p.requires_grad]
        if not moving:
            raise RuntimeError("no parameter has a gradient; call backward() before step()")
        parameters = [self.parameters[i] for i in moving]
        lr = self.lr
        check_number("the step size lr", lr)
        has_matrices = any(p.ndim > 1 for p in self.parameters)
        oracle = Oracle(
            gradient=lambda x: [Tensor(p.grad) for p in parameters],
            prox=lambda x, lr: x,
            decays=[p.ndim > 1 or not has_matrices for p in parameters],
        )
        with mg.no_grad():
            old = {"x": [p.detach() for p in parameters], "rule": [self._rule_states[i] for i in moving]}
            old = conform(old, old)
            new = conform(self.method.next_state(old, oracle, Clock(number(self._k), number(lr), number(lr))), old)
        for i, x, rule_state in zip(moving, new["x"], new["rule"]):
            assign(self.parameters[i], x.numpy())
            self._rule_states[i] = rule_state
        self._k += 1
