"""A convolution with its weights, called on NumPy arrays."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.conv import ConvDescriptor
from recurra.descriptors.winograd import WinogradDescriptor
from recurra.numpy.conv_int8 import Int8Weights
from recurra.operators import arrays
from recurra.operators.conv import convolution
from recurra.operators.conv.conv_gradient import weight_gradient
from recurra.operators.conv.conv_shortcut import Shortcut, Shortcuts
from recurra.operators.conv.convolution import Epilogue
from recurra.operators.conv.images import aligned_empty
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, address

_AXES = (0, 2, 3)  # all but the channels
_BYTES = np.dtype(np.uint8)
_DERIVED = ("_snapshot", "_shortcuts")


class Conv2d:
    """A convolution with stride 1. It holds its own copy of the weights, and never changes.

    >>> conv = Conv2d(np.ones((8, 3, 3, 3), np.float32), padding=1, activation="relu")
    >>> conv(np.ones((2, 3, 20, 30))).shape
    (2, 8, 20, 30)

    Args:
        weight: [outputs, inputs / groups, height, width], for either layout.
        padding: a number, (rows, columns), ((top, bottom), (left, right)), "same" or "valid".
        layout: "nchw" or "nhwc", of inputs and outputs.
        activation: None, "relu", "leaky_relu" or "prelu"; it comes after the bias and any residual.
        slope: below zero: one number, 0.01 by default, or for "prelu" one for each output channel.
        tile: "auto", "direct", or the side of Winograd's output tile: 2, or for a 3x3 kernel 4.
        dtype: of weights and images. By default float64 if the weights are, and otherwise float32.
        math_dtype: of the sums, which are float32 for "float16" and "bfloat16".
        allow_tf32: lets inference use faster arithmetic, whose error stays under 1e-3 by norm.
    """

    _is_quantised = False

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        padding: Any = 0,
        layout: str = "nchw",
        *,
        groups: int = 1,
        activation: str | None = None,
        slope: Any = None,
        tile: int | str = "auto",
        dtype: Any = None,
        math_dtype: Any = None,
        allow_tf32: bool = False,
        stride: Any = 1,
        dilation: Any = 1,
    ) -> None:
        for name, value in (("stride", stride), ("dilation", dilation)):
            if np.shape(value) not in ((), (2,)) or np.any(np.asarray(value) != 1):
                raise ValueError(f"{name} is {value!r}; expected 1, the only one supported")
        weight = arrays.floats("weight", weight)
        if weight.ndim != 4:
            raise ValueError(f"weight has shape {weight.shape}; expected (outputs, inputs, height, width)")
        if len(weight) % (groups := checks.integer("groups", groups, 1, checks.MAX_WIDTH)):
            raise ValueError(f"groups is {groups}; expected a divisor of the {len(weight)} output channels")
        dtype = dtype or arrays.working_type(weight)
        outputs, inputs, height, width = weight.shape
        self.descriptor = ConvDescriptor(
            inputs, outputs // groups, (height, width), padding, groups, dtype, tile, math_dtype, allow_tf32
        )
        self._dtype = np.dtype(self.descriptor.dtype)
        self._last = checks.choice("layout", layout, ("nchw", "nhwc")) == "nhwc"
        self._weight = arrays.read_only_copy(weight, self._dtype)
        self._activation = activation and checks.choice(
            "activation", activation, ("relu", "leaky_relu", "prelu")
        )
        if bias is not None:
            bias = arrays.read_only_copy(
                arrays.check_shape("bias", arrays.floats("bias", bias), (outputs,)), self._dtype
            )
        self._epilogue = Epilogue(bias, None, self._slopes(slope), activation == "relu")

    def _slopes(self, slope: Any) -> Array | None:
        if (slope is not None) != (self._activation == "prelu") and self._activation != "leaky_relu":
            raise ValueError(
                f"slope is {slope!r}; expected one for prelu, and none but for that and leaky_relu"
            )
        if self._activation in (None, "relu"):
            return None
        given, outputs = arrays.floats("slope", 0.01 if slope is None else slope), len(self._weight)
        self._slope_shape = given.shape
        if given.size != 1:
            given = arrays.check_shape("slope", given.squeeze(), (outputs,))
        return arrays.read_only_copy(np.broadcast_to(given.ravel(), outputs), self._dtype)

    @property
    def weight(self) -> Array:
        return self._weight

    @property
    def bias(self) -> Array | None:
        return self._epilogue.bias

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    @functools.cached_property
    def _snapshot(self) -> convolution.Snapshot:
        if not self._is_quantised:
            return convolution.Snapshot(self.descriptor, self._weight, get_num_threads())
        weights = self._int8
        return convolution.Snapshot(
            self.descriptor, weights.spatial(), get_num_threads(), weights.for_kernels()
        )

    @functools.cached_property
    def _shortcuts(self) -> Shortcuts[Shortcut]:
        return Shortcuts()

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
            result.descriptor = dataclasses.replace(self.descriptor, dtype="float32", math_dtype=None)
            result._dtype = np.dtype(np.float32)
        result._is_quantised, result._weight = True, arrays.read_only_copy(weights.spatial(), result._dtype)
        return result

    def _images_in(
        self, name: str, value: Any, channels: int, like: tuple[int, ...] | None = None, dtype: Any = None
    ) -> Array:
        """As [batch, channels, height, width]."""
        given = arrays.floats(name, value, dtype or self._dtype)
        if given.ndim not in (3, 4) or given.shape[-1 if self._last else -3] != channels:
            axes = f"height, width, {channels}" if self._last else f"{channels}, height, width"
            raise ValueError(f"{name} has shape {given.shape}; expected (batch, {axes}) or ({axes})")
        images = given if given.ndim == 4 else given[None]
        images = images.transpose(0, 3, 1, 2) if self._last else images
        if like and images.shape != like:
            expected = (like[0], *like[2:], like[1]) if self._last else like
            raise ValueError(f"{name} has shape {given.shape}; expected the output's, {expected}")
        return images

    def _images_out(self, images: Array, is_batch: bool) -> Array:
        images = images.transpose(0, 2, 3, 1) if self._last else images
        return images if is_batch else images[0]

    def _checked(self, x: Any, residual: Any, dtype: Any = None) -> tuple[Array, Array | None]:
        d, outputs = self.descriptor, len(self._weight)
        x = self._images_in("x", x, d.inputs * d.groups, dtype=dtype)
        if residual is not None:
            residual = self._images_in(
                "residual", residual, outputs, (len(x), outputs, *d.output_size(*x.shape[2:]))
            )
        return x, residual

    def _checked_scale(self, x: Any, scale: Any) -> float:
        if not self._is_quantised:
            raise ValueError(f"scale is {scale!r}; expected None, as the layer is not from quantize()")
        if not arrays.is_plain(x, _BYTES) and (dtype := checks.as_array("x", x).dtype) != _BYTES:
            raise TypeError(f"x has type {dtype}; expected uint8, as a scale is given")
        given = [scale] if type(scale) is float else checks.real_array("scale", scale).ravel().tolist()
        if len(given) != 1 or not 1e-37 < given[0] < 1e36:
            raise ValueError(f"scale is {scale!r}; expected one positive number that float32 can hold")
        return float(given[0])

    def __call__(self, x: Any, residual: Any = None, *, scale: Any = None) -> Array:
        """activation(convolution of x + bias + residual), for a batch of images or for one.

        A quantised layer also takes uint8 images, which stand for `x * scale`.
        """
        threads, dtype, key = get_num_threads(), self._dtype, None
        x_type, factor = (dtype, 0.0) if scale is None else (_BYTES, self._checked_scale(x, scale))
        if arrays.is_plain(x, x_type) and (residual is None or arrays.is_plain(residual, dtype)):
            key = x.shape, residual is None or residual.shape, threads, scale is None
            if shortcut := self._shortcuts.get(key):
                y = aligned_empty(shortcut.output_shape, dtype)
                shortcut.run(
                    address(x), address(y), 0 if residual is None else address(residual), 0, 0, factor
                )
                return y if x.ndim == 4 else y[0]
        images, added = self._checked(x, residual, x_type)
        others = self._snapshot, self._epilogue._replace(residual=added), self._last, threads
        y = convolution.forward(self.descriptor, images, *others, scale=factor)
        if key and y.size:
            self._shortcuts.keep(key, Shortcut(self.descriptor, images.shape, *others, factor > 0))
        return self._images_out(y, np.ndim(x) == 4)

    def prepare(self) -> Self:
        """Compile every kernel that a call on contiguous images can need, so that none has to."""
        convolution.prepare(
            self.descriptor,
            self._last,
            self._epilogue.slopes is not None,
            self._snapshot.integers(self.descriptor),
        )
        return self

    def vjp(
        self, x: Any, residual: Any = None
    ) -> tuple[Array, Callable[[Any], tuple[Array, dict[str, Array]]]]:
        """The output, and `backward(dy) -> dx, gradients`.

        `gradients` has "weight" and, where they exist, "bias", "residual" and a PReLU's "slope".
        """
        if self._is_quantised:
            raise ValueError(
                "the layer is quantised, for inference only; expected the layer that it came from"
            )
        d, last, is_batch = self.descriptor, self._last, np.ndim(x) == 4
        images, added = self._checked(x, residual)
        images = images.copy("K")  # the caller may reuse its array before asking for gradients
        sums = convolution.forward(
            d, images, self._weight, Epilogue(self.bias, added), last, get_num_threads()
        )
        zero = np.zeros((), self._dtype)
        slopes = zero if self._epilogue.slopes is None else self._epilogue.slopes[:, None, None]

        def activated(values: Array) -> Array:
            return np.where(sums <= zero, zero if self._activation == "relu" else values * slopes, values)

        def total(values: Array) -> Array:
            return values.sum(_AXES, np.float64).astype(self._dtype)

        def backward(dy: Any) -> tuple[Array, dict[str, Array]]:
            dy = self._images_in("dy", dy, sums.shape[1], sums.shape)
            dsums = activated(dy) if self._activation else dy
            gradients = {"weight": weight_gradient(d, images, dsums, False, get_num_threads())}
            if self.bias is not None:
                gradients["bias"] = total(dsums)
            if added is not None:
                gradients["residual"] = self._images_out(dsums.copy("K"), is_batch)
            if self._activation == "prelu":
                each = total(np.multiply(np.minimum(sums, zero), dy, dtype=d.sum_type))
                gradients["slope"] = (
                    each if np.prod(self._slope_shape) > 1 else each.sum(dtype=np.float64).astype(self._dtype)
                ).reshape(self._slope_shape)
            dx = convolution.input_gradient(d, self._weight, dsums, last, get_num_threads())
            return self._images_out(dx, is_batch), gradients

        return self._images_out(activated(sums) if self._activation else sums, is_batch), backward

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
