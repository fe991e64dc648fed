"""The update rules, for a training loop that you write yourself."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import (
    Container,
    Stateful,
    assign,
    check_training,
    flatten,
    is_observed,
    is_tracing,
    prepare,
    require,
    sandbox,
    unused_flags,
)
from optim.data.checks import check_number
from optim.leaves import number
from optim.methods.first_order.adaptive import ScheduleFree
from optim.methods.first_order.base import Clock, Method, Oracle, State
from optim.methods.first_order.groups import Groups
from optim.methods.first_order.roles import Role, loose_roles, parameters_of_list, parameters_of_tree
from optim.methods.first_order.wrappers import Averaged, Clipped, layers
from optim.run.states import FORMAT, check_format
from optim.run.statistics import estimated_by
from optim.run.step import as_buffer, conform
from optim.schedules import Schedule

FREE_TRACES = 8  # of the update, one for each set of parameters that have gradients
STEPS_PER_TRACE = 100  # that repay each further one


class Slot:
    """A parameter, and in States what the method remembers of it: the rule's state, and its mean under `Averaged`."""

    def __init__(self, parameter: Tensor, memory: object) -> None:
        self.parameter = parameter
        leaves, self.structure = flatten(memory)
        # Zeros take no room until they are written, so a frozen parameter costs nothing.
        self.cells = [mg.State(leaf if isinstance(leaf, Tensor) else as_buffer(leaf)) for leaf in leaves]

    def read(self) -> Any:
        return self.structure.build(cell.value for cell in self.cells)

    def write(self, memory: object) -> None:
        for cell, value in zip(self.cells, self.structure.leaves_of(memory)):
            cell.value = value


