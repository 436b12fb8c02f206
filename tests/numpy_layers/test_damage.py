"""Whatever is done to what users store, reading it gives an error or a layer that runs."""

import json

import numpy as np
import pytest
import safetensors.numpy
import samples
from hypothesis import given, settings
from hypothesis import strategies as st

import recurra
from recurra import Conv2d, DropoutDescriptor, WinogradDescriptor, cells

JUNK = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        2**20,
        10**30,
        0.5,
        1e400,
        "",
        "sum",
        "dropout",
        "float16",
        [],
        [0],
        {},
        {"p": 1},
    ]
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / "layer"
    samples.layer(cells.layer_norm_gru, 3, 4, num_layers=2, dropout=0.5, zoneout=0.1).quantize().save(path)
    return path


def loads_or_is_refused(path):
    try:
        rnn = recurra.load(path)
    except (ValueError, TypeError):
        return
    assert rnn.weights.keys() == rnn.descriptor.weight_shapes.keys()
    assert rnn._stack.packed_places[None] >= 0  # every step can be staged; compiling each would take too long


def damaged(data, content):
    changed = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(0, 255))
    return bytes(changed[: data.draw(st.sampled_from([None, None, 7, len(content) // 2, -1]))])


@settings(max_examples=150)
@given(st.data())
def test_a_files_bytes(saved, data):
    (path := saved.with_name("bytes")).write_bytes(damaged(data, saved.read_bytes()))
    loads_or_is_refused(path)


@settings(max_examples=150)
@given(st.data())
def test_a_files_fields(saved, data):
    with safetensors.safe_open(saved, "numpy") as file:
        header = json.loads(file.metadata()["recurra"])
    holder, key = header, "descriptor"
    while isinstance(holder[key], list | dict) and holder[key] and data.draw(st.integers(0, 9)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(JUNK)
    path = saved.with_name("fields")
    safetensors.numpy.save_file(safetensors.numpy.load_file(saved), path, {"recurra": json.dumps(header)})
    loads_or_is_refused(path)


@settings(max_examples=200)
@given(st.data())
def test_a_dropout_state(data):
    descriptor, state = DropoutDescriptor(0.5, seed=1), DropoutDescriptor(0.5, seed=2).state.tobytes()
    before = descriptor.state
    try:
        descriptor.set(0.5, damaged(data, state))
    except ValueError:
        np.testing.assert_array_equal(descriptor.state, before)
    assert set(recurra.dropout(np.ones(64), descriptor)[0]) <= {0, 2}


@settings(max_examples=150)
@given(st.sampled_from(["aaOIoi", "aaOio", "OBaaIBOIio"]), st.data())
def test_packed_weights(wino_format, data):
    conv, x = Conv2d(samples.normal(16, 16, 3, 3), padding=1), np.ones((16, 4, 4), np.float32)
    options = {"scale": 20.0} if wino_format == "aaOIoi" else {}
    descriptor, *_ = (conv.quantize() if options else conv).to_packed(wino_format)
    buffer, fields = bytes(descriptor.pack(samples.normal(16, 16, 3, 3), **options)), dict(vars(descriptor))
    if data.draw(st.booleans()):
        fields[data.draw(st.sampled_from(list(fields)))] = data.draw(JUNK)
    else:
        buffer = damaged(data, buffer)
    try:
        with np.errstate(all="ignore"):
            read = Conv2d.from_packed(WinogradDescriptor(**fields), buffer, padding=1, **options)
    except (ValueError, TypeError):
        return
    assert read(x).shape == (16, 4, 4)
