"""A way to run a scan: its kernels, their grids, and the scratch memory that they need."""

from typing import NamedTuple

from recurra.gpu.scan import Operand
from recurra.gpu.source import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    rows: int  # of a program
    parts: int  # into which programs cut the units

    def grid(self, rows: int, directions: int) -> tuple[int, int, int]:
        return -(-rows // self.rows), self.parts, directions


class Plan(NamedTuple):
    """One launch for the sequence or, with `fill_table`, these launches for each step."""

    name: str
    scratch: tuple[Operand, ...]
    launches: tuple[Launch, ...]
    fill_table: Kernel | None = None
    lag: int = 0  # how many rounds of launches follow the last step's
