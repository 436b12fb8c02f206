"""The recurrent operator as a JAX primitive: how it runs, is differentiated, and is batched."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from recurra.cpu.rnn.stack import Stack
from recurra.operators.rnn.prepared import Prepared, prepare
from recurra.operators.rnn.recurrence import Options, Recurrence
from recurra.runtime import machine
from recurra.runtime.buffers import Layout
from recurra.runtime.memory import address, prefer_huge_pages

Arrays = dict[str, jax.Array]


class _Spec(NamedTuple):
    """What a call computes, whatever its arrays' shapes."""

    stack: Stack
    options: Options
    names: tuple[str, ...]  # of its inputs

    def operator(self, arrays: Sequence[Any]) -> Recurrence:
        return Recurrence(self.stack, _layouts(dict(zip(self.names, arrays, strict=True))), self.options)

    def taped(self) -> "_Spec":
        return self._replace(options=self.options._replace(tape="keep"))

    def row_axis(self, name: str) -> int | None:
        """The batch's axis in an input or a result."""
        if name in ("x", "y", "mask", "resets") or name.startswith("input."):
            return int(self.options.form == "sequence")
        if name in self.stack.weight_shapes or name == "draws":
            return None
        return {"lengths": 0, "every": 2}.get(name.rstrip("0123456789"), 1)


def _layouts(arrays: Mapping[str, Any]) -> dict[str, Layout]:
    layouts = {name: Layout.dense(each.shape, each.dtype.name) for name, each in arrays.items()}
    if draws := layouts.get("draws"):  # it comes in halves
        layouts["draws"] = Layout.dense((draws.shape[0], draws.shape[1] // 2), "uint64")
    return layouts


def _launch(
    prepare_for: Callable[[int], Prepared], given: Sequence[jax.Array], results: Mapping[str, Layout]
) -> list[jax.Array]:
    """Have XLA run a prepared call on its own buffers. `prepare_for` takes a thread count."""
    prepared_for, sizes = functools.cache(prepare_for), [layout.nbytes for layout in results.values()]

    def run(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        addresses = [address(each.__array__()) for each in (*inputs, *outputs)]
        for start, size in zip(addresses[len(inputs) :], sizes, strict=True):
            prefer_huge_pages(start, size)
        with machine.OwnThreads() as threads:
            if prepared_for(threads).call.run(*addresses):
                raise ValueError("a length is out of range; expected lengths from 0 to the number of steps")

    shapes = [jax.ShapeDtypeStruct(layout.shape, layout.dtype) for layout in results.values()]
    return buffer_callback(run, shapes, vmap_method="sequential")(*given)


def _forward(*arrays: jax.Array, spec: _Spec) -> list[jax.Array]:
    operator = spec.operator(arrays)
    return _launch(
        functools.partial(prepare, spec.stack, operator.inputs, spec.options), arrays, operator.results
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(spec: _Spec, *arrays: jax.Array) -> list[jax.Array]:
    return _forward(*arrays, spec=spec)


def _forward_with_tape(spec: _Spec, *primals: Any) -> tuple[list[jax.Array], Any]:
    arrays = [each.value for each in primals]
    *results, tape = _forward(*arrays, spec=spec.taped())
    # Residuals are arrays, so the names of the gradients wanted travel as the keys of an empty tree.
    wanted = {name: None for name, each in zip(spec.names, primals, strict=True) if each.perturbed}
    return results, (arrays, tape, wanted)


def _backward(spec: _Spec, residuals: Any, cotangents: Sequence[Any]) -> tuple[jax.Array | None, ...]:
    arrays, tape, perturbed = residuals
    operator = spec.taped().operator(arrays)
    pairs = zip(operator.results, cotangents, strict=False)
    given = {f"d.{name}": each for name, each in pairs if not isinstance(each, SymbolicZero)}
    wanted = {name: operator.gradient_layout(name) for name in perturbed if _is_float(operator.inputs[name])}
    given_layouts = _layouts(given)

    def prepare_for(threads: int) -> Prepared:
        return prepare(spec.stack, operator.inputs, operator.options, threads).backward(
            given_layouts, [*wanted]
        )

    found = dict(zip(wanted, _launch(prepare_for, [*arrays, tape, *given.values()], wanted), strict=True))
    return tuple(map(found.get, spec.names))


def _is_float(layout: Layout) -> bool:
    return "float" in layout.dtype


_differentiable.defvjp(_forward_with_tape, _backward, symbolic_zeros=True)


def _shapes(*arrays: Any, spec: _Spec) -> list[Any]:
    return [
        jax.core.ShapedArray(each.shape, np.dtype(each.dtype))
        for each in spec.operator(arrays).results.values()
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: _Spec) -> Any:
    moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def function(changed: Mapping[int, jax.Array]) -> list[jax.Array]:
        return _differentiable(spec, *[changed.get(index, each) for index, each in enumerate(primals)])

    return jax.jvp(function, [{index: primals[index] for index in moving}], [moving])


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, spec: _Spec) -> Any:
    """The mapped axis joins the rows of one call, unless its entries have other weights or draw masks."""
    mapped = {
        name: jnp.moveaxis(array, axis, 0)
        for name, array, axis in zip(spec.names, arrays, axes, strict=True)
        if axis is not None
    }
    given, count = dict(zip(spec.names, arrays, strict=True)), len(next(iter(mapped.values())))
    if "draws" in given or mapped.keys() & spec.stack.weight_shapes:
        results = jax.lax.map(lambda entry: _recur.bind(*(given | entry).values(), spec=spec), mapped)
        return results, [0] * len(results)

    entry = given | {name: jax.ShapeDtypeStruct(each.shape[1:], each.dtype) for name, each in mapped.items()}
    layouts = spec.operator([*entry.values()]).results
    has_rows = entry["x"].ndim == 3
    for name, array in given.items():
        if (axis := spec.row_axis(name)) is not None:
            stacked = mapped[name] if name in mapped else jnp.broadcast_to(array, (count, *array.shape))
            given[name] = jnp.moveaxis(stacked, 0, axis)
            if has_rows or name == "lengths":
                given[name] = jax.lax.collapse(given[name], axis, axis + 2)
    result_axes = [spec.row_axis(name) for name in layouts]
    results = [
        result.reshape(*layout.shape[:axis], count, *layout.shape[axis:])
        for result, layout, axis in zip(
            _recur.bind(*given.values(), spec=spec), layouts.values(), result_axes, strict=True
        )
    ]
    return results, result_axes


# A primitive of its own lets `vmap` make one large call before `grad` sees it.
_recur = Primitive("recurra_recurrence")
_recur.multiple_results = True
_recur.def_impl(_forward)
_recur.def_abstract_eval(_shapes)
mlir.register_lowering(_recur, mlir.lower_fun(_forward), platform="cpu")
ad.primitive_jvps[_recur] = _jvp
batching.primitive_batchers[_recur] = _batch


def recur(stack: Stack, options: Options, arrays: Arrays) -> list[jax.Array]:
    """The operator's results, in its order, for arrays under its names."""
    return _recur.bind(*arrays.values(), spec=_Spec(stack, options, tuple(arrays)))
