"""A call's arguments, between the layouts that users have and the one that the engine takes."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.operators import arrays
from recurra.operators.rnn.batch import Batch, Packed, batch_of
from recurra.operators.rnn.engine import Engine, Inputs
from recurra.runtime.memory import Array

NO_EXTRAS: Mapping[str, Any] = MappingProxyType({})


def check_input_names(declared: Sequence[str], given: Mapping[str, Any]) -> None:
    if set(given) != set(declared):
        expected = f"the cell's inputs, {', '.join(declared)}" if declared else "none: the cell has no inputs"
        raise TypeError(f"the further keywords are {', '.join(given) or 'missing'}; expected {expected}")


def cell_inputs(engine: Engine, given: Mapping[str, Any], outer: tuple[int, ...]) -> dict[str, Array]:
    """The arrays that a cell declares as `inputs`, with a last axis of 1 or of the hidden size."""
    if not given and not engine.extras:
        return {}
    check_input_names(engine.extras, given)
    found = {name: arrays.floats(name, value, engine.state_dtype) for name, value in given.items()}
    shapes = [outer, (*outer, 1), (*outer, engine.descriptor.hidden_size)]
    for name, array in found.items():
        if array.shape not in shapes:
            raise ValueError(f"{name} has shape {array.shape}; expected one of {shapes}, laid out like x")
    return {name: array[..., None] if array.shape == outer else array for name, array in found.items()}


class Call:
    def __init__(
        self,
        engine: Engine,
        x: Any,
        state: Any,
        lengths: Any,
        resets: Any,
        reset_state: Any,
        batch_first: bool,
        all_states: bool,
        extras: Mapping[str, Any] = NO_EXTRAS,
    ) -> None:
        self._engine, width = engine, engine.descriptor.input_size
        x = arrays.floats("x", x, engine.dtype)
        self._batch_first = checks.flag("batch_first", batch_first)
        if x.ndim not in (2, 3) or x.shape[-1] != width:
            axes = "batch, steps" if batch_first else "steps, batch"
            raise ValueError(f"x has shape {x.shape}; expected ({axes}, {width}) or (steps, {width})")
        self._unbatched = x.ndim == 2
        if resets is not None:
            resets = self.sequence_in(arrays.flags("resets", resets, x.shape[:-1]))
        self._take_extras(extras, x.shape[:-1])
        x = self.sequence_in(x)
        steps, self._rows, _ = x.shape
        batch = batch_of(steps, self._rows, arrays.lengths(lengths, steps, self._rows))
        self.inputs = self._checked(batch, x, state, resets, reset_state, all_states)

    def _checked(
        self, batch: Batch, x: Array, state: Any, resets: Any, reset_state: Any, all_states: Any
    ) -> Inputs:
        if resets is None and reset_state is not None:
            raise ValueError("reset_state is given; expected resets too")
        initial, restart = self.states_in("state", state), self.states_in("reset_state", reset_state)
        return Inputs(batch, x, initial, resets, restart, checks.flag("all_states", all_states), self._extras)

    def _take_extras(self, extras: Mapping[str, Any], outer: tuple[int, ...]) -> None:
        checked = cell_inputs(self._engine, extras, outer)
        self._extras = {name: self.sequence_in(array) for name, array in checked.items()}
        self._flat_extras = [
            name for name in checked if checks.as_array(name, extras[name]).ndim == len(outer)
        ]

    def extra_out(self, name: str, gradient: Array) -> Array:
        return self.sequence_out(gradient)[..., 0 if name in self._flat_extras else slice(None)]

    def sequence_in(self, array: Array) -> Array:
        if self._unbatched:
            return array[:, None]
        return array.swapaxes(0, 1) if self._batch_first else array

    def sequence_out(self, array: Array) -> Array:
        return array[:, 0] if self._unbatched else self.sequence_in(array)

    def states_in(self, name: str, value: Any, *steps: int) -> list[Array] | None:
        if value is None:
            return None
        rows = () if self._unbatched else (self._rows,)
        shapes = [(*steps, self._engine.cells, *rows, width) for width in self._engine.state_sizes]
        states = arrays.states(name, value, shapes, self._engine.state_dtype)
        return [state[..., None, :] for state in states] if states and self._unbatched else states

    def each_state_out(self, states: Sequence[Array]) -> Sequence[Array]:
        return [state[..., 0, :] for state in states] if self._unbatched else states

    def states_out(self, states: Sequence[Array]) -> Any:
        return arrays.one_or_tuple(self.each_state_out(states))

    def output_gradient_in(self, dy: Any) -> Array | None:
        if dy is None:
            return None
        shape = (*self.sequence_out(self.inputs.x).shape[:-1], self._engine.descriptor.output_size)
        return self.sequence_in(arrays.check_shape("dy", arrays.floats("dy", dy, self._engine.dtype), shape))

    def state_gradients_in(self, dstate: Any) -> list[Array] | None:
        return self.states_in("dstate", dstate, *self.inputs.x.shape[: self.inputs.all_states])


class StepCall(Call):
    """One step of one layer: x and the states are [batch, width], or [width]."""

    def __init__(self, engine: Engine, x: Any, state: Any, extras: Mapping[str, Any] = NO_EXTRAS) -> None:
        self._engine, width = engine, engine.descriptor.input_size
        x = arrays.floats("x", x, engine.dtype)
        if x.ndim not in (1, 2) or x.shape[-1] != width:
            raise ValueError(f"x has shape {x.shape}; expected (batch, {width}) or ({width},)")
        self._outer = x.shape[:-1]
        self._first = (0,) * (3 - x.ndim)
        self._take_extras(extras, self._outer)
        x = self.sequence_in(x)
        self.inputs = Inputs(Batch(1, x.shape[1]), x, self.states_in("state", state), extras=self._extras)

    def sequence_in(self, array: Array) -> Array:
        return array[None] if self._outer else array[None, None]

    def sequence_out(self, array: Array) -> Array:
        return array[self._first]

    def states_in(self, name: str, value: Any, *steps: int) -> list[Array] | None:
        shapes = [(*self._outer, width) for width in self._engine.state_sizes]
        states = arrays.states(name, value and tuple(value), shapes, self._engine.state_dtype)
        return states and [*map(self.sequence_in, states)]

    def each_state_out(self, states: Sequence[Array]) -> Sequence[Array]:
        return [state[self._first] for state in states]


class PackedCall(Call):
    """The parts of a PackedSequence. Sequences, and all states if asked for, have a row for each token."""

    def __init__(
        self,
        engine: Engine,
        x: Any,
        state: Any,
        batch_sizes: Any,
        resets: Any,
        reset_state: Any,
        order: Any,
        all_states: bool,
        extras: Mapping[str, Any] = NO_EXTRAS,
    ) -> None:
        self._engine, self._unbatched, self._batch_first = engine, False, False
        live = checks.as_array("batch_sizes", batch_sizes)
        sizes = live.tolist() if live.dtype.kind == "i" and live.ndim == 1 else []  # lists check quicker
        if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
            raise ValueError(f"batch_sizes is {batch_sizes}; expected positive integers that do not increase")
        x = arrays.check_shape(
            "x", arrays.floats("x", x, engine.dtype), (sum(sizes), engine.descriptor.input_size)
        )
        self._rows = sizes[0]
        order = np.arange(self._rows) if order is None else checks.as_array("sorted_indices", order)
        if order.dtype.kind != "i" or order.ndim != 1 or sorted(order.tolist()) != [*range(self._rows)]:
            raise ValueError(f"sorted_indices is {order}; expected each row once")
        batch = Packed(live, self._rows, order.astype(np.int64))
        resets = None if resets is None else arrays.flags("resets", resets, (batch.tokens,))
        self._take_extras(extras, (batch.tokens,))
        self.inputs = self._checked(batch, x, state, resets, reset_state, all_states)

    def state_gradients_in(self, dstate: Any) -> list[Array] | None:
        if not self.inputs.all_states:
            return super().state_gradients_in(dstate)
        shapes = [(len(self.inputs.x), self._engine.cells, width) for width in self._engine.state_sizes]
        return arrays.states("dstate", dstate, shapes, self._engine.state_dtype)
