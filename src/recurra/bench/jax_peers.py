"""Recurrent stacks as JAX's users write them. Each takes its own form of weights, and x, and returns y."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from recurra.bench.rows import Row
from recurra.descriptors.rnn import weight_name
from recurra.numpy.rnn import RNN

Peer = tuple[Callable[[Any, jax.Array], jax.Array], Any]


def _by_direction(row: Row, rnn: RNN) -> list[list[dict[str, jax.Array]]]:
    """Each layer's weights, with the matrices transposed."""
    return [
        [
            {name: jnp.array(rnn.weights[weight_name(name, layer, direction)].T) for name in names}
            for direction in range(row.directions)
        ]
        for layer in range(row.layers)
        for names in [row.descriptor.layer_shapes(layer)]
    ]


def _live(row: Row) -> jax.Array | None:
    return None if row.lengths is None else (jnp.arange(row.steps)[:, None] < row.lengths)[..., None]


def _stacked(row: Row, one_way: Callable[..., jax.Array], weights: Any, x: jax.Array) -> jax.Array:
    for layer in weights:
        x = jnp.concatenate([one_way(row, each, x, bool(reverse)) for reverse, each in enumerate(layer)], -1)
    return x if (live := _live(row)) is None else jnp.where(live, x, 0)


def _step(row: Row, w: Mapping[str, jax.Array], wx: jax.Array, state: Any) -> Any:
    rh = state[0] @ w["weight_hh"] + w["bias_hh"]
    if row.cell == "lstm":
        i, f, g, o = jnp.split(wx + rh, 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return h @ w["weight_hr"] if row.proj else h, c
    if row.cell == "gru":
        (xr, xz, xn), (hr, hz, hn) = jnp.split(wx, 3, -1), jnp.split(rh, 3, -1)
        z, n = sigmoid(xz + hz), jnp.tanh(xn + sigmoid(xr + hr) * hn)
        return ((1 - z) * n + z * state[0],)
    return (_activation(row)(wx + rh),)


def _activation(row: Row) -> Callable[[jax.Array], jax.Array]:
    return jnp.tanh if row.cell == "rnn_tanh" else jax.nn.relu


def _scanned(row: Row, w: Mapping[str, jax.Array], x: jax.Array, reverse: bool) -> jax.Array:
    def step(state: Any, given: Any) -> Any:
        wx, live = given
        new = _step(row, w, wx, state)
        return new if live is None else jax.tree.map(functools.partial(jnp.where, live), new, state), new[0]

    zeros = tuple(jnp.zeros((row.batch, size)) for size in row.descriptor.state_sizes)
    return jax.lax.scan(step, zeros, (x @ w["weight_ih"] + w["bias_ih"], _live(row)), reverse=reverse)[1]


def scan(row: Row, rnn: RNN) -> Peer:
    """With one input product for all steps."""
    return functools.partial(_stacked, row, _scanned), _by_direction(row, rnn)


def _flax_parameters(row: Row, w: Mapping[str, jax.Array]) -> dict[str, Any]:
    gates = {"lstm": "ifgo", "gru": "rzn"}.get(row.cell, [""])
    parts = {name: jnp.split(each, len(gates), -1) for name, each in w.items()}
    cell = {side + g: {"kernel": parts[f"weight_{side}h"][k]} for side in "ih" for k, g in enumerate(gates)}
    for gate, first, second in zip(gates, parts["bias_ih"], parts["bias_hh"], strict=True):
        if gate == "n":
            cell["in"]["bias"], cell["hn"]["bias"] = first, second
        else:
            cell[("h" if row.cell == "lstm" else "i") + gate]["bias"] = first + second
    return {"params": {"cell": cell}}


def _with_flax(row: Row, parameters: Any, x: jax.Array, reverse: bool) -> jax.Array:
    from flax import linen

    simple = functools.partial(linen.SimpleCell, activation_fn=_activation(row))
    cell = {"lstm": linen.OptimizedLSTMCell, "gru": linen.GRUCell}.get(row.cell, simple)(row.hidden)
    layer = linen.RNN(cell, time_major=True, reverse=reverse, keep_order=True)
    return layer.apply(parameters, x, seq_lengths=None if row.lengths is None else jnp.array(row.lengths))


def flax(row: Row, rnn: RNN) -> Peer:
    """It has no projection."""
    weights = [[_flax_parameters(row, each) for each in layer] for layer in _by_direction(row, rnn)]
    return functools.partial(_stacked, row, _with_flax), weights
