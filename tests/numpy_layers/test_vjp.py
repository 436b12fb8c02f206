import numpy as np
import oracle
import pytest
import samples

from recurra.jit import compiler


@pytest.mark.parametrize(
    "steps, rows, lengths", [(3, 3, [0, 3, 2]), (3, 2, [0, 0]), (0, 2, None), (3, 0, None)]
)
def test_an_empty_row_passes_its_gradient_on(steps, rows, lengths):
    rnn = samples.layer(bidirectional=True)
    oracle.check_gradients(
        rnn, samples.inputs(rnn, steps, rows), state=samples.state(rnn, rows), lengths=lengths
    )


def test_nan_in_padding_reaches_no_gradient():
    rnn = samples.layer(num_layers=2, bidirectional=True)
    x, dy, lengths = samples.inputs(rnn), samples.normal(6, 3, 38), [6, 2, 4]
    clean = rnn.vjp(x, lengths=lengths)[2](dy)
    x[2:, 1] = dy[4:, 2] = np.nan
    np.testing.assert_equal(rnn.vjp(x, lengths=lengths)[2](dy), clean)


def test_other_layouts():
    rnn = samples.layer("gru")
    x, dy = samples.inputs(rnn), samples.normal(6, 3, 19)
    dx, dh, _ = rnn.vjp(x)[2](dy)
    oracle.assert_close(
        rnn.vjp(x.swapaxes(0, 1), batch_first=True)[2](dy.swapaxes(0, 1))[0], dx.swapaxes(0, 1)
    )
    oracle.assert_close(rnn.vjp(x[:, 0])[2](dy[:, 0])[:2], (dx[:, 0], dh[:, 0]))


def test_backward_can_be_repeated_after_the_callers_arrays_have_changed():
    rnn = samples.layer()
    x, state, dy = samples.inputs(rnn), samples.state(rnn), samples.normal(6, 3, 19)
    y, _, backward = rnn.vjp(x, state, recompute=True)
    first = backward(dy)
    x[:] = y[:] = state[0][:] = 0
    rnn.vjp(x)
    np.testing.assert_equal(backward(dy), first)


@pytest.mark.parametrize("wanted", ["x", "state", "weight_hh_l1", "bias_ih_l0_reverse"])
def test_only_what_is_wanted_is_computed(wanted):
    rnn = samples.layer(num_layers=2, bidirectional=True)
    y, _, backward = rnn.vjp(samples.inputs(rnn))

    def by_name(dx, dstate, dweights):
        return {
            name: value for name, value in {"x": dx, "state": dstate, **dweights}.items() if value is not None
        }

    np.testing.assert_equal(by_name(*backward(y, wanted=[wanted])), {wanted: by_name(*backward(y))[wanted]})


def test_recomputing_keeps_a_fraction():
    rnn = samples.layer(hidden_size=64, num_layers=2)
    x = samples.inputs(rnn, 5000, 4)
    kept, recomputed = (rnn.vjp(x, recompute=recompute)[2]._tape.nbytes for recompute in (False, True))
    assert recomputed < kept / 8


def test_a_loss_on_the_last_of_many_steps_gives_no_denormal_gradients():
    rnn = samples.layer("gru")
    _, h, backward = rnn.vjp(samples.inputs(rnn, 1000))
    dx = backward(None, h)[0]
    assert dx[-1].all() and not dx[0].any() and abs(dx[dx != 0]).min() >= np.finfo(np.float32).tiny


def test_prepare_compiles_all_that_training_needs():
    rnn = samples.layer("gru", 7, 23, num_layers=2, dropout=0.5).prepare(training=True)
    kernels = len(compiler._loaded)
    for steps, rows in [(1, 1), (3, 2), (900, 9)]:
        for recompute in (False, True):
            y, _, backward = rnn.vjp(samples.inputs(rnn, steps, rows), recompute=recompute)
            backward(y)
    assert len(compiler._loaded) == kernels


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"dy": np.zeros((6, 3, 5))}, r"dy has shape \(6, 3, 5\); expected \(6, 3, 19\)"),
        ({"dy": None, "dstate": np.zeros((1, 2, 19))}, "dstate has shape"),
        ({"dy": None, "wanted": ["bias"]}, "wanted is 'bias'"),
    ],
)
def test_wrong_gradients_are_named(arguments, message):
    rnn = samples.layer("gru")
    with pytest.raises(ValueError, match=message):
        rnn.vjp(samples.inputs(rnn))[2](**arguments)
