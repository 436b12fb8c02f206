"""A call's arguments, between the layouts that users have and the one that the engine takes."""

from collections.abc import Sequence
from typing import Any

from recurra.descriptors import checks
from recurra.layers import arrays
from recurra.runtime.memory import Array
from recurra.stack.batch import batch_of
from recurra.stack.engine import Engine, Inputs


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
        elif reset_state is not None:
            raise ValueError("reset_state is given; expected resets too")
        x = self.sequence_in(x)
        steps, self._rows, _ = x.shape
        self.inputs = Inputs(
            batch_of(steps, self._rows, arrays.lengths(lengths, steps, self._rows)),
            x,
            self.states_in("state", state),
            resets,
            self.states_in("reset_state", reset_state),
            checks.flag("all_states", all_states),
        )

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
        states = arrays.states(name, value, shapes, self._engine.dtype)
        return [state[..., None, :] for state in states] if states and self._unbatched else states

    def states_out(self, states: Sequence[Array]) -> Any:
        return arrays.one_or_tuple([state[..., 0, :] for state in states] if self._unbatched else states)
