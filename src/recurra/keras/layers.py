"""What takes the place of a Keras layer's loop. It reads the layer's options at each call, as Keras does."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from recurra.descriptors import checks
from recurra.descriptors.cell import CellDescriptor
from recurra.descriptors.rnn import RNNDescriptor, weight_name
from recurra.formats import keras_layers
from recurra.formats.keras_layers import kind
from recurra.keras import backends
from recurra.keras.backends import log
from recurra.keras.cells import Extras, keras_cell

_GATES = {f"{name}Cell": gates for name, gates in keras_layers.GATES.items()}
_MERGES: dict[str | None, Any] = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "ave": lambda a, b: (a + b) / 2,
    "mul": lambda a, b: a * b,
    None: lambda a, b: (a, b),
}
_built_in = functools.lru_cache(256)(keras_layers.cell)
_descriptor = functools.lru_cache(256)(RNNDescriptor)


def is_recurrent(layer: Any) -> bool:
    """Whether it is Keras's own loop over one of Keras's own cells."""
    return kind(layer) in ("RNN", *keras_layers.GATES) and kind(layer.cell) in _GATES


def directions(layer: Any) -> list[Any]:
    return [layer.forward_layer, layer.backward_layer]


def _equations(cell: Any) -> CellDescriptor:
    activations = cell.activation, getattr(cell, "recurrent_activation", "sigmoid")
    return _built_in(_GATES[str(kind(cell))], *activations, getattr(cell, "reset_after", False))


def _against(layer: Any, x: Any, mask: Any) -> str:
    """Why Keras's own code should run this call, or nothing."""
    cell, backend = layer.cell, backends.current()
    if backend is None or not is_recurrent(layer):
        return "there is no kernel for this back end or cell"
    if len(x.shape) != 3 or (mask is not None and len(mask.shape) != 2):
        return "the input is not [batch, steps, width], or its mask is not [batch, steps]"
    if layer.unroll and mask is not None:
        return "an unrolled layer has its own way of masking"
    if 1 in (cell.dropout, cell.recurrent_dropout):
        return "there is no kernel for a dropout rate of 1"
    try:
        checks.float_type("the type", cell.compute_dtype)
        _equations(cell)
    except ValueError as error:
        return str(error)
    return backend.against(x, cell.recurrent_kernel)


def _read(variable: Any, dtype: str) -> Any:
    return ops.cast(ops.reshape(variable, variable.shape), dtype)  # a cast alone may return the variable


def _weights(cell: Any, direction: int) -> dict[str, Any]:
    dtype = cell.compute_dtype
    found = {"weight_ih": _read(cell.kernel, dtype), "weight_hh": _read(cell.recurrent_kernel, dtype)}
    if cell.bias is not None:
        bias = _read(cell.bias, dtype)
        found |= {"bias_ih": bias} if len(bias.shape) == 1 else {"bias_ih": bias[0], "bias_hh": bias[1]}
    return {weight_name(name, 0, direction): each for name, each in found.items()}


