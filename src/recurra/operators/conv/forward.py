"""Records a convolution. Every front end comes through here, for outputs and for the inputs' gradient.

A model meets a new length with each sentence. So sizes and strides are only passed on, and may be symbols,
and one part of a recording serves all shapes of about one size.
"""

import functools
import math
from collections.abc import Sequence

from recurra.cpu.conv import plan
from recurra.cpu.conv.algorithm import Setting
from recurra.cpu.conv.geometry import Channels, Problem
from recurra.cpu.conv.moves import Form, Image, describe
from recurra.cpu.conv.patches import Blocking, walk
from recurra.cpu.conv.winograd.algorithm import Winograd
from recurra.cpu.fused import NOTHING, Fused
from recurra.descriptors.conv import Axis, ConvDescriptor
from recurra.operators.conv.signature import Side, check_side, check_type, flattened, problem_of
from recurra.operators.conv.weights import PackedWeights, Sources
from recurra.runtime.buffers import Buffer
from recurra.runtime.machine import cache_bytes
from recurra.runtime.recording import Recording


class _Plan:
    """How to run all problems up to the size of `problem`."""

    def __init__(
        self, d: ConvDescriptor, algorithm: plan.Algorithm, problem: Problem, forms: tuple[Form, Form],
        setting: Setting, threads: int,
    ) -> None:  # fmt: skip
        self.algorithm, self.problem, self._d, self._forms = algorithm, problem, d, forms
        blockings = plan.blockings(algorithm, problem, setting._replace(cache=cache_bytes()), threads)
        self.blockings = {str(blocking): blocking for blocking in blockings}
        self.key = f"{d} {problem.counts} {problem[4:]} {algorithm} {setting}"
        self._threads, self._parts = threads, dict[object, Recording]()

    def part(self, blocking: str, sources: Sources) -> Recording:
        """Its slots are the counts of cells, the arguments of each form, and the addresses in `sources`."""
        key = blocking, sources.layout, bool(sources.slabs)
        if key not in self._parts:
            self._parts[key] = self._record(self.blockings[blocking], sources)
        return self._parts[key]

    def _record(self, blocking: Blocking, sources: Sources) -> Recording:
        part, algorithm = Recording(self._threads), self.algorithm
        counts = tuple([part.slot(f"cells.{axis}") for axis in range(len(self.problem.axes))])
        x, y = (
            Image(form, {name: part.slot(f"{side}.{name}") for name in form.names()})
            for side, form in zip("xy", self._forms, strict=True)
        )
        slots = Sources(sources.layout, *map(part.slot, Sources._fields[1:]))
        weights = slots._replace(slabs=slots.slabs * bool(sources.slabs)).weights(self._d)
        problem = self.problem._replace(counts=counts)
        walk(
            part, problem, algorithm.tile, blocking, algorithm.forward(part, problem, blocking, x, y, weights)
        )
        return part


_plan = functools.lru_cache(2048)(_Plan)


def _forms(d: ConvDescriptor, x: Side, y: Side) -> tuple[tuple[Form, Form], list[int], list[int]]:
    x_form, x_numbers = describe(*x, d.padding_mode, d.sum_type)
    y_form, y_numbers = describe(*y, None, d.sum_type)
    return (x_form, y_form), x_numbers, y_numbers


def _usual(flat: ConvDescriptor, problem: Problem, x_shape: tuple[int, ...]) -> Problem:
    """The problem that an x of this shape would pose."""
    shape = x_shape[: 2 + len(flat.axes)]
    if flat.axes == (Axis(),):
        shape = 1, x_shape[1], math.prod(x_shape) // x_shape[1]
    return Problem.of(flat, shape, (problem.x_is_planar, problem.y_is_planar), skips_idle_taps=True)


