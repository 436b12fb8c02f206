"""Finding or making the plan for a run."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra import graph
from recurra.onnx.leftovers import Leftovers
from recurra.onnx.model import Model
from recurra.onnx.options import Options
from recurra.onnx.partition import Partition
from recurra.onnx.plan import Plan, check_terminate, log
from recurra.onnx.regions import Region, Shared
from recurra.onnx.survey import Refused, Survey
from recurra.runtime import machine
from recurra.runtime.call import Signatures
from recurra.runtime.memory import Array

_Found = tuple[Plan, list[Array] | None]  # with the results of its run

_MOST_PLANS = 16
_SMALL_MODEL = 8 << 20  # bytes of weights; Winograd's forms of them take up to nine times as many
_GUESSED_LENGTH = 64


class Planner:
    """`latest` is the plan of the latest run, or None."""

    def __init__(self, model: Model, options: Options, takes_all: bool, allow_tf32: bool) -> None:
        self.survey, self._options, self._takes_all = Survey(model, options), options, takes_all
        self.inputs = [value.name for value in model.inputs]
        if odd := [name for name in self.inputs if name not in self.survey.elements]:
            raise ValueError(f"its input {odd[0]!r} is not a tensor of plain numbers")
        self._switches = self.survey.switches * any(node.operator == "If" for node in model.nodes)
        self._threads = min(options.threads, machine.available_cpus())
        is_large = sum(each.nbytes for each in model.weights.values()) > _SMALL_MODEL
        self._shared, self._sessions = (
            Shared(allow_tf32, graph.Packed(is_large)),
            dict[Any, Leftovers](),
        )
        self._plans: list[Plan] = []
        self._chosen: Signatures[Plan] = Signatures()
        self._planning, self._whole = threading.Lock(), None
        self.latest: Plan | None = None
        self.failure = ""  # why no plan can be made

    @property
    def threads(self) -> int:
        return self._threads or machine.get_num_threads()

    def whole(self) -> Any:
        """ONNX Runtime's session for the whole model, which is loaded when it is first needed."""
        with self._planning:
            self._whole = self._whole or self._options.start(self.survey.model.whole(), "whole")
        return self._whole

    def dense(self, feeds: Mapping[str, Any]) -> dict[str, Array] | None:
        """As kernels read them. None unless there is one NumPy array for each input, and nothing else."""
        if len(feeds) != len(self.inputs) or not all(
            isinstance(feeds.get(n), np.ndarray) for n in self.inputs
        ):
            return None
        return {name: np.asarray(x, x.dtype.newbyteorder("="), "C") for name, x in feeds.items()}

    def _signature(self, feeds: Mapping[str, Any]) -> tuple[Any, ...] | None:
        signature: list[Any] = [len(feeds)]
        for name in self.inputs:
            if not isinstance(x := feeds.get(name), np.ndarray):
                return None
            signature += x.shape, x.strides, x.dtype
        for name in self._switches:
            signature.append(feeds[name].tobytes())
        return tuple(signature)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], run_options: Any) -> list[Array] | None:
        """None if the feeds are for ONNX Runtime's own `run`."""
        if known := self._chosen.get(signature := self._signature(feeds)):  # only dense feeds are kept there
            self.latest = known
            if not known.steps:  # the feeds are checked, and skipping its own checks repays the look-up
                return (self._whole or self.whole())._sess.run(names, feeds, run_options)
            try:
                return known.run(names, {**feeds}, self._threads or machine.get_num_threads(), run_options)
            except Exception:  # ONNX Runtime's errors have no common base, and the search finds the cause
                check_terminate(run_options)
        if (values := self.dense(feeds)) is None:
            return None
        tried = {known}
        if not (found := self._try_plans(names, values, tried, run_options)):
            with self._planning:  # another thread may have made one meanwhile
                found = self._try_plans(names, values, tried, run_options)
                found = found or self._try_a_new_plan(names, values, run_options)
        self.latest, results = found or (None, None)
        if found and all(x.flags.c_contiguous and x.dtype.isnative for x in feeds.values()):
            self._chosen.keep(signature, found[0])
        return results

    def _try_plans(
        self, names: Sequence[str], values: dict[str, Array], tried: set[Plan | None], run_options: Any
    ) -> _Found | None:
        for plan in self._plans:
            if plan not in tried and plan.covers(values):
                tried.add(plan)
                try:
                    return plan, plan.run(names, values.copy(), self.threads, run_options)
                except Exception as error:
                    check_terminate(run_options)
                    log.debug("a plan does not suit these inputs: %r", error)
        return None

    def _try_a_new_plan(
        self, names: Sequence[str], values: dict[str, Array], run_options: Any
    ) -> _Found | None:
        """Bad feeds get ONNX Runtime's own error here."""
        if self.failure or len(self._plans) >= _MOST_PLANS:
            return None
        plan = results = None
        try:
            plan = self.make(values, run_options)
            plan.divide(self._shared, self._options, self._sessions)
            results = plan.run(names, values.copy(), self.threads, run_options)
        except Refused as refusal:
            raise refusal.args[0] from None
        except Exception as error:
            check_terminate(run_options)
            if self._takes_all:
                raise
            log.info("the whole model stays with ONNX Runtime: %s", error)
            if not plan:
                self.failure = str(error) or repr(error)
                return None
            plan.give_up(str(error))
        self._plans.append(plan)
        return plan, results

    def make(self, values: Mapping[str, Array], run_options: Any = None) -> Plan:
        survey = self.survey
        seen = survey.look(values, run_options)
        while inner := survey.following(seen):
            survey, seen = inner, inner.look(values, run_options)
        return Plan(survey, seen, Partition(survey, seen, self._shared, self.threads, self._takes_all))

    def forget_sizes(self) -> None:
        """Make the next run cost what one with new sizes does, for the benchmark."""
        self._chosen.clear()
        for step in (step for plan in self._plans for step in plan.steps if isinstance(step, Region)):
            step.forget_sizes()

    def guess(self) -> Plan | None:
        """A plan for feeds of ones, whose open sizes are 1 on the first axis and moderate on others."""
        feeds = {}
        for name in self.inputs:
            declared = enumerate(self.survey.declared[name])
            shape = [
                size if isinstance(size, int) else _GUESSED_LENGTH if axis else 1 for axis, size in declared
            ]
            feeds[name] = np.ones(shape, self.survey.dtype(name))
        try:
            return self.make(feeds)
        except Exception:  # the model refuses such feeds
            return None
