"""What all of our modules share: freezing, and going back to torch.nn's class."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils.weak import WeakIdKeyDictionary

from recurra.runtime import machine
from recurra.torch.tensors import TYPES as TYPES
from recurra.torch.tensors import to_array as to_array

log = logging.getLogger("recurra")
declined: ContextVar[list[str] | None] = ContextVar("declined", default=None)
PLAIN = (Tensor, nn.Parameter)


_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # the newest PyTorch has no tracer


def _has_function_mode() -> bool:
    """Other than that of `torch.set_default_device`, which changes no layer."""
    return any([type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()])


def is_watched() -> bool:
    """A function mode or forward-mode differentiation is on. PyTorch's tensor guards notice neither."""
    return forward_ad._current_level >= 0 or (_function_modes() > 0 and _has_function_mode())


def is_tracing() -> bool:
    """torch.jit.trace or a mode follows the operators that run."""
    if torch.compiler.is_compiling():
        return False
    return _is_jit_tracing() or _dispatch_modes() > 0 or (_function_modes() > 0 and _has_function_mode())


def threads() -> int:
    return min(torch.get_num_threads(), machine.available_cpus())


def is_transformed() -> bool:
    """Inside vmap, torch.func or forward-mode differentiation, which need ordinary operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recorded() -> bool:
    """A compiler is recording the operators that run, so our work has to be one."""
    return torch.compiler.is_compiling()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Inside torch.export. Where PyTorch 2.11 compiles the call below, it takes it to be true."""
    return torch.compiler.is_exporting()


def is_exported() -> bool:
    """The result must run without recurra, or is followed by something that knows only PyTorch's."""
    if torch.compiler.is_compiling():
        return torch.onnx.is_in_onnx_export()
    return is_tracing()


def is_ordinary() -> bool:
    """None of the above, and no autocast."""
    return not (
        torch.compiler.is_compiling()
        or _dispatch_modes()
        or torch._C._are_functorch_transforms_active()
        or is_watched()
        or _is_jit_tracing()
        or torch.is_autocast_enabled("cpu")
    )


def without_kernel(*tensors: Any, any_type: bool = False) -> str:
    """Why no kernel takes these tensors, or nothing."""
    dtype = getattr(tensors[0], "dtype", None)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            return f"an argument is a {type(tensor).__name__}, not a tensor"
        if not tensor.is_cpu:
            return f"there is no kernel for the device {tensor.device}"
        if tensor.dtype is not dtype:
            return f"the types {dtype} and {tensor.dtype} are mixed"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "there is no kernel for a sparse, nested or MKL-DNN tensor"
        if torch.compiler.is_compiling():
            continue
        if type(tensor) not in PLAIN:
            return f"there is no kernel for a {type(tensor).__name__}"
        if torch._C._has_storage(tensor) and not tensor.data_ptr() and tensor.numel():
            return "a tensor's storage has been freed"
    return "" if any_type or dtype in TYPES else f"there is no kernel for {dtype}"


def fall_back(subject: str, reason: object) -> None:
    """Tell the log, and `explain`, why kernels have declined a call."""
    log.info("%s runs on PyTorch's operations: %s", subject, reason)
    if (reasons := declined.get()) is not None:
        reasons.append(str(reason))


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def needs_slow_backward(gradients: Sequence[Tensor | None]) -> bool:
    """Whether this backward pass is itself differentiated, or batched by vmap."""
    batched = any([each is not None and not torch._C._has_storage(each) for each in gradients])
    return torch.is_grad_enabled() or batched or is_transformed()


def differentiate_slowly(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """A backward pass by autograd over `function`, which does the forward pass in ordinary operations."""
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # one tensor passed twice has two gradients
        pairs = [
            pair
            for pair in zip(function(*inputs), gradients, strict=True)
            if pair[1] is not None and pair[0].requires_grad
        ]
    if not pairs:
        return [None] * len(inputs)
    results, given = zip(*pairs, strict=True)
    asked = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(results, asked, given, create_graph=higher, allow_unused=True))
    return [next(found) if is_needed else None for is_needed in needed]


