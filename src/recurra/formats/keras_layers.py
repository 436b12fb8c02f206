"""What a Keras layer's options mean. Layers are read by their attributes, so Keras 2's work too."""

import sys
from collections.abc import Sequence
from typing import Any

from recurra.descriptors.cell import CellDescriptor

GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
_PACKAGES = ("keras", "tf_keras", "tensorflow")
_ACTIVATIONS: dict[Any, Any] = {"leaky_relu": ("relu", 0.2), "linear": "affine", None: "affine"}
_SAME_NAMES = ("tanh", "sigmoid", "relu", "elu", "softplus", "softsign")


def is_layer(value: Any) -> bool:
    return hasattr(value, "get_weights")


def _package(thing: Any) -> str | None:
    """The distribution of Keras that defines a function or a class, if one does."""
    name = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return name if name in _PACKAGES else None


def activation(field: str, value: Any) -> Any:
    """A Keras activation, given by its name or as its function, as `CellDescriptor` takes it."""
    if callable(value):
        name, package = getattr(value, "__name__", ""), _package(value)
        if package and name == "hard_sigmoid":
            is_keras_3 = package == "keras" and int(sys.modules[package].__version__.split(".")[0]) >= 3
            return ("hard_sigmoid", 1 / 6 if is_keras_3 else 0.2, 0.5)
        if not package or name not in (*_SAME_NAMES, *_ACTIVATIONS):
            known = ", ".join((*_SAME_NAMES, "hard_sigmoid", "leaky_relu", "linear"))
            raise ValueError(f"{field} is {value!r}; expected one of Keras's {known}")
        value = name
    if isinstance(value, str) and (value := value.lower()) == "hard_sigmoid":
        raise ValueError(
            f"{field} is 'hard_sigmoid', whose slope is 0.2 in Keras 2 and 1/6 in Keras 3; pass "
            "('hard_sigmoid', 0.2) or ('hard_sigmoid', 1 / 6), or the layer itself"
        )
    return _ACTIVATIONS.get(value, value) if isinstance(value, str | None) else value


def cell(gates: int, inner: Any, outer: Any, reset_after: bool) -> CellDescriptor:
    """The cell whose `activation` is `inner`, and whose `recurrent_activation` is `outer`."""
    kinds = {1: "vanilla_rnn", 3: "gru_linear_before_reset" if reset_after else "vanilla_gru"}
    plain = CellDescriptor(kinds.get(gates, "vanilla_lstm"))
    inner, outer = activation("activation", inner), activation("recurrent_activation", outer)
    return plain.replace(gate_activations={g: inner if g in "hngc" else outer for g in plain.activations})


def kind(layer: Any) -> str | None:
    """The name of Keras's own class that computes for `layer`: a subclass may not change the computation."""
    for base in type(layer).__mro__:
        if _package(base):
            return base.__name__
        if vars(base).keys() & {"__call__", "call", "inner_loop"}:
            break
    return None


def _one_way_options(layer: Any) -> dict[str, Any]:
    if kind(layer) not in GATES:
        raise TypeError(
            f"a layer has type {type(layer).__name__}; expected Keras's own LSTM, GRU, SimpleRNN, or a "
            "Bidirectional of one"
        )
    if not layer.built:
        raise ValueError(f"the layer {layer.name} has no weights yet; expected one that has been built")
    defaults = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    found = {name: activation(name, getattr(layer.cell, name, other)) for name, other in defaults.items()}
    reset_after = bool(getattr(layer.cell, "reset_after", False))
    return found | {"reset_after": reset_after, "go_backwards": bool(layer.go_backwards)}


def _options(layer: Any) -> dict[str, Any]:
    if kind(layer) != "Bidirectional":
        return _one_way_options(layer) | {"merge_mode": None}
    forward, backward = map(_one_way_options, (layer.forward_layer, layer.backward_layer))
    if forward["go_backwards"] or forward != backward | {"go_backwards": False}:
        raise ValueError(
            f"the directions of {layer.name} have the options {forward} and {backward}; expected the same, "
            "with only the second going backwards"
        )
    if layer.merge_mode not in ("concat", "sum"):
        raise ValueError(f"merge_mode is {layer.merge_mode!r}; expected 'concat' or 'sum'")
    return forward | {"merge_mode": layer.merge_mode}


def stack_options(layers: Sequence[Any]) -> dict[str, Any]:
    """The options of layers that follow one another, which must agree, as a descriptor has one set."""
    first, *others = map(_options, layers)
    for index, options in enumerate(others, 1):
        if options != first:
            raise ValueError(f"layer {index} has the options {options}; expected those of layer 0, {first}")
    return first
