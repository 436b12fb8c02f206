"""Starting ONNX Runtime's sessions for parts of a model, under the user's options for all of it."""

from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import InferenceSession as TheirSession  # callers may put ours in its place
from onnxruntime.capi import _pybind_state as native

from recurra.onnx.model import PLAIN_ELEMENTS, Model, scopes, untyped

# What a session is for: the whole model, turns between our regions, or learning a model's types or shapes
Purpose = Literal["whole", "part", "types", "shapes"]

CPU = "CPUExecutionProvider"
_BUILT_IN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_OPSET = helper.make_opsetid("", 13)
_SILENT = 4  # a level of logging; errors still come as exceptions


def entry(options: Any, key: str) -> str:
    """A configuration entry, or "" if there is none."""
    try:
        return options.get_session_config_entry(key) if options else ""
    except RuntimeError:
        return ""


def _has_custom_operators(model: onnx.ModelProto) -> bool:
    known = _BUILT_IN_DOMAINS | {function.domain for function in model.functions}
    graphs = [*(scope[-1] for scope in scopes(model.graph)), *model.functions]
    return any(node.domain not in known for graph in graphs for node in graph.node)


class Options:
    """`given` are the user's `SessionOptions`, or None."""

    def __init__(self, given: Any, providers: Any, provider_options: Any, keywords: dict[str, Any]) -> None:
        self._given, self._providers, self._keywords = given, (providers, provider_options), keywords
        empty = helper.make_model(
            helper.make_graph([], "empty", [], []), ir_version=4, opset_imports=[_OPSET]
        )
        # Only a session can copy options. This one is never initialised.
        self._holder = native.InferenceSession(
            given or onnxruntime.SessionOptions(), empty.SerializeToString(), False, False
        )
        self.threads: int = self.copy().intra_op_num_threads

    def copy(self) -> Any:
        """As they were when the user made the session, apart from libraries of custom operators."""
        return self._holder.session_options

    def start(self, model: onnx.ModelProto, purpose: Purpose) -> Any:
        options = self.copy()
        if _has_custom_operators(model):
            options = self._given
        elif purpose in ("types", "shapes"):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # it runs Shape nodes first
            options.enable_cpu_mem_arena, options.enable_mem_pattern = True, False
            options.log_severity_level = _SILENT
            if purpose == "types":
                options.intra_op_num_threads = 1
        elif purpose == "part":
            options.log_severity_level = _SILENT
            if not entry(options, "session.force_spinning_stop"):
                options.add_session_config_entry("session.force_spinning_stop", "1")  # our threads come next
        return TheirSession(model.SerializeToString(), options, *self._providers, **self._keywords)

    def replace_initializers(self, model: Model, external: dict[str, onnx.TensorProto]) -> None:
        """Give the model the values that the options have for its initializers.

        Options cannot be asked for those. So a model of empty initializers shows which come out full.
        `external` are the initializers with external data, as the file declares them.
        """
        if self._given is None:
            return
        try:
            self._read_initializers(model)
        except Exception:  # the options supply external data, and insist that every model has a use for it
            model.external = external
            self._read_initializers(model)

    def _read_initializers(self, model: Model) -> None:
        elements = {name: tensor.data_type for name, tensor in model.tensors.items()}
        elements |= {
            name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in model.weights.items()
        }
        names = [name for name in model.replaceable if elements[name] in PLAIN_ELEMENTS]
        probe = model.part([], [], untyped(names), [])
        del probe.functions[:]
        empty = [name for name in names if name not in model.external]
        probe.graph.initializer.extend(helper.make_tensor(name, elements[name], [0], []) for name in empty)
        if names:
            for name, value in zip(names, self.start(probe, "types").run(names, {}), strict=True):
                if value.size:
                    model.store(name, numpy_helper.from_array(np.asarray(value)))
