"""The functions that a cell's equations can use. Each takes the cell's values or plain numbers.

Anything else, such as an array, raises a CellError when the cell is defined.

>>> import recurra
>>> @recurra.cell(gates=1)
... def bounded(wx, rh, state):
...     return (recurra.ops.clip(wx[0] + rh[0], -1, 1),)
"""

from recurra.cells.ops import *  # noqa: F403
from recurra.cells.ops import __all__ as __all__
