"""Inference on plain contiguous tensors, straight to the job. Anything else takes the general path."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.operators.rnn.engine import Engine
from recurra.operators.rnn.shortcut import Shortcut
from recurra.runtime.memory import address
from recurra.torch.base import TYPES, plain_addresses, to_tensor
from recurra.torch.networks import describe, engine_of


class TensorShortcut:
    def __init__(
        self, engine: Engine, form: str, shape: torch.Size, dtype: torch.dtype, threads: int, live: bool
    ) -> None:
        self._engine = engine
        self._is_step, self._swaps, self._dtype = form == "step", form == "batch_first", dtype
        steps, self._rows = (
            (1, shape[0]) if self._is_step else (shape[1], shape[0]) if self._swaps else shape[:2]
        )
        self._shortcut = inner = Shortcut(engine, steps, self._rows, threads, live, engine.network.is_narrow)
        self._output_shape = inner.output_shape
        self._state_shapes = [shape[self._is_step :] for shape in inner.state_shapes]
        self._stateless = [(steps, self._rows, engine.descriptor.input_size)[self._is_step :]]
        self._weight_shapes = list(engine.weight_shapes.values()) * live
        self._weight_names = [
            name.removesuffix("_l0" * self._is_step) for name in engine.weight_shapes
        ] * live

    def __call__(
        self, x: Tensor, hx: Any, parameters: Mapping[str, Any], packed: Sequence[int]
    ) -> list[Tensor] | None:
        """The output and the states, or None if a tensor does not qualify."""
        dtype, shapes, weights = self._dtype, self._state_shapes, map(parameters.get, self._weight_names)
        if self._swaps:
            x = x.transpose(0, 1).contiguous()
        if hx is None:
            found = plain_addresses((x, *weights), self._stateless + self._weight_shapes, dtype)
            zeros = self._engine.zero_state(self._rows)
            if found:
                found[1:1] = map(address, zeros)
        elif len(shapes) == 1 or (type(hx) is tuple and len(hx) == len(shapes)):
            given = (x, hx, *weights) if len(shapes) == 1 else (x, *hx, *weights)
            found = plain_addresses(given, self._stateless + shapes + self._weight_shapes, dtype)
        else:
            return None
        if not found:
            return None
        final = [to_tensor(np.empty(shape, self._engine.dtype)) for shape in shapes]  # the quickest way
        y = (
            final[0] if self._is_step else to_tensor(np.empty(self._output_shape, self._engine.dtype))
        )  # a step writes h twice
        states = found[1 : 1 + len(shapes)] + [each.data_ptr() for each in final]
        self._shortcut.run(found[0], y.data_ptr(), states, packed or found[1 + len(shapes) :])
        return [y.transpose(0, 1) if self._swaps else y, *final]


@functools.lru_cache(1024)
def shortcut_for(
    options: str, fields: tuple[Any, ...], form: str, shape: torch.Size, dtype: torch.dtype, threads: int,
    frozen: Engine | None,
) -> TensorShortcut | None:  # fmt: skip
    if dtype not in TYPES or len(shape) != (2 if form == "step" else 3) or not all(shape):
        return None
    engine = frozen or engine_of(describe(options, *fields)[0], dtype)
    return None if engine.extras else TensorShortcut(engine, form, shape, dtype, threads, live=not frozen)
