"""How to run a convolution. The method depends on the shape alone; threads change only the split."""

import math
from typing import NamedTuple

from recurra.cpu.matmul.panels import Panels
from recurra.cpu.matmul.tile import tile_rows
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.jit.storage import ITEMSIZES
from recurra.operators.oldconv.descriptor import TILES, ConvDescriptor
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.planar import pixel_vectors
from recurra.operators.oldconv.strips import RUN_PIXELS
from recurra.runtime.job import LONGEST_TASK
from recurra.runtime.memory import round_up

_MEMORY_BYTES = 5  # a cycle: in a network, a layer's weights have left the cache since its last call
_BLOCK_BYTES = 256 << 10  # of transformed inputs and products
_NEAR_BYTES = 1 << 20  # of images for each thread, which need no fetching ahead
_AHEAD_BYTES = 400 << 10  # of a block's images; more would leave the cache before their use
_CHUNK = 64  # output channels whose products are held at once
_HEAVY_BYTES = 1 << 20  # of weights
_GRADIENT_ROWS = 48  # at least, in a block: each block pays for a transform of all the weights
_PARTIAL_SUM_BYTES = 16 << 20
_DIRECT_SIDE = 4
_PLANES_BYTES = 24 << 10  # of a band's inputs
_LONGEST_BAND = 512  # pixels
_MOST_SHARES = 32
_WORTH_A_THREAD = 20_000  # cycles


