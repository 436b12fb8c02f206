"""Between images and strips. A strip is the pixels under a run of tiles, a vector of channels at each.

Padding and the image's layout and type end here: transforms see only strips, which stay in the nearest cache.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import transpose
from recurra.jit.storage import stored
from recurra.jit.values import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    Index,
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
from recurra.runtime.job import Task
from recurra.runtime.memory import LINE, round_up

RUN_PIXELS = 32  # of outputs, along a row

Columns: TypeAlias = Iterator[tuple[Value, list[Value]]]  # for each vector of channels, one for each row


class StripShape(NamedTuple):
    rows: int
    extra: int  # pixels beyond those of the outputs
    lanes: int
    itemsize: int

    @property
    def row(self) -> int:
        return round_up(RUN_PIXELS + self.extra, self.lanes) * self.lanes

    @property
    def plane(self) -> int:
        """The elements for one vector of channels."""
        return self.rows * self.row + LINE // self.itemsize

    def size(self, channels: int) -> int:
        return -(-channels // self.lanes) * self.plane


class Strip:
    def __init__(self, start: Pointer, shape: StripShape) -> None:
        self.start, self.shape = start, shape

    def at(self, channel: Index, row: Index, pixel: Index) -> Pointer:
        """`channel` is a multiple of the lanes."""
        shape = self.shape
        return self.start + channel // shape.lanes * shape.plane + pixel * shape.lanes + row * shape.row

    def load(self, channel: Index, row: Index, pixel: Index) -> Value:
        return self.at(channel, row, pixel).load(self.shape.lanes)

    def columns(self, channels: Value, pixel: Value) -> Columns:
        for channel in loop(0, channels, self.shape.lanes):
            top = self.at(channel, 0, pixel)
            yield (
                channel,
                [(top + row * self.shape.row).load(self.shape.lanes) for row in range(self.shape.rows)],
            )

    def store_column(self, channel: Value, pixel: Value, column: list[Value]) -> None:
        top = self.at(channel, 0, pixel)
        for row, value in enumerate(column):
            top[row * self.shape.row] = value


class Place(NamedTuple):
    """A strip's corner in a batch of images, and its extent."""

    image: Value
    channel: Value
    row: Value
    pixel: Value
    channels: Value
    pixels: Value


def _only(value: Value, first: Value, end: Value) -> Value:
    lane_numbers = vector(range(value.lanes), I32)
    return select((lane_numbers >= first.to(I32)) & (lane_numbers < end.to(I32)), value, 0)


def _clamped(value: Value, most: Index) -> Value:
    return minimum(maximum(value, 0), most)


class _ScaledBytes(Pointer):
    def __init__(self, pointer: Pointer, scale: Value) -> None:
        super().__init__(pointer.raw, I8)
        self._scale = scale

    def load(self, lanes: int = 0, count: Index | None = None, first: Value | None = None) -> Value:
        return super().load(lanes, count, first).to(I32).signed_to(F32) * self._scale


class Form(NamedTuple):
    """How contiguous images lie. Those of "uint8" are multiplied by the float32 in the slot "scale"."""

    dtype: str
    channels_last: bool


def image_arguments(name: str, address: int, shape: tuple[int, int, int, int]) -> dict[str, int]:
    sizes = dict(zip(("count", "channels", "height", "width"), shape, strict=True))
    return {name: address} | {f"{name}.{axis}": size for axis, size in sizes.items()}


