"""Reading a model, and the external data that it names."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper

type Source = str | bytes | os.PathLike[str] | onnx.ModelProto

_FIRST_BYTE = b"\x08"  # of field 1, the IR version, which every writer puts first
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the file",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    yield from getattr(graph, "initializer", ())
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for inner in subgraphs(node):
            yield from _tensors(inner)


def _parse(name: str, content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    found = "cut short or damaged" if content.startswith(_FIRST_BYTE) else "not ONNX" if content else "empty"
    found = next((kind for start, kind in _LOOKALIKES.items() if content.startswith(start)), found)
    raise ValueError(f"{name} ({len(content):,} bytes) is {found}; expected a whole ONNX model")


class ModelFile:
    """`folder` holds the external data of a model that is not given by its path."""

    def __init__(self, source: Source, folder: str = ".") -> None:
        self._folders = [Path(folder).resolve()]
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            self.model = _parse(str(path), path.read_bytes())
            # A hub's cache keeps the model and its data as links into one other folder.
            self._folders = [path.parent.resolve(), path.resolve().parent]
        elif isinstance(source, bytes | onnx.ModelProto):
            self.model = _parse(
                "the model", source if isinstance(source, bytes) else source.SerializeToString()
            )
        else:
            raise TypeError(f"the model has type {type(source).__name__}; expected a path or bytes")
        self._external = [
            (tensor, self._locate(tensor))
            for graph in (self.model.graph, *self.model.functions)
            for tensor in _tensors(graph)
            if external_data_helper.uses_external_data(tensor)
        ]

    def _locate(self, tensor: onnx.TensorProto) -> Path:
        entry = external_data_helper.ExternalDataInfo(tensor)
        path = (self._folders[0] / entry.location).resolve()
        if not any(path.is_relative_to(folder) for folder in self._folders):
            raise ValueError(
                f"the external data of {tensor.name!r} is {entry.location!r}, which lies outside the model's "
                f"folder; expected a file in {self._folders[0]}"
            )
        end = (entry.offset or 0) + (entry.length or 0)
        if path.is_file() and (size := path.stat().st_size) < end:  # a session's options can stand in for it
            raise ValueError(
                f"{path} ({size:,} bytes) is cut short; expected {end:,}, to hold {tensor.name!r}"
            )
        return path

    @property
    def external_bytes(self) -> int:
        return sum(path.stat().st_size for path in {path for _, path in self._external} if path.is_file())

    def external_initializers(self) -> dict[str, onnx.TensorProto]:
        """As the model declares them, before their data is read."""
        initializers = filter(external_data_helper.uses_external_data, self.model.graph.initializer)
        return {tensor.name: copy.deepcopy(tensor) for tensor in initializers}

    def with_external_data(self, may_lack: bool = False) -> onnx.ModelProto:
        """The model, with all its data inside it. With `may_lack`, a missing file is no error."""
        while self._external:
            tensor, path = self._external.pop()
            if may_lack and not path.is_file():
                continue
            entry = external_data_helper.ExternalDataInfo(tensor)
            with path.open("rb") as file:
                file.seek(entry.offset or 0)
                tensor.raw_data = file.read(entry.length or -1)
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
        return self.model
