"""The public functions: from users' arguments to the operator's named arrays."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recurra.cpu import dropout
from recurra.cpu.rnn.stack import Stack, stack_for
from recurra.descriptors import checks
from recurra.descriptors.dropout import call_draws
from recurra.descriptors.rnn import RNNDescriptor
from recurra.formats import weights as named_weights
from recurra.jax import primitive
from recurra.operators.arrays import one_or_tuple
from recurra.operators.rnn.recurrence import Options, check_input_names


def _check(descriptor: RNNDescriptor) -> None:
    if not isinstance(descriptor, RNNDescriptor):
        raise TypeError(f"descriptor has type {type(descriptor).__name__}; expected an RNNDescriptor")
    if descriptor.dtype == "float64" and jax.dtypes.canonicalize_dtype("float64") != "float64":
        raise ValueError("the descriptor's dtype is 'float64'; expected float32 unless jax_enable_x64 is set")
    if descriptor.quantized:
        raise ValueError("the descriptor is quantised; expected floats, as weights are read at each call")


def initial_weights(descriptor: RNNDescriptor, key: jax.Array) -> dict[str, jax.Array]:
    """Random weights for `recurrence`, drawn from a JAX key as PyTorch would draw them.

    They have the names and shapes of `descriptor.weight_shapes`. Raises ValueError for a quantised
    descriptor, and for float64 unless `jax_enable_x64` is set.

    >>> initial_weights(RNNDescriptor("gru", 3, 8), jax.random.key(0))["weight_hh_l0"].shape
    (24, 8)
    """
    _check(descriptor)
    shapes, bound = descriptor.weight_shapes, descriptor.hidden_size**-0.5
    weights = {
        name: jax.random.uniform(own_key, shapes[name], descriptor.dtype, -bound, bound)
        for name, own_key in zip(shapes, jax.random.split(key, len(shapes)), strict=True)
    }
    for name, units, value in descriptor.first_values():
        weights[name] = weights[name].at[units].set(value)
    return weights


def recurrence(
    descriptor: RNNDescriptor,
    weights: Mapping[str, Any],
    x: Any,
    state: Any = None,
    lengths: Any = None,
    resets: Any = None,
    batch_first: bool = False,
    all_states: bool = False,
    *,
    mask: Any = None,
    reset_state: Any = None,
    key: jax.Array | None = None,
    **inputs: Any,
) -> tuple[jax.Array, Any]:
    """Run a stack of recurrent layers, and return the output and the final state.

    The arguments and results are those of calling a `recurra.RNN`. Gradients reach x, the states, the cell's
    inputs and the weights. A wrong shape or name raises ValueError or TypeError at once, and a length outside
    0 to steps raises an error when the call runs.

    >>> descriptor = RNNDescriptor("lstm", input_size=3, hidden_size=8)
    >>> weights = initial_weights(descriptor, jax.random.key(0))
    >>> y, (h, c) = recurrence(descriptor, weights, jnp.ones((10, 2, 3)))
    >>> y.shape, h.shape
    ((10, 2, 8), (1, 2, 8))

    Args:
        weights: an array for each name in `descriptor.weight_shapes`.
        x: [steps, batch, input], or [batch, steps, input] with `batch_first`, or [steps, input].
        key: a JAX key for the descriptor's dropouts. Without one, as in inference, they draw no masks.
    """
    _check(descriptor)
    stack = stack_for(descriptor, live=True)
    if mask is not None and "mask" in descriptor.cell.inputs:  # the cell has taken that name
        inputs, mask = {**inputs, "mask": mask}, None
    check_input_names(descriptor.cell.inputs, inputs)
    named_weights.check_names(descriptor, weights)
    arrays = {"x": x, **weights, **{f"input.{name}": each for name, each in inputs.items()}}
    arrays |= _states("state", state) | _states("reset_state", reset_state)
    tables = {"lengths": lengths, "mask": mask, "resets": resets}
    arrays |= {name: each for name, each in tables.items() if each is not None}
    rates = {kind: each.p for kind, each in descriptor.dropouts.items() if each.p and key is not None}
    form = "batch_first" if checks.flag("batch_first", batch_first) else "sequence"
    options = Options(form, checks.flag("all_states", all_states), frozenset(rates))
    arrays = {
        name: each if isinstance(each, jax.Array) else _host(name, each) for name, each in arrays.items()
    }
    y, *states = run(stack, options, tuple(rates.items()), arrays, key)
    return y, one_or_tuple(states)


def _states(name: str, value: Any) -> dict[str, Any]:
    parts = [] if value is None else value if isinstance(value, tuple | list) else [value]
    return {f"{name}{index}": part for index, part in enumerate(parts)}


def _host(name: str, value: Any) -> Any:
    return jnp.asarray(value if isinstance(value, list | tuple) else checks.real_array(name, value))


def _in_its_type(stack: Stack, name: str, array: jax.Array) -> jax.Array:
    if name in ("mask", "resets"):
        return array.astype(bool)
    if name == "lengths":
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"lengths has type {array.dtype}; expected integers")
        return array.astype(int)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} has type {array.dtype}; expected real numbers")
    return array.astype(stack.dtype if name == "x" or name in stack.weight_shapes else stack.state_dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run(
    stack: Stack,
    options: Options,
    rates: tuple[tuple[str, float], ...],
    arrays: dict[str, jax.Array],
    key: Any,
) -> list[jax.Array]:
    """The operator's results for arrays under its names. Masks at these `rates` are drawn from `key`."""
    arrays = {name: _in_its_type(stack, name, each) for name, each in arrays.items()}
    if rates:  # JAX may lack 64-bit integers, so the table is in halves. Each row starts with the seed.
        table = dropout.table(call_draws(dict(rates), seed=0), stack.itemsize).view(np.uint32)
        arrays["draws"] = jnp.asarray(table).at[:, :2].set(jax.random.bits(key, [2], np.uint32))
    return primitive.recur(stack, options, arrays)