class Images:
    """The contiguous batch that `image_arguments(name)` gave."""

    def __init__(self, task: Task, name: str, form: Form) -> None:
        start, self.channels_last = task.pointer(name, I8), form.channels_last
        if form.dtype == "uint8":
            self.start: Pointer = _ScaledBytes(start, task.slot_value("scale").to(I32).bits_as(F32))
        else:
            self.start = stored(start, form.dtype)
        count, self.channels, self.height, self.width = (
            task.integer(f"{name}.{size}") for size in ("count", "channels", "height", "width")
        )
        self.size = count * self.channels * self.height * self.width
        itemsize = 8 if form.dtype == "float64" else 4
        self.lanes = target().lanes(itemsize)
        self.zero, self._bits = constant(0, FLOATS[itemsize], self.lanes), I64 if itemsize == 8 else I32

    def offset(self, place: Place, channel: Index, row: Index, pixel: Index) -> Value:
        channel, row, pixel = place.channel + channel, place.row + row, place.pixel + pixel
        if self.channels_last:
            return ((place.image * self.height + row) * self.width + pixel) * self.channels + channel
        return ((place.image * self.channels + channel) * self.height + row) * self.width + pixel

    def read(self, place: Place, strip: Strip) -> None:
        """What lies outside the image becomes zero. Lanes past the last channel hold anything finite."""
        if not self.channels_last:
            return self._read_planes(place, strip)
        for pixel, columns in self.columns(place, strip):
            for channel, column in columns:
                strip.store_column(channel, pixel, column)
        return None

    def columns(self, place: Place, strip: Strip) -> Iterator[tuple[Value, Columns]]:
        """For each pixel along a strip, what `read` would put there. It may use the strip on the way."""
        if not self.channels_last:
            self._read_planes(place, strip)
        for pixel in loop(place.pixels):
            yield (
                pixel,
                self._read_columns(place, strip.shape.rows, pixel)
                if self.channels_last
                else strip.columns(place.channels, pixel),
            )

    def _nearest(self, place: Place, row: Index, pixel: Index) -> Value:
        """The offset of a pixel or, if that is padding, of one in the image."""
        row, pixel = _clamped(place.row + row, self.height - 1), _clamped(place.pixel + pixel, self.width - 1)
        return self.offset(place._replace(row=row, pixel=pixel), 0, 0, 0)

    def _has_row(self, place: Place, row: Index) -> Value:
        return (place.row + row >= 0) & (place.row + row < self.height)

    def _lanes_inside(self, place: Place, row: Index, pixel: Index) -> tuple[Value, Value]:
        """The first and the end of those of a vector of pixels."""
        column = place.pixel + pixel
        end = select(self._has_row(place, row), _clamped(self.width - column, self.lanes), 0)
        return _clamped(0 - column, self.lanes), end

    def _load_parts(self, offsets: list[Value], first: Value, end: Value) -> list[Value]:
        """Lanes `first` to `end` of the vectors at rising `offsets`, and zeros in the other lanes.

        Few processors can mask a load of every type, so only the batch's two ends are read with care.
        """
        lanes, parts = self.lanes, [Variable(self.zero) for _ in offsets]
        is_inside = (offsets[0] >= 0) & (offsets[-1] + lanes <= self.size)
        with when(is_inside):
            for part, offset in zip(parts, offsets, strict=True):
                part.set(_only((self.start + offset).load(lanes), first, end))
        with when(~is_inside):
            for lane in loop(first, end):
                for part, offset in zip(parts, offsets, strict=True):
                    number = self.start[offset + lane].broadcast(lanes)
                    part.set(select(vector(range(lanes), I32).equals(lane.to(I32)), number, part.get()))
        return [part.get() for part in parts]

    def _read_columns(self, place: Place, rows: int, pixel: Value) -> Columns:
        lanes, whole = self.lanes, place.channels - place.channels % self.lanes
        has_pixel = (place.pixel + pixel >= 0) & (place.pixel + pixel < self.width)
        corners = [self._nearest(place, row, pixel) for row in range(rows)]
        masks = [(self._has_row(place, row) & has_pixel).signed_to(self._bits) for row in range(rows)]

        def padded(column: list[Value]) -> list[Value]:
            pairs = zip(column, masks, strict=True)
            return [(value.bits_as(self._bits) & mask).bits_as(value.element) for value, mask in pairs]

        for channel in loop(0, whole, lanes):
            yield channel, padded([(self.start + corner + channel).load(lanes) for corner in corners])
        with when(whole < place.channels):
            yield (
                whole,
                padded(self._load_parts([c + whole for c in corners], integer(0), place.channels - whole)),
            )

    def _read_planes(self, place: Place, strip: Strip) -> None:
        lanes = self.lanes
        for channel in loop(0, place.channels, lanes):
            planes = [
                self.offset(place, minimum(channel + lane, place.channels - 1), 0, 0) for lane in range(lanes)
            ]
            for row in loop(strip.shape.rows):
                for pixel in loop(0, place.pixels, lanes):
                    offsets = [plane + (row * self.width + pixel) for plane in planes]
                    rows = self._load_parts(offsets, *self._lanes_inside(place, row, pixel))
                    for offset, value in enumerate(transpose(rows)):
                        strip.at(channel, row, pixel + offset).store(value)

    def copy_to_planes(self, place: Place, rows: Value, planes: Pointer, plane: Value, line: Value) -> None:
        """As `read`, to planes with these strides and with room for whole vectors of pixels and channels."""
        copy = self._transpose_pixels if self.channels_last else self._copy_pixels
        for channel in [integer(0)] if self.channels_last else loop(place.channels):
            for row in loop(rows):
                for pixel in loop(0, place.pixels, self.lanes):
                    part = place._replace(
                        channel=place.channel + channel, row=place.row + row, pixel=place.pixel + pixel
                    )
                    copy(part, planes + (channel * plane + row * line + pixel), plane)

    def _copy_pixels(self, place: Place, home: Pointer, _: Value) -> None:
        home[0] = self._load_parts([self.offset(place, 0, 0, 0)], *self._lanes_inside(place, 0, 0))[0]

    def _transpose_pixels(self, place: Place, home: Pointer, plane: Value) -> None:
        lanes, inside = self.lanes, self._lanes_inside(place, 0, 0)
        corners = [self._nearest(place, 0, pixel) for pixel in range(lanes)]
        for channel in loop(0, place.channels, lanes):
            count = minimum(place.channels - channel, lanes)
            square = self._load_parts([corner + channel for corner in corners], integer(0), count)
            for lane, value in enumerate(transpose(square)):
                home[(channel + lane) * plane] = _only(value, *inside)

    def _pieces(self, extent: Value, rows: Value) -> Iterator[tuple[Value, Value, int]]:
        """(row, start, size) of vectors that cover each row. Overlapping is quicker than masking."""
        for size in (1 << level for level in range(self.lanes.bit_length())):
            with when((extent >= size) & (minimum(extent, self.lanes) < 2 * size)):
                for row in loop(rows):
                    for start in loop(0, extent, size):
                        yield row, minimum(start, extent - size), size

    def write(self, place: Place, strip: Strip, store: Callable[[Value, Value, Value], None]) -> None:
        """Call `store(vector, offset, channel)` inside the image, for at most one vector of channels."""
        rows = minimum(self.height - place.row, strip.shape.rows)
        pixels = minimum(place.pixels, self.width - place.pixel)
        for row, start, size in self._pieces(place.channels if self.channels_last else pixels, rows):
            if self.channels_last:
                for pixel in loop(pixels):
                    value = (strip.at(0, row, pixel) + start).load(size)
                    store(value, self.offset(place, start, row, pixel), place.channel + start)
                continue
            square = transpose([strip.load(0, row, start + k % size) for k in range(self.lanes)])
            for lane, value in enumerate(square):
                with when(place.channels > lane):
                    store(value.slice(0, size), self.offset(place, lane, row, start), place.channel + lane)
