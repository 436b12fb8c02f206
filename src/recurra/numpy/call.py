"""Recurrent calls on NumPy arrays: converting them, describing them, and allocating the results."""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

from recurra.cpu.dropout import DRAW_WORDS
from recurra.cpu.rnn.stack import Stack
from recurra.descriptors.rnn import input_names
from recurra.operators import arrays
from recurra.operators.rnn.prepared import KEPT_CALLS, Prepared
from recurra.operators.rnn.recurrence import Options
from recurra.runtime.buffers import Layout
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, address, lease
from recurra.runtime.openmp import default_team


def named_states(stack: Stack, name: str, label: str, value: Any) -> dict[str, Array]:
    """An array or a tuple of them, as `name<i>`. `label` is what the user calls it."""
    parts = arrays.states(label, value, stack.state_count, stack.state_dtype)
    return dict(zip(_numbered(name, stack.state_count), parts, strict=False))


@functools.cache
def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}{index}" for index in range(count)]


def named_inputs(
    stack: Stack, x: Any, state: Any, lengths: Any, mask: Any, resets: Any, reset_state: Any,
    cell_inputs: Mapping[str, Any],
) -> dict[str, Array]:  # fmt: skip
    """A call's arguments as arrays that kernels can read, under the operator's names."""
    found = {"x": arrays.floats("x", x, stack.dtype)}
    if mask is not None and "mask" in stack.descriptor.cell.inputs:  # the cell has taken that name
        cell_inputs, mask = {**cell_inputs, "mask": mask}, None
    if state is not None:
        found |= named_states(stack, "state", "state", state)
    if lengths is not None:
        found["lengths"] = arrays.integers("lengths", lengths)
    if mask is not None:
        found["mask"] = arrays.flags("mask", mask)
    if resets is not None:
        found["resets"] = arrays.flags("resets", resets)
    if reset_state is not None:
        if resets is None:
            raise ValueError("reset_state is given; expected resets too")
        found |= named_states(stack, "reset_state", "reset_state", reset_state)
    for name, value in cell_inputs.items():
        found[f"input.{name}"] = arrays.floats(name, value, stack.state_dtype)
    return found


class ArrayCall:
    """A prepared call that allocates its results."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self._allocators = [
            functools.partial(lease, layout.nbytes) if name == "tape" else arrays.allocator(layout)
            for name, layout in prepared.results.items()
        ]

    def __call__(self, *given: Array) -> list[Array]:
        results = [*map(operator.call, self._allocators)]
        if self.prepared.call.run(*map(address, given), *map(address, results)):
            raise ValueError("the lengths changed during the call; expected them to stay as they were")
        return results


@functools.lru_cache(KEPT_CALLS)
def _call(stack: Stack, options: Options, threads: int, *forms: Any) -> ArrayCall:
    layouts = {name: arrays.layout(*form) for name, *form in forms}
    return ArrayCall(Prepared.forward(stack, layouts, options, threads))


def call_for(stack: Stack, inputs: Mapping[str, Array], options: Options) -> ArrayCall:
    """The forward call that takes `inputs`, in their order. They are checked if it has to be made."""
    forms = [(name, each.shape, each.strides, each.dtype) for name, each in inputs.items()]
    call = _call(stack, options, get_num_threads(), *forms)
    if "lengths" in inputs:
        call.prepared.operator.check_tables(inputs)
    return call


def compile_kernels(
    stack: Stack, weights: Mapping[str, Array], batch: int, masks: frozenset[str] | None
) -> None:
    """Record a call of each kind, which compiles its kernels. With `masks`, they are those of training."""
    d, is_training = stack.descriptor, masks is not None
    default_team()  # PyTorch's threads have kernels of their own
    longest = max(1, (1 << 20) // batch // d.hidden_size)
    for steps, tape in itertools.product(
        [1, longest][: 1 + is_training], ["keep", "recompute"] * is_training or [""]
    ):
        plain = {name: arrays.layout_of(each) for name, each in weights.items()}
        plain["x"] = Layout.dense((steps, batch, d.input_size), d.dtype)
        plain |= {f"input.{name}": Layout.dense((steps, batch), stack.sum_type) for name in d.cell.inputs}
        plain |= {"draws": Layout.dense((len(masks), DRAW_WORDS), "uint64")} if masks else {}
        lengths, flags = Layout.dense([batch], "int64"), Layout.dense((steps, batch), "bool")
        tables = [{}, {"lengths": lengths}, {"resets": flags}, {"mask": flags, "resets": flags}]
        for more, all_states in itertools.product(tables, (False, True)):
            options = Options(all_states=all_states, masks=masks or frozenset(), tape=tape)
            prepared = Prepared.forward(stack, plain | more, options, 1)
            for restarts in {0, stack.state_count * ("resets" in more)} if is_training else ():
                prepared.backward({"d.y": prepared.results["y"]}, input_names(d, stack.state_count, restarts))
