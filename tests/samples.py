"""Layers and inputs for tests."""

import importlib

import guards
import numpy as np

from recurra import RNN, CellDescriptor, RNNDescriptor

CELLS = {
    "lstm": "lstm",
    "gru": "gru",
    "rnn_tanh": "rnn_tanh",
    "rnn_relu": "rnn_relu",
    "leaky": CellDescriptor("vanilla_rnn", "relu", alpha=0.1),
    "logistic": CellDescriptor("vanilla_rnn", "logistic", clipping=0.5),
    "vanilla_gru": CellDescriptor("vanilla_gru"),
    "clipped_gru": CellDescriptor("gru_linear_before_reset", clipping=0.4),
    "peepholes": CellDescriptor("vanilla_lstm", peepholes=True, clipping=0.8),
    "coupled": CellDescriptor("vanilla_lstm", coupled=True, peepholes=True),
    "cell_clip": CellDescriptor("vanilla_lstm", cell_clip=(-0.1, 0.3)),
    "smooth": CellDescriptor(
        "vanilla_lstm", gate_activations=["hard_sigmoid", "softsign", "elu", "softplus", "affine"]
    ),
    "sharp": CellDescriptor(
        "vanilla_gru", gate_activations={"r": ("thresholded_relu", 0.1), "n": ("scaled_tanh", 2, 0.5)}
    ),
}

# Each cell in each type, on the targets in turn; and the two commonest on them all.
CELLS_ON_TARGETS = [
    (cell, dtype, target)
    for c, cell in enumerate(CELLS)
    for d, dtype in enumerate(["float32", "float64"])
    for t, target in enumerate(["avx512", "avx2", "neon", "generic"])
    if c < 2 or (c + 2 * d) % 4 == t
]

STRUCTURES = {
    "stack": {"num_layers": 3},
    "reverse": {"num_layers": 2, "reverse": True},
    "alternate": {"num_layers": 3, "reverse": "alternate"},
    "joined": {"num_layers": 3, "bidirectional": True},
    "summed": {"num_layers": 2, "bidirectional": "sum"},
    "skip": {"num_layers": 2, "input_mode": "skip", "bidirectional": True},
    "skip_no_bias": {"input_mode": "skip", "bias": "recurrent"},
    "input_bias": {"bias": "input"},
    "no_bias": {"bias": "none"},
}


def layer(mode="lstm", input_size=5, hidden_size=19, **fields):
    if fields.get("input_mode") == "skip":
        input_size = hidden_size
    return RNN(RNNDescriptor(CELLS.get(mode, mode), input_size, hidden_size, **fields), seed=0)


def guarded_layer(*arguments, **fields):
    rnn = layer(*arguments, **fields)
    rnn._weights = {name: guards.guarded(array) for name, array in rnn.weights.items()}
    return rnn


def normal(*shape, seed=1, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def inputs(rnn, steps=6, rows=3):
    return normal(steps, rows, rnn.descriptor.input_size, dtype=rnn.descriptor.dtype)


def state(rnn, rows=3, seed=2, steps=()):
    d = rnn.descriptor
    parts = [
        normal(*steps, d.num_layers * d.directions, rows, width, seed=seed + index, dtype=d.dtype)
        for index, width in enumerate(d.state_sizes)
    ]
    return parts[0] if len(parts) == 1 else tuple(parts)


def everything(rnn, steps=6, rows=5, seed=3):
    """Keyword arguments that use every feature of a call at once."""
    generator = np.random.default_rng(seed)
    return {
        "state": state(rnn, rows),
        "lengths": generator.permutation(np.linspace(steps, 0, rows).round().astype(int)),
        "resets": generator.random((steps, rows)) < 0.3,
        "reset_state": state(rnn, rows, seed=7),
    }


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "fortran": np.asfortranarray,
    "sliced": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned and read-only": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "float64": lambda x: x.astype(np.float64),
    "list": lambda x: x.tolist(),
    "tensor": lambda x: importlib.import_module("torch").tensor(x, requires_grad=True),
}
