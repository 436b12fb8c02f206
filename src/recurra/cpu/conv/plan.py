"""How to run a convolution. The algorithm follows from the shape alone; threads change only the blocking."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.cpu.conv.algorithm import Cost, Setting
from recurra.cpu.conv.direct.algorithm import Direct
from recurra.cpu.conv.direct.planar import Planar
from recurra.cpu.conv.geometry import Cells, Channels, PatchSize, Problem
from recurra.cpu.conv.patches import Blocking
from recurra.cpu.conv.winograd.algorithm import Winograd, tile_sizes
from recurra.cpu.conv.winograd.scheme import Scheme
from recurra.cpu.matmul.prefetching import PIECE
from recurra.descriptors.conv import ConvDescriptor
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.runtime.memory import round_up
from recurra.runtime.recording import LONGEST_TASK
from recurra.runtime.sizes import Dim, Size, room_for

log = logging.getLogger("recurra")

type Algorithm = Direct | Planar | Winograd

_WORTH_A_THREAD = 12_000  # cycles
_LONGEST_RUN = 32  # lattices of a dilation that a patch takes together
_WIDE, _WIDE_PLANES = 32, 256  # cells; a patch is at least this wide before it grows down
_WORTH_TRYING = 4  # blockings
_LONG = 256  # cells along an axis
_INT8_DOMAIN = (1, 1), (2, 3), (2, 3)  # the only transforms for which there are int8 weights
_MOST_SHARES = 32  # of the weights' gradient
_PARTIAL_SUM_BYTES = 16 << 20
_SHARED_CACHE = 32 << 20


def usual_cache() -> int:
    """What a core has on processors with this target. The machine's own must not change a result's bits."""
    return 1 << 20 if targets.current().vector_bytes >= 64 else 512 << 10


@functools.lru_cache(1024)
def _variants(
    d: ConvDescriptor, c: Channels, axes: tuple[Cells, ...], integers: tuple[str, ...]
) -> list[Algorithm]:
    ones = (1,) * len(axes)
    found: list[Algorithm] = [] if isinstance(d.tile, int) else [Direct(ones), Planar(ones)]
    dots = [dot for dtype in integers if (dot := Dot.of(dtype, targets.current()))]
    # A quantised layer with tile=2 has asked for int8 products.
    asked_for = [dot for dot in dots if dot.right == "int8" and d.tile == 2]
    is_tiny = math.prod(sum(map(len, cells.reads)) for cells in axes) < c.taps  # some taps meet only padding
    options = [] if d.tile == "direct" or is_tiny else list(tile_sizes(axes))
    if isinstance(d.tile, int):
        options = [((1, 1), *[(d.tile, taps) for taps in d.kernel])]
    for sizes in options:
        schemes = [
            Scheme(sizes, c.dot, c.vectors, on_the_fly) for on_the_fly in (False, True) if not asked_for
        ]
        for dot in asked_for or dots:
            if dot.right == "int16" or sizes == _INT8_DOMAIN:
                schemes.append(Scheme(sizes, dot, c.vectors))
        found += [Winograd(scheme, d.is_gradient) for scheme in schemes]
    return found


def algorithms(d: ConvDescriptor, problem: Problem, integers: tuple[str, ...] = ()) -> list[Algorithm]:
    """Those that apply. `integers` are the types in which the weights can be had besides floats."""
    found = []
    for algorithm in _variants(d, problem.channels, problem.axes, integers):
        if objection := algorithm.objection(problem):
            log.debug("not %s, as %s", algorithm, objection)
        else:
            found.append(algorithm)
    return found or [Direct((1,) * len(problem.axes))]


def _evenly(total: int, wanted: float) -> int:
    """The size of equal parts that are near `wanted`. A little over is better than a small part more."""
    return -(-total // max(1, math.ceil(total / max(1.0, wanted) - 0.25)))


def _patch(problem: Problem, tile: Sequence[int], extents: PatchSize, tiles: float) -> PatchSize:
    """About `tiles` of them. Memory is quick in long runs, so the last axis fills first."""
    patch: list[tuple[int, int]] = []
    wide = _WIDE_PLANES if problem.x_is_planar or problem.y_is_planar else _WIDE
    # Rows that a kernel's height makes a patch read again should be few beside its own.
    wanted = [
        min(steps // side, -(-3 * cells.x.extra_rows // (2 * side))) or 1
        for cells, side, (steps, _) in zip(problem.axes, tile, extents, strict=True)
    ]
    for axis in reversed(range(len(tile))):
        (steps, all_lattices), side, is_last = extents[axis], tile[axis], not patch
        own = tiles / math.prod(wanted[:axis])
        own = max(own, min(tiles, wide / side)) if is_last else max(own, min(tiles, wanted[axis]))
        lattices = _evenly(all_lattices, max(own / wanted[axis], _LONGEST_RUN * is_last))
        count = _evenly(steps // side, own / lattices)
        patch.append((count * side, lattices))
        tiles /= count * lattices
    return tuple(patch[::-1])


class _Option(NamedTuple):
    """A size of patch, how many there are along each axis, and the cost of a whole one."""

    patch: PatchSize
    counts: PatchSize
    wholes: float  # what the patches amount to, as the last ones are smaller
    cost: Cost

    def cycles(self) -> float:
        """For one group."""
        return self.wholes * (self.cost.inputs + self.cost.outputs)


def _options(algorithm: Algorithm, problem: Problem, setting: Setting, threads: int = 1) -> Iterator[_Option]:
    extents, seen = problem.extents(algorithm.tile), set()
    cells, wanted = math.prod(map(math.prod, extents)), [*map(float, algorithm.patch_tiles(problem, setting))]
    tiles = cells / math.prod(algorithm.tile)
    if threads > 1:  # also those that come out even among the threads
        wanted += [
            tiles / (threads * math.ceil(tiles / (threads * each)))
            for each in wanted
            if tiles < 8 * threads * each
        ]
    for each in wanted:
        if (patch := _patch(problem, algorithm.tile, extents, each)) not in seen:
            seen.add(patch)
            counts = tuple([(-(-a // c), -(-b // d)) for (a, b), (c, d) in zip(extents, patch, strict=True)])
            patches = math.prod(map(math.prod, counts))
            wholes = cells / math.prod(map(math.prod, patch))
            cost = algorithm.cost(problem, patch, patches, setting)
            yield _Option(patch, counts, (3 * wholes + patches) / 4, cost)


def cycles(algorithm: Algorithm, problem: Problem, setting: Setting) -> float:
    """On one thread."""
    groups = problem.channels.groups
    return min(
        groups * option.cycles() + option.cost.once for option in _options(algorithm, problem, setting)
    )


def rounded(problem: Problem) -> Problem:
    """Long inputs of nearly one size get one plan, so that a new length rarely needs planning."""
    kept_bits = 2 if len(problem.counts) == 2 else 3

    def at_least(count: Dim) -> int:
        if isinstance(count, Size):
            return room_for(count)
        return round_up(count, 1 << (count.bit_length() - kept_bits) * (count > _LONG))

    return problem._replace(counts=tuple(map(at_least, problem.counts)))


@functools.lru_cache(4096)
def _choose(d: ConvDescriptor, problem: Problem, setting: Setting, integers: tuple[str, ...]) -> Algorithm:
    options = algorithms(d, problem, integers)
    if setting.is_gradient:  # it makes no U, but its dU lies as that of weights made on the fly does
        options = [
            each
            for each in options
            if isinstance(each, Direct) or (isinstance(each, Winograd) and each.scheme.on_the_fly)
        ]
    return min(options, key=lambda algorithm: cycles(algorithm, problem, setting))


def choose(
    d: ConvDescriptor, problem: Problem, setting: Setting, integers: tuple[str, ...] = ()
) -> Algorithm:
    return _choose(d, rounded(problem), setting, integers)


def _fetching(blocking: Blocking, problem: Problem, setting: Setting) -> list[Blocking]:
    """With and without fetching images ahead, which pays only if they come from main memory."""
    c, cells = problem.channels, math.prod(map(math.prod, blocking.patch))
    inputs = (c.outputs if c.is_lanewise else c.inputs) * problem.points_in_a_cell
    size = cells * (inputs + c.outputs * problem.phases / blocking.splits) * c.itemsize
    whole = size * blocking.patches * c.groups
    if size > setting.cache or whole < 2 * setting.cache:
        return [blocking]
    both = [blocking, blocking._replace(pieces_ahead=setting.cache // PIECE)]
    return both[::-1] if whole > _SHARED_CACHE else both


@functools.lru_cache(4096)
def blockings(algorithm: Algorithm, problem: Problem, setting: Setting, threads: int) -> list[Blocking]:
    """Ways to cut up a forward pass, the likeliest to be quick first. They all give the same bits."""
    c, found = problem.channels, []
    chunks = -(-c.outputs // algorithm.chunk(problem))
    for patch, counts, wholes, cost in _options(algorithm, problem, setting, threads):
        patches = math.prod(map(math.prod, counts))
        total = c.groups * wholes * (cost.inputs + cost.outputs)
        useful = max(1, min(threads, int(total // _WORTH_A_THREAD)))
        least = min(chunks, math.ceil((cost.inputs + cost.outputs) / (4 * LONGEST_TASK)))
        for splits in {least, *(max(least, min(chunks, -(-useful // each))) for each in (1, 2, 4, 8, 16))}:
            each = cost.inputs + cost.outputs * -(-chunks // splits) / chunks
            each *= 1.3 if c.is_lanewise and splits > 1 else 1  # its neighbours are split by pixels
            turns = -(-c.groups * patches * splits // useful)
            duration = each * (turns - (1 - wholes / patches) * (turns - 0.5))
            # Several shares for each thread let the quicker ones take over.
            tasks = max(useful * (8 if useful > 1 else 1), total / LONGEST_TASK)
            shares = min(patches, math.ceil(tasks / (c.groups * splits)))
            found.append((duration, Blocking(patch, counts, shares, splits, total)))
    best, *others = [_fetching(blocking, problem, setting) for _, blocking in sorted(found)[:_WORTH_TRYING]]
    return [*best, *(pair[0] for pair in others)]


def gradient_blocking(algorithm: Algorithm, problem: Problem, setting: Setting, threads: int) -> Blocking:
    """Patches and shares decide the order of the sums, so only the splits follow the threads."""
    c = problem.channels
    patch, counts, wholes, cost = min(_options(algorithm, problem, setting), key=_Option.cycles)
    total, patches = c.groups * wholes * (cost.inputs + cost.outputs), math.prod(map(math.prod, counts))
    most = min(_MOST_SHARES, patches, _PARTIAL_SUM_BYTES // c.packed_bytes, int(total // (4 * cost.once)))
    shares = 1 << max(1, most).bit_length() - 1
    useful = max(1, min(threads, int(total // _WORTH_A_THREAD)), total // (50 * LONGEST_TASK))
    splits = min(-(-c.outputs // algorithm.chunk(problem)), math.ceil(useful / (shares * c.groups)))
    return _fetching(Blocking(patch, counts, shares, splits, total), problem, setting)[0]
