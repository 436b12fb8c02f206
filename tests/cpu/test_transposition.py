import numpy as np
import pytest
import samples

from recurra.cpu.transposition import transpose
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address
from recurra.runtime.recording import Recording


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (37, 5), (32, 128), (35, 150)])
def test_every_number_moves_and_no_other(dtype, shape):
    recording, source = Recording(2), samples.normal(*shape, dtype=dtype)
    given = recording.input("source", Layout.dense(shape, dtype))
    transpose(recording, recording.output("result", Layout.dense(shape[::-1], dtype)), given)
    padded = np.zeros((shape[1] + 2, shape[0]), dtype)
    PreparedCall(recording).run(address(source), address(padded[1:]))
    assert np.array_equal(padded, np.pad(source.T, ((1, 1), (0, 0))))
