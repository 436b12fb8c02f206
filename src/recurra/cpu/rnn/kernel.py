"""The recurrence: one kernel runs any staged step, forward or backward, over a range of steps.

A group has some of the batch's rows. Its tasks share out the units, one stage at a time; a group
with one task runs many stages in each phase.
"""

from collections.abc import Iterator

from recurra.cells.graph import Node
from recurra.cells.stages import Place, Stage, StagedStep
from recurra.cpu.multiply import Rows, multiply_by
from recurra.cpu.rnn.expressions import evaluate
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.cpu.tokens import token_row
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, cases, loop, when
from recurra.jit.values import (
    FLOATS,
    I8,
    I64,
    Index,
    Pointer,
    Value,
    concatenate,
    integer,
    maximum,
    minimum,
    select,
    select_pointer,
    target,
)
from recurra.runtime.job import Task
from recurra.runtime.memory import padded_stride, round_up


class _Sequences:
    """The batch as this group sees it. Rows are sorted by length, so the live ones come first."""

    def __init__(self, task: Task, fixed_batch: int) -> None:
        self.task = task
        self.steps, self.descending = task.integer("steps"), task.integer("descending") > 0
        self.offsets = task.pointer("offsets", I64)
        self.batch: Index = fixed_batch or task.integer("batch")
        self.group_rows = task.integer("group_rows")
        # Groups take turns at a ragged batch's rows, so that each gets long and short ones.
        dense = self.offsets.is_null()
        self.first_row = task.group * select(dense, self.group_rows, 1)
        self.row_step = select(dense, 1, task.integer("groups"))

    def at(self, step: Value) -> tuple[Value, Value]:
        """The first token of the `step`-th step taken, and how many of this group's rows are live."""
        time = select(self.descending, self.steps - 1 - step, step)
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


