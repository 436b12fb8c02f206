"""How threads share out a recurrent layer. Pure arithmetic on a cost model, in cycles."""

import functools
from typing import NamedTuple

from recurra.cpu.rnn.layout import Matrix, StepLayout

_SYNC = 700  # for a stage's results to reach the other threads...
_SYNC_PER_PART = 50  # ...and more for each of them
_START = 3000  # to bring in another thread
_STAGE = 120  # latency and bookkeeping
_EPILOGUE = 8  # for each vector that a product or a state brings in
_NEAR_BYTES, _FAR_BYTES = 28, 18  # a cycle, from a core's own cache and from the shared one
_MOST_ROWS = 192  # in a group, so that its results stay in cache
_FEWEST_ROWS = 12  # in a group that need not be so small
_TILE_ROWS = 6
_NEARLY_FREE = 1.04
_RIVALS, _CLOSE = 3, 1.7  # so many other splits are worth trying, if their estimates are within this factor
_INPUT_ROWS = 96  # enough for the input product to hide the reading of its weights


class Hardware(NamedTuple):
    threads: int
    cache_bytes: int


class Plan(NamedTuple):
    together: bool  # the directions run side by side
    groups: int  # of rows, which never wait for each other
    parts: int  # of the units, which meet after every stage
    input_steps: int  # steps whose input product is done at once; a power of two
    cycles: float  # that a step of one group takes
    turns: int  # groups for each thread
    reason: str = "found by tuning"

    @property
    def step_cycles(self) -> float:
        return self.cycles * self.turns

    @property
    def split(self) -> tuple[bool, int, int, int]:
        """All that tells it from the other plans for its problem."""
        return self.together, self.groups, self.parts, self.input_steps

    def __str__(self) -> str:
        return (
            f"{'directions side by side, ' * self.together}{self.groups} row group(s) x "
            f"{self.parts} unit part(s), input product {self.input_steps} step(s) at once ({self.reason})"
        )


@functools.lru_cache(4096)
def _step_cycles(layout: StepLayout, rows: int, parts: int, input_steps: int, cache_bytes: int) -> float:
    def share(width: int) -> float:
        return min(1, -(-layout.granules(width) // parts) * layout.granule(width) / width)

    step, resident = layout.step, sum(_bytes(m) * share(m.units) for m in layout.recurrent.values())
    near = min(1, 0.75 * cache_bytes / resident) if resident else 1
    cycles = 0.0
    for matrix in layout.matrices:
        size, panels = _bytes(matrix) * share(matrix.units), matrix.panels
        arithmetic = rows * matrix.heads * share(matrix.units) * panels.instructions / 2
        if matrix is layout.input_matrix:
            reading = size / _FAR_BYTES / input_steps
        else:
            reading = size * (near / _NEAR_BYTES + (1 - near) / _FAR_BYTES)
        cycles += max(arithmetic, reading) + 0.1 * min(arithmetic, reading)
        row_shares = 2 * -(-rows // parts) if step.by_rows else rows * share(matrix.units)
        cycles += row_shares * matrix.heads * panels.count * panels.vectors * _EPILOGUE / 2
        if step.by_rows and parts > 1:  # results cross between cores
            cycles += rows * matrix.heads * panels.columns * layout.itemsize / 16 / min(rows, parts)
    meeting = _SYNC + _SYNC_PER_PART * parts + rows * step.state_widths[0] * layout.itemsize / 16
    return cycles + len(step.stages) * _STAGE + (len(step.ticks) - step.wraps_round) * meeting * (parts > 1)


def _bytes(matrix: Matrix) -> int:
    return matrix.heads * matrix.panels.bytes


def _stays_near(layout: StepLayout, cache_bytes: int) -> bool:
    return sum(map(_bytes, layout.matrices)) < cache_bytes / 2


def _input_steps(layout: StepLayout, rows: int, steps: int, cache_bytes: int) -> int:
    if layout.input_matrix is None:
        return 1
    wanted = _INPUT_ROWS
    if _stays_near(layout, cache_bytes):
        wanted = 2 * _TILE_ROWS if rows < _TILE_ROWS else 1  # only to fill the tile
    return 1 << (min(steps, -(-wanted // rows)) - 1).bit_length()


def _with_groups(
    layout: StepLayout, steps: int, batch: int, side_by_side: int, parts: int, cache_bytes: int
) -> Plan:
    """Several groups for each thread, where that is nearly free, let a quicker core take over some."""

    def with_turns(turns: int) -> Plan:
        rows = -(-batch // (side_by_side * turns))
        input_steps = _input_steps(layout, rows, steps, cache_bytes)
        return Plan(
            False,
            -(-batch // rows),
            parts,
            input_steps,
            _step_cycles(layout, rows, parts, input_steps, cache_bytes),
            turns,
        )

    fewest = with_turns(-(-batch // (side_by_side * _MOST_ROWS)))
    if side_by_side > 1 and parts == 1 and _stays_near(layout, cache_bytes):
        for turns in (4, 2):
            if (
                turns > fewest.turns
                and batch >= side_by_side * turns * _FEWEST_ROWS
                and (finer := with_turns(turns)).step_cycles < _NEARLY_FREE * fewest.step_cycles
            ):
                return finer
    return fewest


@functools.lru_cache(256)
def plans(
    layout: StepLayout, directions: int, steps: int, batch: int, algo: str, hardware: Hardware
) -> list[Plan]:
    """The split that should finish first, for a mean of `batch` live rows, and then its rivals."""
    most_parts = 1 if algo == "standard" else max(layout.granules(s.width) for s in layout.step.stages)
    options = []
    for together in {False, directions > 1 and hardware.threads > 1}:
        threads = hardware.threads // directions if together else hardware.threads
        every_split = range(1, min(threads, most_parts) + 1)
        for parts in every_split[-1:] if algo.startswith("persist") else every_split:
            most_groups = min(batch, threads // parts)
            for wanted in {most_groups >> halvings for halvings in range(most_groups.bit_length())}:
                chosen = _with_groups(layout, steps, batch, wanted, parts, hardware.cache_bytes)
                used = wanted * parts * (directions if together else 1)
                total = (
                    chosen.step_cycles * steps * (1 if together else directions) + _START * (used - 1) ** 0.5
                )
                options.append((total, chosen._replace(together=together)))
    (best, chosen), *others = sorted(options)
    rival = f"{others[0][0]:.3g} for the next best split" if others else "no other split possible"
    rivals = [each for cycles, each in others[:_RIVALS] if cycles < _CLOSE * best]
    rivals += [
        each._replace(input_steps=n)
        for each in [chosen, *rivals[:1]]
        for n in _other_input_steps(layout, each, steps, batch)
    ]
    return [chosen._replace(reason=f"algo {algo}: an estimated {best:.3g} cycles, with {rival}"), *rivals]


def _other_input_steps(layout: StepLayout, plan: Plan, steps: int, batch: int) -> list[int]:
    rows, more, fewer = -(-batch // plan.groups), plan.input_steps * 4, plan.input_steps // 2
    is_useful = more <= steps and more * rows <= 4 * _MOST_ROWS
    return [*[more] * is_useful, *[fewer] * (fewer > 0)] if layout.input_matrix else []
