"""The weights and attributes of ONNX's RNN, GRU and LSTM nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.cell import CellDescriptor
from recurra.descriptors.rnn import RNNDescriptor, weight_name
from recurra.formats.gates import dense_layer, refuse, reorder
from recurra.formats.weights import infer
from recurra.operators import arrays
from recurra.runtime.memory import Array

_ORDERS = {1: ("h", "h"), 3: ("zrn", "rzn"), 4: ("iofg", "ifgo")}  # by gate count: ONNX's and ours
_SHARING = {1: ("h",), 3: ("rz", "n"), 4: ("ifo", "g", "c")}  # the gates of each listed activation
_ATTRIBUTES = ("activations", "activation_alpha", "activation_beta")
# ONNX's name: ours, and the defaults of the alpha and beta that it takes
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Tanh": ("tanh", ()),
    "Sigmoid": ("logistic", ()),
    "Relu": ("relu", ()),
    "LeakyRelu": ("relu", (0.01,)),
    "Elu": ("elu", (1.0,)),
    "Softplus": ("softplus", ()),
    "Softsign": ("softsign", ()),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
    "Affine": ("affine", (1.0, 0.0)),
    "ScaledTanh": ("scaled_tanh", (1.0, 1.0)),
}


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _listed(
    names: Sequence[Any],
    alphas: Sequence[float],
    betas: Sequence[float],
    defaults: Mapping[str, tuple[float, ...]] | None = None,
) -> list[tuple[Any, ...]]:
    """Each activation as (ONNX's name, *parameters). One that takes an alpha or a beta consumes the next."""
    spellings = {name.lower(): name for name in _ACTIVATIONS}
    parameters, listed = (iter(alphas), iter(betas)), []
    for name in map(_text, names):
        name = checks.choice("activations", spellings.get(str(name).lower(), name), _ACTIVATIONS)
        listed.append((name, *map(next, parameters, (defaults or {}).get(name, _ACTIVATIONS[name][1]))))
    return listed


def _as_attributes(listed: Sequence[Sequence[Any]]) -> dict[str, list[Any]]:
    columns = ([entry[i] for entry in listed if i < len(entry)] for i in range(len(_ATTRIBUTES)))
    return {name: values for name, values in zip(_ATTRIBUTES, columns, strict=True) if values}


def _gate_activations(listed: list[tuple[Any, ...]], gates: int, directions: int) -> dict[str, Any]:
    sharing = _SHARING[gates]
    if len(listed) != len(sharing) * directions and not (gates == 1 and len(listed) == 2):
        raise ValueError(f"activations has {len(listed)} entries; expected {len(sharing) * directions}")
    if directions == 2 and listed[: len(sharing)] != listed[len(sharing) :]:
        raise ValueError(
            f"activations is {[name for name, *_ in listed]}; expected the same for both directions, "
            "with the same parameters; recurra.onnx.load_layers gives such a node as two layers"
        )
    return {
        gate: (_ACTIVATIONS[name][0], *parameters)
        for group, (name, *parameters) in zip(sharing, listed, strict=False)
        for gate in group
    }


def as_layers(node: Mapping[str, Any], defaults: Mapping[str, tuple[float, ...]]) -> list[dict[str, Any]]:
    """A node as arguments for `read`: one set, or one for each direction if their activations differ.

    `defaults` replace the specification's, for activations whose parameters the node leaves out.
    """
    names, alphas, betas = (node.get(name, ()) for name in _ATTRIBUTES)
    listed = _listed(names, alphas, betas, defaults)
    rest, half = {name: value for name, value in node.items() if name not in _ATTRIBUTES}, len(listed) // 2
    if _text(node.get("direction")) != "bidirectional" or listed[:half] == listed[half:]:
        return [rest | _as_attributes(listed)]
    return [
        rest
        | {name: np.split(node[name], 2)[index] for name in "WRBP" if name in node}
        | {"direction": direction, **_as_attributes(own)}
        for index, (direction, own) in enumerate((("forward", listed[:half]), ("reverse", listed[half:])))
    ]


def read(
    W: Any,
    R: Any,
    B: Any = None,
    P: Any = None,
    *,
    direction: Any = None,
    hidden_size: int | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    clip: float | None = None,
    activations: Sequence[Any] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **fields: Any,
) -> tuple[RNNDescriptor, dict[str, Array]]:
    W, R = arrays.floats("W", W), arrays.floats("R", R)
    if R.ndim != 3 or len(R) not in (1, 2) or not R.size or R.shape[1] / R.shape[2] not in _ORDERS:
        raise ValueError(f"R has shape {R.shape}; expected (1 or 2 directions, 1, 3 or 4 * hidden, hidden)")
    directions, rows, hidden = R.shape
    if hidden_size not in (None, hidden):
        raise ValueError(f"hidden_size is {hidden_size}; expected {hidden}, as in R")
    allowed = ("bidirectional",) if directions == 2 else ("forward", "reverse")
    direction = checks.choice("direction", _text(direction) or allowed[0], allowed)
    found = {"weight_ih": arrays.check_shape("W", W, (directions, rows, *W.shape[-1:])), "weight_hh": R}
    if B is not None:
        biases = arrays.check_shape("B", arrays.floats("B", B), (directions, 2 * rows))
        found["bias_ih"], found["bias_hh"] = np.split(biases, 2, axis=1)
    named = {
        weight_name(name, 0, d): reorder(array[d], *_ORDERS[rows // hidden])
        for name, array in found.items()
        for d in range(directions)
    }
    if P is not None:
        for d, peepholes in enumerate(
            arrays.check_shape("P", arrays.floats("P", P), (directions, 3 * hidden))
        ):
            named[weight_name("peephole", 0, d)] = reorder(peepholes, "iof", "ifo")

    plain = infer(named, {})
    cell = plain.built_in.replace(clipping=clip, coupled=bool(input_forget))
    if cell.gates_count == 3 and not linear_before_reset:
        cell = cell.replace(kind="vanilla_gru")
    if len(activations):
        listed = _listed(activations, activation_alpha, activation_beta)
        cell = cell.replace(gate_activations=_gate_activations(listed, cell.gates_count, directions))
    return plain.replace(**{"mode": cell, "reverse": direction == "reverse", **fields}), named


def _activation_attributes(cell: CellDescriptor, directions: int) -> dict[str, list[Any]]:
    names = {ours: name for name, (ours, _) in _ACTIVATIONS.items()}
    listed = []
    for group in _SHARING[cell.gates_count] * directions:
        (ours, *parameters), *others = {cell.activations[gate] for gate in group}
        refuse("ONNX", gate_activations=others and cell.gate_activations)
        listed.append(["Relu"] if (ours, parameters) == ("relu", [0]) else [names[ours], *parameters])
    return _as_attributes(listed)


def write(descriptor: RNNDescriptor, weights: Mapping[str, Array], layer: int | None) -> dict[str, Any]:
    cell, last = descriptor.built_in, descriptor.num_layers - 1
    refuse("ONNX", proj_size=descriptor.proj_size, cell_clip=cell.cell_clip)
    if layer is None and last:
        raise ValueError(f"layer is None; expected 0 to {last}, as an ONNX node has one layer")
    layer = checks.integer("layer", layer or 0, 0, last)
    found = [dense_layer(descriptor, weights, layer, direction) for direction in range(descriptor.directions)]
    theirs, ours = _ORDERS[cell.gates_count]

    def stacked(name: str) -> Array:
        return np.stack([reorder(each[name], ours, theirs) for each in found])

    node: dict[str, Any] = {"W": stacked("weight_ih"), "R": stacked("weight_hh")}
    node["B"] = np.concatenate([stacked("bias_ih"), stacked("bias_hh")], axis=1)
    if cell.peepholes:
        node["P"] = np.stack([reorder(each["peephole"], "ifo", "iof") for each in found])
    node["hidden_size"] = descriptor.hidden_size
    node["direction"] = (
        "bidirectional" if descriptor.bidirectional else "reverse" if descriptor.reverse else "forward"
    )
    optional = {
        "linear_before_reset": int(cell.kind == "gru_linear_before_reset"),
        "input_forget": int(cell.coupled),
        "clip": cell.clipping,
    }
    return (
        node | {k: v for k, v in optional.items() if v} | _activation_attributes(cell, descriptor.directions)
    )
