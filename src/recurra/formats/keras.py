"""Keras's arrays: kernel [input, gates * hidden], recurrent kernel and bias, for each direction."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.rnn import RNNDescriptor, weight_name
from recurra.formats import keras_layers
from recurra.formats.gates import dense_layer, refuse, reorder
from recurra.formats.weights import infer
from recurra.operators import arrays
from recurra.runtime.memory import Array

GATE_ORDERS = {1: ("h", "h"), 3: ("zrn", "rzn"), 4: ("ifgo", "ifgo")}  # by gate count: Keras's and ours


class _Reading(NamedTuple):
    """One way to cut a flat list of arrays."""

    layers: int
    directions: int
    has_bias: bool

    def __str__(self) -> str:
        kind = "bidirectional" if self.directions == 2 else "one-way"
        return (
            f"{self.layers} {kind} layer(s) {'with' if self.has_bias else 'without'} biases "
            f"(num_layers={self.layers}, bidirectional={self.directions == 2})"
        )

    def fits(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        if len(shapes[1]) != 2 or shapes[1][1] not in [gates * shapes[1][0] for gates in GATE_ORDERS]:
            return False
        (hidden, columns), each = shapes[1], 2 + self.has_bias
        for cell, start in enumerate(range(0, len(shapes), each)):
            kernel, recurrent, *bias = shapes[start : start + each]
            widths = shapes[0][:1] if cell < self.directions else (hidden, self.directions * hidden)
            if recurrent != shapes[1] or kernel not in [(width, columns) for width in widths]:
                return False
            if bias and bias[0] != (columns,) and bias[0] != (2, 3 * hidden):
                return False
        return True


def _as_layers(values: Sequence[Any], options: Mapping[str, Any]) -> list[Sequence[Any]]:
    """A flat list of arrays, cut into layers in the only way that their shapes and the options allow."""
    shapes, readings = [np.shape(value) for value in values], []
    for directions, has_bias in itertools.product((2, 1), (True, False)):
        layers, rest = divmod(len(values), directions * (2 + has_bias))
        reading = _Reading(layers, directions, has_bias)
        is_allowed = options.get("num_layers", layers) == layers
        is_allowed &= bool(options.get("bidirectional", directions == 2)) == (directions == 2)
        if not rest and is_allowed and reading.fits(shapes):
            readings.append(reading)
    if len(readings) > 1:
        raise ValueError(
            f"these {len(values)} arrays are either {' or '.join(map(str, readings))}; say which with those "
            "keywords, or pass the Keras layers themselves"
        )
    each = len(values) // readings[0].layers if readings else len(values)  # one layer, to say what is wrong
    return [values[start : start + each] for start in range(0, len(values), each)]


def _direction(label: str, values: Sequence[Array]) -> dict[str, Array]:
    kernel, recurrent, *bias = values
    if recurrent.ndim != 2 or not recurrent.size or recurrent.shape[1] / len(recurrent) not in GATE_ORDERS:
        raise ValueError(
            f"the recurrent kernel of {label} has shape {recurrent.shape}; expected (n, 1, 3 or 4 * n)"
        )
    columns = recurrent.shape[1]
    arrays.check_shape(f"the kernel of {label}", kernel, (*kernel.shape[:1], columns))
    found = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
    if bias and bias[0].shape == (2, columns):
        found["bias_ih"], found["bias_hh"] = bias[0]
    elif bias:
        found["bias_ih"] = arrays.check_shape(f"the bias of {label}", bias[0], (columns,))
    return {name: reorder(array, *GATE_ORDERS[columns // len(recurrent)]) for name, array in found.items()}


def _named(layers: Sequence[Sequence[Any]]) -> dict[str, Array]:
    """Each layer's arrays under PyTorch's names."""
    named: dict[str, Array] = {}
    for layer, given in enumerate(layers):
        values = [
            arrays.floats(f"array {index} of layer {layer}", value) for index, value in enumerate(given)
        ]
        if len(values) not in (2, 3, 4, 6):
            raise ValueError(f"layer {layer} has {len(values)} arrays; expected 2 or 3, or twice that")
        each = len(values) // 2 if len(values) > 3 else len(values)
        for direction, start in enumerate(range(0, len(values), each)):
            found = _direction(f"layer {layer}", values[start : start + each])
            named |= {weight_name(name, layer, direction): array for name, array in found.items()}
    return named


def read(weights: Any, **options: Any) -> tuple[RNNDescriptor, dict[str, Array]]:
    """The descriptor and weights of a layer, a layer's arrays, or a list of either."""
    weights = [weights] if keras_layers.is_layer(weights) else weights
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError(
            f"weights has type {type(weights).__name__}; expected a Keras layer or its get_weights()"
        )
    if keras_layers.is_layer(weights[0]):
        own = keras_layers.stack_options(weights)
        if repeated := sorted(own.keys() & options.keys()):
            raise TypeError(f"{', '.join(repeated)} was given; expected none, as the layer has its own")
        return _read([layer.get_weights() for layer in weights], **own, **options)
    if isinstance(weights[0], list | tuple) and np.ndim(weights[0][:1]) == 3:
        return _read(weights, **options)
    implied = {"bidirectional": True} if "merge_mode" in options else {}
    return _read(_as_layers(weights, implied | options), **options)


