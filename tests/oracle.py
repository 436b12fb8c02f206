"""The equations as a plain loop over one row and one step at a time, in PyTorch float64."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "relu": F.leaky_relu,
    "elu": F.elu,
    "softplus": lambda x: F.softplus(x, threshold=50),
    "softsign": F.softsign,
    "hard_sigmoid": lambda x, a, b: (a * x + b).clamp(0, 1),
    "thresholded_relu": lambda x, a: x * (x > a),
    "affine": lambda x, a, b: a * x + b,
    "scaled_tanh": lambda x, a, b: a * torch.tanh(b * x),
}


def _built_in(cell, wx, rh, state, peephole=(0, 0, 0)):
    def act(gate, value):
        name, *parameters = cell.activations[gate]
        if cell.clipping and gate != "c":
            value = value.clamp(-cell.clipping, cell.clipping)
        return ACTIVATIONS[name](value, *parameters)

    h = state[0]
    if cell.kind == "vanilla_rnn":
        return [act("h", wx[0] + rh[0])]
    if cell.kind != "vanilla_lstm":
        r, z = act("r", wx[0] + rh[0]), act("z", wx[1] + rh[1])
        n = act("n", wx[2] + (rh.of(2, r * h) if cell.kind == "vanilla_gru" else r * rh[2]))
        return [z * h + (1 - z) * n]
    c, peep = state[1], peephole
    i = act("i", wx[0] + rh[0] + peep[0] * c)
    f = 1 - i if cell.coupled else act("f", wx[1] + rh[1] + peep[1] * c)
    c = f * c + i * act("g", wx[2] + rh[2])
    c = c.clamp(*cell.cell_clip) if cell.cell_clip else c
    h = act("o", wx[3] + rh[3] + peep[2] * c) * act("c", c)
    return [h, c]


class _Products:
    def __init__(self, d, w, h):
        blocks = w["weight_hh"].unflatten(0, (d.cell.gates_count, d.heads, -1))
        self.matrices, self.h, self.mask = [torch.block_diag(*gate) for gate in blocks], h, w.get("mask", 1)
        self.biases = w["bias_hh"].chunk(len(blocks)) if "bias_hh" in w else [0] * len(blocks)

    def of(self, gate, operand):
        return self.matrices[gate] @ (operand * self.mask * torch.ones_like(self.h)) + self.biases[gate]

    def __getitem__(self, gate):
        return self.of(gate, self.h)


def _step(d, equations, w, x, state, inputs, keeps):
    """`keeps` has, for each state, the share of each unit's old value that zoneout keeps."""
    gates = d.cell.gates_count
    wx = (w["weight_ih"] @ x if "weight_ih" in w else x.repeat(gates)) + w.get("bias_ih", 0)
    vectors = {name: w[name].chunk(len(each)) if len(each) > 1 else w[name] for name, each in d.cell.vectors}
    equations = equations or functools.partial(_built_in, d.cell)
    new = equations(
        wx.chunk(gates), _Products(d, w, state[0]) if "weight_hh" in w else None, state, **vectors, **inputs
    )
    new = [each * x.new_ones(d.hidden_size) for each in new]
    new[0] = w["weight_hr"] @ new[0] if "weight_hr" in w else new[0]
    return (
        [k * old + (1 - k) * each for k, old, each in zip(keeps, state, new, strict=True)] if keeps else new
    )


