"""The rank's process groups: joining them, watching them, breaking them and building them again.

A repair gives every group a successor with the same name and members, on a new store, and points
users' objects at it. Nothing that was in flight on the old connections can meet a new collective.

torch always has groups. Between an abort and the next good join they are the dead ones, which
still know their ranks. A join that fails puts those back, so it can be tried any number of times.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed.nn  # Imported later, its default arguments would hold the first group.

from nbdist.engine import threads
from nbdist.engine.groups import c10d, dead, descriptors, graphs, heap
from nbdist.engine.groups.breaker import Breaker
from nbdist.engine.groups.messaging import Messaging
from nbdist.engine.training import passes
from nbdist.wire.codec import main_namespace
from nbdist.wire.launch import Address, RankSpec
from nbdist.wire.messages import Layout
from nbdist.wire.traffic import NEW_GROUP, GroupSpec, Operation, Traffic

# The pool finds deadlocks itself, so a rank may wait for a slow one for as long as it takes.
_PATIENCE = timedelta(days=24)
_CONNECT_SECONDS = 30
_ABORT_SECONDS = 1  # The side thread has probes to answer.
_LEAVE_SECONDS = 15  # An abort that takes longer is left behind, and the next join is tried anyway.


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
        self._background: set[int] = set()  # Ids of the groups that other threads have used.
        self._joined_at = 0  # Stays 0 until it first joins.
        self._left = True
        self._aborting = threading.Lock()
        self._breaker = Breaker()
        self._messaging = Messaging(self._breaker)
        self._aborts: list[threading.Thread] = []
        self._abandoned: list[threading.Thread] = []
        self._graphs = graphs.Graphs()
        if spec.backend == "nccl":
            self._graphs.watch(self.traffic)
            c10d.keep_barriers_on_nccl()
        c10d.watch_new_groups(lambda spec: self._specs.update({spec.name: spec}), self._breaker)
        c10d.watch_background_use(lambda group: self._background.add(id(group)))
        passes.listeners.append(self._before_backward)
        c10d.swap_registry(c10d.unconnected(spec.backend, spec.rank, spec.world_size))
        self.abort()
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")

    def _before_backward(self) -> None:
        """DDP starts its collectives from native code, where we cannot see which thread did."""
        if threads.is_background(thread := threading.current_thread()):
            threads.communicating.add(thread)
            self._background.update(map(id, c10d.groups().values()))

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
        self._background.clear()
        new = c10d.groups()
        self._graphs.replayed.clear()
        lanes = (lane for group in new.values() for lane in c10d.lanes(group).items())
        self._baseline = {name: c10d.sequence_number(counter) for name, counter in lanes}
        self._joined_at, self._left = time.time_ns(), False
        self._retired += map(c10d.backends, old.values())
        names = old.keys() & new.keys()
        successors = [new[name] for name in names]
        heap.repoint([old.pop(name) for name in names], successors, main_namespace().values())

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
            self._breaker.trip()
            if self._store is not None:
                descriptors.hang_up_on(self._store)
            self._server = None
            living = [group for group in c10d.groups().values() if not dead.is_dead(group)]
            for group in living:
                dead.declare(group)
            # Each on its own thread, as one can wait for a kernel or a graph that another ends.
            aborts = [abort for group in living for abort in c10d.aborts(group)]
            started = list(map(self._start, aborts + self._graphs.give_up()))
            self._aborts += started
        _wait_for(started, _ABORT_SECONDS)

    def _start(self, abort: Callable[[], None]) -> threading.Thread:
        def on_own_gpu() -> None:
            with contextlib.suppress(RuntimeError):  # A ruined context, which its call reports.
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                abort()

        thread = threading.Thread(target=on_own_gpu, daemon=True)
        thread.start()
        return thread

    def leave(self) -> Layout:
        self.abort()
        aborts, self._aborts = self._aborts, []
        _wait_for(aborts, _LEAVE_SECONDS)
        self._abandoned += [abort for abort in aborts if abort.is_alive()]
        self._left = True
        if not self._joined_at:
            return Layout(group_count=0)
        current = c10d.groups()
        return Layout(
            tuple(s for s in self._specs.values() if s.name in current), c10d.group_count()
        )

    def take_notes(self, variables: dict[str, Any]) -> list[str]:
        """What the last repair has cost."""
        abandoned, self._abandoned = self._abandoned, []
        notes = self._graphs.take_notes(variables)
        if any(abort.is_alive() for abort in abandoned):
            notes.append(
                f"an old process group of rank {self._spec.rank} did not close within "
                f"{_LEAVE_SECONDS} s and keeps its memory. The new groups work. If a CUDA graph "
                "that torch did not make has captured its collectives, destroy it: do not replay it"
            )
        return notes

    def drop_retired(self) -> None:
        retired, self._retired = self._retired, []
        _drop(retired)

    @property
    def messages_started(self) -> int:
        return self._messaging.started

    def traffic(self) -> Traffic:
        if self._left:
            return Traffic()
        members, counts, background = {}, {}, []
        for group in c10d.groups().values():
            for name, counter in c10d.lanes(group).items():
                others = self._messaging.uncollective[name] + self._baseline.get(name, 0)
                members[name] = c10d.members(group)
                background += [name] * (id(group) in self._background)
                counts[name] = c10d.sequence_number(counter) + self._graphs.replayed[name] - others
        members[NEW_GROUP], counts[NEW_GROUP] = (
            tuple(range(self._spec.world_size)),
            c10d.group_count(),
        )
        making = next(
            ((spec.name, spec.ranks) for spec in reversed(list(self._specs.values()))), None
        )
        sent, received = dict(self._messaging.sent), dict(self._messaging.received)
        helpers = threads.any_at_work()
        return Traffic(members, counts, sent, received, making, frozenset(background), helpers)

    def operations(self, beside: str = "gloo") -> tuple[Operation, ...]:
        """Those of the pool's backend, and of the one `beside` it."""
        recorded = [] if self._left else c10d.recorded_operations(self._spec.backend, beside)
        return tuple(operation for created, operation in recorded if created > self._joined_at)

    def may_hold_up_the_gpu(self, operations: tuple[Operation, ...]) -> bool:
        """The flight recorder does not see a replay, so any may be unfinished."""
        pending = [op for op in operations if not op.finished and not c10d.is_cpu_lane(op.group)]
        return self._spec.backend == "nccl" and bool(pending or self._graphs.replayed)


def _reach_store(address: Address) -> Any:
    # torch would keep trying a store that is gone, and log each try.
    socket.create_connection(address, _CONNECT_SECONDS).close()
    store = c10d.TCPStore(*address, timeout=timedelta(seconds=_CONNECT_SECONDS), use_libuv=False)
    store.set_timeout(_PATIENCE)
    return store


def _wait_for(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _drop(backends: list[Any]) -> None:
    """On a thread, since a backend's destructor waits for its workers."""
    threading.Thread(target=backends.clear, daemon=True).start()
