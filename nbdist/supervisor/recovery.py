"""Brings the pool back to where the next collective is right. Runs only while no call does."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.cluster.link import Gone
from nbdist.cluster.members import State
from nbdist.cluster.mesh import Mesh
from nbdist.devices.selection import name_ranks
from nbdist.errors import NbdistError
from nbdist.supervisor.deadlock import unmatched
from nbdist.wire import messages as m
from nbdist.wire.traffic import NEW_GROUP, Traffic

_ATTEMPTS = 3  # A rank may die while another is being replaced.
_UNWIND_SECONDS = 10


class Recovery:
    def __init__(self, cluster: Cluster) -> None:
        self.groups_broken = False
        self.pass_cut_short = False  # Forward or backward, so that the models need a reset.
        self.failed = False  # Perhaps in an optimizer's step, so that replicas may differ.
        self.ruined: set[int] = set()
        self.lost_names: dict[int, m.MarkLost] = {}  # What each dead rank had assigned.
        self.repairs = 0
        self.sees_whole_group = True  # Otherwise no wait can be judged, and nothing repaired.
        self.mesh = Mesh(cluster)
        self._cluster = cluster
        self._layout = m.Layout()

    @property
    def needed(self) -> bool:
        damaged = self.groups_broken or self.failed or bool(self.ruined)
        return damaged and self.sees_whole_group

    def leftovers(self) -> dict[int, set[int]]:
        """For each rank with something in flight that will never be matched, who is missing."""
        if not self.sees_whole_group or self.mesh.cut:
            return {}
        traffic = {member.rank: member.traffic for member in self._cluster.members}
        first = traffic[0]
        if not first.sent and not first.received and all(t == first for t in traffic.values()):
            return {}
        missing = {rank: unmatched(rank, traffic).values() for rank in traffic}
        return {rank: set().union(*peers) for rank, peers in missing.items() if peers}

    async def run(self, note: Callable[[str], None]) -> None:
        for attempt in range(_ATTEMPTS):
            try:
                await self._attempt(note)
                return
            except NbdistError as error:
                self.groups_broken = True
                if attempt == _ATTEMPTS - 1 or self._cluster.broken:
                    self._cluster.fail("the pool could not be repaired", str(error))
                    self.groups_broken = self.failed = False
                    self.ruined.clear()
                    return

    async def _attempt(self, note: Callable[[str], None]) -> None:
        cluster = self._cluster
        await asyncio.gather(*map(self._kill, self.ruined))
        self.ruined.clear()
        regroup, resets = self.groups_broken, self.groups_broken or self.pass_cut_short
        self.groups_broken = self.pass_cut_short = self.failed = False
        if regroup and not any(host.lost for host in cluster.hosts):
            await self.mesh.check()  # Joining across a cut would hold the ranks' main threads.
        if any(host.lost for host in cluster.hosts):  # The rest can only give up their values.
            return
        if self.mesh.cut:
            self.abort_groups()
            note(
                f"{self.mesh.cut}, so collectives fail until that link is back. The ranks keep "
                "their variables"
            )
            return
        if regroup:
            self.repairs += 1
            await self._leave_groups()
            await self._replace_the_dead()
            await self.join_groups()
        used = any(sum(x.traffic.collectives.values()) > 1 for x in cluster.members)
        if used or self.repairs:
            living = cluster.living()
            notes, sums = zip(*await cluster.ask_each(living, m.Settle(resets)), strict=True)
            differences = diverged(dict(zip(living, sums, strict=True)))
            for text in dict.fromkeys(itertools.chain(*notes, differences)):
                note(text)

    def abort_groups(self) -> None:
        for rank in self._cluster.living():
            self._cluster.tell(rank, m.Abort())

    async def _kill(self, rank: int) -> None:
        self._cluster.ask_keeper(self._cluster.members[rank].host, m.Kill(rank))
        try:
            while True:
                await self._cluster.ask(rank, m.Ping())
        except Gone:
            self.groups_broken = True

    async def _leave_groups(self) -> None:
        living = self._cluster.living()
        layouts = dict(zip(living, await self._cluster.ask_each(living, m.Leave()), strict=True))
        # A rank that never finished joining reports nothing, and has no say.
        layouts = {rank: layout for rank, layout in layouts.items() if layout.group_count}
        if layouts:
            self._layout = merge_layouts(layouts)

    async def _replace_the_dead(self) -> None:
        cluster = self._cluster
        dead = [member for member in cluster.members if member.state is State.DEAD]
        if not dead:
            return
        touched = frozenset().union(*await cluster.ask_each(cluster.living(), m.ListTouched()))
        await self._all(map(cluster.spawn, dead))
        for member in dead:
            member.replacements += 1
            own = self.lost_names.pop(member.rank)
            await cluster.ask(member.rank, m.MarkLost(own.names | touched, own.stamp))

    async def join_groups(self) -> None:
        cluster = self._cluster
        join = m.Join(await cluster.ask(0, m.OpenStore()), self._layout)
        await self._all(cluster.ask(member.rank, join) for member in cluster.members)
        for member in cluster.members:
            count = {NEW_GROUP: self._layout.group_count}
            member.traffic = Traffic({NEW_GROUP: tuple(range(len(cluster.members)))}, count)
            if member.state is State.STARTING:
                member.state = State.IDLE

    async def _all(self, work: Iterable[Awaitable[Any]]) -> None:
        """If one fails, the rest are freed and have ended before its error is raised."""
        futures = [asyncio.ensure_future(item) for item in work]
        try:
            await asyncio.gather(*futures)
        except NbdistError:
            self.abort_groups()
            if (await asyncio.wait(futures, timeout=_UNWIND_SECONDS))[1]:
                self._cluster.fail("a rank died while the process group was being made")
            raise


def merge_layouts(layouts: dict[int, m.Layout]) -> m.Layout:
    """The sub-groups that all their surviving members have, in an order that all agree on."""
    specs = {spec for layout in layouts.values() for spec in layout.groups}
    whole = [s for s in specs if all(s in layouts[r].groups for r in s.ranks if r in layouts)]
    whole.sort(key=lambda spec: (len(spec.name), spec.name, spec.ranks))
    return m.Layout(tuple(whole), max(layout.group_count for layout in layouts.values()))


def diverged(checksums: dict[int, dict[str, bytes]]) -> list[str]:
    notes = []
    for name in sorted({name for found in checksums.values() for name in found}):
        sums = {rank: found[name] for rank, found in checksums.items() if name in found}
        usual = Counter(sums.values()).most_common(1)[0][0]
        if odd := [rank for rank, checksum in sums.items() if checksum != usual]:
            source = min(sums.keys() - odd)
            notes.append(
                f"the replicas of `{name}` now differ: {name_ranks(odd)} stopped at another point "
                f"of the step than rank {source}. To mend them, run this on the ranks, with your "
                f"optimizer's name: import nbdist; nbdist.resync({name}, optimizer, src={source})"
            )
    return notes
