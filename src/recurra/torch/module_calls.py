"""What a recurrent module has prepared: its plain calls and, for the CPU, packed copies of its weights."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.cpu.rnn.stack import Stack
from recurra.cpu.rnn.weights import DIRECT_TOKENS
from recurra.operators.rnn.weights import PackedWeights
from recurra.runtime.call import Signatures
from recurra.torch import base, cpu
from recurra.torch.autograd import Recurrence
from recurra.torch.kept import Kept, Patience
from recurra.torch.spec import Spec, Tables, frozen_stack_of, stack_of
from recurra.torch.tensors import to_array

type Runner = Callable[[Sequence[Tensor]], Sequence[Tensor] | None]  # None if it no longer applies

_WORTH_KEEPING = 1 << 20  # bytes of weights; fewer stay in a cache, and are as quickly packed as checked
# `Function.apply` spends microseconds in looking for function transforms, which never get this far.
_apply = super(torch.autograd.Function, Recurrence).apply


def runner_of(call: Any, taped: bool) -> Runner:
    """`call` is a device's `Call`."""
    return (lambda tensors: _apply(call, *tensors)) if taped else call.forward


class _Known(NamedTuple):
    weights_of: Callable[[Mapping[str, Any]], Any]
    states: int
    accepts: Callable[..., bool]
    run: Runner


class ModuleCalls:
    """Copies and pickles of this are None."""

    def __init__(self) -> None:
        self._known = Signatures[_Known]()
        self._packed: dict[Stack, Kept[PackedWeights]] = {}
        self._patience = Patience()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def repeat(self, signature: Hashable, x: Tensor, hx: Any, parameters: Mapping[str, Any]) -> Any:
        """The output and the states, or None unless `remember` knows a call on just such tensors."""
        if not (known := self._known.get(signature)):
            return None
        weights_of, count, accepts, run = known
        state = () if hx is None else hx if type(hx) is tuple else (hx,)
        try:
            tensors = (x,) + state + weights_of(parameters)  # noqa: RUF005  # quicker than unpacking
            return run(tensors) if len(state) == count and accepts(*tensors) else None
        except (KeyError, ValueError):  # a weight is no longer a parameter, or a storage has been freed
            return None

    def remember(
        self, signature: Hashable, tensors: Sequence[Tensor], weights: Sequence[str], run: Runner
    ) -> None:
        if len(weights) > 1:  # of one name, an itemgetter makes no tuple
            known = _Known(
                operator.itemgetter(*weights), len(tensors) - len(weights) - 1, cpu.guard(tensors), run
            )
            self._known.keep(signature, known)

    def pack(self, stack: Stack, weights: Sequence[Tensor], may_sample: bool) -> Kept[PackedWeights]:
        """Under autocast, the stack's type is not the weights'."""

        def pack() -> PackedWeights:
            arrays = [to_array(each.detach().to(getattr(torch, stack.descriptor.dtype))) for each in weights]
            return PackedWeights(stack, dict(zip(stack.weight_shapes, arrays, strict=True)), base.threads())

        self._known.clear()
        self._packed.pop(stack, None)
        return self._packed.setdefault(stack, Kept(weights, pack, may_sample))

    def run(
        self, spec: Spec, tensors: Sequence[Tensor], tables: Tables, taped: bool, frozen: base.Frozen | None
    ) -> tuple[Sequence[Tensor], Runner | None]:
        """The output and the states; and, if the next call may go the same way, what runs that.

        `frozen` is given only for inference.
        """
        x, count = tensors[0], len(spec.split(tensors)[-1])
        live = stack = stack_of(spec.network, x.dtype)
        if frozen:
            stack = frozen_stack_of(spec.network, x.dtype, frozen.allow_tf32, frozen.quantized)
        # Whether weights are packed may depend on what calls came before only if it changes no bit.
        has_choice = stack is live and x.numel() > DIRECT_TOKENS * stack.descriptor.input_size
        has_choice = has_choice and tensors[-1].dtype is x.dtype and not (taped or tables.seed is not None)
        wants_packed = (
            has_choice and base.is_ordinary() and sum([w.nbytes for w in tensors[-count:]]) >= _WORTH_KEEPING
        )
        if wants_packed or frozen:
            inputs = [*cpu.readable(tensors[:-count], 0), *tensors[-count:]]
            if kept := self._packed.get(stack):
                run = self._on_packed(cpu.Call(spec, inputs, tables, False, kept))
                if results := run(inputs):
                    return results, run if cpu.are_same(inputs, tensors) else None
                self._packed.pop(stack, None)
            if not has_choice or self._patience.allows_packing():
                call = cpu.Call(spec, inputs, tables, False, self.pack(stack, inputs[-count:], bool(frozen)))
                return call.forward_packed(inputs, checks=False) or (), None
            wants_packed = True
        readable = cpu.readable(tensors, count)
        call = cpu.Call(spec, readable, tables, taped)
        run = runner_of(call, taped)
        return run(readable) or (), run if cpu.are_same(readable, tensors) and not wants_packed else None

    def _on_packed(self, call: cpu.Call) -> Runner:
        patience = self._patience

        def run(tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
            results = call.forward_packed(tensors)
            patience.uses += results is not None
            return results

        return run
