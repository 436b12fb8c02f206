"""The rows of the suite of random ONNX graphs."""

import math
from typing import NamedTuple

from recurra.bench.rows import numbers


class GraphRow(NamedTuple):
    """About `steps` operators, drawn from `seed`, on an input with `dimensions` sides of `side`."""

    name: str
    seed: int = 0
    steps: int = 20
    batch: int = 1
    channels: int = 64
    side: int = 32
    dimensions: int = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels, *[self.side] * self.dimensions)

    @property
    def numbers(self) -> int:
        return math.prod(self.shape) * self.steps

    @property
    def operations(self) -> int:
        """Roughly, without drawing the graph."""
        return self.numbers * self.channels * 2**self.dimensions


def parse(text: str) -> GraphRow:
    try:
        row = GraphRow(text, **numbers(text))
        if min(row[2:]) > 0 and row.dimensions <= 3:
            return row
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"the row is {text!r}; expected positive numbers for some of {', '.join(GraphRow._fields[1:])}, "
        "as in seed=3,steps=40"
    )


ROWS = [parse(f"seed={seed},{shape}") for seed in range(4) for shape in ("side=32", "side=4000,dimensions=1")]
