"""Moving lanes between vectors."""

import operator
from collections.abc import Callable, Sequence

from recurra.jit.values import Value, maximum


def concatenate(pieces: Sequence[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    half = 1 << (len(pieces) - 1).bit_length() - 1
    left, right = concatenate(pieces[:half]), concatenate(pieces[half:])
    return left.shuffle(range(left.lanes + right.lanes), right.slice(0, left.lanes))


def _exchange_blocks(upper: Value, lower: Value, block: int) -> tuple[Value, Value]:
    """Swap the odd `block`-lane groups of `upper` with the even ones of `lower`."""
    lanes = upper.lanes
    even = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
    return upper.shuffle(even, lower), upper.shuffle([lane + block for lane in even], lower)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors or, if they are longer, each of the squares that lie side by side."""
    square = list(rows)
    for block in (1 << level for level in range(len(square).bit_length() - 1)):
        for row in range(len(square)):
            if not row & block:
                square[row], square[row + block] = _exchange_blocks(square[row], square[row + block], block)
    return square


def lane_maximum(vector: Value) -> Value:
    """Of integers, as a scalar."""
    while (half := vector.lanes // 2) > 0:
        vector = maximum(vector.slice(0, half), vector.slice(half, half))
    return vector.first()


def lane_sums(vectors: Sequence[Value], add: Callable[[Value, Value], Value] = operator.add) -> Value:
    """The sum of each vector's lanes, added in an order that does not depend on how many there are."""
    count, lanes, block = len(vectors), vectors[0].lanes, 1
    while block < lanes:
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [add(*_exchange_blocks(*pair, block)) for pair in pairs]
        block *= 2
    return concatenate(vectors).slice(0, count)
