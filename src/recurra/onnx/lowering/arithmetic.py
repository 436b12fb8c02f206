"""Elementwise operators, reductions and normalisations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from recurra import graph
from recurra.cells import ops
from recurra.graph import Tensor, Unsupported
from recurra.graph.moves import checked_axis
from recurra.onnx.lowering.calls import Call, Lowering

_EPSILON = float(np.float32(1e-5))


def _of(function: Callable[..., Any], **defaults: Any) -> Lowering:
    """For a function of the inputs, and then of the attributes that have these defaults."""

    def lower(call: Call) -> Tensor:
        attributes = [call.attribute(name, default) for name, default in defaults.items()]
        return graph.elementwise(lambda *inputs: function(*inputs, *attributes), *call.tensors())

    return lower


def _folded(function: Callable[[Any, Any], Any], is_mean: bool = False) -> Lowering:
    def lower(call: Call) -> Tensor:
        total = functools.reduce(functools.partial(graph.elementwise, function), call.tensors())
        return graph.elementwise(operator.truediv, total, call.count) if is_mean else total

    return lower


def _clip(call: Call) -> Tensor:
    """Without a bound, ONNX clips at the largest finite number."""
    x = call.tensor(0)
    largest = float(np.finfo(x.dtype).max)
    low, high = (
        call.optional(1) or call.attribute("min", -largest),
        call.optional(2) or call.attribute("max", largest),
    )
    raised = graph.elementwise(lambda x, low: ops.where(x < low, low, x), x, low)
    return graph.elementwise(lambda x, high: ops.where(x > high, high, x), raised, high)


def _power(call: Call) -> Tensor:
    x = call.tensor(0)
    if call.is_constant(1) and call.dtype(1).startswith("int"):
        return graph.power(x, graph.constant(call.array(1), x.dtype))
    return graph.power(x, call.tensor(1))


def _reduction(kind: str, before: Any = None, after: Any = None) -> Lowering:
    def lower(call: Call) -> Tensor:
        x, axes, keep = call.tensor(0), call.settings(1, "axes"), bool(call.attribute("keepdims", 1))
        if call.attribute("noop_with_empty_axes") and not axes:
            if before:
                raise Unsupported("it reduces over no axis")
            return x
        if not before:
            return graph.reduce(x, kind, axes or range(x.rank), keep)
        terms = graph.elementwise(before, x, dtype=np.promote_types(x.dtype, "float32").name)
        total = graph.reduce(terms, kind, axes or range(x.rank), keep)
        return graph.elementwise(after or (lambda x: x), total, dtype=x.dtype)

    return lower


def _global_pool(kind: str) -> Lowering:
    return lambda call: graph.reduce(call.tensor(0), kind, range(2, len(call.shape(0))))


def _softmax(call: Call) -> Tensor:
    """Before opset 13, it is over every axis from `axis` on."""
    x, is_old = call.tensor(0), call.opset < 13
    axis = checked_axis(call.attribute("axis", 1 if is_old else -1), x.rank)
    return graph.softmax(x, range(axis, x.rank) if is_old else [axis], call.node.operator == "LogSoftmax")


def _channel_vectors(call: Call) -> list[Tensor]:
    """Every input after x."""
    x, *vectors = call.tensors()
    if x.rank < 2 or any(each.shape != x.shape[1:2] for each in vectors):
        raise Unsupported("its vectors do not have one number for each channel")
    return vectors


def _batch_norm(call: Call) -> Tensor:
    call.attribute("momentum"), call.expect("spatial", 1), call.expect("training_mode", 0)
    if len(call.node.outputs) > 1:
        raise Unsupported("it is in training mode")
    scale, shift, mean, variance = _channel_vectors(call)
    return graph.batch_norm(call.tensor(0), scale, shift, mean, variance, call.attribute("epsilon", _EPSILON))


def _instance_norm(call: Call) -> Tensor:
    x = call.tensor(0)
    scale, shift = (graph.along_channels(each, x.rank) for each in _channel_vectors(call))
    return graph.normalize(x, range(2, x.rank), call.attribute("epsilon", _EPSILON), scale, shift)


def _group_norm(call: Call) -> Tensor:
    call.expect("stash_type", 1)
    groups, epsilon = call.attribute("num_groups"), call.attribute("epsilon", _EPSILON)
    return graph.group_norm(call.tensor(0), groups, epsilon, *_channel_vectors(call))


def _last_axes(call: Call) -> tuple[Tensor, range, float]:
    call.expect("stash_type", 1)
    x = call.tensor(0)
    return (
        x,
        range(checked_axis(call.attribute("axis", -1), x.rank), x.rank),
        call.attribute("epsilon", _EPSILON),
    )


def _layer_norm(call: Call) -> list[Tensor]:
    x, axes, epsilon = _last_axes(call)
    moments = graph.moments(x, axes, epsilon)
    y = graph.elementwise(
        lambda x, m, r, a, b: (x - m) * r * a + b, x, *moments, call.tensor(1), call.optional(2) or 0
    )
    return [y, *(graph.elementwise(lambda x: x, each, dtype="float32") for each in moments)]


def _rms_norm(call: Call) -> Tensor:
    x, axes, epsilon = _last_axes(call)
    squares = graph.elementwise(_square, x, dtype=np.promote_types(x.dtype, "float32").name)
    factor = graph.elementwise(lambda mean: 1 / ops.sqrt(mean + epsilon), graph.reduce(squares, "mean", axes))
    return graph.elementwise(lambda x, r, a: x * r * a, x, factor, call.tensor(1), dtype=call.dtype(1))


def _square(x: Any) -> Any:
    return x * x


OPERATORS: dict[str, Lowering] = {
    "Add": _of(operator.add),
    "Sub": _of(operator.sub),
    "Mul": _of(operator.mul),
    "Div": _of(operator.truediv),
    "Neg": _of(operator.neg),
    "Pow": _power,
    "Reciprocal": _of(lambda x: 1 / x),
    "Sum": _folded(operator.add),
    "Mean": _folded(operator.add, is_mean=True),
    "Min": _folded(ops.minimum),
    "Max": _folded(ops.maximum),
    "Clip": _clip,
    **{name.title(): _of(getattr(ops, name)) for name in ("abs", "exp", "log", "sqrt", "tanh", "sigmoid")},
    **{name.title(): _of(getattr(ops, name)) for name in ("relu", "softplus", "softsign")},
    **{name.title(): _of(getattr(graph, name)) for name in ("sin", "cos", "erf")},
    "LeakyRelu": _of(ops.relu, alpha=0.01),
    "PRelu": _of(lambda x, slope: ops.where(x < 0, slope * x, x)),
    "ThresholdedRelu": _of(lambda x, alpha: ops.where(x > alpha, x, 0), alpha=1.0),
    "Elu": _of(ops.elu, alpha=1.0),
    "Celu": _of(lambda x, alpha: ops.maximum(x, 0) + ops.minimum(alpha * ops.expm1(x / alpha), 0), alpha=1.0),
    "Selu": _of(lambda x, alpha, gamma: gamma * ops.elu(x, alpha), alpha=1.67326319, gamma=1.05070102),
    "HardSigmoid": _of(ops.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _of(lambda x: x * ops.hard_sigmoid(x)),
    "Swish": _of(lambda x, alpha: x * ops.sigmoid(alpha * x), alpha=1.0),
    "Mish": _of(lambda x: x * ops.tanh(ops.softplus(x))),
    "Gelu": lambda call: graph.elementwise(
        functools.partial(graph.gelu, approximate=call.expect("approximate", "none", "tanh")), call.tensor(0)
    ),
    **{f"Reduce{kind.title()}": _reduction(kind) for kind in ("sum", "mean", "max", "min")},
    "ReduceSumSquare": _reduction("sum", _square),
    "ReduceL1": _reduction("sum", ops.abs),
    "ReduceL2": _reduction("sum", _square, ops.sqrt),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
}
