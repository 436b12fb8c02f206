"""Saved layers: a safetensors file with the descriptor, as JSON, in its metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from recurra.descriptors.checks import BFLOAT16
from recurra.jit import files
from recurra.runtime.memory import Array

FORMAT_VERSION = 2  # 1 is the same without narrow types, users' cells, heads and regularisers
_TYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": BFLOAT16, "I8": "i1"}


def write(
    path: str | os.PathLike[str], kind: str, fields: dict[str, Any], tensors: Mapping[str, Array]
) -> None:
    """Replace `path` in one move, so that a failure leaves what was there."""
    path = Path(path).expanduser().resolve()
    metadata = {"recurra": json.dumps({"format": FORMAT_VERSION, "kind": kind, "descriptor": fields})}
    with files.replacing(path, 0o600 if path.exists() else 0o666) as draft:
        with draft.open("wb") as file:
            file.write(safetensors.numpy.save(dict(tensors), metadata))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)


def _unreadable(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is not a readable .safetensors or .npz file: {error}")


def read_tensors(path: Path) -> dict[str, Array]:
    """The float and int8 tensors. Others stay raw bytes, which is an error only if a layer needs them."""
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise _unreadable(path, error) from None
    tensors: dict[str, Array] = {}
    for name, entry in entries:
        if entry["dtype"] in _TYPES:
            values = np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
        else:
            values = np.frombuffer(entry["data"], "V1")
            entry["shape"] = [len(values)]
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def read_description(path: Path) -> tuple[str, dict[str, Any]] | None:
    """The kind of layer and its descriptor's fields, or None for a file that recurra did not write."""
    path.open("rb").close()  # a missing file gets Python's own error
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get("recurra")
    except safetensors.SafetensorError as error:
        raise _unreadable(path, error) from None
    if text is None:
        return None
    try:
        header = json.loads(text)
        version, kind, fields = header["format"], str(header["kind"]), dict(header["descriptor"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} has damaged recurra metadata: {error!r}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}; expected at most {FORMAT_VERSION}. Upgrade recurra"
        )
    return kind, fields
