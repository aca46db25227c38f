"""What code can reach in the user's modules: from function to function, by the names in each."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbdist.wire import as_imported, definitions, scopes
from nbdist.wire.twins import NEAR, reach

_NAMED = (type, FunctionType, ModuleType)
_METHODS = (staticmethod, classmethod)


def names_in_reach(homes: set[str], words: set[str]) -> set[str]:
    """For code that has these modules, classes and functions. `words` gains those that it meets."""
    walk = _Walk(words)
    for home in homes:
        module, _, path = home.partition(":")
        if scopes.is_users_module(module):
            walk.tables[f"{module}:"] = sys.modules[module]
            walk.meet(scopes.look_up(home, {}) if path else None)
    seen: set[str] = set()
    while names := {p + w for p, t in walk.tables.items() for w in vars(t).keys() & words} - seen:
        seen |= names
        for name in names:
            walk.meet(scopes.look_up(name, {}))
    return seen | walk.in_functions


class _Walk:
    def __init__(self, words: set[str]) -> None:
        self.tables: dict[str, Any] = {}  # Modules and classes, by the prefix of their names.
        self.in_functions: set[str] = set()
        self._words = words

    def meet(self, value: Any) -> None:
        """With what it holds, as a decorator's wrapper or a `partial` does."""
        inside = reach([value], NEAR).values()
        parts = (x if issubclass(type(x), _NAMED) else type(x) for x in inside)
        for part in {id(part): part for part in parts}.values():
            home = part.__name__ if isinstance(part, ModuleType) else str(part.__module__)
            if scopes.is_users_module(home):
                self.tables.setdefault(f"{home}:", sys.modules[home])
                for definition in _definitions(part):
                    self._meet_definition(definition)

    def _meet_definition(self, value: Any) -> None:
        home = str(value.__module__)
        name = f"{home}:{value.__qualname__}"
        if type(value) is FunctionType:
            self._words.update(definitions.globals_of(value.__code__).words)
            if scopes.is_users_module(home) and scopes.look_up(name, {}) is value:
                self.in_functions.update(f"{name}.{x}" for x in as_imported.of_function(value))
        elif "<" not in name and not issubclass(value, enum.Enum):  # Members cannot be set.
            self.tables.setdefault(f"{home}:", sys.modules[home])
            self.tables.setdefault(f"{name}.", value)


def _definitions(value: Any) -> Iterator[Any]:
    """The classes and functions whose code may run when this one is used."""
    if type(value) is FunctionType:
        yield value
    elif isinstance(value, type):
        for cls in value.__mro__:
            if scopes.is_users_module(str(cls.__module__)):
                yield cls
                members: list[Any] = [
                    m.fget if isinstance(m, property) else m for m in vars(cls).values()
                ]
                members = [m.__func__ if type(m) in _METHODS else m for m in members]
                yield from (member for member in members if type(member) is FunctionType)
