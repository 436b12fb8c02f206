"""The back end behind `torch.compile(model, backend="recurra")`.

It works on Dynamo's own graph. `regions` finds the runs of nodes that `rules` can translate into `graph/`,
and `fused` runs each as one job. Any other convolution or recurrent layer runs alone, through `layers`.
The remaining nodes stay just as the model wrote them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from recurra.descriptors import checks
from recurra.torch import explaining
from recurra.torch.compiler import layers, regions
from recurra.torch.compiler.fused import Fused


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """What Dynamo calls with each graph. The one option is `allow_tf32`; Inductor's modes change nothing."""
    for name in options or ():
        checks.choice("an option", name, ("allow_tf32",))
    allow_tf32 = checks.flag("allow_tf32", (options or {}).get("allow_tf32", False))
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))  # Dynamo may still look at its own
    regions.tidy(graph)
    for region in regions.find(graph):
        region.replace_with(Fused(region, allow_tf32))
    layers.run_on_kernels(graph, allow_tf32)
    return explaining.observable(fx.GraphModule(module, graph))
