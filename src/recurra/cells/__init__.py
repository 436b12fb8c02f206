"""The cells that come with recurra. Below them: the expression graph, its stages and its derivative."""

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
