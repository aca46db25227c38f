"""Which of the notebook's offers a rank takes, and for which names it keeps its own work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbdist.engine.names.copies import SEARCH, has_weights
from nbdist.engine.names.disputes import THE_JOBS, Why, cannot_share
from nbdist.engine.names.namespace import Origin, RankNames
from nbdist.errors import TransferError
from nbdist.values import kinds
from nbdist.wire.objects import GONE, Form
from nbdist.wire.offers import Offer
from nbdist.wire.twins import reach


class Choice:
    """Raises if a name cannot be taken without another that the rank must keep."""

    def __init__(self, names: RankNames, offers: Iterable[Offer]) -> None:
        self._names, self._copies, self._namespace = names, names.copies, names.namespace
        self._twins = names.copies.table.by_number
        self.offers = list(filter(self._is_news, offers))
        self.kept: dict[str, Why] = {}
        self.unmerged: set[str] = set()  # Taken in place of what the rank assigned.
        self.notes: list[str] = []
        self.taken = self._choose()
        self.pushed = [offer for offer in self.taken if offer.forced or offer.follows_forced]
        self.replaced = self._to_replace()

    def _is_news(self, offer: Offer) -> bool:
        """A call that was planned while another was queued offers the same things again."""
        pushed = offer.forced or offer.follows_forced
        return pushed or offer.stamp > self._names.seen.get(offer.key, -1)

    def _choose(self) -> list[Offer]:
        taken = []
        for offer in self.offers:
            if ":" in offer.name:
                self._names.claim(offer.name)
            origin = self._names.origin(offer.name)
            if offer.follows_forced and not origin.own:
                if offer.name in self._names.origins and self._names.is_touched(offer.name):
                    pushed = next(other.name for other in self.offers if other.forced)
                    together = (o.name for o in self.offers if o.forced or o.follows_forced)
                    raise TransferError(cannot_share(offer.name, pushed, together))
            elif not offer.forced:
                rebound = offer.bound > origin.stamp
                if not (offer.has_value and (rebound or self.misses_edit(offer))):
                    continue
                if offer.from_others and origin.own and not rebound:
                    self.kept[offer.name] = Why.FROM_OTHERS
                    continue
                if why := self._reason_to_keep(offer, origin):
                    self.kept[offer.name] = why if rebound else Why.REPLACED
                    continue
                if self._names.is_the_jobs(offer.name):
                    self.notes.append(THE_JOBS.format(name=offer.name))
                    continue
                if not rebound and offer.replaced <= origin.stamp and offer.name in self._namespace:
                    self.unmerged.add(offer.name)
            taken.append(offer)
        return [offer for offer in taken if self._finds_its_model(offer, taken)]

    def misses_edit(self, offer: Offer) -> bool:
        """Whether the notebook changed an object that the rank's value no longer holds."""
        since, own = self._names.origin(offer.name).stamp, set(offer.numbers)
        edited = [number for number, when in offer.edited.items() if when > since and number in own]
        if not edited or self._names.origin(offer.name).lost:
            return False
        inside = set(self._copies.among(reach([self._names.value(offer.name)])))
        return not all(self._twins.get(number) in inside for number in edited)

    def _reason_to_keep(self, offer: Offer, origin: Origin) -> Why | None:
        value = self._names.value(offer.name)
        same = offer.root in self._twins and self._twins[offer.root].get() is value
        if value is GONE or same or offer.name not in self._names.origins:
            return None
        if origin.own and offer.from_out:
            return Why.FROM_OUT
        if offer.bound > origin.stamp and self._names.is_saved(offer.name):
            return None
        earlier = self._names.disputes.names.get(offer.name)
        if earlier is Why.CHANGED and offer.key in self._names.seen:
            return earlier  # Its other values may have been made from the one that it kept.
        if not has_weights(reach([value], SEARCH).values()):
            return None
        twins = self._copies.of(origin.numbers)
        is_as_sent = not origin.own or any(twin.get() is value for twin in twins[:1])  # After `to`.
        worked = filter(self._copies.is_work, twins)
        if is_as_sent and all(map(self._copies.differs_only_in_mode, worked)):
            return None
        return Why.ASSIGNED if origin.own else Why.CHANGED

    def _finds_its_model(self, offer: Offer, taken: list[Offer]) -> bool:
        """An optimizer for parameters that the rank's model does not have would train in vain."""
        for lender, (key, numbers) in offer.lenders.items():
            model = self._names.value(lender)
            disputed = lender in self.kept or lender in self._names.disputes.names
            if any(other.name == lender for other in taken) or not kinds.is_module(model):
                continue
            if disputed or self._names.origin(lender).key == key:
                has = set(map(id, model.parameters()))
                if all(n in self._twins and self._twins[n].id in has for n in numbers):
                    continue
                if offer.forced or offer.name not in self._namespace:
                    raise TransferError(cannot_share(lender, offer.name))
                self.kept[offer.name] = Why.SHARES
                return False
        return True

    def _to_replace(self) -> set[int]:
        """A push makes new objects, so that what the rank had under other names stays as it is.

        The rest is overwritten in place: settings, and what other names of the notebook's hold.
        """
        replaced: set[int] = set()
        staying: set[int] = set()
        for offer in self.pushed:
            value = self._names.value(offer.name)
            staying |= offer.shared
            if kinds.is_editable(value):
                staying |= {n for n in [offer.root] if n in self._twins and self._is(n, value)}
            lent = borrowed(offer)
            replaced |= {
                number
                for number in self._twins.keys() & set(offer.numbers) - lent
                if self._twins[number].form is not Form.CODE
                if offer.weights or lent or self._copies.is_work(self._twins[number])
            }
        return replaced - staying

    def _is(self, number: int, value: Any) -> bool:
        return self._twins[number].get() is value


def borrowed(offer: Offer) -> set[int]:
    """The parameters that a pushed optimizer leaves to the rank's model."""
    return {n for _, numbers in offer.lenders.values() for n in numbers} - offer.weights
