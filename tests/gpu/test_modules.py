"""The modules on a GPU's tensors: layouts, what runs a call, and PyTorch's own machinery."""

import copy
import functools

import pytest
import torch
import triton
from gpu.compare import Case, assert_close, normal, only_kernels
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
import recurra.torch
from recurra.gpu import launch, runner
from recurra.torch import Recurrent, cuda


def batch_first(module, x, resets, attention, **arguments):
    module.batch_first = True
    y, states = module(x.transpose(0, 1), resets=resets.T, attention=attention.T, **arguments)
    return y.transpose(0, 1), states


def packed(module, x, lengths, resets, attention, all_states, **arguments):
    pack = functools.partial(pack_padded_sequence, lengths=lengths, enforce_sorted=False)
    y, h = module(pack(x), resets=pack(resets), attention=pack(attention), all_states=all_states, **arguments)
    return pad_packed_sequence(y)[0], pad_packed_sequence(h)[0].transpose(1, 2) if all_states else h


def unbatched(module, x, hx, reset_state, resets, attention, **arguments):
    given = {"reset_state": reset_state[0][:, 0], "resets": resets[:, 0], "attention": attention[:, 0]}
    y, h = module(x[:, 0], hx[0][:, 0], **given, **arguments)
    return y[:, None], h.unsqueeze(-2)


@pytest.mark.parametrize("all_states", [False, True])
@pytest.mark.parametrize("call, lengths", [(batch_first, [2, 3, 1]), (packed, [2, 3, 1]), (unbatched, [3])])
def test_layouts(device, call, lengths, all_states):
    made, rows = Case(device, "augru_linear_before_reset", 8, bidirectional=True), len(lengths)
    given = made.everything(3, rows) | {"lengths": lengths, "all_states": all_states}
    made.check(3, rows, call=call, **given)


@pytest.mark.parametrize("names", [["resets"], ["resets", "hx"], ["resets", "reset_state"]])
def test_resets_without_lengths_or_one_kind_of_state(device, names):
    made = Case(device, "gru", 8, bidirectional=True, recompute=len(names) == 1)
    made.check(**{name: value for name, value in made.everything().items() if name in names})


@pytest.mark.parametrize("all_states", [False, True])
def test_masks(device, all_states):
    made = Case(device, "augru_linear_before_reset", 8, num_layers=2, reverse="alternate")
    given = made.everything() | {"mask": (normal(4, 3, seed=5) > -0.3).to(device), "all_states": all_states}
    made.check(**{name: value for name, value in given.items() if name != "lengths"})


def pair(device, name, *sizes, **options):
    """Ours, and torch.nn's in float64 on the CPU."""
    torch.manual_seed(0)
    ours = getattr(recurra.torch, name)(*sizes, **options)
    theirs = getattr(nn, name)(*sizes).double()
    theirs.load_state_dict(ours.state_dict())
    return ours.to(device), theirs


def test_what_cudnn_can_run_stays_there_unless_algo_says(device, caplog):
    (plain, exact), x = pair(device, "LSTM", 5, 8), normal(3, 2, 5)
    expected = exact(x.double())[0]
    with caplog.at_level("INFO", "recurra"):
        assert_close(plain(x.to(device))[0], expected)
    assert "cuDNN can run it" in caplog.text and "GPU kernel" not in caplog.text
    with only_kernels():
        assert_close(plain(x.to(device), lengths=[3, 3])[0], expected)
        assert_close(pair(device, "LSTM", 5, 8, algo="persist_static")[0](x.to(device))[0], expected)


def test_single_steps(device):
    (ours, exact), x, h = pair(device, "GRUCell", 5, 8, clipping=50.0), normal(2, 5), normal(2, 8)
    for step, state in ((x, h), (x[0], h[0])):
        with only_kernels():
            found = ours(step.to(device), state.to(device))
        expected = exact(step.double(), state.double())
        assert_close(found, expected)
        assert_close(
            *(torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in ((found, ours), (expected, exact)))
        )


