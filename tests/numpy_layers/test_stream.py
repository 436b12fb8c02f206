import numpy as np
import oracle
import pytest
import samples


@pytest.mark.parametrize(
    "cell, fields", [("lstm", {"proj_size": 7}), ("vanilla_gru", {}), ("gru", {"hidden_size": 200})]
)
def test_steps_and_chunks_equal_one_call(cell, fields):
    rnn = samples.layer(cell, num_layers=2, **fields)
    x, stream = samples.inputs(rnn, 12), rnn.stream(3)
    stream.state = samples.state(rnn)
    outputs = [
        stream(x[0])[None],
        stream(x[1:8]),
        stream(x[8:8]),
        *(stream(step.tolist())[None] for step in x[8:]),
    ]
    oracle.assert_close((np.concatenate(outputs), stream.state), rnn(x, samples.state(rnn)))


def test_ten_thousand_steps_equal_one_call():
    rnn = samples.layer("lstm", 16, 128)
    x, stream = samples.inputs(rnn, 10_000, 1), rnn.stream()
    oracle.assert_close(np.array([stream(step) for step in x]), rnn(x)[0])


@pytest.mark.parametrize("rows", [1, [1], [-2], np.array([False, True, False])])
def test_reset_restarts_only_those_rows(rows):
    rnn = samples.layer()
    x, stream, resets = samples.inputs(rnn), rnn.stream(3), np.zeros((6, 3), bool)
    resets[3, 1] = True
    stream(x[:3])
    stream.reset([])
    stream.reset(rows)
    oracle.assert_close(stream(x[3:]), rnn(x, resets=resets)[0][3:])
    stream.reset()
    assert not np.any(stream.state)


def test_rows_can_be_set():
    stream = samples.layer("gru").stream(3)
    stream.reset([2, 0], np.arange(38).reshape(1, 2, 19))
    np.testing.assert_array_equal(stream.state[0, :, 0], [19, 0, 0])


def test_outputs_and_states_are_never_overwritten_unless_out_is_given():
    rnn = samples.layer("gru")
    x, stream, out = samples.inputs(rnn), rnn.stream(3), np.empty((3, 38), np.float32)[:, ::2]
    first, state = stream(x[0]), stream.state
    assert stream(x[1], out=out) is out
    chunk = stream(x[2:], out=np.empty((4, 3, 19), np.float32))
    oracle.assert_close(np.array([first, out, *chunk]), rnn(x)[0])
    np.testing.assert_array_equal(state[0], first)
    with pytest.raises(ValueError, match="read-only"):
        stream.state[:] = 0


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda s: s(np.zeros((2, 5))), r"x has shape \(2, 5\); expected \(3, 5\) or \(steps, 3, 5\)"),
        (lambda s: s(np.zeros((3, 5)), out=np.zeros((3, 19))), "out has type float64"),
        (lambda s: s(np.zeros((2, 3, 5)), out=np.zeros((3, 19), np.float32)), "out has shape"),
        (lambda s: s(np.zeros((3, 5)), out=np.broadcast_to(np.float32(0), (3, 19))), "out is read-only"),
        (lambda s: s.reset([0, 3]), r"rows is \[0, 3\]"),
        (lambda s: s.reset([0.5]), r"rows is \[0.5\]"),
        (lambda s: setattr(s, "state", (np.zeros((1, 3, 19)), np.zeros(3))), r"state\[1\] has shape"),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(action, message):
    rnn = samples.layer()
    stream = rnn.stream(3)
    stream.state = samples.state(rnn)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        action(stream)
    np.testing.assert_equal(stream.state, samples.state(rnn))


@pytest.mark.parametrize("field", ["bidirectional", "reverse"])
def test_a_stream_cannot_run_backwards(field):
    with pytest.raises(ValueError, match=f"{field} is True"):
        samples.layer(**{field: True}).stream()


def test_a_stream_follows_the_thread_count(threads):
    rnn = samples.layer("gru", 5, 200)
    x, stream, outputs = samples.inputs(rnn, 6, 1), rnn.stream(), []
    for count, step in enumerate(x, 1):
        threads(count)
        outputs.append(stream(step))
    oracle.assert_close(np.array(outputs), rnn(x)[0])
