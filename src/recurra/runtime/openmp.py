"""PyTorch's OpenMP threads as a team. Its threads spin between operators, and would starve ours."""

import ctypes
import functools
import sys
import threading
import time

from recurra.runtime import forks
from recurra.runtime.machine import session_threads
from recurra.runtime.pool import OPENMP_INTERFACES, Pool, own_team

_WINDOWS_LIBRARIES = ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll")


class _Borrowed(Pool):
    """It runs a job only while its threads are spinning. Ours are better at waking: OpenMP waits for every
    thread, and one that wakes on the caller's core costs a whole time slice.

    Only Linux shows whether they spin. Elsewhere it runs every job, as they do so for 200 ms at a time.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        own_team()  # it may stand in at any call, which after `prepare` must not compile
        self._library, self._local = library, threading.local()  # each calling thread has its own team

    def _worker_clock(self) -> int | None:
        """The CPU clock of the team's second thread."""
        clocks = {}

        def member(_: int) -> None:
            clocks[self._library.omp_get_thread_num()] = time.pthread_getcpuclockid(threading.get_ident())

        size = max(2, self._library.omp_get_max_threads())
        self._library.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(member), None, size, 0)
        return clocks.get(1)

    def stand_in(self) -> Pool:
        if sys.platform != "linux":
            return self
        if not hasattr(self._local, "clock"):
            self._local.clock = self._worker_clock()
        try:
            if (clock := self._local.clock) and time.clock_gettime_ns(clock) != time.clock_gettime_ns(clock):
                return self
        except OSError:  # that thread has ended
            del self._local.clock
        return own_team()


def default_team() -> Pool:
    """PyTorch's threads if this process has loaded it, and otherwise our own.

    An ONNX session always has our own: they soon sleep, and so leave the cores to ONNX Runtime's.
    """
    return _pytorch_team() if "torch._C" in sys.modules and not session_threads.get() else own_team()


def _libraries() -> list[ctypes.CDLL]:
    """Where PyTorch's calls of OpenMP may go, in the order in which its system looks."""
    if sys.platform == "win32":
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(
            ("GetModuleHandleW", ctypes.windll.kernel32)
        )
        return [ctypes.CDLL(name, handle=handle) for name in _WINDOWS_LIBRARIES if (handle := find(name))]
    linked = ctypes.CDLL(sys.modules["torch._C"].__file__)  # finds symbols in what it is linked to
    return [ctypes.CDLL(None), linked] if sys.platform == "linux" else [linked]  # LD_PRELOAD comes first


@functools.cache
def _pytorch_team() -> Pool:
    # libgomp waits forever, in a forked child, for the threads that its parent had.
    for library in [] if forks.is_child() else _libraries():
        if any(hasattr(library, name) for name in OPENMP_INTERFACES):
            return _Borrowed(library)
    return own_team()


forks.in_child(_pytorch_team.cache_clear)
