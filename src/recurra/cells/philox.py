"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), over any type of wrapping 32-bit words."""

from collections.abc import Callable, Sequence
from typing import Any

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(
    counter: Sequence[Any], key: Sequence[Any], multiply: Callable[[Any, int], tuple[Any, Any]]
) -> list[Any]:
    """Four random words. `multiply` gives the high and low halves of a product."""
    a, b, c, d = counter
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = multiply(a, _MULTIPLIERS[0]), multiply(c, _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]
