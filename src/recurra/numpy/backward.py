"""The function that `RNN.vjp` returns."""

from collections.abc import Collection, Mapping
from typing import Any

from recurra.descriptors import checks
from recurra.numpy.call import Call
from recurra.operators.rnn.engine import Engine, Run
from recurra.operators.rnn.gradients import gradients
from recurra.runtime.memory import Array, address
from recurra.runtime.openmp import default_team


class Backward:
    """Holds what one training call kept. It can be called any number of times."""

    def __init__(self, engine: Engine, weights: Mapping[str, Array], call: Call, run: Run) -> None:
        self._engine, self._weights, self._call, self._run = engine, weights, call, run
        self._addresses = {name: address(array) for name, array in weights.items()}
        given = call.inputs  # the caller may reuse its arrays before asking for gradients
        state, restart = (
            parts and [part.copy() for part in parts] for parts in (given.state, given.reset_state)
        )
        extras = {name: array.copy() for name, array in given.extras.items()}
        self._inputs = given._replace(x=given.x.copy(), state=state, reset_state=restart, extras=extras)

    def forward(self) -> tuple[Array, Any]:
        y, state, self._tape = self._engine.forward(self._inputs, self._addresses, self._run)
        return self._call.sequence_out(y), self._call.states_out(state)

    def __call__(
        self, dy: Any, dstate: Any = None, *, wanted: Collection[str] | None = None
    ) -> tuple[Array | None, Any, dict[str, Any]]:
        """The gradients of x, of the initial state and of the weights, by name.

        Args:
            dy, dstate: the loss's gradients for the output and the returned state. None means zeros.
            wanted: which to compute, of "x", "state", "weights", single weights' names, and "reset_state"
                and the cell's inputs, which come with the weights. By default the first three.
        """
        call, inputs = self._call, self._inputs
        dy, dstate = call.output_gradient_in(dy), call.state_gradients_in(dstate)
        options = ["x", "state", "weights", *["reset_state"] * (inputs.resets is not None), *self._weights]
        options += inputs.extras
        asked = options[:3] if wanted is None else [wanted] if isinstance(wanted, str) else wanted
        names = {checks.choice("wanted", name, options) for name in asked}
        names |= self._weights.keys() if "weights" in names else set()
        run = self._run._replace(team=default_team())  # this may be a forked child by now
        found = gradients(
            self._engine, inputs, self._addresses, run, self._tape, dy, dstate, frozenset(names)
        )
        dx, dinitial = found.pop("x", None), found.pop("state", None)
        if "reset_state" in found:
            found["reset_state"] = call.states_out(found["reset_state"])
        found |= {name: call.extra_out(name, found[name]) for name in inputs.extras if name in found}
        return None if dx is None else call.sequence_out(dx), dinitial and call.states_out(dinitial), found
