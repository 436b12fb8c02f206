import numpy as np
import oracle
import pytest
import samples
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch_samples import assert_alike, floats, loss, pair, randn, results_and_gradients

import recurra.torch

LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True}),
    ("GRU", {"num_layers": 2, "batch_first": True, "bias": False}),
    ("RNN", {"nonlinearity": "relu", "bidirectional": True, "batch_first": True}),
]


def state_for(module, *rows):
    shape = (module.num_layers * (1 + module.bidirectional), *rows)
    h = randn(*shape, module.proj_size or 7, requires_grad=True)
    return (h, randn(*shape, 7, requires_grad=True)) if module.mode == "LSTM" else h


@pytest.mark.parametrize("name, options", LAYERS)
def test_layers_equal_torch(name, options, caplog):
    ours, theirs = pair(name, **options)
    x = randn(4, 4, 5, requires_grad=True)
    state, single = state_for(theirs, 4), state_for(theirs)
    with caplog.at_level("INFO", "recurra"):
        assert_alike(ours, theirs, lambda m: m(x), x)
        assert_alike(ours, theirs, lambda m: m(input=x, hx=state), x, *floats(state))
        assert_alike(ours, theirs, lambda m: m(x[0], single), x, *floats(single))
        for lengths, is_sorted in (([2, 4, 1, 2], False), ([4, 3, 3, 1], True)):
            packed = pack_padded_sequence(x.detach(), lengths, enforce_sorted=is_sorted)
            packed.data.requires_grad_()
            assert_alike(ours, theirs, lambda m, packed=packed: m(packed, state), packed.data, *floats(state))
            assert isinstance(ours(packed)[0], PackedSequence)
        with torch.no_grad():
            for arguments in ([x], [x, state], [x[:, 1:3]], [x.transpose(0, 1), state], [x[0], single]):
                oracle.assert_close(floats(ours(*arguments)), floats(theirs(*arguments)))
    assert "PyTorch's operations" not in caplog.text
    assert ours(x)[0].stride() == theirs(x)[0].stride()


