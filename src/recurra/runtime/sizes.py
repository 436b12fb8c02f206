"""Sizes that change from call to call, so that a graph is built, and recorded, once for many of them.

A `Size` acts as an integer. Arithmetic on it is written on a tape. Whatever reveals its value, such as a
comparison, is written there too, as a guard. Replaying the tape on other sizes gives every derived size,
unless a guard fails: the code that made the tape would then have gone another way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

type Dim = Any  # an int or a Size
type Shape = tuple[Dim, ...]

_SLACK = 1.3  # the factor by which a size may differ from the one that a plan was made for


class Symbol:
    """Any value on a tape. `example` is what it is while the graph is built."""

    __slots__ = ("example", "place", "tape")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place, self.example = tape, place, tape.examples[place]

    def __repr__(self) -> str:
        return repr(self.example)


def _arithmetic(
    function: Callable[[int, int], int], neutral: int | None = None, reflected: bool = False
) -> Any:
    def method(self: Size, other: Dim) -> Dim:
        if type(other) is int and other == neutral:
            return self
        return derive(function, other, self) if reflected else derive(function, self, other)

    return method


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: Size, other: Dim) -> bool:
        if isinstance(other, Size) and other.place == self.place:
            return function(0, 0)
        return bool(reveal(derive(function, self, other)))

    return method


class Size(Symbol):
    __slots__ = ()

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic(operator.floordiv, 1),
        _arithmetic(operator.floordiv, reflected=True),
    )
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Dim:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return int(reveal(self))

    def __hash__(self) -> int:
        return hash(reveal(self))


class Tape:
    def __init__(self) -> None:
        self.examples: list[Any] = []
        self._given: list[int] = []
        # (place, function, its arguments' places). Without a function, a guard on the value at that place
        self._steps: list[tuple[int, Callable[..., Any] | None, tuple[int, ...]]] = []
        self._places: dict[Hashable, int] = {}
        self._guarded: set[int] = set()

    def _symbol(self, place: int) -> Any:
        return (Size if type(self.examples[place]) is int else Symbol)(self, place)

    def given(self, example: Any) -> Any:
        """A value that each replay is given."""
        self._given.append(len(self.examples))
        self.examples.append(example)
        return self._symbol(self._given[-1])

    def variables(self) -> list[int]:
        """The places whose values a replay can change."""
        return [*self._given, *(place for place, function, _ in self._steps if function)]

    def place(self, value: Any) -> int:
        """Where a replay has this symbol or constant."""
        if isinstance(value, Symbol):
            return value.place
        key: Any = (type(value), value) if isinstance(value, int | str | tuple | range) else id(value)
        if key not in self._places:
            self._places[key] = len(self.examples)
            self.examples.append(value)
        return self._places[key]

    def derive(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        key = (function, tuple([self.place(each) for each in arguments]))
        if key not in self._places:
            self.examples.append(function(*[self.examples[place] for place in key[1]]))
            self._places[key] = len(self.examples) - 1
            self._steps.append((self._places[key], *key))
        return self._symbol(self._places[key])

    def guard(self, place: int) -> None:
        if place not in self._guarded:
            self._guarded.add(place)
            self._steps.append((place, None, ()))

    def replay(self, given: Sequence[Any]) -> list[Any] | None:
        """The value at each place, or None if a guard fails."""
        values = self.examples.copy()
        for place, value in zip(self._given, given, strict=True):
            values[place] = value
        try:
            for place, function, arguments in self._steps:
                if function:
                    values[place] = function(*[values[each] for each in arguments])
                elif values[place] != self.examples[place]:
                    return None
        except (ValueError, IndexError, ZeroDivisionError):  # building again will say what is wrong
            return None
        return values


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a pure function. If an argument is a symbol, so is the result."""
    for each in arguments:
        if isinstance(each, Symbol):
            return each.tape.derive(function, arguments)
    return function(*arguments)


def reveal(value: Any) -> Any:
    """A symbol's present value, to which the graph is then tied. It must compare with `==`."""
    if not isinstance(value, Symbol):
        return value
    value.tape.guard(value.place)
    return value.example


def example(value: Any) -> Any:
    """A symbol's present value, for choices that change no result."""
    return value.example if isinstance(value, Symbol) else value


def value_of(symbol: Any, values: Sequence[Any]) -> Any:
    """What a symbol is among the `values` of a replay. Anything else is returned as it is."""
    return values[symbol.place] if isinstance(symbol, Symbol) else symbol


def room_for(size: Size) -> int:
    """A number a little over the size, which is then tied to staying near it and under it."""
    most = int(size.example * _SLACK)
    reveal(derive(operator.contains, range(int(size.example / _SLACK), most + 1), size))
    return most


def is_one(size: Dim) -> bool:
    """Whether a size is always 1. It leaves no guard."""
    return type(size) is int and size == 1
