"""The few functions that the models of `kinds.py` need, each in the best ordinary form of each library."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np


def _composed(xp: Any, softmax: Any, sigmoid: Any, scan: Any) -> dict[str, Any]:
    """What minigrad and JAX leave to their compilers."""

    def layer_norm(x: Any, scale: Any, shift: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale + shift

    def attend(q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
        return softmax(xp.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)) @ v

    def gru(x: Any, w_in: Any, b_in: Any, w: Any, b: Any) -> Any:
        n = len(w)

        def turn(h: Any, x: Any) -> Any:
            given, kept = x @ w_in + b_in, h @ w + b
            reset, update = (sigmoid(given[:, i : i + n] + kept[:, i : i + n]) for i in (0, n))
            new = xp.tanh(given[:, 2 * n :] + reset * kept[:, 2 * n :])
            return new + update * (h - new), None

        return scan(turn, np.zeros((len(x), n), np.float32), x.swapaxes(0, 1))[0]

    def lstm(x: Any, w_in: Any, b_in: Any, w: Any, b: Any) -> Any:
        n = len(w)

        def turn(state: Any, x: Any) -> Any:
            z = x @ w_in + b_in + state[0] @ w + b
            enter, keep, new, show = (z[:, i * n : (i + 1) * n] for i in range(4))
            cell = sigmoid(keep) * state[1] + sigmoid(enter) * xp.tanh(new)
            return (sigmoid(show) * xp.tanh(cell), cell), None

        return scan(turn, (np.zeros((len(x), n), np.float32),) * 2, x.swapaxes(0, 1))[0][0]

    return {
        **{"layer_norm": layer_norm, "attend": attend, "gru": gru, "lstm": lstm},
        **{"scan": scan, "softmax": softmax, "sigmoid": sigmoid, "exp": xp.exp, "sqrt": xp.sqrt, "max": xp.max},
        "linear": lambda x, w, b: x @ w + b,
        "rows": lambda table, i: table[i],
        "take": lambda table, i: table[i],
        "add_rows": lambda x, i, rows: x.at[i].add(rows),
        "constant": lambda x: x,
    }


def minigrad() -> SimpleNamespace:
    import minigrad as mg
    import optim

    return SimpleNamespace(
        **_composed(np, mg.softmax, mg.sigmoid, mg.scan),
        **{
            name: getattr(mg, name) for name in ("relu", "gelu", "tanh", "sin", "vmap", "grad", "softplus", "logsumexp")
        },
        conv=lambda x, w, b, groups=1: mg.conv(x, w, padding="same", groups=groups) + b,
        pool=lambda x: mg.max_pool(x, (2, 2)),
        cross_entropy=optim.losses.cross_entropy,
    )


def jax() -> SimpleNamespace:
    import jax
    import jax.numpy as jnp
    import optax

    def pool(x: Any) -> Any:  # quicker on a CPU than reduce_window
        n, height, width, channels = x.shape
        return x[:, : height // 2 * 2, : width // 2 * 2].reshape(n, height // 2, 2, -1, 2, channels).max((2, 4))

    convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return SimpleNamespace(
        **_composed(jnp, jax.nn.softmax, jax.nn.sigmoid, jax.lax.scan),
        **{"relu": jax.nn.relu, "gelu": jax.nn.gelu, "tanh": jnp.tanh, "sin": jnp.sin},
        vmap=jax.vmap,
        grad=jax.grad,
        conv=lambda x, w, b, groups=1: convolve(x, w, (1, 1), "SAME", feature_group_count=groups) + b,
        softplus=jax.nn.softplus,
        logsumexp=jax.nn.logsumexp,
        pool=pool,
        cross_entropy=optax.softmax_cross_entropy_with_integer_labels,
    )


def torch() -> SimpleNamespace:
    import torch
    import torch.nn.functional as F

    def scan(f: Any, carry: Any, xs: Any) -> Any:
        for x in xs:
            carry, _ = f(carry, x)
        return carry, None

    def gru(x: Any, w_in: Any, b_in: Any, w: Any, b: Any) -> Any:
        start = x.new_zeros(1, len(x), len(w))
        return torch.gru(x, start, [w_in.T, w.T, b_in, b], True, 1, 0.0, True, False, True)[1][0]

    def lstm(x: Any, w_in: Any, b_in: Any, w: Any, b: Any) -> Any:
        start = x.new_zeros(1, len(x), len(w))
        return torch.lstm(x, (start, start), [w_in.T, w.T, b_in, b], True, 1, 0.0, True, False, True)[1][0]

    def channels_last(f: Any) -> Any:
        return lambda x, *args: f(x.permute(0, 3, 1, 2), *args).permute(0, 2, 3, 1)

    return SimpleNamespace(
        **{"relu": F.relu, "gelu": partial(F.gelu, approximate="tanh"), "tanh": torch.tanh, "sin": torch.sin},
        vmap=torch.func.vmap,
        grad=torch.func.grad,
        scan=scan,
        gru=gru,
        lstm=lstm,
        **{name: getattr(torch, name) for name in ("exp", "sqrt", "sigmoid", "softmax", "logsumexp")},
        softplus=F.softplus,
        max=torch.amax,
        take=lambda table, i: table.index_select(0, i),
        add_rows=lambda x, i, rows: x.index_add(0, i, rows),
        constant=torch.from_numpy,
        linear=lambda x, w, b: F.linear(x, w.T, b),
        rows=lambda table, i: F.embedding(i, table, sparse=table.numel() > 10_000),
        layer_norm=lambda x, scale, shift: F.layer_norm(x, scale.shape, scale, shift),
        attend=partial(F.scaled_dot_product_attention, is_causal=True),
        conv=channels_last(lambda x, w, b, groups=1: F.conv2d(x, w.permute(3, 2, 0, 1), b, 1, "same", 1, groups)),
        pool=channels_last(lambda x: F.max_pool2d(x, 2)),
        cross_entropy=partial(F.cross_entropy, reduction="none"),
    )
