"""Recurrent layers as a function of their weights, for adapters that have no module."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recurra.descriptors.rnn import RNNDescriptor
from recurra.torch.recurrent import Recurrent
from recurra.torch.spec import with_rates


@functools.lru_cache(256)
def _template(descriptor: RNNDescriptor, batch_first: bool) -> dict[str, Any]:
    fields = with_rates(descriptor)
    for name in ("mode", "dtype", "math_dtype", "allow_tf32", "quantized"):
        del fields[name]
    fields["dropout"] = fields["dropout"] or 0.0
    module = Recurrent(descriptor.mode, batch_first=batch_first, device="meta", **fields).eval()
    module._calls()  # all that borrow these attributes share what has been prepared
    return vars(module)


def recurrence(
    descriptor: RNNDescriptor, weights: Mapping[str, Tensor], x: Tensor, state: Any = None,
    *, batch_first: bool = False, **keywords: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """The output and the state that `Recurrent` gives in evaluation mode, with these weights as its own.

    `keywords` are those of its `forward`. Gradients reach every tensor that asks for one.
    """
    module = object.__new__(Recurrent)
    vars(module).update(_template(descriptor, batch_first), _parameters=dict(weights))
    return module.forward(x, state, **keywords)
