"""The walk over patches. It is the task of every algorithm, which supplies a routine for one patch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from recurra.cpu.conv.geometry import PatchSize, Problem
from recurra.cpu.matmul.prefetching import PrefetchList, prefetch_list_bytes
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, local_array, loop, when
from recurra.jit.values import I8, I64, Index, Pointer, Type, Value, integer, minimum
from recurra.runtime.memory import LINE, Arena, round_up
from recurra.runtime.recording import Recording, Routine
from recurra.runtime.task import Arguments, Task

_PAGE = 4096


class Blocking(NamedTuple):
    """How the work is cut up. A task has one group, a share of its patches, and a split of its outputs."""

    patch: PatchSize  # at the most
    counts: PatchSize  # of patches along the steps and the lattices of each axis
    shares: int
    splits: int
    cycles: float
    pieces_ahead: int = 0  # at most, of the images, that are fetched while a patch's products run

    @property
    def patches(self) -> int:
        return math.prod(map(math.prod, self.counts))

    def __str__(self) -> str:
        sides = "x".join(str(steps * lattices) for steps, lattices in self.patch)
        fetching = ", fetching ahead" * bool(self.pieces_ahead)
        return f"patches of {sides}, {self.shares} share(s) of patches x {self.splits} of outputs{fetching}"


class Tile(NamedTuple):
    """Where its first cell lies in the strips of x and y, and that cell's number along each axis."""

    x: Value
    y: Value
    cells: tuple[Value, ...]


class Patch:
    """A record of (first cell, steps, lattices) for each axis."""

    def __init__(self, arguments: Arguments, record: Pointer | None, axes: int) -> None:
        self._arguments, self.axes = arguments, axes
        self.record = record or local_array(I64, 3 * axes)

    def along(self, axis: int) -> tuple[Value, Value, Value]:
        return self.record[3 * axis], self.record[3 * axis + 1], self.record[3 * axis + 2]

    def set(self, axis: int, first: Index, steps: Index, lattices: Index) -> None:
        for field, value in enumerate((first, steps, lattices)):
            self.record[3 * axis + field] = value

    def tiles(self, sides: Sequence[int], outer: Tile | None = None) -> Iterator[Tile]:
        """Those of `sides` steps that start inside the image."""
        outer = outer or Tile(integer(0), integer(0), ())
        if (axis := len(outer.cells)) == self.axes:
            yield outer
            return
        names = ("cells", "period", "x.step", "x.lattice", "y.step", "y.lattice")
        cells, period, x_step, x_lattice, y_step, y_lattice = (
            self._arguments.integer(f"{name}.{axis}") for name in names
        )
        first, steps, lattices = self.along(axis)
        for step in loop(0, steps, sides[axis]):
            cell = first + step * period
            for lattice in loop(minimum(lattices, cells - cell)):
                x, y = step * x_step + lattice * x_lattice, step * y_step + lattice * y_lattice
                yield from self.tiles(sides, Tile(outer.x + x, outer.y + y, (*outer.cells, cell + lattice)))


class Work:
    """What a routine for one patch is given: a range of one group's outputs, and its place in the task."""

    def __init__(self, signature: Signature, axes: int) -> None:
        self.arguments = Arguments(signature)
        self.thread, self.group, self.first, self.end = (signature.integer() for _ in range(4))
        self.patch, self.next_patch = (Patch(self.arguments, signature.pointer(I64), axes) for _ in range(2))
        self.task, self.share, self.done, self.left = (signature.integer() for _ in range(4))
        self.inputs, self.outputs = self.integer("inputs"), self.integer("outputs")

    def integer(self, name: str) -> Value:
        return self.arguments.integer(name)

    def local(self, name: str, element: Type) -> Pointer:
        """This thread's scratch memory of that name."""
        return (self.arguments.pointer(name, I8) + self.thread * self.integer("local_bytes")).cast(element)

    def chunks(self) -> Iterator[tuple[Value, Value]]:
        """(first, count) of the outputs that a strip holds at once."""
        chunk = self.integer("chunk")
        for first in loop(self.first, self.end, chunk):
            yield first, minimum(self.end - first, chunk)

    def panels(self, width: int) -> Value:
        return (self.end - self.first + (width - 1)) // width

    def move(self, name: str, strip: Pointer, channel: Index, count: Value, per_group: Value) -> None:
        """Run the `Image.move` of that name, on some of this group's channels."""
        self.arguments.call(name, strip, self.patch.record, self.group * per_group + channel, count, 0)

    def look_ahead(self, rows: Value, is_lanewise: bool = False, reads_y: bool = False) -> Pointer:
        """List what the next moves will touch, for products of that many `rows` in all to fetch."""
        ahead = PrefetchList(self.local("ahead", I64))
        ahead.clear(self.integer("pieces_ahead"))
        outputs = self.group * self.outputs + self.first, self.end - self.first
        inputs = outputs if is_lanewise else (self.group * self.inputs, self.inputs)
        with when(self.integer("pieces_ahead") > 0):
            self.arguments.call(
                "move_y", ahead.memory, (self.next_patch if reads_y else self.patch).record, *outputs, 1
            )
            self.arguments.call("move_x", ahead.memory, self.next_patch.record, *inputs, 1)
        ahead.spread(rows)
        return ahead.memory

    def hand_over(self, name: str, patch: Patch) -> None:
        """Run another routine on the same outputs of `patch`."""
        records = patch.record, patch.record
        self.arguments.call(name, self.thread, self.group, self.first, self.end, *records, 0, 0, 0, 0)


