"""What the algorithms share. The planner and the operators ask each of them for these:

- `tile`: the steps along each axis that are computed together
- `objection`: why it does not apply, if it does not
- `chunk`: the outputs that a patch works on at once
- `patch_tiles`: numbers of tiles in a patch that are worth costing
- `cost`: of one patch
- `forward`: the routine for one patch. Work on the weights that must come first goes into the recording.
  Addresses, sizes and the problem's counts may be slots, so it only passes them on
- `gradient`, if it has one: the routine that adds one patch to the weights' gradient
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from recurra.cpu.conv.geometry import Footprint, PatchSize, Problem, Strip
from recurra.cpu.conv.moves import Image
from recurra.cpu.conv.patches import Blocking, local_memory, shape_arguments
from recurra.runtime.memory import Array
from recurra.runtime.recording import Recording

# Bytes that reach a core in a cycle. A layer's weights have left the caches since its last call.
NEAR_RATE, SHARED_RATE, MEMORY_RATE = 32, 14, 7
FMAS_PER_CYCLE = 2
BUSY_SUMS = 8  # that a tile needs to hide a multiplication's latency
CALL_CYCLES, TILE_CYCLES = 60, 15  # to start a routine, and a tile of the indexed product


class Setting(NamedTuple):
    """What costs depend on, besides the problem."""

    cache: int  # bytes that a core has to itself
    is_live: bool = False  # the weights are read from the caller's array at each run
    is_gradient: bool = False  # of the weights
    saves_memory: bool = False  # Winograd's forms of the weights are made anew at each run


class Cost(NamedTuple):
    """In cycles. Each split of the outputs pays for a patch's `inputs` again."""

    inputs: float
    outputs: float
    once: float = 0  # for the whole call


class Places(NamedTuple):
    """Where a patch's numbers lie: the strips, each thread's buffers in bytes, and the kernel's arguments."""

    x: Strip
    y: Strip
    sizes: dict[str, int]
    arguments: dict[str, int]
    tables: list[Array]  # that the arguments point to


def patch_arguments(
    recording: Recording,
    problem: Problem,
    blocking: Blocking,
    places: Places,
    x: Image,
    y: Image,
    **sizes: int,
) -> dict[str, Any]:
    """What every routine for a patch takes. `sizes` are those of further buffers."""
    recording.kept.append(places.tables)
    memory = local_memory(recording, places.sizes | sizes, blocking.pieces_ahead)
    moves = {"move_x": x.move(places.x), "move_y": y.move(places.y)}
    return {**places.arguments, **shape_arguments(problem), **memory, **moves}


def move_cycles(
    footprints: Sequence[Footprint], patch: PatchSize, channels: int, lanes: int, planar: tuple[bool, bool]
) -> float:
    """To move a patch between an image and a strip, of which `planar` says how each lies."""
    runs, length = 1, 1
    for footprint, (steps, lattices) in zip(footprints, patch, strict=True):
        rows, points = steps + footprint.extra_rows, lattices + footprint.extra_points
        runs *= length * (1 if points == footprint.step else rows)
        length = rows * points if points == footprint.step else points
    pixel_vectors, channel_vectors = -(-length // lanes), -(-channels // lanes)
    each: float
    if planar[0] != planar[1]:
        each = pixel_vectors * channel_vectors * lanes * (4 if min(length, channels) >= lanes else 6)
    else:
        each = 2 * (channels * (pixel_vectors + 1) if planar[0] else length * (channel_vectors + 1))
    # Each plane's run is a new stream, which the processor takes a while to notice.
    each += planar[0] * channels * min(length / 8, 12)
    return CALL_CYCLES + runs * (20 + each)


def weight_cycles(size: float, patches: int, room: float) -> float:
    """For each patch, to read `size` bytes of weights, which stay near if they fit in `room`."""
    return size * (1 / MEMORY_RATE + (patches - 1) / (NEAR_RATE if size < room else SHARED_RATE)) / patches


def overlapped(arithmetic: float, reading: float) -> float:
    """Prefetching hides most of the shorter behind the longer."""
    return max(arithmetic, reading) + 0.3 * min(arithmetic, reading)
