"""The caller's arrays as rows of tokens: in place where they lie well, and otherwise through scratch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from recurra.cpu import dropout
from recurra.cpu.rnn.ordering import put_in_order
from recurra.cpu.tokens import Span, Tokens, itemsize_of, move
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.memory import padded_stride
from recurra.runtime.recording import Recording


class Shape(NamedTuple):
    """What a pass is recorded for."""

    steps: int
    rows: int
    tokens: int  # at most
    all_states: bool
    masks: frozenset[str]  # the kinds that it draws, named as in `RNNDescriptor.dropouts`
    tape: str  # for training: "keep" or "recompute"


class Prelude(IntEnum):
    """The rounds that come before a pass's first layer."""

    ORDER_ROWS_AND_MASK_WEIGHTS = 0
    GATHER_AND_PACK = 1


class Reader(Enum):
    """What reads or writes an array, which decides how it may lie. See `Tokens`."""

    ANY = auto()
    RECURRENCE = auto()  # it takes gaps
    SEQUENCE = auto()  # the recurrence, as its x, y or dy, which may also be padded


class Batch:
    """`buffers` are [steps, rows, width] sequences, or [tokens, 1, width] if packed, and states, which are
    [layers * directions, rows, width]. Each direction of a layer is a *cell*.
    """

    def __init__(self, recording: Recording, shape: Shape, buffers: Mapping[str, Buffer]) -> None:
        self.recording, self.shape, self.buffers = recording, shape, buffers
        self.tables = put_in_order(recording, buffers, *shape[:3], has_dropout=bool(shape.masks))
        self._first_round = recording.round
        self._results: list[tuple[Tokens, Buffer, bool]] = []
        recording.round += len(Prelude)

    @contextmanager
    def beforehand(self, round_: Prelude) -> Iterator[None]:
        """What is emitted inside goes into a round of the prelude."""
        later, self.recording.round = self.recording.round, self._first_round + round_
        yield
        self.recording.round = later

    def span(self, times: range | None = None) -> Span:
        """The tokens of some steps, or of all."""
        (steps, rows, tokens, *_), offsets = self.shape, self.tables.offsets
        first, end = (0, steps) if times is None else (times.start, times.stop)
        if offsets:
            return Span(first, end, min(tokens, (end - first) * rows), offsets)
        return Span.of(range(first * rows, end * rows))

    def scratch(self, width: int, dtype: str, times: range | None = None) -> Tokens:
        """Rows for the tokens of some steps, or of all."""
        span, itemsize = self.span(times), itemsize_of(dtype)
        stride = padded_stride(width, itemsize)
        address = self.recording.scratch(span.most * stride * itemsize)
        if span.offsets:
            return Tokens(address, stride, dtype, origin=span.offsets + 8 * span.first)
        return Tokens(address - span.first * stride * itemsize, stride, dtype)

    def zeros(self, count: int, width: int, dtype: str) -> Buffer:
        """[count, rows, width] zeros, all in one row."""
        row = self.recording.constant(np.zeros(width, dtype))
        return Buffer(row, Layout((count, self.shape.rows, width), (0, 0, 1), dtype))

    def _in_place(self, buffer: Buffer, dtype: str, is_state: bool, reader: Reader) -> Tokens | None:
        (steps, rows, width), (step_stride, row_stride, unit_stride), given_type = buffer.layout
        row_stride = row_stride if rows > 1 else step_stride
        gap = step_stride - rows * row_stride if steps > 1 else 0
        is_reordered = bool((self.tables.ranks if is_state else self.tables.tokens) and (gap or row_stride))
        if given_type != dtype or (width > 1 and unit_stride != 1) or (gap and reader is Reader.ANY):
            return None
        if is_reordered and reader is not Reader.SEQUENCE:
            return None
        return Tokens(buffer.address, row_stride, dtype, gap=gap, is_padded=is_reordered)

    def _move(self, ours: Tokens, theirs: Buffer, is_state: bool, inward: bool) -> None:
        tables, steps = self.tables, range(theirs.layout.shape[0])
        if is_state:
            move(self.recording, ours, theirs, steps, inward=inward, table=tables.ranks)
        elif "batch_sizes" in self.buffers:
            move(self.recording, ours, theirs, self.span(), inward=inward)
        else:
            move(
                self.recording, ours, theirs, steps,
                inward=inward, table=tables.tokens, table_stride=self.shape.rows,
            )  # fmt: skip

    def _gathered(self, buffer: Buffer, dtype: str, is_state: bool) -> Tokens:
        cells, rows, width = buffer.layout.shape
        if is_state:
            ours = Tokens(self.recording.scratch(cells * rows * width * itemsize_of(dtype)), width, dtype)
        else:
            ours = self.scratch(width, dtype)
        with self.beforehand(Prelude.GATHER_AND_PACK):
            self._move(ours, buffer, is_state, inward=True)
        return ours

    def read(self, buffer: Buffer, dtype: str, reader: Reader = Reader.ANY) -> Tokens:
        """A sequence's rows."""
        if ours := self._in_place(buffer, dtype, False, reader):
            return ours
        (*_, width), (*outer, unit_stride), given_type = buffer.layout
        if any(outer) or not self.shape.tokens:
            return self._gathered(buffer, dtype, False)
        ours = Tokens(self.recording.scratch(width * itemsize_of(dtype)), 0, dtype)  # as a sum's gradient is
        with self.beforehand(Prelude.GATHER_AND_PACK):
            row = Buffer(buffer.address, Layout((1, 1, width), (0, 0, unit_stride), given_type))
            move(self.recording, ours, row, range(1), inward=True)
        return ours

    def write(self, buffer: Buffer, dtype: str, reader: Reader = Reader.ANY) -> Tokens:
        """Rows that are in the sequence after `finish`."""
        ours = self._in_place(buffer, dtype, False, reader)
        if ours is None or (self.tables.tokens and not ours.is_padded):
            ours = self.scratch(buffer.layout.shape[-1], dtype)
        if ours.is_padded or ours.address != buffer.address:
            self.deliver(ours, buffer)
        return ours

    def deliver(self, ours: Tokens, buffer: Buffer) -> None:
        """Have `finish` move these rows to a sequence."""
        self._results.append((ours, buffer, False))

    def read_state(self, buffer: Buffer, dtype: str) -> list[Tokens]:
        """Each cell's rows of a state."""
        ours = self._in_place(buffer, dtype, True, Reader.RECURRENCE) or self._gathered(buffer, dtype, True)
        return self._by_cell(ours, buffer)

    def write_state(
        self, buffer: Buffer, dtype: str, first: Buffer, is_partial: bool = False
    ) -> list[Tokens]:
        """Likewise for a result. Rows that take no step, or all if it `is_partial`, start as in `first`."""
        is_whole = self.shape.tokens and not (self.tables.offsets or is_partial)
        if not (is_whole and (ours := self._in_place(buffer, dtype, True, Reader.RECURRENCE))):
            ours = self._gathered(first, dtype, True)
            self._results.append((ours, buffer, True))
        return self._by_cell(ours, buffer)

    def _by_cell(self, ours: Tokens, buffer: Buffer) -> list[Tokens]:
        cells, rows, _ = buffer.layout.shape
        return [ours.columns_from(cell * (rows * ours.stride + ours.gap)) for cell in range(cells)]

    def draw(self, kind: str) -> int:
        """The address of what decides a kind of mask."""
        return self.buffers["draws"].address + 8 * dropout.DRAW_WORDS * sorted(self.shape.masks).index(kind)

    def drop(
        self, kind: str, number: int, result: Tokens, source: Tokens | None, times: range | None, width: int
    ) -> None:
        """Emit result = source through a kind's `number`-th mask or, without a source, the mask's factors."""
        dropout.drop(
            self.recording, result, source, self.span(times), width, draw=self.draw(kind), mask=number,
            rows=self.shape.rows, positions=self.tables.positions, by_step=kind != "input_dropout",
        )  # fmt: skip

    def finish(self) -> None:
        """Emit the moves of results from scratch to the caller's arrays."""
        self.recording.finish_rounds()
        for ours, theirs, is_state in self._results:
            self._move(ours, theirs, is_state, inward=False)
        self.recording.finish_rounds()
