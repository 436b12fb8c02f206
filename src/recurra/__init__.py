"""Fast recurrent layers and Winograd convolution from plain Python."""

from recurra.descriptors.cell import CellDescriptor, Nonlinearity
from recurra.descriptors.dropout import DropoutDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.descriptors.winograd import WinogradDescriptor
from recurra.layers.conv import Conv2d
from recurra.layers.dropout import dropout
from recurra.layers.rnn import RNN, load
from recurra.layers.stream import Stream
from recurra.runtime.machine import get_num_threads, set_num_threads

__all__ = [
    "RNN",
    "CellDescriptor",
    "Conv2d",
    "DropoutDescriptor",
    "Nonlinearity",
    "RNNDescriptor",
    "Stream",
    "WinogradDescriptor",
    "dropout",
    "get_num_threads",
    "load",
    "set_num_threads",
]
