"""The plans that tuning has found best on this machine, kept beside the compiled kernels."""

import functools
import hashlib
from typing import NamedTuple

from recurra.jit import cache, targets
from recurra.runtime import machine


class Offer(NamedTuple):
    """The plans for one problem, each as its `repr`."""

    options: list[str]
    chosen: str


def _entry(key: str, threads: int) -> str:
    facts = key, threads, targets.current().name, targets.host_cpu(), machine.cache_bytes()
    return "plan-" + hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@functools.lru_cache(1024)
def recall(key: str, threads: int) -> str:
    """The plan that was remembered for a problem, or nothing."""
    return (cache.read(_entry(key, threads)) or b"").decode()


def remember(key: str, threads: int, option: str) -> None:
    cache.write(_entry(key, threads), option.encode())
    recall.cache_clear()
