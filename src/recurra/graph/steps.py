"""From a placed operation to the operator that emits its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from recurra.cells.graph import Node, rebuild
from recurra.cpu.fused import NOTHING, VALUE, Fused, operand
from recurra.cpu.rnn.stack import stack_for
from recurra.graph import tensors as kinds
from recurra.graph.packed import Packed
from recurra.graph.placement import Copy, Step
from recurra.graph.tensors import Formula, Tensor, leaf
from recurra.graph.views import View
from recurra.operators import small
from recurra.operators.conv import forward as convolution
from recurra.operators.rnn import recurrence
from recurra.runtime.buffers import Buffer
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import example

type Places = tuple[int, int, tuple[int, ...], tuple[int, ...], str]  # a `View`, as places on a tape
type Buffers = Sequence[Buffer]  # by the numbers of the views
type Values = Callable[[Any], Any]  # of symbols
type Emit = Callable[[Recording, Buffers, Values], None]
type Numbering = Callable[[Tensor], int]


def _fused(
    formula: Formula | None, number: Numbering, value: Tensor | None = None
) -> Callable[[Buffers], Fused]:
    """The formula as kernels take it, with `value` as the number that the kernel has in hand."""
    if not formula:
        return lambda _: NOTHING
    tensors = [each for each in formula.in_reading_order() if each is not value]
    leaves: dict[Node, Node] = {leaf(each): operand(index).node for index, each in enumerate(tensors)}
    node = rebuild([formula.node], leaves | ({leaf(value): VALUE.node} if value else {}))[formula.node]
    numbers = [*map(number, tensors)]
    return lambda buffers: Fused(node, tuple([buffers[each] for each in numbers]))


def _convolution(operation: kinds.Convolution, number: Numbering, packed: Packed) -> Emit:
    descriptor, array = operation.descriptor, operation.weights.array
    x, y = number(operation.x), number(operation.results[0])
    before, after = (
        _fused(operation.before, number, operation.x),
        _fused(operation.after, number, operation.sums),
    )
    plan_for = tuple(map(example, operation.x.shape))  # so that another length compiles and packs nothing
    live = number(operation.weights) if array is None else 0
    snapshot = None if array is None else packed.convolution(descriptor, array)

    def emit(recording: Recording, buffers: Buffers, _: Values) -> None:
        weights = buffers[live] if snapshot is None else snapshot
        convolution.convolve(
            recording, descriptor, buffers[x], buffers[y], weights, before(buffers), after(buffers), plan_for
        )

    return emit


def _recurrence(operation: kinds.Recurrence, number: Numbering, packed: Packed, read: set[Tensor]) -> Emit:
    snapshot = packed.recurrence(operation.descriptor, operation.weights)
    stack = stack_for(operation.descriptor, live=False)
    inputs = {name: number(tensor) for name, tensor in operation.given.items()}
    names = ["y", *(f"final{index}" for index in range(len(operation.results) - 1))]
    results = {name: number(y) for name, y in zip(names, operation.results, strict=True) if y in read}

    def emit(recording: Recording, buffers: Buffers, _: Values) -> None:
        named = {name: buffers[each] for name, each in inputs.items()} | {"packed": snapshot.buffer}
        layouts = {name: buffer.layout for name, buffer in named.items()}
        named |= {name: buffers[each] for name, each in results.items()}
        recurrence.Recurrence(stack, layouts, recurrence.Options()).forward(recording, named)

    return emit


def translate(step: Step | Copy, number_view: Callable[[View], int], packed: Packed) -> Emit:
    """What does not depend on the sizes is done here, once. The result holds none of the graph's tensors."""
    if isinstance(step, Copy):
        y, x = map(number_view, step)
        return lambda recording, buffers, _: small.elementwise(
            recording, buffers[y], Fused(small.COPY, (buffers[x],))
        )

    def number(tensor: Tensor) -> int:
        return number_view(step.views[tensor])

    if type(operation := step.operation) is kinds.Convolution:
        return _convolution(operation, number, packed)
    if type(operation) is kinds.Recurrence:
        return _recurrence(operation, number, packed, set(step.views))
    y = number(operation.results[0])
    match operation:
        case kinds.Elementwise(formula=formula):
            fused = _fused(formula, number)
            return lambda recording, buffers, _: small.elementwise(recording, buffers[y], fused(buffers))
        case kinds.Reduction(formula=formula, kind=kind, shape=shape):
            fused = _fused(formula, number)
            return lambda recording, buffers, value: small.reduce(
                recording, kind, buffers[y], tuple(map(value, shape)), fused(buffers)
            )
        case kinds.Resampling(kind=kind, tables=tables):
            x = number(operation.x)
            return lambda recording, buffers, value: small.resample(
                recording, kind, buffers[y], buffers[x], {axis: value(taps) for axis, taps in tables.items()}
            )
    assert type(operation) is kinds.Lookup
    x, indices, axis = number(operation.x), number(operation.indices), operation.axis
    return lambda recording, buffers, _: small.look_up(
        recording, buffers[y], buffers[x], axis, buffers[indices]
    )
