"""Takes a snapshot: find what the ranks have alike, make room, write, and only then list it."""

from __future__ import annotations

import pickle
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from nbdist.devices.selection import name_ranks
from nbdist.engine.snapshots import data, memory, parts, shadows
from nbdist.engine.snapshots.entries import Capture
from nbdist.engine.snapshots.memory import Block
from nbdist.engine.snapshots.parts import Writer, host_part, rank_part
from nbdist.engine.snapshots.scope import GENERATOR, Scope, is_within
from nbdist.engine.snapshots.targets import Known, remember
from nbdist.engine.snapshots.team import Team
from nbdist.engine.training import executor
from nbdist.errors import SpecError
from nbdist.spmd.where import synchronize_device
from nbdist.wire.catalog import Record, Report, Slot, list_names, variable_of
from nbdist.wire.memory import in_units

_MESSAGE_BYTES = 256 << 20
_EXECUTOR = "a ParallelExecutor's replicas are left out; its state_dict() gives their weights"
_SHADOWS = (
    "the copy of a model's weights in {names} is left out. If it should go back too, as a moving "
    "average should, use --only {only}"
)
_NOT_HERE = "there is no `{}`, so only the other ranks' is saved"
_NOT_COPIED = "of `{}`, only random generators go back, and no data, epoch or position"
_ITS_NAME = (
    "`{name}` is this snapshot's name, and the variable is left out. To save it, use --only {only}"
)


class Loan(NamedTuple):
    """After a death, the ranks with no state get a copy of another's."""

    lender: int
    borrowers: frozenset[int]
    names: frozenset[str]


class Look(NamedTuple):
    """What one rank would put in a snapshot."""

    names: list[str]
    joint: list[str]
    lost: frozenset[str]  # The variables that went with the process before it.
    steps: dict[str, int]  # By optimizer.
    notes: list[str]
    samples: dict[str, bytes]
    last_alike: list[str]
    counters: dict[str, float]
    missing: list[str]  # Of the names that were asked for.
    plain: dict[str, bytes]  # Digests.
    local: tuple[str, ...]


def take(
    team: Team,
    writer: Writer,
    capture: Capture,
    name: str,
    only: Sequence[str] | None,
    lost: frozenset[str],
    known: dict[int, Known],
) -> Report:
    scope = capture.scope
    shares_a_host = len(set(team.hosts)) < len(team.hosts)

    def look() -> Look:
        spare = team.catalog.spare
        is_ready = spare and spare.is_written
        writer.start_ahead(open_parts(team, spare)[0] if spare and is_ready else None)
        missing = [own for own in only or () if not scope.has(own)]
        present = only and [own for own in only if own not in missing]
        capture.add_all(scope.items(present), only)
        capture.notes += [_NOT_HERE.format(own) for own in missing]
        capture.notes += _not_copied(capture, present or ())
        capture.notes += _left_out(scope, capture) if only is None else ()
        if only and name not in only and any(found.name == name for found in scope.named.found):
            capture.notes.append(_ITS_NAME.format(name=name, only=",".join([name, *only])))
        samples = capture.samples() if shares_a_host else {}
        names = [entry.name for entry in capture.entries]
        counters = shadows.counters(scope) if only is None else {}
        return Look(
            names,
            capture.joint,
            lost,
            capture.step_counts,
            capture.notes,
            samples,
            writer.alike,
            counters,
            missing,
            capture.plain_digests() if only else {},
            capture.local,
        )

    looks = team.together(look)
    _refuse_a_part(looks)
    _refuse_the_missing(team, looks)
    if not (names := union(own.names for own in looks)):
        raise SpecError(
            "the ranks' variables reach no model, optimizer or other object with a state_dict. "
            "Use one in a %%prun cell first, or name plain variables, as in --only weights,step"
        )
    # Replicas can part, and one copy of them would then be wrong. So each rank hashes all of its
    # own, and if they were equal last time, it does that while it writes.
    likely, slot = equal([own.samples for own in looks]), None
    if all(own.last_alike == likely for own in looks):
        slot, writer.alike = write(team, writer, capture, likely, checks=True)
    else:
        writer.alike = equal(team.together(lambda: capture.digests(likely)))
    if slot is None or writer.alike != likely:
        slot, _ = write(team, writer, capture, writer.alike)
    known.pop(slot.number, None)
    numbers = {rank: own.counters for rank, own in enumerate(looks)}
    steps = looks[0].steps
    record = Record(
        name, slot, time.time(), names, max(steps.values(), default=None), numbers, steps
    )
    plain, alike = union(own.plain for own in looks), equal([own.plain for own in looks])
    unequal = tuple(own for own in plain if own not in alike)
    record = replace(record, plain=plain, unequal=unequal, local=looks[0].local)
    team.publish(team.catalog.with_record(record))
    remember(known.setdefault(slot.number, {}), capture.models.items())
    return Report(record, team.gather_notes([own.notes for own in looks]))


def _not_copied(capture: Capture, names: Iterable[str]) -> list[str]:
    """Loaders, samplers and datasets that were named, and of which only generators are saved."""
    saved = [entry.name for entry in capture.entries if entry.kind != GENERATOR]
    found = (name for name in names if data.is_data(capture.scope.evaluate(name)))
    return [_NOT_COPIED.format(n) for n in found if not any(is_within(own, n) for own in saved)]


def _left_out(scope: Scope, capture: Capture) -> list[str]:
    notes = [_EXECUTOR] * executor.has_replicas()
    if copies := [item.name for item in shadows.find(scope)]:
        variables = union([map(variable_of, (*(entry.name for entry in capture.entries), *copies))])
        notes.append(_SHADOWS.format(names=list_names(copies), only=",".join(variables)))
    return notes


