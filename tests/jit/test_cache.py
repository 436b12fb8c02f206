import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from recurra.jit import cache

RUN = """
    import logging, sys, samples
    logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)
    rnn = samples.layer("rnn_tanh", 2, 3)
    print("result", rnn(samples.inputs(rnn))[0].sum())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def result(output):
    return output.splitlines()[-1]


def test_four_processes_fill_a_cache_that_the_next_reuses_or_repairs(folder, python):
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(python, [RUN] * 4))
    warm = python(RUN)
    assert "compiled" in "".join(outputs) and "compiled" not in warm
    for entry in cache.entries():
        entry.write_bytes(entry.read_bytes()[:-100])
    repaired = python(RUN)
    assert "compiled" in repaired
    assert len(set(map(result, [*outputs, warm, repaired]))) == 1


def test_another_target_does_not_use_these_entries(folder, python):
    python(RUN)
    before = len(cache.entries())
    assert "for generic" in python(RUN, RECURRA_ISA="generic")
    assert len(cache.entries()) == 2 * before


def test_an_entry_under_another_key_is_not_read(folder):
    cache.write("one", b"code")
    assert cache.read("one") == b"code"
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert cache.read("two") is None


@pytest.mark.parametrize("what, mode", [(".", 0o777), (".", 0o770), ("key.kernel", 0o666)])
def test_what_others_can_write_is_not_read(folder, what, mode):
    cache.write("key", b"code")
    (folder / what).chmod(mode)
    assert cache.read("key") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("what", [".", "key.kernel"])
def test_what_another_user_owns_is_not_read(folder, what):
    cache.write("key", b"code")
    os.chown(folder / what, 12345, -1)
    assert cache.read("key") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(folder, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    cache.write("key", b"code")
    assert not list(folder.iterdir())


def test_what_was_used_longest_ago_is_dropped(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 5000)
    monkeypatch.setattr(cache, "_bytes_until_trim", 0)
    for age, key in enumerate("dcba", 1):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (0, 10**9 - age))
    for name in ("notes.txt", ".recurra-killed.draft"):
        (folder / name).write_bytes(bytes(9000))
        os.utime(folder / name, (0, 0))
    assert cache.read("a")
    cache.write("e", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "e", "notes"]


@pytest.mark.parametrize("chosen", ["", "~/kernels"])
def test_a_layer_runs_for_a_user_without_a_home(python, tmp_path, chosen):
    homeless = f"""
    import os, pwd
    os.chdir({str(tmp_path)!r})
    for name in ("HOME", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    pwd.getpwuid = {{}}.__getitem__
    """
    output = python(
        homeless + RUN + "    import recurra.cli; recurra.cli.main(['info'])", RECURRA_CACHE_DIR=chosen
    )
    assert result(python(RUN)) in output and "none (0 kernels" in output
    assert not list(tmp_path.iterdir())


def test_a_layer_runs_where_no_cache_can_be_made(folder, python):
    folder.write_text("a file, not a folder")
    assert result(python(RUN)).startswith("result")