class Frozen:
    """What `freeze` or `quantize` asked of a module."""

    packed: Any = None
    allow_tf32 = quantized = False

    def __init__(self, allow_tf32: bool, quantized: bool) -> None:
        self.allow_tf32, self.quantized = allow_tf32, quantized

    def __getstate__(self) -> dict[str, Any]:
        return {"allow_tf32": self.allow_tf32, "quantized": self.quantized}


frozen_tensors: Any = WeakIdKeyDictionary()  # their `Frozen`; a compiler sees tensors, but no modules


def frozen_settings(tensors: Sequence[Tensor]) -> Frozen | None:
    """What all of these parameters and buffers were frozen with, if they all were."""
    found = [frozen_tensors.get(each) for each in tensors]
    if not (found and all(found)):
        return None
    return Frozen(all([each.allow_tf32 for each in found]), all([each.quantized for each in found]))


class Accelerated(nn.Module):
    """Comes before torch.nn's class in a module's method order, and after any class of the user's."""

    stands_for: ClassVar[type[nn.Module]]
    _frozen: Frozen | None = None
    _kept: Any = None  # packed weights, as a `Kept`

    @staticmethod
    def gains(module: Any) -> bool:
        """Whether `accelerate` should convert this module of torch.nn's class."""
        return True

    def needs_recurra(self) -> bool:
        """Whether it computes something that torch.nn's class cannot."""
        return False

    def pack(self) -> None:
        """Pack a frozen module's weights now, if that does not depend on the input's shape."""

    def tensor(self, name: str) -> Any:
        found = self._parameters.get(name)
        return getattr(self, name) if found is None else found  # a parametrisation computes it

    def fall_back(self, reason: object) -> None:
        if not torch.compiler.is_compiling():
            fall_back(type(self).__name__, reason)

    def as_fx_node(self, proxy: torch.fx.Proxy, *arguments: Any, **keywords: Any) -> Any:
        """torch.fx keeps torch.nn's modules whole, and should keep these so too."""
        tracer: Any = proxy.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (proxy, *arguments), keywords)

    def _repack(self) -> None:
        vars(self).pop("_kept", None)
        if self._frozen:
            self._frozen.packed = None

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        self._repack()
        return super()._apply(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self._repack()
        super()._load_from_state_dict(*arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        return super().train(False if self._frozen else mode)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles source, so it gets a twin of torch.nn's class with the same parameters."""
        if self.needs_recurra():
            raise RuntimeError(f"TorchScript cannot express the options of {self}; use torch.export")
        twin = object.__new__(plain_class(type(self)))
        twin.__dict__.update(
            {name: value for name, value in vars(self).items() if name not in ("_frozen", "_kept")}
        )
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(protocol)
        converted_from = vars(type(self)).get("converted_from")  # such a class has no name to be pickled by
        return (_new_converted, (converted_from,), *reduced[2:]) if converted_from else reduced


def _new_converted(original: Any) -> nn.Module:
    return object.__new__(accelerated_class(original))


@functools.cache
def counterpart(theirs: Any) -> type[Accelerated] | None:
    subclasses, found = Accelerated.__subclasses__(), None
    while subclasses and not found:
        candidate = subclasses.pop()
        subclasses += candidate.__subclasses__()
        if "stands_for" in vars(candidate) and issubclass(theirs, candidate.stands_for):
            found = candidate
    return found


@functools.cache
def accelerated_class(theirs: Any) -> type[nn.Module]:
    """The class that a module of this one takes; itself if there is nothing to convert."""
    ours = counterpart(theirs)
    if ours is None or issubclass(theirs, Accelerated):
        return theirs
    if theirs is ours.stands_for:
        return ours
    return type(theirs.__name__, (theirs, ours), {"converted_from": theirs, "__module__": theirs.__module__})


def plain_class(ours: type[nn.Module]) -> type[nn.Module]:
    return vars(ours).get("converted_from") or vars(ours).get("stands_for") or ours


def change_class(module: nn.Module, change: Callable[..., type[nn.Module]]) -> None:
    current = type(module)
    if not parametrize.is_parametrized(module):
        module.__class__ = change(current)
    elif (base := change(current.__bases__[0])) is not current.__bases__[0]:
        # A parametrisation puts a class of its own on top, and expects to find it there.
        module.__class__ = type(current.__name__, (base,), dict(vars(current)))
