"""The recurrent operator: it checks a call's arrays, and emits its kernels. Every front end comes here.

A call's arrays have these names. Sequences are laid out like x, and states are [layers * directions, rows,
width]. Any of them may have any strides.

    x, input.<name>               the input, and those that the cell declares
    state<i>, reset_state<i>      absent for zeros
    lengths or mask, resets       which steps a row takes, and where it starts again
    batch_sizes, order            the tables of a packed sequence
    draws                         what decides dropout's masks, as `cpu.dropout.table` gives it
    packed, or the weights        `PackedWeights.buffer`, or dense arrays under PyTorch's names
    y, final<i> or every<i>, tape the results
    d.<name>                      the gradient of any input or result
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from recurra.cpu import dropout
from recurra.cpu.rnn.backward import Backward
from recurra.cpu.rnn.batch import Batch, Shape
from recurra.cpu.rnn.forward import Forward
from recurra.cpu.rnn.ordering import BAD_LENGTHS as BAD_LENGTHS
from recurra.cpu.rnn.stack import NO_MASKS, Masks, Stack, stack_for
from recurra.cpu.rnn.tape import Tape
from recurra.cpu.transposition import transpose
from recurra.descriptors.rnn import RNNDescriptor
from recurra.jit.storage import ITEMSIZES
from recurra.operators.rnn import walk
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.memory import Array
from recurra.runtime.recording import Recording

_OUTER_AXES: dict[str, dict[int, tuple[str, ...]]] = {  # of x, by the form and by how many axes x has
    "sequence": {3: ("steps", "batch"), 2: ("steps",)},
    "batch_first": {3: ("batch", "steps"), 2: ("steps",)},
    "packed": {2: ("steps",)},  # here each token counts as a step of one row
    "step": {2: ("batch",), 1: ()},
}
_LABELS = {"d.y": "dy", "d.final": "dstate", "d.every": "dstate", "order": "sorted_indices"}


class Options(NamedTuple):
    form: str = "sequence"  # or "batch_first", "packed", or "step", for one step of one layer
    all_states: bool = False  # the results have each state after every step, in place of the last
    masks: Masks = NO_MASKS  # the kinds of dropout, named as in `RNNDescriptor.dropouts`
    tape: str = ""  # for training: "keep" or "recompute"
    steps_outermost: bool = False  # in the memory of y and of dx, even if the batch comes first
    narrow_states: bool = False  # the states returned are in the descriptor's type, and not that of sums
    transposed: bool = False  # the matrices and their gradients are [inputs, outputs], as Keras keeps them


class _Expected(NamedTuple):
    sizes: Mapping[str, int]  # of each axis, in order
    types: Collection[str] = tuple(ITEMSIZES)
    is_dense: bool = False


def check_input_names(declared: Sequence[str], given: Collection[str]) -> None:
    if set(given) != set(declared):
        expected = f"the cell's inputs, {', '.join(declared)}" if declared else "none: the cell has no inputs"
        raise TypeError(f"the further keywords are {', '.join(given) or 'missing'}; expected {expected}")


def check_input_shape(name: str, shape: tuple[int, ...], whole: tuple[int, ...]) -> None:
    """A cell's input has a number for each unit, as in `whole`, or one for them all."""
    if shape not in (shapes := [whole[:-1], (*whole[:-1], 1), whole]):
        raise ValueError(f"{name} has shape {shape}; expected one of {shapes}, laid out like x")


