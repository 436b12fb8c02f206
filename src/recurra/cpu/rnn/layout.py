"""Where a step's products put their results, and in what pieces threads can share out the units."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from recurra.cells.graph import Node
from recurra.cells.stages import Place, Product, StagedStep
from recurra.cpu.multiply import Panels
from recurra.jit.targets import Target
from recurra.runtime.memory import Array, round_up


def block_units(target: Target, itemsize: int) -> int:
    """The units that an epilogue takes at once: two vectors, whose long dependency chains overlap."""
    return 2 * target.lanes(itemsize)


@dataclass(frozen=True)
class Matrix:
    """A product's weights, as panels.

    Its columns go block by block of units, and gate by gate inside a block, so that a range of units
    is a range of panels. The last block is as narrow as it needs to be.
    """

    name: str  # of its arguments
    product: Product
    panels: Panels
    block: int

    @functools.cached_property
    def units(self) -> int:
        return self.product.results[0].width

    @property
    def granule(self) -> int:
        """The fewest units that are whole blocks and whole panels."""
        columns = self.block * len(self.product.results)
        return self.block * self.panels.width // math.gcd(self.panels.width, columns)

    @functools.cached_property
    def multiplier(self) -> int:
        return self.panels.multiplier().address

    @functools.cached_property
    def order(self) -> Array:
        """The weights' row for each column, or if transposed, for each position along the depth."""
        gates = np.array(self.product.gates, np.int32)[:, None]
        height = self.product.depth // len(gates) if self.product.transposed else self.units
        rows = gates * height + np.arange(height, dtype=np.int32)
        if self.product.transposed:
            return rows.ravel()
        columns = np.concatenate([rows[:, u : u + self.block].ravel() for u in range(0, height, self.block)])
        return np.pad(columns, (0, -len(columns) % self.panels.width), "edge")


class StepLayout:
    """A staged step's matrices. The input product, which the kernel does ahead, is apart."""

    def __init__(self, step: StagedStep, input_size: int, itemsize: int, target: Target) -> None:
        self.step, self.itemsize, self.target = step, itemsize, target
        self.block = block_units(target, itemsize)
        products = [product for stage in step.stages for product in stage.products]
        self.recurrent = {p: self._matrix(f"product{index}", p) for index, p in enumerate(products)}
        self.ahead: Matrix | None = None
        if step.inputs:
            gates = tuple(node.data for node in step.inputs)
            self.ahead = self._matrix(
                "wx", Product("weight_ih", gates, False, Place("token", "x"), input_size, step.inputs)
            )
        self.matrices = [*filter(None, [self.ahead]), *self.recurrent.values()]
        self.sources: dict[Node, tuple[Matrix, int]] = {
            node: (matrix, position)
            for matrix in self.matrices
            for position, node in enumerate(matrix.product.results)
        }
        self._granules = {
            stage.width: math.lcm(self.block, *(m.granule for m in self.matrices if m.units == stage.width))
            for stage in step.stages
        }

    def _matrix(self, name: str, product: Product) -> Matrix:
        columns = sum(node.width for node in product.results)
        return Matrix(
            name, product, Panels.of(product.depth, columns, self.itemsize, self.target), self.block
        )

    def granule(self, width: int) -> int:
        """The units of a stage that go to one task together."""
        return self._granules[width]

    def granules(self, width: int) -> int:
        return -(-width // self.granule(width))

    def most_columns(self, matrix: Matrix, parts: int) -> int:
        """The most columns of a matrix that one of `parts` tasks writes."""
        units = min(matrix.units, -(-self.granules(matrix.units) // parts) * self.granule(matrix.units))
        return round_up(units * len(matrix.product.results), matrix.panels.width)
