"""Writes tests/data/stored-0.1: what users could store with version 0.1, and the results that it gave.

The files are not to be written again. This is how they were made, with commit a52684e on the path:

    python -c "import stored; stored.write()"
"""

import io
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import nn

import recurra
import recurra.torch
from recurra import ops

FOLDER = Path(__file__).parent / "data" / "stored-0.1"


class Doubling(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)[0]


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.cell = (
            nn.LSTM(4, 6, bidirectional=True),
            Doubling(12, 5),
            nn.RNNCell(5, 3),
        )

    def forward(self, x):
        return self.cell(self.second(self.first(x)[0])[-1])


def _images():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3, padding=(1, 2), padding_mode="reflect"), nn.LeakyReLU(0.2)),
        *(recurra.torch.Conv2d(4, 4, 3, padding="same", tile=2), nn.BatchNorm2d(4), nn.PReLU(4)),
    )
    for norm in (model[1], model[6]):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)
    model[0].bias.requires_grad_(False)
    return model.eval()


def _decaying(wx, rh, state, decay):
    (h,) = state
    z = ops.sigmoid(wx[0] + rh[0])
    return ((1 - z) * ops.sigmoid(decay) * h + z * ops.tanh(ops.layer_norm(wx[1] + rh.of(1, z * h))),)


def _save_program(name, model, x, dynamic_axes):
    shapes = [dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)]
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the writer's folders
    file = io.BytesIO()
    torch.export.save(program, file)
    (FOLDER / f"{name}.pt2").write_bytes(file.getvalue())


def write():
    torch.manual_seed(0)
    own = recurra.cell(gates=2, states=1, vectors={"decay": 3.0})(_decaying)
    steps, images = torch.randn(5, 3, 4), torch.randn(2, 3, 7, 9)
    ours = recurra.torch
    models = {
        "accelerated-sequences": (ours.accelerate(Sequences(), recompute=True), steps),
        "frozen-sequences": (ours.freeze(Sequences()), steps),
        "quantised-sequences": (ours.quantize(Sequences()), steps),
        "extended-lstm": (ours.LSTM(4, 6, peepholes=True, cell_clip=(-0.2, 0.2), zoneout=0.1).eval(), steps),
        "own-cell": (ours.Recurrent(own, 4, 6, 2), steps),
        "frozen-own-cell": (ours.freeze(ours.Recurrent(own, 4, 6)), steps),
        "accelerated-images": (ours.accelerate(_images()), images),
        "frozen-images": (ours.freeze(_images()), images),
        "frozen-tf32-images": (ours.freeze(_images(), allow_tf32=True), images),
    }
    results = {"steps": steps.numpy(), "images": images.numpy()}
    FOLDER.mkdir(exist_ok=True)
    for name, (model, x) in models.items():
        y = model(x)
        results[name] = (y[0] if isinstance(y, tuple) else y).detach().numpy()
        torch.save(model, FOLDER / f"{name}.pt")
        if name in ("accelerated-sequences", "own-cell", "accelerated-images", "frozen-images"):
            _save_program(name, model, x, (0, 2, 3) if x is images else (0, 1))

    random = np.random.default_rng(0)
    weight, bias, slope = (random.standard_normal(s, np.float32) for s in ((5, 3, 3, 3), 5, 5))
    lstm = recurra.RNN(recurra.RNNDescriptor("lstm", 4, 6, num_layers=2, dropout=0.25), seed=0)
    conv = recurra.Conv2d(weight, bias, padding=1)
    layers = {
        "rnn": lstm,
        "rnn-quantised": lstm.quantize(),
        "rnn-own-cell": recurra.RNN(recurra.RNNDescriptor(own, 4, 6), seed=0),
        "conv": conv,
        "conv-prelu": recurra.Conv2d(weight, bias, ((1, 0), (2, 1)), activation="prelu", slope=slope, tile=2),
        "conv-leaky-nhwc": recurra.Conv2d(
            weight, None, "same", "nhwc", activation="leaky_relu", dtype="float64"
        ),
        "conv-quantised": conv.quantize(),
    }
    for name, layer in layers.items():
        if name.startswith("rnn"):
            results[name] = layer(results["steps"])[0]
        else:
            results[name] = layer(
                np.moveaxis(results["images"], 1, -1) if "nhwc" in name else results["images"]
            )
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(layer))
    np.savez(FOLDER / "results.npz", **results)
