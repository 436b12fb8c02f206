import json
import os
import pickle
from pathlib import Path

import numpy as np
import oracle
import pytest
import safetensors.numpy
import safetensors.torch
import samples
import torch
from torch.nn.utils import parametrize, prune

import recurra
from recurra import RNN

DATA = Path(__file__).parents[1] / "data"


def assert_same(found, expected):
    assert found.descriptor == expected.descriptor
    np.testing.assert_equal(dict(found.weights), dict(expected.weights))


@pytest.mark.parametrize("structure", ["stack", "joined", "summed", "input_bias", "no_bias"])
@pytest.mark.parametrize(
    "cell, fields", [("gru", {}), ("rnn_tanh", {"dtype": "float64"}), ("lstm", {"proj_size": 3})]
)
def test_shapes_show_the_descriptor(cell, fields, structure):
    rnn = samples.layer(cell, **fields, **samples.STRUCTURES[structure])
    assert_same(RNN.from_weights(rnn.weights, **{"mode": cell} if cell == "rnn_tanh" else {}), rnn)


@pytest.mark.parametrize("module", [torch.nn.RNN, torch.nn.RNNCell])
def test_a_plain_rnns_activation_is_asked_for(module):
    with pytest.raises(ValueError, match="pass mode='rnn_tanh' or mode='rnn_relu'"):
        RNN.from_weights(module(16, 16, nonlinearity="relu").state_dict())


PARAMETRISATIONS = [
    ("parametrize", torch.nn.utils.parametrizations.weight_norm),
    ("parametrize", lambda layer, name: parametrize.register_parametrization(layer, name, torch.nn.Tanh())),
    ("prune", lambda layer, name: prune.l1_unstructured(layer, name, 0.5)),
    ("weight_norm", torch.nn.utils.weight_norm),
    ("spectral_norm", torch.nn.utils.spectral_norm),
]


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("tool, apply", PARAMETRISATIONS)
@pytest.mark.parametrize(
    "bias, names",
    [
        (False, ["weight_ih_l1", "weight_hh_l1"]),
        (False, ["weight_hh_l0", "weight_hh_l1"]),
        (True, ["bias_ih_l0", "bias_hh_l0", "bias_ih_l1", "bias_hh_l1"]),
    ],
)
def test_a_parametrised_layer_never_loads_as_a_smaller_one(tool, apply, bias, names):
    model = torch.nn.ModuleDict({"changed": torch.nn.LSTM(8, 8, 2, bias), "plain": torch.nn.GRU(8, 8)})
    for name in names:
        apply(model["changed"], name)
    with pytest.raises(ValueError, match=f"from which .*{tool} computes a weight"):
        RNN.from_weights(model["changed"].state_dict())
    with pytest.raises(ValueError, match="several recurrent layers"):
        RNN.from_weights(model.state_dict())
    assert RNN.from_weights(model.state_dict(), prefix="plain").descriptor.mode == "gru"


def prefixed(prefix, rnn):
    return {prefix + name: array for name, array in rnn.weights.items()}


@pytest.mark.parametrize("prefix", ["module.encoder.lstm.", "_orig_mod.", "encoder/", "enc_"])
def test_a_layer_is_found_among_others(prefix):
    rnn = samples.layer()
    model = {**prefixed(prefix, rnn), "head.weight": np.zeros(3), "norm.num_batches_tracked": 5}
    assert_same(RNN.from_weights(model), rnn)
    assert_same(RNN(rnn.descriptor, {"epoch": 3, "note": "text", "state_dict": model}), rnn)


def test_several_layers_are_listed_and_one_can_be_chosen():
    model = prefixed("encoder.", samples.layer()) | prefixed("decoder.", samples.layer("gru"))
    with pytest.raises(ValueError, match=r"several.*'decoder\.', 'encoder\.'"):
        RNN.from_weights(model)
    with pytest.raises(ValueError, match="prefix is 'coder'"):
        RNN.from_weights(model, prefix="coder")
    assert_same(RNN.from_weights(model, prefix="decoder"), samples.layer("gru"))


def test_a_cell_modules_weights():
    cell, x = torch.nn.GRUCell(5, 19), samples.normal(3, 5)
    oracle.assert_close(RNN.from_weights(cell.state_dict()).stream(3)(x), cell.double()(oracle.tensors(x)))


