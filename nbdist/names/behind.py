"""Whether the ranks have moved on from a value that the notebook reads. It asks no rank."""

from __future__ import annotations

from collections.abc import Collection

from nbdist.names.accounts import Account
from nbdist.names.ledger import Ledger
from nbdist.names.observer import Binding
from nbdist.names.scope import look_for
from nbdist.wire.messages import INJECTED
from nbdist.wire.outline import inert_digest
from nbdist.wire.twins import reach

_NEAR = 300  # So many objects of a value that was never sent are looked at.
_WAY = "%nbdist fetch {name}, or pool.fetch({name!r}), brings it here"


def why_behind(ledger: Ledger, name: str, jobs: Collection[int], *, was_rebound: bool) -> str:
    """The end of a note, or "". `jobs` has the stamps of the calls that have not ended."""
    is_known = was_rebound or ledger.observer.current(name)
    if is_known and (done := done_since(ledger, name)):
        return f"the ranks have since {done} theirs. {_WAY.format(name=name)}"
    if is_known and _is_in_a_job(ledger, name, jobs):
        return f"a job is working on the ranks' own. {_WAY.format(name=name)}"
    if not is_known and (other := _changed_part(ledger, name)):
        return f"the ranks have since changed it through `{other}`. {_WAY.format(name=other)}"
    return ""


def done_since(ledger: Ledger, name: str) -> str:
    """What the ranks have done to this name since the notebook's value was the latest."""
    binding = ledger.observer.bindings.get(name)
    if binding is None or name in INJECTED:
        return ""
    for rank, account in _accounts(ledger, binding):
        assigned = account.assigned.get(name, -1)
        if binding.replaced > max(assigned, account.used.get(name, -1)):
            continue
        if assigned >= binding.bound and assigned > binding.fetched:
            own = inert_digest(ledger.observer.last_seen(name))
            if account.inert.get(name, "") not in (b"", own):
                return "assigned"
        elif account.has_changed(look := look_for(binding, rank)) or account.keeps(name, look):
            return "changed"
    return ""


def holder_of(ledger: Ledger, name: str) -> str:
    """Another name under which the ranks got this one's value, or ""."""
    node = ledger.observer.table.by_id.get(id(ledger.observer.value(name)))
    return next(iter(_holders(ledger, {node.number})), "") if node else ""


def _accounts(ledger: Ledger, binding: Binding) -> list[tuple[int, Account]]:
    """Who fetched from some of the ranks has chosen those."""
    ranks = binding.sources or range(len(ledger.accounts))
    return [(rank, ledger.accounts[rank]) for rank in ranks]


def _is_in_a_job(ledger: Ledger, name: str, jobs: Collection[int]) -> bool:
    """A job reports only at its end. One that reads a model may well be training it."""
    binding = ledger.observer.bindings.get(name)
    for rank, account in _accounts(ledger, binding) if binding and jobs else ():
        assert binding is not None
        look = look_for(binding, rank)
        for stamp in account.pending.keys() & jobs:
            claim = account.pending[stamp]
            works = name in claim.stores or (name in claim.names and look and look.weights)
            if works and binding.bound <= stamp and binding.fetched < stamp:
                return True
    return False


def _changed_part(ledger: Ledger, name: str) -> str:
    """For a value that was never sent: a name that was, and that shares a changed object."""
    changed = set().union(*(account.changed for account in ledger.accounts))
    if not changed:
        return ""
    by_id = ledger.observer.table.by_id
    inside = reach([ledger.observer.value(name)], _NEAR).keys() & by_id.keys()
    shared = changed.intersection(by_id[key].number for key in inside)
    return next((other for other in _holders(ledger, shared) if done_since(ledger, other)), "")


def _holders(ledger: Ledger, numbers: set[int]) -> list[str]:
    """The names that the ranks took with any of these objects in them."""
    taken = {(n, rank) for rank, account in enumerate(ledger.accounts) for n in account.taken}
    looks = ((n, look_for(ledger.observer.current(n), rank)) for n, rank in taken if numbers)
    found = {n for n, look in looks if look and ":" not in n and not numbers.isdisjoint(look.own)}
    return sorted(found)