class Recurrence:
    """A stack of layers on inputs of these layouts. Raises ValueError or TypeError if they do not suit it.

    `results` has the layouts of what `forward` writes. Only a tape that recomputes depends on `threads`.
    """

    def __init__(
        self, descriptor: RNNDescriptor | Stack, inputs: Mapping[str, Layout],
        options: Options = Options(), threads: int = 1,  # noqa: B008
    ) -> None:  # fmt: skip
        is_live = "packed" not in inputs
        self.stack = descriptor if isinstance(descriptor, Stack) else stack_for(descriptor, is_live)
        self.inputs, self.options, self._threads = dict(inputs), options, threads
        d, x, forms = self.stack.descriptor, inputs["x"].shape, _OUTER_AXES[options.form]
        if len(x) not in forms or x[-1] != d.input_size:
            shapes = " or ".join(f"({', '.join([*axes, str(d.input_size)])})" for axes in forms.values())
            raise ValueError(f"x has shape {x}; expected {shapes}")
        self._outer = dict(zip(forms[len(x)], x, strict=False))
        steps, rows = self._outer.get("steps", 1), self._outer.get("batch", 1)
        self.shape = Shape(steps, rows, steps * rows, options.all_states, options.masks, options.tape)
        if options.form == "packed":
            self.shape = self.shape._replace(steps=inputs["batch_sizes"].size, rows=inputs["order"].size)
        self._check_names(is_live)
        self._expected = self._expectations()
        for name, layout in inputs.items():
            self.check(name, layout)
        self.results = {"y": self._dense("y", d.dtype)}
        for index in range(len(d.state_sizes)):
            name = f"{'every' if options.all_states else 'final'}{index}"
            self.results[name] = self._dense(name, d.dtype if options.narrow_states else self.stack.sum_type)
        if options.tape:
            self.results["tape"] = Layout.dense([Tape(self.stack, self.shape, threads).nbytes], "uint8")

    def _check_names(self, is_live: bool) -> None:
        d, inputs, options = self.stack.descriptor, self.inputs, self.options
        check_input_names(d.cell.inputs, [name[6:] for name in inputs if name.startswith("input.")])
        for kind in ("state", "reset_state"):
            if (count := sum(name.rstrip("0123456789") == kind for name in inputs)) not in (
                0,
                len(d.state_sizes),
            ):
                raise TypeError(
                    f"{kind} has {count} entries; expected a tuple of {len(d.state_sizes)} arrays"
                )
        if "reset_state0" in inputs and "resets" not in inputs:
            raise ValueError("reset_state is given; expected resets too")
        if len(ragged := [name for name in ("lengths", "mask", "batch_sizes") if name in inputs]) > 1:
            raise ValueError(f"{' and '.join(ragged)} are both given; expected one of them")
        if not is_live and (options.tape or options.masks):
            raise ValueError("the weights are packed, for inference; expected them as they lie, to train")
        if options.form == "step" and self.stack.cells > 1:
            raise ValueError(f"the form is 'step'; expected sequences for {d}")
        needed = [*self.stack.weight_shapes] * is_live + ["draws"] * bool(options.masks)
        if missing := [name for name in needed if name not in inputs]:
            raise ValueError(f"the inputs lack {', '.join(missing)}")

    def _expectations(self) -> dict[str, _Expected]:
        d, stack, outer, (steps, rows, *_) = self.stack.descriptor, self.stack, self._outer, self.shape
        cells = {} if self.options.form == "step" else {"cells": stack.cells}
        batch = {"batch": rows} if "batch" in outer else {}
        found = {
            "x": _Expected(outer | {"width": d.input_size}),
            "y": _Expected(outer | {"width": d.output_size}),
            "lengths": _Expected({"rows": rows}, ["int32", "int64"]),
            "mask": _Expected(outer, ["bool"]),
            "resets": _Expected(outer, ["bool"]),
            "batch_sizes": _Expected({"times": steps}, ["int64"], True),
            "order": _Expected({"rows": rows}, ["int64"], True),
            "draws": _Expected(
                {"kinds": len(self.shape.masks), "words": dropout.DRAW_WORDS}, ["uint64"], True
            ),
        }
        if "packed" in self.inputs:
            found["packed"] = _Expected({"bytes": stack.packed_places[None]}, ["uint8"], True)
        for index, width in enumerate(d.state_sizes):
            state = cells | ({"batch": rows} if self.options.form == "packed" else batch) | {"width": width}
            found |= {f"{kind}{index}": _Expected(state) for kind in ("state", "reset_state", "final")}
            times = {"steps": outer.get("steps", 1)}
            found[f"every{index}"] = _Expected(times | cells | batch | {"width": width})
        for name in d.cell.inputs:
            shape = self.inputs[f"input.{name}"].shape
            check_input_shape(name, shape, (*outer.values(), d.hidden_size))
            found[f"input.{name}"] = _Expected(dict(zip([*outer, "width"], shape, strict=False)))
        for name, shape in stack.weight_shapes.items():
            sizes = [*zip(("outputs", "inputs"), shape, strict=False)][
                :: -1 if self.options.transposed else 1
            ]
            found[name] = _Expected(dict(sizes), [d.dtype], True)
        return found

    def _label(self, name: str) -> str:
        """What users call an array."""
        if not (state := re.fullmatch(r"(state|reset_state|d\.final|d\.every)(\d+)", name)):
            return _LABELS.get(name, name.removeprefix("input."))
        return _LABELS.get(state[1], state[1]) + f"[{state[2]}]" * (
            len(self.stack.descriptor.state_sizes) > 1
        )

    def check(self, name: str, layout: Layout) -> None:
        """Raise an error unless the layout suits the array of this name."""
        if name == "tape":
            wanted = self.results[name].nbytes
            if layout.dtype != "uint8" or layout.size < wanted or layout.extent != layout.size:
                raise ValueError(f"the tape is {layout}; expected {wanted} dense bytes")
            return
        if (expected := self._expected.get(name.removeprefix("d."))) is None:
            raise ValueError(f"{name} is given; expected only some of {', '.join(self._expected)}")
        if layout.shape != (shape := tuple(expected.sizes.values())):
            raise ValueError(f"{self._label(name)} has shape {layout.shape}; expected {shape}")
        if layout.dtype not in expected.types:
            types = " or ".join(expected.types)
            raise TypeError(f"{self._label(name)} has type {layout.dtype}; expected {types}")
        if expected.is_dense and layout.size:
            dense = Layout.dense(shape, layout.dtype).strides
            if any(size > 1 and a != b for size, a, b in zip(shape, layout.strides, dense, strict=True)):
                raise ValueError(f"{self._label(name)} has strides {layout.strides}; expected {dense}")

    def check_tables(self, arrays: Mapping[str, Array]) -> None:
        """Raise ValueError for a wrong value among the lengths, or in the tables of a packed sequence."""
        steps, rows, tokens, *_ = self.shape
        if "lengths" in arrays and (lengths := arrays["lengths"].tolist()):  # lists check quicker
            if min(lengths) < 0 or max(lengths) > steps:
                row = next(row for row, length in enumerate(lengths) if not 0 <= length <= steps)
                raise ValueError(f"lengths[{row}] is {lengths[row]}; expected an integer from 0 to {steps}")
        elif "batch_sizes" in arrays:
            sizes, order = arrays["batch_sizes"].tolist(), arrays["order"].tolist()
            if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True) or sum(sizes) != tokens:
                raise ValueError(
                    f"batch_sizes is {sizes}; expected positive integers that do not increase, "
                    f"and add up to x's {tokens} rows"
                )
            if sizes[0] != rows or sorted(order) != [*range(rows)]:
                raise ValueError(f"sorted_indices is {order}; expected each of {sizes[0]} rows once")

    def _dense(self, name: str, dtype: str) -> Layout:
        sizes = self._expected[name].sizes
        is_swapped = self.options.steps_outermost and [*sizes] == ["batch", "steps", "width"]
        return Layout.dense([*sizes.values()], dtype, (1, 0, 2) if is_swapped else None)

    def gradient_layout(self, name: str) -> Layout:
        """For the gradient of an input, which may be a state that was left out."""
        return self._dense(name, self.inputs[name].dtype if name in self.inputs else self.stack.sum_type)

    def _as_passes_take_it(self, name: str, buffer: Buffer) -> Buffer:
        """With all of its axes, in the order that `Batch` has them."""
        self.check(name, buffer.layout)
        name = name.removeprefix("d.")
        kind = "input." if name.startswith("input.") else name.rstrip("0123456789")
        if kind in ("state", "reset_state", "final"):
            axes = ["cells", "batch", "width"]
        elif kind in ("x", "y", "mask", "resets", "input.", "every"):
            axes = ["cells"] * (kind == "every") + ["steps", "batch", "width"]
        else:
            return buffer
        sizes = dict(self._expected[name].sizes)
        strides = dict(zip(sizes, buffer.layout.strides, strict=True))
        if kind == "input." and sizes.get("width", 1) == 1:  # one number serves all units
            sizes["width"], strides["width"] = self.stack.descriptor.hidden_size, 0
        shape = tuple(sizes.get(axis, 1) for axis in axes)
        return Buffer(
            buffer.address, Layout(shape, tuple(strides.get(a, 0) for a in axes), buffer.layout.dtype)
        )

    def _untransposed(self, recording: Recording, buffers: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """Copies of the matrices in PyTorch's layout, and room for their gradients."""
        found = {}
        for name, given in buffers.items():
            if len(shape := self.stack.weight_shapes.get(name.removeprefix("d."), ())) == 2:
                found[name] = recording.temporary(Layout.dense(shape, given.layout.dtype))
                if not name.startswith("d."):
                    transpose(recording, found[name], given)
        recording.finish_rounds()
        return found

    def _batch(self, recording: Recording, buffers: Mapping[str, Buffer]) -> Batch:
        if missing := [
            name for name in [*self.inputs, *["tape"] * bool(self.options.tape)] if name not in buffers
        ]:
            raise ValueError(f"the buffers lack {', '.join(missing)}")
        if self.options.tape == "recompute" and recording.threads != self._threads:
            raise ValueError(f"the tape is for {self._threads} thread(s); expected {recording.threads}")
        arranged = {name: self._as_passes_take_it(name, each) for name, each in buffers.items()}
        if self.options.transposed:
            arranged |= self._untransposed(recording, arranged)
        steps, rows, *_ = self.shape
        recording.notes.append(f"{self.stack.summary} steps={steps} batch={rows} on {self.stack.target.name}")
        return Batch(recording, self.shape, arranged)

    def forward(self, recording: Recording, buffers: Mapping[str, Buffer]) -> None:
        """Emit the forward pass. `buffers` has the inputs, and those of the results that are wanted."""
        batch = self._batch(recording, buffers)
        backend = Forward(self.stack, batch)
        for x in backend.windows():
            walk.forward(self.stack.descriptor, backend, x, self.shape.masks)
        batch.finish()

    def backward(self, recording: Recording, buffers: Mapping[str, Buffer]) -> None:
        """Emit the backward pass.

        `buffers` has the inputs, the tape, the results' gradients unless they are zeros, and those of the
        inputs' gradients that are wanted.
        """
        batch = self._batch(recording, buffers)
        backend = Backward(self.stack, batch)
        for dy in backend.windows():
            walk.backward(self.stack.descriptor, backend, dy, self.shape.masks)
        backend.finish()
        batch.finish()
        for name, shape in self.stack.weight_shapes.items() if self.options.transposed else ():
            if len(shape) == 2 and (gradient := f"d.{name}") in buffers:
                transpose(recording, buffers[gradient], batch.buffers[gradient])
        recording.finish_rounds()
