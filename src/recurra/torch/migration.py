"""Lets models that version 0.1 pickled load. Its `freeze` folded modules into their convolution."""

from typing import Any

from torch import nn

from recurra.migration import provide
from recurra.torch.convert import _StaysInEvaluation


def _unfolding(plain: type[nn.Module]) -> type[nn.Module]:
    """A folded module kept its parameters, so it only has to become a plain one again."""

    def restore(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = plain
        module.__setstate__({name: value for name, value in state.items() if name != "_frozen"})

    return type(plain.__name__, (plain,), {"__setstate__": restore})


_FOLDED = (nn.BatchNorm2d, nn.ReLU, nn.LeakyReLU, nn.PReLU)
provide("recurra.torch.folding", **{plain.__name__: _unfolding(plain) for plain in _FOLDED})
provide("recurra.torch.convert", _RefusesTraining=_StaysInEvaluation)
