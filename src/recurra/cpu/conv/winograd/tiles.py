"""What Winograd's forward pass and its weights' gradient share: from x to V, and where things lie."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from recurra.cpu.conv.algorithm import Places
from recurra.cpu.conv.geometry import PatchSize, Strip
from recurra.cpu.conv.patches import Tile, Work
from recurra.cpu.conv.winograd.nesting import Place, dense_strides, offset, transform
from recurra.cpu.conv.winograd.scheme import Products, Scheme
from recurra.cpu.matmul.rounding import round_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import FLOATS, I64, Index, Pointer, Value, constant, fma, minimum, target
from recurra.runtime.memory import LINE, Array, address, round_up


def _pixels(strip: Strip, places: list[list[tuple[int, int]]]) -> Array:
    """The strip's pixel for each choice of one (row, point) along each axis."""
    along = [[strip.pixel(axis, *place) for place in options] for axis, options in enumerate(places)]
    return np.array([*map(sum, itertools.product(*along))], np.int64)


@functools.lru_cache(1024)
def places_of(products: Products, kernel_sides: tuple[int, ...], patch: PatchSize) -> Places:
    scheme, c, axes = products.scheme, products.channels, products.axes
    x = Strip.of(products.footprints, patch, c, products.inputs_read, False)
    y = Strip.of([cells.y for cells in axes], patch, c, products.chunk, False)
    tiles = math.prod(map(math.prod, patch)) // math.prod(scheme.tile)
    v_position, m_position = c.odd_lines(tiles * products.v_row), c.odd_lines(tiles * products.chunk)
    v_slab, pieces = v_position * scheme.positions, _pixels(x, [*map(list, products.pieces)])
    # For each vector along the depth: its offset in x's strip, and in V
    channels, index = np.arange(c.input_vectors) * c.lanes, np.arange(c.input_vectors * len(pieces)) * c.lanes
    sources = np.add.outer(channels % products.inputs_read, pieces * x.pixel_size).ravel()
    tables = {
        "depths": np.stack([sources, index // products.slab * v_slab + index % products.slab], 1),
        "pieces": pieces,
        "phases": _pixels(y, [[(0, phase) for phase in range(cells.phases)] for cells in axes]),
        "taps": products.taps(kernel_sides),
    }
    arguments = {"v_position": v_position, "m_position": m_position, "v_slab": v_slab}
    for axis, cells in enumerate(axes):
        window = tables[f"window.{axis}"] = np.array([x.pixel(axis, *read) for read in cells.common_reads])
        arguments[f"window_size.{axis}"] = len(window)
    tables = {name: np.ascontiguousarray(table, np.int64) for name, table in tables.items()}
    arguments |= {name: address(table) for name, table in tables.items()}
    arguments |= x.steps("x", 1) | y.steps("y", 1) | {"x.pixel": x.pixel_size, "y.pixel": y.pixel_size}
    names = ("depth", "slab", "slabs", "chunk", "chunks", "piece_count", "inputs_read", "v_row")
    arguments |= {name: getattr(products, name) for name in (*names, "u_panel", "u_position", "u_slab")}
    arguments |= {"phase_count": products.phases, "x.pixels": x.pixels}
    energies = round_up(x.pixels, c.lanes) + c.lanes
    elements = {
        "strip": max(x.size, y.size),  # x is done with before y starts
        "v": v_slab * products.slabs + LINE,
        "m": m_position * scheme.positions,
        "u": products.u_slab * scheme.on_the_fly,
        "floats": scheme.float_stride * scheme.positions * scheme.dot.is_integer,
        "energies": energies,
        "windows": energies,
    }
    sizes = {name: count * c.itemsize for name, count in elements.items()}
    sizes["tiles"] = tiles * (2 + len(axes)) * 8
    return Places(x, y, sizes, arguments, list(tables.values()))


class Tiles:
    """A patch's tiles, in a running kernel. It lists them when it is made."""

    def __init__(self, signature: Signature, scheme: Scheme) -> None:
        self.scheme, self.axes = scheme, len(scheme.sizes)
        self.work = work = Work(signature, self.axes)
        self.element, self.lanes = FLOATS[scheme.dot.sum_size], target().lanes(scheme.dot.sum_size)
        self.width = self.lanes * scheme.vectors
        self.strip, self.m, self.energies = (self.local(name) for name in ("strip", "m", "energies"))
        self.v = self.local("v") + LINE // scheme.dot.sum_size * scheme.dot.is_integer
        self._table, count = work.local("tiles", I64), Variable(0)
        for tile in work.patch.tiles(scheme.tile):
            for field, value in enumerate((tile.x, tile.y, *tile.cells)):
                self._table[count.get() * (2 + self.axes) + field] = value
            count.add(1)
        self.count = count.get()

    def local(self, name: str) -> Pointer:
        return self.work.local(name, self.element)

    def table(self, name: str) -> Pointer:
        return self.work.arguments.pointer(name, I64)

    def each(self) -> Iterator[tuple[Value, Tile]]:
        for index in loop(self.count):
            x, y, *cells = (self._table[index * (2 + self.axes) + field] for field in range(2 + self.axes))
            yield index, Tile(x, y, tuple(cells))

    def steps(self, name: str, unit: Index = 1) -> list[Value]:
        """How far a step along each axis moves in the strip of "x" or "y"."""
        return [self.work.integer(f"{name}.step.{axis}") * unit for axis in range(self.axes)]

    def by_position(self, stride: Index) -> list[Index]:
        return [stride * each for each in dense_strides(self.scheme.position_sides)]

    def slabs(self) -> Iterator[tuple[Value, Value, Value]]:
        """(number, start, size) along the depth."""
        slab = self.work.integer("slab")
        for number in loop(self.work.integer("slabs")):
            yield number, number * slab, minimum(self.work.integer("depth") - number * slab, slab)

    def products_of_a_slab(self) -> Value:
        return self.work.panels(self.width) * self.work.integer("phase_count") * self.scheme.positions

    def transform_inputs(self) -> None:
        """Fill V, and `energies` with each pixel's sum of squares."""
        work, lanes = self.work, self.lanes
        pieces, v_row = work.integer("piece_count"), work.integer("v_row")
        for first in loop(0, work.inputs, work.integer("inputs_read")):
            channels = minimum(work.inputs - first, work.integer("inputs_read"))
            work.move("move_x", self.strip, first, channels, work.inputs)
            self._add_energies(channels, first > 0)
            depths = self.table("depths") + 2 * (first // lanes * pieces)
            for index, tile in self.each():
                corner, row = self.strip + tile.x * work.integer("x.pixel"), self.v + index * v_row
                for vector in loop((channels + (lanes - 1)) // lanes * pieces):
                    self._transform_input(
                        corner + depths[2 * vector], row + depths[2 * vector + 1], vector, first
                    )
                if self.scheme.dot.is_integer:
                    self._round(channels, row + depths[1])

    def _transform_input(self, source: Pointer, home: Pointer, vector: Value, first: Value) -> None:
        scheme, lanes, work = self.scheme, self.lanes, self.work
        stride: Index = work.integer("v_position")
        if scheme.dot.is_integer:
            home, stride = self.local("floats") + vector * lanes, scheme.float_stride
        factor = None
        if scheme.dot.right == "int16":
            balance = work.arguments.pointer("balance", self.element) + work.group * work.integer(
                "balance_row"
            )
            factor = (balance + (first + vector * lanes)).load(lanes)
        steps, strides = self.steps("x", work.integer("x.pixel")), self.by_position(stride)

        def load(place: Place) -> Value:
            value = (source + offset(place, steps)).load(lanes)
            return value if factor is None else value * factor

        def store(place: Place, value: Value) -> None:
            home[offset(place, strides)] = value

        transform(scheme.programs("inputs"), load, store, self.element, lanes)

    def _round(self, channels: Value, row: Pointer) -> None:
        """Each position gets its own scale, so nothing is calibrated, and no tile depends on another."""
        scheme, floats, stride = self.scheme, self.local("floats"), self.work.integer("v_position")
        # Positions go together, to hide each other's latencies. Each takes two registers.
        together = max(n for n in range(1, (target().registers - 4) // 2) if scheme.positions % n == 0)
        for first in loop(0, scheme.positions, together):
            positions = [first + each for each in range(together)]
            round_rows(
                scheme.dot,
                lambda each, k, _: (floats + positions[each] * scheme.float_stride + k).load(self.lanes),  # noqa: B023
                (channels + (self.lanes - 1)) & -self.lanes,
                [row + position * stride for position in positions],
                is_whole=True,
            )

    def _add_energies(self, channels: Value, adds: Value) -> None:
        lanes, pixel_size = self.lanes, self.work.integer("x.pixel")
        for first in loop(0, self.work.integer("x.pixels"), lanes):
            squares = [Variable(constant(0, self.element, lanes)) for _ in range(lanes)]
            for channel in loop(0, channels, lanes):
                start = self.strip + (first * pixel_size + channel)
                for pixel, total in enumerate(squares):
                    value = (start + pixel_size * pixel).load(lanes)
                    total.set(fma(value, value, total.get()))
            energies = Variable(lane_sums([total.get() for total in squares]))
            with when(adds):
                energies.add((self.energies + first).load(lanes))
            self.energies[first] = energies.get()

    def energy(self, tile: Tile) -> Value:
        """The sum of the squares of all that went into a tile."""
        steps, total = self.steps("x"), Variable(constant(0, self.element))

        def add(start: Pointer, axis: int) -> None:
            side = self.scheme.window[axis]
            if axis < self.axes - 1:
                for row in loop(side) if side > 1 else [0]:
                    add(start + steps[axis] * row, axis + 1)
                return
            values = [start[steps[axis] * point] for point in range(side)]
            while len(values) > 1:  # in pairs, which do not wait for each other
                values = [*values[2:], values[0] + values[1]]
            total.add(values[0])

        for piece in loop(self.work.integer("piece_count")):
            add(self.energies + (tile.x + self.table("pieces")[piece]), 0)
        return total.get()
