"""Any call's tensors as padded [steps, rows, width] sequences and [cells, rows, width] states, and back."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recurra.operators.rnn.batch import Batch, Packed
from recurra.operators.rnn.engine import Engine
from recurra.torch.bridge import NO_TABLES, Spec, Tables, check_weights, make_call


def shapes_of(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple([tuple(map(int, each.shape)) for each in tensors])


def checked_batch(engine: Engine, spec: Spec, shapes: Sequence[tuple[int, ...]], tables: Tables) -> Batch:
    """The checks that NumPy's arrays get, on stand-ins for the tensors up to the weights."""
    arrays = [
        np.broadcast_to(np.zeros((), engine.state_dtype if index else engine.dtype), shape)
        for index, shape in enumerate(shapes)
    ]
    return make_call(engine, spec, arrays, tables).inputs.batch


_batch_of_shapes = functools.lru_cache(1024)(functools.partial(checked_batch, tables=NO_TABLES))


class Padding:
    """It checks shapes. Lengths and resets stay tensors, which vmap may have batched or a tracer may follow.

    Each `_out` is the inverse of its `_in`, and also takes a gradient back through it.
    """

    def __init__(self, engine: Engine, spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> None:
        self._engine, self._spec, self._tables, self._x = engine, spec, tables, tensors[0]
        self._is_packed, self._is_step = spec.form == "packed", spec.form == "step"
        x, initial, _, inputs, weights = spec.split(tensors)
        check_weights(engine, weights)
        given = engine, spec._replace(reset_states=0), shapes_of([x, *initial, *inputs])
        batch = (
            checked_batch(*given, tables._replace(resets=None))
            if self._is_packed
            else _batch_of_shapes(*given)
        )
        self.steps, self.rows = batch.steps, batch.rows
        self._is_unbatched = self._x.dim() == (1 if self._is_step else 2) and not self._is_packed
        if isinstance(batch, Packed):
            self._places = tuple(
                torch.as_tensor(each, device=self._x.device) for each in batch.times_and_rows()
            )

    def sequence_in(self, tensor: Tensor) -> Tensor:
        if self._is_packed:
            return tensor.new_zeros(self.steps, self.rows, *tensor.shape[1:]).index_put(self._places, tensor)
        if self._is_step or self._is_unbatched:
            return tensor.reshape(self.steps, self.rows, tensor.shape[-1])
        return tensor.transpose(0, 1) if self._spec.form == "batch_first" else tensor

    def sequence_out(self, tensor: Tensor) -> Tensor:
        if self._is_packed:
            return tensor[self._places]
        if self._is_step or self._is_unbatched:
            return tensor.reshape(*self._x.shape[:-1], tensor.shape[-1])
        return self.sequence_in(tensor)

    def column_in(self, tensor: Tensor) -> Tensor:
        """Like x, with or without an axis of units."""
        return self.sequence_in(tensor if tensor.dim() == self._x.dim() else tensor[..., None])

    def state_in(self, state: Tensor) -> Tensor:
        return state.reshape(self._engine.cells, self.rows, state.shape[-1])

    def state_out(self, state: Tensor) -> Tensor:
        state = state.squeeze(-2) if self._is_unbatched else state
        return state[0] if self._is_step else state

    def every_in(self, states: Tensor) -> Tensor:
        """All of a state's values, as [steps, cells, rows, width]."""
        if self._is_packed:
            return self.sequence_in(states).transpose(1, 2)
        return states.unsqueeze(-2) if self._is_unbatched else states

    def every_out(self, states: Tensor) -> Tensor:
        return self.sequence_out(states.transpose(1, 2)) if self._is_packed else self.state_out(states)

    def results_out(self, y: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [
            self.sequence_out(y),
            *map(self.every_out if self._spec.all_states else self.state_out, states),
        ]

    def all_live(self) -> Tensor:
        return self.sequence_in(torch.ones_like(self._x[..., :1], dtype=torch.bool))

    def live(self) -> Tensor | None:
        """[steps, rows, 1], or None if no row has a length."""
        if (lengths := self._tables.lengths) is None or self._is_packed:
            return self.all_live() if self._is_packed else None
        times = torch.arange(self.steps, device=self._x.device)
        return (times[:, None] < lengths.to(times.device).reshape(self.rows))[..., None]

    def resets(self) -> Tensor | None:
        if (resets := self._tables.resets) is None:
            return None
        return self.sequence_in(resets.to(self._x.device).bool().reshape(*self._x.shape[:-1], 1))
