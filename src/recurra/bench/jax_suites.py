"""Heats for the JAX front end. Weights are arguments of the jitted function, and XLA chooses its threads."""

import dataclasses
import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recurra.bench import jax_peers
from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat, in_float64, numpy_contestant
from recurra.jax import recurrence
from recurra.numpy.rnn import RNN


def _functions(row: Row, rnn: RNN) -> dict[str, jax_peers.Peer]:
    def ours(weights: Any, x: jax.Array) -> jax.Array:
        return recurrence(rnn.descriptor, weights, x, lengths=row.lengths)[0]

    found = {"recurra": (ours, jax.device_put(dict(rnn.weights))), "scan": jax_peers.scan(row, rnn)}
    return found | ({"flax": jax_peers.flax(row, rnn)} if find_spec("flax") and not row.proj else {})


def _contestant(library: str, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Contestant:
    jitted = functools.partial(jax.jit(function), *jax.device_put(arguments))
    return Contestant(library, "jit", lambda: jax.block_until_ready(jitted())[0])


def inference(row: Row, threads: int) -> Heat:
    rnn, x = RNN(row.descriptor, seed=0), row.random_input()
    contestants = [
        _contestant(library, lambda *given, function=function: (function(*given),), weights, x)
        for library, (function, weights) in _functions(row, rnn).items()
    ]
    return Heat(row.name, contestants, in_float64(rnn)(x, lengths=row.lengths)[0], row.operations)


def against_numpy(row: Row, threads: int) -> Heat:
    heat = inference(row, threads)
    theirs = numpy_contestant(row, RNN(row.descriptor, seed=0), row.random_input(), threads)
    return dataclasses.replace(
        heat, contestants=[heat.contestants[0], dataclasses.replace(theirs, library="numpy")]
    )


def train(row: Row, threads: int) -> Heat:
    rnn, x = RNN(row.descriptor, seed=0), row.random_input()
    dy = np.random.default_rng(2).standard_normal(
        (row.steps, row.batch, row.descriptor.output_size), np.float32
    )

    def gradients(function: Callable[..., jax.Array], weights: Any, x: jax.Array, dy: jax.Array) -> Any:
        return jax.vjp(function, weights, x)[1](jnp.asarray(dy))[::-1]

    contestants = [
        _contestant(library, functools.partial(gradients, function), weights, x, dy)
        for library, (function, weights) in _functions(row, rnn).items()
    ]
    dx = in_float64(rnn).vjp(x, lengths=row.lengths)[2](dy, wanted=["x"])[0]
    assert dx is not None
    return Heat(row.name, contestants, dx, 3 * row.operations)
