"""The large products of a backward pass, over many tokens at once. Their sums have a fixed order."""

import itertools

from recurra.cpu.matmul import narrowing
from recurra.cpu.matmul.multiply import Rows, multiply_by
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.matmul.product import even_pieces
from recurra.cpu.matmul.tile import Sums, tile, tile_rows
from recurra.cpu.tokens import Span, Tokens, over_tokens, share_of_tokens, span_of_tokens, token_row
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, cases, loop, when, whole_or_part
from recurra.jit.dots import Dot
from recurra.jit.shuffles import concatenate
from recurra.jit.storage import ITEMSIZES
from recurra.jit.system import prefetch
from recurra.jit.values import FLOATS, I8, Index, Pointer, Value, constant, minimum, select, target
from recurra.runtime.memory import LINE, round_up
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_TOKEN_BLOCK = 256
_COLUMN_BLOCK_BYTES = 1024  # so that a packed block stays in the second-level cache
_ROW_BLOCK = 96  # at least, to repay the packing
_STRIP = 8  # elements between tokens in a packed strip of rows
_SUM_VECTORS = 4
_TOKENS_AHEAD = 8  # that packing prefetches
_NARROW_VECTORS = 4  # in a row of the operand, below which the adjoint may fill the vectors in its place
_WORTH_TRANSPOSING = 256  # tokens


def _accumulate(home: Pointer, total: Value, count: Index | None, adds: Value) -> None:
    result = Variable(total)
    with when(adds):
        result.set(total + home.load(total.lanes, count))
    home.store(result.get(), count)


