"""Drop-in subclasses of torch.nn's recurrent modules."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from recurra.descriptors.cell import CellDescriptor
from recurra.descriptors.checks import MAX_WIDTH
from recurra.descriptors.rnn import MAX_LAYERS, MODES, RNNDescriptor, to_fields
from recurra.runtime.openmp import default_team
from recurra.stack.engine import Snapshot
from recurra.torch import base, bridge, lowering
from recurra.torch.autograd import Recurrence, recurrence
from recurra.torch.bridge import Spec, Tables
from recurra.torch.shortcut import TensorShortcut

_CELL_OPTIONS = ("clipping", "cell_clip", "peepholes", "coupled", "gate_activations")


@functools.lru_cache(256)
def _describe_cached(
    options: str,
    mode: str,
    inputs: int,
    hidden: int,
    layers: int,
    bias: bool,
    bidirectional: bool,
    projected: int,
) -> tuple[str, tuple[str, ...]]:
    fields = json.loads(options)
    cell = MODES[mode.lower()].replace(**{name: fields.pop(name) for name in _CELL_OPTIONS if name in fields})
    descriptor = RNNDescriptor(
        cell, inputs, hidden, num_layers=layers, proj_size=projected,
        bidirectional=bool(bidirectional), bias="double" if bias else "none", **fields,
    )  # fmt: skip
    return json.dumps(to_fields(descriptor)), tuple(descriptor.weight_shapes)


@torch.compiler.assume_constant_result
def _describe(*fields: Any) -> tuple[str, tuple[str, ...]]:
    """A module's network as JSON, and its weights' names."""
    return _describe_cached(*fields)


@torch.compiler.assume_constant_result
def _as_json(*fields: Any) -> str:
    return json.dumps(fields)


def _parts(state: Any) -> list[Any]:
    return [] if state is None else list(state) if isinstance(state, (tuple, list)) else [state]


@functools.lru_cache(1024)
def _shortcut(
    options: str,
    fields: tuple[Any, ...],
    form: str,
    shape: torch.Size,
    dtype: torch.dtype,
    threads: int,
    live: bool,
) -> TensorShortcut | None:
    if dtype not in base.TYPES or len(shape) != (2 if form == "step" else 3) or not all(shape):
        return None
    return TensorShortcut(_describe_cached(options, *fields)[0], form, shape, dtype, threads, live)


class _Recurrent(base.Accelerated):
    """Chooses what runs a call: kernels, our operator, ordinary operations, or torch.nn's own forward."""

    recompute = False
    _options = "{}"
    _extends_cell = False

    def __init__(self, *arguments: Any, recompute: bool = False, algo: str = "auto", **keywords: Any) -> None:
        cell = {name: keywords.pop(name) for name in _CELL_OPTIONS if name in keywords}
        super().__init__(*arguments, **keywords)
        if recompute:
            self.recompute = True
        if cell or algo != "auto":
            chosen: CellDescriptor = MODES[self._fields()[0].lower()].replace(**cell)
            self._options = json.dumps({name: getattr(chosen, name) for name in cell} | {"algo": algo})
            self._extends_cell = chosen not in MODES.values()
            self._add_peepholes()

    def _add_peepholes(self) -> None:
        model, hidden = next(self.parameters()), self._fields()[2]
        for name in _describe(self._options, *self._fields())[1]:
            if name.startswith("peephole"):
                values = nn.init.uniform_(model.new_empty(3 * hidden), -(hidden**-0.5), hidden**-0.5)
                self.register_parameter(self._attributes([name])[0], nn.Parameter(values))

    def _fields(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _attributes(self, names: Sequence[str]) -> Sequence[str]:
        """What this module calls the weights."""
        return names

    def _weights(self, names: Sequence[str]) -> list[Any]:
        return [self.tensor(name) for name in self._attributes(names)]

    @staticmethod
    def gains(module: Any) -> bool:
        widths = module.input_size, module.hidden_size
        return min(widths) > 0 and max(widths) <= MAX_WIDTH and getattr(module, "num_layers", 1) <= MAX_LAYERS

    def needs_recurra(self) -> bool:
        return self._extends_cell

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(
            f", {k}={v}" for k, v in json.loads(self._options).items() if v != "auto"
        )

    def pack(self) -> None:
        network, names = _describe(self._options, *self._fields())
        weights = self._weights(names)
        if self._frozen and not base.without_kernel(*weights):
            engine = bridge.engine_of(network, weights[0].dtype)
            bridge.check_weights(engine, weights)
            copies = {name: base.to_array(weight).copy() for name, weight in zip(names, weights, strict=True)}
            self._frozen.packed = weights[0].dtype, Snapshot(engine, copies, default_team(), base.threads())

    def _take_shortcut(self, form: str, x: Any, hx: Any) -> list[Tensor] | None:
        if not base.is_ordinary() or type(x) is not Tensor:
            return None
        frozen, dtype, packed = self._frozen, x.dtype, ()
        if frozen:
            if not frozen.packed or frozen.packed[0] is not dtype:
                return None
            packed = frozen.packed[1].addresses
        elif self._is_training():
            return None
        shortcut = _shortcut(self._options, self._fields(), form, x.shape, dtype, base.threads(), not frozen)
        return shortcut(x, hx, self._parameters, packed) if shortcut else None

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and any(
            [p is not None and p.requires_grad for p in self._parameters.values()]
        )

    def _compute(
        self, form: str, x: Any, hx: Any, tables: Tables, reset_state: Any = None, all_states: bool = False
    ) -> list[Tensor] | None:
        """The output and the states, or None if torch.nn's forward should run, if only to raise its error."""
        network, names = _describe(self._options, *self._fields())
        state, restart = _parts(hx), _parts(reset_state)
        spec = Spec(network, form, len(state), len(restart), all_states, self.recompute)
        given, packed = [x, *state, *restart], None
        is_extended = self._extends_cell or all_states or tables.resets is not None or bool(restart)
        is_extended = is_extended or (tables.lengths is not None and form != "packed")
        is_special = base.is_recorded() or base.is_transformed() or base.is_tracing()
        if self._frozen and not is_special:
            if not self._frozen.packed:
                self.pack()
            packed = self._frozen.packed
        tensors = (
            given if packed and getattr(x, "dtype", None) is packed[0] else [*given, *self._weights(names)]
        )

        types = None
        if torch.is_autocast_enabled("cpu") and all(isinstance(t, Tensor) and t.is_cpu for t in tensors):
            types = self._autocast_types(form, given)
            tensors = [t.float() if t.is_floating_point() and t.element_size() < 4 else t for t in tensors]
        reason = (
            "it is being exported" if is_special and base.is_exported() else base.without_kernel(*tensors)
        )
        if reason and not is_extended:
            self.fall_back(reason)
            return None
        try:
            if reason or (is_special and base.is_transformed()):
                self.fall_back(reason or "it is under a function transform")
                results = lowering.run(
                    spec, [*tensors[: len(given)], *(tensors[len(given) :] or self._weights(names))], tables
                )
            else:
                results = self._on_kernels(
                    spec, tensors, tables, packed if len(tensors) == len(given) else None
                )
        except (TypeError, ValueError) as error:
            if is_extended:
                raise
            self.fall_back(str(error))
            return None
        return [result.to(dtype) for result, dtype in zip(results, types, strict=False)] if types else results

    def _on_kernels(self, spec: Spec, tensors: list[Tensor], tables: Tables, packed: Any) -> list[Tensor]:
        if packed:
            return base.without_gradient(
                lambda: bridge.forward(spec, tensors, tables, False, packed[1].slots)[0], tensors
            )
        if tables.p:
            tables = Tables(
                tables.lengths,
                tables.order,
                tables.resets,
                torch.randint(1 << 62, (), device="cpu"),
                tables.p,
            )
        taped = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
        if base.is_recorded():
            return list(recurrence(tensors, *tables, _as_json(*spec), taped)[:-1])
        if taped:
            return list(Recurrence.apply(spec, tables, *tensors))
        return bridge.forward(spec, tensors, tables, taped=False)[0]

    def _autocast_types(self, form: str, given: list[Tensor]) -> list[torch.dtype] | None:
        """The types in which torch.nn returns the output and the states. We compute in float32."""
        if given[0].dtype is torch.float64:
            return None
        mode, projected, low = self._fields()[0], self._fields()[-1], torch.get_autocast_dtype("cpu")
        is_fused = mode == "LSTM" and form not in ("packed", "step") and not projected
        carried = low if is_fused else torch.promote_types(low, given[-1].dtype)
        output = low if projected or mode.startswith("RNN") else carried
        return [output, output, carried]


class _Layers(_Recurrent, nn.RNNBase):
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
        resets: Any = None,
        reset_state: Any = None,
        all_states: bool = False,
    ) -> Any:
        """torch.nn's forward. The keywords are those of `recurra.RNN`; see docs/pytorch.md."""
        x, form, order = input, "batch_first" if self.batch_first else "sequence", None
        p = float(self.dropout) if self.training and self.num_layers > 1 else 0.0
        is_plain = lengths is None and resets is None and reset_state is None and not (all_states or p)
        if is_plain and (results := self._take_shortcut(form, x, hx)):
            return results[0], results[1] if len(results) == 2 else (results[1], results[2])
        if isinstance(input, torch.fx.Proxy):
            extras = {
                "lengths": lengths,
                "resets": resets,
                "reset_state": reset_state,
                "all_states": all_states,
            }
            return self.as_fx_node(input, hx, **({} if is_plain else extras))
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths is given; expected None, as a PackedSequence has its own")
            x, form, lengths, order = input.data, "packed", input.batch_sizes, input.sorted_indices
            resets = resets.data if isinstance(resets, PackedSequence) else resets
        lengths, resets = (None if table is None else torch.as_tensor(table) for table in (lengths, resets))
        results = self._compute(form, x, hx, Tables(lengths, order, resets, None, p), reset_state, all_states)
        if results is None:
            return super().forward(input, hx)
        y: Any
        y, *states = results
        if form == "packed":
            y = PackedSequence(y, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
            states = [y._replace(data=state) for state in states] if all_states else states
        return y, states[0] if len(states) == 1 else tuple(states)


class _Step(_Recurrent, nn.RNNCellBase):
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
        if self._is_training() and not (self._extends_cell or self._frozen or base.is_transformed()):
            self.fall_back("one step cannot repay what a Python function costs under autograd")
            return super().forward(input, hx)
        is_known = self._mode or self.nonlinearity in ("tanh", "relu")  # torch.nn checks this only now
        results = is_known and (
            self._take_shortcut("step", input, hx) or self._compute("step", input, hx, _NO_TABLES)
        )
        if not results:
            return super().forward(input, hx)
        return results[1] if len(results) == 2 else (results[1], results[2])


_NO_TABLES = Tables(None, None, None, None, 0.0)


class LSTM(_Layers, nn.LSTM):
    """`torch.nn.LSTM`, with the keywords `clipping`, `cell_clip`, `peepholes`, `coupled`,
    `gate_activations`, `algo` and `recompute` on top.

    >>> y, (h, c) = LSTM(3, 8, peepholes=True)(torch.ones(10, 2, 3), lengths=[10, 4])
    >>> y.shape
    torch.Size([10, 2, 8])
    """

    stands_for = nn.LSTM


class GRU(_Layers, nn.GRU):
    """`torch.nn.GRU`, with the keywords `clipping`, `gate_activations`, `algo` and `recompute` on top."""

    stands_for = nn.GRU


class RNN(_Layers, nn.RNN):
    """`torch.nn.RNN`, with the same keywords on top as `GRU`."""

    stands_for = nn.RNN


class LSTMCell(_Step, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same keywords on top as `LSTM`."""

    stands_for, _mode = nn.LSTMCell, "LSTM"


class GRUCell(_Step, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same keywords on top as `GRU`."""

    stands_for, _mode = nn.GRUCell, "GRU"


class RNNCell(_Step, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same keywords on top as `GRU`."""

    stands_for = nn.RNNCell
