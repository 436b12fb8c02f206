"""Calls that tune themselves.

A planner offers several plans that give the same bits, through `Recording.choose`. Once a call is hot, each
of the other plans fights a duel with the present one, on real runs. The two take turns, so that a noisy
moment hits both alike. Later the duels are fought again, ever more seldom, so that no mistake lasts.
"""

import statistics
import threading
import time
from collections.abc import Callable, Generator, Iterator

from recurra.runtime import choices
from recurra.runtime.call import PreparedCall
from recurra.runtime.openmp import default_team
from recurra.runtime.pool import Pool
from recurra.runtime.recording import Recording

_WORTH_TUNING = 60_000  # cycles; in a shorter call, the count of runs would be noticed
_FIRST_REST_CYCLES, _FIRST_REST_RUNS = 200_000_000, 8  # both must pass before any duel
_LONGER_REST = 64  # from one tournament to the next
_WASTE = 0.1  # the share of time that recording rivals, and running slower ones, may take meanwhile
_TURNS = 5  # that each side takes; a rival may lose one of them
_MARGIN = 0.98  # of the time, which a rival must beat
_HOPELESS = 1.15
_UNDISTURBED = 0.85  # of the time that its threads wanted, which a duel must get for its result to be stored

# It yields the call to run, and is sent the seconds that this took.
type _Timing = Generator[PreparedCall, float, None]


def _turn(call: PreparedCall) -> Generator[PreparedCall, float, float]:
    yield call  # this run brings its data into the right caches
    return min((yield call), (yield call))


class TunedCall(PreparedCall):
    """Runs the quickest recording that it has found so far.

    `offers` are those of the `first` call's recording, or None if that was made for other sizes too.
    """

    def __init__(
        self,
        record: Callable[[Recording], None],
        first: PreparedCall,
        offers: dict[str, choices.Offer] | None,
    ) -> None:
        self._record, self._offers, self._is_exact = record, offers or {}, offers is not None
        self._adopt(first)
        self._first_rest = max(_FIRST_REST_RUNS, _FIRST_REST_CYCLES * self.threads // max(1, self.cycles))
        self._rest = self._first_rest  # runs until the next one is timed
        self._timing: _Timing | None = None
        self._busy = threading.Lock()
        self._cpu_wanted = self._cpu_got = 0.0  # seconds, in this duel

    def _adopt(self, call: PreparedCall) -> None:
        self._best = call
        vars(self).update(vars(call))

    def run(self, *values: int, stop: Callable[[], bool] | None = None) -> int:
        self._rest -= 1
        if self._rest >= 0 or not self._busy.acquire(blocking=False):
            return self._best.run(*values, stop=stop)
        try:
            if self._timing is None:
                self._timing = self._tournaments()
                self._next = next(self._timing)
            cpu_start, start = time.process_time(), time.perf_counter()
            if not (outcome := self._next.run(*values, stop=stop)):
                seconds = time.perf_counter() - start
                self._cpu_wanted += seconds * self._next.threads
                self._cpu_got += min(time.process_time() - cpu_start, seconds * self._next.threads)
                self._next = self._timing.send(seconds)
        except StopIteration:  # an interrupt has ended the tournaments
            self._rest = 1 << 62
        finally:
            self._busy.release()
        return outcome

    def bind(self, *values: int) -> Callable[[], int]:
        """A stream keeps to one plan, and pays nothing for tuning."""
        return self._best.bind(*values)

    def _tournaments(self) -> _Timing:
        rest = self._first_rest
        if not self._is_exact:
            self._record(recording := Recording(self._most_threads))
            self._adopt(PreparedCall(recording, self._team))
            self._offers = recording.offers
        yield self._best
        while True:
            fought: set[tuple[str, str]] = {(key, offer.chosen) for key, offer in self._offers.items()}
            while rival := next(self._rivals(fought), None):
                fought.add(rival)
                yield from self._duel(*rival)
            self._rest = rest = rest * _LONGER_REST
            yield self._best

    def _rivals(self, fought: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """A choice may bring others with it, so the offers can change from one duel to the next."""
        for key, offer in self._offers.items():
            yield from [
                (key, each) for each in offer.options if each != offer.chosen and (key, each) not in fought
            ]

    def _duel(self, key: str, option: str) -> _Timing:
        start, recording = time.perf_counter(), Recording(self._most_threads)
        recording.picks = {name: offer.chosen for name, offer in self._offers.items()} | {key: option}
        self._record(recording)
        rival = PreparedCall(recording, self._team)
        wasted, ratios = time.perf_counter() - start, list[float]()
        self._cpu_wanted = self._cpu_got = 0.0
        for _ in range(_TURNS):
            theirs, ours = (yield from _turn(rival)), (yield from _turn(self._best))
            ratios.append(theirs / ours)
            wasted += 3 * max(0, theirs - ours)
            if has_lost := sum(each >= 1 for each in ratios) > 1 or min(ratios) > _HOPELESS:
                break
        if not has_lost and statistics.median(ratios) < _MARGIN:
            self._adopt(rival)
            self._offers = recording.offers
            # The next process may have more cores to itself.
            if self._cpu_got >= _UNDISTURBED * self._cpu_wanted:
                choices.remember(key, self._most_threads, option)
        self._rest = max(0, int(wasted / _WASTE / ours) - 6 * len(ratios))
        yield self._best


def prepare(
    record: Callable[[Recording], None], threads: int, team: Callable[[], Pool] = default_team
) -> PreparedCall:
    """The call that `record` describes, by declaring slots and emitting kernels. It may be asked again."""
    recording = Recording(threads)
    record(recording)
    if recording.offers and recording.cycles >= _WORTH_TUNING:
        return TunedCall(record, PreparedCall(recording, team), recording.offers)
    return PreparedCall(recording, team)
