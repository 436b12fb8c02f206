"""The oracles' check for a machine, or an emulator, that has no PyTorch. `.ci/elsewhere` runs it.

python tests/elsewhere.py record cases.pickle [GROUP...]   # here, with the development tools
python tests/elsewhere.py check cases.pickle               # there, on the file that you recorded
"""

import ctypes
import logging
import os
import pickle
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import recurra
from recurra import graph, ops
from recurra.cpu.transposition import transpose
from recurra.jit import cache, compiler, targets
from recurra.operators.fingerprint import Fingerprint
from recurra.runtime import openmp
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording

# A case is (function, arguments, the results expected, the bound on their error).


def through_layer(layer, x, given, dy):
    y = layer(x, **given)
    y = y[0] if isinstance(layer, recurra.RNN) else y
    return [y] if dy is None else [y, layer.vjp(x, **given)[-1](dy)[0]]


def layer_case(layer, x, given, bound, y, leaf=None):
    """With the `leaf` that y came from, the gradient of half its sum of squares is checked too."""
    expected = [y.detach().numpy()]
    if leaf is not None:
        y.backward(y.detach())
        expected.append(leaf.grad.numpy())
    return through_layer, (layer, x, given, None if leaf is None else expected[0]), expected, bound


def recurrent_cases():
    import equations
    import oracle
    import samples
    from test_anything import BOUNDS, any_layer

    drawn = (any_layer(random.Random(seed)) for seed in range(40))
    layers = [(rnn, f, BOUNDS[rnn.descriptor.dtype]) for rnn, f in drawn if not rnn.descriptor.dropouts][:5]
    layers += [
        (samples.layer(recurra.cells.min_gru), equations.min_gru, 2e-6),
        (samples.layer("lstm", 300, 130, proj_size=70).quantize(), None, 2e-2),
        (samples.layer("gru", 300, 130, dtype="float16"), None, 2e-3),
        (samples.layer("gru", 301, 259, dtype="bfloat16"), None, 2e-2),
        (samples.layer("lstm", 301, 259, allow_tf32=True), None, 1e-3),
    ]
    for number, (rnn, function, bound) in enumerate(layers):
        x, given = samples.inputs(rnn, 5, 9), samples.everything(rnn, 5, 9)
        given |= {name: tuple(map(np.abs, oracle.as_list(given[name]))) for name in ("state", "reset_state")}
        given |= {name: samples.normal(5, 9) / 2 for name in rnn.descriptor.cell.inputs}
        given = {"mask": samples.normal(5, 9) > 0, "state": given["state"]} if number == 5 else given
        leaf = oracle.tensors(x).requires_grad_()
        y, _ = oracle.run(rnn.descriptor, rnn.weights, leaf, equations=function, **given)
        yield layer_case(rnn, x, given, bound, y, None if rnn.descriptor.quantized else leaf)


def convolution_cases():
    import oracle
    import samples
    from torch.nn import functional

    image = (2, 48, 13, 18)
    for kind, shape, kernel, geometry, options, bound in [
        ("Conv2d", image, (40, 48, 3, 3), {}, {"tile": 4}, 5e-6),
        ("Conv2d", image, (40, 48, 3, 3), {"stride": 2}, {"tile": "direct"}, 5e-6),
        ("Conv2d", image, (40, 48, 5, 5), {}, {"tile": 2, "dtype": "float64"}, 1e-13),
        ("Conv2d", image, (40, 48, 3, 3), {}, {"dtype": "float16"}, 2e-3),
        ("Conv2d", image, (40, 48, 3, 3), {}, {"dtype": "bfloat16"}, 2e-2),
        ("Conv2d", (1, 3, 20, 70), (2, 3, 3, 3), {}, {}, 5e-6),
        ("Conv1d", (1, 64, 700), (64, 64, 11), {"dilation": 3}, {}, 5e-6),
        ("Conv1d", (1, 32, 100), (32, 1, 7), {"groups": 32}, {}, 5e-6),
        ("ConvTranspose1d", (1, 32, 50), (32, 16, 8), {"stride": 4}, {}, 5e-6),
        ("Conv3d", (1, 32, 8, 8, 8), (32, 32, 3, 3, 3), {}, {}, 5e-6),
        ("Conv2d", image, (40, 48, 3, 3), {}, {"allow_tf32": True}, 1e-3),
        ("Conv2d", image, (40, 48, 3, 3), {}, {"tile": 2}, 5e-6),
    ]:
        x, weight = np.abs(samples.normal(*shape)), samples.normal(*kernel)
        conv = getattr(recurra, kind)(weight, padding=1, **geometry, **options)
        theirs = getattr(functional, kind.lower().replace("trans", "_trans"))
        y = theirs(leaf := oracle.tensors(x).requires_grad_(), oracle.tensors(weight), padding=1, **geometry)
        yield layer_case(conv, x, {}, bound, y, leaf)
    yield layer_case(conv.quantize(), x, {}, 5e-2, y)


