"""A packed copy of some tensors, kept only for as long as they have the values that it was made from."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from recurra.operators import fingerprint
from recurra.runtime import tuning
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.torch.base import threads, without_kernel
from recurra.torch.tensors import layout_of

_address, _version = Tensor.data_ptr, operator.attrgetter("_version")


class Kept[Packed]:
    """What `pack()` makes of `tensors`, with the means to tell whether it is still current.

    Python checks the tensors' types, shapes and strides, and the job itself checks their bytes:

        with kept.checking(recording):
            ...  # emit what reads kept.packed

        watched = kept.slots(tensors)
        if watched is None or call.run(*addresses, *watched):
            kept = Kept(tensors, pack, may_sample)
            prepare(kept).run(*addresses, *kept.unchecked)

    With `may_sample`, a job may check only some of the bytes at each call. Then a tensor at a new address,
    or whose version has changed, has all of them checked first. Copies and pickles of this are None.

    Raises ValueError if a tensor is not a plain one in the CPU's memory.
    """

    def __init__(self, tensors: Sequence[Tensor], pack: Callable[[], Packed], may_sample: bool) -> None:
        if reason := _unreadable(tensors):
            raise ValueError(reason)
        self._forms = _forms(tensors)
        self.sizes = tuple(layout.nbytes for layout, _ in self._forms)
        self.may_sample = may_sample and not fingerprint.is_always_whole(self.sizes)
        self.unchecked = [0] * (1 + len(tensors))  # another thread may never stop writing
        stamp = self._stamp_of(tensors)
        self._fingerprint = fingerprint.Fingerprint(stamp[1], self.sizes, threads())
        self.packed, self._stamp = pack(), stamp

    @property
    def checking(self) -> Callable[[Recording], AbstractContextManager[None]]:
        """See `fingerprint.checking`. The call suits any `Kept` of equal `sizes` and `may_sample`."""
        return functools.partial(fingerprint.checking, sizes=self.sizes, may_sample=self.may_sample)

    def prepare(self, record: Callable[[Recording], None]) -> PreparedCall:
        """A call of what `record` emits, inside `checking`. It takes `slots` first, and then its own."""
        return tuning.prepare(functools.partial(_inside, self.checking, record), threads())

    def slots(self, tensors: Sequence[Any]) -> list[int] | None:
        """The values of `checking`'s slots, or None if the copy is out of date."""
        has_same_forms, addresses, versions, _ = self._stamp
        if (
            len(tensors) == len(addresses)
            and has_same_forms(*tensors)
            and [*map(_address, tensors)] == addresses
            and (not versions or [*map(_version, tensors)] == versions)
        ):
            return [self._fingerprint.address, *addresses]
        return self._slots_after_a_change(tensors)

    def fits(self, tensors: Sequence[Any]) -> bool:
        """Whether they differ from those that were packed in nothing but their values."""
        return not _unreadable(tensors) and _forms(tensors) == self._forms

    def is_current(self, tensors: Sequence[Any]) -> bool:
        """A check of every byte, as a job of its own."""
        return self.fits(tensors) and self._fingerprint.matches([*map(_address, tensors)], threads())

    def _slots_after_a_change(self, tensors: Sequence[Any]) -> list[int] | None:
        """A hook may compute the same weights anew for every call."""
        if not self.fits(tensors):
            return None
        stamp = self._stamp_of(tensors)
        if not self._fingerprint.matches(stamp[1], threads()):
            return None
        self._stamp = stamp
        return self.unchecked

    def _stamp_of(self, tensors: Sequence[Tensor]) -> tuple[Callable[..., bool], list[int], list[int], Any]:
        """Holding the storages keeps another tensor from taking their addresses, so those prove identity."""
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        is_versioned = self.may_sample and not any([each.is_inference() for each in tensors])
        versions = [*map(_version, tensors)] if is_versioned else []
        storages = [each.untyped_storage() for each in tensors] if self.may_sample else None
        return guards.check, [*map(_address, tensors)], versions, storages

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Patience:
    """Whether to pack weights again. Those that change at nearly every call are better read as they lie.

    The owner adds 1 to `uses` for each call that a packed copy serves.
    """

    _FEW_USES = 4
    _FREE_TRIES = 4
    _LONGEST_WAIT = 256  # calls

    def __init__(self) -> None:
        self.uses = self._wasted = self._wait = 0

    def allows_packing(self) -> bool:
        """Ask at each call that finds no current copy."""
        if self.uses >= self._FEW_USES:
            self._wasted = self._wait = 0
        self.uses = 0
        if self._wait:
            self._wait -= 1
            return False
        self._wasted += 1
        if self._wasted >= self._FREE_TRIES:
            self._wait = min(self._LONGEST_WAIT, 1 << min(self._wasted, 16))
        return True


def _inside(context: Any, record: Callable[[Recording], None], recording: Recording) -> None:
    with context(recording):
        record(recording)


def _forms(tensors: Sequence[Tensor]) -> list[Any]:
    return [(layout_of(each), each.is_neg()) for each in tensors]


def _unreadable(tensors: Sequence[Any]) -> str:
    return next(filter(None, [without_kernel(each, any_type=True) for each in tensors]), "")
