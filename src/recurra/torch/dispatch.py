"""What runs a recurrent module's call: kernels, our operator, ordinary operations, or torch.nn's forward."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.descriptors.checks import MAX_WIDTH
from recurra.descriptors.rnn import MAX_LAYERS
from recurra.torch import base, cuda, lowering
from recurra.torch.autograd import call_type, recurrence
from recurra.torch.module_calls import ModuleCalls, Runner, runner_of
from recurra.torch.spec import Spec, Tables, describe, frozen_stack_of

_AUTOCAST_WORK = 1 << 14  # tokens times units, below which casting the weights costs more than it saves
# x; its states and inputs; the weights; and the types in which torch.nn returns the output, the first state
# and the others.
type _Operands = tuple[Any, list[Any], list[Tensor], list[Any]]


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
        """As in `spec.Fields`."""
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
        if torch.compiler.is_dynamo_compiling() and not base.is_exporting():  # noqa: SIM102
            if isinstance(self, torch.nn.RNNBase) and self.weight_hh_l0.device.type == cuda.DEVICE:
                return _outside_the_graph(super().forward, input, hx)
        return super().forward(input, hx)

    def _calls(self) -> ModuleCalls:
        if not self._kept:
            vars(self)["_kept"] = ModuleCalls()
        return self._kept

    def pack(self) -> None:
        (network, names), frozen = describe(self._options, *self._fields()), self._frozen
        if frozen and not base.without_kernel(*(weights := self._weights(names))):
            stack = frozen_stack_of(network, weights[0].dtype, frozen.allow_tf32, frozen.quantized)
            self._calls().pack(stack, weights, may_sample=True)

    def _signature(self, form: str, x: Tensor, hx: Any) -> tuple[Any, ...]:
        """All that decides a plain call, apart from the forms of its tensors."""
        return (
            form, x.shape, hx is None, self._fields(), self.recompute, self._draws_masks and self.training,
            torch.is_grad_enabled(), torch.get_num_threads(),
        )  # fmt: skip

    def _repeat(self, form: str, x: Any, hx: Any) -> Sequence[Tensor] | None:
        """The output and the states, if `_compute` has had a plain call just like this one."""
        if torch.compiler.is_compiling() or type(x) is not Tensor or not self._kept or base.is_watched():
            return None
        return self._kept.repeat(self._signature(form, x, hx), x, hx, self._parameters)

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
        others, weights = [*state, *restart, *inputs], self._weights(names)
        taped = torch.is_grad_enabled() and any(
            [getattr(t, "requires_grad", False) for t in (x, *others, *weights)]
        )
        is_packed = self._frozen is not None and not (is_special or taped or draws or tables.p)
        (given, others, weights, types), reason = self._operands(
            spec, x, others, weights, is_packed, is_extended
        )
        reason = "it is being exported" if is_special and base.is_exported() else reason
        if reason and not is_extended:
            self.fall_back(reason)
            return None
        tensors = [given, *others, *weights]
        results: Sequence[Tensor]
        try:
            if reason or (is_special and base.is_transformed()):
                self.fall_back(reason or "it is under a function transform")
                results = lowering.run(spec, tables, *tensors)
            else:
                if tables.p or spec.regularises:
                    seed = torch.randint(1 << 62, (), device=cuda.seed_device(given))
                    tables = Tables(tables.lengths, tables.order, tables.resets, seed, tables.p)
                if base.is_recorded():
                    results = recurrence(tensors, *tables, _as_json(*spec), taped)[:-1]
                else:
                    spec = spec._replace(eager=True, narrow_states=types[0] is types[2] is given.dtype)
                    results = self._on_kernels(spec, tensors, tables, taped, is_packed, hx)
        except (TypeError, ValueError) as error:
            if is_extended:
                raise
            self.fall_back(str(error))
            return None
        wanted = [types[min(index, 2)] for index in range(len(results))]
        return [
            each if each.dtype is kind else each.to(kind) for each, kind in zip(results, wanted, strict=True)
        ]

    def _operands(
        self, spec: Spec, x: Any, others: list[Any], weights: list[Any], is_packed: bool, is_extended: bool
    ) -> tuple[_Operands, str]:
        """Also why no kernel takes them, or nothing."""
        types = [getattr(x, "dtype", None)] * 3
        if torch.is_autocast_enabled("cpu") and not base.without_kernel(*weights) and isinstance(x, Tensor):
            x, others, types = self._autocast(spec.form, x, others, weights[0].dtype)
            is_cast = x.is_floating_point() and torch.float64 not in (x.dtype, weights[0].dtype)
            weights = [each.to(x.dtype) for each in weights] if is_cast and not is_packed else weights
            reason = base.without_kernel(x, *[] if is_cast else weights)
            reason = reason or (base.without_kernel(*others) if others else "")
        else:
            reason = base.without_kernel(x, *others, *weights)
        if reason and isinstance(x, Tensor) and x.device.type == cuda.DEVICE:
            reason = cuda.against(spec.network, is_extended, x.device)
            if not reason:
                x, others, weights = cuda.autocast(x, others, weights)
                reason, types = cuda.without_kernel(x, others, weights), [x.dtype] * 3
        return (x, others, weights, types), reason

    def _on_kernels(
        self, spec: Spec, tensors: list[Tensor], tables: Tables, taped: bool, is_packed: bool, hx: Any
    ) -> Sequence[Tensor]:
        run: Runner | None
        if call_type(tensors[0]) is cuda.Call:
            run = runner_of(cuda.Call(spec, tensors, tables, taped), taped)
            results, run = run(tensors) or (), None if torch.is_autocast_enabled(cuda.DEVICE) else run
        else:
            results, run = self._calls().run(
                spec, tensors, tables, taped, self._frozen if is_packed else None
            )
        is_plain = tables.lengths is tables.resets is tables.seed is None and not (
            spec.all_states or spec.inputs
        )
        if run and is_plain and base.is_ordinary():
            names = self._attributes(describe(self._options, *self._fields())[1])
            self._calls().remember(self._signature(spec.form, tensors[0], hx), tensors, names, run)
        return results

    def _autocast(
        self, form: str, x: Tensor, others: list[Any], weight_type: torch.dtype
    ) -> tuple[Tensor, list[Any], list[Any]]:
        """Short calls stay in float32. States are rounded only as they are returned."""
        if not x.is_floating_point() or torch.float64 in (x.dtype, weight_type):
            return x, others, [x.dtype] * 3
        (mode, _, hidden, *_, projected), low = self._fields(), torch.get_autocast_dtype("cpu")
        is_fused = mode == "LSTM" and form not in ("packed", "step") and not projected
        carried = low if is_fused else torch.promote_types(low, getattr([x, *others][-1], "dtype", low))
        output = low if projected or mode.startswith("RNN") else carried
        is_long = x.numel() // self.input_size * hidden >= _AUTOCAST_WORK  # type: ignore[operator]
        others = [each.float() if _is_narrow(each) else each for each in others]
        return x.to(low if is_long else weight_type), others, [output, output, carried]
