"""Numbers for mutable objects. An object in the notebook and its twin on a rank have the same one.

The table must not keep an object alive. Lists and dicts take no weak reference, so it pins them,
and lets go once nothing else holds them.
"""

from __future__ import annotations

import gc
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from nbdist.values import kinds
from nbdist.wire.objects import ATOMS, Form

NEAR = 300  # So many objects of a value are looked at where a full search would cost too much.

_BOOKS = "nbdist.names.names"  # A pool leads through it to all that was ever sent.
_ALWAYS_SWEPT = 2000  # More pins than this are swept only now and then.

# What the notebook's code wrote to an object, perhaps without changing it: for each key, when, and
# whether it surely did. The key `...` stands for all of it.
Written = dict[Any, tuple[int, bool]]


class Entry:
    __slots__ = (
        "aliases",
        "children",
        "digest",
        "form",
        "id",
        "keeps",
        "number",
        "pin",
        "version",
        "weak",
        "written",
    )

    def __init__(self, number: int, form: Form, version: int) -> None:
        self.number = number
        self.form = form
        self.version = version  # The stamp of the call that found the notebook's latest change.
        self.digest = b""  # Of what was directly inside it then.
        self.written: Written | None = None
        self.children: tuple[Any, ...] = ()
        self.aliases: tuple[int, ...] = ()  # A fetch gives an object one more number.
        self.keeps: list[Any] | None = None  # Objects that must last as long as this one.
        self.id = 0
        self.pin: Any = None
        self.weak: weakref.ref[Any] | None = None

    def get(self) -> Any:
        """The object, or None once it is gone."""
        return self.pin if self.weak is None else self.weak()


E = TypeVar("E", bound=Entry)


class Table(Generic[E]):
    def __init__(self) -> None:
        self.by_number: dict[int, E] = {}
        self.by_id: dict[int, E] = {}
        self.dropped: list[int] | None = None  # Collects the numbers that go, if it is a list.
        self._pinned: dict[int, E] = {}  # Holders come before what they hold.
        self._next_sweep = 0.0

    def add(self, entry: E, value: Any) -> E:
        entry.id = id(value)
        if type(value).__weakrefoffset__:
            entry.weak = weakref.ref(value, lambda _: self._died(entry))
        else:
            entry.pin = value
            self._pinned[entry.number] = entry
        self.by_number[entry.number] = entry
        self.by_id.setdefault(entry.id, entry)
        return entry

    def alias(self, entry: E, number: int) -> None:
        entry.aliases += (number,) * (number not in (entry.number, *entry.aliases))
        self.by_number[number] = entry

    def drop(self, entry: E) -> None:
        for number in (entry.number, *entry.aliases):
            if self.by_number.get(number) is entry:
                del self.by_number[number]
                self.report_dropped(number)
        if self._pinned.get(entry.number) is entry:
            del self._pinned[entry.number]
        if self.by_id.get(entry.id) is entry:
            del self.by_id[entry.id]
        entry.pin, entry.weak, entry.keeps, entry.children = None, None, None, ()

    def report_dropped(self, number: int) -> None:
        if self.dropped is not None:
            self.dropped.append(number)

    def _died(self, entry: E) -> None:
        """`del model` must free the weights at once, though they sit in dicts that are pinned."""
        going = [entry]
        for gone in going:  # Each is still held by its parent, which is not yet cleared.
            going += [c for c in gone.children if c.pin is not None and _holders(c) <= 1]
            gone.children = ()
        for gone in going:
            self.drop(gone)

    def sweep(self, *, surely: bool = False) -> None:
        """Let go of what nothing else holds."""
        began = time.monotonic()
        if not surely and len(self._pinned) > _ALWAYS_SWEPT and began < self._next_sweep:
            return
        for entry in list(self._pinned.values()):
            if entry.pin is not None and not _holders(entry):
                self.drop(entry)
        self._next_sweep = began + 200 * (time.monotonic() - began)

    def sweep_cycles(self, suspects: Iterable[E], roots: Iterable[Any]) -> None:
        """A pin inside a cycle would keep it for ever. Let go of those that no root leads to."""
        below = descendants(entry for entry in suspects if entry.get() is not None)
        pins = [entry for entry in below if entry.pin is not None and entry.children]
        alive = reach(roots) if pins else ()
        for entry in pins:
            if entry.id not in alive:
                self.drop(entry)


def _holders(entry: Entry) -> int:
    return sys.getrefcount(entry.pin) - _OWN_REFERENCES


_OWN_REFERENCES = 0
(_lone := Entry(0, Form.ITEMS, 0)).pin = []
_OWN_REFERENCES = _holders(_lone)  # It differs between versions of Python.


def descendants(roots: Iterable[E], counts: Callable[[E], bool] = bool) -> list[E]:
    """These entries and all below them, as they were last seen."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for entry in found:
        for child in entry.children:
            if child not in seen:
                seen.add(child)
                found += [child] * counts(child)
    return found


class Reach(dict[int, Any]):
    """Objects by id."""

    def __init__(self) -> None:
        self.skipped: list[Any] = []  # There was no room to look inside these.


def reach(roots: Iterable[Any], limit: float = float("inf")) -> Reach:
    """All that these objects hold. It stays out of modules, globals and libraries' classes."""
    found = Reach()
    level = list(roots)
    while level:
        new = {id(item): item for item in level if type(item) not in ATOMS}
        level = []
        for key, item in new.items():
            if key in found:
                continue
            found[key] = item
            kind = type(item)
            if kind is dict or kind is list or kind is tuple:
                if not item or (kind is dict and "__builtins__" in item):
                    continue
                if len(item) > limit:
                    found.skipped.append(item)
                    continue
            if len(found) > limit:
                found.skipped.append(item)
            else:
                level += _held_by(item)
    return found


def _held_by(item: Any) -> list[Any]:
    kind = type(item)
    if kind is dict or kind is list or kind is tuple or kind is OrderedDict:
        return gc.get_referents(item)
    if kind is FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    if issubclass(kind, type):
        return [*vars(item).values(), *item.__bases__] if item.__module__ == "__main__" else []
    if issubclass(kind, (ModuleType, FrameType)) or getattr(kind, "__module__", "") == _BOOKS:
        return []
    is_array = kinds.is_tensor(item) or kinds.is_ndarray(item)
    return [base_of(item)] if is_array else gc.get_referents(item)


def base_of(item: Any) -> Any:
    """What owns the memory of a view. None for anything else."""
    return item._base if kinds.is_tensor(item) else item.base if kinds.is_ndarray(item) else None
