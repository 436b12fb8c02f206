"""From a kernel's text to its launch: all that is asked of Triton's runtime."""

import functools
import hashlib
import linecache
from typing import Any

from torch import Tensor

from recurra.gpu.recording import ALIGNMENT, note_launch
from recurra.gpu.source import Kernel


class TooLarge(Exception):
    """The kernel needs more than this GPU has. It has not run."""


@functools.cache
def why_not_triton() -> str:
    """Why Triton cannot launch kernels here, or nothing."""
    try:
        import triton
    except ImportError:
        return "Triton is not installed; it comes with recurra's `gpu` extra"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver on first use, and passes on whatever goes wrong
        return f"Triton cannot start its driver, which needs a C compiler and Python's headers: {error}"
    return ""


@functools.cache
def function_of(kernel: Kernel) -> Any:
    import triton
    import triton.language

    # Triton reads a function's source. It keeps what it compiles on disk, under a hash of that.
    name = f"<recurra kernel {hashlib.sha256(kernel.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(kernel.text), None, kernel.text.splitlines(keepends=True), name
    defined: dict[str, Any] = {}
    exec(compile(kernel.text, name, "exec"), {"__name__": __name__, "tl": triton.language}, defined)
    return triton.jit(*defined.values(), do_not_specialize=kernel.numbers)


def launch(kernel: Kernel, grid: tuple[int, ...], *arguments: Tensor | int | float) -> None:
    """On the current device and stream."""
    import triton

    try:
        compiled = function_of(kernel)[grid](*arguments, num_warps=kernel.warps, enable_fp_fusion=True)
    except triton.OutOfResources as error:
        raise TooLarge(str(error)) from error
    note_launch(compiled, grid, arguments)


def dense(tensor: Tensor) -> Tensor:
    """As kernels take it: contiguous, and aligned."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