def _refuse_a_part(looks: list[Look]) -> None:
    """It could never be restored, and might replace a snapshot that can."""
    for name in union(own.joint for own in looks):
        variable = variable_of(name)
        if ranks := [r for r, own in enumerate(looks) if variable in own.lost]:
            raise SpecError(
                f"{name_ranks(ranks)} lost `{name}` in a death, so nothing was saved. First build "
                "it again and roll back, as that error said. If you no longer need it, run "
                f"`del {variable}` on the ranks that have it, or name the others with --only"
            )


def _refuse_the_missing(team: Team, looks: list[Look]) -> None:
    """Some ranks may lack a plain value, as when rank 0 alone keeps a history."""
    plain = union(own.plain for own in looks)
    for name in union(own.missing for own in looks):
        if name not in plain:
            lacking = (rank for rank, own in enumerate(looks) if name in own.missing)
            raise SpecError(team.attribute(dict.fromkeys(lacking, f"there is no `{name}`"))[0])


def union(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in lists for name in names))


def equal(digests: Sequence[Mapping[str, bytes]]) -> list[str]:
    return sorted(n for n, own in digests[0].items() if all(d.get(n) == own for d in digests))


def write(
    team: Team,
    writer: Writer,
    capture: Capture,
    alike: Collection[str],
    loan: Loan | None = None,
    *,
    checks: bool = False,
) -> tuple[Slot, list[str]]:
    """Fills the spare slot. The entries in `alike` are kept once a host.

    If it `checks`, it also returns those of them that are in fact equal.
    """
    borrowers = loan.borrowers if loan else frozenset()
    manifest = parts.lay_out(capture, alike)
    if loan:
        lent = team.share(manifest if team.rank == loan.lender else None)[loan.lender]
        if lent and team.rank in borrowers:
            entries = [entry for entry in lent.entries if entry.name in loan.names]
            manifest = lent._replace(entries=entries, random=capture.random, is_lent=True)
    pickled, spare = pickle.dumps(manifest), team.catalog.spare
    slot = _reserve(team, parts.own_size(manifest, pickled), manifest.shared_bytes)
    neighbours = [rank for rank, host in enumerate(team.hosts) if host == team.host]
    writers = set(neighbours) - borrowers

    def fill() -> dict[str, bytes]:
        own, host = open_parts(team, slot)
        if team.rank in borrowers:
            parts.write_manifest(own, pickled)
            return {}
        if slot is not spare:
            writer.start_ahead(None)
        writer.write_own(own, capture.table, manifest, pickled)
        share = parts.share_of(manifest.shared_bytes, team.rank, writers)
        targets = parts.targets(host, capture.table, manifest, share) if host else {}
        digests = capture.digests(alike, targets) if checks else {}
        for index in () if checks else targets:
            targets[index].fill(capture.table.bytes_of(index))
        synchronize_device()
        return digests

    digests = team.together(fill)
    if loan:
        _lend(team, slot, loan)
    return replace(slot, is_written=True), equal(digests)


def open_parts(team: Team, slot: Slot) -> tuple[Block, Block | None]:
    own, host = team.memory.open(slot, rank_part(team.rank)), host_part(team.host)
    start = team.hosts[: team.rank].count(team.host) / team.hosts.count(team.host)
    return own, team.memory.open(slot, host, start) if host in slot.sizes else None


def _reserve(team: Team, own_bytes: int, shared_bytes: int) -> Slot:
    needs = team.share((own_bytes, shared_bytes))
    sizes = {rank_part(rank): own for rank, (own, _) in enumerate(needs)}
    sizes |= {host_part(host): shared_bytes for host in team.hosts if shared_bytes}
    spare = team.catalog.spare
    if spare and spare.is_written and spare.sizes == sizes:
        return spare
    here = [rank_part(rank) for rank, host in enumerate(team.hosts) if host == team.host]
    here.append(host_part(team.host))
    freed = sum(spare.sizes.get(part, 0) for part in here) if spare and spare.is_written else 0
    figures = team.share((sum(sizes.get(part, 0) for part in here), memory.room() + freed))
    for host, (need, room) in zip(team.hosts, figures, strict=True):
        if need > room:
            raise SpecError(_no_room(team, host, need, room))
    slot = Slot(team.catalog.version + 1, sizes)
    synchronize_device()  # A copy into the old spare may be under way.
    team.publish(team.catalog.with_spare(slot))
    team.share(None)  # Each rank has let go of the old spare.
    return slot


def _no_room(team: Team, host: int, need: int, room: int) -> str:
    where = f"the host of rank {team.hosts.index(host)}" if any(team.hosts) else "the host"
    text = (
        f"the snapshot needs {in_units(need)} of memory, and {where} has "
        f"{in_units(room)} to spare. Name fewer variables with --only"
    )
    held = sum({record.slot.number: record.slot.size for record in team.catalog.records}.values())
    return text + f", or drop some of the {in_units(held)} in %nbdist snapshots" * bool(held)


def _lend(team: Team, slot: Slot, loan: Loan) -> None:
    own, host = open_parts(team, slot)
    served = {host for rank, host in enumerate(team.hosts) if rank not in loan.borrowers}
    for borrower in sorted(loan.borrowers):
        blocks = [parts.body(own)]
        if host and team.hosts[borrower] not in served:
            blocks.append(host)
            served.add(team.hosts[borrower])
        for piece in (p for b in blocks if len(b.data) for p in b.data.split(_MESSAGE_BYTES)):
            if team.rank == loan.lender:
                dist.send(piece, borrower)
            elif team.rank == borrower:
                dist.recv(piece, loan.lender)
    team.share(None)
