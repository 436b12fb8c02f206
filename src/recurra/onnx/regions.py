"""A region: nodes that run on our kernels as one prepared call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recurra import graph
from recurra.graph import Unsupported
from recurra.onnx import lowering
from recurra.onnx.lowering.calls import FLOATS, Known, as_tensor
from recurra.onnx.model import LONGEST_SETTING, Node
from recurra.onnx.survey import Seen, Survey
from recurra.runtime import memory
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall, Signatures
from recurra.runtime.machine import session_threads
from recurra.runtime.memory import Array
from recurra.runtime.pool import own_team

_LARGE_OUTPUT = 1 << 18  # bytes, from which fresh pages cost more than a lease
_MOST_GRAPHS = 8  # of one region, for sizes that differ in kind
_MOST_STEPS_KEPT = 20_000  # in all of one region's prepared calls


class Diverged(Exception):
    """This run takes another branch of an If node than its plan."""


@dataclass
class Shared:
    """What all of a session's regions have in common."""

    allow_tf32: bool
    packed: graph.Packed
    read_weights: dict[Any, Any] = field(default_factory=dict)


class _Incoming:
    """An input of a trace. `value` is None where a survey did not keep it."""

    def __init__(self, trace: Trace, name: str, shape: tuple[int, ...], value: Array | None) -> None:
        self._trace, self._name, self._value = trace, name, value
        self.dtype, self.is_size = trace.survey.dtype(name).name, name in trace.sizes
        declared = trace.survey.declared[name]
        self.shape = tuple(
            size if size < 2 or size in declared[axis : axis + 1] else trace.given(name, axis, size)
            for axis, size in enumerate(shape)
        )
        trace.fixed_shapes[name] = [None if isinstance(size, graph.Symbol) else size for size in self.shape]
        self.tensor, self.known = functools.cache(self._tensor), functools.cache(self._known)

    def _tensor(self) -> graph.Tensor:
        self._trace.arrays.append(self._name)
        return self._trace.builder.input(self.shape, self.dtype)

    def _known(self) -> Known:
        if self._value is None or self._value.size > LONGEST_SETTING:
            raise Unsupported("one of its settings is long, or is computed during the run")
        self._trace.read_ahead.append(self._name)
        items = [
            self._trace.given(self._name, ~place, item)
            for place, item in enumerate(self._value.ravel().tolist())
        ]
        return Known.of(items, self.dtype, [*map(int, self.shape)])

    def fixed(self) -> Array:
        if self._value is None:
            raise Unsupported("its weights are computed during the run")
        self._trace.read_ahead.append(self._name)
        return self._trace.fixed_values.setdefault(self._name, self._value.copy())


class Trace:
    """A region's nodes as a graph, for inputs like those `seen`. `sizes` are as in `Survey`."""

    def __init__(self, survey: Survey, sizes: set[str], shared: Shared, seen: Seen) -> None:
        self.survey, self.sizes, self._shared, self._seen = survey, sizes, shared, seen
        self.builder, self._values = graph.Builder(shared.packed), dict[str, Any]()
        self.arrays: list[str] = []  # the inputs that kernels read
        self.read_ahead: list[str] = []  # those whose values shape the graph
        self.fixed_shapes: dict[str, list[int | None]] = {}
        self.fixed_values: dict[str, Array] = {}
        self._given: list[tuple[str, int]] = []

    def given(self, name: str, place: int, example: Any) -> Any:
        """A symbol for an input's size along axis `place` or, if that is negative, for its item `~place`."""
        self._given.append((name, place))
        return self.builder.size(example)

    def _value(self, name: str) -> Any:
        if name not in self._values:
            if name in self.survey.model.constants:
                value: Any = self.survey.constant(name)
            elif value := name in self.survey.elements or None:
                value = _Incoming(self, name, self._seen.shapes[name], self._seen.values.get(name))
            if value is None:
                raise Unsupported("an input is not a tensor of a type that has kernels")
            self._values[name] = value
        return self._values[name]

    def add(self, node: Node) -> None:
        """Raises a ValueError if there is no kernel for it."""
        model, shared = self.survey.model, self._shared
        values = [self._value(name) if name else None for name in node.inputs]
        call = lowering.Call(node, values, model.opset, model.used, shared.allow_tf32, shared.read_weights)
        self._values.update(zip(node.outputs, lowering.lower(call), strict=False))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(graph.example, self._values[name].shape))

    def forget(self, node: Node) -> None:
        """From now on, its outputs come from outside."""
        for name in node.writes:
            self._values.pop(name, None)
        self.sizes = self.sizes - {*node.writes}

    def finish(self, outputs: Sequence[str], conditions: Mapping[str, bool]) -> None:
        for name, expected in conditions.items():
            if graph.reveal(self._values[name].items.item()) != expected:
                raise Diverged
        found = {name: self._value(name) for name in outputs}
        self._known = {name: value.array() for name, value in found.items() if isinstance(value, Known)}
        tensors = {name: as_tensor(value) for name, value in found.items() if name not in self._known}
        if any(tensor.dtype not in FLOATS for tensor in tensors.values()):
            raise Unsupported("a result is a tensor of integers")
        self.results, self.program = list(tensors), self.builder.finish([*tensors.values()])
        del self._values, self._seen, self.builder
        self.survey.model.weights.hand_over(self._shared.packed)

    def sized(self, values: Mapping[str, Array]) -> graph.Sized | None:
        """None if these inputs need another graph."""
        for name, fixed in self.fixed_shapes.items():
            shape = values[name].shape
            if len(shape) != len(fixed) or any(
                [n not in (None, m) for n, m in zip(fixed, shape, strict=True)]
            ):
                return None
        if not all([np.array_equal(values[name], fixed) for name, fixed in self.fixed_values.items()]):
            return None
        return self.program.sized(
            [
                values[name].item(~place) if place < 0 else values[name].shape[place]
                for name, place in self._given
            ]
        )

    def known(self, sized: graph.Sized) -> dict[str, Array]:
        """The outputs that follow from the sizes."""
        return {name: sized.value(symbol) for name, symbol in self._known.items()}


