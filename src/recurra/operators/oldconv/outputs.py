"""What the forward kernels do to their sums: bias, residual, activation, and the write."""

from typing import NamedTuple

from recurra.jit.control import Variable, when
from recurra.jit.values import I8, Index, Value, maximum, minimum, select
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.strips import Form, Images, Place, Strip
from recurra.operators.oldconv.tiles import Tiles, output_strip
from recurra.runtime.job import Task


class Extras(NamedTuple):
    """The optional parts of the epilogue that would cost something even when absent."""

    residual: bool = False
    slopes: bool = False


class Outputs(Images):
    def __init__(self, task: Task, form: Form, extras: Extras) -> None:
        super().__init__(task, "y", form)
        self._task, self._extras, self._element = task, extras, self.zero.element

    def bias(self, channel: Value, count: Index | None = None) -> Value:
        biases, bias = self._task.pointer("bias", self._element), Variable(self.zero)
        with when(~biases.is_null()):
            bias.set((biases + channel).load(self.lanes, count))
        return bias.get()

    def store(self, value: Value, offset: Value, channel: Value) -> None:
        """Finish and write one output, or a vector that runs along channels or pixels as the image does."""
        task = self._task
        if self._extras.residual:
            residuals = self.start.moved_to(task.pointer("residual", I8).raw)
            value += (residuals + offset).load(value.lanes)
        if self._extras.slopes:
            slopes = task.pointer("slopes", self._element) + channel
            slope = slopes.load(value.lanes) if self.channels_last else slopes.load()
            value = select(value < 0, value * slope, value)
        floor = task.pointer("floor", self._element)[0]  # from memory: a product tile has no register for it
        (self.start + offset).store(maximum(value, floor))


class Forward(Tiles):
    def __init__(self, task: Task, method: Method, x: Form, y: Form, extras: Extras) -> None:
        super().__init__(task, method, x)
        self.y = Outputs(task, y, extras)
        self.results = Strip(self.scratch("results"), output_strip(method, self.lanes))

    def write_strip(self, place: Place, channel: Value, held_at: Index = 0) -> None:
        """Write one vector of `place`'s channels, from the strip of results."""
        part = place._replace(
            channel=place.channel + channel, channels=minimum(place.channels - channel, self.lanes)
        )
        self.y.write(part, Strip(self.results.at(held_at, 0, 0), self.results.shape), self.y.store)
