"""The recurrent operator as a differentiable TensorFlow function. `numpy_function` copies no large array."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gradients_util

from recurra.cpu.rnn.stack import Stack
from recurra.numpy.call import call_for
from recurra.operators.arrays import layout_of
from recurra.operators.rnn.prepared import Prepared
from recurra.operators.rnn.recurrence import Options
from recurra.runtime import machine
from recurra.runtime.memory import Array, address, lease_array


def against(x: Any, weight: Any) -> str:
    """Why TensorFlow's own operations should run this call, or nothing."""
    if tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("TPU"):
        return "there is no kernel for TensorFlow's GPU or TPU"
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context():
        return "XLA is compiling the model; set jit_compile=False"
    if _derivatives([x, tf.convert_to_tensor(weight)]) == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER:
        return "nested or persistent tapes may ask for second derivatives"
    return ""


def _derivatives(tensors: Sequence[Any]) -> int:
    """Which derivatives the tapes that watch these tensors could ask for."""
    return gradients_util.PossibleTapeGradientTypes(list(tensors))


def _launch(prepare: Callable[[], Prepared], given: Sequence[Array]) -> list[Array]:
    with machine.OwnThreads():
        prepared = prepare()
        # TensorFlow takes memory as it is only if that is aligned, as leases are.
        results = [lease_array(each.shape, np.dtype(each.dtype)) for each in prepared.results.values()]
        prepared.call.run(*map(address, given), *map(address, results))
    return results


def _forward(stack: Stack, options: Options, tensors: Mapping[str, Any]) -> list[Any]:
    def compute(*arrays: Array) -> list[Array]:
        return _launch(
            lambda: call_for(stack, dict(zip(names, arrays, strict=True)), options).prepared, arrays
        )

    names, d = [*tensors], stack.descriptor
    types = [d.dtype, *[stack.sum_type] * stack.state_count, *["uint8"] * bool(options.tape)]
    results = tf.numpy_function(compute, [*tensors.values()], [*map(tf.as_dtype, types)], stateful=False)
    rows, steps, _ = tensors["x"].shape
    shapes = [(rows, steps, d.output_size), *[(d.directions, rows, size) for size in d.state_sizes]]
    for result, shape in zip(results, shapes, strict=False):
        result.set_shape(shape)
    return results


def _backward(
    stack: Stack,
    options: Options,
    tensors: Mapping[str, Any],
    wanted: Sequence[str],
    tape: Any,
    gradients: Sequence[Any],
) -> list[Any]:
    def compute(*arrays: Array) -> list[Array]:
        def prepare() -> Prepared:
            forward = call_for(stack, dict(zip(names, arrays, strict=False)), options).prepared
            pairs = zip(forward.results, arrays[len(names) + 1 :], strict=False)
            return forward.backward({f"d.{name}": layout_of(each) for name, each in pairs}, wanted)

        return _launch(prepare, arrays)

    @tf.custom_gradient
    def once_differentiable(*given: Any) -> Any:
        results = tf.numpy_function(compute, given, [tensors[name].dtype for name in wanted], stateful=False)
        for result, name in zip(results, wanted, strict=True):
            result.set_shape(tensors[name].shape)
        return results, functools.partial(_refuse_second_derivatives, given)

    names = [*tensors]
    return once_differentiable(*tensors.values(), tape, *map(tf.convert_to_tensor, gradients))


def _refuse_second_derivatives(given: Sequence[Any], *_: Any) -> list[Any]:
    """It fails only if it runs. Without it, TensorFlow would take them for zero."""
    message = "recurra has no second derivatives of a traced function; call recurra.keras.restore first"
    with tf.control_dependencies([tf.Assert(False, [message])]):
        return [tf.identity(tf.zeros_like(each)) if each.dtype.is_floating else None for each in given]


def run(stack: Stack, options: Options, named: Mapping[str, Any]) -> list[Any]:
    """y and the final states of one layer whose batch comes first, for tensors under the operator's names."""
    given = {name: each for name, each in named.items() if each.dtype.is_floating}
    taped = options._replace(tape="keep")
    watched = [name for name, each in given.items() if _derivatives([each])]
    # A tape outside a traced function may want the other gradients too. If none does, their call is pruned.
    others = [] if tf.executing_eagerly() else [name for name in given if name not in watched]

    @tf.custom_gradient
    def differentiable(*values: Any) -> Any:
        tensors = {**named, **dict(zip(given, values, strict=True))}
        results = _forward(stack, taped if watched else options, tensors)

        def backward(*gradients: Any) -> list[Any]:
            tape = (results if watched else _forward(stack, taped, tensors))[-1]
            found: dict[str, Any] = {}
            for wanted in filter(None, (watched, others)):
                found.update(
                    zip(wanted, _backward(stack, taped, tensors, wanted, tape, gradients), strict=True)
                )
            return [found.get(name) for name in given]

        return results[: 1 + stack.state_count], backward

    return differentiable(*given.values())
