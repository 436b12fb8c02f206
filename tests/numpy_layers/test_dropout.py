from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import samples
from masks import documented_mask, numpy_philox

import recurra
from recurra import DropoutDescriptor


# The known answers of Random123, by D. E. Shaw Research.
@pytest.mark.parametrize(
    "counter, key, expected",
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_its_published_vectors(counter, key, expected):
    assert np.ravel(numpy_philox(counter, key)).tolist() == expected


SEED = 0xFEDCBA9876543210


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [0, 1, 15, 17, 64, 4096, 4096 * 9 + 70])
def test_masks_are_the_documented_ones_on_every_target(target, guard_pages, threads, dtype, size):
    threads(size % 5 + 1)
    x, descriptor = samples.normal(size, dtype=dtype), DropoutDescriptor(0.25, SEED)
    for counter in range(2):
        y, backward = recurra.dropout(x, descriptor)
        oracle.assert_close(y, x * documented_mask(0.25, SEED, counter, (10, 1, 4096)).ravel()[:size])
        np.testing.assert_array_equal(backward(x), y)


def test_a_state_of_format_1_replays_its_masks():
    descriptor = DropoutDescriptor()
    descriptor.set(0.5, b"philox01" + (7).to_bytes(8, "little") + (2**33 + 5).to_bytes(8, "little"))
    y, _ = recurra.dropout(np.ones(99), descriptor)
    np.testing.assert_array_equal(y, documented_mask(0.5, 7, 2**33 + 5, (1, 1, 99)).ravel())


def test_the_rate_and_its_ends():
    x = np.ones((1000, 500), np.float32).T
    y, _ = recurra.dropout(x, DropoutDescriptor(0.3, 0))
    assert abs((y == 0).mean() - 0.3) < 0.003 and abs(y.mean() - 1) < 0.005
    assert not recurra.dropout(x * np.inf, DropoutDescriptor(1.0))[0].any()
    np.testing.assert_array_equal(recurra.dropout(x, DropoutDescriptor())[0], x)


def test_saved_states_replay_and_attached_ones_advance():
    x, descriptor = np.ones(200), DropoutDescriptor(0.5)
    saved = descriptor.state
    first, second = (recurra.dropout(x, descriptor)[0] for _ in range(2))
    assert (first != second).any()
    for _ in range(2):
        descriptor.state = saved
        np.testing.assert_array_equal(recurra.dropout(x, descriptor)[0], first)
    buffer, other = saved.copy(), DropoutDescriptor()
    other.set(0.5, buffer)
    recurra.dropout(x, other)
    np.testing.assert_array_equal(buffer, descriptor.state)
    other.set_no_dropout()
    assert other.p == 0 and other.state.size == 0


def test_concurrent_calls_get_different_masks():
    descriptor = DropoutDescriptor(0.5, 0)
    with ThreadPoolExecutor(8) as callers:
        masks = callers.map(lambda _: recurra.dropout(np.ones(99), descriptor)[0].tobytes(), range(400))
    assert len(set(masks)) == 400


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda d: d.initialize_rng(0, 1), "p is 0"),
        (lambda d: d.initialize_rng(1.5, 1), "p is 1.5"),
        (lambda d: d.initialize_rng(0.1, -1), "seed is -1"),
        (lambda d: d.set(0.1, d.state[:-1]), "expected 24 uint8"),
        (lambda d: d.set(0.1, np.zeros(24, np.uint8)), "state begins"),
        (lambda d: recurra.dropout("text", d), "x has type"),
        (lambda d: samples.layer(num_layers=2, dropout=d).vjp(np.zeros((2, 2, 2))), "x has shape"),
    ],
)
def test_an_error_changes_nothing(action, message):
    descriptor = DropoutDescriptor(0.5, 3)
    with pytest.raises((TypeError, ValueError), match=message):
        action(descriptor)
    assert descriptor.p == 0.5 and (descriptor.state == DropoutDescriptor(0.5, 3).state).all()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("structure", ["stack", "joined", "summed"])
def test_between_layers_in_training_only(guard_pages, structure, recompute):
    rnn = samples.layer(hidden_size=40, dropout=DropoutDescriptor(0.4, SEED), **samples.STRUCTURES[structure])
    x, gaps = samples.inputs(rnn, 6, 5), rnn.descriptor.num_layers - 1
    oracle.check(rnn, x)
    for call, arguments in enumerate([{}, samples.everything(rnn)]):
        masks = [
            documented_mask(0.4, SEED, call * gaps + gap, (6, 5, rnn.descriptor.output_size))
            for gap in range(gaps)
        ]
        oracle.check_gradients(rnn, x, recompute, masks, **arguments)


def test_a_saved_layer_carries_on_with_its_masks(tmp_path):
    rnn = samples.layer(num_layers=2, dropout=0.5)
    x = samples.inputs(rnn)
    rnn.vjp(x)
    rnn.save(tmp_path / "layer")
    assert {recurra.load(tmp_path / "layer").descriptor} == {rnn.descriptor}
    np.testing.assert_array_equal(recurra.load(tmp_path / "layer").vjp(x)[0], rnn.vjp(x)[0])
