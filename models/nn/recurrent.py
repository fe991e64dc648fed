"""Recurrent layers, on sequences of shape (batch, time, features)."""

import math
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import require
from models.nn.module import Module
from models.nn.parts import Seed, as_input, as_sequences, check_sizes, parameter


class Recurrent(Module):
    """The loop that recurrent layers share. A subclass gives its number of gates, its state's parts and one `_turn`.

    The gates lie side by side in the columns of the weights. All parameters start uniform within ±1/√n_hidden.
    """

    _gates: int
    _parts: tuple[str, ...] = ("h",)  # the first is the output

    def __init__(self, n_in: int, n_hidden: int, seed: Seed = None, dtype: Any = np.float32) -> None:
        check_sizes(n_in=n_in, n_hidden=n_hidden)
        rng, limit, width = np.random.default_rng(seed), 1 / math.sqrt(n_hidden), self._gates * n_hidden
        self.weight_in = parameter(rng.uniform(-limit, limit, (n_in, width)), "weight_in", dtype)
        self.weight_hidden = parameter(rng.uniform(-limit, limit, (n_hidden, width)), "weight_hidden", dtype)
        self.bias_in = parameter(rng.uniform(-limit, limit, width), "bias_in", dtype)
        self.bias_hidden = parameter(rng.uniform(-limit, limit, width), "bias_hidden", dtype)

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> tuple[mg.Tensor, ...]:
        """The next state, given what the input and the last output add to the gates."""
        raise NotImplementedError

    def forward(self, x: Any, state: Any = None, lengths: Any = None) -> tuple[mg.Tensor, Any]:
        """The output of every turn, (batch, time, n_hidden), and the last state. `state` is the first, or else zeros.

        With `lengths`, each sequence stops at its own: its state stays as it was then, and its later outputs are 0.
        """
        x = as_sequences(x, self, self.weight_in, finite=lengths is None)
        first = self._first_state(state, len(x))
        running = None if lengths is None else self._running(lengths, *x.shape[:2])
        x = x.transpose(1, 0, 2)
        if running is not None:
            x = mg.where(running, x, 0)  # so that not even a NaN in the padding reaches a gradient

        def turn(old: tuple[mg.Tensor, ...], row: Any) -> tuple[tuple[mg.Tensor, ...], mg.Tensor]:
            from_input, is_running = row
            new = self._turn(from_input, old[0] @ self.weight_hidden + self.bias_hidden, *old)
            if is_running is not None:
                new = tuple(mg.where(is_running, now, before) for now, before in zip(new, old))
            return new, new[0]

        # The inputs of all turns are projected at once: one tall product costs less than many short ones.
        last, outputs = mg.scan(turn, first, (x @ self.weight_in + self.bias_in, running))
        if running is not None:
            outputs = mg.where(running, outputs, 0)
        last = tuple(as_input(part, self, finite=False) for part in last)
        return mg.transpose(outputs, (1, 0, 2)), last if len(last) > 1 else last[0]

    def _first_state(self, state: Any, batch: int) -> tuple[mg.Tensor, ...]:
        shape, dtype = (batch, len(self.weight_hidden)), self.weight_hidden.dtype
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

    def _running(self, lengths: Any, batch: int, time: int) -> mg.Tensor:
        """Whether each sequence still runs at each turn, in the shape (time, batch, 1)."""
        lengths = as_input(lengths, self, finite=False)
        if lengths.shape != (batch,):
            raise ValueError(f"{self!r} needs lengths of shape ({batch},), one for each sequence, not {lengths.shape}")
        is_valid = (lengths >= 0) & (lengths <= time) & (lengths % 1 == 0)
        lengths = require(lengths, is_valid, f"the lengths given to {self!r} must be whole numbers from 0 to {time}")
        return np.arange(time).reshape(time, 1, 1) < lengths[:, None]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.weight_in)}, {len(self.weight_hidden)})"


class GRU(Recurrent):
    """The gated recurrent unit (Cho et al., 2014), with PyTorch's equations and its order of gates: r, z, n.

    With a = x @ weight_in + bias_in and b = h @ weight_hidden + bias_hidden, each cut into three, a turn is

        r = σ(a₁ + b₁),  z = σ(a₂ + b₂),  n = tanh(a₃ + r·b₃),  h ← (1 − z)·n + z·h

    >>> outputs, last = GRU(3, 8, seed=0)(np.ones((2, 5, 3)), lengths=[5, 2])
    >>> outputs.shape, last.shape
    ((2, 5, 8), (2, 8))
    """

    _gates = 3

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> tuple[mg.Tensor, ...]:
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

    def _turn(self, from_input: mg.Tensor, from_hidden: mg.Tensor, *state: mg.Tensor) -> tuple[mg.Tensor, ...]:
        admit, keep, candidate, show = np.split(from_input + from_hidden, 4, axis=1)
        cell = mg.sigmoid(keep) * state[1] + mg.sigmoid(admit) * mg.tanh(candidate)
        return mg.sigmoid(show) * mg.tanh(cell), cell
