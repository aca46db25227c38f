"""The rank's process groups: joining them, watching them, breaking them and building them again.

A repair gives every group a successor with the same name and members, on a new store, and points
users' objects at it. Nothing that was in flight on the old connections can meet a new collective.

torch always has groups. Between an abort and the next good join they are the dead ones, which
still know their ranks. A join that fails puts those back, so it can be tried any number of times.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import warnings
from datetime import timedelta
from typing import Any

import torch

from nbdist.engine.groups import c10d, dead, descriptors, heap
from nbdist.engine.groups.breaker import Breaker
from nbdist.engine.groups.messaging import Messaging
from nbdist.wire.launch import Address, RankSpec
from nbdist.wire.messages import Layout
from nbdist.wire.traffic import NEW_GROUP, GroupSpec, Operation, Traffic

# The pool finds deadlocks itself, so a rank may wait for a slow one for as long as it takes.
_PATIENCE = timedelta(days=24)
_CONNECT_SECONDS = 30


class Groups:
    def __init__(self, spec: RankSpec, device: torch.device, address: str) -> None:
        self._spec = spec
        self._device = device
        self._address = address
        self._server: Any = None
        self._store: Address | None = None
        self._retired: list[Any] = []
        self._specs: dict[str, GroupSpec] = {}
        self._baseline: dict[str, int] = {}
        self._joined_at = 0  # Stays 0 until it first joins.
        self._left = True
        self._aborting = threading.Lock()
        self._breaker = Breaker()
        self._messaging = Messaging(self._breaker)
        c10d.watch_new_groups(lambda spec: self._specs.update({spec.name: spec}), self._breaker)
        c10d.swap_registry(c10d.unconnected(spec.backend, spec.rank, spec.world_size))
        self.abort()
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def open_store(self) -> Address:
        """Rank 0 hosts the store, apart from its own client, so that `abort` can close it."""
        descriptors.require(self._spec.world_size)
        listener = socket.create_server((self._address, 0), backlog=1024)  # Not every interface.
        port = listener.getsockname()[1]
        self._server = c10d.TCPStore(
            self._address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
        return self._address, port

    def join(self, address: Address, layout: Layout) -> None:
        """Follows `leave`, unless it is the first. If it fails, the rank is as it was before."""
        with self._aborting:
            before, specs = c10d.swap_registry(c10d.Registry()), dict(self._specs)
            self._store = address
            self._breaker.reset()
        try:
            self._connect(address, layout)
        except BaseException:
            self.abort()
            _drop([c10d.backends(group) for group in c10d.groups().values()])
            with self._aborting:
                c10d.swap_registry(before)
                self._specs = specs
            raise
        old = {name: group for group, name in before.tables["pg_names"].items()}
        del before  # Its tables would be searched as if they were the user's.
        self._specs = {spec.name: spec for spec in layout.groups}
        self._messaging.reset()
        new = c10d.groups()
        self._baseline = {name: c10d.sequence_number(group) for name, group in new.items()}
        self._joined_at, self._left = time.time_ns(), False
        self._retired += map(c10d.backends, old.values())
        names = old.keys() & new.keys()
        heap.repoint([old.pop(name) for name in names], [new[name] for name in names])

    def _connect(self, address: Address, layout: Layout) -> None:
        descriptors.require(self._spec.world_size)
        os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
        store = self._breaker.wait_for(lambda: _reach_store(address))
        excepthook = sys.excepthook
        c10d.init_process_group(
            self._spec.backend,
            store=c10d.PrefixStore("nbdist", store),
            rank=self._spec.rank,
            world_size=self._spec.world_size,
            timeout=_PATIENCE,
        )
        sys.excepthook = excepthook  # torch wraps it anew each time.
        c10d.remake_groups(layout.groups, layout.group_count)
        self._breaker.check()

    def abort(self) -> None:
        """From any thread, in any state, any number of times."""
        with self._aborting:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            self._breaker.trip()
            if self._store is not None:
                descriptors.hang_up_on(self._store)
            self._server = None
            living = [group for group in c10d.groups().values() if not dead.is_dead(group)]
            for group in living:
                dead.declare(group)
            c10d.abort(living)

    def leave(self) -> Layout:
        self.abort()
        self._left = True
        if not self._joined_at:
            return Layout(group_count=0)
        current = c10d.groups()
        return Layout(
            tuple(s for s in self._specs.values() if s.name in current), c10d.group_count()
        )

    def drop_retired(self) -> None:
        retired, self._retired = self._retired, []
        _drop(retired)

    def traffic(self) -> Traffic:
        if self._left:
            return Traffic()
        groups = c10d.groups()
        spent = self._messaging.uncollective
        members = {name: c10d.members(group) for name, group in groups.items()}
        counts = {
            name: c10d.sequence_number(group) - spent[name] - self._baseline.get(name, 0)
            for name, group in groups.items()
        }
        members[NEW_GROUP], counts[NEW_GROUP] = (
            tuple(range(self._spec.world_size)),
            c10d.group_count(),
        )
        making = next(
            ((spec.name, spec.ranks) for spec in reversed(list(self._specs.values()))), None
        )
        sent, received = dict(self._messaging.sent), dict(self._messaging.received)
        return Traffic(members, counts, sent, received, making)

    def operations(self) -> tuple[Operation, ...]:
        recorded = [] if self._left else c10d.recorded_operations(self._spec.backend)
        return tuple(operation for created, operation in recorded if created > self._joined_at)


def _reach_store(address: Address) -> Any:
    # torch would keep trying a store that is gone, and log each try.
    socket.create_connection(address, _CONNECT_SECONDS).close()
    store = c10d.TCPStore(*address, timeout=timedelta(seconds=_CONNECT_SECONDS), use_libuv=False)
    store.set_timeout(_PATIENCE)
    return store


def _drop(backends: list[Any]) -> None:
    """On a thread, since a backend's destructor waits for its workers."""
    threading.Thread(target=backends.clear, daemon=True).start()