@pytest.mark.parametrize("steps, rows", [(0, 2), (3, 0)])
def test_empty_calls(device, steps, rows):
    made = Case(device, "gru", 8, num_layers=2, dropout=0.5)
    x, (h,) = made.leaf(torch.zeros(steps, rows, 5)), made.states(rows, 0)
    y, final = made.module(x, h, resets=torch.zeros(steps, rows, dtype=torch.bool))
    (y.sum() + final.sum()).backward()
    assert y.shape == (steps, rows, 8) and torch.equal(final, h) and h.grad.eq(1).all()
    assert not any(weight.grad.any() for weight in made.module.parameters())


def test_strided_unaligned_and_negated_tensors(device):
    made, x, h = Case(device, "gru", 8), normal(3, 2, 5).to(device), normal(1, 1, 8).to(device)
    expected = made.module(x, h.repeat(1, 2, 1))
    for weight in made.module.parameters():
        weight.data = torch.cat([weight.new_zeros(1), weight.detach().flatten()])[1:].view_as(weight)
    made.module.bias_hh_l0.data = (-made.module.bias_hh_l0.data)._neg_view()
    assert_close(made.module(x.repeat_interleave(2, -1)[..., ::2], h.expand(1, 2, 8)), expected)


def test_nan_stays_in_its_row_and_gates_saturate(device):
    made, x = Case(device, "lstm", 8, input_mode="skip"), normal(2, 3, 8).to(device)
    clean = made.module(x)[0]
    x[0, 1, 0], x[:, 2] = torch.nan, torch.inf * x[:, 2]
    y = made.module(x)[0]
    assert torch.equal(y[:, 0], clean[:, 0]) and y[1, 1].isnan().all() and y[:, 2].abs().max() <= 1


def test_unused_results_frozen_weights_and_a_changed_output(device):
    (ours, exact), x = pair(device, "LSTM", 5, 8, algo="persist_static"), normal(3, 2, 5)
    found = []
    for module, given in ((ours, x.to(device)), (exact, x.double())):
        module.weight_ih_l0.requires_grad_(False)
        y, (_, c) = module(given)
        c.sum().backward(retain_graph=True)
        y.mul_(2).sum().backward()
        found.append([module.weight_hh_l0.grad, module.bias_ih_l0.grad, module.bias_hh_l0.grad])
    assert_close(*found)
    assert ours.weight_ih_l0.grad is None


def test_second_derivatives_and_vmap_take_the_slow_path_with_the_same_masks(device):
    made = Case(device, "minimal_gated", 8, zoneout=0.3, input_dropout=0.3)
    x = made.leaf(normal(3, 2, 5))
    y = made.module(x)[0]
    (fast,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    (slow,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(slow, fast)
    assert torch.autograd.grad(slow.square().sum(), x)[0].any()
    made.module.eval()
    assert_close(torch.vmap(lambda row: made.module(row)[0], 1, 1)(x), made.module(x)[0])


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled(device, recompute):
    made = Case(device, "gru", 8, num_layers=2, dropout=0.3, recompute=recompute)
    torch.compiler.reset()
    compiled = torch.compile(made.module, fullgraph=True, backend="aot_eager")
    made.check(call=lambda _, *arguments, **keywords: compiled(*arguments, **keywords), **made.everything())


def test_a_compiler_leaves_cudnns_layers_alone(device):
    (ours, exact), x, graphs = pair(device, "GRU", 5, 8), normal(3, 2, 5), []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: ours(x)[0].sin(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_close(compiled(x.to(device)), exact(x.double())[0].sin())
    assert "sin" in graphs[-1].code and not any("gru(" in graph.code for graph in graphs)


def test_autocast(device):
    made, x = Case(device, "gru"), normal(4, 3, 5).to(device)
    expected, given = made.module(x), made.states(3, 0)[0] * 0
    with torch.autocast(device, torch.bfloat16), only_kernels():
        found = made.module(x, given)
    assert {each.dtype for each in found} == {torch.bfloat16}
    assert_close(found, expected, 8e-3)
    weights = [*made.module.parameters()]
    assert_close(*(torch.autograd.grad(each[0].sum(), weights) for each in (found, expected)), 8e-3)


def test_frozen(device):
    made, x = Case(device, "gru", 8), normal(3, 2, 5).to(device)
    with only_kernels():
        y = recurra.torch.freeze(copy.deepcopy(made.module))(x.requires_grad_())[0]
    assert torch.equal(y, made.module(x)[0])
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, made.module(x)[0])))


