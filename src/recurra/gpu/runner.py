"""Choosing a scan's plan, and running it."""

import functools
import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from recurra.gpu import blocked, resident
from recurra.gpu.launch import TooLarge, launch
from recurra.gpu.plan import Launch, Plan
from recurra.gpu.scan import ROWS, Key, Operand, Scan, first_state, last_state
from recurra.gpu.stepping import run_steps

log = logging.getLogger("recurra")
_LARGE_BATCH, _LARGE_TILE = 64, 32  # past the first, programs take the second's rows, to read weights less
_too_large: set[tuple[tuple[Launch, ...], torch.device]] = set()


@functools.lru_cache(512)
def plans(scan: Scan, algo: str, is_large: bool) -> list[Plan]:
    """In order of preference. The last one needs little shared memory."""
    on_chip = [resident.plan(scan)] if algo != "standard" and resident.fits(scan) else []
    if algo.startswith("persist"):
        return [*on_chip, blocked.streamed(scan)]
    return [*on_chip, blocked.stepped(scan, _LARGE_TILE if is_large else ROWS)]


def operands(arrays: Mapping[Key, Tensor]) -> tuple[Operand, ...]:
    return tuple(Operand(key, tensor.shape[-1], tensor.dtype) for key, tensor in arrays.items())


def _through_scratch(plan: Plan, scan: Scan, arrays: Mapping[Key, Tensor], steps: int, rows: int) -> None:
    """The states start in half 0 of the first scratch array, and each step moves them to the other half."""
    given = [arrays[each.key] for each in scan.step_arrays]
    shape = 2, rows, scan.directions
    scratch = [given[0].new_zeros(*shape, each.width, dtype=each.dtype) for each in plan.scratch]
    carried = [
        scratch[0].transpose(1, 2).narrow(-1, column, node.width)
        for column, node in zip(scan.state_columns, scan.step.states, strict=False)
    ]
    for index, halves in enumerate(carried):
        if first_state(index) in arrays:
            halves[0].copy_(arrays[first_state(index)])
    if plan.fill_table:
        run_steps(plan, [*given, *scratch], steps, rows, scan.directions)
    else:
        _launch_once(plan, scan, [*given, *scratch], steps, rows)
    for index, halves in enumerate(carried):
        if last_state(index) in arrays:
            arrays[last_state(index)].copy_(halves[steps % 2])


def _launch_once(plan: Plan, scan: Scan, arrays: Iterable[Tensor], steps: int, rows: int) -> None:
    (only,) = plan.launches
    launch(only.kernel, only.grid(rows, scan.directions), *arrays, steps, rows)


def _run(plan: Plan, scan: Scan, arrays: Mapping[Key, Tensor], steps: int, rows: int) -> None:
    if plan.scratch:
        _through_scratch(plan, scan, arrays, steps, rows)
    else:
        _launch_once(plan, scan, arrays.values(), steps, rows)
    log.info("hidden=%d steps=%d batch=%d: the %s GPU kernel", scan.hidden, steps, rows, plan.name)


def run(scan: Scan, algo: str, arrays: Mapping[Key, Tensor], steps: int, rows: int) -> None:
    if not rows:
        return None
    *preferred, last = plans(scan, algo, rows > _LARGE_BATCH)
    device = next(iter(arrays.values())).device
    for plan in preferred:
        if (attempt := (plan.launches, device)) not in _too_large:
            try:
                return _run(plan, scan, arrays, steps, rows)
            except TooLarge as error:
                log.info("the %s kernel is too large for this GPU: %s", plan.name, error)
                _too_large.add(attempt)
    return _run(last, scan, arrays, steps, rows)
