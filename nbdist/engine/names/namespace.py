"""A rank's names: which are copies of the notebook's, and what the rank has done to them."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from nbdist.engine.earlier import Earlier
from nbdist.engine.names.copies import SEARCH, Copies, Twin, has_weights
from nbdist.engine.names.disputes import Disputes
from nbdist.engine.names.fetched import Links
from nbdist.engine.names.holding import held_by
from nbdist.engine.names.modules import ModuleVariables
from nbdist.values import kinds
from nbdist.wire import as_imported, identity, scopes
from nbdist.wire import messages as m
from nbdist.wire.codec import Namespace
from nbdist.wire.frozen import evolve
from nbdist.wire.objects import Form
from nbdist.wire.offers import Fetched, Inside, NamesReport, Offer, Watch
from nbdist.wire.outline import digest_of, inert_digest
from nbdist.wire.twins import reach

_SHARE = 0.01  # Of the rank's time may go to looks that can be left out.
_SEARCH_SECONDS = 0.02  # After this, only small values are looked through.
_GLANCED, _FIRST_PARTS = 5000, 256
_HASHED_BYTES, _BYTES_A_SECOND = 16 << 20, 10e9  # After any call, and how fast that goes.
_PLACE = ("rank", "local_rank", "world_size")


@dataclass
class Origin:
    """Where a name's value came from."""

    stamp: int = -1  # The notebook's assignments up to this one are old news.
    own: bool = False  # The rank assigned it.
    key: int = 0  # Of the last offer that it took.
    numbers: tuple[int, ...] = ()  # Of the twins in it.
    lost: bool = False
    is_scattered: bool = False
    fetched: bool = False  # The notebook's value came from this one.


