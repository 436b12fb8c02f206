"""Accelerated Keras models against themselves before the conversion, on the back end that Keras has."""

import contextlib
import logging
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

from recurra import RNN
from recurra.keras import accelerate, restore

BACKEND = keras.backend.backend()
ROWS, STEPS, WIDTH, UNITS = 4, 5, 3, 6
# In front, behind, in the middle, and a whole row.
MASK = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X = normal(ROWS, STEPS, WIDTH)


def numbers(tensors):
    return [ops.convert_to_numpy(ops.cast(each, "float32")) for each in keras.tree.flatten(tensors)]


def assert_close(found, expected, tolerance=5e-6):
    for ours, theirs in zip(numbers(found), numbers(expected), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.fixture
def runs_on(caplog):
    """Inside, either our kernels run or Keras's loop does for the given reason."""

    @contextlib.contextmanager
    def check(reason=""):
        caplog.clear()
        with caplog.at_level(logging.INFO, "recurra"):
            yield
        assert ("thread(s)" in caplog.text) != bool(reason) and reason in caplog.text, caplog.text
        left = [each for each in caplog.messages if "leaving" in each and "device meta" not in each]
        assert bool(left) == bool(reason), left

    return check


def results_and_gradients(layer, inputs, **keywords):
    """Of the inputs, which are x and the states, and of the weights. No variable changes."""
    others = [ops.array(each.numpy()) for each in layer.non_trainable_variables]

    def function(values):
        keras.utils.set_random_seed(0)  # PyTorch's dropout has no other
        x, *states = values[: len(inputs)]
        results, _ = layer.stateless_call(
            values[len(inputs) :], others, x, initial_state=states or None, **keywords
        )
        results = keras.tree.flatten(results)
        terms = [ops.cast(each, "float32") * ops.array(normal(*each.shape, seed=3)) for each in results]
        return sum(map(ops.sum, terms)), results

    values = [ops.array(each) for each in [*inputs, *layer.get_weights()]]
    if BACKEND == "jax":
        import jax

        return jax.jit(jax.grad(function, has_aux=True))(values)[::-1]
    if BACKEND == "torch":
        import torch

        loss, results = function([each.requires_grad_() for each in values])
        return results, torch.autograd.grad(loss, values)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(values)
        loss, results = function(values)
    return results, [*map(tf.convert_to_tensor, tape.gradient(loss, values))]


def built(layer, x=X):
    layer.build(x.shape)
    layer.set_weights([normal(*each.shape, seed=k) / 3 for k, each in enumerate(layer.get_weights())])
    return layer


def recurrent(kind, **options):
    return getattr(layers, kind)(UNITS, **{"return_sequences": True, "return_state": True} | options)


def both_ways(kind, merge_mode="concat", **options):
    return layers.Bidirectional(recurrent(kind, **options), merge_mode)


LAST = {"return_sequences": False}
CASES = {  # a layer, how many states to give it, and whether it has a mask
    "plain": (lambda: recurrent("LSTM", **LAST), 0, False),
    "outputs repeat": (lambda: recurrent("GRU", go_backwards=True), 1, True),
    "zero outputs": (lambda: recurrent("LSTM", zero_output_for_mask=True, go_backwards=True), 2, True),
    "last output": (lambda: recurrent("LSTM", **LAST), 2, True),
    "last output zero": (lambda: recurrent("GRU", **LAST, zero_output_for_mask=True), 0, True),
    "older": (lambda: recurrent("GRU", reset_after=False, recurrent_activation="hard_sigmoid"), 0, False),
    "cell": (lambda: layers.RNN(layers.SimpleRNNCell(UNITS, "relu", use_bias=False)), 0, False),
    "concat": (lambda: both_ways("LSTM"), 4, True),
    "sum": (lambda: both_ways("GRU", "sum", return_state=False), 0, False),
    "ave": (lambda: both_ways("GRU", "ave", **LAST), 2, True),
    "mul, swapped": (
        lambda: layers.Bidirectional(
            recurrent("GRU", go_backwards=True), "mul", backward_layer=recurrent("GRU")
        ),
        0,
        False,
    ),
    "no merge": (lambda: both_ways("LSTM", None), 0, False),
    "dropout": (lambda: both_ways("GRU", dropout=0.4), 0, True),
    "a mask for each gate": (lambda: recurrent("LSTM", dropout=0.3, recurrent_dropout=0.4), 2, True),
    "recurrent dropout": (lambda: recurrent("GRU", recurrent_dropout=0.4, reset_after=False), 0, False),
    "one mask": (lambda: recurrent("SimpleRNN", dropout=0.3, recurrent_dropout=0.4), 0, False),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_kerass(runs_on, name):
    make, states, has_mask = CASES[name]
    layer, inputs = built(make()), [X, *(normal(ROWS, UNITS, seed=k) for k in range(states))]
    keywords = {"mask": ops.array(MASK) if has_mask else None, "training": True}
    expected = results_and_gradients(layer, inputs, **keywords)
    with runs_on():
        assert_close(results_and_gradients(accelerate(layer), inputs, **keywords), expected)


def test_mixed_precision(runs_on):
    layer, exact = (built(recurrent("LSTM", dtype=each)) for each in ("mixed_bfloat16", "float32"))
    with runs_on():
        found = results_and_gradients(accelerate(layer), [X])
        assert_close(found, results_and_gradients(exact, [X]), 2e-2)
    assert {keras.backend.standardize_dtype(each.dtype) for each in found[0]} == {"bfloat16"}


def fitted(make, convert, x, y):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(keras.optimizers.SGD(0.5), "mse")
    before, variables = model.predict_on_batch(x[:ROWS]), [*map(id, model.variables)]
    history = convert(model).fit(x, y, batch_size=ROWS, epochs=2, shuffle=False, verbose=0).history
    assert variables == [*map(id, model.variables)]
    after = model.predict(x, batch_size=ROWS, verbose=0), model.evaluate(x, y, batch_size=ROWS, verbose=0)
    return model, [before, np.array(history["loss"]), after[0], np.array(after[1]), *model.get_weights()]


def classifier():
    tokens = keras.Input([None], dtype="int32")
    inner = keras.Sequential(
        [layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True)), layers.GRU(UNITS)]
    )
    return keras.Model(tokens, layers.Dense(1)(inner(layers.Embedding(9, WIDTH, mask_zero=True)(tokens))))


