"""What `recurra explain` prints."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recurra.onnx.model import Node
from recurra.onnx.plan import Plan
from recurra.onnx.regions import Region

_OPERATORS_SHOWN = 6


def _counted(nodes: Iterable[Node]) -> str:
    counts = Counter(node.proto.op_type for node in nodes).most_common()
    shown = [f"{count} {operator}" for operator, count in counts[:_OPERATORS_SHOWN]]
    rest = sum(count for _, count in counts[_OPERATORS_SHOWN:])
    return ", ".join(shown + [f"{rest} more"] * bool(rest))


class Part(NamedTuple):
    """One turn of a run. `operators` counts its nodes."""

    is_ours: bool
    seconds: float
    operators: str


class Explanation(NamedTuple):
    """`parts` are in the order in which they run. `left` has the nodes that stayed behind, by the reason."""

    parts: list[Part]
    left: dict[str, str]

    @staticmethod
    def of_whole(reason: str) -> Explanation:
        return Explanation([], {reason: "the whole model"})

    @staticmethod
    def of(plan: Plan, runs: Sequence[Sequence[float]]) -> Explanation:
        taken, left = set(plan.taken), defaultdict(list)
        parts = []
        for step, seconds in zip(plan.steps, zip(*runs, strict=True), strict=True):
            is_ours = isinstance(step, Region)
            nodes = [node for node in step.nodes if node in (taken if is_ours else plan.reasons)]
            parts.append(Part(is_ours, statistics.median(seconds), _counted(nodes) or "arithmetic on shapes"))
        for node, reason in plan.reasons.items():
            left[reason].append(node)
        return Explanation(parts, {reason: _counted(nodes) for reason, nodes in left.items()})

    @property
    def our_share(self) -> float:
        total = sum(part.seconds for part in self.parts)
        return total and sum(part.seconds for part in self.parts if part.is_ours) / total

    def __str__(self) -> str:
        total = sum(part.seconds for part in self.parts)
        lines = [
            f"{'recurra' if part.is_ours else 'ONNX Runtime':<12} {1e3 * part.seconds:9.3f} ms "
            f"{part.seconds / total:4.0%}  {part.operators}"
            for part in self.parts
        ]
        regions = sum(part.is_ours for part in self.parts)
        lines += [f"{regions} region(s) on recurra's kernels, with {self.our_share:.0%} of the time"]
        lines += ["", "Left to ONNX Runtime:"] * bool(self.left)
        return "\n".join(lines + [f"  {nodes}: {reason}" for reason, nodes in self.left.items()])
