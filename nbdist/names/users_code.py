"""Finds the user's own functions behind a call or a write, and what they keep."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbdist.names.resolving import results_of
from nbdist.values import kinds
from nbdist.wire import as_imported, definitions, scopes
from nbdist.wire.objects import ATOMS, contents

_WRAPPERS = 4


def caches_of(value: Any) -> Iterable[str]:
    names = (name for module in list(as_imported.modules.values()) for name in module.cached)
    for name in names if type(value) not in ATOMS else ():
        cached = scopes.look_up(name, {})
        if definitions.is_cached(cached) and any(x is value for x in results_of(cached)):
            yield f"{cached.__module__}.{cached.__qualname__}"


def closures_of(value: Any) -> Iterable[tuple[str, str]]:
    """The modules and variables of the cells that are this value, or hold it."""
    for name, module in list(as_imported.modules.items()) if type(value) not in ATOMS else ():
        for variable, cell in module.cells:
            if any(x is value for x in (cell, *contents(cell).values())):
                yield name, variable


def exported(module: str) -> Iterable[str]:
    variables = getattr(sys.modules.get(module), "__dict__", {})
    return variables.get("__all__") or [name for name in variables if not name.startswith("_")]


def is_users(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    module = str(value.__globals__.get("__name__"))
    return module == "__main__" or scopes.is_users_module(module)


def unwrapped(value: Any) -> Any:
    """Also from under decorators such as `torch.no_grad()`. None if there is none."""
    for _ in range(_WRAPPERS):
        inner = inspect.getattr_static(value, "__wrapped__", None)
        if inner is None:
            break
        value = inner
    return value if is_users(value) else None


def called(value: Any) -> Any:
    """The user's method that calling this object runs, or None."""
    method = "forward" if kinds.is_module(value) else "__call__"
    return unwrapped(inspect.getattr_static(type(value), method, None))


def is_patch(owner: Any, attribute: Any) -> bool:
    if not isinstance(owner, (type, ModuleType)):
        return False
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    if home in ("__main__", "sys", "builtins") or scopes.is_users_module(str(home)):
        return False
    value = vars(owner).get(attribute)
    return scopes.is_users_class(value) if isinstance(value, type) else is_users(value)


def setter(owner: Any, key: Any, *, is_attribute: bool) -> tuple[Any, list[Any]]:
    """The user's method that this write runs, or None, and its arguments before the value."""
    kind = type(owner)
    if is_attribute and type(found := inspect.getattr_static(kind, key, None)) is property:
        return unwrapped(found.fset), []
    method = "__setattr__" if is_attribute else "__setitem__"
    return unwrapped(inspect.getattr_static(kind, method, None)), [key]


def inherited(owner: Any, after: Any, name: str) -> Any:
    """What `super()` finds in a method of the class `after`, if it is the user's."""
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    later = bases[bases.index(after) + 1 :] if isinstance(after, type) and after in bases else ()
    method = next((vars(base)[name] for base in later if name in vars(base)), None)
    return unwrapped(method.__func__ if type(method) is classmethod else method)
