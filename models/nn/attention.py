"""Multi-head attention, on sequences of shape (batch, time, features)."""

import math
from typing import Any

import numpy as np

import minigrad as mg
from models.checks import check_flag
from models.nn.layers import Linear
from models.nn.module import Module
from models.nn.parts import Seed, as_input, as_sequences, check_sizes


class Attention(Module):
    """out(softmax(Q Kᵀ / √d) V), in `heads` heads of d = n_features / heads features each (Vaswani et al., 2017).

    Q is `query(x)`; K and V are `key` and `value` of the context, which defaults to x. With `causal`, position i
    attends only to positions up to i.

    >>> layer = Attention(8, heads=2, seed=0)
    >>> is_word = np.array([[True, True, False]])  # the third position is padding
    >>> layer(np.ones((1, 3, 8)), mask=is_word[:, None, :]).shape
    (1, 3, 8)
    """

    def __init__(
        self, n_features: int, heads: int, causal: bool = False, seed: Seed = None, dtype: Any = np.float32
    ) -> None:
        check_sizes(n_features=n_features, heads=heads)
        check_flag("causal", causal)
        if n_features % heads:
            raise ValueError(f"Attention: heads={heads} must divide n_features={n_features}")
        rng = np.random.default_rng(seed)
        layers = [Linear(n_features, n_features, seed=rng, dtype=dtype) for _ in range(4)]
        self.query, self.key, self.value, self.out = layers
        self.heads, self.causal = heads, causal

    def forward(self, x: Any, context: Any = None, mask: Any = None) -> mg.Tensor:
        """What each position of x gathers from the context, in the shape of x.

        True in `mask` means attend. Its axes are (queries, keys), (batch, queries, keys) or (batch, heads, queries,
        keys), and any of them may have length 1. A position with nothing to attend to gathers zeros.
        """
        x = as_sequences(x, self, self.query.weight)
        context = x if context is None else as_sequences(context, self, self.key.weight)
        if len(context) != len(x):
            raise ValueError(f"{self!r} needs a context for each of the {len(x)} sequences, not shape {context.shape}")
        queries, keys, values = map(self._by_head, (self.query(x), self.key(context), self.value(context)))
        scores = queries @ keys.mT * (1 / math.sqrt(queries.shape[-1]))

        allowed: Any = np.tri(*scores.shape[2:]) > 0 if self.causal else True
        if mask is None:
            gathered = mg.softmax(mg.where(allowed, scores, -math.inf) if self.causal else scores) @ values
        else:
            allowed = self._checked(mask, scores.shape) & allowed
            # A softmax over nothing would be 0 / 0. Such a row keeps its scores, and its result is dropped.
            attends = allowed.sum(-1, keepdims=True) > 0
            gathered = mg.where(attends, mg.softmax(mg.where(allowed | ~attends, scores, -math.inf)) @ values, 0)
        return self.out(gathered.transpose(0, 2, 1, 3).reshape(x.shape))

    def _by_head(self, x: mg.Tensor) -> mg.Tensor:
        """(batch, time, features) as (batch, heads, time, features / heads)."""
        batch, time, features = x.shape
        return x.reshape(batch, time, self.heads, features // self.heads).transpose(0, 2, 1, 3)

    def _checked(self, mask: Any, scores: tuple[int, ...]) -> mg.Tensor:
        """The mask as booleans that broadcast against scores of this shape."""
        mask = as_input(mask, self, finite=False)
        if mask.dtype.kind == "f":  # elsewhere such a mask is added to the scores, where 0 means attend
            raise TypeError(f"{self!r} needs a mask of booleans, in which True means attend, not of {mask.dtype}")
        aligned = mask[:, None] if mask.ndim == 3 else mask
        if not 2 <= mask.ndim <= 4 or any(n not in (1, m) for n, m in zip(aligned.shape[::-1], scores[::-1])):
            batch, _, queries, keys = scores
            hint = "; for a mask of each sequence's keys, pass mask[:, None, :]" if mask.shape == (batch, keys) else ""
            raise ValueError(
                f"{self!r} needs a mask that broadcasts to (queries, keys) = {(queries, keys)}, to (batch, queries, "
                f"keys) = {(batch, queries, keys)} or, with the heads, to {scores}, not one of shape {mask.shape}{hint}"
            )
        return aligned.astype(bool)

    def __repr__(self) -> str:
        return f"Attention({len(self.query.weight)}, heads={self.heads}{', causal=True' * bool(self.causal)})"
