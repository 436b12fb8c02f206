"""What the layers need of Keras's back end: a differentiable call, and whether it can be used."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from recurra.cpu.rnn.stack import stack_for
from recurra.descriptors.rnn import RNNDescriptor
from recurra.operators.rnn.recurrence import Options

log = logging.getLogger("recurra")
OPTIONS = Options("batch_first", transposed=True)

# No framework says while tracing that the trace will be saved, and a saved one must run without recurra.
_EXPORTERS = (
    "keras.src.export",
    "tensorflow.python.saved_model",
    "tensorflow.lite",
    "tf2onnx",
    "jax.experimental.jax2tf",
    "jax._src.export",
)


class Backend(NamedTuple):
    # From a descriptor and tensors under the operator's names, as `OPTIONS` has them, to y and the states.
    run: Callable[[RNNDescriptor, dict[str, Any]], Sequence[Any]]
    against: Callable[[Any, Any], str]  # why it cannot run on this input and weight, or nothing
    outside_compiler: Callable[[Any], Any] = lambda function: function


def against_export() -> str:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
        frame = frame.f_back
    return "the model is being exported" if frame else ""


def _jax() -> Backend:
    import jax

    from recurra.jax import functional

    def run(descriptor: RNNDescriptor, tensors: dict[str, Any]) -> Sequence[Any]:
        return functional.run(stack_for(descriptor, live=True), OPTIONS, (), tensors, None)

    def against(x: Any, _: Any) -> str:
        if jax.default_backend() != "cpu":
            return f"there is no kernel for the device {jax.default_backend()}"
        return against_export() if all(type(size) is int for size in x.shape) else "the shapes are symbolic"

    return Backend(run, against)


def _torch() -> Backend:
    import torch

    from recurra.torch import base, functional

    def run(descriptor: RNNDescriptor, tensors: dict[str, Any]) -> Sequence[Any]:
        weights = {name: tensors.pop(name).t() for name in descriptor.weight_shapes}
        state = tuple(tensors.pop(name) for name in ("state0", "state1") if name in tensors) or None
        keywords = {name.removeprefix("input."): each for name, each in tensors.items()}
        return keras.tree.flatten(
            functional.recurrence(descriptor, weights, state=state, batch_first=True, **keywords)
        )

    def against(x: Any, _: Any) -> str:
        if not x.is_cpu:
            return f"there is no kernel for the device {x.device}"
        return "the model is being exported" if base.is_exported() or base.is_exporting() else ""

    return Backend(run, against, functools.cache(torch.compiler.disable))


def _tensorflow() -> Backend:
    from recurra.keras import tensorflow

    def run(descriptor: RNNDescriptor, tensors: dict[str, Any]) -> Sequence[Any]:
        return tensorflow.run(stack_for(descriptor, live=True), OPTIONS, tensors)

    return Backend(run, lambda x, weight: tensorflow.against(x, weight) or against_export())


@functools.cache
def _named(name: str) -> Backend | None:
    load = {"jax": _jax, "torch": _torch, "tensorflow": _tensorflow}.get(name)
    return load() if load else None


def current() -> Backend | None:
    return _named(keras.backend.backend())
