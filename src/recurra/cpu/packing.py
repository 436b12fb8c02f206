"""Kernels that copy a row-major matrix into panels. A table gives the order of its rows."""

from recurra.cpu.multiply import Panels
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when, whole_or_part
from recurra.jit.shuffles import transpose
from recurra.jit.values import FLOATS, I32, Pointer, Value, constant, minimum, target
from recurra.runtime.job import Recording, Task

_ROWS_AT_ONCE = 8


class _Packing:
    def __init__(self, signature: Signature, itemsize: int, vectors: int) -> None:
        self.task = task = Task(signature)
        self.element, self.lanes = FLOATS[itemsize], target().lanes(itemsize)
        self.width, self.depth = self.lanes * vectors, task.integer("depth")
        count, tasks = task.integer("panels"), task.integer("tasks")
        self.panels = count * task.index // tasks, count * (task.index + 1) // tasks
        self.order = task.pointer("order", I32)

    def source_row(self, position: Value) -> Pointer:
        row = self.order[position].to(self.depth.element)
        return self.task.pointer("weights", self.element) + row * self.task.integer("stride")

    def panel(self, index: Value) -> Pointer:
        return self.task.pointer("packed", self.element) + index * (self.depth + 1) * self.width


def rows_to_columns(signature: Signature, itemsize: int, vectors: int) -> None:
    """For x W^T: each column of a panel is a row of the matrix."""
    job = _Packing(signature, itemsize, vectors)
    lanes, width, depth, bias = job.lanes, job.width, job.depth, job.task.pointer("bias", job.element)
    whole = depth - depth % lanes
    for index in loop(*job.panels):
        panel = job.panel(index)
        for column in loop(0, width, lanes):
            sources = [job.source_row(index * width + column + lane) for lane in range(lanes)]
            for k in loop(0, whole, lanes):
                for offset, row in enumerate(transpose([(source + k).load(lanes) for source in sources])):
                    panel[(k + 1 + offset) * width + column] = row
        for column in loop(width):
            source = job.source_row(index * width + column)
            for k in loop(whole, depth):
                panel[(k + 1) * width + column] = source[k]
            first = Variable(constant(0, job.element))
            with when(~bias.is_null()):
                first.set(bias[job.order[index * width + column].to(depth.element)])
            panel[column] = first.get()


def rows_to_rows(signature: Signature, itemsize: int, vectors: int) -> None:
    """For x W: each row of a panel is a piece of a row of the matrix."""
    job = _Packing(signature, itemsize, vectors)
    width, columns = job.width, job.task.integer("stride")
    for index in loop(*job.panels):
        job.panel(index)[0] = constant(0, job.element, width)
    for first in loop(0, job.depth, _ROWS_AT_ONCE):  # few enough to be read along, as prefetchers like
        for index in loop(*job.panels):
            for count in whole_or_part(columns - index * width, width):
                for k in loop(first, minimum(first + _ROWS_AT_ONCE, job.depth)):
                    job.panel(index)[(k + 1) * width] = (job.source_row(k) + index * width).load(width, count)


def pack(
    recording: Recording,
    panels: Panels,
    transposed: bool,
    *,
    weights: int,
    bias: int,
    order: int,
    packed: int,
) -> None:
    """Record the packing of `weights`, and of `bias` unless it is 0."""
    cycles = panels.bytes / 6
    tasks = recording.tasks_for(cycles, panels.count)
    source = rows_to_rows if transposed else rows_to_columns
    arguments = {"weights": weights, "bias": bias, "order": order, "packed": packed, "tasks": tasks}
    arguments |= {"depth": panels.depth, "panels": panels.count}
    arguments["stride"] = panels.columns if transposed else panels.depth
    recording.add(kernel(source, panels.itemsize, panels.vectors), arguments, cycles=cycles, tasks=tasks)
