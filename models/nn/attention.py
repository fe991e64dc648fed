"""Multi-head attention and the transformer's block, on sequences of shape (batch, time, features)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad.extend import TensorLike, require
from models.checks import check_flag, check_share
from models.nn.layers import Activation, Linear, activation_of, dropped
from models.nn.module import Module
from models.nn.normalization import LayerNorm
from models.nn.parts import Seed, as_generator, as_input, as_running, as_sequences, changed_settings, check_sizes

ROTARY_BASE = 10_000  # the slowest pair of features turns by about one radian in so many positions


class Cache(NamedTuple):
    """The keys and values of the positions so far, (batch, max_length, features), and how many each sequence has."""

    keys: TensorLike
    values: TensorLike
    length: TensorLike


class Attention(Module):
    """out(softmax(Q Kᵀ / √d) V), in `heads` heads of d = n_features / heads features each (Vaswani et al., 2017).

    Q is `query(x)`; K and V are `key` and `value` of the context, which defaults to x. The queries stand at the last
    positions of the context. With `causal`, each attends only to the positions up to its own. With `rotary`,
    features 2i and 2i + 1 of each head of Q and K turn by the angle position·10000^(−2i/d), so that a score depends on
    the distance between two positions (Su et al., 2021). In training, `dropout` falls on the softmax.

    >>> layer = Attention(8, heads=2, causal=True, seed=0)
    >>> layer(np.ones((1, 3, 8)), lengths=[2]).shape  # the third position is padding
    (1, 3, 8)
    >>> y, cache = layer(np.ones((1, 3, 8)), cache=layer.new_cache(1, max_length=10))
    >>> cache.length
    Tensor([3])
    """

    rotary, dropout = False, 0.0  # of a pickled layer that has no such settings

    def __init__(
        self,
        n_features: int,
        heads: int,
        causal: bool = False,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
        *,
        rotary: bool = False,
        dropout: float = 0,
    ) -> None:
        check_sizes(n_features=n_features, heads=heads)
        check_flag("causal", causal)
        check_flag("rotary", rotary)
        check_share("dropout", dropout)
        if n_features % heads:
            raise ValueError(f"Attention: heads={heads} must divide n_features={n_features}")
        if rotary and n_features // heads % 2:
            raise ValueError(f"rotary=True turns pairs of features, but each head has {n_features // heads}")
        rng = as_generator(seed)
        layers = [Linear(n_features, n_features, seed=rng, dtype=dtype) for _ in range(4)]
        self.query, self.key, self.value, self.out = layers
        self.heads, self.causal = int(heads), bool(causal)
        self.rotary, self.dropout = bool(rotary), float(dropout)

    def new_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache for so many sequences. `y, cache = layer(x, cache=cache)` appends x to them."""
        check_sizes(batch=batch, max_length=max_length)
        shape, dtype = (batch, max_length, self.key.weight.shape[-1]), self.key.weight.dtype
        return Cache(np.zeros(shape, dtype), np.zeros(shape, dtype), np.zeros(batch, np.int64))

    def forward(
        self,
        x: TensorLike,
        context: TensorLike | None = None,
        mask: TensorLike | None = None,
        lengths: TensorLike | None = None,
        cache: Cache | None = None,
    ) -> mg.Tensor | tuple[mg.Tensor, Cache]:
        """What each position of x gathers from the context, in the shape of x; and the new cache, if one is given.

        True in `mask` means attend. Its axes are (queries, keys), (batch, queries, keys) or (batch, heads, queries,
        keys), and any of them may have length 1. `lengths` hides the padding at the end of each context. What is
        hidden has no effect, even if it is NaN, and a position with nothing to attend to gathers zeros.
        """
        is_checked = mask is None and lengths is None  # or else NaN may stand where it is hidden
        x = as_sequences(x, self, self.query.weight, finite=is_checked or context is not None)
        if cache is not None:
            return self._decode(x, context, mask, lengths, cache)
        source = x if context is None else as_sequences(context, self, self.key.weight, finite=is_checked)
        if len(source) != len(x):
            raise ValueError(f"{self!r} needs a context for each of the {len(x)} sequences, not shape {source.shape}")

        n_queries, n_keys = x.shape[1], source.shape[1]
        key_places, query_places = np.arange(n_keys)[None], np.arange(n_keys - n_queries, n_keys)[None]
        allowed = self._allowed(mask, query_places, (len(x), self.heads, n_queries, n_keys))
        if lengths is not None:
            is_key = as_running(lengths, self, len(x), n_keys)[:, None, None, :]
            allowed = is_key if allowed is None else allowed & is_key
        spoiled = None
        if allowed is not None:
            x, source, spoiled = _without_hidden(x, source, allowed)
        queries, keys = self._placed(self.query(x), query_places), self._placed(self.key(source), key_places)
        may_be_alone = not is_checked or n_queries > n_keys
        y = self._gather(queries, keys, self.value(source), allowed, may_be_alone)
        return y if spoiled is None else mg.where(spoiled, math.nan, y)

    def _decode(
        self,
        x: mg.Tensor,
        context: TensorLike | None,
        mask: TensorLike | None,
        lengths: TensorLike | None,
        cache: Cache,
    ) -> tuple[mg.Tensor, Cache]:
        """Append x to the cached sequences. Padding is written too, but the next call writes over it."""
        if not self.causal or context is not None:
            raise ValueError(f"{self!r} takes a cache only with causal=True and no context: it holds the past of x")
        keys, values, start = self._unpacked(cache, x)
        batch, time, _ = x.shape
        max_length = keys.shape[1]
        message = f"the cache of {self!r} is overrun: it has room for {max_length} positions; give a larger max_length"
        start = require(start, (start >= 0) & (start + time <= max_length), message)
        places, end = start[:, None] + np.arange(time), start + time
        if lengths is not None:
            is_running = as_running(lengths, self, batch, time)
            x, end = mg.where(is_running[..., None], x, 0), start + is_running.sum(1)

        slots = places + np.arange(batch)[:, None] * max_length
        keys = _written(keys, slots, self._placed(self.key(x), places))
        values = _written(values, slots, self.value(x))
        allowed = self._allowed(mask, places, (batch, self.heads, time, max_length))
        if lengths is not None:
            allowed = mg.logical_and(end[:, None, None, None] > np.arange(max_length), allowed)
        may_be_alone = mask is not None or lengths is not None
        y = self._gather(self._placed(self.query(x), places), keys, values, allowed, may_be_alone)
        return y, Cache(keys, values, end)

    def _unpacked(self, cache: Cache, x: mg.Tensor) -> list[mg.Tensor]:
        if not isinstance(cache, tuple) or len(cache) != len(Cache._fields):
            raise TypeError(f"{self!r} needs a cache from new_cache(batch, max_length), not a {type(cache).__name__}")
        keys, values, length = (as_input(part, self, finite=False) for part in cache)
        if keys.shape[::2] != x.shape[::2] or keys.shape != values.shape or length.shape != x.shape[:1]:
            raise ValueError(f"{self!r} got a cache of shape {keys.shape}, which does not suit an input of {x.shape}")
        return [keys, values, length]

    def _allowed(self, mask: TensorLike | None, query_places: TensorLike, scores: tuple[int, ...]) -> mg.Tensor | None:
        """Which query may attend to which key, with four axes that broadcast against the scores. None is all."""
        allowed = None if mask is None else self._checked(mask, scores)
        if self.causal:
            is_past = mg.less_equal(np.arange(scores[-1]), mg.expand_dims(query_places, (1, 3)))
            allowed = is_past if allowed is None else allowed & is_past
        return allowed

    def _placed(self, x: mg.Tensor, places: TensorLike) -> mg.Tensor:
        """Queries or keys, turned by their positions if the layer is rotary."""
        if not self.rotary:
            return x
        pairs = x.shape[-1] // self.heads // 2
        angles = mg.expand_dims(places, (2, 3)) * ROTARY_BASE ** -(np.arange(pairs) / pairs)  # in float64
        cos, sin = mg.cos(angles).astype(x.dtype), mg.sin(angles).astype(x.dtype)
        paired = x.reshape(*x.shape[:2], self.heads, pairs, 2)
        even, odd = paired[..., 0], paired[..., 1]
        return mg.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)

    def _gather(
        self, queries: mg.Tensor, keys: mg.Tensor, values: mg.Tensor, allowed: mg.Tensor | None, may_be_alone: bool
    ) -> mg.Tensor:
        shape = queries.shape
        queries, keys, values = map(self._by_head, (queries, keys, values))
        scores = queries @ keys.mT * (1 / math.sqrt(queries.shape[-1]))
        attends = None
        if allowed is not None and may_be_alone:
            # A softmax over nothing would be 0 / 0. Such a row keeps its scores, and its result is dropped.
            attends = allowed.any(-1, keepdims=True)
            allowed = allowed | ~attends
        weights = mg.softmax(scores if allowed is None else mg.where(allowed, scores, -math.inf))
        gathered = dropped(weights, self.dropout, self) @ values
        if attends is not None:
            gathered = mg.where(attends, gathered, 0)
        return self.out(gathered.transpose(0, 2, 1, 3).reshape(shape))

    def _by_head(self, x: mg.Tensor) -> mg.Tensor:
        """(batch, time, features) as (batch, heads, time, features / heads)."""
        batch, time, features = x.shape
        return x.reshape(batch, time, self.heads, features // self.heads).transpose(0, 2, 1, 3)

    def _checked(self, mask: TensorLike, scores: tuple[int, ...]) -> mg.Tensor:
        """The mask as booleans with four axes that broadcast against scores of this shape."""
        mask = as_input(mask, self, finite=False)
        if mask.dtype.kind == "f":  # elsewhere such a mask is added to the scores, where 0 means attend
            raise TypeError(f"{self!r} needs a mask of booleans, in which True means attend, not of {mask.dtype}")
        aligned = mask[None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
        if aligned.ndim != 4 or any(n not in (1, m) for n, m in zip(aligned.shape, scores)):
            batch, _, queries, keys = scores
            hint = "; for a mask of each sequence's keys, pass mask[:, None, :]" if mask.shape == (batch, keys) else ""
            raise ValueError(
                f"{self!r} needs a mask that broadcasts to (queries, keys) = {(queries, keys)}, to (batch, queries, "
                f"keys) = {(batch, queries, keys)} or, with the heads, to {scores}, not one of shape {mask.shape}{hint}"
            )
        return aligned.astype(bool)

    def __repr__(self) -> str:
        options = changed_settings(self, causal=False, rotary=False, dropout=0)
        return f"Attention({self.query.weight.shape[-1]}, heads={self.heads}{options})"


def _without_hidden(x: mg.Tensor, source: mg.Tensor, allowed: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor, mg.Tensor]:
    """x and the context with zeros at the positions that hold NaN or infinity, and the outputs that those spoil.

    A weight of 0 would not hide such a position from a matrix product, nor from its gradient.
    """
    is_finite = mg.isfinite(source).all(-1)
    is_seen = allowed.any((1, 2))
    spoiled = (allowed & ~is_finite[:, None, None, :]).any((1, 3))
    cleaned = mg.where((is_finite & is_seen)[..., None], source, 0)
    if x is source:  # a position that nothing attends to is padding, and may hold anything
        x, spoiled = mg.where(is_finite[..., None], x, 0), spoiled | (is_seen & ~is_finite)
    return x, cleaned, spoiled[..., None]


def _written(cached: mg.Tensor, slots: mg.Tensor, new: mg.Tensor) -> mg.Tensor:
    """The cache with new positions. As rows of one table, a compiled loop writes them in place."""
    return cached.reshape(-1, cached.shape[-1]).at[slots].set(new).reshape(cached.shape)


class TransformerBlock(Module):
    """x ← x + attention(norm1(x)), then x ← x + linear2(activation(linear1(norm2(x)))).

    The norms come first (Xiong et al., 2020), so a stack of blocks should end in one more. `hidden` is the width
    between the two `Linear` layers, by default 4·n_features. `causal` and `rotary` are those of `Attention`. In
    training, `dropout` falls on the softmax, on the activation, and on what is added to x.

    >>> block = TransformerBlock(8, heads=2, causal=True, rotary=True, seed=0)
    >>> x = np.random.default_rng(0).normal(size=(1, 5, 8))
    >>> _, cache = block.predict(x[:, :4], cache=block.new_cache(1, max_length=5))
    >>> last, cache = block.predict(x[:, 4:], cache=cache)
    >>> np.allclose(last, block.predict(x)[:, 4:], atol=1e-5)
    True
    """

    def __init__(
        self,
        n_features: int,
        heads: int,
        hidden: int | None = None,
        causal: bool = False,
        rotary: bool = False,
        dropout: float = 0,
        seed: Seed = None,
        dtype: DTypeLike = np.float32,
        *,
        activation: Activation = "gelu",
    ) -> None:
        activation_of(activation)
        rng = as_generator(seed)
        self.norm1 = LayerNorm(n_features, dtype=dtype)
        self.attention = Attention(n_features, heads, causal, rng, dtype, rotary=rotary, dropout=dropout)
        hidden = 4 * n_features if hidden is None else hidden
        check_sizes(hidden=hidden)
        self.norm2 = LayerNorm(n_features, dtype=dtype)
        self.linear1 = Linear(n_features, hidden, seed=rng, dtype=dtype)
        self.linear2 = Linear(hidden, n_features, seed=rng, dtype=dtype)
        self.activation, self.dropout = activation, float(dropout)

    def new_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache for so many sequences. `y, cache = block(x, cache=cache)` appends x to them."""
        return self.attention.new_cache(batch, max_length)

    def forward(
        self,
        x: TensorLike,
        mask: TensorLike | None = None,
        lengths: TensorLike | None = None,
        cache: Cache | None = None,
    ) -> mg.Tensor | tuple[mg.Tensor, Cache]:
        """A new x, and the new cache if one is given. `mask` and `lengths` are those of `Attention`."""
        x = as_sequences(x, self, self.linear1.weight, finite=mask is None and lengths is None)
        if lengths is not None:  # so that not even a NaN in the padding reaches a gradient
            x = mg.where(as_running(lengths, self, *x.shape[:2])[..., None], x, 0)
        gathered = self.attention(self.norm1(x), mask=mask, lengths=lengths, cache=cache)
        if cache is not None:
            gathered, cache = gathered
        x = x + dropped(gathered, self.dropout, self)
        hidden = activation_of(self.activation)(self.linear1(self.norm2(x)))
        x = x + dropped(self.linear2(dropped(hidden, self.dropout, self)), self.dropout, self)
        return x if cache is None else (x, cache)

    def __repr__(self) -> str:
        n_features, hidden = self.linear1.weight.shape[-2:]
        options = changed_settings(self.attention, causal=False, rotary=False, dropout=0)
        return f"TransformerBlock({n_features}, heads={self.attention.heads}, hidden={hidden}{options})"
