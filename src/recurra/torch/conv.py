"""Drop-in subclasses of torch.nn's convolution modules."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from recurra.torch import base
from recurra.torch.conv_call import Options
from recurra.torch.conv_layer import Layer, recorded


class _Convolution(base.Accelerated):
    """It reads its attributes at each call, and the same ones as torch.nn does."""

    weight: Any
    kernel_size: Any
    _reversed_padding_repeated_twice: Any
    _tile = "auto"

    def __init__(self, *arguments: Any, tile: int | str = "auto", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if tile != "auto":
            self._tile = str(tile)
            Options(self.stride, 0, self.dilation, 1, tile=self._tile).describe(self.weight.shape, "float32")

    @staticmethod
    def gains(module: Any) -> bool:
        return bool(module.in_channels and module.out_channels)

    def _weights(self) -> tuple[Any, Any]:
        own = self._parameters  # a hook or a parametrisation takes the name out, and computes the tensor
        return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (self.weight, self.bias)

    def _convolve(self, x: Any, weight: Any, bias: Any, options: tuple[Any, ...]) -> Tensor:
        try:
            if torch.compiler.is_compiling():
                return recorded(len(self.kernel_size), x, weight, bias, Options(*options))
            return (self._kept or self._new_layer()).convolve(x, weight, bias, options)
        except (TypeError, ValueError) as error:
            self.fall_back(error)
        return Options(*options).on_pytorch(x, weight, bias, len(self.kernel_size))

    def _new_layer(self) -> Layer:
        frozen = self._frozen
        vars(self)["_kept"] = Layer(len(self.kernel_size), bool(frozen), bool(frozen and frozen.allow_tf32))
        return self._kept


class _Plain(_Convolution):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return self.as_fx_node(input)
        weight, bias = self._weights()
        return self._conv_forward(input, weight, bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        mode: Any = self.padding_mode
        padding = self.padding if mode == "zeros" else tuple(self._reversed_padding_repeated_twice)
        options = self.stride, padding, self.dilation, self.groups, None, mode, self._tile
        return self._convolve(input, weight, bias, options)


class _Transposed(_Convolution):
    output_padding: Any
    _output_padding: Any

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if isinstance(input, Proxy):
            return self.as_fx_node(input, output_size)
        if self.padding_mode != "zeros" or not isinstance(self.padding, tuple):
            return super().forward(input, output_size)  # which raises its error
        extra = self.output_padding
        if output_size is not None:
            geometry = self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation
            extra = tuple(
                [operator.index(each) for each in self._output_padding(input, output_size, *geometry)]
            )
        options = self.stride, self.padding, self.dilation, self.groups, extra, "zeros", self._tile
        return self._convolve(input, *self._weights(), options)


class Conv1d(_Plain, nn.Conv1d):
    """`torch.nn.Conv1d`, with its arguments, shapes and errors, and the keyword `tile` of `recurra.Conv2d`.

    >>> Conv1d(16, 32, 7, padding=3)(torch.ones(2, 16, 100)).shape
    torch.Size([2, 32, 100])
    """

    stands_for = nn.Conv1d


class Conv2d(_Plain, nn.Conv2d):
    """`torch.nn.Conv2d`, as `Conv1d` is `torch.nn.Conv1d`.

    >>> Conv2d(16, 32, 3, padding=1)(torch.ones(2, 16, 9, 9)).shape
    torch.Size([2, 32, 9, 9])
    """

    stands_for = nn.Conv2d


class Conv3d(_Plain, nn.Conv3d):
    """`torch.nn.Conv3d`, as `Conv1d` is `torch.nn.Conv1d`.

    >>> Conv3d(4, 8, 3)(torch.ones(1, 4, 5, 6, 7)).shape
    torch.Size([1, 8, 3, 4, 5])
    """

    stands_for = nn.Conv3d


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with its arguments, shapes and errors.

    >>> ConvTranspose1d(16, 8, 8, stride=4, padding=2)(torch.ones(2, 16, 25)).shape
    torch.Size([2, 8, 100])
    """

    stands_for = nn.ConvTranspose1d


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with its arguments, shapes and errors.

    >>> ConvTranspose2d(16, 8, 2, stride=2)(torch.ones(2, 16, 5, 6)).shape
    torch.Size([2, 8, 10, 12])
    """

    stands_for = nn.ConvTranspose2d


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with its arguments, shapes and errors.

    >>> ConvTranspose3d(8, 4, 2, stride=2)(torch.ones(1, 8, 2, 3, 4)).shape
    torch.Size([1, 4, 4, 6, 8])
    """

    stands_for = nn.ConvTranspose3d
