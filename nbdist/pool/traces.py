"""Takes the ranks' traces, on one clock."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from nbdist.cluster.roster import Roster
from nbdist.errors import NbdistError
from nbdist.wire.traces import RankTrace, ReadClock, StopTrace, TakeTrace

_READINGS = 8
_SECONDS = 120.0


async def gather(
    cluster: Roster, ranks: Iterable[int], request: TakeTrace
) -> dict[int, RankTrace | str | None]:
    offsets: dict[int, asyncio.Task[float]] = {}  # By host.

    async def take(rank: int) -> RankTrace | str | None:
        cluster.tell(rank, StopTrace())
        host = cluster.members[rank].host
        if host not in offsets:
            offsets[host] = asyncio.create_task(offset(lambda: cluster.ask(rank, ReadClock())))
        zero = request.zero + await asyncio.shield(offsets[host])
        return await cluster.ask(rank, replace(request, zero=zero))

    async def take_or_say_why(rank: int) -> RankTrace | str | None:
        try:
            return await asyncio.wait_for(take(rank), _SECONDS)
        except asyncio.TimeoutError:
            return f"no answer within {_SECONDS:.0f} s"
        except NbdistError as error:
            return str(error).strip().splitlines()[-1]

    ranks = sorted(ranks)
    return dict(zip(ranks, await asyncio.gather(*map(take_or_say_why, ranks)), strict=True))


async def offset(read: Callable[[], Awaitable[float]]) -> float:
    """Of another clock from ours. As in NTP, the quickest reading came halfway through its trip."""
    found = []
    for _ in range(_READINGS):
        asked = time.time()
        theirs = await read()
        took = time.time() - asked
        found.append((took, theirs - asked - took / 2))
    return min(found)[1]
