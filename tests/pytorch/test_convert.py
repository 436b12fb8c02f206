import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode
from torch_samples import assert_alike, floats, needs_torchscript, pair, randn

import recurra.torch
from recurra.torch import accelerate, freeze, restore


class Doubling(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.drop, self.first, self.second = nn.Dropout(0.0), nn.LSTM(5, 7), Doubling(7, 7)
        self.cell, self.head = nn.LSTMCell(7, 7), nn.Linear(7, 2)
        self.double()

    def forward(self, x):
        return self.head(self.cell(self.second(self.first(self.drop(x))[0])[-1])[0])


X = randn(4, 3, 5)


def kernel_calls(model, caplog):
    caplog.clear()
    with caplog.at_level("INFO", "recurra"), torch.no_grad():
        model(X)
    return caplog.text.count("steps=")


def test_accelerate_and_restore_keep_objects_hooks_and_overrides(caplog):
    model, calls = Model(), []
    parameters, keys = list(model.parameters()), list(model.state_dict())
    model.first.register_forward_hook(lambda *_: calls.append(1))
    assert accelerate(accelerate(model)) is model and kernel_calls(model, caplog) == 3 and calls == [1]
    assert isinstance(model.second, Doubling) and isinstance(model.second, recurra.torch.GRU)
    model.first.flatten_parameters()
    assert_alike(model, Model(), lambda m: m(X))
    assert restore(model) is model and kernel_calls(model, caplog) == 0
    assert (type(model.first), type(model.second)) == (nn.LSTM, Doubling)
    assert (
        all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        and list(model.state_dict()) == keys
    )


class Squared(nn.Module):
    def forward(self, weight):
        return weight * weight


def step(module):
    module(X)[0].sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()


CHANGES = {
    "optimiser": step,
    "load_state_dict": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "data in place": lambda m: m.weight_hh_l0.data.mul_(2),
    "data": lambda m: setattr(m.weight_hh_l0, "data", randn(7, 28).T),
    "set_": lambda m: m.weight_hh_l0.requires_grad_(False).set_(randn(28, 7)),
    "setattr": lambda m: setattr(m, "bias_ih_l0", nn.Parameter(randn(56)[::2])),
    "tied": lambda m: setattr(m, "bias_ih_l0", m.bias_hh_l0),
    "parametrize": lambda m: parametrize.register_parametrization(m, "weight_hh_l0", Squared()),
    "weight_norm": lambda m: parametrizations.weight_norm(m, "weight_ih_l0"),
    "old weight_norm": lambda m: nn.utils.weight_norm(m, "weight_ih_l0").weight_ih_l0_g.data.mul_(2),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_uses_changed_weights(change):
    ours, theirs = pair()
    ours(X)
    for module in (ours, theirs):
        CHANGES[change](module)
    with torch.no_grad():
        oracle.assert_close(floats(ours(X)), floats(theirs(X)))
    assert_alike(ours, theirs, lambda m: m(X))


def test_a_misshapen_weight_never_reaches_a_kernel():
    ours, _ = pair()
    ours.weight_hh_l0.data = randn(2, 2)
    with pytest.raises(ValueError, match=r"weight_hh_l0 has shape \(2, 2\)"):
        ours(X, lengths=[1, 2, 3])


def test_a_parametrisation_survives_conversion_both_ways(caplog):
    module = parametrize.register_parametrization(pair()[1], "weight_hh_l0", Squared())
    expected = floats(module(X))
    assert kernel_calls(accelerate(module), caplog) == 1
    oracle.assert_close(floats(module(X)), expected)
    assert kernel_calls(restore(module), caplog) == 0
    parametrize.remove_parametrizations(accelerate(module), "weight_hh_l0")
    assert type(module) is recurra.torch.LSTM
    oracle.assert_close(floats(module(X)), expected)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_stay_converted(convert, duplicate, caplog):
    twin = duplicate(convert(Model()))
    assert kernel_calls(twin, caplog) == 3
    oracle.assert_close(twin.float()(X.float()), Model()(X))


def test_freeze():
    model, plain = Model(), Model()
    model.head.bias.requires_grad_(False)
    freeze(freeze(model))
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    oracle.assert_close(model(X), plain(X))
    for each in (model, plain):
        each.load_state_dict({name: value * 2 for name, value in Model().state_dict().items()})
    oracle.assert_close(model.eval()(X), plain(X))

    nn.Sequential(model, nn.Dropout()).train()
    model.first.train()
    assert not any(module.training for module in model.modules())
    restore(model).train()
    assert [name for name, parameter in model.named_parameters() if not parameter.requires_grad] == [
        "head.bias"
    ]


def test_restore_leaves_a_layer_that_torch_cannot_express():
    assert type(restore(recurra.torch.LSTM(5, 7, peepholes=True))) is recurra.torch.LSTM


def test_distributed_and_sharded_training_match_one_process(python, tmp_path):
    (tmp_path / "worker.py").write_text(f"""
import sys, torch, torch.distributed as dist, recurra.torch, oracle
from torch_samples import pair, randn
dist.init_process_group("gloo", init_method="file://{tmp_path}/meeting", rank=int(sys.argv[1]), world_size=2)
ours, theirs = pair("LSTM", num_layers=2)
shared, x = torch.nn.parallel.DistributedDataParallel(ours), randn(6, 4, 5)
for _ in range(2):
    shared(x.chunk(2, dim=1)[dist.get_rank()])[0].square().mean().backward()
    theirs(x)[0].square().mean().backward()
    oracle.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])

from torch.distributed.fsdp import fully_shard
for (ours, theirs), x in (pair("GRU"), x), (pair("Conv1d", 32, 32, 5), randn(4, 32, 9)):
    fully_shard(ours, reshard_after_forward=True)
    for step in range(4):
        for module in (ours, theirs):
            module(x)[0].square().mean().backward()
            torch.optim.SGD(module.parameters(), 0.1).step()
        with torch.no_grad():
            oracle.assert_close(ours(x)[0], theirs(x)[0])
dist.destroy_process_group()
""")
    code = f"""
    import subprocess, sys
    workers = [subprocess.Popen([sys.executable, "{tmp_path}/worker.py", rank]) for rank in "01"]
    print([worker.wait() for worker in workers])
    """
    assert python(code, GLOO_SOCKET_IFNAME="lo").endswith("[0, 0]")


def test_a_subclass_whose_attributes_clash_with_ours_is_left_alone():
    module = Doubling(5, 7)
    module.pack = True
    with pytest.warns(UserWarning, match=r"needs its attributes \['pack'\]"):
        assert type(freeze(module)) is Doubling


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [accelerate, freeze, recurra.torch.quantize])
@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda model: model, "no recurrent or convolution module"),
        pytest.param(lambda model: torch.jit.script(model), "TorchScript", marks=needs_torchscript),
        pytest.param(
            lambda model: torch.jit.freeze(torch.jit.trace(model.eval(), X)),
            "TorchScript",
            marks=needs_torchscript,
        ),
        (lambda model: torch.export.export(model, (X,)).module(), "torch.compile"),
    ],
)
def test_converting_nothing_warns_once(convert, make, reason):
    plain = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 2)).double()
    model = make(copy.deepcopy(plain))
    with pytest.warns(UserWarning, match=f"{convert.__name__} converted nothing.*{reason}") as caught:
        convert(model)
    assert [each.filename for each in caught] == [__file__]
    oracle.assert_close(restore(model)(X), plain(X))


