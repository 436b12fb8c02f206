"""Giving every tensor its place in memory, with as few copies as the operations allow.

Tensors around a convolution have their channels innermost. The maker of an output, or of a piece of a
concatenation, writes straight into it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from recurra.graph import tensors as kinds
from recurra.graph.tensors import Operation, Tensor
from recurra.graph.views import Memory, View, dense_strides, inner_axis, reshaped_strides
from recurra.runtime.sizes import Dim

_CHANNELS = 1
_FEWEST_CHANNELS = 8  # with fewer, a tensor that no convolution makes may keep its layout
_WRITERS = (kinds.Elementwise, kinds.Reduction, kinds.Resampling, kinds.Lookup, kinds.Convolution,
            kinds.Recurrence, kinds.Concatenation)  # fmt: skip


class Copy(NamedTuple):
    result: View
    source: View


class Step(NamedTuple):
    """An operation that runs a kernel, with the places of its inputs and results."""

    operation: Operation
    views: dict[Tensor, View]


def _wanted_axes(operations: list[Operation]) -> dict[Tensor, int]:
    """Which axis the readers of a tensor would have innermost."""
    wanted: dict[Tensor, int] = {}
    for operation in reversed(operations):
        y = operation.results[0]
        if type(operation) is kinds.Convolution:
            if operation.x.shape[_CHANNELS] >= _FEWEST_CHANNELS:
                wanted[operation.x] = _CHANNELS
        elif type(operation) is kinds.Recurrence:
            wanted[operation.given["x"]] = 2
        elif y in wanted and type(operation) is kinds.Permutation:
            if (axis := operation.axes[wanted[y]]) is not None:
                wanted.setdefault(operation.x, axis)
        elif y in wanted and type(operation) not in (kinds.Reshape, kinds.Reduction, kinds.Lookup):
            for x in operation.inputs:
                wanted.setdefault(x, wanted[y])
    return wanted


def _inner_axes(operations: list[Operation]) -> dict[Tensor, int | None]:
    """Which axis each tensor has innermost: the one wanted, or else its largest input's. None is the last."""
    wanted, inner = _wanted_axes(operations), dict[Tensor, int | None]()
    for operation in operations:
        y, axis = operation.results[0], None
        if type(operation) is kinds.Input:
            axis = inner_axis(y.shape, operation.strides)
        elif type(operation) is kinds.Convolution:
            axis = _CHANNELS
        elif type(operation) is kinds.Permutation:
            source = operation.x.rank - 1 if inner[operation.x] is None else inner[operation.x]
            axis = operation.axes.index(source) if source in operation.axes else None
        elif type(operation) is kinds.Reshape:
            x = operation.x
            strides = reshaped_strides(x.shape, dense_strides(x.shape, inner[x]), y.shape)
            axis = wanted.get(y) if strides is None else inner_axis(y.shape, strides)
        elif isinstance(operation, kinds.Window | kinds.Broadcast):
            axis = inner[operation.x]
        elif operation.inputs and type(operation) is not kinds.Recurrence:
            known = [x for x in operation.inputs if x.rank == y.rank and inner[x] is not None]
            largest = max(known, key=lambda x: (sum(size != 1 for size in x.shape), x.number), default=None)
            axis = wanted.get(y, inner[largest] if largest else None)
        inner |= dict.fromkeys(operation.results, axis)
    return inner