def _with_dropout(cell: Any, x: Any, h: Any, weights: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """x and the cell's further inputs, under the masks that Keras has drawn. It may replace a weight."""
    gates, inputs = range(_GATES[str(kind(cell))]), {}
    if cell.recurrent_dropout:
        masks = cell.get_recurrent_dropout_mask(h)
        for k in gates:
            factors = ops.expand_dims(masks[k] if isinstance(masks, list | tuple) else masks, 1)
            inputs[f"keep{k}"] = ops.broadcast_to(factors, (*ops.shape(x)[:2], cell.units))
    if not cell.dropout:
        return x, inputs
    if not isinstance(masks := cell.get_dropout_mask(x[:, 0]), list | tuple):
        return x * ops.expand_dims(masks, 1), inputs
    for k, kernel in enumerate(ops.split(ops.cast(cell.kernel, x.dtype), len(gates), axis=1)):
        inputs[f"product{k}"] = ops.matmul(x * ops.expand_dims(masks[k], 1), kernel)
    weights["weight_ih_l0"] = ops.zeros((1, len(gates) * cell.units), x.dtype)
    return ops.zeros_like(x[:, :, :1]), inputs


def _run(
    layers: Sequence[Any], x: Any, states: Sequence[Any] | None, mask: Any, training: bool
) -> tuple[Any, list[Any]]:
    """One layer, or two alike as the directions of one: [batch, steps, directions * units] in the order of
    x's steps, and each final state as [directions, batch, units].
    """
    first, cell, backend = layers[0], layers[0].cell, backends.current()
    assert backend
    x, inputs = ops.cast(x, cell.compute_dtype), dict[str, Any]()
    weights = {name: each for k, layer in enumerate(layers) for name, each in _weights(layer.cell, k).items()}
    if training and states:
        x, inputs = _with_dropout(cell, x, states[0][0], weights)
    if repeats := mask is not None and first.return_sequences and not first.zero_output_for_mask:
        inputs["live"], mask = ops.cast(mask, x.dtype), None
    descriptor = _descriptor(
        keras_cell(_equations(cell), Extras("product0" in inputs, "keep0" in inputs, repeats)),
        int(x.shape[-1]),
        cell.units,
        bidirectional=len(layers) == 2,
        reverse=bool(first.go_backwards),
        bias="double" if "bias_hh_l0" in weights else "input" if "bias_ih_l0" in weights else "none",
        dtype=cell.compute_dtype,
    )
    tensors = {"x": x, **weights, **{f"input.{name}": each for name, each in inputs.items()}}
    tensors |= {f"state{index}": each for index, each in enumerate(states or ())}
    y, *final = backend.run(descriptor, tensors if mask is None else tensors | {"mask": mask})
    return y, [ops.cast(each, x.dtype) for each in final]


def _starts_from_zeros() -> bool:
    """Whether masked steps before a row's first output zeros. On JAX they output the initial state."""
    return keras.backend.backend() != "jax"


def _last_output(layer: Any, h: Any, mask: Any) -> Any:
    if mask is None or not (layer.zero_output_for_mask or _starts_from_zeros()):
        return h
    is_shown = mask[:, 0 if layer.go_backwards else -1] if layer.zero_output_for_mask else ops.any(mask, 1)
    return ops.where(ops.expand_dims(is_shown, 1), h, ops.zeros_like(h))


def _as_mask(mask: Any) -> Any:
    mask = keras.tree.flatten(mask)[0]
    return None if mask is None else ops.cast(mask, "bool")


def inner_loop(self: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
    """As `keras.layers.RNN.inner_loop`: the last output, all outputs as they came, and the states."""
    if reason := _against(self, sequences, live := _as_mask(mask)):
        log.info("leaving %s to Keras: %s", self.name, reason)
        return type(self).inner_loop(self, sequences, initial_state, mask, training)
    # A stateful layer overwrites its states, which on PyTorch the backward pass still needs.
    states = [ops.expand_dims(ops.copy(each), 0) for each in keras.tree.flatten(initial_state)]
    y, final = _run([self], sequences, states, live, bool(training))
    final = [ops.squeeze(each, 0) for each in final]
    if not self.return_sequences:
        last = _last_output(self, final[0], live)
        return last, last, final
    y = ops.flip(y, 1) if self.go_backwards else y
    if live is not None and not self.zero_output_for_mask and _starts_from_zeros():
        has_begun = ops.cumsum(ops.flip(live, 1) if self.go_backwards else live, 1, "int32") > 0
        y = ops.where(ops.expand_dims(has_begun, 2), y, ops.zeros_like(y))
    return final[0], y, final


def _run_as_one(layer: Any, x: Any, mask: Any, training: bool) -> bool:
    """Whether one call can do the work of both of a Bidirectional's layers."""

    def options(each: Any) -> tuple[Any, ...]:
        cell = each.cell
        return _equations(cell), cell.units, cell.bias is None, cell.compute_dtype, each.zero_output_for_mask

    forward, backward = pair = directions(layer)
    for each in pair:
        has_dropout = training and (each.cell.dropout or each.cell.recurrent_dropout)
        if each.stateful or each.activity_regularizer or has_dropout or "inner_loop" not in vars(each):
            return False
        if each.compute_dtype != layer.compute_dtype or not each.built or _against(each, x, mask):
            return False
    is_zeroed = forward.zero_output_for_mask or mask is None or not layer.return_sequences
    return is_zeroed and not forward.go_backwards and options(forward) == options(backward)


def bidirectional_call(
    self: Any, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None
) -> Any:
    """As `keras.layers.Bidirectional.call`."""
    pair, half, live = directions(self), len(initial_state or ()) // 2, _as_mask(mask)
    if all(_against(layer, sequences, live) for layer in pair):
        log.info("leaving %s to Keras: %s", self.name, _against(pair[0], sequences, live))
        return type(self).call(self, sequences, initial_state, mask, training)
    initial = [initial_state[:half], initial_state[half:]] if half else [None, None]
    if _run_as_one(self, sequences, live, bool(training)):
        stacked = [ops.stack(each) for each in zip(*initial, strict=True)] if half else None
        y, final = _run(pair, sequences, stacked, live, training=False)
        states = [each[direction] for direction in (0, 1) for each in final]
        if not self.return_sequences:
            y = _MERGES[self.merge_mode](*map(_last_output, pair, ops.unstack(final[0]), [live] * 2))
        elif self.merge_mode != "concat":
            y = _MERGES[self.merge_mode](*ops.split(y, 2, axis=-1))
    else:
        results = [
            keras.tree.flatten(layer(sequences, initial_state=state, mask=mask, training=training))
            for layer, state in zip(pair, initial, strict=True)
        ]
        ahead, back = (ops.cast(each[0], self.compute_dtype) for each in results)
        y = _MERGES[self.merge_mode](ahead, ops.flip(back, 1) if self.return_sequences else back)
        states = [state for each in results for state in each[1:]]
    return (*(y if self.merge_mode is None else [y]), *states) if self.return_state else y