def _setting(d: ConvDescriptor, weights: Buffer | PackedWeights) -> tuple[Setting, tuple[str, ...]]:
    """Also the types of integers in which the weights can be had. It checks that they suit `d`."""
    if isinstance(weights, Buffer):
        if weights.layout.shape != d.weight_shape:
            raise ValueError(f"weight has shape {weights.layout.shape}; expected {d.weight_shape}")
        check_type("weight", d, weights.layout)
        return Setting(plan.usual_cache(), is_live=True), ()
    if (weights.channels, weights.descriptor.transposed) != (Channels.of(d), d.transposed):
        raise ValueError(f"the weights were packed for {weights.descriptor}; expected them for {d}")
    return Setting(plan.usual_cache(), saves_memory=weights.saves_memory), weights.integers(d)


def _side(image: Buffer, fused: Fused) -> Side:
    return Side((image.layout, *[operand.layout for operand in fused.operands]), fused.node)


def convolve(
    recording: Recording, d: ConvDescriptor, x: Buffer, y: Buffer, weights: Buffer | PackedWeights,
    before: Fused = NOTHING, after: Fused = NOTHING, plan_for: tuple[int, ...] | None = None,
) -> None:  # fmt: skip
    """Record  y = after(the convolution of before(x)).  Padding applies to what `before` gives.

    x and y are [batch, channels, *sides], with unit stride along the channels or the last side. x may be
    uint8. y overlaps nothing that is read. Weights in a `Buffer` are read as they lie at each run.
    The algorithm is the best for an x of shape `plan_for`, if that is given.
    """
    (setting, integers), source, result = _setting(d, weights), _side(x, before), _side(y, after)
    check_side("y", d, result, d.output_shape(x.layout.shape))
    check_side("x", d, source, x.layout.shape, takes_bytes=True)
    if not y.layout.size:
        return
    flat, (source, result) = flattened(d, (source, result))
    problem = problem_of(flat, source, result, skips_idle_taps=True)
    usual = _usual(flat, problem, plan_for) if plan_for else problem
    algorithm = plan.choose(flat, usual, setting, integers)
    if isinstance(algorithm, Winograd) and problem.axes != usual.axes:
        problem = problem_of(flat, source, result)
    forms, x_numbers, y_numbers = _forms(d, source, result)
    found = _plan(d, algorithm, plan.rounded(problem), forms, setting, recording.threads)
    if isinstance(weights, Buffer):
        sources = Sources(weights.layout, weights.address)
    else:
        sources = weights.for_algorithm(found.algorithm, found.problem)
        recording.kept.append(weights)
    blocking = recording.choose(found.key, [*found.blockings])
    values = [*problem.counts, *x_numbers, x.address, *[operand.address for operand in before.operands]]
    values += [*y_numbers, y.address, *[operand.address for operand in after.operands], *sources[1:]]
    recording.include(found.part(blocking, sources), values)
    recording.notes.append(f"{d.weight_shape} on {x.layout.shape}: {algorithm}, {blocking}")


def compile_all(
    d: ConvDescriptor, x: Buffer, y: Buffer, weights: PackedWeights, before: Fused, after: Fused
) -> None:
    """Compile the kernels of every algorithm that `convolve` could choose for arrays that lie like these."""
    flat, (source, result) = flattened(d, (_side(x, before), _side(y, after)))
    problem, forms = problem_of(flat, source, result), _forms(d, source, result)[0]
    for algorithm in plan.algorithms(flat, problem, weights.integers(d)):
        found = _Plan(d, algorithm, problem, forms, Setting(plan.usual_cache()), 1)
        is_integer = isinstance(algorithm, Winograd) and algorithm.scheme.dot.is_integer
        found.part(next(iter(found.blockings)), Sources(None, slabs=is_integer))


def cycles(
    d: ConvDescriptor, x_shape: Sequence[int], channels_last: bool = True, is_live: bool = False
) -> float:
    """The planner's estimate for one thread, in the processor's cycles."""
    if not math.prod(d.output_shape(x_shape)):
        return 0
    problem = Problem.of(d, x_shape, (not channels_last,) * 2, skips_idle_taps=True)
    setting = Setting(plan.usual_cache(), is_live)
    return plan.cycles(plan.choose(d, problem, setting), problem, setting)
