"""A rule for each group of parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Self

from optim.leaves import Leaves, number
from optim.methods.first_order.base import Clock, Method, Oracle, Rule, State
from optim.methods.first_order.roles import Role
from optim.methods.first_order.wrappers import Clipped, layers
from optim.penalties import Penalty


@dataclass(frozen=True)
class Groups(Rule):
    """Each parameter follows the rule of the first pattern that its dotted name matches.

    In a pattern `*` stands for any text, dots included. A rule has its own step size or schedule, and may be `Clipped`,
    which then caps the gradient of its group. The wrappers go around the whole, as in `Averaged(Groups(...))`.

    >>> import optim
    >>> method = Groups({"body.*": optim.SGD(0.25), "*": optim.SGD(1.0)})
    >>> x = optim.minimize(lambda p: p["body"][0] + p["head"], {"body": (0.0,), "head": 0.0}, method, steps=1).x
    >>> float(x["body"][0]), float(x["head"])
    (-0.25, -1.0)
    """

    groups: Mapping[str, Method]
    owners: tuple[int | None, ...] = field(default=(), init=False, repr=False, compare=False)  # the group of each leaf
    lr = 1.0  # a factor on the groups' own step sizes, which `Richardson` and `Optimizer.lr` change

    def __post_init__(self) -> None:
        if not isinstance(self.groups, Mapping) or not self.groups or not all(type(p) is str for p in self.groups):
            raise TypeError('Groups takes a dict from patterns to rules, such as {"body.*": Adam(1e-4), "*": Adam()}')
        object.__setattr__(self, "groups", dict(self.groups))
        for pattern, method in self.groups.items():
            *around, rule = layers(method)
            is_rule = isinstance(rule, Rule) and type(rule).estimate is Rule.estimate and not isinstance(rule, Groups)
            if not is_rule or not all(isinstance(wrapper, Clipped) for wrapper in around):
                raise TypeError(f"the group {pattern!r} needs an update rule such as SGD or Adam, not {method!r}")
            if method.rule.lr is None:
                raise ValueError(f"no step size can be derived for a group; give {pattern!r} an lr")

    @property
    def default_batch(self) -> int | None:  # type: ignore[override]
        return max(method.rule.default_batch or 0 for method in self.groups.values()) or None

    @property
    def schedules(self) -> list[Any]:
        return [method.rule.lr for method in self.groups.values()]

    @property
    def keeps(self) -> str:
        return "; ".join(f"{pattern}: {method.rule.keeps}" for pattern, method in self.groups.items())

    def honours(self, penalty: Penalty) -> bool:
        # A penalty that ties the groups together, as a ball does, needs one step size.
        return penalty.is_separable and all(method.honours(penalty) for method in self.groups.values())

    def for_leaves(self, roles: Sequence[Role]) -> Self:
        matches = [[fnmatchcase(role.name, pattern) for pattern in self.groups] for role in roles]
        known = ", ".join(repr(role.name) for role in roles[:12]) + (", …" if len(roles) > 12 else "")
        for pattern, hits in zip(self.groups, zip(*matches)):
            if not any(hits):
                raise ValueError(f"the pattern {pattern!r} matches no parameter; those that train are named {known}")
        for role, row in zip(roles, matches):
            if not any(row) and not role.is_frozen:
                raise ValueError(f'no pattern matches the parameter {role.name!r}; add the pattern "*", or freeze it')
        owners = tuple(row.index(True) if any(row) else None for row in matches)
        groups = {
            pattern: method.for_leaves([role for role, owner in zip(roles, owners) if owner == group])
            for group, (pattern, method) in enumerate(self.groups.items())
        }
        return self.changed(groups=groups, owners=owners)

    def among(self, places: Sequence[int]) -> Self:
        groups, patterns = dict(self.groups), list(self.groups)
        for group, method, own in self._members():
            groups[patterns[group]] = method.among([i for i, place in enumerate(own) if place in places])
        return self.changed(groups=groups, owners=tuple(self.owners[place] for place in places))

    def _members(self) -> Iterator[tuple[int, Method, list[int]]]:
        """The number and the method of each group that has leaves, and the places of those."""
        for group, method in enumerate(self.groups.values()):
            if places := [place for place, owner in enumerate(self.owners) if owner == group]:
                yield group, method, places

    def initial_state(self, x: Leaves) -> State:
        states: list[Any] = [()] * len(x)
        for _, method, places in self._members():
            states = _placed(states, places, method.initial_state(_picked(x, places))["rule"])
        return {"x": x, "rule": states}

    def next_state(self, state: State, oracle: Oracle, clock: Clock) -> State:
        if None in self.owners:
            raise ValueError('a parameter that no pattern matches has been thawed; add the pattern "*"')
        g, new = oracle.gradient(state["x"]), {name: list(leaves) for name, leaves in state.items()}
        for group, method, places in self._members():
            lr = number(clock.lr * clock.rates[group])
            own_clock = Clock(clock.k, lr, lr, counts=clock.counts and _picked(clock.counts, places))
            own_oracle = _restricted(oracle, state["x"], g, places)
            for name, leaves in method.next_state(_part(state, places), own_oracle, own_clock).items():
                new[name] = _placed(new[name], places, leaves)
        return new

    def iterate(self, state: State) -> Leaves:
        return self._joined(state, lambda method, part: method.iterate(part))

    def answer(self, state: State) -> Leaves:
        return self._joined(state, lambda method, part: method.answer(part))

    def _joined(self, state: State, point: Callable[[Method, State], Leaves]) -> Leaves:
        """A point of which each group gives its own leaves."""
        x = state["x"]
        for _, method, places in self._members():
            x = _placed(x, places, point(method, _part(state, places)))
        return x

    def update(self, *args: Any) -> Any:  # type: ignore[override]
        raise TypeError("Groups has no update of its own: each group's rule has")


def _picked(leaves: Sequence[Any], places: list[int]) -> Leaves:
    return [leaves[place] for place in places]


def _part(state: State, places: list[int]) -> State:
    return {name: _picked(leaves, places) for name, leaves in state.items()}


def _placed(leaves: Leaves, places: list[int], part: Leaves) -> Leaves:
    new = dict(zip(places, part))
    return [new.get(place, leaf) for place, leaf in enumerate(leaves)]


def _restricted(oracle: Oracle, x: Leaves, g: Leaves, places: list[int]) -> Oracle:
    """The problem as one group sees it, with the gradient already taken."""
    prox = lambda part, lr: _picked(oracle.prox(_placed(x, places, part), lr), places)
    return Oracle(lambda _: _picked(g, places), prox)
