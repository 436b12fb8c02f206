import copy
import random

import onnxruntime
import oracle
import pytest
import torch
from torch import nn
from torch_samples import assert_alike, loss, needs_torchscript, pair, randn, results_and_gradients

import recurra.torch
from recurra.bench import models
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.torch import accelerate, conv_layer, freeze, restore
from recurra.torch.conv_autograd import as_json, convolution

LAST, FIRST = torch.channels_last, torch.contiguous_format
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("weights", [FIRST, LAST])
@pytest.mark.parametrize("images", [FIRST, LAST])
@pytest.mark.parametrize(
    "side, options",
    [
        (3, {"padding": 1}),
        (5, {"padding": "same", "groups": 2, "bias": False}),
        (3, {"padding": (2, 1), "padding_mode": "reflect"}),
    ],
)
def test_equals_torch_in_values_and_memory_format(side, options, images, weights, caplog):
    ours, theirs = (module.to(memory_format=weights) for module in pair("Conv2d", 18, 34, side, **options))
    x = randn(2, 18, 9, 12).to(memory_format=images).requires_grad_()
    with caplog.at_level("INFO", "recurra"):
        for view in (lambda: x, lambda: x[0], lambda: x[:, :, 1:, ::2]):
            # torch.nn's own weight gradient is wrong for one channels-last image with groups.
            assert_alike(ours, pair("Conv2d", 18, 34, side, **options)[1], lambda m, view=view: m(view()), x)
            assert ours(view()).stride() == theirs(view()).stride()
    assert "PyTorch's operations" not in caplog.text
    found = freeze(ours)(x.detach())
    oracle.assert_close(found, theirs(x))
    assert found.stride() == theirs(x).stride()


