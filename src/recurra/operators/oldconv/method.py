"""The two ways to convolve a tile, and Winograd's transforms as code.

For the weights' gradient, direct convolution is the plain case of Winograd's: one position, with a row
for each output pixel that holds all the inputs under the kernel.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from recurra.jit.dots import Dot
from recurra.jit.values import Value, fma
from recurra.operators.oldconv.transforms import Matrix, Transforms, transforms

Count = TypeVar("Count", int, Value)  # known now, or only to a running kernel

LONGEST_ROW = 46_300  # of int16, by norm: even after rounding, the product of two such rows fits in int32


class Method(NamedTuple):
    winograd: bool
    side: int  # of a tile of outputs
    kernel: tuple[int, int]
    itemsize: int
    vectors: int  # in a panel of output channels
    on_the_fly: bool = False  # weights are transformed just before use, so that transform is the cheap one
    dot: Dot | None = None  # for integer products
    planes: int = 0  # if pixels are in the lanes, the output channels in a product tile

    @property
    def matrices(self) -> Transforms:
        return transforms(self.side, self.kernel[0], monic=self.on_the_fly)

    @property
    def fly_depth(self) -> int:
        """Input channels of one panel that are transformed at a time."""
        return 64 if self.vectors <= 2 else 32

    @property
    def window(self) -> tuple[int, int]:
        return self.side + self.kernel[0] - 1, self.side + self.kernel[1] - 1

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def positions(self) -> int:
        return self.window[0] * self.window[1] if self.winograd else 1

    @property
    def rows(self) -> int:
        """Of a product, for each tile."""
        return 1 if self.winograd else self.side**2

    def depth(self, channels: int) -> int:
        return channels if self.winograd else channels * self.taps

    @property
    def is_balanced(self) -> bool:
        """Whether operands are int16, which stands in for floats, rather than a quantised layer's int8."""
        return self.dot is not None and self.dot.right == "int16"

    @property
    def largest_integer(self) -> int:
        return 32767 if self.is_balanced else 127

    @property
    def longest_sum(self) -> int:
        """In input channels. More would lose accuracy, in floats where large terms cancel."""
        return 256 if self.dot and not self.is_balanced else 128

    @property
    def integer_row(self) -> int:
        """The stride of rounded inputs, with room for their step. It is fixed, to save address arithmetic."""
        return self.steps(self.longest_sum) + 16

    def steps(self, depth: Count) -> Count:
        """Of a product tile, which may take several numbers in each."""
        return (depth + (self.dot.group - 1)) // self.dot.group if self.dot else depth

    def panel_size(self, depth: Count, width: int) -> Count:
        """Of transformed weights, in elements of the sums' size."""
        if not self.dot:
            return depth * width
        heading = width * (1 + bool(self.dot.offset))
        return self.steps(depth) * (width * self.dot.right_size // self.dot.left_size) + heading

    def __str__(self) -> str:
        if self.planes:
            return "direct, along pixels"
        numbers = f" in {self.dot.right}" if self.dot else ""
        return f"Winograd F({self.side},{self.kernel[0]}){numbers}" if self.winograd else "direct"


def _weighted_sum(terms: Sequence[tuple[Fraction, Value]]) -> Value:
    (factor, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * float(factor)
    for factor, value in others:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else fma(value, float(factor), total)
        )
    return total


def _mirrors(first: Sequence[Fraction], second: Sequence[Fraction]) -> bool:
    return all(abs(a) == abs(b) for a, b in zip(first, second, strict=True))


def apply(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix @ values. The rows, or the columns, for the points p and -p differ only in signs."""
    columns = list(zip(*matrix, strict=True))
    if len(matrix) < len(values):
        terms: list[list[tuple[Fraction, Value]]] = [
            [(row[0], values[0]), (row[-1], values[-1])] for row in matrix
        ]
        for index in range(1, len(values) - 1, 2):
            assert _mirrors(columns[index], columns[index + 1])
            total, difference = values[index] + values[index + 1], values[index] - values[index + 1]
            for row, summands in zip(matrix, terms, strict=True):
                summands.append((row[index], total if row[index] == row[index + 1] else difference))
        return [_weighted_sum(summands) for summands in terms]
    results = [_weighted_sum(list(zip(matrix[0], values, strict=True)))]
    for first, second in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        assert _mirrors(first, second)
        triples = [triple for triple in zip(first, second, values, strict=True) if triple[0]]
        even = _weighted_sum([(a, value) for a, b, value in triples if a == b])
        scale = [a for a, b, _ in triples if a != b][-1]  # taken out, it rides on the last two operations
        odd = _weighted_sum([(a / scale, value) for a, b, value in triples if a != b])
        results += [_weighted_sum([(Fraction(1), even), (sign * scale, odd)]) for sign in (1, -1)]
    return [*results, _weighted_sum(list(zip(matrix[-1], values, strict=True)))]


def transform(
    matrix: Matrix, load: Callable[[int, int], Value], store: Callable[[int, int, Value], None]
) -> None:
    """matrix @ square @ matrix.T, on a square of vectors."""
    side = range(len(matrix[0]))
    columns = [apply(matrix, [load(row, column) for row in side]) for column in side]
    for row, values in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(apply(matrix, values)):
            store(row, column, value)
