"""The suites that `recurra bench` can run. Their modules import peers, so they load only when chosen."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recurra import cells
from recurra.bench import cuda_rows, graph_rows, layer_rows
from recurra.bench.rows import CONV_ROWS, ROWS, STEPPED_ROWS, cell_rows, parse, parse_cell, parse_conv
from recurra.bench.suites import Heat
from recurra.descriptors import checks


class Suite(NamedTuple):
    summary: str
    function: str  # module:name; it takes a row and a thread count
    rows: Sequence[Any] = ROWS
    parse: Callable[[str], Any] = parse

    def heat(self) -> Callable[[Any, int], Heat]:
        module, name = self.function.split(":")
        return getattr(importlib.import_module(f"recurra.bench.{module}"), name)


class _Named(NamedTuple):
    name: str


_SEQUENCES = [row for row in ROWS if row.steps > 1]
_NARROW = ("bfloat16", "float16", "tf32", "int8")
_WIDE = [row for row in ROWS if row.hidden >= 256]
_VARIANTS = (
    "own_lstm layer_norm_lstm layer_norm_gru heads input_dropout recurrent_dropout weight_dropout zoneout"
)
_ONNX_MODELS = ("kokoro", "piper", "hifigan", "whisper-vad", "silero", "dnsmos", "unet", "rrdb", "resnet50")
_NETWORKS = ("resnet18", "vgg16", "crnn", "hifigan", "tcn", "unet3d")
_COMPILED = ("hifigan", "encodec", "unet", "rrdb", "resnet18", "resnet50", "unet3d", "crnn")


def _of_networks(summary: str, function: str, names: Sequence[str]) -> Suite:
    rows = [*map(_Named, names)]
    return Suite(
        summary, f"networks:{function}", rows, lambda text: _Named(checks.choice("the row", text, names))
    )


def _of_cells(summary: str, function: str, names: Sequence[str]) -> Suite:
    return Suite(summary, function, cell_rows(names), functools.partial(parse_cell, names))


SUITES = {
    "numpy": Suite("recurrent inference from NumPy against every peer", "suites:inference"),
    "live": Suite("the same through accelerate() against PyTorch", "torch_suites:live"),
    "frozen": Suite("the same through freeze() against recurra from NumPy", "torch_suites:frozen"),
    "train": Suite("recurrent training against PyTorch", "torch_suites:train", _SEQUENCES),
    "resets": Suite("training with resets against recurra without", "torch_suites:resets", _SEQUENCES),
    "lengths": Suite(
        "a batch that is 95% full against a padded one",
        "torch_suites:nearly_full",
        [row for row in _SEQUENCES if row.batch > 1 and not row.ragged],
    ),
    "stepped": Suite("training through stepped cells against PyTorch", "torch_suites:stepped", STEPPED_ROWS),
    **{
        name: Suite(f"recurrent {name} against float32 and the peers", f"precision_suites:{name}", _WIDE)
        for name in _NARROW
    },
    "cells": _of_cells("the shipped cells in training against loops", "cell_suites:shipped", cells.__all__),
    "variants": _of_cells(
        "training with one change against the built-in cell", "cell_suites:variant", _VARIANTS.split()
    ),
    "jax": Suite("recurrent inference in JAX against a scan and Flax", "jax_suites:inference", _SEQUENCES),
    "jax-train": Suite("the same in training", "jax_suites:train", _SEQUENCES),
    "jax-numpy": Suite("the same inference against recurra from NumPy", "jax_suites:against_numpy"),
    "keras": Suite(
        "a step of fit against Keras, on the back end that KERAS_BACKEND names",
        "keras_suites:train",
        [row for row in _SEQUENCES if not row.proj],
    ),
    "onnx": Suite(
        "files exported from PyTorch against ONNX Runtime",
        "onnx_suites:exported",
        [r for r in ROWS if not r.proj],
    ),
    "onnx-models": Suite(
        "whole models against ONNX Runtime and OpenVINO; it downloads 400 MB",
        "onnx_models:whole",
        [*map(_Named, _ONNX_MODELS)],
        lambda text: _Named(checks.choice("the row", text, _ONNX_MODELS)),
    ),
    "graphs": Suite(
        "random ONNX graphs against ONNX Runtime", "onnx_suites:drawn", graph_rows.ROWS, graph_rows.parse
    ),
    "conv": Suite(
        "convolution from NumPy against every peer", "conv_suites:inference", CONV_ROWS, parse_conv
    ),
    "conv-first": Suite(
        "freeze() against PyTorch, channels first", "torch_suites:conv_first", CONV_ROWS, parse_conv
    ),
    "conv-train": Suite(
        "convolution training against PyTorch", "torch_suites:conv_train", CONV_ROWS, parse_conv
    ),
    **{
        f"conv-{name}": Suite(
            f"convolution in {name} against float32", f"conv_precision_suites:{name}", CONV_ROWS, parse_conv
        )
        for name in _NARROW
    },
    **{
        name: Suite(summary, f"layer_suites:{function}", rows, layer_rows.parse)
        for name, summary, function, rows in (
            (
                "sequences",
                "sequences and volumes through freeze()",
                "channels_first",
                layer_rows.SEQUENCE_ROWS,
            ),
            ("sequences-train", "their training against PyTorch", "train", layer_rows.SEQUENCE_ROWS),
            ("blocks", "the same in a compiled residual block", "block", layer_rows.SEQUENCE_ROWS),
            ("images", "other image layers, channels last", "channels_last", layer_rows.IMAGE_ROWS),
        )
    },
    "small": Suite(
        "small calls through accelerate()",
        "layer_suites:small",
        layer_rows.SMALL_ROWS,
        layer_rows.parse_small,
    ),
    "cuda": Suite(
        "forward and training on a GPU against cuDNN or a loop",
        "cuda_suites:heat",
        cuda_rows.ROWS,
        cuda_rows.parse,
    ),
    "networks": _of_networks("whole networks against PyTorch", "converted", _NETWORKS),
    "compiled": _of_networks("frozen and compiled networks against PyTorch", "compiled", _COMPILED),
    "inductor": _of_networks("the same against Inductor too, which needs C++", "with_inductor", _COMPILED),
}
