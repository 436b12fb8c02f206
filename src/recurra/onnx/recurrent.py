"""Stacks of recurrent nodes, with the changes of layout that exporters put around them."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.descriptors.rnn import MAX_LAYERS, weight_name
from recurra.numpy.rnn import RNN
from recurra.onnx import costs, layers
from recurra.onnx.graph import Graph, Node
from recurra.onnx.layers import GATES, LENGTHS, STATES, Layer
from recurra.onnx.networks import Network, network_of
from recurra.onnx.rewrite import SWAP, count_directions
from recurra.onnx.shapes import Shapes, sizes
from recurra.onnx.steps import STEPS, Action, Gain, Remade, Step, Values
from recurra.runtime.memory import Array

_ALL = slice(None)


class _Rows(NamedTuple):
    """Part of a value's first axis. Zeros have no name."""

    name: str
    rows: slice = _ALL


def _initial_state(graph: Graph, name: str, directions: int) -> _Rows:
    node = graph.producer.get(name)
    if node and node.operator == "Slice":
        settings = zip(("starts", "ends", "axes", "steps"), (None, None, [0], [1]), strict=True)
        match [graph.setting(node, key, index, default) for index, (key, default) in enumerate(settings, 1)]:
            case [[start], [end], [0 | -3], [1]] if 0 <= start == end - directions:
                return _Rows(node.input(0), slice(start, end))
    return _Rows(name)


def _coalesced(parts: Sequence[_Rows]) -> Sequence[_Rows]:
    if len(parts) > 1 and all(
        a.name == b.name and a.rows.stop == b.rows.start is not None for a, b in itertools.pairwise(parts)
    ):
        return [_Rows(parts[0].name, slice(parts[0].rows.start, parts[-1].rows.stop))]
    return parts


