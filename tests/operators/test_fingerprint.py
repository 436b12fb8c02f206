import numpy as np
import pytest

from recurra.cpu.conversion import conversion
from recurra.jit.compiler import kernel
from recurra.operators.fingerprint import CHANGED, Fingerprint, checking
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording


class Job:
    """Copies one number, if the arrays are as they were."""

    def __init__(self, arrays, may_sample=False, cycles=100, threads=1):
        self.addresses, sizes = [address(each) for each in arrays], [each.nbytes for each in arrays]
        self.fingerprint, recording = Fingerprint(self.addresses, sizes, threads), Recording(threads)
        arguments = {"result": recording.slot("y", 4, is_written=True), "each": 1}
        arguments |= {"source": recording.constant(np.ones(1, np.float32)), "size": 1}
        with checking(recording, sizes, may_sample):
            recording.add(kernel(conversion, "float32", "float32"), arguments, cycles=cycles)
        self.call = PreparedCall(recording)

    def notices(self, is_checked=True):
        y = np.zeros(1, np.float32)
        outcome = self.call.run(address(y), self.fingerprint.address * is_checked, *self.addresses)
        assert (outcome, y[0]) in ((0, 1), (CHANGED, 0))
        return outcome == CHANGED


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_every_byte_is_covered(guard_pages):
    arrays = [np.zeros(size, np.uint8) for size in (0, 1, 6, 255, 256, 257, 700)]
    job = Job(arrays)
    for array in arrays:
        for index in range(0, len(array), 1 if len(array) < 10 else 2):
            array[-1 - index] = 1 << index % 8
            assert job.notices()
            array[-1 - index] = 0
    assert not job.notices()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_changes_that_a_linear_sum_misses(dtype):
    array = draw(256 // np.dtype(dtype).itemsize).astype(dtype)
    original, job = array.copy(), Job([array])
    for first in range(len(array)):
        for second in range(first):
            for values in (-original[[first, second]], original[[second, first]]):
                array[[first, second]] = values
                assert job.notices() == (array != original).any()
            array[:] = original
    for changed in (-original, original[::-1], 2 * original, np.roll(original, 8)):
        array[:] = changed
        assert job.notices() and not job.notices(is_checked=False)


def test_threads_share_a_large_check(threads):
    arrays = [draw(5), draw(300_001)]
    job = Job(arrays, threads=3)
    assert job.call.threads == 3 and not job.notices()
    for array, index in [(arrays[0], 4), *((arrays[1], index) for index in range(0, 300_001, 12_500))]:
        array[index] *= -1
        assert job.notices() and not job.fingerprint.matches(job.addresses, 2)
        array[index] *= -1
    assert job.fingerprint.matches(job.addresses, 2)


def test_a_sample_sees_whole_updates_at_once_and_others_in_time():
    sparse = np.zeros(50_000, np.float32)
    sparse[31_234] = 1
    arrays = [draw(64_000), draw(7), sparse, draw(1000)]
    job = Job(arrays, may_sample=True)
    for array in arrays * 5:
        assert not job.notices()
        array *= 2
        assert job.notices()
        array /= 2
    for index in (100, 33_333, 63_999):
        arrays[0][index] *= -1
        assert 0 < sum(job.notices() for _ in range(1000 // 3)) < 3
        arrays[0][index] *= -1


def test_a_long_job_checks_everything():
    array = draw(64_000)
    job = Job([array], may_sample=True, cycles=10**7)
    array[33_333] = 0
    assert all(job.notices() for _ in range(5))