class _Cut(NamedTuple):
    """The steps or the lattices of an axis, in `parts` of `size`."""

    total: Value
    size: Value
    parts: Value


def _cuts(task: Task, axis: int) -> tuple[_Cut, _Cut]:
    """The problem may be smaller than the one that its blocking was made for. Its patches shrink alike."""
    cells, period, side = (task.integer(f"{name}.{axis}") for name in ("cells", "period", "tile"))

    def divided(number: Value, divisor: Value) -> Value:
        return (number + divisor - 1) // divisor

    def cut(name: str, units: Value, unit: Index) -> _Cut:
        size = divided(units, task.integer(f"{name}.{axis}"))
        return _Cut(units * unit, size * unit, divided(units, size))

    return cut("steps", divided(cells, period * side), side), cut("lattices", minimum(period, cells), 1)


def _each_patch(signature: Signature, axes: int) -> None:
    task = Task(signature)
    splits, shares, chunk, outputs = map(task.integer, ("splits", "shares", "chunk", "outputs"))
    cuts = [_cuts(task, axis) for axis in range(axes)]
    patches = math.prod([cut.parts for pair in cuts for cut in pair], start=integer(1))
    group, share, split = task.index // splits // shares, task.index // splits % shares, task.index % splits
    chunks = (outputs + chunk - 1) // chunk
    first, end = (minimum(chunks * (split + side) // splits * chunk, outputs) for side in (0, 1))
    patch, next_patch = Patch(task, None, axes), Patch(task, None, axes)

    def find(number: Value, found: Patch) -> None:
        rest = Variable(number)

        def next_range(total: Value, size: Value, count: Value) -> tuple[Value, Value]:
            start = Variable(0)
            with when(count > 1):
                start.set(rest.get() % count * size)
                rest.set(rest.get() // count)
            return start.get(), minimum(total - start.get(), size)

        for axis in reversed(range(axes)):
            (lattice, lattices), (step, steps) = next_range(*cuts[axis][1]), next_range(*cuts[axis][0])
            found.set(axis, step * task.integer(f"period.{axis}") + lattice, steps, lattices)

    start, stop = (patches * (share + side) // shares for side in (0, 1))
    for number in loop(start, stop):
        find(number, patch)
        find(minimum(number + 1, patches - 1), next_patch)
        place = task.index, share, number - start, stop - number - 1
        task.call("routine", task.thread, group, first, end, patch.record, next_patch.record, *place)


def shape_arguments(problem: Problem) -> dict[str, int]:
    """What `Work` and `Patch` need to know of the problem."""
    arguments = {"inputs": problem.channels.inputs, "outputs": problem.channels.outputs}
    for axis, (cells, count) in enumerate(zip(problem.axes, problem.counts, strict=True)):
        arguments |= {f"cells.{axis}": count, f"period.{axis}": cells.period}
    return arguments


def local_memory(recording: Recording, sizes: Mapping[str, int], pieces_ahead: int = 0) -> dict[str, int]:
    """The arguments for `Work.local`, from the bytes of each buffer."""
    arena = Arena(LINE)
    for name, size in (*sizes.items(), ("ahead", prefetch_list_bytes(pieces_ahead))):
        arena.reserve(name, size)
    size = round_up(arena.size, _PAGE)
    addresses = arena.at(recording.scratch(recording.threads * size))
    return addresses | {"local_bytes": size, "pieces_ahead": pieces_ahead}


def walk(
    recording: Recording, problem: Problem, tile: Sequence[int], blocking: Blocking, routine: Routine
) -> None:
    """Record the tasks that run `routine`, which has the `shape_arguments` and a "chunk"."""
    arguments = {
        **routine.arguments,
        "routine": routine,
        "splits": blocking.splits,
        "shares": blocking.shares,
    }
    for axis, (side, (steps, lattices)) in enumerate(zip(tile, blocking.counts, strict=True)):
        arguments |= {f"tile.{axis}": side, f"steps.{axis}": steps, f"lattices.{axis}": lattices}
    tasks = problem.channels.groups * blocking.shares * blocking.splits
    recording.add(kernel(_each_patch, len(problem.axes)), arguments, cycles=blocking.cycles, tasks=tasks)
    recording.finish_rounds()
