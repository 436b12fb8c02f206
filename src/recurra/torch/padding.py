"""Any call's tensors as padded [steps, rows, width] sequences and [cells, rows, width] states, and back."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.cpu.rnn.stack import Stack
from recurra.operators.rnn.recurrence import Options, Recurrence
from recurra.runtime.buffers import Layout
from recurra.torch.spec import Spec, Tables


@functools.lru_cache(1024)
def _checked(stack: Stack, form: str, *shapes: tuple[str, tuple[int, ...]]) -> Recurrence:
    """The operator's checks, on stand-ins for the tensors."""
    types = dict.fromkeys(("lengths", "batch_sizes", "order"), "int64") | {"mask": "bool", "resets": "bool"}
    layouts = {name: Layout.dense(shape, types.get(name, stack.descriptor.dtype)) for name, shape in shapes}
    return Recurrence(stack, layouts, Options(form))


class Padding:
    """It checks shapes. Lengths, masks and resets stay tensors, which vmap may batch or a tracer may follow.

    The live steps of a masked row are closed up, so that the row has a length like any other.
    Each `_out` is the inverse of its `_in`, and also takes a gradient back through it.
    """

    def __init__(self, stack: Stack, spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> None:
        self._stack, self._spec, self._tables, self._x = stack, spec, tables, tensors[0]
        self._is_packed, self._is_step = spec.form == "packed", spec.form == "step"
        self._is_unbatched = self._x.dim() == (1 if self._is_step else 2) and not self._is_packed
        given: dict[str, Any] = dict(zip(spec.names(stack), tensors, strict=True)) | {"resets": tables.resets}
        is_masked = tables.lengths is not None and tables.lengths.dtype is torch.bool
        if self._is_packed:
            given |= tables._replace(resets=None).arrays(spec)
        else:
            given["mask" if is_masked else "lengths"] = tables.lengths
        shapes = [(name, tuple(map(int, each.shape))) for name, each in given.items() if each is not None]
        self.operator = _checked(stack, spec.form, *shapes)
        self.steps, self.rows, *_ = self.operator.shape
        self._lengths, self._closed, device = tables.lengths, None, self._x.device
        if self._is_packed:
            self.operator.check_tables(given)
            times, ranks = (np.arange(self.rows) < given["batch_sizes"][:, None]).nonzero()
            self._places = (
                torch.tensor(times, device=device),
                torch.tensor(given["order"][ranks], device=device),
            )
        elif is_masked:
            mask = self.column_in(given["mask"].to(device))[..., 0]
            self._lengths, self._closed = mask.sum(0), (~mask).to(torch.int8).argsort(dim=0, stable=True)

    def _close_up(self, tensor: Tensor, undo: bool = False) -> Tensor:
        if self._closed is None:
            return tensor
        return tensor[self._closed.argsort(0) if undo else self._closed, torch.arange(self.rows)]

    def sequence_in(self, tensor: Tensor) -> Tensor:
        if self._is_packed:
            return tensor.new_zeros(self.steps, self.rows, *tensor.shape[1:]).index_put(self._places, tensor)
        if self._is_step or self._is_unbatched:
            return self._close_up(tensor.reshape(self.steps, self.rows, tensor.shape[-1]))
        return self._close_up(tensor.transpose(0, 1) if self._spec.form == "batch_first" else tensor)

    def sequence_out(self, tensor: Tensor) -> Tensor:
        if self._is_packed:
            return tensor[self._places]
        tensor = self._close_up(tensor, undo=True)
        if self._is_step or self._is_unbatched:
            return tensor.reshape(*self._x.shape[:-1], tensor.shape[-1])
        return tensor.transpose(0, 1) if self._spec.form == "batch_first" else tensor

    def column_in(self, tensor: Tensor) -> Tensor:
        """Like x, with or without an axis of units."""
        return self.sequence_in(tensor if tensor.dim() == self._x.dim() else tensor[..., None])

    def state_in(self, state: Tensor) -> Tensor:
        return state.reshape(self._stack.cells, self.rows, state.shape[-1])

    def state_out(self, state: Tensor) -> Tensor:
        state = state.squeeze(-2) if self._is_unbatched else state
        return state[0] if self._is_step else state

    def every_in(self, states: Tensor) -> Tensor:
        """All of a state's values, as [steps, cells, rows, width]."""
        if self._is_packed:
            return self.sequence_in(states).transpose(1, 2)
        states = states.unsqueeze(-2) if self._is_unbatched else states
        return self._close_up(states.transpose(1, 2)).transpose(1, 2)

    def every_out(self, states: Tensor) -> Tensor:
        if self._is_packed:
            return self.sequence_out(states.transpose(1, 2))
        return self.state_out(self._close_up(states.transpose(1, 2), undo=True).transpose(1, 2))

    def results_out(self, y: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [
            self.sequence_out(y),
            *map(self.every_out if self._spec.all_states else self.state_out, states),
        ]

    def all_live(self) -> Tensor:
        return self.sequence_in(torch.ones_like(self._x[..., :1], dtype=torch.bool))

    def live(self) -> Tensor | None:
        """[steps, rows, 1], or None if no row has a length."""
        if (lengths := self._lengths) is None or self._is_packed:
            return self.all_live() if self._is_packed else None
        times = torch.arange(self.steps, device=self._x.device)
        return (times[:, None] < lengths.to(times.device).reshape(self.rows))[..., None]

    def resets(self) -> Tensor | None:
        if (resets := self._tables.resets) is None:
            return None
        return self.sequence_in(resets.to(self._x.device).bool().reshape(*self._x.shape[:-1], 1))
