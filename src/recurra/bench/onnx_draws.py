"""Random ONNX graphs of the operators that recurra takes, for the benchmark and for the tests."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from recurra.runtime.memory import Array, round_up

_ACTIVATIONS = (
    "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "Softplus", "Softsign", "HardSigmoid", "HardSwish",
    "Gelu", "Mish", "Sin", "Cos", "Erf", "Abs", "Neg",
)  # fmt: skip
_LACKING = ("Atan", "Asinh")  # they make ONNX Runtime take a turn
_END = 1 << 40
_OPSETS = [helper.make_opsetid("", 21)]


class Drawing:
    """A graph that grows by one operator at a time. `shapes` has every tensor's."""

    def __init__(self, seed: int, shape: Sequence[int], channels: int) -> None:
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.shapes, self._channels = {"x": tuple(shape)}, channels
        self.feeds = {"x": self._numbers.standard_normal(shape, np.float32)}
        self.operations = 0  # multiplications and additions in the layers

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def weights(self, *shape: int, inputs: int = 1, mean: float = 0) -> str:
        return self.constant(mean + self._numbers.uniform(-1, 1, shape) / math.sqrt(inputs), np.float32)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        node = helper.make_node(operator, inputs, [name := f"y{len(self.nodes)}"], **attributes)
        types = {n: helper.make_tensor_type_proto(1, self.shapes[n]) for n in inputs if n in self.shapes}
        data = {n: self.constants[n] for n in inputs if n in self.constants}
        types |= {n: helper.make_tensor_type_proto(each.data_type, each.dims) for n, each in data.items()}
        types[""] = onnx.TypeProto()
        schema = onnx.defs.get_schema(operator, _OPSETS[0].version)
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=_OPSETS)
        # Older releases infer no shape for this one.
        result = types[inputs[0]] if operator == "GroupNormalization" else found[name]
        self.shapes[name] = tuple(size.dim_value for size in result.tensor_type.shape.dim)
        self.nodes.append(node)
        return name

    def reshape(self, x: str, like: str, *channels: int) -> str:
        """To the batch and the sides of `like`, which the graph works out as exporters have it."""
        batch, _, *sides = self.shapes[like]
        name = f"y{len(self.nodes)}"
        self.nodes += [
            helper.make_node("Shape", [like], [f"{name}/batch"], end=1),
            helper.make_node("Shape", [like], [f"{name}/sides"], start=2),
            helper.make_node(
                "Concat",
                [f"{name}/batch", self.constant(channels), f"{name}/sides"],
                [f"{name}/shape"],
                axis=0,
            ),
            helper.make_node("Reshape", [x, f"{name}/shape"], [name]),
        ]
        self.shapes[name] = np.empty(self.shapes[x], bool).reshape(batch, *channels, *sides).shape
        return name

    def channels(self) -> int:
        return max(1, self.random.choice([self._channels] * 3 + [self.random.randint(1, 2 * self._channels)]))

    def alike(self, x: str, ignoring: int = -1) -> str:
        """A tensor of x's shape, apart from one axis."""

        def rest(name: str) -> list[int]:
            return [size for axis, size in enumerate(self.shapes[name]) if axis != ignoring]

        rank = len(self.shapes[x])
        return self.random.choice(
            [n for n, shape in self.shapes.items() if len(shape) == rank and rest(n) == rest(x)]
        )

    def model(self, outputs: Sequence[str], is_open: bool) -> onnx.ModelProto:
        declared = [None if is_open and axis != 1 else size for axis, size in enumerate(self.shapes["x"])]
        graph = helper.make_graph(
            self.nodes, "drawn", [helper.make_tensor_value_info("x", 1, declared)],
            [helper.make_tensor_value_info(name, 1, None) for name in outputs], [*self.constants.values()],
        )  # fmt: skip
        return helper.make_model(graph, opset_imports=_OPSETS, ir_version=10)


