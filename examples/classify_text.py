"""Fit a Keras text classifier twice from one seed, with and without `accelerate`.

    KERAS_BACKEND=jax python examples/classify_text.py [--epochs N] [--lines N]

It learns, byte by byte, which lines are indented in the reference that ships with Python (PSF License).
"""

import argparse
import time
from pydoc_data.topics import topics

import keras
import numpy as np
from keras import layers

import recurra.keras

LENGTH, BATCH = 90, 24


def labelled_lines(count):
    """Lines without their indentation, padded in front, and whether each was indented."""
    lines = sorted({line for text in topics.values() for line in text.splitlines() if len(line.strip()) > 20})
    lines = np.random.default_rng(0).permutation(lines)[:count]
    codes = keras.utils.pad_sequences([[*line.strip().encode()] for line in lines], LENGTH)
    return codes, np.array([line.startswith(" ") for line in lines], np.float32)


def fit(codes, labels, epochs, accelerated):
    """Each epoch's loss, and its duration. The first includes compiling."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([LENGTH], dtype="int32"),
            layers.Embedding(256, 32, mask_zero=True),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.GRU(64),
            layers.Dense(1, "sigmoid"),
        ]
    )
    if accelerated:
        recurra.keras.accelerate(model)
    model.compile("adam", "binary_crossentropy")
    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    history = model.fit(codes, labels, BATCH, epochs, verbose=0, callbacks=[clock], shuffle=False)
    return history.history["loss"], np.diff(ends)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lines", type=int, default=2400)
    options = parser.parse_args(arguments)
    if min(options.epochs, options.lines) < 1:
        parser.error("expected at least one epoch and one line")
    codes, labels = labelled_lines(options.lines)
    runs = {name: fit(codes, labels, options.epochs, name == "recurra") for name in ("Keras", "recurra")}
    for name, (losses, seconds) in runs.items():
        step = 1e3 * min(seconds) / np.ceil(len(codes) / BATCH)
        print(f"{name}: loss {losses[-1]:.4f} after {sum(seconds):.1f} s; {step:.1f} ms a step at best")
    return runs


if __name__ == "__main__":
    main()
