"""Convolution from NumPy, against every peer at its best layout."""

import functools
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from recurra.bench import onnx_peers
from recurra.bench.race import Contestant
from recurra.bench.rows import ConvRow
from recurra.bench.suites import Heat, thread_counts
from recurra.numpy.conv2d import Conv2d
from recurra.runtime.machine import set_num_threads
from recurra.runtime.memory import Array


def exact(weight: Array, bias: Array) -> Conv2d:
    return Conv2d(weight, bias, 1, dtype="float64", tile="direct")


def _ncnn(x: Array, weight: Array, bias: Array, threads: int) -> Contestant:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    outputs, (channels, height, width) = len(weight), x.shape[1:]
    shapes = f"-23330=4,3,{width},{height},{outputs}"  # it chooses its tile by these hints
    net.load_param_mem(
        f"7767517\n2 2\nInput x 0 1 x -23330=4,3,{width},{height},{channels}\n"
        f"Convolution y 1 1 x y {shapes} 0={outputs} 1=3 4=1 5=1 6={weight.size}\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_bytes(bytes(4) + weight.tobytes() + bias.tobytes())  # 0 tags float32
        net.load_model(str(Path(folder, "weights")))

    def one(image: Array) -> object:
        with net.create_extractor() as extractor:
            extractor.input("x", ncnn.Mat(image))
            return extractor.extract("y")[1]

    return Contestant("ncnn", f"{threads} thread(s)", lambda: [one(image) for image in x])


def numpy_contestant(layer: Callable[[Array], Array], x: Array, threads: int) -> Contestant:
    """For a layer with the channels last, and images with them first."""
    images, ready = np.ascontiguousarray(x.transpose(0, 2, 3, 1)), functools.partial(set_num_threads, threads)
    return Contestant("recurra", "nhwc", lambda: layer(images).transpose(0, 3, 1, 2), ready)


def inference(row: ConvRow, threads: int) -> Heat:
    (x, weight, bias), counts = row.random_arrays(), thread_counts(threads)
    contestants = [numpy_contestant(Conv2d(weight, bias, 1, "nhwc"), x, threads)]
    if find_spec("torch"):
        from recurra.bench import torch_peers

        module, tensor = torch_peers.convolution(x, weight, bias, channels_last=True)
        contestants += torch_peers.contestants("torch", {"channels last": lambda: module(tensor)}, counts)
    if find_spec("onnx"):
        from onnx import helper

        node = helper.make_node("Conv", ["x", "weight", "bias"], ["y"], pads=[1] * 4)
        model = onnx_peers.make_model([node], {"x": x}, {"weight": weight, "bias": bias}, ["y"])
        contestants += onnx_peers.contestants(model, {"x": x}, counts)
    if find_spec("ncnn"):
        contestants += [_ncnn(x, weight, bias, count) for count in counts]
    return Heat(row.name, contestants, exact(weight, bias)(x), row.operations, reading=(4 * row.numbers, 1))
