"""Dropout, with masks drawn inside the kernel. The backward pass is the same kernel and the same draw.

A unit's random word depends on the seed, the mask's counter, and its step, row and number alone:
each 64 units of a row take 16 Philox blocks, and word w of block j goes to unit 16 * w + j.
"""

import struct
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from recurra.cells.philox import philox
from recurra.cpu.tokens import Span, Tokens, over_tokens, share_of_tokens, token_row
from recurra.descriptors.dropout import Draw
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when, whole_or_part
from recurra.jit.values import F32, F64, I32, I64, Value, minimum, select, target, vector
from recurra.runtime.memory import Array
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_BLOCKS = 16
_UNITS = 4 * _BLOCKS
_BLOCK_BITS = 20  # of the first counter word; the rest hold the top of the mask's counter


class _Word(IntEnum):
    SEED = 0
    COUNTER = 1  # of the first mask
    THRESHOLD = 2  # a unit is dropped if 31 random bits are below it
    SCALE = 3  # the bits of a float


DRAW_WORDS = len(_Word)


def multiply_halves(word: Value, factor: int) -> tuple[Value, Value]:
    """Words lie in 64-bit lanes, whose upper halves do not matter. That saves shuffling them."""
    product = (word & 0xFFFFFFFF) * factor
    return product >> 32, product


def dropout(signature: Signature, dtype: str, has_source: bool) -> None:
    """Without a source it writes the factors themselves."""
    task, lanes = Task(signature), target().lanes(4)
    width, rows, positions = task.integer("width"), task.integer("rows"), task.pointer("positions", I64)
    draw = task.pointer("draw", I64)
    seed, counter = draw[_Word.SEED], draw[_Word.COUNTER] + task.integer("mask")
    threshold, scale = draw[_Word.THRESHOLD].to(I32) - 1, draw[_Word.SCALE]
    scale = scale.bits_as(F64) if dtype == "float64" else scale.to(I32).bits_as(F32)

    def words(value: Value) -> Value:
        return value.broadcast(lanes)

    for token in loop(*share_of_tokens(task)):
        step, row = Variable(token // rows), Variable(token % rows)
        with when(~positions.is_null()):
            step.set(positions[2 * token])
            row.set(positions[2 * token + 1])
        source, result = (token_row(task, name, token, dtype) for name in ("source", "result"))
        for unit in loop(0, width, _UNITS):
            for block in loop(0, minimum(width - unit, _BLOCKS), lanes):
                number = words(((counter >> 32) << _BLOCK_BITS) + unit // 4 + block) + vector(
                    range(lanes), I64
                )
                place = [
                    number,
                    words(row.get()),
                    words(step.get() * task.integer("by_step")),
                    words(counter),
                ]
                for index, word in enumerate(
                    philox(place, [words(seed), words(seed >> 32)], multiply_halves)
                ):
                    first, keep = unit + block + index * _BLOCKS, (word.to(I32) & 0x7FFFFFFF) > threshold
                    for count in whole_or_part(width - first, lanes):
                        kept = (
                            (source + first).load(lanes, count) * scale
                            if has_source
                            else scale.broadcast(lanes)
                        )
                        (result + first).store(select(keep, kept, 0), count)


def table(draws: Mapping[str, Draw], itemsize: int) -> Array:
    """What decides one run's masks: a row of `_Word`s for each kind, in the order of their names."""
    rows = []
    for _, draw in sorted(draws.items()):
        scale = struct.pack("<d" if itemsize == 8 else "<f", 1 / (1 - draw.p) if draw.p < 1 else 0)
        rows.append((draw.seed, draw.counter, round(draw.p * 2**31), int.from_bytes(scale, "little")))
    return np.array(rows, np.uint64)


def drop(
    recording: Recording, result: Tokens, source: Tokens | None, tokens: range | Span, width: int,
    *, draw: int, mask: int, rows: int, positions: int = 0, by_step: bool = True,
) -> None:  # fmt: skip
    """Emit the `mask`-th mask of the row of a `table` at `draw`. Unless `by_step`, all steps have one.

    `positions` gives each token's (step, row) if the batch is ragged.
    """
    arguments = result.arguments("result") | (source or result).arguments("source") | {"draw": draw}
    arguments |= {"width": width, "rows": rows, "positions": positions, "mask": mask, "by_step": by_step}
    over_tokens(recording, dropout, (result.dtype, source is not None), arguments, tokens, 60 + 2 * width)