@pytest.mark.parametrize(
    "name, options", [("LSTMCell", {}), ("GRUCell", {"bias": False}), ("RNNCell", {"nonlinearity": "relu"})]
)
@pytest.mark.parametrize("rows", [(), (3,)])
def test_cells_equal_torch(name, options, rows):
    ours, theirs = pair(name, 37, 7, **options)
    x = randn(*rows, 37, requires_grad=True)
    assert_alike(ours, theirs, lambda m: m(x, m(x, m(x))), x)
    on_kernels = getattr(recurra.torch, name)(37, 7, clipping=1e9, **options).double()
    on_kernels.load_state_dict(theirs.state_dict())
    assert_alike(on_kernels, theirs, lambda m: m(x, m(x, m(x))), x)
    with torch.no_grad():
        oracle.assert_close(*(floats(m(x, m(x))) for m in (ours, theirs)))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_constructors_give_torchs_parameters(name):
    made = []
    for library in (recurra.torch, nn):
        torch.manual_seed(0)
        made.append(getattr(library, name)(5, 7, dtype=torch.float64))
    assert isinstance(made[0], type(made[1])) and repr(made[0]) == repr(made[1])
    torch.testing.assert_close(made[0].state_dict(), made[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("LSTM", [randn(3, 2, 4)]),
        ("LSTM", [randn(3, 2, 1, 5)]),
        ("LSTM", [randn(3, 2, 5).float()]),
        ("LSTM", [randn(3, 2, 5), (randn(1, 3, 7), randn(1, 2, 7))]),
        ("LSTM", [randn(3, 2, 5), randn(1, 2, 7)]),
        ("GRU", [randn(3, 5), randn(1, 1, 7)]),
        ("GRU", [np.zeros((3, 2, 5))]),
        ("GRUCell", [randn(3, 2, 5)]),
        ("LSTMCell", [randn(2, 5), (randn(3, 7), randn(3, 7))]),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_wrong_calls_raise_torchs_errors(name, arguments, trains):
    ours, theirs = (module.requires_grad_(trains) for module in pair(name))
    with pytest.raises(Exception) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type) as found:
        ours(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    "sizes, order", [([2, 3], None), ([3, 3], None), ([3, 2], [0, 0, 1]), ([5, 0], None)]
)
def test_a_damaged_packed_sequence_never_reaches_a_kernel(sizes, order):
    module = recurra.torch.GRU(5, 7, clipping=1.0)
    order = order and torch.tensor(order)
    with pytest.raises(ValueError, match="expected"):
        module(PackedSequence(torch.zeros(5, 5), torch.tensor(sizes), order, order))


EXTRAS = {"peepholes": True, "clipping": 0.8, "cell_clip": (-0.5, 0.7)}


@pytest.mark.parametrize("all_states", [False, True])
def test_extras_equal_the_loop(all_states):
    ours = recurra.torch.LSTM(5, 19, 2, bidirectional=True, recompute=True, **EXTRAS).double()
    rnn = recurra.RNN.from_weights(ours.state_dict(), mode=recurra.CellDescriptor("vanilla_lstm", **EXTRAS))
    x, arguments = randn(6, 5, 5, requires_grad=True), samples.everything(rnn) | {"all_states": all_states}
    state, arguments["reset_state"] = oracle.tensors([arguments.pop("state"), arguments["reset_state"]])
    leaves = [leaf.requires_grad_() for leaf in [x, *state, *arguments["reset_state"]]]
    expected = results_and_gradients(
        ours, lambda m: oracle.run(rnn.descriptor, dict(m.named_parameters()), x, state, **arguments), *leaves
    )
    oracle.assert_close(results_and_gradients(ours, lambda m: m(x, state, **arguments), *leaves), expected)


@pytest.mark.parametrize("all_states", [False, True])
def test_masks_on_kernels_on_ordinary_operations_and_compiled(guard_pages, all_states):
    ours, _ = pair("GRU", num_layers=2, bidirectional=True)
    descriptor = recurra.RNN.from_weights(ours.state_dict()).descriptor
    x, state = randn(6, 4, 5, requires_grad=True), randn(4, 4, 7, requires_grad=True)
    given = {"mask": randn(6, 4) > -0.3, "resets": randn(4, 6).T > 0.8, "all_states": all_states}
    given["mask"][:, 0] = False
    expected = results_and_gradients(
        ours, lambda m: oracle.run(descriptor, dict(m.named_parameters()), x, state, **given), x, state
    )
    torch.compiler.reset()
    for module in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        found = results_and_gradients(ours, lambda _, module=module: module(x, state, **given), x, state)
        oracle.assert_close(found, expected)
    slow = torch.autograd.grad(loss(ours(x, state, **given)), [x, state], create_graph=True)
    oracle.assert_close(slow, expected[2:4])
    with pytest.raises(ValueError, match="mask holds 2"):
        ours(x, mask=torch.full((6, 4), 2))
    with pytest.raises(TypeError, match="mask= in its place"):
        ours(x, lengths=given["mask"])


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_guard_pages_around_repeated_calls(guard_pages, name):
    ours, theirs = pair(name)
    x = randn(4, 3, 5, requires_grad=True)[0 if "Cell" in name else slice(None)]
    for _ in range(2):
        assert_alike(ours, theirs, lambda m: m(x))
    with torch.no_grad():
        for module in (ours, ours, recurra.torch.freeze(ours), ours):
            oracle.assert_close(floats(module(x)), floats(theirs(x)))


@pytest.mark.parametrize("convert", [recurra.torch.accelerate, recurra.torch.freeze])
def test_packed_weights_follow_every_kind_of_write(convert):
    ours, theirs = pair("GRU", 200, 200)
    x, writes = randn(20, 4, 200), [
        lambda m: m.weight_hh_l0.mul_(0.9),
        lambda m: m.weight_ih_l0.data.lerp_(torch.ones(600, 200).double(), 0.01),
        lambda m: m.bias_hh_l0.data.add_(0.1),
        lambda m: setattr(m, "weight_hh_l0", nn.Parameter(m.weight_hh_l0.T.contiguous().T / 2)),
        lambda m: prune.l1_unstructured(m, "weight_ih_l0", 0.5),
    ]  # fmt: skip
    convert(ours)
    with torch.no_grad():
        for write in writes:
            for _ in range(6):
                before = ours(x)[0]
            assert ours._kept._packed
            write(ours), write(theirs)
            oracle.assert_close(ours(x), theirs(x))
            assert not torch.equal(ours(x)[0], before)


def test_no_storage_is_locked_by_a_call():
    ours, _ = pair(num_layers=2, dropout=0.5)
    x, lengths, resets = randn(4, 3, 5, requires_grad=True), torch.tensor([4, 1, 2]), randn(4, 3) > 0
    results = results_and_gradients(ours, lambda m: m(x, lengths=lengths, resets=resets), x)
    recurra.RNN.from_weights(ours.state_dict())
    results += floats(recurra.torch.quantize(ours.float())(x.float().detach()))
    assert all(
        each.untyped_storage().resizable() for each in (x, lengths, resets, *results, *ours.parameters())
    )


def test_a_gradient_passes_through_a_frozen_layer():
    ours, theirs = pair()
    x = randn(4, 3, 5, requires_grad=True)
    assert_alike(recurra.torch.freeze(ours), theirs.requires_grad_(False), lambda m: m(x), x)


def test_packed_input_with_resets_and_all_states():
    ours, _ = pair("GRU", num_layers=2)
    x, lengths, resets = randn(6, 3, 5), [4, 6, 1], randn(6, 3) > 0.5

    def packed(module):
        data, marks = (pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, resets))
        y, every = (pad_packed_sequence(each)[0] for each in module(data, resets=marks, all_states=True))
        return y, every.transpose(1, 2)

    expected = results_and_gradients(ours, lambda m: m(x, lengths=lengths, resets=resets, all_states=True))
    oracle.assert_close(results_and_gradients(ours, packed), expected)


