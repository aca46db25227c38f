"""Which of a module's variables the notebook has set, as with `settings.LR = 2`.

A rank imports a module for itself, and rightly gets its own `RANK` or `DEVICE`. So only what was
set after the import is sent.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import linecache
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbdist.names.observer import Observer
from nbdist.wire import definitions, scopes
from nbdist.wire.objects import ATOMS, GONE
from nbdist.wire.survey import fingerprint


class ModuleSettings:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.reloaded: frozenset[tuple[str, int]] = frozenset()  # Each with its file's time.
        self._set: set[str] = set()  # As "module:attribute".
        self._first: dict[str, bytes | None] = {}  # The fingerprint when it was first reached.
        self._checked: dict[str, int] = {}

    def was_set(self, name: str) -> None:
        """The notebook's code assigned it or wrote into it."""
        module = name.partition(":")[0]
        if scopes.is_users_module(module):
            self._set.add(name)
        elif module.partition(".")[0] not in _PROCESS_BOUND:
            self._set.update([name] * (type(self._observer.value(name)) in ATOMS))

    def was_reloaded(self, module: str) -> None:
        self.reloaded |= {(module, scopes.modification_time(module))}

    def is_set(self, name: str) -> bool:
        """As far as is known without looking."""
        return name in self._set

    def set_among(self, variables: set[str], homes: set[str], words: set[str]) -> set[str]:
        """With those in libraries and classes that code with these homes and words can read."""
        if not (variables or self._set):
            return set()
        # Nothing need spell a class's attribute, such as `forward`, to use it.
        found = {n for n in self._set if "." in (path := n.partition(":")[2]) or path in words}
        libraries = {home.partition(":")[0].partition(".")[0] for home in homes}
        found |= {n for n in self._set if not scopes.is_users_module(n.partition(":")[0])}
        found = {n for n in found if n.partition(":")[0].partition(".")[0] in libraries}
        return found | set(filter(self._turns_out_set, variables))

    def first(self, name: str) -> bytes | None:
        return self._first.get(name)

    def held(self) -> set[str]:
        """Those that a rank's own value may hold, as after `options = settings.OPTIONS` there."""
        mutable = (name for name in self._first if type(self._observer.value(name)) not in ATOMS)
        return set(filter(self._turns_out_set, mutable))

    def variables(self, homes: set[str], words: set[str]) -> set[str]:
        """Those that code can read which has these modules, classes and functions, and words.

        It goes from function to function through the user's modules, by the names in each.
        """
        tables: dict[str, Any] = {}  # Modules and classes, by the prefix of their names.
        seen: set[str] = set()
        variables: set[str] = set()

        def meet(value: Any) -> None:
            home = value.__name__ if isinstance(value, ModuleType) else _module_of(value)
            if not scopes.is_users_module(home):
                return
            tables.setdefault(f"{home}:", sys.modules[home])
            for part in _definitions(value):
                if type(part) is FunctionType:
                    words.update(definitions.globals_of(part.__code__).words)
                elif issubclass(part, enum.Enum):  # Its members cannot be set.
                    continue
                elif scopes.is_users_module(part.__module__) and "<" not in part.__qualname__:
                    tables.setdefault(f"{part.__module__}:", sys.modules[part.__module__])
                    tables.setdefault(f"{part.__module__}:{part.__qualname__}.", part)

        for home in homes:
            if scopes.is_users_module(module := home.partition(":")[0]):
                meet(sys.modules[module])
                meet(self._observer.value(home) if ":" in home else None)
        while names := {p + w for p, t in tables.items() for w in vars(t).keys() & words} - seen:
            seen |= names
            for name in names:
                value = self._observer.value(name)
                meet(value)
                if name in self._set or not (_is_definition(value) or _is_private(name)):
                    variables.add(name)
        return variables

    def _turns_out_set(self, name: str) -> bool:
        observer = self._observer
        if name in self._set or self._checked.get(name) == observer.epoch:
            return name in self._set
        self._checked[name] = observer.epoch
        value = observer.value(name)
        now = fingerprint(value, observer.namespace)
        if name not in self._first:
            written = _literals(scopes.path_of(name.partition(":")[0])).get(name.partition(":")[2])
            # An enum's member or a field is not what its line says, and nor is a late singleton.
            is_literal = written is not None and type(value) in (*ATOMS, dict, list, tuple, set)
            self._first[name] = fingerprint(written[0], {}) if written and is_literal else now
        # After `from settings import OPTIONS`, the two names must stay one object on the ranks.
        if now != self._first[name] or (id(value) in observer.table.by_id and now is not None):
            self._set.add(name)
        return name in self._set


# Switches and streams, which are followed in another way or belong to one process.
_PROCESS_BOUND = {"sys", "os", "builtins", "torch", "logging", "nbdist", "__main__"}


def _module_of(value: Any) -> str:
    named = isinstance(value, (type, FunctionType))
    return str((value if named else type(value)).__module__)


def _definitions(value: Any) -> Iterator[Any]:
    """The classes and functions whose code may run when this value is used."""
    if type(value) is FunctionType:
        yield value
        yield from _definitions(vars(value).get("__wrapped__", GONE))
    elif value is not GONE and not isinstance(value, ModuleType):
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if scopes.is_users_module(str(cls.__module__)):
                yield cls
                members: list[Any] = [
                    m.fget if isinstance(m, property) else m for m in vars(cls).values()
                ]
                members = [m.__func__ if type(m) in _METHODS else m for m in members]
                yield from (member for member in members if type(member) is FunctionType)


_METHODS = (staticmethod, classmethod)


def _is_definition(value: Any) -> bool:
    wrapped = definitions.is_cached(value) or hasattr(type(value), "__get__")
    return wrapped or isinstance(value, (type, ModuleType))


def _is_private(name: str) -> bool:
    """Such a variable says what this process has done, as `_initialized` does."""
    return name.rpartition(":")[2].rpartition(".")[2].startswith("_")


@functools.lru_cache(maxsize=256)
def _literals(path: str) -> dict[str, tuple[Any]]:
    """What the import gave to the variables that the file assigns once, and plainly."""
    found: dict[str, tuple[Any]] = {}

    def read(scope: ast.Module | ast.ClassDef, prefix: str) -> None:
        inner = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        plain = [statement for statement in scope.body if not isinstance(statement, inner)]
        nodes = [node for statement in plain for node in ast.walk(statement)]
        stores = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        used = (n.value for n in nodes if isinstance(n, (ast.Attribute, ast.Subscript)))
        edited = {node.id for node in used if isinstance(node, ast.Name)}
        for statement in scope.body:
            match statement:
                case ast.ClassDef(name):
                    read(statement, f"{prefix}{name}.")
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if value and stores.count(name) == 1 and name not in edited:
                        with contextlib.suppress(ValueError, TypeError):
                            found[prefix + name] = (ast.literal_eval(value),)

    with contextlib.suppress(SyntaxError):
        read(ast.parse("".join(linecache.getlines(path))), "")
    return found
