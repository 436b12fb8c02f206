"""Thread teams. Our own has workers that spin briefly after a job and then sleep on a lock.

Threads and locks are those of Python's C API, which exist on every system and need no GIL.
"""

import ctypes
import functools
import sys
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, call, call_variadic, loop, repeat_while, when
from recurra.jit.system import compare_and_set, exchange, load_acquire, relax
from recurra.jit.values import I8, I32, I64, Pointer, Value, integer, maximum, select
from recurra.runtime import forks, machine, scheduler
from recurra.runtime.memory import round_up
from recurra.runtime.program import COUNTER_WORDS, Frame

MAX_THREADS = 1024
_SPINS = 64  # between offers of the core to other threads
_IDLE_SPINS = 3000  # before a worker sleeps: under 0.1 ms
_WAKE_CYCLES = 200_000  # a shorter job does not wake the workers...
_BURST_SECONDS = 250e-6  # ...unless it follows another this closely

# The function that starts an OpenMP team: in LLVM's and Intel's libraries, and in GCC's.
OPENMP_INTERFACES = _LLVM, _GNU = "__kmpc_fork_call", "GOMP_parallel"

Launcher = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


class _Pool(IntEnum):
    WORK = 0
    YIELD_CORE = 1
    ACQUIRE = 2
    RELEASE = 3
    START_TEAM = 4  # GOMP_parallel or __kmpc_fork_call
    THREAD_NUMBER = 5
    MAX_THREADS = 6
    MEMBER = 7
    PATIENCE = 8  # spins before an idle worker sleeps
    PLACE_IN_SOURCE = 9  # LLVM's OpenMP asks for one: two words of flags, and then...
    PLACE_NAME = 11  # ...the address of its text,
    PLACE_TEXT = 12  # which is here
    BUSY = COUNTER_WORDS  # a caller has the workers; others run alone


class _Mailbox(IntEnum):
    STATE = 0
    FRAME = 1
    LOCK = 2
    POOL = 3
    THREAD = 4


class _State(IntEnum):
    SPINNING = 0
    ASLEEP = 1
    INVITED = 2
    WORKING = 3


def _mailbox(thread: Any) -> Any:
    """Where a worker's mailbox lies in the pool. Workers count from 1."""
    return (thread + 1) * COUNTER_WORDS


def _work(pool: Pointer, frame: Pointer, thread: Value) -> None:
    call(pool.pointer_at(_Pool.WORK, I8), frame, thread, pool.pointer_at(_Pool.YIELD_CORE, I8))


def worker(signature: Signature) -> None:
    mailbox = signature.pointer(I64)
    pool, state = mailbox.pointer_at(_Mailbox.POOL, I64), mailbox + _Mailbox.STATE
    spins = Variable(0)
    with repeat_while(lambda: integer(0) < 1):
        relax()  # no yielding: a sleeper that is woken gets its core back sooner than one that gave it away
        spins.add(1)
        invited = load_acquire(state).equals(_State.INVITED)
        with when(invited), when(compare_and_set(state, _State.INVITED, _State.WORKING)):
            _work(pool, mailbox.pointer_at(_Mailbox.FRAME, I64), mailbox[_Mailbox.THREAD])
            exchange(state, _State.SPINNING)
            spins.set(0)
        with (
            when(spins.get() > load_acquire(pool + _Pool.PATIENCE)),
            when(compare_and_set(state, _State.SPINNING, _State.ASLEEP)),
        ):
            call(pool.pointer_at(_Pool.ACQUIRE, I8), mailbox.pointer_at(_Mailbox.LOCK, I8), 1)
            spins.set(0)


def _run_on_workers(pool: Pointer, frame: Pointer, threads: Value) -> None:
    with when(pool[_Pool.PATIENCE].equals(0)):
        pool[_Pool.PATIENCE] = _IDLE_SPINS
    for thread in loop(1, threads):
        mailbox = pool + _mailbox(thread)
        mailbox[_Mailbox.FRAME] = frame
        with when(exchange(mailbox + _Mailbox.STATE, _State.INVITED).equals(_State.ASLEEP)):
            call(pool.pointer_at(_Pool.RELEASE, I8), mailbox.pointer_at(_Mailbox.LOCK, I8))
    _work(pool, frame, integer(0))
    for thread in loop(1, threads):
        state, spins = pool + _mailbox(thread) + _Mailbox.STATE, Variable(0)
        compare_and_set(state, _State.INVITED, _State.SPINNING)  # too late to join
        with repeat_while(lambda: load_acquire(state).equals(_State.WORKING)):  # noqa: B023
            relax()
            spins.add(1)
            with when((spins.get() % _SPINS).equals(0)):
                call(pool.pointer_at(_Pool.YIELD_CORE, I8))


def _openmp_number(pool: Pointer, function: _Pool) -> Value:
    return call(pool.pointer_at(function, I8)) & 0x7FFFFFFF  # it returns a C int


def openmp_member(signature: Signature, interface: str) -> None:
    for _ in range(2 if interface == _LLVM else 0):
        signature.pointer(I32)  # the thread's numbers
    frame = signature.pointer(I64)
    pool = frame.pointer_at(Frame.TEAM, I64)
    thread = _openmp_number(pool, _Pool.THREAD_NUMBER)
    with when(thread < frame[Frame.THREADS]):
        _work(pool, frame, thread)


