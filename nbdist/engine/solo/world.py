"""A second set of process groups, whose default group is this rank alone.

A thread stays in the world of the one that made it. So a checkpoint that is being written in the
background keeps the pool's groups during a solo call, and so does the side thread.

torch keeps its groups in the private `_world`, and its own threaded tests replace that in the same
way. Tried with torch 2.13.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as internals

from nbdist.engine import threads
from nbdist.engine.adapters.patching import around
from nbdist.errors import NbdistError
from nbdist.wire.launch import RankSpec

POOLS_GROUP = (
    "a map's item or a solo call used a process group of the whole pool, which would mix its "
    "numbers with those of other ranks. Make its models, meshes and groups inside it, or run it "
    "on all ranks together, with %%prun or pool.run"
)
# Compiled code and the flight recorder know a group by its name, so no other may have the same.
_NAMES_FOR_EACH_RANK = 1_000_000
_PATIENCE = timedelta(minutes=30)

_native: Any = torch._C._distributed_c10d
_pools: Any = internals._world
_make_group: Any = internals._new_process_group_helper  # Before the pool watches it.


class World:
    def __init__(self, spec: RankSpec) -> None:
        self._spec = spec
        self._groups = _Groups((spec.rank + 1) * _NAMES_FOR_EACH_RANK)
        self._is_not_a_member = internals._rank_not_in_group
        self._is_entered = False
        self._threads: WeakSet[threading.Thread] = WeakSet()

        @around(threading.Thread, "start")
        def _(start: Any, thread: threading.Thread) -> None:
            if self._has_this_thread():
                self._threads.add(thread)
            start(thread)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._is_entered = True
        self._divide()
        try:
            self._prepare()
            yield
        finally:
            self._is_entered = False
            self.tidy()

    def tidy(self) -> None:
        """Once no thread of a solo call is left, torch is as it was, and a step pays nothing."""
        if not self._threads or self._threads.isdisjoint(threading.enumerate()):
            internals._world, internals._rank_not_in_group = _pools, self._is_not_a_member

    def _divide(self) -> None:
        def check(group: Any) -> bool:
            """Every collective and message asks this first."""
            if group in _pools.pg_map and self._has_this_thread():
                raise NbdistError(POOLS_GROUP)
            return self._is_not_a_member(group)

        internals._world = cast(Any, _ByThread(self._groups, self._has_this_thread))
        internals._rank_not_in_group = check

    def _has_this_thread(self) -> bool:
        thread = threading.current_thread()
        return self._is_entered if threads.is_main(thread) else thread in self._threads

    def _prepare(self) -> None:
        groups = self._groups
        if groups.default_pg is None:
            self._make_default_group()
        try:
            _native._resolve_process_group(groups.default_pg.group_name)
        except RuntimeError:  # A repair makes torch forget every name.
            for group, name in groups.pg_names.items():
                _native._register_process_group(name, group)

    def _make_default_group(self) -> None:
        """NCCL connects on first use, so an item that makes no collective pays nothing for it."""
        groups, backend = self._groups, self._spec.backend
        both = dist.Backend("cpu:gloo,cuda:nccl" if backend == "nccl" else backend)
        name, groups.group_count = str(groups.group_count), groups.group_count + 1
        store = _native.HashStore()
        group, store = _make_group(1, 0, [], both, store, name, timeout=_PATIENCE)
        groups.pg_map[group] = dist.Backend(backend), store
        groups.pg_group_ranks[group] = {0: 0}
        groups.default_pg = group


class _Groups:
    """What torch's `_World` holds."""

    def __init__(self, count: int) -> None:
        self.default_pg: Any = None
        self.group_count = count
        self.comms: list[Any] = []

    def __getattr__(self, table: str) -> Any:
        return vars(self).setdefault(table, type(getattr(_pools, table))())


class _ByThread:
    def __init__(self, own: _Groups, is_solo: Callable[[], bool]) -> None:
        vars(self)["_choose"] = lambda: own if is_solo() else _pools

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choose(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._choose(), name, value)
