"""The pool that the magics use."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool


class Follower(Protocol):
    def follow(self, old: DevicePool | None, new: DevicePool) -> None: ...


followers: WeakSet[Follower] = WeakSet()
_pool: DevicePool | None = None
# The widget restarts from another thread, and a cell must not take that moment for a stop.
restarting = threading.RLock()


def current_pool() -> DevicePool | None:
    """The pool that `%%prun` runs on, or None if there is none."""
    with restarting:
        return None if _pool is None or _pool.closed else _pool


def set_current_pool(pool: DevicePool | None) -> None:
    global _pool
    old, _pool = _pool, pool
    if pool is not None and pool is not old:
        for follower in list(followers):
            follower.follow(old, pool)
