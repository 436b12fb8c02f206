"""Recording one direction of a layer: its scratch memory and the recurrence kernel's arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from recurra.cpu.matmul.narrowing import table_bytes
from recurra.cpu.rnn.kernel import recurrence
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.plan import Plan
from recurra.cpu.tokens import Tokens
from recurra.descriptors.checks import NARROW, sum_type
from recurra.descriptors.rnn import RNNDescriptor
from recurra.jit.compiler import kernel
from recurra.runtime.job import LONGEST_TASK, Recording
from recurra.runtime.memory import LINE, Arena, padded_stride, round_up

_PAGE = 4096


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

    def __init__(
        self, layout: StepLayout, plan: Plan, sequences: Sequences, descriptor: RNNDescriptor
    ) -> None:
        self.layout, self.plan, self._sum_type = layout, plan, sum_type(descriptor.dtype)
        itemsize, rows = layout.itemsize, -(-sequences.batch // plan.groups)
        batch = sequences.batch if descriptor.algo == "persist_dynamic" else 0
        self.kernel = kernel(recurrence, layout.step, descriptor.dtype, batch, bool(sequences.resets))
        self._arguments = sequences._asdict() | {"groups": plan.groups, "group_rows": rows}
        self._arguments |= {"parts": plan.parts, "ahead": plan.ahead, "x.order": 0}

        self._task, self._group = Arena(2 * LINE), Arena(2 * LINE)
        for index, width in enumerate(layout.step.state_widths):
            self._group.reserve(f"carried{index}", 2 * rows * padded_stride(width, itemsize) * itemsize)
        self.state_bytes = round_up(self._group.size, _PAGE)  # at the start of each group's memory
        self._group.reserve("local", rows * padded_stride(layout.step.local_width, itemsize) * itemsize)
        heights = {matrix: rows * (plan.ahead if matrix is layout.ahead else 1) for matrix in layout.matrices}
        tables = [table_bytes(matrix.panels, height) for matrix, height in heights.items()]
        self._task.reserve("rows", max(tables, default=1))
        if layout.ahead and descriptor.dtype in NARROW:
            stride = self._arguments["wide.stride"] = padded_stride(layout.ahead.panels.depth, itemsize)
            self._task.reserve("wide", heights[layout.ahead] * stride * itemsize)
        results, sharers = (self._group, 1) if layout.step.by_rows else (self._task, plan.parts)
        for matrix, height in heights.items():
            stride = padded_stride(layout.most_columns(matrix, sharers), itemsize)
            results.reserve(f"{matrix.name}.results", height * stride * itemsize)
            self._arguments |= {f"{matrix.name}.stride": stride, f"{matrix.name}.depth": matrix.panels.depth}
        # Prefetchers run on to the end of a page, and would take lines from the thread that writes them.
        self._arguments["task_bytes"] = round_up(self._task.size, _PAGE)
        self._arguments["group_bytes"] = round_up(self._group.size, _PAGE)

    @property
    def carried_bytes(self) -> int:
        """The size of the memory in which states pass from step to step, and from range to range."""
        return self.plan.groups * self._arguments["group_bytes"]

    def carried_states(self, carried: int) -> Tokens:
        """The states in that memory, as a row of `state_bytes` for each group."""
        return Tokens(carried, self._arguments["group_bytes"] // self.layout.itemsize, self._sum_type)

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
        plan, ticks = self.plan, len(self.layout.step.ticks)
        owners = plan.groups * plan.parts if plan.parts > 1 else recording.threads
        scratch = recording.named(("tasks", lane), owners * self._arguments["task_bytes"])
        phase_steps = round_up(max(1, int(LONGEST_TASK // plan.cycles)), plan.ahead)
        phases = -(-len(steps) // phase_steps)
        if plan.parts > 1:
            phases = len(steps) * ticks - (len(steps) - 1) * self.layout.step.wraps_round
        arguments = {**self._arguments, **self._task.at(scratch), **self._group.at(carried), **arrays}
        arguments |= {"first_step": steps.start, "end_step": steps.stop}
        arguments |= {"descending": int(descending), "phase_ticks": phase_steps * ticks}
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
