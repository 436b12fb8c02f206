"""What runs a recurrent module's call: kernels, our operator, ordinary operations, or torch.nn's forward."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from recurra.descriptors.checks import MAX_WIDTH
from recurra.descriptors.rnn import MAX_LAYERS
from recurra.operators.rnn.engine import engine_for
from recurra.operators.rnn.snapshot import Snapshot
from recurra.runtime.openmp import default_team
from recurra.torch import base, bridge, cuda, lowering
from recurra.torch.autograd import Recurrence, bridge_for, recurrence
from recurra.torch.bridge import Packed, Spec, Tables
from recurra.torch.networks import describe, descriptor_of
from recurra.torch.shortcut import shortcut_for

_AUTOCAST_WORK = 1 << 14  # tokens times units, below which casting the weights costs more than it saves
# x; its states and inputs; the weights, or none if a snapshot stands for them; and the types in which
# torch.nn returns the output, the first state and the others.
_Operands: TypeAlias = tuple[Any, list[Any], list[Tensor], list[Any]]


@torch.compiler.assume_constant_result
def _as_json(*fields: Any) -> str:
    return json.dumps(fields)


def _parts(state: Any) -> list[Any]:
    return [] if state is None else list(state) if isinstance(state, (tuple, list)) else [state]


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4


@torch.compiler.disable(reason="cuDNN runs this layer; give it an algo to have it in the graph")
def _outside_the_graph(forward: Any, *arguments: Any) -> Any:
    return forward(*arguments)


class Dispatching(base.Accelerated):
    recompute = False
    _options = "{}"  # the descriptor's fields that torch.nn lacks, as JSON
    _extends_cell = False  # it computes what torch.nn's class cannot
    _draws_masks = False  # in training, apart from the dropout between layers

    def _fields(self) -> tuple[Any, ...]:
        """As in `networks.Fields`."""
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

    def forward(self, input: Any, hx: Any = None) -> Any:
        """torch.nn's. torch.compile would unroll a layer's steps, so it is kept from one that cuDNN runs."""
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():  # noqa: SIM102
            if isinstance(self, torch.nn.RNNBase) and self.weight_hh_l0.device.type == cuda.DEVICE:
                return _outside_the_graph(super().forward, input, hx)
        return super().forward(input, hx)

    def pack(self) -> None:
        """`packed` maps types to snapshots: the weights' own first, and any that autocast asks for."""
        if self._frozen:
            weights = self._weights(describe(self._options, *self._fields())[1])
            packed = {} if base.without_kernel(*weights) else {weights[0].dtype: self._snapshot(weights)}
            self._frozen.packed = packed

    def _snapshot(self, weights: list[Tensor]) -> Packed:
        assert self._frozen
        network, names = describe(self._options, *self._fields())
        descriptor = descriptor_of(network, weights[0].dtype)
        engine = engine_for(
            descriptor.replace(allow_tf32=self._frozen.allow_tf32, quantized=self._frozen.quantized)
        )
        bridge.check_weights(engine, weights)
        arrays = {name: base.to_array(each.contiguous()) for name, each in zip(names, weights, strict=True)}
        return Packed(engine, Snapshot(engine.network, arrays, default_team(), base.threads()))

    def _take_shortcut(self, form: str, x: Any, hx: Any) -> list[Tensor] | None:
        if not base.is_ordinary() or type(x) is not Tensor or not x.is_cpu:
            return None
        frozen, dtype, engine, addresses = self._frozen, x.dtype, None, ()
        if frozen:
            if next(iter(frozen.packed or ()), None) is not dtype:
                return None
            engine, snapshot = frozen.packed[dtype]
            addresses = snapshot.addresses
        elif self._is_training() or (self._draws_masks and self.training):
            return None
        shortcut = shortcut_for(self._options, self._fields(), form, x.shape, dtype, base.threads(), engine)
        return shortcut(x, hx, self._parameters, addresses) if shortcut else None

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and any(
            [p is not None and p.requires_grad for p in self._parameters.values()]
        )

    def _compute(
        self, form: str, x: Any, hx: Any, tables: Tables,
        reset_state: Any = None, all_states: bool = False, inputs: Sequence[Any] = (),
    ) -> list[Tensor] | None:  # fmt: skip
        """The output and the states, or None if torch.nn's forward should run, if only to raise its error."""
        network, names = describe(self._options, *self._fields())
        state, restart = _parts(hx), _parts(reset_state)
        draws = self._draws_masks and self.training
        spec = Spec(network, form, len(state), len(restart), all_states, self.recompute, len(inputs), draws)
        is_extended = self._extends_cell or all_states or tables.resets is not None or bool(restart)
        is_extended = is_extended or (tables.lengths is not None and form != "packed")
        is_special = base.is_recorded() or base.is_transformed() or base.is_tracing()
        snapshots = None if is_special else self._snapshots()
        (x, others, weights, types), reason = self._operands(
            spec, x, [*state, *restart, *inputs], names, snapshots, is_extended
        )
        reason = "it is being exported" if is_special and base.is_exported() else reason
        if reason and not is_extended:
            self.fall_back(reason)
            return None
        if _is_narrow(x):  # below here, states are in the type of sums
            others = [each.float() if _is_narrow(each) else each for each in others]
        try:
            if reason or (is_special and base.is_transformed()):
                self.fall_back(reason or "it is under a function transform")
                results = lowering.run(spec, [x, *others, *(weights or self._weights(names))], tables)
            else:
                packed = snapshots[x.dtype] if snapshots and not weights else None
                results = self._on_kernels(spec, [x, *others, *weights], tables, packed)
        except (TypeError, ValueError) as error:
            if is_extended:
                raise
            self.fall_back(str(error))
            return None
        wanted = [types[min(index, 2)] for index in range(len(results))]
        return [
            each if each.dtype is kind else each.to(kind) for each, kind in zip(results, wanted, strict=True)
        ]

    def _snapshots(self) -> Any:
        if self._frozen and self._frozen.packed is None:
            self.pack()
        return self._frozen and self._frozen.packed

    def _operands(
        self, spec: Spec, x: Any, others: list[Any], names: Sequence[str], snapshots: Any, is_extended: bool
    ) -> tuple[_Operands, str]:
        """Also why no kernel takes them, or nothing."""
        dtype, autocasts = getattr(x, "dtype", None), torch.is_autocast_enabled("cpu")
        has_snapshot = snapshots and dtype is next(iter(snapshots)) and not autocasts
        weights, types = [] if has_snapshot else self._weights(names), [dtype] * 3
        if autocasts and not base.without_kernel(*weights) and isinstance(x, Tensor):
            x, others, weights, types = self._autocast(spec.form, x, others, weights, snapshots)
            reason = base.without_kernel(x, *weights) or (base.without_kernel(*others) if others else "")
        else:
            reason = base.without_kernel(x, *others, *weights)
        if reason and isinstance(x, Tensor) and x.device.type == cuda.DEVICE:
            reason = cuda.against(spec.network, is_extended, x.device)
            if not reason:
                x, others, weights = cuda.autocast(x, others, weights or self._weights(names))
                reason, types = cuda.without_kernel(x, others, weights), [x.dtype] * 3
        return (x, others, weights, types), reason

    def _on_kernels(
        self, spec: Spec, tensors: list[Tensor], tables: Tables, packed: Packed | None
    ) -> list[Tensor]:
        if packed:
            return base.without_gradient(
                lambda: bridge.forward(spec, tensors, tables, False, packed)[0], tensors
            )
        if tables.p or spec.regularises:
            seed = torch.randint(1 << 62, (), device=cuda.seed_device(tensors[0]))
            tables = Tables(tables.lengths, tables.order, tables.resets, seed, tables.p)
        taped = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
        if base.is_recorded():
            return list(recurrence(tensors, *tables, _as_json(*spec), taped)[:-1])
        if not taped:
            return bridge_for(tensors[0]).forward(spec, tensors, tables, taped=False)[0]
        if self._frozen:  # on a GPU, where it has no snapshot
            return base.without_gradient(lambda: self._on_kernels(spec, tensors, tables, None), tensors)
        return list(Recurrence.apply(spec, tables, *tensors))

    def _autocast(
        self, form: str, x: Tensor, others: list[Any], weights: list[Tensor], snapshots: Any
    ) -> _Operands:
        """Short calls stay in float32. States are rounded only as they are returned."""
        if not x.is_floating_point() or torch.float64 in (x.dtype, weights[0].dtype):
            return x, others, weights, [x.dtype] * 3
        (mode, _, hidden, *_, projected), low = self._fields(), torch.get_autocast_dtype("cpu")
        is_fused = mode == "LSTM" and form not in ("packed", "step") and not projected
        carried = low if is_fused else torch.promote_types(low, getattr([x, *others][-1], "dtype", low))
        output = low if projected or mode.startswith("RNN") else carried
        is_long = x.numel() // self.input_size * hidden >= _AUTOCAST_WORK  # type: ignore[operator]
        working = low if is_long else weights[0].dtype
        if not snapshots:
            weights = [each.to(working) for each in weights]
        else:
            if working not in snapshots:
                snapshots[working] = self._snapshot([each.to(working) for each in weights])
            weights = []
        others = [each.float() if _is_narrow(each) else each for each in others]
        return x.to(working), others, weights, [output, output, carried]
