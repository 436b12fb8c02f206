"""Between images and strips. Padding, layout, type and fused expressions all end here."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from recurra.cells.graph import Node, in_order
from recurra.cpu.conv.blocks import Block, copy_in, copy_out
from recurra.cpu.conv.geometry import Footprint, Strip
from recurra.cpu.conv.patches import Patch
from recurra.cpu.expressions import evaluate
from recurra.cpu.matmul.prefetching import PrefetchList
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, local_array, loop, repeat_while, when
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.values import (
    FLOATS,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    constant,
    integer,
    maximum,
    minimum,
    select,
    target,
    vector,
)
from recurra.runtime.buffers import Layout
from recurra.runtime.recording import Routine
from recurra.runtime.task import Arguments

_SHORT_EXPRESSION = 16  # nodes
_GATHERED = 2  # stands for any stride along the lanes but 0 and 1


class Form(NamedTuple):
    """What a move is compiled for. Its arrays are the image and then the expression's operands."""

    axes: int
    sum_type: str
    image_is_planar: bool
    arrays: tuple[tuple[str, int], ...]  # the type of each, and its stride along the lanes
    expression: Node
    padding_mode: str | None  # None for a write
    # For each operand: whether it lies as the image does, or else varies by channel only. None if neither.
    like_image: tuple[bool | None, ...]
    strip_is_planar: bool = False

    @property
    def is_short(self) -> bool:
        """Whether the expression is quick enough to compile for each of many vectors."""
        return len(in_order([self.expression])) <= _SHORT_EXPRESSION and all(
            kind != _GATHERED for _, kind in self.arrays
        )

    def names(self) -> list[str]:
        """Of a move's arguments: those that `describe` gives, and then each array's address."""
        axes, arrays = range(self.axes), range(len(self.arrays))
        strides = [name for i in arrays for name in (f"channel.{i}", *(f"stride.{i}.{a}" for a in axes))]
        return [*(f"size.{axis}" for axis in axes), *strides, *(f"array.{index}" for index in arrays)]


def is_planar(layout: Layout) -> bool:
    """Whether vectors run along the last side of [batch, channels, *sides], rather than along channels."""
    channels, pixels = (layout.shape[axis] > 1 and layout.strides[axis] == 1 for axis in (1, -1))
    return pixels or (layout.shape[1] > 1 and not channels)


def describe(
    layouts: Sequence[Layout], expression: Node, padding_mode: str | None, sum_type: str
) -> tuple[Form, list[int]]:
    """The form of an image and its operands, and their sizes and strides."""
    shape, planar, arrays = layouts[0].shape, is_planar(layouts[0]), []
    all_strides = []
    numbers, along = [shape[0], *shape[2:]], -1 if planar else 1
    for layout in layouts:
        strides = [stride * (size > 1) for size, stride in zip(layout.shape, layout.strides, strict=True)]
        arrays.append((layout.dtype, min(strides[along], _GATHERED) if shape[along] > 1 else 1))
        numbers += (strides[1], strides[0], *strides[2:])
        all_strides.append(strides)
    image, *operands = all_strides
    like_image = tuple(
        [
            None if any(each[:1] + each[2:]) and each != image else any(each[:1] + each[2:])
            for each in operands
        ]
    )
    return Form(
        len(shape) - 1, sum_type, planar, tuple(arrays), expression, padding_mode, like_image
    ), numbers


class Image(NamedTuple):
    """x or y, with the work on the way from it or to it, and an argument for each of the form's names."""

    form: Form
    arguments: Mapping[str, int]

    def move(self, strip: Strip) -> Routine:
        """It takes the strip, the patch, the first channel, the number of channels, and a flag.

        With the flag it moves nothing, and lists the memory that it would touch in a `PrefetchList`.
        """
        compiled = kernel(_move, self.form._replace(like_image=(), strip_is_planar=strip.is_planar))
        return Routine(compiled, {**_strip_arguments(strip), **self.arguments})


def _strip_arguments(strip: Strip) -> dict[str, int]:
    arguments = {"strip.pixel": strip.pixel_size, "strip.channel": strip.channel_size}
    for axis, footprint in enumerate(strip.footprints):
        fields = footprint._asdict() | {"pitch": strip.pitches[axis], "strip": strip.strides[axis]}
        arguments |= {f"{name}.{axis}": value for name, value in fields.items()}
    return arguments


