"""The recurrent operator in a recording that it shares."""

import numpy as np
import oracle
import pytest
import samples

import recurra
from recurra.descriptors.conv import ConvDescriptor
from recurra.operators.arrays import layout_of
from recurra.operators.conv.forward import convolve
from recurra.operators.rnn.recurrence import BAD_LENGTHS, Options, Recurrence
from recurra.operators.rnn.weights import PackedWeights
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording


def steps_first(buffer):
    """The same memory as [steps, batch, channels]."""
    (batch, channels, steps), strides, dtype = buffer.layout
    return Buffer(buffer.address, Layout((steps, batch, channels), (strides[2], *strides[:2]), dtype))


@pytest.mark.parametrize("between", [Layout.dense, Layout.channels_last])
def test_a_convolution_an_lstm_and_a_convolution_are_one_call(guard_pages, between):
    rnn, x = samples.layer("lstm", 8, 19, bidirectional=True), samples.normal(3, 5, 12)
    first, second = samples.normal(8, 5, 3) / 4, samples.normal(4, 38, 3) / 4
    recording, packed, y = Recording(2), PackedWeights(rnn.descriptor, rnn.weights), np.empty((3, 4, 12), "f")
    source, result = recording.input("x", layout_of(x)), recording.output("y", layout_of(y))
    given = {"lengths": recording.input("lengths", Layout.dense([3], "int32")), "packed": packed.buffer}
    features, states = (recording.temporary(between((3, width, 12), "float32")) for width in (8, 38))

    def emit_convolution(weight, x, y):
        d = ConvDescriptor.of(weight.shape, "float32", padding=1)
        convolve(recording, d, x, y, Buffer(recording.constant(weight), layout_of(weight)))

    emit_convolution(first, source, features)
    given["x"] = steps_first(features)
    operator = Recurrence(rnn.descriptor, {name: each.layout for name, each in given.items()})
    operator.forward(recording, given | {"y": steps_first(states)})
    emit_convolution(second, states, result)
    call = PreparedCall(recording)

    for lengths in np.array([[12, 0, 7], [3, 12, 12]], np.int32):
        assert call.run(address(x), address(y), address(lengths)) == 0
        middle = rnn(recurra.Conv1d(first, padding=1)(x).transpose(2, 0, 1), lengths=lengths)[0]
        oracle.assert_close(y, recurra.Conv1d(second, padding=1)(middle.transpose(1, 2, 0)))
    for lengths in np.array([[12, 13, 7], [3, -1, 12]], np.int32):
        assert call.run(address(x), address(y), address(lengths)) == BAD_LENGTHS


@pytest.mark.parametrize(
    "changes, options, message",
    [
        ({"weight_hh_l0": Layout((57, 19), (1, 57), "float32")}, {}, "weight_hh_l0 has strides"),
        ({"bias_ih_l0": Layout.dense([57], "float64")}, {}, "bias_ih_l0 has type float64"),
        ({"bias_ih_l0": None}, {}, "lack bias_ih_l0"),
        ({"packed": Layout.dense([8], "uint8")}, {}, "packed has shape"),
        ({"packed": Layout.dense([8], "uint8")}, {"tape": "keep"}, "the weights are packed"),
        ({"lengths": Layout.dense([3], "float32")}, {}, "lengths has type float32"),
        ({"stat0": Layout.dense([1, 3, 19], "float32")}, {}, "stat0 is given"),
        ({}, {"masks": frozenset(["input_dropout"])}, "lack draws"),
    ],
)
def test_layouts_that_no_kernel_could_take_are_named(changes, options, message):
    rnn = samples.layer("gru")
    layouts = {name: layout_of(each) for name, each in {"x": samples.inputs(rnn), **rnn.weights}.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        Recurrence(rnn.descriptor, {k: v for k, v in (layouts | changes).items() if v}, Options(**options))
