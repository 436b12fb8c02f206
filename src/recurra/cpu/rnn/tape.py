"""The tape: what a training pass keeps for its backward pass, and where."""

import functools
import itertools
import math
from typing import NamedTuple

from recurra.cpu.rnn.batch import Shape
from recurra.cpu.rnn.launch import plans_for, state_bytes
from recurra.cpu.rnn.stack import Masks, Stack
from recurra.cpu.tokens import Tokens
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.memory import padded_stride, round_up

_CHUNK_TOKENS = 512  # at least: the weights' gradients are read and written once for each chunk
_CHUNK_BYTES = 1 << 20  # of adjoints; each chunk takes time to record
_FINER = 8  # a shorter pass has chunks down to so many times smaller, to have as many to overlap
_ALIGNMENT = 8  # of rows, in elements, as the GPU's kernels need it


class Part(NamedTuple):
    """An array on a tape of n tokens. It starts at byte `start * n`, and has rows of `stride` elements."""

    start: int
    stride: int
    dtype: str


class TapeLayout(NamedTuple):
    """For any back end. A record has what the backward step reads, for each token and direction."""

    inputs: dict[int, Part]  # of each layer but the first, after dropout
    records: dict[int, Part]  # of each layer, unless they are recomputed
    token_bytes: int


@functools.lru_cache(256)
def tape_layout(stack: Stack, masks: Masks, recomputes: bool = False) -> TapeLayout:
    d, size = stack.descriptor, 0

    def part(width: int, dtype: str, count: int) -> Part:
        nonlocal size
        start, stride = size, padded_stride(round_up(width, _ALIGNMENT), ITEMSIZES[dtype])
        size += count * stride * ITEMSIZES[dtype]
        return Part(start, stride, dtype)

    inputs = {layer: part(d.output_size, d.dtype, 1) for layer in range(1, d.num_layers)}
    records = {
        layer: part(stack.derivative(layer, masks).tape_width, stack.sum_type, d.directions)
        for layer in range(0 if recomputes else d.num_layers)
    }
    return TapeLayout(inputs, records, size)


class Tape:
    """A CPU pass's tape. The backward pass takes the steps in *chunks*.

    To recompute, there are no records but *checkpoints*: the carried states at the start of each chunk.
    """

    def __init__(self, stack: Stack, shape: Shape, threads: int, address: int = 0) -> None:
        d, (steps, rows, self._tokens, *_), self._address = stack.descriptor, shape, address
        self.recomputes, self._sum_type = shape.tape == "recompute", stack.sum_type
        self._layout = tape_layout(stack, shape.masks, self.recomputes)
        # Chunks depend on the shape alone, as the order of sums must.
        usual = _CHUNK_BYTES // (d.cell.gates_count * d.hidden_size * stack.itemsize)
        wanted = max(_CHUNK_TOKENS, usual // _FINER, min(usual, self._tokens // _FINER))
        count = max(1, min(self._tokens // wanted, math.isqrt(steps) if self.recomputes else steps))
        self._cuts = [-(-steps * chunk // count) for chunk in range(count + 1)]
        self.nbytes = self._layout.token_bytes * self._tokens
        self._checkpoints: dict[int, tuple[int, int, int]] = {}  # by layer: start, groups, a group's bytes
        for layer in range(d.num_layers) if self.recomputes and self._tokens else ():
            layout = stack.forward_layout(layer, shape.masks, shape.all_states)
            groups = plans_for(layout, d, shape, threads)[0].groups
            size = state_bytes(layout, -(-rows // groups))
            self._checkpoints[layer] = self.nbytes, groups, size
            self.nbytes += d.directions * count * groups * size

    def chunks(self, descending: bool) -> list[range]:
        return [range(*pair) for pair in itertools.pairwise(self._cuts)][:: -1 if descending else 1]

    def _rows(self, part: Part, index: int = 0) -> Tokens:
        rows = Tokens(self._address + part.start * self._tokens, part.stride, part.dtype)
        return rows.columns_from(index * self._tokens * part.stride)

    def input(self, layer: int) -> Tokens:
        return self._rows(self._layout.inputs[layer])

    def record(self, layer: int, direction: int) -> Tokens:
        return self._rows(self._layout.records[layer], direction)

    def checkpoint(self, layer: int, direction: int, chunk: int) -> Tokens:
        """A row for each group of the launch that made it."""
        start, groups, size = self._checkpoints[layer]
        start += (direction * (len(self._cuts) - 1) + chunk) * groups * size
        return Tokens(self._address + start, size // ITEMSIZES[self._sum_type], self._sum_type)