def test_float64_and_no_triton_take_ordinary_operations(device, monkeypatch, caplog):
    made, x = Case(device, "light_gru", 8), normal(3, 2, 5).to(device)
    expected = made.module(x)
    with caplog.at_level("INFO", "recurra"):
        assert_close(expected, copy.deepcopy(made.module).double()(x.double()))
        monkeypatch.setattr(cuda, "_missing", lambda device: "Triton is not installed")
        assert_close(copy.deepcopy(made.module)(x), expected)
    assert "no GPU kernel for torch.float64" in caplog.text and "Triton is not installed" in caplog.text


def test_a_kernel_that_is_too_large_gives_way_once(device, monkeypatch):
    function_of, refused = launch.function_of, []

    def on_a_small_gpu(kernel):
        if kernel.text.startswith("def resident"):
            refused.append(kernel)
            raise triton.OutOfResources(2, 1, "shared memory")
        return function_of(kernel)

    monkeypatch.setattr(launch, "function_of", on_a_small_gpu)
    monkeypatch.setattr(runner, "_too_large", set())
    with only_kernels() as seen:
        for _ in range(2):
            Case(device, "rnn_tanh", 8).check(2, 2)
    assert seen.plans == {"stepped"} and len(refused) == 2  # forward and backward


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"lengths": [4, 1]}, r"lengths\[0\] is 4"),
        ({"resets": torch.zeros(2, 3, dtype=torch.bool)}, r"resets has shape \(2, 3\)"),
        ({"resets": torch.full((3, 2), 2)}, "resets holds 2"),
        ({"hx": torch.zeros(1, 3, 8)}, r"has shape \(1, 3, 8\)"),
        ({"reset_state": torch.zeros(1, 2, 8)}, "expected resets too"),
        ({"reset_state": torch.zeros(2, 1, 8), "resets": torch.ones(3, 2)}, r"has shape \(2, 1, 8\)"),
    ],
)
def test_wrong_arguments_are_named(device, arguments, message):
    given = {name: each.to(device) if torch.is_tensor(each) else each for name, each in arguments.items()}
    with pytest.raises(ValueError, match=message):
        Case(device, "gru", 8).module(torch.zeros(3, 2, 5, device=device), **given)


def test_users_names_never_reach_a_kernel(device, monkeypatch):
    function_of, texts = launch.function_of, []
    monkeypatch.setattr(
        launch, "function_of", lambda kernel: texts.append(kernel.text) or function_of(kernel)
    )

    def run(vector, extra):
        def equations(wx, rh, state, **given):
            return ((wx[0] + rh[0]) * given[vector] + given[extra],)

        torch.manual_seed(0)
        module = Recurrent(recurra.cell(gates=1, vectors=[vector], inputs=[extra])(equations), 5, 8).to(
            device
        )
        y = module(normal(2, 2, 5).to(device), **{extra: torch.ones(2, 2)})[0]
        return [y, *torch.autograd.grad(y.sum(), [*module.parameters()])]

    assert_close(run("tape", "marks"), run("größe", "tl"), 1e-30)
    assert texts[:2] == texts[2:] and "tape" not in "".join(texts)


def test_the_cpu_paths_do_not_import_triton(python):
    code = """
        import sys
        sys.modules["triton"] = None  # importing it now fails
        import torch, recurra.torch
        recurra.torch.GRU(2, 4)(torch.ones(3, 1, 2))[0].sum().backward()
        print("done")
    """
    assert python(code) == "done"
