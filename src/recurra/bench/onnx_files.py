"""A user's own ONNX file, through recurra and through ONNX Runtime."""

import contextlib
import re
import statistics
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from recurra.bench import race, report
from recurra.bench.onnx_peers import session_options
from recurra.onnx import InferenceSession
from recurra.onnx.model import ELEMENTS
from recurra.runtime.memory import Array

_NAMES_SHOWN = 12


def _settings(texts: Sequence[str], inputs: Sequence[Any]) -> dict[str, list[int]]:
    names = [value.name for value in inputs] + [
        n for value in inputs for n in value.shape if isinstance(n, str)
    ]
    found = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"\W*\d+(\s*[x,×*]\s*\d+)*\W*", sizes, re.IGNORECASE) or "-" in sizes:  # noqa: RUF001
            raise ValueError(f"--shape is {text!r}; expected NAME=SIZES, as in x=1x3x224x224")
        name = name or (names[0] if len(inputs) == 1 else "")
        if name not in names:
            raise ValueError(f"--shape names {name!r}; expected one of {', '.join(dict.fromkeys(names))}")
        found[name] = [int(size) for size in re.findall(r"\d+", sizes)]
    return found


def _saved_inputs(path: str, inputs: Sequence[Any]) -> dict[str, Array]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not a whole .npz file; expected one from numpy.savez")
    with np.load(path) as archive:
        arrays = dict(archive)
    types = {value.name: _dtype(value) for value in inputs}
    if unknown := arrays.keys() - types.keys():
        raise ValueError(f"{path} holds {min(unknown)!r}; expected some of the inputs {', '.join(types)}")
    for name, array in arrays.items():
        if not np.can_cast(array.dtype, types[name], "same_kind"):
            raise ValueError(f"{name!r} in {path} has type {array.dtype}; expected {types[name]}")
    return {name: array.astype(types[name], "C") for name, array in arrays.items()}


def _dtype(value: Any) -> np.dtype[Any]:
    if value.type not in ELEMENTS:
        raise ValueError(f"input {value.name!r} is a {value.type}; expected a tensor")
    return helper.tensor_dtype_to_np_dtype(ELEMENTS[value.type])


def _feeds(inputs: Sequence[Any], shapes: Sequence[str], saved: str | None) -> dict[str, Array]:
    """What the file lacks is random, or ones for integers. An open first axis is 1 unless it is given."""
    feeds, given = _saved_inputs(saved, inputs) if saved else {}, _settings(shapes, inputs)
    given |= {name: list(array.shape) for name, array in feeds.items()}
    axes: dict[Any, int] = {value.shape[0]: 1 for value in inputs if value.shape and value.shape[0]}
    for value in inputs:
        axes |= {axis: n for axis, n in zip(value.shape, given.get(value.name, ()), strict=False) if axis}
    axes |= {name: sizes[0] for name, sizes in given.items()}
    random = np.random.default_rng(0)
    for value in [value for value in inputs if value.name not in feeds]:
        found = [
            n if isinstance(n, int) else axes.get(n, None if i else 1) for i, n in enumerate(value.shape)
        ]
        shape, dtype = given.get(value.name, found), _dtype(value)
        if None in shape:
            raise ValueError(
                f"input {value.name!r} has shape {value.shape}; expected --inputs, or --shape "
                f"{value.name}={'x'.join(str(size or 100) for size in shape)} or the like"
            )
        if dtype.kind not in "fiub":
            raise ValueError(f"input {value.name!r} is a {value.type}; expected it in --inputs")
        sizes: Any = shape
        feeds[value.name] = np.asarray(
            random.standard_normal(sizes) if dtype.kind == "f" else np.ones(sizes), dtype
        )
    return feeds


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _difference(ours: Any, theirs: Any) -> float:
    """The largest, where NaN equals NaN. What cannot be subtracted differs by 0 or by infinity."""
    if isinstance(theirs, list) and len(ours) == len(theirs):
        return float(np.max([*map(_difference, ours, theirs)], initial=0))
    if isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return _difference([*map(ours.get, theirs)], [*theirs.values()])
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if theirs.dtype.kind not in "fiub" or ours.shape != theirs.shape:
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    return float(np.abs(ours[differs].astype(np.float64) - theirs[differs]).max(initial=0))


def _quiet_options(threads: int) -> Any:
    options = session_options(threads)
    options.log_severity_level = 4
    return options


@contextlib.contextmanager
def _as_value_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith("onnxruntime"):  # its errors have no common base
            raise ValueError(f"ONNX Runtime cannot run {path}: {error}") from None
        raise


def explain(path: str, shapes: Sequence[str], saved: str | None, threads: int, take: str) -> str:
    with _as_value_errors(path):
        session = InferenceSession(path, _quiet_options(threads), ["CPUExecutionProvider"], take=take)
        return str(session.explain(_feeds(session.get_inputs(), shapes, saved)))


def measure(
    path: str, shapes: Sequence[str], saved: str | None, threads: int, rounds: int, seconds: float
) -> dict[str, Any]:
    """Times are in seconds."""
    options = _quiet_options(threads)
    with _as_value_errors(path):
        ours = InferenceSession(path, options, ["CPUExecutionProvider"])
        theirs = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        feeds = _feeds(ours.get_inputs(), shapes, saved)
        expected = theirs.run(None, feeds)
    difference = _difference(ours.run(None, feeds), expected)
    calls = {"recurra": lambda: ours.run(None, feeds), "onnxruntime": lambda: theirs.run(None, feeds)}
    contestants = [race.Contestant(library, "", call) for library, call in calls.items()]
    times = dict(zip(calls, race.race(contestants, rounds, seconds), strict=True))
    share = statistics.median(ours.time_in_our_nodes(feeds) for _ in range(rounds))
    return {
        "model": path,
        "inputs": {name: array.shape for name, array in feeds.items()},
        "threads": threads,
        "nodes_taken": ours.nodes_taken,
        "share_in_nodes_taken": share,
        "times": times,
        "ratio": times["onnxruntime"] / times["recurra"],
        "largest_difference": difference,
        "largest_output": max([0.0, *(float(np.abs(y).max(initial=0)) for y in expected if _is_real(y))]),
    }


def lines(result: Mapping[str, Any]) -> Iterator[str]:
    taken, times = result["nodes_taken"], result["times"]
    names = ", ".join([*taken[:_NAMES_SHOWN], *["..."] * (len(taken) > _NAMES_SHOWN)])
    share = f"{len(taken)}, with {result['share_in_nodes_taken']:.0%} of recurra's time: {names}"
    difference, largest = result["largest_difference"], result["largest_output"]
    facts = {
        "inputs": ", ".join(f"{name} {list(shape)}" for name, shape in result["inputs"].items()),
        "threads": result["threads"],
        "nodes taken": share if taken else "none",
        "onnxruntime": report.duration(times["onnxruntime"]),
        "recurra": f"{report.duration(times['recurra'])} ({result['ratio']:.2f}x)",
        "largest difference": f"{difference:.1e}, in outputs up to {largest:.3g}",
    }
    return (f"{name:<19} {value}" for name, value in facts.items())
