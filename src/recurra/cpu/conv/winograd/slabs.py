"""U = G w: from packed weights to slabs, one panel at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from recurra.cpu.conv.geometry import Problem
from recurra.cpu.conv.patches import local_memory
from recurra.cpu.conv.weights import Weights, panel_of
from recurra.cpu.conv.winograd.nesting import Place, dense_strides, offset, places, transform
from recurra.cpu.conv.winograd.scheme import Products, Scheme
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import local_array, loop, when
from recurra.jit.system import opaque, prefetch
from recurra.jit.values import FLOATS, I8, I64, Pointer, Value, maximum, minimum, select, target
from recurra.runtime.recording import Recording, Routine
from recurra.runtime.task import Arguments, Task

_BYTES_PER_CYCLE = 12


class Run(NamedTuple):
    """Up to a vector of a slab's rows: one piece of neighbouring inputs. Rows past the `inputs` are zeros."""

    first_row: Value
    rows: Value
    first_input: Value
    inputs: Value
    starts_inputs: Value  # the run before it, if any, had others
    taps: Callable[[Place], Value]  # the kernel's tap at a place in the piece, or -1


def runs_of_depth(
    arguments: Arguments, scheme: Scheme, lanes: int, phase: Value, slab: Value
) -> Iterator[Run]:
    pieces, sides = arguments.integer("piece_count"), [r for _, r in scheme.sizes]
    start = slab * arguments.integer("slab")
    size = minimum(arguments.integer("depth") - start, arguments.integer("slab"))
    for row in loop(0, size, lanes):
        first, piece = (start + row) // lanes // pieces * lanes, (start + row) // lanes % pieces
        taps = arguments.pointer("taps", I64) + (phase * pieces + piece) * math.prod(sides)
        # They are read ahead of the loops, since LLVM cannot tell that no store changes them.
        known: dict[Place, Value] = {place: taps[index] for index, place in enumerate(places(sides))}

        def tap_at(place: Place, taps: Pointer = taps, known: dict[Place, Value] = known) -> Value:
            return known[place] if place in known else taps[offset(place, dense_strides(sides))]

        inputs = minimum(arguments.integer("inputs") - first, lanes)
        yield Run(row, minimum(size - row, lanes), first, inputs, row.equals(0) | piece.equals(0), tap_at)


def transformer(recording: Recording, products: Products, problem: Problem, weights: Weights) -> Routine:
    """It takes the thread, a panel of U, its group, its first output, its phase, and its slab."""
    c, scheme = products.channels, products.scheme._replace(on_the_fly=False)
    arguments = local_memory(recording, {"staging": weights.staging_bytes(c, c.lanes)})
    arguments |= {name: getattr(products, name) for name in ("depth", "slab", "piece_count", "u_position")}
    arguments["taps"] = recording.constant(products.taps(problem.kernel))
    return Routine(kernel(_transform_panel, scheme), {**arguments, **weights.arguments(c)})


def _transform_panel(signature: Signature, scheme: Scheme) -> None:
    arguments, itemsize = Arguments(signature), scheme.dot.sum_size
    element, lanes = FLOATS[itemsize], target().lanes(itemsize)
    thread, u = signature.integer(), signature.pointer(element)
    group, output, phase, slab = (signature.integer() for _ in range(4))
    width, input_size = lanes * scheme.vectors, arguments.integer("input_size")
    staging = (arguments.pointer("staging", I8) + thread * arguments.integer("local_bytes")).cast(element)
    strides = [arguments.integer("u_position") * each for each in dense_strides(scheme.position_sides)]

    def transform_vector(w: Pointer, taps: Callable[[Place], Value], is_real: Value, home: Pointer) -> None:
        w, home = opaque(w), opaque(home)

        def load(place: Place) -> Value:
            source = w + maximum(taps(place), 0) * width
            prefetch(source + lanes * input_size)
            return select((taps(place) >= 0) & is_real, source.load(lanes), 0)

        def store(place: Place, value: Value) -> None:
            home[offset(place, strides)] = value

        transform(scheme.programs("weights"), load, store, element, lanes)

    panel = local_array(I64, 1)
    for run in runs_of_depth(arguments, scheme, lanes, phase, slab):
        with when(run.starts_inputs):
            panel[0] = panel_of(arguments, staging, width, group, output, (run.first_input, run.inputs))
        packed = panel.pointer_at(0, element)
        for row in loop(run.rows):
            for column in loop(0, width, lanes):
                w = packed + (minimum(row, run.inputs - 1) * input_size + column)
                transform_vector(w, run.taps, row < run.inputs, u + ((run.first_row + row) * width + column))


def _transform_all(signature: Signature, itemsize: int, width: int) -> None:
    task = Task(signature)
    names = ("slabs", "phase_count", "chunks", "chunk", "count", "tasks")
    slabs, phases, chunks, chunk, count, tasks = map(task.integer, names)
    for index in loop(count * task.index // tasks, count * (task.index + 1) // tasks):
        slab, phase, rest = index % slabs, index // slabs % phases, index // slabs // phases
        first, u = rest % chunks * chunk, task.pointer("u", FLOATS[itemsize]) + index * task.integer("u_slab")
        for column in loop(0, minimum(task.integer("outputs") - first, chunk), width):
            panel = u + column // width * task.integer("u_panel")
            task.call("transform", task.thread, panel, rest // chunks, first + column, phase, slab)


def transform_all(
    recording: Recording, products: Products, problem: Problem, weights: Weights, u: int
) -> None:
    """Record the making of every slab, in `products.u_bytes` at `u`."""
    c, cycles = products.channels, products.u_bytes / _BYTES_PER_CYCLE
    count = c.groups * products.chunks * products.phases * products.slabs
    arguments = {name: getattr(products, name) for name in ("slabs", "chunks", "chunk", "u_slab", "u_panel")}
    arguments |= {"phase_count": products.phases, "outputs": c.outputs, "u": u, "count": count}
    arguments["tasks"] = tasks = recording.tasks_for(cycles, count)
    routine = transformer(recording, products, problem, weights)
    compiled = kernel(_transform_all, c.itemsize, c.width)
    recording.add(compiled, {**arguments, "transform": routine}, cycles=cycles, tasks=tasks)
    recording.finish_rounds()
