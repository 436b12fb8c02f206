"""A convolution's own copy of its weights, in the forms that its kernels read."""

import functools

import numpy as np

from recurra.operators.oldconv import integer_slabs, plan, record
from recurra.operators.oldconv.descriptor import TILES, ConvDescriptor
from recurra.operators.oldconv.images import dense
from recurra.operators.oldconv.integer_slabs import Balanced, Quantised
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.panels import Order
from recurra.operators.oldconv.plan import Plan
from recurra.runtime.job import Recording
from recurra.runtime.memory import Array, Block, address
from recurra.runtime.openmp import default_team


class Snapshot:
    """Weights packed for the kernels. Their Winograd forms are made when an image first needs them.

    It serves any descriptor with the same channels, kernel and type of sums. A quantised layer gives its
    integers too, beside the `weight` that they stand for.
    """

    def __init__(
        self, d: ConvDescriptor, weight: Array, threads: int, quantised: Quantised | None = None
    ) -> None:
        self._descriptor, self._quantised, self._method = d, quantised, plan.method_for(d, False, 1)
        self._packed = Block(record.packed_bytes(d, self._method))
        self._slabs: dict[Method, Block] = {}
        self._move(weight, threads, stores=False)

    def _move(self, weight: Array, threads: int, stores: bool) -> None:
        (weight, last), recording = dense(weight, False), Recording(threads)
        order = Order(weight.dtype.name, last)
        record.move_weights(recording, self._descriptor, self._method, order, self._packed.address, stores)
        job = recording.job()
        job.run(default_team(), job.bind({}, {"weights": weight}))

    def _balanced(self) -> Balanced:
        d = self._descriptor
        weight = np.empty((d.groups * d.outputs, d.inputs, *d.kernel), np.float32)
        self._move(weight, 1, stores=True)
        return Balanced(d, weight)

    @functools.cached_property
    def _balance(self) -> Array | None:
        """The factors of the input channels, if the weights suit int16."""
        if self._descriptor.kernel not in TILES:
            return None
        balanced = self._balanced()
        return balanced.factors if balanced.is_dense else None

    def integers(self, d: ConvDescriptor) -> tuple[str, ...]:
        """The types that products may use besides floats. int16 errs less than bfloat16 or TF32 may."""
        is_coarse = self._quantised or d.dtype == "bfloat16" or (d.allow_tf32 and d.dtype != "float64")
        return ("int8",) * bool(self._quantised) + ("int16",) * bool(is_coarse and self._balance is not None)

    def slots(self, chosen: Plan, threads: int) -> dict[str, int]:
        found, method = {"packed": self._packed.address}, chosen.method
        if chosen.stores_weights:
            if method not in self._slabs:  # of two threads' blocks, the first stays
                self._slabs.setdefault(method, self._make_slabs(chosen, threads))
            found["slabs"] = self._slabs[method].address
        if method.is_balanced and self._balance is not None:
            found["balance"] = address(self._balance)
        return found

    def _make_slabs(self, chosen: Plan, threads: int) -> Block:
        d, recording = self._descriptor, Recording(threads)
        block = Block(record.slabs_bytes(d, chosen))
        if chosen.method.dot:
            weights = (
                self._quantised if self._quantised and not chosen.method.is_balanced else self._balanced()
            )
            integer_slabs.fill(block, d, chosen, weights)
        else:
            record.transform_weights(recording, d, chosen, None, block.address)
            job = recording.job()
            job.run(default_team(), job.bind({"packed": self._packed.address}, {}))
        return block
