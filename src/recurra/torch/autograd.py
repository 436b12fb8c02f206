"""The recurrent kernels under autograd: a Function for eager calls, and an operator for compilers.

The operator costs tens of microseconds more a call, which is why there are both.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.cpu.rnn.tape import tape_layout
from recurra.torch import cpu, cuda, lowering
from recurra.torch.base import differentiate_slowly, needs_slow_backward
from recurra.torch.spec import Spec, Tables, stack_of


def call_type(x: Tensor) -> Any:
    """The `Call` of x's device."""
    return cpu.Call if x.is_cpu else cuda.Call


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, tape = call.forward(tensors)
        ctx.save_for_backward(tape, *call.tables[:-1], *tensors)  # autograd notices if a table is changed
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, _, _, _, _, *tensors), call, needed = ctx.saved_tensors, ctx.call, ctx.needs_input_grad[1:]
        if not needs_slow_backward(outputs):
            return None, *call.backward(tensors, tape, outputs, needed)
        function = functools.partial(lowering.run, call.spec, call.tables)
        return None, *differentiate_slowly(function, tensors, outputs, needed)


def _tape_bytes(spec: Spec, x: Tensor, p: float) -> int:
    """From shapes alone. To recompute, the backward operator starts with a forward pass instead.

    So it does for packed input on a GPU, whose tape has padding that no shape tells of.
    """
    if spec.recompute or (call_type(x) is cuda.Call and spec.form == "packed"):
        return 0
    layout = tape_layout(stack_of(spec.network, x.dtype), frozenset(spec.rates(p)))
    return x.numel() // x.shape[-1] * layout.token_bytes


def _readable(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    return cpu.readable(tensors, len(spec.split(tensors)[-1]))


# A graph of the compiler's would replay the seed and the lengths that it was captured with.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), device_types=("cpu", "cuda"), tags=[torch.Tag.cudagraph_unsafe]
)


@_operator("recurra::recurrence")
def recurrence(
    tensors: list[Tensor],
    lengths: Tensor | None,
    order: Tensor | None,
    resets: Tensor | None,
    seed: Tensor | None,
    p: float,
    spec: str,
    taped: bool,
) -> list[Tensor]:
    """The output, the states and the tape. `spec` is a Spec as JSON."""
    parsed, tables = Spec(*json.loads(spec)), Tables(lengths, order, resets, seed, p)
    tensors = _readable(parsed, tensors)
    tape = tensors[0].new_zeros(_tape_bytes(parsed, tensors[0], p) * int(taped), dtype=torch.uint8)
    call = call_type(tensors[0])(parsed, tensors, tables, tape.numel() > 0)
    results = call.forward(tensors, tape)[:-1] if tape.numel() else call.forward(tensors)
    return [*(result.contiguous() for result in results), tape]


@recurrence.register_fake
def _(
    tensors: list[Tensor],
    lengths: Tensor | None,
    order: Tensor | None,
    resets: Tensor | None,
    seed: Tensor | None,
    p: float,
    spec: str,
    taped: bool,
) -> list[Tensor]:
    parsed, x = Spec(*json.loads(spec)), tensors[0]
    state: list[Any]
    stack, outer = stack_of(parsed.network, x.dtype), list(x.shape[:-1])
    if parsed.form == "step":
        state = outer
    elif parsed.form == "packed" and parsed.all_states:
        state = [*outer, stack.cells]
    elif parsed.form == "packed":
        known = order if order is not None else tensors[1][0] if parsed.states else None
        state = [
            stack.cells,
            torch.library.get_ctx().new_dynamic_size() if known is None else known.shape[0],
        ]
    else:
        steps, *rows = outer[::-1] if parsed.form == "batch_first" else outer
        state = [*[steps] * parsed.all_states, stack.cells, *rows]
    return [
        x.new_empty(*outer, stack.descriptor.output_size),
        *(
            x.new_empty(*state, width, dtype=torch.promote_types(x.dtype, torch.float32))
            for width in stack.descriptor.state_sizes
        ),
        x.new_empty(_tape_bytes(parsed, x, p) * int(taped), dtype=torch.uint8),
    ]


@_operator("recurra::recurrence_backward")
def recurrence_backward(
    tensors: list[Tensor],
    lengths: Tensor | None,
    order: Tensor | None,
    resets: Tensor | None,
    seed: Tensor | None,
    p: float,
    spec: str,
    tape: Tensor,
    outputs: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """The gradients of the `needed` tensors."""
    parsed, tables = Spec(*json.loads(spec)), Tables(lengths, order, resets, seed, p)
    tensors = _readable(parsed, tensors)
    call = call_type(tensors[0])(parsed, tensors, tables, True)
    kept = tape if tape.numel() else call.forward(tensors)[-1]
    return [each.contiguous() for each in call.backward(tensors, kept, outputs, needed) if each is not None]


@recurrence_backward.register_fake
def _(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, needed in zip(tensors, arguments[-1], strict=True) if needed]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, *tables, ctx.p, ctx.spec, _ = inputs
    ctx.save_for_backward(output[-1], *tables, *tensors)


def _differentiate(ctx: Any, outputs: Sequence[Tensor]) -> tuple[Any, ...]:
    tape, lengths, order, resets, seed, *tensors = ctx.saved_tensors
    tables, needed = Tables(lengths, order, resets, seed, ctx.p), list(ctx.needs_input_grad[0])
    if torch.is_grad_enabled():
        function = functools.partial(lowering.run, Spec(*json.loads(ctx.spec)), tables)
        found = differentiate_slowly(function, tensors, outputs[:-1], needed)
    else:
        computed = iter(recurrence_backward(tensors, *tables, ctx.spec, tape, list(outputs[:-1]), needed))
        found = [next(computed) if is_needed else None for is_needed in needed]
    return found, *[None] * 7


recurrence.register_autograd(_differentiate, setup_context=_keep)