class Problem(NamedTuple):
    descriptor: ConvDescriptor
    images: int
    height: int  # of the outputs
    width: int
    channels_last: bool = True  # of the outputs
    # At each end of each of the kernel's axes, the taps that see only padding
    idle_taps: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))

    @property
    def taps(self) -> list[range]:
        """The kernel's rows and columns that matter."""
        pairs = zip(self.descriptor.kernel, self.idle_taps, strict=True)
        return [range(before, side - after) for side, (before, after) in pairs]

    @property
    def share_of_taps(self) -> float:
        return math.prod(map(len, self.taps)) / math.prod(self.descriptor.kernel)

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.descriptor.groups * self.descriptor.outputs, self.height, self.width

    def grid(self, side: int) -> tuple[int, int]:
        return -(-self.height // side), -(-self.width // side)

    def tiles(self, side: int) -> int:
        down, across = self.grid(side)
        return self.images * down * across


class Plan(NamedTuple):
    method: Method
    chunk: int  # output channels
    slab: int  # of the depth
    block: int  # tiles
    unit: int  # tiles; a share is a multiple of this
    shares: int  # of the tiles
    splits: int  # of the output channels
    cycles: float
    bands: tuple[int, int] = (0, 0)  # down and across an image, if pixels are in the lanes
    looks_ahead: bool = False  # images are fetched during a block's products

    @property
    def stores_weights(self) -> bool:
        return self.method.winograd and not self.method.on_the_fly

    def __str__(self) -> str:
        if self.method.planes:
            return f"{self.method}, {self.bands[0]} by {self.bands[1]} bands, {self.shares} share(s)"
        return (
            f"{self.method}{', on the fly' * self.method.on_the_fly}, blocks of {self.block} tiles, "
            f"{self.shares} share(s) of tiles x {self.splits} of outputs"
        )


def method_for(d: ConvDescriptor, winograd: bool, side: int) -> Method:
    itemsize = ITEMSIZES[d.sum_type]
    vectors = Panels.of(1, d.outputs, d.sum_type, targets.current()).vectors
    return Method(winograd, side, d.kernel, itemsize, vectors)


def panel_width(method: Method) -> int:
    return targets.current().lanes(method.itemsize) * method.vectors


def _vectors(method: Method, channels: int) -> int:
    return -(-channels // targets.current().lanes(method.itemsize))


def _tile_cycles(d: ConvDescriptor, method: Method) -> tuple[float, float]:
    """For one tile's inputs, and for its products and outputs."""
    window = method.window[0] * method.window[1]
    moves = 5 * window if method.winograd else 4 * window
    outputs = _vectors(method, round_up(d.outputs, panel_width(method)))
    products = method.positions * method.rows * (method.depth(d.inputs) + 4) / 2
    if method.dot:  # each slab's inputs are rounded, and its sums scaled
        slabs = -(-d.inputs // method.longest_sum)
        products = method.positions * (method.steps(d.inputs) * 1.1 + 8 * slabs) / 2
        moves += window * (3 + 30 * slabs // _vectors(method, d.inputs))
    finish = 3 * window if method.winograd else 0
    return _vectors(method, d.inputs) * moves + 200 * method.winograd, outputs * (products + finish)


def _weight_vectors(d: ConvDescriptor, method: Method) -> int:
    return d.inputs * _vectors(method, round_up(d.outputs, panel_width(method)))


def _weight_size(method: Method) -> int:
    return method.dot.right_size if method.dot else method.itemsize


def _cycles(problem: Problem, method: Method, live: bool) -> float:
    if method.planes:
        return _planar_cycles(problem, method)
    d, vector_bytes = problem.descriptor, targets.current().vector_bytes
    inputs, rest = _tile_cycles(d, method)
    arithmetic, weights = problem.tiles(method.side) * (inputs + rest), float(_weight_vectors(d, method))
    if not method.winograd:  # it skips the pixels outside the image, and the idle taps
        pixels = problem.images * problem.height * max(problem.width, 3)
        arithmetic = pixels / method.rows * (inputs + rest * problem.share_of_taps)
        weights *= problem.share_of_taps
    outputs = problem.images * problem.height * problem.width * _vectors(method, d.outputs)
    arithmetic += outputs * (2 if problem.channels_last else 7)
    lanes = targets.current().lanes(method.itemsize)
    if problem.channels_last and (d.outputs < lanes if method.winograd else d.outputs % panel_width(method)):
        arithmetic += 10 * problem.images * problem.height * problem.width  # they go through a strip
    is_stored = method.winograd and not method.on_the_fly
    reading = weights * (method.positions if is_stored else method.taps) * vector_bytes / _MEMORY_BYTES
    reading *= _weight_size(method) / method.itemsize
    if method.on_the_fly:
        passes = -(-problem.tiles(method.side) // _fly_block(method))
        arithmetic = 1.08 * arithmetic + passes * weights * 2.7 * method.positions
    making = reading / 2 if is_stored and live else 0
    return d.groups * (max(arithmetic, reading) + 0.3 * min(arithmetic, reading) + making)


def _planar_cycles(problem: Problem, method: Method) -> float:
    d, target = problem.descriptor, targets.current()
    lanes, vectors = target.lanes(method.itemsize), pixel_vectors(method, target)
    if problem.width < lanes:
        return math.inf
    step = max(method.planes * vectors, 1.4 * vectors + method.planes + 2) / 2  # multiplying, or loading
    # With the channels last, each pass writes a few numbers of each pixel, and so of more cache lines.
    writing = method.planes * vectors * (lanes * (0.6 + d.outputs / 64) if problem.channels_last else 1.5)
    tiles = -(-problem.height * -(-problem.width // lanes) // vectors)
    reading = (round_up(d.inputs, lanes) * 12 if problem.channels_last else d.inputs * 4) * vectors
    terms = d.inputs * method.taps * problem.share_of_taps
    each = -(-d.outputs // method.planes) * (terms * step + writing + 20) + reading
    return d.groups * problem.images * tiles * each


def _planar_plan(problem: Problem, method: Method, threads: int) -> Plan:
    d, lanes = problem.descriptor, targets.current().lanes(method.itemsize)
    cycles = _planar_cycles(problem, method)
    pixels = _PLANES_BYTES // (d.inputs * method.itemsize)
    # Wide bands, even if they outgrow the nearest cache: memory is quick only in long runs.
    widest = max(
        4 * lanes, min(_BLOCK_BYTES // (d.inputs * method.itemsize * (3 * d.kernel[0])), _LONGEST_BAND)
    )
    across = -(-problem.width // widest)
    rows = max(2 * d.kernel[0] - 2, 1, pixels // (problem.width // across + d.kernel[1]) - d.kernel[0] + 1)
    threads = max(1, min(threads, int(cycles // _WORTH_A_THREAD)))
    turns = max(1, min(8 * (threads > 1), int(cycles // (8 * _WORTH_A_THREAD * threads))))
    wanted = -(-max(threads * turns, int(cycles // LONGEST_TASK)) // d.groups)
    down = min(problem.height, max(-(-problem.height // rows), -(-wanted // (problem.images * across))))
    shares = min(wanted, problem.images * down * across)
    return Plan(method, 0, 0, 0, 0, shares, 1, cycles, (down, across))


def _fly_block(method: Method) -> int:
    return 2304 // method.positions


def every_method(d: ConvDescriptor, integers: tuple[str, ...] = ()) -> list[Method]:
    """Those that a forward call may use. Uneven tiles of either side are done again directly.

    `integers` are the types in which the weights can be had besides floats.
    """
    sides = [side for side in TILES.get(d.kernel, ()) if d.tile in ("auto", side)]
    winograd = [method_for(d, True, side)._replace(on_the_fly=fly) for side in sides for fly in (False, True)]
    rounded = [
        method_for(d, True, side)._replace(dot=dot)
        for dtype in integers
        for side in sides
        if (dot := Dot.of(dtype, targets.current())) and (dtype, side) != ("int8", 4)
    ]
    # A quantised layer with tile=2 has asked for int8 products.
    if d.tile == 2 and (asked_for := [method for method in rounded if not method.is_balanced]):
        winograd, rounded = [], asked_for
    direct = [method_for(d, False, side) for side in sorted({_DIRECT_SIDE, *sides}, reverse=True)]
    planes = min(range(min(d.outputs, 3), 5), key=lambda rows: (-d.outputs % rows, -rows))
    return [*winograd, *rounded, *direct, direct[0]._replace(planes=planes)]


def _methods(d: ConvDescriptor, integers: tuple[str, ...] = ()) -> list[Method]:
    is_forced = isinstance(d.tile, int)
    return [m for m in every_method(d, integers) if m.winograd or (m.side == _DIRECT_SIDE and not is_forced)]


def forward(problem: Problem, live: bool, threads: int, integers: tuple[str, ...] = ()) -> Plan:
    method = min(_methods(problem.descriptor, integers), key=lambda option: _cycles(problem, option, live))
    return split(problem, method, problem.tiles(method.side), threads)


def split(problem: Problem, method: Method, tiles: int, threads: int) -> Plan:
    if method.planes:
        return _planar_plan(problem, method, threads)
    d, width, height = problem.descriptor, panel_width(method), tile_rows(targets.current(), method.vectors)
    chunk, slab = (
        min(round_up(d.outputs, width), round_up(_CHUNK, width)),
        min(method.longest_sum, method.depth(d.inputs)),
    )
    if method.on_the_fly:
        chunk, slab, block = width, method.fly_depth, _fly_block(method)
    elif not method.winograd:
        chunk, block = width, RUN_PIXELS
    else:
        # Large weights come from afar for each block, so a block must have rows enough to hide that.
        row_bytes = method.positions * (method.steps(d.inputs) + chunk) * method.itemsize
        is_heavy = method.positions * d.inputs * d.outputs * _weight_size(method) > _HEAVY_BYTES
        least = max(4, targets.current().vector_bytes // 8) if is_heavy else 2
        rows = max(_BLOCK_BYTES // row_bytes // height, least) * height
        block = min(rows, 48 * height)
    inputs, rest = _tile_cycles(d, method)
    reading = _weight_vectors(d, method) * (method.positions if method.winograd else method.taps) * 2.5
    reading *= _weight_size(method) / method.itemsize
    cycles = d.groups * (tiles * (inputs + rest) + reading)
    threads = max(1, min(threads, int(cycles // _WORTH_A_THREAD)))
    each, chunks = -(-threads // d.groups), -(-d.outputs // chunk)

    def duration(splits: int) -> float:
        own = -(-tiles // max(1, each // splits))
        return own * inputs + (own * rest + -(-own // block) * reading) * -(-chunks // splits) / chunks

    splits = min(range(1, min(each, chunks) + 1), key=duration)
    lanes = max(1, each // splits)
    # Several shares for each thread let the quicker ones take over, but not at the cost of whole blocks.
    turns = max(
        1, min(8 * (threads > 1), tiles // (lanes * block * 4)), int(cycles // (LONGEST_TASK * threads))
    )
    shares = min(tiles, lanes * min(turns, -(-tiles // (lanes * block))))
    unit = height if method.winograd and tiles >= 16 * height * shares else 1
    own = -(-tiles // shares)
    blocks = max(1, (own + block * 3 // 4) // block)  # a little over is better than a small block more
    block = round_up(-(-own // blocks), height if blocks > 1 and method.winograd else unit)
    tile_bytes = method.side**2 * (d.inputs + d.outputs) * ITEMSIZES[d.dtype]
    is_far = tiles * tile_bytes > _NEAR_BYTES * threads and d.groups == splits == 1
    looks_ahead = is_far and block * tile_bytes <= _AHEAD_BYTES
    return Plan(method, chunk, slab, block, unit, shares, splits, cycles, looks_ahead=looks_ahead)


def gradient(problem: Problem, threads: int) -> Plan:
    d = problem.descriptor

    def cost(method: Method) -> float:
        tiles = problem.tiles(method.side)
        back = _weight_vectors(d, method) * 3 * method.positions * method.winograd * (1 + tiles // 64)
        return d.groups * (tiles * sum(_tile_cycles(d, method)) + back)

    method = min(
        (method for method in _methods(d) if method.on_the_fly == method.winograd and not method.planes),
        key=cost,
    )
    tiles, width = problem.tiles(method.side), panel_width(method)
    row_bytes = method.positions * (method.depth(d.inputs) + d.outputs) * method.itemsize
    block = max(1, min(max(_GRADIENT_ROWS, _BLOCK_BYTES // row_bytes), 256) // method.rows)
    weight_bytes = d.groups * d.inputs * round_up(d.outputs, width) * method.taps * method.itemsize
    most = max(1, min(_MOST_SHARES, tiles // (2 * block), _PARTIAL_SUM_BYTES // weight_bytes))
    shares = 1 << most.bit_length() - 1
    own = -(-tiles // shares)
    block = -(-own // -(-own // block))
    threads = max(1, min(threads, int(cost(method) // _WORTH_A_THREAD)))
    splits = min(
        -(-d.outputs // width),
        max(-(-threads // (shares * d.groups)), int(cost(method) // (50 * LONGEST_TASK * shares * d.groups))),
    )
    slab = method.fly_depth if method.winograd else method.longest_sum
    return Plan(method, width, slab, block, 1, shares, splits, cost(method))
