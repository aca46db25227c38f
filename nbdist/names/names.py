"""The one way into the rules for names.

The caller's thread plans. The IO loop reports what the ranks did, and never takes the lock, which
a long plan may hold: its reports wait in a queue until the next plan.
"""

from __future__ import annotations

import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.names import surroundings
from nbdist.names.ledger import Account, Ledger, Plan, Shipment
from nbdist.names.reads import Usage
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.parcel import Package


@dataclass(frozen=True)
class Planned:
    """What the ranks need before one call."""

    stamp: int
    deaths: int  # It is for the ranks as they were after this many deaths.
    deliveries: dict[int, tuple[m.Deliver, tuple[Package, ...]]]
    reachable: frozenset[str]  # The notebook's names that the call's code may reach.
    notes: Sequence[str]
    autoreload: bool
    delivered: Callable[[int, m.Receipt], None]
    ran: Callable[[int, m.Done], None]


class Names:
    def __init__(self, world_size: int, first: surroundings.Setting, *, local: bool) -> None:
        """`first` is what the ranks started with. `local` ranks follow the folder and path."""
        self.namespace = codec.main_namespace()
        self.deaths = 0
        self._shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        hidden = getattr(self._shell, "user_ns_hidden", {})
        self._ledger = Ledger(self.namespace, hidden, world_size)
        self._first = first
        self._local = local
        self._lock = threading.RLock()
        self._reports: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._assigned: defaultdict[int, set[str]] = defaultdict(set)
        self._settings: dict[int, surroundings.Setting] = {}
        self._epoch_at_cell_start = 0

    def plan(
        self,
        ranks: Sequence[int],
        usage: Usage,
        *,
        push: Sequence[str] = (),
        scatter: Sequence[str] = (),
        given: dict[str, Any] | None = None,
        unchanged: bool = False,
    ) -> Planned:
        """`unchanged` vouches that no notebook code has run since the last plan."""
        ledger = self._ledger
        with self._lock:
            deaths = self.deaths
            self._catch_up()
            ledger.scatter([*push, *(given or ())], on=False)
            ledger.scatter(scatter, on=True)
            ledger.observer.epoch += not unchanged
            plan = ledger.plan(ranks, usage, push=[*push, *scatter], given=given)
            return self._planned(plan, ranks, deaths)

    def _planned(self, plan: Plan, ranks: Sequence[int], deaths: int) -> Planned:
        accounts, autoreload = list(self._ledger.accounts), self._autoreload()
        setting = surroundings.wanted(self._first, local=self._local and bool(ranks))
        deliveries = {}
        for rank in ranks:
            changes = surroundings.changes(self._settings.get(rank, self._first), setting)
            shipment = plan.shipments.setdefault(rank, Shipment())
            if changes or shipment.offers or shipment.imports:
                request = m.Deliver(
                    shipment.offers, (), shipment.imports, changes, autoreload, plan.stamp
                )
                deliveries[rank], shipment.packages = (request, shipment.packages), ()

        def delivered(rank: int, receipt: m.Receipt) -> None:
            self._settings[rank] = setting
            self._reports.put(
                lambda: self._ledger.delivered(accounts[rank], plan.shipments[rank], receipt)
            )

        def ran(rank: int, done: m.Done) -> None:
            done = replace(done, value=None, failure=None)
            self._assigned[rank] |= done.assigned
            self._reports.put(lambda: self._ledger.ran(accounts[rank], plan, done))

        return Planned(
            plan.stamp, deaths, deliveries, plan.observed, plan.notes, autoreload, delivered, ran
        )

    def rank_lost(self, rank: int) -> m.MarkLost:
        """From the IO loop. Returns what the rank's successor must know."""
        self._settings.pop(rank, None)
        self._reports.put(lambda: self._ledger.accounts.__setitem__(rank, Account()))
        self.deaths += 1  # Last, so that a plan that sees this count also sees the empty rank.
        return m.MarkLost(frozenset(self._assigned.pop(rank, ())), self._ledger.clock)

    def cell_starts(self) -> None:
        self._epoch_at_cell_start = self._ledger.observer.epoch + 1

    def cell_assigned(self, names: Iterable[str]) -> None:
        """`x = 1` is the latest assignment even if the notebook's `x` was 1 already."""
        with self._lock:
            self._ledger.observer.assigned_again(names, self._epoch_at_cell_start)

    def bound_by_out(self, name: str) -> None:
        with self._lock:
            self._ledger.bound_by_out(name)

    def is_assigned_on_ranks(self, name: str) -> bool:
        with self._lock:
            self._catch_up()
            return any(name in account.assigned for account in self._ledger.accounts)

    def call_ended(self) -> None:
        """Take in what the ranks reported, before the notebook's own code goes on."""
        with self._lock:
            self._catch_up()

    def _catch_up(self) -> None:
        while not self._reports.empty():
            self._reports.get()()

    def _autoreload(self) -> bool:
        magics = self._shell and self._shell.magics_manager.registry.get("AutoreloadMagics")
        return bool(magics and magics._reloader.enabled)
