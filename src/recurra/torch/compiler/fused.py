"""Running a region as one job, with weights that are packed once and checked at each call."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import TensorGuards
from torch.utils._pytree import tree_map

from recurra import graph
from recurra.runtime.call import PreparedCall, Signatures
from recurra.torch import base
from recurra.torch.compiler import layers
from recurra.torch.compiler.nodes import arguments_of, example, function_of, hint
from recurra.torch.compiler.regions import Region
from recurra.torch.compiler.rules import Call
from recurra.torch.compiler.translation import Translation, declare, numbers_of
from recurra.torch.kept import Kept, Patience
from recurra.torch.tensors import addresses, allocator, to_array

_MOST_PROGRAMS = 16  # for one set of weights. Most changes of size need no new one


class _Program(NamedTuple):
    fixed: list[Any]  # the inputs' sizes, strides and numbers that it was built for, other than symbolic ones
    program: Any
    results: list[Any]  # for each output: a tensor in the graph, sizes, or a constant tensor of PyTorch's


class _Warm(NamedTuple):
    suits: Callable[..., bool]
    call: PreparedCall
    makers: list[Callable[[], Any]]  # of each output
    written: list[int]  # which of them the job fills


def _strides_like(shape: Sequence[Any], like: Tensor) -> tuple[Any, ...]:
    """Without gaps, and with the axes in the order in which eager PyTorch would have them."""
    order = sorted(
        range(len(shape)), key=lambda axis: (-hint(like.stride(axis)), hint(like.shape[axis]) == 1)
    )
    return graph.ordered_strides(tuple(shape), order)


class _Packed:
    """All that is made from the present values of a region's weights."""

    def __init__(self, nodes: fx.Graph, weights: Sequence[Tensor], settings: Call) -> None:
        *self._nodes, self._outputs = nodes.nodes
        given = nodes.find_nodes(op="placeholder")
        self._inputs, self._weights = given[: len(given) - len(weights)], given[len(given) - len(weights) :]
        self._constants = {node: each.detach() for node, each in zip(self._weights, weights, strict=True)}
        self._settings, self._programs = settings, list[_Program]()
        self.panels = graph.Packed()
        self.warm = Signatures[_Warm]()

    def _computed(self, node: fx.Node) -> Any:
        if node not in self._constants:
            arguments, keywords = arguments_of(node, self._computed)
            self._constants[node] = function_of(node)(*arguments, **keywords)
        return self._constants[node]

    def _constant(self, node: fx.Node) -> Any:
        return tree_map(lambda each: graph.constant(to_array(each)), self._computed(node))

    def _build(self, inputs: Sequence[Any], fixed: list[Any]) -> _Program:
        builder = graph.Builder(packed=self.panels)
        given = {
            node: declare(builder, node, numbers_of(each))
            for node, each in zip(self._inputs, inputs, strict=True)
        }
        translation = Translation(set(self._weights), given.__getitem__, self._constant, self._settings)
        for node in self._nodes[len(self._inputs) + len(self._weights) :]:
            translation.add(node)
        outputs: Any = self._outputs.args[0]
        results = [
            self._computed(node) if translation.is_constant(node) else translation.value(node)
            for node in outputs
        ]
        tensors = [
            (y, example(node))
            for y, node in zip(results, outputs, strict=True)
            if isinstance(y, graph.Tensor)
        ]
        strides = [_strides_like(y.shape, like) for y, like in tensors]
        return _Program(fixed, builder.finish([y for y, _ in tensors], strides), results)

    def sized(self, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A program for these inputs' sizes, and its results."""
        varying, fixed = list[Any](), list[Any]()
        for node, value in zip(self._inputs, inputs, strict=True):
            if isinstance(value, Tensor) and (reason := base.without_kernel(value, any_type=True)):
                raise ValueError(reason)
            if isinstance(value, Tensor) and (value.dtype is not example(node).dtype or value.is_neg()):
                raise ValueError("a tensor is not as Dynamo expected it")
            for now, traced in zip(numbers_of(value), numbers_of(example(node)), strict=True):
                (varying if isinstance(traced, torch.SymInt) else fixed).append(now)
        # A program keeps the algorithms that suit its first sizes, so it serves only sizes near those.
        fixed += [each.numel().bit_length() // 2 for each in inputs if isinstance(each, Tensor)]
        for each in self._programs:
            if each.fixed == fixed and (sized := each.program.sized(varying)):
                return sized, each.results
        built = self._build(inputs, fixed)
        self._programs = [built, *self._programs[: _MOST_PROGRAMS - 1]]
        return built.program.sized(varying), built.results


_latest = weakref.WeakValueDictionary[tuple[int, ...], Kept[_Packed]]()  # by the weights' addresses


def _keep(nodes: fx.Graph, weights: Sequence[Tensor], allow_tf32: bool) -> Kept[_Packed]:
    """Dynamo may trace a model several times. Those graphs share their packed weights."""
    frozen = base.frozen_settings(weights)
    settings = Call("", allow_tf32 or bool(frozen and frozen.allow_tf32), bool(frozen and frozen.quantized))
    kept = Kept(weights, lambda: _Packed(nodes, weights, settings), may_sample=bool(frozen))
    key = tuple([each.data_ptr() for each in weights])
    if (other := _latest.get(key)) and other.is_current(weights):
        kept.packed.panels = other.packed.panels
    _latest[key] = kept
    return kept


def _prepare(kept: Kept[_Packed], inputs: Sequence[Any], tensors: Sequence[Tensor]) -> _Warm:
    sized, results = kept.packed.sized(inputs)
    layouts = iter(sized.outputs)

    def maker(result: Any) -> Callable[[], Any]:
        if isinstance(result, graph.Tensor):
            return allocator(next(layouts))
        if isinstance(result, Tensor):
            return result.clone
        sizes = torch.Size(map(sized.value, result)) if isinstance(result, tuple) else sized.value(result)
        return lambda: sizes

    written = [place for place, result in enumerate(results) if isinstance(result, graph.Tensor)]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return _Warm(
        guards.check, sized.prepare(base.threads(), around=kept.checking), [*map(maker, results)], written
    )


class _Owner:
    """One of the modules that share a region: Dynamo runs the same graph for all that are alike."""

    def __init__(self, patience: Patience) -> None:
        self.patience = patience
        self.kept: Any = None


class Fused:
    """Takes a region's inputs and then its weights, and returns its outputs."""

    def __init__(self, region: Region, allow_tf32: bool) -> None:
        self._nodes, inputs, _ = region.extract()
        self._count, self._allow_tf32 = len(inputs), allow_tf32
        self._is_tensor = [isinstance(example(node), Tensor) for node in inputs]
        plain = region.extract()[0]
        layers.run_on_kernels(plain, allow_tf32)
        self._plain = fx.GraphModule({}, plain).forward
        self._owners: dict[int, _Owner] = {}  # by the identity of the first weight
        self._orphaned = list[Patience]()

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._on_kernels(arguments[: self._count], arguments[self._count :])
        except ValueError as error:
            base.fall_back("A compiled region", error)
        return self._plain(*arguments)

    def _on_kernels(self, inputs: Sequence[Any], weights: Sequence[Tensor]) -> list[Any]:
        if base.is_transformed() or base.is_tracing():
            raise ValueError("it is under a mode or a function transform")
        owner = self._owners.get(id(weights[0]) if weights else 0) or self._adopt(weights)
        kept = owner.kept
        # The constants are views of the weights, so equal values at a new address need new ones too.
        watched = kept and kept.slots(weights)
        if (
            watched
            and watched is not kept.unchecked
            and (outputs := self._run(kept, inputs, weights, watched))
        ):
            owner.patience.uses += 1
            return outputs
        owner.kept = None
        if not owner.patience.allows_packing():
            raise ValueError("its weights change at nearly every call, so its layers run one by one")
        owner.kept = kept = _keep(self._nodes, weights, self._allow_tf32)
        return self._run(kept, inputs, weights, kept.unchecked)

    def _run(self, kept: Kept[_Packed], inputs: Sequence[Any], weights: Any, watched: list[int]) -> list[Any]:
        """Nothing if the weights have changed."""
        tensors = [each for each, is_tensor in zip(inputs, self._is_tensor, strict=True) if is_tensor]
        key = torch.get_num_threads(), *[getattr(each, "shape", each) for each in inputs]
        warm = kept.packed.warm.get(key)
        if not (warm and warm.suits(*tensors)):
            # Preparing may pack more, and other graphs would go on using that if a write were undone.
            if watched is not kept.unchecked and not kept.is_current(weights):
                return []
            warm = kept.packed.warm.keep(key, _prepare(kept, inputs, tensors))
        outputs = [make() for make in warm.makers]
        has_changed = warm.call.run(
            *watched, *addresses(*tensors, *[outputs[place] for place in warm.written])
        )
        return [] if has_changed else outputs

    def _adopt(self, weights: Sequence[Tensor]) -> _Owner:
        """A module that gets new parameters for each call is the same one, and uses up its patience."""
        owners, orphaned, key = self._owners, self._orphaned, id(weights[0]) if weights else 0
        owner = owners[key] = _Owner(orphaned.pop() if orphaned else Patience())
        if weights:
            weakref.finalize(weights[0], _forget, weakref.ref(self), key).atexit = False
        return owner


def _forget(reference: Callable[[], Fused | None], key: int) -> None:
    if (fused := reference()) and (owner := fused._owners.pop(key, None)):
        fused._orphaned[:] = [owner.patience]
