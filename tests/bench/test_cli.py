import json

import numpy as np
import pytest
import torch

from recurra import cells, cli
from recurra.bench import draws, loops, race, report, torch_peers
from recurra.bench.suites import Heat
from recurra.torch import Recurrent

QUICK = ["--rounds", "1", "--seconds", "0.001"]


@pytest.fixture(autouse=True)
def pytorch_settings():
    """Contestants change these for the whole process."""
    count = torch.get_num_threads()
    with torch.enable_grad():
        yield
    torch.set_num_threads(count)


def test_info(capsys):
    cli.main(["info"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "version",
        "cpu",
        "target",
        "threads",
        "cache",
    ]


def test_bench_races_the_installed_peers_on_named_rows_and_own_shapes(capsys, threads):
    cli.main(
        ["bench", "vad-step", "gru,input=3,hidden=5,steps=4,batch=3,directions=2,ragged=1", "--json", *QUICK]
    )
    printed = capsys.readouterr()
    step, own = json.loads(printed.out)["rows"]
    assert {"recurra", "torch", "onnxruntime"} <= own["libraries"].keys()
    assert own["ratio"] == own["libraries"][own["fastest_peer"]]["time"] / own["libraries"]["recurra"]["time"]
    assert step["libraries"]["recurra"]["paced"].keys() == {"median", "p99", "cpu"}
    assert "2/2" in printed.err and "geometric mean" in printed.err


@pytest.mark.parametrize(
    "suite, row",
    [
        (suite, "lstm,input=3,hidden=5,steps=4,batch=2")
        for suite in ("live", "frozen", "train", "resets", "lengths", "stepped", "bfloat16", "tf32", "int8")
    ]
    + [("cells", "augru,hidden=5,steps=4"), ("variants", "zoneout,hidden=5,steps=4")]
    + [("blocks", "input=16,output=16,taps=3,side=40")]
    + [("sequences", "input=16,output=16,taps=4,side=40"), ("small", "rnn-12-3"), ("small", "16->16k3@8^2")]
    + [("images", "input=16,output=16,taps=2,side=5,dimensions=2,stride=2,transposed=1")]
    + [("sequences-train", "input=16,output=16,taps=3,side=6,dimensions=2,batch=2")]
    + [
        (suite, "input=16,output=16,side=6")
        for suite in ("conv", "conv-first", "conv-train", "conv-bfloat16", "conv-int8")
    ],
)
def test_every_suite_runs(capsys, threads, suite, row):
    cli.main(["bench", row, "--suite", suite, "--json", *QUICK])
    assert json.loads(capsys.readouterr().out)["geometric_mean"] > 0


@pytest.mark.parametrize(
    "row", ["nothing", "lstm,input=3", "lstm,input=3,hidden=0", "lstm,input=3,hidden=4,batch=0"]
)
def test_a_wrong_row_is_explained(capsys, row):
    with pytest.raises(SystemExit):
        cli.main(["bench", row])
    assert "expected" in capsys.readouterr().err


@pytest.mark.parametrize("name", cells.__all__)
def test_the_loops_have_the_shipped_cells_equations(name):
    cell, x, attention = getattr(cells, name), torch.randn(4, 3, 5).double(), torch.rand(4, 3, 1).double()
    module = Recurrent(cell, 5, 19).double()
    y = loops.run(getattr(loops, name), module, x, attention)
    with torch.no_grad():
        torch.testing.assert_close(module(x, **dict.fromkeys(cell.inputs, attention))[0], y)


@pytest.mark.parametrize("suite", ["bfloat16", "float16"])
def test_narrow_peers_where_the_processor_has_the_type(capsys, threads, monkeypatch, suite):
    monkeypatch.setattr(torch_peers, "is_native", lambda dtype: True)
    cli.main(["bench", "gru,input=3,hidden=5,steps=1,batch=2", "--suite", suite, "--json", *QUICK])
    assert {"float32", "torch"} <= json.loads(capsys.readouterr().out)["rows"][0]["libraries"].keys()


def test_random_problems_can_be_run_again_and_plotted(capsys, threads, tmp_path):
    drawn = list(draws.problems(300, seed=1))
    assert drawn == list(draws.problems(300, seed=1)) and len(set(drawn)) == 300
    cli.main(["bench", "--random", "2", "--seed", "5", "--plot", str(tmp_path / "chart.png"), *QUICK])
    printed = capsys.readouterr().out
    assert all(f"--suite {suite} {row}" in printed for suite, row in draws.problems(2, seed=5))
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_stops_the_race_if_it_is_ours_and_is_left_out_if_it_is_a_peers(threads):
    def measure(*results):
        entries = [race.Contestant(name, "", lambda r=result: np.full(3, r)) for name, result in results]
        return report.measure(Heat("row", entries, np.ones(3), 1), 1, 1, 0.001)

    with pytest.raises(ArithmeticError, match="recurra"):
        measure(("recurra", 0), ("sound", 1))
    result = measure(("recurra", 1), ("cheat", 0), ("sound", 1))
    assert set(result["libraries"]) == {"recurra", "sound"}
    assert "cheat () is off by 1.0e+00" in report.line(result, 3)
