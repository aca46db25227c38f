"""Names outside the main namespace, written "module:attribute" or "module:Class.attribute"."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from nbdist.errors import is_users_file
from nbdist.wire import definitions, objects
from nbdist.wire.codec import Namespace
from nbdist.wire.objects import GONE

DEFAULTS = ("__defaults__", "__kwdefaults__")  # A function has these outside its `__dict__`.


def path_of(module: str) -> str:
    # Through __dict__, since asking a lazy module for an attribute would load it.
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def modification_time(module: str) -> int:
    try:
        return os.stat(path_of(module)).st_mtime_ns
    except OSError:
        return 0


def is_users_module(module: str) -> bool:
    return module != "__main__" and is_users_file(path_of(module))


def is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_module(str(kind.__module__))


def shown(name: str) -> str:
    return name.replace(":", ".")


def look_up(name: str, namespace: Namespace) -> Any:
    """GONE if there is no such name."""
    if ":" not in name:
        return namespace.get(name, GONE)
    module, _, path = name.partition(":")
    found = sys.modules.get(module, GONE)
    for attribute in path.split("."):
        if attribute in DEFAULTS and type(found) is FunctionType:
            return getattr(found, attribute)
        if attribute == "registry" and definitions.is_dispatcher(found):
            return _always_the_same(tuple(vars(found)["registry"].items()))
        found = getattr(found, "__dict__", {}).get(attribute, GONE)
    return found


@functools.lru_cache
def _always_the_same(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """One object for equal ones, since a new object counts as an assignment."""
    return items


def bind(name: str, value: Any, namespace: Namespace) -> None:
    """GONE removes the name."""
    if ":" not in name:
        return objects.put(namespace, name, value)
    module, _, path = name.partition(":")
    *way, attribute = path.split(".")
    owner = functools.reduce(getattr, way, importlib.import_module(module))
    if attribute == "registry" and definitions.is_dispatcher(owner):
        return definitions.register(owner, dict(value))
    return delattr(owner, attribute) if value is GONE else setattr(owner, attribute, value)


def reads_any_name(reads: Collection[str], words: Collection[str]) -> bool:
    """Whether code can read global names that it does not spell out."""
    through_module = "user_ns" in words or ("modules" in words and "__main__" in words)
    return through_module or any(name in reads for name in ("eval", "exec", "globals"))
