"""Recurrent calls on CPU tensors: describing them, addressing them, and allocating the results."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from recurra.cpu import dropout
from recurra.cpu.rnn.stack import Stack
from recurra.operators import arrays
from recurra.operators.rnn.prepared import KEPT_CALLS, Prepared, Watched
from recurra.operators.rnn.weights import PackedWeights
from recurra.runtime.buffers import Layout
from recurra.runtime.memory import address, round_up
from recurra.torch.base import threads
from recurra.torch.kept import Kept
from recurra.torch.spec import Spec, Tables, stack_of
from recurra.torch.tensors import allocator, layout_of

_address = Tensor.data_ptr
_TAPE_SIZES = 3  # the bits of a tape's size that are kept as it is rounded up, so that memory is found again


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many other tensors differ from these in nothing but their memory."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def readable(tensors: Sequence[Tensor], weights: int) -> list[Tensor]:
    """The same tensors, or copies where kernels cannot read one as it lies. The last ones are weights."""
    first, found = len(tensors) - weights, [*tensors]
    if any(map(Tensor.is_neg, found)):
        found = [each.resolve_neg() for each in found]
    if all(map(Tensor.is_contiguous, found[first:])):
        return found
    return [*found[:first], *(each.contiguous() for each in found[first:])]


def are_same(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return all(map(operator.is_, tensors, others))


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    found = [*map(_address, tensors)]
    if 0 in found and any(each.numel() and not each.data_ptr() for each in tensors):
        raise ValueError("a tensor's storage has been freed; expected it in memory")
    return found


class _Allocating:
    """A prepared call, with what allocates its results, and with the backward calls that have followed it."""

    def __init__(self, prepared: Prepared) -> None:
        layouts = dict(prepared.results)
        if tape := layouts.get("tape"):
            step = 1 << max(0, tape.size.bit_length() - 1 - _TAPE_SIZES)
            layouts["tape"] = Layout.dense([round_up(tape.size, step)], "uint8")
        self.prepared, self.run = prepared, prepared.call.run
        self.allocators = [*map(allocator, layouts.values())]
        self.backward: dict[Any, tuple[Callable[..., bool], _Allocating]] = {}


@functools.lru_cache(KEPT_CALLS)
def _prepared(
    stack: Stack, spec: Spec, p: float, taped: bool, count: int, watched: Watched | None,
    tensors: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype], ...], tables: tuple[tuple[str, Any], ...],
) -> _Allocating:  # fmt: skip
    layouts = {
        name: Layout(tuple(shape), strides, str(dtype).removeprefix("torch."))
        for name, (shape, strides, dtype) in zip(spec.names(stack), tensors, strict=not watched)
    }
    layouts |= {name: arrays.layout(*form) for name, form in tables}
    return _Allocating(Prepared.forward(stack, layouts, spec.options(p, taped), count, watched))


class Call:
    """The kernels for `readable` tensors like these, with these very tables. The constructor checks them.

    With `kept`, which packed the weights among the tensors, `forward_packed` is the way to run it.
    """

    def __init__(
        self, spec: Spec, tensors: Sequence[Tensor], tables: Tables, taped: bool,
        kept: Kept[PackedWeights] | None = None,
    ) -> None:  # fmt: skip
        self.spec, self.tables, self._taped, self._threads = spec, tables, taped, threads()
        self._stack = kept.packed.stack if kept else stack_of(spec.network, tensors[0].dtype)
        self._weights, self._kept = len(self._stack.weight_shapes), kept
        self._arrays = tables.arrays(spec)
        if draws := tables.draws(spec):
            self._arrays["draws"] = dropout.table(draws, self._stack.itemsize)
        self._table_addresses = [*map(address, self._arrays.values())]
        self._forward = self._find(tensors, kept)
        self._forward.prepared.operator.check_tables(self._arrays)

    def _find(self, tensors: Sequence[Tensor], kept: Kept[PackedWeights] | None) -> _Allocating:
        tables, watched = self._arrays, None
        if kept:
            tensors, watched = tensors[: -self._weights], (kept.sizes, kept.may_sample)
            tables = tables | {"packed": kept.packed.array}
        return _prepared(
            self._stack, self.spec, self.tables.p, self._taped, self._threads, watched,
            tuple([(each.shape, each.stride(), each.dtype) for each in tensors]),
            tuple([(name, (each.shape, each.strides, each.dtype)) for name, each in tables.items()]),
        )  # fmt: skip

    def forward(self, tensors: Sequence[Tensor], tape: Tensor | None = None) -> list[Tensor]:
        """The output, the states and, if it is taped, the tape, for which the caller may give memory."""
        if tape is None:
            results = [*map(operator.call, self._forward.allocators)]
        else:
            self._forward.prepared.operator.check("tape", layout_of(tape))
            results = [*map(operator.call, self._forward.allocators[:-1]), tape]
        self._forward.run(*addresses_of(tensors), *self._table_addresses, *map(_address, results))
        return results

    def forward_packed(self, tensors: Sequence[Tensor], checks: bool = True) -> list[Tensor] | None:
        """As `forward`, or None if the weights are no longer those that were packed."""
        kept: Any = self._kept
        if not (watched := kept.slots(tensors[-self._weights :]) if checks else kept.unchecked):
            return None
        results = [*map(operator.call, self._forward.allocators)]
        given = *addresses_of(tensors[: -self._weights]), *self._table_addresses, kept.packed.buffer.address
        return None if self._forward.run(*given, *map(_address, results), *watched) else results

    def backward(
        self, tensors: Sequence[Tensor], tape: Tensor, outputs: Sequence[Any], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the `needed` tensors, from those of the `outputs`, where None means zeros."""
        given, known = [each for each in outputs if each is not None], self._forward.backward
        accepts, call = known.get(
            key := (*needed, *[each is None for each in outputs]), (None, self._forward)
        )
        if not (accepts and accepts(*tensors, tape, *given)):  # a hook may have packed the saved tensors
            tensors, tape, given = readable(tensors, self._weights), tape.contiguous(), readable(given, 0)
            forward = self._find(tensors, None).prepared
            forward.operator.check("tape", layout_of(tape))
            names = [name for name, each in zip(forward.results, outputs, strict=False) if each is not None]
            gradients = {f"d.{name}": layout_of(each) for name, each in zip(names, given, strict=True)}
            wanted = [*itertools.compress(self.spec.names(self._stack), needed)]
            call = _Allocating(forward.backward(gradients, wanted))
            known[key] = guard([*tensors, tape, *given]), call
        found = [*map(operator.call, call.allocators)]
        call.run(*addresses_of(tensors), *self._table_addresses, *addresses_of([tape, *given, *found]))
        found.reverse()
        return [found.pop() if is_needed else None for is_needed in needed]
