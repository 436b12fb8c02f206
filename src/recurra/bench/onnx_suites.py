"""The recurrent rows as files exported from PyTorch, and random graphs."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.bench import onnx_draws, onnx_peers, torch_peers
from recurra.bench.graph_rows import GraphRow
from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat, in_float64, thread_counts
from recurra.numpy.rnn import RNN
from recurra.onnx import InferenceSession
from recurra.runtime.memory import Array


class _Caller(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, is_ragged: bool) -> None:
        super().__init__()
        self.layer, self.is_ragged = layer, is_ragged

    def forward(self, x: torch.Tensor, *rest: Any) -> Any:
        if self.is_ragged:
            return pad_packed_sequence(self.layer(pack_padded_sequence(x, rest[0], enforce_sorted=False))[0])[
                0
            ]
        return self.layer(x, rest[0] if len(rest) == 1 else rest or None)


def export(module: torch.nn.Module, feeds: dict[str, Array]) -> bytes:
    """With the TorchScript exporter: the other unrolls a plain RNN, and refuses packed sequences."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(module.eval(), arguments, file, input_names=list(feeds), dynamo=False)
    return file.getvalue()


def _ours(session: InferenceSession, feeds: dict[str, Array]) -> Contestant:
    session.run(None, feeds)
    return Contestant("recurra", f"{len(session.nodes_taken)} node(s)", lambda: session.run(None, feeds)[0])


def drawn(row: GraphRow, threads: int) -> Heat:
    """ONNX Runtime's result is the one expected."""
    proto, feeds, operations = onnx_draws.draw(row.seed, row.steps, row.shape)
    model = proto.SerializeToString()
    peers = [onnx_peers.onnx_runtime(model, feeds, count) for count in thread_counts(threads)]
    ours = _ours(InferenceSession(model, onnx_peers.session_options(threads)), feeds)
    return Heat(row.name, [ours, *peers], peers[0].call(), operations)


def exported(row: Row, threads: int) -> Heat:
    """Single steps take their states as inputs."""
    if row.proj:
        raise ValueError(f"proj is {row.proj}; expected 0, as ONNX has no projected LSTM")
    rnn, x = RNN(row.descriptor, seed=0), row.random_input()
    feeds = {"x": x}
    if row.lengths is not None:
        feeds["lengths"] = row.lengths
    elif row.steps == 1:
        shape = (row.layers * row.directions, row.batch, row.hidden)
        feeds |= {name: np.zeros(shape, np.float32) for name in "hc"[: rnn.descriptor.cell.state_count]}
    model = export(_Caller(torch_peers.layer(row, rnn), row.ragged), feeds)
    session = InferenceSession(model, onnx_peers.session_options(threads))
    contestants = [_ours(session, feeds), onnx_peers.onnx_runtime(model, feeds, threads)]
    return Heat(row.name, contestants, in_float64(rnn)(x, lengths=row.lengths)[0], row.operations)