def outer_products(
    signature: Signature, left_type: str, right_type: str, dot: Dot, vectors: int, transposed: bool
) -> None:
    """sums[m, n] = the sum over tokens of left[token, m] * right[token, n]; result (+)= sums.

    If `transposed`, a task has every m, result[n, m] takes the sums, and bias[n] the sum of right[token, n].
    """
    element, lanes = dot.sums, target().lanes(dot.sum_size)
    task, width, most_rows = Task(signature), lanes * vectors, tile_rows(target(), vectors)
    rows, columns, row_block, column_block, across = (
        task.integer(name) for name in ("rows", "columns", "row_block", "column_block", "across")
    )
    first_row, first_column = task.index // across * row_block, task.index % across * column_block
    end_row, end_column = minimum(first_row + row_block, rows), minimum(first_column + column_block, columns)
    strip = task.pointer("scratch", element) + task.thread * task.integer("scratch_size")
    panels, result = strip + _TOKEN_BLOCK * _STRIP, task.pointer("result", element)
    own_sums = panels + (_TOKEN_BLOCK * column_block - first_column)
    sums, stride = (own_sums, column_block) if transposed else (result, columns)
    (first, end), adds_to_result = span_of_tokens(task), task.integer("adds") > 0
    reads_left_in_place = dot.group == 1 and left_type == dot.left

    def panel(column: Value) -> Pointer:
        return panels + (column - first_column) * _TOKEN_BLOCK

    def pack_right(token: Value, depth: Value, adds: Value) -> None:
        for column in loop(first_column, end_column, width):
            for count in whole_or_part(columns - column, width):
                total = Variable(constant(0, element, width))
                for k in loop(dot.steps(depth)):
                    sources = [
                        token_row(task, "right", token + at, right_type) + column
                        for at in dot.positions(k, depth)
                    ]
                    values = dot.padded(k, depth, [source.load(width, count) for source in sources])
                    dot.store_right(panel(column), k * width, values)
                    total.add(sum(values[1:], values[0]))
                    for source, offset in itertools.product(sources, range(0, width, LINE // dot.sum_size)):
                        prefetch(source + (task.integer("right.stride") * _TOKENS_AHEAD + offset))
                if transposed:
                    _accumulate(sums + (rows * stride + column), total.get(), None, adds)

    def pack_left(token: Value, depth: Value, row: Value, height: int) -> None:
        for k in loop(dot.steps(depth)):
            sources = [token_row(task, "left", token + at, left_type) + row for at in dot.positions(k, depth)]
            dot.store_right(
                strip, k * _STRIP, dot.padded(k, depth, [each.load(_STRIP, height) for each in sources])
            )

    def multiply_tile(
        token: Value, depth: Value, row: Value, height: int, column: Value, adds: Value
    ) -> None:
        homes = [sums + ((row + r) * stride + column) for r in range(height)]
        for home, offset in itertools.product(homes, range(0, width + 1, LINE // dot.sum_size)):
            prefetch(home + offset, write=True)
        source, step = token_row(task, "left", token, left_type) + row, task.integer("left.stride")
        left, left_step = (source, step) if reads_left_in_place else (strip, _STRIP)

        def finish(totals: Sums) -> None:
            for count in [None] if transposed else whole_or_part(columns - column, width):
                for home, pieces in zip(homes, totals, strict=True):
                    _accumulate(home, concatenate(pieces), count, adds)

        tile(
            [[constant(0, element, lanes)] * vectors] * height,
            dot.steps(depth),
            lambda r, k: dot.load_left(left + k * left_step, r),
            lambda v, k: dot.load_right(panel(column), k * width + v * lanes, lanes),
            finish,
            unroll=4 if height == most_rows else 1,
            ahead=None if transposed else lambda k: prefetch(source + (k * dot.group * step + 2 * _STRIP)),
            step=dot.step,
        )

    for token, depth in even_pieces(first, end, _TOKEN_BLOCK):
        adds = token > first if transposed else (token > first) | adds_to_result
        pack_right(token, depth, adds)
        for row, size in even_pieces(first_row, end_row, most_rows):
            for height in cases(size, range(1, most_rows + 1)):
                if not reads_left_in_place:
                    pack_left(token, depth, row, height)
                for column in loop(first_column, end_column, width):
                    multiply_tile(token, depth, row, height, column, adds)

    for column in loop(first_column, select(first < end, end_column, 0)) if transposed else ():
        for row in loop(rows):
            _accumulate(result + (column * rows + row), sums[row * stride + column], None, adds_to_result)
        with when(~(bias := task.pointer("bias", element)).is_null()):
            _accumulate(bias + column, sums[rows * stride + column], None, adds_to_result)


def weight_gradient(
    recording: Recording, matrix: int, bias: int, adjoint: Tokens, operand: Tokens, tokens: Span,
    *, outputs: int, inputs: int, operands: str, adds: bool,
) -> None:  # fmt: skip
    """Emit matrix (+)= adjoint^T operand, and bias (+)= the adjoint's sum over tokens. Either may be 0."""
    host, itemsize = targets.current(), ITEMSIZES[adjoint.dtype]
    is_narrow = inputs < min(outputs, _NARROW_VECTORS * host.lanes(itemsize))
    transposed = is_narrow and tokens.most >= _WORTH_TRANSPOSING
    if bias and not transposed:
        bias_gradient(recording, bias, adjoint, tokens, columns=outputs, adds=adds)
    if not (matrix or (bias and transposed)):
        return
    left, right = (operand, adjoint) if transposed else (adjoint, operand)
    rows, columns = (inputs * bool(matrix), outputs) if transposed else (outputs, inputs)
    panels = Panels.of(_TOKEN_BLOCK, columns, operands, host)
    # To widen narrow numbers at each use would gain nothing.
    dot = panels.dot if panels.dot.group > 1 else Dot(adjoint.dtype, adjoint.dtype)
    cycles = tokens.most * (rows + 4) * (panels.count * panels.vectors / 2 / dot.group + 0.1)
    across = -(-panels.count * panels.width * itemsize // _COLUMN_BLOCK_BYTES)
    across = max(across, recording.tasks_for(cycles, panels.count)) if transposed else across
    column_block = -(-panels.count // across) * panels.width
    across = -(-columns // column_block)
    down = -(-recording.tasks_for(cycles, across * max(recording.threads, rows // _ROW_BLOCK)) // across)
    row_block = max(1, rows) if transposed else round_up(-(-rows // down), tile_rows(host, panels.vectors))
    size = _TOKEN_BLOCK * (_STRIP + column_block) + transposed * (rows + 1) * column_block
    arguments = left.arguments("left") | right.arguments("right") | tokens.arguments()
    arguments |= {"result": matrix, "bias": bias, "adds": int(adds), "rows": rows, "columns": columns}
    arguments |= {
        "row_block": row_block,
        "column_block": column_block,
        "across": across,
        "scratch_size": size,
    }
    arguments["scratch"] = recording.scratch(recording.threads * size * itemsize)
    source = kernel(outer_products, left.dtype, right.dtype, dot, panels.vectors, transposed)
    recording.add(source, arguments, cycles=cycles, tasks=across * max(1, -(-rows // row_block)))


def column_sums(signature: Signature, dtype: str) -> None:
    itemsize = ITEMSIZES[dtype]
    task, element = Task(signature), FLOATS[itemsize]
    width = target().lanes(itemsize) * _SUM_VECTORS
    (first, end), columns, block = span_of_tokens(task), task.integer("columns"), task.integer("block")
    for token, depth in even_pieces(first, end, _TOKEN_BLOCK // 4):
        for column in loop(task.index * block, minimum((task.index + 1) * block, columns), width):
            for count in whole_or_part(columns - column, width):
                total = Variable(constant(0, element, width))
                for k in loop(depth):
                    total.add((token_row(task, "source", token + k, dtype) + column).load(width, count))
                adds = (token > first) | (task.integer("adds") > 0)
                _accumulate(task.pointer("result", element) + column, total.get(), count, adds)


def bias_gradient(
    recording: Recording,
    result: int,
    source: Tokens,
    tokens: Span,
    *,
    columns: int,
    adds: bool,
) -> None:
    itemsize = ITEMSIZES[source.dtype]
    width, cycles = (
        targets.current().lanes(itemsize) * _SUM_VECTORS,
        tokens.most * (2 + columns * itemsize / 16),
    )
    block = round_up(-(-columns // recording.tasks_for(cycles, columns)), width)
    arguments = source.arguments("source") | {"result": result, "adds": int(adds), "columns": columns}
    arguments |= tokens.arguments() | {"block": block}
    recording.add(kernel(column_sums, source.dtype), arguments, cycles=cycles, tasks=-(-columns // block))


def token_products(signature: Signature, dtype: str) -> None:
    """result[token] = source[token] times a packed matrix."""
    task = Task(signature)
    rows = Rows(task.pointer("rows", I8) + task.thread * task.integer("table_bytes"))
    for token, count in even_pieces(*share_of_tokens(task), _TOKEN_BLOCK):
        for index in loop(count):
            rows.set(index, *(token_row(task, name, token + index, dtype) for name in ("source", "result")))
        multiply_by(task, "matrix", rows, count, (0, task.integer("panels")), task.integer("depth"))


def input_gradient(
    recording: Recording,
    result: Tokens,
    source: Tokens,
    tokens: Span,
    panels: Panels,
    matrix: dict[str, int],
) -> None:
    """`result` needs room for whole panels."""
    arguments = (
        result.arguments("result")
        | source.arguments("source")
        | {"panels": panels.count, "depth": panels.depth}
    )
    for name, argument in matrix.items():
        arguments[f"matrix.{name}"] = argument
    size = arguments["table_bytes"] = narrowing.table_bytes(panels, min(tokens.most, _TOKEN_BLOCK))
    arguments["rows"] = recording.scratch(recording.threads * size)
    over_tokens(recording, token_products, (result.dtype,), arguments, tokens, panels.instructions / 2, 48)
