"""The cells that come with recurra. Each can be the `mode` of an `RNNDescriptor`.

>>> import recurra
>>> recurra.RNNDescriptor(recurra.cells.slstm, 4, 8).state_sizes
(8, 8, 8, 8)
"""

from recurra.cells.shipped import (
    augru,
    augru_linear_before_reset,
    layer_norm_gru,
    layer_norm_lstm,
    light_gru,
    min_gru,
    minimal_gated,
    slstm,
)

__all__ = [
    "augru",
    "augru_linear_before_reset",
    "layer_norm_gru",
    "layer_norm_lstm",
    "light_gru",
    "min_gru",
    "minimal_gated",
    "slstm",
]
