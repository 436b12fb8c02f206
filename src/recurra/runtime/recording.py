"""A job in the making: the kernels that operators emit, round by round, with their arguments.

Arguments are plain integers. An address that changes between runs is relative to a slot, which each run
fills in, so adding bytes to an argument moves a pointer whether it is absolute or not.

Arguments and sizes of memory may also be symbols (see `sizes`). One recording then serves many sizes.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.jit.compiler import Kernel
from recurra.runtime import choices, memory
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.lifetimes import Lifetime, place
from recurra.runtime.program import COUNTER_WORDS, SLOT_SHIFT, Frame, Program, Queue
from recurra.runtime.sizes import Symbol, derive, value_of

LONGEST_TASK = 20_000_000  # cycles; a job can pause only between tasks
_WORTH_A_THREAD = 4000  # cycles of one kernel
_WORTH_A_MEMBER = 6000  # cycles of a whole job, for each thread that is called to it

# Until the job is finished, each piece of scratch has a slot of its own, past any that a frame can hold.
_MOST_SLOTS = 1 << (63 - SLOT_SHIFT)
_FIRST_SCRATCH_SLOT = 4 * _MOST_SLOTS
_HALF_A_SLOT = 1 << (SLOT_SHIFT - 1)
_LOWEST_SCRATCH = (_FIRST_SCRATCH_SLOT << SLOT_SHIFT) - _HALF_A_SLOT


class Slot(NamedTuple):
    """What each run gives: the address of `nbytes` of memory or, if that is None, a number."""

    name: str
    nbytes: int | None
    is_written: bool


class Routine(NamedTuple):
    """A kernel with its own arguments, as an argument of another, which runs it with `Arguments.call`."""

    kernel: Kernel
    arguments: "Named"


type Named = Mapping[str, int | Routine]


class _Draft(NamedTuple):
    """A program that lacks the values of its symbols, and the offsets of its scratch."""

    words: memory.Array
    symbols: memory.Array  # (position, place on the tape) for each
    scratch: memory.Array  # (position, piece) for each argument that points into one


class Recording:
    """An operator starts in the current `round`, and ends with `finish_rounds`.

    It may set `round` to any of its own, to put kernels side by side.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.round = 0
        self.slots: list[Slot] = []  # in the order in which a run gives them
        self.kept: list[object] = []  # whatever owns memory that the job uses
        self.notes: list[str] = []  # which plans were chosen and why, for the log
        self.offers: dict[str, choices.Offer] = {}  # by key, as `choose` met them
        self.picks: dict[str, str] = {}  # what `choose` should take instead of what is remembered
        self.cycles = 0.0
        self._slot_arguments: dict[str, int] = {}
        self._rounds: list[list[Queue]] = []
        self._arguments: list[int] = []
        self._routine_places: list[int] = []  # among the arguments
        self._scratch_places: list[tuple[int, int]] = []  # the same, and which piece
        self._scratch: list[Lifetime] = []
        self._counters = 1

    def next_round(self) -> None:
        """What is added from now on starts after the current round has finished."""
        self.round += 1

    def finish_rounds(self) -> None:
        """What is added from now on starts after everything so far has finished."""
        self.round = max(self.round, len(self._rounds))

    def slot(self, name: str, nbytes: int | None = None, is_written: bool = False) -> int:
        """The argument for an address of `nbytes`, or for a number, that each run gives.

        The first mention of a name declares it.
        """
        if name not in self._slot_arguments:
            if len(Frame) + len(self.slots) + 1 >= _MOST_SLOTS:
                raise ValueError(f"a call has more than {len(self.slots)} arrays; expected fewer")
            self._slot_arguments[name] = (len(Frame) + len(self.slots)) << SLOT_SHIFT
            self.slots.append(Slot(name, nbytes, is_written))
        return self._slot_arguments[name]

    def input(self, name: str, layout: Layout) -> Buffer:
        """An array that each run gives, for the job to read."""
        return Buffer(self.slot(name, layout.nbytes), layout)

    def output(self, name: str, layout: Layout) -> Buffer:
        """An array that each run gives, for the job to write."""
        return Buffer(self.slot(name, layout.nbytes, is_written=True), layout)

    def scratch(self, size: int) -> int:
        """Memory that lasts from the first round in which a kernel is given it to the last."""
        self._scratch.append(Lifetime(memory.round_up(size, 2 * memory.LINE)))
        return (_FIRST_SCRATCH_SLOT + len(self._scratch) - 1) << SLOT_SHIFT

    def temporary(self, layout: Layout) -> Buffer:
        """An array in scratch memory."""
        return Buffer(self.scratch(layout.nbytes), layout)

    def constant(self, values: memory.Array) -> int:
        """The address of an array that the job keeps alive."""
        self.kept.append(values)
        return derive(memory.address, values)

    def choose[Option](self, key: str, options: Sequence[Option]) -> Option:
        """One of some plans with the same bits, best guess first; see `tuning`. `key` names the problem."""
        if len(options) == 1:
            return options[0]
        named = {repr(option): option for option in options}
        chosen = self.picks.get(key) or choices.recall(key, self.threads)
        self.offers[key] = choices.Offer([*named], chosen if chosen in named else next(iter(named)))
        return named[self.offers[key].chosen]

    def tasks_for(self, cycles: float, most: int) -> int:
        """Into how many tasks to cut work that has no other constraint: a few for each thread that pays."""
        threads = min(self.threads, int(cycles // _WORTH_A_THREAD))
        each = 1 + min(3, int(cycles // (_WORTH_A_THREAD * 8 * threads))) if threads > 1 else 1
        return max(1, min(most, max(threads * each, int(cycles // LONGEST_TASK))))

    def add(
        self,
        kernel: Kernel,
        arguments: Named,
        *,
        cycles: float,
        tasks: int = 1,
        phases: int = 1,
        groups: int = 1,
    ) -> None:
        """Run `kernel` for every task of every phase of every group; `cycles` estimates them all."""
        self._rounds += [[] for _ in range(self.round + 1 - len(self._rounds))]
        self.cycles += cycles
        first_argument = self._append(kernel, arguments)
        queues = min(
            tasks, self.threads, max(1, int(cycles // (_WORTH_A_THREAD * groups))) if phases == 1 else tasks
        )
        bounds = [tasks * queue // queues for queue in range(queues + 1)]
        each = int(cycles / (tasks * phases * groups))
        turns = -(-groups * queues // self.threads)
        for group in sorted(range(groups), key=lambda group: group % turns):  # neighbours go to one thread
            done = self._new_counter()
            self._rounds[self.round] += [
                Queue(
                    kernel.address, first_argument, group, first, end - first, tasks, phases,
                    self._new_counter(), done, each,
                )
                for first, end in itertools.pairwise(bounds)
            ]  # fmt: skip

    def _append(self, kernel: Kernel, arguments: Named) -> int:
        """Store the kernel's address and then its arguments, and return where those start."""
        values: list[Any] = [arguments[name] for name in kernel.names]
        start = len(self._arguments) + 1
        self._arguments += (kernel.address, *values)
        for position, value in enumerate(values, start):
            if type(value) is Routine:
                self._arguments[position] = 8 * (self._append(*value) - 1)
                self._routine_places.append(position)
            elif value >= _LOWEST_SCRATCH:
                self._point_to_scratch(position, value, self.round)
        return start

    def _point_to_scratch(self, position: int, argument: int, round_: int) -> None:
        piece = int((argument - _LOWEST_SCRATCH) // (1 << SLOT_SHIFT))
        self._arguments[position] = argument - ((_FIRST_SCRATCH_SLOT + piece) << SLOT_SHIFT)
        self._scratch_places.append((position, piece))
        self._scratch[piece].include(round_)

    @functools.cached_property
    def _slot_places(self) -> list[tuple[int, int, int]]:
        """(position, slot, offset) for each argument that is relative to a slot."""
        found = [divmod(argument + _HALF_A_SLOT, 1 << SLOT_SHIFT) for argument in self._arguments]
        return [
            (position, slot - len(Frame), offset - _HALF_A_SLOT)
            for position, (slot, offset) in enumerate(found)
            if slot >= len(Frame)
        ]

    def include(self, part: "Recording", values: Sequence[int]) -> None:
        """Add the rounds of a whole `part`, with an argument or a number for each of its slots.

        It is quicker than emitting them again, so an operator keeps parts that serve many sizes.
        """
        arguments, start, pieces = self._arguments, len(self._arguments), len(self._scratch)
        counters, first, last = (self._counters - 1) * COUNTER_WORDS, self.round, len(part._rounds) - 1
        arguments += part._arguments
        for position in part._routine_places:
            arguments[start + position] += 8 * start
            self._routine_places.append(start + position)
        self._scratch += [
            Lifetime(each.size, each.first + first, each.last + first) for each in part._scratch
        ]
        self._scratch_places += [
            (start + position, pieces + piece) for position, piece in part._scratch_places
        ]
        for position, slot, offset in part._slot_places:
            arguments[start + position] = value = values[slot] + offset
            if value >= _LOWEST_SCRATCH:
                self._point_to_scratch(start + position, value, first)
                self._scratch[self._scratch_places[-1][1]].include(first + last)
        self._rounds += [[] for _ in range(first + last + 1 - len(self._rounds))]
        for own, queues in zip(self._rounds[first:], part._rounds, strict=False):
            own += [
                Queue(
                    q.kernel, q.arguments + start, *q[2:-3], q.claimed + counters, q.done + counters, q.cycles
                )
                for q in queues
            ]
        self._counters += part._counters - 1
        self.cycles += part.cycles
        self.kept.append(part)
        self.finish_rounds()

    def _new_counter(self) -> int:
        self._counters += 1
        return (self._counters - 1) * COUNTER_WORDS

    @property
    def useful_threads(self) -> int:
        """How many can work at once, and have enough to do."""
        widest = max(map(len, self._rounds), default=1)
        return max(1, min(self.threads, widest, int(self.cycles // _WORTH_A_MEMBER)))

    @functools.cached_property
    def _draft(self) -> _Draft:
        rounds = [queues for queues in self._rounds if queues]
        sizes = [len(queues) * len(Queue._fields) for queues in rounds]
        *_, start = starts = [*itertools.accumulate(sizes, initial=Program.ROUND_STARTS + len(rounds) + 1)]
        words: list[Any] = [self._counters, 0, len(rounds), *starts]
        for queue in itertools.chain.from_iterable(rounds):
            words += (queue.kernel, start + queue.arguments, *queue[2:])
        words += self._arguments
        for position in self._routine_places:
            words[start + position] += (Frame.PROGRAM << SLOT_SHIFT) + 8 * start
        symbols = [(position, word.place) for position, word in enumerate(words) if isinstance(word, Symbol)]
        for position, _ in symbols:
            words[position] = 0
        scratch = np.array(self._scratch_places, np.int64).reshape(-1, 2) + (start, 0)  # noqa: RUF005
        return _Draft(np.array(words, np.int64), np.array(symbols, np.int64).reshape(-1, 2).T, scratch.T)

    def finish(self, values: Sequence[Any] = ()) -> tuple[memory.Array, int]:
        """The program that the scheduler runs, and the bytes of its workspace. Nothing can be added then.

        `values` are those of a replay of the symbols' tape.
        """
        words, (positions, places), (scratch_positions, pieces) = self._draft
        offsets, size = place(self._scratch, [value_of(each.size, values) for each in self._scratch])
        program = words.copy()
        program[Program.COUNTERS_AT] = size // 8
        program[positions] = [values[each] for each in places.tolist()]
        program[scratch_positions] += np.array(offsets, np.int64)[pieces] + (Frame.WORKSPACE << SLOT_SHIFT)
        return program, size + 8 * COUNTER_WORDS * self._counters
