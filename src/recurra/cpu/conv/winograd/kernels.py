"""Winograd's routines for one patch, which goes through every step while it stays in cache."""

from recurra.cpu.conv.sums import panel_of_sums
from recurra.cpu.conv.weights import packed_at
from recurra.cpu.conv.winograd.evenness import redo_uneven
from recurra.cpu.conv.winograd.nesting import Place, offset, transform
from recurra.cpu.conv.winograd.scheme import Scheme
from recurra.cpu.conv.winograd.slabs import Run, runs_of_depth
from recurra.cpu.conv.winograd.tiles import Tiles
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, call, loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.system import opaque
from recurra.jit.values import I8, Pointer, Value, constant, fma, minimum, select, select_pointer


def _multiply(tiles: Tiles, first: Value, count: Value, phase: Value, images: Pointer) -> None:
    """M = V U, for one phase of a chunk of outputs."""
    work, scheme, width = tiles.work, tiles.scheme, tiles.width
    names = ("chunk", "v_position", "m_position", "u_panel", "u_position")
    chunk, v_position, m_position, u_panel, u_position = map(work.integer, names)
    product = work.arguments.pointer("product", I8)
    for slab, _, size in tiles.slabs():
        if scheme.on_the_fly:
            fetches_v = work.integer("fetches_v") > 0
            u = tiles.local("u")
            work.arguments.call("transform", work.thread, u, work.group, first, phase, slab)
            inputs = work.integer("slab") // work.integer("piece_count")
            next_weights = packed_at(
                work.arguments, tiles.element, width, work.group, first, (slab + 1) * inputs
            )
            share = inputs * work.integer("input_size") // scheme.positions
        else:
            index = work.group * work.integer("chunks") + first // chunk
            index = index * work.integer("phase_count") + phase
            u = work.arguments.pointer("slabs.address", tiles.element)
            u += (index * work.integer("slabs") + slab) * work.integer("u_slab")
        for position in loop(scheme.positions):
            v = tiles.v + (slab * work.integer("v_slab") + position * v_position)
            for column in loop(0, count, width):
                panel = u + (position * u_position + column // width * u_panel)
                m = tiles.m + (position * m_position + column)
                following, amount = panel + u_panel, u_panel
                if scheme.on_the_fly:  # U is near; what comes from afar is V, or else the next weights
                    following = select_pointer(fetches_v, v + v_position, next_weights + position * share)
                    amount = select(fetches_v, v_position, share)
                steps, ahead = scheme.dot.steps(size), (following, amount * scheme.dot.sum_size)
                call(product, tiles.count, steps, slab, v, panel, m, *ahead, images, chunk)


def _between_m_and_y(tiles: Tiles, count: Value, phase: Value, exposure: Variable | None = None) -> None:
    """y = A^T M; or for the gradient M = A dy, with each tile's |x|^2 |dy|^2 added to `exposure`."""
    work, lanes, programs = tiles.work, tiles.lanes, tiles.scheme.programs("outputs")
    positions = tiles.by_position(work.integer("m_position"))
    steps, squares = tiles.steps("y", work.integer("y.pixel")), Variable(constant(0, tiles.element, lanes))

    def transform_vector(m: Pointer, y: Pointer) -> None:
        m, y = opaque(m), opaque(y)

        def load_gradient(place: Place) -> Value:
            value = (y + offset(place, steps)).load(lanes)
            squares.set(fma(value, value, squares.get()))
            return value

        if exposure is None:
            transform(
                programs, lambda place: (m + offset(place, positions)).load(lanes),
                lambda place, value: (y + offset(place, steps)).store(value), tiles.element, lanes,
            )  # fmt: skip
        else:
            transform(
                [program.transposed for program in programs], load_gradient,
                lambda place, value: (m + offset(place, positions)).store(value), tiles.element, lanes,
            )  # fmt: skip

    for index, tile in tiles.each():
        corner = tiles.strip + (tile.y + tiles.table("phases")[phase]) * work.integer("y.pixel")
        squares.set(0)
        for column in loop(0, count, lanes):
            transform_vector(tiles.m + (index * work.integer("chunk") + column), corner + column)
        if exposure is not None:
            exposure.add(lane_sums([squares.get()]).first() * tiles.local("windows")[index])


def forward(signature: Signature, scheme: Scheme) -> None:
    tiles = Tiles(signature, scheme)
    work = tiles.work
    tiles.transform_inputs()
    images = work.look_ahead(tiles.count * work.integer("slabs") * tiles.products_of_a_slab())
    for first, count in work.chunks():
        for phase in loop(work.integer("phase_count")):
            _multiply(tiles, first, count, phase, images)
            _between_m_and_y(tiles, count, phase)
        work.move("move_y", tiles.strip, first, count, work.outputs)
    redo_uneven(tiles)


def _add_to_weights(tiles: Tiles, run: Run, sums: Pointer) -> None:
    """dw += G^T dU, for one run of a slab's rows."""
    work, lanes, width = tiles.work, tiles.lanes, tiles.width
    positions = tiles.by_position(work.integer("u_position"))

    def transform_vector(du: Pointer, dw: Pointer) -> None:
        du, dw = opaque(du), opaque(dw)

        def store(place: Place, value: Value) -> None:
            home, total = dw + run.taps(place) * width, Variable(value)
            with when(run.taps(place) >= 0):
                with when(work.done > 0):
                    total.add(home.load(lanes))
                home.store(total.get())

        programs = [program.transposed for program in tiles.scheme.programs("weights")]
        transform(
            programs, lambda place: (du + offset(place, positions)).load(lanes), store, tiles.element, lanes
        )

    for row in loop(minimum(run.rows, run.inputs)):
        for column in loop(0, width, lanes):
            dw = sums + ((run.first_input + row) * work.integer("input_size") + column)
            transform_vector(tiles.local("u") + ((run.first_row + row) * width + column), dw)


def gradient(signature: Signature, scheme: Scheme) -> None:
    """dU = V^T (A dy), summed over the tiles. The error of that grows with the task's "exposure"."""
    tiles = Tiles(signature, scheme)
    work, exposure = tiles.work, Variable(constant(0, tiles.element))
    v_position, m_position, u_position = map(work.integer, ("v_position", "m_position", "u_position"))
    product, tables = work.arguments.pointer("product", I8), (tiles.table("rows"), tiles.table("steps"))
    tiles.transform_inputs()
    images = work.look_ahead(work.integer("depth") * tiles.products_of_a_slab(), reads_y=True)
    for index, tile in tiles.each():
        tiles.local("windows")[index] = tiles.energy(tile)
    for first, count in work.chunks():
        work.move("move_y", tiles.strip, first, count, work.outputs)
        with panel_of_sums(work, tiles.element, tiles.width, first) as sums:
            for phase in loop(work.integer("phase_count")):
                _between_m_and_y(tiles, count, phase, exposure)
                for slab, _, size in tiles.slabs():
                    for position in loop(scheme.positions):
                        v = tiles.v + (slab * work.integer("v_slab") + position * v_position)
                        m, du = tiles.m + position * m_position, tiles.local("u") + position * u_position
                        ahead = v + v_position, v_position * scheme.dot.sum_size
                        call(product, size, tiles.count, 0, v, m, du, *ahead, images, *tables)
                    for run in runs_of_depth(work.arguments, scheme, tiles.lanes, phase, slab):
                        _add_to_weights(tiles, run, sums)
    total = work.arguments.pointer("exposure", tiles.element) + work.task
    total[0] = total[0] + exposure.get()
