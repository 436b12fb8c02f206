"""Converting a model's layers in place."""

import contextlib
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from recurra.descriptors import checks
from recurra.torch.base import (
    Accelerated,
    Frozen,
    accelerated_class,
    change_class,
    counterpart,
    frozen_tensors,
    is_scripted,
    log,
    plain_class,
)
from recurra.torch.dispatch import Dispatching


class _StaysInEvaluation:
    """Stands for a frozen model's `train`, and remembers which parameters `restore` should thaw."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def __call__(self, mode: bool = True) -> nn.Module:
        return type(self.model).train(self.model, False)

    def __getstate__(self) -> dict[str, Any]:
        """The tensors of a copy or a pickle are frozen as these are."""
        tensors = *self.model.parameters(), *self.model.buffers()
        return vars(self) | {
            "frozen": [(each, frozen_tensors[each]) for each in tensors if each in frozen_tensors]
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for tensor, settings in state.pop("frozen", ()):
            frozen_tensors[tensor] = settings
        vars(self).update(state)


def why_left(module: nn.Module) -> str:
    """Why `accelerate` leaves this module to PyTorch; nothing if it is taken, or not of our kinds."""
    kind: Any = type(module)
    if is_scripted(module):
        return "TorchScript has already compiled it; convert the Python model that it came from"
    if isinstance(module, Accelerated) or not (ours := counterpart(kind)):
        return ""
    if shared := (set(dir(ours)) - set(dir(ours.stands_for))).intersection(dir(module)):
        return f"recurra needs its attributes {sorted(shared)}"
    return "" if ours.gains(module) else "its shape gains nothing on recurra's kernels"


def _convert(model: nn.Module) -> str:
    """Change the class of each layer that gains. If none of ours is left in the model, say why."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; expected a torch.nn.Module")
    reasons = Counter[str]()
    for name, module in model.named_modules():
        if reason := why_left(module):
            log.info("leaving %s to PyTorch: %s", name or "the model", reason)
            reasons[reason] += 1
        else:
            change_class(module, accelerated_class)
    if any(isinstance(module, Accelerated) for module in model.modules()):
        return ""
    return "; ".join(f"for {count} module(s), {reason}" for reason, count in reasons.items()) or (
        "the model has no recurrent or convolution module of torch.nn's. If it calls their functions "
        'itself, use torch.compile(model, backend="recurra")'
    )


def _warn(function: str, reason: str) -> None:
    if reason:
        warnings.warn(f"recurra.torch.{function} converted nothing: {reason}", stacklevel=3)


def accelerate[Model: nn.Module](model: Model, *, recompute: bool | None = None) -> Model:
    """Run the model's recurrent layers, and the convolutions that gain, on recurra. In place; returns it.

    Parameters stay the same objects, and each call uses their current values. With `recompute`, training
    keeps far less in memory and runs each layer forward twice. It warns if there is nothing to convert.

    >>> model = accelerate(nn.Sequential(nn.Linear(4, 8), nn.GRU(8, 8)))
    >>> type(model[1])
    <class 'recurra.torch.recurrent.GRU'>
    """
    _warn("accelerate", _convert(model))
    for module in model.modules():
        if recompute is not None and isinstance(module, Dispatching):
            vars(module)["recompute"] = recompute
    return model


def freeze[Model: nn.Module](model: Model, *, allow_tf32: bool = False) -> Model:
    """`accelerate` for inference: layers pack their weights at once, and again after any change to them.

    The model stays in evaluation mode, even after `.train()`, and its parameters stop requiring gradients.
    `allow_tf32` permits faster arithmetic with errors up to 1e-3.

    >>> model = freeze(nn.GRU(4, 8))
    >>> model.train().training, model.weight_hh_l0.requires_grad
    (False, False)
    """
    allow_tf32, reason = checks.flag("allow_tf32", allow_tf32), _convert(model)
    _warn("freeze", reason)
    return _freeze(model, allow_tf32, quantized=False)


def quantize[Model: nn.Module](model: Model) -> Model:
    """`freeze`, with the recurrent layers' weights packed as int8. The parameters do not change.

    Raises ValueError if a recurrent weight is float64, is not finite, or is not on the CPU.

    >>> quantize(nn.GRU(4, 8))(torch.ones(10, 2, 4))[0].shape
    torch.Size([10, 2, 8])
    """
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        is_recurrent = isinstance(module, nn.RNNBase | nn.RNNCellBase | Dispatching)
        for weight in module.parameters() if is_recurrent else ():
            if weight.dtype is torch.float64 or not weight.is_cpu or not weight.isfinite().all():
                raise ValueError(
                    f"{name or 'the model'} has a {weight.dtype} weight on {weight.device}; "
                    "expected finite weights, in float32 or narrower, on the CPU"
                )
    reason = _convert(model)
    if not reason and not any(isinstance(module, Dispatching) for module in model.modules()):
        reason = "only recurrent layers have an int8 form, and the model has none; it is frozen in floats"
    _warn("quantize", reason)
    return _freeze(model, allow_tf32=False, quantized=True)


def _freeze[Model: nn.Module](model: Model, allow_tf32: bool, quantized: bool) -> Model:
    with contextlib.suppress(NotImplementedError):  # the module of an exported program has no modes
        model.eval()
        if not isinstance(model.train, _StaysInEvaluation):
            vars(model)["train"] = _StaysInEvaluation(model)
    for parameter in model.parameters():
        parameter.requires_grad = False
    for tensor in (*model.parameters(), *model.buffers()):
        frozen_tensors[tensor] = Frozen(allow_tf32, quantized)
    for layer in model.modules():
        if isinstance(layer, Accelerated):
            vars(layer).update(_frozen=Frozen(allow_tf32, quantized), _kept=None)
            if not layer._forward_pre_hooks:  # such a hook may compute the weights: then the first call packs
                layer.pack()
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate`, `freeze` or `quantize`. A layer with options that torch.nn lacks keeps its class.

    >>> type(restore(accelerate(nn.GRU(4, 8)))) is nn.GRU
    True
    """
    for tensor in (*model.parameters(), *model.buffers()):
        frozen_tensors.pop(tensor, None)
    for module in model.modules():
        if isinstance(staying := vars(module).get("train"), _StaysInEvaluation):
            del vars(module)["train"]
            for name, parameter in module.named_parameters():
                if name in staying.trainable:
                    parameter.requires_grad = True
        if isinstance(module, Accelerated):
            for name in ("_frozen", "_kept"):
                vars(module).pop(name, None)
            if not module.needs_recurra():
                vars(module).pop("recompute", None)
                change_class(module, plain_class)
    return model
