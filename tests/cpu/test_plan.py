import pytest

from recurra import RNNDescriptor
from recurra.cpu.rnn.plan import Hardware, plans
from recurra.cpu.rnn.stack import Stack


def choose(hidden, steps, batch, threads, algo="auto", directions=1):
    layout = Stack(RNNDescriptor("lstm", hidden, hidden)).forward_layout(0)
    return plans(layout, directions, steps, batch, algo, Hardware(threads, 1 << 20))[0]


@pytest.mark.parametrize("hidden, steps, batch", [(8, 1, 1), (32, 1, 4), (16, 1000, 1)])
def test_small_problems_stay_on_one_thread(hidden, steps, batch):
    assert choose(hidden, steps, batch, 64)[:3] == (False, 1, 1)


@pytest.mark.parametrize("threads", [2, 4, 6, 16, 64])
def test_a_large_problem_uses_every_thread_and_no_more(threads):
    chosen = choose(512, 100, 384, threads, directions=2)
    assert chosen.groups // chosen.turns * chosen.parts * (1 + chosen.together) == threads


def test_one_row_is_not_spread_over_more_threads_than_pay():
    assert 1 < choose(128, 1000, 1, 64).parts <= 16  # 8 or fewer, unless vectors are narrow


def test_algo_decides_the_split():
    assert choose(512, 100, 1, 4, "standard").parts == 1
    assert choose(512, 100, 64, 4, "standard").groups >= 4
    assert choose(512, 100, 64, 4, "persist_static").parts == 4


@pytest.mark.parametrize("threads", [4, 6, 8, 12, 16, 24, 32, 48, 64])
@pytest.mark.parametrize("hidden, batch", [(1024, 1), (1000, 8), (512, 50), (256, 200), (70, 1000)])
def test_the_busiest_thread_has_little_more_than_its_share(hidden, batch, threads):
    layout = Stack(RNNDescriptor("lstm", hidden, hidden)).forward_layout(0)
    chosen, granules = choose(hidden, 100, batch, threads), layout.granules(hidden)
    used = -(-chosen.groups // chosen.turns) * chosen.parts
    rows, units = (
        -(-batch // chosen.groups) * chosen.turns,
        -(-granules // chosen.parts) * layout.granule(hidden),
    )
    assert threads / 2 <= used <= threads
    assert rows * min(units, hidden) * used <= 1.35 * batch * hidden
