"""Recording convolution jobs: each kernel's scratch memory and arguments."""

from typing import NamedTuple, TypeAlias

from recurra.cpu.conversion import convert
from recurra.jit import targets
from recurra.jit.compiler import kernel
from recurra.operators.oldconv import panels, slabs
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.direct import direct
from recurra.operators.oldconv.gradient import weight_gradient
from recurra.operators.oldconv.method import Method
from recurra.operators.oldconv.outputs import Extras
from recurra.operators.oldconv.panels import Order
from recurra.operators.oldconv.plan import Plan, Problem, panel_width
from recurra.operators.oldconv.planar import planar
from recurra.operators.oldconv.product import product_kernel
from recurra.operators.oldconv.strips import RUN_PIXELS, Form, image_arguments
from recurra.operators.oldconv.tiles import ROW_LANES, input_strip, output_strip
from recurra.operators.oldconv.winograd import winograd
from recurra.runtime.job import Recording
from recurra.runtime.memory import LINE, Arena, padded_stride, round_up

_PIECES_AHEAD = 3000  # at most, of images, for one block


class Source(NamedTuple):
    """The input images, the forms of those and of the outputs, and what else goes into the outputs."""

    height: int
    width: int
    top: int  # padding, which is negative to crop
    left: int
    x: Form
    y: Form
    extras: Extras = Extras()
    narrow_bias: bool = False  # it has the outputs' type, as a live one may, rather than the sums'