class _Place(NamedTuple):
    offsets: Sequence[Value]  # in each array
    pixel: Value  # of the strip
    is_inside: Value


class _Move:
    def __init__(self, signature: Signature, form: Form) -> None:
        self.form, self.arguments = form, Arguments(signature)
        self.element, self.lanes = FLOATS[ITEMSIZES[form.sum_type]], target().lanes(ITEMSIZES[form.sum_type])
        self.strip = signature.pointer(self.element)
        self.patch = Patch(self.arguments, signature.pointer(I64), form.axes)
        self.first_channel, self.channels = signature.integer(), signature.integer()
        self.only_lists = signature.integer() > 0
        self.arrays, self.last = range(len(form.arrays)), form.axes - 1

    def field(self, name: str, axis: int) -> Value:
        return self.arguments.integer(f"{name}.{axis}")

    def runs(self, axis: int) -> Iterator[tuple[Value, Value, Value]]:
        """(coordinate, length, the strip's point) for each run of neighbouring points."""
        origin, scale, step, extra_rows, extra_points = (self.field(name, axis) for name in Footprint._fields)
        first, steps, lattices = self.patch.along(axis)
        rows, length, pitch = steps + extra_rows, lattices + extra_points, self.field("pitch", axis)
        is_one_run = length.equals(step) & length.equals(pitch)
        for row in loop(select(is_one_run, 1, rows)):
            yield origin + first * scale + row * step, select(is_one_run, rows * length, length), row * pitch

    def moved(self, place: _Place, axis: int, coordinate: Value, point: Value) -> _Place:
        size, mode = self.field("size", axis), self.form.padding_mode
        is_before, is_after = coordinate < 0, coordinate >= size
        if mode == "reflect":
            coordinate = select(
                is_before, -coordinate, select(is_after, 2 * size - 2 - coordinate, coordinate)
            )
        elif mode == "circular":
            coordinate = select(is_before, coordinate + size, select(is_after, coordinate - size, coordinate))
        if mode in (None, "zeros"):
            is_inside = place.is_inside & ~is_before & ~is_after
        else:  # a last tile can reach past the padding too
            coordinate, is_inside = minimum(maximum(coordinate, 0), size - 1), place.is_inside
        offsets = [place.offsets[a] + coordinate * self.field(f"stride.{a}", axis) for a in self.arrays]
        return _Place(offsets, place.pixel + point * self.field("strip", axis), is_inside)

    def pieces(self, place: _Place, axis: int) -> Iterator[tuple[_Place, Value]]:
        """Each piece of the last axis that is all inside the image or all padding, and its length."""
        for start, length, first_point in self.runs(axis):
            if axis < self.last:
                for point in loop(length):
                    yield from self.pieces(
                        self.moved(place, axis, start + point, first_point + point), axis + 1
                    )
                continue
            done, size = Variable(0), self.field("size", axis)
            with repeat_while(lambda: done.get() < length):  # noqa: B023
                coordinate, left = start + done.get(), length - done.get()
                padding = select(coordinate < 0, -coordinate, left)
                is_inside = (coordinate >= 0) & (coordinate < size)
                most = select(
                    is_inside, size - coordinate, padding if self.form.padding_mode in (None, "zeros") else 1
                )
                yield self.moved(place, axis, coordinate, first_point + done.get()), minimum(most, left)
                done.add(minimum(most, left))

    def strides(self, index: int) -> tuple[Value, Value]:
        """Of an array: between the lines of a block, and along them."""
        channel, pixel = self.field("channel", index), self.field(f"stride.{index}", self.last)
        return (channel, pixel) if self.form.image_is_planar else (pixel, channel)

    def address(self, index: int, place: _Place, line: Value, column: Value) -> tuple[Pointer, Value]:
        """Of a vector in an array, and its stride along the lanes."""
        dtype, kind = self.form.arrays[index]
        between_lines, along = self.strides(index)
        start = self.arguments.pointer(f"array.{index}", I8)
        start = start if dtype == "uint8" else stored(start, dtype)
        along = along if kind == _GATHERED else integer(kind)
        return start + (place.offsets[index] + line * between_lines) + column * along, along

    def load(self, index: int, place: _Place, line: Value, column: Value, count: Value | None) -> Value:
        (dtype, kind), (start, stride) = self.form.arrays[index], self.address(index, place, line, column)

        def number(value: Value) -> Value:
            return value.to(I32).signed_to(self.element) if dtype == "uint8" else value

        if kind != _GATHERED:
            return (
                number(start.load(self.lanes, count)) if kind else number(start.load()).broadcast(self.lanes)
            )
        gathered = local_array(self.element, self.lanes)
        for lane in loop(self.lanes if count is None else count):
            gathered[lane] = number(start[lane * stride])
        return gathered.load(self.lanes, count)

    def fused(self, value: Value, place: _Place, line: Value, column: Value, count: Value | None) -> Value:
        def read(node: Node) -> Value | None:
            if node.op == "operand":
                return self.load(1 + node.data, place, line, column, count)
            return value if node.op == "value" else None

        return evaluate([self.form.expression], read, self.element, self.lanes)[0]

    def block(self, place: _Place, pixels: Value, is_planar: bool) -> Block:
        pixel_size, form = self.arguments.integer("strip.pixel"), self.form
        lines, length = (self.channels, pixels) if is_planar else (pixels, self.channels)
        if not (is_planar or form.strip_is_planar or form.image_is_planar):
            is_one_line = pixel_size.equals(length)
            for index, (_, kind) in enumerate(form.arrays):
                is_one_line &= self.strides(index)[0].equals(length * kind if kind != _GATHERED else -1)
            lines, length = select(is_one_line, 1, lines), select(is_one_line, lines * length, length)
        return Block(
            lines,
            length,
            self.strip + place.pixel * pixel_size,
            self.arguments.integer("strip.channel") if form.strip_is_planar else pixel_size,
            self.lanes,
            transposes=is_planar != form.strip_is_planar,
            unrolls=form.is_short and all(dtype == form.sum_type for dtype, _ in form.arrays),
        )

    def list(self, place: _Place, pixels: Value) -> None:
        block, zero = self.block(place, pixels, self.form.image_is_planar), integer(0)
        for index, (dtype, kind) in enumerate(self.form.arrays):
            between_lines, itemsize = self.strides(index)[0], ITEMSIZES.get(dtype, 1)
            is_one_line = between_lines.equals(block.length)
            size = select(is_one_line, block.lines, 1) * block.length * itemsize
            # What is broadcast stays in the cache.
            for line in (
                loop(select(is_one_line, 1, block.lines * minimum(between_lines, 1))) if kind == 1 else ()
            ):
                PrefetchList(self.strip).add(self.address(index, place, line, zero)[0], size)

    def read(self, place: _Place, pixels: Value) -> None:
        """The lanes past the last channel become zero."""

        def load(line: Value, column: Value, count: Value | None) -> Value:
            value = self.fused(self.load(0, place, line, column, count), place, line, column, count)
            return (
                value if count is None else select(vector(range(self.lanes), I32) < count.to(I32), value, 0)
            )

        with when(place.is_inside):
            copy_in(self.block(place, pixels, self.form.image_is_planar), load)
        with when(~place.is_inside):
            zero = constant(0, self.element, self.lanes)
            copy_in(self.block(place, pixels, self.form.strip_is_planar), lambda *_: zero)

    def write(self, place: _Place, pixels: Value) -> None:
        def store(line: Value, column: Value, count: Value | None, value: Value) -> None:
            self.address(0, place, line, column)[0].store(
                self.fused(value, place, line, column, count), count
            )

        with when(place.is_inside):
            copy_out(self.block(place, pixels, self.form.image_is_planar), store)


def _move(signature: Signature, form: Form) -> None:
    move = _Move(signature, form)
    offsets = [move.first_channel * move.field("channel", index) for index in move.arrays]
    for place, pixels in move.pieces(_Place(offsets, integer(0), integer(1) > 0), 0):
        with when(move.only_lists & place.is_inside):
            move.list(place, pixels)
        with when(~move.only_lists):
            (move.read if form.padding_mode else move.write)(place, pixels)
