"""Subclasses of dict whose keys are attributes too, as configs often are.

Pickle fills one through its own `__setitem__`, which may copy a list for the key but not for the
attribute, and it drops `self.__dict__ = self`. Either way the two would part.
"""

from __future__ import annotations

import copyreg
from typing import Any

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__", "__new__")


def reduce_attribute_dict(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if not (issubclass(kind, dict) and kind.__dictoffset__) or kind in copyreg.dispatch_table:
        return None
    bases = (base for base in kind.__mro__ if base not in (dict, object))
    if any(vars(base).get(hook) for base in bases for hook in _HOOKS):
        return None
    own = object.__getattribute__(value, "__dict__")
    if own is not value and not any(dict.__contains__(value, name) for name in own):
        return None  # It may count on pickle calling its `items` and `__setitem__`.
    state = dict(dict.items(value)), None if own is value else dict(own)
    return _make, (kind,), state, None, None, _fill


def _make(kind: type[dict[Any, Any]]) -> Any:
    return dict.__new__(kind)


def _fill(value: Any, state: tuple[dict[Any, Any], dict[str, Any] | None]) -> None:
    items, attributes = state
    dict.update(value, items)
    object.__setattr__(value, "__dict__", value if attributes is None else attributes)