class RankNames:
    current: RankNames  # For the tasks that fetch and list names.

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.origins: dict[str, Origin] = {}
        self.copies = Copies(namespace)
        self.disputes = Disputes(namespace, self.copies)
        self.fetched = Links(self.copies)
        self._variables = ModuleVariables(self.copies.glimpse)
        self.in_a_job = False  # One stands at a step boundary, and the running call is a look.
        self.seen: dict[int, int] = {}  # Offers up to this stamp, by key.
        self._marks = {name: identity.mark(value) for name, value in namespace.items()}
        self.initial = frozenset(namespace)
        self._job: m.Run | None = None  # The running call that is not a look.
        self._lent: dict[str, tuple[int, Any]] = {}  # With the stamp of the look that it is for.
        self._owes_search = False  # To a new notebook, which may miss the running job's report.
        self._in_modules: set[str] = set()  # The modules' variables that the notebook has set.
        self._unreported: set[str] = set()  # What it had assigned when it was last set aside.
        self._place = {name: namespace[name] for name in _PLACE if name in namespace}
        self._holders: set[str] = set()  # Copies that the rank may have put its own things in.
        self._saved: dict[str, bytes] = {}  # The weights that the snapshot after a death has.
        self._rolled_back = False  # The running call may have changed names that it never read.
        self._next_search = self._next_glance = self._call_began = 0.0

    def serve(self) -> None:
        """Become this process's names."""
        RankNames.current = self
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        """`del batches; gc.collect()` must free a list that came from the notebook."""
        if phase == "start" and info["generation"] == 2:
            self.copies.table.sweep()

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin())

    def value(self, name: str) -> Any:
        return scopes.look_up(name, self.namespace)

    def bind(self, offer: Offer, value: Any) -> None:
        scopes.bind(offer.name, value, self.namespace)
        self.origins[offer.name] = Origin(
            offer.stamp, key=offer.key, numbers=offer.numbers, is_scattered=offer.is_scattered
        )
        self._lent.pop(offer.name, None)
        self.disputes.names.pop(offer.name, None)
        self._unreported.discard(offer.name)
        if not offer.key:  # Nothing keeps it up, so the call's report counts it as assigned.
            self._marks.pop(offer.name, None)
        else:
            self._marks[offer.name] = identity.mark(value)
        self._in_modules.update([offer.name] * (":" in offer.name))

    def confirm(self, fetched: Sequence[Fetched]) -> None:
        fetched = [one for one in fetched if one.token == self.fetched.token]
        for twin in self.fetched.confirm(fetched) if fetched else ():
            self.disputes.twins.pop(twin, None)
        for one in fetched:
            origin = self.origins.get(one.name, Origin(0, own=True))
            is_it = origin.stamp <= one.stamp and not origin.lost
            self.origins[one.name] = replace(
                origin, key=one.key, numbers=one.numbers, fetched=is_it
            )
            self.seen[one.key] = one.stamp
            self.disputes.names.pop(one.name, None)
        self._next_search *= not fetched

    def claim(self, name: str) -> None:
        """A module's variable that has a model of the rank's making is like a name it assigned."""
        value = self.value(name)
        if name not in self.origins and has_weights(reach([value], SEARCH).values()):
            first = as_imported.first(name)
            is_made = first is None or first.id != id(value)
            if is_made or self._variables.changed([name]):
                self.origins[name], self._marks[name] = Origin(0, own=True), identity.mark(value)
                self._in_modules.add(name)

    def keep_for(self, earlier: Earlier, replaced: set[str], changing: list[Twin]) -> None:
        """An open map must not see what a delivery is about to do."""
        inside = {n: self.copies.of(self.origin(n).numbers) for n in earlier.names}
        edited = {name for name, twins in inside.items() if not set(twins).isdisjoint(changing)}
        earlier.keep_names(replaced, edited | {twin.name for twin in changing})
        twins = (twin for name in edited for twin in inside[name] if twin.form is Form.CODE)
        earlier.keep_definitions(twin.get() for twin in twins)

    def visible(self) -> list[str]:
        """The names that `%whos` would list."""
        names = self.namespace.keys() - self.initial
        return sorted(name for name in names if type(name) is str and not name.startswith("_"))

    def is_global(self, name: str) -> bool:
        """A look also sees the locals of the job's functions."""
        return identity.is_marked(self.namespace.get(name), self._marks.get(name))

    def is_own(self, name: str) -> bool:
        return name not in self.origins or self.origins[name].own

    def begin(self, request: m.Run) -> list[str]:
        """Returns notes on what the call is about to read."""
        if not request.is_look:
            self._job, self._call_began = evolve(request, parcels=()), time.monotonic()
            self._next_search *= not self._owes_search
            self._owes_search = False
        self._variables.watch(request.watch.in_modules)
        return self.disputes.notes(request.watch)

    @contextlib.contextmanager
    def job_set_aside(self) -> Iterator[None]:
        """What the job has assigned so far is its own doing, and not that of the next look."""
        told = self.disputes.told
        self._unreported |= self._collect_assigned(self._job.stamp if self._job else 0, ())
        self.in_a_job = True
        try:
            yield
        finally:
            self.in_a_job, self.disputes.told = False, told

    def is_the_jobs(self, name: str) -> bool:
        """Whether the job that is set aside has assigned it."""
        return self.in_a_job and name in self._unreported

    def lend(self, name: str, value: Any, stamp: int) -> None:
        """It is kept until the name is bound, so that what a look does to it is not lost."""
        self._lent[name] = stamp, value

    def lending(self, request: m.Run) -> contextlib.AbstractContextManager[None]:
        return self._lending(request) if self._lent else contextlib.nullcontext()

    @contextlib.contextmanager
    def _lending(self, request: m.Run) -> Iterator[None]:
        lent = {name: v for name, (stamp, v) in self._lent.items() if stamp == request.stamp}
        before = {name: self.value(name) for name in lent}
        for name, value in lent.items():
            scopes.bind(name, value, self.namespace)
        assigned = request.cell.sure_writes if request.cell and not request.is_look else ()
        try:
            yield
        finally:
            for name, value in lent.items():
                if self.value(name) is value and name not in assigned:
                    scopes.bind(name, before[name], self.namespace)

    def rolled_back(self) -> None:
        self._rolled_back = True
        self.forget_saved()

    def change_notebook(self) -> m.Run | None:
        """From any thread. Returns the running job."""
        self.disputes.names, self.disputes.twins, self.disputes.strays = {}, {}, {}
        self._holders = self._holders | set(self.origins)
        self._owes_search = True
        return self._job

    def report(self, stamp: int, sure: Iterable[str], watch: Watch) -> NamesReport:
        """What the call did. The `sure` names were assigned, though perhaps the same value."""
        assigned = self._collect_assigned(stamp, sure)
        if not self.in_a_job:
            assigned, self._unreported, self._job = assigned | self._unreported, set(), None
        digests = {name: inert_digest(self.value(name)) for name in assigned}
        reached = set(self.origins) if self._rolled_back else watch.names & self.origins.keys()
        self._rolled_back = False
        changed = self._glance(reached, watch) if reached else set()
        holders = frozenset(filter(self._may_hold, assigned | reached))
        first = [n for name in reached for n in self.origins[name].numbers[:_FIRST_PARTS]]
        return NamesReport(
            assigned,
            {name: digest for name, digest in digests.items() if digest is not None},
            frozenset(changed),
            self.copies.take_dropped(),
            holders,
            self._search() if holders or not self._next_search else None,
            self._variables.changed(watch.in_modules),
            self.copies.changed_attributes(self.copies.of(first)) if first else {},
        )

    def _glance(self, names: Iterable[str], watch: Watch) -> set[int]:
        began = time.monotonic()
        if watch.is_batch and began < self._next_glance:
            return set()
        self.copies.table.sweep()
        numbers = {name: self.origins[name].numbers[:_GLANCED] for name in names}
        groups = {name: self.copies.of(own) for name, own in numbers.items()}
        held = self.copies.of(sorted(watch.numbers.difference(*numbers.values())))
        earned = 0 if self.in_a_job else (began - self._call_began) * _SHARE * _BYTES_A_SECOND
        watched = list(filter(None, [*groups.values(), held]))
        changed = self.copies.glance(watched, _HASHED_BYTES + earned, uncounted=watch.uncounted)
        for name, twins in groups.items():
            can_hold = twins or isinstance(self.namespace.get(name), ModuleType)
            if (can_hold and name in watch.holders) or any(twin.is_changed for twin in twins):
                self._holders.add(name)
        self._next_glance = began + (time.monotonic() - began) / _SHARE * watch.is_batch
        return changed

    def _collect_assigned(self, stamp: int, sure: Iterable[str]) -> frozenset[str]:
        current, marks = dict(self.namespace), self._marks
        current.update({name: scopes.look_up(name, current) for name in self._in_modules})
        assigned = {n for n, v in current.items() if not identity.is_marked(v, marks.get(n))}
        assigned.update(marks.keys() - current.keys(), sure)
        unbound: list[Twin] = []
        for name in assigned:
            old = self.origin(name)
            if not old.own or name not in current:
                unbound += self.copies.of(old.numbers[:1])
            self.origins[name] = Origin(max(stamp, old.stamp), True, old.key, old.numbers)
            self._lent.pop(name, None)
            self.disputes.assigned(name)
            if name in current:
                marks[name] = identity.mark(current[name])
            else:
                marks.pop(name, None)
        self.disputes.call_ended()
        if assigned:
            self.copies.table.sweep(surely=bool(unbound))
            self.copies.table.sweep_cycles(unbound, current.values())
        return frozenset(assigned)

    def _may_hold(self, name: str) -> bool:
        origin = self.origins.get(name)
        is_own = origin is not None and (origin.own or name in self._holders)
        return is_own and inert_digest(self.value(name)) is None

    def _search(self) -> dict[str, Inside | None] | None:
        """What each of the rank's own values holds, if there is time to find out."""
        began = time.monotonic()
        if began < self._next_search:
            return None
        found = {}
        for name in filter(self._may_hold, self.origins):
            hurry = time.monotonic() - began > _SEARCH_SECONDS
            value = self.value(name)
            found[name] = held_by(value, self.copies, self.namespace, hurry=hurry)
        self._next_search = began + (time.monotonic() - began) / _SHARE
        return found

    def misplaced(self, names: Iterable[str]) -> list[str]:
        """A note on each of `rank` and the like, among these, that has not its true value."""
        return [
            f"`{name}` has another value than the true one, in later cells too. "
            f"Restore it with `{name} = nbdist.get_{name}()`"
            for name in sorted(self._place.keys() & names)
            if not _equals(self.namespace.get(name), self._place[name])
        ]

    def touched(self) -> frozenset[str]:
        return frozenset(filter(self.is_touched, self.origins))

    def is_touched(self, name: str) -> bool:
        origin = self.origins.get(name, Origin(own=True))
        return origin.own or any(map(self.copies.is_work, self.copies.of(origin.numbers)))

    def mark_saved(self) -> None:
        """A snapshot after a death has the rank's work, so the notebook may build it again."""
        sent = (name for name, origin in self.origins.items() if origin.key)
        self._saved = {name: self._weights(name) for name in sent}

    def forget_saved(self) -> None:
        self._saved = {}

    def is_saved(self, name: str) -> bool:
        return name in self._saved and self._saved[name] == self._weights(name)

    def _weights(self, name: str) -> bytes:
        inside = reach([self.value(name)], SEARCH).values()
        weights = filter(kinds.is_parameter, inside)
        return digest_of([self.copies.digest(weight, Form.ARRAY) for weight in weights])

    def mark_lost(self, names: Iterable[str], stamp: int) -> None:
        self.origins.update(
            {name: Origin(stamp, own=True, lost=True) for name in names if ":" not in name}
        )

    def lost(self) -> frozenset[str]:
        return frozenset(name for name, origin in self.origins.items() if origin.lost)

    def why_missing(self, name: str) -> str:
        origin = self.origins.get(name)
        if origin is None or name in self.namespace:
            return ""
        if origin.lost:
            return (
                f"this rank was replaced and lost `{name}`, which the ranks had assigned or "
                "changed. Assign it again, and roll back if the death's error said so. If the "
                f"notebook has one, --push {name} sends that"
            )
        return f"it was deleted on this rank; --push {name} sends the notebook's"


def _equals(value: Any, number: int) -> bool:
    try:
        return bool(value == number)
    except Exception:  # An array, say.
        return False
