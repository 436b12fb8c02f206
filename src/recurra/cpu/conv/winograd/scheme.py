"""Which transforms a convolution uses, and how that lays out its products.

    V[position] = B^T x      for each tile and each piece of each input channel
    U[position] = G w        for each piece of each input channel, and each phase of each output channel
    M[position] = V U        one matrix product for each position of a transformed tile
    y = A^T M

A *piece* is as many of a kernel's taps as the transform takes, a step apart. So a stride's phases,
a long kernel's segments, and the taps along an axis that is not transformed all become more depth.
A *slab* is the part of the depth that one product covers.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv.direct.algorithm import CHUNK
from recurra.cpu.conv.geometry import Cells, Channels, Footprint, even_size
from recurra.cpu.matmul.panels import header_rows, panel_bytes
from recurra.descriptors.linear import Program
from recurra.descriptors.transforms import transforms
from recurra.jit.dots import Dot
from recurra.runtime.memory import LINE, Array, padded_stride, round_up

_LONGEST_SUM = 128  # more would lose accuracy, in floats where large terms cancel
_LONGEST_INT8_SUM = 256
_FLY_BYTES = 8 << 10  # of one position's weights, when they are transformed just before use


class Scheme(NamedTuple):
    """All that Winograd's kernels are compiled for."""

    sizes: tuple[tuple[int, int], ...]  # F(m, r) along each axis
    dot: Dot
    vectors: int  # in a panel
    on_the_fly: bool = False  # weights are transformed just before use, so that fewer bytes come from afar

    def programs(self, name: str) -> list[Program]:
        return [getattr(transforms(*size), name) for size in self.sizes]

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple([m for m, _ in self.sizes])

    @property
    def window(self) -> tuple[int, ...]:
        """The inputs of one piece of a tile."""
        return tuple([m + r - 1 for m, r in self.sizes])

    @property
    def position_sides(self) -> list[int]:
        return [len(program.outputs) for program in self.programs("inputs")]

    @property
    def positions(self) -> int:
        return math.prod(self.position_sides)

    @property
    def longest_sum(self) -> int:
        return _LONGEST_INT8_SUM if self.dot.right == "int8" else _LONGEST_SUM

    @property
    def float_stride(self) -> int:
        """Between the positions of a tile that waits to be rounded to integers."""
        return self.longest_sum + LINE // self.dot.sum_size

    def __str__(self) -> str:
        names = [f"F({m},{r})" for m, r in self.sizes if m > 1]
        name = "x".join(names[:1] if len(set(names)) == 1 else names)
        numbers = f" in {self.dot.right}" * self.dot.is_integer
        return f"Winograd {name}{numbers}{', on the fly' * self.on_the_fly}"


@dataclass(frozen=True, eq=False)
class Products:
    """The shapes of V, U and M. Along the depth go a vector of channels for each piece, then the next."""

    scheme: Scheme
    channels: Channels
    axes: tuple[Cells, ...]
    pieces: tuple[tuple[tuple[int, int], ...], ...]  # along each axis, the (row, point) where each starts
    piece_count: int
    depth: int
    slab: int
    slabs: int
    chunk: int  # outputs
    chunks: int

    @functools.cached_property
    def footprints(self) -> list[Footprint]:
        """Of x. A last piece may reach past the kernel."""
        return [
            cells.x._replace(extra_rows=max(row for row, _ in starts) + r - 1)
            for cells, starts, (_, r) in zip(self.axes, self.pieces, self.scheme.sizes, strict=True)
        ]

    @property
    def phases(self) -> int:
        return math.prod([cells.phases for cells in self.axes])

    @property
    def inputs_read(self) -> int:
        """The channels that x's strip holds at once."""
        most = self.slab if self.scheme.dot.is_integer else CHUNK
        return self.channels.lanes * min(self.channels.input_vectors, most // self.channels.lanes)

    @property
    def v_row(self) -> int:
        """Integers have a line more, for their scale."""
        dot, c = self.scheme.dot, self.channels
        return (
            c.odd_lines(dot.steps(self.slab) + LINE // c.itemsize)
            if dot.is_integer
            else padded_stride(self.slab, c.itemsize)
        )

    @property
    def u_panel(self) -> int:
        """The elements of one position's panel. Only integers have a header."""
        dot, width = self.scheme.dot, self.channels.width
        size = panel_bytes(dot, width, self.slab) // dot.sum_size
        return size if dot.is_integer else size - header_rows(dot) * width

    @property
    def u_position(self) -> int:
        return self.chunk // self.channels.width * self.u_panel + LINE // self.channels.itemsize

    @property
    def u_slab(self) -> int:
        """U lies as [group][chunk][phase][slab][position][panel]."""
        return self.u_position * self.scheme.positions

    @functools.cached_property
    def u_bytes(self) -> int:
        c = self.channels
        return c.groups * self.chunks * self.phases * self.slabs * self.u_slab * c.itemsize

    @functools.lru_cache(4096)  # noqa: B019  # so are the instances
    def taps(self, kernel_sides: tuple[int, ...]) -> Array:
        """[phase][piece][place in the piece]: the number of the kernel's tap there, or -1."""
        found: Array = np.zeros((1, 1, 1), np.int64)
        for cells, starts, (_, r), side in zip(
            self.axes, self.pieces, self.scheme.sizes, kernel_sides, strict=True
        ):
            own, numbers = np.full((cells.phases, len(starts), r), -1), dict(zip(starts, itertools.count()))
            for phase, reads in enumerate(cells.reads):
                for row, point, tap in reads:
                    own[phase, numbers[row - row % r, point], row % r] = tap
            outer, inner = found[:, None, :, None, :, None], own[None, :, None, :, None, :]
            found = np.where((outer < 0) | (inner < 0), -1, outer * side + inner).reshape(
                np.multiply(found.shape, own.shape)
            )
        return found


@functools.lru_cache(4096)
def products_of(scheme: Scheme, c: Channels, axes: tuple[Cells, ...]) -> Products:
    pieces = tuple(
        tuple(sorted({(row - row % r, point) for reads in cells.reads for row, point, _ in reads}))
        for cells, (_, r) in zip(axes, scheme.sizes, strict=True)
    )
    count = math.prod(map(len, pieces))
    depth = c.inputs if count == 1 else count * c.input_vectors * c.lanes
    most = max(c.lanes, _FLY_BYTES // (c.width * c.itemsize)) if scheme.on_the_fly else scheme.longest_sum
    slab = c.lanes * even_size(count * c.input_vectors, min(most, scheme.longest_sum) // c.lanes)
    panels = 1 if scheme.on_the_fly else even_size(c.panels, round_up(CHUNK, c.width) // c.width)
    return Products(
        scheme,
        c,
        axes,
        pieces,
        count,
        depth,
        slab,
        -(-depth // slab),
        panels * c.width,
        -(-c.panels // panels),
    )
