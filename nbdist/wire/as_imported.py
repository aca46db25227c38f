"""What the user's modules held when this process imported them, so that later changes show."""

from __future__ import annotations

import ast
import contextlib
import enum
import logging
import re
import sys
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbdist.errors import is_users_file
from nbdist.values import kinds
from nbdist.wire import definitions, scopes
from nbdist.wire.objects import ATOMS, Form, contents, form_of_instances
from nbdist.wire.outline import digest_of
from nbdist.wire.survey import fingerprint
from nbdist.wire.twins import reach

_OBJECTS, _BYTES, _KEYS = 5000, 64 << 20, 256


@dataclass(eq=False)
class First:
    """All the names of one object share it."""

    id: int
    digest: bytes | None  # None if it is too large to hash at every import.
    is_data: bool = False  # Another process's import may be expected to give the same.
    keys: dict[Any, bytes | None] | None = None  # Or attributes, with digests.


class Module(NamedTuple):
    source: str
    is_late: bool  # Its import was not seen, so it may have had another source.
    modified: int
    variables: dict[str, First]  # By "module:attribute".
    cached: list[str]  # Its functions under `lru_cache`.
    cells: list[tuple[str, CellType]]  # Of its functions' closures, with their variables' names.


modules: dict[str, Module] = {}
_homes: dict[int, str] = {}  # The first name of each mutable value, by id.
_importing: list[str] = []


@contextlib.contextmanager
def recording(name: str, path: str) -> Iterator[None]:
    """Around an import. What it does to other modules' variables counts as their import too."""
    source, others, edited = "", [], set()
    is_outermost, known = not _importing, set(modules)
    with contextlib.suppress(Exception):  # No value may fail the user's import.
        source = _read(path)
        words = set(re.findall(r"\w+", source)) if is_outermost else ()
        others = [other for other in known - {name} if other.rpartition(".")[2] in words]
        edited = {first(variable) or variable for variable, _ in _changed(others)}
    _importing.append(name)
    try:
        yield
    finally:
        _importing.remove(name)
    with contextlib.suppress(Exception):
        others += modules.keys() - known if is_outermost else ()
        for variable, value in _changed(others):
            if (old := first(variable)) is None and variable not in edited:
                modules[variable.partition(":")[0]].variables[variable] = _first(value)
            elif old is not None and old not in edited:
                vars(old).update(vars(_first(value)))
    with contextlib.suppress(Exception):
        modules.pop(name, None)
        _record(name, source, is_late=False)


def record_late(name: str) -> None:
    source = ""
    with contextlib.suppress(Exception):  # The file may be gone since, or half edited.
        ast.parse(text := _read(scopes.path_of(name)))
        source = text
    with contextlib.suppress(Exception):
        _record(name, source, is_late=True)


def _read(path: str) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _changed(names: list[str]) -> Iterator[tuple[str, Any]]:
    """Those variables of these modules that are new, or no longer as they were imported."""
    for name in sys.modules.keys() & names:
        for variable, value in _variables(sys.modules[name], f"{name}:"):
            old = first(variable)
            if not definitions.is_cached(value) and (not old or old.digest):
                yield from [(variable, value)] * (not old or digest(value) != old.digest)


def _record(name: str, source: str, *, is_late: bool) -> None:
    literals = _literals(source) if is_late else {}
    module = Module(source, is_late, scopes.modification_time(name), {}, [], [])
    for function in list(vars(sys.modules[name]).values()):
        if type(function) is FunctionType and is_users_file(function.__code__.co_filename):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            module.cells.extend(cells)
    for variable, value in _variables(sys.modules[name], f"{name}:"):
        if definitions.is_cached(value):
            module.cached.append(variable)
            continue
        # After `from config import CFG`, what counts is how `config` left it.
        home = _homes.get(id(value), "")
        found = module.variables.get(home) or first(home)
        if not (found and scopes.look_up(home, {}) is value):
            # An enum's member or a field is not what its line says, and nor is a late singleton.
            is_plain = type(value) in (*ATOMS, dict, list, tuple, set)
            written = literals.get(variable.partition(":")[2], (value,)) if is_plain else (value,)
            found = replace(_first(written[0]), id=id(value))
            _homes.update({} if _is_flat(value) else {id(value): variable})
        module.variables[variable] = found
    modules[name] = module


def unchanged_keys(name: str, value: Any) -> frozenset[Any] | None:
    """Those of a variable's keys or attributes that are as the import left them, if it is known."""
    old = first(name)
    if not old or old.id != id(value) or old.keys is None or (now := _keys(value)) is None:
        return None
    return frozenset(key for key, known in now.items() & old.keys.items() if known)


def _keys(value: Any) -> dict[Any, bytes | None] | None:
    if form_of_instances(type(value)) is not Form.KEYED:
        return None
    items = contents(value)
    is_plain = len(items) <= _KEYS and ATOMS.issuperset(map(type, items))
    return {key: digest(item) for key, item in items.items()} if is_plain else None


def first(name: str) -> First | None:
    module = modules.get(name.partition(":")[0])
    return module.variables.get(name) if module else None


def digest(value: Any) -> bytes | None:
    """The same in any process. None for a value that cannot be pickled."""
    if _is_flat(value):
        return digest_of(value)
    return fingerprint(value, vars(sys.modules["__main__"]))


def is_definition(value: Any) -> bool:
    wrapped = definitions.is_cached(value) or hasattr(type(value), "__get__")
    return wrapped or isinstance(value, (type, ModuleType))


def of_function(function: FunctionType) -> list[str]:
    """The attributes in which a function keeps state."""
    if definitions.is_dispatcher(function):
        return ["registry"]
    own = [name for name in vars(function) if not name.startswith("__")]
    return own + [name for name in scopes.DEFAULTS if getattr(function, name)]


def _variables(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    module, _, path = prefix.partition(":")
    for attribute, value in list(vars(owner).items()):
        name = prefix + attribute
        if type(value) is FunctionType:
            for part in of_function(value) if value.__module__ == module else ():
                yield f"{name}.{part}", scopes.look_up(f"{name}.{part}", {})
        elif issubclass(type(value), type):
            is_its_home = (value.__module__, value.__qualname__) == (module, path + attribute)
            if is_its_home and not issubclass(value, enum.Enum):
                yield from _variables(value, f"{name}.")
        elif definitions.is_cached(value) or not (is_definition(value) or attribute[:2] == "__"):
            yield name, value


def _is_flat(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def _first(value: Any) -> First:
    if _is_flat(value) or issubclass(type(value), logging.Logger):  # It leads to all the others.
        return First(id(value), digest(value), _is_flat(value))
    inside = reach([value], _OBJECTS)
    forms = {kind: form_of_instances(kind) for kind in set(map(type, inside.values()))}
    arrays = [part for part in inside.values() if forms[type(part)] is Form.ARRAY]
    on_gpu = any(kinds.is_cupy_array(x) or getattr(x, "is_cuda", False) for x in arrays)
    if inside.skipped or on_gpu or sum(getattr(x, "nbytes", 0) for x in arrays) > _BYTES:
        return First(id(value), None)
    others = (kind for kind, form in forms.items() if form is Form.OPAQUE or kind is object)
    is_data = all(issubclass(kind, type) for kind in others)
    return First(id(value), digest(value), is_data, _keys(value))


def _literals(source: str) -> dict[str, tuple[Any]]:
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

    read(ast.parse(source), "")
    return found
