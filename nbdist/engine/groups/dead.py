"""Makes the use of an aborted group fail at once, with an error that says why.

torch's methods are wrapped only while Python holds such a group, so a healthy step pays nothing.
"""

from __future__ import annotations

import re
import weakref
from typing import Any

import torch.distributed as dist

from nbdist.engine.groups import breaker, c10d
from nbdist.errors import NbdistError

LEFT_BEHIND = (
    "this process group is from before the pool's last repair. It is held where nbdist could not "
    "put its successor, or not all of its ranks had made it. Take it again from a variable or from "
    "dist.group.WORLD, or make a new one with new_group"
)
_COMMUNICATES = re.compile("_?(all|broadcast|reduce|gather|scatter|send|recv)|.*barrier")

_dead: weakref.WeakSet[c10d.Group] = weakref.WeakSet()
_originals: dict[str, Any] = {}


def is_dead(group: object) -> bool:
    return type(group) is dist.ProcessGroup and group in _dead


def is_left_behind(group: object) -> bool:
    return is_dead(group) and group not in c10d.groups().values()


def declare(group: c10d.Group) -> None:
    _dead.add(group)
    weakref.finalize(group, _unwrap_if_none_is_left).atexit = False
    for name in filter(_COMMUNICATES.match, vars(dist.ProcessGroup).keys() - _originals.keys()):
        _wrap(name)


def _wrap(name: str) -> None:
    _originals[name] = vars(dist.ProcessGroup)[name]
    original = getattr(dist.ProcessGroup, name)

    def checked(group: c10d.Group, *args: Any, **kwargs: Any) -> Any:
        if group in _dead:
            raise NbdistError(LEFT_BEHIND) if is_left_behind(group) else breaker.broken()
        return original(group, *args, **kwargs)

    setattr(dist.ProcessGroup, name, checked)


def _unwrap_if_none_is_left() -> None:
    while _originals and not list(_dead):
        setattr(dist.ProcessGroup, *_originals.popitem())
