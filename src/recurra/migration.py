"""Lets pickles of version 0.1 load. They name classes by modules that have since moved or gone.

Those of PyTorch models are in recurra.torch.migration.
"""

import collections
import math
import sys
import types
from typing import Any

from recurra.numpy.conv2d import Conv2d
from recurra.numpy.conv_int8 import Int8Weights
from recurra.numpy.rnn import RNN


def provide(module: str, **names: Any) -> None:
    """Make `names` what pickle finds in a module, which need not exist any more."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        sys.modules.setdefault(name, types.ModuleType(name))
    vars(sys.modules[module]).update(names)


class _OldConv2d(Conv2d):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__, old, epilogue = Conv2d, vars(state["descriptor"]), state["_epilogue"]  # type: ignore[assignment]
        slope = epilogue.slopes
        if slope is not None:
            shape = state["_slope_shape"]
            slope = slope[: math.prod(shape)].reshape(shape)
        options = {name: old[name] for name in ("padding", "groups", "dtype", "tile", "allow_tf32")}
        options |= {
            "layout": Conv2d.LAYOUTS[state["_last"]],
            "activation": state["_activation"],
            "slope": slope,
        }
        Conv2d.__init__(self, state["_weight"], epilogue.bias, **options)
        vars(self).update({name: state[name] for name in ("_int8", "_is_quantised") if name in state})


provide("recurra.layers.rnn", RNN=RNN)
provide("recurra.layers.conv", Conv2d=_OldConv2d)
provide("recurra.layers.conv_int8", Int8Weights=Int8Weights)
provide("recurra.stack.convolution", Epilogue=collections.namedtuple("Epilogue", "bias residual slopes relu"))
