"""Finding the tiles that must be done again directly.

Winograd mixes a tile's pixels, so the rounding error of a huge one would reach every output. A tile is
*even* if it is finite, and no output's window holds far less energy than the whole tile does.
"""

import math

from recurra.cpu.conv.patches import Patch, Tile
from recurra.cpu.conv.winograd.tiles import Tiles
from recurra.jit.control import Variable, loop, when
from recurra.jit.values import Pointer, Value, constant, minimum


def _window_energies(tiles: Tiles) -> Pointer:
    """For each pixel, the energy of the window that starts there: a sum along each axis in turn."""
    source, windows, lanes = tiles.energies, tiles.local("windows"), tiles.lanes
    for axis in range(1, tiles.axes):
        offsets, count = tiles.table(f"window.{axis}"), tiles.work.integer(f"window_size.{axis}")
        for first in loop(0, tiles.work.integer("x.pixels") - offsets[count - 1], lanes):
            total = Variable(constant(0, tiles.element, lanes))
            for index in loop(count):
                total.add((source + first + offsets[index]).load(lanes))
            windows[first] = total.get()
        source = windows
    return windows


def _least_window(tiles: Tiles, tile: Tile, windows: Pointer) -> Value:
    """Among the tile's cells that are inside the image."""
    least, steps = Variable(constant(math.inf, tiles.element)), tiles.steps("x")
    ends = []
    for axis, (cell, side) in enumerate(zip(tile.cells, tiles.scheme.tile, strict=True)):
        period = tiles.work.integer(f"period.{axis}")
        ends.append(minimum(tiles.work.integer(f"cells.{axis}") - cell, period * side))

    def search(start: Pointer, axis: int) -> None:
        if axis == tiles.axes:
            least.set(minimum(least.get(), start[0]))
        elif tiles.scheme.tile[axis] == 1:
            search(start, axis + 1)
        else:
            pixel = Variable(0)
            for _ in loop(0, ends[axis], tiles.work.integer(f"period.{axis}")):
                search(start + pixel.get(), axis + 1)
                pixel.add(steps[axis])

    search(windows + tile.x, 0)
    return least.get()


def redo_uneven(tiles: Tiles) -> None:
    """Hand each uneven tile to the routine "redo". An even one's windows hold 2^-"unevenness" or more."""
    work, windows = tiles.work, _window_energies(tiles)
    factor = (constant(1, work.thread.element) << work.integer("unevenness")).signed_to(tiles.element)
    alone = Patch(work.arguments, None, tiles.axes)
    for _, tile in tiles.each():
        energy = tiles.energy(tile)
        with when(~((energy < math.inf) & (_least_window(tiles, tile, windows) * factor >= energy))):
            for axis, (cell, side) in enumerate(zip(tile.cells, tiles.scheme.tile, strict=True)):
                alone.set(axis, cell, side, 1)
            work.hand_over("redo", alone)
