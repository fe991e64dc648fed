"""Recurrent layers, on sequences of shape (batch, time, features)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike
from models.checks import check_flag
from models.nn.module import Module
from models.nn.parts import (
    Seed,
    as_generator,
    as_input,
    as_running,
    as_sequences,
    changed_settings,
    check_sizes,
    parameter,
)

Parts = tuple[mg.Tensor, ...]  # of a state; the first is the output


class Recurrent(Module):
    """The loop that recurrent layers share. A subclass gives its number of gates, its state's parts and one `_turn`.

    The gates lie side by side in the columns of the weights. All parameters start uniform within ±1/√n_hidden. Their
    names end in "_l1", "_l2", … in the further `layers`, and in "_reverse" for the direction that reads backwards.
    """

    _gates: int
    _parts: tuple[str, ...] = ("h",)
    _ranks: ClassVar = {"weight_in": 2, "weight_hidden": 2, "bias_in": 1, "bias_hidden": 1}
    _holds_tables = False
    layers, bidirectional = 1, False  # of a pickled layer that has no such settings
    weight_in: mg.Tensor
    weight_hidden: mg.Tensor

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
        *,
        layers: int = 1,
        bidirectional: bool = False,
    ) -> None:
        check_sizes(n_in=n_in, n_hidden=n_hidden, layers=layers)
        check_flag("bidirectional", bidirectional)
        self.layers, self.bidirectional = int(layers), bool(bidirectional)
        rng, limit, width = as_generator(seed), 1 / math.sqrt(n_hidden), self._gates * n_hidden
        for layer, is_reversed in self._sweeps():
            n_inputs = n_hidden * (1 + self.bidirectional) if layer else n_in
            shapes = {"weight_in": (n_inputs, width), "weight_hidden": (n_hidden, width)}
            for stem, shape in (shapes | {"bias_in": (width,), "bias_hidden": (width,)}).items():
                name = stem + suffix(layer, is_reversed)
                setattr(self, name, parameter(rng.uniform(-limit, limit, shape), name, dtype))

    def _sweeps(self) -> list[tuple[int, bool]]:
        """The layer of each pass over the sequences, and whether it reads backwards, in the order of their states."""
        directions = (False, True) if self.bidirectional else (False,)
        return [(layer, is_reversed) for layer in range(self.layers) for is_reversed in directions]

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> Parts:
        """The next state, given what the input and the last output add to the gates."""
        raise NotImplementedError

    def forward(
        self, x: TensorLike, state: TensorLike | Sequence[TensorLike] | None = None, lengths: TensorLike | None = None
    ) -> tuple[mg.Tensor, mg.Tensor | Parts]:
        """The output of every turn, (batch, time, n_hidden), and the last state. `state` is the first, or else zeros.

        With `lengths`, each sequence stops at its own: its state stays as it was then, and its later outputs are 0.
        With several layers or directions, a state has shape (layers·directions, batch, n_hidden). The outputs are
        those of the last layer, with the two directions side by side.
        """
        x = as_sequences(x, self, self.weight_in, finite=lengths is None)
        first, sweeps = self._first_state(state, len(x)), self._sweeps()
        running = None if lengths is None else as_running(lengths, self, *x.shape[:2]).T[..., None]
        x = x.transpose(1, 0, 2)
        if running is not None:
            x = mg.where(running, x, 0)  # so that not even a NaN in the padding reaches a gradient

        states, outputs = [], []
        for i, (layer, is_reversed) in enumerate(sweeps):
            own = first if len(sweeps) == 1 else tuple(part[i] for part in first)
            output, last = self._sweep(x, own, running, layer, is_reversed)
            states.append(last)
            outputs.append(output)
            if is_reversed == self.bidirectional:  # the layer is through
                x, outputs = mg.concatenate(outputs, -1) if is_reversed else output, []
        last = states[0] if len(sweeps) == 1 else tuple(map(mg.stack, zip(*states)))
        return x.transpose(1, 0, 2), last if len(last) > 1 else last[0]

    def _sweep(
        self, x: mg.Tensor, first: Parts, running: mg.Tensor | None, layer: int, is_reversed: bool
    ) -> tuple[mg.Tensor, Parts]:
        """One pass over x, whose first axis is the time. Backwards, the state waits until the padding is past."""
        names = [stem + suffix(layer, is_reversed) for stem in Recurrent._ranks]
        weight_in, weight_hidden, bias_in, bias_hidden = (getattr(self, name) for name in names)
        in_order = lambda sequence: sequence[::-1] if is_reversed and sequence is not None else sequence

        def turn(old: Parts, row: tuple[mg.Tensor, mg.Tensor | None]) -> tuple[Parts, mg.Tensor]:
            from_input, is_running = row
            new = self._turn(from_input, old[0] @ weight_hidden + bias_hidden, *old)
            if is_running is not None:
                new = tuple(mg.where(is_running, now, before) for now, before in zip(new, old))
            return new, new[0]

        # The inputs of all turns are projected at once: one tall product costs less than many short ones.
        last, outputs = mg.scan(turn, first, (in_order(x) @ weight_in + bias_in, in_order(running)))
        outputs = as_input(in_order(outputs), self, finite=False)
        if running is not None:
            outputs = mg.where(running, outputs, 0)
        return outputs, tuple(as_input(part, self, finite=False) for part in last)

    def _first_state(self, state: Any, batch: int) -> Parts:
        count, dtype = len(self._sweeps()), self.weight_hidden.dtype
        shape = (count,) * (count > 1) + (batch, len(self.weight_hidden))
        if state is None:
            return (mg.Tensor(np.zeros(shape, dtype)),) * len(self._parts)
        is_group = isinstance(state, tuple) or (isinstance(state, list) and len(self._parts) > 1)
        parts = tuple(as_input(part, self, dtype) for part in (state if is_group else [state]))
        shapes = [part.shape for part in parts]
        if shapes != [shape] * len(self._parts):
            wanted = f"({', '.join(self._parts)}), each" if len(self._parts) > 1 else "h"
            raise ValueError(
                f"{self!r} needs the state {wanted} of shape {shape}, not {' and '.join(map(str, shapes))}"
            )
        return parts

    def __repr__(self) -> str:
        options = changed_settings(self, layers=1, bidirectional=False)
        return f"{type(self).__name__}({self.weight_in.shape[-2]}, {self.weight_hidden.shape[-2]}{options})"


def suffix(layer: int, is_reversed: bool) -> str:
    """How the names of one sweep's parameters end."""
    return (f"_l{layer}" if layer else "") + ("_reverse" if is_reversed else "")


