"""Keras's arrays: kernel [input, gates * hidden], recurrent kernel and bias, for each direction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.rnn import RNNDescriptor, weight_name
from recurra.formats.gates import dense_layer, refuse, reorder
from recurra.formats.weights import infer
from recurra.operators import arrays
from recurra.runtime.memory import Array

_ORDERS = {1: ("h", "h"), 3: ("zrn", "rzn"), 4: ("ifgo", "ifgo")}  # by gate count: Keras's and ours
_ACTIVATIONS: dict[Any, Any] = {
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),  # Keras 3's slope
    "leaky_relu": ("relu", 0.2),
    "linear": "affine",
    None: "affine",
}


def _direction(label: str, values: Sequence[Array]) -> dict[str, Array]:
    kernel, recurrent, *bias = values
    if recurrent.ndim != 2 or not recurrent.size or recurrent.shape[1] / len(recurrent) not in _ORDERS:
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
    return {name: reorder(array, *_ORDERS[columns // len(recurrent)]) for name, array in found.items()}


def read(
    weights: Sequence[Any],
    *,
    activation: Any = "tanh",
    recurrent_activation: Any = "sigmoid",
    reset_after: bool | None = None,
    go_backwards: bool = False,
    merge_mode: str = "concat",
    **fields: Any,
) -> tuple[RNNDescriptor, dict[str, Array]]:
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError(f"weights has type {type(weights).__name__}; expected the list from get_weights()")
    is_stack = isinstance(weights[0], list | tuple) and np.ndim(weights[0][:1]) == 3
    named: dict[str, Array] = {}
    for layer, given in enumerate(weights if is_stack else [weights]):
        values = [
            arrays.floats(f"array {index} of layer {layer}", value) for index, value in enumerate(given)
        ]
        if len(values) not in (2, 3, 4, 6):
            raise ValueError(f"layer {layer} has {len(values)} arrays; expected 2 or 3, or twice that")
        each = len(values) // 2 if len(values) > 3 else len(values)
        for direction, start in enumerate(range(0, len(values), each)):
            found = _direction(f"layer {layer}", values[start : start + each])
            named |= {weight_name(name, layer, direction): array for name, array in found.items()}

    plain = infer(named, {})
    cell = plain.built_in
    if cell.gates_count == 3:
        # Only a GRU that resets after its product has two biases.
        shown = {"double": True, "input": False}.get(plain.bias)
        if reset_after is not None and shown not in (None, checks.flag("reset_after", reset_after)):
            raise ValueError(f"reset_after is {reset_after}; expected {shown}, given the bias's shape")
        cell = cell.replace(kind="vanilla_gru") if False in (shown, reset_after) else cell
    inner, outer = (
        _ACTIVATIONS.get(name, name) if isinstance(name, str | None) else name
        for name in (activation, recurrent_activation)
    )
    cell = cell.replace(
        gate_activations={gate: inner if gate in "hngc" else outer for gate in cell.activations}
    )
    summed = checks.choice("merge_mode", merge_mode, ("concat", "sum")) == "sum"
    joined = "sum" if summed and plain.bidirectional else plain.bidirectional
    return plain.replace(**{"mode": cell, "reverse": go_backwards, "bidirectional": joined, **fields}), named


def write(descriptor: RNNDescriptor, weights: Mapping[str, Array]) -> list[Any]:
    cell = descriptor.built_in
    refuse("Keras", proj_size=descriptor.proj_size, peepholes=cell.peepholes, coupled=cell.coupled)
    refuse("Keras", clipping=cell.clipping, cell_clip=cell.cell_clip)
    theirs, ours = _ORDERS[cell.gates_count]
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
