"""`@recurra.cell`: running a cell's Python function once, and pointing at the line of any mistake."""

import dis
import linecache
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from recurra.cells.cell import MAX_GATES, MAX_STATES, Cell, Operation, Signature, check_names, count, template
from recurra.cells.expression import CellError
from recurra.cells.graph import in_order


def cell(
    *arguments: Any,
    gates: int = 0,
    states: int = 1,
    vectors: Sequence[str] | Mapping[str, Any] = (),
    inputs: Sequence[str] = (),
    recurrent: bool = True,
) -> Callable[[Callable[..., Any]], Cell]:
    """Make a cell of `function(wx, rh, state, **vectors_and_inputs) -> new states`.

    `wx[k]` is W_k x + bW_k, `rh[k]` is R_k h + bR_k, and `rh.of(k, v)` is R_k v + bR_k. The first state,
    h, is the output. The function runs once, now.

    >>> from recurra import ops
    >>> @cell(gates=1, vectors={"rate": 0.1})
    ... def leaky(wx, rh, state, rate):
    ...     return (state[0] + rate * (ops.tanh(wx[0] + rh[0]) - state[0]),)
    >>> leaky
    <cell leaky>

    Args:
        vectors: the names of learned numbers, one for each unit. A mapping also gives their first value,
            or None for random ones. With a list of such values, that many vectors arrive as a tuple.
        inputs: the names of arrays that each call gives by keyword, with a value for each step and row.
        recurrent: False for a cell without a recurrent matrix. Its function takes no `rh`, and its layers
            have no `weight_hh` or `bias_hh`.
    """
    if arguments:
        raise CellError("cell takes keywords only; write @recurra.cell(gates=..., states=...)")
    declared: Mapping[str, Any] = vectors if isinstance(vectors, Mapping) else dict.fromkeys(_names(vectors))
    single = [name for name, values in declared.items() if not isinstance(values, list | tuple)]
    firsts = tuple(
        (name, tuple(map(_first_value, [values] if name in single else values)))
        for name, values in declared.items()
    )
    signature = Signature(
        count("gates", gates, MAX_GATES), count("states", states, MAX_STATES), firsts, _names(inputs)
    )
    check_names(signature.vectors, signature.inputs)

    def decorate(function: Callable[..., Any]) -> Cell:
        def run(wx: Any, rh: Any, state: Any, **keywords: Any) -> Any:
            values = (wx, rh, state) if recurrent else (wx, state)
            results = function(*values, **keywords | {name: keywords[name][0] for name in single})
            if not isinstance(results, tuple | list) or len(results) != states:
                found = len(results) if isinstance(results, tuple | list) else "no tuple of"
                example = ", ".join(["h", *"c" * (states > 1), *["..."] * (states > 2)]) + "," * (states == 1)
                raise CellError(
                    f"it returns {found} value(s); expected states={states} of them: return ({example})"
                )
            return results

        name = getattr(function, "__name__", "cell")
        try:
            results = template(run, signature)
            index = {node: position for position, node in enumerate(in_order(results))}
            operations = tuple(Operation(n.op, tuple(index[arg] for arg in n.args), n.data) for n in index)
            places = tuple(index[node] for node in results)
            made = Cell(*signature, operations, places, name if name.isidentifier() else "cell", recurrent)
            vars(made)["__doc__"] = function.__doc__
            return made
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise CellError(
                f"{_place(function, error)}{name}: {error}{_hint(error, signature, recurrent)}"
            ) from error

    return decorate


def _names(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _first_value(value: Any) -> Any:
    return float(value) if isinstance(value, numbers.Real) else value


def _place(function: Any, error: Exception) -> str:
    """The innermost line of the function's file that led to `error` or, if none did, its return."""
    if (code := getattr(function, "__code__", None)) is None:
        return ""
    returns = [step.positions for step in dis.get_instructions(code) if step.opname.startswith("RETURN")]
    lines = [code.co_firstlineno, *(place.lineno for place in returns if place and place.lineno)]
    frames = traceback.extract_tb(error.__traceback__)
    lines += [frame.lineno for frame in frames if frame.filename == code.co_filename and frame.lineno]
    source = linecache.getline(code.co_filename, lines[-1]).strip()
    return f'File "{code.co_filename}", line {lines[-1]}\n    {source}\n'


def _hint(error: Exception, signature: Signature, recurrent: bool) -> str:
    if isinstance(error, CellError):
        return ""
    if isinstance(error, IndexError) or "values to unpack" in str(error):
        return (
            f"; wx and rh have gates={signature.gates_count} entries, "
            f"and state has states={signature.state_count}"
        )
    parameters = ", ".join(
        [
            "wx",
            *["rh"] * bool(recurrent),
            "state",
            *(name for name, _ in signature.vectors),
            *signature.inputs,
        ]
    )
    return f"; the function is called with ({parameters})" if "argument" in str(error) else ""
