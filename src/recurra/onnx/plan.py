"""A model as our regions and ONNX Runtime's turns between them, for inputs of about one size."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from recurra.onnx import lowering
from recurra.onnx.leftovers import Leftovers, Segment
from recurra.onnx.options import Options
from recurra.onnx.partition import Partition
from recurra.onnx.regions import Region, Shared
from recurra.onnx.survey import Seen, Survey
from recurra.runtime.memory import Array

log = logging.getLogger("recurra")

_REACH = 8  # a plan serves inputs that are up to this many times larger or smaller than those it was made for


def check_terminate(run_options: Any) -> None:
    """Raise ONNX Runtime's own kind of error if the options say to stop."""
    if run_options and run_options.terminate:
        raise Fail("the run was stopped, as the terminate flag of its options is set") from None


class Plan:
    """`steps` are in order, and there are none if the whole model stays with ONNX Runtime.

    `reasons` say why each node does that stays there.
    """

    def __init__(self, survey: Survey, seen: Seen, partition: Partition) -> None:
        model = self._model = survey.model
        self._inputs = {
            v.name: (survey.dtype(v.name), seen.shapes[v.name], survey.declared[v.name]) for v in model.inputs
        }
        self._survey, self._seen, self._partition = survey, seen, partition
        self._switches = {name: seen.values[name].copy() for name in survey.switches * bool(model.conditions)}
        self.reasons = partition.reasons
        self.steps: list[Region | Segment] = []
        ours = {node for turn in partition.turns if turn.is_ours for node in turn.nodes}
        self.taken = [node for node in model.in_order(ours) if not partition.sizes.issuperset(node.writes)]

    def divide(self, shared: Shared, options: Options, sessions: dict[Any, Leftovers]) -> None:
        """Make the steps. Plans that leave ONNX Runtime the same turns share one of its `sessions`."""
        survey, turns, sizes = self._survey, self._partition.turns, self._partition.sizes
        if any(turn.is_ours for turn in turns):
            theirs = [turn for turn in turns if not turn.is_ours]
            ranks = [len(self._seen.shapes.get(name, ())) for turn in theirs for name in turn.reads]
            key = (*ranks, *((*turn.nodes, *turn.reads, *turn.writes) for turn in theirs))
            if theirs and key not in sessions:
                sessions[key] = Leftovers(survey, self._seen, theirs, options)
            numbers = iter(range(len(theirs)))
            self.steps = [
                Region(survey, sizes, shared, *turn[1:])
                if turn.is_ours
                else Segment(sessions[key], next(numbers), turn, self._model.conditions)
                for turn in turns
            ]
        last_read = {name: step for step in self.steps for name in step.reads}
        self._course = [
            (
                step.run,
                [name for name in step.reads if last_read[name] is step and name not in self._model.outputs],
            )
            for step in self.steps
        ]
        self._unmade = [name for name in self._model.outputs if name not in self._model.producer]
        del self._seen, self._partition
        for node in self._model.nodes:
            if node.operator in lowering.LAYERS and node in self.taken:
                log.info("recurra takes %s %r", node.proto.op_type, node.name)
            elif node.operator in lowering.LAYERS and node in self.reasons:
                log.info(
                    "%s %r stays with ONNX Runtime: %s", node.proto.op_type, node.name, self.reasons[node]
                )

    def give_up(self, reason: str) -> None:
        """Leave the whole model to ONNX Runtime after all."""
        self.reasons |= dict.fromkeys(self.taken, reason)
        self.steps, self.taken, self._course = [], [], []

    def covers(self, feeds: Mapping[str, Array]) -> bool:
        """Whether the feeds are valid, and like those that it was made for."""
        for name, (dtype, shape, declared) in self._inputs.items():
            x, size = feeds[name], max(1, math.prod(shape))
            if (
                x.dtype != dtype
                or x.ndim != len(shape)
                or not size <= _REACH * max(1, x.size) <= _REACH**2 * size
            ):
                return False
            if any(
                isinstance(fixed, int) and fixed != found
                for fixed, found in zip(declared, x.shape, strict=False)
            ):
                return False
        # Steps check the conditions that they compute, but an input can be one itself.
        unchecked = self._switches.keys() & (self._model.conditions if self.steps else self._switches)
        return all(np.array_equal(feeds[name], self._switches[name]) for name in unchecked)

    def run(
        self, names: Sequence[str], values: dict[str, Array], threads: int, run_options: Any
    ) -> list[Array] | None:
        """`values` start as the feeds, as dense arrays. None if there are no steps."""
        if not self._course:
            return None
        for run, finished in self._course:
            if run_options:
                check_terminate(run_options)
            run(values, threads, run_options)
            for name in finished:
                del values[name]
        for name in self._unmade:
            values[name] = np.array(values[name] if name in values else self._model.stored(name))
        return [values[name] for name in names]

    def seconds(self, values: dict[str, Array], threads: int) -> list[float]:
        """Of each step, in one run."""
        times = [time.perf_counter()]
        for step in self.steps:
            step.run(values, threads, None)
            times.append(time.perf_counter())
        return np.diff(times).tolist()
