"""Direct convolution:  y[cell, output] = the sum over terms of  x[cell + term] * w[term, output].

A term is one tap of one input channel. With a table of cells and a table of terms, that is a panel
product. So is the weights' gradient, in which the two tables change places:

    dw[term, output] = the sum over cells of  x[cell + term] * dy[cell, output]
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv import algorithm
from recurra.cpu.conv.algorithm import Cost, Places, Setting, move_cycles, overlapped, patch_arguments
from recurra.cpu.conv.geometry import Cells, Channels, PatchSize, Problem, Strip
from recurra.cpu.conv.moves import Image
from recurra.cpu.conv.patches import Blocking, Work
from recurra.cpu.conv.sums import Sums, panel_of_sums
from recurra.cpu.conv.weights import Weights, move_all, packing_cycles, panel_of
from recurra.cpu.fused import VALUE
from recurra.cpu.matmul.panels import DEPTH_BLOCK
from recurra.cpu.matmul.product import indexed_product, indexed_rows
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, call, loop, when
from recurra.jit.values import FLOATS, I8, I64, Pointer, Value, minimum, select, select_pointer, target
from recurra.runtime.memory import Array, address, round_up
from recurra.runtime.recording import Named, Recording, Routine

CHUNK = 64  # outputs that a strip holds, so that an image gets whole cache lines
_LANEWISE_CHUNK = 256  # with so little arithmetic, long runs of memory matter more
_PAIR_BYTES = 16


def inputs_in_a_slab(c: Channels) -> int:
    """The input channels of one product."""
    most = max(1, DEPTH_BLOCK // c.taps)
    return min(c.inputs, most - most % c.lanes or most)


def term_tables(
    c: Channels, axes: tuple[Cells, ...], kernel_sides: tuple[int, ...], x: Strip, y: Strip
) -> tuple[Array, Array]:
    """For each phase: its first term, its terms for each channel, and its offset in y. Then the terms.

    A term is its offsets in x and in a panel. A channel's taps come together, so that where they cancel,
    no large partial sum is rounded.
    """
    phases, tables, first = [], [], 0
    channels = np.arange(inputs_in_a_slab(c))[:, None, None] * (x.channel_size, c.taps * c.width)
    for phase in itertools.product(*(range(cells.phases) for cells in axes)):
        pixels, taps, home = np.zeros(1, np.int64), np.zeros(1, np.int64), 0
        for axis, (cells, side) in enumerate(zip(axes, kernel_sides, strict=True)):
            rows, points, own = np.array(cells.reads[phase[axis]], np.int64).reshape(-1, 3).T
            pixels, taps = np.add.outer(pixels, x.pixel(axis, rows, points)), np.add.outer(taps * side, own)
            home += y.pixel(axis, 0, phase[axis])
        tables.append(channels + np.stack([pixels.ravel() * x.pixel_size, taps.ravel() * c.width], 1))
        phases.append((first, pixels.size, home * y.pixel_size))
        first += len(channels) * pixels.size
    return np.array(phases, np.int64), np.concatenate([table.reshape(-1, 2) for table in tables])


def terms_in_a_cell(problem: Problem) -> int:
    return problem.channels.inputs * math.prod([sum(map(len, cells.reads)) for cells in problem.axes])


def packed_once(recording: Recording, c: Channels, blocking: Blocking, weights: Weights) -> Weights:
    """Live weights that several patches need are packed in a round of their own."""
    if weights.pack is None or blocking.patches == 1:
        return weights
    packed = recording.scratch(c.packed_bytes)
    move_all(recording, c, weights.pack, packed)
    return Weights(packed)


def weight_cycles(c: Channels, size: float, patches: int, setting: Setting) -> float:
    """To read `size` bytes of one group's weights for a patch."""
    again = algorithm.NEAR_RATE if size < setting.cache / 2 else algorithm.SHARED_RATE
    return size * (1 / algorithm.MEMORY_RATE + (patches - 1) / again) / patches


