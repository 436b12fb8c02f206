"""`Recurrent`, and the regularisers."""

import copy
import io

import equations
import oracle
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_samples import randn

import recurra.torch
from recurra import DropoutDescriptor, RNNDescriptor, cells
from recurra.torch import Recurrent
from recurra.torch.functional import recurrence

RATES = {"input_dropout": 0.2, "recurrent_dropout": 0.3, "weight_dropout": 0.4, "zoneout": 0.25}


def make(cell, hidden=19, **fields):
    torch.manual_seed(0)
    return Recurrent(cell, 5, hidden, dtype=torch.float64, **fields)


def gradients(y, leaves, **options):
    return torch.autograd.grad((y * y.detach().cos()).sum(), leaves, **options)


@pytest.mark.parametrize("name, heads", [("augru", 1), ("layer_norm_lstm", 1), ("slstm", 4)])
def test_values_and_gradients_on_kernels_and_on_ordinary_operations(name, heads):
    fields = {"num_layers": 2, "bidirectional": True, "heads": heads}
    module = make(getattr(cells, name), 36 if heads > 1 else 19, **fields)
    descriptor = RNNDescriptor(module.cell, 5, module.hidden_size, **fields)
    x, lengths = randn(5, 3, 5).requires_grad_(), [5, 2, 4]
    inputs = {"attention": torch.rand(5, 3).double().requires_grad_()} if name == "augru" else {}
    weights = dict(module.named_parameters())
    leaves = [x, *inputs.values(), *weights.values()]
    expected, final = oracle.run(
        descriptor, weights, x, lengths=lengths, equations=getattr(equations, name), **inputs
    )
    y, state = module(x, lengths=lengths, **inputs)
    oracle.assert_close((y, state), (expected, final), 1e-11)
    exact = gradients(expected, leaves)
    oracle.assert_close(gradients(y, leaves, retain_graph=True), exact, 1e-10)
    oracle.assert_close(gradients(y, leaves, create_graph=True), exact, 1e-10)

    packed = [pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, *inputs.values())]
    y = pad_packed_sequence(module(packed[0], **dict(zip(inputs, packed[1:], strict=True)))[0])[0]
    oracle.assert_close(gradients(y, leaves), exact, 1e-10)
    with torch.no_grad():
        whole = module(x, **inputs)
        oracle.assert_close(recurra.torch.freeze(copy.deepcopy(module))(x, **inputs), whole, 1e-11)


def test_it_takes_the_weights_of_torchs_gru():
    theirs, ours, x = (
        torch.nn.GRU(5, 7, 2, batch_first=True),
        Recurrent("gru", 5, 7, 2, batch_first=True),
        randn(3, 4, 5).float(),
    )
    ours.load_state_dict(theirs.state_dict())
    oracle.assert_close(ours(x), theirs(x))
    assert repr(ours) == "Recurrent(gru, 5, 7, num_layers=2, batch_first=True)"
    assert type(recurra.torch.restore(ours)) is Recurrent


@pytest.mark.parametrize("kind", ["Recurrent", "LSTM"])
def test_regularisers_follow_the_seed_and_the_mode(kind):
    if kind == "LSTM":
        module = recurra.torch.LSTM(5, 18, 2, dropout=0.1, **RATES | {"zoneout": (0.1, 0.5)}).double()
    else:
        module = make(cells.minimal_gated, 18, num_layers=2, heads=2, dropout=0.1, **RATES)
    x, found = randn(5, 3, 5).requires_grad_(), []
    leaves = [x, *module.parameters()]
    for seed, higher in ((1, False), (1, True), (2, False)):
        torch.manual_seed(seed)
        y = module(x)[0]
        found.append([y, *gradients(y, leaves, create_graph=higher)])
    oracle.assert_close(found[1], found[0], 1e-11)
    assert not torch.allclose(found[2][0], found[0][0])
    assert 0.3 < (found[0][3] == 0).double().mean() < 0.6  # of the recurrent matrix's gradient
    with torch.no_grad():
        torch.manual_seed(1)
        oracle.assert_close(module(x)[0], found[0][0])
        assert torch.equal(module.eval()(x)[0], module(x)[0])


def test_compile_export_vmap_and_pickle():
    module, x = make(cells.augru, **RATES).eval(), randn(5, 3, 5)
    attention = torch.rand(5, 3)
    y = module(x, attention=attention)[0]
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")(x, attention=attention)[0]
    oracle.assert_close(
        gradients(compiled, list(module.parameters())), gradients(y, list(module.parameters()))
    )
    program = torch.export.export(module, (x,), {"attention": attention})
    oracle.assert_close(program.module()(x, attention=attention)[0], y)
    oracle.assert_close(torch.vmap(lambda a, b: module(a, attention=b)[0], 1, 1)(x, attention), y)
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    oracle.assert_close(torch.load(file, weights_only=False)(x, attention=attention)[0], y)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="zoneout has a DropoutDescriptor; expected a rate"):
        recurra.torch.GRU(3, 4, zoneout=DropoutDescriptor(0.1))
    with pytest.raises(ValueError, match="heads is 3; expected a divisor"):
        Recurrent(cells.slstm, 3, 4, heads=3)
    with pytest.raises(TypeError, match="expected the cell's inputs, attention"):
        make(cells.augru)(randn(2, 1, 5))
    with pytest.raises(ValueError, match=r"x has shape \(2, 1, 4\)"):
        make(cells.light_gru)(randn(2, 1, 4))


def test_a_function_of_the_weights():
    module, x = make(cells.augru, bidirectional=True, batch_first=True), randn(3, 4, 5)
    descriptor, weights = (
        RNNDescriptor(cells.augru, 5, 19, bidirectional=True),
        dict(module.named_parameters()),
    )
    keywords = {"attention": torch.rand(3, 4).double(), "mask": x[..., 0] > 0}
    found = recurrence(descriptor, weights, x, batch_first=True, **keywords)[0]
    expected = module(x, **keywords)[0]
    oracle.assert_close(*([y, *gradients(y, [*weights.values()])] for y in (found, expected)))
