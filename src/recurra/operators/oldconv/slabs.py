"""Weights in the Winograd domain. A slab is some panels for some input channels, position by position."""

from recurra.jit.compiler import Signature
from recurra.jit.control import loop, when
from recurra.jit.system import prefetch
from recurra.jit.values import FLOATS, I8, Index, Pointer, Value, minimum, select, select_pointer, target
from recurra.operators.oldconv.method import Count, Method, transform
from recurra.operators.oldconv.panels import move
from recurra.runtime.job import Task
from recurra.runtime.memory import LINE

_AHEAD = 16  # input channels


def slab_stride(method: Method, elements: Count) -> Count:
    """Between positions that hold `elements`."""
    return elements + LINE // method.itemsize


def slab_size(method: Method, outputs: int, depth: int) -> int:
    return slab_stride(method, method.panel_size(depth, outputs)) * method.positions


def transform_panel(
    task: Task,
    method: Method,
    group: Value,
    output: Value,
    start: Value,
    depth: Value,
    result: Pointer,
    stride: Index,
) -> None:
    """Transform `depth` input channels from `start`, of the panel that begins at `output`.

    They come from the snapshot "packed" or, if there is none, from the caller's array through "staging".
    """
    lanes, side, inputs = target().lanes(method.itemsize), method.kernel[0], task.integer("inputs")
    width, matrix, packed = (
        lanes * method.vectors,
        method.matrices.weights,
        task.pointer("packed", result.element),
    )
    staging = task.pointer("staging", result.element) + task.thread * task.integer("staging_size")
    with when(packed.is_null()):
        move(task, method, staging, group, output, start, depth)
    packed += ((group * task.integer("panels") + output // width) * inputs * method.taps + start) * width
    is_live = task.pointer("packed", I8).is_null()
    source, tap_stride = select_pointer(is_live, staging, packed), select(is_live, depth, inputs) * width

    def transform_vector(offset: Value) -> None:
        def load(row: int, column: int) -> Value:
            tap = source + (row * side + column) * tap_stride + offset
            prefetch(tap + _AHEAD * width)
            return tap.load(lanes)

        transform(
            matrix,
            load,
            lambda row, column, value: (result + offset + (row * len(matrix) + column) * stride).store(value),
        )

    for offset in loop(0, depth * width, lanes):
        transform_vector(offset)


def transform_all(signature: Signature, method: Method) -> None:
    """A task makes every slab of one chunk of output channels."""
    task, width = Task(signature), target().lanes(method.itemsize) * method.vectors
    inputs, outputs, chunk, slab = (task.integer(name) for name in ("inputs", "outputs", "chunk", "slab"))
    chunks, slabs = (outputs + chunk - 1) // chunk, (inputs + slab - 1) // slab
    group, first = task.index // chunks, task.index % chunks * chunk
    panels = (minimum(outputs - first, chunk) + (width - 1)) // width
    for index in loop(slabs):
        result = task.pointer("slabs", FLOATS[method.itemsize]) + (task.index * slabs + index) * task.integer(
            "slab_size"
        )
        depth = minimum(inputs - index * slab, slab)
        stride = slab_stride(method, panels * depth * width)
        for panel in loop(panels):
            transform_panel(
                task,
                method,
                group,
                first + panel * width,
                index * slab,
                depth,
                result + panel * depth * width,
                stride,
            )
