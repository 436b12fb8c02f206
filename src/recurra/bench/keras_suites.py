"""A heat for the Keras front end, on the back end that KERAS_BACKEND names."""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers

from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat
from recurra.keras import accelerate


def _model(row: Row) -> Any:
    """The row's layers under a forecaster's head. Its rate of learning is 0, so the loss stays the same."""
    kind = {"lstm": layers.LSTM, "gru": layers.GRU}.get(row.cell) or functools.partial(
        layers.SimpleRNN, activation=row.cell.removeprefix("rnn_")
    )
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((row.steps, row.input)), *[layers.Masking()] * row.ragged])
    for index in range(row.layers):
        layer = kind(row.hidden, return_sequences=index + 1 < row.layers)
        model.add(layers.Bidirectional(layer) if row.directions == 2 else layer)
    model.add(layers.Dense(1))
    model.compile(keras.optimizers.Adam(0.0), "mse")
    return model


def train(row: Row, threads: int) -> Heat:
    """One step of `fit`: the forward and backward passes, Adam's update, and the loss as a metric."""
    if row.proj:
        raise ValueError(f"the row is {row.name!r}; expected one without a projection, which Keras lacks")
    x, y = row.random_input().swapaxes(0, 1).copy(), np.ones((row.batch, 1), np.float32)
    for sequence, length in zip(x, () if row.lengths is None else row.lengths, strict=False):
        sequence[: row.steps - length] = 0  # padded in front, as by `pad_sequences`
    if keras.backend.backend() == "torch":  # an earlier row's contestant may have left it otherwise
        from recurra.bench import torch_peers

        torch_peers.contestant("", "", object, threads, gradients=True).ready()
    ours, theirs = accelerate(_model(row)), _model(row)
    contestants = [
        Contestant(library, keras.backend.backend(), functools.partial(model.train_on_batch, x, y))
        for library, model in (("recurra", ours), ("keras", theirs))
    ]
    return Heat(row.name, contestants, np.array(contestants[1].call(), np.float64), 3 * row.operations)
