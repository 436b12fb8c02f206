"""Packed copies stay current, and tensors stay resizable."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.torch.kept import Kept
from recurra.torch.tensors import allocator, to_array


def is_used(kept, tensors):
    recording = Recording(1)
    with kept.checking(recording):
        pass
    slots = kept.slots(tensors)
    return slots is not None and not PreparedCall(recording).run(*slots)


def one_changed(weight):
    changed = weight.detach().clone()
    changed[100, 100] += 1
    return changed


CHANGES = {
    "one number in place": lambda w: w.copy_(one_changed(w)),
    "all through data": lambda w: (w.data.neg_(), w)[1],
    "another tensor": one_changed,
    "new data": lambda w: (setattr(w, "data", one_changed(w)), w)[1],
    "transposed data": lambda w: (setattr(w, "data", w.data.T), w)[1],
    "sliced data": lambda w: (setattr(w, "data", w.data[:100]), w)[1],
    "negative view": torch._neg_view,
    "freed": lambda w: (w.untyped_storage().resize_(0), w)[1],
    "none": lambda w: None,
    "sparse": lambda w: w.to_sparse(),
    "meta": lambda w: w.to("meta"),
}


@pytest.mark.parametrize("may_sample", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once(change, may_sample):
    bias, weight = torch.randn(3), nn.Parameter(torch.randn(200, 200), requires_grad=False)
    kept = Kept([bias, weight], lambda: "packed", may_sample)
    assert is_used(kept, [bias, weight]) and not is_used(kept, [bias])
    assert not is_used(kept, [bias, CHANGES[change](weight)])


@pytest.mark.parametrize("may_sample", [False, True])
def test_equal_weights_need_no_packing(may_sample):
    weight = torch.randn(200, 200)
    kept = Kept([weight], lambda: "packed", may_sample)
    with torch.inference_mode():
        assert is_used(kept, [weight]) and is_used(kept, [weight.clone()])
    assert is_used(kept, [weight.mul_(1)]) and is_used(kept, [weight])
    assert copy.deepcopy(kept) is None and pickle.loads(pickle.dumps(kept)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_array_shares_memory_and_leaves_the_storage_resizable(dtype):
    tensor = torch.arange(24.0).to(dtype).reshape(4, 6).T[1:, ::2]
    np.testing.assert_array_equal(to_array(tensor).astype("f"), tensor.tolist())
    to_array(tensor)[0, 1] = -1
    assert tensor[0, 1] == -1 and tensor.untyped_storage().resizable()


HOLDERS = {
    "tensor": lambda y: y,
    "view": lambda y: y[1:],
    "storage": lambda y: y.untyped_storage(),
    "array": lambda y: y.numpy(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_large_output_is_reused_only_when_nothing_holds_it(holder):
    new = allocator(Layout.dense((3, 100_003 + len(holder)), "float32"))
    address = new().data_ptr()
    other = torch.empty_like(y := new())
    assert y.data_ptr() == address != other.data_ptr() and y.untyped_storage().resizable()
    held = HOLDERS[holder](y)
    del y
    assert new().data_ptr() != address and held is not None


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(8), torch.Tensor.numpy]
)
def test_an_output_that_was_shared_resized_or_locked_is_not_reused(spoil):
    new = allocator(Layout.dense((400_001,), "float32"))
    spoil(new())
    storage = new().untyped_storage()
    assert storage.resizable() and not storage.is_shared() and storage.nbytes() == 1_600_004
