"""Transposing a dense matrix, a square of vectors at a time."""

from recurra.jit import shuffles
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import loop
from recurra.jit.values import F32, F64, I16, minimum, target
from recurra.runtime.buffers import Buffer
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_BAND = 16  # of the result's rows, in a task: few enough to be written along


def transposition(signature: Signature, itemsize: int) -> None:
    task, lanes = Task(signature), target().lanes(max(4, itemsize))
    result, source = (task.pointer(name, {2: I16, 4: F32, 8: F64}[itemsize]) for name in ("result", "source"))
    rows, columns = task.integer("rows"), task.integer("columns")
    first, end = task.index * _BAND, minimum(task.index * _BAND + _BAND, columns)
    whole_rows, whole_end = rows - rows % lanes, end - end % lanes
    for row in loop(0, whole_rows, lanes):
        for column in loop(first, whole_end, lanes):
            square = [(source + (row + k) * columns + column).load(lanes) for k in range(lanes)]
            for k, vector in enumerate(shuffles.transpose(square)):
                result[(column + k) * rows + row] = vector
    for edge_rows, edge_columns in (((whole_rows, rows), (first, end)), ((0, whole_rows), (whole_end, end))):
        for column in loop(*edge_columns):
            for row in loop(*edge_rows):
                result[column * rows + row] = source[row * columns + column]


def transpose(recording: Recording, result: Buffer, source: Buffer) -> None:
    """Emit result = the transpose of source. Both are dense, and of one type."""
    (rows, columns), code = source.layout.shape, kernel(transposition, source.layout.itemsize)
    arguments = {"result": result.address, "source": source.address, "rows": rows, "columns": columns}
    recording.add(code, arguments, cycles=rows * columns / 2, tasks=-(-columns // _BAND))
