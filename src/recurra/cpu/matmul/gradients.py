"""The large products of a backward pass, over many tokens at once. Their sums have a fixed order."""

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
from recurra.jit.values import FLOATS, I8, Index, Pointer, Value, constant, minimum, target
from recurra.runtime.memory import round_up
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_TOKEN_BLOCK = 256
_COLUMN_BLOCK_BYTES = 1024  # so that a packed block stays in the second-level cache
_ROW_BLOCK = 96  # at least, to repay the packing
_STRIP = 8  # elements between tokens in a packed strip of rows
_SUM_VECTORS = 4


def _accumulate(home: Pointer, total: Value, count: Index | None, adds: Value) -> None:
    result = Variable(total)
    with when(adds):
        result.set(total + home.load(total.lanes, count))
    home.store(result.get(), count)


def outer_products(signature: Signature, left_type: str, right_type: str, dot: Dot, vectors: int) -> None:
    """result[m, n] (+)= the sum over tokens of left[token, m] * right[token, n]."""
    itemsize = ITEMSIZES[left_type]
    task, element, lanes = Task(signature), FLOATS[itemsize], target().lanes(itemsize)
    width, most_rows = lanes * vectors, tile_rows(target(), vectors)
    columns, row_block, column_block = (
        task.integer(name) for name in ("columns", "row_block", "column_block")
    )
    first_row, first_column = (
        task.index // task.integer("across") * row_block,
        task.index % task.integer("across") * column_block,
    )
    end_row, end_column = (
        minimum(first_row + row_block, task.integer("rows")),
        minimum(first_column + column_block, columns),
    )
    strip = task.pointer("scratch", element) + task.thread * task.integer("scratch_size")
    panels = strip + _TOKEN_BLOCK * _STRIP
    first, end = span_of_tokens(task)

    def panel(column: Value) -> Pointer:
        return panels + (column - first_column) * _TOKEN_BLOCK

    def multiply_tile(row: Value, height: int, column: Value, steps: Value, adds: Value) -> None:
        homes = [task.pointer("result", element) + (row + r) * columns + column for r in range(height)]
        for home in homes:
            prefetch(home + (width - 1))

        def finish(sums: Sums) -> None:
            for count in whole_or_part(columns - column, width):
                for home, totals in zip(homes, sums, strict=True):
                    _accumulate(home, concatenate(totals), count, adds)

        tile(
            [[constant(0, element, lanes)] * vectors] * height,
            steps,
            lambda r, k: dot.load_left(strip, k * _STRIP + r),
            lambda v, k: dot.load_right(panel(column), k * width + v * lanes, lanes),
            finish,
            unroll=4 if height == most_rows else 1,
            step=dot.step,
        )

    for token, depth in even_pieces(first, end, _TOKEN_BLOCK):
        adds = (token > first) | (task.integer("adds") > 0)
        steps = dot.steps(depth)
        for k in loop(steps):
            sources = [token_row(task, "right", token + at, right_type) for at in dot.positions(k, depth)]
            for column in loop(first_column, end_column, width):
                for count in whole_or_part(columns - column, width):
                    values = [(source + column).load(width, count) for source in sources]
                    dot.store_right(panel(column), k * width, dot.padded(k, depth, values))
        for row, size in even_pieces(first_row, end_row, most_rows):
            for height in cases(size, range(1, most_rows + 1)):
                for k in loop(steps):
                    sources = [
                        token_row(task, "left", token + at, left_type) + row for at in dot.positions(k, depth)
                    ]
                    values = [source.load(_STRIP, height) for source in sources]
                    dot.store_right(strip, k * _STRIP, dot.padded(k, depth, values))
                    for source in sources:
                        prefetch(source + 2 * _STRIP)
                for column in loop(first_column, end_column, width):
                    multiply_tile(row, height, column, steps, adds)


def weight_gradient(
    recording: Recording, result: int, left: Tokens, right: Tokens, tokens: Span,
    *, rows: int, columns: int, operands: str, adds: bool,
) -> None:  # fmt: skip
    host, itemsize = targets.current(), ITEMSIZES[left.dtype]
    panels = Panels.of(_TOKEN_BLOCK, columns, operands, host)
    dot = panels.dot if panels.dot.group > 1 else Dot(left.dtype, left.dtype)  # widening would gain nothing
    across = -(-panels.count * panels.width * itemsize // _COLUMN_BLOCK_BYTES)
    column_block = -(-panels.count // across) * panels.width
    across = -(-columns // column_block)
    cycles = tokens.most * rows * (panels.count * panels.vectors / 2 / dot.group + 0.3)
    down = -(-recording.tasks_for(cycles, across * max(recording.threads, rows // _ROW_BLOCK)) // across)
    row_block = round_up(-(-rows // down), tile_rows(host, panels.vectors))
    size = _TOKEN_BLOCK * (_STRIP + column_block)
    arguments = left.arguments("left") | right.arguments("right") | {"result": result, "adds": int(adds)}
    arguments |= {"rows": rows, "columns": columns, "row_block": row_block, "column_block": column_block}
    arguments |= tokens.arguments() | {"across": across, "scratch_size": size}
    arguments["scratch"] = recording.scratch(recording.threads * size * itemsize)
    tasks = across * -(-rows // row_block)
    recording.add(
        kernel(outer_products, left.dtype, right.dtype, dot, panels.vectors),
        arguments,
        cycles=cycles,
        tasks=tasks,
    )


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
