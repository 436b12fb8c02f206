"""Lets the models that version 0.1 pickled, and the programs that it exported, load."""

from typing import Any

import torch
from torch import Tensor, nn

from recurra.migration import provide
from recurra.torch.conv_autograd import as_json, convolution
from recurra.torch.convert import _StaysInEvaluation


def _unfolding(plain: type[nn.Module]) -> type[nn.Module]:
    """`freeze` folded modules into their convolution. They kept their parameters, and become plain again."""

    def restore(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = plain
        module.__setstate__({name: value for name, value in state.items() if name != "_frozen"})

    return type(plain.__name__, (plain,), {"__setstate__": restore})


_FOLDED = (nn.BatchNorm2d, nn.ReLU, nn.LeakyReLU, nn.PReLU)
provide("recurra.torch.folding", **{plain.__name__: _unfolding(plain) for plain in _FOLDED})
provide("recurra.torch.convert", _RefusesTraining=_StaysInEvaluation)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, groups: int, tile: str) -> Tensor:
    return convolution(x, weight, bias, as_json(1, padding, 1, groups, None, "constant", tile))


torch.library.define(
    "recurra::conv2d",
    "(Tensor x, Tensor weight, Tensor? bias, SymInt[] padding, SymInt groups, str tile) -> Tensor",
)
torch.library.impl("recurra::conv2d", "CompositeImplicitAutograd", _conv2d)
