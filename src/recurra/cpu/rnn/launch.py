"""Emitting one direction of a layer: its scratch memory and the recurrence kernel's arguments."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recurra.cpu import tokens
from recurra.cpu.matmul.narrowing import table_bytes
from recurra.cpu.rnn.batch import Batch, Shape
from recurra.cpu.rnn.kernel import recurrence
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.plan import Hardware, Plan, plans
from recurra.cpu.tokens import Tokens
from recurra.descriptors.checks import NARROW
from recurra.descriptors.rnn import RNNDescriptor
from recurra.jit.compiler import kernel
from recurra.runtime import machine
from recurra.runtime.memory import LINE, Arena, padded_stride, round_up
from recurra.runtime.program import COUNTER_WORDS
from recurra.runtime.recording import LONGEST_TASK

_PAGE = 4096


def plans_for(layout: StepLayout, descriptor: RNNDescriptor, shape: Shape, threads: int) -> list[Plan]:
    hardware, mean_rows = Hardware(threads, machine.cache_bytes()), -(-shape.tokens // shape.steps)
    return plans(layout, descriptor.directions, shape.steps, mean_rows, descriptor.algo, hardware)


def _carried_states(layout: StepLayout, rows: int) -> Arena:
    """The start of a group's memory. Steps write the two halves of each state in turn."""
    arena = Arena(2 * LINE)
    for index, width in enumerate(layout.step.state_widths):
        arena.reserve(f"carried{index}", 2 * rows * padded_stride(width, layout.itemsize) * layout.itemsize)
    return arena


def state_bytes(layout: StepLayout, rows: int) -> int:
    """Of the states that a group of `rows` carries from step to step."""
    return _carried_states(layout, rows).size


class Boundaries(NamedTuple):
    """For each state, where a row finds it at its start and after a reset, and leaves it at its end."""

    initial: Sequence[Tokens]
    restart: Sequence[Tokens]
    final: Sequence[Tokens]
    resets: Tokens | None
    replaces_initial: bool  # a reset at step 0 lies between the initial state and the first step taken


class Launch:
    """A direction of a layer with its plan and its memory, emitted for one range of steps after another."""

    def __init__(
        self, batch: Batch, descriptor: RNNDescriptor, layout: StepLayout, plan: Plan,
        descending: bool, boundaries: Boundaries,
    ) -> None:  # fmt: skip
        self.layout, self.plan, self._recording = layout, plan, batch.recording
        self._steps, self._descending = batch.shape.steps, descending
        itemsize, rows = layout.itemsize, -(-batch.shape.rows // plan.groups)
        fixed_rows = batch.shape.rows if descriptor.algo == "persist_dynamic" else 0
        self._kernel = kernel(
            recurrence,
            layout.step,
            descriptor.dtype,
            fixed_rows,
            bool(boundaries.resets),
            bool(batch.tables.places),
        )
        arguments = {"steps": self._steps, "batch": batch.shape.rows, "offsets": batch.tables.offsets}
        arguments |= {"groups": plan.groups, "group_rows": rows, "parts": plan.parts}
        arguments |= {"input_steps": plan.input_steps, "descending": int(descending)}
        arguments["places"] = batch.tables.places
        arguments["replaces_initial"] = int(boundaries.replaces_initial)
        arguments |= boundaries.resets.arguments("resets") if boundaries.resets else {}
        for name in ("initial", "restart", "final"):
            for index, state in enumerate(getattr(boundaries, name)):
                arguments |= state.arguments(f"{name}{index}")

        task, group = Arena(2 * LINE), _carried_states(layout, rows)
        group.reserve("local", rows * padded_stride(layout.step.local_width, itemsize) * itemsize)
        heights = {m: rows * (plan.input_steps if m is layout.input_matrix else 1) for m in layout.matrices}
        task.reserve("rows", max([table_bytes(m.panels, height) for m, height in heights.items()], default=1))
        if layout.input_matrix and descriptor.dtype in NARROW:
            stride = arguments["wide.stride"] = padded_stride(layout.input_matrix.panels.depth, itemsize)
            task.reserve("wide", heights[layout.input_matrix] * stride * itemsize)
        results, sharers = (group, 1) if layout.step.by_rows else (task, plan.parts)
        for matrix, height in heights.items():
            stride = padded_stride(layout.most_columns(matrix, sharers), itemsize)
            results.reserve(f"{matrix.name}.results", height * stride * itemsize)
            arguments |= {f"{matrix.name}.stride": stride, f"{matrix.name}.depth": matrix.panels.depth}
        # Prefetchers run on to the end of a page, and would take lines from the thread that writes them.
        task_bytes, group_bytes = round_up(task.size, _PAGE), round_up(group.size, _PAGE)
        owners = plan.groups * plan.parts if plan.parts > 1 else self._recording.threads
        arguments |= task.at(self._recording.scratch(owners * task_bytes)) | {"task_bytes": task_bytes}
        arguments |= group.at(self._recording.scratch(plan.groups * group_bytes)) | {
            "group_bytes": group_bytes
        }
        turns = np.zeros((self._recording.threads, COUNTER_WORDS), np.int64)
        self._arguments = arguments | {"turns": self._recording.constant(turns)}

    def copy_states(self, checkpoint: Tokens, restores: bool) -> None:
        """Emit a round that copies the carried states to a checkpoint, or back."""
        stride = self._arguments["group_bytes"] // self.layout.itemsize
        carried = Tokens(self._arguments["carried0"], stride, checkpoint.dtype)
        result, source = (carried, checkpoint) if restores else (checkpoint, carried)
        tokens.add(self._recording, result, [source], range(self.plan.groups), checkpoint.stride)
        self._recording.next_round()

    def emit(self, times: range, arrays: Mapping[str, Tokens], weights: Mapping[str, int]) -> None:
        """Emit a round with the steps at `times`. `arrays` are those that the step reads and records."""
        plan, step = self.plan, self.layout.step
        first = self._steps - times.stop if self._descending else times.start
        phase_steps = round_up(max(1, int(LONGEST_TASK // plan.cycles)), plan.input_steps)
        phases = -(-len(times) // phase_steps)
        if plan.parts > 1:
            phases = len(times) * len(step.ticks) - (len(times) - 1) * step.wraps_round
        arguments = {**self._arguments, **weights, "first_step": first, "end_step": first + len(times)}
        arguments["phase_ticks"] = phase_steps * len(step.ticks)
        for name, rows in arrays.items():
            arguments |= rows.arguments(name)
        cycles = plan.cycles * len(times) * plan.groups * plan.parts
        self._recording.add(
            self._kernel, arguments, cycles=cycles, tasks=plan.parts, phases=phases, groups=plan.groups
        )
        self._recording.next_round()
