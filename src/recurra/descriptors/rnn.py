"""A stack of recurrent layers: its cell, widths, directions and types."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from recurra.cells.cell import Cell
from recurra.descriptors import checks
from recurra.descriptors.cell import CellDescriptor
from recurra.descriptors.dropout import Draw, DropoutDescriptor

MAX_LAYERS = MAX_HEADS = 256

MODES = {
    "lstm": CellDescriptor("vanilla_lstm"),
    "gru": CellDescriptor("gru_linear_before_reset"),
    "rnn_tanh": CellDescriptor("vanilla_rnn", "tanh"),
    "rnn_relu": CellDescriptor("vanilla_rnn", "relu"),
}
BIASES = {"double": ("bias_ih", "bias_hh"), "input": ("bias_ih",), "recurrent": ("bias_hh",), "none": ()}
BIAS_OF = {"weight_ih": "bias_ih", "weight_hh": "bias_hh"}
DROPOUTS = ("dropout", "input_dropout", "recurrent_dropout", "weight_dropout")
ALGOS = ("auto", "standard", "persist_static", "persist_dynamic")


@dataclass(frozen=True)
class RNNDescriptor:
    """What a recurrent network computes, without its weights.

    It never changes. A bad field raises a ValueError or a TypeError that names it.

    >>> descriptor = RNNDescriptor("lstm", input_size=3, hidden_size=8, bidirectional=True)
    >>> descriptor.output_size, descriptor.weight_shapes["weight_ih_l0"]
    (16, (32, 3))

    Args:
        mode: "lstm", "gru" (PyTorch's form), "rnn_tanh", "rnn_relu", a `CellDescriptor`, or a cell
            from `@recurra.cell`.
        proj_size: the width to which the output is projected; 0 for no projection.
        heads: the blocks on the diagonal of each gate's recurrent matrix; only those are stored.
        bidirectional: True joins the directions by concatenation after every layer; "sum" adds them.
        reverse: a single direction that runs from the last step to the first. With "alternate" only
            layers 0, 2, 4 and so on do, as in a Keras stack with `go_backwards`.
        bias: which biases exist: "double", "input", "recurrent" or "none".
        dropout: a `DropoutDescriptor`, or a rate, for the outputs of all layers but the last, in training.
        input_dropout, recurrent_dropout: the same, with one mask for all of a row's steps, for each layer's
            input, and for what its recurrent matrix multiplies.
        weight_dropout: the same for the recurrent matrix itself (DropConnect).
        zoneout: the same, or one for each state: how often a unit keeps its old value. Inference takes
            that share of the old value.
        input_mode: "linear", or "skip" to give x itself to every gate of the first layer.
        dtype: the type of weights, inputs and outputs: "float32", "float64", "float16" or "bfloat16".
        math_dtype: the type of sums and states: float64 for float64, and otherwise float32.
        algo: how threads share the work: "auto", "standard", "persist_static" or "persist_dynamic".
        allow_tf32: permits faster arithmetic with errors up to 1e-3, in float32 inference.
        quantized: the matrices are int8, as after `RNN.quantize`.
    """

    mode: str | CellDescriptor | Cell
    input_size: int
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    proj_size: int = 0
    bidirectional: bool | str = False
    reverse: bool | str = False
    bias: str = "double"
    dropout: DropoutDescriptor | None = dataclasses.field(default=None, hash=False)  # it has state
    input_mode: str = "linear"
    dtype: str = "float32"
    math_dtype: str | None = None
    algo: str = "auto"
    allow_tf32: bool = False
    quantized: bool = False
    heads: int = 1
    input_dropout: DropoutDescriptor | None = dataclasses.field(default=None, hash=False)
    recurrent_dropout: DropoutDescriptor | None = dataclasses.field(default=None, hash=False)
    weight_dropout: DropoutDescriptor | None = dataclasses.field(default=None, hash=False)
    zoneout: Any = dataclasses.field(
        default=None, hash=False
    )  # becomes a tuple, with an entry for each state

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        if isinstance(self.mode, CellDescriptor):
            store("mode", next((name for name, cell in MODES.items() if cell == self.mode), self.mode))
        elif not isinstance(self.mode, Cell):
            if callable(self.mode):
                raise TypeError(
                    f"mode is {self.mode!r}; expected it under @recurra.cell(gates=..., states=...)"
                )
            store("mode", checks.choice("mode", self.mode, MODES))
        for field, most in (
            ("input_size", checks.MAX_WIDTH),
            ("hidden_size", checks.MAX_WIDTH),
            ("num_layers", MAX_LAYERS),
            ("heads", MAX_HEADS),
        ):
            store(field, checks.integer(field, getattr(self, field), 1, most))
        store("proj_size", checks.integer("proj_size", self.proj_size, 0, self.hidden_size - 1))
        if self.proj_size and (reason := self._against_projection()):
            raise ValueError(f"proj_size is {self.proj_size}; expected 0, as {reason}")
        if self.hidden_size % self.heads:
            raise ValueError(f"heads is {self.heads}; expected a divisor of hidden_size, {self.hidden_size}")
        for field, other in (("bidirectional", "sum"), ("reverse", "alternate")):
            value = getattr(self, field)
            is_text = isinstance(value, str)
            store(field, checks.choice(field, value, [other]) if is_text else checks.flag(field, value))
        for field in ("allow_tf32", "quantized"):
            store(field, checks.flag(field, getattr(self, field)))
        if self.reverse and self.bidirectional:
            raise ValueError(f"reverse is {self.reverse!r}; expected False for a bidirectional layer")
        for field, options in (("bias", BIASES), ("input_mode", ("linear", "skip")), ("algo", ALGOS)):
            store(field, checks.choice(field, getattr(self, field), options))
        if self.input_mode == "skip" and self.input_size != self.hidden_size:
            raise ValueError(
                f"input_size is {self.input_size}; expected hidden_size, {self.hidden_size}, for skip input"
            )
        for field in DROPOUTS:
            store(field, _dropout(field, getattr(self, field)))
        for field, plain in (("heads", 1), ("recurrent_dropout", None), ("weight_dropout", None)):
            if (
                not self.cell.recurrent
                and (value := getattr(self, field)) != plain
                and getattr(value, "p", 1)
            ):
                raise ValueError(
                    f"{field} is {value}; expected {plain}, as {self.cell} has no recurrent matrix"
                )
        store("zoneout", self._checked_zoneout())
        store("dtype", checks.float_type("dtype", self.dtype))
        store("math_dtype", checks.math_type(self.math_dtype, self.dtype))
        if self.quantized and self.dtype == "float64":
            raise ValueError("dtype is 'float64'; expected float32 or narrower, as quantized is True")

    def _against_projection(self) -> str:
        cell = self.cell
        if isinstance(cell, CellDescriptor) and cell.kind != "vanilla_lstm":
            return "only an LSTM is projected"
        if isinstance(cell, Cell) and (cell.uses("state", 0) or cell.uses("of")):
            return "a projected cell can use its output only through rh[k]"
        if isinstance(cell, Cell) and cell.uses("mean") and self.proj_size == 1:
            return "a cell with means needs a projection of at least 2"
        return "a projection would mix the heads" * (self.heads > 1)

    def _checked_zoneout(self) -> tuple[DropoutDescriptor | None, ...] | None:
        states = self.cell.state_count
        given = self.zoneout if isinstance(self.zoneout, tuple | list) else [self.zoneout] * states
        if len(given) != states:
            raise ValueError(f"zoneout has {len(given)} entries; expected one for each of {states} state(s)")
        chosen = tuple(_dropout("zoneout", each) for each in given)
        return chosen if any(chosen) else None

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

    @property
    def cell(self) -> CellDescriptor | Cell:
        return MODES[self.mode] if isinstance(self.mode, str) else self.mode

    @property
    def built_in(self) -> CellDescriptor:
        """`cell`, where it must be a built-in one."""
        if not isinstance(cell := self.cell, CellDescriptor):
            raise TypeError(f"mode is {cell}; expected a built-in cell")
        return cell

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.proj_size or self.hidden_size, *[self.hidden_size] * (self.cell.state_count - 1))

    @property
    def output_size(self) -> int:
        return self.state_sizes[0] * (2 if self.bidirectional is True else 1)

    @property
    def dropouts(self) -> dict[str, DropoutDescriptor]:
        """Those that are set, by their field's name, or as "zoneout<state>"."""
        named = {name: getattr(self, name) for name in DROPOUTS}
        named |= {f"zoneout{index}": each for index, each in enumerate(self.zoneout or ())}
        return {name: each for name, each in named.items() if each}

    @property
    def zoneout_rates(self) -> tuple[float, ...]:
        return tuple(each.p if each else 0.0 for each in self.zoneout or ())

    def reserve_masks(self) -> dict[str, Draw]:
        """One training call's draws. A mask's number is its layer or, inside the recurrence, its cell."""
        counts = {"dropout": self.num_layers - 1, "input_dropout": self.num_layers}
        cells = self.num_layers * self.directions
        draws = {name: each.reserve(counts.get(name, cells)) for name, each in self.dropouts.items()}
        return {name: draw for name, draw in draws.items() if draw}

    def runs_in_reverse(self, layer: int, direction: int) -> bool:
        return layer % 2 == 0 if self.reverse == "alternate" else bool(self.reverse or direction)

    def layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The weights of one direction of a layer, by their names without a suffix."""
        rows, recurrent = self.cell.gates_count * self.hidden_size, self.state_sizes[0] // self.heads
        shapes: dict[str, tuple[int, ...]] = {}
        if layer or self.input_mode == "linear":
            shapes["weight_ih"] = (rows, self.output_size if layer else self.input_size)
        shapes["weight_hh"] = (rows, recurrent)
        shapes.update(dict.fromkeys(BIASES[self.bias], (rows,)))
        if not self.cell.recurrent:
            shapes = {name: shape for name, shape in shapes.items() if not name.endswith("_hh")}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        return shapes | {name: (len(values) * self.hidden_size,) for name, values in self.cell.vectors}

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, under PyTorch's name and in PyTorch's order."""
        return {
            weight_name(name, layer, direction): shape
            for layer in range(self.num_layers)
            for direction in range(self.directions)
            for name, shape in self.layer_shapes(layer).items()
        }

    def first_values(self) -> Iterator[tuple[str, slice, float]]:
        """The parts of the weights that do not start at random: (weight, units, value)."""
        cells, hidden = itertools.product(range(self.num_layers), range(self.directions)), self.hidden_size
        for (layer, direction), (name, values) in itertools.product(cells, self.cell.vectors):
            for k, value in enumerate(values):
                if value is not None:
                    yield weight_name(name, layer, direction), slice(k * hidden, (k + 1) * hidden), value


def _dropout(field: str, value: Any) -> DropoutDescriptor | None:
    if isinstance(value, DropoutDescriptor | None):
        return value
    if not 0 <= (rate := checks.number(field, value)) <= 1:
        raise ValueError(f"{field} is {value}; expected 0 to 1")
    return DropoutDescriptor(rate)


def reset_lag(reverse: bool) -> int:
    """Step t starts from the reset state if step t + lag is marked.

    A mark parts its step from the one before. So one at step 0 replaces a forward direction's initial state,
    and means nothing to a reverse direction.
    """
    return int(reverse)


def input_names(descriptor: RNNDescriptor, states: int, reset_states: int) -> list[str]:
    """The inputs that have gradients, in the order in which every front end lists them."""
    names = ["x", *(f"state{i}" for i in range(states)), *(f"reset_state{i}" for i in range(reset_states))]
    return [*names, *(f"input.{name}" for name in descriptor.cell.inputs), *descriptor.weight_shapes]


def weight_name(name: str, layer: int, direction: int) -> str:
    return f"{name}_l{layer}{'_reverse' * direction}"


def to_fields(descriptor: RNNDescriptor) -> dict[str, Any]:
    """The descriptor as plain data, for JSON. A dropout shared with an earlier field is its name."""
    fields, first_names, saved = dataclasses.asdict(descriptor), dict[int, str](), dict[str, Any]()
    for name, each in descriptor.dropouts.items():
        first = first_names.setdefault(id(each), name)
        saved[name] = {"p": each.p, "state": each.state.tobytes().hex()} if first == name else first
    zoneout = descriptor.zoneout and [saved.get(f"zoneout{i}") for i in range(len(descriptor.zoneout))]
    return fields | {name: saved.get(name) for name in DROPOUTS} | {"zoneout": zoneout}


def from_fields(fields: dict[str, Any]) -> RNNDescriptor:
    restored: dict[str, DropoutDescriptor] = {}

    def dropout(name: str, saved: Any) -> DropoutDescriptor | None:
        if not isinstance(saved, dict):
            return restored[saved] if isinstance(saved, str) else _dropout(name, saved)
        restored[name] = DropoutDescriptor()
        if saved["p"]:
            restored[name].set(saved["p"], bytes.fromhex(saved["state"]))
        return restored[name]

    changed: dict[str, Any] = {name: dropout(name, fields.get(name)) for name in DROPOUTS}
    if isinstance(zoneout := fields.get("zoneout"), list):
        changed["zoneout"] = [dropout(f"zoneout{index}", saved) for index, saved in enumerate(zoneout)]
    if isinstance(mode := fields.get("mode"), dict):
        changed["mode"] = Cell.from_data(mode) if "operations" in mode else CellDescriptor(**mode)
    return RNNDescriptor(**fields | changed)
