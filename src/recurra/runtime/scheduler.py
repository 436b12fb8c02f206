"""The generated loop that every thread of a job runs.

A job is a sequence of rounds. A round holds independent groups; a group runs its phases in order;
a phase is a set of tasks, dealt into one queue per thread. A thread serves its own queues, so that
its weights stay in its cache, and takes from the others when it has nothing to do. Threads wait for
tasks to be done, never for each other: a job finishes however few of them show up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, call, loop, repeat_while, when
from recurra.jit.system import compare_and_set, exchange, fetch_add, flushing_denormals, load_acquire, relax
from recurra.jit.values import I8, I64, Pointer, Value, select
from recurra.runtime.program import COUNTER_WORDS, PAUSED, Frame, Program, Queue

_QUEUE_WORDS = len(Queue._fields)
_PATIENCE = 32  # spins between looks at other threads' queues
_YIELD_AFTER = 1024  # spins, after which whoever holds the awaited task may need this core
_SLICE_CYCLES = 200_000_000  # then the job pauses, and Python can handle signals


def _counters(frame: Pointer) -> Pointer:
    program = frame.pointer_at(Frame.PROGRAM, I64)
    return frame.pointer_at(Frame.WORKSPACE, I64) + program[Program.COUNTERS_AT]


class _Worker:
    def __init__(self, frame: Pointer, thread: Value) -> None:
        self.frame, self.thread = frame, thread
        self.program = frame.pointer_at(Frame.PROGRAM, I64)
        self.counters = _counters(frame)
        self.cycles = Variable(0)
        self.idle = Variable(0)

    def field(self, queue: Value, name: str) -> Value:
        return self.program[queue + Queue._fields.index(name)]

    def is_running(self) -> Value:
        return load_acquire(self.counters).equals(0)

    def is_done(self, queue: Value) -> Value:
        done = load_acquire(self.counters + self.field(queue, "done"))
        return done.equals(self.field(queue, "phases") * self.field(queue, "group_tasks"))

    def run_next_task(self, queue: Value, idle_after: int) -> None:
        """Claim and run the queue's next task, if it has one whose phase is open."""
        claimed, done = (self.counters + self.field(queue, name) for name in ("claimed", "done"))
        ticket, tasks = load_acquire(claimed), self.field(queue, "tasks")
        phase = ticket // tasks
        is_open = load_acquire(done) >= phase * self.field(queue, "group_tasks")
        with (
            when(is_open & (phase < self.field(queue, "phases"))),
            when(compare_and_set(claimed, ticket, ticket + 1)),
        ):
            task = self.field(queue, "first_task") + ticket % tasks
            arguments = self.program + self.field(queue, "arguments")
            kernel = (self.program + queue).pointer_at(Queue._fields.index("kernel"), I8)
            stop = call(kernel, arguments, self.frame, self.thread, self.field(queue, "group"), phase, task)
            with when(stop > 0):
                exchange(self.counters, stop)
            fetch_add(done, 1)
            self.idle.set(idle_after)
            self.cycles.add(self.field(queue, "cycles"))
            with when(self.cycles.get() > _SLICE_CYCLES):
                compare_and_set(self.counters, 0, PAUSED)


def work(signature: Signature) -> None:
    """Serve a job as `thread` until it is finished, paused or stopped."""
    frame, thread, yield_core = signature.pointer(I64), signature.integer(), signature.pointer(I8)
    worker = _Worker(frame, thread)
    threads = frame[Frame.THREADS]
    with flushing_denormals():
        for round_ in loop(worker.program[Program.ROUNDS]):
            first, end = (worker.program[round_ + (Program.ROUND_STARTS + side)] for side in (0, 1))
            unfinished = Variable(first)
            with repeat_while(lambda: (unfinished.get() < end) & worker.is_running()):  # noqa: B023
                worker.idle.add(1)
                for queue in loop(first + thread * _QUEUE_WORDS, end, threads * _QUEUE_WORDS):
                    worker.run_next_task(queue, idle_after=0)
                with when(worker.idle.get() > 0):
                    with when((worker.idle.get() % _PATIENCE).equals(0)):
                        for queue in loop(unfinished.get(), end, _QUEUE_WORDS):
                            worker.run_next_task(queue, idle_after=_PATIENCE - 1)
                        with when(worker.idle.get() > _YIELD_AFTER):
                            call(yield_core)
                    finished = worker.is_done(unfinished.get())
                    unfinished.add(select(finished, _QUEUE_WORDS, 0))
                    with when(~finished):
                        relax()
            worker.idle.set(0)


@contextmanager
def job_slice(frame: Pointer, outcome: Variable) -> Iterator[None]:
    """Around the threads' work: ready the counters before it, and set `outcome` after it."""
    counters = _counters(frame)
    count = frame.pointer_at(Frame.PROGRAM, I64)[Program.COUNTERS]
    for counter in loop(select(frame[Frame.RESUMING] > 0, 1, count)):
        counters[counter * COUNTER_WORDS] = 0
    yield
    outcome.set(load_acquire(counters))
