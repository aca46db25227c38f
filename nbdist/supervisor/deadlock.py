"""Who waits for whom, as pure functions of what the ranks report.

A rank waits for a peer when it has started a collective, send or receive that the peer has not
matched. That alone is how a slow peer looks too. It is a deadlock only when no rank is left that
could still make the missing call: each has finished, or is itself waiting.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from nbdist.devices.selection import name_ranks
from nbdist.supervisor.places import place
from nbdist.wire.traffic import ANYONE, NEW_GROUP, Operation, Snapshot, Traffic


@dataclass(frozen=True)
class Wait:
    operation: str
    peers: frozenset[int]
    where: str = ""
    mismatch: bool = False  # The peers did come, but with another collective.


def unmatched(rank: int, traffic: Mapping[int, Traffic]) -> dict[str, set[int]]:
    """The peers that have not matched what `rank` started, by kind: a group, "send" or "recv"."""
    own = traffic[rank]
    missing: dict[str, set[int]] = {}

    def of(peer: int) -> Traffic:
        return traffic.get(peer, Traffic())

    def add(kind: str, group: str, peers: Iterable[int]) -> None:
        """What a background thread started, the peer's may match while its main thread rests."""
        in_background = group in own.background
        absent = (peer for peer in peers if not (in_background and of(peer).has_helpers))
        missing.setdefault(kind, set()).update(absent)

    for group, count in own.collectives.items():
        behind = {p for p in own.members[group] if of(p).collectives.get(group, 0) < count}
        add(group, group, behind)
    for (group, peer, tag), count in own.sent.items():
        if (
            of(peer).received.get((group, rank, tag), 0) < count
            and _surplus(peer, group, tag, traffic) > 0
        ):
            add("send", group, [peer])
    for (group, peer, tag), count in own.received.items():
        if peer == ANYONE and _surplus(rank, group, tag, traffic) < 0:
            add("recv", group, set(own.members.get(group, ())) - {rank})
        elif peer != ANYONE and of(peer).sent.get((group, rank, tag), 0) < count:
            add("recv", group, [peer])
    return {kind: peers for kind, peers in missing.items() if peers}


def progress(rank: int, snapshots: Mapping[int, Snapshot]) -> Traffic:
    """The counts that move when its main thread does. Other threads may talk on for ever."""
    own = snapshots[rank].traffic
    if not own.background:
        return own
    traffic, main = {r: seen.traffic for r, seen in snapshots.items()}, own.in_foreground()
    is_blocked = snapshots[rank].blocked_in is not None
    shares_its_group = unmatched(rank, traffic) and not unmatched(rank, {**traffic, rank: main})
    return own if is_blocked and shares_its_group else main


def leftovers(traffic: Mapping[int, Traffic]) -> dict[int, set[int]]:
    """For each rank that ended with something in flight that no peer matched, who is missing."""
    first = traffic[0]
    if not first.sent and not first.received and all(t == first for t in traffic.values()):
        return {}
    missing = {rank: unmatched(rank, traffic).values() for rank in traffic}
    return {rank: set().union(*peers) for rank, peers in missing.items() if peers}


def behind(traffic: Mapping[int, Traffic]) -> set[int]:
    """The ranks that have yet to start a collective which a peer has."""
    missing = (unmatched(rank, traffic).items() for rank in traffic)
    return {p for own in missing for kind, ps in own if kind not in ("send", "recv") for p in ps}


def describe_leftovers(left: Mapping[int, set[int]]) -> str:
    return (
        f"{name_ranks(left)} started a collective, message or new_group that "
        f"{name_ranks(set().union(*left.values()))} never matched. It was cancelled, so that it "
        "cannot pair with a later one"
    )


def _surplus(receiver: int, group: str, tag: int, traffic: Mapping[int, Traffic]) -> int:
    """Messages sent to a rank, less the receives that it has posted."""
    sent = sum(other.sent.get((group, receiver, tag), 0) for other in traffic.values())
    posted = traffic.get(receiver, Traffic()).received.items()
    return sent - sum(count for (g, _, t), count in posted if (g, t) == (group, tag))


