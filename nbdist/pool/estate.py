"""A local pool's snapshots, held open through a cold restart for the keeper that follows."""

from __future__ import annotations

import asyncio
import contextlib
import resource
from dataclasses import dataclass

from nbdist.cluster.roster import Roster
from nbdist.errors import NbdistError
from nbdist.pool import startup
from nbdist.wire.catalog import Bequeath, Catalog, Inherit, OpenPart
from nbdist.wire.launch import END_SECONDS
from nbdist.wire.parcel import Segment

_ANSWER_SECONDS = END_SECONDS + 5  # The keeper may be waiting for its ranks to end.
_USUAL_FILES = 1024


@dataclass(frozen=True)
class Estate:
    catalog: Catalog
    parts: dict[OpenPart, Segment]
    world_size: int

    @classmethod
    def of(cls, cluster: Roster) -> Estate | None:
        """None if its memory is out of reach. The cluster must be closed next."""

        async def collect() -> Estate:
            left = await cluster.ask_keeper(0, Bequeath())
            _allow_more_files(len(left.parts))
            parts = {part: Segment.attach(label) for part, label in left.parts.items()}
            return cls(left.catalog, parts, len(cluster.members))

        with contextlib.suppress(NbdistError, OSError, asyncio.TimeoutError):
            if cluster.hosts[0].shares_memory and not cluster.broken:
                return startup.wait(asyncio.wait_for(collect(), _ANSWER_SECONDS))
        return None

    def pass_to(self, cluster: Roster) -> None:
        async def give() -> None:
            labels = {part: segment.label for part, segment in self.parts.items()}
            await cluster.ask_keeper(0, Inherit(self.catalog, labels))

        if len(cluster.members) == self.world_size:  # "All GPUs" may have become another number.
            startup.wait(give())


def _allow_more_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # It is at the hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + _USUAL_FILES), hard))
