"""recurra.jax against the float64 loop, and under JAX's transformations."""

import functools

import equations
import flax.linen
import jax
import jax.numpy as jnp
import masks
import numpy as np
import oracle
import pytest
import samples

from recurra import RNNDescriptor, cells
from recurra.jax import initial_weights, recurrence

STEPS, ROWS = 5, 3


def assert_same(found, expected, tolerance=None):
    found, expected = (list(map(np.asarray, jax.tree.leaves(each))) for each in (found, expected))
    oracle.assert_close(found, expected, tolerance)


def loss(results):
    return sum((each * each).sum() for each in jax.tree.leaves(results)) / 2


def check(rnn, given, tables, extras=(), key=None):
    """Values, and the gradients of `given`: x, states and the cell's inputs."""
    d, given = rnn.descriptor, given | {"weights": dict(rnn.weights)}

    def function(given):
        results = recurrence(d, **given, **tables, key=key)
        return loss(results), results

    gradients, results = jax.jit(jax.grad(function, has_aux=True))(given)
    leaves = jax.tree.map(lambda each: oracle.tensors(each).requires_grad_(), given)
    expected = oracle.run(d, **leaves, **tables, **dict(extras))
    loss(expected).backward()
    assert_same(results, jax.tree.map(lambda each: each.detach(), expected))
    assert_same(recurrence(d, **given, **tables, key=key), results)
    assert_same(gradients, jax.tree.map(lambda each: each.grad, leaves))


def everything(rnn):
    given = samples.everything(rnn, STEPS, ROWS) | {"x": samples.inputs(rnn, STEPS, ROWS)}
    given |= {name: samples.normal(STEPS, ROWS) / 2 for name in rnn.descriptor.cell.inputs}
    return given, {name: np.asarray(given.pop(name)) for name in ("lengths", "resets")}


@pytest.mark.parametrize(
    "cell, fields, all_states",
    [("lstm", {"num_layers": 2, "bidirectional": True}, False), ("augru", {}, True)],
)
def test_values_and_gradients(cell, fields, all_states):
    rnn = samples.layer(getattr(cells, cell, cell), **fields)
    given, tables = everything(rnn)
    check(rnn, given, tables | {"all_states": all_states}, {"equations": getattr(equations, cell, None)})


def test_dropout_draws_the_documented_masks_from_a_key():
    rnn, key = samples.layer("gru", num_layers=2, dropout=0.3, recurrent_dropout=0.2), jax.random.key(7)
    d, x = rnn.descriptor, samples.inputs(rnn, STEPS, ROWS)
    seed = int(np.asarray(jax.random.bits(key, [2], np.uint32)).view(np.uint64)[0])

    def factors(kind, number, shape):
        if kind not in d.dropouts:
            return np.ones(shape)
        counter = [*d.dropouts].index(kind) * 2**16 + number
        return masks.documented_mask(d.dropouts[kind].p, seed, counter, shape)

    between = [factors("dropout", 0, (STEPS, ROWS, d.output_size))]
    check(rnn, {"x": x}, {}, {"masks": between, "factors": factors}, key)
    assert_same(recurrence(d, rnn.weights, x), rnn(x))
    keys = jnp.stack([key, jax.random.key(8)])
    first, second = jax.vmap(lambda key: recurrence(d, rnn.weights, x, key=key)[0])(keys)
    assert np.array_equal(first, recurrence(d, rnn.weights, x, key=key)[0]) and (first != second).any()


@pytest.mark.parametrize("batch_first", [False, True])
def test_vmap_over_inputs_is_one_call(batch_first):
    rnn = samples.layer("lstm")
    d, xs = rnn.descriptor, samples.normal(2, ROWS, ROWS, rnn.descriptor.input_size)
    state, lengths = samples.everything(rnn, ROWS, ROWS)["state"], np.array([[3, 0, 2], [1, 3, 3]])

    def one(weights, x, lengths):
        return recurrence(d, weights, x, state, lengths, batch_first=batch_first, all_states=batch_first)

    def looped(*arguments):
        results = [one(arguments[0], *each) for each in zip(*arguments[1:], strict=True)]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *results)

    mapped, arguments = jax.vmap(one, (None, 0, 0)), (dict(rnn.weights), xs, lengths)
    assert_same(mapped(*arguments), looped(*arguments))
    ours, theirs = (jax.grad(lambda *each, f=f: loss(f(*each)), (0, 1)) for f in (mapped, looped))
    assert_same(ours(*arguments), theirs(*arguments))
    assert "scan" not in str(jax.make_jaxpr(ours)(*arguments))