def test_converting_again_is_silent_but_quantizing_no_recurrent_layer_is_not():
    freeze(accelerate(accelerate(Model())))
    with pytest.warns(UserWarning, match="only recurrent layers"):
        recurra.torch.quantize(nn.Conv2d(16, 16, 3))


def test_a_head_trains_on_a_frozen_backbone():
    backbone = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Dropout(), nn.Flatten()).double()
    plain = nn.Sequential(backbone, nn.Linear(64, 2).double())
    model = nn.Sequential(freeze(copy.deepcopy(backbone)), copy.deepcopy(plain[1])).train()
    backbone.eval().requires_grad_(False)
    assert_alike(model, plain, lambda m: m(randn(2, 16, 4, 4)))


def test_a_dispatch_mode_sees_torchs_operators():
    def flops(module, x):
        with FlopCounterMode(display=False) as counter:
            module(x)
        return counter.get_total_flops()

    for (ours, theirs), x in (pair("Conv2d", 16, 16, 3), randn(1, 16, 5, 5)), (pair("GRU"), X):
        assert flops(ours, x) == flops(freeze(ours), x) == flops(theirs, x) > 0


def test_compiling_in_another_thread():
    ours, theirs = pair()
    with ThreadPoolExecutor() as pool:
        found = pool.submit(lambda: torch.compile(ours, fullgraph=True, backend="eager")(X)).result()
    oracle.assert_close(floats(found), floats(theirs(X)))


def test_freeze_sees_weights_that_a_hook_computes():
    ours, theirs = pair()
    for module in (ours, theirs):
        prune.l1_unstructured(module, "weight_hh_l0", 0.5).weight_hh_l0_orig.data.mul_(2)
    oracle.assert_close(floats(freeze(ours)(X)), floats(theirs(X)))
