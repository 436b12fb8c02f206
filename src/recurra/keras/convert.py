"""Converting a model's layers in place. They keep their classes, so whatever Keras saves is plain."""

import types
import warnings
from collections.abc import Callable
from typing import Any

import keras

from recurra.formats.keras_layers import kind
from recurra.keras import layers
from recurra.keras.backends import current, log


def _replacement(layer: Any) -> tuple[str, Callable[..., Any]] | None:
    """The method of the layer that recurra takes over, and what takes its place."""
    wrap = backend.outside_compiler if (backend := current()) else lambda function: function
    if layers.is_recurrent(layer):
        return "inner_loop", wrap(layers.inner_loop)
    if kind(layer) == "Bidirectional" and all(map(layers.is_recurrent, layers.directions(layer))):
        return "call", wrap(layers.bidirectional_call)
    return None


def _layers(model: Any) -> list[Any]:
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model has type {type(model).__name__}; expected a Keras model or layer")
    return model._flatten_layers()


def _forget_traces(model: Any) -> None:
    for layer in _layers(model):
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def accelerate[Model](model: Model) -> Model:
    """Run the LSTM, GRU, SimpleRNN and Bidirectional layers of a model on recurra. In place; returns it.

    It works before or after `compile`. Variables stay the same objects, and a saved model loads without
    recurra. It warns if there is nothing to convert, and raises TypeError if `model` is not a Keras layer.

    >>> model = accelerate(keras.Sequential([keras.Input((20, 4)), keras.layers.LSTM(8)]))
    >>> tuple(model(keras.ops.ones((2, 20, 4))).shape)
    (2, 8)
    """
    count = 0
    for layer in _layers(model):
        if replacement := _replacement(layer):
            name, function = replacement
            vars(layer).setdefault(name, types.MethodType(function, layer))
            count += 1
        elif isinstance(layer, keras.layers.RNN):
            log.info("leaving %s to Keras: it, or its cell, computes something of its own", layer.name)
    if not count or current() is None:
        reason = (
            f"there are no kernels for the {keras.backend.backend()} back end"
            if count
            else "it has no LSTM, GRU or SimpleRNN of Keras's own. If `build` makes them, build it first"
        )
        warnings.warn(f"recurra.keras.accelerate converted nothing: {reason}", stacklevel=2)
    _forget_traces(model)
    return model


def restore[Model](model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model. Raises TypeError if it is not a Keras layer.

    >>> layer = keras.layers.GRU(8)
    >>> restore(accelerate(layer)) is layer
    True
    """
    for layer in _layers(model):
        name, function = _replacement(layer) or ("", None)
        if function and getattr(vars(layer).get(name), "__func__", None) is function:
            del vars(layer)[name]
    _forget_traces(model)
    return model
