"""torch.compile(model, backend="recurra")."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import oracle
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves
from torch_samples import assert_alike, floats, randn

from recurra.operators.conv import weights
from recurra.torch import accelerate, explain, freeze, quantize
from recurra.torch.compiler import fused

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each graph that has been built."""
    found, build = [], fused._Packed._build
    monkeypatch.setattr(fused._Packed, "_build", lambda *given: found.append(1) or build(*given))
    return found


class Around(nn.Module):
    """`function(module, x)`, with these modules or parameters as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def compiled(model, **options):
    return torch.compile(model, backend="recurra", **options)


def assert_same(found, expected, tolerance=1e-12):
    """In values, types and strides."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if torch.is_tensor(theirs):
            oracle.assert_close(ours.double(), theirs.double(), tolerance)
            long = [axis for axis, size in enumerate(theirs.shape) if size > 1]
            assert (ours.dtype, *map(ours.stride, long)) == (theirs.dtype, *map(theirs.stride, long))
        else:
            assert ours == theirs


def left_to_pytorch(model, *inputs):
    return {row.kind for row in explain(model, *inputs).rows if row.reason} - {"everything else", "item"}


def in_place(y):
    y += 1
    y *= y
    return functional.leaky_relu(y.sub_(2).relu_(), 0.1, inplace=True)


FUSED = {
    "arithmetic": lambda y: torch.add(2 - y * y, y, alpha=3) / (1 + y.abs()).sqrt() + (-y).exp() * y**3,
    "activations": lambda y: (
        functional.gelu(y) + functional.silu(y) + functional.hardswish(y) + functional.elu(y)
    ),
    "more activations": lambda y: (
        functional.softplus(y, 2) + y.clamp(min=0.1).log() + functional.relu6(9 * y).sin()
    ),
    "in place": in_place,
    "views": lambda y: (
        y.permute(0, 2, 3, 1).flatten(1, 2)[:, None, 1::2, ..., -1].squeeze(1).unsqueeze(-1) * 2
    ),
    "pieces": lambda y: torch.cat([*y.chunk(3, 1)[::-1], torch.stack(y.unbind(1)[:2], 1)], 1),
    "pads": lambda y: functional.pad(functional.pad(y, (2, 1, 0, 3), "reflect"), (1, -1), value=2.0),
    "pools": lambda y: functional.avg_pool2d(
        functional.max_pool2d(y, 3, 2, 1), 2, 1, 1, count_include_pad=False
    ),
    "means": lambda y: y * functional.adaptive_avg_pool2d(y, 1).sigmoid() - y.amax(1, keepdim=True),
    "norms": lambda y: functional.layer_norm(functional.group_norm(y, 2), y.shape[-1:]).log_softmax(1),
    "resizes": lambda y: functional.pixel_shuffle(functional.interpolate(y, scale_factor=(2, 1.7)), 2),
    "sizes": lambda y: y.reshape(y.shape[0], -1, y.size(3) * 2)[..., : y.shape[3] - 1] / y.shape[2],
}


@pytest.mark.parametrize("name", FUSED)
@torch.no_grad()
def test_what_follows_a_convolution_joins_it_at_any_size(name, guard_pages):
    model = Around(lambda m, x: FUSED[name](m.conv(x)), conv=nn.Conv2d(3, 8, 3, padding=1)).double()
    ours = compiled(model, dynamic=True, fullgraph=True)
    for x in (randn(2, 3, 6, 7), randn(4, 3, 10, 5)):
        assert_same(ours(x), model(x))
    assert not left_to_pytorch(ours, x)


def through_a_view(m, x):
    y = m.conv(x)
    view = y[:, :2]
    y.relu_()
    seen = view * 2
    view += 1
    return y, view, seen


def into_the_input(m, x):
    y = m.conv(x)
    x.mul_(2)
    return y + m.conv(x), x[0]


def into_a_weight(m, x):
    y = m.conv(x)
    m.conv.weight.data.mul_(0.5)
    return y, m.conv(x)


def with_a_break(m, x):
    y = m.conv(x)
    return m.conv(y[:, :3].relu() if y.sum() > 0 else y[:, 3:6]), y.shape[-1]


def with_intermediates(m, x):
    y = m.conv(x)
    same = functional.dropout(y, training=False)
    copied = y.clone()
    same.tanh_()
    return y, same, copied, y.transpose(1, 2), y.transpose(1, 2).contiguous(), m.conv.weight * 2, y.size()


