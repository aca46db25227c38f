"""Dataclasses that are never changed, for the paths that every start and every call take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Only mypy keeps it from changing.

    `dataclass(frozen=True)` compiles six methods for each class. With over a hundred kinds of
    message and event, that would be a twentieth of a pool's start.
    """
    shared = {"__eq__": _equals, "__hash__": _hash, "__repr__": _repr}
    for name in shared.keys() - vars(cls).keys():
        setattr(cls, name, shared[name])
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or else it is made from the signature.
    return dataclass(eq=False, repr=False)(cls)


@functools.cache
def _values(cls: Any) -> Callable[[Any], Any]:
    """Gives what counts of a record: its class, and its fields."""
    return operator.attrgetter("__class__", *(f.name for f in fields(cls) if f.compare))


def _equals(record: Any, other: Any) -> bool:
    values = _values(record.__class__)
    return type(record) is type(other) and bool(values(record) == values(other))


def _hash(record: Any) -> int:
    return hash(_values(record.__class__)(record))


def _repr(record: Any) -> str:
    parts = (f"{name}={value!r}" for name, value in vars(record).items())
    return f"{type(record).__name__}({', '.join(parts)})"


def evolve(record: T, /, **changes: Any) -> T:
    """Like `dataclasses.replace`, whose checks of each field would be a tenth of an empty call."""
    new = object.__new__(type(record))
    vars(new).update(vars(record), **changes)
    return new
