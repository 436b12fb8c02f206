"""A model's nodes and constants, with the look-ups that cutting it up needs."""

from __future__ import annotations

import copy
import graphlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from recurra.graph import Packed
from recurra.onnx.files import subgraphs
from recurra.runtime.memory import Array

# ONNX's number for each type of tensor, by ONNX Runtime's name for it
ELEMENTS = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}
# The types that NumPy and ONNX Runtime can pass to each other
PLAIN_ELEMENTS = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "BOOL", "INT8", "INT16", "INT32", "INT64",
                 "UINT8", "UINT16", "UINT32", "UINT64")
}  # fmt: skip
LONGEST_SETTING = 64  # elements; a longer constant holds weights, and a shorter may be a shape

_UNREPEATABLE = ("Random", "Bernoulli", "Multinomial", "Dropout")


def _detached[Proto](proto: Proto) -> Proto:
    """A part of a message keeps all of it in memory; this copy does not."""
    return copy.deepcopy(proto)


def _own_names(graph: onnx.GraphProto) -> set[str]:
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own |= {sparse.values.name for sparse in graph.sparse_initializer}
    return own | {name for node in graph.node for name in node.output if name}


def _free_names(graph: onnx.GraphProto) -> list[str]:
    """What a subgraph reads from the scopes around it."""
    own = _own_names(graph)
    read = [name for node in graph.node for name in Node(node).reads] + [value.name for value in graph.output]
    return [name for name in read if name not in own]


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    sparse = [each.values for each in graph.sparse_initializer]
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *sparse):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            _rename(inner, names)


class Node:
    """`operator` has a prefix if its domain is not ONNX's own. `reads` include what its subgraphs read."""

    def __init__(self, proto: onnx.NodeProto, name: str = "") -> None:
        self.proto, self.inputs, self.outputs = proto, list(proto.input), list(proto.output)
        is_standard = proto.domain in ("", "ai.onnx")
        self.operator = proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}"
        self.writes = [name for name in self.outputs if name]
        self.name = name or proto.name or next(iter(self.writes), "")
        self.graphs = list(subgraphs(proto))
        captured = [name for graph in self.graphs for name in _free_names(graph)]
        self.reads = list(dict.fromkeys(name for name in self.inputs + captured if name))

    @property
    def attributes(self) -> dict[str, Any]:
        return {entry.name: helper.get_attribute_value(entry) for entry in self.proto.attribute}

    def input(self, index: int) -> str:
        """Its name, which is empty if it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def output(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) else ""

    def is_repeatable(self) -> bool:
        return "." not in self.operator and not self.graphs and not self.operator.startswith(_UNREPEATABLE)


class Weights(Mapping[str, Array]):
    """A model's long constants. Of one that a layer has packed, only the packed form is kept."""

    def __init__(self) -> None:
        self.held: dict[str, Array | Callable[[], Array]] = {}

    def __getitem__(self, name: str) -> Array:
        return found() if callable(found := self.held[name]) else found

    def __contains__(self, name: object) -> bool:
        return name in self.held

    def __iter__(self) -> Iterator[str]:
        return iter([*self.held])

    def __len__(self) -> int:
        return len(self.held)

    def hand_over(self, packed: Packed) -> None:
        self.held |= packed.take_over({n: each for n, each in [*self.held.items()] if not callable(each)})


