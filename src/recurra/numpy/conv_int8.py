"""A convolution's weights as int8, which are held as MKL-DNN packs them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv.winograd.integers import Quantised
from recurra.descriptors.conv import ConvDescriptor
from recurra.descriptors.winograd import INT8_FORMAT, WinogradDescriptor
from recurra.operators import arrays
from recurra.runtime.memory import Array


class Int8Weights(NamedTuple):
    descriptor: WinogradDescriptor
    buffer: Array
    scale: Array  # for each output channel, without the padding
    inputs: int

    @staticmethod
    def of(d: ConvDescriptor, weight: Array) -> "Int8Weights":
        if d.kernel != (3, 3):
            raise ValueError(f"the kernel is {d.kernel}; expected (3, 3), the only one that has an int8 form")
        descriptor = WinogradDescriptor.for_channels(INT8_FORMAT, d.inputs, len(weight))
        scale = descriptor.largest_scale(weight)
        return Int8Weights(descriptor, descriptor.pack(weight, scale), scale, d.inputs)

    def integers(self) -> Array:
        return self.descriptor.transformed(self.buffer)[:, : len(self.scale), : self.inputs]

    def holding(self, integers: Array, scale: Array, adj_scale: float) -> "Int8Weights":
        """Weights of this shape, with these `integers`."""
        descriptor = dataclasses.replace(self.descriptor, adj_scale=adj_scale)
        integers = arrays.check_shape("int8", integers.astype(np.int8, casting="safe"), self.integers().shape)
        scale = descriptor.scales(arrays.check_shape("int8_scale", scale, self.scale.shape))[: len(scale)]
        return Int8Weights(descriptor, descriptor.pack_transformed(integers), scale, self.inputs)

    def spatial(self) -> Array:
        return self.descriptor.unpack(self.buffer, self.scale)[: len(self.scale), : self.inputs]

    def for_kernels(self) -> Quantised:
        return Quantised(self.integers(), np.reciprocal(self.scale * self.descriptor.adj_scale))

    def packed_as(self, descriptor: WinogradDescriptor) -> Array:
        if not math.isclose(descriptor.adj_scale, own := self.descriptor.adj_scale, rel_tol=1e-6):
            raise ValueError(f"adj_scale is {descriptor.adj_scale}; expected {own}, or a scale to go with it")
        return descriptor.pack_transformed(self.integers())