def across_regions(m, x):
    y = m.conv(x)
    same = functional.dropout(y, training=False)
    order = y.argsort()
    return y, order, m.conv(same.relu_()[:, :3])


def with_random_numbers(m, x):
    return functional.dropout(m.conv(x), 0.5).sort().values + m.conv(x + torch.randn_like(x))


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        into_the_input,
        into_a_weight,
        with_a_break,
        with_intermediates,
        across_regions,
        with_random_numbers,
    ],
)
@torch.no_grad()
def test_effects_and_sharing_are_eagers(function):
    theirs = Around(function, conv=nn.Conv2d(3, 8, 3, padding=1)).double()
    ours = compiled(copy.deepcopy(theirs))
    for width, layout in (7, torch.contiguous_format), (7, torch.contiguous_format), (9, torch.channels_last):
        results, sharing = [], []
        for model in (ours, theirs):
            torch.manual_seed(1)
            x = randn(2, 3, 6, width).to(memory_format=layout)
            results.append((model(x), x))
            sharing.append(
                [torch._C._is_alias_of(a, b) for a in floats(results[-1]) for b in floats(results[-1])]
            )
        assert_same(*results)
        assert sharing[0] == sharing[1]
        for each in floats(results[0]):
            each.zero_()


def vocoder():
    return nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(24, 24, 9, padding=4, padding_mode="reflect")),
        nn.BatchNorm1d(24),
        nn.PReLU(24),
        nn.utils.weight_norm(nn.ConvTranspose1d(24, 8, 4, 2, 1)),
    ).double().eval()  # fmt: skip


@pytest.mark.parametrize("convert", [lambda model: model, freeze])
@torch.no_grad()
def test_weights_are_prepared_once_and_again_after_a_write(convert, builds):
    theirs = vocoder()
    model, x = convert(vocoder()), randn(2, 24, 20)
    model.load_state_dict(theirs.state_dict())
    ours = compiled(model, dynamic=True)
    for length in (20, 33, 21):
        assert_same(ours(randn(2, 24, length)), theirs(randn(2, 24, length)))
    assert len(builds) == 1 and not left_to_pytorch(ours, x)
    for name in [name for name, each in theirs.state_dict().items() if each.is_floating_point()] * 3:
        for each in (model, theirs):
            each.state_dict()[name].data.mul_(1.1)
        assert_same(ours(x), theirs(x))
    assert len(builds) < 10


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_weights_and_can_be_freed(builds):
    models, x = [nn.Conv1d(4, 4, 3).double() for _ in range(6)], randn(1, 4, 9)
    call = compiled(lambda model, x: model(x).relu())
    for model in models * 2:
        assert_same(call(model, x), model(x).relu())
    assert len(builds) == 6
    storage = weakref.ref(models.pop(1).weight.untyped_storage())
    gc.collect()
    assert storage() is None


@torch.no_grad()
def test_new_lengths_neither_trace_again_nor_pack_again(monkeypatch):
    monkeypatch.setattr(weights, "PackedWeights", pack := mock.Mock(wraps=weights.PackedWeights))
    model = nn.Conv1d(32, 32, 3)
    ours = compiled(freeze(copy.deepcopy(model)))
    for count, length in enumerate((20, 30, 5000, 7)):
        with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
            assert_same(ours(x := torch.randn(1, 32, length)), model(x), 2e-6)
    assert pack.call_count == 1


def tagger(m, x):
    y, states = m.layer(m.conv(x).transpose(1, 2))
    return m.head(y), states, m.cell(y[:, -1])


@pytest.mark.parametrize("convert", [lambda model: model, accelerate])
@pytest.mark.parametrize(
    "kind, options", [("LSTM", {"proj_size": 3}), ("GRU", {"num_layers": 2, "bias": False})]
)
def test_recurrent_layers_in_inference_and_training(kind, options, convert):
    layer, width = (
        getattr(nn, kind)(6, 5, batch_first=True, bidirectional=True, **options),
        2 * options.get("proj_size", 5),
    )
    parts = {
        "conv": nn.Conv1d(3, 6, 3),
        "head": nn.Linear(width, 2),
        "cell": getattr(nn, f"{kind}Cell")(width, 4),
    }
    theirs, x = Around(tagger, layer=layer, **parts).double(), randn(2, 3, 7)
    ours = compiled(convert(copy.deepcopy(theirs)), fullgraph=True)
    with torch.no_grad():
        oracle.assert_close(floats(ours(x)), floats(theirs(x)))
        # PyTorch 2.11 traces projected states with an axis too many, so there the layer runs on its own.
        assert not left_to_pytorch(ours, x) or ("proj_size" in options and torch.__version__ < "2.13")
    assert_alike(ours, theirs, lambda model: model(x), x.requires_grad_())
    assert not left_to_pytorch(ours, x) & {kind.lower(), "recurrence", "conv1d", "convolution"}


