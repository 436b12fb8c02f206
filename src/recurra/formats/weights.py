"""Weights under PyTorch's names: reading them, finding a layer among others, and checking them."""

import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.rnn import BIASES, MAX_HEADS, MODES, RNNDescriptor, weight_name
from recurra.formats import storage
from recurra.operators import arrays
from recurra.operators.rnn.weights import dequantize, quantize
from recurra.runtime.memory import Array

Source = Mapping[str, Any] | str | os.PathLike[str]
SCALE = ":scale"  # after an int8 matrix's name, the scale of each of its rows

# An RNNCell's weights have no layer suffix.
_NAME = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh)|peephole)(?:_l(\d+)(_reverse)?)?")

# Where a layer's names begin, also if its matrices are kept only as what they are computed from.
_LAYER = re.compile(r"(.*?)(?:parametrizations[./])?weight_[ih]h(?:_l\d+.*|_orig|_[gv]|[./]original\d*)?")
# What computes a weight from others, and the names under which it keeps those.
_PARAMETRISATIONS = {
    "torch.nn.utils.parametrize": re.compile(r"parametrizations[./].*"),
    "torch.nn.utils.prune": re.compile(_NAME.pattern + "_mask"),
    "spectral_norm": re.compile(_NAME.pattern + "_u"),
    "weight_norm": re.compile(_NAME.pattern + "_g"),
}


def _read_npz(path: Path) -> dict[str, Any]:
    """An entry that cannot be read, such as a pickled object, is an error only if the layer needs it."""
    entries: dict[str, Any] = {}
    try:
        with np.load(path, allow_pickle=False) as archive:
            for name in archive.files:
                if name.endswith(".pkl"):
                    raise ValueError(_pickle_message(path))
                try:
                    entries[name] = archive[name]
                except ValueError as error:
                    entries[name] = ValueError(f"{name} in {path} is not a plain array: {error}")
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from None
    return entries


def _pickle_message(path: Path) -> str:
    return (
        f"{path} is a pickled checkpoint, which recurra does not open; expected .npz or .safetensors. "
        "Pass torch.load(path, weights_only=True) instead"
    )


def read(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"weights has type {type(source).__name__}; expected a mapping of names to arrays, or a path"
        )
    path = Path(source).expanduser()
    return _read_npz(path) if is_archive(path) else storage.read_tensors(path)


