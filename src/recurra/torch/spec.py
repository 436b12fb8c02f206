"""What a recurrent call computes, as plain data, which compilers treat as a constant."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.cpu.rnn.stack import Stack, stack_for
from recurra.descriptors.dropout import Draw, call_draws
from recurra.descriptors.rnn import DROPOUTS, MODES, RNNDescriptor, from_fields, input_names, to_fields
from recurra.operators import arrays
from recurra.operators.rnn.recurrence import Options
from recurra.runtime.memory import Array
from recurra.torch.tensors import TYPES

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
def stack_of(network: str, dtype: torch.dtype) -> Stack:
    """For live weights."""
    return stack_for(descriptor_of(network, dtype), live=True)


@functools.lru_cache(256)
def frozen_stack_of(network: str, dtype: torch.dtype, allow_tf32: bool, quantized: bool) -> Stack:
    return stack_for(descriptor_of(network, dtype).replace(allow_tf32=allow_tf32, quantized=quantized))


class Spec(NamedTuple):
    """What a call computes.

    Its tensors are in the order of `names`. x, the output and the weights are of one type, and the states
    returned are of its type of sums. Exported programs store it as a JSON list, so new fields go last.
    """

    network: str  # the descriptor's fields, as JSON, without the type
    form: str  # "sequence", "batch_first", "packed" or "step"
    states: int
    reset_states: int
    all_states: bool
    recompute: bool
    inputs: int = 0
    regularises: bool = False  # it draws the masks of the network's regularisers
    eager: bool = False  # y is laid out as torch.nn's is; a compiler's operator gives dense results
    narrow_states: bool = False  # as in `Options`

    def split(
        self, tensors: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any], Sequence[Any]]:
        resets, inputs = 1 + self.states, 1 + self.states + self.reset_states
        weights = inputs + self.inputs
        return (
            tensors[0],
            tensors[1:resets],
            tensors[resets:inputs],
            tensors[inputs:weights],
            tensors[weights:],
        )

    def rates(self, p: float) -> dict[str, float]:
        """Of each kind of mask that the call draws, given that of the dropout between layers."""
        others = descriptor_of(self.network, torch.float32).dropouts if self.regularises else {}
        rates = {"dropout": p} | {name: each.p for name, each in others.items()}
        return {name: rate for name, rate in rates.items() if rate}

    def draws(self, p: float, seed: int) -> dict[str, Draw]:
        return call_draws(self.rates(p), seed)

    def names(self, stack: Stack) -> list[str]:
        """The operator's name for each tensor."""
        return input_names(stack.descriptor, self.states, self.reset_states)

    def options(self, p: float, taped: bool) -> Options:
        tape = "" if not taped else "recompute" if self.recompute else "keep"
        return Options(
            self.form, self.all_states, frozenset(self.rates(p)), tape, self.eager, self.narrow_states
        )


class Tables(NamedTuple):
    """A call's arguments that have no gradient."""

    lengths: Tensor | None  # or, if boolean, the mask; for packed input, its batch sizes
    order: Tensor | None  # of packed input's rows
    resets: Tensor | None
    seed: Tensor | None
    p: float

    def draws(self, spec: Spec) -> dict[str, Draw]:
        return {} if self.seed is None else spec.draws(self.p, int(self.seed))

    def arrays(self, spec: Spec) -> dict[str, Array]:
        """Copies of the tables, as the operator takes them."""
        found = {} if self.resets is None else {"resets": arrays.flags("resets", self.resets)}
        if self.lengths is None:
            return found
        if self.lengths.dtype is torch.bool:
            return found | {"mask": arrays.flags("mask", self.lengths)}
        if spec.form != "packed":
            return found | {"lengths": arrays.integers("lengths", self.lengths)}
        sizes = arrays.integers("batch_sizes", self.lengths)
        rows = np.arange(sizes.max(initial=0)) if self.order is None else self.order
        return found | {"batch_sizes": sizes, "order": arrays.integers("sorted_indices", rows)}


NO_TABLES = Tables(None, None, None, None, 0.0)