class GRU(Recurrent):
    """The gated recurrent unit (Cho et al., 2014), with PyTorch's equations and its order of gates: r, z, n.

    With a = x @ weight_in + bias_in and b = h @ weight_hidden + bias_hidden, each cut into three, a turn is

        r = σ(a₁ + b₁),  z = σ(a₂ + b₂),  n = tanh(a₃ + r·b₃),  h ← (1 − z)·n + z·h

    >>> outputs, last = GRU(3, 8, seed=0)(np.ones((2, 5, 3)), lengths=[5, 2])
    >>> outputs.shape, last.shape
    ((2, 5, 8), (2, 8))
    """

    _gates = 3

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> Parts:
        a, b = np.split(from_input, 3, axis=1), np.split(from_hidden, 3, axis=1)
        reset, update = mg.sigmoid(a[0] + b[0]), mg.sigmoid(a[1] + b[1])
        candidate = mg.tanh(a[2] + reset * b[2])
        return (candidate + update * (state[0] - candidate),)


class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with PyTorch's order of gates. Its state is (h, c).

    With x @ weight_in + bias_in + h @ weight_hidden + bias_hidden cut into i, f, g and o, a turn is

        c ← σ(f)·c + σ(i)·tanh(g),  h ← σ(o)·tanh(c)

    >>> outputs, (h, c) = LSTM(3, 8, seed=0)(np.ones((2, 5, 3)))
    >>> outputs.shape, h.shape, c.shape
    ((2, 5, 8), (2, 8), (2, 8))
    """

    _gates = 4
    _parts = ("h", "c")

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> Parts:
        admit, keep, candidate, show = np.split(from_input + from_hidden, 4, axis=1)
        cell = mg.sigmoid(keep) * state[1] + mg.sigmoid(admit) * mg.tanh(candidate)
        return mg.sigmoid(show) * mg.tanh(cell), cell
