"""Lets pickles of version 0.1 load. They name classes by modules that have since moved or gone.

Those of PyTorch models are in recurra.torch.migration.
"""

import sys
import types
from typing import Any

from recurra.numpy.conv import Conv2d
from recurra.numpy.rnn import RNN


def provide(module: str, **names: Any) -> None:
    """Make `names` what pickle finds in a module, which need not exist any more."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        sys.modules.setdefault(name, types.ModuleType(name))
    vars(sys.modules[module]).update(names)


provide("recurra.layers.rnn", RNN=RNN)
provide("recurra.layers.conv", Conv2d=Conv2d)
