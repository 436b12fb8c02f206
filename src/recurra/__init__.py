"""Fast recurrent layers and Winograd convolution from plain Python."""

from recurra import cells, ops
from recurra import migration as migration
from recurra.cells.expression import CellError
from recurra.cells.trace import cell
from recurra.descriptors.cell import CellDescriptor, Nonlinearity
from recurra.descriptors.dropout import DropoutDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.descriptors.winograd import WinogradDescriptor
from recurra.numpy.conv import Conv1d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from recurra.numpy.conv2d import Conv2d
from recurra.numpy.conv_stream import ConvStream
from recurra.numpy.dropout import dropout
from recurra.numpy.loading import load
from recurra.numpy.rnn import RNN
from recurra.numpy.stream import Stream
from recurra.runtime.machine import get_num_threads, set_num_threads

__all__ = [
    "RNN",
    "CellDescriptor",
    "CellError",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvStream",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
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
