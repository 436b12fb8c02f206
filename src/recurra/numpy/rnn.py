"""A recurrent network with its weights, called on NumPy arrays."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from recurra.cpu import dropout
from recurra.cpu.rnn.stack import Stack, stack_for
from recurra.descriptors import checks
from recurra.descriptors.rnn import RNNDescriptor, from_fields, to_fields
from recurra.formats import cudnn, keras, onnx, storage
from recurra.formats import weights as named_weights
from recurra.formats.gates import refuse_extensions
from recurra.formats.weights import Source
from recurra.numpy.backward import Backward
from recurra.numpy.call import call_for, compile_kernels, named_inputs
from recurra.numpy.stream import Stream
from recurra.operators import arrays
from recurra.operators.rnn.recurrence import Options, Recurrence
from recurra.operators.rnn.weights import PackedWeights
from recurra.runtime.memory import Array

_PLAIN = Options(steps_outermost=True)


def _options(batch_first: Any, all_states: Any) -> Options:
    if batch_first is False and all_states is False:
        return _PLAIN
    form = "batch_first" if checks.flag("batch_first", batch_first) else "sequence"
    return Options(form, checks.flag("all_states", all_states), steps_outermost=True)


class RNN:
    """A stack of recurrent layers. It holds its own copy of the weights, and never changes.

    >>> rnn = RNN(RNNDescriptor("gru", input_size=3, hidden_size=8))
    >>> y, h = rnn([[[0.5, 1.0, -1.0]]] * 10)
    >>> y.shape, h.shape
    ((10, 1, 8), (1, 1, 8))

    Args:
        weights: PyTorch's names to arrays, or the path of an .npz or .safetensors file of them.
            None draws them as PyTorch does, from `seed`.
        prefix: which layer to take, where `weights` holds several.
    """

    def __init__(
        self,
        descriptor: RNNDescriptor,
        weights: Source | None = None,
        *,
        prefix: str | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(descriptor, RNNDescriptor):
            raise TypeError(f"descriptor has type {type(descriptor).__name__}; expected an RNNDescriptor")
        found = (
            named_weights.initial(descriptor, seed)
            if weights is None
            else named_weights.select(weights, prefix)
        )
        self._weights = named_weights.checked(descriptor, found)
        self._descriptor, self._rates = descriptor, descriptor.zoneout_rates
        self._stack = stack_for(descriptor)

    @property
    def descriptor(self) -> RNNDescriptor:
        return self._descriptor

    @property
    def weights(self) -> Mapping[str, Array]:
        """Read-only arrays under PyTorch's names. A quantised layer's matrices come as float32 copies."""
        is_quantized = self.descriptor.quantized
        return MappingProxyType(named_weights.in_floats(self._weights) if is_quantized else self._weights)

    def quantize(self) -> Self:
        """The same network with int8 matrices, for inference. A float64 layer becomes a float32 one."""
        d = self.descriptor
        types = {"dtype": "float32", "math_dtype": None} if d.dtype == "float64" else {}
        return type(self)(d.replace(quantized=True, **types), self.weights)

    def with_weights(self, weights: Source) -> Self:
        """The same network with other weights."""
        return type(self)(self.descriptor, weights)

    def __repr__(self) -> str:
        return f"RNN({self.descriptor})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.descriptor, self._weights)

    @functools.cached_property
    def _packed(self) -> Array:
        return PackedWeights(self._stack, self.weights).array

    @functools.cached_property
    def _live_stack(self) -> Stack:
        return stack_for(self.descriptor, live=True)

    def _follow_zoneout(self) -> None:
        """Its rates are part of the equations, and a DropoutDescriptor's can be changed."""
        if (rates := self.descriptor.zoneout_rates) != self._rates:
            self._stack, self._live_stack = (stack_for(self.descriptor, live) for live in (False, True))
            self._rates = rates

    def __call__(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        resets: Any = None,
        batch_first: bool = False,
        all_states: bool = False,
        *,
        mask: Any = None,
        reset_state: Any = None,
        **inputs: Any,
    ) -> tuple[Array, Any]:
        """Run over whole sequences, and return the output and the final state.

        Args:
            x: [steps, batch, input], or [batch, steps, input] with `batch_first`, or [steps, input] for
                one sequence, whose output and states have no batch axis either.
            state: [layers * directions, batch, width], or a tuple (h, c) of those. None means zeros.
            lengths: each row's number of steps. Outputs past it are zero.
            resets: booleans laid out like x. No state passes between step t - 1 and a marked step t.
            all_states: return each state after every step: [steps, layers * directions, batch, width].
            mask: booleans laid out like x, in place of `lengths`. A row skips each step that is False: its
                state passes over that step unchanged, and its output there is zero.
            reset_state: shaped like `state`; what a row restarts from after a reset, if not zero.
            inputs: those that the cell declares: laid out like x, with one number or one for each unit.
        """
        if self._rates:
            self._follow_zoneout()
        given = named_inputs(self._stack, x, state, lengths, mask, resets, reset_state, inputs)
        given["packed"] = self._packed
        y, *final = call_for(self._stack, given, _options(batch_first, all_states))(*given.values())
        return y, final[0] if len(final) == 1 else tuple(final)

    def vjp(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        resets: Any = None,
        batch_first: bool = False,
        all_states: bool = False,
        *,
        mask: Any = None,
        reset_state: Any = None,
        recompute: bool = False,
        **inputs: Any,
    ) -> tuple[Array, Any, Backward]:
        """A training call, with dropout: the output, the state, and the function that gives gradients.

        >>> rnn = RNN(RNNDescriptor("gru", input_size=3, hidden_size=8))
        >>> y, h, backward = rnn.vjp([[[0.5, 1.0, -1.0]]] * 10)
        >>> dx, dh, dweights = backward(2 * y)
        >>> rnn = rnn.with_weights({name: w - 0.1 * dweights[name] for name, w in rnn.weights.items()})

        With `recompute`, the backward pass runs each layer again, chunk by chunk, and far less is kept.
        """
        if self.descriptor.quantized:
            raise ValueError("this layer is quantised, for inference; train the layer that it was made from")
        self._follow_zoneout()
        stack, tape = self._live_stack, "recompute" if checks.flag("recompute", recompute) else "keep"
        given = named_inputs(stack, x, state, lengths, mask, resets, reset_state, inputs)
        # The caller may reuse its arrays before asking for gradients.
        given = {name: each.copy("K") for name, each in given.items()} | self._weights
        options = _options(batch_first, all_states)._replace(tape=tape)
        if self.descriptor.dropouts:  # a call that is refused must not advance them
            Recurrence(stack, {n: arrays.layout_of(a) for n, a in given.items()}, options).check_tables(given)
            if draws := self.descriptor.reserve_masks():
                given["draws"] = dropout.table(draws, stack.itemsize)
                options = options._replace(masks=frozenset(draws))
        call = call_for(stack, given, options)
        y, *final, kept = call(*given.values())
        return y, arrays.one_or_tuple(final), Backward(call.prepared, given, kept)

    def stream(self, batch: int = 1) -> Stream:
        """A stream of `batch` sequences, which start from zero states."""
        self._follow_zoneout()
        return Stream(self._stack, self._packed, batch)

    def prepare(self, batch: int = 1, training: bool = False) -> Self:
        """Compile every kernel now, so that no call has to; with `training`, those of `vjp` too.

        Only "persist_dynamic" needs `batch`.
        """
        batch = checks.integer("batch", batch, 1, 1 << 31)
        compile_kernels(self._stack, {"packed": self._packed}, batch, None)
        if training and not self.descriptor.quantized:
            kinds = frozenset(kind for kind, each in self.descriptor.dropouts.items() if each.p)
            compile_kernels(self._live_stack, self._weights, batch, kinds)
        return self

    @classmethod
    def from_weights(cls, weights: Source, *, prefix: str | None = None, **fields: Any) -> Self:
        """A network for weights under PyTorch's names. `fields` of the descriptor override what they show."""
        found = named_weights.select(weights, prefix)
        saved = _saved_descriptor(weights)
        return cls(saved.replace(**fields) if saved else named_weights.describe(found, fields), found)

    @classmethod
    def from_keras(cls, weights: Any, **options: Any) -> Self:
        """A network for a Keras layer, or for its `get_weights()`, or for a list of either for a stack.

        Options are descriptor fields. With arrays they are also the layer's `activation`,
        `recurrent_activation`, `reset_after` and `go_backwards`, and a `Bidirectional`'s `merge_mode`.
        """
        return cls(*keras.read(weights, **options))

    def to_keras(self) -> list[Any]:
        """The arrays for a Keras layer's `set_weights`; for a stack, a list of them for each layer."""
        refuse_extensions("Keras", self.descriptor)
        return keras.write(self.descriptor, self.weights)

    @classmethod
    def from_onnx(cls, W: Any, R: Any, B: Any = None, P: Any = None, **attributes: Any) -> Self:
        """A layer for the weights and attributes of an ONNX RNN, GRU or LSTM node."""
        return cls(*onnx.read(W, R, B, P, **attributes))

    def to_onnx(self, layer: int | None = None) -> dict[str, Any]:
        """One layer's W, R, B, P and attributes, as `from_onnx` takes them."""
        refuse_extensions("ONNX", self.descriptor)
        return onnx.write(self.descriptor, self.weights, layer)

    @classmethod
    def from_cudnn(cls, descriptor: RNNDescriptor, flat: Any) -> Self:
        """A network for cuDNN's flat weight buffer."""
        return cls(descriptor, cudnn.read(descriptor, flat))

    def to_cudnn(self) -> Array:
        """The weights as cuDNN's flat buffer, as `from_cudnn` takes it."""
        return cudnn.write(self.descriptor, self.weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `recurra.load` reads. It replaces `path` whole or not at all."""
        storage.write(path, "rnn", to_fields(self.descriptor), self._weights)


def _saved_descriptor(source: Source) -> RNNDescriptor | None:
    """The descriptor, if `source` is a file that `RNN.save` wrote."""
    if isinstance(source, Mapping) or named_weights.is_archive(path := Path(source).expanduser()):
        return None
    if (description := storage.read_description(path)) is None:
        return None
    kind, fields = description
    if kind != "rnn":
        raise ValueError(f"{path} holds a layer of kind {kind!r}; expected 'rnn'")
    try:
        return from_fields(fields)
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"{path} has a damaged descriptor: {error}") from None


def load(path: str | os.PathLike[str]) -> RNN:
    """The layer that `save` wrote."""
    if (descriptor := _saved_descriptor(path)) is None:
        raise ValueError(f"{path} has no recurra descriptor; for plain weights use RNN.from_weights")
    return RNN(descriptor, path)
