"""What a forked child must not inherit, as only the forking thread lives on in it."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # a flag of Linux's processes
_importing_process = os.getpid()
_locks = weakref.WeakSet[threading.Lock]()


def in_child(action: Callable[[], object]) -> None:
    """Run `action` in the child after each fork, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def Lock() -> threading.Lock:
    """A lock that a forked child finds free. What it guards must be whole at every moment."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


in_child(_free_locks)


def is_child() -> bool:
    """Whether this process may be a fork of another, also if that happened before recurra was imported."""
    if os.getpid() != _importing_process or sys.platform != "linux":
        return os.getpid() != _importing_process
    try:
        if flags := int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]):
            return bool(flags & _FORKED_WITHOUT_EXEC)
        # gVisor shows no flags. Only a fork has the random addresses that its parent was started with.
        parent = os.getppid()
        return (
            parent > 0 and Path("/proc/self/auxv").read_bytes() == Path(f"/proc/{parent}/auxv").read_bytes()
        )
    except OSError:
        return True
