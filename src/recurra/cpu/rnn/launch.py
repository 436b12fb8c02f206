"""Recording one direction of a layer: its scratch memory and the recurrence kernel's arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from recurra.cpu.multiply import Rows
from recurra.cpu.rnn.kernel import recurrence
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.plan import Plan
from recurra.cpu.tokens import Tokens
from recurra.jit.compiler import kernel
from recurra.runtime.job import LONGEST_TASK, Recording
from recurra.runtime.memory import LINE, Arena, padded_stride, round_up


class Sequences(NamedTuple):
    """A batch's shape, and the addresses of its run-time tables or 0 where it has none."""

    steps: int
    batch: int
    offsets: int  # the first token of each step, and the number of tokens
    resets: int  # a byte for each token
    calls: int  # a slot that counts calls, so that single steps too read weights in alternate orders


class States(NamedTuple):
    """For each state, where a row finds it at its start and after a reset, and leaves it at its end."""

    initial: Sequence[Tokens]
    restart: Sequence[Tokens]
    final: Sequence[Tokens]


class Launch:
    """A step, a plan and a batch, ready to be recorded for any direction and range of steps."""

    def __init__(self, layout: StepLayout, plan: Plan, sequences: Sequences, fixed_batch: bool) -> None:
        self.layout, self.plan = layout, plan
        itemsize, rows = layout.itemsize, -(-sequences.batch // plan.groups)
        batch = sequences.batch if fixed_batch else 0
        self.kernel = kernel(recurrence, layout.step, itemsize, batch, bool(sequences.resets))
        self._arguments = sequences._asdict() | {"groups": plan.groups, "group_rows": rows}
        self._arguments |= {"parts": plan.parts, "ahead": plan.ahead}

        self._task, self._group = Arena(2 * LINE), Arena(2 * LINE)
        self._task.reserve("rows", plan.ahead * rows * Rows.ENTRY_BYTES)
        for matrix in layout.matrices:
            stride = padded_stride(layout.most_columns(matrix, plan.parts), itemsize)
            height = rows * (plan.ahead if matrix is layout.ahead else 1)
            self._task.reserve(f"{matrix.name}.results", height * stride * itemsize)
            self._arguments |= {f"{matrix.name}.stride": stride, f"{matrix.name}.depth": matrix.panels.depth}
        for index, width in enumerate(layout.step.state_widths):
            self._group.reserve(f"carried{index}", 2 * rows * padded_stride(width, itemsize) * itemsize)
        self._group.reserve("local", rows * padded_stride(layout.step.local_width, itemsize) * itemsize)
        # Prefetchers run on to the end of a page, and would take lines from the thread that writes them.
        self._arguments["task_bytes"] = round_up(self._task.size, 4096)
        self._arguments["group_bytes"] = round_up(self._group.size, 4096)

    @property
    def carried_bytes(self) -> int:
        """The size of the memory in which states pass from step to step, and from range to range."""
        return self.plan.groups * self._arguments["group_bytes"]

    def record(
        self,
        recording: Recording,
        steps: range,
        descending: bool,
        states: States,
        arrays: Mapping[str, int],
        carried: int,
        lane: Hashable,
    ) -> None:
        """Record the `steps`-th steps taken. Launches that run side by side need different `lane`s."""
        plan, stages = self.plan, len(self.layout.step.stages)
        owners = plan.groups * plan.parts if plan.parts > 1 else recording.threads
        scratch = recording.scratch(("tasks", lane), owners * self._arguments["task_bytes"])
        phase_steps = round_up(max(1, int(LONGEST_TASK // plan.cycles)), plan.ahead)
        phases = -(-len(steps) // phase_steps)
        if plan.parts > 1:
            phases = len(steps) * stages - (len(steps) - 1) * self.layout.step.wraps_round
        arguments = {**self._arguments, **self._task.at(scratch), **self._group.at(carried), **arrays}
        arguments |= {"first_step": steps.start, "end_step": steps.stop}
        arguments |= {"descending": int(descending), "phase_ticks": phase_steps * stages}
        for name, arrays_of_states in states._asdict().items():
            for index, tokens in enumerate(arrays_of_states):
                arguments |= tokens.arguments(f"{name}{index}")
        recording.add(
            self.kernel,
            arguments,
            cycles=plan.cycles * len(steps) * plan.groups * plan.parts,
            tasks=plan.parts,
            phases=phases,
            groups=plan.groups,
        )