def _gather(values: Values, parts: Sequence[_Rows], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A stack's state, from a part of that `shape` for each layer, or from one part for them all."""
    found = [values[name][rows] if name else np.zeros(shape, dtype) for name, rows in parts]
    if len(found) > 1 and any(each.shape != shape for each in found):
        raise ValueError(f"the initial states have shapes {[each.shape for each in found]}; expected {shape}")
    return np.concatenate(found)


def _joined_output(graph: Graph, node: Node, joins: set[Node]) -> str:
    """The name of Y as [steps, batch, directions * hidden], if that is all that the graph does with it."""
    if reader := graph.only_reader(node.output(0)):
        if reader.operator == "Squeeze" and count_directions(node) == 1:
            return reader.output(0) if graph.setting(reader, "axes", 1) in ([1], [-3]) else ""
        if (reshape := graph.only_reader(reader.output(0))) in joins:
            return reshape.output(0)
    return ""


def _network(found: Sequence[Layer]) -> Network:
    return network_of([RNN(*layer) for layer in found])


class Stack(Step):
    """Recurrent nodes of one kind, each of which reads the joined output of the one before."""

    def __init__(self, graph: Graph, node: Node, joins: set[Node], dtype: np.dtype[Any]) -> None:
        self.nodes, self.dtype, self._graph, self._joins = [node], dtype, graph, joins
        self._directions, self._hidden = count_directions(node), node.attributes["hidden_size"]
        self._places = STATES[: 1 + (GATES[node.operator] == 4)]
        self.weights = list(layers.weight_inputs(node).values())
        self._layers = [layers.read_constant(node, graph)] if graph.constants.issuperset(self.weights) else []
        while self._layers and len(self._layers[0]) == 1 and len(self.nodes) < MAX_LAYERS and self._extend():
            pass
        self._find_inputs()
        self._find_outputs()

    def _extend(self) -> bool:
        graph, first = self._graph, self.nodes[0]
        x = _joined_output(graph, self.nodes[-1], self._joins)
        node = graph.only_reader(x)
        if not node or node.operator != first.operator or node.input(LENGTHS) != first.input(LENGTHS):
            return False
        if node.input(0) != x or not graph.constants.issuperset(layers.weight_inputs(node).values()):
            return False
        # Its states must be there before the stack starts.
        needed = graph.ancestors(map(node.input, STATES))
        if any(each.operator in GATES and graph.place[each] >= graph.place[first] for each in needed):
            return False
        try:
            found = layers.read_constant(node, graph)
        except ValueError:
            return False
        descriptor = self._layers[0][0][0]
        if [each for each, _ in found] != [descriptor.replace(input_size=descriptor.output_size)]:
            return False
        self.nodes.append(node)
        self._layers.append(found)
        return True

    def _find_inputs(self) -> None:
        graph, first = self._graph, self.nodes[0]
        source = graph.producer.get(first.input(0))
        self._swaps_x = bool(source and source.transposes(*SWAP))
        self._x = (source if source and self._swaps_x else first).input(0)
        self._lengths = first.input(LENGTHS)
        self._initial = [
            _coalesced([_initial_state(graph, node.input(place), self._directions) for node in self.nodes])
            for place in self._places
        ]
        names = [self._x, self._lengths, *(part.name for parts in self._initial for part in parts)]
        self.reads = [name for name in dict.fromkeys(names + self.weights * (not self._layers)) if name]

    def _find_outputs(self) -> None:
        graph, last = self._graph, self.nodes[-1]
        self._y = _joined_output(graph, last, self._joins)
        self._is_joined, reader = bool(self._y), graph.only_reader(self._y)
        # A recurrent node that reads the transposed output does the transposing itself.
        after = {each.operator for each in graph.readers[reader.output(0)]} if reader else ()
        self._swaps_y = bool(reader and reader.transposes(*SWAP)) and GATES.keys().isdisjoint(after)
        self._y = reader.output(0) if reader and self._swaps_y else self._y or last.output(0)
        self._y *= graph.is_used(self._y)
        self._final = [(i, part) for i in range(len(self._places)) for part in self._final_state(1 + i)]
        self.writes = [name for name in (self._y, *(part.name for _, part in self._final)) if name]

    def _final_state(self, place: int) -> Iterator[_Rows]:
        names, count = [node.output(place) for node in self.nodes], self._directions
        reader, *others = {self._graph.only_reader(name) for name in names}
        is_concat = reader and not others and reader.operator == "Concat" and reader.inputs == names
        if reader and is_concat and reader.attributes["axis"] in (0, -3):
            yield _Rows(reader.output(0))
            return
        for index, name in enumerate(names):
            if self._graph.is_used(name):
                yield _Rows(name, slice(index * count, (index + 1) * count) if len(names) > 1 else _ALL)

    def gain(self) -> Gain:
        if self.dtype == np.float64:
            return lambda *_: costs.NECESSARY  # ONNX Runtime loads such a node, but cannot run it
        first, depth, width = self.nodes[0], len(self.nodes), self._directions * self._hidden
        x, rows, cells = first.input(0), GATES[first.operator] * width, depth * self._directions
        known = self._layers[0][0][0].input_size if self._layers else width
        columns = (depth - 1) * width + depth * self._hidden
        is_ragged, is_remade = bool(self._lengths), not self._layers
        operator = first.operator

        def gain(shapes: Shapes, threads: int) -> float:
            steps, batch, inputs = sizes(shapes.get(x), (STEPS, 1, known))
            weights = rows * (inputs + columns)
            extras = costs.RAGGED * is_ragged + costs.remaking(weights) * is_remade
            return (
                costs.recurrent_gain(operator, cells, rows * depth, weights, steps, batch, threads) - extras
            )

        return gain

    def _stacked(self) -> Network:
        if len(self.nodes) == 1:
            return _network(self._layers[0])
        descriptor = self._layers[0][0][0].replace(num_layers=len(self.nodes))
        weights = {
            weight_name(name, layer, direction): own[weight_name(name, 0, direction)]
            for layer, ((_, own),) in enumerate(self._layers)
            for direction in range(descriptor.directions)
            for name in descriptor.layer_shapes(layer)
        }
        return _network([(descriptor, weights)])

    def action(self) -> Action:
        first, dtype = Node(copy.deepcopy(self.nodes[0].proto)), self.dtype  # apart from the model's memory
        network = self._stacked() if self._layers else None
        remade = Remade(self.weights, lambda weights: _network(layers.read(first, weights)))
        # Bound here, as a single step is over in a few microseconds.
        x_name, lengths_name, y_name, finals = self._x, self._lengths, self._y, self._final
        swaps_x, swaps_y, is_joined = self._swaps_x, self._swaps_y, self._is_joined
        initial = self._initial if any(part.name for parts in self._initial for part in parts) else []
        whole = [parts[0] for parts in initial if len(parts) == 1 and parts[0].name]
        is_whole, split = len(whole) == len(initial), (self._directions, self._hidden)
        dense = np.ascontiguousarray

        def run(values: Values, _: Any) -> None:
            x, state = values[x_name], None
            if x.ndim != 3:
                raise ValueError(f"{x_name} has shape {x.shape}; expected three axes")
            if swaps_x:
                x = dense(x.swapaxes(0, 1))
            if not is_whole:
                shape = (split[0], x.shape[1], split[1])
                state = tuple([_gather(values, parts, shape, dtype) for parts in initial])
            elif whole:
                state = tuple([values[name] if rows is _ALL else values[name][rows] for name, rows in whole])
            lengths = values[lengths_name] if lengths_name else None
            y, final = (network or remade(values))(x, state, lengths)
            if type(final) is not tuple:
                final = (final,)
            if lengths is not None and not lengths.all():
                for each in final:
                    each[:, lengths == 0] = 0  # as ONNX Runtime has it
            if y_name:
                if not is_joined:
                    y = y[:, None] if split[0] == 1 else y.reshape(*y.shape[:2], *split).swapaxes(1, 2)
                values[y_name] = dense(y.swapaxes(0, 1) if swaps_y else y, dtype)
            for index, (name, rows) in finals:
                values[name] = dense(final[index] if rows is _ALL else final[index][rows], dtype)

        return run
