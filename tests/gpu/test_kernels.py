"""Each kind of kernel, for each feature of a step, against the float64 loop."""

import functools

import equations
import pytest
import torch
from cells.test_values import TREES, every_operation, from_trees
from gpu.compare import PLANS, Case, normal, only_kernels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recurra
from recurra import CellDescriptor, cells
from recurra.gpu import resident, runner

RATES = {"input_dropout": 0.2, "recurrent_dropout": 0.3, "weight_dropout": 0.4, "zoneout": 0.25}


@pytest.fixture
def case(request, device, monkeypatch):
    """Makes cases that run on one kind of kernel."""
    monkeypatch.setattr(runner, "plans", functools.cache(runner.plans.__wrapped__))
    if request.param == "streamed":
        monkeypatch.setattr(resident, "fits", lambda scan: False)
    with only_kernels() as seen:
        yield functools.partial(Case, device, algo=PLANS[request.param])
    assert request.param in seen.plans


def on_plans(names, streamed):
    """A streamed kernel has the blocks of a stepped one, so fewer cases need it."""
    cases = [(plan, name) for name in names for plan in PLANS if plan != "streamed" or name in streamed]
    return pytest.mark.parametrize("case, name", cases, indirect=["case"])


@on_plans(["lstm", *cells.__all__], streamed=["augru"])
def test_cells_with_lengths_and_resets(case, name):
    made = case(name, bidirectional=name in ("lstm", "layer_norm_gru"))
    made.check(**made.everything())


@pytest.mark.parametrize("case", PLANS, indirect=True)
def test_tf32_has_no_bias_to_compound(case, monkeypatch):
    """An orthogonal recurrence keeps its state's length. Truncated operands lose 0.07% of it in each step."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    made = case(CellDescriptor("vanilla_rnn", gate_activations=["affine"]), 16, bias="none")
    state = normal(1, 16, 16).to(made.device)
    state[0, 0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # a GPU's NaN
    with torch.no_grad():
        torch.nn.init.orthogonal_(made.module.weight_hh_l0)
        last = made.module(state.new_zeros(20, 16, 5), state)[0][-1]
    assert last[0].isnan().all() and abs(last[1:].norm() / state[0, 1:].norm() - 1) < 2e-3


STRUCTURES = {
    "projected": (CellDescriptor("vanilla_lstm", peepholes=True, cell_clip=(-1, 1)), {"proj_size": 7}),
    "projected means": ("layer_norm_lstm", {"proj_size": 6, "bias": "none"}),
    "skip": ("gru", {"input_mode": "skip", "reverse": True, "num_layers": 2, "bias": "input"}),
    "summed": ("rnn_relu", {"bidirectional": "sum", "num_layers": 2, "bias": "recurrent"}),
    "coupled": (CellDescriptor("vanilla_lstm", coupled=True), {"hidden": 1}),
    "heads": ("slstm", {"hidden": 18, "heads": 2}),
    "heads of two products": ("minimal_gated", {"hidden": 6, "heads": 3, "bidirectional": True}),
}


@on_plans(STRUCTURES, streamed=["projected means", "heads"])
def test_structures(case, name):
    cell, fields = STRUCTURES[name]
    made = case(cell, **fields)
    made.check(**made.everything(), all_states=name in ("projected", "skip"))


@pytest.mark.parametrize("algo", ["standard", "persist_dynamic"])
def test_means_across_heads(device, algo):
    Case(device, "layer_norm_gru", 12, heads=2, algo=algo).check(3, 2)


@pytest.mark.parametrize(
    "name, algo, hidden, rows, plan",
    [
        ("rnn_tanh", "auto", 40, 35, "resident"),
        ("gru", "auto", 70, 17, "stepped"),
        ("rnn_tanh", "standard", 33, 70, "stepped"),
        ("layer_norm_gru", "standard", 70, 11, "stepped"),
        ("layer_norm_gru", "persist_static", 70, 17, "streamed"),
    ],
)
def test_several_blocks_of_rows_and_units(device, name, algo, hidden, rows, plan):
    with only_kernels() as seen:
        Case(device, name, hidden, algo=algo).check(2, rows)
    assert seen.plans == {plan}


def test_a_recording_serves_other_calls_and_several_replays(device):
    made = Case(device, "rnn_tanh", 8, algo="standard")
    for steps, rows in ((1, 2), (33, 2), (16, 3)):
        made.check(steps, rows)


@on_plans(["lstm"], streamed=[])
def test_regularisers_draw_the_documented_masks(case, name):
    made = case(name, 18, num_layers=2, bidirectional=True, dropout=0.3, **RATES)
    made.check(3, 3, lengths=[3, 1, 2])


def test_masks_of_wide_rows_and_zoneout_in_inference(device):
    made = Case(device, "rnn_tanh", 8, inputs=150, **RATES)
    made.check(3, 7)
    made.module.eval()
    made.check(3, 7)


@pytest.mark.parametrize("case", PLANS, indirect=True)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_narrow_types(case, dtype, tolerance):
    """The bound is two roundings of the type."""
    made = case("gru", dtype=dtype)
    made.check(tolerance=tolerance, **made.everything())


def test_every_operation_and_its_derivative(device):
    cell = recurra.cell(gates=2, vectors=["scale"])(functools.partial(every_operation, recurra.ops))
    made = Case(device, cell, 8, function=functools.partial(every_operation, equations.ops))
    made.check(tolerance=1e-5, hx=(made.leaf(torch.zeros(1, 3, 8)),))  # where maximum ties


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TREES, min_size=1, max_size=3), st.integers(1, 3), st.data())
def test_random_cells(device, trees, gates, data):
    function = functools.partial(from_trees, trees, gates)
    declare = recurra.cell(gates=gates, states=len(trees), vectors={"v": [None, 1]}, inputs=["extra"])
    hidden, heads = data.draw(st.sampled_from([(1, 1), (3, 1), (35, 1), (20, 2)]))
    made = Case(
        device, declare(functools.partial(function, recurra.ops)), hidden,
        function=functools.partial(function, equations.ops), heads=heads,
        algo=data.draw(st.sampled_from([*PLANS.values()])),
    )  # fmt: skip
    extra = made.leaf(normal(3, 3, data.draw(st.sampled_from([1, hidden]))))
    made.check(3, tolerance=2e-5, extra=extra, all_states=data.draw(st.booleans()), **made.everything(3))
