"""Whole networks to time, each with an input. All but ResNet-18 have random weights."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from recurra.bench.downloads import file_from_hub

_RESNET_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


class _ResidualBlock(nn.Module):
    """`layers` are (outputs, taps) for each convolution. The first 3x3 one has the stride."""

    def __init__(self, inputs: int, layers: list[tuple[int, int]], stride: int) -> None:
        super().__init__()
        outputs, strided = layers[-1][0], [taps for _, taps in layers].index(3)
        narrowing = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*narrowing * (inputs != outputs))
        for index, (width, taps) in enumerate(layers):
            conv = nn.Conv2d(inputs, width, taps, stride if index == strided else 1, taps // 2, bias=False)
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(f"bn{index + 1}", nn.BatchNorm2d(width))
            self.add_module(f"act{index + 1}", nn.ReLU(inplace=True))
            inputs = width

    def forward(self, x: Tensor) -> Tensor:
        downsample, *layers, activation = self.children()
        y = x
        for layer in layers:
            y = layer(y)
        return activation(y + downsample(x))


def _resnet(depths: tuple[int, ...], block: Callable[[int], list[tuple[int, int]]]) -> nn.Module:
    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"act1": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    inputs = 64
    for stage, depth in enumerate(depths):
        layers[f"layer{stage + 1}"] = blocks = nn.Sequential()
        for index in range(depth):
            blocks.append(_ResidualBlock(inputs, block(64 << stage), 2 if stage and not index else 1))
            inputs = block(64 << stage)[-1][0]
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(inputs, 1000)}
    return nn.Sequential(OrderedDict(layers)).eval()


def resnet18() -> nn.Module:
    """With the ImageNet weights of timm's `resnet18.a1_in1k`, by Ross Wightman (Apache License 2.0)."""
    from safetensors.torch import load_file

    model = _resnet((2, 2, 2, 2), lambda width: [(width, 3), (width, 3)])
    path = file_from_hub("timm/resnet18.a1_in1k", "main", "model.safetensors", _RESNET_SHA256)
    model.load_state_dict(load_file(path))
    return model


def resnet50() -> nn.Module:
    return _resnet((3, 4, 6, 3), lambda width: [(width, 1), (width, 3), (4 * width, 1)])


def _stack(channels: int, plan: list[Any], norm: bool = False, dimensions: int = 2) -> nn.Sequential:
    """A number is the outputs of a convolution of 3 taps a side, and a pair is a pooling's size."""
    layers = nn.Sequential()
    for entry in plan:
        if isinstance(entry, int):
            conv = getattr(nn, f"Conv{dimensions}d")(channels, entry, 3, padding=1)
            nn.init.kaiming_normal_(conv.weight)
            layers.extend(
                [conv, *[getattr(nn, f"BatchNorm{dimensions}d")(entry)] * norm, nn.ReLU(inplace=True)]
            )
            channels = entry
        else:
            layers.append(nn.MaxPool2d(entry))
    return layers


def vgg16() -> nn.Module:
    """Its convolutions."""
    half = (2, 2)
    return _stack(3, [64, 64, half, 128, 128, half, *[256] * 3, half, *[512] * 3, half, *[512] * 3, half])


class CRNN(nn.Module):
    """Reads lines of text 32 pixels high (Shi, Bai and Yao, 2015)."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _stack(1, [64, (2, 2), 128, (2, 2), 256, 256, (2, 1), 512, 512, (4, 1)])
        self.rnn, self.head = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 37)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.rnn(self.features(images)[:, :, 0].permute(2, 0, 1))[0]).log_softmax(-1)


class UNet(nn.Module):
    """Segments images or volumes, with a batch norm after each convolution."""

    def __init__(self, dimensions: int, inputs: int, widths: list[int]) -> None:
        super().__init__()
        conv, transposed, pool = (
            getattr(nn, f"{name}{dimensions}d") for name in ("Conv", "ConvTranspose", "MaxPool")
        )
        self.down = nn.ModuleList(
            _stack(before, [width] * 2, True, dimensions)
            for before, width in zip([inputs, *widths], widths, strict=False)
        )
        self.enlarge = nn.ModuleList(transposed(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(_stack(2 * width, [width] * 2, True, dimensions) for width in widths[-2::-1])
        self.pool, self.head = pool(2), conv(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for block in self.down:
            skipped.append(block(self.pool(skipped[-1]) if skipped else x))
        y = skipped.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            y = block(torch.cat([skipped.pop(), enlarge(y)], 1))
        return self.head(y)


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grow = nn.ModuleList(nn.Conv2d(64 + 32 * index, 32, 3, padding=1) for index in range(4))
        self.join = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for conv in self.grow:
            maps.append(functional.leaky_relu(conv(torch.cat(maps, 1)), 0.2, inplace=True))
        return self.join(torch.cat(maps, 1)) * 0.2 + x


class RRDB(nn.Module):
    """Enlarges images four times, as Real-ESRGAN does."""

    def __init__(self, blocks: int = 23) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Sequential(*(_DenseBlock() for _ in range(3))) for _ in range(blocks))
        self.body, self.twice, self.again, self.sharpen = (nn.Conv2d(64, 64, 3, padding=1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        y = features = self.first(x)
        for block in self.blocks:
            y = block(y) * 0.2 + y
        y = features + self.body(y)
        for conv in (self.twice, self.again):
            y = functional.leaky_relu(conv(functional.interpolate(y, scale_factor=2)), 0.2)
        return self.last(functional.leaky_relu(self.sharpen(y), 0.2))


class TCN(nn.Module):
    """Residual blocks of two causal, dilated convolutions with weight norm (Bai, Kolter and Koltun, 2018)."""

    def __init__(self, width: int = 64, taps: int = 3, levels: int = 6) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            weight_norm(nn.Conv1d(width, width, taps, padding=(taps - 1) << level, dilation=1 << level))
            for level in range(levels)
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[-1]
        for first, second in zip(self.convs[::2], self.convs[1::2], strict=True):
            x = (second(first(x)[..., :length].relu())[..., :length].relu() + x).relu()
        return x


def hifigan() -> nn.Module:
    import transformers

    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
    for module in model.modules():  # as they start, its weights let the signal die out
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    return model


class EnCodec(nn.Module):
    """The encoder and the decoder of transformers' `EncodecModel`. Its quantiser would magnify rounding."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        whole = transformers.EncodecModel(transformers.EncodecConfig())
        self.encoder, self.decoder = whole.encoder, whole.decoder

    def forward(self, audio: Tensor) -> Tensor:
        return self.decoder(self.encoder(audio))


# Each network's maker, and the shape of its input.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet18": (resnet18, (1, 3, 224, 224)),
    "resnet50": (resnet50, (1, 3, 224, 224)),
    "vgg16": (vgg16, (1, 3, 224, 224)),
    "crnn": (CRNN, (16, 1, 32, 128)),
    "unet": (lambda: UNet(2, 3, [64, 128, 256, 512, 1024]), (1, 3, 256, 256)),
    "unet3d": (lambda: UNet(3, 1, [32, 64, 128]), (1, 1, 48, 48, 48)),
    "rrdb": (RRDB, (1, 3, 64, 64)),
    "tcn": (TCN, (32, 64, 512)),
    "hifigan": (hifigan, (1, 250, 80)),  # 4 s
    "encodec": (EnCodec, (1, 1, 120_000)),  # 5 s
}