def drawn_layer(draw):
    rank, groups, transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 5]), draw.random() < 0.35

    def each_side(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    options = {"stride": each_side(1, 1, 2, 3), "dilation": each_side(1, 1, 2), "padding": each_side(0, 1, 2)}
    if transposed:
        options["output_padding"] = tuple(draw.randrange(stride) for stride in options["stride"])
    else:
        options["padding_mode"] = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        options |= {"padding": "same", "stride": 1} if draw.random() < 0.25 else {}
    channels = [groups * draw.choice([1, 4, 17]) for _ in range(2)]
    name, taps = f"Conv{'Transpose' * transposed}{rank}d", each_side(1, 2, 3, 4)
    layers = pair(name, *channels, taps, groups=groups, bias=draw.random() < 0.7, **options)
    return *layers, randn(draw.randint(1, 2), channels[0], *each_side(7, 8, 11))


@pytest.mark.parametrize("seed", range(12))
def test_drawn_layers_equal_torchs(seed, guard_pages, caplog):
    ours, theirs, x = drawn_layer(draw := random.Random(seed))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.random() < 0.5 else x
    assert type(ours) is getattr(recurra.torch, type(theirs).__name__)
    with caplog.at_level("INFO", "recurra"):
        found = results_and_gradients(ours, lambda m: m(x), x.requires_grad_())
        frozen = freeze(ours)(x.detach())
    expected = results_and_gradients(theirs, lambda m: m(x.contiguous()), x)
    oracle.assert_close([*found, frozen], [*expected, expected[0]], least=1e-3)
    assert "PyTorch's operations" not in caplog.text
    assert frozen.is_contiguous() == found[0].is_contiguous() == theirs(x).is_contiguous()


def test_a_transposed_layer_takes_an_output_size():
    ours, theirs = pair("ConvTranspose2d", 4, 6, 3, stride=2, padding=1)
    for size in ([9, 10], [1, 6, 10, 9]):
        assert_alike(ours, theirs, lambda m, size=size: m(randn(1, 4, 5, 5), output_size=size))
    with pytest.raises(ValueError, match="valid sizes"):
        ours(randn(1, 4, 5, 5), output_size=[12, 12])


def tiled(self, x, weight, bias):
    return nn.functional.conv2d(nn.functional.pad(x, [1] * 4, "circular"), weight, bias)


EDITS = {
    "padding": lambda m: setattr(m, "padding", (0, 0)),
    "one padding": lambda m: setattr(m, "padding", (2,)),
    "same": lambda m: setattr(m, "padding", "same"),
    "stride": lambda m: setattr(m, "stride", 2),
    "dilation": lambda m: setattr(m, "dilation", [2, 1]),
    "mode": lambda m: setattr(m, "padding_mode", "reflect"),
    "own _conv_forward": lambda m: setattr(m, "_conv_forward", tiled.__get__(m)),
    "no bias": lambda m: setattr(m, "bias", None),
    "other taps": lambda m: setattr(m, "weight", nn.Parameter(randn(32, 32, 1, 3), requires_grad=False)),
}


@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_attributes_are_read_at_each_call(edit, convert):
    (ours, theirs), x = pair("Conv2d", 32, 32, 3, padding=1), randn(1, 32, 6, 6)
    convert(ours)(x)
    for module in (ours, theirs):
        EDITS[edit](module)
    oracle.assert_close(ours(x), theirs(x))


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return result / 2 if function is torch.conv2d else result


def test_a_warm_layer_notices_modes_and_other_kinds_of_tensor():
    (ours, theirs), x = pair("Conv2d", 32, 32, 3, dtype=torch.float32), randn(1, 32, 6, 6).float()
    y = freeze(ours)(x)
    for mode in (Halving(), torch.autocast("cpu"), torch.device("meta"), torch.inference_mode()):
        with mode:
            found, expected = ours(x), theirs(x)
        assert found.dtype == expected.dtype and distance(found, expected.detach().double()) < 1e-2
    assert ours(x.to_mkldnn()).is_mkldnn
    oracle.assert_close(torch.func.jvp(ours, (x,), (x,))[1], y - ours.bias[:, None, None])
    assert ours(x[:0]).shape == (0, 32, 4, 4) and ours(x).resize_(0).untyped_storage().resizable()


def test_weights_that_change_at_every_call_are_not_packed_at_every_call(monkeypatch):
    (ours, theirs), x, packed = pair("Conv1d", 32, 32, 5), randn(1, 32, 9), []
    pack = conv_layer.PackedWeights
    monkeypatch.setattr(conv_layer, "PackedWeights", lambda *given: packed.append(1) or pack(*given))
    freeze(ours)
    for _ in range(40):
        for module in (ours, theirs):
            module.weight.data.mul_(1.01)
        oracle.assert_close(ours(x), theirs(x))
    assert len(packed) == 5
    for _ in range(40):
        ours(x)
    assert len(packed) == 6


def test_weights_stay_live():
    ours, theirs = pair("Conv2d", 16, 16, 3)
    x = randn(1, 16, 8, 8)
    for change in (
        lambda m: m.weight.data.mul_(2),
        lambda m: setattr(m.weight, "data", randn(3, 16, 6, 16).permute(1, 3, 0, 2)[..., ::2]),
        nn.utils.parametrizations.weight_norm,
        lambda m: m.bias.requires_grad_(False),
        lambda m: setattr(m.bias, "data", randn(32)[::2]),
    ):
        for module in (ours, theirs):
            change(module)
        assert_alike(ours, theirs, lambda m: m(x).relu_())


@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize(
    "x",
    [randn(1, 15, 8, 8), randn(1, 16, 2, 8), randn(16, 8), randn(2, 16, 0, 8), randn(1, 16, 8, 8).float()],
)
def test_wrong_calls_raise_torchs_errors(convert, x):
    ours, theirs = pair("Conv2d", 16, 16, 3)
    with pytest.raises(RuntimeError) as expected:
        theirs(x)
    with pytest.raises(RuntimeError) as found:
        convert(ours)(x)
    assert str(found.value) == str(expected.value)


def test_every_kind_of_derivative():
    module = recurra.torch.Conv2d(2, 3, 3, padding=1, tile=4).double()

    def function(x, weight, bias):
        return torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)

    inputs = (randn(2, 2, 5, 6, requires_grad=True), module.weight, module.bias)
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    each = torch.func.vmap(torch.func.grad(lambda x: loss(module(x))))(inputs[0])
    oracle.assert_close(each[1], torch.autograd.grad(loss(module(inputs[0][1])), inputs[0])[0][1])