def test_vmap_over_single_sequences_weights_and_gradients():
    rnn = samples.layer("lstm")
    d, weights, x = rnn.descriptor, dict(rnn.weights), samples.inputs(rnn, STEPS, ROWS)
    mask = samples.normal(STEPS, ROWS) > 0
    rows = jax.vmap(lambda x, mask: recurrence(d, weights, x, mask=mask), 1, 1)
    assert_same(rows(x, mask), rnn(x, mask=mask))

    both = jax.tree.map(lambda each: np.stack([each, each / 2]), weights)
    halved = rnn.with_weights({name: each[1] for name, each in both.items()})
    assert_same(jax.vmap(lambda weights: recurrence(d, weights, x)[0])(both)[1], halved(x)[0])

    gradient = jax.grad(lambda weights, x: loss(recurrence(d, weights, x)[0]))
    per_row = jax.vmap(gradient, (None, 1))(weights, x)
    assert_same(jax.tree.map(lambda each: each[2], per_row), gradient(weights, x[:, 2]))


def test_it_is_pure_inside_scan_and_checkpoint():
    rnn = samples.layer("lstm")
    d, weights, x = rnn.descriptor, dict(rnn.weights), samples.inputs(rnn, 6, ROWS)
    state = samples.everything(rnn, 6, ROWS)["state"]

    def in_chunks(weights):
        step = jax.checkpoint(lambda state, chunk: recurrence(d, weights, chunk, state)[::-1])
        return loss(jax.lax.scan(step, state, x.reshape(2, 3, ROWS, -1)))

    _, backward = jax.vjp(lambda weights: loss(recurrence(d, weights, x, state)), weights)
    assert_same(jax.grad(in_chunks)(weights), backward(1.0))
    assert_same(backward(1.0), backward(1.0), 1e-30)


def test_equals_flax():
    d, x = RNNDescriptor("gru", 5, 19, bias="input"), samples.normal(ROWS, STEPS, 5)
    weights = initial_weights(d, jax.random.key(0))
    matrices = {side: jnp.split(weights[f"weight_{side}h_l0"].T, 3, 1) for side in "ih"}
    cell = {side + g: {"kernel": matrices[side][k]} for side in "ih" for k, g in enumerate("rzn")}
    for gate, bias in zip(
        ("ir", "iz", "in", "hn"), [*jnp.split(weights["bias_ih_l0"], 3), np.zeros(19)], strict=True
    ):
        cell[gate]["bias"] = bias
    expected = flax.linen.RNN(flax.linen.GRUCell(19)).apply({"params": {"cell": cell}}, x)
    assert_same(recurrence(d, weights, x, batch_first=True)[0], expected)


@pytest.mark.parametrize("shape", [(0, 2, 5), (3, 0, 5)])
def test_empty_calls(shape):
    d = RNNDescriptor("lstm", 5, 19)
    weights = initial_weights(d, jax.random.key(0))
    gradients = jax.grad(lambda weights: loss(recurrence(d, weights, jnp.ones(shape))))(weights)
    assert not any(each.any() for each in gradients.values())


def test_what_is_wrong_is_named():
    rnn = samples.layer("lstm")
    d, x = rnn.descriptor, samples.inputs(rnn, STEPS, ROWS)
    call = functools.partial(recurrence, d, rnn.weights)
    for wrong, message in [
        (lambda: call(x[..., 1:]), "x has shape"),
        (lambda: call(x, x), "state has 1 entries"),
        (lambda: call(x, lengths=[1, 2]), "lengths has shape"),
        (lambda: call(x, lengths=[1.5, 2, 3]), "lengths has type float32"),
        (lambda: call(x, lengths=[1, 2, STEPS + 1])[0].block_until_ready(), "a length is out of range"),
        (lambda: call(x, attention=x), "further keywords are attention"),
        (lambda: recurrence(d, {**rnn.weights, "extra": x}, x), "weights has extra"),
        (lambda: recurrence(d, {**rnn.weights, "bias_ih_l0": x}, x), "bias_ih_l0 has shape"),
        (lambda: recurrence(d.replace(dtype="float64"), rnn.weights, x), "jax_enable_x64"),
        (lambda: jax.jvp(call, [x], [x]), "forward-mode"),
        (lambda: jax.grad(lambda x: loss(jax.grad(lambda x: loss(call(x)))(x)))(x), "JVP"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            wrong()
