"""The equations as a plain loop over one row and one step at a time, in PyTorch float64."""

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


def _step(cell, w, x, state):
    def act(gate, value):
        name, *parameters = cell.activations[gate]
        if cell.clipping and gate != "c":
            value = value.clamp(-cell.clipping, cell.clipping)
        return ACTIVATIONS[name](value, *parameters)

    def recurrent(operand):
        return (w["weight_hh"] @ operand + w.get("bias_hh", 0)).chunk(cell.gates_count)

    h = state[0]
    wx = w["weight_ih"] @ x if "weight_ih" in w else x.repeat(cell.gates_count)
    wx, rh = (wx + w.get("bias_ih", 0)).chunk(cell.gates_count), recurrent(h)
    if cell.kind == "vanilla_rnn":
        return [act("h", wx[0] + rh[0])]
    if cell.kind != "vanilla_lstm":
        r, z = act("r", wx[0] + rh[0]), act("z", wx[1] + rh[1])
        n = act("n", wx[2] + (recurrent(r * h)[2] if cell.kind == "vanilla_gru" else r * rh[2]))
        return [z * h + (1 - z) * n]
    c, peep = state[1], w["peephole"].chunk(3) if cell.peepholes else (0, 0, 0)
    i = act("i", wx[0] + rh[0] + peep[0] * c)
    f = 1 - i if cell.coupled else act("f", wx[1] + rh[1] + peep[1] * c)
    c = f * c + i * act("g", wx[2] + rh[2])
    c = c.clamp(*cell.cell_clip) if cell.cell_clip else c
    h = act("o", wx[3] + rh[3] + peep[2] * c) * act("c", c)
    return [w["weight_hr"] @ h if "weight_hr" in w else h, c]


def _sequence(cell, w, xs, state, resets, restart, reverse):
    """The states after each step, in time order, and the last one computed."""
    after = [None] * len(xs)
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        boundary = t + 1 if reverse else t
        if boundary < len(xs) and resets[boundary]:
            state = restart
        after[t] = state = _step(cell, w, xs[t], state)
    return after, state


def tensors(value):
    """float64 tensors for an array, or for each of a tuple or mapping of them."""
    if isinstance(value, tuple | list):
        return [tensors(each) for each in value]
    if hasattr(value, "items"):
        return {name: tensors(each) for name, each in value.items()}
    return value if value is None or torch.is_tensor(value) else torch.tensor(np.array(value, np.float64))


def as_list(state):
    return None if state is None else list(state) if isinstance(state, tuple | list) else [state]


def run(d, weights, x, state=None, lengths=None, resets=None, reset_state=None, all_states=False, masks=None):
    """y and a list of states. `masks[layer]` scales that layer's output."""
    weights, x, state, restart = tensors([weights, x, as_list(state), as_list(reset_state)])
    (steps, rows, _), cells = x.shape, d.num_layers * d.directions
    zeros = [x.new_zeros(cells, rows, width) for width in d.state_sizes]
    y = x.new_zeros(steps, rows, d.output_size)
    final = [each.clone() for each in zeros]
    every = [x.new_zeros(steps, *each.shape) for each in zeros]
    for row in range(rows):
        xs = list(x[: steps if lengths is None else lengths[row], row])
        marks = [False] * steps if resets is None else resets[:, row]
        for layer in range(d.num_layers):
            outputs = []
            for direction in range(d.directions):
                suffix, index = f"_l{layer}" + "_reverse" * direction, layer * d.directions + direction
                w = {name.removesuffix(suffix): v for name, v in weights.items() if name.endswith(suffix)}
                start, again = ([s[index, row] for s in given or zeros] for given in (state, restart))
                after, last = _sequence(d.cell, w, xs, start, marks, again, d.reverse or direction)
                outputs.append([each[0] for each in after])
                for k in range(len(final)):
                    final[k][index, row] = last[k]
                    if after:
                        every[k][: len(after), index, row] = torch.stack([each[k] for each in after])
            xs = [
                sum(pair) if d.bidirectional == "sum" else torch.cat(pair)
                for pair in zip(*outputs, strict=True)
            ]
            if masks and layer < d.num_layers - 1:
                xs = [each * tensors(masks[layer][t, row]) for t, each in enumerate(xs)]
        if xs:
            y[: len(xs), row] = torch.stack(xs)
    return y, every if all_states else final


def assert_close(found, expected, tolerance=None):
    """Within the accuracy bound, by norm, for the type of `found`."""
    if isinstance(found, tuple | list) or isinstance(expected, tuple | list):
        for pair in zip(as_list(found), as_list(expected), strict=True):
            assert_close(*pair, tolerance)
        return
    found, expected = (each.detach().numpy() if torch.is_tensor(each) else each for each in (found, expected))
    assert found.shape == expected.shape
    bound = tolerance or {"float32": 2e-6, "float64": 1e-13}[found.dtype.name]
    error, size = np.linalg.norm(found - expected.astype(np.float64)), np.linalg.norm(expected)
    assert error <= bound * size, f"off by {error:.2g} in {size:.2g}, shape {found.shape}"


def check(rnn, x, **arguments):
    """Run a layer and compare it with the loop."""
    found = rnn(x, **arguments)
    assert_close(found, run(rnn.descriptor, rnn.weights, x, **arguments))
    return found


def check_gradients(rnn, x, recompute=False, masks=None, **arguments):
    """Compare `vjp` with autograd through the loop, for random gradients of every result."""
    y, state, backward = rnn.vjp(x, recompute=recompute, **arguments)
    generator = np.random.default_rng(5)
    dy, *dstate = (generator.standard_normal(each.shape).astype(y.dtype) for each in [y, *as_list(state)])
    given = {name: as_list(arguments.pop(name)) for name in ("state", "reset_state") if name in arguments}
    leaves = tensors({"x": [x], **given, **{name: [array] for name, array in rnn.weights.items()}})
    flat = [leaf.requires_grad_() for group in leaves.values() for leaf in group]
    weights = {name: leaves[name][0] for name in rnn.weights}
    expected = run(
        rnn.descriptor, weights, *leaves["x"], masks=masks, **arguments, **{k: leaves[k] for k in given}
    )
    assert_close((y, state), expected)
    loss = sum(
        (result * tensors(d)).sum()
        for result, d in zip([expected[0], *expected[1]], [dy, *dstate], strict=True)
    )
    (loss + 0 * sum(leaf.nan_to_num().sum() for leaf in flat)).backward()
    dx, dinitial, others = backward(dy, tuple(dstate), wanted=list(leaves))
    for name, found in {"x": dx, "state": dinitial, **others}.items():
        if name in leaves:
            assert_close(as_list(found), [leaf.grad for leaf in leaves[name]])
    return dx, dinitial, others
