"""ONNX Runtime's session, with our kernels inside `run`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession as TheirSession  # callers may put ours in its place

from recurra.descriptors import checks
from recurra.onnx import lowering, repairs
from recurra.onnx.explanation import Explanation
from recurra.onnx.files import ModelFile, Source
from recurra.onnx.model import Model, scopes
from recurra.onnx.options import CPU, Options, entry
from recurra.onnx.plan import log
from recurra.onnx.planner import Planner

_REMOTE = "AzureExecutionProvider"  # it takes only operators of its own
_LARGEST = 1 << 30  # bytes of external data: the parts are serialised, and protobuf stops at 2 GiB
_LAYERS = {name.rpartition(".")[2] for name in lowering.LAYERS}


def _is_ort_format(model: Source, options: Any) -> bool:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".ort":
        return True
    return entry(options, "session.load_model_format") == "ORT" or (
        isinstance(model, bytes) and model[4:8] == b"ORTM"
    )


def _in_native_order(x: Any) -> Any:
    """ONNX Runtime would read swapped bytes as they lie."""
    return x.astype(x.dtype.newbyteorder("=")) if isinstance(x, np.ndarray) and not x.dtype.isnative else x


def _check_providers(providers: Sequence[Any] | None) -> None:
    names = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
    if others := [name for name in names if name not in (CPU, _REMOTE)]:
        raise ValueError(f"it runs on {others[0]}")


class InferenceSession(TheirSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, whose `run` gives regions of the graph to recurra's kernels.

    >>> import numpy, onnx.parser
    >>> model = onnx.parser.parse_model(
    ...     '<ir_version: 8, opset_import: ["": 17]> relu (float[n] x) => (float[n] y) { y = Relu(x) }'
    ... )
    >>> InferenceSession(model).run(None, {"x": numpy.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]

    Args:
        path_or_bytes: An ONNX file's path, its bytes, or a `ModelProto`.
        take: "auto" takes a region where that is expected to pay, and "all" every node that has a kernel.
        allow_tf32: Whether float32 layers may use faster products that are about as exact as TF32.

    Raises:
        ValueError: The file is cut short or is not ONNX, or its external data lies outside its folder.
    """

    _planner: Planner | None = None
    _reason = ""  # why there is no planner

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        take: str = "auto",
        allow_tf32: bool = False,
        **keywords: Any,
    ) -> None:
        takes_all = checks.choice("take", take, ("auto", "all")) == "all"
        allow_tf32 = checks.flag("allow_tf32", allow_tf32)
        folder = entry(sess_options, "session.model_external_initializers_file_folder_path") or "."
        file = None if _is_ort_format(path_or_bytes, sess_options) else ModelFile(path_or_bytes, folder)
        if file and any(map(repairs.is_refused, file.model.graph.node)):
            repairs.make_acceptable(path_or_bytes := file.with_external_data())
        try:
            _check_providers(providers)
            self._options = Options(sess_options, providers, provider_options, keywords)
            model, external = self._read(file, takes_all)
            del file  # it holds a second copy of the weights
            self._options.replace_initializers(model, external)
            planner = Planner(model, self._options, takes_all, allow_tf32)
            _check_providers(planner.survey.session.get_providers())
        except Exception as error:  # ONNX Runtime's have no common base, and it raises its own again below
            self._reason = str(error)
            log.info("the whole model stays with ONNX Runtime: %s", error)
        else:
            self._planner, self._model = planner, model
            self._output_names = frozenset(model.outputs)
            return
        if isinstance(path_or_bytes, onnx.ModelProto):
            path_or_bytes = path_or_bytes.SerializeToString()
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **keywords)

    def _read(self, file: ModelFile | None, takes_all: bool) -> tuple[Model, dict[str, onnx.TensorProto]]:
        """The model and its external initializers. A ValueError says why it stays whole."""
        options = self._options.copy()
        if not file:
            raise ValueError("it is in ONNX Runtime's own format")
        operators = {node.op_type for scope in scopes(file.model.graph) for node in scope[-1].node}
        if not takes_all and operators.isdisjoint(_LAYERS):
            raise ValueError("it has no recurrent node and no convolution")
        if options.enable_profiling or options.optimized_model_filepath:
            raise ValueError("the options ask for its profile or its optimised file")
        if file.external_bytes > _LARGEST:
            raise ValueError(f"it has more than {_LARGEST >> 30} GiB of external data")
        external = file.external_initializers()
        return Model(file.with_external_data(may_lack=True)), external

    def __getattr__(self, name: str) -> Any:
        """ONNX Runtime loads the whole model only when one of its own methods first needs it."""
        if self._planner and name.startswith("_") and not name.startswith("__") and "_sess" not in vars(self):
            self.__dict__.update(vars(self._planner.whole()) | vars(self))
        return object.__getattribute__(self, name)

    @property
    def _described(self) -> Any:
        """A session that knows the model's metadata."""
        return self._planner.survey.session if self._planner else super()

    def get_inputs(self) -> Any:
        if planner := self._planner:
            return planner.survey.session.get_inputs()[: len(planner.inputs)]
        return super().get_inputs()

    def get_outputs(self) -> Any:
        if planner := self._planner:
            return planner.survey.session.get_outputs()[: len(self._model.outputs)]
        return super().get_outputs()

    def get_modelmeta(self) -> Any:
        return self._described.get_modelmeta()

    def get_providers(self) -> Any:
        return self._described.get_providers()

    def get_provider_options(self) -> Any:
        return self._described.get_provider_options()

    def get_session_options(self) -> Any:
        return self._options.copy() if self._planner else super().get_session_options()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        super().set_providers(providers, provider_options)
        try:
            _check_providers(super().get_providers())
        except ValueError as error:
            self._planner, self._reason = None, str(error)

    @property
    def nodes_taken(self) -> tuple[str, ...]:
        """The names of the nodes that ran on recurra's kernels in the latest run.

        Before the first run, they are those that inputs of a moderate size would give.
        """
        plan = self._planner and (self._planner.latest or self._planner.guess())
        return tuple(dict.fromkeys(node.name for node in plan.taken)) if plan else ()

    def explain(self, input_feed: Mapping[str, Any], runs: int = 5) -> Explanation:
        """Time some runs. Print the result to see the regions, their shares, and what stayed behind."""
        self.run(None, input_feed)
        if not (planner := self._planner):
            return Explanation.of_whole(self._reason)
        values = planner.dense(input_feed)
        if values is None or not (plan := planner.latest):
            return Explanation.of_whole(planner.failure or "the feeds are not one NumPy array for each input")
        return Explanation.of(plan, [plan.seconds(values.copy(), planner.threads) for _ in range(runs)])

    def time_in_our_nodes(self, input_feed: Mapping[str, Any]) -> float:
        """The share of one run's time that recurra's regions have; 0 if it goes to ONNX Runtime whole."""
        return self.explain(input_feed, runs=1).our_share

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs named, or all of them."""
        if (
            (planner := self._planner)
            and (not output_names or self._output_names.issuperset(output_names))
            and not (run_options and self._model.optional_inputs)  # an adapter there can replace initializers
            and (results := planner.run(output_names or self._model.outputs, input_feed, run_options))
            is not None
        ):
            return results
        feeds = {name: _in_native_order(x) for name, x in input_feed.items()}
        return super().run(output_names, feeds, run_options)
