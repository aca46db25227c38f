"""Whether the ranks have moved on from a value that code reads. It asks no rank."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from nbdist.names.accounts import Account, Parting
from nbdist.names.ledger import Ledger
from nbdist.names.observer import Binding, Look, Node
from nbdist.names.scope import look_for
from nbdist.names.views import Regions, layout_of
from nbdist.wire import scopes
from nbdist.wire.messages import INJECTED
from nbdist.wire.outline import inert_digest
from nbdist.wire.twins import NEAR, base_of, reach

_IN_MODULE = (
    "the ranks have since changed theirs. A `%%prun --out NAME` cell that ends with `{name}` "
    "brings it here"
)
_UNFETCHED = (
    "the ranks have since changed it through `{other}`, which the fetch brought as new objects. "
    "Take it from `{other}`"
)
_SEPARATE = (
    "`{name}` shares memory with {other} in the notebook, but the ranks have two copies, and "
    "changed only that one. Make `{name}` again on the ranks, or from a copy in the notebook"
)
_WORK_DROPPED = (
    "`{name}` lacks a change that the ranks made to it under another name, which has since been "
    "assigned or deleted. Accept it with --push {name}, and then make the change again"
)
_EDITED_SINCE = (
    "`{name}` holds the notebook's `{other}`, which was changed after the ranks assigned their "
    "own. Make `{name}` again on the ranks, or accept it with --push {name}"
)


def why_behind(ledger: Ledger, name: str, jobs: Collection[int], *, was_rebound: bool) -> str:
    """The end of a note, or "". `jobs` has the stamps of the calls that have not ended."""
    if ":" in name:
        return _IN_MODULE.format(name=scopes.shown(name)) * _is_set_on_ranks(ledger, name)
    is_known = was_rebound or ledger.observer.current(name)
    if is_known and (done := done_since(ledger, name)):
        return f"the ranks have since {done} theirs. {_way(name)}"
    if is_known and _is_in_a_job(ledger, name, jobs):
        return f"a job is working on the ranks' own. {_way(name)}"
    if home := _imported_from(ledger, name):
        return _IN_MODULE.format(name=scopes.shown(home))
    shared = _changed_parts(ledger, name, is_known=bool(is_known))
    if others := [one for one in _holders(ledger, shared) if done_since(ledger, one)]:
        through = " and ".join(f"`{other}`" for other in others)
        return f"the ranks have since changed it through {through}. {_way(*others)}"
    fetched = (a.unfetched[n] for a in ledger.accounts for n in shared & a.unfetched.keys())
    return next((_UNFETCHED.format(other=other) for other in fetched), "")


def _way(*names: str) -> str:
    arguments = ", ".join(map(repr, names))
    return f"%nbdist fetch {', '.join(names)}, or pool.fetch({arguments}), brings it here"


def _is_set_on_ranks(ledger: Ledger, name: str) -> bool:
    """For a module's variable."""
    if ledger.modules.is_set(name):
        return bool(ledger.observer.current(name) and done_since(ledger, name))
    return any(name in account.in_modules for account in ledger.accounts)


def _imported_from(ledger: Ledger, name: str) -> str:
    """The module's variable that the ranks changed, after `from train import HISTORY`."""
    changed = (home for account in ledger.accounts for home in account.in_modules)
    value = ledger.observer.value(name)
    homes = (home for home in changed if ledger.observer.value(home) is value)
    is_mutable = inert_digest(value) is None
    return next((home for home in homes if is_mutable and not ledger.modules.is_set(home)), "")


def done_since(ledger: Ledger, name: str) -> str:
    """What the ranks have done to this name since the notebook's value was the latest."""
    binding = ledger.observer.bindings.get(name)
    if binding is None or name in INJECTED:
        return ""
    for rank, account in _accounts(ledger, binding):
        assigned = account.assigned.get(name, -1)
        if binding.replaced > (used := max(assigned, account.used.get(name, -1))):
            if _has_other_attributes(account, look_for(binding, rank), used):
                return "changed"
            continue
        if assigned >= binding.bound and assigned > binding.fetched:
            own = inert_digest(ledger.observer.last_seen(name))
            if account.inert.get(name, "") not in (b"", own):
                return "assigned"
        elif account.has_changed(look := look_for(binding, rank)) or account.keeps(name, look):
            return "changed"
    return ""


def _has_other_attributes(account: Account, look: Look | None, since: int) -> bool:
    """Loading the ranks' weights leaves a model in its old mode, unless the notebook sets that."""
    for node in look.group.nodes if look and account.attributes else ():
        keys = account.attributes.get(node.number, ()) if node.number in account.changed else ()
        if any((node.written or {}).get(key, (0, False))[0] <= since for key in keys):
            return True
    return False


def holder_of(ledger: Ledger, name: str) -> str:
    """Another name under which the ranks got this one's value, or ""."""
    node = ledger.observer.table.by_id.get(id(ledger.observer.value(name)))
    return next(iter(_holders(ledger, {node.number})), "") if node else ""


