"""Who races whom on a row."""

import functools
from dataclasses import dataclass
from importlib.util import find_spec

from recurra.bench import onnx_peers
from recurra.bench.race import TOLERANCE, Contestant
from recurra.bench.rows import Row
from recurra.numpy.rnn import RNN
from recurra.runtime.machine import set_num_threads
from recurra.runtime.memory import Array


@dataclass(frozen=True)
class Heat:
    name: str
    contestants: list[Contestant]  # ours are those of the library "recurra"
    expected: Array  # from float64
    operations: float
    paced: bool = False  # also time it at the pace of audio
    tolerance: float = TOLERANCE
    reading: tuple[int, int] = 0, 0  # bytes that any implementation goes through, and how many times


def thread_counts(most: int) -> list[int]:
    """A peer runs at each of these, and its best counts."""
    return sorted({1, most, max(1, most // 2), max(1, most // 4)})


def in_float64(rnn: RNN) -> RNN:
    return RNN(rnn.descriptor.replace(dtype="float64"), rnn.weights)


def numpy_contestant(row: Row, rnn: RNN, x: Array, threads: int) -> Contestant:
    ready, lengths = functools.partial(set_num_threads, threads), row.lengths
    if row.steps == 1 and row.directions == 1:
        return Contestant("recurra", "stream", functools.partial(rnn.stream(row.batch), x[0]), ready)
    return Contestant("recurra", "call", lambda: rnn(x, lengths=lengths)[0], ready)


def inference(row: Row, threads: int) -> Heat:
    """From NumPy, against every peer."""
    rnn, x, counts = RNN(row.descriptor, seed=0), row.random_input(), thread_counts(threads)
    contestants = [numpy_contestant(row, rnn, x, threads)]
    if find_spec("torch"):
        from recurra.bench import torch_peers

        contestants += torch_peers.contestants("torch", torch_peers.inference_calls(row, rnn, x), counts)
    if find_spec("onnx") and not row.proj:
        contestants += onnx_peers.contestants(*onnx_peers.recurrent_model(row, rnn, x), counts)
    return Heat(
        row.name,
        contestants,
        in_float64(rnn)(x, lengths=row.lengths)[0],
        row.operations,
        row.steps == row.batch == 1,
        reading=row.reading(),
    )