class Direct(NamedTuple):
    """Vectors run along the outputs."""

    tile: tuple[int, ...]

    def __str__(self) -> str:
        return "direct"

    def objection(self, problem: Problem) -> str | None:
        return None

    def chunk(self, problem: Problem) -> int:
        c = problem.channels
        most = (
            round_up(_LANEWISE_CHUNK if c.is_lanewise and not problem.x_is_planar else CHUNK, c.width)
            // c.width
        )
        return c.width * -(-c.panels // -(-c.panels // most))

    def _held_inputs(self, problem: Problem) -> int:
        return self.chunk(problem) if problem.channels.is_lanewise else problem.channels.inputs

    def patch_tiles(self, problem: Problem, setting: Setting) -> Sequence[int]:
        c, rows = problem.channels, indexed_rows(targets.current(), problem.channels.vectors)
        inputs = self._held_inputs(problem) * math.prod([cells.x.extra_points + 1 for cells in problem.axes])
        cell_bytes = (inputs + self.chunk(problem) * problem.phases) * c.itemsize
        return [min(max(setting.cache // share // cell_bytes // rows, 2), 256) * rows for share in (3, 8, 24)]

    def cost(self, problem: Problem, patch: PatchSize, patches: int, setting: Setting) -> Cost:
        c, cells, terms = problem.channels, math.prod(map(math.prod, patch)), terms_in_a_cell(problem)
        x, y = ([getattr(cells, side) for cells in problem.axes] for side in "xy")
        planar = problem.x_is_planar, problem.x_is_planar and not c.is_lanewise
        reading = move_cycles(x, patch, self._held_inputs(problem), c.lanes, planar)
        chunks = c.outputs / self.chunk(problem)
        writing = move_cycles(y, patch, self.chunk(problem), c.lanes, (problem.y_is_planar, False)) * chunks
        slabs = -(-c.inputs // inputs_in_a_slab(c)) * problem.phases
        rows, depth = (terms, cells) if setting.is_gradient else (cells, terms + 3 * slabs)
        tiles = -(-rows // indexed_rows(targets.current(), c.vectors))
        # A step is bound by its multiplications, by its loads, or by a multiplication's latency.
        step = max(rows * c.vectors, rows + tiles * (c.vectors + 2), 8 * tiles) / algorithm.FMAS_PER_CYCLE
        products = c.panels * (step * (depth + 3) + slabs * (60 + 15 * tiles))
        weights = weight_cycles(c, c.panels * terms * c.width * c.itemsize, patches, setting)
        outputs = overlapped(products, weights) + writing
        once = packing_cycles(c) * (setting.is_live or setting.is_gradient)
        if c.is_lanewise:
            return Cost(6 * cells, reading * chunks + outputs, once)
        return Cost(6 * cells + reading, outputs, once)

    @functools.lru_cache(1024)  # noqa: B019  # there are few instances
    def _places(self, problem: Problem, patch: PatchSize) -> Places:
        c, chunk, held = problem.channels, self.chunk(problem), self._held_inputs(problem)
        is_planar = problem.x_is_planar and not c.is_lanewise
        is_dense = not (c.is_lanewise or is_planar) and held < c.lanes
        x = Strip.of([cells.x for cells in problem.axes], patch, c, held, is_planar, is_dense)
        y = Strip.of([cells.y for cells in problem.axes], patch, c, chunk, False)
        phases, terms = term_tables(c, problem.axes, problem.kernel, x, y)
        sizes = {"x": x.size * c.itemsize, "y": y.size * c.itemsize}
        sizes["cells"] = math.prod(map(math.prod, patch)) * _PAIR_BYTES
        arguments = x.steps("x", x.pixel_size) | y.steps("y", y.pixel_size)
        arguments |= {"chunk": chunk, "slab": inputs_in_a_slab(c), "x.channel": x.channel_size}
        arguments |= {"phases": address(phases), "phase_count": len(phases), "terms": address(terms)}
        return Places(x, y, sizes, arguments, [phases, terms])

    def _arguments(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, staging: int
    ) -> Named:
        c, places = problem.channels, self._places(problem.of_any_size, blocking.patch)
        arguments = patch_arguments(recording, problem, blocking, places, x, y, staging=staging)
        arguments["product"] = kernel(indexed_product, c.dot, c.vectors, c.is_lanewise).address
        # Where each cell reads one pixel as it lies, the image is as good as a strip.
        is_plain = x.form.expression == VALUE.node and x.form.arrays[0][0] == c.dtype
        in_place = is_plain and problem.is_pointwise and not (problem.x_is_planar or c.is_lanewise)
        arguments |= {"image": x.arguments["array.0"], "in_place": int(in_place)}
        for axis, cells in enumerate(problem.axes):
            arguments |= {f"image.{axis}": x.arguments[f"stride.0.{axis}"], f"scale.{axis}": cells.x.scale}
        return arguments

    def routine(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, weights: Weights
    ) -> Routine:
        c = problem.channels
        arguments = self._arguments(
            recording, problem, blocking, x, y, weights.staging_bytes(c, inputs_in_a_slab(c))
        )
        compiled = kernel(_forward, len(problem.axes), c.itemsize, c.vectors, c.is_lanewise)
        return Routine(compiled, {**arguments, **weights.arguments(c)})

    def forward(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, weights: Weights
    ) -> Routine:
        weights = packed_once(recording, problem.channels, blocking, weights)
        return self.routine(recording, problem, blocking, x, y, weights)

    def gradient(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, dy: Image, sums: Sums
    ) -> Routine:
        c, arguments = problem.channels, self._arguments(recording, problem, blocking, x, dy, 0)
        compiled = kernel(_gradient, len(problem.axes), c.itemsize, c.vectors, c.is_lanewise)
        return Routine(compiled, {**arguments, **sums.arguments()})


class _Direct:
    def __init__(
        self, signature: Signature, axes: int, itemsize: int, vectors: int, is_lanewise: bool
    ) -> None:
        self.work = work = Work(signature, axes)
        self.element, self.width = FLOATS[itemsize], target().lanes(itemsize) * vectors
        self.is_lanewise, self.y = is_lanewise, work.local("y", self.element)
        self.cells, count, in_place = work.local("cells", I64), Variable(0), work.integer("in_place") > 0
        strides = [work.integer(f"image.{axis}") * work.integer(f"scale.{axis}") for axis in range(axes)]
        for cell in work.patch.tiles([1] * axes):
            in_image = sum(map(operator.mul, cell.cells, strides), work.group * work.inputs)
            self.cells[2 * count.get()], self.cells[2 * count.get() + 1] = (
                select(in_place, in_image, cell.x),
                cell.y,
            )
            count.add(1)
        self.count, strip = count.get(), work.local("x", self.element)
        self.x = select_pointer(in_place, work.arguments.pointer("image", self.element), strip)
        if not is_lanewise:
            with when(~in_place):
                work.move("move_x", strip, 0, work.inputs, work.inputs)

    def chunks(self) -> Iterator[tuple[Value, Value]]:
        for first, count in self.work.chunks():
            if self.is_lanewise:
                self.work.move("move_x", self.x, first, count, self.work.outputs)
            yield first, count

    def slabs(self, column: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        """(first input, inputs, where they start in x) for the panel at `column` of a chunk."""
        work, slab = self.work, self.work.integer("slab")
        for first in loop(0, work.inputs, slab):
            start = self.x + (column if self.is_lanewise else first * work.integer("x.channel"))
            yield first, minimum(work.inputs - first, slab), start

    def phases(self, inputs: Value, column: Value) -> Iterator[tuple[Pointer, Value, Pointer]]:
        """(terms, how many, where the phase starts in y)."""
        arguments = self.work.arguments
        for index in loop(arguments.integer("phase_count")):
            phase = arguments.pointer("phases", I64) + 3 * index
            yield (
                arguments.pointer("terms", I64) + 2 * phase[0],
                phase[1] * inputs,
                self.y + (phase[2] + column),
            )


def _forward(signature: Signature, axes: int, itemsize: int, vectors: int, is_lanewise: bool) -> None:
    direct = _Direct(signature, axes, itemsize, vectors, is_lanewise)
    work, width = direct.work, direct.width
    product, staging = work.arguments.pointer("product", I8), work.local("staging", direct.element)
    slabs = (work.inputs + work.integer("slab") - 1) // work.integer("slab")
    ahead = work.look_ahead(
        direct.count * work.panels(width) * slabs * work.integer("phase_count"), is_lanewise
    )
    for first, count in direct.chunks():
        for column in loop(0, count, width):
            for channel, inputs, x in direct.slabs(column):
                w = panel_of(work.arguments, staging, width, work.group, first + column, (channel, inputs))
                size = inputs * work.integer("input_size")
                following = w + size, size * itemsize * (1 - work.integer("is_live"))
                for terms, depth, y in direct.phases(inputs, column):
                    call(
                        product, direct.count, depth, channel, x, w, y, *following, ahead, direct.cells, terms
                    )
        work.move("move_y", direct.y, first, count, work.outputs)


def _gradient(signature: Signature, axes: int, itemsize: int, vectors: int, is_lanewise: bool) -> None:
    direct = _Direct(signature, axes, itemsize, vectors, is_lanewise)
    work, product = direct.work, direct.work.arguments.pointer("product", I8)
    ahead = work.look_ahead(
        work.panels(direct.width) * (work.integer("panel_size") // direct.width), is_lanewise, True
    )
    for first, count in direct.chunks():
        work.move("move_y", direct.y, first, count, work.outputs)
        for column in loop(0, count, direct.width):
            with panel_of_sums(work, direct.element, direct.width, first + column) as sums:
                for channel, inputs, x in direct.slabs(column):
                    dw = sums + channel * work.integer("input_size")
                    for terms, rows, dy in direct.phases(inputs, column):
                        call(
                            product,
                            rows,
                            direct.count,
                            work.done,
                            x,
                            dy,
                            dw,
                            dw,
                            0,
                            ahead,
                            terms,
                            direct.cells,
                        )