def test_a_frozen_backbone_is_fused_while_a_head_trains(builds):
    theirs = nn.Sequential(nn.Conv1d(3, 6, 3).requires_grad_(False), nn.ReLU(), nn.Conv1d(6, 2, 3)).double()
    assert_alike(compiled(copy.deepcopy(theirs)), theirs, lambda model: model(randn(2, 3, 9)))
    assert builds == [1]


@torch.no_grad()
def test_a_computed_weight():
    model = Around(
        lambda m, x: functional.conv1d(x, m.taps * x.mean(), padding="same"),
        taps=nn.Parameter(randn(4, 3, 4)),
    )
    ours = compiled(model)
    for x in (randn(2, 3, 9), randn(2, 3, 9) + 1):
        assert_same(ours(x), model(x))
    assert not left_to_pytorch(ours, x)


@torch.no_grad()
def test_functions_without_weights_and_without_inputs():
    x, weight = randn(2, 3, 9), randn(4, 3, 4)
    constant = Around(lambda m, x: x + m.conv(m.seed), conv=nn.Conv1d(3, 3, 1).double(), seed=nn.Parameter(x))
    for model, inputs in (lambda x, w: functional.conv1d(x, w).relu(), (x, weight)), (constant, (x.int(),)):
        ours = compiled(model)
        for _ in range(2):
            assert_same(ours(*inputs), model(*inputs))
            weight *= 2
        assert "conv1d" not in left_to_pytorch(ours, *inputs)


def test_threads_share_a_compiled_model():
    model, inputs = vocoder(), [randn(2, 24, length) for length in range(20, 28)]
    expected, ours = [model(x).detach() for x in inputs], compiled(freeze(model), dynamic=True)
    ours(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(ours, inputs * 3)), expected * 3)


@torch.no_grad()
def test_autocast_and_narrower_arithmetic():
    model = nn.Sequential(nn.Conv1d(32, 32, 3), nn.ReLU(), nn.Conv1d(32, 8, 3), nn.Softmax(1))
    x = randn(2, 32, 40).float()
    with torch.autocast("cpu"):
        assert_same(compiled(model)(x), model(x), 1e-2)
        assert not left_to_pytorch(compiled(model), x)
    assert_same(compiled(model, options={"allow_tf32": True})(x), model(x), 1e-3)
    with pytest.raises(Exception, match="an option is 'tf32'"):
        compiled(model, options={"tf32": True})(x)


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_quantised_model_stays_quantised(copied):
    model, x = nn.LSTM(128, 128), randn(5, 2, 128).float()
    exact = model(x)[0].detach()
    found = compiled(copied(quantize(model)))(x)[0]
    assert (found - model(x)[0]).norm() < 0.1 * (found - exact).norm()


def test_the_one_line_needs_no_import(python):
    code = """
    import torch
    model, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3)
    y, _ = torch.compile(model, backend="recurra", fullgraph=True)(x)
    print(torch.allclose(y, model(x)[0], atol=1e-6))
    """
    assert python(code) == "True"


def test_explain_gives_each_modules_share_and_reason():
    model = nn.Sequential(accelerate(nn.Conv1d(4, 4, 3)), nn.ReLU(), nn.Conv1d(4, 4, 3), nn.ReLU())
    report = explain(model, torch.ones(2, 4, 9))
    rows = {(row.kind, *row.places): row.reason for row in report.rows}
    assert (
        rows["Conv1d", "0"] == "" and "not been converted" in rows["Conv1d", "2"] and rows["ReLU", "1", "3"]
    )
    assert 0 < report.share_on_kernels < 1 and "recurra  Conv1d (0)" in str(report) and not report.advice
    assert "the input is empty" in str(explain(model, torch.ones(0, 4, 9)))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def stepwise(m, x):
    state = None
    for step in x:
        _, state = m.memory(step[None], state)
    return state


@pytest.mark.parametrize("convert", [accelerate, compiled, lambda model: compiled(freeze(model))])
def test_explain_notices_single_steps(convert):
    (advice,) = explain(convert(Around(stepwise, memory=nn.GRU(3, 4))), torch.ones(4, 2, 3)).advice
    assert advice.startswith("memory is called 4 times") and "resets" in advice