@pytest.mark.parametrize(
    "name, options",
    [
        *LAYERS,
        ("LSTM", EXTRAS),
        ("LSTM", {"coupled": True}),
        ("GRU", {"num_layers": 2, "dropout": 0.5, "recompute": True}),
    ],
)
def test_first_second_forward_and_batched_derivatives(name, options):
    torch.manual_seed(0)
    module = getattr(recurra.torch, name)(2, 4, **options).double()
    names, weights = zip(*module.named_parameters(), strict=True)

    def function(x, *weights):
        torch.manual_seed(1)
        extras = {"lengths": [3, 1, 2], "resets": torch.eye(3) > 0}
        return tuple(
            floats(torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x, extras))
        )

    inputs, is_fixed = (randn(3, 3, 2, requires_grad=True), *weights), not module.dropout
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=is_fixed, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    slow, fast = (
        torch.autograd.grad(loss(function(*inputs)), inputs, create_graph=higher) for higher in (True, False)
    )
    oracle.assert_close(slow, fast)


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_vmap_of_grad(name):
    ours, theirs = pair(name)
    weights, x = dict(ours.named_parameters()), randn(3, 4, 5)
    each = torch.func.grad(lambda w, row: loss(torch.func.functional_call(ours, w, row)))
    found = torch.func.vmap(each, in_dims=(None, 0))(weights, x)
    for row in range(3):
        expected = torch.autograd.grad(loss(theirs(x[row])), theirs.parameters())
        oracle.assert_close([gradient[row] for gradient in found.values()], expected)


def test_second_derivatives_through_packed_input():
    ours, theirs = pair("GRU")
    x = randn(4, 3, 5, requires_grad=True)

    def penalty(module):
        results = module(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
        return torch.autograd.grad(loss(results), x, create_graph=True)

    assert_alike(ours, theirs, penalty)


def test_frozen_parameters_unused_outputs_retained_graphs_and_changes_in_place():
    ours, theirs = pair(num_layers=2)
    for module in (ours, theirs):
        module.weight_hh_l0.requires_grad_(False)
    x = randn(4, 3, 5)
    assert_alike(ours, theirs, lambda m: m(x)[1][1])
    assert_alike(ours, theirs, lambda m: m(x)[0].relu_())
    total = ours(x)[0].sum()
    first = torch.autograd.grad(total, ours.weight_ih_l0, retain_graph=True)
    oracle.assert_close(torch.autograd.grad(total, ours.weight_ih_l0), first)
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()
    total = ours(x)[0].sum()
    x += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        total.backward()


def test_dropout_follows_torchs_generator_and_mode(threads):
    ours, theirs = pair("GRU", 5, 100, num_layers=3, dropout=0.5)
    x, count = randn(20, 8, 5, requires_grad=True), torch.get_num_threads()

    def seeded(call, seed=1):
        torch.manual_seed(seed)
        return results_and_gradients(ours, call, x)

    first = seeded(lambda m: m(x))
    assert not torch.equal(first[0], ours(x)[0]) and not torch.equal(first[0], seeded(lambda m: m(x), 2)[0])
    torch.set_num_threads(count + 1)
    again = seeded(lambda m: checkpoint(m, x, use_reentrant=False))
    torch.set_num_threads(count)
    assert all(map(torch.equal, first, again))
    assert_alike(ours.eval(), theirs.eval(), lambda m: m(x), x)


@pytest.mark.parametrize("count", [1, 3])
def test_kernels_follow_torchs_thread_count(threads, caplog, count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    with caplog.at_level("INFO", "recurra"):
        pair("GRU", 64, 64)[0](randn(50, 30, 64))
    torch.set_num_threads(before)
    assert f"{count} of {count} thread(s)" in caplog.text


def test_what_has_no_kernel_gets_torchs_result_and_a_log_line(caplog):
    ours, theirs = pair("GRU", dtype=torch.complex64)
    x = randn(4, 3, 5, dtype=torch.complex64)
    with caplog.at_level("INFO", "recurra"):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)
        assert pair("GRU")[0].to("meta")(randn(4, 3, 5).to("meta"), lengths=[4, 1, 2])[0].shape == (4, 3, 7)
    assert "no kernel for torch.complex64" in caplog.text and "no kernel for the device meta" in caplog.text


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name, options", [*LAYERS, ("LSTMCell", {}), ("GRUCell", {}), ("RNNCell", {})])
def test_autocast_gives_torchs_types(name, options, given):
    ours, theirs = pair(name, dtype=torch.float32, **options)
    x = randn(4, 5).to(given)
    # Without bfloat16 instructions torch.nn's fused LSTM fails on float32 input; with them it gives bfloat16.
    model = x.bfloat16() if (name, options) == ("LSTM", {}) else x
    with torch.autocast("cpu"):
        found, expected = ours(x), theirs(model)
    assert [each.dtype for each in floats(found)] == [each.dtype for each in floats(expected)]
    exact = floats(theirs.double()(x.double()))
    oracle.assert_close([each.float() for each in floats(found)], exact, tolerance=2**-7)
    loss(found).backward()
    assert all(parameter.grad.dtype is torch.float32 for parameter in ours.parameters())