class Update:
    """An optimizer's update as a function. It reads none of a subclass's attributes, so those may change freely."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self.optimizer = optimizer

    def __call__(self) -> None:
        self.optimizer._update()

    def __reaches__(self) -> tuple[object, ...]:
        return self.optimizer._stepper, self.optimizer._averaged, self.optimizer._carried


class Optimizer(Stateful):
    """Applies a rule, which may be `Clipped` or `Averaged`, to the gradients that `backward` has left in `parameters`.

    Those are a module, a dict or a list. A module's frozen parameters train once they are thawed. A parameter without
    a gradient is left alone, and the rule counts only the steps that it took. Weight decay skips a module's vectors,
    and those of a dict or a list that has matrices too. Under Nesterov's rules and `ScheduleFree` the parameters hold
    the point at which gradients are taken, and `average()` gives the one to evaluate.

    `zero_grad` and `step` work under `mg.jit`, which then compiles the whole step of training.

    >>> from optim import SGD
    >>> w = Tensor(1.0, requires_grad=True)
    >>> opt = Optimizer([w], SGD(0.25))
    >>> opt.zero_grad(); (w * w).backward(); opt.step()
    >>> w.item()
    0.5
    """

    _method: Method  # as it was given
    _averaged: Averaged | None  # the average that it takes
    _stepper: Method  # and all the rest of it, bound to the parameters' roles

    def __init__(self, parameters: Iterable[Tensor | tuple[str, Tensor]] | Container, method: Method) -> None:
        is_tree = isinstance(parameters, (Container, dict))
        tensors, roles = parameters_of_tree(parameters) if is_tree else parameters_of_list(parameters)
        if all(role.is_frozen for role in roles):
            raise ValueError("Optimizer needs Tensors with requires_grad=True, such as model.parameters()")
        self._start(tensors, roles, method, parameters if is_tree else None)

    def _start(self, tensors: list[Tensor], roles: list[Role], method: Method, tree: object) -> None:
        self._roles, self._tree, self._slots = roles, tree, []
        # All that a step changes is in cells, which a compiled step carries.
        self._counts = mg.State(np.zeros(len(tensors) + 1))  # the steps of each parameter, and last of the optimizer
        self._lr = mg.State(math.nan)  # a number that was assigned in place of the method's
        self._weight = mg.State(0.0)  # of an average
        self.method = method
        with mg.no_grad():
            first = self._stepper.initial_state([p.detach() for p in tensors])["rule"]
        mean = lambda x: mg.zeros_like(x, np.float64) if self._averaged else None
        self._slots = [Slot(p, (state, mean(p))) for p, state in zip(tensors, first)]
        # Running statistics must suit the averaged weights, so they are averaged with them.
        states = flatten(tree)[1].states if self._averaged else []
        self._statistics = {s: mg.State(s.value.astype(np.float64)) for s in states if s.dtype.kind == "f"}
        own = self._counts, self._lr, *self._statistics, *self._cells_of_average()
        frozen = tuple(role.is_frozen for role in roles)
        self._carried = frozen, *own, *tensors, *(cell for slot in self._slots for cell in slot.cells)

    @property
    def parameters(self) -> list[Tensor]:
        """The Tensors that it trains, with any that were frozen only after they were given."""
        return [slot.parameter for slot, is_active in zip(self._slots, self._active()) if is_active]

    @property
    def _k(self) -> Tensor:
        return number(self._counts.value[-1])

    def _trains(self) -> list[bool]:
        return [slot.parameter.requires_grad for slot in self._slots]

    def _active(self) -> list[bool]:
        return [trains or not role.is_frozen for trains, role in zip(self._trains(), self._roles)]

    @property
    def method(self) -> Method:
        """The rule. Another that keeps the same kind of state can be assigned."""
        is_assigned = not is_tracing() and not math.isnan(self._lr.value.item())
        return self._method.with_lr(self.lr) if is_assigned else self._method

    @method.setter
    def method(self, method: Method) -> None:
        averaged, stepper = _split(method)
        if isinstance(method.rule, Groups) and not all(role.name for role in self._roles):
            raise ValueError("Groups goes by name: give Optimizer the module itself, or model.named_parameters()")
        stepper = stepper.for_leaves(self._roles)
        if self._slots and (averaged is None) != (self._averaged is None):
            raise ValueError("an Optimizer averages from its first step or not at all; make a new one")
        self._method, self._stepper, self._averaged = method, stepper, averaged
        self._lr.value = math.nan
        self._traces = 0

    @property
    def lr(self) -> Any:
        """The size of the next step; under `Groups`, a factor on those of all groups, which starts at 1.

        Assign a number, which may be 0, or a schedule. The rule's state is kept.
        """
        lr = self._step_size(self._k)
        return lr if is_tracing() else lr.item()

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        if callable(lr):
            self.method = self._method.with_lr(lr)
        elif isinstance(lr, Tensor) and is_tracing():
            message = "the step size lr must be non-negative and finite"
            self._lr.value = require(lr, (lr >= 0) & (lr < math.inf), message)
        else:
            check_number("the step size lr", lr := lr.item() if isinstance(lr, Tensor) else lr)
            self._lr.value = float(lr)

    @property
    def state(self) -> State:
        """The step count, the rule's arrays and an assigned `lr`, as a tree for `mg.save`. Assign it to go on."""
        k, lr, counts = int(self._k), self._lr.value.item(), self._counts.value.numpy()[:-1].astype(int)
        counts[(counts == 0) & ~np.array(self._active())] = -1
        return {
            "format": FORMAT,
            "k": k,
            "rule": [as_buffer(cell.value) for cell in self._cells(counts)],
            "keeps": self._method.rule.keeps,
            "lr": None if math.isnan(lr) else lr,
            "counts": None if np.array_equal(counts, self._usual_counts(k)) else counts,
        }

    @state.setter
    def state(self, state: State) -> None:
        if not isinstance(state, dict) or not state.keys() >= {"k", "rule"}:
            raise TypeError("state must be the `state` of an Optimizer")
        check_format(state, "this state")
        k, lr = int(state["k"]), state.get("lr")
        counts = self._usual_counts(k) if state.get("counts") is None else np.asarray(state["counts"])
        cells = self._cells(counts) if len(counts) == len(self._slots) else None
        is_foreign = cells and state.get("keeps", self._method.rule.keeps) != self._method.rule.keeps
        if cells is None or is_foreign or list(map(np.shape, state["rule"])) != [cell.shape for cell in cells]:
            raise ValueError("this state belongs to another rule, or to parameters of other shapes")
        values = [np.array(new, cell.dtype) for new, cell in zip(state["rule"], cells)]
        if lr is not None:
            self.lr = lr
        self._counts.value = np.append(np.maximum(counts, 0), k)
        for cell, value in zip(cells, values):
            cell.value = value

    def _usual_counts(self, k: int) -> np.ndarray:
        """The steps of each parameter if none was missed and none was thawed. -1 stands for no state at all."""
        return np.array([-1 if role.is_frozen else k for role in self._roles])

    def _cells(self, counts: np.ndarray) -> list[mg.State]:
        kept = [slot for slot, count in zip(self._slots, counts) if count >= 0]
        return [cell for slot in kept for cell in slot.cells] + self._cells_of_average()

    def _cells_of_average(self) -> list[mg.State]:
        return [self._weight, *self._statistics.values()] if self._averaged else []

    def zero_grad(self) -> None:
        """Set each parameter's `.grad` to None."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Move each parameter that has a gradient and is not frozen. If that fails, nothing changes."""
        check_training("Optimizer.step()")
        update = None if is_tracing() or is_observed() else self._compiled_update()
        if update is None:
            self._update()
        else:
            update()

    def _compiled_update(self) -> Any:
        """None for a rule that cannot be traced, and while other parameters have gradients at each step."""
        if self._traces > FREE_TRACES and self._traces > FREE_TRACES + self._k.item() / STEPS_PER_TRACE:
            return None
        try:
            update = prepare(Update(self))
        except mg.TraceError:
            return None
        self._traces += update.is_new
        return update

    def average(self, *inputs: object) -> Any:
        """The point to evaluate: the mean under `Averaged` or `ScheduleFree`. The parameters stay as they are.

        It is a new module, or else a dict or a list of arrays. Given `inputs` of the module, such as a few hundred
        training rows, the statistics of its batch norms are measured on those. Without, `Averaged` averages them too,
        which comes near once the average has forgotten its start.
        """
        if not _has_average(self._method):
            raise ValueError(f"{self._method!r} keeps no average; wrap it, as in Averaged(method, decay=0.99)")
        places = np.flatnonzero(self._trains() & (self._counts.value.numpy()[:-1] > 0)).tolist()
        means = [self._slots[i].read()[1] for i in places] if self._averaged else self._answer(places)
        new = {slot.parameter: slot.parameter.numpy().copy() for slot in self._slots}
        for i, mean in zip(places, means):
            new[self._slots[i].parameter][...] = mean.numpy()
        if inputs and not callable(self._tree):
            raise TypeError("average(inputs) runs the module, so give Optimizer the module itself")
        if self._tree is None:
            return list(new.values())

        def replaced(leaf: Any, in_module: bool) -> Any:
            if isinstance(leaf, mg.State):
                is_averaged = leaf in self._statistics and self._k > 0
                return leaf.holding(self._statistics[leaf].value.astype(leaf.dtype) if is_averaged else leaf.value)
            if not isinstance(leaf, Tensor):
                return leaf
            value = new.get(leaf, leaf.numpy())
            return Tensor(value, leaf.requires_grad, leaf.name) if in_module else value

        leaves, structure = flatten(self._tree, buffers=True)
        point = structure.build(map(replaced, leaves, structure.in_container))
        if inputs:
            _measure_statistics(point, self._tree, inputs)
        return point

    def _state_of(self, places: Iterable[int]) -> State:
        slots = [self._slots[i] for i in places]
        return {"x": [slot.parameter.detach() for slot in slots], "rule": [slot.read()[0] for slot in slots]}

    def _answer(self, places: Sequence[int]) -> list[Tensor]:
        return self._stepper.among(places).answer(self._state_of(places))

    def _update(self) -> None:
        training = [i for i, trains in enumerate(self._trains()) if trains]
        moving = [i for i in training if self._slots[i].parameter.grad is not None]
        if not moving:
            raise RuntimeError("no parameter has a gradient; call backward() before step()")
        slots, counts, clock = [self._slots[i] for i in moving], self._counts.value, self._clock()
        g = [
            slot.parameter.grad if is_tracing() else Tensor(np.asarray(slot.parameter.stored_grad())) for slot in slots
        ]
        before = self._answer(training) if self._averaged else []
        old, own_clock = self._state_of(moving), clock._replace(counts=[number(counts[i]) for i in moving])
        new = conform(self._stepper.among(moving).next_state(old, Oracle(lambda x: g, lambda x, lr: x), own_clock), old)

        places = np.arange(len(counts))
        steps_taken: Any = np.isin(places, [*moving, len(self._slots)]).astype(float)
        for j, (slot, is_unused) in enumerate(zip(slots, unused_flags(g))):
            x, state = new["x"][j], new["rule"][j]
            if is_unused is not None:  # eagerly it would have had no gradient
                x, state = _chosen(is_unused, (old["x"][j], old["rule"][j]), (x, state))
                steps_taken = mg.where(is_unused & (places == moving[j]), 0, steps_taken)
            assign(slot.parameter, x)
            slot.write((state, slot.read()[1]))
        if self._averaged:
            self._update_average(self._averaged, training, before, clock)
        self._counts.value = counts + steps_taken

    def _update_average(self, averaged: Averaged, places: list[int], before: list[Tensor], clock: Clock) -> None:
        share, self._weight.value = averaged.share(self._weight.value, clock)
        for i, start, x in zip(places, before, self._answer(places)):
            state, mean = self._slots[i].read()
            mean = mg.where(self._counts.value[i] == 0, start, mean)  # it may have been loaded, or thawed, since
            self._slots[i].write((state, mean + share * (x - mean)))
        for state, cell in self._statistics.items():
            mean = mg.where(clock.k == 0, state.value, cell.value)
            cell.value = mean + share * (state.value - mean)

    def _clock(self) -> Clock:
        k = self._k
        lr = self._step_size(k)
        next_lr = self._step_size(k + 1) if self._averaged and self._averaged.needs_next_lr else lr
        return Clock(k, lr, next_lr, [_step_size(rate, k, math.nan) for rate in self._stepper.rule.schedules])

    def _step_size(self, k: Tensor) -> Tensor:
        return _step_size(self._stepper.rule.lr, k, self._lr.value)

    def __reaches__(self) -> tuple[object, ...]:
        """All that a compiled step reads of this optimizer, with whatever a subclass has added."""
        has_added = len(vars(self)) > len(_OWN_ATTRIBUTES)
        return self._stepper, self._averaged, self._carried, self._attributes() if has_added else None

    def _attributes(self) -> State:
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __setattr__(self, name: str, value: object) -> None:
        is_new = name[0] != "_" and not hasattr(type(self), name) and "_method" in vars(self)
        if is_new and any(name in vars(m) for m in layers(self._method)):
            raise AttributeError(f"{name} belongs to the method, which is frozen; assign another to `method`")
        super().__setattr__(name, value)

    def __getstate__(self) -> State:
        """The parts that docs/reference/files.md states. `attributes` are those that a subclass or a user has added."""
        return {
            "parameters": [slot.parameter for slot in self._slots],
            "roles": [role._asdict() for role in self._roles],
            "method": self._method,
            "tree": self._tree if _has_average(self._method) else None,
            "state": self.state,
            "attributes": self._attributes(),
        }

    def __setstate__(self, pickled: State) -> None:
        parts = pickled if "roles" in pickled else _from_old_pickle(pickled)
        self._start(parts["parameters"], [Role(**role) for role in parts["roles"]], parts["method"], parts["tree"])
        self.state = parts["state"]
        vars(self).update(parts["attributes"])

    _counted_update = _update  # pickles of the second release look this name up as they are read


