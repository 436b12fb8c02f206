"""Arrays with one row for each token (a step of one sequence), and the kernels that move and add rows."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from recurra.cpu.conversion import copy, zero_for
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.values import I8, I64, Index, Pointer, Value, select
from recurra.runtime import memory
from recurra.runtime.buffers import Buffer
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_TOKEN_ZERO = np.zeros(1, np.int64)


def itemsize_of(dtype: str) -> int:
    return 1 if dtype == "bool" else ITEMSIZES[dtype]


class Tokens(NamedTuple):
    """Row `token` starts `(token - *origin) * stride` elements after `address`.

    Only the recurrence itself also takes a `gap`, of that many more elements for each step; or an array
    that `is_padded`, and so has a row for every step of every sequence, in the caller's order.
    """

    address: int
    stride: int
    dtype: str
    origin: int = memory.address(_TOKEN_ZERO)
    gap: int = 0
    is_padded: bool = False

    def columns_from(self, column: int) -> "Tokens":
        return self._replace(address=self.address + column * itemsize_of(self.dtype))

    def arguments(self, name: str) -> dict[str, int]:
        return {
            name: self.address,
            f"{name}.stride": self.stride,
            f"{name}.origin": self.origin,
            f"{name}.gap": self.gap,
            f"{name}.is_padded": int(self.is_padded),
        }


def typed_pointer(task: Task, name: str, dtype: str) -> Pointer:
    return task.pointer(name, I8) if dtype == "bool" else stored(task.pointer(name, I8), dtype)


def token_row(task: Task, name: str, token: Index, dtype: str) -> Pointer:
    """From inside a task: a row of the array that `Tokens.arguments(name)` gave."""
    place = token - task.word(f"{name}.origin")
    return typed_pointer(task, name, dtype) + task.integer(f"{name}.stride") * place


class Span(NamedTuple):
    """The tokens from `first` to `end` or, with `offsets`, from `offsets[first]` to `offsets[end]`."""

    first: int
    end: int
    most: int  # tokens
    offsets: int = 0

    @staticmethod
    def of(tokens: "range | Span") -> "Span":
        return Span(tokens.start, tokens.stop, len(tokens)) if isinstance(tokens, range) else tokens

    def arguments(self) -> dict[str, int]:
        return {"span.first": self.first, "span.end": self.end, "span.offsets": self.offsets}


def span_of_tokens(task: Task) -> tuple[Value, Value]:
    """From inside a task: the first token and the end of the span that `Span.arguments` gave."""
    offsets = task.pointer("span.offsets", I64)
    first, end = Variable(task.integer("span.first")), Variable(task.integer("span.end"))
    with when(~offsets.is_null()):
        first.set(offsets[first.get()])
        end.set(offsets[end.get()])
    return first.get(), end.get()


def share_of_tokens(task: Task) -> tuple[Value, Value]:
    (first, end), tasks = span_of_tokens(task), task.integer("tasks")
    return first + (end - first) * task.index // tasks, first + (end - first) * (task.index + 1) // tasks


def over_tokens(
    recording: Recording, source: Callable[..., Value | None], specialisation: tuple[Hashable, ...],
    arguments: dict[str, int], tokens: range | Span, cycles_each: float, fewest: int = 1,
) -> None:  # fmt: skip
    """Emit a kernel whose tasks share out `tokens` by `share_of_tokens`, `fewest` each if they can."""
    span = Span.of(tokens)
    cycles = span.most * cycles_each
    tasks = recording.tasks_for(cycles, max(recording.threads, span.most // fewest))
    arguments = arguments | span.arguments() | {"tasks": tasks}
    recording.add(kernel(source, *specialisation), arguments, cycles=cycles, tasks=tasks)


def add_rows(signature: Signature, lanes: int, tail: int, *types: str) -> None:
    """`types` are the result's and then the terms'."""
    task = Task(signature)
    whole = task.integer("width") - tail
    for token in loop(*share_of_tokens(task)):
        result, *sources = (token_row(task, str(index), token, dtype) for index, dtype in enumerate(types))
        for column, count in _pieces(whole, tail, lanes):
            first, *others = ((source + column).load(count) for source in sources)
            (result + column).store(sum(others, first))


def _pieces(whole: Value, tail: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """(column, count) for the whole vectors of a row, as one loop, and then for what is left."""
    for column in loop(0, whole, lanes):
        yield column, lanes
    if tail:
        yield whole, tail


def add(recording: Recording, result: Tokens, terms: list[Tokens], tokens: range | Span, width: int) -> None:
    """Emit result = the sum of `terms`, which for one term is a copy."""
    arguments, lanes = {"width": width}, targets.current().lanes(max(4, ITEMSIZES[result.dtype]))
    for index, each in enumerate([result, *terms]):
        arguments |= each.arguments(str(index))
    specialisation = lanes, width % lanes, result.dtype, *(term.dtype for term in terms)
    over_tokens(recording, add_rows, specialisation, arguments, tokens, 4 + 4 * width / lanes)


def move_rows(signature: Signature, our_type: str, their_type: str) -> None:
    """ours[token] = theirs[step, row], or the other way round, where theirs has any strides.

    Without a table, token = step * rows + row. A table of stride `rows` has each place's token, or -1 for a
    place that is never read and is written as zeros. One of stride 0 has each row's rank in any step.
    If ours is padded it is theirs already, and only the zeros are written.
    """
    task = Task(signature)
    rows, width, unit_stride = (task.integer(name) for name in ("rows", "width", "unit_stride"))
    table, table_stride = task.pointer("table", I64), task.integer("table_stride")
    is_inward = task.integer("inward") > 0
    for step in loop(*share_of_tokens(task)):
        for row in loop(rows):
            token = Variable(step * rows + row)
            with when(~table.is_null()):
                token.set(step * (rows - table_stride) + table[step * table_stride + row])
            is_live, ours = token.get() >= 0, token_row(task, "ours", token.get(), our_type)
            place = step * task.integer("step_stride") + row * task.integer("row_stride")
            theirs = typed_pointer(task, "theirs", their_type) + place
            with when(is_inward & is_live):
                _copy_strided(ours, 1, theirs, unit_stride, width)
            with when(~is_inward & is_live & task.integer("ours.is_padded").equals(0)):
                _copy_strided(theirs, unit_stride, ours, 1, width)
            with when(~is_inward & ~is_live):
                _copy_strided(theirs, unit_stride, None, 1, width)


def _copy_strided(
    result: Pointer, result_stride: Index, source: Pointer | None, source_stride: Index, size: Value
) -> None:
    """Numbers that go to one place, as the result's stride is 0, are summed."""
    is_dense = (size.like(result_stride) * source_stride).equals(1)
    with when(is_dense):
        copy(result, source, size)
    with when(~is_dense):
        total = Variable(zero_for(result))
        for unit in loop(size):
            if source:
                value = source[unit * source_stride]
                total.set(select(size.like(result_stride).equals(0), total.get() + value, value))
            result[unit * result_stride] = total.get()


def move(
    recording: Recording, ours: Tokens, theirs: Buffer, steps: range | Span,
    *, inward: bool, table: int = 0, table_stride: int = 0,
) -> None:  # fmt: skip
    """Emit `move_rows` for a [steps, rows, width] array."""
    (_, rows, width), (step_stride, row_stride, unit_stride), dtype = theirs.layout
    arguments = ours.arguments("ours") | {"theirs": theirs.address, "rows": rows, "width": width}
    arguments |= {"step_stride": step_stride, "row_stride": row_stride, "unit_stride": unit_stride}
    arguments |= {"inward": int(inward), "table": table, "table_stride": table_stride}
    cycles = rows * (8 + width * (itemsize_of(dtype) / 16 if unit_stride == 1 else 2))
    over_tokens(recording, move_rows, (ours.dtype, dtype), arguments, steps, cycles)
