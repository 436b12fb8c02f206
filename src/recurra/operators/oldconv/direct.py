"""Direct convolution: a product tile of neighbouring pixels, which reads its inputs from the strip."""

from collections.abc import Callable

from recurra.cpu.matmul.multiply import even_pieces
from recurra.cpu.matmul.tile import Sums, tile, tile_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, cases, loop, when
from recurra.jit.shuffles import concatenate
from recurra.jit.system import prefetch
from recurra.jit.values import I64, Index, Pointer, Value, minimum, select, target
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.outputs import Extras, Forward
from recurra.operators.oldconv.strips import Form, Place
from recurra.runtime.job import Task


def list_offsets(
    task: Task, offsets: Pointer, method: Method, plane: Callable[[Value], Value], row: Index, pixel: int
) -> Value:
    """For each term of a sum: its input, from an output pixel's corner, and its weights in a panel.

    A channel's taps come together, so that where they cancel, no large partial sum is rounded.
    Returns the number of terms: on a tiny image, some taps see only padding.
    """
    inputs, width = task.integer("inputs"), target().lanes(method.itemsize) * method.vectors
    down, along = ([task.integer(f"taps.{axis}.{end}") for end in ("start", "stop")] for axis in range(2))
    count = Variable(0)
    for channel in loop(inputs):
        for tap_row in loop(*down):
            for tap_column in loop(*along):
                term = offsets + 2 * count.get()
                term[0] = plane(channel) + tap_row * row + tap_column * pixel
                term[1] = ((tap_row * method.kernel[1] + tap_column) * inputs + channel) * width
                count.add(1)
    return count.get()


class _Direct(Forward):
    def convolve_panel(self, place: Place, weights: Pointer, offsets: Pointer, terms: Value) -> None:
        lanes, columns = self.lanes, range(0, self.width, self.lanes)
        biases = self.scratch("biases")  # in memory: a tile has no registers for them
        for column in columns:
            biases[column] = self.y.bias(place.channel + column, place.channels - column)
        # Only whole vectors of an image with its channels last go straight there.
        is_held = place.channels < self.width + (not self.y.channels_last)

        def multiply_tile(row: Value, pixel: Value, height: int) -> None:
            corner, homes = (
                self.strip.at(0, row, pixel),
                [self.y.offset(place, 0, row, pixel + p) for p in range(height)],
            )

            def finish(sums: Sums) -> None:
                with when(is_held):
                    for p, totals in enumerate(sums):
                        for column, total in zip(columns, totals, strict=True):
                            self.results.at(column, row, pixel + p).store(total)
                with when(~is_held):
                    for home, totals in zip(homes, sums, strict=True) if self.y.channels_last else ():
                        self.y.store(concatenate(totals), home, place.channel)

            for home in homes if self.y.channels_last else ():
                prefetch(self.y.start + (home + self.y.width * self.y.channels))  # the next row's
            tile(
                [[(biases + column).load(lanes) for column in columns]] * height,
                terms,
                lambda p, k: (corner + offsets[2 * k])[p * lanes],
                lambda v, k: (weights + offsets[2 * k + 1] + v * lanes).load(lanes),
                finish,
                unroll=1,
            )

        most = tile_rows(target(), self.method.vectors)
        for row in loop(minimum(self.y.height - place.row, self.method.side)):
            for pixel, size in even_pieces(0, minimum(place.pixels, self.y.width - place.pixel), most):
                for height in cases(size, range(1, most + 1)):
                    multiply_tile(row, pixel, height)
        for channel in loop(0, select(is_held, place.channels, 0), lanes):
            self.write_strip(place, channel, held_at=channel)


def direct(signature: Signature, method: Method, x: Form, y: Form, extras: Extras) -> None:
    task = Task(signature)
    tiles = _Direct(task, method, x, y, extras)
    offsets, shape, lanes = tiles.scratch("offsets").cast(I64), tiles.strip.shape, tiles.lanes
    terms = list_offsets(
        task, offsets, method, lambda c: c // lanes * shape.plane + c % lanes, shape.row, lanes
    )
    panel_size = tiles.inputs * (method.taps * tiles.width)
    panels = task.pointer("packed", tiles.element) + tiles.group * task.integer("panels") * panel_size
    for block in tiles.blocks():
        for run in tiles.runs(*block):
            tiles.x.read(tiles.input_place(run), tiles.strip)
            for first in loop(*tiles.own_outputs, tiles.width):
                place = tiles.output_place(run, first, minimum(tiles.outputs - first, tiles.width))
                tiles.convolve_panel(place, panels + first // tiles.width * panel_size, offsets, terms)
