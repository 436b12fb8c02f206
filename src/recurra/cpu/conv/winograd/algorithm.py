"""Winograd's method as the planner sees it: its variants, what each costs, and how it is recorded."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv import algorithm
from recurra.cpu.conv.algorithm import Cost, Setting, move_cycles, overlapped, patch_arguments, weight_cycles
from recurra.cpu.conv.direct.algorithm import Direct
from recurra.cpu.conv.geometry import Cells, PatchSize, Problem
from recurra.cpu.conv.moves import Image
from recurra.cpu.conv.patches import Blocking
from recurra.cpu.conv.sums import Sums
from recurra.cpu.conv.weights import Weights, packing_cycles
from recurra.cpu.conv.winograd import kernels, slabs
from recurra.cpu.conv.winograd.scheme import Products, Scheme, products_of
from recurra.cpu.conv.winograd.tiles import places_of
from recurra.cpu.matmul.product import indexed_product, strided_product
from recurra.cpu.matmul.tile import tile_rows
from recurra.descriptors.transforms import COMPLEX_SIZES
from recurra.jit import targets
from recurra.jit.compiler import kernel
from recurra.runtime.machine import cache_bytes
from recurra.runtime.memory import round_up
from recurra.runtime.recording import Recording, Routine

# A tile is done again directly if some output's window has less than 2^-this of the tile's energy.
# Gradients vary more from pixel to pixel than activations do, and only their norm matters.
# Integers' rounding errors are larger; ResNet-18's tiles stay above 2^-5.
_UNEVENNESS, _GRADIENT_UNEVENNESS, _INTEGER_UNEVENNESS = 10, 16, 7
BALANCE_ROW = 16  # each group's factors are padded to a multiple of this, the widest vector
_MOST_POSITIONS = 576  # their vectors wait on the stack
_MOST_PIECES = 4096
_STORE_CYCLES = 3  # for a vector of V, U or M, which misses the nearest cache
_WITH_ENERGIES, _JUDGING_CYCLES = 1.4, 50  # evenness: as a factor on reading x, and for each tile
_ROUNDING_CYCLES, _SCALE_CYCLES = 4.5, 12  # integers: for each vector, and for each row
_MAKING_NEAR, _MAKING_FAR = 0.25, 0.6  # cycles for each byte of a U that one core makes, and another reads
_RELUCTANCE = {7: 1.08, 64: 1.05}  # by points: these must win clearly, as they cost accuracy or memory
_MOST_HELD = 16 << 20  # bytes of V and M
# By real points along an axis: the factor on the rounding error. The most gives 2.5e-6 in float32.
_ERROR_GROWTH, _MOST_ERROR_GROWTH = {4: 1.3, 6: 2.2, 7: 3.1, 8: 4.5}, 11


def _sizes_along(cells: Cells, is_alone: bool) -> list[tuple[int, int]]:
    """The F(m, r) worth costing. A long kernel goes in even segments."""
    taps, sizes = cells.x.extra_rows + 1, [(1, 1)]
    for points in (4, 6, 8, *COMPLEX_SIZES) if is_alone else (4, 6, 7, COMPLEX_SIZES[0]):
        is_complex = points in COMPLEX_SIZES
        r = -(-taps // -(-taps // (points // 2 + 1 if is_complex else min(points - 1, 5))))
        if r > 3 if is_complex else 1 < r < points and taps <= 2 * r:
            sizes.append((points - r + 1, r))
    return sizes


def tile_sizes(axes: Sequence[Cells]) -> Iterator[tuple[tuple[int, int], ...]]:
    """Those that are accurate enough. If an image's two sides have the same taps, they get one transform."""
    is_alone = sum(cells.x.extra_rows > 0 for cells in axes) == 1
    is_square = len(axes) > 2 and axes[-1].x.extra_rows == axes[-2].x.extra_rows
    for sizes in itertools.product(*(_sizes_along(cells, is_alone) for cells in axes)):
        error = math.prod(_ERROR_GROWTH.get(m + r - 1, 1) for m, r in sizes)
        if max(sizes) > (1, 1) and error <= _MOST_ERROR_GROWTH and (not is_square or sizes[-1] == sizes[-2]):
            yield sizes


