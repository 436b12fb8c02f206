"""What a forked child must not inherit, as only the forking thread lives on in it."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # a flag of Linux's processes
_importing_process = os.getpid()
_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def in_child(action: Callable[[], object]) -> None:
    """Run `action` in the child after each fork, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def Lock() -> "threading.Lock":
    """A lock that a forked child finds free. What it guards must be whole at every moment."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _cached_property_locks() -> list["threading.Lock"]:
    """Before Python 3.12, each cached property computes under one lock for all instances."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("recurra.")]
    classes = [each for module in modules for each in vars(module).values() if type(each) is type]
    members = [member for each in classes for member in vars(each).values()]
    return [vars(each)["lock"] for each in members if type(each) is functools.cached_property]


def _free_locks() -> None:
    for lock in [*_locks, *(_cached_property_locks() if sys.version_info < (3, 12) else ())]:
        lock._at_fork_reinit()  # type: ignore[union-attr]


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
