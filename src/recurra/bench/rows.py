"""The benchmark's problems."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurra import cells
from recurra.descriptors import checks
from recurra.descriptors.rnn import MODES, RNNDescriptor
from recurra.runtime.memory import Array


@dataclass(frozen=True)
class Row:
    name: str
    cell: str
    input: int
    hidden: int
    layers: int = 1
    directions: int = 1
    steps: int = 100
    batch: int = 1
    proj: int = 0
    ragged: bool = False  # lengths are spread evenly from 1 to `steps`

    @property
    def descriptor(self) -> RNNDescriptor:
        return RNNDescriptor(
            getattr(cells, self.cell) if self.cell in cells.__all__ else self.cell, self.input, self.hidden,
            num_layers=self.layers, bidirectional=self.directions == 2, proj_size=self.proj,
        )  # fmt: skip

    @property
    def lengths(self) -> Array | None:
        spread = np.linspace(self.steps, 1, self.batch).round().astype(np.int64)
        return np.random.default_rng(0).permutation(spread) if self.ragged else None

    @property
    def operations(self) -> float:
        """Of the products alone, in a forward pass."""
        tokens = self.steps * self.batch if self.lengths is None else int(self.lengths.sum())
        return 2 * tokens * self.weights

    @property
    def weights(self) -> int:
        """In the matrices."""
        return sum(math.prod(shape) for shape in self.descriptor.weight_shapes.values() if len(shape) == 2)

    @property
    def numbers(self) -> int:
        """About as many as the problem holds."""
        return self.weights + self.steps * self.batch * (self.input + self.hidden * self.directions)

    def reading(self, passes: int = 1) -> tuple[int, int]:
        """In float32. A step reads a layer's recurrent matrices, and a call of one step reads all weights."""
        if self.steps == 1:
            return 4 * self.weights, passes
        shapes = self.descriptor.layer_shapes(0)
        recurrent = sum(math.prod(shapes[name]) for name in ("weight_hh", "weight_hr") if name in shapes)
        return 4 * recurrent, passes * self.steps * self.layers * self.directions

    def random_input(self) -> Array:
        return np.random.default_rng(1).standard_normal((self.steps, self.batch, self.input), np.float32)


ROWS = (
    Row("vad-step", "lstm", 128, 128, steps=1),
    Row("denoise-step", "gru", 256, 256, layers=3, steps=1),
    Row("rollout-step", "lstm", 512, 128, steps=1, batch=8),
    Row("amp", "lstm", 1, 18, layers=3, steps=4096),
    Row("tiny", "gru", 8, 4, directions=2, steps=33, batch=64),
    Row("vad-file", "lstm", 128, 128, steps=2000),
    Row("diarize", "lstm", 60, 128, layers=4, directions=2, steps=589),
    Row("ocr", "lstm", 256, 256, directions=2, steps=100),
    Row("codec", "lstm", 512, 512, layers=2, steps=150),
    Row("speaker", "lstm", 40, 256, layers=3, steps=160, batch=16),
    Row("forecast", "lstm", 32, 40, layers=2, steps=96, batch=128),
    Row("denoise", "gru", 256, 256, steps=200, batch=32),
    Row("speech", "lstm", 512, 1024, layers=2, steps=50, batch=8, proj=512),
    Row("large", "lstm", 512, 512, steps=50, batch=64),
    Row("plain", "rnn_tanh", 128, 256, steps=100, batch=32),
    Row("ragged", "gru", 64, 128, layers=2, directions=2, steps=200, batch=32, ragged=True),
)


STEPPED_ROWS = (
    Row("small-cell", "gru", 32, 32, steps=30),
    Row("pointer", "lstm", 64, 64, steps=30, batch=16),
    Row("captioner", "lstm", 128, 256, steps=30, batch=8),
    Row("dreamer", "gru", 200, 200, steps=20, batch=50),
    Row("wide-dreamer", "gru", 512, 512, steps=15, batch=16),
    Row("many-rows", "lstm", 256, 256, steps=8, batch=256),
    Row("tacotron", "lstm", 768, 1024, steps=6, batch=32),
)