class Placement:
    def __init__(
        self, operations: list[Operation], inputs: list[Tensor], outputs: list[tuple[Tensor, View]]
    ) -> None:
        self._operations, self._inputs = operations, {x: number for number, x in enumerate(inputs)}
        self._used = {x for operation in operations for x in operation.inputs} | {y for y, _ in outputs}
        self._inner = _inner_axes(operations)
        self._views: dict[Tensor, View] = {}
        self._final = [(y, view) for y, view in outputs if not self._send(y, view)]
        # For a piece of a concatenation: the whole, and which piece of that it is
        self._homes: dict[Tensor, tuple[kinds.Concatenation, int]] = {}
        self._copies: dict[tuple[Operation, int], tuple[Tensor, View]] = {}  # of pieces that lie elsewhere
        self._needs: dict[Operation, list[tuple[Operation, int]]] = {}
        for operation in reversed(operations):
            if type(operation) is kinds.Concatenation:
                self._share_out(operation)

    def _send(self, y: Tensor, view: View | None) -> bool:
        """Have the maker of y write it to `view`, if it can."""
        maker = y.maker
        if view is None or y in self._views:
            return False
        if type(maker) is kinds.Permutation:
            return self._send(maker.x, view.permuted(maker.inverse))
        if type(maker) is kinds.Reshape:  # it may have to copy, and then copies to there
            is_dense = self._inner[maker.x] in (None, maker.x.rank - 1)
            if is_dense and self._send(maker.x, view.reshaped(maker.x.shape)):
                return True
            if view.reshaped(maker.x.shape) is None:
                return False
        elif type(maker) is kinds.Convolution:
            view = view.for_convolution()
        elif not isinstance(maker, _WRITERS):
            return False
        if view is not None:
            self._views[y] = view
        return view is not None

    def _share_out(self, operation: kinds.Concatenation) -> None:
        (y,), pieces, axis = operation.results, operation.pieces, operation.axis
        whole, first = self._homes.get(pieces[0], (operation, 0))
        is_part = whole is not operation and whole.axis == axis and y not in self._views
        if is_part and whole.pieces[first : first + len(pieces)] == pieces:  # as in a densely connected block
            self._views[y] = self._views[whole.results[0]].window(axis, _starts(whole)[first], y.shape)
            self._needs[operation] = [(whole, first + place) for place in range(len(pieces))]
            return
        self._needs[operation] = [(operation, place) for place in range(len(pieces))]
        for place, (piece, start) in enumerate(zip(pieces, _starts(operation), strict=False)):
            view = self._place(y).window(axis, start, piece.shape)
            self._homes[piece] = (operation, place)
            if not self._send(piece, view):
                self._copies[operation, place] = (piece, view)

    def _place(self, y: Tensor) -> View:
        if y not in self._views:
            self._views[y] = View.scratch(y.shape, y.dtype, self._inner[y])
        return self._views[y]

    def view_of_input(self, x: Tensor) -> View:
        assert type(x.maker) is kinds.Input
        return View(Memory("input", self._inputs[x]), 0, x.shape, x.maker.strides, x.dtype)

    def _view(self, operation: Operation) -> View | None:
        """Of an operation that needs no kernel."""
        y = operation.results[0]
        match operation:
            case kinds.Input():
                return self.view_of_input(y)
            case kinds.Constant(value=value):
                return View(Memory("constant", value), 0, y.shape, dense_strides(y.shape), y.dtype)
            case kinds.Derived(symbol=symbol):
                return View(Memory("constant", symbol), 0, y.shape, dense_strides(y.shape), y.dtype)
            case kinds.Permutation(x=x, axes=axes):
                return self._views[x].permuted(axes)
            case kinds.Window(x=x, axis=axis, start=start, step=step):
                return self._views[x].window(axis, start, y.shape, step)
            case kinds.Broadcast(x=x):
                return self._views[x].broadcast(y.shape)
            case kinds.Reshape(x=x) if y not in self._views:
                return self._views[x].reshaped(y.shape)
        return None

    def steps(self) -> Iterator[Step | Copy]:
        for operation in self._operations:
            y = operation.results[0]
            if view := self._view(operation):
                self._views[y] = view
            elif type(operation) is kinds.Reshape:
                x = operation.x
                if not (target := self._place(y).reshaped(x.shape)):
                    self._views[y] = View.scratch(y.shape, y.dtype)
                    target = self._views[y].reshaped(x.shape)
                assert target
                yield Copy(target, self._views[x])
            elif type(operation) is kinds.Concatenation:
                for need in self._needs[operation]:
                    if copy := self._copies.pop(need, None):
                        yield Copy(copy[1], self._views[copy[0]])
            else:
                yield from self._kernel(operation)
        for y, view in self._final:
            yield Copy(view, self._views[y])

    def _kernel(self, operation: Operation) -> Iterator[Step | Copy]:
        views = {x: self._views[x] for x in operation.inputs}
        views |= {y: self._place(y) for y in operation.results if y in self._used}
        dense: list[tuple[Tensor, int | None]] = []
        if type(operation) is kinds.Convolution:
            if usable := views[operation.x].for_convolution():
                views[operation.x] = usable
            else:
                dense.append((operation.x, _CHANNELS))
            dense += [(operation.weights, None)] * (operation.weights.array is None)
        elif type(operation) is kinds.Lookup:
            dense.append((operation.indices, None))
        for x, inner in dense:
            if views[x].strides != dense_strides(x.shape, inner):
                source, views[x] = views[x], View.scratch(x.shape, x.dtype, inner)
                yield Copy(views[x], source)
        yield Step(operation, views)


def _starts(concatenation: kinds.Concatenation) -> list[Dim]:
    return list(
        itertools.accumulate((piece.shape[concatenation.axis] for piece in concatenation.pieces), initial=0)
    )
