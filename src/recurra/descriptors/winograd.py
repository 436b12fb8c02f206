"""MKL-DNN's layouts for convolution weights that are already in the Winograd domain."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.transforms import transforms

type _Array = np.ndarray[Any, Any]

# A layout is an order of these axes: t, the position in the tile; O, o and p, an output channel's outer
# block, block and place in it; and I, i and j, the same for an input channel. Then its alpha.
_AXES = "tOopIij"
_FORMATS = {
    "aaOIoi": ("tOoIipj", 4),
    "aaOio": ("tOoIijp", 4),
    "aaOBiOo": ("tOIijop", 4),
    "OBaaIBOIio": ("OtIoijp", 6),
}
INT8_FORMAT = "aaOIoi"
_UNSHIFTED = 5  # the one position whose inputs are never negative, and so need no compensation


@dataclass(frozen=True)
class WinogradDescriptor:
    """The fields of `mkldnn_wino_desc_t`. "aaOIoi" holds int8, and the other formats float32.

    It never changes. A bad field raises a ValueError or a TypeError that names it.

    >>> descriptor = WinogradDescriptor("aaOio", r=3, alpha=4, ic=16, oc=32, ic_block=16, oc_block=16)
    >>> descriptor.unpack(descriptor.pack(np.ones((32, 16, 3, 3)))).shape
    (32, 16, 3, 3)

    Args:
        r: the kernel's side, 3.
        alpha: the transformed tile's side: 6 for "OBaaIBOIio", and otherwise 4.
        ic, oc: the channels, padded to whole blocks.
        ic_block, oc_block: channels in a block.
        ic2_block, oc2_block: blocks in an outer block.
        adj_scale: an extra factor on int8 weights; MKL-DNN's is 4/9.
    """

    wino_format: str
    r: int
    alpha: int
    ic: int
    oc: int
    ic_block: int
    oc_block: int
    ic2_block: int = 1
    oc2_block: int = 1
    adj_scale: float = 1.0

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        store("wino_format", checks.choice("wino_format", self.wino_format, _FORMATS))
        for field in ("r", "alpha", "ic", "oc", "ic_block", "oc_block", "ic2_block", "oc2_block"):
            store(field, checks.integer(field, getattr(self, field), 1, checks.MAX_WIDTH))
        for field, expected in (("r", 3), ("alpha", _FORMATS[self.wino_format][1])):
            if getattr(self, field) != expected:
                raise ValueError(
                    f"{field} is {getattr(self, field)}; expected {expected} for {self.wino_format}"
                )
        for side in ("ic", "oc"):
            whole = getattr(self, side)
            for field in (f"{side}_block", f"{side}2_block"):
                if whole % getattr(self, field):
                    raise ValueError(f"{field} is {getattr(self, field)}; expected a divisor of {whole}")
                whole //= getattr(self, field)
        store("adj_scale", checks.number("adj_scale", self.adj_scale))
        if self.adj_scale <= 0:
            raise ValueError(f"adj_scale is {self.adj_scale}; expected a positive number")

    @classmethod
    def for_channels(cls, wino_format: str, ic: int, oc: int) -> Self:
        """MKL-DNN's usual blocks for a format, with the channels rounded up to 16."""
        is_int8 = checks.choice("wino_format", wino_format, _FORMATS) == INT8_FORMAT
        ic, oc = ic + -ic % 16, oc + -oc % 16
        alpha, ic_block, adj_scale = _FORMATS[wino_format][1], 4 if is_int8 else 16, 4 / 9 if is_int8 else 1
        return cls(wino_format, 3, alpha, ic, oc, ic_block, 16, adj_scale=adj_scale)

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

    @property
    def is_int8(self) -> bool:
        return self.wino_format == INT8_FORMAT

    @property
    def size(self) -> int:
        """In bytes. int8 weights are followed by their int32 compensation, [alpha ** 2, oc]."""
        return self.alpha**2 * self.oc * (self.ic + 4 if self.is_int8 else 4 * self.ic)

    @property
    def _g(self) -> _Array:
        return np.array(transforms(self.alpha - 2, 3).weights.matrix(), np.float64)

    def _blocks(self) -> tuple[list[int], list[int]]:
        """The sizes of the axes, and the order in which the format has them."""
        outputs = [self.oc // self.oc_block // self.oc2_block, self.oc2_block, self.oc_block]
        inputs = [self.ic // self.ic_block // self.ic2_block, self.ic2_block, self.ic_block]
        return [self.alpha**2, *outputs, *inputs], [
            _AXES.index(axis) for axis in _FORMATS[self.wino_format][0]
        ]

    def scales(self, scale: Any, outputs: int | None = None) -> _Array:
        """For each of the `oc` channels, from one number or one for each of the first `outputs`."""
        if not self.is_int8 and scale is not None:
            raise ValueError(f"scale is given; expected None for the float32 format {self.wino_format}")
        given = checks.real_array("scale", 1.0 if scale is None else scale)
        outputs = outputs or (min(given.size, self.oc) if given.size > 1 else self.oc)
        if given.shape not in ((), (1,), (outputs,)) or not (np.isfinite(given) & (given > 0)).all():
            raise ValueError(f"scale is {given}; expected one positive number, or {outputs}")
        scales = np.ones(self.oc)
        scales[:outputs] = given
        return scales

    def _factors(self, scale: Any, outputs: int | None = None) -> _Array:
        """What each output channel's transformed weights are multiplied by, as a column."""
        return self.scales(scale, outputs)[:, None] * (self.adj_scale if self.is_int8 else 1)

    def _moved(self, weight: Any) -> _Array:
        """In the Winograd domain, as [alpha ** 2, outputs, inputs]."""
        weight = checks.real_array("weight", weight)
        if weight.shape[2:] != (3, 3) or len(weight) > self.oc or weight.shape[1] > self.ic:
            raise ValueError(
                f"weight has shape {weight.shape}; expected at most ({self.oc}, {self.ic}, 3, 3)"
            )
        if self.is_int8 and not np.isfinite(weight).all():
            raise ValueError("weight is not finite; expected values that int8 can stand for")
        taps = weight.reshape(*weight.shape[:2], 9).astype(np.float64)
        return np.tensordot(np.kron(self._g, self._g), taps, (1, 2))

    def largest_scale(self, weight: Any) -> _Array:
        """For each output channel, the `scale` that takes its largest transformed weight to 127."""
        peaks = abs(self._moved(weight)).max((0, 2), initial=0)
        return 127 / self.adj_scale / np.where(peaks > 1e-300, peaks, 1)

    def pack(self, weight: Any, scale: Any = None) -> _Array:
        """`size` bytes for [outputs, inputs, 3, 3] weights. Channels up to `oc` and `ic` are filled with 0.

        For int8, `scale` multiplies the weights: one number, or one for each output channel.
        """
        moved = self._moved(weight)
        return self.pack_transformed(moved * self._factors(scale, moved.shape[1])[: moved.shape[1]])

    def pack_transformed(self, moved: _Array) -> _Array:
        """The inverse of `transformed`."""
        if moved.shape[1] > self.oc or moved.shape[2] > self.ic:
            raise ValueError(f"oc and ic are {self.oc, self.ic}; expected at least {moved.shape[1:]}")
        values = np.zeros((self.alpha**2, self.oc, self.ic), np.int8 if self.is_int8 else "<f4")
        values[:, : moved.shape[1], : moved.shape[2]] = (
            np.rint(moved).clip(-128, 127) if self.is_int8 else moved
        )
        sizes, order = self._blocks()
        parts = [values.reshape(sizes).transpose(order)]
        if self.is_int8:
            parts.append((-128 * values.sum(axis=2, dtype=np.int64)).astype("<i4"))
            parts[1][_UNSHIFTED] = 0
        return np.concatenate([part.ravel().view(np.uint8) for part in parts])

    def transformed(self, buffer: Any) -> _Array:
        """The values in a buffer, as [alpha ** 2, oc, ic]."""
        if not isinstance(buffer, bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(f"buffer has type {type(buffer).__name__}; expected bytes or an array")
        if isinstance(buffer, np.ndarray):
            if buffer.dtype.name not in ("uint8", "int8", "float32"):
                raise TypeError(f"buffer has type {buffer.dtype}; expected uint8, int8 or float32")
            buffer = buffer.astype(buffer.dtype.newbyteorder("<"), copy=False).tobytes()
        if len(data := bytes(buffer)) != self.size:
            raise ValueError(f"buffer has {len(data)} bytes; expected {self.size}")
        values = np.frombuffer(data, np.int8 if self.is_int8 else "<f4", self.alpha**2 * self.oc * self.ic)
        sizes, order = self._blocks()
        return (
            values.reshape([sizes[axis] for axis in order])
            .transpose(np.argsort(order).tolist())
            .reshape(-1, self.oc, self.ic)
        )

    def unpack(self, buffer: Any, scale: Any = None) -> _Array:
        """The float32 [oc, ic, 3, 3] weights that best explain a buffer, given the `scale` that packed it."""
        moved = self.transformed(buffer) / self._factors(scale)
        inverse = np.linalg.pinv(self._g)
        return (
            np.tensordot(moved, np.kron(inverse, inverse), (0, 1))
            .reshape(self.oc, self.ic, 3, 3)
            .astype(np.float32)
        )