class Model:
    """The nodes that the last of `scopes` needs, in an order in which they can run.

    Initializers and Constant nodes are `weights` if they are long, and otherwise `tensors`. An initializer
    counts as a constant even if it is listed as an input too.
    """

    def __init__(self, proto: onnx.ModelProto, *scopes: onnx.GraphProto) -> None:
        scopes = scopes or (proto.graph,)
        self._header = onnx.ModelProto(
            **{field.name: value for field, value in proto.ListFields() if field.name != "graph"}
        )
        self._header.graph.name, self._header.graph.doc_string = proto.graph.name, proto.graph.doc_string
        self.opset = max(
            [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")] or [0]
        )
        self.weights = Weights()  # the models of its branches share them
        self.tensors: dict[str, TensorProto] = {}
        self._sparse: dict[str, onnx.SparseTensorProto] = {}
        self.replaceable: list[str] = [tensor.name for tensor in proto.graph.initializer]  # by the options
        self.external: dict[str, TensorProto] = {}  # those that every part must name, for the options' sake
        self.declared_outputs = [*map(_detached, scopes[-1].output)]
        self.outputs = [value.name for value in self.declared_outputs]
        self.conditions: dict[str, bool] = {}  # of the If nodes that have given way to a branch
        nodes = [node for scope in scopes for node in self._take_constants(scope)]
        declared = [*map(_detached, proto.graph.input)]
        self.inputs = [value for value in declared if not self.is_stored(value.name)]
        self.optional_inputs = [v for v in declared if self.is_stored(v.name) and proto.ir_version >= 4]
        self._set_nodes(nodes)

    def is_stored(self, name: str) -> bool:
        return name in self.tensors or name in self.weights or name in self._sparse

    def store(self, name: str, tensor: TensorProto) -> None:
        is_here = tensor.data_location != TensorProto.EXTERNAL
        if is_here and math.prod(tensor.dims) > LONGEST_SETTING and tensor.data_type in PLAIN_ELEMENTS:
            self.tensors.pop(name, None)
            self.weights.held[name] = numpy_helper.to_array(tensor)
            self.weights[name].flags.writeable = False
        else:
            self.weights.held.pop(name, None)
            self.tensors[name] = _detached(tensor)
            self.tensors[name].name = name

    def stored(self, name: str) -> Array:
        return self.weights[name] if name in self.weights else numpy_helper.to_array(self.tensors[name])

    def _take_constants(self, graph: onnx.GraphProto) -> Iterator[Node]:
        """Store the graph's constants, and give its other nodes."""
        self._sparse |= {sparse.values.name: _detached(sparse) for sparse in graph.sparse_initializer}
        for tensor in graph.initializer:
            self.store(tensor.name, tensor)
        for node in graph.node:
            is_constant = node.op_type == "Constant" and not node.domain and len(node.attribute) == 1
            if is_constant and node.attribute[0].name == "value":
                self.store(node.output[0], node.attribute[0].t)
            else:
                yield Node(_detached(node))

    def _set_nodes(self, nodes: Sequence[Node]) -> None:
        self.producer = {name: node for node in nodes for name in node.writes}
        self.results = {*self.outputs, *self.conditions}
        needed = self.ancestors(self.results)
        self.nodes = [node for node in nodes if node in needed]
        self.place = {node: index for index, node in enumerate(self.nodes)}
        earlier = {node: [self.producer[n] for n in node.reads if n in self.producer] for node in self.nodes}
        if any(self.place[other] >= self.place[node] for node in self.nodes for other in earlier[node]):
            self.nodes = list(graphlib.TopologicalSorter(earlier).static_order())
            self.place = {node: index for index, node in enumerate(self.nodes)}
        self.used = self.results | {name for node in self.nodes for name in node.reads}
        self.constants = {*self.weights, *self.tensors, *self._sparse}
        for node in self.nodes:
            if self.constants.issuperset(node.reads) and node.is_repeatable():
                self.constants.update(node.writes * self.results.isdisjoint(node.writes))

    def ancestors(self, names: Iterable[str], given: Collection[str] = ()) -> set[Node]:
        """The nodes that compute `names` from the values `given`."""
        found, waiting = set[Node](), list(names)
        while waiting:
            name = waiting.pop()
            if name not in given and (node := self.producer.get(name)) and node not in found:
                found.add(node)
                waiting += node.reads
        return found

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.place.__getitem__)

    def following(self, choices: Mapping[Node, bool]) -> Model:
        """This model, with each of some If nodes replaced by the branch that its condition chooses."""
        model = copy.copy(self)
        model.tensors, model._sparse = dict(self.tensors), dict(self._sparse)
        model.conditions = self.conditions | {node.input(0): choice for node, choice in choices.items()}
        nodes = []
        for node in self.nodes:
            if node not in choices:
                nodes.append(node)
                continue
            branch = _detached(node.attributes["then_branch" if choices[node] else "else_branch"])
            prefix = f"{node.writes[0]}/{choices[node]}/"  # other branches may use the same names
            _rename(branch, {name: prefix + name for name in _own_names(branch)})
            for inner in branch.node:
                inner.name = inner.name and prefix + inner.name
            nodes += [
                Node(each.proto, each.name.removeprefix(prefix)) for each in model._take_constants(branch)
            ]
            nodes += [
                Node(helper.make_node("Identity", [value.name], [outer]), node.name)
                for value, outer in zip(branch.output, node.outputs, strict=True)
                if outer
            ]
        model._set_nodes(nodes)
        return model

    def part(
        self,
        nodes: Iterable[onnx.NodeProto],
        inputs: Iterable[onnx.ValueInfoProto],
        outputs: Iterable[onnx.ValueInfoProto],
        constants: Iterable[str],
    ) -> onnx.ModelProto:
        """A model with this one's opsets and functions, and with those of `constants` that are stored."""
        part, names = _detached(self._header), dict.fromkeys(constants)
        part.ir_version = max(part.ir_version, 4)  # before 4, initializers must be inputs
        graph = part.graph
        graph.node.extend(nodes)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        for name, tensor in self.external.items():  # ONNX Runtime drops an initializer that nothing reads
            names.pop(name, None)
            graph.initializer.append(tensor)
            graph.node.append(helper.make_node("Shape", [name], [f"{name}/recurra/kept"]))
            graph.output.add(name=f"{name}/recurra/kept")
        graph.initializer.extend(self.tensors[name] for name in names if name in self.tensors)
        graph.initializer.extend(
            numpy_helper.from_array(self.weights[n], n) for n in names if n in self.weights
        )
        graph.sparse_initializer.extend(self._sparse[name] for name in names if name in self._sparse)
        return part

    def whole(self) -> onnx.ModelProto:
        constants = [name for node in self.nodes for name in node.reads] + self.outputs
        constants += [value.name for value in self.optional_inputs]
        inputs = [*self.inputs, *self.optional_inputs]
        return self.part((node.proto for node in self.nodes), inputs, self.declared_outputs, constants)


def untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """Outputs whose types ONNX Runtime works out."""
    return [onnx.ValueInfoProto(name=name) for name in names]


def scopes(*outer: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, ...]]:
    """A graph and each of its subgraphs, with the graphs around it in front."""
    yield outer
    for node in outer[-1].node:
        for inner in subgraphs(node):
            yield from scopes(*outer, inner)
