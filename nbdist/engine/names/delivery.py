"""One delivery on a rank: rebuilds the values that it takes, and applies the notebook's changes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from nbdist.engine import mapping
from nbdist.engine.names import merging
from nbdist.engine.names.adoption import Adoptions
from nbdist.engine.names.choice import Choice, borrowed
from nbdist.engine.names.copies import SEARCH, Twin
from nbdist.engine.names.disputes import Why, left_behind
from nbdist.engine.names.merging import Merge, Verdict
from nbdist.engine.names.namespace import RankNames
from nbdist.errors import TransferError
from nbdist.values import kinds
from nbdist.wire import messages as m
from nbdist.wire import objects
from nbdist.wire.codec import Namespace
from nbdist.wire.objects import GONE, Form
from nbdist.wire.offers import Offer
from nbdist.wire.parcel import Buffer
from nbdist.wire.sharing import Change, New, Reader, Writer, body_of
from nbdist.wire.torch_objects import connect_scheduler
from nbdist.wire.twins import Entry, reach

_BY_KEY = (Verdict.MERGE, Verdict.SET)


class Delivery:
    """Making it runs users' code and may raise, but changes nothing. `commit` does that."""

    def __init__(self, names: RankNames, request: m.Deliver, loads: Iterable[list[Buffer]]) -> None:
        self._names, self._copies, self._namespace = names, names.copies, names.namespace
        self._twins = names.copies.table.by_number
        self._request = request
        self._choice = choice = Choice(names, request.offers)
        self._offers, self._taken = choice.offers, choice.taken
        self._are_trained = functools.cache(
            lambda weights: any(map(names.copies.is_work, names.copies.of(weights)))
        )
        self._values: Namespace = {}
        self._changes: list[Change] = []
        self._new: list[New] = []
        self._adoptions = Adoptions(names.copies)
        self._adopted = self._adoptions.twins
        if self._taken or any(offer.edited for offer in self._offers):
            with self._trial():
                for buffers in loads:
                    self._load(buffers)
        self._merges = self._decide()

    # Rebuilding

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        """Names are bound as they load, since a later value's `__setstate__` may read them."""
        before = {o.name: self._names.value(o.name) for o in self._taken if ":" not in o.name}
        try:
            yield
        finally:
            for name, value in before.items():
                objects.put(self._namespace, name, value)

    def _resolve(self, number: int) -> Any:
        twin = self._adopted.get(number) or self._twins.get(number)
        if twin is None or (value := twin.get()) is None:
            raise TransferError(
                "a call that was queued earlier dropped an object that this one needs; run it again"
            )
        return value

    def _read(self, buffers: Any) -> tuple[Namespace, list[Change], list[New]]:
        reader, values = Reader(buffers, self._resolve), {}
        taken = {offer.name for offer in self._taken}
        for name, value in reader.values():
            if name in taken:
                values[name] = value
                if ":" not in name:
                    self._namespace[name] = value
        return values, reader.changes(), reader.new()

    def _load(self, buffers: list[Buffer]) -> None:
        values, changes, new = self._read(buffers)
        for offer in (offer for offer in self._taken if offer.name in values):
            self._adoptions.consider(offer, self._names.value(offer.name), values[offer.name])
        twins = {**self._twins, **self._adopted} if self._adopted else self._twins
        doubles = [
            item
            for item in new
            if item.number in twins and item.number not in self._choice.replaced
            if twins[item.number].get() is not item.value
        ]
        if doubles:
            values, changes, new = self._read(self._without(doubles, values, changes, new))
        self._values.update(values)
        self._changes += changes
        self._new += new

    def _without(
        self, doubles: list[New], values: Namespace, changes: list[Change], new: list[New]
    ) -> list[memoryview]:
        """The same delivery again, with changes to the twins in place of second copies of them."""
        known: dict[int, Entry] = dict(self._copies.table.by_id)
        for item in new:
            entry = Entry(item.number, self._copies.outliner.form(item.value), item.version)
            entry.digest, entry.written, known[id(item.value)] = item.digest, item.written, entry
        lacking = {item.number for item in new} - {item.number for item in doubles}
        writer = Writer(self._namespace, known, lambda number: number not in lacking)
        writer.write_values(values)
        for change in changes:
            writer.write_change(change)
        for item in doubles:
            body = body_of(item.value, known[id(item.value)].form)
            writer.write_change(Change(item.number, item.version, item.written or {}, body))
        return writer.finish()

    # Which changes to apply

    def _decide(self) -> list[Merge]:
        forced = {n for o in self._choice.pushed for n in set(o.numbers) - borrowed(o)} | {
            *self._adopted
        }
        forced |= {item.number for item in self._new}  # A class that the rank had from an argument.
        merges, new = [], {id(item.value): item.number for item in self._new}
        for change in self._changes:
            twin = self._adopted.get(change.number) or self._twins.get(change.number)
            is_forced = change.number in forced
            if twin is None or change.number in self._choice.replaced:
                continue
            if change.version <= twin.version and not is_forced:
                continue
            if is_forced:
                merges.append(Merge(twin, change, Verdict.OVERWRITE))
            else:
                in_trained = functools.partial(self._is_in_trained_model, change.number)
                merges.append(merging.decide(self._copies, twin, change, in_trained, new))
        return objects.parts_first(merges, lambda merge: merge.twin.form)

    def _is_in_trained_model(self, number: int) -> bool:
        models = (o.weights for o in self._offers if o.weights and number in o.edited)
        return any(map(self._are_trained, models))

    # Committing

    def commit(self) -> m.Receipt:
        names, taken = self._names, {offer.name for offer in self._taken if not offer.is_lent}
        notes = self._choice.notes + self._adoptions.notes
        notes += left_behind(taken, self._namespace, self._values, self._request.remade)
        for earlier in mapping.open_maps():
            names.keep_for(earlier, taken, [merge.twin for merge in self._merges])
        displaced = (
            self._choice.unmerged | {o.name for o in self._taken if self._displaces(o)} & taken
        )
        staying = self._adoptions.staying() | {id(item.value) for item in self._new}
        names.disputes.outdate(displaced | {twin.name for twin in self._adopted.values()}, staying)
        added = self._add_twins()
        strays = list(self._strays())
        alive = [merge.twin.get() for merge in self._merges]  # A view may outlive the name.
        for offer in self._taken:
            if offer.is_lent:
                names.lend(offer.name, self._values[offer.name], self._request.stamp)
            else:
                names.bind(offer, self._values[offer.name])
        restored = self._apply()
        for merge in self._merges:
            merging.adapt_again(merge)
        for item in (item for item in self._new if kinds.is_scheduler(item.value)):
            connect_scheduler(item.value)
        names.disputes.strays.update(strays)
        for twin in self._copies.of(n for offer in self._choice.pushed for n in offer.numbers):
            names.disputes.strays.pop(twin, None)
        for twin, digest in added:
            self._copies.settle(twin, digest)
        for twin in restored:
            self._copies.settle(twin)
        self._adoptions.put_back()
        names.disputes.names.update(
            self._choice.kept | dict.fromkeys(self._choice.unmerged, Why.TAKEN)
        )
        for offer in (offer for offer in self._offers if not offer.is_lent):
            names.seen[offer.key] = offer.stamp
            merging.follow_mode(self._names.value(offer.name), self._merges)
            if offer.name and offer.name not in taken and offer.name not in self._choice.kept:
                self._check_reach(offer)
        sent = {item.number for item in self._new} | {n for o in self._offers for n in o.numbers}
        del added, alive, self._values, self._changes, self._new, self._merges
        self._copies.table.sweep(surely=bool(self._choice.kept))
        return m.Receipt(
            frozenset(taken),
            tuple(notes),
            dropped=self._copies.take_dropped() | (sent - self._twins.keys()),
            restored=frozenset(
                {n for twin in restored for n in twin.numbers()} | self._choice.replaced
            ),
        )

    def _displaces(self, offer: Offer) -> bool:
        """Whether the notebook's edit would, in one kernel, have gone to the rank's own value."""
        origin = self._names.origin(offer.name)
        is_refilled = origin.own and offer.bound <= origin.stamp < offer.replaced
        return offer.was_edited or (is_refilled and not offer.forced)

    def _strays(self) -> Iterator[tuple[Twin, str]]:
        """In one kernel, these changes would have gone to what the rank has since assigned."""
        for offer in self._taken:
            if (
                offer.bound <= self._names.origin(offer.name).stamp
                and offer not in self._choice.pushed
            ):
                yield from ((twin, offer.name) for twin in self._copies.of(offer.numbers[:1]))
        changes = {merge.change.number: merge for merge in self._merges}
        for name, origin in self._names.origins.items() if changes else ():
            later = [changes[n] for n in changes.keys() & origin.numbers] if origin.own else []
            later = [merge for merge in later if merge.change.version > origin.stamp]
            if later and name in self._namespace:
                inside = set(self._copies.among(reach([self._namespace[name]], SEARCH)))
                yield from ((merge.twin, name) for merge in later if merge.twin not in inside)

    def _add_twins(self) -> list[tuple[Twin, bytes]]:
        name_of: dict[int, str] = {}
        for offer in sorted(self._offers, key=lambda offer: -len(offer.numbers)):
            name_of.update(dict.fromkeys(offer.numbers, offer.name))
        for offer in (o for o in self._offers if not kinds.is_module(self._names.value(o.name))):
            for lender, (_, weights) in offer.lenders.items():  # Pushing an optimizer spares these.
                name_of.update(dict.fromkeys(weights if lender in self._namespace else (), lender))
        for twin in self._adopted.values():
            own, twin.pin = twin.pin, None
            self._copies.table.add(twin, own)
        added = []
        new = {item.number: item for item in self._new}
        for number, version, digest, _, value in self._new:
            old = self._twins.get(number)
            if old is None and (known := self._copies.table.by_id.get(id(value))):
                self._copies.table.alias(known, number)  # An earlier notebook's class.
                known.version = version
                added.append((known, digest))
            elif old is None or old.get() is not value:
                twin = self._succeed(old, number, version, value, name_of.get(number, ""))
                added.append((twin, digest))
        for number, name in name_of.items():
            if number in self._twins:
                self._twins[number].name = name
        for change in self._changes:
            if change.number in new and isinstance(cls := new[change.number].value, type):
                objects.overwrite(cls, Form.CODE, change.body)
        return added

    def _succeed(self, old: Twin | None, number: int, version: int, value: Any, name: str) -> Twin:
        """The rank's own values may still hold the old object, which now falls behind."""
        table, disputes = self._copies.table, self._names.disputes
        former: tuple[Twin, ...] = ()
        if old is not None:
            was = old.get()
            table.drop(old)
            if was is not None and id(was) not in table.by_id:
                disputed = disputes.twins.pop(old, None)
                behind = old.version < version or disputed
                old.was, old.number, old.aliases = old.numbers(), -id(was), ()
                table.add(old, was)
                former = (old, *(twin for twin in old.former if twin.get() is not None))
                disputes.twins.update({old: Why.OLD_COPY} if behind else {})
        twin = self._copies.add(number, version, value, name or (old.name if old else ""))
        twin.former = former
        return twin

    def _apply(self) -> list[Twin]:
        """Returns the twins that are now just as the notebook has them."""
        disputes, restored = self._names.disputes, []
        for merge in self._merges:
            twin, change = merge.twin, merge.change
            if change.version > twin.version:
                disputes.twins.update(dict.fromkeys(twin.former, Why.OLD_COPY))
            is_guess = merge.clash and merging.is_guess(self._copies, merge)
            if not merging.apply(self._copies, merge):
                restored.append(self._swap(twin, change))
            elif is_guess and not kinds.is_parameter(twin.get()):
                disputes.twins.setdefault(twin, Why.MAYBE)
            elif merge.clash:
                pair = (twin.get(), change.body)
                are_weights = all(map(kinds.is_parameter, pair))
                is_loaded = are_weights and pair[0].requires_grad == pair[1].requires_grad
                is_others = any(o.from_others and change.number in o.numbers for o in self._offers)
                why = Why.FROM_OTHERS if is_others else Why.BOTH
                disputes.twins[twin] = Why.WEIGHTS if is_loaded else why
            elif merge.verdict is Verdict.FREEZE:
                continue
            elif twin.is_disguised and merge.verdict is Verdict.MERGE:
                disputes.twins.pop(twin, None)
            elif merge.verdict not in _BY_KEY or not self._copies.differs(twin):
                disputes.twins.pop(twin, None)
                restored.append(twin)
        return [twin for twin in restored if twin.get() is not None]

    def _swap(self, old: Twin, change: Change) -> Twin:
        """For an object that cannot be changed in place."""
        was = old.get()
        parents = merging.relink(self._copies, old, change.body)
        for offer in self._offers:
            if offer.root == change.number and self._names.value(offer.name) is was:
                self._names.bind(offer, change.body)
        old.version = -1
        new = self._succeed(old, change.number, change.version, change.body, old.name)
        for parent in parents:
            parent.children = tuple(new if twin is old else twin for twin in parent.children)
        return new

    def _check_reach(self, offer: Offer) -> None:
        """A change to an object that the rank's value no longer holds has not arrived."""
        origin, disputes = self._names.origin(offer.name), self._names.disputes.names
        if origin.key == offer.key:
            origin.numbers = offer.numbers
        if self._names.value(offer.name) is GONE or offer.name in disputes:
            return
        if origin.own and offer.doubt > origin.stamp:
            disputes[offer.name] = Why.DOUBT
        elif self._choice.misses_edit(offer):
            disputes[offer.name] = Why.FROM_OTHERS if offer.from_others else Why.REPLACED
