"""What the forward and weight-gradient kernels share: walking tiles, their inputs, and the product."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from recurra.jit.control import Variable, call, loop, repeat_while, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import FLOATS, I8, I64, Index, Pointer, Value, fma, minimum, target
from recurra.operators.oldconv.method import Method, apply
from recurra.operators.oldconv.strips import RUN_PIXELS, Form, Images, Place, Strip, StripShape
from recurra.runtime.job import Task

ROW_LANES = 8  # enough for the rows of a Winograd tile


def input_strip(method: Method, lanes: int) -> StripShape:
    return StripShape(method.window[0], method.kernel[1] - 1, lanes, method.itemsize)


def output_strip(method: Method, lanes: int) -> StripShape:
    return StripShape(method.side, 0, lanes, method.itemsize)


@dataclass(frozen=True)
class Run:
    """Tiles that are neighbours in a row of one image."""

    index: Value  # of the first, in its block
    number: Value  # of the first, among all tiles
    count: Value
    image: Value
    row: Value  # of the first output
    pixel: Value


class Tiles:
    """A task's tiles. They are numbered along rows, then down, then by image."""

    def __init__(self, task: Task, method: Method, x: Form) -> None:
        self.task, self.method, self.element = task, method, FLOATS[method.itemsize]
        self.lanes = target().lanes(method.itemsize)
        self.width = self.lanes * method.vectors
        self.inputs, self.outputs = task.integer("inputs"), task.integer("outputs")
        self.x = Images(task, "x", x)
        self.strip = Strip(self.scratch("strip"), input_strip(method, self.lanes))
        # Tasks go by group of channels, then by share of the tiles, then by share of the output channels.
        splits, shares = task.integer("splits"), task.integer("shares")
        self.group, self.share = task.index // splits // shares, task.index // splits % shares
        chunk = task.integer("chunk")
        chunks = (self.outputs + chunk - 1) // chunk
        first, end = (chunks * (task.index % splits + side) // splits * chunk for side in (0, 1))
        self.own_outputs = first, minimum(end, self.outputs)

    def scratch(self, name: str) -> Pointer:
        return self.task.pointer(name, self.element) + self.task.thread * self.task.integer("scratch_size")

    def blocks(self) -> Iterator[tuple[Value, Value]]:
        """(first, count) for each block of this task's tiles."""
        size, total, unit = (self.task.integer(name) for name in ("block", "tiles", "unit"))
        units, shares = (total + unit - 1) // unit, self.task.integer("shares")
        first, end = (minimum(units * (self.share + side) // shares * unit, total) for side in (0, 1))
        for start in loop(first, end, size):
            yield start, minimum(size, end - start)

    def runs(self, first: Value, count: Value, longest: int = RUN_PIXELS) -> Iterator[Run]:
        """If the argument "chosen" is given, it lists the numbers of the tiles to do."""
        across, down, chosen = (
            self.task.integer("across"),
            self.task.integer("down"),
            self.task.pointer("chosen", I64),
        )
        side, position = self.method.side, Variable(0)
        with repeat_while(lambda: position.get() < count):
            index = position.get()
            number, most = Variable(first + index), Variable(minimum(count - index, longest // side))
            with when(~chosen.is_null()):
                number.set(chosen[first + index])
                most.set(1)
            line, column = number.get() // across, number.get() % across
            length = minimum(most.get(), across - column)
            yield Run(index, number.get(), length, line // down, line % down * side, column * side)
            position.set(index + length)

    def output_place(self, run: Run, first: Value, count: Value) -> Place:
        return Place(
            run.image,
            self.group * self.outputs + first,
            run.row,
            run.pixel,
            count,
            run.count * self.method.side,
        )

    def input_place(self, run: Run) -> Place:
        row, pixel = run.row - self.task.integer("top"), run.pixel - self.task.integer("left")
        pixels = run.count * self.method.side + self.strip.shape.extra
        return Place(run.image, self.group * self.inputs, row, pixel, self.inputs, pixels)

    def transformed(self, row: Index, depth: Value) -> Pointer:
        """Position 0 of the transformed inputs, which lie by slab of depth, position, row and depth."""
        slab = self.task.integer("slab")
        slab_size = self.task.integer("v_position") * self.method.positions
        return self.scratch("v") + depth // slab * slab_size + depth % slab + row * self.task.integer("v_row")

    def read_for_winograd(self, run: Run) -> None:
        """Fill the strip with inputs transformed down its columns, which neighbouring tiles share."""
        for pixel, columns in self.x.columns(self.input_place(run), self.strip):
            squares = [Variable(self.x.zero) for _ in range(self.strip.shape.rows)]
            for channel, column in columns:
                for total, value in zip(squares, column, strict=True):
                    total.set(fma(value, value, total.get()))
                self.strip.store_column(channel, pixel, apply(self.method.matrices.inputs, column))
            energies = lane_sums([total.get() for total in squares])
            self.scratch("energies")[pixel * ROW_LANES] = energies.slice(0, ROW_LANES)

    def energies(self, offset: Value) -> list[Value]:
        """For each column under a tile, its pixels' squares summed over the channels, a row in each lane."""
        first = self.scratch("energies") + offset * (self.method.side * ROW_LANES)
        return [(first + column * ROW_LANES).load(ROW_LANES) for column in range(self.method.window[1])]

    def transform_rows(
        self,
        offset: Value,
        start: Value,
        result: Pointer,
        stride: Index,
        factors: Callable[[Value], Value] | None = None,
    ) -> None:
        """Finish a tile's transform for the slab of channels from `start`, to positions `stride` apart."""
        matrix, shape = self.method.matrices.inputs, self.strip.shape
        for row in loop(len(matrix)):
            homes = [result + (row * len(matrix) + column) * stride for column in range(len(matrix))]
            for channel in loop(0, minimum(self.inputs - start, self.task.integer("slab")), self.lanes):
                source = self.strip.at(start + channel, row, offset * self.method.side)
                values = apply(
                    matrix, [(source + k * shape.lanes).load(shape.lanes) for k in range(len(matrix))]
                )
                for home, value in zip(homes, values, strict=True):
                    home[channel] = value * factors(start + channel) if factors else value

    def transform_inputs(self, run: Run, offset: Value) -> None:
        for start in loop(0, self.inputs, self.task.integer("slab")):
            home = self.transformed(run.index + offset, start)
            self.transform_rows(offset, start, home, self.task.integer("v_position"))

    def multiply(self, *arguments: Pointer | Index) -> None:
        """Call `panel_product`."""
        call(self.task.pointer("product", I8), *arguments)
