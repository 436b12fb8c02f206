"""A module's network as JSON, which compilers treat as a constant, and the engines made from it."""

import functools
import json
from typing import Any, NamedTuple

import torch

from recurra.descriptors.rnn import DROPOUTS, MODES, RNNDescriptor, from_fields, to_fields
from recurra.operators.rnn.engine import Engine, engine_for
from recurra.torch.base import TYPES

CELL_OPTIONS = ("clipping", "cell_clip", "peepholes", "coupled", "gate_activations")
REGULARISERS = (*DROPOUTS[1:], "zoneout")


class Fields(NamedTuple):
    """The attributes of torch.nn's modules, which users may assign to. Ours are a module's `_options`."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    proj_size: int


def with_rates(descriptor: RNNDescriptor) -> dict[str, Any]:
    """As `to_fields`, but a dropout is only its rate: PyTorch's generator gives the seeds."""
    rates = {name: each.p for name, each in descriptor.dropouts.items() if name in DROPOUTS}
    return to_fields(descriptor) | rates | {"zoneout": descriptor.zoneout_rates or None}


@functools.lru_cache(256)
def _describe(options: str, *attributes: Any) -> tuple[str, tuple[str, ...]]:
    given, fields = json.loads(options), Fields(*attributes)._asdict()
    fields |= {"bias": "double" if fields["bias"] else "none", "bidirectional": bool(fields["bidirectional"])}
    if "mode" not in given:
        cell = {name: given.pop(name) for name in CELL_OPTIONS if name in given}
        fields["mode"] = MODES[fields["mode"].lower()].replace(**cell)
    descriptor = from_fields(fields | given)
    return json.dumps(with_rates(descriptor)), tuple(descriptor.weight_shapes)


@torch.compiler.assume_constant_result
def describe(options: str, *attributes: Any) -> tuple[str, tuple[str, ...]]:
    """The network of a module with these options and `Fields`, and its weights' names."""
    return _describe(options, *attributes)


@functools.lru_cache(256)
def descriptor_of(network: str, dtype: torch.dtype) -> RNNDescriptor:
    return from_fields({**json.loads(network), "dtype": TYPES.get(dtype, "float32")})


@functools.lru_cache(256)
def engine_of(network: str, dtype: torch.dtype) -> Engine:
    """The engine for live weights."""
    return engine_for(descriptor_of(network, dtype), live=True)
