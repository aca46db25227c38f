"""Objects that stay in their process, and stand for the receiver's own.

These are the standard streams, and a library's module-level objects that turned out not to pickle.
"""

from __future__ import annotations

import importlib
import inspect
import operator
import pickle
import sys
from collections import deque
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from nbdist.values import kinds

_STREAMS = ("stdout", "stderr")
_IPYTHONS_WRITE = "InteractiveShell._tee.<locals>.write"  # It is `sys.stdout.write` during a cell.
_NOT_SEARCHED = ("nbdist", "IPython", "ipykernel")
_homes: dict[int, tuple[Any, str, str]] = {}  # By id: the object, its module and its name there.
_homeless: deque[tuple[int, type]] = deque(maxlen=256)  # A search takes milliseconds.
_notes: list[str] = []


def stream_name(value: Any) -> str | None:
    """Also of one that was the stream before a redirection."""
    if kinds.is_a(value, "ipykernel.iostream", "OutStream"):
        return str(value.name)
    for name in _STREAMS:
        if value is getattr(sys, name) or value is getattr(sys, f"__{name}__"):
            return name
    return None


def is_resident(value: Any) -> bool:
    return id(value) in _homes


def reduce(value: Any) -> tuple[Any, ...] | None:
    if home := _homes.get(id(value)):
        return _own, (*home[1:], type(value).__qualname__)
    if hasattr(type(value), "write") and (name := stream_name(value)):
        return getattr, (sys, name)
    if type(value) is MethodType and (name := stream_name(value.__self__)):
        return operator.attrgetter(f"{name}.{value.__name__}"), (sys,)  # Its class is another.
    if type(value) is FunctionType and value.__qualname__ == _IPYTHONS_WRITE:
        channel = inspect.getclosurevars(value).nonlocals["channel"]
        return operator.attrgetter(f"{channel}.write"), (sys,)
    return None


def ids() -> list[int]:
    return list(_homes)


def adopt(unsendable: Sequence[Any]) -> bool:
    """Make a resident of the first of these that a library holds, if there is one."""
    for value in unsendable:
        if is_resident(value) or (id(value), type(value)) in _homeless:
            continue
        if found := _places(value):
            _, module, name = min(found)
            _homes[id(value)] = value, module, name
            _notes.append(
                f"`{module}.{name}` cannot be sent, so each rank uses its own. What the notebook "
                "set up on it does not apply there; set it up in a %%prun cell"
            )
            return True
        _homeless.append((id(value), type(value)))
    return False


def take_notes() -> list[str]:
    return [_notes.pop(0) for _ in range(len(_notes))]


def _places(value: Any) -> list[tuple[int, str, str]]:
    found = []
    for module, contents in list(sys.modules.items()):
        variables = dict(getattr(contents, "__dict__", {}))
        is_installed = "-packages" in str(variables.get("__file__"))
        if is_installed and not module.startswith(_NOT_SEARCHED):
            names = (name for name, held in variables.items() if held is value)
            found += [(len(module), module, name) for name in names if not name.startswith("_")]
    return found


def _own(module: str, name: str, kind: str) -> Any:
    value = getattr(importlib.import_module(module), name, None)
    if type(value).__qualname__ != kind:  # A call made it, as `wandb.init()` makes `wandb.run`.
        raise pickle.UnpicklingError(
            f"`{module}.{name}` ({kind}) cannot be sent, and importing {module} makes none. "
            "Make it on the ranks instead, as in a %%prun cell"
        )
    _homes[id(value)] = value, module, name
    return value