@functools.cache
def _transform_cycles(scheme: Scheme, name: str) -> float:
    """For one vector's box of "inputs", "weights" or "outputs"."""
    programs = scheme.programs(name)
    sides, operations = [program.inputs for program in programs], 0.0
    loads = math.prod(sides)
    for axis, program in enumerate(programs):
        operations += math.prod(sides) / sides[axis] * program.operations
        sides[axis] = len(program.outputs)
    spills = 1.4 if max(loads, math.prod(sides)) > 64 else 1
    return (operations / 4 + loads + _STORE_CYCLES * math.prod(sides)) * spills


class Winograd(NamedTuple):
    scheme: Scheme
    is_adjoint: bool = False

    @property
    def tile(self) -> tuple[int, ...]:
        return self.scheme.tile

    def __str__(self) -> str:
        return str(self.scheme)

    def products(self, problem: Problem) -> Products:
        return products_of(self.scheme, problem.channels, problem.axes)

    def objection(self, problem: Problem) -> str | None:
        scheme, products = self.scheme, self.products(problem)
        if problem.channels.is_lanewise:
            return "the layer is depthwise"
        if not all(cells.common_reads for cells in problem.axes):
            return "its phases share no input, so evenness cannot be judged"
        if scheme.positions > _MOST_POSITIONS or products.piece_count > _MOST_PIECES:
            return "its tiles would be too large"
        is_plain = products.piece_count == products.phases == 1
        if scheme.dot.is_integer and (not is_plain or {7, 8} & {*scheme.window} or scheme.positions > 96):
            return "integers would be too coarse for it"
        return None

    def chunk(self, problem: Problem) -> int:
        return self.products(problem).chunk

    def patch_tiles(self, problem: Problem, setting: Setting) -> Sequence[int]:
        rows = tile_rows(targets.current(), self.scheme.vectors)
        p = self.products(problem)
        tile_bytes = self.scheme.positions * (p.slabs * p.v_row + p.chunk) * p.channels.itemsize
        # Larger weights come from further away for each patch, so they repay a larger one.
        most = max(2 * setting.cache, min(p.u_bytes / p.channels.groups / 2, _MOST_HELD))
        return [n * rows for n in (16, 8, 4, 2) if n == 2 or n * rows * tile_bytes <= most]

    def _input_cycles(self, problem: Problem, patch: PatchSize, tiles: int) -> float:
        """From x to V."""
        c, scheme, p = problem.channels, self.scheme, self.products(problem)
        reading = move_cycles(p.footprints, patch, p.inputs_read, c.lanes, (problem.x_is_planar, False))
        each = c.input_vectors * p.piece_count * _transform_cycles(scheme, "inputs")
        each += 2 * math.prod(scheme.window) + _JUDGING_CYCLES
        if scheme.dot.is_integer:
            each += scheme.positions * (_ROUNDING_CYCLES * c.input_vectors + _SCALE_CYCLES * p.slabs)
        return _WITH_ENERGIES * reading * c.inputs / p.inputs_read + tiles * each

    def _product_cycles(self, problem: Problem, tiles: int) -> float:
        """For one position and one vector of outputs."""
        c, dot, p = problem.channels, self.scheme.dot, self.products(problem)
        steps = p.depth + 2.0 * p.slabs  # each slab's sums are stored
        if dot.is_integer:  # and scaled; without VNNI, a step is two instructions
            steps = 1.1 * dot.steps(p.depth) * (1 + dot.spare_registers(targets.current()) / 2) + 8 * p.slabs
        # Few rows wait for their multiplications, and narrow panels for their loads.
        rows = max(tiles, algorithm.BUSY_SUMS / c.vectors) * (1.25 if c.vectors == 1 else 1)
        each = max(steps / algorithm.FMAS_PER_CYCLE, _STORE_CYCLES + 1)
        return rows * each + algorithm.CALL_CYCLES * p.slabs / c.vectors

    def cost(self, problem: Problem, patch: PatchSize, patches: int, setting: Setting) -> Cost:
        c, scheme, p = problem.channels, self.scheme, self.products(problem)
        tiles = math.prod(map(math.prod, patch)) // math.prod(self.tile)
        vectors = c.panels * c.vectors * p.phases
        products = vectors * scheme.positions * self._product_cycles(problem, tiles)
        size, once = p.u_bytes / c.groups, packing_cycles(c) * (setting.is_live or setting.is_gradient)
        held = scheme.positions * tiles * (p.slabs * p.v_row + p.chunk) * c.itemsize
        if scheme.on_the_fly:
            products += vectors * p.depth * _transform_cycles(scheme, "weights")
            size, held = c.packed_bytes / c.groups, held + p.u_slab * c.itemsize
            once *= 1 if setting.is_gradient else patches
        elif setting.is_live or (setting.saves_memory and not scheme.dot.is_integer):
            once += p.u_bytes * (_MAKING_NEAR if p.u_bytes < 2 * setting.cache else _MAKING_FAR)
        reading = weight_cycles(size, patches, room=setting.cache - held)
        # What V and M hold beyond the cache is written once, and read for each chunk and phase.
        spilled = max(0.0, held - 0.8 * setting.cache) * (1 + p.chunks * p.phases / 2)
        y, planar = [cells.y for cells in problem.axes], (problem.y_is_planar, False)
        outputs = overlapped(products, reading) + spilled / algorithm.SHARED_RATE
        outputs += vectors * tiles * _transform_cycles(scheme, "outputs")
        outputs += move_cycles(y, patch, p.chunk, c.lanes, planar) * p.chunks
        reluctance = _RELUCTANCE.get(max(scheme.window), 1)
        return Cost(self._input_cycles(problem, patch, tiles), outputs * reluctance, once)

    def forward(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, y: Image, weights: Weights
    ) -> Routine:
        c, scheme, products = problem.channels, self.scheme, self.products(problem)
        places = places_of(products, problem.kernel, blocking.patch)
        arguments = patch_arguments(recording, problem, blocking, places, x, y)
        if scheme.on_the_fly:
            arguments["transform"] = slabs.transformer(recording, products, problem, weights)
            is_far = places.sizes["v"] > 2 * cache_bytes()
            arguments |= {**weights.arguments(c), "fetches_v": int(is_far or bool(weights.pack))}
        elif weights.slabs:
            arguments["slabs.address"] = weights.slabs
        else:
            arguments["slabs.address"] = u = recording.scratch(products.u_bytes)
            slabs.transform_all(recording, products, problem, weights, u)
        alone = Blocking(tuple([(side, 1) for side in self.tile]), (), 1, 1, 0)
        arguments["redo"] = Direct((1,) * len(self.tile)).routine(
            recording, problem, alone, x, y, weights, is_rare=True
        )
        unevenness = _GRADIENT_UNEVENNESS if self.is_adjoint else _UNEVENNESS
        arguments["unevenness"] = _INTEGER_UNEVENNESS if scheme.dot.is_integer else unevenness
        arguments["product"] = kernel(strided_product, scheme.dot, c.vectors, products.v_row).address
        arguments |= {"balance": weights.balance, "balance_row": round_up(c.inputs, BALANCE_ROW)}
        return Routine(kernel(kernels.forward, scheme), arguments)

    def gradient(
        self, recording: Recording, problem: Problem, blocking: Blocking, x: Image, dy: Image, sums: Sums
    ) -> Routine:
        c, products = problem.channels, self.products(problem)
        tiles = math.prod(map(math.prod, blocking.patch)) // math.prod(self.tile)
        tables = {
            "rows": recording.constant(np.arange(products.slab, dtype=np.int64)[:, None] * (1, c.width)),
            "steps": recording.constant(
                np.arange(tiles, dtype=np.int64)[:, None] * (products.v_row, c.width)
            ),
            "product": kernel(indexed_product, c.dot, c.vectors, False).address,
        }
        places = places_of(products, problem.kernel, blocking.patch)
        arguments = patch_arguments(recording, problem, blocking, places, x, dy)
        return Routine(kernel(kernels.gradient, self.scheme), {**arguments, **sums.arguments(), **tables})
