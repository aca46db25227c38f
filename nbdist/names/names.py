"""The one way into the rules for names.

The caller's thread plans. The IO loop reports what the ranks did, and never takes the lock, which
a long plan may hold: its reports wait in a queue until the next plan.
"""

from __future__ import annotations

import queue
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

from nbdist.names import behind, surroundings
from nbdist.names.accounts import Account
from nbdist.names.arguments import TrainedCopies
from nbdist.names.callbacks import Callbacks
from nbdist.names.effects import Effects
from nbdist.names.fetching import Arrival
from nbdist.names.ledger import Ledger, Plan
from nbdist.names.reads import Usage
from nbdist.names.threads import users_code_may_run
from nbdist.names.trail import Trail
from nbdist.wire import codec, definitions, imports, residents, scopes, switches
from nbdist.wire import messages as m
from nbdist.wire.collector import without_collections
from nbdist.wire.fetching import Answer, Variable
from nbdist.wire.offers import Introduction, Watch
from nbdist.wire.parcel import Package

_HISTORY = 300  # So many of the cells before the pool's start are read for what they set.
_GATHERED = (
    "`{name}` is now only one rank's slice, and no longer scattered. The others are still on "
    "their ranks: a `%%prun --out {name} --reduce cat` cell that ends with `{name}` joins them"
)
_USES = (
    "the fetched code reads the notebook's `{name}`, but the ranks have since {done} theirs. "
    "%nbdist fetch {name} brings it here"
)
_OWN_SETTING = "the ranks do not follow the notebook's `{function}`. Call it in a %%prun cell too"
_AUTOCAST = "the notebook's `torch.autocast` does not reach the ranks. Put it in the code they run"
_SEEDED = (
    "seeding the notebook does not seed the ranks. Put `{line}` in a %%prun cell, or leave out "
    "`+ rank` for the same numbers on all"
)


class Planned(NamedTuple):
    """What the ranks need before one call."""

    stamp: int
    deaths: int  # It is for the ranks as they were after this many deaths.
    deliveries: dict[int, tuple[m.Deliver, tuple[Package, ...]]]
    reachable: frozenset[str]  # The notebook's names that the call's code may reach.
    notes: Sequence[str]
    reloading: m.Reloading
    watch: Watch
    delivered: Callable[[int, m.Receipt], None]
    ran: Callable[[int, m.Done], None]
    late_notes: Callable[[], list[str]]  # On what the call turned out to do.