@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_opcheck(layout):
    x, weight = (
        randn(*shape).to(memory_format=layout).requires_grad_() for shape in ((2, 4, 5, 6), (6, 2, 3, 3))
    )
    results = torch.library.opcheck(
        convolution,
        (x, weight, randn(6, requires_grad=True), as_json([1, 2], [2, 1], 1, 2, None, "zeros", "auto")),
    )
    assert set(results.values()) == {"SUCCESS"}


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(16) for _ in range(2))
        self.first, self.shared = activation(), nn.LeakyReLU(0.3)
        for tensor in (
            *self.norms.parameters(),
            *self.first.parameters(),
            *(b for b in self.norms.buffers() if b.ndim),
        ):
            nn.init.uniform_(tensor, 0.5, 2)
        self.double().eval()

    def forward(self, x):
        y = self.convs[1](self.first(self.norms[0](self.convs[0](x))))
        return self.shared(self.convs[2](self.shared(self.norms[1](y) + y)))


X = randn(2, 16, 7, 9)


@pytest.mark.parametrize("convert", [accelerate, freeze])
def test_compilers_and_exporters(convert, tmp_path):
    torch.compiler.reset()
    model, expected = convert(Net()), Net()(X)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    oracle.assert_close(compiled(X), expected)
    if convert is accelerate:
        assert_alike(compiled, Net(), lambda m: m(X))
    program = torch.export.export(
        model, (randn(3, 16, 12, 12),), dynamic_shapes=[dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
    )
    assert program.graph_module.code.count("recurra.convolution") == 3
    oracle.assert_close(program.module()(X), expected)
    torch.onnx.export(model.float(), (X.float(),), tmp_path / "m.onnx", input_names=["x"])
    oracle.assert_close(
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X.float().numpy()})[0], expected
    )


@needs_torchscript
def test_torchscript():
    model, expected = freeze(Net()), Net()(X)
    oracle.assert_close(model(X), expected)
    oracle.assert_close(torch.jit.trace(model, X)(X), expected)
    assert "aten::_convolution" in str(torch.jit.trace(model, X).inlined_graph)
    oracle.assert_close(torch.jit.script(model)(X), expected)


