"""The commonest call, with the least Python: inference on contiguous sequences.

A front end checks its arrays against the shapes here, allocates the results, and passes addresses.
"""

import functools
import logging
import struct
from collections.abc import Sequence

from recurra.cpu.rnn.passes import Shape
from recurra.operators.rnn.engine import Engine, calls, log
from recurra.runtime.openmp import default_team


class Shortcut:
    def __init__(
        self,
        engine: Engine,
        steps: int,
        rows: int,
        threads: int,
        live: bool,
        narrow_states: bool = False,
        padded: bool = False,
    ) -> None:
        self._engine = engine
        self._shape = Shape(
            steps,
            rows,
            b"" if padded else None,
            False,
            False,
            threads,
            live,
            narrow_states=narrow_states,
            padded=padded,
        )
        self._job = engine.job(self._shape, None)
        self.output_shape = (steps, rows, engine.descriptor.output_size)
        self.state_shapes = [(engine.cells, rows, width) for width in engine.state_sizes]
        self._pack = struct.Struct(f"{len(engine.first_slots(live)) + padded}Q").pack

    def run(self, x: int, y: int, states: Sequence[int], weights: Sequence[int]) -> None:
        """`states` are the initial ones and then the final ones.

        `weights` are a snapshot's slots in order or, if live, every weight in the descriptor's order.
        If `padded`, the address of the lengths comes after them.
        """
        if log.isEnabledFor(logging.INFO):
            self._engine.explain(self._job, self._shape)
        self._job.run(default_team(), self._pack(next(calls), x, y, *states, *weights))


shortcut_for = functools.lru_cache(1024)(Shortcut)
