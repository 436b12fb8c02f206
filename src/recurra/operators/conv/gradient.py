"""The gradient of a convolution's weights."""

import ctypes
import dataclasses
import functools
import math

import numpy as np

from recurra.cpu.conv import plan
from recurra.cpu.conv.algorithm import Setting
from recurra.cpu.conv.direct.planar import Planar
from recurra.cpu.conv.moves import Image, describe
from recurra.cpu.conv.patches import walk
from recurra.cpu.conv.sums import Sums
from recurra.cpu.conv.weights import panel_move
from recurra.cpu.conv.winograd.algorithm import Winograd
from recurra.descriptors.conv import ConvDescriptor
from recurra.operators.conv.signature import Side, check_side, check_type, flattened, problem_of
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording

_EXPOSURE = 16  # times what unrelated random data gives
_SWAPPING = 1.1  # how much quicker the adjoint must be


class WeightGradient:
    """For x and dy, and a dw without gaps, that lie as these layouts say."""

    def __init__(self, d: ConvDescriptor, x: Layout, dy: Layout, dw: Layout, threads: int) -> None:
        check_side("dy", d, Side((dy,)), d.output_shape(x.shape))
        check_side("x", d, Side((x,)), x.shape)
        check_type("dw", d, dw)
        if dw.shape != d.weight_shape or dw.extent != dw.size:
            raise ValueError(f"dw is {dw}; expected the shape {d.weight_shape}, without gaps")
        self._arguments = d, x, dy, dw, threads
        self._call = self._record(*self._arguments) if x.size and dy.size else None

    def _record(self, d: ConvDescriptor, x: Layout, dy: Layout, dw: Layout, threads: int) -> PreparedCall:
        recording, setting = Recording(threads), Setting(plan.usual_cache(), is_gradient=True)
        arrays = [(recording.input("x", x), d.padding_mode), (recording.input("dy", dy), "zeros")]
        # Vectors run along the outputs. The adjoint has the same gradient, with x and dy swapped.
        ways = [(d, arrays), *([(d.adjoint(x.shape), arrays[::-1])] if d.padding_mode == "zeros" else [])]
        options = []
        for index, (way, pair) in enumerate(ways):
            flat, sides = flattened(way, [Side((buffer.layout,)) for buffer, _ in pair])
            problem, images = problem_of(flat, sides[0], sides[1]), []
            for side, (buffer, mode) in zip(sides, pair, strict=True):
                form, numbers = describe(*side, mode, d.sum_type)
                images.append(Image(form, dict(zip(form.names(), [*numbers, buffer.address], strict=True))))
            algorithm = plan.choose(flat, problem, setting)
            options.append(
                (plan.cycles(algorithm, problem, setting) * _SWAPPING**index, way, problem, algorithm, images)
            )
        _, way, problem, algorithm, (source, result) = min(options, key=lambda option: option[0])
        assert not isinstance(algorithm, Planar)
        c, blocking = problem.channels, plan.gradient_blocking(algorithm, problem, setting, threads)
        unpack = panel_move(way, c, recording.output("dw", dw), unpacks=True)
        self._panels, tasks = c.groups * c.panels, c.groups * blocking.shares * blocking.splits
        self._checks = Layout.dense([self._panels + tasks], c.dtype)
        squares = recording.output("checks", self._checks).address
        sums = Sums.of(recording, c, blocking, unpack, squares, squares + self._panels * c.itemsize)
        routine = algorithm.gradient(recording, problem, blocking, source, result, sums)
        walk(recording, problem, algorithm.tile, blocking, routine)
        sums.finish(recording)
        recording.notes.append(f"gradient of {d.weight_shape} on {x.shape}: {algorithm}, {blocking}")
        self._most_exposure = 0.0
        if isinstance(algorithm, Winograd):
            inputs = math.prod(algorithm.scheme.window) * algorithm.products(problem).piece_count
            self._most_exposure = _EXPOSURE * inputs * problem.phases / c.taps
        return PreparedCall(recording)

    @functools.cached_property
    def _directly(self) -> "WeightGradient":
        d = self._arguments[0]
        return WeightGradient(dataclasses.replace(d, tile="direct"), *self._arguments[1:])

    def run(self, x: int, dy: int, dw: int) -> None:
        """Takes their addresses."""
        if self._call is None:
            ctypes.memset(dw, 0, self._arguments[3].nbytes)
            return
        checks = np.zeros(self._checks.shape, self._checks.dtype)
        self._call.run(x, dy, dw, address(checks))
        if self._most_exposure:
            # Where dy is 0 beside a huge input, the exact products vanish but Winograd's errors stay.
            numbers = checks.tolist()
            squares, exposure = sum(numbers[: self._panels]), sum(numbers[self._panels :])
            if not exposure <= self._most_exposure * squares < math.inf:
                self._directly.run(x, dy, dw)
