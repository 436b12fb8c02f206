"""What a forked child must not inherit, as only the forking thread lives on in it."""

import os
import threading
import weakref
from collections.abc import Callable


def in_child(action: Callable[[], object]) -> None:
    """Run `action` in the child after each fork, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def Lock() -> "threading.Lock":
    """A lock that a forked child finds free. What it guards must be whole at every moment."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


in_child(_free_locks)
