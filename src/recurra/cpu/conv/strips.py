"""Between images and strips. A strip is the pixels under a run of tiles, a vector of channels at each.

Padding and the image's layout end here: transforms see only strips, which stay in the nearest cache.
"""

from collections.abc import Callable
from typing import NamedTuple

from recurra.jit.control import loop, when, whole_or_part
from recurra.jit.shuffles import transpose
from recurra.jit.values import (
    FLOATS,
    Index,
    Pointer,
    Value,
    constant,
    integer,
    maximum,
    minimum,
    select,
    target,
)
from recurra.runtime.job import Task
from recurra.runtime.memory import LINE, round_up

RUN_PIXELS = 32  # of outputs, along a row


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


class Place(NamedTuple):
    """A strip's corner in a batch of images, and its extent."""

    image: Value
    channel: Value
    row: Value
    pixel: Value
    channels: Value
    pixels: Value


def image_arguments(name: str, address: int, channels: int, height: int, width: int) -> dict[str, int]:
    return {name: address, f"{name}.channels": channels, f"{name}.height": height, f"{name}.width": width}


class Images:
    """The contiguous batch that `image_arguments(name)` gave."""

    def __init__(self, task: Task, name: str, channels_last: bool, itemsize: int) -> None:
        self.start, self.channels_last = task.pointer(name, FLOATS[itemsize]), channels_last
        self.channels, self.height, self.width = (
            task.integer(f"{name}.{size}") for size in ("channels", "height", "width")
        )
        self.lanes = target().lanes(itemsize)

    def offset(self, place: Place, channel: Index, row: Index, pixel: Index) -> Value:
        channel, row, pixel = place.channel + channel, place.row + row, place.pixel + pixel
        if self.channels_last:
            return ((place.image * self.height + row) * self.width + pixel) * self.channels + channel
        return ((place.image * self.channels + channel) * self.height + row) * self.width + pixel

    def read(self, place: Place, strip: Strip) -> None:
        """What lies outside the image becomes zero. Lanes past the last channel hold anything finite."""
        (self._read_pixels if self.channels_last else self._read_planes)(place, strip)

    def _has_row(self, place: Place, row: Value) -> Value:
        return (place.row + row >= 0) & (place.row + row < self.height)

    def _read_pixels(self, place: Place, strip: Strip) -> None:
        lanes, zero = self.lanes, constant(0, self.start.element, self.lanes)
        whole, first = place.channels - place.channels % lanes, maximum(0 - place.pixel, 0)
        for row in loop(strip.shape.rows):
            end = select(self._has_row(place, row), minimum(self.width - place.pixel, place.pixels), 0)
            source = self.start + self.offset(place, 0, row, 0)
            for pixel in loop(first, select(whole > 0, end, 0)):
                for channel in loop(0, whole, lanes):
                    strip.at(channel, row, pixel).store(
                        (source + pixel * self.channels + channel).load(lanes)
                    )
            for pixel in loop(first, select(whole < place.channels, end, 0)):
                rest = (source + pixel * self.channels + whole).load(lanes, place.channels - whole)
                strip.at(whole, row, pixel).store(rest)
            for outside in ((integer(0), minimum(first, place.pixels)), (maximum(end, 0), place.pixels)):
                for pixel in loop(*outside):
                    for channel in loop(0, place.channels, lanes):
                        strip.at(channel, row, pixel).store(zero)

    def _read_planes(self, place: Place, strip: Strip) -> None:
        lanes = self.lanes
        for channel in loop(0, place.channels, lanes):
            planes = [
                self.start + self.offset(place, minimum(channel + lane, place.channels - 1), 0, 0)
                for lane in range(lanes)
            ]
            for row in loop(strip.shape.rows):
                for pixel in loop(0, place.pixels, lanes):
                    first = 0 - (place.pixel + pixel)
                    end = select(self._has_row(place, row), minimum(first + self.width, lanes), 0)
                    sources = [plane + (row * self.width + pixel) for plane in planes]
                    is_whole = (first <= 0) & end.equals(lanes)
                    for applies, count in ((is_whole, None), (~is_whole, end)):
                        with when(applies):
                            square = transpose([source.load(lanes, count, first) for source in sources])
                            for offset, value in enumerate(square):
                                strip.at(channel, row, pixel + offset).store(value)

    def write_planes(
        self, place: Place, strip: Strip, store: Callable[[Value, Value, Value, Index | None], None]
    ) -> None:
        """Call `store(pixels, offset, channel, count)` inside the image, for one vector of channels."""
        rows = minimum(self.height - place.row, strip.shape.rows)
        pixels, lanes = minimum(place.pixels, self.width - place.pixel), self.lanes
        for row in loop(rows):
            for pixel in loop(0, pixels, lanes):
                square = transpose([strip.load(0, row, pixel + offset) for offset in range(lanes)])
                for count in whole_or_part(pixels - pixel, lanes, half=True):
                    for lane, value in enumerate(square):
                        with when(place.channels > lane):
                            store(value, self.offset(place, lane, row, pixel), place.channel + lane, count)
