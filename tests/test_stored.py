"""What version 0.1 stored still loads, and gives the results that it gave."""

import pickle

import numpy as np
import pytest
import torch
from stored import FOLDER

import recurra.torch

RESULTS = dict(np.load(FOLDER / "results.npz"))
pytestmark = pytest.mark.filterwarnings("ignore")


def names(pattern):
    return [path.stem for path in sorted(FOLDER.glob(pattern))]


def assert_same(name, call, as_input=torch.tensor, tolerance=5e-6):
    x = RESULTS["images" if "images" in name or "conv" in name else "steps"]
    y = call(as_input(np.moveaxis(x, 1, -1) if "nhwc" in name else x))
    y = y[0] if isinstance(y, tuple) else y
    found = np.array(y.tolist())
    assert np.linalg.norm(found - RESULTS[name]) < tolerance * np.linalg.norm(RESULTS[name])


@pytest.mark.parametrize("name", names("*.pt"))
def test_models(name):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    assert_same(name, model)
    assert_same(name, pickle.loads(pickle.dumps(model)))
    if "frozen" in name or "quantised" in name:
        assert not any(module.training for module in model.train().modules())
    recurra.torch.restore(model)
    assert_same(name, model, tolerance=3e-2 if "quantised" in name else 5e-6)
    assert [name for name, each in model.named_parameters() if not each.requires_grad] in ([], ["0.bias"])
    assert (b"recurra" in pickle.dumps(model)) == ("own-cell" in name or "extended" in name)


@pytest.mark.parametrize("name", names("*.pt2"))
def test_exported_programs(name):
    assert_same(name, torch.export.load(FOLDER / f"{name}.pt2").module())


@pytest.mark.parametrize("name", names("rnn*.pickle"))
def test_layers(name):
    assert_same(name, pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), np.asarray)


def test_loading_needs_no_import_first(python):
    code = f"""
    import pickle, torch
    print(type(pickle.load(open(r"{FOLDER}/rnn.pickle", "rb"))).__name__)
    print(type(torch.load(r"{FOLDER}/frozen-images.pt", weights_only=False)[2]) is torch.nn.ReLU)
    """
    assert python(code).split() == ["RNN", "True"]
