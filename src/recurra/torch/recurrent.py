"""Drop-in subclasses of torch.nn's recurrent modules, and their like for any cell."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from recurra.descriptors.dropout import DropoutDescriptor
from recurra.descriptors.rnn import MODES, RNNDescriptor
from recurra.operators import arrays
from recurra.operators.rnn.recurrence import check_input_names
from recurra.torch import base
from recurra.torch.dispatch import Dispatching
from recurra.torch.spec import (
    CELL_OPTIONS,
    NO_TABLES,
    REGULARISERS,
    Tables,
    describe,
    descriptor_of,
    with_rates,
)


def _lengths_or_mask(lengths: Any, mask: Any) -> Any:
    """The two share a place among the tables, where their types tell them apart."""
    if lengths is not None and mask is not None:
        raise ValueError("lengths and mask are both given; expected one of them")
    if mask is not None:
        is_boolean = isinstance(mask, torch.Tensor) and mask.dtype is torch.bool
        if is_boolean or base.is_recorded() or base.is_transformed() or base.is_tracing():
            return torch.as_tensor(mask).bool()
        return torch.tensor(arrays.flags("mask", mask))
    if lengths is not None and (lengths := torch.as_tensor(lengths)).dtype is torch.bool:
        raise TypeError("lengths has type torch.bool; expected integers, or mask= in its place")
    return lengths


def _check_rates(keywords: dict[str, Any]) -> None:
    for name in (*REGULARISERS, "dropout"):
        given = keywords.get(name)
        if any(
            isinstance(p, DropoutDescriptor) for p in (given if isinstance(given, tuple | list) else [given])
        ):
            raise TypeError(
                f"{name} has a DropoutDescriptor; expected a rate, as PyTorch's seed decides the masks"
            )


def _regularises(descriptor: RNNDescriptor) -> bool:
    return any(each.p for name, each in descriptor.dropouts.items() if name != "dropout")


class _Extended(Dispatching):
    """One of torch.nn's modules, with our keywords on top."""

    def __init__(self, *arguments: Any, recompute: bool = False, algo: str = "auto", **keywords: Any) -> None:
        _check_rates(keywords)
        cell, rates = (
            {name: keywords.pop(name) for name in names if name in keywords}
            for names in (CELL_OPTIONS, REGULARISERS)
        )
        super().__init__(*arguments, **keywords)
        if recompute:
            self.recompute = True
        if cell or rates or algo != "auto":
            chosen = RNNDescriptor(MODES[self._fields()[0].lower()].replace(**cell), 1, 1, algo=algo, **rates)
            options = {name: getattr(chosen.cell, name) for name in cell}
            self._options = json.dumps(
                options | {name: with_rates(chosen)[name] for name in (*rates, "algo")}
            )
            self._draws_masks = _regularises(chosen)
            self._extends_cell = chosen.mode not in MODES or self._draws_masks
            self._add_peepholes()

    def _add_peepholes(self) -> None:
        model, hidden = next(self.parameters()), self._fields()[2]
        for name in describe(self._options, *self._fields())[1]:
            if name.startswith("peephole"):
                values = nn.init.uniform_(model.new_empty(3 * hidden), -(hidden**-0.5), hidden**-0.5)
                self.register_parameter(self._attributes([name])[0], nn.Parameter(values))

    def extra_repr(self) -> str:
        options = json.loads(self._options)
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in options.items() if v != "auto")