def _accounts(ledger: Ledger, binding: Binding) -> list[tuple[int, Account]]:
    """Who fetched from some of the ranks has chosen those."""
    ranks = binding.sources or range(len(ledger.accounts))
    return [(rank, ledger.accounts[rank]) for rank in ranks]


def _is_in_a_job(ledger: Ledger, name: str, jobs: Collection[int]) -> bool:
    """A job reports only at its end. It may well train a model, or fill an empty list."""
    binding, value = ledger.observer.bindings.get(name), ledger.observer.value(name)
    is_empty = type(value) in (list, dict) and not value
    for rank, account in _accounts(ledger, binding) if binding and jobs else ():
        assert binding is not None
        look = look_for(binding, rank)
        for stamp in account.pending.keys() & jobs:
            claim = account.pending[stamp]
            changes = is_empty or (look and look.weights)
            works = name in claim.stores or (name in claim.names and changes)
            if works and binding.bound <= stamp and binding.fetched < stamp:
                return True
    return False


def _changed_parts(ledger: Ledger, name: str, *, is_known: bool) -> set[int]:
    """The objects that the ranks changed, and that this value holds or shares memory with."""
    changed = set().union(*(account.changed for account in ledger.accounts))
    if not (changed and ledger.is_notebooks(name)):
        return set()
    by_id = ledger.observer.table.by_id
    inside = reach([ledger.observer.value(name)], NEAR)
    for base in list(map(base_of, inside.values())):  # A view reads only its own part of it.
        inside.pop(id(base), None)
    own = {by_id[key].number for key in inside.keys() & by_id.keys()}
    shared = set() if is_known else changed & own
    if not shared and (layouts := list(filter(None, map(layout_of, inside.values())))):
        regions = _regions(ledger, changed - own)
        shared = {n for layout in layouts for n in regions.overlapped_by(layout, or_equal=True)}
    return shared


def stale_views(ledger: Ledger, names: Collection[str], ranks: Iterable[int]) -> list[str]:
    """Notes on those of a call's names that missed a write of the ranks to the same memory."""
    notes = {}
    for rank in ranks:
        account = ledger.accounts[rank]
        if not (names and account.changed and (regions := _regions(ledger, account.changed))):
            continue
        for name in names:
            written = (
                number
                for node in _copies_in(ledger, name, rank)
                if node.layout and node.number in account.versions
                # Equal views that came together are one copy, and then both have changed.
                for number in regions.overlapped_by(
                    node.layout, or_equal=node.number not in account.changed
                )
            )
            if name not in notes and (number := next(written, 0)):
                others = [f"`{other}`" for other in _holders(ledger, {number}) if other != name]
                other = others[0] if others else "another array"
                notes[name] = _SEPARATE.format(name=scopes.shown(name), other=other)
    return sorted(notes.values())


def sent_afresh(ledger: Ledger, names: Collection[str], ranks: Iterable[int]) -> list[str]:
    """Notes on those of a call's names that brought back an object which a rank had parted with."""
    notes = {}
    for rank in ranks:
        account, nodes = ledger.accounts[rank], ledger.observer.table.by_number
        if not account.parted:
            continue
        back = filter(None, map(nodes.get, account.parted.keys() & account.versions.keys()))
        differing = {node for node in back if _would_differ(node, account.parted[node.number])}
        for name in names if differing else ():
            for node in differing.intersection(_copies_in(ledger, name, rank)):
                parting = account.parted[node.number]
                text = _EDITED_SINCE if _is_edited_since(node, parting) else _WORK_DROPPED
                notes[name] = text.format(name=scopes.shown(name), other=scopes.shown(parting.name))
    return sorted(notes.values())


def _would_differ(node: Node, parting: Parting) -> bool:
    """Whether it would have other contents in one kernel."""
    replaced, surely = (node.written or {}).get(..., (0, False))
    is_lost = parting.had_changed and not (surely and replaced > parting.stamp)
    return is_lost or _is_edited_since(node, parting)


def _is_edited_since(node: Node, parting: Parting) -> bool:
    return bool(parting.name) and node.version > parting.stamp


def _copies_in(ledger: Ledger, name: str, rank: int) -> list[Node]:
    """The notebook's objects whose twins are in the rank's value of this name."""
    account = ledger.accounts[rank]
    look = look_for(ledger.observer.bindings.get(name), rank)
    groups = [look.group] if look and account.taken.get(name) == look.key else []
    if name in account.assigned:  # The rank may not have looked through it yet.
        groups = account.may_hold(name)
    return [node for group in groups for node in group.nodes if node.get() is not None]


def _regions(ledger: Ledger, numbers: Iterable[int]) -> Regions:
    return Regions(filter(None, map(ledger.observer.table.by_number.get, numbers)))


def _holders(ledger: Ledger, numbers: set[int]) -> list[str]:
    """The names that the ranks took with any of these objects in them."""
    taken = {(n, rank) for rank, account in enumerate(ledger.accounts) for n in account.taken}
    looks = ((n, look_for(ledger.observer.current(n), rank)) for n, rank in taken if numbers)
    found = {n for n, look in looks if look and ":" not in n and not numbers.isdisjoint(look.own)}
    return sorted(found)
