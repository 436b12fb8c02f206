"""The functions that a cell's equations can use."""

from collections.abc import Callable

from recurra.cells.graph import Node, Term, apply


def where(condition: Node, chosen: Term, otherwise: Term) -> Node:
    return apply("where", condition, chosen, otherwise)


def sigmoid(x: Node) -> Node:
    return apply("sigmoid", x)


def tanh(x: Node) -> Node:
    return apply("tanh", x)


def softplus(x: Node) -> Node:
    return apply("softplus", x)


def clip(x: Node, low: float, high: float) -> Node:
    """NaN passes, and the gradient is 0 outside the range."""
    return where(x < low, low, where(x > high, high, x))


def relu(x: Node, slope: float = 0.0) -> Node:
    return where(x <= 0, slope * x if slope else 0, x)


def elu(x: Node, alpha: float = 1.0) -> Node:
    negative = x <= 0
    return where(negative, alpha * apply("expm1", where(negative, x, 0)), x)


def softsign(x: Node) -> Node:
    finite = clip(x, -1e18, 1e18)  # infinity would give NaN
    return finite / (1 + where(finite < 0, -finite, finite))


# By name: the function of (x, alpha, beta), and defaults for the parameters that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "tanh": (tanh, ()),
    "logistic": (sigmoid, ()),
    "relu": (relu, (0.0,)),
    "elu": (elu, (1.0,)),
    "softplus": (softplus, ()),
    "softsign": (softsign, ()),
    "hard_sigmoid": (lambda x, alpha, beta: clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "thresholded_relu": (lambda x, alpha: where(x <= alpha, 0, x), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * tanh(beta * x), (1.0, 1.0)),
}