def _sizes(d: ConvDescriptor, method: Method) -> dict[str, int]:
    return {"inputs": d.inputs, "outputs": d.outputs, "panels": -(-d.outputs // panel_width(method))}


def packed_bytes(d: ConvDescriptor, method: Method) -> int:
    return d.groups * round_up(d.outputs, panel_width(method)) * d.inputs * method.taps * method.itemsize


def _array(
    recording: Recording, d: ConvDescriptor, method: Method, order: Order | None, stores: bool = False
) -> dict[str, int]:
    """The arguments for live weights, in the slot "weights", or zeros if a snapshot stands for them."""
    if order is None:
        return panels.NO_ARRAY
    return panels.array_arguments(order, method, recording.slot("weights"), d.inputs, d.outputs, stores)


def move_weights(
    recording: Recording, d: ConvDescriptor, method: Method, order: Order, packed: int, shares: int = 0
) -> None:
    """Fill panels from the slot "weights" or, given `shares`, store the sum of that many sets there."""
    size, sizes = packed_bytes(d, method), _sizes(d, method)
    arguments = sizes | _array(recording, d, method, order, shares > 0)
    arguments |= {"packed": packed, "shares": shares, "share_size": size // method.itemsize}
    compiled = kernel(panels.move_all, Method(False, 1, method.kernel, method.itemsize, method.vectors))
    recording.add(compiled, arguments, cycles=size * (3 + shares) / 16, tasks=d.groups * sizes["panels"])
    recording.next_round()


def _slab_size(plan: Plan) -> int:
    return slabs.slab_size(plan.method, plan.chunk, plan.slab)


def _weights(recording: Recording, d: ConvDescriptor, plan: Plan, order: Order | None) -> dict[str, int]:
    """What `transform_panel` takes."""
    size = plan.slab * plan.method.taps * panel_width(plan.method) * (order is not None)
    staging = recording.named("staging", recording.threads * size * plan.method.itemsize)
    arguments = {"staging": staging, "staging_size": size, "packed": 0 if order else recording.slot("packed")}
    return arguments | _array(recording, d, plan.method, order) | {"slab_size": _slab_size(plan)}


def slabs_bytes(d: ConvDescriptor, plan: Plan) -> int:
    return (
        d.groups
        * -(-d.outputs // plan.chunk)
        * -(-d.inputs // plan.slab)
        * _slab_size(plan)
        * plan.method.itemsize
    )


def transform_weights(
    recording: Recording, d: ConvDescriptor, plan: Plan, order: Order | None, result: int
) -> None:
    arguments = _sizes(d, plan.method) | _weights(recording, d, plan, order)
    arguments |= {"slabs": result, "chunk": plan.chunk, "slab": plan.slab}
    tasks = d.groups * -(-d.outputs // plan.chunk)
    recording.add(
        kernel(slabs.transform_all, plan.method), arguments, cycles=slabs_bytes(d, plan) / 12, tasks=tasks
    )
    recording.next_round()


def _odd_lines(elements: int, itemsize: int) -> int:
    """A stride at which a tile's positions fall into different cache sets."""
    return (-(-elements * itemsize // LINE) | 1) * LINE // itemsize


def _transformed_inputs(d: ConvDescriptor, plan: Plan) -> tuple[int, dict[str, int]]:
    """The size of the scratch "v", which holds a product's left side, and its strides."""
    method = plan.method
    lanes = targets.current().lanes(method.itemsize)
    row = round_up(plan.slab, lanes) if method.winograd else method.depth(d.inputs) + lanes
    row = method.integer_row if method.dot else padded_stride(row, method.itemsize)
    position = _odd_lines(plan.block * method.rows * row, method.itemsize)
    size = position * (method.positions * -(-d.inputs // plan.slab) if method.winograd else 1)
    return size, {"v_row": row, "v_position": position}


# The sizes of a thread's scratch buffers, in elements, and other arguments
_Needs: TypeAlias = tuple[dict[str, int], dict[str, int]]


def _arguments(
    recording: Recording, problem: Problem, source: Source, plan: Plan, *needs: _Needs
) -> dict[str, int]:
    d, itemsize, arena = problem.descriptor, plan.method.itemsize, Arena(LINE)
    input_shape = (problem.images, d.groups * d.inputs, source.height, source.width)
    arguments = _sizes(d, plan.method) | {"top": source.top, "left": source.left, "shares": plan.shares}
    arguments |= image_arguments("x", recording.slot("x"), input_shape)
    arguments |= image_arguments("y", recording.slot("y"), problem.output_shape)
    for buffers, others in needs:
        arguments |= others
        for name, elements in buffers.items():
            arena.reserve(name, elements * itemsize)
    size = round_up(arena.size, 4096)
    scratch = recording.named("tiles", recording.threads * size)
    return arguments | arena.at(scratch) | {"scratch_size": size // itemsize}


def _tiles(problem: Problem, plan: Plan, outputs_held: int) -> _Needs:
    method, (down, across) = plan.method, problem.grid(plan.method.side)
    lanes = targets.current().lanes(method.itemsize)
    buffers = {
        "strip": input_strip(method, lanes).size(problem.descriptor.inputs),
        "results": output_strip(method, lanes).size(outputs_held),
        "energies": (RUN_PIXELS + method.kernel[1]) * ROW_LANES,
    }
    arguments = {name: getattr(plan, name) for name in ("chunk", "slab", "block", "unit", "splits")}
    return buffers, arguments | {
        "down": down,
        "across": across,
        "tiles": problem.tiles(method.side),
        "chosen": 0,
    }


def _bands(problem: Problem, plan: Plan) -> _Needs:
    method, (down, across), target = plan.method, plan.bands, targets.current()
    lanes, rows, pixels = (
        target.lanes(method.itemsize),
        -(-problem.height // down),
        -(-problem.width // across),
    )
    row = round_up(pixels + method.kernel[1] - 1, lanes)
    plane = _odd_lines(row * (rows + method.kernel[0] - 1), method.itemsize)
    buffers = {
        "planes": round_up(problem.descriptor.inputs, lanes) * plane,
        "homes": rows * -(-pixels // lanes) * 16 // method.itemsize,
        "results": target.registers * lanes,
    }
    return buffers, {
        "row": row,
        "plane": plane,
        "down": down,
        "across": across,
        "bands": problem.images * down * across,
    }


def _direct(recording: Recording, d: ConvDescriptor, plan: Plan, order: Order | None) -> _Needs:
    method = plan.method
    packed = recording.named("packed", packed_bytes(d, method)) if order else recording.slot("packed")
    if order:
        move_weights(recording, d, method, order, packed)
    return {
        "offsets": method.depth(d.inputs) * 16 // method.itemsize,
        "biases": panel_width(method) + method.planes,
    }, {"packed": packed}


def _winograd(recording: Recording, d: ConvDescriptor, plan: Plan, order: Order | None) -> _Needs:
    method, (v_size, arguments) = plan.method, _transformed_inputs(d, plan)
    m_row = padded_stride(plan.chunk, method.itemsize) if plan.chunk * method.itemsize > 256 else plan.chunk
    m_position = _odd_lines(plan.block * m_row, method.itemsize)
    buffers = {"v": v_size, "m": m_position * method.positions}
    arguments |= {"m_row": m_row, "m_position": m_position, "slab_size": _slab_size(plan)}
    arguments |= {name: recording.slot(name) for name in ("uneven", "evenness")}
    arguments["product"] = product_kernel(method, transposed=False).address
    arguments["pieces_ahead"] = pieces = _PIECES_AHEAD * plan.looks_ahead
    buffers["ahead"] = pieces * 8 // method.itemsize
    if method.on_the_fly:
        buffers["u"] = _slab_size(plan)
        arguments |= _weights(recording, d, plan, order)
    elif order:
        arguments["slabs"] = recording.named("slabs", slabs_bytes(d, plan))
        transform_weights(recording, d, plan, order, arguments["slabs"])
    else:
        arguments["slabs"] = recording.slot("slabs")
    if method.dot:
        buffers["floats"] = slabs.slab_stride(method, method.longest_sum) * method.positions
    if method.is_balanced:
        arguments["balance"] = recording.slot("balance")
    return buffers, arguments


def convolve(
    recording: Recording, problem: Problem, source: Source, plan: Plan, order: Order | None, chosen: int = 0
) -> None:
    """Weights are live, in `order`, or else in the slots "packed" and "slabs".

    With `chosen`, only that many tiles are done, which the slot "chosen" lists.
    """
    d, method = problem.descriptor, plan.method
    bias = recording.slot("bias")
    if source.narrow_bias:
        bias, outputs = recording.named("bias", 4 * d.groups * d.outputs), d.groups * d.outputs
        convert(recording, (bias, d.sum_type), (recording.slot("bias"), d.dtype), outputs)
    walk = _bands(problem, plan) if method.planes else _tiles(problem, plan, panel_width(method))
    products = (_winograd if method.winograd else _direct)(recording, d, plan, order)
    arguments = _arguments(recording, problem, source, plan, walk, products)
    arguments |= {name: recording.slot(name) for name in ("residual", "slopes", "floor")} | {"bias": bias}
    for axis, taps in enumerate(problem.taps):
        arguments |= {f"taps.{axis}.start": taps.start, f"taps.{axis}.stop": taps.stop}
    if chosen:
        arguments |= {"chosen": recording.slot("chosen"), "tiles": chosen}
    if source.x.dtype == "uint8":
        arguments["scale"] = recording.slot("scale")
    emit = winograd if method.winograd else planar if method.planes else direct
    recording.next_round()
    compiled = kernel(emit, method, source.x, source.y, source.extras)
    recording.add(compiled, arguments, cycles=plan.cycles, tasks=d.groups * plan.shares * plan.splits)
    recording.notes.append(str(plan))


def differentiate(recording: Recording, problem: Problem, source: Source, plan: Plan, order: Order) -> None:
    """From the slots "x" and "y", which holds the outputs' gradient, to "weights" and "exposure"."""
    d, method, width = problem.descriptor, plan.method, panel_width(plan.method)
    held = -(-_sizes(d, method)["panels"] // plan.splits) * width
    z_position = _odd_lines(plan.block * method.rows * width, method.itemsize)
    v_size, v_strides = _transformed_inputs(d, plan)
    buffers = {"v": v_size, "z": held // width * method.positions * z_position, "m": _slab_size(plan)}
    is_one_block = plan.block == problem.tiles(method.side)
    buffers["panel"] = d.inputs * method.taps * width * is_one_block
    sums = 0 if is_one_block else recording.named("sums", plan.shares * packed_bytes(d, method))
    arguments = _arguments(
        recording, problem, source, plan, _tiles(problem, plan, held), (buffers, v_strides)
    ) | _array(recording, d, method, order, stores=True)
    arguments |= {"z_position": z_position, "exposure": recording.slot("exposure")}
    arguments |= {"packed": sums, "share_size": packed_bytes(d, method) // method.itemsize}
    arguments["product"] = product_kernel(method, transposed=True).address
    compiled = kernel(weight_gradient, method, source.x, source.y)
    recording.add(compiled, arguments, cycles=plan.cycles, tasks=d.groups * plan.shares * plan.splits)
    if not is_one_block:
        recording.next_round()
        move_weights(recording, d, method, order, sums, plan.shares)
    recording.notes.append(str(plan))
