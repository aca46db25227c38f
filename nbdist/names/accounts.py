"""What the notebook knows of one rank, from its receipts and its reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from nbdist.names.observer import EVERY_RANK, Group, Look, Node, Observer
from nbdist.wire import messages as m
from nbdist.wire.offers import Fetched, Inside, Introduction, NamesReport, Offer
from nbdist.wire.parcel import Package


@dataclass
class Shipment:
    offers: tuple[Offer, ...] = ()
    packages: tuple[Package, ...] = ()
    imports: tuple[str, ...] = ()
    versions: dict[int, int] = field(default_factory=dict)  # Of the objects in the packages.
    fetched: tuple[Fetched, ...] = ()
    cleared: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Link:
    """What of the notebook's a rank's own value may lead to."""

    groups: frozenset[Group] = frozenset()
    reads: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    homes: frozenset[str] = frozenset()

    def __or__(self, other: Link) -> Link:
        return Link(
            frozenset(group for group in self.groups | other.groups if group.is_alive()),
            self.reads | other.reads,
            self.words | other.words,
            self.homes | other.homes,
        )


@dataclass(frozen=True)
class Claim:
    """What a call can reach, for as long as it has not ended."""

    link: Link
    names: frozenset[str]
    is_look: bool = False
    stores: frozenset[str] = frozenset()  # Its code assigns these, or stores into them.
    unplaced: frozenset[Group] = frozenset()  # Some rank has yet to say which values hold these.


@dataclass(frozen=True)
class Parting:
    """How a rank came to have no twin of an object, which the notebook may yet send again."""

    stamp: int
    name: str = ""  # It assigned its own value to this name of the object.
    had_changed: bool = False


@dataclass
class Account:
    # Objects, by number.
    versions: dict[int, int] = field(default_factory=dict)  # Of those that it has.
    changed: set[int] = field(default_factory=set)
    attributes: dict[int, frozenset[str]] = field(default_factory=dict)  # Of changed layers.
    parted: dict[int, Parting] = field(default_factory=dict)
    unfetched: dict[int, str] = field(default_factory=dict)  # This name came as other objects.

    # Names, mostly with a stamp.
    settled: dict[str, int] = field(default_factory=dict)  # Earlier assignments are old news.
    assigned: dict[str, int] = field(default_factory=dict)  # When the rank did.
    given_back: dict[str, int] = field(default_factory=dict)  # When it then took the notebook's.
    used: dict[str, int] = field(default_factory=dict)  # When a call last reached it.
    taken: dict[str, int] = field(default_factory=dict)  # The key of the offer that it last took.
    arrays: dict[str, int] = field(default_factory=dict)  # Its number, if that was one object.
    inert: dict[str, bytes] = field(default_factory=dict)
    seen: dict[int, int] = field(default_factory=dict)  # The stamp of the last offer, by key.
    outdated: set[str] = field(default_factory=set)  # Edited since it assigned them, then rebound.
    in_modules: set[str] = field(default_factory=set)  # It set these, and the notebook has not.
    imports: set[str] = field(default_factory=set)
    cleared: dict[str, int] = field(default_factory=dict)  # As `ModuleSettings` had it.
    untold: list[Fetched] = field(default_factory=list)  # Each delivery has them, until a receipt.

    # The rank says exactly what its values hold only now and then, since finding out takes time.
    held: dict[str, Link] = field(default_factory=dict)
    since: Link = field(default_factory=Link)  # What calls have reached since. Any may hold it.
    reached: dict[Group, int] = field(default_factory=dict)  # When a call last reached those.
    pending: dict[int, Claim] = field(default_factory=dict)  # By stamp.

    @classmethod
    def of_stranger(cls, known: Introduction) -> Account:
        """Any of its values may hold any of its code, until it reports."""
        link = Link(frozenset(), known.inside.reads, known.inside.words, known.inside.homes)
        account = cls(settled=dict(known.stamps), assigned=dict(known.stamps), since=link)
        account.held = dict.fromkeys(known.stamps, Link())
        if known.job:
            stamp, names = known.job
            account.pending[stamp] = Claim(link, names)
        return account

    def has_changed(self, look: Look | None) -> bool:
        return bool(self.changed and look and not self.changed.isdisjoint(look.own))

    def keeps(self, name: str, look: Look | None) -> bool:
        """Whether it was offered this model, and went on with its own."""
        is_offered = look is not None and bool(look.weights) and look.key in self.seen
        return is_offered and look is not None and self.taken.get(name) != look.key

    def holding(self, name: str) -> list[Link]:
        """Its values may view the name's old array, which needs its last edits before it goes."""
        number = self.arrays.get(name)
        links = [*self.held.values(), self.since] if number else []
        groups = (
            g for link in links for g in link.groups if any(n.number == number for n in g.nodes)
        )
        return [Link(found)] if (found := frozenset(groups)) else []

    def links(self, name: str, look: Look | None) -> list[Link]:
        """All that the rank's value of this name may hold, beside what the notebook's does."""
        links = [claim.link for claim in self.pending.values()]
        if name in self.held:
            return [*links, self.held[name], self.since]
        # The rank may have put something in it by way of another name.
        return [*links, *self.held.values(), self.since] if self.has_changed(look) else links

    def received(self, shipment: Shipment, receipt: m.Receipt, stamp: int) -> None:
        self.untold = [one for one in self.untold if one not in shipment.fetched]
        if not receipt.refusal:
            self.imports.update(shipment.imports)
            self.cleared.update(shipment.cleared)
            self.versions.update(shipment.versions)
            self.changed -= receipt.restored
            self.seen.update(
                {offer.key: offer.stamp for offer in shipment.offers if not offer.is_lent}
            )
        self._forget(receipt.dropped, stamp)
        for offer in shipment.offers:
            if offer.name in receipt.taken:
                self.settled[offer.name] = max(offer.stamp, self.settled.get(offer.name, 0))
                self.taken[offer.name] = offer.key
                self.arrays[offer.name] = offer.numbers[0] if len(offer.numbers) == 1 else 0
                if self.assigned.pop(offer.name, None) is not None:
                    self.given_back[offer.name] = stamp
                self.inert.pop(offer.name, None)
                self.outdated.discard(offer.name)
                for number in self.parted.keys() & offer.numbers if self.parted else ():
                    if offer.forced or self.parted[number].name == offer.name:
                        old = self.parted.pop(number)
                        if old.had_changed and not offer.forced:
                            self.parted[number] = Parting(old.stamp, had_changed=True)

    def fetched(self, fetched: Fetched, group: Group, undone: Iterable[Node]) -> None:
        """The last edits of the `undone` objects are never to be sent."""
        self.versions.update({n.number: n.version for n in undone if n.number in self.versions})
        self.versions.update(fetched.parts.values())
        self.changed -= {number for number, _ in fetched.parts.values()}
        self._reconcile(number for number, _ in fetched.parts.values())
        self.seen[fetched.key] = fetched.stamp
        self.taken[fetched.name] = fetched.key
        self.outdated.discard(fetched.name)
        self.since |= Link(frozenset([group]))
        self.untold.append(fetched)

    def ran(self, stamp: int, link: Link, report: NamesReport, observer: Observer) -> None:
        claim = self.pending.pop(stamp, None)
        if not (claim and claim.is_look):  # None ahead of it is left.
            self.pending = {later: its for later, its in self.pending.items() if later > stamp}
        doubtful = self._out_of_reach(claim, observer) if claim and report.holders else set()
        self._forget(report.dropped, stamp)
        self.changed |= report.changed
        self.attributes.update(report.attributes)
        self.outdated -= report.assigned
        for name in report.assigned:
            self.assigned[name] = self.settled[name] = max(stamp, self.settled.get(name, 0))
            self.inert.pop(name, None)
            if look := (binding := observer.bindings.get(name)) and binding.looks.get(EVERY_RANK):
                for number in (number for number in look.own if number not in self.versions):
                    old = self.parted.get(number, Parting(stamp))
                    self.parted[number] = old if old.name else Parting(stamp, name, old.had_changed)
        if report.assigned or report.dropped:
            self._reconcile([n for n in self.parted if n not in observer.table.by_number])
        self.inert.update(report.inert)
        for name in report.inert:
            self.held.pop(name, None)
        if report.holders and report.held is None:
            self.held = dict.fromkeys(report.holders, Link()) | self.held
            self.reached.update(dict.fromkeys(doubtful - self.since.groups, -1))
            self.since |= link
            self.reached.update(dict.fromkeys(link.groups - doubtful, stamp))
        elif report.held is not None:
            vague = self.since | link  # For a value that the rank could not look through.
            self.held = {
                name: self._exact(name, held, observer)
                if held
                else self.held.get(name, vague) | vague
                for name, held in report.held.items()
            }
            self.since, self.reached = Link(), {}

    def may_hold(self, name: str) -> list[Group]:
        """What is in a value that the rank assigned. Only later calls can have put more there."""
        if name not in self.held:
            return []
        born = self.assigned.get(name, self.given_back.get(name, 0))
        later = (group for group in self.since.groups if self.reached.get(group, born) >= born)
        return [*self.held[name].groups, *later]

    def _out_of_reach(self, claim: Claim, observer: Observer) -> set[Group]:
        """What this call is brought up to date on only to be safe, on this rank or another."""
        bindings = filter(None, map(observer.bindings.get, claim.names))
        own = (look.group for binding in bindings for look in binding.looks.values())
        unplaced = {*self.since.groups, *claim.unplaced}
        return unplaced.difference(own, *map(self.may_hold, claim.names))

    def _exact(self, name: str, held: Inside, observer: Observer) -> Link:
        nodes = set(filter(None, map(observer.table.by_number.get, held.numbers)))
        same = [group for group in self.held.get(name, Link()).groups if set(group.nodes) == nodes]
        groups = same[:1] or ([Group(list(nodes))] if nodes else [])
        return Link(frozenset(groups), held.reads, held.words, held.homes)

    def _reconcile(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.parted.pop(number, None)

    def _forget(self, numbers: frozenset[int], stamp: int) -> None:
        for number in numbers:
            self.versions.pop(number, None)
            self.unfetched.pop(number, None)
            self.attributes.pop(number, None)
            if number in self.changed:
                self.parted[number] = Parting(stamp, had_changed=True)
        self.changed -= numbers
