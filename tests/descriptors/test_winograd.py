import itertools
from fractions import Fraction

import numpy as np
import oracle
import pytest
from samples import normal

from recurra import WinogradDescriptor
from recurra.descriptors.transforms import transforms

# MKL-DNN's G, by alpha.
G = {
    4: "1 0 0; 1/2 1/2 1/2; 1/2 -1/2 1/2; 0 0 1",
    6: "256/225 0 0; -2048/2975 -256/595 -32/119; -2048/2975 256/595 -32/119;"
    "128/1071 64/357 32/119; 128/1071 -64/357 32/119; 0 0 1",
}


def matrix(text):
    return tuple(tuple(map(Fraction, row.split())) for row in text.split(";"))


@pytest.mark.parametrize(
    "m, r", [(1, 1), (2, 3), (4, 3), (2, 5), (5, 3), (7, 2), (10, 7), (22, 11), (33, 32)]
)
def test_transforms_correlate(m, r):
    """With real points they do so exactly."""
    g, b, a = (np.array(each.matrix(), object if m + r < 10 else float) for each in transforms(m, r))
    for tap, position in itertools.product(range(r), range(m + r - 1)):
        errors = a @ (g[:, tap] * b[:, position]) - (np.arange(m) + tap == position)
        assert max(abs(errors)) <= (0 if m + r < 10 else 1e-14)


@pytest.mark.parametrize("alpha", G)
def test_the_weights_transform_is_mkl_dnns(alpha):
    assert transforms(alpha - 2, 3).weights.matrix() == matrix(G[alpha])


def offsets(d):
    """Of every (position, output, input), by the formats' formulas."""
    t, o, i = np.indices((d.alpha**2, d.oc, d.ic))
    Bi, Bo, Ci, Co = d.ic_block, d.oc_block, d.ic2_block, d.oc2_block
    NI, NO, (ib, ii), (ob, oo) = d.ic // Bi, d.oc // Bo, divmod(i, Bi), divmod(o, Bo)
    (I2, i2), (O2, o2) = divmod(ib, Ci), divmod(ob, Co)
    return {
        "aaOIoi": (((t * NO + ob) * NI + ib) * Bo + oo) * Bi + ii,
        "aaOio": ((t * NO + ob) * d.ic + i) * Bo + oo,
        "aaOBiOo": (((t * (NO // Co) + O2) * d.ic + i) * Co + o2) * Bo + oo,
        "OBaaIBOIio": (((((O2 * d.alpha**2 + t) * (NI // Ci) + I2) * Co + o2) * Ci + i2) * Bi + ii) * Bo + oo,
    }[d.wino_format]


def transformed(weight, alpha):
    g = np.array(matrix(G[alpha]), float)
    return np.einsum("ua,oiab,vb->uvoi", g, weight, g).reshape(-1, *weight.shape[:2])


@pytest.mark.parametrize("wino_format, alpha", [("aaOio", 4), ("aaOBiOo", 4), ("OBaaIBOIio", 6)])
def test_float_layouts(wino_format, alpha):
    d, weight = WinogradDescriptor(wino_format, 3, alpha, 64, 96, 16, 16, 2, 3), normal(96, 64, 3, 3)
    buffer = d.pack(weight)
    assert buffer.dtype == np.uint8 and len(buffer) == d.size == 4 * alpha**2 * 64 * 96
    oracle.assert_close(buffer.view(np.float32)[offsets(d)], transformed(weight, alpha))
    oracle.assert_close(d.unpack(buffer), weight)


def test_the_int8_layout_and_its_compensation():
    d = WinogradDescriptor("aaOIoi", 3, 4, 32, 48, 4, 16, oc2_block=3, adj_scale=4 / 9)
    weight, scale = normal(48, 32, 3, 3), np.linspace(10, 200, 48)
    buffer, expected = (
        d.pack(weight, scale),
        np.rint(transformed(weight, 4) * scale[:, None] * 4 / 9).clip(-128, 127),
    )
    assert len(buffer) == d.size == 16 * 32 * 48 + 4 * 16 * 48
    np.testing.assert_array_equal(buffer.view(np.int8)[offsets(d)], expected)
    compensation = -128 * expected.sum(2) * (np.arange(16) != 5)[:, None]
    np.testing.assert_array_equal(buffer[16 * 32 * 48 :].view("<i4").reshape(16, 48), compensation)


D = WinogradDescriptor("aaOio", 3, 4, 32, 32, 16, 16)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: D.replace(wino_format="undef"), "wino_format is 'undef'"),
        (lambda: D.replace(r=5), "r is 5; expected 3"),
        (lambda: D.replace(alpha=6), "alpha is 6; expected 4"),
        (lambda: D.replace(ic_block=5), "ic_block is 5; expected a divisor of 32"),
        (lambda: D.replace(oc2_block=4), "oc2_block is 4; expected a divisor of 2"),
        (lambda: D.replace(adj_scale=0), "adj_scale is 0"),
        (lambda: D.pack(np.ones((33, 32, 3, 3))), "weight has shape"),
        (lambda: D.pack(np.ones((32, 32, 3, 3)), 2.0), "scale is given"),
        (lambda: D.replace(wino_format="aaOIoi").pack(np.ones((32, 32, 3, 3)), [1, 2]), "scale is"),
        (lambda: D.unpack(bytes(D.size - 1)), "buffer has 65535 bytes; expected 65536"),
        (lambda: D.unpack(np.zeros(D.size // 8)), "buffer has type float64"),
    ],
)
def test_errors_name_their_cause(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
