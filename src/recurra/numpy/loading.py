"""Opening a saved layer of any kind."""

import os
from pathlib import Path

from recurra.formats import storage
from recurra.formats.weights import is_archive
from recurra.numpy import conv, rnn
from recurra.numpy.conv2d import Conv2d
from recurra.numpy.conv_base import Convolution

_CONVOLUTIONS = {
    kind.kind(): kind
    for kind in (
        conv.Conv1d,
        Conv2d,
        conv.Conv3d,
        conv.ConvTranspose1d,
        conv.ConvTranspose2d,
        conv.ConvTranspose3d,
    )
}


def load(path: str | os.PathLike[str]) -> rnn.RNN | Convolution:
    """The recurrent layer or convolution that `save` wrote. Any other file raises a ValueError.

    >>> import numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Conv2d(np.ones((8, 3, 3, 3), np.float32)).save(f"{folder}/layer.safetensors")
    ...     load(f"{folder}/layer.safetensors").weight.shape
    (8, 3, 3, 3)
    """
    path = Path(path).expanduser()
    kind, fields = (not is_archive(path) and storage.read_description(path)) or ("", {})
    if kind not in _CONVOLUTIONS:
        return rnn.load(path)
    tensors = storage.read_tensors(path)
    try:
        return _CONVOLUTIONS[kind].from_stored(fields, tensors)
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"{path} holds a damaged convolution: {error}") from None
