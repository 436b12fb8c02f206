"""Where a step's products put their results, and in what pieces threads can share out the units."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from recurra.cells.graph import Node
from recurra.cells.stages import Place, Product, StagedStep
from recurra.cpu.matmul.narrowing import extra_places
from recurra.cpu.matmul.panels import Panels
from recurra.jit.targets import Target
from recurra.runtime.memory import Array, round_up


def block_units(target: Target, itemsize: int) -> int:
    """The units that an epilogue takes at once: two vectors, whose long dependency chains overlap."""
    return 2 * target.lanes(itemsize)


@dataclass(frozen=True)
class Matrix:
    """A product's weights, as panels.

    Its columns go block by block of units, and gate by gate inside a block, so that a range of units
    is a range of panels. The last block is as narrow as it needs to be. In a step with heads, all that is
    so for each head, and `panels` are one head's.
    """

    name: str  # of its arguments
    product: Product
    panels: Panels
    block: int
    heads: int = 1

    @property
    def bytes(self) -> int:
        return extra_places(self.panels, self.heads)[-1]

    @functools.cached_property
    def units(self) -> int:
        return self.product.results[0].width

    @property
    def granule(self) -> int:
        """The fewest units that are whole blocks and whole panels."""
        columns = self.block * len(self.product.results)
        return self.block * self.panels.width // math.gcd(self.panels.width, columns)

    @functools.cached_property
    def order(self) -> Array:
        """By head, the weights' row for each column or, if transposed, for each position in depth."""
        gates = np.array(self.product.gates, np.int32)[:, None]
        height = self.product.depth // len(gates) if self.product.transposed else self.units
        rows = gates * height + np.arange(height, dtype=np.int32).reshape(self.heads, 1, -1)
        if self.product.transposed:
            return rows.reshape(self.heads, -1)
        blocks = np.split(rows, range(self.block, rows.shape[2], self.block), axis=2)
        columns = np.concatenate([block.reshape(self.heads, -1) for block in blocks], axis=1)
        return np.pad(columns, ((0, 0), (0, -columns.shape[1] % self.panels.width)), "edge")


class StepLayout:
    """A staged step's matrices. The input product, which is done for several steps at once, is apart."""

    def __init__(
        self, step: StagedStep, input_size: int, operands: str, target: Target, is_first: bool = False
    ) -> None:
        self.step, self.operands, self.target, self.heads = step, operands, target, step.heads
        self.itemsize = 8 if operands == "float64" else 4
        self.block = block_units(target, self.itemsize)
        products = [product for stage in step.stages for product in stage.products]
        self.recurrent = {p: self._matrix(f"product{index}", p) for index, p in enumerate(products)}
        self.input_matrix: Matrix | None = None
        if step.inputs:
            gates = tuple(node.data for node in step.inputs)
            self.input_matrix = self._matrix(
                "wx", Product("weight_ih", gates, False, Place("token", "x"), input_size, step.inputs)
            )
            panels = replace(self.input_matrix.panels, takes_any_rows=is_first)
            self.input_matrix = replace(self.input_matrix, panels=panels)
        self.matrices = [*filter(None, [self.input_matrix]), *self.recurrent.values()]
        self.sources: dict[Node, tuple[Matrix, int]] = {
            node: (matrix, position)
            for matrix in self.matrices
            for position, node in enumerate(matrix.product.results)
        }
        self._granules = {
            stage.width: stage.width // self.heads
            if self.heads > 1
            else math.lcm(self.block, *(m.granule for m in self.matrices if m.units == stage.width))
            for stage in step.stages
        }

    def _matrix(self, name: str, product: Product) -> Matrix:
        columns = sum(node.width for node in product.results) // self.heads
        panels = Panels.of(product.depth // product.heads, columns, self.operands, self.target)
        return Matrix(name, product, panels, self.block, self.heads)

    def granule(self, width: int) -> int:
        """The units of a stage that go to one task together."""
        return self._granules[width]

    def granules(self, width: int) -> int:
        return -(-width // self.granule(width))

    def most_columns(self, matrix: Matrix, parts: int) -> int:
        """The most columns of a matrix that one of `parts` tasks writes."""
        granules = -(-self.granules(matrix.units) // parts)
        if self.heads > 1:
            return granules * matrix.panels.count * matrix.panels.width
        units = min(matrix.units, granules * self.granule(matrix.units))
        return round_up(units * len(matrix.product.results), matrix.panels.width)
