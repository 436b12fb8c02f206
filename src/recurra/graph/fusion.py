"""Moving elementwise work into the kernel before or after it."""

from collections import defaultdict

from recurra.graph.tensors import Convolution, Elementwise, Formula, Operation, Reduction, Tensor, operations
from recurra.operators.small import arithmetic_cycles

_MOST_OPERANDS = 12  # of one kernel
_MOST_CYCLES = 12  # of one kernel's expression, for each number; this bounds the time to compile it
_CHEAP = 0.3  # cycles for each number, up to which computing again beats storing


class _Fusion:
    def __init__(self, outputs: list[Tensor]) -> None:
        self.outputs = set(outputs)
        self.operations = operations(outputs)
        self.elementwise = [each for each in self.operations if type(each) is Elementwise]
        self.readers: dict[Tensor, set[Operation]] = defaultdict(set)
        for operation in self.operations:
            for tensor in operation.inputs:
                self.readers[tensor].add(operation)

    def _hand_inputs_to(self, gone: Operation, heirs: set[Operation]) -> None:
        for tensor in gone.inputs:
            self.readers[tensor] = self.readers[tensor] - {gone} | heirs

    def _inline(self, operation: Elementwise) -> None:
        """Have each reader compute the result for itself."""
        (y,) = operation.results
        for reader in self.readers[y]:
            if type(reader) is Convolution:
                (reader.x,), reader.before = _whole(operation), operation.formula
            else:
                assert isinstance(reader, Elementwise | Reduction)
                reader.formula = reader.formula.replacing(y, operation.formula)
        self._hand_inputs_to(operation, self.readers.pop(y))

    def _can_inline(self, operation: Elementwise) -> bool:
        (y,) = operation.results
        readers = self.readers[y]
        return y not in self.outputs and bool(readers) and all(_accepts(each, operation) for each in readers)

    def join_chains(self) -> None:
        """A chain stays with the last convolution that it reads, which may then absorb it."""
        anchors: dict[Tensor, int] = {}
        for operation in self.operations:
            if type(operation) is Convolution:
                anchors[operation.results[0]] = operation.results[0].number
            elif type(operation) is Elementwise:
                anchors[operation.results[0]] = max([anchors.get(x, 0) for x in _whole(operation)], default=0)
        for operation in reversed(self.elementwise):
            (y,) = operation.results
            reader, *others = self.readers[y] or [operation]
            is_alone = not others and type(reader) is Elementwise
            if is_alone and anchors[y] in (0, anchors[reader.results[0]]) and self._can_inline(operation):
                self._inline(operation)

    def absorb_into_convolutions(self) -> None:
        for operation in self.elementwise:
            (y,) = operation.results
            sources = [
                x
                for x in _whole(operation)
                if type(x.maker) is Convolution and not x.maker.after and x.dtype == y.dtype
                if self.readers[x] == {operation} and x not in self.outputs
            ]
            if sources and _fits_type(operation.formula, y.dtype):
                sums = max(sources, key=lambda x: x.number)
                convolution = sums.maker
                assert type(convolution) is Convolution
                convolution.after, convolution.sums, convolution.results = operation.formula, sums, [y]
                y.maker = convolution
                self._hand_inputs_to(operation, {convolution})

    def absorb_into_readers(self) -> None:
        for operation in self.elementwise:
            (y,) = operation.results
            is_cheap = len(_whole(operation)) <= 1 and arithmetic_cycles(operation.formula.node) <= _CHEAP
            if (
                y.maker is operation
                and (is_cheap or len(self.readers[y]) == 1)
                and self._can_inline(operation)
            ):
                self._inline(operation)


def _whole(operation: Elementwise) -> list[Tensor]:
    """The inputs that do not broadcast."""
    return [x for x in operation.inputs if x.shape == operation.results[0].shape]


def _fits_type(formula: Formula, dtype: str) -> bool:
    return all(x.dtype == dtype for x in formula.tensors)


def _accepts(reader: Operation, operation: Elementwise) -> bool:
    (y,), formula = operation.results, operation.formula
    if y.dtype in ("float16", "bfloat16") and not _fits_type(formula, y.dtype):
        return False  # a cast must round
    if y.dtype != "float64" and any(x.dtype == "float64" for x in formula.tensors):
        return False
    if type(reader) is Convolution:
        is_x_alone = (
            reader.x is y and reader.weights is not y and not (reader.after and y in reader.after.tensors)
        )
        return (
            is_x_alone and not reader.before and len(_whole(operation)) == 1 and _fits_type(formula, y.dtype)
        )
    if not isinstance(reader, Elementwise | Reduction):
        return False
    if type(reader) is Reduction and not _whole(operation):
        return False
    shape = reader.shape if type(reader) is Reduction else reader.results[0].shape
    return (
        shape == y.shape
        and len({*reader.inputs, *operation.inputs}) <= _MOST_OPERANDS
        and arithmetic_cycles(formula.node) + arithmetic_cycles(reader.formula.node) <= _MOST_CYCLES
    )


def fuse(outputs: list[Tensor]) -> None:
    """Change the operations that make the outputs, in place."""
    fusion = _Fusion(outputs)
    fusion.join_chains()
    fusion.absorb_into_convolutions()
    fusion.absorb_into_readers()
