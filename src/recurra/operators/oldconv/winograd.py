"""Winograd convolution. A block of tiles goes through every step while it stays in cache."""

import math
from collections.abc import Callable

from recurra.jit.compiler import Signature
from recurra.jit.control import loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import I8, I32, I64, Index, Pointer, Value, integer, minimum, vector
from recurra.operators.oldconv.ahead import Ahead
from recurra.operators.oldconv.method import Method, transform
from recurra.operators.oldconv.outputs import Extras, Forward
from recurra.operators.oldconv.rounding import round_rows
from recurra.operators.oldconv.slabs import slab_stride, transform_panel
from recurra.operators.oldconv.strips import Form, Place
from recurra.operators.oldconv.tiles import ROW_LANES, Run
from recurra.runtime.job import Task

_WHOLE_ROWS = 1 << 30  # pixels in a run


class _Winograd(Forward):
    def __init__(self, task: Task, method: Method, x: Form, y: Form, extras: Extras) -> None:
        super().__init__(task, method, x, y, extras)
        self.ahead = Ahead(self.scratch("ahead").cast(I64), task.integer("pieces_ahead"))

    def look_ahead(self, first: Value, count: Value) -> None:
        """List this block's outputs and the next one's inputs."""
        method, ahead, task = self.method, self.ahead, self.task
        ahead.clear()
        with when(task.integer("pieces_ahead") > 0):
            for run in self.runs(first, count, _WHOLE_ROWS):
                ahead.add(self.y, self.output_place(run, integer(0), self.outputs), method.side)
            for run in self.runs(
                first + count, minimum(task.integer("tiles") - first - count, count), _WHOLE_ROWS
            ):
                place = self.input_place(run)
                ahead.add(self.x, place._replace(row=place.row + (method.kernel[0] - 1)), method.side)
            slabs = (self.inputs + task.integer("slab") - 1) // task.integer("slab")
            ahead.spread(slabs * task.integer("panels") * method.positions)

    def is_even(self, run: Run, offset: Value) -> Value:
        """Whether no output of a tile sees far less than the tile holds.

        Winograd mixes a tile's pixels, so the rounding error of a huge one would reach every output.
        """
        side, taps, columns = self.method.side, self.method.kernel[0], self.energies(offset)
        total = lane_sums([sum(columns[1:], columns[0])]).shuffle([0] * ROW_LANES)
        least = total * self.task.pointer("evenness", self.element)[0]
        rows = minimum(self.y.height - run.row, side)
        spare, verdict = vector(range(ROW_LANES), I32) >= rows.to(I32), total < math.inf
        for pixel in range(side):
            row_sums = sum(columns[pixel + 1 : pixel + taps], columns[pixel])
            windows = sum((row_sums.slice(shift, ROW_LANES) for shift in range(1, taps)), row_sums)
            verdict &= (windows >= least) | spare | (run.pixel + offset * side + pixel >= self.y.width)
        return verdict.all()

    def round_inputs(self, run: Run, offset: Value) -> None:
        """`transform_inputs` for integer products, slab by slab through floats."""
        method, floats = self.method, self.scratch("floats")
        stride, slab = slab_stride(method, method.longest_sum), self.task.integer("slab")
        for start in loop(0, self.inputs, slab):
            self.transform_rows(offset, start, floats, stride, self.balance if method.is_balanced else None)
            size, home = minimum(self.inputs - start, slab), self.transformed(run.index + offset, start)
            round_rows(method, floats, stride, size, home, self.task.integer("v_position"))

    def balance(self, channel: Value) -> Value:
        """The factors of `integer_slabs.Balanced`."""
        rows = self.task.pointer("balance", self.element)
        return (rows + (self.group * (self.inputs + 15 & -16) + channel)).load(self.lanes)

    def product_at(self, position: Index, row: Index) -> Pointer:
        return (
            self.scratch("m") + self.task.integer("m_position") * position + self.task.integer("m_row") * row
        )

    def slab_of_weights(
        self, first: Value, panels: Value, start: Value, size: Value
    ) -> tuple[Pointer, Index, Value]:
        """The weights from output `first` and input `start`, and their strides by position and panel."""
        task, method, width = self.task, self.method, self.width
        if method.on_the_fly:  # reads a quarter of the bytes, which pays when tiles are few
            stride = slab_stride(method, method.fly_depth * width)
            transform_panel(task, method, self.group, first, start, size, self.scratch("u"), stride)
            return self.scratch("u"), stride, size * width
        chunk, slab = task.integer("chunk"), task.integer("slab")
        chunks, slabs = (self.outputs + chunk - 1) // chunk, (self.inputs + slab - 1) // slab
        index = (self.group * chunks + first // chunk) * slabs + start // slab
        weights = task.pointer("slabs", self.element) + index * task.integer("slab_size")
        panel_size = method.panel_size(size, width)
        return weights, slab_stride(method, panels * panel_size), panel_size

    def multiply_chunk(self, rows: Value, first: Value, count: Value) -> None:
        method, width = self.method, self.width
        slab, v_row, v_position, m_row = map(self.task.integer, ("slab", "v_row", "v_position", "m_row"))
        depth, panels = self.inputs, (count + (width - 1)) // width
        for start in loop(0, depth, slab):
            size = minimum(depth - start, slab)
            inputs = self.transformed(0, start)
            weights, position_stride, panel_stride = self.slab_of_weights(first, panels, start, size)
            for position in loop(method.positions):
                left = inputs + position * v_position
                for panel in loop(panels):
                    right = weights + (position * position_stride + panel * panel_stride)
                    result = self.product_at(position, 0) + panel * width
                    # What comes from afar is the next panel or, if weights are made here, the next inputs.
                    following = left + v_position if method.on_the_fly else right + panel_stride
                    amount = (v_position if method.on_the_fly else panel_stride) * method.itemsize
                    self.ahead.fetch_some()
                    self.multiply(
                        rows, method.steps(size), left, v_row, right, result, m_row, start, following, amount
                    )

    def transform_outputs(
        self, index: Value, channel: Value, store: Callable[[int, int, Value], None]
    ) -> None:
        source, stride, side = (
            self.product_at(0, index) + channel,
            self.task.integer("m_position"),
            self.method.window[1],
        )
        transform(
            self.method.matrices.outputs,
            lambda row, column: (source + (row * side + column) * stride).load(self.lanes),
            store,
        )

    def write_pixels(self, run: Run, place: Place) -> None:
        """With the channels last, whole vectors go from the transform straight to the image."""
        side = self.method.side

        def write_tile(offset: Value, channel: Value) -> None:
            bias, corner = (
                self.y.bias(place.channel + channel),
                self.y.offset(place, channel, 0, offset * side),
            )
            rows, pixels = self.y.height - place.row, self.y.width - place.pixel - offset * side

            def store(row: int, pixel: int, value: Value) -> None:
                with when((rows > row) & (pixels > pixel)):
                    where = corner + (self.y.width * row + pixel) * self.y.channels
                    self.y.store(value + bias, where, place.channel + channel)

            self.transform_outputs(run.index + offset, channel, store)

        for offset in loop(run.count):
            for start in loop(0, place.channels, self.lanes):
                write_tile(offset, minimum(start, place.channels - self.lanes))  # the last two may overlap

    def write_through_strip(self, run: Run, place: Place) -> None:
        """Otherwise they go through a strip, one vector of channels at a time."""
        strip, side = self.results, self.method.side

        def fill(offset: Value, channel: Value, bias: Value) -> None:
            self.transform_outputs(
                run.index + offset,
                channel,
                lambda row, pixel, value: strip.at(0, row, offset * side + pixel).store(value + bias),
            )

        for channel in loop(0, place.channels, self.lanes):
            bias = self.y.bias(place.channel + channel, place.channels - channel)
            for offset in loop(run.count):
                fill(offset, channel, bias)
            self.write_strip(place, channel)


def winograd(signature: Signature, method: Method, x: Form, y: Form, extras: Extras) -> None:
    """It marks, in "uneven", the tiles that the direct kernel must do again."""
    task = Task(signature)
    tiles = _Winograd(task, method, x, y, extras)
    for first_tile, count in tiles.blocks():
        for run in tiles.runs(first_tile, count):
            tiles.read_for_winograd(run)
            for offset in loop(run.count):
                with when(~tiles.is_even(run, offset)):
                    task.pointer("uneven", I8)[run.number + offset] = 1
                (tiles.round_inputs if method.dot else tiles.transform_inputs)(run, offset)
        tiles.look_ahead(first_tile, count)
        for first in loop(*tiles.own_outputs, task.integer("chunk")):
            outputs = minimum(tiles.outputs - first, task.integer("chunk"))
            tiles.multiply_chunk(count, first, outputs)
            for run in tiles.runs(first_tile, count):
                place = tiles.output_place(run, first, outputs)
                if y.channels_last:
                    with when(outputs >= tiles.lanes):
                        tiles.write_pixels(run, place)
                with when(outputs < (tiles.lanes if y.channels_last else outputs + 1)):
                    tiles.write_through_strip(run, place)
