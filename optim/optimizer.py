"""The update rules, for a training loop that you write yourself."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import Container, Stateful, assign, check_training, depends_on, flatten, is_tracing, require
from optim import methods
from optim.data.checks import check_number
from optim.leaves import number
from optim.methods.first_order.base import Clock, Method, Oracle
from optim.methods.first_order.groups import Groups
from optim.methods.first_order.wrappers import Clipped, layers
from optim.run.states import FORMAT, check_format
from optim.run.step import as_buffer, conform
from optim.schedules import Cosine, Schedule

MOST_COMPILED = 500  # parameters; at some 40 ops each, more would pass the compiler's limit
STEPS_PER_TRACE = 100  # that repay one more trace of the update, after the first few
_OWN_ATTRIBUTES = {
    "parameters", "_names", "_k", "_lr", "_version", "_method", "_bound", "_is_scheduled", "_traces", "_compiled",
    "_rule_states",
}  # fmt: skip


class Optimizer(Stateful):
    """Applies a rule, which may be `Clipped`, to the gradients that `backward` has left in `parameters`.

    A parameter without a gradient is left alone. If there are matrices among the parameters, weight decay skips
    the vectors, as in a module. Under Nesterov's rules the parameters hold the look-ahead point.
    `lr` and `state` can be read and assigned. `Groups` needs names, so give it the module or its `named_parameters()`.
    `zero_grad` and `step` work under `mg.jit`, which then compiles the whole step of training.

    >>> from optim import SGD
    >>> w = Tensor(1.0, requires_grad=True)
    >>> opt = Optimizer([w], SGD(0.25))
    >>> opt.zero_grad(); (w * w).backward(); opt.step()
    >>> w.item()
    0.5
    """

    def __init__(self, parameters: Iterable[Any] | Container, method: Method) -> None:
        named = _named(parameters)
        if not named or not all(isinstance(p, Tensor) and p.requires_grad for _, p in named):
            raise ValueError("Optimizer needs Tensors with requires_grad=True, such as model.parameters()")
        self._start([name for name, _ in named], [p for _, p in named], method)

    def _start(self, names: list[Any], parameters: list[Tensor], method: Method) -> None:
        self._names, self.parameters = names, parameters
        # All that a step changes is in cells, which a compiled step carries. Its trace holds for one `_version`.
        self._k, self._lr, self._version = mg.State(0.0), mg.State(0.0), 0
        self.method = method
        with mg.no_grad():
            first = self._bound.initial_state([p.detach() for p in self.parameters])["rule"]
        self._rule_states = [flatten(mg.tree_map(lambda x: mg.State(as_buffer(x)), x), states=True) for x in first]

    @property
    def method(self) -> Method:
        """The rule. Another that keeps the same kind of state can be assigned."""
        return self._method

    @method.setter
    def method(self, method: Method) -> None:
        is_rule = isinstance(method, Method) and not method.rule.remembers
        if not is_rule or not all(isinstance(m, Clipped) or m is method.rule for m in layers(method)):
            raise TypeError(f"Optimizer takes an update rule such as SGD or Adam; run {method!r} with minimize")
        if method.rule.lr is None:
            raise ValueError("Optimizer does not see the problem, so it cannot derive a step size; give an lr")
        if isinstance(method.rule, Groups) and None in self._names:
            raise ValueError("Groups goes by name: give Optimizer the module itself, or model.named_parameters()")
        self._method, self._bound = method, method.for_leaves(self._names)
        self._is_scheduled = callable(method.rule.lr)
        self._version += 1
        self._traces = 0
        compiles = _is_ours(method) and len(self.parameters) <= MOST_COMPILED
        self._compiled = mg.jit(self._counted_update) if compiles else None
        if not callable(method.rule.lr):
            self._lr.value = float(method.rule.lr)

    @property
    def lr(self) -> Any:
        """The size of the next step. Assign a number, which may be 0, or a schedule; the rule's state is kept."""
        if isinstance(self._method.rule, Groups):
            raise AttributeError("each group has its own step size, in method.groups")
        return self._rates()[0] if is_tracing() else self._rates()[0].item()

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        if callable(lr):
            self.method = self._method.with_lr(lr)
            return
        if isinstance(lr, Tensor) and is_tracing():
            lr = require(lr, (lr >= 0) & (lr < math.inf), "the step size lr must be non-negative and finite")
        else:
            check_number("the step size lr", lr := lr.item() if isinstance(lr, Tensor) else lr)
            # A method refuses the number 0 as a mistake, but takes a schedule that reaches it.
            self._method = self._bound = self._method.with_lr(lr or Cosine(0.0, 1, 0.0))
        self._version += self._is_scheduled  # a new number is only a new value of the cell
        self._lr.value, self._is_scheduled = lr if isinstance(lr, Tensor) else float(lr), False

    @property
    def state(self) -> dict[str, Any]:
        """The step count and the rule's arrays, as a tree for `mg.save`. Assign it to continue from there."""
        arrays = [as_buffer(cell.value) for cells, _ in self._rule_states for cell in cells]
        return {"format": FORMAT, "k": int(self._k.value), "rule": arrays, "keeps": self.method.rule.keeps}

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        check_format(state, "this state")
        cells = [cell for cells, _ in self._rule_states for cell in cells]
        is_foreign = cells and state.get("keeps", self.method.rule.keeps) != self.method.rule.keeps
        if is_foreign or [np.shape(leaf) for leaf in state["rule"]] != [cell.shape for cell in cells]:
            raise ValueError("this state belongs to another rule, or to parameters of other shapes")
        values = [int(state["k"]), *(np.array(new, cell.dtype) for new, cell in zip(state["rule"], cells))]
        for cell, value in zip([self._k, *cells], values):
            cell.value = value

    def __getstate__(self) -> dict[str, Any]:
        """The parts that docs/files.md states. `attributes` are those that a subclass or a user has added."""
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        lr = None if self._is_scheduled or isinstance(self._method.rule, Groups) else self.lr
        parts = {"names": self._names, "parameters": self.parameters, "method": self._method, "lr": lr}
        return parts | {"state": self.state, "attributes": attributes}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        parts = pickled if "names" in pickled else _from_old_pickle(pickled)
        self._start(parts["names"], parts["parameters"], parts["method"])
        self.state = parts["state"]
        if parts["lr"] is not None:
            self.lr = parts["lr"]
        vars(self).update(parts["attributes"])

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name[0] != "_" and not hasattr(type(self), name) and "_method" in vars(self)
        if is_new and any(name in vars(m) for m in layers(self.method)):
            raise AttributeError(f"{name} belongs to the method, which is frozen; assign another to `method`")
        super().__setattr__(name, value)

    def zero_grad(self) -> None:
        """Set each parameter's `.grad` to None."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Move each parameter that has a gradient and is not frozen. If that fails, nothing changes."""
        check_training("Optimizer.step()")
        if self._compiled is None or is_tracing():
            return self._update()
        self._compiled()
        if self._traces > 8 and self._traces > 8 + self._k.value.item() / STEPS_PER_TRACE:
            self._compiled = None  # other parameters have gradients at each step

    def _counted_update(self) -> None:
        self._traces += is_tracing()
        self._update()

    def _update(self) -> None:
        moving = [i for i, p in enumerate(self.parameters) if p.grad is not None and p.requires_grad]
        if not moving:
            raise RuntimeError("no parameter has a gradient; call backward() before step()")
        parameters, states = [self.parameters[i] for i in moving], [self._rule_states[i] for i in moving]
        has_matrices = any(p.ndim > 1 for p in self.parameters)
        oracle = Oracle(
            gradient=lambda x: [p.grad if is_tracing() else Tensor(p.stored_grad()) for p in parameters],
            prox=lambda x, lr: x,
            decays=[p.ndim > 1 or not has_matrices for p in parameters],
        )
        old = {
            "x": [p.detach() for p in parameters],
            "rule": [structure.build(cell.value for cell in cells) for cells, structure in states],
        }
        lr, *rates = self._rates()
        new = conform(self._bound.among(moving).next_state(old, oracle, Clock(self._k.value, lr, lr, rates)), old)
        for parameter, x, (cells, _), rule_state in zip(parameters, new["x"], states, new["rule"]):
            assign(parameter, x)
            for cell, value in zip(cells, flatten(rule_state)[0]):
                cell.value = value
        self._k.value += 1

    def _rates(self) -> list[Tensor]:
        """The step size, and those of any groups. A schedule is Python, so compiled code calls back for it."""
        depends_on(lambda: self._version)
        rule = self._method.rule
        lr = _scheduled(rule.lr, self._k.value) if self._is_scheduled else self._lr.value
        return [lr, *(_scheduled(rate, self._k.value) if callable(rate) else number(rate) for rate in rule.schedules)]


