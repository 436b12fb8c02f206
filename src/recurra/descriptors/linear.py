"""Linear maps as programs: lists of weighted sums, which share work that a matrix would repeat."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

type Term = tuple[Any, int]  # a factor, and the number of a value
type Name = int | None  # the number of a value, or None for zero


@dataclass(frozen=True, eq=False)
class Program:
    """Values are numbered: first the inputs, and then each of `sums`, which uses only earlier ones."""

    inputs: int
    sums: tuple[tuple[Term, ...], ...]
    outputs: tuple[int, ...]

    @functools.cached_property
    def operations(self) -> int:
        return sum(len(terms) - 1 for terms in self.sums)

    @functools.cached_property
    def transposed(self) -> "Program":
        """The transposed map: each value becomes the sum of those that used it."""
        draft = Draft(len(self.outputs))
        uses: list[list[tuple[Any, Name]]] = [[] for _ in range(self.inputs + len(self.sums))]
        for index, value in enumerate(self.outputs):
            uses[value].append((1, index))
        for value in reversed(range(self.inputs, len(uses))):
            total = draft.sum(*uses[value])
            for factor, source in self.sums[value - self.inputs]:
                uses[source].append((factor, total))
        return draft.finish([draft.sum(*terms) for terms in uses[: self.inputs]])

    def matrix(self) -> tuple[tuple[Any, ...], ...]:
        """[output][input], which is exact if the factors are."""
        columns = range(self.inputs)
        rows = [tuple(int(row == column) for column in columns) for row in columns]
        for terms in self.sums:
            rows.append(tuple(sum(factor * rows[value][c] for factor, value in terms) for c in columns))
        return tuple(rows[value] for value in self.outputs)


class Draft:
    """A program being written."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._sums: list[tuple[Term, ...]] = []

    def sum(self, *terms: tuple[Any, Name]) -> Name:
        kept = tuple((factor, value) for factor, value in terms if value is not None and factor)
        if not kept:
            return None
        if len(kept) == 1 and kept[0][0] == 1:
            return kept[0][1]
        self._sums.append(kept)
        return self._inputs + len(self._sums) - 1

    def finish(self, outputs: Sequence[Name]) -> Program:
        names = tuple(name for name in outputs if name is not None)
        assert len(names) == len(outputs)
        return Program(self._inputs, tuple(self._sums), names)