def _sequence(step, length, state, resets, restart, reverse):
    """The states after each step, in time order, and the last one computed."""
    after = [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        boundary = t + 1 if reverse else t
        if boundary < length and resets[boundary]:
            state = restart
        after[t] = state = step(t, state)
    return after, state


def _stored(d, values):
    """What passes between layers has the layer's type, and so has its gradient."""
    if d.dtype in ("float32", "float64"):
        return values
    return [each.to(getattr(torch, d.dtype)).double() for each in values]


def tensors(value):
    """float64 tensors for an array, or for each of a tuple or mapping of them."""
    if isinstance(value, tuple | list):
        return [tensors(each) for each in value]
    if hasattr(value, "items"):
        return {name: tensors(each) for name, each in value.items()}
    return value if value is None or torch.is_tensor(value) else torch.tensor(np.array(value, np.float64))


def as_list(state):
    return None if state is None else list(state) if isinstance(state, tuple | list) else [state]


def run(
    d,
    weights,
    x,
    state=None,
    lengths=None,
    resets=None,
    reset_state=None,
    all_states=False,
    masks=None,
    equations=None,
    factors=None,
    mask=None,
    **inputs,
):
    """y and a list of states. `masks[layer]` scales that layer's output.

    `equations` are those of a user's cell, on tensors. `factors` gives the regularisers' masks, in training.
    """
    inputs = tensors(inputs)
    weights, x, state, restart = tensors([weights, x, as_list(state), as_list(reset_state)])
    (steps, rows, _), cells = x.shape, d.num_layers * d.directions
    zeros = [x.new_zeros(cells, rows, width) for width in d.state_sizes]
    y = x.new_zeros(steps, rows, d.output_size)
    final = [each.clone() for each in zeros]
    every = [x.new_zeros(steps, *each.shape) for each in zeros]
    for row in range(rows):
        times = [*range(steps if lengths is None else lengths[row])]
        times = times if mask is None else [t for t in times if mask[t][row]]
        xs = [x[t, row] for t in times]
        marks = [resets is not None and resets[t, row] for t in times]
        for layer in range(d.num_layers):
            outputs = []
            if factors and xs:
                xs = [
                    each * tensors(factors("input_dropout", layer, (1, rows, len(each)))[0, row])
                    for each in xs
                ]
            xs = _stored(d, xs) if layer or factors else xs
            for direction in range(d.directions):
                suffix, index = f"_l{layer}" + "_reverse" * direction, layer * d.directions + direction
                w = {name.removesuffix(suffix): v for name, v in weights.items() if name.endswith(suffix)}
                start, again = ([s[index, row] for s in given or zeros] for given in (state, restart))
                keeps = [d.zoneout_rates] * steps
                if factors:
                    if d.cell.recurrent:
                        outputs_, inputs_ = w["weight_hh"].shape
                        kept = factors("weight_dropout", index, (outputs_, 1, inputs_))[:, 0]
                        w["weight_hh"] = w["weight_hh"] * tensors(kept)
                    w["mask"] = tensors(
                        factors("recurrent_dropout", index, (1, rows, d.state_sizes[0]))[0, row]
                    )
                    drawn = [
                        factors(f"zoneout{k}", index, (steps, rows, n))[:, row]
                        for k, n in enumerate(d.state_sizes)
                    ]
                    keeps = list(zip(*tensors([each == 0 for each in drawn]), strict=True))

                def step(t, state, w=w, xs=xs, row=row, keeps=keeps, times=times):
                    given = {name: each[times[t], row] for name, each in inputs.items()}
                    return _step(d, equations, w, xs[t], state, given, keeps[t])

                reverse = layer % 2 == 0 if d.reverse == "alternate" else d.reverse or direction
                after, last = _sequence(step, len(xs), start, marks, again, reverse)
                outputs.append([each[0] for each in after])
                for k in range(len(final)):
                    final[k][index, row] = last[k]
                    if after:
                        every[k][times, index, row] = torch.stack([each[k] for each in after])
            xs = [
                sum(pair) if d.bidirectional == "sum" else torch.cat(pair)
                for pair in zip(*outputs, strict=True)
            ]
            xs = _stored(d, xs) if layer < d.num_layers - 1 else xs
            if masks and layer < d.num_layers - 1:
                xs = [each * tensors(masks[layer][t, row]) for t, each in enumerate(xs)]
        if xs:
            y[times, row] = torch.stack(xs)
    return y, every if all_states else final


def _array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().numpy()


def assert_close(found, expected, tolerance=None, least=0):
    """Within the accuracy bound, by norm, for the type of `found`. A norm counts as at least `least`."""
    if isinstance(found, tuple | list) or isinstance(expected, tuple | list):
        for pair in zip(as_list(found), as_list(expected), strict=True):
            assert_close(*pair, tolerance, least)
        return
    found, expected = (_array(each) if torch.is_tensor(each) else each for each in (found, expected))
    assert found.shape == expected.shape
    bound = tolerance or {"float32": 2e-6, "float64": 1e-13}[found.dtype.name]
    error, size = (
        np.linalg.norm(found.astype(np.float64) - expected.astype(np.float64)),
        np.linalg.norm(expected.astype(np.float64)),
    )
    assert error <= bound * max(size, least), f"off by {error:.2g} in {size:.2g}, shape {found.shape}"


def check(rnn, x, equations=None, tolerance=None, **arguments):
    """Run a layer and compare it with the loop."""
    found = rnn(x, **arguments)
    assert_close(found, run(rnn.descriptor, rnn.weights, x, equations=equations, **arguments), tolerance)
    return found


def check_gradients(
    rnn, x, recompute=False, masks=None, equations=None, factors=None, tolerance=None, least=0, **arguments
):
    """Compare `vjp` with autograd through the loop, for random gradients of every result."""
    y, state, backward = rnn.vjp(x, recompute=recompute, **arguments)
    generator = np.random.default_rng(5)
    dy, *dstate = (generator.standard_normal(each.shape).astype(y.dtype) for each in [y, *as_list(state)])
    given = {name: as_list(arguments.pop(name)) for name in ("state", "reset_state") if name in arguments}
    inputs = {name: arguments.pop(name) for name in rnn.descriptor.cell.inputs}
    leaves = tensors({"x": [x], **given, **{name: [array] for name, array in (inputs | rnn.weights).items()}})
    arguments |= {name: leaves[name][0] for name in inputs} | {"equations": equations, "factors": factors}
    flat = [leaf.requires_grad_() for group in leaves.values() for leaf in group]
    weights = {name: leaves[name][0] for name in rnn.weights}
    expected = run(
        rnn.descriptor, weights, *leaves["x"], masks=masks, **arguments, **{k: leaves[k] for k in given}
    )
    assert_close((y, state), expected, tolerance, least)
    loss = sum(
        (result * tensors(d)).sum()
        for result, d in zip([expected[0], *expected[1]], [dy, *dstate], strict=True)
    )
    (loss + 0 * sum(leaf.nan_to_num().sum() for leaf in flat)).backward()
    dx, dinitial, others = backward(dy, tuple(dstate), wanted=list(leaves))
    for name, found in {"x": dx, "state": dinitial, **others}.items():
        if name in leaves:
            assert_close(as_list(found), [leaf.grad for leaf in leaves[name]], tolerance, least)
    return dx, dinitial, others
