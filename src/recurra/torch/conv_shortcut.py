"""Small convolutions of a kind that has been seen before go straight to their job."""

from collections.abc import Hashable

import torch
from torch import Tensor

from recurra.operators.oldconv import convolution
from recurra.operators.oldconv.conv_shortcut import Shortcut, Shortcuts
from recurra.operators.oldconv.convolution import Epilogue, Snapshot
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.images import is_dense
from recurra.runtime.memory import Array, address
from recurra.torch.base import threads, to_array, to_tensor

_SMALL = 1 << 20  # bytes of outputs; larger ones come quicker from NumPy's allocator than from PyTorch's


class TensorShortcut(Shortcut):
    like: tuple[torch.Size, tuple[int, ...]]  # the outputs' sizes and strides

    def __call__(self, x: Tensor, weights: int = 0, bias: int = 0) -> Tensor:
        y = x.new_empty_strided(*self.like)
        self.run(x.data_ptr(), y.data_ptr(), 0, weights, bias)
        return y


def kind(tensor: Tensor) -> Hashable:
    """All that the checks and the job depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg(), not tensor.data_ptr()


def is_view(array: Array, tensor: Tensor) -> bool:
    return address(array) == tensor.data_ptr()


def convolve_and_keep(
    shortcuts: Shortcuts[TensorShortcut],
    key: Hashable,
    d: ConvDescriptor,
    x: Tensor,
    weights: Snapshot | Array,
    epilogue: Epilogue,
    channels_last: bool,
    backward: bool = False,
) -> Tensor:
    """The general way. If `key` is given and the tensors needed no copy, it leaves a shortcut there."""
    images = to_array(x)
    y = to_tensor(convolution.forward(d, images, weights, epilogue, channels_last, threads(), backward))
    if key and 0 < y.nbytes < _SMALL and is_view(images, x) and is_dense(images, channels_last):
        source = weights if isinstance(weights, Snapshot) else convolution.order_of(weights, backward)
        if source:
            shortcut = TensorShortcut(d, images.shape, source, epilogue, channels_last, threads())
            shortcut.like = y.shape, y.stride()
            shortcuts.keep(key, shortcut)
    return y
