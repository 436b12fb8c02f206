"""Typed values with Python's operators. Using one appends instructions to the function being built."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from recurra.jit.targets import Target

type Type = Any  # an llvmlite type
F32, F64 = ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
FLOATS = {4: F32, 8: F64}  # by item size
_SIZES = {"float": 4, "double": 8, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "ptr": 8}


@dataclass
class Emitter:
    """The function being built."""

    target: Target
    entry: Any  # builder of the entry block: variables and arguments go there
    body: Any


emitter: ContextVar[Emitter] = ContextVar("emitter")


def builder() -> Any:
    return emitter.get().body


def target() -> Target:
    return emitter.get().target


def size_of(element: Type) -> int:
    return _SIZES[str(element)]


class Value:
    """An integer, float or boolean, or a vector of them. Scalars and Python numbers broadcast."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        vector = isinstance(raw.type, ir.VectorType)
        self.element: Type = raw.type.element if vector else raw.type
        self.lanes: int = raw.type.count if vector else 0

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def like(self, other: Operand) -> Value:
        """`other` in this value's type."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def _binary(self, other: Operand, integer: str, floating: str = "") -> Value:
        left = other.like(self) if isinstance(other, Value) else self
        emit = getattr(builder(), floating if self.is_float else integer)
        return Value(emit(left.raw, left.like(other).raw))

    def _compare(self, relation: str, other: Operand) -> Value:
        emit = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(emit(relation, self.raw, self.like(other).raw))

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "fsub")

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """For operands that are not negative."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built: use when() or select()")

    def all(self) -> Value:
        """Whether every lane of a boolean vector is true."""
        return Value(builder().bitcast(self.raw, ir.IntType(self.lanes))).equals(-1)

    def to(self, element: Type) -> Value:
        """Convert an integer to another width; widening fills with zeros."""
        convert = builder().zext if element.width > self.element.width else builder().trunc
        return Value(convert(self.raw, type_of(element, self.lanes)))

    def signed_to(self, element: Type) -> Value:
        """Convert a signed integer to a wider one, or to a float."""
        convert = builder().sext if isinstance(element, ir.IntType) else builder().sitofp
        return Value(convert(self.raw, type_of(element, self.lanes)))

    def bits_as(self, element: Type) -> Value:
        """The same bits; a vector gets as many lanes as they fill."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return Value(builder().bitcast(self.raw, type_of(element, lanes)))

    def broadcast(self, lanes: int) -> Value:
        first = builder().insert_element(ir.VectorType(self.element, 1)(ir.Undefined), self.raw, I32(0))
        return Value(first).shuffle([0] * lanes)

    def first(self) -> Value:
        return Value(builder().extract_element(self.raw, I32(0)))

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`, or by zeros."""
        second = self.raw.type(None) if other is None else other.raw
        return Value(builder().shuffle_vector(self.raw, second, vector(indices, I32).raw))

    def slice(self, start: int, lanes: int) -> Value:
        """`lanes` lanes from `start` on, with zeros past the end."""
        if (start, lanes) == (0, self.lanes):
            return self
        return self.shuffle([min(start + lane, self.lanes) for lane in range(lanes)])


type Operand = Value | int | float
type Index = Value | int


class Pointer:
    """An address with the type of what lies there. Offsets count elements."""

    def __init__(self, raw: Any, element: Type) -> None:
        self.raw = raw
        self.element = element

    def __add__(self, offset: Index) -> Pointer:
        return self.moved_to(builder().gep(self.raw, [integer(offset).raw], source_etype=self.element))

    def moved_to(self, raw: Any) -> Pointer:
        moved = copy.copy(self)
        moved.raw = raw
        return moved

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.raw, element)

    def is_null(self) -> Value:
        return Value(builder().icmp_unsigned("==", self.raw, POINTER(None)))

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand | Pointer) -> None:
        (self + offset).store(value)

    def pointer_at(self, offset: Index, element: Type) -> Pointer:
        """Read an entry of a table of pointers."""
        return Pointer(builder().load((self.cast(POINTER) + offset).raw, typ=POINTER), element)

    def load(self, lanes: int = 0, count: Index | None = None, first: Value | None = None) -> Value:
        """A scalar or a vector. With `count`, only lanes below it, from `first`, are read; the rest are 0."""
        kind, alignment = type_of(self.element, lanes), size_of(self.element)
        if count is None:
            return Value(builder().load(self.raw, typ=kind, align=alignment))
        if isinstance(count, int):
            return Pointer.load(self, count).slice(0, lanes)
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        mask = _below(count, lanes) if first is None else _below(count, lanes) & ~_below(first, lanes)
        return intrinsic(name, kind, self, Value(I32(alignment)), mask, Value(kind(None)))

    def store(self, value: Operand | Pointer, count: Index | None = None) -> None:
        """Write a value, or only the first `count` lanes of a vector."""
        if isinstance(value, int | float):
            value = constant(value, self.element)
        alignment = size_of(self.element)
        if count is None or isinstance(value, Pointer):
            builder().store(value.raw, self.raw, align=alignment)
        elif isinstance(count, int):
            Pointer.store(self, value.slice(0, count))
        else:
            name = f"llvm.masked.store.{_suffix(value.raw.type)}.p0"
            intrinsic(name, VOID, value, self, Value(I32(alignment)), _below(count, value.lanes))


def type_of(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


def constant(number: float, element: Type, lanes: int = 0) -> Value:
    scalar = element(int(number) if isinstance(element, ir.IntType) else float(number))
    return Value(type_of(element, lanes)([scalar] * lanes) if lanes else scalar)


def vector(numbers: Sequence[int], element: Type) -> Value:
    return Value(ir.VectorType(element, len(numbers))([element(number) for number in numbers]))


def integer(number: Index) -> Value:
    return number if isinstance(number, Value) else constant(number, I64)


def _below(count: Value, lanes: int) -> Value:
    return vector(range(lanes), I32) < maximum(minimum(count, lanes), 0).to(I32)


def _suffix(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def intrinsic(name: str, result: Type, *arguments: Value | Pointer) -> Value:
    module = builder().module
    signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(function, [argument.raw for argument in arguments]))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the target can."""
    kind = a.raw.type
    return intrinsic(f"llvm.fmuladd.{_suffix(kind)}", kind, a, a.like(b), a.like(c))


def sqrt(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{_suffix(x.raw.type)}", x.raw.type, x)


def absolute(x: Value) -> Value:
    return intrinsic(f"llvm.fabs.{_suffix(x.raw.type)}", x.raw.type, x)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    model = next((side for side in (chosen, otherwise) if isinstance(side, Value)), integer(0))
    return Value(builder().select(condition.raw, model.like(chosen).raw, model.like(otherwise).raw))


def select_pointer(condition: Value, chosen: Pointer, otherwise: Pointer) -> Pointer:
    return chosen.moved_to(builder().select(condition.raw, chosen.raw, otherwise.raw))


def minimum(value: Value, bound: Operand) -> Value:
    """A NaN in `value` passes."""
    return select(value > bound, value.like(bound), value)


def maximum(value: Value, bound: Operand) -> Value:
    """A NaN in `value` passes."""
    return select(value < bound, value.like(bound), value)
