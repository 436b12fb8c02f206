"""The recurrent operator on its own, as a prepared call."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from recurra.cpu.rnn.stack import Stack
from recurra.descriptors.rnn import RNNDescriptor
from recurra.operators import fingerprint
from recurra.operators.rnn.recurrence import Options, Recurrence
from recurra.runtime import tuning
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.recording import Recording

KEPT_CALLS = 1024
Watched = tuple[Sequence[int], bool]  # the arguments of `fingerprint.checking`


class Prepared:
    """`call.run` takes the addresses of the arrays `given` and of the `results`, then any watched ones."""

    def __init__(
        self, operator: Recurrence, emit: Callable[[Recording, Mapping[str, Buffer]], None],
        given: Mapping[str, Layout], results: Mapping[str, Layout], threads: int,
        watched: Watched | None = None,
    ) -> None:  # fmt: skip
        def record(recording: Recording) -> None:
            buffers = {name: recording.input(name, layout) for name, layout in given.items()}
            buffers |= {name: recording.output(name, layout) for name, layout in results.items()}
            with fingerprint.checking(recording, *watched) if watched else contextlib.nullcontext():
                emit(recording, buffers)

        self.operator, self.results, self.threads = operator, results, threads
        self.call = tuning.prepare(record, threads)
        self._backward: dict[object, Prepared] = {}

    @staticmethod
    def forward(
        descriptor: RNNDescriptor | Stack, inputs: Mapping[str, Layout], options: Options, threads: int,
        watched: Watched | None = None,
    ) -> "Prepared":  # fmt: skip
        operator = Recurrence(descriptor, inputs, options, threads)
        return Prepared(operator, operator.forward, operator.inputs, operator.results, threads, watched)

    def backward(self, gradients: Mapping[str, Layout], wanted: Sequence[str]) -> "Prepared":
        """From the inputs, the tape and the results' `gradients`, to those of the inputs `wanted`."""
        key, operator = (*gradients.items(), *wanted), self.operator
        if key not in self._backward:
            given = {**operator.inputs, "tape": operator.results["tape"], **gradients}
            results = {f"d.{name}": operator.gradient_layout(name) for name in wanted}
            self._backward[key] = Prepared(operator, operator.backward, given, results, self.threads)
        return self._backward[key]


@functools.lru_cache(KEPT_CALLS)
def _prepare(
    descriptor: RNNDescriptor | Stack, inputs: tuple[tuple[str, Layout], ...], options: Options, threads: int
) -> Prepared:
    return Prepared.forward(descriptor, dict(inputs), options, threads)


def prepare(
    descriptor: RNNDescriptor | Stack, inputs: Mapping[str, Layout], options: Options, threads: int
) -> Prepared:
    """`Prepared.forward`, kept for the next call with the same arguments."""
    return _prepare(descriptor, tuple(inputs.items()), options, threads)
