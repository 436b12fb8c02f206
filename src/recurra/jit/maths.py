"""Vector maths, accurate to a few units in the last place. NaN passes and infinities saturate.

Everything exponential comes from one Padé approximant. Its division is the one that sigmoid
and tanh need anyway, and its coefficients have a closed form for any precision.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from recurra.jit.control import Variable
from recurra.jit.values import F32, I32, I64, Type, Value, absolute, builder, fma, maximum, minimum, select

# Least-maximum fits, lowest power first, in the square of x: atanh(erf(x)) / x, and (sin(x) - x) / x^3.
_ERF = (1.12837927, 0.102769052, -1.91818549e-4, -6.1979894e-4, 8.76440964e-5, -5.66981697e-6, 1.41943499e-7)
_SINE = (-0.166666594, 0.00833306234, -1.98092957e-4, 2.60505994e-6)
# Pi in pieces so short that their multiples are exact, for arguments up to _FARTHEST_WAVE.
_PI_PARTS = (3.140625, 9.675025939941406e-4, 1.5099067240953445e-7, 5.126688303189038e-12)
_FARTHEST_WAVE = 4096.0


class _Format(NamedTuple):
    integer: Type
    mantissa_bits: int
    exponent_bias: int
    pade_order: int
    log_terms: int


def _format(x: Value) -> _Format:
    return _Format(I32, 23, 127, 3, 7) if x.element == F32 else _Format(I64, 52, 1023, 6, 16)


class _Exponential(NamedTuple):
    """An exponential as power * numerator / (numerator - odd), where `power` is a power of two."""

    power: Value
    numerator: Value
    odd: Value


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *lower, second, top = coefficients
    total = x + second if top == 1 else fma(x, top, second)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def _exponential(x: Value, rate: float) -> _Exponential:
    """e^(rate * x). The caller keeps rate * x inside the range of the exponent field."""
    form = _format(x)
    # Adding this rounds to an integer and leaves it, biased, in the low bits.
    magic = 1.5 * 2.0**form.mantissa_bits + form.exponent_bias
    rounded = fma(x, rate / math.log(2), magic)
    power = (rounded.bits_as(form.integer) << form.mantissa_bits).bits_as(x.element)
    rest = fma(x, rate / math.log(2), magic - rounded)

    order = form.pade_order
    terms = [math.comb(order, k) / math.perm(2 * order, k) * math.log(2) ** k for k in range(order + 1)]
    scale = 2 * terms[1::2][-1]  # makes the odd part monic, which saves a multiplication
    square = rest * rest
    odd = rest * _polynomial(square, [2 * term / scale for term in terms[1::2]])
    even = _polynomial(square, [term / scale for term in terms[::2]])
    return _Exponential(power, fma(odd, 0.5, even), odd)


def _clamp(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, low), high)


def _exponent_range(x: Value) -> tuple[float, float]:
    """The arguments of exp at which `power` is exactly zero and exactly infinite."""
    bias = _format(x).exponent_bias
    return -bias * math.log(2), (bias + 1) * math.log(2)


def sigmoid(x: Value) -> Value:
    low, high = _exponent_range(x)
    power, numerator, odd = _exponential(_clamp(x, -high, -low), -1)
    denominator = numerator - odd
    return denominator / fma(numerator, power, denominator)


def tanh(x: Value) -> Value:
    power, numerator, odd = _exponential(_clamp(x, -20, 20), -2)
    # Near zero `power` is 1, so nothing cancels.
    return fma(numerator, 1 - power, -odd) / fma(numerator, 1 + power, -odd)


def exp(x: Value) -> Value:
    power, numerator, odd = _exponential(_clamp(x, *_exponent_range(x)), 1)
    return power * (numerator / (numerator - odd))


def expm1(x: Value) -> Value:
    power, numerator, odd = _exponential(_clamp(x, *_exponent_range(x)), 1)
    return select(x < -40, -1.0, fma(power - 1, numerator, odd) / (numerator - odd))


def _plus_two_atanh(term: Value, ratio: Value) -> Value:
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_format(ratio).log_terms)])
    return fma(ratio, series, term)


def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + e^-|x|), by log(1 + u) = 2 atanh(u / (2 + u))."""
    small = exp(-absolute(x))
    return _plus_two_atanh(maximum(x, 0), small / (small + 2))


def log(x: Value) -> Value:
    """From x = 2^exponent * rest, with rest within a factor of the root of 2 of 1."""
    form = _format(x)
    bits = x.bits_as(form.integer)
    exponent = bits - x.like(0.5**0.5).bits_as(form.integer) >> form.mantissa_bits
    rest = (bits - (exponent << form.mantissa_bits)).bits_as(x.element)
    result = _plus_two_atanh(exponent.signed_to(x.element) * math.log(2), (rest - 1) / (rest + 1))
    return select(
        (x > 0) & (x < math.inf), result, select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    )


def _from_library(name: str, *arguments: Value) -> Value:
    """The C library's function of vectors, one lane at a time. It is slow, and kept out of line."""
    x, module = arguments[0], builder().module
    if not x.lanes:
        return _from_library(name, *(each.broadcast(1) for each in arguments)).first()
    kind, name = x.raw.type, name + "f" * (x.element == F32)
    if (routine := module.globals.get(f"{name}.{x.lanes}")) is None:
        routine = ir.Function(module, ir.FunctionType(kind, [kind] * len(arguments)), f"{name}.{x.lanes}")
        routine.linkage = "internal"
        routine.attributes.add("noinline")
        signature = ir.FunctionType(x.element, [x.element] * len(arguments))
        scalar = module.globals.get(name) or ir.Function(module, signature, name)
        body, result = ir.IRBuilder(routine.append_basic_block()), kind(ir.Undefined)
        for lane in map(I32, range(x.lanes)):
            number = body.call(scalar, [body.extract_element(each, lane) for each in routine.args])
            result = body.insert_element(result, number, lane)
        body.ret(result)
    return Value(builder().call(routine, [each.raw for each in arguments]))


def power(base: Value, exponent: Value) -> Value:
    return _from_library("pow", base, exponent)


def erf(x: Value) -> Value:
    if x.element != F32:
        return _from_library("erf", x)
    x = _clamp(x, -4, 4)  # where erf rounds to 1
    return tanh(x * _polynomial(x * x, _ERF))


def _wave(x: Value, name: str, half_turns: float) -> Value:
    """sin(x + half_turns * pi), as (-1)^k sin(rest) with `rest` within a quarter turn of zero."""
    if x.element != F32:
        return _from_library(name, x)
    magic = 1.5 * 2.0**23  # adding it rounds to an integer, which is left in the low bits
    rounded = fma(x, 1 / math.pi, half_turns) + magic if half_turns else fma(x, 1 / math.pi, magic)
    turns, rest = rounded - magic - half_turns if half_turns else rounded - magic, x
    for part in _PI_PARTS:
        rest = fma(turns, -part, rest)
    rest = (rest.bits_as(I32) ^ (rounded.bits_as(I32) << 31)).bits_as(F32)
    square = rest * rest
    result = Variable(fma(rest * square, _polynomial(square, _SINE), rest))
    is_near = ~(absolute(x) > _FARTHEST_WAVE)
    with builder().if_then((~(is_near.all() if x.lanes else is_near)).raw, likely=False):
        result.set(select(is_near, result.get(), _from_library(name, x)))
    return result.get()


def sin(x: Value) -> Value:
    return _wave(x, "sin", 0)


def cos(x: Value) -> Value:
    return _wave(x, "cos", 0.5)
