"""A convolution's own copy of its weights, in the forms that its algorithms read."""

import functools
from collections.abc import Sequence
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

    If it `saves_memory`, it keeps no Winograd form in floats, and each run makes what it needs.
    """

    sources: Sequence[Array] = ()  # what its owner keeps alive with it

    def __init__(
        self, d: ConvDescriptor, weight: Array, quantised: Quantised | None = None, saves_memory: bool = False
    ) -> None:
        if weight.shape != d.weight_shape:
            raise ValueError(f"weight has shape {weight.shape}; expected {d.weight_shape}")
        self.descriptor, self.channels, self.saves_memory = d, Channels.of(d), saves_memory
        self._quantised = quantised
        self._forms: dict[object, Block] = {}  # of two threads' blocks, the first stays
        self._packed = Block(self.channels.packed_bytes)
        dtype = weight.dtype.name if weight.dtype.name == d.dtype else d.sum_type
        self._move(np.require(weight, dtype, ("C", "A")), unpacks=False)

    def _move(self, weight: Array, unpacks: bool) -> None:
        c, recording = self.channels, Recording(get_num_threads())
        declare = recording.output if unpacks else recording.input
        array = declare("weight", Layout.dense(weight.shape, weight.dtype.name))
        squares = recording.constant(np.zeros(c.groups * c.panels * unpacks, c.dtype))
        move_all(
            recording, c, panel_move(self.descriptor, c, array, unpacks), self._packed.address, 1, squares
        )
        PreparedCall(recording).run(address(weight))

    def unpacked(self, dtype: str) -> Array:
        """A new array of the weights."""
        self._move(weight := np.empty(self.descriptor.weight_shape, dtype), unpacks=True)
        return weight

    def _balanced(self) -> Balanced:
        return Balanced(self.descriptor, self.unpacked("float32"))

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
        sources = Sources(None, packed=self._packed.address)
        if not isinstance(algorithm, Winograd) or algorithm.scheme.on_the_fly:
            return sources
        if self.saves_memory and not algorithm.scheme.dot.is_integer:
            return sources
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
