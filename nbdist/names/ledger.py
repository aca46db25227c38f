"""The notebook's side of the rules for names: what a call must offer each rank.

A rank has a twin of each mutable object that it was sent. Before a call, every twin that the call
can reach is brought up to date in place, and every name that it reads is bound as in the notebook.
The rank has the last word, since only it knows what it changed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import SpecError
from nbdist.names.accounts import Account, Claim, Link, Shipment
from nbdist.names.looks import spare_jobs
from nbdist.names.modules import ModuleSettings, is_of_interest
from nbdist.names.observer import EVERY_RANK, Binding, Look, Observer
from nbdist.names.packing import Packer, pack_given
from nbdist.names.reads import Usage
from nbdist.names.scope import Scope, look_for
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.wire import identity, scopes
from nbdist.wire import messages as m
from nbdist.wire.codec import Namespace
from nbdist.wire.fetching import Variable
from nbdist.wire.frozen import evolve
from nbdist.wire.objects import GONE, Form
from nbdist.wire.offers import GLANCE_BYTES, GLANCE_OBJECTS, NamesReport, Offer, Watch
from nbdist.wire.outline import comparable_digest
from nbdist.wire.parcel import Package

_NO_LINK, _NO_WATCH = Link(), Watch()
_PAST_THE_COUNT = ("data", "numpy", "asarray")


@dataclass
class Plan:
    stamp: int
    shipments: dict[int, Shipment] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: frozenset[str] = frozenset()
    link: Link = _NO_LINK
    watch: Watch = _NO_WATCH
    stored_into: frozenset[int] = frozenset()  # Too large for a rank to be sure of seeing it.


class Ledger:
    def __init__(self, namespace: Namespace, hidden: Mapping[str, Any], world_size: int) -> None:
        self.observer = Observer(namespace, world_size)
        self.modules = ModuleSettings(self.observer)
        self.accounts = [Account() for _ in range(world_size)]
        self._namespace = namespace
        self._hidden = hidden
        self._from_out: dict[str, Any] = {}
        self._warned: set[str] = set()
        self._map = Plan(0)  # The last that sent a map's function. Its batches reach the same.

    @property
    def clock(self) -> int:
        return self.observer.stamp

    def plan(
        self,
        ranks: Sequence[int],
        usage: Usage,
        *,
        push: Iterable[str] = (),
        given: Namespace | None = None,
        is_look: bool = False,
    ) -> Plan:
        """`push` names are sent whatever the rules say, and so are `given` values."""
        self.observer.stamp += 1
        if not ranks:
            watch = evolve(self._map.watch, reads=frozenset(), is_batch=True)
            return Plan(self.clock, link=self._map.link, watch=watch)
        plan = Plan(self.clock)
        self._see_last_edits()
        accounts = {rank: self.accounts[rank] for rank in ranks}
        copies = self._copies(given or {})
        forced = {*push, *(given or ())} - copies.keys()
        parcels = self._pack_copies(copies, accounts, usage) if copies else {}
        scope = Scope(self.observer, accounts, self.is_notebooks, self.modules)
        scope.follow(usage, forced)
        written = set(filter(self.is_notebooks, scope.writes | copies.keys()))
        for name in written:  # So that only what the notebook does from now on counts as later.
            self.observer.observe(name)
        self._describe(plan, scope, usage, written | copies.keys())
        from_out = {n for n, mark in self._from_out.items() if self._is(n, mark)}
        packer, imports = Packer(scope, forced, from_out), scope.imports()
        for rank, account in accounts.items():
            order = packer.order(rank, account)
            if is_look:
                spare_jobs(order, rank, account, self.observer)
            shipment = Shipment(tuple(order.offers), (), tuple(sorted(imports - account.imports)))
            shipment.fetched = tuple(account.untold)
            if not is_look:
                shipment.cleared = dict(self.modules.cleared.items() - account.cleared.items())
            if order.values or order.changed:
                package, shipment.versions = packer.pack(order, account)
                shipment.packages = (package,)
            if copies:
                shipment.packages += (parcels[rank],)
                shipment.offers += tuple(
                    Offer(name, 0, plan.stamp, has_value=True, forced=True) for name in copies
                )
            plan.shipments[rank] = shipment
            plan.notes += order.notes
        self._warn(plan, scope, usage)
        plan.notes += [_DELETED.format(name=name) for name in sorted(self._deleted(scope))]
        stores = frozenset(scope.writes | usage.stored_into)
        unplaced = plan.link.groups & {g for one in accounts.values() for g in one.since.groups}
        claim = Claim(plan.link, frozenset(scope.names | scope.writes), is_look, stores, unplaced)
        for account in accounts.values():
            account.pending[plan.stamp] = claim
        if usage.on_any_rank:
            self._map = Plan(plan.stamp, link=plan.link, watch=plan.watch)
        return plan

    def sweep(self) -> None:
        """After the notebook's code has run."""
        self._see_last_edits()
        self.observer.sweep()

    def _see_last_edits(self) -> None:
        """To the old value of a name that has been bound anew, before that value is forgotten."""
        observer = self.observer
        for rank, account in enumerate(self.accounts):
            for name in account.assigned.keys() & observer.bindings if account.held else ():
                look, assigned = look_for(observer.bindings[name], rank), account.assigned[name]
                if not look or observer.current(name) or name in account.outdated:
                    continue
                if look.group.kept:  # A large one is not hashed for this.
                    observer.stamp, observer.epoch = observer.stamp + 1, observer.epoch + 1
                    observer.refresh(look.group)
                since = max(assigned, account.seen.get(look.key, 0))
                nodes = look.group.nodes
                if any(
                    n.born <= assigned <= since < n.version for n in nodes if n.number in look.own
                ):
                    account.outdated.add(name)

    def is_notebooks(self, name: str) -> bool:
        value = self.observer.value(name)
        if value is GONE or name in m.INJECTED:
            return False
        dunder = name.startswith("__") and name.endswith("__") and name != "__file__"
        return not dunder and self._hidden.get(name, self) is not value

    def _is(self, name: str, mark: Any) -> bool:
        return identity.is_marked(self._namespace.get(name), mark)

    def _copies(self, given: Namespace) -> Namespace:
        """The given values that are not simply the notebook's names."""
        others = {n: v for n, v in given.items() if self._namespace.get(n, GONE) is not v}
        tied = (kinds.is_module, kinds.is_optimizer, kinds.is_scheduler)
        return given if any(test(v) for v in others.values() for test in tied) else others

    def _pack_copies(
        self, copies: Namespace, accounts: Mapping[int, Account], usage: Usage
    ) -> dict[int, Package]:
        differ = any(
            isinstance(v, PerRank) or kinds.is_optimizer(v) or kinds.is_scheduler(v)
            for v in copies.values()
        )
        packages: dict[int, Package] = {}
        for rank, account in accounts.items():
            if differ or not packages:
                package, writer = pack_given(copies, rank, self.observer, account)
                usage.reads |= writer.reads - copies.keys()
                usage.may_read |= writer.named_classes - copies.keys()
                usage.later_reads |= writer.reads
                usage.words |= writer.words
            packages[rank] = package
        return packages

    def _describe(self, plan: Plan, scope: Scope, usage: Usage, written: set[str]) -> None:
        reads = frozenset(usage.reads | usage.may_read | scope.settings)
        plan.observed = frozenset(written | scope.bindings.keys())
        plan.link = scope.link()
        numbers = frozenset(node.number for group in scope.groups for node in group.nodes[:2000])
        outdated = scope.outdated()
        plan.watch = Watch(
            reads,
            frozenset(scope.names),
            frozenset(usage.holders),
            numbers,
            outdated,
            outdated & scope.writes,
            frozenset(filter(is_of_interest, scope.in_modules - scope.names)),
            self.modules.expected(scope.in_modules, scope.homes),
            self.modules.withheld(scope.in_modules),
            frozenset(usage.loads),
            not scope.words.isdisjoint(_PAST_THE_COUNT),
        )
        looks = (look_for(scope.bindings.get(name), EVERY_RANK) for name in usage.stored_into)
        plan.stored_into = frozenset(
            look.root.number for look in looks if look and look.root and _is_large(look)
        )

    def _warn(self, plan: Plan, scope: Scope, usage: Usage) -> None:
        """Each of these is said once, but for a `rank` that is no rank's, as LoRA's is."""
        texts = [
            _INJECTED.format(name=name)
            for name in ("rank", "world_size")
            if name in scope.names and name in self._namespace
        ]
        offers = (offer for shipment in plan.shipments.values() for offer in shipment.offers)
        sent = {offer.name for offer in offers if offer.has_value}
        for name, binding in sorted(scope.bindings.items()):
            look = look_for(binding, EVERY_RANK)
            if look and look.has_generator and name in sent and len(plan.shipments) > 1:
                texts.append(_SAME_NUMBERS.format(name=scopes.shown(name)))
            if look and look.has_gradient_hook:
                texts.append(_HOOKS_STAY.format(name=name))
        if usage.on_any_rank:
            texts += [_SCATTERED.format(name=n) for n in scope.needed & self.observer.scattered]
        plan.notes += [text for text in texts if text not in self._warned]
        self._warned.update(texts)
        if type(rank := self._namespace.get("rank")) is int and rank >= len(self.accounts):
            self._warned.discard(_INJECTED.format(name="rank"))

    def _deleted(self, scope: Scope) -> set[str]:
        """The ranks keep their copies, since a notebook may delete its own to make room."""
        missing = {name for name in scope.needed - scope.writes if name not in self._namespace}
        accounts = scope.accounts.values()
        copies = (name for a in accounts for name in missing & a.taken.keys() - a.assigned.keys())
        return {name for name in copies if ":" not in name}

    def scatter(self, names: Iterable[str], *, on: bool) -> None:
        for name in names:
            if name in m.INJECTED:
                raise SpecError(f"`{name}` is the ranks' own, and cannot be sent; use another name")
            if on != (name in self.observer.scattered):
                self.observer.scattered ^= {name}
                self.observer.bindings.pop(name, None)

    def bound_by_out(self, name: str) -> None:
        self._from_out[name] = identity.mark(self._namespace[name])
        self.observer.assigned(name, surely=True)

    def take_fetched(self, name: str, ranks: Sequence[int]) -> Binding:
        """The name has just been given the value of these ranks, so it is no newer than theirs."""
        old = self.observer.bindings.get(name)
        theirs = [self.accounts[rank].settled.get(name, 0) for rank in ranks]
        bound = min([old.bound if old else 0, *theirs])
        if not isinstance(self._namespace[name], PerRank):  # A slice must not be sliced again.
            self.observer.scattered.discard(name)
        self._from_out.pop(name, None)
        binding = self.observer.observe(name)
        binding.bound, binding.doubt, binding.replaced, binding.fetched = bound, 0, -1, self.clock
        binding.sources = tuple(ranks)
        return binding

    def compare(self, rank: int, theirs: Variable) -> str:
        """Whether the notebook's value is the same, older, newer or absent."""
        name, account = theirs.name, self.accounts[rank]
        if not self.is_notebooks(name):
            return "absent"
        if theirs.digest and theirs.digest == comparable_digest(self.observer.value(name)):
            return "same"
        binding = self.observer.observe(name)
        look = look_for(binding, rank)
        edited = look is not None and look.edited() > account.seen.get(look.key, theirs.stamp)
        if theirs.disputed or edited or binding.bound > theirs.stamp:
            return "newer"
        is_theirs = look is not None and look.key == account.taken.get(name)
        return "same" if is_theirs and not theirs.changed else "older"

    def ran(self, account: Account, plan: Plan, report: NamesReport, *, failed: bool) -> None:
        account.ran(plan.stamp, plan.link, report, self.observer)
        account.in_modules = (account.in_modules - plan.watch.in_modules) | report.in_modules
        account.used.update(dict.fromkeys(plan.watch.reads, plan.stamp))
        account.changed |= set() if failed else plan.stored_into
        for name in report.assigned - plan.observed:
            self.observer.take_as_old(name, plan.stamp)
        if plan.stamp < self.clock:
            self._outdate_fetches(account, plan.stamp, report.assigned)

    def _outdate_fetches(self, account: Account, stamp: int, assigned: frozenset[str]) -> None:
        """A job may have gone on after a fetch."""
        for binding in filter(None, map(self.observer.bindings.get, assigned)):
            binding.fetched = min(binding.fetched, 0)
        for fetched in account.untold:  # The rank had yet to hear which objects to watch.
            account.changed.update(fetched.numbers * (fetched.stamp > stamp and fetched.is_work))


def _is_large(look: Look) -> bool:
    nodes = look.group.nodes
    return len(nodes) > GLANCE_OBJECTS or any(
        node.size > GLANCE_BYTES and node.form is not Form.KEYED for node in nodes
    )


_INJECTED = "the notebook's own `{name}` is not sent: on a rank, that name is always the rank's"
_DELETED = (
    "`{name}` was deleted in the notebook, so this is the ranks' earlier copy. In a %%prun cell, "
    "`del {name}` drops it, and `{name} = {name}` makes it theirs"
)
_HOOKS_STAY = "the hooks on the tensors of `{name}` are not sent; register them on the ranks"
_SCATTERED = (
    "`{name}` is scattered, so each item of the map sees only the slice of the rank that it lands "
    "on. pool.push({name}={name}) gives every rank all of it"
)
_SAME_NUMBERS = (
    "`{name}` has a random generator, and every rank gets a copy that draws the same numbers. "
    "If they should differ, make it on the ranks and seed it with `rank`"
)
