"""The order in which operations run.

One branch is finished before the next begins, whatever order the front end gave. Fewer tensors are then
alive at once, and each is still in a cache when it is read.
"""

import math

from recurra.graph.tensors import Operation, Tensor
from recurra.runtime.sizes import example

_SMALL = 8  # an input that is this many times smaller than another is made last, just before it is read


def _in_turn(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    sizes = {tensor: math.prod(map(example, tensor.shape)) for tensor in tensors}
    largest = max(sizes.values(), default=0)
    return sorted(tensors, key=lambda tensor: (_SMALL * sizes[tensor] <= largest, tensor.number))


def schedule(outputs: list[Tensor]) -> list[Operation]:
    """The operations that the outputs need, each after the makers of its inputs."""
    done: dict[Operation, None] = {}
    waiting = [(y.maker, False) for y in sorted(outputs, key=lambda y: -y.number)]
    while waiting:
        operation, is_ready = waiting.pop()
        if is_ready:
            done[operation] = None
        elif operation not in done:
            waiting += [(operation, True), *((x.maker, False) for x in reversed(_in_turn(operation.inputs)))]
    return list(done)