def test_a_nested_model_trains_saves_and_is_restored(runs_on, tmp_path):
    x, y = keras.utils.pad_sequences([range(1, 2 + row % STEPS) for row in range(7)]), normal(7, 1)
    _, expected = fitted(classifier, lambda model: model, x, y)
    with runs_on():
        model, found = fitted(classifier, accelerate, x, y)
    assert_close(found, expected, 2e-5)
    with runs_on():  # it was traced before the conversion
        model.predict_on_batch(x[:ROWS])
    model.save(path := tmp_path / "model.keras")
    with zipfile.ZipFile(path) as saved:
        assert not any(b"recurra" in saved.read(name) for name in saved.namelist())
    assert_close(keras.saving.load_model(path)(x), found[2])
    with pytest.raises(AssertionError), runs_on():
        restore(model).predict_on_batch(x[:ROWS])


def test_stateful_layers_carry_on_between_batches(runs_on):
    def make():
        stack = (
            layers.LSTM(UNITS, stateful=True, return_sequences=True),
            layers.Bidirectional(layers.GRU(UNITS, stateful=True)),
        )
        return keras.Sequential([keras.Input(batch_shape=X.shape), *stack])

    x, y = normal(2 * ROWS, STEPS, WIDTH), normal(2 * ROWS, 2 * UNITS)
    _, expected = fitted(make, lambda model: model, x, y)
    with runs_on():
        assert_close(fitted(make, accelerate, x, y)[1], expected, 2e-5)


def test_what_has_no_kernel_is_left_to_keras(runs_on):
    layer = built(both_ways("GRU", activation="swish"))
    expected = layer(X)
    with runs_on("activation is"):
        assert_close(accelerate(layer)(X), expected)

    class Doubled(layers.LSTM):
        def inner_loop(self, *arguments, **keywords):
            return keras.tree.map_structure(lambda each: 2 * each, super().inner_loop(*arguments, **keywords))

    with runs_on("something of its own"), pytest.warns(UserWarning, match="converted nothing"):
        accelerate(Doubled(UNITS))(X)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="these are TensorFlow's modes")
def test_tensorflows_other_modes(runs_on, tmp_path):
    import tensorflow as tf

    model, x = keras.Sequential([keras.Input(X.shape[1:]), layers.SimpleRNN(UNITS)]), tf.constant(X)

    def derivatives(function):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = function(x)
            first = inner.gradient(y, x)
        return first, outer.gradient(first, x)

    expected, expected_derivatives = model(x), derivatives(model)
    accelerate(model)
    with runs_on("XLA"):
        assert_close(tf.function(model, jit_compile=True)(x), expected)
    with runs_on("exported"):
        model.export(tmp_path, verbose=False)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    with runs_on("second derivatives"):
        assert_close(derivatives(model), expected_derivatives)
    traced = tf.function(lambda x: model(x))
    with runs_on(), tf.GradientTape() as tape:
        tape.watch(x)
        assert_close(tape.gradient(traced(x), x), expected_derivatives[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="no second derivatives"):
        derivatives(traced)


@pytest.mark.skipif(BACKEND != "torch", reason="these are PyTorch's modes")
def test_pytorchs_other_modes(runs_on):
    import torch

    layer, x = built(recurrent("GRU", return_state=False)), ops.array(X)
    expected = layer(x)
    with runs_on():
        assert_close(torch.compile(accelerate(layer).call, backend="eager")(x), expected)
    with runs_on("exported"):
        assert "recurra." not in torch.export.export(layer, (x,)).graph_module.code


@pytest.mark.skipif(BACKEND != "torch", reason="one back end is enough")
@pytest.mark.parametrize("count", [2, 3])
def test_from_keras_reads_the_layers_themselves(count):
    options = {"go_backwards": True, "recurrent_activation": "hard_sigmoid", "activation": "softsign"}
    x = expected = normal(ROWS, STEPS, UNITS)
    for layer in (stack := [built(recurrent("GRU", return_state=False, **options), x) for _ in range(count)]):
        expected = layer(expected)
    activations = {"activation": layer.activation, "recurrent_activation": layer.recurrent_activation}
    arrays = [each.get_weights() for each in stack]
    for rnn in (RNN.from_keras(stack), RNN.from_keras(arrays, go_backwards=True, **activations)):
        assert_close(rnn(x, batch_first=True)[0][:, :: (-1) ** count].copy(), expected)
    summed = built(both_ways("LSTM", "sum", return_state=False))
    assert_close(RNN.from_keras(summed)(X, batch_first=True)[0].copy(), summed(X))
    with pytest.raises(TypeError, match="activation was given"):
        RNN.from_keras(summed, activation="relu")
