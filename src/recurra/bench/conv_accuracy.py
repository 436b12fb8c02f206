"""Each type's error on ResNet-18's trained 3x3 layers, beside PyTorch's, as a photograph goes through.

Run it with `python -m recurra.bench.conv_accuracy`. Errors are by norm, against float64 on the same
float32 weights and images, so they include the rounding of both.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib import cbook, image
from torch import nn
from torch.nn import functional

from recurra.bench import models, quantised_peers
from recurra.numpy.conv2d import Conv2d
from recurra.runtime.memory import Array

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours


def _layers() -> Iterator[tuple[str, Array, Array]]:
    """The name, the images and the weights of each."""
    pixels = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    photograph = torch.tensor((pixels / 255 - _MEAN) / _DEVIATION, dtype=torch.float32).permute(2, 0, 1)
    model, seen = models.resnet18().requires_grad_(False), {}
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0].clone()}))
    model(functional.interpolate(photograph[None], 224, mode="bilinear", antialias=True))
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and (module.kernel_size, module.stride) == ((3, 3), (1, 1)):
            yield name, seen[module].numpy(), module.weight.numpy()


def _errors(x: Array, weight: Array) -> dict[str, float]:
    def theirs(dtype: torch.dtype) -> Array:
        return (
            functional.conv2d(torch.tensor(x, dtype=dtype), torch.tensor(weight, dtype=dtype), padding=1)
            .double()
            .numpy()
        )

    def ours(**options: Any) -> Conv2d:
        return Conv2d(weight, padding=1, **options)

    exact, scale = theirs(torch.float64), float(x.max()) / 255
    pixels, no_bias = np.rint(x / scale).astype(np.uint8), np.zeros(len(weight), np.float32)
    results = {
        "float16": ours(dtype="float16")(x),
        "PyTorch float16": theirs(torch.float16),
        "bfloat16": ours(dtype="bfloat16")(x),
        "PyTorch bfloat16": theirs(torch.bfloat16),
        "allow_tf32": ours(allow_tf32=True)(x),
        "int8": ours().quantize()(pixels, scale=scale),
        "int8, tile=2": ours(tile=2).quantize()(pixels, scale=scale),
        "PyTorch int8": np.asarray(quantised_peers.convolution(x, weight, no_bias, exact)()),
    }
    return {
        name: float(np.linalg.norm(y.astype(float) - exact) / np.linalg.norm(exact))
        for name, y in results.items()
    }


def main() -> None:
    rows = {name: _errors(x, weight) for name, x, weight in _layers()}
    columns = [*next(iter(rows.values()))]
    rows["geometric mean"] = {
        key: statistics.geometric_mean(row[key] for row in rows.values()) for key in columns
    }
    print("| layer", *columns, sep=" | ", end=" |\n|---|" + "--:|" * len(columns) + "\n")
    for name, row in rows.items():
        print(f"| {name}", *(f"{error:.1e}" for error in row.values()), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
