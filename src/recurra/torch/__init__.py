"""The PyTorch front end: drop-in modules, and `accelerate` for the models that you already have."""

try:
    import torch._dynamo
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("recurra.torch needs PyTorch: install recurra's `torch` extra") from error

from recurra.torch import migration as migration
from recurra.torch.conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from recurra.torch.convert import accelerate, freeze, quantize, restore
from recurra.torch.explaining import explain
from recurra.torch.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, Recurrent, RNNCell

# Or Dynamo refuses every nn.LSTM instance, ours included. Assigning to it would hold for this thread only.
torch._dynamo.config._config["allow_rnn"].default = True  # type: ignore[attr-defined]

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "explain",
    "freeze",
    "quantize",
    "restore",
]