def test_unused_missing_and_misshapen_weights_are_named():
    rnn = samples.layer()
    weights = dict(rnn.weights)
    for wrong, message in [
        (samples.layer(num_layers=2).weights, "has weight_ih_l1, .* does not use"),
        (weights | {"weight_hh_l0_orig": 1}, "has weight_hh_l0_orig"),
        ({k: v for k, v in weights.items() if k != "bias_hh_l0"}, "lacks bias_hh_l0"),
        (
            weights | {"weight_ih_l0": weights["weight_ih_l0"].T},
            r"weight_ih_l0'\] has shape \(5, 76\); expected \(76, 5\)",
        ),
        ({"kernel": 1}, "no weight_hh_l0"),
    ]:
        with pytest.raises(ValueError, match=message):
            rnn.with_weights(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_files_of_plain_weights(tmp_path, dtype):
    tensors = {
        name: torch.tensor(array).to(dtype) for name, array in prefixed("rnn.", samples.layer()).items()
    }
    expected = RNN.from_weights(tensors)
    safetensors.torch.save_file(tensors | {"steps": torch.tensor(3)}, tmp_path / "model.bin")
    np.savez_compressed(tmp_path / "model.npz", notes=np.array([{}]), **prefixed("rnn.", expected))
    assert_same(RNN.from_weights(tmp_path / "model.bin"), expected)
    assert_same(RNN.from_weights(str(tmp_path / "model.npz")), expected)


def test_pickles_are_never_opened(tmp_path):
    weights = dict(samples.layer().weights)
    torch.save(weights, tmp_path / "zipped")
    (tmp_path / "plain").write_bytes(pickle.dumps(weights))
    np.savez(tmp_path / "objects.npz", **weights | {"bias_hh_l0": np.array([{}])})
    for name in ("zipped", "plain", "objects.npz"):
        with pytest.raises(ValueError, match="pickle"):
            RNN.from_weights(tmp_path / name)


@pytest.mark.parametrize("cell", samples.CELLS)
def test_save_and_load(tmp_path, cell):
    rnn = samples.layer(cell, num_layers=2, bidirectional="sum", dtype="float64")
    rnn.save(tmp_path / "layer")
    assert_same(recurra.load(tmp_path / "layer"), rnn)
    assert_same(RNN.from_weights(tmp_path / "layer"), rnn)
    assert os.listdir(tmp_path) == ["layer"]


def test_a_file_of_format_1_opens():
    rnn = recurra.load(DATA / "rnn-format-1.safetensors")
    assert_same(rnn, samples.layer("peepholes", 2, 3, proj_size=2, bidirectional=True))


def test_files_of_format_2_open():
    own, small = (recurra.load(DATA / f"{name}-format-2.safetensors") for name in ("own-cell", "int8"))
    plain = samples.layer(recurra.cells.slstm, 3, 4, heads=2, dtype="bfloat16")
    assert_same(RNN(own.descriptor.replace(zoneout=None, recurrent_dropout=None), own.weights), plain)
    assert [round(each.p, 2) for each in own.descriptor.zoneout] == [0.1, 0.2, 0.3, 0.4]
    np.testing.assert_equal(own.descriptor.recurrent_dropout.state, recurra.DropoutDescriptor(0.25, 7).state)
    assert small.descriptor == samples.layer("gru", 3, 4, num_layers=2).quantize().descriptor
    oracle.assert_close(
        small(np.ones((2, 1, 3)))[0][-1, 0], np.array([-0.1306922, 0.3551807, -0.3002588, -0.1304789])
    )


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    samples.layer().save(tmp_path / "layer")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        samples.layer("gru").save(tmp_path / "layer")
    assert_same(recurra.load(tmp_path / "layer"), samples.layer())
    assert os.listdir(tmp_path) == ["layer"]


@pytest.mark.parametrize(
    "header, message",
    [
        (None, "no recurra descriptor"),
        ("{", "damaged recurra metadata"),
        (json.dumps({"format": 99, "kind": "rnn", "descriptor": {}}), "format version 99"),
        (json.dumps({"format": 1, "kind": "rnn", "descriptor": {"mode": "gru"}}), "damaged descriptor"),
    ],
)
def test_wrong_metadata_is_explained(tmp_path, header, message):
    safetensors.numpy.save_file(
        dict(samples.layer().weights), tmp_path / "layer", header and {"recurra": header}
    )
    with pytest.raises(ValueError, match=message):
        recurra.load(tmp_path / "layer")


@pytest.mark.parametrize("kept", [0, 5, 100, -10])
def test_truncated_files_are_explained(tmp_path, kept):
    samples.layer().save(tmp_path / "layer")
    np.savez(tmp_path / "layer.npz", **samples.layer().weights)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:kept])
        with pytest.raises(ValueError, match="not a readable"):
            RNN.from_weights(path)
