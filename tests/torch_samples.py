"""Pairs of modules, ours and torch.nn's, and a way to compare them."""

import copy

import numpy as np
import oracle
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import recurra.torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def pair(name="LSTM", *sizes, dtype=torch.float64, **options):
    torch.manual_seed(0)
    theirs = getattr(nn, name)(*(sizes or (5, 7)), **options).to(dtype)
    return recurra.torch.accelerate(copy.deepcopy(theirs)), theirs


def randn(*shape, dtype=torch.float64, requires_grad=False):
    values = np.random.default_rng(sum(shape)).standard_normal(shape)
    return torch.tensor(values, dtype=dtype, requires_grad=requires_grad)


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def loss(results):
    return sum((each * randn(*each.shape).to(each.dtype)).sum() for each in floats(results))


def results_and_gradients(module, call, *leaves):
    results = call(module)
    needed = [each for each in [*leaves, *module.parameters()] if each.requires_grad]
    return [*floats(results), *torch.autograd.grad(loss(results), needed, materialize_grads=True)]


def assert_alike(ours, theirs, call, *leaves):
    """`call(module)` gives the same results, and gradients of the parameters and `leaves`, for both."""
    oracle.assert_close(*(results_and_gradients(module, call, *leaves) for module in (ours, theirs)))