def _from_old_pickle(old: dict[str, Any]) -> dict[str, Any]:
    """The first two releases pickled an optimizer's attributes as such."""
    inner = "parameters method _names _k _lr _version _method _bound _is_scheduled _traces _compiled _rule_states"
    attributes = {name: value for name, value in old.items() if name not in inner.split()}
    if "method" in old:  # the first release
        names, method, lr = [None] * len(old["parameters"]), old["method"], None
        state = {"k": old["_k"], "rule": flatten(old["_rule_states"])[0]}
    else:
        names, method = old["_names"], old["_method"]
        lr = None if old["_is_scheduled"] or isinstance(method.rule, Groups) else old["_lr"].value.item()
        arrays = [cell.value.numpy() for cells, _ in old["_rule_states"] for cell in cells]
        state = {"k": old["_k"].value.item(), "rule": arrays}
    parts = {"names": names, "parameters": old["parameters"], "method": method, "lr": lr}
    return parts | {"state": state, "attributes": attributes}


def _scheduled(schedule: Any, k: Tensor) -> Tensor:
    def checked(k: np.ndarray) -> float:
        check_number("the step size lr", lr := float(schedule(int(k))))
        return lr

    return number(mg.callback(checked, np.float64(0), k))


def _named(parameters: Any) -> list[tuple[Any, Any]]:
    """Each parameter once, with its dotted name or None."""
    if isinstance(parameters, (Container, dict)):
        leaves, structure = flatten(parameters)
        parameters = zip(structure.paths, leaves)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    pairs = [p if isinstance(p, tuple) and len(p) == 2 and isinstance(p[0], str) else (None, p) for p in listed]
    first: dict[int, Any] = {}
    for pair in pairs:
        first.setdefault(id(pair[1]), pair)
    return list(first.values())


def _is_ours(method: Method) -> bool:
    """Whether the update is known to be pure tensor code. A user's rule may branch, or read what changes."""
    inner = method.rule.groups.values() if isinstance(method.rule, Groups) else ()
    return all(type(m) in vars(methods).values() for m in layers(method)) and all(map(_is_ours, inner))
