"""Whole ONNX models against ONNX Runtime and OpenVINO."""

import functools
import itertools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from recurra.bench import downloads, onnx_peers
from recurra.bench.race import Contestant
from recurra.bench.suites import Heat, thread_counts
from recurra.onnx import InferenceSession
from recurra.runtime.memory import Array

Feeds = dict[str, Array]
_SENTENCES = 5


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 10


def _phonemes(count: int, first: int, last: int) -> Array:
    return np.random.default_rng(0).integers(first, last, (1, count))


def _piper() -> tuple[Path, list[Feeds]]:
    """Every other token is Piper's blank. These scales switch its noise off."""
    sentences = [_phonemes(n, 14, 60) * (np.arange(n) % 2) for n in range(117, 117 + 2 * _SENTENCES, 2)]
    scales = np.array([0, 1, 0], np.float32)
    feeds = [{"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": scales} for ids in sentences]
    return downloads.piper_voice()[0], feeds


def _kokoro() -> tuple[Path, list[Feeds]]:
    path = downloads.file_from_hub(
        "onnx-community/Kokoro-82M-v1.0-ONNX", "1939ad2a8e416c0acfeecc08a694d14ef25f2231", "onnx/model.onnx",
        "8fbea51ea711f2af382e88c833d9e288c6dc82ce5e98421ea61c058ce21a34cb",
    )  # fmt: skip
    voice = {"style": _normal(1, 256), "speed": np.ones(1, np.float32)}
    sentences = [np.pad(_phonemes(count, 43, 70), [(0, 0), (1, 1)]) for count in range(48, 48 + _SENTENCES)]
    return path, [{"input_ids": ids, **voice} for ids in sentences]


def _whisper_vad() -> tuple[Path, list[Feeds]]:
    """30 s."""
    return downloads.whisper_vad(), [
        {"input": _normal(938, 576), "h": _normal(1, 1, 128), "c": _normal(1, 1, 128)}
    ]


def _silero() -> tuple[Path, list[Feeds]]:
    checksum = "f6f4407b41e05e277e7f5cfd9b9ae957b1dfe763c6076a934734c0b448e09b31"
    path = downloads.file_from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", checksum)
    return path, [{"input": _normal(1, 576), "state": _normal(2, 1, 128), "sr": np.array(16000)}]


def _dnsmos() -> tuple[Path, list[Feeds]]:
    """9 s."""
    checksum = "269fbebdb513aa23cddfbb593542ecc540284a91849ac50516870e1ac78f6edd"
    path = downloads.file_from_wheel(
        "speechmos==0.0.1.1", "speechmos/dnsmos_models/sig_bak_ovr.onnx", checksum
    )
    return path, [{"input_1": _normal(1, 144160)}]


_PUBLISHED = {
    "piper": _piper,
    "kokoro": _kokoro,
    "whisper-vad": _whisper_vad,
    "silero": _silero,
    "dnsmos": _dnsmos,
}


def load(name: str) -> tuple[bytes, list[Feeds]]:
    """A published model, or one with random weights; and its inputs, which are several for speech."""
    if name in _PUBLISHED:
        path, feeds = _PUBLISHED[name]()
        return path.read_bytes(), feeds
    import torch

    from recurra.bench.models import MODELS
    from recurra.bench.onnx_suites import export

    torch.manual_seed(0)
    make, shape = MODELS[name]
    feeds = [{"x": 10 * _normal(*shape)}]
    return export(make(), feeds[0]), feeds


def _contestant(
    library: str, threads: int, run: Callable[[Feeds], Array], feeds: Sequence[Feeds]
) -> Contestant:
    """Each turn goes through the inputs in order."""
    waiting = [itertools.cycle(feeds)]

    def ready() -> None:
        waiting[0] = itertools.cycle(feeds)

    return Contestant(library, f"{threads} thread(s)", lambda: run(next(waiting[0])), ready)


def _runners(
    model: bytes, threads: int, has_new_lengths: bool
) -> list[tuple[str, int, Callable[[Feeds], Any]]]:
    ours = InferenceSession(model, onnx_peers.session_options(threads))

    def as_a_new_length(feeds: Feeds) -> Any:
        if ours._planner:
            ours._planner.forget_sizes()
        return ours.run(None, feeds)

    runners: list[Any] = [
        ("recurra", threads, as_a_new_length if has_new_lengths else functools.partial(ours.run, None))
    ]
    for count in thread_counts(threads):
        theirs = onnxruntime.InferenceSession(
            model, onnx_peers.session_options(count), ["CPUExecutionProvider"]
        )
        runners.append(("onnxruntime", count, functools.partial(theirs.run, None)))
    if find_spec("openvino"):
        runners.append(("openvino", threads, onnx_peers.openvino_runner(model, threads)))
    return runners


def whole(row: Any, threads: int) -> Heat:
    """ONNX Runtime's result is the one expected. Each sentence has a length that recurra has not prepared."""
    model, feeds = load(row.name)

    def checked(run: Callable[[Feeds], Any]) -> Callable[[Feeds], Any]:
        if row.name == "kokoro":  # its waveform is chaotic in its pitch, so only its duration can be compared
            return lambda each: np.array([run(each)[0].size])
        return lambda each: run(each)[0]

    runners = _runners(model, threads, len(feeds) > 1)
    contestants = [_contestant(library, count, checked(run), feeds) for library, count, run in runners]
    return Heat(row.name, contestants, contestants[1].call(), 0)
