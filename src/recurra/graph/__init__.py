"""Several operators as one job: fusion, layouts and the memory plan. It knows no framework.

    builder = Builder()
    x = builder.input((1, 80, builder.size(200)), "float32")
    y = elementwise(ops.relu, convolve(x, descriptor, constant(weights), constant(bias)))
    sized = builder.finish([y]).sized([350])  # the same graph, for another length
    sized.prepare(threads).run(x_address, y_address)

A function that has no kernel for its arguments raises `Unsupported` at once, and changes nothing.
"""

from recurra.graph.arithmetic import (
    along_channels,
    batch_norm,
    cos,
    elementwise,
    erf,
    gelu,
    group_norm,
    moments,
    normalize,
    power,
    reduce,
    sin,
    softmax,
)
from recurra.graph.layers import convolve, linear, recur
from recurra.graph.moves import (
    broadcast,
    concatenate,
    constant,
    gather,
    pad,
    permute,
    pixel_shuffle,
    reshape,
    slice_axis,
    split,
)
from recurra.graph.packed import Packed
from recurra.graph.program import Builder, Program, Sized
from recurra.graph.tensors import Tensor, Unsupported
from recurra.graph.views import ordered_strides
from recurra.graph.windows import adaptive_pool, pool, resize
from recurra.operators.small import BAD_INDEX
from recurra.runtime.sizes import Dim, Shape, Size, Symbol, derive, example, reveal

__all__ = [
    "BAD_INDEX", "Builder", "Dim", "Packed", "Program", "Shape", "Size", "Sized", "Symbol", "Tensor",
    "Unsupported", "adaptive_pool", "along_channels", "batch_norm", "broadcast", "concatenate", "constant",
    "convolve", "cos", "derive", "elementwise", "erf", "example", "gather", "gelu", "group_norm", "linear",
    "moments", "normalize", "ordered_strides", "pad", "permute", "pixel_shuffle", "pool", "power", "recur",
    "reduce", "reshape", "resize", "reveal", "sin", "slice_axis", "softmax", "split",
]  # fmt: skip
