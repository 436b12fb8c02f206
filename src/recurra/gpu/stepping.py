"""Running a stepped plan, some steps at a time, as a CUDA graph.

The graph's only argument is a table of sizes and addresses, which a small kernel fills before each replay.
So it holds none of a call's memory, and nothing is copied for it.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recurra.gpu.blocked import table_size
from recurra.gpu.launch import launch
from recurra.gpu.plan import Launch, Plan
from recurra.gpu.recording import note_unrepeatable

GRAPH_STEPS = 16
_FEWEST_STEPS = 3  # that repay a replay, whose launches past the last step still cost a little

_lock = threading.Lock()  # threads can share a stream, and so a table


def capture(enqueue: Callable[[], None]) -> Callable[[], None]:
    """The function that replays, on its caller's stream, what `enqueue` launches."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # the default stream is the first device's
    # A capture makes tensors for PyTorch's generator, which later captures outside inference mode update.
    with (
        torch.inference_mode(False),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        enqueue()
    return graph.replay


def stream_of(device: torch.device) -> int | None:
    """The current stream, or None while the caller is capturing a graph of its own."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


class _Steps:
    """Launches that read one table. Each `stream` has its own, as their calls can overlap."""

    def __init__(
        self, launches: Sequence[tuple[Launch, tuple[int, ...]]], arrays: int, device: torch.device,
        stream: int | None = None,
    ) -> None:  # fmt: skip
        self.launches, self.table = (
            launches,
            torch.empty(table_size(arrays), dtype=torch.int64, device=device),
        )
        self.replay: Callable[[], None] | None = None

    def enqueue(self, count: int = GRAPH_STEPS) -> None:
        for offset in range(count):
            for each, grid in self.launches:
                launch(each.kernel, grid, self.table, offset)


_recorded = functools.lru_cache(128)(_Steps)


def run_steps(plan: Plan, arrays: Sequence[Tensor], steps: int, rows: int, directions: int) -> None:
    assert plan.fill_table
    note_unrepeatable()
    device, rounds = arrays[0].device, steps + plan.lag
    launches = tuple((each, each.grid(rows, directions)) for each in plan.launches)
    if rounds < _FEWEST_STEPS or (stream := stream_of(device)) is None:
        direct = _Steps(launches, len(arrays), device)
        launch(plan.fill_table, (1,), direct.table, *arrays, 0, steps, rows)
        return direct.enqueue(rounds)
    with _lock:
        recorded = _recorded(launches, len(arrays), device, stream)
        for first in range(0, rounds, GRAPH_STEPS):
            launch(plan.fill_table, (1,), recorded.table, *arrays, first, steps, rows)
            if recorded.replay:
                recorded.replay()
            else:
                recorded.enqueue()  # this also compiles and loads the kernels, which a capture must not do
                recorded.replay = capture(recorded.enqueue)
