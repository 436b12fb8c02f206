"""Kernels that copy a row-major matrix into panels. A table gives the order of its rows."""

from recurra.cpu.matmul.panels import Panels, panel_bytes
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when, whole_or_part
from recurra.jit.dots import Dot
from recurra.jit.shuffles import transpose
from recurra.jit.storage import stored
from recurra.jit.values import I8, I32, I64, Index, Pointer, Value, constant, minimum, target
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_STEPS_AT_ONCE = 8


class _Packing:
    def __init__(self, signature: Signature, dtype: str, dot: Dot, vectors: int) -> None:
        self.task = task = Task(signature)
        self.dtype, self.dot, self.lanes = dtype, dot, target().lanes(dot.sum_size)
        self.width, self.depth = self.lanes * vectors, task.integer("depth")
        self.steps = dot.steps(self.depth)
        count, tasks = task.integer("panels"), task.integer("tasks")
        self.panels = count * task.index // tasks, count * (task.index + 1) // tasks
        self.order = task.pointer("order", I32)

    def source_row(self, position: Value) -> Pointer:
        weights = stored(self.task.pointer("weights", I8), self.dtype)
        return weights + self.order[position].to(I64) * self.task.integer("stride")

    def biases(self, panel: Value) -> Pointer:
        start = self.task.pointer("packed", I8) + panel * panel_bytes(self.dot, self.width, self.depth)
        return start.cast(self.dot.sums)

    def store(self, panel: Value, step: Value, column: Index, values: list[Value]) -> None:
        self.dot.store_right(self.biases(panel) + self.width, step * self.width + column, values)


def rows_to_columns(signature: Signature, dtype: str, dot: Dot, vectors: int) -> None:
    """For x W^T: each column of a panel is a row of the matrix."""
    job = _Packing(signature, dtype, dot, vectors)
    lanes, width, group, bias = job.lanes, job.width, dot.group, stored(job.task.pointer("bias", I8), dtype)
    whole = job.depth - job.depth % lanes
    for panel in loop(*job.panels):
        for column in loop(0, width, lanes):
            sources = [job.source_row(panel * width + column + lane) for lane in range(lanes)]
            for k in loop(0, whole, lanes):
                rows = transpose([(source + k).load(lanes) for source in sources])
                for step in range(lanes // group):
                    job.store(panel, k // group + step, column, rows[step * group :][:group])
        for column in loop(width):
            source = job.source_row(panel * width + column)
            for last in loop(whole // group, job.steps):
                values = [(source + k).load(1) for k in dot.positions(last, job.depth)]
                job.store(panel, last, column, dot.padded(last, job.depth, values))
            first = Variable(constant(0, dot.sums))
            with when(~bias.is_null()):
                first.set(bias[job.order[panel * width + column].to(I64)])
            job.biases(panel)[column] = first.get()


def rows_to_rows(signature: Signature, dtype: str, dot: Dot, vectors: int) -> None:
    """For x W: each row of a panel is a piece of a row of the matrix."""
    job = _Packing(signature, dtype, dot, vectors)
    width, columns = job.width, job.task.integer("stride")
    for panel in loop(*job.panels):
        job.biases(panel)[0] = constant(0, dot.sums, width)
    for first in loop(0, job.steps, _STEPS_AT_ONCE):  # few enough to be read along, as prefetchers like
        for panel in loop(*job.panels):
            for count in whole_or_part(columns - panel * width, width):
                for step in loop(first, minimum(first + _STEPS_AT_ONCE, job.steps)):
                    values = [
                        (job.source_row(k) + panel * width).load(width, count)
                        for k in dot.positions(step, job.depth)
                    ]
                    job.store(panel, step, 0, dot.padded(step, job.depth, values))


def pack(
    recording: Recording, panels: Panels, dtype: str, transposed: bool,
    *, weights: int, bias: int, order: int, packed: int,
) -> None:  # fmt: skip
    """Record the packing of `weights`, and of `bias` unless it is 0. Both are of `dtype`."""
    cycles = panels.count * panels.width * (panels.depth + 1) * panels.dot.sum_size / 6
    tasks = recording.tasks_for(cycles, panels.count)
    source = rows_to_rows if transposed else rows_to_columns
    arguments = {"weights": weights, "bias": bias, "order": order, "packed": packed, "tasks": tasks}
    arguments |= {"depth": panels.depth, "panels": panels.count}
    arguments["stride"] = panels.columns if transposed else panels.depth
    recording.add(kernel(source, dtype, panels.dot, panels.vectors), arguments, cycles=cycles, tasks=tasks)
