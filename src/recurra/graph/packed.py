"""Packed weights that several graphs share."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from recurra.descriptors.conv import ConvDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.operators.conv import weights as convolution_weights
from recurra.operators.rnn import weights as recurrent_weights
from recurra.runtime.memory import Array, address


def _key(descriptor: Hashable, arrays: Sequence[Array]) -> Hashable:
    return descriptor, *[(address(each), each.squeeze().strides) for each in arrays]


class Packed:
    """It finds them by the memory that they were made from, for as long as some graph has them.

    With `saves_memory`, convolutions keep only the smallest form of theirs, at a small cost in time.
    """

    def __init__(self, saves_memory: bool = False) -> None:
        self._saves_memory, self._snapshots = saves_memory, weakref.WeakValueDictionary[Hashable, Any]()

    def _once(self, descriptor: Hashable, arrays: Sequence[Array], pack: Callable[[], Any]) -> Any:
        if (snapshot := self._snapshots.get(key := _key(descriptor, arrays))) is None:
            snapshot = pack()
            snapshot.sources = arrays  # so that no others can take their addresses
            self._snapshots[key] = snapshot
        return snapshot

    def convolution(self, d: ConvDescriptor, weight: Array) -> convolution_weights.PackedWeights:
        pack = functools.partial(convolution_weights.PackedWeights, d, weight, None, self._saves_memory)
        return self._once(d, [weight], pack)

    def recurrence(self, d: RNNDescriptor, weights: Mapping[str, Array]) -> recurrent_weights.PackedWeights:
        return self._once(d, [*weights.values()], lambda: recurrent_weights.PackedWeights(d, weights))

    def take_over(self, arrays: Mapping[str, Array]) -> dict[str, Callable[[], Array]]:
        """Let go of those of some dense arrays that a convolution has packed whole.

        Each of them gets a function that makes it again, so that its owner can let go too.
        """
        names = {(address(each), each.nbytes): name for name, each in arrays.items()}
        makers: dict[str, Callable[[], Array]] = {}
        for reference in self._snapshots.valuerefs():  # a list, which other threads cannot change
            snapshot: Any = reference()
            for view in snapshot.sources if isinstance(snapshot, convolution_weights.PackedWeights) else ():
                order = np.argsort(view.strides)[::-1]
                name = names.get((address(view), view.nbytes))
                if name and view.transpose(order).flags.c_contiguous:
                    self._snapshots.pop(_key(snapshot.descriptor, [view]), None)
                    snapshot.sources = ()
                    makers[name] = functools.partial(self._unpack, snapshot, order, arrays[name].shape)
        return makers

    def _unpack(self, snapshot: Any, order: Array, shape: tuple[int, ...]) -> Array:
        weight = snapshot.unpacked(snapshot.descriptor.dtype)
        self._snapshots[key := _key(snapshot.descriptor, [weight])] = snapshot
        weakref.finalize(weight, self._snapshots.pop, key, None)
        weight.flags.writeable = False
        return weight.transpose(order).reshape(shape)
