"""The function that `RNN.vjp` returns."""

from collections.abc import Collection, Mapping
from typing import Any

from recurra.descriptors import checks
from recurra.descriptors.rnn import input_names
from recurra.numpy.call import ArrayCall, named_states
from recurra.operators import arrays
from recurra.operators.rnn.prepared import Prepared
from recurra.runtime.memory import Array


class Backward:
    """Holds what one training call kept. It can be called any number of times."""

    def __init__(self, forward: Prepared, inputs: Mapping[str, Array], tape: Array) -> None:
        self._forward, self._inputs, self._tape = forward, inputs, tape

    def __call__(
        self, dy: Any, dstate: Any = None, *, wanted: Collection[str] | None = None
    ) -> tuple[Array | None, Any, dict[str, Any]]:
        """The gradients of x, of the initial state and of the weights, by name.

        Args:
            dy, dstate: the loss's gradients for the output and the returned state. None means zeros.
            wanted: which to compute, of "x", "state", "weights", single weights' names, and "reset_state"
                and the cell's inputs, which come with the weights. By default the first three.
        """
        operator = self._forward.operator
        stack, states = operator.stack, operator.stack.state_count
        given = {} if dy is None else {"d.y": arrays.floats("dy", dy, stack.dtype)}
        given |= named_states(
            stack, "d.every" if operator.options.all_states else "d.final", "dstate", dstate
        )

        groups: dict[str, list[str]] = {}  # the operator's inputs, by the names that users ask for
        for name in input_names(stack.descriptor, states, states * ("resets" in self._inputs)):
            is_state = name not in stack.weight_shapes and name.startswith(("state", "reset_state"))
            groups.setdefault(
                name.rstrip("0123456789") if is_state else name.removeprefix("input."), []
            ).append(name)
        asked = (
            ["x", "state", "weights"] if wanted is None else [wanted] if isinstance(wanted, str) else wanted
        )
        chosen = {checks.choice("wanted", name, ["weights", *groups]) for name in asked}
        chosen |= stack.weight_shapes.keys() if "weights" in chosen else set()
        groups = {label: names for label, names in groups.items() if label in chosen}

        layouts = {name: arrays.layout_of(each) for name, each in given.items()}
        call = ArrayCall(self._forward.backward(layouts, [name for each in groups.values() for name in each]))
        results = iter(call(*self._inputs.values(), self._tape, *given.values()))
        found = {label: arrays.one_or_tuple([next(results) for _ in each]) for label, each in groups.items()}
        return found.pop("x", None), found.pop("state", None), found
