"""The recurrence: one kernel runs any staged step, forward or backward, over a range of steps.

    wx = x weight_ih^T + bias_ih                  for `input_steps` steps at once
    for each stage of a step:
        results = operand weight^T + bias         the operand is a state, or what an earlier stage wrote
        next states, records = epilogue(wx, results, states, arrays)

A *group* has some of the batch's rows. Its tasks, or *parts*, share out the units, and meet after each
*tick*: a run of stages that needs nothing from the others. A group of one part runs many in a phase.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from recurra.cells.graph import Node
from recurra.cells.stages import SEQUENCES, Place, Stage, StagedStep
from recurra.cpu.conversion import copy
from recurra.cpu.matmul.multiply import Rows, multiply_by
from recurra.cpu.rnn.epilogue import Access, Segment, epilogue, sweep
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.cpu.tokens import token_row, typed_pointer
from recurra.descriptors.checks import NARROW, sum_type
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, cases, loop, repeat_while, when
from recurra.jit.system import prefetch
from recurra.jit.values import (
    FLOATS,
    I8,
    I64,
    Index,
    Pointer,
    Value,
    integer,
    maximum,
    minimum,
    select,
    select_pointer,
    target,
)
from recurra.runtime.memory import LINE, padded_stride
from recurra.runtime.program import COUNTER_WORDS
from recurra.runtime.task import Task

type Locator = Callable[[Value], Pointer]  # from a row's index in its group


@dataclass(frozen=True)
class Strided:
    """Evenly spaced rows."""

    start: Pointer
    stride: Index

    def __call__(self, row: Value) -> Pointer:
        return self.start + row * self.stride

    def shifted(self, columns: Index) -> "Strided":
        return Strided(self.start + columns, self.stride)

    def unless(self, condition: Value, other: "Strided") -> "Strided":
        start = select_pointer(condition, other.start, self.start)
        return Strided(start, select(condition, other.stride, self.stride))


class _Sequences:
    """The batch as this group sees it."""

    def __init__(self, task: Task, fixed_batch: int, has_padding: bool) -> None:
        self.task, self.has_padding = task, has_padding
        self.steps, self.descending = task.integer("steps"), task.integer("descending") > 0
        self.offsets, self.group_rows = task.pointer("offsets", I64), task.integer("group_rows")
        self.batch: Index = fixed_batch or task.integer("batch")
        # Groups take turns at a ragged batch's rows, so that each gets long and short ones.
        dense = self.offsets.is_null()
        self.first_row = task.group * select(dense, self.group_rows, 1)
        self.row_step = select(dense, 1, task.integer("groups"))

    def time(self, step: Value) -> Value:
        return select(self.descending, self.steps - 1 - step, step)

    def at(self, step: Value) -> tuple[Value, Value]:
        """The first token of the `step`-th step taken, and how many of this group's rows are live."""
        time = self.time(step)
        first, count = Variable(time * self.batch), Variable(0)
        with when((step >= 0) & (step < self.steps)):
            count.set(minimum(self.batch - self.first_row, self.group_rows))
            with when(~self.offsets.is_null()):
                first.set(self.offsets[time])
                live = self.offsets[time + 1] - first.get()
                count.set(maximum(live - self.first_row + self.row_step - 1, 0) // self.row_step)
        return first.get(), count.get()

    def row(self, index: Value) -> Value:
        return self.first_row + index * self.row_step

    def token_row(self, name: str, dtype: str, time: Value, token: Value) -> Pointer:
        """A token's row in an array that `Tokens` describes."""
        stride, gap = self.task.integer(f"{name}.stride"), self.task.integer(f"{name}.gap")
        in_order = token_row(self.task, name, token, dtype) + time * gap
        if not (self.has_padding and name in SEQUENCES):
            return in_order
        step, row = (self.task.pointer("places", I64)[2 * token + k] for k in (0, 1))
        padded = typed_pointer(self.task, name, dtype) + (step * (self.batch * stride + gap) + row * stride)
        return select_pointer(self.task.integer(f"{name}.is_padded") > 0, padded, in_order)


class _Recurrence:
    def __init__(
        self, task: Task, layout: StepLayout, dtype: str, sequences: _Sequences, has_resets: bool
    ) -> None:
        self.task, self.layout, self.dtype = task, layout, dtype
        self.sequences, self.has_resets = sequences, has_resets
        self.itemsize, self.element = layout.itemsize, FLOATS[layout.itemsize]
        self.parts = task.integer("parts")
        # A part's results outlive its task; with one part they do not, and the thread's scratch serves.
        owner = select(self.parts > 1, task.group * self.parts + task.index, task.thread)
        self.own = owner * task.integer("task_bytes")
        self.rows = Rows(task.pointer("rows", I8) + self.own)

    def units(self, width: int) -> tuple[Value, Value]:
        """This task's share of a stage."""
        first, end = (
            self.layout.granules(width) * (self.task.index + side) // self.parts * self.layout.granule(width)
            for side in (0, 1)
        )
        return first, minimum(end, width)

    def heads(self, width: int) -> Iterator[Index]:
        """This task's heads."""
        size = width // self.layout.heads
        yield from loop(*(unit // size for unit in self.units(width))) if self.layout.heads > 1 else [0]

    def panels(self, matrix: Matrix) -> tuple[Value, Value]:
        """This task's share of a matrix."""
        gates, width, units = len(matrix.product.results), matrix.panels.width, self.units(matrix.units)
        if matrix.heads > 1:
            first, end = (unit // (matrix.units // matrix.heads) * matrix.panels.count for unit in units)
        else:
            first, end = ((unit * gates + (width - 1)) // width for unit in units)
        return first, end

    def in_group(self, name: str) -> Pointer:
        """Scratch that this group's tasks share."""
        start = self.task.pointer(name, I8) + self.task.group * self.task.integer("group_bytes")
        return start.cast(self.element)

    def results(self, matrix: Matrix, first_row: Index = 0) -> Strided:
        """A product's results, from column 0. Unless epilogues go by rows, a task has only its own."""
        name, stride = f"{matrix.name}.results", self.task.integer(f"{matrix.name}.stride")
        if self.layout.step.by_rows:
            return Strided(self.in_group(name) + stride * first_row, stride)
        start = (self.task.pointer(name, I8) + self.own).cast(self.element)
        return Strided(start + (stride * first_row - self.panels(matrix)[0] * matrix.panels.width), stride)

    def multiply(self, matrix: Matrix, count: Value, panels: tuple[Index, Index], descending: Index) -> None:
        depth = self.task.integer(f"{matrix.name}.depth")
        multiply_by(self.task, matrix.name, self.rows, count, panels, depth, descending)

    def multiply_inputs(self, matrix: Matrix, first_step: Value, end_step: Value, descending: Value) -> None:
        """The input product of several steps at once, which reads the weights once for all of them."""
        count, panels = Variable(0), self.panels(matrix)
        for step in loop(first_step, end_step):
            first_token, live = self.sequences.at(step)
            for index in loop(live):
                token = first_token + self.sequences.row(index)
                x = self.sequences.token_row("x", self.dtype, self.sequences.time(step), token)
                if self.dtype in NARROW:
                    wide = (self.task.pointer("wide", I8) + self.own).cast(self.element)
                    x, narrow = wide + (count.get() + index) * self.task.integer("wide.stride"), x
                    copy(x, narrow, self.task.integer(f"{matrix.name}.depth"))
                result = self.results(matrix, (step - first_step) * self.sequences.group_rows)(index)
                self.rows.set(count.get() + index, x, result + panels[0] * matrix.panels.width)
            count.add(live)
        self.multiply(matrix, count.get(), panels, descending)


class _Step:
    """One step of a task."""

    def __init__(self, recurrence: _Recurrence, step: Value, input_index: Value) -> None:
        """`input_index` is this step's place among those whose input product was done at once."""
        self.recurrence, self.task, self.layout = recurrence, recurrence.task, recurrence.layout
        self.sequences, self.element = recurrence.sequences, recurrence.element
        self.time, self.parity = self.sequences.time(step), step & 1
        self.input_row = input_index * self.sequences.group_rows
        self.first_token, self.live = self.sequences.at(step)
        earlier_token, self.live_before = self.sequences.at(step - 1)
        later_token, self.live_after = self.sequences.at(step + 1)
        self.tokens_to_next = later_token - self.first_token
        # A reset is marked on the later in time of the two steps that it parts.
        self.boundary_token = maximum(self.first_token, earlier_token)

    def runs(self) -> Iterator[tuple[Value, Value]]:
        """The live rows, cut where rows begin or end, so that inside a run states are evenly spaced."""
        position = Variable(0)
        with repeat_while(lambda: position.get() < self.live):
            first, end = position.get(), self.live
            for cut in (self.live_before, self.live_after):
                end = select(cut > first, minimum(end, cut), end)
            yield first, end
            position.set(end)

    def outside(self, name: str) -> Strided:
        """This group's rows of an array that has a row for each sequence."""
        stride, first_row = self.task.integer(f"{name}.stride"), self.sequences.first_row
        start = self.task.pointer(name, self.element) + first_row * stride
        return Strided(start, stride * self.sequences.row_step)

    def tokens(self, name: str, column: int) -> Locator:
        """This step's rows of an array that has a row for each token."""
        dtype, rows = (
            self.recurrence.dtype if name in SEQUENCES else sum_type(self.recurrence.dtype),
            self.sequences,
        )
        if rows.has_padding and name in SEQUENCES:
            return lambda index: (
                rows.token_row(name, dtype, self.time, self.first_token + rows.row(index)) + column
            )
        first = rows.token_row(name, dtype, self.time, self.first_token + rows.first_row) + column
        return Strided(first, self.task.integer(f"{name}.stride") * rows.row_step)

    def shared(self, name: str, width: int, first_row: Index = 0) -> Strided:
        """Rows of the scratch that this group's tasks share."""
        stride = padded_stride(width, self.layout.itemsize)
        return Strided(self.recurrence.in_group(name) + first_row * stride, stride)

    def locate(self, place: Place, run: Value) -> Locator:
        """Where the rows of the run that starts at row `run` have `place`."""
        if place.kind == "token":
            return self.tokens(str(place.name), place.column)
        if place.kind == "row":
            return self.outside(str(place.name))
        if place.kind == "local":
            return self.shared("local", self.layout.step.local_width).shifted(place.column)
        # Steps write the two halves of the carried state in turn.
        half = self.parity if place.kind == "state" else 1 - self.parity
        width = self.layout.step.state_widths[int(place.name)]
        carried = self.shared(f"carried{place.name}", width, half * self.sequences.group_rows)
        if place.kind == "next":
            return carried.unless(run >= self.live_after, self.outside(f"final{place.name}"))
        begins = run >= self.live_before
        state = carried.unless(begins, self.outside(f"initial{place.name}"))
        if not self.recurrence.has_resets:
            return state
        restart = self.outside(f"restart{place.name}")
        can_reset = ~begins | (self.task.integer("replaces_initial") > 0)

        def after_resets(index: Value) -> Pointer:
            token = select(can_reset, self.boundary_token, self.first_token) + self.sequences.row(index)
            is_marked = ~token_row(self.task, "resets", token, "bool")[0].equals(0)
            return select_pointer(can_reset & is_marked, restart(index), state(index))

        return after_resets

    def run_products(self, stage: Stage, descending: Value) -> None:
        for product in stage.products:
            matrix = self.layout.recurrent[product]
            if product.heads == 1:
                self._multiply(matrix, 0, self.recurrence.panels(matrix), descending)
                continue
            for head in self.recurrence.heads(stage.width):
                panels = head * matrix.panels.count, (head + 1) * matrix.panels.count
                self._multiply(matrix, head * matrix.panels.depth, panels, descending)

    def _multiply(
        self, matrix: Matrix, column: Index, panels: tuple[Index, Index], descending: Value
    ) -> None:
        results = self.recurrence.results(matrix).shifted(panels[0] * matrix.panels.width)
        for first, end in self.runs():
            sources = self.locate(matrix.product.operand, first)
            for index in loop(first, end):
                self.recurrence.rows.set(index, sources(index) + column, results(index))
                with when(self.recurrence.parts > 1):  # ask for other cores' parts of the row all at once
                    for offset in loop(0, matrix.panels.depth, LINE // self.layout.itemsize):
                        prefetch(sources(index) + column + offset)
        self.recurrence.multiply(matrix, self.live, panels, descending)

    def run_epilogue(self, stage: Stage) -> None:
        heads, itemsize = self.layout.heads, self.layout.itemsize
        width = stage.width // heads
        for first, end in self.runs() if stage.writes else ():
            reads = {node: self._access(place, first, width) for node, place in stage.reads}
            reads |= {node: self._leaf(node, first, width) for node in stage.sources}
            writes = [(node, self._access(place, first, width, True)) for node, place in stage.writes]
            if self.layout.step.by_rows:
                share = [
                    self.sequences.group_rows * (self.task.index + k) // self.recurrence.parts for k in (0, 1)
                ]
                sweep(
                    reads, writes, (maximum(first, share[0]), minimum(end, share[1])), heads, width, itemsize
                )
                continue
            units = (integer(0), integer(width)) if heads > 1 else self.recurrence.units(width)
            for head in self.recurrence.heads(stage.width):
                epilogue(reads, writes, (first, end), head, units, width, itemsize)

    def _access(self, place: Place, run: Value, head_width: int, writes: bool = False) -> Access:
        rows = self.locate(place, run)

        def access(at: Segment) -> Pointer:
            pointer = rows(at.row) + at.head * head_width + at.unit
            if place.kind == "token" and head_width * self.layout.itemsize >= LINE // 2:
                # These arrays outgrow the cache or come from another core, and the next step's row is too
                # far on for the processor to guess.
                stride, gap = (self.task.integer(f"{place.name}.{each}") for each in ("stride", "gap"))
                rows_to_next = self.tokens_to_next
                if self.sequences.has_padding:
                    whole_step = select(self.sequences.descending, -1, 1) * self.sequences.batch
                    rows_to_next = select(
                        self.task.integer(f"{place.name}.is_padded") > 0, whole_step, rows_to_next
                    )
                to_next = rows_to_next * stride + select(self.sequences.descending, -gap, gap)
                for column in range(0, at.units, LINE // self.layout.itemsize):
                    prefetch(pointer + (to_next + column), writes)
            return pointer

        return access

    def _leaf(self, node: Node, run: Value, head_width: int) -> Access:
        if node.op == "vector":
            start = self.task.pointer(f"vector.{node.data[0]}", self.element) + node.data[1]
            return lambda at: start + at.head * head_width + at.unit
        if node.op in ("state", "row"):
            return self._access(Place(node.op, node.data), run, head_width)
        if node.op == "token":
            return self._access(Place("token", *node.data), run, head_width)
        matrix, position = self.layout.sources[node]
        rows = self.recurrence.results(matrix, self.input_row if matrix is self.layout.input_matrix else 0)
        gates, head_columns = len(matrix.product.results), matrix.panels.count * matrix.panels.width
        return lambda at: rows(at.row) + (at.head * head_columns + at.unit * gates + position * at.units)


def recurrence(
    signature: Signature, step: StagedStep, dtype: str, fixed_batch: int, has_resets: bool, has_padding: bool
) -> None:
    task = Task(signature)
    layout = StepLayout(step, 0, sum_type(dtype), target())  # narrower operands change no layout here
    run = _Recurrence(task, layout, dtype, _Sequences(task, fixed_batch, has_padding), has_resets)
    first_step, end_step, input_steps = (
        task.integer(name) for name in ("first_step", "end_step", "input_steps")
    )
    ticks = len(step.ticks)

    def start_of(phase: Value) -> Value:
        """Parts that need not meet between steps do two ticks in that phase."""
        skipped = maximum(phase - 1, 0) // (ticks - 1) if step.wraps_round else 0
        return select(run.parts > 1, phase + skipped, phase * task.integer("phase_ticks"))

    # A thread reads the weights up and down in turn, from call to call too, so that it starts with what it
    # still has in its cache. That changes no bit.
    turn = task.pointer("turns", I64) + task.thread * COUNTER_WORDS
    descending = Variable(turn[0])
    end_tick = minimum(start_of(task.phase + 1), (end_step - first_step) * ticks)
    for tick in loop(start_of(task.phase), end_tick):
        number, input_index = first_step + tick // ticks, (tick // ticks) & (input_steps - 1)
        current = _Step(run, number, input_index)
        for index in cases(tick % ticks, range(ticks)):
            for stage in step.ticks[index]:
                if stage.does_inputs and layout.input_matrix:
                    with when(input_index.equals(0)):
                        end = minimum(number + input_steps, end_step)
                        run.multiply_inputs(layout.input_matrix, number, end, descending.get())
                current.run_products(stage, descending.get())
                current.run_epilogue(stage)
            if index == ticks - 1:
                descending.set(descending.get() ^ 1)
    turn[0] = descending.get()
