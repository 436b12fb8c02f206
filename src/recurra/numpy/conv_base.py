"""What every convolution that is called on NumPy arrays does."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from recurra.cells import ops
from recurra.cpu.fused import NOTHING, VALUE, Fused, operand
from recurra.descriptors import checks
from recurra.descriptors.conv import SIDE_NAMES, ConvDescriptor
from recurra.formats import storage
from recurra.numpy.conv_backward import Backward
from recurra.operators import arrays
from recurra.operators.conv.forward import compile_all, convolve
from recurra.operators.conv.images import aligned_empty
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.call import PreparedCall, Signatures
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, address
from recurra.runtime.recording import Recording
from recurra.runtime.tuning import prepare

_BYTES = np.dtype(np.uint8)
_DERIVED = ("_packed", "_prepared", "_dtype")


class _Prepared(NamedTuple):
    call: PreparedCall
    y_shape: tuple[int, ...]


class Convolution:
    """It holds its own copy of the weights, and never changes. `Conv1d` describes the arguments."""

    LAYOUTS: ClassVar[tuple[str, str]]  # with the channels first, and last
    IS_TRANSPOSED: ClassVar[bool] = False
    _is_quantised = False

    def __init__(
        self, weight: Any, bias: Any, *, layout: str, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, output_padding: Any = 0, padding_mode: str = "zeros", activation: str | None = None,
        slope: Any = None, tile: int | str = "auto", dtype: Any = None, math_dtype: Any = None,
        allow_tf32: bool = False,
    ) -> None:  # fmt: skip
        weight, self._rank = arrays.floats("weight", weight), len(self.LAYOUTS[0]) - 2
        if weight.ndim != self._rank + 2:
            channels = "inputs, outputs" if self.IS_TRANSPOSED else "outputs, inputs"
            raise ValueError(
                f"weight has shape {weight.shape}; expected ({channels}, {SIDE_NAMES[self._rank]})"
            )
        self.descriptor = d = ConvDescriptor.of(
            weight.shape, dtype or arrays.working_type(weight), stride, padding, dilation, groups,
            self.IS_TRANSPOSED, output_padding, padding_mode, tile, allow_tf32,
        )  # fmt: skip
        checks.math_type(math_dtype, d.dtype)
        self._last = checks.choice("layout", layout, self.LAYOUTS) == self.LAYOUTS[1]
        self._weight, self._bias = arrays.read_only_copy(weight, self._dtype), None
        if bias is not None:
            bias = arrays.check_shape("bias", arrays.floats("bias", bias), (d.groups * d.outputs,))
            self._bias = arrays.read_only_copy(bias, self._dtype)
        self._activation = activation and checks.choice(
            "activation", activation, ("relu", "leaky_relu", "prelu")
        )
        self._slope = self._checked_slope(slope)

    def _checked_slope(self, slope: Any) -> Array | None:
        if (slope is not None) != (self._activation == "prelu") and self._activation != "leaky_relu":
            raise ValueError(
                f"slope is {slope!r}; expected one for prelu, and none but for that and leaky_relu"
            )
        if self._activation in (None, "relu"):
            return None
        given = arrays.floats("slope", 0.01 if slope is None else slope)
        if given.size != 1:
            arrays.check_shape("slope", given.squeeze(), (self.descriptor.groups * self.descriptor.outputs,))
        return arrays.read_only_copy(given, self._dtype)

    @property
    def weight(self) -> Array:
        return self._weight

    @property
    def bias(self) -> Array | None:
        return self._bias

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    @functools.cached_property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(self.descriptor.dtype)

    def _pack(self) -> PackedWeights:
        return PackedWeights(self.descriptor, self._weight)

    @functools.cached_property
    def _packed(self) -> PackedWeights:
        return self._pack()

    @functools.cached_property
    def _prepared(self) -> Signatures[_Prepared]:
        return Signatures()

    def _layout(self, name: str, shape: tuple[int, ...], dtype: str, channels: int) -> Layout:
        """Of a contiguous array as the caller has it, with or without a batch."""
        if len(shape) - self._rank not in (1, 2) or shape[-1 if self._last else -1 - self._rank] != channels:
            axes = ", ".join([str(channels), SIDE_NAMES[self._rank]][:: -1 if self._last else 1])
            raise ValueError(f"{name} has shape {shape}; expected (batch, {axes}) or ({axes})")
        batch, *rest = shape if len(shape) == self._rank + 2 else (1, *shape)
        if self._last:
            return Layout.channels_last((batch, channels, *rest[:-1]), dtype)
        return Layout.dense((batch, *rest), dtype)

    def _as_given(self, shape: tuple[int, ...], is_batch: bool) -> tuple[int, ...]:
        return ((shape[0], *shape[2:], shape[1]) if self._last else shape)[not is_batch :]

    def _operands(
        self, recording: Recording, d: ConvDescriptor, x_shape: tuple[int, ...], takes_bytes: bool,
        residual_shape: tuple[int, ...] | None, activates: bool = True,
    ) -> tuple[Buffer, Buffer, Fused, Fused]:  # fmt: skip
        """x, y, and the work before and after. It declares the slots: x, y, the residual and the scale."""
        x = recording.input(
            "x", self._layout("x", x_shape, "uint8" if takes_bytes else d.dtype, d.groups * d.inputs)
        )
        y_shape = self._as_given(d.output_shape(x.layout.shape), len(x_shape) == self._rank + 2)
        y = recording.output("y", self._layout("y", y_shape, d.dtype, d.groups * d.outputs))
        residual, ones = recording.input("residual", y.layout), (1,) * self._rank
        scale = recording.input("scale", Layout.dense((1, 1, *ones), "float32"))
        value, operands = VALUE, []

        def also(buffer: Buffer) -> Any:
            operands.append(buffer)
            return operand(len(operands) - 1)

        def for_each_channel(values: Array) -> Any:
            values = np.ascontiguousarray(values, d.sum_type)
            return also(Buffer(recording.constant(values), Layout.dense((1, values.size, *ones), d.sum_type)))

        if self._bias is not None:
            value += for_each_channel(self._bias)
        if residual_shape is not None:
            if self._layout("residual", residual_shape, d.dtype, y.layout.shape[1]) != y.layout:
                raise ValueError(f"residual has shape {residual_shape}; expected the output's, {y_shape}")
            value += also(residual)
        if activates and self._activation:
            value = ops.where(
                value < 0, 0 if self._slope is None else value * for_each_channel(self._slope), value
            )
        before = Fused((VALUE * operand(0)).node, (scale,)) if takes_bytes else NOTHING
        return x, y, before, Fused(value.node, tuple(operands))

    def _prepare(
        self, d: ConvDescriptor, x_shape: tuple[int, ...], residual_shape: tuple[int, ...] | None,
        takes_bytes: bool, trains: bool, threads: int,
    ) -> _Prepared:  # fmt: skip
        weight, packed, y_shapes = self._weight, None if trains else self._packed, []

        def record(recording: Recording) -> None:
            x, y, before, after = self._operands(
                recording, d, x_shape, takes_bytes, residual_shape, not trains
            )
            live = Buffer(recording.constant(weight), Layout.dense(d.weight_shape, d.dtype))
            convolve(recording, d, x, y, packed or live, before, after)
            y_shapes.append(self._as_given(y.layout.shape, len(x_shape) == self._rank + 2))

        return _Prepared(prepare(record, threads), y_shapes[0])

    def _run(
        self,
        d: ConvDescriptor | None,
        x: Any,
        residual: Any,
        scale: Array | None = None,
        trains: bool = False,
    ) -> Array:
        """`d` may stand in for the descriptor. Training has float products, and no activation."""
        dtype, threads = self._dtype, get_num_threads()
        if not arrays.is_plain(x, x_type := dtype if scale is None else _BYTES):
            x = np.ascontiguousarray(arrays.floats("x", x, x_type))
        if residual is not None and not arrays.is_plain(residual, dtype):
            residual = np.ascontiguousarray(arrays.floats("residual", residual, dtype))
        residual_shape = None if residual is None else residual.shape
        signature = d, x.shape, residual_shape, scale is not None, trains, threads
        if (prepared := self._prepared.get(signature)) is None:
            prepared = self._prepared.keep(signature, self._prepare(d or self.descriptor, *signature[1:]))
        y = aligned_empty(prepared.y_shape, dtype)
        prepared.call.run(
            address(x),
            address(y),
            0 if residual is None else address(residual),
            0 if scale is None else address(scale),
        )
        return y

    def _checked_scale(self, x: Any, scale: Any) -> Array:
        if not self._is_quantised:
            raise ValueError(f"scale is {scale!r}; expected None, as the layer is not from quantize()")
        if not arrays.is_plain(x, _BYTES) and (dtype := checks.as_array("x", x).dtype) != _BYTES:
            raise TypeError(f"x has type {dtype}; expected uint8, as a scale is given")
        given = [scale] if type(scale) is float else checks.real_array("scale", scale).ravel().tolist()
        if len(given) != 1 or not 1e-37 < given[0] < 1e36:
            raise ValueError(f"scale is {scale!r}; expected one positive number that float32 can hold")
        return np.array(given, np.float32)

    def __call__(self, x: Any, residual: Any = None, *, scale: Any = None) -> Array:
        """activation(convolution of x + bias + residual), for a batch or for one item without that axis.

        A quantised layer also takes uint8, which stands for `x * scale`. A wrong shape is a ValueError.
        """
        return self._run(None, x, residual, None if scale is None else self._checked_scale(x, scale))

    def prepare(self) -> Self:
        """Compile every kernel that a call can need, so that none has to. Returns the layer."""
        d = self.descriptor
        smallest = d.smallest_sides()
        for batch, *sides in itertools.product(
            (1, 2), *((n, n + a.stride) for n, a in zip(smallest, d.axes, strict=True))
        ):
            shape = batch, d.groups * d.inputs, *sides
            x_shape, y_shape = self._as_given(shape, True), self._as_given(d.output_shape(shape), True)
            for takes_bytes, residual_shape in itertools.product(
                {False, self._is_quantised}, (None, y_shape)
            ):
                x, y, *fused = self._operands(Recording(1), d, x_shape, takes_bytes, residual_shape)
                compile_all(d, x, y, self._packed, *fused)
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
        x = arrays.floats(
            "x", x, self._dtype
        ).copy()  # the caller may reuse its array before asking for gradients
        sums = self._run(None, x, residual, trains=True)
        backward = Backward(
            self.descriptor, self._weight, self._last, x, sums, self._activation, self._slope,
            has_bias=self._bias is not None, has_residual=residual is not None,
        )  # fmt: skip
        return backward.activated(sums), backward

    def _stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        d = self.descriptor
        fields = {
            name: getattr(d, name) for name in ("groups", "padding_mode", "tile", "dtype", "allow_tf32")
        }
        fields |= {name: [getattr(axis, name) for axis in d.axes] for name in ("stride", "dilation")}
        fields["padding"] = [(axis.before, max(axis.after, 0)) for axis in d.axes]
        fields["output_padding"] = [max(-axis.after, 0) for axis in d.axes]
        tensors = {"weight": self._weight, "bias": self._bias, "slope": self._slope}
        fields |= {"layout": self.LAYOUTS[self._last], "activation": self._activation}
        return fields, {name: array for name, array in tensors.items() if array is not None}

    @classmethod
    def from_stored(cls, fields: dict[str, Any], tensors: dict[str, Array]) -> Self:
        """The layer from what `save` wrote. `recurra.load` calls this."""
        layer = cls.__new__(cls)
        arguments: dict[str, Any] = {"bias": None, **tensors}
        Convolution.__init__(layer, **arguments, **fields)
        return layer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `recurra.load` reads. It replaces `path` whole or not at all."""
        storage.write(path, self.kind(), *self._stored())

    @classmethod
    def kind(cls) -> str:
        """Its name in a saved file."""
        return f"conv{'_transpose' * cls.IS_TRANSPOSED}{len(cls.LAYOUTS[0]) - 2}d"
