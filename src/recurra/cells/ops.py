"""The functions that a cell's equations can use. Each takes the cell's values, or plain numbers."""

from collections.abc import Callable

from recurra.cells.expression import Expression, Term, apply, number

__all__ = [
    "abs",
    "clip",
    "elu",
    "exp",
    "expm1",
    "hard_sigmoid",
    "layer_norm",
    "log",
    "log_sigmoid",
    "maximum",
    "mean",
    "minimum",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
    "softsign",
    "sqrt",
    "tanh",
    "where",
]


def where(condition: Expression, chosen: Term, otherwise: Term) -> Expression:
    """`chosen` where a comparison holds, and `otherwise` elsewhere."""
    return apply("where", condition, chosen, otherwise)


def minimum(a: Term, b: Term) -> Expression:
    """The smaller of the two. NaN passes, and on a tie each side gets half of the gradient."""
    return apply("minimum", a, b)


def maximum(a: Term, b: Term) -> Expression:
    """The larger of the two. NaN passes, and on a tie each side gets half of the gradient."""
    return apply("maximum", a, b)


def clip(x: Term, low: Term, high: Term) -> Expression:
    """x held between `low` and `high`. NaN passes, and the gradient is 0 outside the range."""
    x = number(x)
    return where(x < low, low, where(x > high, high, x))


def abs(x: Term) -> Expression:
    """The absolute value."""
    return apply("abs", x)


def exp(x: Term) -> Expression:
    """e to the power of x."""
    return apply("exp", x)


def expm1(x: Term) -> Expression:
    """exp(x) - 1, accurate near 0."""
    return apply("expm1", x)


def log(x: Term) -> Expression:
    """The natural logarithm."""
    return apply("log", x)


def sqrt(x: Term) -> Expression:
    """The square root."""
    return apply("sqrt", x)


def mean(x: Term) -> Expression:
    """The mean over the hidden units of one row, at one step."""
    return apply("mean", x)


def layer_norm(x: Term, gain: Term | None = None, shift: Term | None = None, eps: float = 1e-5) -> Expression:
    """(x - its mean) / sqrt(its variance + eps) * gain + shift."""
    centred = x - mean(x)
    normal = centred / sqrt(mean(centred * centred) + eps)
    scaled = normal if gain is None else normal * gain
    return scaled if shift is None else scaled + shift


def sigmoid(x: Term) -> Expression:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x)


def tanh(x: Term) -> Expression:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def softplus(x: Term) -> Expression:
    """log(1 + exp(x)), without overflow."""
    return apply("softplus", x)


def log_sigmoid(x: Term) -> Expression:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-number(x))


def silu(x: Term) -> Expression:
    """x * sigmoid(x)."""
    return sigmoid(x) * x


def relu(x: Term, slope: float = 0.0) -> Expression:
    """x above zero, and `slope` * x elsewhere."""
    x = number(x)
    return where(x <= 0, slope * x if slope else 0, x)


def elu(x: Term, alpha: float = 1.0) -> Expression:
    """x above zero, and `alpha` * expm1(x) elsewhere."""
    negative = number(x) <= 0
    return where(negative, alpha * expm1(where(negative, x, 0)), x)


def softsign(x: Term) -> Expression:
    """x / (1 + abs(x))."""
    finite = clip(x, -1e18, 1e18)  # infinity would give NaN
    return finite / (1 + abs(finite))


def hard_sigmoid(x: Term, slope: float = 1 / 6, offset: float = 0.5) -> Expression:
    """`slope` * x + `offset`, held between 0 and 1."""
    return clip(slope * number(x) + offset, 0, 1)


# By name: the function of (x, alpha, beta), and defaults for the parameters that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Expression], tuple[float, ...]]] = {
    "tanh": (tanh, ()),
    "logistic": (sigmoid, ()),
    "relu": (relu, (0.0,)),
    "elu": (elu, (1.0,)),
    "softplus": (softplus, ()),
    "softsign": (softsign, ()),
    "hard_sigmoid": (hard_sigmoid, (0.2, 0.5)),
    "thresholded_relu": (lambda x, alpha: where(x <= alpha, 0, x), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * tanh(beta * x), (1.0, 1.0)),
}
