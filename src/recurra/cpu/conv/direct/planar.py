"""Direct convolution with vectors along pixels, for thin layers and for images that lie that way.

    y[output, pixel] = the sum over terms of  w[output, term] * x[pixel + term]

Both strips are planes of one shape, so a panel is any run of pixels. Those between rows are thrown away.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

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
from recurra.cpu.conv.direct.algorithm import (
    inputs_in_a_slab,
    packed_once,
    term_tables,
    terms_in_a_cell,
)
from recurra.cpu.conv.geometry import PatchSize, Problem, Strip
from recurra.cpu.conv.moves import Image
from recurra.cpu.conv.patches import Blocking, Work
from recurra.cpu.conv.weights import Weights, packing_cycles, panel_of
from recurra.cpu.matmul.product import indexed_product, indexed_rows
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import call, loop
from recurra.jit.values import FLOATS, I8, I64, integer, minimum, target
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording, Routine


@functools.lru_cache(1024)
def _places(problem: Problem, patch: PatchSize) -> Places:
    c, slab = problem.channels, inputs_in_a_slab(problem.channels)
    x = Strip.of([cells.x for cells in problem.axes], patch, c, c.inputs, True)
    y, plane = x._replace(footprints=tuple(cells.y for cells in problem.axes)), x.channel_size
    rows = np.arange(c.width, dtype=np.int64)[:, None] * (1, plane)
    terms = term_tables(c, problem.axes, problem.kernel, x, x)[1][:, ::-1].copy()
    sizes = {"x": x.size * c.itemsize, "y": min(c.outputs, c.width) * plane * c.itemsize}
    arguments = x.steps("x", 1) | {"rows": address(rows), "terms": address(terms)}
    arguments |= {"chunk": c.width, "slab": slab, "plane": plane, "terms_per_input": len(terms) // slab}
    return Places(x, y, sizes, arguments, [rows, terms])


@dataclass(frozen=True)
class Planar:
    tile: tuple[int, ...]

    def __str__(self) -> str:
        return "direct, along pixels"

    def objection(self, problem: Problem) -> str | None:
        if problem.channels.is_lanewise:
            return "the layer is depthwise"
        return "it has a stride" if any(a.x.scale * a.phases > 1 for a in problem.axes) else None

    def chunk(self, problem: Problem) -> int:
        return problem.channels.width

    def patch_tiles(self, problem: Problem, setting: Setting) -> Sequence[int]:
        c, panel = problem.channels, problem.channels.lanes * targets.current().panel_vectors
        cell_bytes = (c.inputs + min(c.outputs, c.width)) * c.itemsize
        return [
            min(max(setting.cache // share // cell_bytes // panel, 1), 64) * panel for share in (3, 8, 24)
        ]

    def cost(self, problem: Problem, patch: PatchSize, patches: int, setting: Setting) -> Cost:
        c, vectors, terms = problem.channels, targets.current().panel_vectors, terms_in_a_cell(problem)
        x, y = ([getattr(cells, side) for cells in problem.axes] for side in "xy")
        strip = Strip.of(x, patch, c, 1, True)
        pixels = 1 + sum(
            [strip.pixel(a, steps - 1, lattices - 1) for a, (steps, lattices) in enumerate(patch)]
        )
        rows = min(c.outputs, c.width)
        tiles = -(-rows // indexed_rows(targets.current(), vectors))
        # Most of its vectors straddle two cache lines, and so count as two loads.
        step = max(rows * vectors, rows + tiles * (2 * vectors + 2)) / algorithm.FMAS_PER_CYCLE
        slabs = -(-c.inputs // inputs_in_a_slab(c))
        products = -(-pixels // (vectors * c.lanes)) * (
            step * (terms + 3 * slabs) + slabs * (algorithm.CALL_CYCLES + algorithm.TILE_CYCLES * tiles)
        )
        weights = weight_cycles(c.panels * terms * c.width * c.itemsize, patches, setting.cache / 2)
        writing = move_cycles(y, patch, rows, c.lanes, (problem.y_is_planar, True))
        reading = move_cycles(x, patch, c.inputs, c.lanes, (problem.x_is_planar, True))
        outputs = overlapped(1.05 * products * c.outputs / rows, weights) + writing * c.outputs / rows
        return Cost(reading, outputs, packing_cycles(c) * setting.is_live)

    def forward(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, weights: Weights
    ) -> Routine:
        c, weights = problem.channels, packed_once(recording, problem.channels, blocking, weights)
        places, staging = (
            _places(problem.of_any_size, blocking.patch),
            weights.staging_bytes(c, inputs_in_a_slab(c)),
        )
        arguments = patch_arguments(recording, problem, blocking, places, x, y, staging=staging)
        arguments["product"] = kernel(indexed_product, c.dot, targets.current().panel_vectors, False).address
        compiled = kernel(_planar, len(problem.axes), c.itemsize, c.vectors)
        return Routine(compiled, {**arguments, **weights.arguments(c)})


def _planar(signature: Signature, axes: int, itemsize: int, vectors: int) -> None:
    work, element, lanes = Work(signature, axes), FLOATS[itemsize], target().lanes(itemsize)
    x, y, staging = (work.local(name, element) for name in ("x", "y", "staging"))
    product, slab = work.arguments.pointer("product", I8), work.integer("slab")
    tables = work.arguments.pointer("rows", I64), work.arguments.pointer("terms", I64)
    pixels = integer(1)
    for axis in range(axes):
        _, steps, lattices = work.patch.along(axis)
        pixels += (steps - 1) * work.integer(f"x.step.{axis}") + (lattices - 1) * work.integer(
            f"x.lattice.{axis}"
        )
    work.move("move_x", x, 0, work.inputs, work.inputs)
    panel = lanes * target().panel_vectors
    products = (work.inputs + slab - 1) // slab * ((pixels + (panel - 1)) // panel)
    ahead = work.look_ahead(products * (work.end - work.first))
    for first, count in work.chunks():
        for channel in loop(0, work.inputs, slab):
            inputs = minimum(work.inputs - channel, slab)
            w = panel_of(work.arguments, staging, lanes * vectors, work.group, first, (channel, inputs))
            depth, planes = inputs * work.integer("terms_per_input"), x + channel * work.integer("plane")
            for pixel in loop(0, pixels, panel):
                call(product, count, depth, channel, w, planes + pixel, y + pixel, w, 0, ahead, *tables)
        work.move("move_y", y, first, count, work.outputs)
