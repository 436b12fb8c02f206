"""Convolution weights: to panels, [group][panel][tap][input][output], back, and into the Winograd domain."""

from collections.abc import Iterator

from recurra.cpu.conv.method import Method, transform
from recurra.descriptors.transforms import transforms
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import concatenate
from recurra.jit.system import prefetch
from recurra.jit.values import FLOATS, Index, Pointer, Value, maximum, minimum, target
from recurra.runtime.job import Task
from recurra.runtime.memory import LINE

_AHEAD = 16  # input channels


def _each_vector(task: Task, method: Method) -> Iterator[tuple[Pointer, Pointer, Value]]:
    """For a task's panel: a vector's home there, its first lane's place in the caller's array, and its lanes."""
    lanes, element = target().lanes(method.itemsize), FLOATS[method.itemsize]
    width, inputs, outputs = lanes * method.vectors, task.integer("inputs"), task.integer("outputs")
    group, first = task.index // task.integer("panels"), task.index % task.integer("panels") * width
    panel = task.pointer("packed", element) + task.index * inputs * (method.taps * width)
    array = task.pointer("array", element) + group * task.integer("group_stride")
    for channel in loop(inputs):
        for tap in loop(method.taps):
            for column in loop(0, width, lanes):
                output = minimum(first + column, outputs - 1)  # spare columns repeat the last one
                place = output * task.integer("output_stride") + channel * task.integer("input_stride")
                home = panel + ((tap * inputs + channel) * width + column)
                yield home, array + (place + tap * task.integer("tap_stride")), outputs - first - column


def gather(signature: Signature, method: Method) -> None:
    """Strides say where the weights lie, so this also flips and transposes them for the backward pass."""
    task, lanes = Task(signature), target().lanes(method.itemsize)
    for home, source, left in _each_vector(task, method):
        last = maximum(left - 1, 0)
        home.store(
            concatenate(
                [
                    (source + minimum(last, lane) * task.integer("output_stride")).load(1)
                    for lane in range(lanes)
                ]
            )
        )


def scatter_sums(signature: Signature, method: Method) -> None:
    """The way back, adding up `shares` sets of panels in order."""
    task, lanes = Task(signature), target().lanes(method.itemsize)
    for home, result, left in _each_vector(task, method):
        total = Variable(home.load(lanes))
        for share in loop(1, task.integer("shares")):
            total.add((home + share * task.integer("share_size")).load(lanes))
        for lane in range(lanes):
            with when(left > lane):
                result[lane * task.integer("output_stride")] = total.get().slice(lane, 1)


def slab_stride(method: Method, width: int, panels: Index, depth: Index) -> Index:
    """Between the positions of a slab, which lies by position, panel, input and output."""
    return panels * depth * width + LINE // method.itemsize


def transform_slab(
    method: Method,
    first_panel: Pointer,
    inputs: Value,
    panels: Value,
    start: Value,
    depth: Value,
    slab: Pointer,
) -> None:
    """Move `depth` input channels from `start`, of some panels, into the Winograd domain."""
    lanes, side = target().lanes(method.itemsize), method.kernel[0]
    width, matrix = lanes * method.vectors, transforms(method.side, side).weights
    stride = slab_stride(method, width, panels, depth)

    def transform_vector(source: Pointer, result: Pointer) -> None:
        def load(row: int, column: int) -> Value:
            tap = source + (row * side + column) * inputs * width
            prefetch(tap + _AHEAD * width)
            return tap.load(lanes)

        transform(
            matrix,
            load,
            lambda row, column, value: (result + (row * len(matrix) + column) * stride).store(value),
        )

    for panel in loop(panels):
        source = first_panel + (panel * inputs * method.taps + start) * width
        for offset in loop(0, depth * width, lanes):
            transform_vector(source + offset, slab + (panel * depth * width + offset))


def transform_all(signature: Signature, method: Method) -> None:
    """A task makes every slab of one chunk of output channels."""
    task, element = Task(signature), FLOATS[method.itemsize]
    width = target().lanes(method.itemsize) * method.vectors
    inputs, panels, size, slab = (task.integer(name) for name in ("inputs", "panels", "chunk", "slab"))
    each, slabs = size // width, (inputs + slab - 1) // slab
    chunks = (panels + each - 1) // each
    group, first = task.index // chunks, task.index % chunks * each
    source = task.pointer("packed", element) + (group * panels + first) * inputs * (method.taps * width)
    for index in loop(slabs):
        result = task.pointer("slabs", element) + (task.index * slabs + index) * task.integer("slab_size")
        depth = minimum(inputs - index * slab, slab)
        transform_slab(method, source, inputs, minimum(panels - first, each), index * slab, depth, result)
