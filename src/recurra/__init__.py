"""Fast recurrent layers from plain Python."""

from recurra.descriptors.cell import CellDescriptor, Nonlinearity
from recurra.descriptors.rnn import RNNDescriptor
from recurra.layers.rnn import RNN, load
from recurra.layers.stream import Stream
from recurra.runtime.machine import get_num_threads, set_num_threads

__all__ = [
    "RNN",
    "CellDescriptor",
    "Nonlinearity",
    "RNNDescriptor",
    "Stream",
    "get_num_threads",
    "load",
    "set_num_threads",
]
