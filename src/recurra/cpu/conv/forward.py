"""The convolution kernel. A block of tiles goes through every step while it stays in cache."""

from recurra.cpu.conv.method import Method, transform
from recurra.cpu.conv.strips import Images, Strip
from recurra.cpu.conv.tiles import Run, Tiles, output_strip
from recurra.cpu.conv.weights import slab_stride, transform_slab
from recurra.descriptors.transforms import transforms
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import (
    I8,
    I32,
    Index,
    Pointer,
    Value,
    constant,
    maximum,
    minimum,
    select,
    vector,
)
from recurra.runtime.job import Task

_PIXEL_LANES = 8  # enough for a window's row


class _Convolution(Tiles):
    def __init__(self, task: Task, method: Method, x_last: bool, y_last: bool, on_the_fly: bool) -> None:
        super().__init__(task, method, x_last)
        self.on_the_fly = on_the_fly
        self.y = Images(task, "y", y_last, method.itemsize)
        self.results = Strip(self.scratch("results"), output_strip(method, self.lanes))

    def is_even(self, run: Run, offset: Value) -> Value:
        """Whether no output of a tile sees far less than the tile holds.

        Winograd mixes a tile's pixels, so the rounding error of a huge one would reach every output.
        """
        (height, width), side, taps = self.method.window, self.method.side, self.method.kernel[0]
        rows = [
            lane_sums(self.energies(self.strip, offset * side, self.inputs, row, width)).slice(
                0, _PIXEL_LANES
            )
            for row in range(height)
        ]
        total = lane_sums([sum(rows[1:], rows[0])]).shuffle([0] * _PIXEL_LANES)
        least = total * self.task.pointer("evenness", self.element)[0]
        columns = minimum(self.y.width - run.pixel - offset * side, side)
        spare, verdict = vector(range(_PIXEL_LANES), I32) >= columns.to(I32), total < float("inf")
        for row in range(side):
            column_sums = sum(rows[row + 1 : row + taps], rows[row])
            windows = sum((column_sums.slice(shift, _PIXEL_LANES) for shift in range(1, taps)), column_sums)
            verdict &= (windows >= least) | spare | (run.row + row >= self.y.height)
        return verdict.all()

    def product_at(self, position: Index, row: Index) -> Pointer:
        return (
            self.scratch("m") + self.task.integer("m_position") * position + self.task.integer("m_row") * row
        )

    def multiply_chunk(self, rows: Value, first: Value, count: Value) -> None:
        task, method, width = self.task, self.method, self.width
        depth = self.inputs * (1 if method.winograd else method.taps)
        panels, slab = (count + (width - 1)) // width, task.integer("slab")
        v_position = task.integer("v_position")
        number = self.group * task.integer("panels") + first // width
        spatial = task.pointer("packed", self.element) + number * self.inputs * (method.taps * width)
        for start in loop(0, depth, slab):
            size = minimum(depth - start, slab)
            inputs, panel_stride = self.transformed(0, start), size * width
            if not method.winograd:
                inputs, weights, panel_stride = (
                    self.scratch("v") + start,
                    spatial + start * width,
                    depth * width,
                )
            elif self.on_the_fly:  # reads a quarter of the bytes, which pays when tiles are few
                weights = self.scratch("u")
                transform_slab(method, spatial, self.inputs, panels, start, size, weights)
            else:
                chunks = (self.outputs + task.integer("chunk") - 1) // task.integer("chunk")
                index = (self.group * chunks + first // task.integer("chunk")) * (
                    (depth + slab - 1) // slab
                ) + start // slab
                weights = task.pointer("slabs", self.element) + index * task.integer("slab_size")
            for position in loop(method.positions):
                left = inputs + position * v_position
                for panel in loop(panels):
                    right = weights + (
                        position * slab_stride(method, width, panels, size) + panel * panel_stride
                    )
                    result = self.product_at(position, 0) + panel * width
                    # What comes from afar is the next panel or, if weights are made here, the next inputs.
                    following = (
                        (left + v_position, v_position)
                        if self.on_the_fly
                        else (right + panel_stride, size * width)
                    )
                    self.multiply(
                        rows, size, left, task.integer("v_row"), right, result, task.integer("m_row"), start,
                        following[0], following[1] * method.itemsize,
                    )  # fmt: skip

    def transform_outputs(self, index: Value, offset: Value, channel: Value, bias: Value) -> None:
        method, side = self.method, self.method.side
        result, source = (
            Strip(self.results.at(channel, 0, offset * side), self.results.shape),
            self.product_at(0, index * method.rows) + channel,
        )

        def store(row: int, pixel: int, value: Value) -> None:
            result.at(0, row, pixel).store(value + bias)

        if method.winograd:
            matrix, stride = transforms(side, method.kernel[0]).outputs, self.task.integer("m_position")
            transform(
                matrix,
                lambda row, column: (source + (row * method.window[1] + column) * stride).load(self.lanes),
                store,
            )
        else:
            for pixel in range(method.rows):
                store(
                    pixel // side,
                    pixel % side,
                    (source + pixel * self.task.integer("m_row")).load(self.lanes),
                )

    def finish(self, value: Value, offset: Value, channel: Value, count: Index | None) -> Value:
        residual, slopes = (self.task.pointer(name, self.element) for name in ("residual", "slopes"))
        result = Variable(value)
        with when(~residual.is_null()):
            result.add((residual + offset).load(self.lanes, count))
        with when(~slopes.is_null()):
            slope = (slopes + channel).load(self.lanes, count) if self.y.channels_last else slopes[channel]
            result.set(select(result.get() < 0, result.get() * slope, result.get()))
        return select(self.task.slot_value("relu") > 0, maximum(result.get(), 0), result.get())

    def write_run(self, run: Run, first: Value, count: Value) -> None:
        place, biases = self.output_place(run, first, count), self.task.pointer("bias", self.element)
        for channel in loop(0, count, self.lanes):
            bias = Variable(constant(0, self.element, self.lanes))
            with when(~biases.is_null()):
                bias.set((biases + (place.channel + channel)).load(self.lanes, count - channel))
            for offset in loop(run.count):
                self.transform_outputs(run.index + offset, offset, channel, bias.get())
        self.y.write(place, self.results, self.finish)


def convolution(signature: Signature, method: Method, x_last: bool, y_last: bool, on_the_fly: bool) -> None:
    """Winograd marks, in "uneven", the tiles that the direct kernel must do again."""
    task = Task(signature)
    tiles = _Convolution(task, method, x_last, y_last, on_the_fly)
    for first_tile, count in tiles.blocks():
        for run in tiles.runs(first_tile, count):
            tiles.read_inputs(run)
            for offset in loop(run.count):
                if method.winograd:
                    with when(~tiles.is_even(run, offset)):
                        task.pointer("uneven", I8)[run.number + offset] = 1
                tiles.transform_inputs(run, offset)
        for first in loop(*tiles.own_outputs, task.integer("chunk")):
            outputs = minimum(tiles.outputs - first, task.integer("chunk"))
            tiles.multiply_chunk(count * method.rows, first, outputs)
            for run in tiles.runs(first_tile, count):
                tiles.write_run(run, first, outputs)
