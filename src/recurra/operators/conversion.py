"""Converting whole arrays to and from the narrow types, many times faster than NumPy does."""

import functools

import numpy as np

from recurra.cpu.conversion import convert
from recurra.runtime.job import Job, Recording
from recurra.runtime.memory import Array
from recurra.runtime.pool import Pool


@functools.lru_cache(256)
def _job(result_type: str, source_type: str, size: int, threads: int) -> Job:
    recording = Recording(threads)
    convert(recording, (recording.slot("result"), result_type), (recording.slot("source"), source_type), size)
    return recording.job()


def converted(array: Array, dtype: np.dtype[np.generic], team: Pool, threads: int) -> Array:
    """`array.astype(dtype, copy=False)`, for a contiguous array and among float32, float16 and bfloat16."""
    if array.dtype == dtype:
        return array
    both = {"source": array, "result": np.empty(array.shape, dtype)}
    job = _job(dtype.name, array.dtype.name, array.size, threads)
    job.run(team, job.bind({}, both))
    return both["result"]
