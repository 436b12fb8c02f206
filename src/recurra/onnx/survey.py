"""Learning a model's types and real shapes from ONNX Runtime, without loading its weights there."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from recurra.onnx import lowering, repairs
from recurra.onnx.layers import GATES
from recurra.onnx.model import ELEMENTS, LONGEST_SETTING, PLAIN_ELEMENTS, Model, Node, untyped
from recurra.onnx.options import Options, Purpose
from recurra.runtime.memory import Array

_LONGEST_SWITCH = 8  # elements of an integer input whose value may steer the graph, such as a sample rate


class Refused(Exception):
    """ONNX Runtime cannot run the model on these feeds. The argument is its own error."""


class Seen(NamedTuple):
    """What one run showed: every tensor's shape, and the values that may be settings."""

    shapes: dict[str, tuple[int, ...]]
    values: dict[str, Array]


class Survey:
    """Unoptimised sessions that take the weights as inputs, and so start quickly and copy none.

    `elements` has ONNX's type of each tensor that can be handed over, and `declared` its shape as far as
    that is fixed. `sizes` are the values that follow from shapes and switches alone.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self._options = model, options
        self._weights = [name for name in model.weights if name in model.used and name not in model.external]
        inner = [name for node in model.nodes for name in node.writes if name not in model.outputs]
        self.session = self._start(
            (node.proto for node in model.nodes), [*model.declared_outputs, *untyped(inner)], "types"
        )
        found = [*self.session.get_inputs(), *self.session.get_outputs()]
        self.elements = {v.name: ELEMENTS[v.type] for v in found if ELEMENTS.get(v.type) in PLAIN_ELEMENTS}
        self.declared = {value.name: value.shape for value in found}
        self.switches = [value.name for value in model.inputs if self._is_switch(value.name)]
        self.sizes = self.sizes_without(())
        lengths = [size for value in model.inputs for size in self.declared[value.name][1:]]
        self.has_open_lengths = not all(isinstance(size, int) for size in lengths)
        self._constants: dict[str, Array] = {}
        self._branches: dict[tuple[bool, ...], Survey] = {}

    def _is_switch(self, name: str) -> bool:
        shape = self.declared[name]
        is_fixed = all(isinstance(size, int) for size in shape)
        return self._is_integer(name) and is_fixed and math.prod(shape) <= _LONGEST_SWITCH

    def _is_integer(self, name: str) -> bool:
        return name in self.elements and self.dtype(name).kind != "f"

    def dtype(self, name: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.elements[name])

    def sizes_without(self, refused: Iterable[Node]) -> set[str]:
        model, sizes, refused = self.model, set(self.switches), set(refused)
        for node in model.nodes:
            if node.operator in lowering.MEASURES or (
                node.operator in lowering.OF_SIZES
                and node not in refused
                and all(name in sizes or name in model.constants for name in node.reads)
            ):
                sizes.update(name for name in node.writes if name not in model.constants)
        return sizes

    def _start(
        self, nodes: Iterable[onnx.NodeProto], outputs: list[onnx.ValueInfoProto], purpose: Purpose
    ) -> Any:
        model = self.model
        weights = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in zip(self._weights, map(model.stored, self._weights), strict=True)
        ]
        constants = model.used.difference(self._weights)
        return self._options.start(model.part(nodes, [*model.inputs, *weights], outputs, constants), purpose)

    @functools.cached_property
    def _measuring(self) -> tuple[Any, list[str], list[str]]:
        """A session, the tensors whose shapes it gives, and those whose values it gives."""
        model, nodes = self.model, list[onnx.NodeProto]()
        for node in model.nodes:
            is_double = node.operator in GATES and self.elements.get(node.input(0)) == TensorProto.DOUBLE
            nodes += repairs.in_float32(node) if is_double else [node.proto]
        made = [name for node in model.nodes for name in node.writes if name in self.elements]
        read_by_us = {
            name
            for node in model.nodes
            if lowering.knows(node)
            and not model.constants.issuperset(node.writes)
            and not self.is_quantised(node)
            for name in node.reads
        }
        fetched = [name for name in made if name in model.constants and name in read_by_us]
        measured: list[str] = []
        for name in (name for name in made if name not in model.constants):
            is_setting = name in self.sizes or (self._is_integer(name) and len(self.declared[name]) < 2)
            (fetched if is_setting else measured).append(name)
        nodes += [helper.make_node("Shape", [name], [f"{name}/recurra/shape"]) for name in measured]
        outputs = untyped([*(f"{name}/recurra/shape" for name in measured), *fetched] or model.outputs)
        return self._start(nodes, outputs, "shapes"), measured, fetched

    def is_quantised(self, node: Node) -> bool:
        """ONNX Runtime makes one integer kernel of such a node and its neighbours."""
        makers = [self.model.producer.get(name) for name in node.reads]
        return any(maker and maker.proto.op_type == "DequantizeLinear" for maker in makers)

    def look(self, feeds: Mapping[str, Array], run_options: Any) -> Seen:
        """Run the model once."""
        session, measured, fetched = self._measuring
        weights = {name: self.model.weights[name] for name in self._weights}
        try:
            results = session.run(None, {**feeds, **weights}, run_options)
        except Exception as error:  # ONNX Runtime's have no common base
            raise Refused(error) from None
        self.__dict__.pop("_measuring", None)  # it is large, and seldom needed again
        values = dict(zip(fetched, results[len(measured) :], strict=False))
        for name in self.model.constants.intersection(values):
            self._constants.setdefault(name, values.pop(name).copy()).flags.writeable = False
        values = {name: value.copy() for name, value in values.items()} | dict(feeds)  # to let its arena go
        shapes = {name: tuple(shape.tolist()) for name, shape in zip(measured, results, strict=False)}
        shapes |= {name: value.shape for name, value in values.items()}
        return Seen(shapes, {n: v for n, v in values.items() if v.size <= LONGEST_SETTING or n in feeds})

    def constant(self, name: str) -> Array | None:
        """None if it is of a type that we do not compute with."""
        if name in self.model.weights:
            return self.model.weights[name]
        tensor = self.model.tensors.get(name)
        if name not in self._constants and tensor and tensor.data_type in PLAIN_ELEMENTS:
            self._constants[name] = self.model.stored(name)
        return self._constants.get(name)

    def following(self, seen: Seen) -> Survey | None:
        """Of the model without its If nodes on sizes and switches, or None if it has no such nodes."""
        model, choices = self.model, {}
        for node in model.nodes:
            if node.operator == "If" and (name := node.input(0)) in self.sizes and name in seen.values:
                choices[node] = bool(seen.values[name].item())
        key = tuple(choices.values())
        if choices and key not in self._branches:
            self._branches[key] = Survey(model.following(choices), self._options)
        return self._branches.get(key)
