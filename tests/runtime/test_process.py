"""Living in a process with other threads, forks and signals."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import samples

import recurra
from recurra.runtime import machine, openmp, pool

LAYER = """
    import os, signal, threading, time, numpy as np, samples
    rnn = samples.layer("lstm", 16, 256)
    x = samples.inputs(rnn, 50, 4)
    expected, _ = rnn(x)
"""


@pytest.mark.parametrize("first", ["", "    import torch"])
def test_forked_workers(python, first):
    code = """
    import multiprocessing
    stream = rnn.stream(4)
    def work(_):
        return np.array_equal(rnn(x)[0], expected) and stream(x[0]).shape == (4, 256)
    threading.Thread(target=lambda: [rnn(x) for _ in range(300)]).start()  # forks happen in mid-job
    threading.Thread(target=lambda: [stream(x) for _ in range(300)]).start()
    with multiprocessing.get_context("fork").Pool(3) as workers:
        print(all(workers.map(work, range(12))))
    """
    assert python(first + LAYER + code) == "True"


FORK = """
    def in_a_child(action):
        if not (child := os.fork()):
            signal.alarm(100)
            os._exit(0 if action() else 1)
        print(os.waitpid(child, 0)[1])
"""


def test_a_child_inherits_no_lock_that_another_thread_holds(python):
    code = """
    import functools, sys
    from recurra.runtime import forks
    class Slow:
        lock = forks.Lock()
        @functools.cached_property
        def value(self):
            with self.lock:
                entered.set()
                return os.getpid() != parent or time.sleep(100)
    forks.Slow, parent, entered = Slow, os.getpid(), threading.Event()
    threading.Thread(target=lambda: Slow().value, daemon=True).start()
    entered.wait()
    in_a_child(lambda: Slow().value)
    """
    assert python("    import os, signal, threading, time" + FORK + code) == "0"


@pytest.mark.parametrize("has_flags", [True, False])
def test_a_fork_before_the_import_does_not_wait_for_its_parents_openmp_threads(python, has_flags):
    code = f"""
    import os, pathlib, signal, torch
    torch.ones(1 << 20).exp()
    if not {has_flags}:  # as under gVisor
        read = pathlib.Path.read_bytes
        pathlib.Path.read_bytes = lambda path: b"1 (a) R" + b" 0" * 9 if path.name == "stat" else read(path)
    def borrows():
        import samples
        from recurra.runtime import openmp, pool
        rnn = samples.layer("lstm", 16, 256)
        rnn(samples.inputs(rnn, 50, 4))
        return openmp.default_team() is not pool.own_team()
    """
    assert python(code + FORK + "    in_a_child(lambda: not borrows()); print(borrows())") == "0\nTrue"


def test_a_leased_block_outlives_its_finaliser(python):
    """At exit the finalisers go, while daemon threads may still be inside kernels."""
    code = """
    import weakref
    from recurra.runtime import memory
    array = memory.lease(64 << 20)
    weakref.finalize._registry.clear()
    array[:] = 1
    print(array[-1])
    """
    assert python(code) == "1"


def test_exit_while_daemon_threads_compute(python):
    code = """
    import recurra
    conv, image = recurra.Conv2d(np.ones((16, 1, 3, 3), "f"), padding=1), np.ones((1, 1, 1024, 1024), "f")
    def repeat(call, started):
        while True:
            call()
            started.set()
    for call in (lambda: conv(image), lambda: rnn.vjp(x)[2](expected)):
        threading.Thread(target=repeat, args=(call, started := threading.Event()), daemon=True).start()
        started.wait()
    print("done")
    """
    assert python(LAYER + code) == "done"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
@pytest.mark.parametrize("setting", ["OMP_PROC_BIND=true", "OMP_PLACES=threads", "GOMP_CPU_AFFINITY={},{}"])
def test_openmp_pinning_the_main_thread_leaves_us_every_core(python, setting):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    code = f"""
    import os
    os.sched_setaffinity(0, {cpus})
    import torch, recurra
    from recurra.runtime import pool
    before = set(os.listdir("/proc/self/task"))
    pool.own_team().hire(2, 10**9)
    (worker,) = set(os.listdir("/proc/self/task")) - before
    print(recurra.get_num_threads(), len(os.sched_getaffinity(int(worker))), len(os.sched_getaffinity(0)))
    """
    assert python(code, **dict([setting.format(*cpus).split("=")])) == "2 2 1"


@pytest.mark.parametrize("library", ["", *filter(None, os.environ.get("RECURRA_TEST_OPENMP", "").split(":"))])
def test_pytorchs_threads_run_a_job(python, library):
    """RECURRA_TEST_OPENMP lists libraries, such as LLVM's and Intel's, to put in the place of GCC's."""
    code = """
    import torch
    from recurra.runtime import openmp, pool
    team = openmp.default_team()
    torch.ones(1 << 20).exp()
    assert any(team.stand_in() is team for _ in range(100_000)), "its threads are seen to spin"
    team.stand_in, threads = lambda: team, os.listdir("/proc/self/task")
    assert all(np.array_equal(rnn(x)[0], expected) for _ in range(5))
    print(threads == os.listdir("/proc/self/task"), hasattr(team._library, "__kmpc_fork_call"))
    """
    settings = {"LD_PRELOAD": library, "OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "active"}
    assert python(LAYER + code, **settings) == f"True {bool(library)}"


def test_eight_threads_on_one_layer():
    rnn = samples.layer("lstm", 16, 256, num_layers=2)
    inputs = [samples.normal(20 + seed % 5, 3, 16, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as callers:
        np.testing.assert_equal(list(callers.map(rnn, inputs)), [rnn(x) for x in inputs])


def test_an_interrupt_ends_a_long_call_that_does_not_hold_the_gil(python):
    code = """
    slow = samples.layer("lstm", 1, 1024, num_layers=4, proj_size=1000).prepare()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        slow(np.zeros((400_000, 1, 1), np.float32))  # many minutes of work
    except KeyboardInterrupt:
        print(np.array_equal(rnn(x)[0], expected))
    """
    assert python(LAYER + code) == "True"


def test_idle_workers_sleep(python):
    code = """
    from recurra.runtime import pool
    team = pool.own_team()
    team.hire(3, 10**9)
    states = lambda: [team._words[pool._mailbox(thread)] for thread in (1, 2)]
    while states() != [pool._State.ASLEEP] * 2:
        time.sleep(0.01)
    print(np.array_equal(rnn(x)[0], expected))
    """
    assert python(LAYER + code) == "True"


def test_a_job_finishes_if_the_other_threads_never_come(threads, monkeypatch):
    threads(8)
    rnn = samples.layer("vanilla_gru", 16, 256, algo="persist_static")
    x = samples.inputs(rnn)
    expected = rnn(x)
    absent = pool.Pool()
    monkeypatch.setattr(absent, "_start_worker", lambda: True)
    asked = []
    monkeypatch.setattr(openmp.default_team(), "stand_in", lambda: asked.append(absent) or absent)
    np.testing.assert_equal(rnn(x), expected)
    assert asked


def test_denormals_are_flushed_inside_and_the_callers_mode_is_kept():
    rnn = recurra.RNN.from_weights(
        {"weight_ih": [[1.0]], "weight_hh": [[0.5]]}, mode="rnn_relu", dtype="float32"
    )
    y, _ = rnn(np.eye(140, 1))
    assert y[126, 0] == 2.0**-126 and not y[127:].any()
    assert np.float32(2.0**-126) / np.float32(2) > 0


def test_affinity_limits_the_threads(python):
    code = """
    import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import recurra; recurra.set_num_threads(16); print(recurra.get_num_threads())
    """
    assert python(code) == "1"


@pytest.mark.parametrize(
    "membership, files, quotas",
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "400000 100000"}, [4, 1.5]),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, quotas):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert machine.cpu_quotas(tmp_path) == quotas


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_wrong_thread_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="the thread count is"):
        recurra.set_num_threads(count)


def test_no_framework_is_imported(python):
    code = "import sys; print(sorted({'torch', 'onnx', 'onnxruntime', 'triton'} & set(sys.modules)))"
    assert python(LAYER + "    " + code) == "[]"
