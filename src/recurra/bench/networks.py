"""Whole networks: two image models for inference, and a text recogniser for training."""

import copy
import functools
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from recurra.bench import torch_peers
from recurra.bench.suites import Heat, thread_counts
from recurra.torch import accelerate, freeze

_RESNET_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.act1, self.act2 = nn.ReLU(inplace=True), nn.ReLU(inplace=True)
        narrowing = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*narrowing * (stride > 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))) + self.downsample(x))


def resnet18() -> nn.Module:
    """With the ImageNet weights of timm's `resnet18.a1_in1k`, by Ross Wightman (Apache License 2.0)."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"act1": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(
            _ResidualBlock(max(64, width // 2), width), _ResidualBlock(width, width)
        )
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(OrderedDict(layers))
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    if hashlib.sha256(Path(path).read_bytes()).hexdigest() != _RESNET_SHA256:
        raise ValueError(f"{path} does not have the expected checksum")
    model.load_state_dict(load_file(path))
    return model.eval()


def _stack(channels: int, plan: list[Any], norm: bool = False) -> nn.Sequential:
    """A number is a 3x3 convolution's outputs, and a pair is a pooling's size."""
    layers = nn.Sequential()
    for entry in plan:
        if isinstance(entry, int):
            layers.extend(
                [
                    nn.Conv2d(channels, entry, 3, padding=1),
                    *[nn.BatchNorm2d(entry)] * norm,
                    nn.ReLU(inplace=True),
                ]
            )
            nn.init.kaiming_normal_(layers[-2 - norm].weight)  # type: ignore[arg-type]
            channels = entry
        else:
            layers.append(nn.MaxPool2d(entry))
    return layers


def vgg16() -> nn.Module:
    """Its convolutions, with random weights."""
    half = (2, 2)
    return _stack(
        3, [64, 64, half, 128, 128, half, *[256] * 3, half, *[512] * 3, half, *[512] * 3, half]
    ).eval()


class CRNN(nn.Module):
    """Reads lines of text 32 pixels high (Shi, Bai and Yao, 2015), with random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _stack(1, [64, (2, 2), 128, (2, 2), 256, 256, (2, 1), 512, 512, (4, 1)])
        self.rnn, self.head = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 37)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.rnn(self.features(images)[:, :, 0].permute(2, 0, 1))[0]).log_softmax(-1)


def _training_step(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.0)  # every step then has the same loss, to check
    labels = torch.arange(len(images) * 6).reshape(-1, 6) % 36 + 1
    lengths = torch.full([len(labels)], 6)

    def step() -> Tensor:
        scores = model(images)
        loss = nn.functional.ctc_loss(scores, labels, torch.full_like(lengths, len(scores)), lengths)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        return loss.detach()

    return step


def heat(row: Any, threads: int) -> Heat:
    torch.manual_seed(0)
    trains = row.name == "crnn"
    model = {"resnet18": resnet18, "vgg16": vgg16, "crnn": CRNN}[row.name]()
    x = torch.randn(16, 1, 32, 128) if trains else torch.randn(1, 3, 224, 224)
    call: Any = _training_step if trains else functools.partial
    with torch.set_grad_enabled(trains), FlopCounterMode(display=False) as counter:
        expected = call(copy.deepcopy(model).double(), x.double())().numpy()
    contestants = []
    for library, counts in (("recurra", [threads]), ("torch", thread_counts(threads))):
        for layout, is_last in (("channels last", True), ("channels first", False)):
            twin = torch_peers.in_layout(copy.deepcopy(model), is_last)
            twin = twin if library == "torch" else accelerate(twin) if trains else freeze(twin)
            calls = {layout: call(twin, torch_peers.in_layout(x, is_last))}
            contestants += torch_peers.contestants(library, calls, counts, trains)
    return Heat(row.name, contestants, expected, counter.get_total_flops())
