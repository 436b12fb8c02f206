"""The gradient of a token that started from the reset state goes to that state, and not to the one before."""

from collections.abc import Mapping

from recurra.cpu.conversion import copy
from recurra.cpu.rnn.batch import Batch
from recurra.cpu.tokens import Tokens, token_row
from recurra.descriptors.rnn import reset_lag
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when
from recurra.jit.values import I64, Value, minimum
from recurra.runtime.task import Task


def sum_at_resets(signature: Signature, dtype: str, sums: bool) -> None:
    """d_restart[row] += d_state[time, row] where resets[time + lag, row]; at step 0, d_initial[row] = 0."""
    task = Task(signature)
    lag, width = task.integer("lag"), task.integer("width")

    def first_token_at(time: Value) -> Value:
        first, offsets = Variable(time * task.integer("batch")), task.pointer("offsets", I64)
        with when(~offsets.is_null()):
            first.set(offsets[time])
        return first.get()

    for time in loop(task.integer("first"), minimum(task.integer("end"), task.integer("steps") - lag)):
        first_token, first_mark = first_token_at(time), first_token_at(time + lag)
        for row in loop(first_token_at(time + lag + 1) - first_mark):
            with when(~token_row(task, "resets", first_mark + row, "bool")[0].equals(0)):
                with when((time + lag).equals(0)):
                    copy(token_row(task, "d_initial", row, dtype), None, width)
                for unit in loop(width) if sums else ():
                    term = token_row(task, "d_state", first_token + row, dtype)[unit]
                    token_row(task, "d_restart", row, dtype)[unit] += term


def gradient_at_resets(
    batch: Batch, arrays: Mapping[str, Tokens], times: range, reverse: bool, width: int
) -> None:
    """Emit `sum_at_resets` for one state. Without "d_restart" among the arrays, only step 0 matters."""
    sums = "d_restart" in arrays
    arguments = {"first": times.start, "end": times.stop if sums else 1, "lag": reset_lag(reverse)}
    arguments |= {"steps": batch.shape.steps, "batch": batch.shape.rows, "offsets": batch.tables.offsets}
    for name, rows in arrays.items():
        arguments |= rows.arguments(name)
    source = kernel(sum_at_resets, arrays["d_initial"].dtype, sums)
    cycles = (batch.span(times).most if sums else batch.shape.rows) * (3 + width / 16)
    batch.recording.add(source, arguments | {"width": width}, cycles=cycles)