def is_archive(path: Path) -> bool:
    """Whether the file is a zip archive, whatever its name says. A pickle is refused."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x80") and start[8:] != b"{":  # a safetensors header's length can begin so too
        raise ValueError(_pickle_message(path))
    return start.startswith(b"PK\x03\x04")


def _flatten(mapping: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """A checkpoint often holds its weights one level down, as {"model": ..., "epoch": ...}."""
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _refuse_parametrised(names: Iterable[str]) -> None:
    for name, (tool, pattern) in itertools.product(names, _PARAMETRISATIONS.items()):
        if pattern.fullmatch(name):
            raise ValueError(
                f"weights has {name}, from which {tool} computes a weight; expected the weight itself. "
                "Remove the parametrisation from the module first, or pass the computed tensors"
            )


def select(source: Source, prefix: str | None = None) -> dict[str, Array]:
    """The arrays of the one recurrent layer in `source`, or of that under `prefix`, without the prefix."""
    entries = dict(_flatten(read(source)))
    layers = sorted({m[1] for name in entries if (m := _LAYER.fullmatch(name))})
    if prefix is not None:
        layers = [found for found in layers if found.rstrip("./") == prefix.rstrip("./")] or layers
        if len(layers) != 1 or layers[0].rstrip("./") != prefix.rstrip("./"):
            raise ValueError(f"prefix is {prefix!r}; expected one of {layers}")
    if not layers:
        raise ValueError(f"weights has no weight_hh_l0 under any prefix; its names begin {list(entries)[:8]}")
    if len(layers) > 1:
        raise ValueError(f"weights holds several recurrent layers; choose one with prefix=, from {layers}")
    _refuse_parametrised([name.removeprefix(layers[0]) for name in entries if name.startswith(layers[0])])
    selected: dict[str, Array] = {}
    for full_name, value in entries.items():
        name = full_name.removeprefix(layers[0])
        if full_name.startswith(layers[0]) and not re.search("[./]", name):  # deeper names are other layers'
            name += "_l0" if (match := _NAME.fullmatch(name)) and match[2] is None else ""
            if isinstance(value, ValueError):
                raise value
            if name in selected:
                raise ValueError(f"weights has {name} both with and without its layer suffix; expected one")
            selected[name] = arrays.floats(f"weights[{full_name!r}]", value)
    return in_floats(selected)


def in_floats(weights: Mapping[str, Array]) -> dict[str, Array]:
    """With each int8 matrix times its scales."""
    found = {name: array for name, array in weights.items() if not name.endswith(SCALE)}
    for name, array in found.items():
        if array.dtype == np.int8 and array.ndim == 2:
            if name + SCALE not in weights:
                raise ValueError(f"weights[{name!r}] is int8; expected floats, or {name + SCALE!r} beside it")
            scales = arrays.check_shape(f"weights[{name + SCALE!r}]", weights[name + SCALE], array.shape[:1])
            found[name] = dequantize(array, scales)
        elif name + SCALE in weights:
            raise ValueError(f"weights[{name!r}] has type {array.dtype}; expected int8, as it has scales")
    return found


def infer(weights: Mapping[str, Array], fields: Mapping[str, Any]) -> RNNDescriptor:
    """The descriptor that the shapes show. `fields` override it, and fill in what shapes cannot show."""
    for name in ("weight_hh_l0", "weight_ih_l0", "weight_hr_l0"):
        if name in weights and (weights[name].ndim != 2 or not weights[name].size):
            raise ValueError(f"weights[{name!r}] has shape {weights[name].shape}; expected a matrix")
    main = "weight_hh" if getattr(fields.get("mode"), "recurrent", True) else "weight_ih"
    if f"{main}_l0" not in weights:
        raise ValueError(f"weights lacks {main}_l0; its names are {list(weights)}")
    rows, recurrent = weights[f"{main}_l0"].shape
    recurrent = recurrent if main == "weight_hh" else rows // fields["mode"].gates_count
    recurrent *= checks.integer("heads", fields.get("heads", 1), 1, MAX_HEADS)
    hidden = weights["weight_hr_l0"].shape[1] if "weight_hr_l0" in weights else recurrent
    mode: Any = fields.get("mode") or {hidden: "rnn_tanh", 3 * hidden: "gru", 4 * hidden: "lstm"}.get(rows)
    if mode is None:
        raise ValueError(
            f"weights['weight_hh_l0'] has shape {(rows, recurrent)}; expected 1, 3 or 4 times {hidden} rows"
        )
    bidirectional: bool | str = f"{main}_l0_reverse" in weights
    if bidirectional and "weight_ih_l1" in weights and weights["weight_ih_l1"].shape[-1:] == (recurrent,):
        bidirectional = "sum"
    layers = 1
    while weight_name(main, layers, 0) in weights:
        layers += 1
    biases = tuple(name for name in BIASES["double"] if f"{name}_l0" in weights)
    inferred = {
        "mode": MODES[mode].replace(peepholes=True) if mode == "lstm" and "peephole_l0" in weights else mode,
        "input_size": weights["weight_ih_l0"].shape[1] if "weight_ih_l0" in weights else hidden,
        "hidden_size": hidden,
        "num_layers": layers,
        "proj_size": recurrent if "weight_hr_l0" in weights else 0,
        "bidirectional": bidirectional,
        "bias": next(name for name, present in BIASES.items() if present == biases),
        "dtype": arrays.working_type(weights[f"{main}_l0"]),
    }
    return RNNDescriptor(**{**inferred, **fields})


def describe(weights: Mapping[str, Array], fields: Mapping[str, Any]) -> RNNDescriptor:
    """As `infer`, where nothing else tells a plain RNN's activation."""
    descriptor = infer(weights, fields)
    if "mode" not in fields and descriptor.cell.gates_count == 1:
        raise ValueError(
            "these are the weights of a plain RNN, and shapes cannot show its activation; "
            "pass mode='rnn_tanh' or mode='rnn_relu'"
        )
    return descriptor


def check_names(descriptor: RNNDescriptor, weights: Mapping[str, Any]) -> None:
    shapes = descriptor.weight_shapes
    if unused := [name for name in weights if name not in shapes]:
        raise ValueError(f"weights has {', '.join(unused)}, which the descriptor does not use: {descriptor}")
    if missing := [name for name in shapes if name not in weights]:
        hint = "; a layer without it needs input_mode='skip'" * ("weight_ih_l0" in missing)
        raise ValueError(f"weights lacks {', '.join(missing)}{hint}")


def checked(descriptor: RNNDescriptor, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Read-only copies, in the descriptor's order and type, of exactly the weights that it has.

    If it is quantised, each matrix that can bear it is int8, and has its scales beside it.
    """
    check_names(descriptor, weights)
    stored = {}
    for name, shape in descriptor.weight_shapes.items():
        array = arrays.check_shape(f"weights[{name!r}]", weights[name], shape)
        if descriptor.quantized and array.ndim == 2:
            stored[name] = arrays.read_only_copy(array, np.float32)
            if rounded := quantize(name, stored[name]):
                stored[name] = arrays.read_only_copy(rounded[0], np.int8)
                stored[name + SCALE] = arrays.read_only_copy(rounded[1], np.float32)
        else:
            stored[name] = arrays.read_only_copy(array, descriptor.dtype)
            if descriptor.dtype == "float16" and np.count_nonzero(np.isinf(stored[name]) != np.isinf(array)):
                raise ValueError(f"weights[{name!r}] has values past float16's range; expected a wider dtype")
    return stored


def initial(descriptor: RNNDescriptor, seed: int | None) -> dict[str, Array]:
    """Uniform within 1 / sqrt(hidden size) of zero, as PyTorch's are, unless the cell says otherwise."""
    generator, bound = np.random.default_rng(seed), descriptor.hidden_size**-0.5
    weights = {
        name: generator.uniform(-bound, bound, shape) for name, shape in descriptor.weight_shapes.items()
    }
    for name, units, value in descriptor.first_values():
        weights[name][units] = value
    return weights
