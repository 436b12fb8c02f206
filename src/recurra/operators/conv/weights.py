"""A convolution's own copy of its weights, in the forms that its algorithms read."""

import functools
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv.geometry import Channels, Problem
from recurra.cpu.conv.plan import Algorithm
from recurra.cpu.conv.weights import Weights, move_all, panel_move
from recurra.cpu.conv.winograd import integers, slabs
from recurra.cpu.conv.winograd.algorithm import Winograd
from recurra.cpu.conv.winograd.integers import Balanced, Quantised
from recurra.descriptors.conv import ConvDescriptor
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, Block, address
from recurra.runtime.recording import Recording


class Sources(NamedTuple):
    """The addresses of a layer's weights in each form, or 0. `layout` is that of the plain array."""

    layout: Layout | None
    array: int = 0
    packed: int = 0
    slabs: int = 0
    balance: int = 0

    def weights(self, d: ConvDescriptor) -> Weights:
        pack = panel_move(d, Channels.of(d), Buffer(self.array, self.layout)) if self.layout else None
        return Weights(self.packed, pack, self.slabs, self.balance)


class PackedWeights:
    """A snapshot of `weight`. Its Winograd forms are made when a recording first needs them.

    It serves any descriptor with the same weight shape, groups, direction and type of sums. A quantised
    layer gives its integers too, beside the `weight` that they stand for.

    A whole model has many layers, so for one of those memory counts for more. It keeps its `weight`, which
    must then never change, instead of a copy, and the planner prefers smaller forms of it.
    """

    def __init__(
        self, d: ConvDescriptor, weight: Array, quantised: Quantised | None = None, is_in_model: bool = False
    ) -> None:
        if weight.shape != d.weight_shape:
            raise ValueError(f"weight has shape {weight.shape}; expected {d.weight_shape}")
        self.descriptor, self.channels, self.is_in_model = d, Channels.of(d), is_in_model
        self._quantised = quantised
        self._forms: dict[object, Block] = {}  # of two threads' blocks, the first stays
        self._dtype = weight.dtype.name if weight.dtype.name == d.dtype else d.sum_type
        self._weight: Array | None = np.require(weight, self._dtype, ("C", "A"))
        if not is_in_model:
            self._packed()
            self._weight = None

    def _packed(self) -> int:
        if "packed" not in self._forms and self._weight is not None:
            block = Block(self.channels.packed_bytes)
            self._move(self._weight, block.address, unpacks=False)
            self._forms.setdefault("packed", block)
        return self._forms["packed"].address

    def _move(self, weight: Array, packed: int, unpacks: bool) -> None:
        c, recording = self.channels, Recording(get_num_threads())
        declare = recording.output if unpacks else recording.input
        array = declare("weight", Layout.dense(weight.shape, weight.dtype.name))
        squares = recording.constant(np.zeros(c.groups * c.panels * unpacks, c.dtype))
        move_all(recording, c, panel_move(self.descriptor, c, array, unpacks), packed, 1, squares)
        PreparedCall(recording).run(address(weight))

    def _balanced(self) -> Balanced:
        if self._weight is not None:
            return Balanced(self.descriptor, self._weight.astype(np.float32, copy=False))
        weight = np.empty(self.descriptor.weight_shape, np.float32)
        self._move(weight, self._packed(), unpacks=True)
        return Balanced(self.descriptor, weight)

    @functools.cached_property
    def _balance(self) -> Array | None:
        """The factors of the input channels, if the weights suit int16."""
        if self.channels.taps == 1 or self.channels.is_lanewise:
            return None
        balanced = self._balanced()
        return balanced.factors if balanced.is_dense else None

    def integers(self, d: ConvDescriptor) -> tuple[str, ...]:
        """The types that products may use besides floats. int16 errs less than bfloat16 or TF32 may."""
        is_coarse = self._quantised or d.dtype == "bfloat16" or (d.allow_tf32 and d.dtype != "float64")
        return ("int8",) * bool(self._quantised) + ("int16",) * bool(is_coarse and self._balance is not None)

    def for_algorithm(self, algorithm: Algorithm, problem: Problem) -> Sources:
        """The addresses last as long as this object."""
        if not isinstance(algorithm, Winograd) or algorithm.scheme.on_the_fly:
            return Sources(None, packed=self._packed())
        if (weight := self._weight) is None:
            sources = Sources(None, packed=self._packed())
        else:  # only uneven tiles read it, so they can pack it as they go
            sources = Sources(Layout.dense(weight.shape, self._dtype), address(weight))
        products = algorithm.products(problem)
        key = algorithm.scheme, products.taps(problem.kernel).tobytes()
        if key not in self._forms:
            block = Block(products.u_bytes)
            if (dot := algorithm.scheme.dot).is_integer:
                source = self._quantised if self._quantised and dot.right == "int8" else self._balanced()
                integers.fill(block.view(), products, problem, source)
            else:
                recording = Recording(get_num_threads())
                slabs.transform_all(
                    recording, products, problem, sources.weights(self.descriptor), block.address
                )
                PreparedCall(recording).run()
            self._forms.setdefault(key, block)
        balance = self._balance if algorithm.scheme.dot.right == "int16" else None
        return sources._replace(
            slabs=self._forms[key].address, balance=0 if balance is None else address(balance)
        )
