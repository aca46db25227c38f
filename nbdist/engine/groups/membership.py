"""The rank's process groups: joining them, watching them, breaking them and building them again.

A repair gives every group a successor with the same name and members, on a new store, and points
users' objects at it. Nothing that was in flight on the old connections can meet a new collective.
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
import torch.distributed as dist

from nbdist.engine.groups import c10d, heap
from nbdist.engine.groups.messaging import Messaging
from nbdist.wire.launch import RankSpec
from nbdist.wire.messages import Layout
from nbdist.wire.traffic import NEW_GROUP, GroupSpec, Operation, Traffic

# The pool finds deadlocks itself, so a rank may wait for a slow one for as long as it takes.
_PATIENCE = timedelta(days=24)


class Groups:
    def __init__(self, spec: RankSpec, device: torch.device, address: str) -> None:
        self._spec = spec
        self._device = device
        self._address = address
        self._server: Any = None
        self._old: dict[str, c10d.Group] = {}
        self._retired: list[Any] = []
        self._specs: dict[str, GroupSpec] = {}
        self._baseline: dict[str, int] = {}
        self._joined_at = 0
        self._aborting = threading.Lock()
        self._aborted = False
        self._messaging = Messaging()
        c10d.on_new_group(lambda spec: self._specs.update({spec.name: spec}))
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def open_store(self) -> tuple[str, int]:
        """Rank 0 hosts the store, apart from its own client, so that `abort` can close it."""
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

    def join(self, address: tuple[str, int], layout: Layout) -> None:
        os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
        self._aborted = False
        store = c10d.TCPStore(*address, timeout=_PATIENCE, use_libuv=False)
        excepthook = sys.excepthook
        c10d.init_process_group(
            self._spec.backend,
            store=c10d.PrefixStore("nbdist", store),
            rank=self._spec.rank,
            world_size=self._spec.world_size,
            timeout=_PATIENCE,
        )
        sys.excepthook = excepthook  # torch wraps it anew each time.
        if self._spec.backend == "nccl":  # It connects on first use, a wait that nothing can end.
            dist.all_reduce(torch.zeros(1, device=self._device))
            torch.cuda.synchronize(self._device)
        c10d.remake_groups(layout.groups, layout.group_count)
        self._specs = {spec.name: spec for spec in layout.groups}
        self._messaging.reset()
        new = c10d.groups()
        self._baseline = {name: c10d.sequence_number(group) for name, group in new.items()}
        self._joined_at = time.time_ns()
        if self._old:
            self._hand_over(new)

    def _hand_over(self, new: dict[str, c10d.Group]) -> None:
        names = self._old.keys() & new.keys()
        old = [self._old[name] for name in names]
        self._old = {}
        heap.repoint(old, [new[name] for name in names])

    def abort(self) -> None:
        with self._aborting:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            self._server = None  # Frees ranks that wait in new_group.
            self._messaging.abort()
            if not self._aborted:
                self._aborted = True
                c10d.abort(list(c10d.groups().values()))

    def leave(self) -> Layout:
        current = c10d.groups()
        if not dist.is_initialized():
            return Layout(group_count=0)
        self.abort()
        layout = Layout(
            tuple(s for s in self._specs.values() if s.name in current), c10d.group_count()
        )
        self._old = {**current, **self._old}
        self._retired += map(c10d.backends, current.values())
        c10d.destroy_process_group()
        return layout

    def drop_retired(self) -> None:
        """On a thread, since a backend's destructor waits for its workers."""
        retired, self._retired = self._retired, []
        threading.Thread(target=retired.clear, daemon=True).start()

    def traffic(self) -> Traffic:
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
        recorded = c10d.recorded_operations(self._spec.backend)
        return tuple(operation for created, operation in recorded if created > self._joined_at)
