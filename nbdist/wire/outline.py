"""What is directly inside one object, in a form that can be hashed and compared.

A mutable object inside it counts only by its number, so a change belongs to exactly one object.
"""

from __future__ import annotations

import marshal
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from nbdist.wire import objects, residents, scopes
from nbdist.wire.codec import Encoder, Namespace
from nbdist.wire.objects import ATOMS, Form
from nbdist.wire.survey import Hasher
from nbdist.wire.twins import Entry

_LONG = 4096
_forms: weakref.WeakKeyDictionary[type, Form] = weakref.WeakKeyDictionary()
_by_value: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def digest_of(outline: Any) -> bytes:
    return xxhash.xxh3_128_digest(marshal.dumps(outline, 2))  # Later formats depend on identity.


def inert_digest(value: Any) -> bytes | None:
    """For a value that can hold nothing of the notebook's. It is empty if there is no comparing."""
    if type(value) in ATOMS:
        return digest_of(value) if type(value) not in (str, bytes) or len(value) < _LONG else b""
    is_library = isinstance(value, ModuleType) and not scopes.is_users_module(value.__name__)
    return b"" if is_library or value is objects.GONE else None


def comparable_digest(value: Any) -> bytes | None:
    """For a value that two processes may each have made, and that is cheap to compare."""
    if isinstance(value, ModuleType):
        return value.__name__.encode()
    if isinstance(value, (type, FunctionType)) and value.__module__ != "__main__":
        return f"{value.__module__}:{value.__qualname__}".encode()
    return inert_digest(value) or None


class Outliner:
    """For one look at some objects. `entry_of` may number an object, or answer None."""

    def __init__(
        self,
        namespace: Namespace,
        known: dict[int, Any],
        entry_of: Callable[[Any, Form], Entry | None],
    ) -> None:
        self.children: list[Entry] = []  # Those met since the caller last replaced this list.
        self.homes: set[str] = set()  # The same for modules, and the modules of classes.
        self.inlined: list[int] = []  # The same for the ids of parts that had no number.
        self.size = 0  # Bytes hashed for arrays and opaque objects, since the caller reset it.
        self._namespace = namespace
        self._known = known
        self._entry_of = entry_of
        self._forms: dict[type, Form] = {}

    def form(self, value: Any) -> Form:
        kind = type(value)
        if residents.is_resident(value):
            return Form.VALUE
        if kind is FunctionType:
            return Form.CODE if value.__globals__ is self._namespace else Form.VALUE
        if (form := self._forms.get(kind)) is not None:
            return form
        if issubclass(kind, type):
            if value not in _by_value:
                _by_value[value] = Encoder(self._namespace).goes_by_value(value)
            return Form.CODE if _by_value[value] else Form.VALUE
        if kind not in _forms:
            _forms[kind] = objects.form_of_instances(kind)
        self._forms[kind] = _forms[kind]
        return self._forms[kind]

    def outline(self, value: Any, form: Form) -> Any:
        """Raises what pickling would."""
        if type(value) is dict or type(value) is list:  # There may be a great many.
            return self.of_contents(value)
        if form is Form.ARRAY:
            return self._hash(Hasher(self._namespace), value)
        if form is Form.OPAQUE:
            return self._pickled(value)
        if form is Form.CODE:
            for part in value.__closure__ or () if type(value) is FunctionType else value.__bases__:
                self.summary(part)
        elif type(value) is defaultdict:
            self.summary(value.default_factory)
        outline = self.of_contents(objects.contents(value))
        return sorted(outline, key=digest_of) if type(value) is set else outline

    def of_contents(self, contents: Any) -> Any:
        summary = self.summary
        if type(contents) is list:
            plain = ATOMS.issuperset(map(type, contents))
            return contents if plain else list(map(summary, contents))
        if ATOMS.issuperset(map(type, contents)):
            if ATOMS.issuperset(map(type, contents.values())):
                return contents
            return dict(zip(contents, map(summary, contents.values()), strict=True))
        return [(summary(key), summary(item)) for key, item in contents.items()]

    def summary(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            if kind is bytes and len(value) > _LONG:
                return ..., xxhash.xxh3_128_digest(value)
            return value
        entry = self._known.get(id(value))
        if entry is None:
            if kind is tuple:
                return tuple(map(self.summary, value))
            if (form := self.form(value)) is Form.VALUE:
                return ..., self._value(value)
            if (entry := self._entry_of(value, form)) is None:
                return ..., "unnumbered", id(value)
        self.children.append(entry)
        return ..., entry.number

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.homes.add(value.__name__)
            return value.__name__
        if issubclass(kind, type):
            self.homes.add(f"{value.__module__}:{value.__qualname__}")
            return str(value.__module__), value.__qualname__
        if kind is CodeType:
            return value.co_filename, hash(value)
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
            return value.__qualname__, id(value)
        return self._pickled(value)

    def _pickled(self, whole: Any) -> bytes:
        members = objects.members(whole)

        def stand_in(part: Any) -> Any:
            if part is whole:
                return None
            if isinstance(part, ModuleType):
                return [self._value(part)]
            form = self.form(part)
            is_held = id(part) in members or id(part) in self._known
            # An opaque object's opaque parts are a library's internals, as in a DataFrame.
            if form is Form.OPAQUE and not stands_alone(whole, part):
                return None
            if is_held and type(part) in (dict, list, set) and not self._is_numbered(part, form):
                return None  # As the copy that a `__setstate__` has made on a rank.
            if form is Form.CODE or (is_held and form is not Form.VALUE):
                return [repr(self.summary(part))]
            if form is not Form.VALUE:
                self.inlined.append(id(part))
            return None

        return self._hash(Hasher(self._namespace, stand_in), whole)

    def _is_numbered(self, value: Any, form: Form) -> bool:
        return id(value) in self._known or self._entry_of(value, form) is not None

    def _hash(self, hasher: Hasher, value: Any) -> bytes:
        digest = hasher.digest(value)
        self.size += hasher.size
        self.homes |= hasher.homes
        return digest


def stands_alone(whole: Any, part: Any) -> bool:
    library = str(type(whole).__module__).partition(".")[0]
    internal = library == str(type(part).__module__).partition(".")[0]
    return not internal or library not in ("pandas", "numpy", "scipy", "polars", "pyarrow")