_OWN_ATTRIBUTES = {
    "_roles", "_tree", "_slots", "_counts", "_lr", "_weight", "_method", "_stepper", "_averaged", "_traces",
    "_carried", "_statistics",
}  # fmt: skip


def _from_old_pickle(old: State) -> State:
    """The first two releases pickled an optimizer's attributes as such."""
    inner = "parameters method _names _k _lr _version _method _bound _is_scheduled _traces _compiled _rule_states"
    parameters = old["parameters"]
    if "method" in old:  # the first release
        names, method = [None] * len(parameters), old["method"]
        state = {"k": old["_k"], "rule": flatten(old["_rule_states"])[0]}
    else:
        names, method = old["_names"], old["_method"]
        arrays = [cell.value.numpy() for cells, _ in old["_rule_states"] for cell in cells]
        state = {"k": old["_k"].value.item(), "rule": arrays}
        if not old["_is_scheduled"] and not isinstance(method.rule, Groups):
            state["lr"] = old["_lr"].value.item()
            method = method.with_lr(state["lr"])
    roles = [role._asdict() for role in loose_roles(names, parameters)]
    attributes = {name: value for name, value in old.items() if name not in inner.split()}
    parts = {"parameters": parameters, "roles": roles, "method": method, "tree": None}
    return parts | {"state": state, "attributes": attributes}


