"""Dropout, with masks drawn inside the kernel. The backward pass is the same kernel and the same draw.

A unit's random word depends on the seed, the mask's counter, and its step, row and number alone:
each 64 units of a row take 16 Philox blocks, and word w of block j goes to unit 16 * w + j.
"""

import struct

from recurra.cells.philox import philox
from recurra.cpu.tokens import Tokens, over_tokens, share_of_tokens, token_row
from recurra.descriptors.dropout import Draw
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when, whole_or_part
from recurra.jit.values import FLOATS, I32, I64, Value, select, vector
from recurra.runtime.job import Recording, Task

_BLOCKS = 16
_UNITS = 4 * _BLOCKS
_BLOCK_BITS = 20  # of the first counter word; the rest hold the top of the mask's counter


def multiply_halves(word: Value, factor: int) -> tuple[Value, Value]:
    product = word.to(I64) * factor
    return (product >> 32).to(I32), product.to(I32)


def dropout(signature: Signature, itemsize: int) -> None:
    task = Task(signature)
    width, batch, positions = task.integer("width"), task.integer("batch"), task.pointer("positions", I64)
    seed, counter = task.slot_value("seed"), task.slot_value("counter") + task.integer("mask")
    threshold = task.slot_value("threshold").to(I32) - 1
    scale = task.slot_value("scale")
    scale = (scale if itemsize == 8 else scale.to(I32)).bits_as(FLOATS[itemsize])

    def words(value: Value) -> Value:
        return value.to(I32).broadcast(_BLOCKS)

    for token in loop(*share_of_tokens(task)):
        step, row = Variable(token // batch), Variable(token % batch)
        with when(~positions.is_null()):
            step.set(positions[2 * token])
            row.set(positions[2 * token + 1])
        source, result = (token_row(task, name, token, itemsize) for name in ("source", "result"))
        for unit in loop(0, width, _UNITS):
            block = words((counter >> 32 << _BLOCK_BITS) + unit // 4) + vector(range(_BLOCKS), I32)
            place = [block, words(row.get()), words(step.get()), words(counter)]
            for index, word in enumerate(philox(place, [words(seed), words(seed >> 32)], multiply_halves)):
                first, keep = unit + index * _BLOCKS, (word & 0x7FFFFFFF) > threshold
                for count in whole_or_part(width - first, _BLOCKS):
                    (result + first).store(
                        select(keep, (source + first).load(_BLOCKS, count) * scale, 0), count
                    )


def slots(draw: Draw, itemsize: int) -> dict[str, int]:
    """What a job with dropout binds for one run."""
    scale = struct.pack("<f" if itemsize == 4 else "<d", 1 / (1 - draw.p) if draw.p < 1 else 0)
    numbers = {"seed": draw.seed, "counter": draw.counter, "threshold": round(draw.p * 2**31)}
    return numbers | {"scale": int.from_bytes(scale, "little")}


def drop(
    recording: Recording, result: Tokens, source: Tokens, tokens: range, width: int, itemsize: int,
    *, mask: int, batch: int, positions: int = 0,
) -> None:  # fmt: skip
    """Record the run's `mask`-th mask. `positions` gives each token's (step, row) if the batch is ragged."""
    arguments = {name: recording.slot(name) for name in ("seed", "counter", "threshold", "scale")}
    arguments |= result.arguments("result") | source.arguments("source")
    arguments |= {"width": width, "batch": batch, "positions": positions, "mask": mask}
    over_tokens(recording, dropout, (itemsize,), arguments, tokens, 100 + 2 * width)
