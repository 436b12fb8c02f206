"""Heats for the narrow types of recurrent layers: against our own float32, and the peers in that type."""

import dataclasses
import logging
import tempfile
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recurra.bench import onnx_peers
from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat, in_float64, numpy_contestant, thread_counts
from recurra.numpy.rnn import RNN
from recurra.runtime.memory import Array

_PEERS_TOLERANCE = 0.2


def _heat(row: Row, threads: int, exact: RNN, ours: RNN, tolerance: float, peers: Any = ()) -> Heat:
    x = row.random_input()
    contestants = [
        numpy_contestant(row, ours, x.astype(ours.descriptor.dtype), threads),
        dataclasses.replace(numpy_contestant(row, exact, x, threads), library="float32"),
        *(dataclasses.replace(peer, tolerance=_PEERS_TOLERANCE) for peer in peers),
    ]
    expected = in_float64(exact)(x, lengths=row.lengths)[0]
    return Heat(row.name, contestants, expected, row.operations, tolerance=tolerance)


def _narrow_peers(row: Row, rnn: RNN, dtype: str, counts: list[int]) -> Iterator[Contestant]:
    if find_spec("torch"):
        import torch

        from recurra.bench import torch_peers

        if torch_peers.is_native(dtype):
            kind = getattr(torch, dtype)
            module, x = torch_peers.layer(row, rnn).to(kind), torch.from_numpy(row.random_input()).to(kind)
            yield from torch_peers.contestants(
                "torch", {"layer": torch_peers.layer_call(row, module, x)}, counts
            )
    has_openvino = dtype == "bfloat16" and find_spec("onnx") and find_spec("openvino") and not row.proj
    if has_openvino and "BF16" in onnx_peers.openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        model = onnx_peers.recurrent_model(row, rnn, row.random_input())
        yield from (onnx_peers.in_openvino(*model, threads, "bf16") for threads in counts)


def _narrow(row: Row, threads: int, dtype: str) -> Heat:
    exact = RNN(row.descriptor, seed=0)
    ours = RNN(row.descriptor.replace(dtype=dtype), exact.weights)
    return _heat(row, threads, exact, ours, 1e-2, _narrow_peers(row, exact, dtype, thread_counts(threads)))


def bfloat16(row: Row, threads: int) -> Heat:
    return _narrow(row, threads, "bfloat16")


def float16(row: Row, threads: int) -> Heat:
    return _narrow(row, threads, "float16")


def tf32(row: Row, threads: int) -> Heat:
    exact = RNN(row.descriptor, seed=0)
    return _heat(row, threads, exact, RNN(row.descriptor.replace(allow_tf32=True), exact.weights), 1e-3)


def torch_int8(module: Any) -> Any:
    """PyTorch's dynamic quantisation of an LSTM or a GRU."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        quantize: Any = torch.ao.quantization.quantize_dynamic
        return quantize(torch.nn.Sequential(module), {type(module)})[0]


def onnx_runtime_int8(model: bytes) -> bytes:
    """ONNX Runtime's dynamic quantisation, which among recurrent nodes takes only the LSTM."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it advises on every call
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(onnx.load_from_string(model), path := Path(folder, "model.onnx"))
            return path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def _int8_peers(row: Row, rnn: RNN, x: Array, counts: list[int]) -> Iterator[Contestant]:
    if find_spec("torch") and row.cell in ("lstm", "gru") and not row.proj:
        import torch

        from recurra.bench import torch_peers

        call = torch_peers.layer_call(row, torch_int8(torch_peers.layer(row, rnn)), torch.from_numpy(x))
        yield from torch_peers.contestants("torch", {"dynamic": call}, counts)
    if find_spec("onnxruntime") and row.cell == "lstm" and not row.proj:
        model, feeds = onnx_peers.recurrent_model(row, rnn, x)
        model = onnx_runtime_int8(model)
        yield from (onnx_peers.onnx_runtime(model, feeds, threads) for threads in counts)


def int8(row: Row, threads: int) -> Heat:
    exact = RNN(row.descriptor, seed=0)
    peers = _int8_peers(row, exact, row.random_input(), thread_counts(threads))
    return _heat(row, threads, exact, exact.quantize(), 2e-2, peers)
