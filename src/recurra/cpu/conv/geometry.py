"""Every convolution in one form, whatever its stride, dilation and direction.

Along an axis, outputs come in *cells*. A cell has one output or, if the convolution is transposed, one
for each *phase* of the stride. Each phase reads inputs at fixed offsets from its cell's first. A dilation
of d splits the cells into d *lattices*, each of which is a convolution without dilation. So cell number
`step * period + lattice` is the one at that step of that lattice. The batch is an axis too.

A *patch* is a box of cells, and a *strip* a copy of the inputs or outputs of a patch, which stays in cache.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recurra.cpu.matmul.panels import Panels
from recurra.descriptors.conv import Axis, ConvDescriptor
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.jit.storage import ITEMSIZES
from recurra.jit.targets import Target
from recurra.runtime.memory import LINE, round_up

type PatchSize = tuple[tuple[int, int], ...]  # (steps, lattices) for each axis

_WIDEST_GAP = 8  # stride up to which a strip takes the skipped points too


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts, none over `most`, that make up `total`."""
    return -(-total // -(-total // most))


class Footprint(NamedTuple):
    """The points that a patch covers along an axis of x or y: `origin + scale * its first cell` is the first.

    They come in a row for each of its steps, and `extra_rows` more. Rows start `step` apart. Each has a
    point for each of the patch's lattices, and `extra_points` more.
    """

    origin: int
    scale: int
    step: int
    extra_rows: int
    extra_points: int


@dataclass(frozen=True, eq=False)
class Cells:
    """One axis of a convolution. `reads[phase]` lists (row, point, tap), counted from the cell's own."""

    period: int
    x: Footprint
    y: Footprint
    reads: tuple[tuple[tuple[int, int, int], ...], ...]

    @property
    def phases(self) -> int:
        return len(self.reads)

    @functools.cached_property
    def common_reads(self) -> list[tuple[int, int]]:
        """The (row, point) that every phase reads."""
        return sorted(set.intersection(*({read[:2] for read in reads} for reads in self.reads)))

    def count(self, outputs: int) -> int:
        return -((self.y.origin - outputs) // self.phases)


@functools.lru_cache(1024)
def cells_of(axis: Axis, transposed: bool, taps: range, with_gaps: bool = False) -> Cells:
    """Only `taps` are read. `with_gaps`, a strip also has the points that the stride skips."""
    stride, period = axis.stride, axis.dilation if axis.stride == 1 else 1
    offsets: list[list[tuple[int, int]]] = [[] for _ in range(stride if transposed else 1)]
    skipped = axis.before // stride if transposed else 0  # cells that are cropped whole
    for tap in taps:
        back, phase = divmod(tap * axis.dilation, stride)
        if transposed:
            offsets[phase].append((skipped - back, tap))
        else:
            offsets[0].append((tap * axis.dilation - axis.before, tap))
    origin = min(offset for phase in offsets for offset, _ in phase)
    scale = 1 if transposed else stride
    reads = tuple(
        tuple((*divmod(offset - origin, period * scale), tap) for offset, tap in phase) for phase in offsets
    )
    rows, points = (max(read[part] for phase in reads for read in phase) for part in (0, 1))
    phases, y_origin = len(reads), skipped * stride - axis.before if transposed else 0
    x = Footprint(origin, scale, period * scale, rows, scale - 1 if with_gaps else points)
    return Cells(period, x, Footprint(y_origin, phases, period * phases, 0, phases - 1), reads)


def _taps_that_matter(axis: Axis, transposed: bool, x_size: int, y_size: int) -> range:
    """On a tiny image, the others meet only padding."""
    strided, spread = (x_size, y_size) if transposed else (y_size, x_size)
    first = max(0, -(((strided - 1) * axis.stride - axis.before) // axis.dilation))
    return range(first, min(axis.taps, -(-(spread + axis.before) // axis.dilation))) or range(1)


class Channels(NamedTuple):
    """How the channels fall into vectors and panels. A depthwise layer is one group, multiplied by lane."""

    inputs: int
    outputs: int
    groups: int
    taps: int
    is_lanewise: bool
    dtype: str  # of the sums
    lanes: int
    vectors: int  # in a panel

    @staticmethod
    def of(d: ConvDescriptor) -> "Channels":
        return Channels._on(d, targets.current())

    @staticmethod
    @functools.lru_cache(1024)
    def _on(d: ConvDescriptor, target: Target) -> "Channels":
        taps = math.prod(d.kernel)
        lanes = target.lanes(ITEMSIZES[d.sum_type])
        if d.inputs == d.outputs == 1 < d.groups:
            return Channels(1, d.groups, 1, taps, True, d.sum_type, lanes, 1)
        vectors = Panels.of(1, d.outputs, d.sum_type, target).vectors
        return Channels(d.inputs, d.outputs, d.groups, taps, False, d.sum_type, lanes, vectors)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def dot(self) -> Dot:
        return Dot(self.dtype, self.dtype)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panels(self) -> int:
        return -(-self.outputs // self.width)

    @property
    def input_vectors(self) -> int:
        return -(-self.inputs // self.lanes)

    @property
    def panel_size(self) -> int:
        """Packed weights lie as [group][panel][input][tap][output in the panel]."""
        return self.inputs * self.taps * self.width

    @property
    def packed_bytes(self) -> int:
        return self.groups * self.panels * self.panel_size * self.itemsize

    def odd_lines(self, elements: int) -> int:
        """A stride of at least `elements`, at which neighbours fall into different cache sets."""
        return (-(-elements * self.itemsize // LINE) | 1) * LINE // self.itemsize


class Problem(NamedTuple):
    """A convolution on arrays of one shape. Its first axis is the batch."""

    channels: Channels
    axes: tuple[Cells, ...]
    counts: tuple[int, ...]  # of cells
    kernel: tuple[int, ...]
    x_is_planar: bool  # its last side has unit stride, rather than its channels
    y_is_planar: bool
    is_pointwise: bool  # each cell reads one pixel, which is never padding
    is_uncropped: bool  # every phase of every cell is an output

    @staticmethod
    def of(
        d: ConvDescriptor, x_shape: Sequence[int], planar: tuple[bool, bool], skips_idle_taps: bool = False
    ) -> "Problem":
        axes, counts = [cells_of(Axis(), False, range(1))], [x_shape[0]]
        is_pointwise = is_uncropped = True
        # From a plane, whole rows are copied far sooner than a few points for each cell.
        has_gaps = planar[0] and not d.transposed and all(axis.reach <= axis.stride for axis in d.axes)
        for number, (axis, x_size) in enumerate(zip(d.axes, x_shape[2:], strict=True), 1):
            y_size, taps = axis.output_size(x_size, d.transposed), range(axis.taps)
            if skips_idle_taps and d.padding_mode == "zeros" and not isinstance(d.tile, int):
                taps = _taps_that_matter(axis, d.transposed, x_size, y_size)
            with_gaps = has_gaps and number == len(d.axes) and 1 < axis.stride <= _WIDEST_GAP
            axes.append(cells_of(axis, d.transposed, taps, with_gaps))
            counts.append(axes[-1].count(y_size))
            origin, scale, _, *extra = axes[-1].x
            is_pointwise &= origin == 0 and not any(extra) and (counts[-1] - 1) * scale < x_size
            is_uncropped &= counts[-1] * axes[-1].phases == y_size
        return Problem(
            Channels.of(d), tuple(axes), tuple(counts), (1, *d.kernel), *planar, is_pointwise, is_uncropped
        )

    @property
    def phases(self) -> int:
        return math.prod([axis.phases for axis in self.axes])

    @property
    def points_in_a_cell(self) -> int:
        """The pixels of x that each further cell brings into a patch."""
        return math.prod([axis.x.extra_points + 1 for axis in self.axes])

    @property
    def of_any_size(self) -> "Problem":
        """As a key for what does not depend on the counts."""
        return self._replace(counts=())

    def extents(self, tile: Sequence[int]) -> PatchSize:
        """All the (steps, lattices) along each axis, with the steps rounded up to whole tiles."""
        return tuple(
            [
                (round_up(-(-count // axis.period), side), min(axis.period, count))
                for axis, count, side in zip(self.axes, self.counts, tile, strict=True)
            ]
        )


class Strip(NamedTuple):
    """How a strip lies. Along an axis, point p of row r is pixel `(r * pitch + p) * stride`."""

    footprints: tuple[Footprint, ...]
    pitches: tuple[int, ...]
    strides: tuple[int, ...]
    pixels: int
    is_planar: bool
    pixel_size: int  # in elements
    channel_size: int
    size: int

    @staticmethod
    def of(
        footprints: Sequence[Footprint],
        patch: PatchSize,
        c: Channels,
        channels: int,
        is_planar: bool,
        is_dense: bool = False,
    ) -> "Strip":
        """With room for whole vectors of `channels`, and for a widest panel of pixels past the last.

        Pixels that are `is_dense` have no gaps, so that a row of them is copied as one line.
        """
        pitches, strides, pixels = [], [], 1
        for footprint, (steps, lattices) in zip(footprints[::-1], patch[::-1], strict=True):
            pitches.append(lattices + footprint.extra_points)
            strides.append(pixels)
            pixels *= (steps + footprint.extra_rows) * pitches[-1]
        if is_planar:
            plane = c.odd_lines(pixels + c.lanes * targets.current().panel_vectors)
            sizes = 1, plane, plane * channels
        elif is_dense:
            sizes = channels, 1, channels * pixels + c.lanes
        else:
            pixel = round_up(channels, c.lanes)
            pixel = c.odd_lines(pixel) if pixel * c.itemsize > 2 * LINE else pixel
            sizes = pixel, 1, pixel * round_up(pixels, c.lanes)
        return Strip(tuple(footprints), tuple(pitches[::-1]), tuple(strides[::-1]), pixels, is_planar, *sizes)

    def pixel(self, axis: int, row: Any, point: Any) -> Any:
        return (row * self.pitches[axis] + point) * self.strides[axis]

    def steps(self, name: str, unit: int) -> dict[str, int]:
        """The arguments for `Patch.tiles`: how far a step and a lattice move along each axis, in `unit`s."""
        return {
            f"{name}.{kind}.{axis}": self.pixel(axis, *place) * unit
            for axis in range(len(self.strides))
            for kind, place in (("step", (1, 0)), ("lattice", (0, 1)))
        }
