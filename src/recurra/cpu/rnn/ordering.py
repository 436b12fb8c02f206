"""Putting a ragged batch in order, inside the job, so that one recording serves any lengths.

Rows are ranked by length, longest first, and a masked row's live steps are closed up. Tokens go step by step,
and a step has only its live rows, as in PyTorch's PackedSequence:

    token = offsets[step] + ranks[row]
"""

from collections.abc import Mapping
from typing import NamedTuple

from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when
from recurra.jit.values import I8, I32, I64, Pointer, Value, maximum, minimum, select
from recurra.runtime.buffers import Buffer
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

BAD_LENGTHS = 101  # what stops a job that is given a length out of range, or more tokens than it has room for


class Tables(NamedTuple):
    """Addresses of int64, or 0 where a batch has no need of one."""

    offsets: int = 0  # each step's first token, and then the number of tokens
    ranks: int = 0  # of each row
    tokens: int = 0  # of each place of a padded [steps, rows] array, or -1
    places: int = 0  # each token's step and row in a padded array
    positions: int = 0  # the same once the masked steps are closed up, for dropout


def _sort(lengths: Pointer, order: Pointer, offsets: Pointer, steps: Value, rows: Value) -> None:
    """A counting sort. It leaves in offsets[k] the number of rows that have at least k steps."""
    for length in loop(steps + 1):
        offsets[length] = 0
    for row in loop(rows):
        offsets[lengths[row]] += 1
    longer = Variable(0)
    for index in loop(steps + 1):
        count = offsets[steps - index]
        offsets[steps - index] = longer.get()
        longer.add(count)
    for row in loop(rows):
        order[offsets[lengths[row]]] = row
        offsets[lengths[row]] += 1


def order_rows(signature: Signature, kind: str) -> Value:
    """`kind` says what is given: lengths as "int32" or "int64", a "bool" mask, or "packed" batch sizes."""
    task = Task(signature)
    steps, rows, step_stride, row_stride = (
        task.integer(name) for name in ("steps", "rows", "step_stride", "row_stride")
    )
    given = task.pointer("given", {"int32": I32, "bool": I8}.get(kind, I64))
    offsets, ranks, tokens, places, positions, order, lengths = (
        task.pointer(name, I64) for name in (*Tables._fields, "order", "lengths")
    )

    def is_live(step: Value, row: Value) -> Value:
        if kind == "bool":
            return ~given[step * step_stride + row * row_stride].equals(0)
        return step < given[row * row_stride].signed_to(I64)

    wrong = Variable(0)
    if kind == "packed":
        for step in loop(steps):
            offsets[step + 1] = given[step]
    else:
        for row in loop(rows):
            length = Variable(0 if kind == "bool" else given[row * row_stride].signed_to(I64))
            for step in loop(steps) if kind == "bool" else ():
                length.add(is_live(step, row).to(I64))
            lengths[row] = minimum(maximum(length.get(), 0), steps)
            wrong.add((~lengths[row].equals(length.get())).to(I64))
        _sort(lengths, order, offsets, steps, rows)
    offsets[0] = 0
    for step in loop(steps):
        offsets[step + 1] += offsets[step]
    for rank in loop(rows):
        ranks[order[rank]] = rank
    is_right = wrong.get().equals(0) & (offsets[steps] <= task.integer("most_tokens"))

    if kind != "packed":
        taken = lengths  # now each row's live steps so far
        for row in loop(rows):
            taken[row] = 0
        for step in loop(steps):
            for row in loop(rows):
                live, token = is_live(step, row), offsets[taken[row]] + ranks[row]
                tokens[step * rows + row] = select(live, token, -1)
                with when(live & is_right):
                    places[2 * token], places[2 * token + 1] = step, row
                    taken[row] += 1
    with when(is_right & ~positions.is_null()):
        for step in loop(steps):
            for token in loop(offsets[step], offsets[step + 1]):
                positions[2 * token], positions[2 * token + 1] = step, order[token - offsets[step]]
    return select(is_right, 0, BAD_LENGTHS)


def put_in_order(
    recording: Recording, buffers: Mapping[str, Buffer], steps: int, rows: int, tokens: int, has_dropout: bool
) -> Tables:
    """Emit the tables for "lengths", for a "mask", or for "batch_sizes" and "order", which are trusted."""
    given = buffers.get("lengths") or buffers.get("mask") or buffers.get("batch_sizes")
    if not given:
        return Tables()
    is_packed, strides = "batch_sizes" in buffers, given.layout.strides
    sizes = steps + 1, rows, tokens * (not is_packed), 2 * tokens * (not is_packed), 2 * tokens * has_dropout
    tables = Tables(*(recording.scratch(8 * size) if size else 0 for size in sizes))
    arguments = tables._asdict() | {"given": given.address, "steps": steps, "rows": rows}
    arguments |= {"step_stride": strides[0], "row_stride": strides["mask" in buffers], "most_tokens": tokens}
    arguments["lengths"] = recording.scratch(8 * rows)
    arguments["order"] = buffers["order"].address if is_packed else recording.scratch(8 * rows)
    source = kernel(order_rows, "packed" if is_packed else given.layout.dtype)
    recording.add(source, arguments, cycles=2 * sum(sizes))
    return tables