@dataclass(frozen=True)
class ConvRow:
    """3x3, with padding 1 and a bias."""

    batch: int
    input: int
    output: int
    side: int
    text: str = ""  # as the user wrote it

    @property
    def name(self) -> str:
        return self.text or f"{self.batch}x{self.input}->{self.output}@{self.side}"

    @property
    def operations(self) -> float:
        """Of direct convolution, so Winograd can pass the machine's peak."""
        return 2 * self.batch * self.side**2 * self.input * self.output * 9

    @property
    def numbers(self) -> int:
        return 9 * self.input * self.output + self.batch * self.side**2 * (self.input + self.output)

    def random_arrays(self) -> tuple[Array, Array, Array]:
        """Channels-first images, the weights and the bias."""
        normal: Any = functools.partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
        weight = normal((self.output, self.input, 3, 3)) / np.float32(3 * self.input**0.5)
        return normal((self.batch, self.input, self.side, self.side)), weight, normal(self.output)


_VGG = [(3, 64, 224), (64, 64, 224), (128, 128, 112), (256, 256, 56), (512, 512, 28), (512, 512, 14)]
_RESNET = [(64, 64, 56), (128, 128, 28), (256, 256, 14), (512, 512, 7)]
CONV_ROWS = (
    *(ConvRow(1, *shape) for shape in _VGG + _RESNET),
    ConvRow(16, 64, 64, 56),
    ConvRow(16, 256, 256, 14),
    ConvRow(1, 160, 32, 128),  # Real-ESRGAN
    ConvRow(1, 192, 64, 128),
    ConvRow(64, 32, 32, 32),
)


def numbers(text: str) -> dict[str, int]:
    return {name.strip(): int(value) for name, value in (setting.split("=") for setting in text.split(","))}


def cell_rows(names: Collection[str]) -> list[Row]:
    return [
        Row(f"{name},hidden={hidden},batch={batch}", name, hidden, hidden, batch=batch)
        for name, hidden, batch in itertools.product(names, (64, 128, 256), (1, 8, 32))
    ]


def parse_cell(names: Collection[str], text: str) -> Row:
    """A shape such as "slstm,hidden=128,batch=8", for one of the cells `names`."""
    name, _, settings = text.partition(",")
    with contextlib.suppress(KeyError, ValueError):
        fields = numbers(settings)
        if (
            name in names
            and min(fields.values()) > 0
            and fields.keys() <= {"input", "hidden", "steps", "batch"}
        ):
            sizes: dict[str, Any] = {"input": fields["hidden"]} | fields
            return Row(text, name, **sizes)
    raise ValueError(
        f"the row is {text!r}; expected CELL,hidden=N and any of input, steps and batch, "
        f"for the cells {', '.join(names)}"
    )


def parse(text: str) -> Row:
    """A row's name, or a shape such as "lstm,input=64,hidden=128,steps=50,batch=8"."""
    for row in (*ROWS, *STEPPED_ROWS):
        if row.name == text:
            return row
    cell, _, settings = text.partition(",")
    try:
        fields = numbers(settings)
        row = Row(text, cell.strip(), ragged=bool(fields.pop("ragged", 0)), **fields)
    except (TypeError, ValueError):
        raise ValueError(
            f"the row is {text!r}; expected one of {', '.join(row.name for row in ROWS)}, or "
            "CELL,input=N,hidden=N and any of layers, directions, steps, batch, proj and ragged"
        ) from None
    checks.choice("the cell", row.cell, MODES)
    if min(row.steps, row.batch) < 1 or row.directions not in (1, 2):
        raise ValueError(f"the row is {text!r}; expected positive steps and batch, and 1 or 2 directions")
    assert row.descriptor  # validates the rest
    return row


def parse_conv(text: str) -> ConvRow:
    """A shape such as "batch=1,input=64,output=64,side=56"."""
    try:
        if min((fields := {"batch": 1} | numbers(text)).values()) > 0:
            return ConvRow(**fields, text=text)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"the row is {text!r}; expected input=N,output=N,side=N and perhaps batch=N, all positive"
    )
