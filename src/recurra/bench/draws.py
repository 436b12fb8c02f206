"""Random problems, far from the benchmark's rows. Each is a suite and a row's text, to run again."""

import math
import random
from collections.abc import Iterator
from importlib.util import find_spec

from recurra import cells
from recurra.bench.catalogue import SUITES

# How often each suite is drawn.
_SHARES = {
    "numpy": 8, "live": 3, "train": 4, "onnx": 2, "int8": 1, "bfloat16": 1, "cells": 1,
    "conv": 4, "conv-first": 2, "conv-train": 2, "conv-int8": 1,
    "sequences": 6, "sequences-train": 3, "images": 3, "blocks": 3, "graphs": 4,
    "jax": 1, "jax-train": 1, "keras": 1,
}  # fmt: skip
_NEEDS = {"jax": "jax", "jax-train": "jax", "keras": "keras"}  # without it, the suite is not drawn
_MOST_OPERATIONS, _MOST_NUMBERS = 1e9, 1 << 23  # so that a problem takes seconds


def _size(generator: random.Random, most: int) -> int:
    """Evenly on a logarithmic scale."""
    return int(math.exp(generator.uniform(0, math.log(most + 1))))


def _recurrent(generator: random.Random, suite: str) -> tuple[str, dict[str, int]]:
    fields = {"input": _size(generator, 2048), "hidden": _size(generator, 2048)}
    fields["steps"] = 1 if generator.random() < 0.1 and suite != "cells" else _size(generator, 512)
    fields["batch"] = 1 if generator.random() < 0.3 else _size(generator, 256)
    if suite == "cells":  # a layer norm of a few units magnifies rounding without bound
        return generator.choice(cells.__all__), fields | {"hidden": max(16, fields["hidden"])}
    cell = generator.choice(
        ["lstm", "lstm", "gru", "gru", "rnn_tanh", "rnn_relu"][: 4 if suite == "int8" else 6]
    )
    fields |= {"layers": generator.choice([1, 1, 2, 3]), "directions": generator.choice([1, 1, 2])}
    if min(fields["steps"], fields["batch"]) > 1 and generator.random() < 0.25:
        fields["ragged"] = 1
    if (
        cell == "lstm"
        and fields["hidden"] > 1
        and suite not in ("onnx", "int8", "keras")
        and generator.random() < 0.15
    ):
        fields["proj"] = _size(generator, fields["hidden"] - 1)
    return cell, fields


def _layer(generator: random.Random, suite: str) -> dict[str, int]:
    """A convolution of any geometry."""
    dimensions = 2 if suite == "images" else generator.choice([1, 1, 1, 2, 3])
    fields = {"input": _size(generator, 512), "output": _size(generator, 512), "dimensions": dimensions}
    fields["taps"] = _size(generator, {1: 64, 2: 7, 3: 5}[dimensions])
    fields["side"] = _size(generator, {1: 100_000, 2: 256, 3: 64}[dimensions]) + fields["taps"]
    fields["batch"] = 1 if generator.random() < 0.6 else _size(generator, 32)
    match generator.choice(["plain", "plain", "dilated", "strided", "transposed", "depthwise", "grouped"]):
        case "dilated":
            fields["dilation"] = 1 + _size(generator, 12 // dimensions)
        case "strided" | "transposed" as kind:
            fields |= {
                "stride": 1 + _size(generator, 8 // dimensions**2 + 1),
                "transposed": int(kind != "strided"),
            }
        case "depthwise":
            fields["output"] = fields["groups"] = fields["input"]
        case "grouped":
            fields["groups"] = groups = 1 + _size(generator, 31)
            fields |= {name: -(-fields[name] // groups) * groups for name in ("input", "output")}
    return fields


def _text(generator: random.Random, suite: str) -> str:
    if suite in ("sequences", "sequences-train", "images", "blocks"):
        return ",".join(f"{name}={value}" for name, value in _layer(generator, suite).items())
    if suite == "graphs":
        dimensions = generator.choice([1, 2])
        fields = {
            "seed": generator.randrange(1 << 20),
            "steps": _size(generator, 60),
            "dimensions": dimensions,
        }
        fields |= {
            "channels": _size(generator, 256),
            "side": _size(generator, {1: 20_000, 2: 128}[dimensions]),
        }
        return ",".join(f"{name}={value}" for name, value in fields.items())
    if suite.startswith("conv"):
        limits = {"batch": 32, "input": 1024, "output": 1024, "side": 256}
        return ",".join(f"{name}={_size(generator, most)}" for name, most in limits.items())
    cell, fields = _recurrent(generator, suite)
    return ",".join([cell, *(f"{name}={value}" for name, value in fields.items())])


def problems(count: int, seed: int) -> Iterator[tuple[str, str]]:
    generator = random.Random(seed)
    shares = {suite: share for suite, share in _SHARES.items() if find_spec(_NEEDS.get(suite, "recurra"))}
    for suite in generator.choices(list(shares), list(shares.values()), k=count):
        while True:
            row = SUITES[suite].parse(text := _text(generator, suite))
            if row.operations <= _MOST_OPERATIONS and row.numbers <= _MOST_NUMBERS:
                break
        yield suite, text