def through_graph(given, indices):
    builder = graph.Builder()
    x, chosen = builder.input(given.shape, "float32"), builder.input(indices.shape, "int64")
    results = [
        graph.elementwise(lambda x: graph.gelu(x) + graph.sin(x) * graph.cos(x) + ops.softplus(x), x),
        graph.power(graph.elementwise(ops.abs, x), 1.7),
        graph.softmax(x, [3], log=True),
        graph.normalize(x, [1], 1e-5),
        graph.adaptive_pool(x, "max", (2, 5)),
        graph.adaptive_pool(x, "mean", (2, 5)),
        graph.gather(graph.permute(x, (0, 3, 1, 2)), 2, chosen),
    ]
    sized = builder.finish(results).sized()
    arrays = [given, indices, *(np.empty(layout.shape, layout.dtype) for layout in sized.outputs)]
    assert sized.prepare(2).run(*map(address, arrays)) == 0
    return arrays[2:]


def through_dropout(x):
    return recurra.dropout(x, recurra.DropoutDescriptor(0.3, seed=5))[:1]


def through_transposition(x):
    recording, result = Recording(2), np.empty(x.shape[::-1], x.dtype)
    source = recording.input("x", Layout.dense(x.shape, "float32"))
    transpose(recording, recording.output("y", Layout.dense(result.shape, "float32")), source)
    PreparedCall(recording).run(address(x), address(result))
    return [result]


def small_cases():
    import masks
    import oracle
    import samples
    from torch.nn import functional

    given, indices = samples.normal(2, 19, 6, 37), np.array([3, 18, 0])
    x = oracle.tensors(given)
    expected = [
        functional.gelu(x) + x.sin() * x.cos() + functional.softplus(x),
        x.abs() ** 1.7,
        x.log_softmax(3),
        functional.layer_norm(x.movedim(1, 3), [19]).movedim(3, 1),
        functional.adaptive_max_pool2d(x, (2, 5)),
        functional.adaptive_avg_pool2d(x, (2, 5)),
        x.permute(0, 3, 1, 2)[:, :, indices],
    ]
    yield through_graph, (given, indices), [each.numpy() for each in expected], 2e-6
    row = given[:1, :1, 0]
    yield through_dropout, (row,), [row * masks.documented_mask(0.3, 5, 0, row.shape)], 2e-6
    yield through_transposition, (given[0, :, 0].copy(),), [given[0, :, 0].T], 0


def check_case(function, arguments, expected, bound):
    pairs = zip(function(*arguments), expected, strict=True)
    errors = [np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b) for a, b in pairs]
    name = type(arguments[0]).__name__ if function is through_layer else function.__name__
    print(targets.current().name, name, *(f"{error:.1e}" for error in errors), flush=True)
    assert all(error <= bound for error in errors), arguments[0]


def check_process(folder):
    """The threads, the cache and the files."""
    os.environ["RECURRA_CACHE_DIR"] = str(folder / "kernels")
    rnn, x = recurra.RNN(recurra.RNNDescriptor("lstm", 16, 64)), np.ones((40, 8, 16), "f")
    expected, compilations = rnn(x)[0], []
    with ThreadPoolExecutor(4) as callers:
        assert all(np.array_equal(y, expected) for y, _ in callers.map(rnn, [x] * 12))
    recurra.set_num_threads(1)
    assert np.array_equal(rnn(x)[0], expected)

    for _ in range(2):  # the second replaces the first
        rnn.save(folder / "layer.safetensors")
    assert np.array_equal(recurra.load(folder / "layer.safetensors")(x)[0], expected)

    fingerprint = Fingerprint([address(x)], [x.nbytes], 2)
    assert fingerprint.matches([address(x)], 2)
    x[7, 3, 5] = 2
    assert not fingerprint.matches([address(x)], 2)

    loaded, log = [*compiler._loaded], logging.getLogger("recurra")
    compiler._loaded.clear()
    log.setLevel("DEBUG")
    log.addFilter(compilations.append)
    assert all(compiler.kernel(source, *specialisation).address for source, specialisation, _ in loaded)
    assert not compilations and cache.entries()
    print("threads, files and the cache work")


def check_borrowed_threads():
    """As when PyTorch for Windows has been imported, and has loaded its OpenMP."""
    ctypes.CDLL(str(Path(sys.prefix, "Library/bin/libomp.dll")))
    recurra.set_num_threads(2)
    rnn, x = recurra.RNN(recurra.RNNDescriptor("lstm", 16, 64)), np.ones((400, 8, 16), "f")
    expected, sys.modules["torch._C"] = rnn(x)[0], None
    assert isinstance(openmp.default_team().stand_in(), openmp._Borrowed)
    assert all(np.array_equal(rnn(x)[0], expected) for _ in range(5))
    print("OpenMP's threads can be borrowed")


GROUPS = {"recurrent": recurrent_cases, "convolution": convolution_cases, "small": small_cases}

if __name__ == "__main__":
    action, path = sys.argv[1], Path(sys.argv[2])
    if action == "record":
        path.write_bytes(pickle.dumps([case for name in sys.argv[3:] or GROUPS for case in GROUPS[name]()]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check_process(Path(scratch))
            logging.getLogger("recurra").setLevel("WARNING")
            recurra.set_num_threads(2)
            for case in pickle.loads(path.read_bytes()):
                check_case(*case)
            if sys.platform == "win32":
                check_borrowed_threads()
