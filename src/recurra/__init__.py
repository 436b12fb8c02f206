"""Fast recurrent layers and Winograd convolution from plain Python."""

from recurra import cells, ops
from recurra import migration as migration
from recurra.cells.expression import CellError
from recurra.cells.trace import cell
from recurra.descriptors.cell import CellDescriptor, Nonlinearity
from recurra.descriptors.dropout import DropoutDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.descriptors.winograd import WinogradDescriptor
from recurra.numpy.conv import Conv2d
from recurra.numpy.dropout import dropout
from recurra.numpy.rnn import RNN, load
from recurra.numpy.stream import Stream
from recurra.runtime.machine import get_num_threads, set_num_threads

__all__ = [
    "RNN",
    "CellDescriptor",
    "CellError",
    "Conv2d",
    "DropoutDescriptor",
    "Nonlinearity",
    "RNNDescriptor",
    "Stream",
    "WinogradDescriptor",
    "cell",
    "cells",
    "dropout",
    "get_num_threads",
    "load",
    "ops",
    "set_num_threads",
]