def _split(method: Method) -> tuple[Averaged | None, Method]:
    """The average that a method takes, if any, and the method without it."""
    *wrappers, rule = layers(method)
    averages = [wrapper for wrapper in wrappers if isinstance(wrapper, Averaged)]
    clips = [wrapper for wrapper in wrappers if isinstance(wrapper, Clipped)]
    is_rule = isinstance(rule, Method) and rule is rule.rule and not rule.rule.remembers
    if not is_rule or len(averages) > 1 or len(averages + clips) < len(wrappers):
        raise TypeError(f"Optimizer takes an update rule such as SGD or Adam; run {method!r} with minimize")
    if method.rule.lr is None:
        raise ValueError("Optimizer does not see the problem, so it cannot derive a step size; give an lr")
    for clip in reversed(clips):
        rule = replace(clip, method=rule)
    return averages[0] if averages else None, rule


def _has_average(method: Method) -> bool:
    """Whether the point to evaluate is another than the one that the parameters hold."""
    rules = method.rule.groups.values() if isinstance(method.rule, Groups) else []
    kinds = Averaged, ScheduleFree
    return any(isinstance(layer, kinds) for layer in layers(method)) or any(map(_has_average, rules))


def _measure_statistics(module: Any, trained: Any, inputs: tuple[object, ...]) -> None:
    """Give the running statistics of an averaged module the values that they tend to on these inputs."""

    def after_pass(number: int, point: Any, old: list[np.ndarray]) -> list[np.ndarray]:
        own = flatten(point)[1].states
        with mg.no_grad(), sandbox((number,)):
            for state, value in zip(own, old):
                state.value = value
            point(*inputs)
            return [state.value.numpy() for state in own]

    states = flatten(module)[1].states
    for state, value in zip(states, estimated_by(after_pass, module, trained, [s.value.numpy() for s in states], 1)):
        state.value = value


def _chosen(condition: Tensor, first: object, second: object) -> Any:
    return mg.tree_map(lambda a, b: mg.where(condition, a, b), first, second)


def _step_size(lr: Any, k: Tensor, assigned: Tensor | float) -> Tensor:
    """The size of step k, unless another is `assigned`. A schedule is Python, so compiled code calls back for it."""

    def scheduled(k: np.ndarray, assigned: np.ndarray) -> float:
        check_number("the step size lr", size := float(lr(int(k)) if math.isnan(assigned) else assigned))
        return size

    if callable(lr):
        return number(mg.callback(scheduled, np.float64(0), k, assigned))
    return number(mg.where(mg.isnan(assigned), number(lr), assigned))
