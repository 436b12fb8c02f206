"""A drop-in subclass of torch.nn.Conv2d."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair

from recurra.operators.oldconv import convolution
from recurra.operators.oldconv.conv_shortcut import Shortcuts
from recurra.operators.oldconv.convolution import Epilogue
from recurra.operators.oldconv.descriptor import TILES
from recurra.torch import base, conv_autograd
from recurra.torch.conv_autograd import check_input, describe, is_channels_last
from recurra.torch.conv_shortcut import TensorShortcut, convolve_and_keep, kind
from recurra.torch.kept import Kept

_LEAST_TRAINING = 1 << 22  # multiply-adds in the forward pass
_FEWEST_PIXELS = 32  # which repay the packing of the weights
_FEWEST_OUTPUTS = 16  # in each of several groups: vectors run along them
_FEWEST_INPUTS = 8


class _Packed(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    weights: convolution.Snapshot
    epilogue: Epilogue
    channels_last: bool
    shortcuts: Shortcuts[TensorShortcut]


def _autocast(tensor: Any, is_weight: bool = False) -> Any:
    """As autocast converts a convolution's arguments, but for float32 weights, which need no copy."""
    is_eligible = isinstance(tensor, Tensor) and tensor.is_cpu and tensor.is_floating_point()
    if not is_eligible or tensor.dtype is torch.float64 or (is_weight and tensor.dtype is torch.float32):
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _is_tiny(x: Tensor, weight: Tensor) -> bool:
    """Too small to repay a Python function under autograd. On a batch, PyTorch's own costs more than that."""
    pixels = math.prod(x.shape[-2:]) - _FEWEST_PIXELS
    return math.prod(x.shape[:-3]) == 1 and pixels * weight.numel() < _LEAST_TRAINING


