"""Convolution layers of any geometry: sequences, volumes, other image layers, and small calls."""

import contextlib
import math
from dataclasses import dataclass

from recurra.bench import rows


@dataclass(frozen=True)
class LayerRow:
    """With a bias, and padding that divides each side by the stride, or multiplies it if transposed."""

    input: int
    output: int
    taps: int
    side: int
    dimensions: int = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: int = 0
    batch: int = 1
    text: str = ""  # as the user wrote it

    @property
    def name(self) -> str:
        """Such as "16x64->32k3s2@56^2"; a "T" marks a transposed layer."""
        options = {"s": self.stride, "d": self.dilation, "g": self.groups}
        return self.text or "".join(
            [
                f"{self.batch}x" * (self.batch > 1),
                f"{self.input}->{self.output}{'T' * self.transposed}k{self.taps}",
                *(f"{letter}{value}" for letter, value in options.items() if value > 1),
                f"@{self.side}",
                f"^{self.dimensions}" * (self.dimensions > 1),
            ]
        )

    @property
    def padding(self) -> tuple[int, int]:
        """Before and after. Only a plain layer without a stride can have them differ."""
        total = max(0, self.dilation * (self.taps - 1) - (self.stride - 1) * self.transposed)
        return total // 2, total // 2 if self.stride > 1 or self.transposed else total - total // 2

    @property
    def operations(self) -> float:
        """Of direct convolution."""
        windows = self.side if self.transposed else -(-self.side // self.stride)
        products = math.pow(windows * self.taps, self.dimensions) * self.input * self.output / self.groups
        return 2 * self.batch * products

    @property
    def numbers(self) -> int:
        """About as many as the problem holds, or as the float64 check unfolds it into."""
        side = self.side * self.stride if self.transposed else self.side
        points, window = side**self.dimensions, self.taps**self.dimensions
        images = points * (self.batch * (self.input + self.output) + self.input * window // 8)
        return int(images + window * self.input * self.output // self.groups)


SEQUENCE_ROWS = (
    LayerRow(128, 128, 11, 15601),  # Kokoro and HiFi-GAN
    LayerRow(128, 128, 7, 15601, dilation=3),
    LayerRow(128, 128, 3, 15601, dilation=5),
    LayerRow(256, 256, 11, 2600, dilation=5),
    LayerRow(256, 256, 7, 2600),
    LayerRow(64, 64, 11, 16000, dilation=3),
    LayerRow(32, 32, 7, 96256, dilation=12),  # Piper
    LayerRow(64, 64, 5, 24064, dilation=6),
    LayerRow(192, 384, 5, 376),
    LayerRow(256, 128, 12, 2600, stride=6, transposed=1),
    LayerRow(64, 32, 8, 24064, stride=4, transposed=1),
    LayerRow(64, 64, 3, 512, dilation=4, batch=32),  # TCN
    LayerRow(1024, 128, 64, 191, batch=16),  # CREPE
    LayerRow(1, 80, 251, 160000, stride=10),
    LayerRow(1, 1, 112, 80213),
    LayerRow(48, 96, 1, 80212),
    *(LayerRow(width, width, 3, side, 3) for width, side in ((32, 64), (64, 32), (128, 16))),
)
IMAGE_ROWS = (
    LayerRow(256, 64, 1, 56, 2),
    LayerRow(512, 2048, 1, 7, 2),
    LayerRow(128, 128, 3, 56, 2, stride=2),
    LayerRow(3, 64, 7, 224, 2, stride=2),
    LayerRow(144, 144, 3, 56, 2, groups=144),
    LayerRow(480, 480, 5, 14, 2, groups=480),
    LayerRow(256, 128, 2, 64, 2, stride=2, transposed=1),
    LayerRow(256, 256, 3, 64, 2, dilation=2),
)
SMALL_ROWS = (
    rows.Row("rnn-12-3", "rnn_tanh", 12, 3, steps=4),
    rows.Row("gru-16-16", "gru", 16, 16, steps=10),
    rows.Row("lstm-32-32", "lstm", 32, 32, steps=8),
    rows.Row("lstm-step-64", "lstm", 64, 64, steps=1),
    rows.Row("gru-24-48", "gru", 24, 48, steps=20),
    rows.Row("lstm-batch-4", "lstm", 16, 32, steps=12, batch=4),
    LayerRow(16, 16, 3, 8, 2),
    LayerRow(3, 16, 3, 16, 2),
    LayerRow(32, 32, 3, 64),
    LayerRow(16, 16, 7, 160, dilation=2),
    LayerRow(32, 32, 3, 12, 2),
    LayerRow(48, 48, 5, 100),
)


def parse(text: str) -> LayerRow:
    """A row's name, or a shape such as "input=64,output=64,taps=7,side=16000,dilation=3"."""
    for named in (*SEQUENCE_ROWS, *IMAGE_ROWS, *SMALL_ROWS):
        if isinstance(named, LayerRow) and named.name == text:
            return named
    with contextlib.suppress(TypeError, ValueError):
        fields = rows.numbers(text)
        row = LayerRow(**fields, text=text)
        is_positive = all(value > 0 for name, value in fields.items() if name != "transposed")
        if is_positive and row.dimensions <= 3 and row.transposed in (0, 1):  # noqa: SIM102
            if row.input % row.groups == row.output % row.groups == 0:
                return row
    raise ValueError(
        f"the row is {text!r}; expected a row's name, or input=N,output=N,taps=N,side=N and any of batch, "
        "dimensions (1 to 3), stride, dilation, groups and transposed (0 or 1)"
    )


def parse_small(text: str) -> rows.Row | LayerRow:
    """A row's name, or the shape of a recurrent layer or of a convolution."""
    named = [row for row in SMALL_ROWS if row.name == text]
    return named[0] if named else rows.parse(text) if "hidden=" in text else parse(text)