class _Sequences(Dispatching):
    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: Any
    bidirectional: Any
    proj_size: int
    batch_first: bool
    dropout: float
    _cell_inputs: tuple[str, ...] = ()

    def _fields(self) -> tuple[Any, ...]:
        return (
            self.mode,
            self.input_size,
            self.hidden_size,
            self.num_layers,
            self.bias,
            self.bidirectional,
            self.proj_size,
        )

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        reset_state: Any = None,
        all_states: bool = False,
        **inputs: Any,
    ) -> Any:
        """torch.nn's forward. The keywords are those of `recurra.RNN`; see docs/pytorch.md."""
        x, form, order = input, "batch_first" if self.batch_first else "sequence", None
        p = float(self.dropout) if self.training and self.num_layers > 1 else 0.0
        has_tables = lengths is not None or mask is not None or resets is not None
        is_plain = not (has_tables or reset_state is not None or all_states or p or inputs)
        if is_plain and (results := self._repeat(form, x, hx)):
            return results[0], results[1] if len(results) == 2 else tuple(results[1:])
        if isinstance(input, torch.fx.Proxy):
            inputs |= {"lengths": lengths, "mask": mask, "resets": resets, "reset_state": reset_state}
            return self.as_fx_node(input, hx, **({} if is_plain else inputs | {"all_states": all_states}))
        if mask is not None and "mask" in self._cell_inputs:  # the cell has taken that name
            inputs["mask"], mask = mask, None
        lengths = _lengths_or_mask(lengths, mask)
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths or mask is given; expected None, as a PackedSequence has its own")
            x, form, lengths, order = input.data, "packed", input.batch_sizes, input.sorted_indices
            resets = resets.data if isinstance(resets, PackedSequence) else resets
        resets = None if resets is None else torch.as_tensor(resets)
        given = self._in_order(inputs, x) if inputs or self._cell_inputs else ()
        results = self._compute(
            form, x, hx, Tables(lengths, order, resets, None, p), reset_state, all_states, given
        )
        if results is None:
            return super().forward(input, hx)
        y: Any
        y, *states = results
        if form == "packed":
            y = PackedSequence(y, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
            states = [y._replace(data=state) for state in states] if all_states else states
        return y, states[0] if len(states) == 1 else tuple(states)

    def _in_order(self, inputs: dict[str, Any], x: Any) -> list[Any]:
        check_input_names(self._cell_inputs, inputs)
        values = [inputs[name] for name in self._cell_inputs]
        values = [each.data if isinstance(each, PackedSequence) else each for each in values]
        return [torch.as_tensor(each, dtype=x.dtype, device=x.device) for each in values]


class _Layers(_Sequences, _Extended, nn.RNNBase):
    pass


class _Step(_Extended, nn.RNNCellBase):
    _mode = ""

    def _fields(self) -> tuple[Any, ...]:
        return (
            self._mode or f"RNN_{self.nonlinearity}",
            self.input_size,
            self.hidden_size,
            1,
            self.bias,
            False,
            0,
        )

    def _attributes(self, names: Sequence[str]) -> Sequence[str]:
        return [name[:-3] for name in names]  # without "_l0"

    def forward(self, input: Any, hx: Any = None) -> Any:
        if isinstance(input, torch.fx.Proxy):
            return self.as_fx_node(input, hx)
        is_known = self._mode or self.nonlinearity in ("tanh", "relu")  # torch.nn checks this only now
        results = is_known and (
            self._repeat("step", input, hx) or self._compute("step", input, hx, NO_TABLES)
        )
        if not results:
            return super().forward(input, hx)
        return results[1] if len(results) == 2 else (results[1], results[2])


class LSTM(_Layers, nn.LSTM):
    """`torch.nn.LSTM`, with the keywords `clipping`, `cell_clip`, `peepholes`, `coupled`,
    `gate_activations`, `algo`, `recompute` and the regularisers' rates on top.

    >>> y, (h, c) = LSTM(3, 8, peepholes=True)(torch.ones(10, 2, 3), lengths=[10, 4])
    >>> y.shape
    torch.Size([10, 2, 8])
    """

    stands_for = nn.LSTM


class GRU(_Layers, nn.GRU):
    """`torch.nn.GRU`, with the keywords of `LSTM` on top, except those of the cell state.

    >>> GRU(3, 8)(torch.ones(10, 2, 3), lengths=[10, 4])[0].shape
    torch.Size([10, 2, 8])
    """

    stands_for = nn.GRU


class RNN(_Layers, nn.RNN):
    """`torch.nn.RNN`, with the same keywords on top as `GRU`.

    >>> RNN(3, 8, nonlinearity="relu")(torch.ones(10, 2, 3))[0].shape
    torch.Size([10, 2, 8])
    """

    stands_for = nn.RNN


class LSTMCell(_Step, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same keywords on top as `LSTM`.

    >>> LSTMCell(3, 8, peepholes=True)(torch.ones(2, 3))[0].shape
    torch.Size([2, 8])
    """

    stands_for, _mode = nn.LSTMCell, "LSTM"


class GRUCell(_Step, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same keywords on top as `GRU`.

    >>> GRUCell(3, 8)(torch.ones(2, 3)).shape
    torch.Size([2, 8])
    """

    stands_for, _mode = nn.GRUCell, "GRU"


class RNNCell(_Step, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same keywords on top as `GRU`.

    >>> RNNCell(3, 8)(torch.ones(2, 3)).shape
    torch.Size([2, 8])
    """

    stands_for = nn.RNNCell


class Recurrent(_Sequences):
    """Layers of any cell, called as `torch.nn.GRU` is and with its parameters' names.

    `fields` are those of `recurra.RNNDescriptor`, with rates for its dropouts. A cell's inputs are keywords
    of the call.

    >>> from recurra.cells import slstm
    >>> y, (h, c, n, m) = Recurrent(slstm, 3, 8, heads=2)(torch.ones(10, 2, 3))
    >>> y.shape
    torch.Size([10, 2, 8])
    """

    _extends_cell = True

    def __init__(
        self, cell: Any, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool | str = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool | str = False,
        *, device: Any = None, dtype: Any = None, recompute: bool = False, **fields: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        _check_rates(fields | {"dropout": dropout})
        if unwanted := fields.keys() & {"quantized", "allow_tf32", "math_dtype"}:
            raise TypeError(
                f"{unwanted.pop()} is given; expected .to(), freeze or quantize to choose the types"
            )
        biases = bias if isinstance(bias, str) else "double" if bias else "none"
        fields["dropout"] = dropout
        d = RNNDescriptor(
            cell, input_size, hidden_size,
            num_layers=num_layers, bias=biases, bidirectional=bidirectional, **fields,
        )  # fmt: skip
        self.cell, self.mode, self.batch_first, self.recompute = d.mode, "", batch_first, recompute
        self.input_size, self.hidden_size, self.num_layers = d.input_size, d.hidden_size, d.num_layers
        self.bias, self.bidirectional, self.proj_size = bias, d.bidirectional, d.proj_size
        self.dropout, self._options = float(dropout), json.dumps(with_rates(d.replace(dropout=None)))
        self._cell_inputs, self._draws_masks = d.cell.inputs, _regularises(d)
        for name, shape in d.weight_shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As torch.nn does, except where the cell gives a vector's first value."""
        for parameter in self.parameters():
            parameter.uniform_(-(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for name, units, value in descriptor_of(self._options, torch.float32).first_values():
            self.tensor(name)[units] = value

    def flatten_parameters(self) -> None:
        """Nothing to do; models that had a torch.nn layer here often call it."""

    def extra_repr(self) -> str:
        usual = with_rates(RNNDescriptor(self.cell, self.input_size, self.hidden_size))
        fields = json.loads(self._options) | {"batch_first": self.batch_first, "dropout": self.dropout}
        changed = {k: v for k, v in fields.items() if v and k != "mode" and v != usual.get(k)}
        return f"{self.cell}, {self.input_size}, {self.hidden_size}" + "".join(
            f", {k}={v}" for k, v in changed.items()
        )
