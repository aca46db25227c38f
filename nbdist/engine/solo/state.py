"""What libraries keep for the whole process, and must keep twice: for the pool, and for solo."""

from __future__ import annotations

from typing import Any

from nbdist.spmd import context

_aside: dict[tuple[Any, str], Any] = {}


def is_solo() -> bool:
    return context.current.alone is not None


def keep_apart(owner: Any, name: str, *, pool: Any, solo: Any) -> None:
    """From now on `owner.name` has a value in each world. These are the first."""
    if (owner, name) not in _aside:
        now, _aside[owner, name] = (solo, pool) if is_solo() else (pool, solo)
        setattr(owner, name, now)


def swap() -> None:
    for (owner, name), other in _aside.items():
        _aside[owner, name] = getattr(owner, name)
        setattr(owner, name, other)
