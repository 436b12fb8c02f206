"""Direct convolution as the planner sees it: its tables, what it costs, and how it is recorded."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurra.cpu.conv import algorithm
from recurra.cpu.conv.algorithm import (
    Cost,
    Places,
    Setting,
    move_cycles,
    overlapped,
    patch_arguments,
    weight_cycles,
)
from recurra.cpu.conv.direct import kernels
from recurra.cpu.conv.geometry import Cells, Channels, PatchSize, Problem, Strip, even_size
from recurra.cpu.conv.moves import Image
from recurra.cpu.conv.patches import Blocking
from recurra.cpu.conv.sums import Sums
from recurra.cpu.conv.weights import Weights, move_all, packing_cycles
from recurra.cpu.fused import VALUE
from recurra.cpu.matmul.panels import DEPTH_BLOCK
from recurra.cpu.matmul.product import indexed_product, indexed_rows
from recurra.jit import targets
from recurra.jit.compiler import kernel
from recurra.runtime.memory import Array, address
from recurra.runtime.recording import Recording, Routine

CHUNK = 64  # outputs that a strip holds, so that an image gets whole cache lines
_LANEWISE_CHUNK = 256  # with so little arithmetic, long runs of memory matter more
_PAIR_BYTES = 16
_LISTING_CYCLES = 6  # for each cell


def inputs_in_a_slab(c: Channels) -> int:
    """The input channels of one product."""
    most = max(1, DEPTH_BLOCK // c.taps)
    return min(c.inputs, most - most % c.lanes or most)


def term_tables(
    c: Channels, axes: tuple[Cells, ...], kernel_sides: tuple[int, ...], x: Strip, y: Strip
) -> tuple[Array, Array]:
    """The table of phases, and the table of terms.

    A phase is its first term, its terms for each channel, its offset in y's strip, and its number along
    each axis. A term is its offsets in x and in a panel. A channel's taps come together, so that where
    they cancel, no large partial sum is rounded.
    """
    phases, tables, first = [], [], 0
    channels = np.arange(inputs_in_a_slab(c))[:, None, None] * (x.channel_size, c.taps * c.width)
    for phase in itertools.product(*(range(cells.phases) for cells in axes)):
        pixels: Array = np.zeros(1, np.int64)
        taps, home = pixels, 0
        for axis, (cells, side) in enumerate(zip(axes, kernel_sides, strict=True)):
            rows, points, own = np.array(cells.reads[phase[axis]], np.int64).reshape(-1, 3).T
            pixels, taps = np.add.outer(pixels, x.pixel(axis, rows, points)), np.add.outer(taps * side, own)
            home += y.pixel(axis, 0, phase[axis])
        tables.append(channels + np.stack([pixels.ravel() * x.pixel_size, taps.ravel() * c.width], 1))
        phases.append((first, pixels.size, home * y.pixel_size, *phase))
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


@dataclass(frozen=True)
class Direct:
    """Vectors run along the outputs."""

    tile: tuple[int, ...]

    def __str__(self) -> str:
        return "direct"

    def objection(self, problem: Problem) -> str | None:
        return None

    def chunk(self, problem: Problem) -> int:
        c = problem.channels
        most = _LANEWISE_CHUNK if c.is_lanewise and not problem.x_is_planar else CHUNK
        return c.width * even_size(c.panels, -(-most // c.width))

    def _held_inputs(self, problem: Problem) -> int:
        return self.chunk(problem) if problem.channels.is_lanewise else problem.channels.inputs

    def patch_tiles(self, problem: Problem, setting: Setting) -> Sequence[int]:
        c, rows = problem.channels, indexed_rows(targets.current(), problem.channels.vectors)
        inputs = self._held_inputs(problem) * problem.points_in_a_cell
        cell_bytes = (inputs + self.chunk(problem) * problem.phases) * c.itemsize
        return [min(max(setting.cache // share // cell_bytes // rows, 2), 256) * rows for share in (3, 8, 24)]

    def cost(self, problem: Problem, patch: PatchSize, patches: int, setting: Setting) -> Cost:
        c, cells, terms = problem.channels, math.prod(map(math.prod, patch)), terms_in_a_cell(problem)
        x, y = ([getattr(cells, side) for cells in problem.axes] for side in "xy")
        planar = problem.x_is_planar, problem.x_is_planar and not c.is_lanewise
        reading = move_cycles(x, patch, self._held_inputs(problem), c.lanes, planar)
        chunks = c.outputs / self.chunk(problem)
        writing = move_cycles(y, patch, self.chunk(problem), c.lanes, (problem.y_is_planar, False)) * chunks
        if self._fills_vectors(problem) and not setting.is_gradient:
            writing *= 0.3  # it happens beside the products
        slabs = -(-c.inputs // inputs_in_a_slab(c)) * problem.phases
        rows, depth = (terms, cells) if setting.is_gradient else (cells, terms + 3 * slabs)
        tiles = -(-rows // indexed_rows(targets.current(), c.vectors))
        # A step is bound by its multiplications, by its loads, or by a multiplication's latency.
        step = (
            max(rows * c.vectors, rows + tiles * (c.vectors + 3), algorithm.BUSY_SUMS * tiles)
            / algorithm.FMAS_PER_CYCLE
        )
        products = c.panels * (
            step * (depth + 3) + slabs * (algorithm.CALL_CYCLES + algorithm.TILE_CYCLES * tiles)
        )
        weights = weight_cycles(c.panels * terms * c.width * c.itemsize, patches, setting.cache / 2)
        outputs = overlapped(products, weights) + writing
        once = packing_cycles(c) * (setting.is_live or setting.is_gradient)
        if c.is_lanewise:
            return Cost(_LISTING_CYCLES * cells, reading * chunks + outputs, once)
        return Cost(_LISTING_CYCLES * cells + reading, outputs, once)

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

    def _fills_vectors(self, problem: Problem) -> bool:
        c = problem.channels
        return problem.is_uncropped and not problem.y_is_planar and c.outputs % c.width == 0

    def _arguments(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, staging: int
    ) -> dict[str, Any]:
        c, places = problem.channels, self._places(problem.of_any_size, blocking.patch)
        arguments = patch_arguments(recording, problem, blocking, places, x, y, staging=staging)
        is_plain = x.form.expression == VALUE.node and x.form.arrays[0][0] == c.dtype
        is_strip = is_plain and problem.is_pointwise and not (problem.x_is_planar or c.is_lanewise)
        arguments["reads_image"] = int(is_strip)
        for name, image in (("x", x), ("y", y)):
            arguments[f"{name}.image"] = image.arguments["array.0"]
            for axis, cells in enumerate(problem.axes):
                arguments[f"{name}.stride.{axis}"] = image.arguments[f"stride.0.{axis}"]
                arguments[f"{name}.scale.{axis}"] = getattr(cells, name).scale
        return arguments

    def routine(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image,
        weights: Weights, is_rare: bool = False,
    ) -> Routine:  # fmt: skip
        """One that `is_rare` makes do with kernels that other layers share."""
        c, form = problem.channels, y.form
        staging = weights.staging_bytes(c, inputs_in_a_slab(c))
        arguments = self._arguments(recording, problem, blocking, x, y, staging)
        is_simple = form.arrays[0][0] == c.dtype and form.is_short and None not in form.like_image
        writes_image = is_simple and self._fills_vectors(problem) and not is_rare
        if writes_image:
            product = kernel(
                kernels.finishing_product, c.dot, c.vectors, c.is_lanewise, form._replace(axes=0)
            )
            arguments["product"] = Routine(product, y.arguments)
        else:
            arguments["product"] = kernel(indexed_product, c.dot, c.vectors, c.is_lanewise).address
        kind = kernels.Kind(len(problem.axes), c.itemsize, c.vectors, c.is_lanewise, writes_image)
        return Routine(kernel(kernels.forward, kind), {**arguments, **weights.arguments(c)})

    def forward(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, weights: Weights
    ) -> Routine:
        weights = packed_once(recording, problem.channels, blocking, weights)
        return self.routine(recording, problem, blocking, x, y, weights)

    def gradient(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, dy: Image, sums: Sums
    ) -> Routine:
        c, arguments = problem.channels, self._arguments(recording, problem, blocking, x, dy, 0)
        arguments["product"] = kernel(indexed_product, c.dot, c.vectors, c.is_lanewise).address
        kind = kernels.Kind(len(problem.axes), c.itemsize, c.vectors, c.is_lanewise)
        return Routine(kernel(kernels.gradient, kind), {**arguments, **sums.arguments()})
