"""All of ONNX Runtime's turns as one session, so that they share one thread pool and one arena.

Each turn is a leaf of a tree of If nodes, and an input says which to run. Turns pass their values through
a common set of slots, so that a run costs the same however many turns there are.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from recurra.onnx.model import untyped
from recurra.onnx.options import Options
from recurra.onnx.partition import Turn
from recurra.onnx.regions import Diverged
from recurra.onnx.survey import Seen, Survey
from recurra.runtime.memory import Array
from recurra.runtime.pool import own_team

_TURN = "recurra/turn"


def _slots(prefix: str, kinds: Sequence[Hashable]) -> list[str]:
    """A name for each value, which the values of its kind in other turns share."""
    counts, names = Counter[Hashable](), []
    for kind in kinds:
        names.append(f"recurra/{prefix}/{kind}/{counts[kind]}")
        counts[kind] += 1
    return names


def _identity(source: str, name: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [name])


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


class Leftovers:
    """Raises a ValueError if a turn would hand over what is not a plain tensor."""

    def __init__(self, survey: Survey, seen: Seen, turns: Sequence[Turn], options: Options) -> None:
        self._turns, model = turns, survey.model
        if odd := [
            name for turn in turns for name in turn.reads + turn.writes if name not in survey.elements
        ]:
            raise ValueError(f"{odd[0]!r} would be handed over, and is not a tensor of plain numbers")
        self._dtypes: dict[str, np.dtype[Any]] = {}  # of the output slots
        self.inputs: list[list[str]] = []
        self.outputs: list[list[str]] = []
        declared, self.idle = [], dict[str, Array]()
        for turn in turns:
            kinds = [(survey.elements[name], len(seen.shapes[name])) for name in turn.reads]
            self.inputs.append(_slots("input", kinds))
            for slot, name, (element, rank) in zip(self.inputs[-1], turn.reads, kinds, strict=True):
                if slot not in self.idle:
                    self.idle[slot] = np.zeros([0] * rank, survey.dtype(name))
                    declared.append(helper.make_tensor_value_info(slot, element, [None] * rank))
            self.outputs.append(_slots("output", [survey.elements[name] for name in turn.writes]))
            self._dtypes |= {
                slot: survey.dtype(name) for slot, name in zip(self.outputs[-1], turn.writes, strict=True)
            }
        self._numbers = itertools.count()
        nodes = self._choosing(range(len(turns)), "")
        declared.append(helper.make_tensor_value_info(_TURN, TensorProto.FLOAT, []))
        constants = [name for turn in turns for node in turn.nodes for name in node.reads]
        self._session = options.start(model.part(nodes, declared, untyped(self._dtypes), constants), "part")
        self.run = self._session._sess.run  # without the checks of its Python wrapper

    def _choosing(self, numbers: range, suffix: str) -> list[onnx.NodeProto]:
        """Nodes that run one of these turns, and give each output slot under its name plus `suffix`."""
        if len(numbers) == 1:
            turn, inputs, outputs = self._turns[numbers[0]], self.inputs[numbers[0]], self.outputs[numbers[0]]
            unused = {slot: np.zeros(0, dtype) for slot, dtype in self._dtypes.items() if slot not in outputs}
            return [
                *map(_identity, inputs, turn.reads),
                *(node.proto for node in turn.nodes),
                *(_identity(name, slot + suffix) for name, slot in zip(turn.writes, outputs, strict=True)),
                *(_constant(slot + suffix, empty) for slot, empty in unused.items()),
            ]
        half, own, branches = len(numbers) // 2, f"recurra/choice{next(self._numbers)}", dict[str, Any]()
        for side, part in (("then_branch", numbers[:half]), ("else_branch", numbers[half:])):
            results = [
                helper.make_tensor_value_info(
                    f"{slot}/{own}/{side}", helper.np_dtype_to_tensor_dtype(dtype), None
                )
                for slot, dtype in self._dtypes.items()
            ]
            branches[side] = helper.make_graph(self._choosing(part, f"/{own}/{side}"), side, [], results)
        return [
            _constant(f"{own}/middle", np.array(numbers[half], np.float32)),
            helper.make_node("Less", [_TURN, f"{own}/middle"], [own]),
            helper.make_node("If", [own], [slot + suffix for slot in self._dtypes], **branches),
        ]


class Segment:
    """One of those turns."""

    def __init__(self, leftovers: Leftovers, number: int, turn: Turn, conditions: dict[str, bool]) -> None:
        self.nodes, self.reads, self.writes, self._run = turn.nodes, turn.reads, turn.writes, leftovers.run
        self._inputs = list(zip(leftovers.inputs[number], turn.reads, strict=True))
        self._outputs = leftovers.outputs[number]
        self._idle = leftovers.idle | {_TURN: np.array(number, np.float32)}
        self._conditions = [(name, conditions[name]) for name in turn.writes if name in conditions]

    def run(self, values: dict[str, Array], _: int, run_options: Any) -> None:
        own_team().rest()
        feeds = self._idle | {slot: values[name] for slot, name in self._inputs}
        values.update(zip(self.writes, self._run(self._outputs, feeds, run_options), strict=True))
        for name, expected in self._conditions:
            if values[name].item() != expected:
                raise Diverged
