"""Between a caller's weights and packed panels, which lie as `Channels.panel_size` says."""

from typing import NamedTuple

from recurra.cpu.conv.blocks import Block, copy_in, copy_out
from recurra.cpu.conv.geometry import Channels
from recurra.descriptors.conv import ConvDescriptor
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.values import (
    FLOATS,
    I8,
    I32,
    Index,
    Pointer,
    Type,
    Value,
    constant,
    fma,
    integer,
    minimum,
    select,
    select_pointer,
    target,
    vector,
)
from recurra.runtime.buffers import Buffer
from recurra.runtime.recording import Named, Recording, Routine
from recurra.runtime.task import Arguments, Task

_CYCLES_PER_VECTOR = 5


def _strides(d: ConvDescriptor, c: Channels, array: Buffer) -> tuple[str, dict[str, int]]:
    """The array's strides, and what has neighbours in it: "outputs", "inputs", "taps", or "both" of those."""
    shape, (first, second, *sides), _ = array.layout
    tap, taps = 1, 1
    for size, stride in zip(shape[:1:-1], sides[::-1], strict=True):
        tap = stride if taps == 1 and size > 1 else tap
        if size > 1 and stride != tap * taps:
            raise ValueError(f"weight has strides {array.layout.strides}; expected its taps in order")
        taps *= size
    output, channel = (second, first) if d.transposed and not c.is_lanewise else (first, second)
    group = first * (shape[0] // d.groups)
    strides = {"group_stride": group, "output_stride": output, "input_stride": channel, "tap_stride": tap}
    if tap == 1 and (c.inputs == 1 or channel == taps):
        return "both", strides
    if output == 1 < c.outputs:
        return "outputs", strides
    if channel == 1 or tap == 1:
        return "inputs" if channel == 1 else "taps", strides
    raise ValueError(f"weight has strides {array.layout.strides}; expected one of them to be 1")


def panel_move(d: ConvDescriptor, c: Channels, array: Buffer, unpacks: bool = False) -> Routine:
    """It takes a panel, its group, its first output, a first input, and the number of inputs.

    If it `unpacks`, it also takes where to add the sum of the squares that it writes.
    """
    neighbours, strides = _strides(d, c, array)
    compiled = kernel(_move_panel, array.layout.dtype, c.itemsize, c.vectors, neighbours, unpacks)
    return Routine(compiled, strides | {"array": array.address, "outputs": c.outputs, "taps": c.taps})


def _move_panel(
    signature: Signature, dtype: str, itemsize: int, vectors: int, neighbours: str, unpacks: bool
) -> None:
    """A panel's columns past the last output hold anything."""
    arguments, element, lanes = Arguments(signature), FLOATS[itemsize], target().lanes(itemsize)
    panel, (group, output, first, inputs) = (
        signature.pointer(element),
        (signature.integer() for _ in range(4)),
    )
    width, taps = integer(lanes * vectors), arguments.integer("taps")
    group_stride, output_stride, input_stride, tap_stride = (
        arguments.integer(f"{name}_stride") for name in ("group", "output", "input", "tap")
    )
    array = stored(arguments.pointer("array", I8), dtype)
    array += group * group_stride + output * output_stride + first * input_stride
    outputs, squares = (
        minimum(arguments.integer("outputs") - output, width),
        Variable(constant(0, element, lanes)),
    )
    # How many blocks there are, and their strides in the array and the panel; then a block's own shape.
    by_tap, by_input = (taps, tap_stride, width), (inputs, input_stride, taps * width)
    (blocks, array_stride, panel_stride), lines, line_stride, length, stride = {
        "both": ((integer(1), integer(0), integer(0)), outputs, output_stride, inputs * taps, width),
        "taps": (by_input, outputs, output_stride, taps, width),
        "inputs": (by_tap, outputs, output_stride, inputs, taps * width),
        "outputs": (by_tap, inputs, input_stride, outputs, taps * width),
    }[neighbours]

    def move_block(start: Pointer, block: Block) -> None:
        def store(line: Value, column: Value, count: Value | None, value: Value) -> None:
            (start + (line * line_stride + column)).store(value, count)
            value = value if count is None else select(vector(range(lanes), I32) < count.to(I32), value, 0)
            squares.set(fma(value, value, squares.get()))

        if unpacks:
            copy_out(block, store)
        else:
            copy_in(
                block, lambda line, column, count: (start + (line * line_stride + column)).load(lanes, count)
            )

    for index in loop(blocks):
        block = Block(
            lines,
            length,
            panel + index * panel_stride,
            stride,
            lanes,
            neighbours != "outputs",
            ITEMSIZES[dtype] == itemsize,
        )
        move_block(array + index * array_stride, block)
    if unpacks:
        total = signature.pointer(element)
        total[0] = total[0] + lane_sums([squares.get()]).first()


def panel_sizes(c: Channels) -> dict[str, int]:
    return {
        "inputs": c.inputs,
        "panels": c.panels,
        "panel_size": c.panel_size,
        "input_size": c.taps * c.width,
    }


def _move_all(signature: Signature, itemsize: int, vectors: int) -> None:
    """A task moves a range of panels, each after adding to it those of any further "shares", in order."""
    task, element, lanes = Task(signature), FLOATS[itemsize], target().lanes(itemsize)
    names = ("panels", "panel_size", "count", "tasks")
    panels, size, count, tasks = map(task.integer, names)
    for index in loop(count * task.index // tasks, count * (task.index + 1) // tasks):
        panel = task.pointer("packed", element) + index * size
        for share in loop(1, task.integer("shares")):
            for offset in loop(0, size, lanes):
                panel[offset] = (panel + offset).load(lanes) + (panel + share * count * size + offset).load(
                    lanes
                )
        place = index // panels, index % panels * (lanes * vectors), 0, task.integer("inputs")
        task.call("move", panel, *place, task.pointer("squares", element) + index)


def move_all(
    recording: Recording, c: Channels, move: Routine, packed: int, shares: int = 1, squares: int = 0
) -> None:
    """Record a `panel_move` of every panel. `squares` has a number for each, if the move unpacks."""
    count, cycles = c.groups * c.panels, packing_cycles(c) * (1 + (shares - 1) / 3)
    tasks = recording.tasks_for(cycles, count)
    arguments: Named = {"move": move, "packed": packed, "shares": shares, "squares": squares}
    arguments = {**arguments, **panel_sizes(c), "count": count, "tasks": tasks}
    recording.add(kernel(_move_all, c.itemsize, c.vectors), arguments, cycles=cycles, tasks=tasks)
    recording.finish_rounds()


def packing_cycles(c: Channels) -> float:
    return c.groups * c.panels * c.panel_size / c.lanes * _CYCLES_PER_VECTOR


class Weights(NamedTuple):
    """Where an algorithm finds them: `packed`, or else through the routine that packs a live array."""

    packed: int = 0
    pack: Routine | None = None
    slabs: int = 0  # in Winograd's domain, if the algorithm reads those and they are made already
    balance: int = 0  # for int16

    def arguments(self, c: Channels) -> Named:
        """For `panel_of`."""
        return {
            "packed": self.packed,
            "is_live": int(bool(self.pack)),
            "pack": self.pack or 0,
            **panel_sizes(c),
        }

    def staging_bytes(self, c: Channels, inputs: int) -> int:
        return min(inputs, c.inputs) * c.taps * c.width * c.itemsize * bool(self.pack)


def packed_at(
    arguments: Arguments, element: Type, width: int, group: Value, output: Value, first: Index
) -> Pointer:
    """The packed weights of the panel at `output`, from its input `first`."""
    panel = (group * arguments.integer("panels") + output // width) * arguments.integer("panel_size")
    return arguments.pointer("packed", element) + panel + arguments.integer("input_size") * first


def panel_of(
    arguments: Arguments,
    staging: Pointer,
    width: int,
    group: Value,
    output: Value,
    inputs: tuple[Index, Value],
) -> Pointer:
    """The packed weights of (first, count) `inputs`. Live ones are packed into `staging` now."""
    is_live = arguments.integer("is_live") > 0
    with when(is_live):
        arguments.call("pack", staging, group, output, *inputs)
    return select_pointer(
        is_live, staging, packed_at(arguments, staging.element, width, group, output, inputs[0])
    )
