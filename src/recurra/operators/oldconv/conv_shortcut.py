"""The commonest convolution, with the least Python: a front end checks its arrays and passes addresses."""

import logging
import struct
from collections.abc import Hashable
from typing import TypeVar

import numpy as np

from recurra.operators.oldconv import convolution
from recurra.operators.oldconv.convolution import SLOTS, Epilogue, Snapshot, log
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.panels import Order
from recurra.runtime.memory import address
from recurra.runtime.openmp import default_team

_CHANGING = SLOTS[:7]
_pack_changing = struct.Struct(f"{len(_CHANGING) - 1}Qf4x").pack  # the last is the scale
_MOST_KEPT = 256


class Shortcut:
    """For contiguous images of one `shape`, [batch, channels, height, width], in the outputs' layout.

    Of the epilogue's residual, only whether there is one counts.
    """

    def __init__(
        self,
        d: ConvDescriptor,
        shape: tuple[int, ...],
        weights: Snapshot | Order,
        epilogue: Epilogue,
        channels_last: bool,
        threads: int,
        takes_bytes: bool = False,
    ) -> None:
        self._how = how = convolution.prepared(
            d, shape, weights, epilogue, (channels_last,) * 2, threads, takes_bytes
        )
        self._numbers, arrays = convolution.constants(how, weights, epilogue)
        self._kept_alive = weights, arrays
        self._numbers |= {name: address(array) for name, array in arrays.items()}
        self._rest = how.job.bind(self._numbers, {})[8 * len(_CHANGING) :]
        self._bias, self._no_marks = self._numbers["bias"], bytes(how.marks)
        images, channels, *sides = how.output_shape
        self.output_shape = (images, *sides, channels) if channels_last else how.output_shape

    def run(
        self, x: int, y: int, residual: int = 0, weights: int = 0, bias: int = 0, scale: float = 0
    ) -> None:
        """`weights` and `bias` are the live ones."""
        how, uneven = self._how, np.zeros(len(self._no_marks), bool)
        changing = _pack_changing(x, y, residual, weights, bias or self._bias, address(uneven), scale)
        if log.isEnabledFor(logging.INFO):
            convolution.explain(how.job, how.problem)
        how.job.run(default_team(), changing + self._rest)
        if uneven.tobytes() != self._no_marks:
            how.redo(
                uneven, self._numbers | dict(zip(_CHANGING, memoryview(changing).cast("Q"), strict=True)), {}
            )


_Kept = TypeVar("_Kept", bound=Shortcut)


class Shortcuts(dict[Hashable, _Kept]):
    """A layer with a snapshot has its own, so that they go when it does."""

    def keep(self, key: Hashable, shortcut: _Kept) -> None:
        if len(self) >= _MOST_KEPT:
            self.clear()
        self[key] = shortcut
