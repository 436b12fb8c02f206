"""The records that Python and the generated scheduler share. All fields are 64-bit words."""

from enum import IntEnum
from typing import NamedTuple

# An argument is a frame slot, shifted left by this, plus an offset from the address in that slot.
SLOT_SHIFT = 50
# Counters get two cache lines each, since processors fetch lines in pairs.
COUNTER_WORDS = 16
# A launch's outcome is this, 0 if the job is done, or the number with which a kernel stopped it.
PAUSED = -1


class Frame(IntEnum):
    """The start of the table that describes one run of a job. The job's own slots follow."""

    ZERO = 0  # so that an absolute address or a plain number is an argument too
    WORKSPACE = 1
    PROGRAM = 2
    THREADS = 3
    TEAM = 4
    RESUMING = 5


class Program(IntEnum):
    """The start of a job's program. After it come queues, then their arguments."""

    COUNTERS = 0  # how many there are; the first holds the launch's outcome
    COUNTERS_AT = 1  # their offset in the workspace
    ROUNDS = 2
    ROUND_STARTS = 3  # ROUNDS + 1 offsets of queues


class Queue(NamedTuple):
    """The tasks of one group that one thread should run."""

    kernel: int
    arguments: int  # offset in the program
    group: int
    first_task: int
    tasks: int  # in each phase
    group_tasks: int  # in each phase, over all of the group's queues
    phases: int
    claimed: int  # offset of this queue's counter
    done: int  # offset of the group's counter
    cycles: int  # estimate for one task