def distance(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype, layout", [(torch.float16, FIRST), (torch.bfloat16, LAST)])
@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_types_lose_no_more_than_in_torch(dtype, layout, autocast, caplog):
    stored = torch.float32 if autocast else dtype
    ours, theirs = pair("Conv2d", 19, 21, 3, padding=1, dtype=stored)
    ours._tile, x = "4", randn(2, 19, 6, 9).to(stored, memory_format=layout).requires_grad_()
    wide = x.detach().double().requires_grad_()
    exact = results_and_gradients(copy.deepcopy(theirs).double(), lambda m: m(wide), wide)
    with caplog.at_level("INFO", "recurra"), torch.autocast("cpu", dtype, autocast):
        found, expected = (results_and_gradients(module, lambda m: m(x), x) for module in (ours, theirs))
        torch.testing.assert_close(ours(x), found[0], rtol=0, atol=0)
        found.append(freeze(ours)(x.detach()))
    assert "PyTorch's operations" not in caplog.text
    for each, peer, truth in zip(found, [*expected, expected[0]], [*exact, exact[0]], strict=True):
        assert each.dtype == peer.dtype
        assert distance(each.detach(), truth.detach()) < 1.5 * distance(peer.detach(), truth.detach())


def test_a_narrow_model_freezes_and_compiles():
    x, exact = X.to(memory_format=LAST), Net()(X).detach()
    theirs = distance(Net().bfloat16()(x.bfloat16()).detach(), exact)
    assert distance(freeze(Net().bfloat16())(x.bfloat16()), exact) < 1.2 * theirs
    torch.compiler.reset()
    compiled = torch.compile(accelerate(Net().float()), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        y = compiled(x.float())
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and distance(y.detach(), exact) < 1.2 * theirs


def test_only_allow_tf32_changes_a_frozen_convolution(caplog):
    layer, x = nn.Conv2d(128, 128, 3, padding=1), randn(1, 128, 16, 16).float().to(memory_format=LAST)
    with caplog.at_level("INFO", "recurra"):
        exact = recurra.torch.quantize(nn.Sequential(layer, nn.ReLU()))(x)
        assert " in int" not in caplog.text
        found = freeze(nn.Sequential(restore(layer), nn.ReLU()), allow_tf32=True)(x)
    assert (" in int16" in caplog.text) == bool(Dot.of("int16", targets.current()))
    assert distance(found, exact) < 6e-4


@pytest.mark.parametrize("convert", [accelerate, freeze])
def test_a_repeated_call_sees_new_values_and_forms(convert):
    ours, theirs = pair("Conv2d", 16, 16, 3)
    ours, x = convert(ours), randn(2, 16, 8, 8)
    with torch.no_grad():
        for same in [x, x + 1, torch._neg_view(x), x.to(memory_format=LAST), x.mT, x[:1].expand_as(x)] * 2:
            found, expected = ours(same), theirs(same)
            oracle.assert_close(found, expected)
            assert found.stride() == expected.stride()
            for module in (ours, theirs):
                module.bias.data = module.bias + 1


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("taps, stride, padding", [(1, 2, 0), (2, (2, 4), 1), (1, (1, 8), (0, 2))])
def test_points_that_a_stride_skips_reach_no_result(guard_pages, taps, stride, padding, mode):
    theirs = nn.Conv2d(5, 3, taps, stride, padding, padding_mode=mode).double()
    ours = recurra.torch.accelerate(copy.deepcopy(theirs))
    x = randn(2, 5, 7, 37).requires_grad_()
    is_skipped = torch.autograd.grad(theirs(x).square().sum(), x)[0] == 0
    found, expected = (
        [y := layer(given), *torch.autograd.grad(y.square().sum(), [given, *layer.parameters()])]
        for layer, given in (
            (ours, x.detach().masked_fill(is_skipped, torch.nan).requires_grad_()),
            (theirs, x),
        )
    )
    assert is_skipped.any()
    oracle.assert_close(found, expected)


@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_pretrained_resnet18_gives_the_same_classes(layout):
    model = models.resnet18()
    x = nn.functional.interpolate(randn(2, 3, 14, 14).float(), 224, mode="bicubic").to(memory_format=layout)
    expected, found = model(x), freeze(model)(x)
    assert (found - expected).abs().max() < 1e-4
    assert torch.equal(found.topk(5).indices, expected.topk(5).indices)


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 1, "padding_mode": "reflect"}, {"bias": False}]
)
def test_inference_without_gradients_keeps_every_option(options):
    ours, theirs = (
        recurra.torch.Conv2d(16, 16, 3, **options).double(),
        pair("Conv2d", 16, 16, 3, **options)[1],
    )
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        for x in (X, X, X[0]):
            oracle.assert_close(ours(x), theirs(x))
        with pytest.raises(RuntimeError, match="type"):
            ours(X.float())


def test_tiny_layers_train_on_torchs_forward(monkeypatch):
    monkeypatch.undo()
    layer = recurra.torch.Conv2d(16, 16, 3, padding=1)
    assert layer(torch.ones(1, 16, 4, 4)).grad_fn.name() == "ConvolutionBackward0"
    for shape in [(1, 16, 48, 48), (2, 16, 4, 4)]:
        assert layer(torch.ones(shape)).grad_fn.name() != "ConvolutionBackward0"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_repeated_training_steps_follow_the_weights_and_the_gradients_layout(layout):
    ours = recurra.torch.Conv2d(9, 20, 3, padding=(1, 3)).to(memory_format=layout)
    for step in range(4):
        ours.weight.data.normal_()
        x = torch.randn(2, 9, 6, 7).to(memory_format=layout).requires_grad_()
        dy = torch.randn(2, 20, 6, 11).to(memory_format=layout if step < 3 else torch.channels_last)
        leaves = [x, ours.weight, ours.bias]
        exact = [each.detach().double().requires_grad_() for each in leaves]
        expected = torch.autograd.grad(torch.conv2d(*exact, padding=(1, 3)), exact, dy.double())
        oracle.assert_close(list(torch.autograd.grad(ours(x), leaves, dy)), list(expected), 5e-6)
