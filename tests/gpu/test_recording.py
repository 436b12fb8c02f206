"""A replayed call gives the bits of the call that it stands for, on other tensors and values."""

import pytest
import torch
from gpu.compare import Case, assert_close, normal

from recurra.gpu import passes, recording


@pytest.fixture
def scans(monkeypatch):
    """A list that grows with each scan that Python arranges. The first call is the recorded one."""
    seen, scan = [], passes.Pass.scan
    monkeypatch.setattr(recording, "PATIENCE", 0)
    monkeypatch.setattr(passes.Pass, "scan", lambda *arguments: seen.append(1) or scan(*arguments))
    return seen


def unrelated_call(made, names, steps=4, rows=3):
    """With other values of everything, so that nothing left in memory is right."""
    given = {name: value for name, value in made.everything(steps, rows).items() if name in names}
    given |= {name: made.leaf(normal(steps, rows, seed=1)) for name in made.descriptor.cell.inputs}
    given |= {name: made.states(rows, 77) for name in ("hx", "reset_state") if name in given}
    given |= {"resets": ~given["resets"]} if "resets" in given else {}
    given |= {"lengths": given["lengths"][::-1]} if "lengths" in given else {}
    y, states = made.module(made.leaf(normal(steps, rows, 5, seed=1)), **given)
    results = [y, *(states if isinstance(states, tuple) else [states])]
    torch.autograd.backward(results, [torch.ones_like(each) for each in results])


@pytest.mark.parametrize(
    "cell, names, fields",
    [
        ("lstm", [], {}),
        ("gru", ["hx"], {"dtype": torch.bfloat16, "recompute": True}),
        ("augru", ["hx", "lengths", "resets", "reset_state"], {"bidirectional": True, "zoneout": 0.2}),
        ("slstm", ["resets"], {"heads": 2, "num_layers": 2, "dropout": 0.3, "weight_dropout": 0.2}),
    ],
)
def test_replays_match_the_oracle(device, scans, cell, names, fields):
    made = Case(device, cell, 6, **fields)
    unrelated_call(made, names)
    for weight in made.module.parameters():
        weight.data = weight.data * 0.9
    scans.clear()
    given = {name: value for name, value in made.everything().items() if name in names}
    made.check(tolerance=8e-3 if "dtype" in fields else 4e-6, **given)
    assert not scans


def test_what_a_recording_does_not_cover_runs_in_full(device, scans, monkeypatch):
    made, x = Case(device, "lstm", 8, inputs=8, input_mode="skip"), normal(3, 2, 8).to(device)
    h, c = made.states(2, 0)
    with torch.inference_mode():
        made.module(x, (h, h))  # which of the two is which could not be told
        expected = made.module(x, (h, c))[0]
        assert_close(made.module(x, (h.clone(), c.clone()))[0], expected, 1e-30)

        expected = made.module(x)[0]
        shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        scans.clear()
        assert torch.equal(made.module(x.clone())[0], expected) and not scans
        assert torch.equal(made.module(shifted)[0], expected) and scans
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        assert not torch.equal(made.module(x)[0], expected)


def test_stepped_kernels_are_not_replayed(device, scans):
    made = Case(device, "rnn_tanh", 8, algo="standard")
    unrelated_call(made, [])
    made.check()
    assert len(scans) == 4