def _allocator(layout: Layout) -> Callable[[], Array]:
    allocate = np.empty if layout.nbytes < _LARGE_OUTPUT else memory.lease_array
    return functools.partial(allocate, layout.shape, np.dtype(layout.dtype))


class _Prepared(NamedTuple):
    call: PreparedCall
    inputs: list[str]
    outputs: list[tuple[str, Callable[[], Array]]]  # with what allocates each
    known: dict[str, Array]


class Region:
    """`nodes` are in order. It reads the values `reads`, and adds `writes`."""

    def __init__(
        self, survey: Survey, sizes: set[str], shared: Shared, nodes: list[Node], reads: list[str],
        writes: list[str], read_ahead: list[str],
    ) -> None:  # fmt: skip
        self.nodes, self.reads, self._read_ahead = nodes, reads, read_ahead
        conditions = survey.model.conditions
        self._conditions = {name: conditions[name] for name in writes if name in conditions}
        unread = self._conditions.keys() - survey.model.outputs
        unread -= {name for node in survey.model.nodes for name in node.reads} if unread else set()
        self.writes = [name for name in writes if name not in unread]
        self._new_trace = functools.partial(Trace, survey, sizes, shared)
        self._traces: list[Trace] = []
        self._prepared: Signatures[_Prepared] = Signatures()

    def _sized(self, values: Mapping[str, Array]) -> tuple[Trace, graph.Sized]:
        for trace in self._traces:
            if sized := trace.sized(values):
                return trace, sized
        shapes = {name: values[name].shape for name in self.reads}
        trace = self._new_trace(Seen(shapes, {name: values[name] for name in self._read_ahead}))
        for node in self.nodes:
            trace.add(node)
        trace.finish(self.writes, self._conditions)
        self._traces = [*self._traces[1 - _MOST_GRAPHS :], trace]
        sized = trace.sized(values)
        assert sized
        return trace, sized

    def _prepare(self, values: Mapping[str, Array], threads: int) -> _Prepared:
        trace, sized = self._sized(values)
        fitting = 0 if trace.fixed_values else _MOST_STEPS_KEPT // (1 + len(trace.program.steps))
        self._prepared.MOST = min(Signatures.MOST, _MOST_GRAPHS + fitting)
        token = session_threads.set(threads)  # for packing the weights
        try:
            call = sized.prepare(threads, own_team)
        finally:
            session_threads.reset(token)
        outputs = list(zip(trace.results, map(_allocator, sized.outputs), strict=True))
        return _Prepared(call, trace.arrays, outputs, trace.known(sized))

    def forget_sizes(self) -> None:
        self._prepared.clear()

    def run(self, values: dict[str, Array], threads: int, run_options: Any) -> None:
        """`values` are dense arrays, of the types that the model gives them."""
        # Plain loops are quicker than comprehensions, which counts in a stream.
        signature: list[Any] = [threads]
        for name in self.reads:
            signature.append(values[name].shape)
        for name in self._read_ahead:
            signature.append(values[name].tobytes())
        key, addresses = tuple(signature), []
        call, inputs, outputs, known = self._prepared.get(key) or self._prepared.keep(
            key, self._prepare(values, threads)
        )
        for name in inputs:
            addresses.append(memory.address(values[name]))
        for name, allocate in outputs:
            values[name] = array = allocate()
            addresses.append(memory.address(array))
        if call.run(*addresses, stop=run_options and (lambda: run_options.terminate)):
            raise ValueError("the run was stopped, or an index or a length is out of range")
        for name, array in known.items():
            values[name] = array.copy()