class Names:
    def __init__(self, world_size: int, first: surroundings.Setting, *, local: bool) -> None:
        """`first` is what the ranks started with. `local` ranks follow the folder and path."""
        self.namespace = codec.main_namespace()
        imports.watch()
        self.deaths = 0
        self.jobs: set[int] = set()  # The stamps of the calls that run or wait. Not of looks.
        self.trained_copies = TrainedCopies()
        self._shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        hidden = getattr(self._shell, "user_ns_hidden", {})
        self._ledger = Ledger(self.namespace, hidden, world_size)
        self.first = first
        self._surroundings = surroundings.Following(first, local=local)
        self._lock = threading.RLock()
        self._reports: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._assigned: defaultdict[int, set[str]] = defaultdict(set)
        self._effects = Effects(
            self._ledger.observer, self._ledger.modules, self._on_read, self._set_in_modules
        )
        self._trail = Trail(self._effects, self.namespace)
        self._callbacks = Callbacks(lambda: self._ledger.clock, self._after_callback)
        self._follows_cells = False
        self._cell_runs_here = True
        self._between_cells = True  # The user's code may have run, in a thread or a task.
        self._behind: dict[str, str] = {}  # Notes on what this cell read, by name. "" once told.
        self._told_seeds: set[tuple[str, int]] = set()  # With their functions.
        for source in getattr(self._shell, "user_ns", {}).get("_ih", [])[-_HISTORY:-1]:
            self._trail.read(source)

    def leave_alone(self, variables: Collection[str]) -> None:
        self._surroundings.leave_alone(variables)

    def adopt(self, ranks: Mapping[int, Introduction]) -> None:
        """Start against ranks that hold an earlier notebook's names. All of ours count as later.

        A rank that did not answer is taken to be like one that did.
        """
        with self._lock:
            self._ledger.observer.stamp = time.time_ns() // 1000  # Later than any earlier kernel's.
            for rank in range(len(self._ledger.accounts)) if ranks else ():
                known = ranks.get(rank) or next(iter(ranks.values()))
                self._ledger.accounts[rank] = Account.of_stranger(known)
                self._ledger.observer.scattered |= known.scattered
                self._assigned[rank] |= known.own
                definitions.expect(known.classes)

    def plan(
        self,
        ranks: Sequence[int],
        usage: Usage,
        *,
        push: Sequence[str] = (),
        scatter: Sequence[str] = (),
        given: dict[str, Any] | None = None,
        unchanged: bool = False,
        is_look: bool = False,
    ) -> Planned:
        """`unchanged` vouches that no notebook code has run since the last plan."""
        ledger = self._ledger
        with self._lock:
            deaths = self.deaths
            self._catch_up()
            if ranks:
                ledger.observer.epoch += self._between_cells or not unchanged
                self._between_cells = not usage.is_cell or users_code_may_run(self.namespace)
                if self._cell_runs_here:
                    self._trail.at_call()
            self._surroundings.renew(self._effects.switches)
            self._effects.switches.clear()
            ledger.scatter([*push, *(given or ())], on=False)
            ledger.scatter(scatter, on=True)
            with without_collections():  # Many new entries would set off one after another.
                plan = ledger.plan(
                    ranks, usage, push=[*push, *scatter], given=given, is_look=is_look
                )
            if switches.is_autocasting() and "autocast" not in plan.link.words | usage.reads:
                self._behind.setdefault("torch.autocast", _AUTOCAST)  # Once for each cell.
            plan.notes += self._take_behind() + self._seeding_note(plan, usage)
            plan.notes += self._settings_notes(plan, usage)
            plan.notes += residents.take_notes() + sorted(self._effects.notes)
            self._effects.notes.clear()
            return self._planned(plan, ranks, deaths, usage, is_look)

    def _seeding_note(self, plan: Plan, usage: Usage) -> list[str]:
        """Once for each seed, unless the ranks have been seeded since."""
        seeds = self._effects.seeds
        is_seeded = (
            any("seed" in word for word in plan.link.words | usage.reads) if seeds else False
        )
        if seeds.items() <= self._told_seeds or not (usage.is_cell or is_seeded):
            return []
        self._told_seeds.update(seeds.items())
        if is_seeded:
            return []
        return [_SEEDED.format(line="; ".join(f"{f}({seed} + rank)" for f, seed in seeds.items()))]

    def _settings_notes(self, plan: Plan, usage: Usage) -> list[str]:
        settings, self._effects.settings = self._effects.settings, {}
        left = settings.keys() - plan.link.words - usage.reads if settings else ()
        return [_OWN_SETTING.format(function=settings[name]) for name in sorted(left)]

    def _on_read(self, name: str, was_rebound: bool) -> None:
        if self._shell and name not in self._behind:
            why = behind.why_behind(self._ledger, name, set(self.jobs), was_rebound=was_rebound)
            if not (why or was_rebound):
                why = self.trained_copies.take(self._ledger.observer.value(name))
            way_out = why.rpartition(". ")[2]
            if why and not any(note.endswith(way_out) for note in self._behind.values()):
                self._behind[name] = (
                    f"this cell read the notebook's `{scopes.shown(name)}`, but {why}"
                )

    def _set_in_modules(self) -> set[str]:
        return set().union(*(account.in_modules for account in self._ledger.accounts))

    def _take_behind(self) -> list[str]:
        notes = list(filter(None, self._behind.values()))
        self._behind = dict.fromkeys(self._behind, "")
        return notes

    def _planned(
        self, plan: Plan, ranks: Sequence[int], deaths: int, usage: Usage, is_look: bool
    ) -> Planned:
        accounts = list(self._ledger.accounts)
        reloading = self._reloading()
        deliveries = {}
        for rank in ranks:
            epoch = self._ledger.observer.epoch
            wanted = self._surroundings.wanted(epoch, usage.is_cell)
            changes = self._surroundings.send(rank, plan.stamp, wanted, only_path=is_look)
            if is_look:
                job = min(set(self.jobs), default=0)
                plan.notes += self._surroundings.held_back(rank, job, wanted, plan.link.words)
            shipment = plan.shipments[rank]
            offers, modules, fetched = shipment.offers, shipment.imports, shipment.fetched
            if changes or offers or modules or fetched or shipment.cleared:
                request = m.Deliver(
                    offers,
                    (),
                    modules,
                    changes,
                    reloading,
                    plan.stamp,
                    fetched,
                    frozenset(usage.sure_writes),
                    tuple(shipment.cleared),
                )
                deliveries[rank], shipment.packages = (request, shipment.packages), ()

        def delivered(rank: int, receipt: m.Receipt) -> None:
            self._reports.put(lambda: self._surroundings.delivered(rank, plan.stamp))
            shipment = plan.shipments[rank]
            self._reports.put(lambda: accounts[rank].received(shipment, receipt, plan.stamp))

        def ran(rank: int, done: m.Done) -> None:
            report, failed = done.names, done.failure is not None
            self._assigned[rank] |= report.assigned
            self._reports.put(lambda: self._ledger.ran(accounts[rank], plan, report, failed=failed))

        def late_notes() -> list[str]:
            with self._lock:
                reached = self._ledger, plan.watch.names, ranks
                return behind.stale_views(*reached) + behind.sent_afresh(*reached)

        return Planned(
            plan.stamp,
            deaths,
            deliveries,
            plan.observed | plan.watch.in_modules,
            plan.notes,
            reloading,
            plan.watch,
            delivered,
            ran,
            late_notes if plan.watch.names else list,
        )

    def rank_lost(self, rank: int) -> m.MarkLost:
        """From the IO loop. Returns what the rank's successor must know."""
        self._reports.put(lambda: self._surroundings.rank_lost(rank))
        self._reports.put(lambda: self._ledger.accounts.__setitem__(rank, Account()))
        self.deaths += 1  # Last, so that a plan that sees this count also sees the empty rank.
        return m.MarkLost(frozenset(self._assigned.pop(rank, ())), self._ledger.clock)

    def follow_cells(self, on: bool) -> None:
        """Any pool in a notebook must hear of its cells, whether or not the magics use it."""
        if self._shell and on != self._follows_cells:
            self._follows_cells = on
            change = self._shell.events.register if on else self._shell.events.unregister
            change("pre_run_cell", self._before_cell)
            change("post_run_cell", self._after_cell)
            change("pre_execute", self._callbacks.expect)
            change("post_execute", self._callbacks.finish)
            self._callbacks.finish()  # A button may be what ends the pool.

    def cell_goes_to_pool(self) -> None:
        """The running cell is all for the ranks."""
        self._cell_runs_here = False

    def _after_callback(self, frame: FrameType) -> None:
        with self._lock:
            if self._follows_cells:
                self._catch_up()
                self._trail.function_ended(frame)
                self._tell_behind()

    def _tell_behind(self) -> None:
        for note in self._take_behind():
            print(f"nbdist: {note}", file=sys.stderr)

    def _before_cell(self, info: Any) -> None:
        self._callbacks.finish()  # One that raised has had no `post_execute`.
        with self._lock:
            self._trail.finish()  # A widget's callback may have called the pool.
            self._behind = {}
            self._catch_up()

    def _after_cell(self, result: Any) -> None:
        with self._lock:
            if self._cell_runs_here and result and not result.error_before_exec:
                info, transformer = result.info, self._shell.input_transformer_manager
                source = getattr(info, "transformed_cell", None)  # New in IPython 9.
                source = source or transformer.transform_cell(info.raw_cell)
                self._trail.cell_ended(source, getattr(result.error_in_exec, "__traceback__", None))
                self._ledger.sweep()
            self._cell_runs_here = True
            if not (self._behind and _is_inside_a_cell()):  # %%capture would hide them.
                self._tell_behind()

    def bound_by_out(self, name: str) -> None:
        with self._lock:
            self._ledger.bound_by_out(name)

    def take_fetched(
        self,
        answers: Mapping[int, Answer],
        senders: Mapping[str, Sequence[int]],
        token: str,
        uninterrupted: Callable[[], AbstractContextManager[None]],
    ) -> list[str]:
        """Binds all the names and returns notes, or raises and binds none."""
        with self._lock:
            self._catch_up()
            arrival = Arrival(self._ledger, answers, senders)
            scattered = set(self._ledger.observer.scattered)
            with uninterrupted(), without_collections():
                notes = arrival.commit(token)
                for rank, answer in answers.items():
                    self._assigned[rank] |= answer.worked & senders.keys()
            gathered = sorted(scattered - self._ledger.observer.scattered)
        return notes + [_GATHERED.format(name=name) for name in gathered]

    def is_scattered(self, name: str) -> bool:
        return name in self._ledger.observer.scattered

    def holder_of(self, name: str) -> str:
        with self._lock:
            return behind.holder_of(self._ledger, name)

    def notes_on(self, uses: Iterable[str]) -> list[str]:
        """For the notebook's names that fetched code reads."""
        with self._lock:
            done = {name: behind.done_since(self._ledger, name) for name in sorted(uses)}
        return [_USES.format(name=name, done=done[name]) for name in done if done[name]]

    def compare(self, found: Mapping[int, list[Variable]]) -> dict[int, list[tuple[Variable, str]]]:
        """Adds to each of the ranks' variables how the notebook's compares."""
        ledger = self._ledger
        with self._lock:
            self._catch_up()
            ledger.observer.stamp += 1
            return {rank: [(v, ledger.compare(rank, v)) for v in found[rank]] for rank in found}

    def is_assigned_on_ranks(self, name: str) -> bool:
        with self._lock:
            self._catch_up()
            return any(name in account.assigned for account in self._ledger.accounts)

    def call_ended(self) -> None:
        """Take in what the ranks reported, before the notebook's own code goes on."""
        with self._lock:
            self._catch_up()

    def call_raised(self) -> None:
        """The caller's code does not go on from the call."""
        self._trail.call_raised()

    def _catch_up(self) -> None:
        while not self._reports.empty():
            self._reports.get()()

    def _reloading(self) -> m.Reloading:
        magics = self._shell and self._shell.magics_manager.registry.get("AutoreloadMagics")
        files = self._ledger.modules.reloaded
        if not (magics and (reloader := magics._reloader).enabled):
            return m.Reloading(False, files)
        patcher = getattr(reloader, "deduper_reloader", None)
        patches = bool(patcher and patcher.enabled and not reloader.autoload_obj)
        return m.Reloading(True, files, patches)


def _is_inside_a_cell() -> bool:
    return any(frame.f_code.co_name == "run_cell_magic" for frame, _ in traceback.walk_stack(None))
