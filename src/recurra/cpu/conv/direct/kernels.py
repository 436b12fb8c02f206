"""Direct convolution's routines for one patch.

    y[cell, output] = the sum over terms of  x[cell + term] * w[term, output]

A term is one tap of one input channel. With a table of cells and a table of terms, that is a panel
product. So is the weights' gradient, in which the two tables change places:

    dw[term, output] = the sum over cells of  x[cell + term] * dy[cell, output]

Where an image lies as a strip would, the table of cells points into the image itself.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from recurra.cells.graph import Node
from recurra.cpu.conv.moves import Form
from recurra.cpu.conv.patches import Work
from recurra.cpu.conv.sums import panel_of_sums
from recurra.cpu.conv.weights import panel_of
from recurra.cpu.expressions import evaluate
from recurra.cpu.matmul.product import Epilogue, indexed_product
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, call, loop, when
from recurra.jit.dots import Dot
from recurra.jit.storage import stored
from recurra.jit.values import FLOATS, I8, I64, Pointer, Value, minimum, select, select_pointer, target
from recurra.runtime.task import Arguments


class Kind(NamedTuple):
    """What the routines are compiled for."""

    axes: int
    itemsize: int
    vectors: int  # in a panel
    is_lanewise: bool
    writes_image: bool = False  # the products finish y and write it, so that it needs no strip


class _Direct:
    def __init__(self, signature: Signature, kind: Kind) -> None:
        self.work = work = Work(signature, kind.axes)
        self.kind, self.element = kind, FLOATS[kind.itemsize]
        self.width, self.y = target().lanes(kind.itemsize) * kind.vectors, work.local("y", self.element)
        reads_image, strip = work.integer("reads_image") > 0, work.local("x", self.element)
        self.x = select_pointer(reads_image, work.arguments.pointer("x.image", self.element), strip)
        self.cells, count = work.local("cells", I64), Variable(0)
        for cell in work.patch.tiles([1] * kind.axes):
            x = select(reads_image, self._in_image("x", cell.cells) + work.group * work.inputs, cell.x)
            y = self._in_image("y", cell.cells) if kind.writes_image else cell.y
            self.cells[2 * count.get()], self.cells[2 * count.get() + 1] = x, y
            count.add(1)
        self.count = count.get()
        if not kind.is_lanewise:
            with when(~reads_image):
                work.move("move_x", strip, 0, work.inputs, work.inputs)

    def _in_image(self, name: str, cells: tuple[Value, ...]) -> Value:
        integer, axes = self.work.integer, range(len(cells))
        first, *others = map(
            operator.mul, cells, [integer(f"{name}.stride.{a}") * integer(f"{name}.scale.{a}") for a in axes]
        )
        return sum(others, first)

    def chunks(self) -> Iterator[tuple[Value, Value]]:
        for first, count in self.work.chunks():
            if self.kind.is_lanewise:
                self.work.move("move_x", self.x, first, count, self.work.outputs)
            yield first, count

    def slabs(self, column: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        """(first input, inputs, where they start in x) for the panel at `column` of a chunk."""
        work, slab = self.work, self.work.integer("slab")
        for first in loop(0, work.inputs, slab):
            start = self.x + (column if self.kind.is_lanewise else first * work.integer("x.channel"))
            yield first, minimum(work.inputs - first, slab), start

    def phases(self, inputs: Value) -> Iterator[tuple[Pointer, Value, Value]]:
        """(terms, how many, the phase's offset in y)."""
        arguments, axes = self.work.arguments, range(self.kind.axes)
        for index in loop(arguments.integer("phase_count")):
            phase = arguments.pointer("phases", I64) + (3 + len(axes)) * index
            offset = phase[2]
            if self.kind.writes_image:
                first, *others = (phase[3 + axis] * arguments.integer(f"y.stride.{axis}") for axis in axes)
                offset = sum(others, first)
            yield arguments.pointer("terms", I64) + 2 * phase[0], phase[1] * inputs, offset


def finishing_product(signature: Signature, dot: Dot, vectors: int, is_lanewise: bool, y: Form) -> None:
    """`indexed_product` into the image y, with its expression.

    It first takes whether the sums end with this call, their offset in y, and their first channel.
    """
    arguments, element, lanes = Arguments(signature), FLOATS[dot.sum_size], target().lanes(dot.sum_size)
    is_last, offset, channel = (signature.integer() for _ in range(3))

    def finish(row: Value, column: int, value: Value) -> Value:
        def read(node: Node) -> Value | None:
            if node.op != "operand":
                return value if node.op == "value" else None
            (dtype, stride), like_image = y.arrays[1 + node.data], y.like_image[node.data]
            start = stored(arguments.pointer(f"array.{1 + node.data}", I8), dtype)
            if not stride:
                return start.load().broadcast(lanes)
            return (start + (offset + row if like_image else channel) + column).load(lanes)

        return evaluate([y.expression], read, element, lanes)[0]

    indexed_product(signature, dot, vectors, is_lanewise, Epilogue(is_last > 0, finish))


def forward(signature: Signature, kind: Kind) -> None:
    direct = _Direct(signature, kind)
    work, width, staging = direct.work, direct.width, direct.work.local("staging", direct.element)
    slabs = (work.inputs + work.integer("slab") - 1) // work.integer("slab")
    products = work.panels(width) * slabs * work.integer("phase_count")
    ahead = work.look_ahead(direct.count * products, kind.is_lanewise)
    for first, count in direct.chunks():
        for column in loop(0, count, width):
            for start, inputs, x in direct.slabs(column):
                w = panel_of(work.arguments, staging, width, work.group, first + column, (start, inputs))
                size = inputs * work.integer("input_size")
                fetches = w + size, size * kind.itemsize * (1 - work.integer("is_live")), ahead
                for terms, depth, phase in direct.phases(inputs):
                    operands, rest = (direct.count, depth, start, x, w), (*fetches, direct.cells, terms)
                    if kind.writes_image:
                        channel = work.group * work.outputs + first + column
                        y = work.arguments.pointer("y.image", direct.element) + (phase + channel)
                        place = (start + inputs).equals(work.inputs).to(I64), phase + channel, channel
                        work.arguments.call("product", *place, *operands, y, *rest)
                    else:
                        call(
                            work.arguments.pointer("product", I8),
                            *operands,
                            direct.y + (phase + column),
                            *rest,
                        )
        if not kind.writes_image:
            work.move("move_y", direct.y, first, count, work.outputs)


def gradient(signature: Signature, kind: Kind) -> None:
    direct = _Direct(signature, kind)
    work, width, product = direct.work, direct.width, direct.work.arguments.pointer("product", I8)
    ahead = work.look_ahead(
        work.panels(width) * (work.integer("panel_size") // width), kind.is_lanewise, True
    )
    for first, count in direct.chunks():
        work.move("move_y", direct.y, first, count, work.outputs)
        for column in loop(0, count, width):
            with panel_of_sums(work, direct.element, width, first + column) as sums:
                for start, inputs, x in direct.slabs(column):
                    dw = sums + start * work.integer("input_size")
                    for terms, rows, phase in direct.phases(inputs):
                        dy, fetches = direct.y + (phase + column), (dw, 0, ahead)
                        call(product, rows, direct.count, work.done, x, dy, dw, *fetches, terms, direct.cells)
