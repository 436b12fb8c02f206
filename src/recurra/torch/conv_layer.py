"""What runs one layer's convolutions: live weights, packed ones, autograd, our operator, or PyTorch."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards

from recurra.operators.conv.forward import cycles
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime.call import PreparedCall, Signatures
from recurra.torch import base, conv_autograd
from recurra.torch.conv_call import Convolution, Options, prepared, pytorchs_choice
from recurra.torch.kept import Kept, Patience
from recurra.torch.tensors import addresses, to_array

LEAST_TRAINING = 200_000  # cycles of a forward pass that repay a Python autograd function
_QUICK_TO_START = (
    "Slow2d",
    "Slow3d",
    "SlowTranspose2d",
    "SlowTranspose3d",
)  # PyTorch's other kernels are not
_FEWEST_PACKED = 4096  # weights; fewer are packed sooner than a copy of them is checked
_MOST_REUSE = 16_384  # output points; with more, packing is too small a share of a call to spend memory on

Route = Callable[[Tensor, Tensor, Any], Tensor]


class _Warm(NamedTuple):
    """`suits` compares tensors' classes, types, shapes and strides, and the thread's dispatch state."""

    suits: Callable[..., bool]
    run: Route


def _operands(rank: int, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any]:
    """As kernels take them, after any autocast. If they cannot, it raises ValueError with the reason."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if base.is_exported() or base.is_transformed():
        raise ValueError("it is under an exporter, a mode or a function transform")
    if torch.is_autocast_enabled("cpu") and all([_autocasts(each) for each in tensors]):
        low = torch.get_autocast_dtype("cpu")  # kernels read float32 weights as they are
        tensors = [
            x.to(low),
            *[each if each.dtype is torch.float32 else each.to(low) for each in tensors[1:]],
        ]
    elif reason := base.without_kernel(*tensors):
        raise ValueError(reason)
    if weight.dim() != rank + 2:
        raise ValueError(f"the weight has {weight.dim()} axes; expected {rank + 2}")
    if not base.is_recorded():
        tensors = [each.resolve_neg() for each in tensors]
    return tensors[0], tensors[1], None if bias is None else tensors[2]


def _autocasts(tensor: Any) -> bool:
    return not base.without_kernel(tensor) and tensor.dtype is not torch.float64


def recorded(rank: int, x: Any, weight: Any, bias: Any, options: Options) -> Tensor:
    """As one operator, for a compiler."""
    x, options = options.pad_first(x)
    x, weight, bias = _operands(rank, x, weight, bias)
    if x.dim() < weight.dim():
        return conv_autograd.convolution(x[None], weight, bias, conv_autograd.as_json(*options))[0]
    return conv_autograd.convolution(x, weight, bias, conv_autograd.as_json(*options))


class Layer:
    """Convolves as `Options.on_pytorch` does, or raises ValueError with the reason why it will not.

    Copies and pickles of it are None.
    """

    def __init__(self, rank: int, may_sample: bool, allow_tf32: bool) -> None:
        self._rank, self._may_sample, self._allow_tf32 = rank, may_sample, allow_tf32
        self._warm, self._patience = Signatures[_Warm](), Patience()
        self._kept: Kept[tuple[dict[Any, PackedWeights], Signatures[PreparedCall]]] | None = None

    def convolve(self, x: Any, weight: Any, bias: Any, options: tuple[Any, ...]) -> Tensor:
        tensors = (x, weight) if bias is None else (x, weight, bias)
        key: tuple[Any, ...]
        try:
            warm = self._warm.get(
                key := (x.shape, options, bias is None, is_grad_enabled(), get_num_threads())
            )
        except (TypeError, AttributeError, RuntimeError):  # a list among the options, or no plain tensor
            warm, key = None, ()
        if warm and warm.suits(*tensors) and not base.is_watched():
            return warm.run(x, weight, bias)
        run = self._route(Options.of(options), *tensors)
        if key:
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._warm.keep(key, _Warm(guards.check, run))
        return run(x, weight, bias)

    def _route(self, options: Options, x: Any, weight: Any, bias: Any = None) -> Route:
        tensors = [each for each in (x, weight, bias) if each is not None]
        is_taped = is_grad_enabled() and any([each.requires_grad for each in tensors])
        if any(map(operator.is_not, _operands(self._rank, x, weight, bias), (x, weight, bias))):
            return lambda *given: self.convolve(*_operands(self._rank, *given), options)
        if x.dim() == weight.dim() - 1:
            return lambda x, weight, bias: self.convolve(x[None], weight, bias, options)[0]
        if is_taped and options.padding_mode != "zeros":
            unpadded = options._replace(padding=0, padding_mode="zeros")
            return lambda x, weight, bias: self.convolve(options.pad_first(x)[0], weight, bias, unpadded)
        convolution = prepared(options, x, weight, bias, self._allow_tf32 and not is_taped)
        if is_taped:
            is_tiny = options.tile == "auto" and cycles(convolution.d, x.shape) < LEAST_TRAINING
            if (
                is_tiny
                and pytorchs_choice(convolution.d, convolution.x, convolution.weight)[0] in _QUICK_TO_START
            ):
                return _decline
            return lambda *given: conv_autograd.differentiable(*given, (options, convolution))
        points = convolution.y.size // convolution.y.shape[1]
        if weight.numel() >= _FEWEST_PACKED and (self._may_sample or points <= _MOST_REUSE):
            return functools.partial(self._on_packed, convolution)
        return convolution.run

    def _on_packed(self, convolution: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        read, y, kept = convolution.readable(x), convolution.new_output(), self._kept
        slots = addresses(read, y) if bias is None else addresses(read, y, bias)
        if kept and (watched := kept.slots([weight])):
            call = kept.packed[1].get(convolution) or _record(convolution, kept, weight)
            if not call.run(*watched, *slots):
                self._patience.uses += 1
                return y
        self._kept = None
        if not self._patience.allows_packing():
            return convolution.run(x, weight, bias)
        self._kept = kept = Kept([weight], lambda: ({}, Signatures()), may_sample=self._may_sample)
        _record(convolution, kept, weight).run(*kept.unchecked, *slots)
        return y

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _record(convolution: Convolution, kept: Kept[Any], weight: Tensor) -> PreparedCall:
    packed, calls = kept.packed
    if convolution.d not in packed:
        packed[convolution.d] = PackedWeights(convolution.d, to_array(weight))
    return calls.keep(
        convolution, kept.prepare(functools.partial(convolution.emit, packed=packed[convolution.d]))
    )


def _decline(*tensors: Any) -> Tensor:
    raise ValueError("so small a layer cannot repay what a Python function costs under autograd")
