"""Direct convolution with pixels in the lanes, for layers with too few channels to fill them.

A band is some rows and columns of one image. Its inputs are copied, with their padding, into planes.
"""

from collections.abc import Iterator

from recurra.cpu.matmul.tile import Sums, tile, tile_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import loop
from recurra.jit.shuffles import transpose
from recurra.jit.targets import Target
from recurra.jit.values import FLOATS, I64, Pointer, Type, Value, minimum, target
from recurra.operators.oldconv.direct import list_offsets
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.outputs import Extras, Outputs
from recurra.operators.oldconv.strips import Form, Images, Place
from recurra.runtime.job import Task

_MOST_VECTORS = 8  # each takes an address register


def pixel_vectors(method: Method, target: Target) -> int:
    """In a product tile. Either its weights or its pixels stay in registers while the others pass by."""
    return min(
        _MOST_VECTORS, max(tile_rows(target, method.planes), (target.registers - 1) // (method.planes + 1))
    )


def _pixels(planes: list[Value]) -> Iterator[tuple[int, int, Value]]:
    """(first plane, lane, a vector of that lane's channels), from a vector of pixels for each channel."""
    lanes = planes[0].lanes
    side = min(lanes, 1 << (len(planes) - 1).bit_length())
    for first in range(0, len(planes), side):
        rows = planes[first : first + side]
        squares = transpose(rows + rows[-1:] * (side - len(rows)))
        for lane in range(lanes):
            yield first, lane, squares[lane % side].slice(lane - lane % side, len(rows))


class _Planar:
    def __init__(self, task: Task, method: Method, x: Form, y: Form, extras: Extras) -> None:
        self.task, self.method, self.element = task, method, FLOATS[method.itemsize]
        self.x, self.y = Images(task, "x", x), Outputs(task, y, extras)
        self.inputs, self.outputs = task.integer("inputs"), task.integer("outputs")
        self.group, self.lanes = task.index // task.integer("shares"), self.x.lanes
        self.vectors = pixel_vectors(method, target())
        self.planes, self.offsets = self.scratch("planes", self.element), self.scratch("offsets", I64)
        self.homes, self.row = self.scratch("homes", I64), task.integer("row")
        width = self.lanes * method.vectors
        self.terms = list_offsets(
            task, self.offsets, method, lambda channel: channel * task.integer("plane"), self.row, 1
        )
        self.width, self.panel_size = width, self.inputs * (method.taps * width)

    def scratch(self, name: str, element: Type) -> Pointer:
        start = self.task.pointer(name, self.element) + self.task.thread * self.task.integer("scratch_size")
        return start.cast(element)

    def band(self, number: Value) -> tuple[Place, Value]:
        """Its outputs, and how many rows they have. Bands share an image evenly."""
        down, across = self.task.integer("down"), self.task.integer("across")
        line, column = number // across, number % across
        top, bottom = (self.y.height * (line % down + side) // down for side in (0, 1))
        left, right = (self.y.width * (column + side) // across for side in (0, 1))
        return Place(
            line // down, self.group * self.outputs, top, left, self.outputs, right - left
        ), bottom - top

    def read(self, place: Place, rows: Value) -> None:
        kernel, top, left = self.method.kernel, self.task.integer("top"), self.task.integer("left")
        under = Place(
            place.image, self.group * self.inputs, place.row - top, place.pixel - left,
            self.inputs, place.pixels + (kernel[1] - 1),
        )  # fmt: skip
        self.x.copy_to_planes(
            under, rows + (kernel[0] - 1), self.planes, self.task.integer("plane"), self.row
        )

    def list_vectors(self, place: Place, rows: Value) -> Value:
        """For each vector of outputs, where it lies in a plane and in the image. A row's last two overlap."""
        in_a_row = (place.pixels + (self.lanes - 1)) // self.lanes
        for row in loop(rows):
            for index in loop(in_a_row):
                home, pixel = (
                    self.homes + 2 * (row * in_a_row + index),
                    minimum(index * self.lanes, place.pixels - self.lanes),
                )
                home[0], home[1] = row * self.row + pixel, self.y.offset(place, 0, row, pixel)
        return rows * in_a_row

    def convolve(self, first: Value, count: Value) -> None:
        """The output channels from `first`, for `count` vectors. Spare vectors repeat the last."""
        lanes, width, y = self.lanes, self.width, self.y
        outputs = [first + row for row in range(self.method.planes)]
        panels = (
            self.task.pointer("packed", self.element)
            + self.group * self.task.integer("panels") * self.panel_size
        )
        weights = [panels + (output // width * self.panel_size + output % width) for output in outputs]
        channels = [self.group * self.outputs + output for output in outputs]
        biases = self.scratch("biases", self.element)  # in memory: a tile has no registers for them
        for row, channel in enumerate(channels):
            biases[row] = y.bias(channel, 1).first()

        def multiply_tile(start: Value) -> None:
            homes = [self.homes + 2 * minimum(start + v, count - 1) for v in range(self.vectors)]
            sources = [self.planes + home[0] for home in homes]

            def write(sums: Sums) -> None:
                for output, channel, totals in zip(outputs, channels, sums, strict=True):
                    for home, total in zip(homes, totals, strict=True):
                        y.store(total, home[1] + output * (y.height * y.width), channel)

            def scatter(sums: Sums) -> None:
                held = self.scratch("results", self.element)
                for row, totals in enumerate(sums):
                    for v, total in enumerate(totals):
                        held[(v * len(sums) + row) * lanes] = total
                for index in loop(minimum(count - start, self.vectors)):
                    corner, source = self.homes[2 * (start + index) + 1], held + index * (len(sums) * lanes)
                    planes = [(source + row * lanes).load(lanes) for row in range(len(sums))]
                    for row, lane, pixel in _pixels(planes):
                        y.store(pixel, corner + y.channels * lane + outputs[row], channels[row])

            tile(
                [[biases[row].broadcast(lanes)] * self.vectors for row in range(len(outputs))],
                self.terms,
                lambda row, k: weights[row][self.offsets[2 * k + 1]],
                lambda v, k: (sources[v] + self.offsets[2 * k]).load(lanes),
                scatter if y.channels_last else write,
                unroll=1,
            )

        for start in loop(0, count, self.vectors):
            multiply_tile(start)


def planar(signature: Signature, method: Method, x: Form, y: Form, extras: Extras) -> None:
    """A band is at least a vector wide. Tasks go by group of channels, then by share of the bands."""
    task = Task(signature)
    bands, shares = _Planar(task, method, x, y, extras), task.integer("shares")
    for number in loop(*(task.integer("bands") * (task.index % shares + side) // shares for side in (0, 1))):
        place, rows = bands.band(number)
        bands.read(place, rows)
        count = bands.list_vectors(place, rows)
        for first in loop(0, bands.outputs, method.planes):
            bands.convolve(minimum(first, bands.outputs - method.planes), count)  # the last two may overlap
