"""A dropout rate, and the state of the generator that draws its masks."""

import os
import secrets
import struct
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from recurra.descriptors import checks

_STATE = struct.Struct("<8sQQ")  # format, seed, counter
_FORMAT = b"philox01"
COUNTER_BITS = 44
_COUNTERS = 1 << 16  # between the first masks of a call's kinds of dropout

_lock = threading.Lock()  # one for all descriptors, since they can share a state
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Draw(NamedTuple):
    """What decides one call's masks. Its i-th mask uses `counter + i`."""

    p: float
    seed: int
    counter: int


def call_draws(rates: Mapping[str, float], seed: int) -> dict[str, Draw]:
    """The draws of a call that has a seed of its own, for each kind of mask, given its rate."""
    return {kind: Draw(rate, seed, index * _COUNTERS) for index, (kind, rate) in enumerate(rates.items())}


def _rate(p: Any, needs_dropout: bool = False) -> float:
    rate = checks.number("p", p)
    if not 0 <= rate <= 1:
        raise ValueError(f"p is {p}; expected 0 to 1")
    if needs_dropout and rate == 0:
        raise ValueError("p is 0; expected more than 0, or a call to set_no_dropout()")
    return rate


def _checked_state(state: Any) -> np.ndarray[Any, Any]:
    array = np.frombuffer(state, np.uint8) if isinstance(state, bytes) else np.asarray(state)
    if array.dtype != np.uint8 or array.shape != (_STATE.size,):
        raise ValueError(
            f"state is {array.dtype} of shape {array.shape}; expected {_STATE.size} uint8 values"
        )
    if (found := array.tobytes()[: len(_FORMAT)]) != _FORMAT:
        raise ValueError(f"state begins {found!r}; expected {_FORMAT!r}, as in a DropoutDescriptor's state")
    return array


class DropoutDescriptor:
    """Zeroes each value with probability `p`, and scales the rest by 1 / (1 - p).

    Each use advances `state`; assigning a saved state replays the masks. Without a `seed`, one
    comes from the operating system.

    A rate outside 0 to 1, or a state that no descriptor gave, raises a ValueError.

    >>> descriptor = DropoutDescriptor(0.3, seed=1)
    >>> descriptor.p, descriptor.state.shape
    (0.3, (24,))
    """

    def __init__(self, p: float = 0.0, seed: int | None = None) -> None:
        self.set_no_dropout()
        if _rate(p):
            self.initialize_rng(p, seed)

    @property
    def p(self) -> float:
        return self._p

    def initialize_rng(self, p: float, seed: int | None = None) -> None:
        """Start a new stream of masks."""
        rate = _rate(p, needs_dropout=True)
        seed = secrets.randbits(64) if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
        self.set(rate, _STATE.pack(_FORMAT, seed, 0))

    def set(self, p: float, state: Any) -> None:
        """Carry on from `state`. A writable array is attached, not copied: each use advances it in place."""
        rate, array = _rate(p, needs_dropout=True), _checked_state(state)
        with _lock:
            self._p, self._state = rate, np.require(array, requirements=["C", "W"])

    def set_no_dropout(self) -> None:
        """Keep every value from now on."""
        with _lock:
            self._p, self._state = 0.0, np.empty(0, np.uint8)

    @property
    def state(self) -> np.ndarray[Any, Any]:
        """A read-only copy of the generator's state; empty without dropout."""
        with _lock:
            return np.frombuffer(self._state.tobytes(), np.uint8)

    @state.setter
    def state(self, state: Any) -> None:
        if self._p or np.size(state):
            copy = _checked_state(state).copy()
            with _lock:
                self._state = copy

    def reserve(self, masks: int) -> Draw | None:
        """Take the next `masks` masks for one call, or None if nothing is dropped."""
        with _lock:
            if not self._p or not masks:
                return None
            _, seed, counter = _STATE.unpack(self._state.data)
            counter %= 1 << COUNTER_BITS
            _STATE.pack_into(self._state.data, 0, _FORMAT, seed, counter + masks)
            return Draw(self._p, seed, counter)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DropoutDescriptor) and (self._p, self.state.data) == (
            other._p,
            other.state.data,
        )

    def __repr__(self) -> str:
        return f"DropoutDescriptor(p={self._p})"