def _run_on_openmp(pool: Pointer, frame: Pointer, threads: Value, interface: str) -> None:
    start, member = pool.pointer_at(_Pool.START_TEAM, I8), pool.pointer_at(_Pool.MEMBER, I8)
    with when(threads > 1):
        if interface == _LLVM:
            call_variadic(start, [pool + _Pool.PLACE_IN_SOURCE, 1, member], frame)
        else:  # a smaller team would end threads
            call(start, member, frame, maximum(threads, _openmp_number(pool, _Pool.MAX_THREADS)), 0)
    with when(threads <= 1):
        _work(pool, frame, integer(0))


def launch(signature: Signature, interface: str | None) -> Value:
    """Run a slice of the frame's job, on OpenMP's threads or else on ours, and return its outcome."""
    frame = signature.pointer(I64)
    pool = frame.pointer_at(Frame.TEAM, I64)
    threads, outcome = Variable(1), Variable(0)
    with when(frame[Frame.THREADS] > 1):
        threads.set(select(compare_and_set(pool + _Pool.BUSY, 0, 1), frame[Frame.THREADS], 1))
    with scheduler.job_slice(frame, outcome):
        if interface:
            _run_on_openmp(pool, frame, threads.get(), interface)
        else:
            _run_on_workers(pool, frame, threads.get())
    with when(threads.get() > 1):
        exchange(pool + _Pool.BUSY, 0)
    return outcome.get()


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def yield_core_address() -> int:
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)


def _python_api(name: str, *arguments: int) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_size_t] * len(arguments))
    return int(prototype((name, ctypes.pythonapi))(*arguments))


class Pool:
    """Threads that run jobs: our own, or those of the library `openmp`."""

    def __init__(self, openmp: ctypes.CDLL | None = None) -> None:
        words = _mailbox(MAX_THREADS)
        memory = _python_api("PyMem_RawCalloc", words + COUNTER_WORDS, 8)  # outlives the interpreter
        if not memory:
            raise MemoryError("no memory for the thread pool")
        self.address = round_up(memory, COUNTER_WORDS * 8)
        interface = next(name for name in OPENMP_INTERFACES if hasattr(openmp, name)) if openmp else None
        self.launch: Callable[[bytes], int] = Launcher(kernel(launch, interface).address)
        self._words = (ctypes.c_int64 * words).from_address(self.address)
        self._words[_Pool.WORK] = kernel(scheduler.work).address
        self._words[_Pool.YIELD_CORE] = yield_core_address()
        if openmp and interface:
            self._words[_Pool.START_TEAM] = function_address(openmp[interface])
            self._words[_Pool.THREAD_NUMBER] = function_address(openmp.omp_get_thread_num)
            self._words[_Pool.MAX_THREADS] = function_address(openmp.omp_get_max_threads)
            self._words[_Pool.MEMBER] = kernel(openmp_member, interface).address
            self._words[_Pool.PLACE_IN_SOURCE] = 2 << 32  # the flag for a call from C
            self._words[_Pool.PLACE_NAME] = self.address + 8 * _Pool.PLACE_TEXT
            ctypes.memmove(self._words[_Pool.PLACE_NAME], b";recurra;job;0;0;;", 18)
        else:
            self._words[_Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
            self._words[_Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)
            self._worker = kernel(worker).address
        self._threads = MAX_THREADS if openmp else 1
        self._hiring = forks.Lock()
        self._last_hired = 0.0

    def stand_in(self) -> "Pool":
        """The pool that should run a job for several threads now."""
        return self

    def hire(self, threads: int, cycles: int) -> int:
        """How many threads to use now, for a job of about `cycles` that can use `threads`."""
        if threads == 1:
            return 1
        previous, self._last_hired = self._last_hired, time.perf_counter()
        if cycles < _WAKE_CYCLES and self._last_hired - previous > _BURST_SECONDS:
            return 1  # the workers are asleep, and the job would be over before they came
        if threads > self._threads:
            with self._hiring, machine.unpinned():
                while self._threads < min(threads, MAX_THREADS) and self._start_worker():
                    self._threads += 1
            return min(threads, self._threads)
        return threads

    def rest(self) -> None:
        """Send idle workers to sleep now. Another pool's threads then wake on free cores, not on this one."""
        self._words[_Pool.PATIENCE] = 0
        self._last_hired = 0.0

    def _start_worker(self) -> bool:
        lock = _python_api("PyThread_allocate_lock")
        if not lock:
            return False
        _python_api("PyThread_acquire_lock", lock, 1)
        mailbox = _mailbox(self._threads)
        self._words[mailbox + _Mailbox.LOCK] = lock
        self._words[mailbox + _Mailbox.POOL] = self.address
        self._words[mailbox + _Mailbox.THREAD] = self._threads
        return _python_api("PyThread_start_new_thread", self._worker, self.address + 8 * mailbox) != -1


@functools.cache
def own_team() -> Pool:
    return Pool()


forks.in_child(own_team.cache_clear)  # threads do not survive a fork