class _Recurrence:
    def __init__(self, task: Task, layout: StepLayout, fixed_batch: int, has_resets: bool) -> None:
        self.task, self.layout, self.has_resets = task, layout, has_resets
        self.itemsize, self.element = layout.itemsize, FLOATS[layout.itemsize]
        self.sequences = _Sequences(task, fixed_batch)
        self.parts = task.integer("parts")
        self.own = (task.group * self.parts + task.index) * task.integer("task_bytes")
        self.rows = Rows(task.pointer("rows", I8) + self.own)

    def units(self, width: int) -> tuple[Value, Value]:
        """This task's share of a stage."""
        first, end = (
            self.layout.granules(width) * (self.task.index + side) // self.parts * self.layout.granule(width)
            for side in (0, 1)
        )
        return first, minimum(end, width)

    def results(self, matrix: Matrix, row: Value) -> Pointer:
        """This task's results of a product, for one row."""
        start = (self.task.pointer(f"{matrix.name}.results", I8) + self.own).cast(self.element)
        return start + row * self.task.integer(f"{matrix.name}.stride")

    def multiply(self, matrix: Matrix, count: Value, descending: Index) -> None:
        gates, width = len(matrix.product.results), matrix.panels.width
        first, end = ((unit * gates + (width - 1)) // width for unit in self.units(matrix.units))
        depth = self.task.integer(f"{matrix.name}.depth")
        multiply_by(self.task, matrix.name, self.rows, count, (first, end), depth, descending)

    def multiply_inputs(self, matrix: Matrix, first_step: Value, end_step: Value, descending: Value) -> None:
        """The input product of several steps at once, which reads the weights once for all of them."""
        count = Variable(0)
        for step in loop(first_step, end_step):
            first_token, live = self.sequences.at(step)
            for index in loop(live):
                x = token_row(self.task, "x", first_token + self.sequences.row(index), self.itemsize)
                result = self.results(matrix, (step - first_step) * self.sequences.group_rows + index)
                self.rows.set(count.get() + index, x, result)
            count.add(live)
        self.multiply(matrix, count.get(), descending)


class _Step:
    """One step of a task."""

    def __init__(self, recurrence: _Recurrence, step: Value, ahead_index: Value) -> None:
        self.recurrence, self.task, self.layout = recurrence, recurrence.task, recurrence.layout
        self.sequences, self.element = recurrence.sequences, recurrence.element
        self.parity = step & 1
        self.ahead_row = ahead_index * self.sequences.group_rows
        self.first_token, self.live = self.sequences.at(step)
        earlier_token, self.live_before = self.sequences.at(step - 1)
        self.live_after = self.sequences.at(step + 1)[1]
        # A reset is marked on the later of the two steps that it parts.
        self.boundary_token = maximum(self.first_token, earlier_token)

    def locate(self, place: Place, index: Value) -> Pointer:
        """Where this group's `index`-th row has `place`."""
        row, itemsize = self.sequences.row(index), self.layout.itemsize
        if place.kind == "token":
            return token_row(self.task, str(place.name), self.first_token + row, itemsize) + place.column
        if place.kind == "local":
            return self._shared("local", self.layout.step.local_width, index) + place.column

        def outside(name: str) -> Pointer:
            return token_row(self.task, f"{name}{place.name}", row, itemsize)

        # Steps write the two halves of the carried state in turn.
        half = self.parity if place.kind == "state" else 1 - self.parity
        width = self.layout.step.state_widths[int(place.name)]
        carried = self._shared(f"carried{place.name}", width, half * self.sequences.group_rows + index)
        if place.kind == "next":
            return select_pointer(index < self.live_after, carried, outside("final"))
        continues = index < self.live_before
        if self.recurrence.has_resets:
            is_reset = self.task.pointer("resets", I8)[select(continues, self.boundary_token + row, 0)]
            carried = select_pointer(is_reset.equals(0), carried, outside("restart"))
        return select_pointer(continues, carried, outside("initial"))

    def _shared(self, name: str, width: int, index: Value) -> Pointer:
        group = self.task.pointer(name, I8) + self.task.group * self.task.integer("group_bytes")
        return group.cast(self.element) + index * padded_stride(width, self.layout.itemsize)

    def run_products(self, stage: Stage, descending: Value) -> None:
        for product in stage.products:
            matrix = self.layout.recurrent[product]
            for index in loop(self.live):
                source = self.locate(product.operand, index)
                self.recurrence.rows.set(index, source, self.recurrence.results(matrix, index))
            self.recurrence.multiply(matrix, self.live, descending)

    def run_epilogue(self, stage: Stage) -> None:
        block = self.layout.block
        first, end = self.recurrence.units(stage.width)
        tail = stage.width % block
        if stage.width >= block:
            for index in loop(self.live):
                for unit in loop(first, minimum(end, stage.width - tail), block):
                    self._run_piece(stage, [index], first, unit, block)
        if tail:
            with when(end.equals(stage.width) & (first < end)):
                for indices in _bundles(self.live, block // _power_of_two(tail)):
                    self._run_piece(stage, indices, first, stage.width - tail, tail)

    def _run_piece(
        self, stage: Stage, indices: list[Value], first_unit: Value, unit: Index, count: int
    ) -> None:
        """The epilogue for `count` units of some rows, side by side in one vector."""
        earlier = dict(stage.reads)
        span = _power_of_two(count)
        lanes = round_up(span * len(indices), 16 // self.layout.itemsize)

        def source(node: Node, index: Value) -> Pointer | None:
            if node in earlier:
                return self.locate(earlier[node], index) + unit
            if node in self.layout.sources:
                matrix, position = self.layout.sources[node]
                row = self.ahead_row + index if matrix is self.layout.ahead else index
                column = (unit - first_unit) * len(matrix.product.results) + position * count
                return self.recurrence.results(matrix, row) + column
            if node.op == "state":
                return self.locate(Place("state", node.data), index) + unit
            if node.op == "token":
                return self.locate(Place("token", *node.data), index) + unit
            if node.op == "vector":
                return self.task.pointer(node.data[0], self.element) + node.data[1] + unit
            return None

        def read(node: Node) -> Value | None:
            pointers = [source(node, index) for index in indices]
            rows = [pointer.load(span, count) for pointer in pointers if pointer]
            return concatenate(rows).slice(0, lanes) if rows else None

        values = evaluate([node for node, _ in stage.writes], read, self.element, lanes)
        for value, (_, place) in zip(values, stage.writes, strict=True):
            for position, index in enumerate(indices):
                (self.locate(place, index) + unit).store(value.slice(position * span, count))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _bundles(count: Value, size: int) -> Iterator[list[Value]]:
    """Row indices below `count`: `size` at a time, at most 4, and then one at a time."""
    size = min(size, 4)
    whole = count - count % size if size > 1 else integer(0)
    for index in loop(0, whole, size) if size > 1 else ():
        yield [index + offset for offset in range(size)]
    for index in loop(whole, count):
        yield [index]


def recurrence(
    signature: Signature, step: StagedStep, itemsize: int, fixed_batch: int, has_resets: bool
) -> None:
    task = Task(signature)
    layout = StepLayout(step, 0, itemsize, target())
    run = _Recurrence(task, layout, fixed_batch, has_resets)
    first_step, end_step, ahead = (task.integer(name) for name in ("first_step", "end_step", "ahead"))
    stages = len(step.stages)
    first_tick = task.phase * task.integer("phase_ticks")
    end_tick = minimum(first_tick + task.integer("phase_ticks"), (end_step - first_step) * stages)
    for tick in loop(first_tick, end_tick):
        number, ahead_index = first_step + tick // stages, tick // stages & ahead - 1
        descending = number + task.slot_value("calls") & 1
        current = _Step(run, number, ahead_index)
        for index in cases(tick % stages, range(stages)):
            if index == 0 and layout.ahead:
                with when(ahead_index.equals(0)):
                    run.multiply_inputs(layout.ahead, number, minimum(number + ahead, end_step), descending)
            current.run_products(step.stages[index], descending)
            current.run_epilogue(step.stages[index])
