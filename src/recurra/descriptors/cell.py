"""Which built-in cell to run, and its options."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, ClassVar, Self

from recurra.cells import builtin, ops
from recurra.cells.cell import Cell
from recurra.cells.expression import Expression
from recurra.cells.trace import cell
from recurra.descriptors import checks


class Nonlinearity(StrEnum):
    """The activation of a "vanilla_rnn" cell: TANH, RELU or LOGISTIC. Its name in lower case serves too.

    >>> CellDescriptor("vanilla_rnn", "relu").activation is Nonlinearity.RELU
    True
    """

    TANH = "tanh"
    RELU = "relu"
    LOGISTIC = "logistic"


# Each kind's activations, in order, with their defaults. The LSTM's "c" acts on the new cell state.
_GRU = {"r": "logistic", "z": "logistic", "n": "tanh"}
_ACTIVATIONS = {
    "vanilla_rnn": {"h": "tanh"},
    "vanilla_lstm": {"i": "logistic", "f": "logistic", "g": "tanh", "o": "logistic", "c": "tanh"},
    "vanilla_gru": _GRU,
    "gru_linear_before_reset": _GRU,
}


def _activation_name(field: str, name: Any, options: Sequence[str]) -> str:
    if isinstance(name, str):
        name = "logistic" if name.lower() == "sigmoid" else name.lower()
    return checks.choice(field, name, options)


def _activation(field: str, value: Any) -> tuple[Any, ...]:
    """A name, or (name, alpha), or (name, alpha, beta), with every parameter filled in."""
    name, *given = value if isinstance(value, tuple | list) and value else (value,)
    name = _activation_name(field, name, list(ops.ACTIVATIONS))
    defaults = ops.ACTIVATIONS[name][1]
    if len(given) > len(defaults):
        raise ValueError(f"{field} is {value!r}; expected at most {len(defaults)} parameters for {name}")
    return (name, *(checks.number(field, number) for number in given), *defaults[len(given) :])


@dataclass(frozen=True)
class CellDescriptor:
    """A built-in cell.

    It never changes. A bad field raises a ValueError or a TypeError that names it.

    >>> CellDescriptor("vanilla_lstm", peepholes=True).gates_count
    4

    Args:
        kind: "vanilla_rnn", "vanilla_lstm", "vanilla_gru" (resets before the recurrent product) or
            "gru_linear_before_reset" (the GRU of PyTorch and cuDNN).
        activation: the `Nonlinearity` of a "vanilla_rnn"; tanh by default.
        alpha: the negative slope of its ReLU.
        clipping: clamps every gate's input to [-clipping, clipping].
        cell_clip: (low, high), which clamps the LSTM's new cell state.
        peepholes: the LSTM's i, f and o gates also see the cell state.
        coupled: the LSTM's forget gate is 1 - i; its own weights are unused.
        gate_activations: other activations for some gates, such as `{"g": "softsign"}`, or a sequence
            with one for each. The gates are i f g o c (the cell's output), r z n, or h.
    """

    kind: str
    activation: Nonlinearity | str | None = None
    alpha: float = 0.0
    clipping: float | None = None
    cell_clip: tuple[float, float] | None = None
    peepholes: bool = False
    _: KW_ONLY
    coupled: bool = False
    gate_activations: Any = None
    recurrent: ClassVar[bool] = True  # as in `Cell`

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        store("kind", checks.choice("kind", self.kind, _ACTIVATIONS))
        name = "tanh" if self.activation is None else self.activation
        store(
            "activation", Nonlinearity(_activation_name("activation", name, [n.value for n in Nonlinearity]))
        )
        if self.activation != "tanh" and self.kind != "vanilla_rnn":
            raise ValueError(
                f"activation is {str(self.activation)!r}; expected tanh for {self.kind}, "
                "whose gates take theirs from gate_activations"
            )
        store("alpha", checks.number("alpha", self.alpha))
        if self.alpha and self.activation != "relu":
            raise ValueError(f"alpha is {self.alpha}; expected 0 unless activation is relu")
        if self.clipping is not None:
            store("clipping", checks.number("clipping", self.clipping))
            if self.clipping <= 0:
                raise ValueError(f"clipping is {self.clipping}; expected a positive number or None")
        if self.cell_clip is not None:
            store("cell_clip", self._checked_cell_clip())
        for field in ("peepholes", "coupled"):
            store(field, checks.flag(field, getattr(self, field)))
        for field in ("cell_clip", "peepholes", "coupled"):
            if getattr(self, field) and self.kind != "vanilla_lstm":
                raise ValueError(f"{field} is {getattr(self, field)}; expected it only for vanilla_lstm")
        if self.gate_activations is not None:
            store("gate_activations", self._checked_gate_activations())

    def _checked_cell_clip(self) -> tuple[float, float]:
        if not isinstance(self.cell_clip, tuple | list) or len(self.cell_clip) != 2:
            raise TypeError(f"cell_clip is {self.cell_clip!r}; expected (low, high)")
        low, high = (checks.number("cell_clip", bound, finite=False) for bound in self.cell_clip)
        if low > high:
            raise ValueError(f"cell_clip is {self.cell_clip}; expected low <= high")
        return low, high

    def _checked_gate_activations(self) -> tuple[tuple[Any, ...], ...] | None:
        defaults, given = _ACTIVATIONS[self.kind], self.gate_activations
        if isinstance(given, tuple | list) and len(given) == len(defaults):
            given = dict(zip(defaults, given, strict=True))
        if not isinstance(given, Mapping) or not given.keys() <= defaults.keys():
            raise ValueError(
                f"gate_activations is {given!r}; expected a mapping from some of the gates "
                f"{', '.join(defaults)}, or a sequence with one entry for each"
            )
        if self.activation != "tanh":
            raise ValueError(f"activation is {str(self.activation)!r}; expected none with gate_activations")
        chosen = tuple(_activation(f"gate_activations[{g!r}]", a) for g, a in {**defaults, **given}.items())
        return None if chosen == tuple((name,) for name in defaults.values()) else chosen

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

    @property
    def gates_count(self) -> int:
        return {"vanilla_rnn": 1, "vanilla_lstm": 4}.get(self.kind, 3)

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "vanilla_lstm" else 1

    @property
    def activations(self) -> dict[str, tuple[Any, ...]]:
        """Each gate's activation, as (name, *parameters)."""
        defaults = _ACTIVATIONS[self.kind]
        if self.gate_activations:
            return dict(zip(defaults, self.gate_activations, strict=True))
        if self.kind == "vanilla_rnn":
            return {"h": ("relu", self.alpha) if self.activation == "relu" else (str(self.activation),)}
        return {gate: (name,) for gate, name in defaults.items()}

    @property
    def vectors(self) -> tuple[tuple[str, tuple[float | None, ...]], ...]:
        return (("peephole", (None,) * 3),) if self.peepholes else ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return ()

    def equations(self) -> Cell:
        def activate(gate: str, x: Expression) -> Expression:
            name, *parameters = self.activations[gate]
            if self.clipping and gate != "c":
                x = ops.clip(x, -self.clipping, self.clipping)
            return ops.ACTIVATIONS[name][0](x, *parameters)

        options: dict[str, Any] = {"gate": {g: functools.partial(activate, g) for g in self.activations}}
        function: Any = builtin.rnn
        if self.kind == "vanilla_lstm":
            function, options["coupled"], options["cell_clip"] = builtin.lstm, self.coupled, self.cell_clip
        elif self.kind != "vanilla_rnn":
            function, options["reset_after"] = builtin.gru, self.kind == "gru_linear_before_reset"
        declare = cell(gates=self.gates_count, states=self.state_count, vectors=dict(self.vectors))
        return declare(functools.partial(function, **options))
