"""Rewriting the recurrent nodes that the specification allows and ONNX Runtime refuses."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper, shape_inference

from recurra.onnx.layers import GATES, LENGTHS, STATES
from recurra.onnx.model import Node

_SWAP = (1, 0, 2)


def is_refused(node: onnx.NodeProto) -> bool:
    if node.op_type not in GATES:
        return False
    attributes = Node(node).attributes
    return attributes.get("layout", 0) == 1 or "hidden_size" not in attributes


def _hidden_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """The last size of each value, where that is fixed."""
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        v.name: [n.dim_value for n in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.value_info)
    }
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    return {name: shape[-1] for name, shape in shapes.items() if shape and shape[-1]}


def make_acceptable(model: onnx.ModelProto) -> None:
    """Give recurrent nodes a hidden_size, and put transposes in the place of layout 1."""
    changed, hidden_sizes = onnx.GraphProto(), _hidden_sizes(model)
    for number, node in enumerate(model.graph.node):
        before, after = [], []
        if is_refused(node):
            view = Node(node)
            if "hidden_size" not in view.attributes and view.input(2) in hidden_sizes:
                node.attribute.append(helper.make_attribute("hidden_size", hidden_sizes[view.input(2)]))
            for layout in [entry for entry in node.attribute if entry.name == "layout" and entry.i]:
                layout.i, node.name = 0, view.name
                for index in filter(view.input, (0, *STATES)):
                    node.input[index] = inner = f"{view.input(index)}/recurra/{number}/{index}"
                    before.append(helper.make_node("Transpose", [view.input(index)], [inner], perm=_SWAP))
                for index in filter(view.output, range(3)):
                    outer, axes = view.output(index), _SWAP if index else (2, 0, 1, 3)
                    node.output[index] = inner = f"{outer}/recurra"
                    after.append(helper.make_node("Transpose", [inner], [outer], perm=axes))
        changed.node.extend([*before, node, *after])
    del model.graph.node[:]
    model.graph.node.extend(changed.node)


def in_float32(node: Node) -> Iterator[onnx.NodeProto]:
    """A float64 recurrent node between casts. ONNX Runtime loads the node itself, but cannot run it."""
    narrow = onnx.NodeProto()
    narrow.CopyFrom(node.proto)
    for index, name in enumerate(node.inputs):
        if name and index != LENGTHS:
            narrow.input[index] = f"{node.writes[0]}/recurra/input{index}"
            yield helper.make_node("Cast", [name], [narrow.input[index]], to=TensorProto.FLOAT)
    narrow.output[:] = [name and f"{name}/recurra/float32" for name in node.outputs]
    yield narrow
    for name in node.writes:
        yield helper.make_node("Cast", [f"{name}/recurra/float32"], [name], to=TensorProto.DOUBLE)
