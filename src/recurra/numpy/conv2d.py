"""The convolution of images, which also has an int8 form and MKL-DNN's packed formats."""

import copy
import dataclasses
import functools
from typing import Any, Self

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.winograd import WinogradDescriptor
from recurra.numpy.conv_base import Convolution
from recurra.numpy.conv_int8 import Int8Weights
from recurra.operators import arrays
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime.memory import Array


class Conv2d(Convolution):
    """A convolution of images: [batch, channels, height, width] for "nchw", or with "nhwc" channels last.

    >>> conv = Conv2d(np.ones((8, 3, 3, 3), np.float32), padding=1, activation="relu")
    >>> conv(np.ones((2, 3, 20, 30))).shape
    (2, 8, 20, 30)

    `weight` is [outputs, inputs / groups, height, width]. The other arguments are those of `Conv1d`.
    `padding` may be (rows, columns) or ((top, bottom), (left, right)). A bad one raises a ValueError or a
    TypeError that names it.
    """

    LAYOUTS = ("nchw", "nhwc")

    def __init__(
        self, weight: Any, bias: Any = None, padding: Any = 0, layout: str = "nchw", **options: Any
    ) -> None:
        super().__init__(weight, bias, padding=padding, layout=layout, **options)

    def _pack(self) -> PackedWeights:
        if not self._is_quantised:
            return super()._pack()
        return PackedWeights(self.descriptor, self._int8.spatial(), self._int8.for_kernels())

    @functools.cached_property
    def _int8(self) -> Int8Weights:
        return Int8Weights.of(self.descriptor, self._weight)

    @property
    def weight_scale(self) -> Array:
        """For each output channel, the `scale` of the weights' int8 form."""
        return self._int8.scale.copy()

    def quantize(self) -> Self:
        """A copy for inference, with int8 weights. It takes floats, or uint8 with a scale.

        >>> conv = Conv2d(np.ones((8, 3, 3, 3), np.float32)).quantize()
        >>> float(conv(np.full((3, 3, 3), 255, np.uint8), scale=1 / 255)[0, 0, 0].round())
        27.0
        """
        weights, result = self._int8, copy.copy(self)
        if self._dtype == np.float64:
            result.descriptor = dataclasses.replace(self.descriptor, dtype="float32")
        result._is_quantised, result._weight = True, arrays.read_only_copy(weights.spatial(), result._dtype)
        return result

    def _stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        fields, tensors = super()._stored()
        if self._is_quantised:
            tensors |= {"int8": self._int8.integers().copy(), "int8_scale": self._int8.scale}
            fields["adj_scale"] = self._int8.descriptor.adj_scale
        return fields, tensors

    @classmethod
    def from_stored(cls, fields: dict[str, Any], tensors: dict[str, Array]) -> Self:
        if "int8" not in tensors:
            return super().from_stored(fields, tensors)
        integers, scale, adj_scale = tensors.pop("int8"), tensors.pop("int8_scale"), fields.pop("adj_scale")
        layer = super().from_stored(fields, tensors)
        layer._int8 = layer._int8.holding(integers, scale, adj_scale)
        return layer.quantize()

    def to_packed(
        self, wino_format: str | WinogradDescriptor, scale: Any = None
    ) -> tuple[WinogradDescriptor, Array]:
        """The weights in one of MKL-DNN's Winograd formats, or as a descriptor of your own says.

        int8 holds them times `scale`, which by default is `weight_scale`.
        """
        if self.descriptor.groups != 1:
            raise ValueError(
                f"groups is {self.descriptor.groups}; expected 1, as the packed formats have none"
            )
        descriptor = wino_format
        if not isinstance(descriptor, WinogradDescriptor):
            descriptor = WinogradDescriptor.for_channels(
                descriptor, self.descriptor.inputs, self.descriptor.outputs
            )
        if descriptor.is_int8 and scale is None:
            return descriptor, self._int8.packed_as(descriptor)
        return descriptor, descriptor.pack(self._weight, scale)

    @classmethod
    def from_packed(
        cls,
        descriptor: WinogradDescriptor,
        buffer: Any,
        bias: Any = None,
        *arguments: Any,
        in_channels: int | None = None,
        out_channels: int | None = None,
        scale: Any = None,
        **options: Any,
    ) -> Self:
        """A convolution for packed weights; other arguments are the constructor's.

        Formats pad the channels with zeros. By default that padding, up to 15 channels, is taken off
        again; `in_channels` and `out_channels` give the true counts instead. The layer computes in floats;
        if the buffer holds int8, `quantize()` gives one that uses those same integers.
        """
        if not isinstance(descriptor, WinogradDescriptor):
            raise TypeError(f"descriptor has type {type(descriptor).__name__}; expected a WinogradDescriptor")
        weight = descriptor.unpack(buffer, scale)
        out_channels = np.size(bias) if out_channels is None and bias is not None else out_channels
        for axis, (name, count) in enumerate((("out_channels", out_channels), ("in_channels", in_channels))):
            stored = weight.shape[axis]
            used = 1 + int(np.flatnonzero(weight.any(tuple({0, 1, 2, 3} - {axis}))).max(initial=0))
            count = max(used, stored - 15) if count is None else checks.integer(name, count, used, stored)
            weight = weight.take(range(count), axis)
        layer = cls(weight, bias, *arguments, **options)
        if descriptor.is_int8:
            scales = descriptor.scales(scale)[: len(weight)]
            layer._int8 = Int8Weights(
                descriptor,
                descriptor.pack_transformed(descriptor.transformed(buffer)),
                scales,
                weight.shape[1],
            )
        return layer