def _read(
    layers: Sequence[Sequence[Any]],
    *,
    activation: Any = "tanh",
    recurrent_activation: Any = "sigmoid",
    reset_after: bool | None = None,
    go_backwards: bool = False,
    merge_mode: str | None = None,
    **fields: Any,
) -> tuple[RNNDescriptor, dict[str, Array]]:
    named = _named(layers)
    plain = infer(named, {})
    if plain.built_in.gates_count == 3:
        # Only a GRU that resets after its product has two biases.
        shown = {"double": True, "input": False}.get(plain.bias)
        if reset_after is not None and shown not in (None, checks.flag("reset_after", reset_after)):
            raise ValueError(f"reset_after is {reset_after}; expected {shown}, given the bias's shape")
        reset_after = False not in (shown, reset_after)
    cell = keras_layers.cell(plain.built_in.gates_count, activation, recurrent_activation, bool(reset_after))

    is_summed = merge_mode is not None and checks.choice("merge_mode", merge_mode, ("concat", "sum")) == "sum"
    if plain.bidirectional == "sum" and not is_summed and fields.get("bidirectional") != "sum":
        raise ValueError(
            "layer 1 takes one direction's width, so merge_mode is 'sum', 'ave' or 'mul'; "
            "pass merge_mode='sum' if it is that, and otherwise load each layer by itself"
        )
    joined = "sum" if is_summed and plain.bidirectional else plain.bidirectional
    if fields.get("bidirectional") is True and joined:  # it only chose a reading
        del fields["bidirectional"]
    # Each layer hands its output on reversed, so the next one goes the other way.
    reverse = checks.flag("go_backwards", go_backwards) and ("alternate" if len(layers) > 1 else True)
    return plain.replace(**{"mode": cell, "reverse": reverse, "bidirectional": joined, **fields}), named


def write(descriptor: RNNDescriptor, weights: Mapping[str, Array]) -> list[Any]:
    cell = descriptor.built_in
    refuse("Keras", proj_size=descriptor.proj_size, peepholes=cell.peepholes, coupled=cell.coupled)
    refuse("Keras", clipping=cell.clipping, cell_clip=cell.cell_clip)
    theirs, ours = GATE_ORDERS[cell.gates_count]
    layers = []
    for layer in range(descriptor.num_layers):
        values: list[Array] = []
        for direction in range(descriptor.directions):
            found = {
                k: reorder(v, ours, theirs)
                for k, v in dense_layer(descriptor, weights, layer, direction).items()
            }
            values += [np.ascontiguousarray(found[name].T) for name in ("weight_ih", "weight_hh")]
            biases = np.stack([found["bias_ih"], found["bias_hh"]])
            if descriptor.bias != "none":
                values.append(biases if cell.kind == "gru_linear_before_reset" else biases.sum(axis=0))
        layers.append(values)
    return layers if len(layers) > 1 else layers[0]
