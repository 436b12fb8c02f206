"""Between a caller's weights and panels, which lie by tap, input channel and output channel."""

from typing import NamedTuple

from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import call, loop, when, whole_or_part
from recurra.jit.shuffles import transpose
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.system import prefetch
from recurra.jit.values import FLOATS, I8, Index, Pointer, Value, integer, minimum, target
from recurra.operators.oldconv.method import Method
from recurra.runtime.job import Task


class Order(NamedTuple):
    """How a caller's contiguous weights lie."""

    dtype: str
    channels_last: bool
    backward: bool = False  # read them flipped, with the channels swapped, to get the inputs' gradient


NO_ARRAY = dict.fromkeys(
    ("move", "array", "array_itemsize", "output_stride", "input_stride", "tap_stride"), 0
)


def array_arguments(
    order: Order, method: Method, array: int, inputs: int, outputs: int, stores: bool = False
) -> dict[str, int]:
    """For `move`. `inputs` and `outputs` are as the convolution that uses the weights sees them."""
    taps, stored_inputs = method.taps, outputs if order.backward else inputs
    strides = [stored_inputs * taps, 1 if order.channels_last else taps][:: -1 if order.backward else 1]
    compiled = kernel(move_panel, method.itemsize, method.vectors, taps, order, stores)
    return {
        "move": compiled.address,
        "array": array,
        "array_itemsize": ITEMSIZES[order.dtype],
        "output_stride": strides[0],
        "input_stride": strides[1],
        "tap_stride": stored_inputs if order.channels_last else 1,
    }


def move(
    task: Task, method: Method, panel: Pointer, group: Value, output: Value, start: Index, count: Value
) -> None:
    """From inside a task: the panel of `count` input channels from `start`, and the outputs from `output`."""
    inputs, outputs = task.integer("inputs"), task.integer("outputs")
    strides = [task.integer(name) for name in ("output_stride", "input_stride", "tap_stride")]
    offset = group * inputs * outputs * method.taps + output * strides[0] + strides[1] * start
    call(
        task.pointer("move", I8),
        panel,
        task.pointer("array", I8) + offset * task.integer("array_itemsize"),
        outputs - output,
        count,
        *strides,
    )


def move_panel(
    signature: Signature, itemsize: int, vectors: int, taps: int, order: Order, stores: bool
) -> None:
    """Fill a panel from the array or, if it `stores`, the other way. Spare columns hold anything finite."""
    lanes, element = target().lanes(itemsize), FLOATS[itemsize]
    panel, array = signature.pointer(element), stored(signature.pointer(I8), order.dtype)
    outputs, inputs, output_stride, input_stride, tap_stride = (signature.integer() for _ in range(5))
    width = lanes * vectors

    def home(tap: Index, channel: Value, column: Value) -> Pointer:
        return panel + ((inputs * (taps - 1 - tap if order.backward else tap) + channel) * width + column)

    def move_square(offset: Value, column: Value, count: Index | None, homes: list[Pointer]) -> None:
        """A vector of the array for each output is a vector of the panel for each of `homes`."""
        rows = [
            array + (minimum(column + lane, outputs - 1) * output_stride + offset) for lane in range(lanes)
        ]
        if stores:
            values = [place.load(lanes) for place in homes]
            for lane, (row, value) in enumerate(
                zip(rows, transpose(values + values[:1] * (lanes - len(values))), strict=True)
            ):
                with when(column + lane < outputs):
                    row.store(value, count)
        else:
            for place, value in zip(homes, transpose([row.load(lanes, count) for row in rows]), strict=False):
                place.store(value)

    if not order.channels_last:  # taps are neighbours
        for channel in loop(inputs):
            for column in loop(0, width, lanes):
                whole = taps - taps % lanes
                for tap in loop(0, whole, lanes):
                    move_square(
                        channel * input_stride + tap,
                        column,
                        None,
                        [home(tap + k, channel, column) for k in range(lanes)],
                    )
                if whole < taps:
                    move_square(
                        channel * input_stride + whole,
                        column,
                        taps - whole,
                        [home(k, channel, column) for k in range(whole, taps)],
                    )
    elif not order.backward:  # input channels are
        for column in loop(0, width, lanes):
            for tap in loop(taps):
                whole_inputs = inputs - inputs % lanes
                for channel in loop(0, whole_inputs, lanes):
                    move_square(
                        tap * tap_stride + channel,
                        column,
                        None,
                        [home(tap, channel + k, column) for k in range(lanes)],
                    )
                for channel in loop(whole_inputs, inputs):
                    move_square(tap * tap_stride + channel, column, 1, [home(tap, channel, column)])
    else:  # output channels are, as in the panel
        for count in whole_or_part(outputs, width):
            for channel in loop(inputs):
                for tap in loop(taps):
                    source = array + (channel * input_stride + tap * tap_stride)
                    home(tap, channel, integer(0)).store(source.load(width, count))
                    prefetch(source + 2 * input_stride)


def move_all(signature: Signature, method: Method) -> None:
    """Move every panel, [group][panel], after adding to it those of any further `shares`, in order."""
    task, lanes = Task(signature), target().lanes(method.itemsize)
    width, panels = lanes * method.vectors, task.integer("panels")
    size = task.integer("inputs") * (method.taps * width)
    panel = task.pointer("packed", FLOATS[method.itemsize]) + task.index * size
    group, output = task.index // panels, task.index % panels * width
    for share in loop(1, task.integer("shares")):
        for offset in loop(0, size, lanes):
            panel[offset] = (panel + offset).load(lanes) + (
                panel + (share * task.integer("share_size") + offset)
            ).load(lanes)
    move(task, method, panel, group, output, 0, task.integer("inputs"))