class Conv2d(base.Accelerated, nn.Conv2d):
    """`torch.nn.Conv2d`, with the keyword `tile` of `recurra.Conv2d` on top.

    >>> Conv2d(16, 32, 3, padding=1)(torch.ones(2, 16, 9, 9)).shape
    torch.Size([2, 32, 9, 9])
    """

    stands_for = nn.Conv2d
    _tile = "auto"

    def __init__(self, *arguments: Any, tile: int | str = "auto", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if tile != "auto":
            self._tile = str(tile)
            describe(self.weight.shape, self._zero_padding(), self.groups, torch.float32, self._tile)

    @staticmethod
    def gains(module: Any) -> bool:
        is_plain = (
            tuple(module.stride) == tuple(module.dilation) == (1, 1) and tuple(module.kernel_size) in TILES
        )
        inputs, outputs = module.in_channels // module.groups, module.out_channels // module.groups
        is_wide = outputs >= _FEWEST_OUTPUTS and inputs >= _FEWEST_INPUTS
        return is_plain and (is_wide or module.groups == 1) and inputs * outputs > 0

    def _zero_padding(self) -> tuple[int, ...]:
        if self.padding_mode != "zeros":
            return (0, 0, 0, 0)
        if isinstance(self.padding, str):
            return tuple(self._reversed_padding_repeated_twice)
        rows, columns = _pair(self.padding)
        return (columns, columns, rows, rows)

    def _without_kernel(self, *tensors: Any) -> str:
        if _pair(self.stride) != (1, 1) or _pair(self.dilation) != (1, 1):
            return "there is no kernel for a stride or a dilation"
        return base.without_kernel(*[tensor for tensor in tensors if tensor is not None])

    def pack(self) -> None:
        pass

    def _pack(self, weight: Tensor, bias: Tensor | None) -> _Packed:
        wide = torch.promote_types(weight.dtype, torch.float32)
        d = describe(weight.shape, self._zero_padding(), self.groups, weight.dtype, self._tile)
        snapshot = convolution.Snapshot(d, base.to_array(weight.to(wide)), base.threads())
        epilogue = Epilogue(None if bias is None else base.to_array(bias.to(wide)).copy())
        return _Packed(weight.dtype, weight.shape, snapshot, epilogue, is_channels_last(weight), Shortcuts())

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy):
            return self.as_fx_node(input)
        if base.is_ordinary() and type(self) is Conv2d and "_conv_forward" not in vars(self):
            frozen = self._frozen and not input.requires_grad
            if (y := self._frozen_call(input) if frozen else self._plain_call(input)) is not None:
                return y
        return super().forward(input)

    def _frozen_call(self, x: Tensor) -> Tensor | None:
        weight, bias = self.weight, self.bias
        tensors = [weight] if bias is None else [weight, bias]
        if self._without_kernel(x, *tensors) or any([each.requires_grad for each in tensors]):
            return None
        try:
            if not (self._kept and self._kept.is_current(tensors)):
                self._kept = Kept(tensors, lambda: self._pack(weight, bias), may_sample=False)
            return self._on_images(self._frozen_forward, x)
        except ValueError:
            return None

    def _plain_call(self, x: Tensor) -> Tensor | None:
        """The commonest call with live weights, with the fewest checks."""
        if self.padding_mode != "zeros" or not self.stride == self.dilation == (1, 1):
            return None
        weight, bias = self.tensor("weight"), self.tensor("bias")
        needs_gradient = False
        for tensor in (x, weight) if bias is None else (x, weight, bias):
            if base.without_kernel(x, tensor):
                return None
            needs_gradient |= tensor.requires_grad
        if x.dtype not in base.TYPES:
            return None
        taped = needs_gradient and torch.is_grad_enabled()
        if taped and self._tile == "auto" and _is_tiny(x, weight):
            self.fall_back("so small a layer cannot repay what a Python function costs under autograd")
            return functional.conv2d(x, weight, bias, 1, self.padding, 1, self.groups)
        convolve = conv_autograd.Convolution.apply if taped else conv_autograd.forward
        try:
            return convolve(x, weight, bias, self._zero_padding(), self.groups, self._tile)
        except ValueError:
            return None

    def _frozen_forward(self, x: Tensor) -> Tensor:
        assert self._frozen
        dtype, shape, weights, epilogue, channels_last, shortcuts = self._kept.packed
        if dtype is not torch.float64 and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        if x.dtype is not dtype:
            raise ValueError(f"input has type {x.dtype}; expected {dtype}")
        if shortcut := shortcuts.get(key := (kind(x), self._zero_padding(), base.threads())):
            return shortcut(x)
        d = describe(shape, self._zero_padding(), self.groups, dtype, self._tile, self._frozen.allow_tf32)
        check_input(d, x)
        return convolve_and_keep(
            shortcuts, key, d, x, weights, epilogue, channels_last or is_channels_last(x)
        )

    def _on_images(self, convolve: Any, x: Tensor, *arguments: Any) -> Tensor:
        if self.padding_mode != "zeros":
            x = functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
        if torch.is_autocast_enabled("cpu"):
            x = _autocast(x)
        return convolve(x[None], *arguments)[0] if x.dim() == 3 else convolve(x, *arguments)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tensors = input, weight, bias
        if torch.is_autocast_enabled("cpu"):  # the types differ, and `conv_autograd` checks them
            tensors = input, _autocast(weight, is_weight=True), _autocast(bias, is_weight=True)
            reason = "".join([self._without_kernel(each) for each in tensors if each is not None])
        else:
            reason = self._without_kernel(*tensors)
        if base.is_exported() or base.is_transformed():
            reason = "it is under an exporter or a function transform"
        if not reason:
            taped = torch.is_grad_enabled() and any(
                [t is not None and t.requires_grad for t in (input, weight, bias)]
            )
            convolve = (
                conv_autograd.conv2d
                if base.is_recorded()
                else conv_autograd.Convolution.apply
                if taped
                else conv_autograd.forward
            )
            try:
                return self._on_images(convolve, *tensors, self._zero_padding(), self.groups, self._tile)
            except ValueError as error:
                reason = str(error)
        self.fall_back(reason)
        return super()._conv_forward(input, weight, bias)
