"""The tuner, on a clock of the test's own: a run takes as long as its plan says."""

import itertools
import types

import pytest

from recurra.jit.compiler import kernel
from recurra.runtime import choices, tuning
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task


def nothing(signature):
    Task(signature)


class Bench:
    def __init__(self, monkeypatch, seconds, cycles=10**7, share=1):
        self.now, self.ran, self.recordings, self.cycles = 0.0, [], 0, cycles
        clocks = types.SimpleNamespace(perf_counter=lambda: self.now, process_time=lambda: share * self.now)
        monkeypatch.setattr(tuning, "time", clocks)

        def run(call, stop=None):
            self.ran.append(call.notes)
            self.now += seconds(*call.notes, len(self.ran))
            return 0

        monkeypatch.setattr(PreparedCall, "run", run)
        self.call = tuning.prepare(self.record, 2)

    def record(self, recording):
        self.recordings += 1
        recording.notes += [recording.choose("rows", [4, 6, 8]), recording.choose("blocks", ["few", "many"])]
        recording.add(kernel(nothing), {}, cycles=self.cycles)

    def run(self, count):
        for _ in range(count):
            self.call.run()
        return self.call.notes


@pytest.fixture(autouse=True)
def own_memory(monkeypatch):
    entries = {}
    monkeypatch.setattr(choices, "cache", types.SimpleNamespace(read=entries.get, write=entries.__setitem__))
    choices.recall.cache_clear()
    yield
    choices.recall.cache_clear()


def quickest_at_6_and_many(rows, blocks, _):
    return abs(rows - 6) + (blocks == "few") + 10


def test_a_hot_call_finds_the_quickest_plan_and_later_ones_start_from_it(monkeypatch):
    bench = Bench(monkeypatch, quickest_at_6_and_many)
    assert bench.run(20) == [4, "few"] and bench.recordings == 1
    assert bench.run(300) == [6, "many"]
    bench.record(recording := Recording(2))
    assert recording.notes == [6, "many"]
    bench.record(recording := Recording(3))
    assert recording.notes == [4, "few"]


def test_what_wins_on_a_busy_machine_is_not_stored(monkeypatch):
    bench = Bench(monkeypatch, quickest_at_6_and_many, share=0.6)
    assert bench.run(300) == [6, "many"]
    bench.record(recording := Recording(2))
    assert recording.notes == [4, "few"]


def test_short_calls_and_streams_are_not_tuned(monkeypatch):
    short = Bench(monkeypatch, quickest_at_6_and_many, cycles=1000)
    assert type(short.call) is PreparedCall
    bench = Bench(monkeypatch, quickest_at_6_and_many)
    step = bench.call.bind()
    for _ in range(300):
        step()
    assert bench.recordings == 1


def test_slow_rivals_take_a_bounded_share_of_the_time(monkeypatch):
    bench = Bench(monkeypatch, lambda rows, blocks, _: 1 if (rows, blocks) == (4, "few") else 5)
    assert bench.run(5000) == [4, "few"]
    assert bench.now < 1.02 * 5000 and bench.recordings < 8


@pytest.mark.parametrize("start", range(20, 50, 3))
def test_a_noisy_moment_chooses_nothing(monkeypatch, start):
    def seconds(rows, blocks, run):
        is_best = (rows, blocks) == (4, "few")
        return (1 if is_best else 1.05) * (3 if is_best and start <= run < start + 12 else 1)

    assert Bench(monkeypatch, seconds).run(500) == [4, "few"]


def test_a_choice_from_a_long_spell_of_noise_does_not_last(monkeypatch):
    bench = Bench(monkeypatch, lambda rows, blocks, run: 10 + (rows if run > 400 else -rows))
    assert bench.run(400)[0] == 8
    assert bench.run(2000)[0] == 4


def test_an_interrupt_ends_the_tuning_but_not_the_call(monkeypatch):
    bench, count = Bench(monkeypatch, quickest_at_6_and_many), itertools.count()

    def interrupted(*_):
        next(count)
        raise KeyboardInterrupt

    monkeypatch.setattr(Recording, "choose", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bench.run(100)
    assert bench.run(100) == [4, "few"] and next(count) == 1
