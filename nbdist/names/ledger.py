"""The notebook's side of the rules for names: what each rank has, and what a call must offer it.

A rank has the last word on what it takes. The ledger only avoids offering what it surely has.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbdist.errors import SpecError, TransferError
from nbdist.names.observer import EVERY_RANK, Observer, Record
from nbdist.names.reads import Usage
from nbdist.values import kinds
from nbdist.wire import identity
from nbdist.wire.codec import Encoder, Namespace, explaining_failure
from nbdist.wire.messages import INJECTED, Done, Offer, Receipt
from nbdist.wire.parcel import Package
from nbdist.wire.survey import CONTAINERS


@dataclass
class Account:
    """What one rank is known to have."""

    seen: dict[str, int] = field(default_factory=dict)  # Offers up to this stamp are old news.
    assigned: set[str] = field(default_factory=set)
    parts: dict[str, frozenset[int]] = field(default_factory=dict)  # Of the names that it took.
    dead_parts: set[int] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)


@dataclass
class Shipment:
    offers: tuple[Offer, ...] = ()
    packages: tuple[Package, ...] = ()
    imports: tuple[str, ...] = ()


@dataclass
class Plan:
    stamp: int
    shipments: dict[int, Shipment] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: frozenset[str] = frozenset()
    later_reads: frozenset[str] = frozenset()
    settings: frozenset[str] = frozenset()  # What the call makes may hold these.
    holders: frozenset[str] = frozenset()  # Names in whose values the call may leave code.


class Ledger:
    def __init__(self, namespace: Namespace, hidden: Mapping[str, Any], world_size: int) -> None:
        self.observer = Observer(namespace, world_size)
        self.accounts = [Account() for _ in range(world_size)]
        self.clock = 0
        self._namespace = namespace
        self._hidden = hidden
        self._depends: dict[str, frozenset[str]] = {}  # What code in a rank's own value may read.
        self._settings: dict[str, frozenset[str]] = {}  # Those that a rank's own value may hold.
        self._imported: set[str] = set()  # By cells on the ranks.
        self._from_out: dict[str, Any] = {}
        self._warned: set[str] = set()

    def plan(
        self,
        ranks: Sequence[int],
        usage: Usage,
        *,
        push: Iterable[str] = (),
        given: Namespace | None = None,
    ) -> Plan:
        """`push` names are sent whatever the rules say, and so are `given` values."""
        self.clock += 1
        given = given or {}
        plan = Plan(self.clock, later_reads=frozenset(usage.later_reads))
        self._imported = (self._imported - usage.writes) | usage.imported
        plan.holders = frozenset(
            name
            for name in usage.holders - self._imported
            if not isinstance(self._namespace.get(name), ModuleType)
        )
        records = {name: self.observer.describe(name, v, plan.stamp) for name, v in given.items()}
        forced = {*push, *given}
        needed, words = self._follow(usage, forced, records, ranks, plan)
        plan.settings = frozenset(name for name, record in records.items() if record.is_setting)
        unsent = {
            *usage.writes,
            *(n for r in records.values() for s in r.surveys.values() for n in s.writes),
        }
        for name in filter(self._is_notebooks, unsent - given.keys()):
            self.observer.observe(name, plan.stamp)
        self.observer.take_as_old(given)
        plan.observed = frozenset(unsent | records.keys())
        modules = {name for r in records.values() for s in r.surveys.values() for name in s.modules}
        imports = submodules(modules, words)
        values = {name: given[name] if name in given else self._namespace[name] for name in records}
        packed: dict[Any, Package] = {}
        for rank in ranks:
            shipment = self._ship(rank, dict(records), values, needed, forced, packed)
            shipment.imports = tuple(sorted(imports - self.accounts[rank].imports))
            if shipment.offers or shipment.imports:
                plan.shipments[rank] = shipment
        offered = {offer.name for s in plan.shipments.values() for offer in s.offers}
        for name in offered & records.keys():
            whole = records[name].surveys.get(EVERY_RANK)
            if whole and whole.has_generator and len(ranks) > 1:
                self._warn(plan, _SAME_NUMBERS.format(name=name))
            if whole and whole.has_gradient_hook:
                self._warn(plan, _HOOKS_STAY.format(name=name))
        for name in needed & self.observer.scattered if usage.on_any_rank else ():
            self._warn(plan, _SCATTERED.format(name=name))
        return plan

    def _is_notebooks(self, name: str) -> bool:
        if name not in self._namespace or name in INJECTED:
            return False
        dunder = name.startswith("__") and name.endswith("__") and name != "__file__"
        return not dunder and self._hidden.get(name, self) is not self._namespace[name]

    def _follow(
        self,
        usage: Usage,
        forced: set[str],
        records: dict[str, Record],
        ranks: Sequence[int],
        plan: Plan,
    ) -> tuple[set[str], set[str]]:
        """Fill `records` with all that the call may read. Returns those it needs, and its words."""
        needed: set[str] = set()
        visited: set[tuple[str, bool]] = set()
        words = set(usage.words)
        todo = [(name, True) for name in usage.reads | forced] + [
            (n, False) for n in usage.may_read
        ]
        while todo:
            name, certain = entry = todo.pop()
            if entry in visited:
                continue
            visited.add(entry)
            depends = self._depends.get(name, frozenset())
            todo += [(other, False) for other in depends]
            plan.later_reads |= depends
            held = self._settings.get(name, ())
            todo += [(other, False) for other in held if self._is_same_object(other, ranks)]
            if name in ("rank", "world_size") and name in self._namespace:
                self._warn(plan, _INJECTED.format(name=name))
            if name not in records:
                if not self._is_notebooks(name):
                    continue
                records[name] = self.observer.observe(name, plan.stamp)
            record = records[name]
            superseded = name not in forced and all(
                name in self.accounts[r].assigned and self.accounts[r].seen[name] >= record.stamp
                for r in ranks
            )
            needed.update([name] if certain else [])
            for found in () if superseded else record.surveys.values():
                todo += [(n, certain and n not in usage.writes) for n in found.reads]
                todo += [(companion, False) for companion in found.companions]
                plan.later_reads |= found.reads
                words |= found.words
        return needed, words

    def _is_same_object(self, name: str, ranks: Sequence[int]) -> bool:
        """Whether the ranks have a copy of the very object that the notebook now has."""
        record = self.observer.records.get(name)
        if record is None or not identity.is_marked(self._namespace.get(name), record.mark):
            return False
        accounts = (self.accounts[rank] for rank in ranks)
        return all(
            name not in a.assigned and record.bound <= a.seen.get(name, -1) for a in accounts
        )

    def _warn(self, plan: Plan, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            plan.notes.append(text)

    def _ship(
        self,
        rank: int,
        records: dict[str, Record],
        values: Namespace,
        needed: set[str],
        forced: set[str],
        packed: dict[Any, Package],
    ) -> Shipment:
        account = self.accounts[rank]
        stale = {}
        for name, record in records.items():
            if name not in forced and record.stamp <= account.seen.get(name, 0):
                continue
            if {rank, EVERY_RANK} & record.surveys.keys():
                stale[name] = record
            elif name in needed:
                problem = record.problem and f"{record.problem}\n{_MAKE_IT_THERE}"
                raise TransferError(problem or _NO_ITEM.format(name=name, rank=rank))
        if not stale:
            return Shipment()
        followers, owners = self._sharers(account, stale, forced)
        offers = tuple(
            self._offer(name, record, rank, forced=name in forced, follows=name in followers)
            for name, record in sorted(stale.items())
        )
        value_of = {name: values.get(name, self._namespace.get(name)) for name in sorted(stale)}
        common = {n: v for n, v in value_of.items() if EVERY_RANK in stale[n].surveys}
        own = {n: self.observer.shares(n, v)[rank] for n, v in value_of.items() if n not in common}
        packages = [self._pack(own, {}, frozenset(), set())] if own else []
        if common:
            inside = {name for offer in offers for name in offer.holds} - stale.keys()
            held = frozenset(inside & account.parts.keys() - account.assigned)
            dead = account.dead_parts & owners.keys()
            key = (*common, held, frozenset(owners.items()), frozenset(dead))
            if key not in packed:
                packed[key] = self._pack(common, owners, held, dead)
            packages.append(packed[key])
        return Shipment(offers, tuple(packages))

    def _sharers(
        self, account: Account, stale: dict[str, Record], forced: set[str]
    ) -> tuple[set[str], dict[int, str]]:
        """Look at the rank's other names that share objects with the stale ones.

        One that changed too, or that follows a push, joins `stale`. The objects of the rest are
        referred to instead of sent. Returns the followers, and the owner of each such object.
        """
        followers: set[str] = set()
        owners: dict[int, str] = {}
        todo = list(stale)
        while todo:
            name = todo.pop()
            for other, parts in account.parts.items():
                if (
                    other in stale
                    or parts.isdisjoint(stale[name].parts)
                    or not self._is_notebooks(other)
                ):
                    continue
                record = self.observer.observe(other, self.clock)
                shared = parts & record.parts & stale[name].parts
                # Pushing an optimizer must not cost the ranks their model.
                lends = stale[name].borrows and kinds.is_module(self._namespace[other])
                pushed = name in forced | followers and not lends
                if shared and pushed and other not in account.assigned:
                    followers.add(other)
                elif not shared or record.stamp <= account.seen[other]:
                    replaced = name in forced and not lends
                    owners.update(dict.fromkeys(() if replaced else shared, other))
                    continue
                stale[other] = record
                todo.append(other)
        return followers, {token: owner for token, owner in owners.items() if owner not in stale}

    def _offer(self, name: str, record: Record, rank: int, *, forced: bool, follows: bool) -> Offer:
        found = record.surveys.get(rank) or record.surveys[EVERY_RANK]
        holds = (n for n in found.companions if type(self._namespace.get(n)) in CONTAINERS)
        return Offer(
            name,
            record.stamp,
            record.bound,
            found.fingerprint,
            record.parts,
            frozenset(holds) - {name},
            forced=forced,
            follows_forced=follows,
            from_out=identity.is_marked(self._namespace.get(name), self._from_out.get(name)),
        )

    def _pack(
        self, values: Namespace, owners: dict[int, str], held: frozenset[str], dead: set[int]
    ) -> Package:
        encoder = _SharingEncoder(self.observer, values, owners, held, dead)
        with explaining_failure(values, self._namespace):
            encoder.dump(values)
            encoder.dump(list(encoder.sent_parts.items()))
        return Package(encoder.buffers())

    def scatter(self, names: Iterable[str], *, on: bool) -> None:
        for name in names:
            if name in INJECTED:
                raise SpecError(f"`{name}` is the ranks' own, and cannot be sent; use another name")
            if on != (name in self.observer.scattered):
                self.observer.scattered ^= {name}
                self.observer.records.pop(name, None)

    def bound_by_out(self, name: str) -> None:
        self._from_out[name] = identity.mark(self._namespace[name])
        self.observer.assigned_again([name], self.observer.epoch + 1)

    def delivered(self, account: Account, shipment: Shipment, receipt: Receipt) -> None:
        account.imports.update(shipment.imports)
        for offer in shipment.offers:
            account.seen[offer.name] = max(offer.stamp, account.seen.get(offer.name, 0))
            if offer.name in receipt.taken:
                account.parts[offer.name] = offer.parts
                account.assigned.discard(offer.name)
                account.dead_parts -= offer.parts

    def ran(self, account: Account, plan: Plan, done: Done) -> None:
        account.dead_parts |= done.dead_parts
        account.assigned |= done.assigned
        account.seen.update(dict.fromkeys(done.assigned, plan.stamp))
        self._depends.update(dict.fromkeys(done.assigned - self._imported, plan.later_reads))
        self._settings.update(dict.fromkeys(done.assigned - self._imported, plan.settings))
        for name in plan.holders:
            self._settings[name] = self._settings.get(name, frozenset()) | plan.settings
            self._depends[name] = self._depends.get(name, frozenset()) | plan.later_reads
        self.observer.take_as_old(done.assigned - plan.observed)


class _SharingEncoder(Encoder):
    """Refers to objects that the rank already has, and lists the parts that it sends."""

    def __init__(
        self,
        observer: Observer,
        values: Namespace,
        owners: dict[int, str],
        held: frozenset[str],
        dead: set[int],
    ) -> None:
        self.sent_parts: dict[int, Any] = {}
        self._token = observer.token
        self._owners = owners
        self._dead = dead
        self._held = {id(observer.namespace[name]): name for name in held}
        super().__init__(observer.namespace, refresh=values.values())

    def persistent_id(self, value: Any) -> tuple[str, int | None] | None:
        token = self._token(value)
        if token is None:
            return (self._held[id(value)], None) if id(value) in self._held else None
        # A copy will do for what the rank has dropped, but an optimizer would train it in vain.
        if token in self._owners and (token not in self._dead or kinds.is_parameter(value)):
            return self._owners[token], token
        self.sent_parts[token] = value
        return None


def submodules(modules: Iterable[str], words: set[str]) -> set[str]:
    """Imported submodules that code may reach as attributes, as after `import xml.dom.minidom`."""
    found: set[str] = set()
    todo = list(modules)
    while todo:
        parent = todo.pop()
        children = {name for word in words if (name := f"{parent}.{word}") in sys.modules} - found
        found |= children
        todo += children
    return found


_INJECTED = "the notebook's own `{name}` is not sent: on a rank, that name is always the rank's"
_MAKE_IT_THERE = "Make it on the ranks instead, as in a %%prun cell."
_NO_ITEM = "`{name}` is a PerRank with no item for rank {rank}; use --ranks, or send list({name})"
_HOOKS_STAY = "the hooks on the tensors of `{name}` are not sent; register them on the ranks"
_SCATTERED = (
    "`{name}` is scattered, so each item of the map sees only the slice of the rank that it lands "
    "on. pool.push({name}={name}) gives every rank all of it"
)
_SAME_NUMBERS = (
    "`{name}` has a random generator, and every rank gets a copy that draws the same numbers. "
    "If they should differ, make it on the ranks and seed it with `rank`"
)
