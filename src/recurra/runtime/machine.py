"""How many threads to use, and how much cache each has."""

import contextlib
import ctypes
import functools
import operator
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from recurra.runtime import forks

_PINNING_SETTINGS = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_requested: int | None = None
session_threads = ContextVar("session_threads", default=0)  # a front end's count, for its own calls


def set_num_threads(count: int) -> None:
    """Use at most `count` threads, and never more than this process has CPUs for.

    PyTorch's modules follow `torch.set_num_threads` instead. Raises TypeError unless `count` is an integer,
    and ValueError if it is below 1.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)
    """
    global _requested
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the thread count is {count!r}; expected an integer")
    if count < 1:
        raise ValueError(f"the thread count is {count}; expected at least 1")
    _requested = operator.index(count)


def get_num_threads() -> int:
    """The most threads that a call will use: by default, as many as this process has CPUs for.

    >>> get_num_threads() >= 1
    True
    """
    requested = session_threads.get() or _requested
    return min(requested, available_cpus()) if requested else available_cpus()


class OwnThreads:
    """Calls inside use our own team, as those on another framework's threads should. It gives their count."""

    def __enter__(self) -> int:
        threads = get_num_threads()
        self._token = session_threads.set(threads)
        return threads

    def __exit__(self, *_: object) -> None:
        session_threads.reset(self._token)


@functools.cache
def available_cpus() -> int:
    """The CPUs that affinity and a container's quota leave to this process."""
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(_cpus_before_pinning() or os.sched_getaffinity(0))
    # Rounded down: spinning through a quota stalls every thread until the next period.
    return max(1, int(min([cpus, *cpu_quotas(Path("/"))])))


forks.in_child(available_cpus.cache_clear)  # workers often narrow their affinity


def _openmp_places(library: ctypes.CDLL) -> list[set[int]]:
    """The sets of CPUs to which the library pins its threads."""
    places = []
    for place in range(library.omp_get_num_places() if hasattr(library, "omp_get_num_places") else 0):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def _cpus_before_pinning() -> set[int]:
    """If OpenMP has pinned this thread to one of its places, the CPUs of all of them; otherwise none."""
    if not hasattr(os, "sched_getaffinity") or _PINNING_SETTINGS.isdisjoint(os.environ):
        return set()
    places = []
    for path in set(_words(Path("/proc/self/maps"))):
        if re.search(r"/lib[gi]?omp5?[-.][^/]*$", path):
            with contextlib.suppress(OSError):
                places += _openmp_places(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return set().union(*places) if os.sched_getaffinity(0) in places else set()


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Threads that start inside do not inherit the one core to which OpenMP has pinned this thread."""
    if not (cpus := _cpus_before_pinning()):
        yield
        return
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned)


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def cpu_quotas(root: Path) -> list[float]:
    """The limits, in CPUs, of this process's control groups (version 1 or 2) and their parents."""
    quotas = []
    for membership in _words(root / "proc/self/cgroup"):
        controllers, _, name = membership.partition(":")[2].partition(":")
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            limit = [
                word
                for file in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
                for word in _words(folder / file)
            ]
            if len(limit) == 2 and limit[0].isdigit():
                quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


@functools.cache
def cache_bytes() -> int:
    """The size of a core's second-level cache; 1 MiB where the system does not say."""
    size = _words(Path("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    return int(size[0].removesuffix("K")) << 10 if size else 1 << 20
