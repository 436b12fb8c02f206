"""Compilers, exporters and tracers."""

import json

import onnxruntime
import oracle
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch_samples import assert_alike, floats, needs_torchscript, pair, randn

import recurra.torch
from recurra.torch.autograd import recurrence
from recurra.torch.spec import describe

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True), nn.Linear(14, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@pytest.mark.parametrize("form", ["sequence", "batch_first", "packed", "step"])
@pytest.mark.parametrize("all_states, recompute", [(False, False), (True, True)])
def test_opcheck(form, all_states, recompute):
    module = pair(num_layers=1 if form == "step" else 2)[0]
    x, lengths, order, resets = randn(4, 4, 5), torch.tensor([4, 0, 2, 3]), None, randn(4, 4) > 0
    if form == "packed":
        x, lengths, order, _ = pack_padded_sequence(x, [4, 1, 2, 3], enforce_sorted=False)
        resets = None
    elif form == "step":
        x, lengths, resets, all_states = x[0].clone(), None, None, False
    spec = json.dumps([describe("{}", *module._fields())[0], form, 0, 0, all_states, recompute])
    tensors = [x.requires_grad_(), *module.parameters()]
    assert set(
        torch.library.opcheck(
            recurrence, (tensors, lengths, order, resets, torch.tensor(5), 0.3, spec, True)
        ).values()
    ) == {"SUCCESS"}


@pytest.mark.parametrize("name, shape", [("LSTM", (2, 5)), ("GRU", (2, 5))])
def test_compile_makes_one_operator_for_any_length(name, shape):
    torch.compiler.reset()
    ours, theirs = pair(name)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for steps in (4, 9, 60):
        x = randn(steps, *shape, requires_grad=True)
        assert_alike(compiled, theirs, lambda m, x=x: m(x), x)
    assert len(graphs) == 1 and graphs[0].code.count("recurra.recurrence") == 1


def test_compile_with_dropout_and_extras():
    torch.compiler.reset()
    ours = recurra.torch.LSTM(5, 7, 2, dropout=0.5, peepholes=True).double()
    x, lengths = randn(4, 3, 5), torch.tensor([4, 1, 2])

    def call(module):
        torch.manual_seed(1)
        return module(x, lengths=lengths, resets=x[..., 0] > 0)

    assert_alike(torch.compile(ours, fullgraph=True, backend="aot_eager"), ours, call)


@pytest.mark.parametrize("convert", [recurra.torch.accelerate, recurra.torch.freeze])
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_steps_and_batch(convert, strict):
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")}
    program = torch.export.export(
        convert(Tagger()), (torch.ones(3, 4, 5),), dynamic_shapes=[axes], strict=strict
    )
    assert program.graph_module.code.count("recurra.recurrence") == 1
    x = randn(6, 50, 5)
    oracle.assert_close(program.module()(x.float()), Tagger().double()(x))


@pytest.mark.parametrize("dynamo", [pytest.param(False, marks=needs_torchscript), True])
def test_onnx_export_runs_without_recurra(tmp_path, dynamo):
    x = randn(3, 4, 5)
    torch.onnx.export(
        recurra.torch.accelerate(Tagger()).eval(),
        (x.float(),),
        tmp_path / "m.onnx",
        dynamo=dynamo,
        input_names=["x"],
    )
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.float().numpy()})
    oracle.assert_close(y, Tagger().double()(x))


@needs_torchscript
@pytest.mark.parametrize("convert", [recurra.torch.accelerate, recurra.torch.freeze])
@pytest.mark.parametrize(
    "make", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, torch.ones(3, 4, 5))]
)
def test_torchscript_runs_without_recurra(convert, make):
    scripted, x = make(convert(Tagger())), randn(3, 9, 5)
    assert "aten::lstm" in str(scripted.inlined_graph) and "recurra::" not in str(scripted.inlined_graph)
    oracle.assert_close(scripted(x.float()), Tagger().double()(x))


@needs_torchscript
def test_torchscript_does_not_drop_options():
    module, x = recurra.torch.GRU(5, 7, clipping=0.1).double(), randn(4, 3, 5)
    with pytest.raises(RuntimeError, match="TorchScript cannot express"):
        torch.jit.script(module)
    oracle.assert_close(floats(torch.jit.trace(module, 2 * x)(x)), floats(module(x)))


def test_fx_keeps_a_layer_whole():
    traced, x = torch.fx.symbolic_trace(recurra.torch.accelerate(Tagger())), randn(3, 4, 5)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["rnn", "head"]
    oracle.assert_close(traced(x.float()), Tagger().double()(x))


def test_compile_of_a_cell():
    torch.compiler.reset()
    (ours, theirs), x = pair("LSTMCell"), randn(3, 5)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_alike(compiled, theirs, lambda m: m(x, m(x)))
    with torch.no_grad():
        oracle.assert_close(compiled(x), theirs(x))


@pytest.mark.parametrize("module, shape", [(nn.GRU(5, 7), (4, 3, 5)), (nn.Conv2d(16, 16, 3), (1, 16, 5, 5))])
def test_an_exported_operator_checks_its_types(module, shape):
    program = torch.export.export(recurra.torch.accelerate(module), (torch.ones(shape),))
    with pytest.raises((TypeError, ValueError, RuntimeError), match="type"):
        program.module()(randn(*shape))
