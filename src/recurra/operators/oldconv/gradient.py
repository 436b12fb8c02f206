"""The weights' gradient: transformed inputs times transformed output gradients, summed over the tiles.

Each share of the tiles has its own sums, and the shares depend on the shape alone.
"""

from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import I64, Index, Pointer, Value, constant, minimum, select, select_pointer
from recurra.operators.oldconv.method import Method, transform
from recurra.operators.oldconv.panels import move
from recurra.operators.oldconv.slabs import slab_stride
from recurra.operators.oldconv.strips import Form, Images, Strip
from recurra.operators.oldconv.tiles import Run, Tiles, output_strip
from recurra.operators.oldconv.transforms import transposed
from recurra.runtime.job import Task


class _Gradient(Tiles):
    def __init__(self, task: Task, method: Method, x: Form, y: Form) -> None:
        super().__init__(task, method, x)
        self.dy = Images(task, "y", y)
        self.gradients = Strip(self.scratch("results"), output_strip(method, self.lanes))
        self.m_position = slab_stride(method, method.fly_depth * self.width)
        self.depth = self.inputs * (1 if method.winograd else method.taps)

    def moved(self, channel: Value, row: Index) -> Pointer:
        """Position 0 of the transformed output gradients, which lie by panel, position, row and output."""
        panel = channel // self.width * self.task.integer("z_position") * self.method.positions
        return self.scratch("z") + panel + channel % self.width + row * self.width

    def copy_windows(self, run: Run, offset: Value) -> None:
        """The direct method's inputs: for each output pixel, a row of all that lies under the kernel."""
        method, strip, lanes = self.method, self.strip, self.lanes
        last = (self.inputs - 1) // lanes * lanes
        for pixel in loop(method.rows):
            home = self.scratch("v") + ((run.index + offset) * method.rows + pixel) * self.task.integer(
                "v_row"
            )
            for step in loop(
                0, self.inputs, lanes
            ):  # downwards, so that a last vector's spare lanes are written over
                corner = strip.at(
                    last - step, pixel // method.side, offset * method.side + pixel % method.side
                )
                for down in loop(method.kernel[0]):
                    for along in range(method.kernel[1]):
                        tap = down * method.kernel[1] + along
                        home[tap * self.inputs + last - step] = Strip(corner, strip.shape).load(
                            0, down, along
                        )

    def transform_gradients(self, run: Run, offset: Value, count: Value) -> Value:
        """Returns the sum of their squares."""
        method, side, squares = self.method, self.method.side, Variable(self.dy.zero)

        def move_vector(source: Strip, result: Pointer) -> None:
            pixels = [source.load(0, pixel // side, pixel % side) for pixel in range(side**2)]
            if not method.winograd:
                for pixel, value in enumerate(pixels):
                    result[pixel * self.width] = value
                return
            squares.add(sum((value * value for value in pixels[1:]), pixels[0] * pixels[0]))
            stride = self.task.integer("z_position")
            transform(
                transposed(method.matrices.outputs),
                lambda row, pixel: pixels[row * side + pixel],
                lambda row, column, value: (result + stride * (row * method.window[1] + column)).store(value),
            )

        for channel in loop(0, count, self.lanes):
            source = Strip(self.gradients.at(channel, 0, offset * side), self.gradients.shape)
            move_vector(source, self.moved(channel, (run.index + offset) * method.rows))
        return lane_sums([squares.get()])

    def accumulate(self, rows: Value, channel: Value, sums: Pointer, adds: Value) -> None:
        """Add to one panel's sums."""
        task, method, width = self.task, self.method, self.width
        slab, v_row, v_position = (task.integer(name) for name in ("slab", "v_row", "v_position"))
        for start in loop(0, self.depth, slab):
            size = minimum(self.depth - start, slab)
            inputs = self.transformed(0, start) if method.winograd else self.scratch("v") + start
            for position in loop(method.positions):
                left = inputs + position * v_position
                right = self.moved(channel, 0) + position * task.integer("z_position")
                result = (
                    self.scratch("m") + position * self.m_position
                    if method.winograd
                    else sums + start * width
                )
                self.multiply(
                    size, rows, left, v_row, right, result, width, 0 if method.winograd else adds.to(I64),
                    left + v_position, v_position * (method.itemsize * method.winograd),
                )  # fmt: skip
            if method.winograd:
                for offset in loop(0, size * width, self.lanes):
                    self._transform_back(self.scratch("m") + offset, sums + (start * width + offset), adds)

    def _transform_back(self, source: Pointer, result: Pointer, adds: Value) -> None:
        method, stride = self.method, self.m_position

        def store(row: int, column: int, value: Value) -> None:
            home = result + (row * method.kernel[1] + column) * self.inputs * self.width
            home.store(select(adds, value + home.load(self.lanes), value))

        matrix = transposed(method.matrices.weights)
        transform(
            matrix,
            lambda row, column: (source + (row * method.window[1] + column) * stride).load(self.lanes),
            store,
        )


def weight_gradient(signature: Signature, method: Method, x: Form, y: Form) -> None:
    """Winograd leaves in "exposure" the sum over tiles of |x|^2 |dy|^2, with which its error grows."""
    task = Task(signature)
    tiles = _Gradient(task, method, x, y)
    first, end = tiles.own_outputs
    exposure, blocks_done = Variable(constant(0, tiles.element, 1)), Variable(0)
    panel_size = tiles.inputs * (method.taps * tiles.width)
    sums = task.pointer("packed", tiles.element) + tiles.share * task.integer("share_size")
    sums += (tiles.group * task.integer("panels") + first // tiles.width) * panel_size
    for first_tile, count in tiles.blocks():
        for run in tiles.runs(first_tile, count):
            if method.winograd:
                tiles.read_for_winograd(run)
            else:
                tiles.x.read(tiles.input_place(run), tiles.strip)
            tiles.dy.read(tiles.output_place(run, first, end - first), tiles.gradients)
            for offset in loop(run.count):
                (tiles.transform_inputs if method.winograd else tiles.copy_windows)(run, offset)
                of_gradients = tiles.transform_gradients(run, offset, end - first)
                if method.winograd:
                    columns = tiles.energies(offset)
                    exposure.add(lane_sums([sum(columns[1:], columns[0])]) * of_gradients)
        for channel in loop(0, end - first, tiles.width):
            # If one block is all there is, its sums go straight to the caller's array.
            is_all = count.equals(task.integer("tiles"))
            panel = select_pointer(is_all, tiles.scratch("panel"), sums + channel // tiles.width * panel_size)
            tiles.accumulate(count * method.rows, channel, panel, blocks_done.get() > 0)
            with when(is_all):
                move(task, method, panel, tiles.group, first + channel, 0, tiles.inputs)
        blocks_done.add(1)
    task.pointer("exposure", tiles.element)[task.index] = exposure.get()
