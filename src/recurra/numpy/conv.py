"""Convolutions of sequences and volumes, and transposed ones, on NumPy arrays."""

from typing import Any

from recurra.numpy.conv_base import Convolution
from recurra.numpy.conv_stream import ConvStream


class _Plain(Convolution):
    def __init__(
        self, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, layout: str | None = None, **options: Any,
    ) -> None:  # fmt: skip
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        super().__init__(weight, bias, layout=layout or self.LAYOUTS[0], **geometry, **options)


class _Transposed(Convolution):
    IS_TRANSPOSED = True

    def __init__(
        self, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
        groups: int = 1, dilation: Any = 1, layout: str | None = None, **options: Any,
    ) -> None:  # fmt: skip
        options |= {
            "stride": stride,
            "padding": padding,
            "output_padding": output_padding,
            "dilation": dilation,
        }
        super().__init__(weight, bias, layout=layout or self.LAYOUTS[0], groups=groups, **options)


class _Sequences(Convolution):
    LAYOUTS = ("ncl", "nlc")

    def stream(self, batch: int = 1) -> ConvStream:
        """A `ConvStream`, which takes x chunk by chunk. A layer that is not causal raises a ValueError."""
        return ConvStream(self.descriptor, self._last, batch, self._run)


class Conv1d(_Plain, _Sequences):
    """A convolution of sequences: [batch, channels, length] for "ncl", or with "nlc" channels last.

    It holds its own copy of the weights, and never changes.

    >>> import numpy as np
    >>> conv = Conv1d(np.ones((8, 3, 11), np.float32), padding="same", dilation=3)
    >>> conv(np.ones((2, 3, 100))).shape
    (2, 8, 100)

    Args:
        weight: [outputs, inputs / groups, taps], for either layout.
        bias: one for each output channel, or None.
        stride, dilation: a number, or one for each side.
        padding: a number, a (before, after) pair, "same" or "valid".
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        activation: None, "relu", "leaky_relu" or "prelu"; it comes after the bias and any residual.
        slope: below zero: one number, 0.01 by default, or for "prelu" one for each output channel.
        tile: "auto", "direct", or the side of Winograd's output tile: 2 or 4 for 3 taps, and 2 for 5.
        dtype: of weights, x and y. By default float64 if the weights are, and otherwise float32.
        math_dtype: of the sums, which are float32 for "float16" and "bfloat16".
        allow_tf32: lets inference use faster arithmetic, whose error stays under 1e-3 by norm.

    A bad argument raises a ValueError or a TypeError that names it.
    """


class Conv3d(_Plain):
    """A convolution of volumes: [batch, channels, depth, height, width], or with "ndhwc" channels last.

    >>> import numpy as np
    >>> Conv3d(np.ones((8, 2, 3, 3, 3), np.float32), padding=1)(np.ones((1, 2, 4, 5, 6))).shape
    (1, 8, 4, 5, 6)

    `weight` is [outputs, inputs / groups, depth, height, width]. Arguments and errors are those of `Conv1d`.
    """

    LAYOUTS = ("ncdhw", "ndhwc")


class ConvTranspose1d(_Transposed, _Sequences):
    """A transposed convolution of sequences, which a stride makes longer.

    >>> import numpy as np
    >>> ConvTranspose1d(np.ones((3, 8, 8), np.float32), stride=4, padding=2)(np.ones((2, 3, 10))).shape
    (2, 8, 40)

    `weight` is [inputs, outputs / groups, taps]. `padding` crops the output, and `output_padding` gives
    some of its end back, as in PyTorch. Other arguments and errors are those of `Conv1d`.
    """


class ConvTranspose2d(_Transposed):
    """A transposed convolution of images, in the layout "nchw" or "nhwc".

    >>> import numpy as np
    >>> ConvTranspose2d(np.ones((3, 8, 2, 2), np.float32), stride=2)(np.ones((3, 5, 6))).shape
    (8, 10, 12)

    `weight` is [inputs, outputs / groups, height, width]. The rest is as for `ConvTranspose1d`.
    """

    LAYOUTS = ("nchw", "nhwc")


class ConvTranspose3d(_Transposed):
    """A transposed convolution of volumes, in the layout "ncdhw" or "ndhwc".

    >>> import numpy as np
    >>> ConvTranspose3d(np.ones((3, 8, 2, 2, 2), np.float32), stride=2)(np.ones((3, 4, 5, 6))).shape
    (8, 8, 10, 12)

    `weight` is [inputs, outputs / groups, *sides]. The rest is as for `ConvTranspose1d`.
    """

    LAYOUTS = ("ncdhw", "ndhwc")