def waits(snapshots: Mapping[int, Snapshot], running: Iterable[int]) -> dict[int, Wait]:
    """The running ranks that are held up by a peer."""
    traffic = {rank: snapshot.traffic for rank, snapshot in snapshots.items()}
    found = {}
    for rank in running:
        snapshot = snapshots.get(rank)
        if snapshot is None or snapshot.blocked_in is None:
            continue
        pending = [operation for operation in snapshot.operations if not operation.finished]
        missing = unmatched(rank, traffic)
        if snapshot.blocked_in == NEW_GROUP and not missing:
            missing = _other_new_groups(rank, snapshots)
        if snapshot.blocked_in != NEW_GROUP:  # A rank outside a new group does not wait for it.
            missing.pop(NEW_GROUP, None)
        if missing:
            name = snapshot.blocked_in or (pending[0].name if pending else "")
            name = name or next(
                (kind for kind in ("recv", "send") if kind in missing), "a collective"
            )
            found[rank] = Wait(name, frozenset().union(*missing.values()), place(snapshot.stack))
        elif clash := _clash(pending, snapshots):
            found[rank] = Wait(*clash, place(snapshot.stack), mismatch=True)
    return found


def _other_new_groups(rank: int, snapshots: Mapping[int, Snapshot]) -> dict[str, set[int]]:
    """Members of the group that `rank` is making, who made one with other members instead."""
    making = snapshots[rank].traffic.making
    if making is None:
        return {}
    name, members = making
    differ = {
        peer
        for peer in members
        if peer in snapshots
        and snapshots[peer].traffic.making != making
        and snapshots[peer].traffic.members.get(name) != members
    }
    return {NEW_GROUP: differ} if differ else {}


def _clash(
    pending: list[Operation], snapshots: Mapping[int, Snapshot]
) -> tuple[str, frozenset[int]] | None:
    for own in pending:
        paired = {
            peer: other
            for peer, snapshot in snapshots.items()
            for other in snapshot.operations
            if (other.group, other.number) == (own.group, own.number)
        }
        theirs = {
            p: o for p, o in paired.items() if (o.name, o.elements) != (own.name, own.elements)
        }
        if theirs:
            only_sizes = all(other.name == own.name for other in theirs.values())
            size = f" of {own.elements} elements" if only_sizes else ""
            return own.name + size, frozenset(theirs)
        elsewhere = frozenset(
            p for p, other in paired.items() if other.root not in (None, own.root)
        )
        if elsewhere and own.root is not None:
            return f"{own.name} with root {own.root}", elsewhere
    return None


def mixed_up(ended: Mapping[int, Snapshot]) -> str:
    """Says so if the ranks got through different collectives, as NCCL lets them."""
    paired: dict[tuple[object, ...], dict[int, str]] = {}
    for rank, own in ended.items():
        # A coalesced entry may stand for messages, which only some ranks send.
        for operation in (op for op in own.operations if op.name != "coalesced"):
            key = (operation.group, own.traffic.members.get(operation.group), operation.number)
            size = "" if operation.elements is None else f" of {operation.elements} elements"
            paired.setdefault(key, {})[rank] = operation.name + size
    for called in paired.values():
        callers = {name: [r for r in called if called[r] == name] for name in called.values()}
        if len(callers) > 1:
            clauses = (f"{name_ranks(ranks)} called {name}" for name, ranks in callers.items())
            return (
                f"{'; '.join(clauses)}. NCCL paired them, so what they gave is garbage. All ranks "
                "of a group must call the same collectives in the same order"
            )
    return ""


def describe(
    waiting: Mapping[int, Wait], finished: Collection[int] = (), what: str = "cell"
) -> str:
    """Such as "rank 0 waits in all_reduce (cell line 4); rank 1 finished the cell without it"."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, wait in waiting.items():
        alike.setdefault((wait.operation, wait.where), []).append(rank)
    clauses = [
        f"{name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} in {operation}"
        + (f" ({where})" if where else "")
        for (operation, where), ranks in alike.items()
    ]
    absent = {peer for wait in waiting.values() for peer in wait.peers} - waiting.keys()
    if done := absent & set(finished):
        clauses.append(f"{name_ranks(done)} finished the {what} without it")
    if idle := absent - done:
        clauses.append(f"{name_ranks(idle)} did not run the {what}")
    if not absent:
        clauses.append("all ranks of a group must call the same collectives in the same order")
    return "; ".join(clauses)
