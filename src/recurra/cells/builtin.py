"""The built-in cells. `gate[name]` is that gate's activation. Gates are in PyTorch's order."""

from collections.abc import Callable, Mapping, Sequence

from recurra.cells import ops
from recurra.cells.cell import RecurrentProducts
from recurra.cells.expression import Expression

type Values = Sequence[Expression]
type Activations = Mapping[str, Callable[[Expression], Expression]]


def rnn(wx: Values, rh: RecurrentProducts, state: Values, *, gate: Activations) -> tuple[Expression]:
    return (gate["h"](wx[0] + rh[0]),)


def gru(
    wx: Values, rh: RecurrentProducts, state: Values, *, gate: Activations, reset_after: bool
) -> tuple[Expression]:
    (h,) = state
    r = gate["r"](wx[0] + rh[0])
    z = gate["z"](wx[1] + rh[1])
    n = gate["n"](wx[2] + (r * rh[2] if reset_after else rh.of(2, r * h)))
    return ((1 - z) * n + z * h,)


def lstm(
    wx: Values,
    rh: RecurrentProducts,
    state: Values,
    *,
    gate: Activations,
    coupled: bool,
    cell_clip: tuple[float, float] | None,
    peephole: Values = (),
) -> tuple[Expression, Expression]:
    def peep(total: Expression, index: int, cell: Expression) -> Expression:
        return total + peephole[index] * cell if peephole else total

    _, c = state
    i = gate["i"](peep(wx[0] + rh[0], 0, c))
    f = 1 - i if coupled else gate["f"](peep(wx[1] + rh[1], 1, c))
    g = gate["g"](wx[2] + rh[2])
    c = f * c + i * g
    if cell_clip:
        c = ops.clip(c, *cell_clip)
    o = gate["o"](peep(wx[3] + rh[3], 2, c))
    return o * gate["c"](c), c
