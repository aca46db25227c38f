"""Keeps what is sent for a look from the job that it looks at.

A name that the job uses is only lent to the look. A change to an object that the job can reach is
held back, since there is one twin for both. Neither counts as delivered, so a later call brings it.
"""

from __future__ import annotations

from dataclasses import replace

from nbdist.names.accounts import Account
from nbdist.names.observer import Observer
from nbdist.names.packing import Order
from nbdist.names.scope import look_for
from nbdist.wire import scopes

_HELD_BACK = "a job is using `{name}`, so the notebook's changes to it arrive when that has ended"
_PUSH = ". --push {name} gives them to this cell and to the job"


def spare_jobs(order: Order, rank: int, account: Account, observer: Observer) -> None:
    jobs = [claim for claim in account.pending.values() if not claim.is_look]
    names = {name for job in jobs for name in job.names}
    reached = {n.number for job in jobs for group in job.link.groups for n in group.nodes}
    held_back = (order.changed.keys() & reached) - order.pushed.keys()
    order.changed = {n: node for n, node in order.changed.items() if n not in held_back}
    stale = {_name_of(number, rank, observer) for number in held_back}
    for index, offer in enumerate(order.offers):
        is_jobs = offer.name in names or ":" in offer.name or not held_back.isdisjoint(offer.edited)
        if offer.forced or offer.follows_forced or not is_jobs:
            continue
        is_rebound = offer.bound > account.settled.get(offer.name, -1)
        if offer.has_value and not is_rebound:  # It would take the place of the ranks' own.
            del order.values[offer.name]
            stale.add(offer.name)
        edited = {n: when for n, when in offer.edited.items() if n not in held_back}
        has_value = offer.has_value and is_rebound
        order.offers[index] = replace(offer, edited=edited, has_value=has_value, is_lent=True)
    for name in sorted(stale):
        look = look_for(observer.bindings.get(name), rank)
        can_push = look is not None and not look.weights and ":" not in name
        order.notes.append((_HELD_BACK + _PUSH * can_push).format(name=scopes.shown(name)))


def _name_of(number: int, rank: int, observer: Observer) -> str:
    """The smallest value that has this object."""
    looks = ((name, look_for(binding, rank)) for name, binding in observer.bindings.items())
    holders = [(len(look.own), name) for name, look in looks if look and number in look.own]
    return min(holders)[1] if holders else type(observer.table.by_number[number].get()).__name__