def _convolution(d: Drawing, x: str) -> str:
    (_, inputs, *sides), choice = d.shapes[x], d.random.choice
    groups = choice([1] * 5 + [inputs, math.gcd(inputs, 2)])
    outputs = inputs if groups > 1 else d.channels()
    taps, dilation = choice([1, 3, 3, 3, 5, 7] if len(sides) == 1 else [1, 3, 3]), choice([1, 1, 1, 2])
    strides = [choice([1] * 5 + [2])] * len(sides)
    attributes = {"pads": [taps // 2 * dilation] * 2 * len(sides), "dilations": [dilation] * len(sides)}
    shape, operator = (outputs, inputs // groups), "Conv"
    if strides[0] > 1 and math.prod(sides) <= math.prod(d.shapes["x"][2:]) and choice([True, False]):
        shape, operator = (inputs, outputs // groups), "ConvTranspose"
    each = inputs // groups * taps ** len(sides)
    weights = d.weights(*shape, *[taps] * len(sides), inputs=max(1, each // 3))
    y = d.add(operator, x, weights, d.weights(outputs), strides=strides, group=groups, **attributes)
    d.operations += 2 * math.prod(d.shapes[y]) * each
    return y


def _product(d: Drawing, x: str) -> str:
    (_, inputs, *sides) = d.shapes[x]
    last = d.add("Transpose", x, perm=[0, *range(2, 2 + len(sides)), 1])
    y = d.add("MatMul", last, d.weights(inputs, d.channels(), inputs=max(1, inputs // 3)))
    d.operations += 2 * math.prod(d.shapes[y]) * inputs
    if d.shapes[y][-1] > 7 and d.random.random() < 0.5:
        y = d.add("LayerNormalization", y, d.weights(d.shapes[y][-1]), epsilon=0.1)
    return d.add("Transpose", y, perm=[0, 1 + len(sides), *range(1, 1 + len(sides))])


def _recurrence(d: Drawing, x: str) -> str:
    _, inputs, *sides = d.shapes[x]
    if len(sides) > 1:
        return _convolution(d, x)
    (operator, gates), hidden = d.random.choice([("LSTM", 4), ("GRU", 3)]), d.channels()
    directions = d.random.choice([1, 2])
    weights = [d.weights(directions, gates * hidden, size, inputs=size) for size in (inputs, hidden)]
    direction = "bidirectional" if directions == 2 else "forward"
    y = d.add(
        operator, d.add("Transpose", x, perm=[2, 0, 1]), *weights, hidden_size=hidden, direction=direction
    )
    d.operations += 2 * math.prod(d.shapes[y]) * gates * (inputs + hidden)
    return d.reshape(d.add("Transpose", y, perm=[2, 1, 3, 0]), x, -1)


def _arithmetic(d: Drawing, x: str) -> str:
    operator = d.random.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"])
    if d.random.random() < 0.6:
        other = d.alike(x)
        return d.add(operator, x, d.add("Tanh", other) if operator == "Mul" else other)
    shape = [d.random.choice([1, size]) for size in d.shapes[x]][d.random.randint(0, len(d.shapes[x])) :]
    return d.add(d.random.choice([operator, "Div", "PRelu"]), x, d.weights(*shape, inputs=4, mean=1))


def _normalisation(d: Drawing, x: str) -> str:
    channels, kind = d.shapes[x][1], d.random.randrange(4)
    scale, shift = d.weights(channels), d.weights(channels)
    if kind == 0:
        return d.add("BatchNormalization", x, scale, shift, d.weights(channels), d.weights(channels, mean=2))
    if kind == 1:
        return d.add("InstanceNormalization", x, scale, shift, epsilon=0.1)
    if kind == 2:
        return d.add("GroupNormalization", x, scale, shift, num_groups=math.gcd(channels, 4), epsilon=0.1)
    return d.add(d.random.choice(["Softmax", "LogSoftmax"]), x, axis=d.random.randrange(len(d.shapes[x])))


def _reduction(d: Drawing, x: str) -> str:
    axes = d.random.sample(range(len(d.shapes[x])), d.random.randint(1, 2))
    return d.add(
        "Sub", x, d.add(d.random.choice(["ReduceMean", "ReduceMax", "ReduceMin"]), x, d.constant(axes))
    )


def _pooling(d: Drawing, x: str) -> str:
    sides, operator = d.shapes[x][2:], d.random.choice(["MaxPool", "AveragePool"])
    window = [min(size, d.random.randint(2, 3)) for size in sides]
    pads = [d.random.randrange(side) for side in window * 2]
    option = "ceil_mode" if operator == "MaxPool" or d.random.random() < 0.5 else "count_include_pad"
    strides, flag = [d.random.randint(1, 2) for _ in sides], d.random.randrange(2)
    for axis, (size, side, stride) in enumerate(zip(sides, window, strides, strict=True)):
        before, after = pads[axis :: len(sides)]
        # onnx and its runtime disagree on a last window that starts in the padding.
        if flag and option == "ceil_mode" and round_up(size + before + after - side, stride) >= size + before:
            pads[len(sides) + axis] = 0
    return d.add(operator, x, kernel_shape=window, strides=strides, pads=pads, **{option: flag})


def _resizing(d: Drawing, x: str) -> str:
    sizes = [
        d.random.choice([first, 2 * size, size + 3])
        for size, first in zip(d.shapes[x][2:], d.shapes["x"][2:], strict=True)
    ]
    sizes = [min(size, 2 * first) for size, first in zip(sizes, d.shapes["x"][2:], strict=True)]
    return d.add(
        "Resize", x, "", "", d.constant(sizes), axes=range(2, 2 + len(sizes)),
        mode=d.random.choice(["nearest", "linear"]),
        coordinate_transformation_mode=d.random.choice(["half_pixel", "asymmetric", "align_corners"]),
        nearest_mode=d.random.choice(["floor", "round_prefer_floor", "ceil"]),
    )  # fmt: skip


def _concatenation(d: Drawing, x: str) -> str:
    axis = d.random.choice([1, 1, 1, len(d.shapes[x]) - 1])
    if d.shapes[x][axis] > 2 * max(d.shapes["x"][axis], d.channels() * (axis == 1)):
        return _slice(d, x)
    pieces = [x, *(d.alike(x, axis) for _ in range(d.random.randint(1, 2)))]
    return d.add("Concat", *d.random.sample(pieces, len(pieces)), axis=axis)


def _slice(d: Drawing, x: str) -> str:
    size = d.shapes[x][axis := d.random.randrange(1, len(d.shapes[x]))]
    if d.random.random() < 0.2:
        return d.add(
            "Gather", x, d.constant([d.random.randrange(-size, size) for _ in range(size)]), axis=axis
        )
    start = d.random.randint(0, size // 3)
    start, stop, step = d.random.choice(
        [(start, _END, 1), (0, -start or _END, 1), (start, _END, 2), (-1, -_END, -1)]
    )
    return d.add("Slice", x, *(d.constant([each]) for each in (start, stop, axis, step)))


def _padding(d: Drawing, x: str) -> str:
    before, after = (
        [0, 0, *(min(size - 1, d.random.randint(0, 2)) for size in d.shapes[x][2:])] for _ in "ba"
    )
    modes = ["constant", "edge"] if 1 in d.shapes[x][2:] else ["constant", "edge", "reflect"]
    return d.add("Pad", x, d.constant(before + after), mode=d.random.choice(modes))


def _shuffle(d: Drawing, x: str) -> str:
    _, channels, *sides = d.shapes[x]
    if len(sides) == 2 and channels % 4 == 0:
        return d.add("DepthToSpace", x, blocksize=2, mode=d.random.choice(["CRD", "DCR"]))
    grouped = d.reshape(x, x, math.gcd(channels, 6), -1)
    swapped = d.add("Transpose", grouped, perm=[0, 2, 1, *range(3, 3 + len(sides))])
    return d.reshape(swapped, x, channels)


# How often each is drawn
_SHARES: dict[Callable[[Drawing, str], str], float] = {
    _convolution: 6, _product: 1, _recurrence: 0.5, _arithmetic: 4, _normalisation: 2, _reduction: 1,
    _pooling: 1, _resizing: 1, _concatenation: 2, _slice: 1.5, _padding: 1, _shuffle: 1,
    lambda d, x: d.add(d.random.choice(_ACTIVATIONS), x): 5,
    lambda d, x: d.add(d.random.choice(_LACKING), x): 0.5,
}  # fmt: skip


def draw(
    seed: int, steps: int, shape: Sequence[int], is_open: bool = False
) -> tuple[onnx.ModelProto, dict[str, Array], int]:
    """A model of about `steps` operators for x [batch, channels, *sides], its feeds, and its arithmetic.

    With `is_open`, it does not declare the batch and the sides, although others may not suit its nodes.
    """
    drawing, trunk = Drawing(seed, shape, shape[1]), ["x"]
    unread = set[str]()
    for grow in [_convolution, *drawing.random.choices(list(_SHARES), list(_SHARES.values()), k=steps - 1)]:
        x = trunk[-1] if drawing.random.random() < 0.8 else drawing.random.choice(trunk[-4:])
        trunk.append(grow(drawing, x))
        unread = unread - {x} | {trunk[-1]}
    return drawing.model(sorted(unread, key=trunk.index), is_open), drawing.feeds, drawing.operations
