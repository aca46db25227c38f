"""Whether the hosts reach each other. Each may well reach the notebook when they do not."""

from __future__ import annotations

import asyncio
import contextlib

from nbdist.cluster.cluster import Cluster
from nbdist.errors import NbdistError
from nbdist.wire import messages as m
from nbdist.wire.launch import KNOCK_SECONDS

_TRIES = 16


async def find_cut(cluster: Cluster, *, patient: bool = True) -> str:
    """Says which host cannot reach which, if any. A `patient` check rides out a short outage."""
    hosts = cluster.hosts
    names = {h.hello.beacon: h.name for h in hosts if h.hello and h.hello.beacon}
    missing = {i: set(names) for i in range(len(hosts)) if len(names) > 1}

    async def knock(host: int) -> None:
        missing[host] -= await cluster.ask_keeper(host, m.Knock(frozenset(missing[host])))

    with contextlib.suppress(NbdistError):  # A lost host has its own report.
        for tries_left in reversed(range(_TRIES if patient else 1)):
            pause = asyncio.create_task(asyncio.sleep(KNOCK_SECONDS))
            await asyncio.gather(*map(knock, missing))
            if not tries_left or not any(missing.values()):
                break
            await pause
        pairs = ((hosts[i].name, a) for i, left in missing.items() for a in sorted(left))
        return next((f"{name} cannot reach {names[a]} at {a[0]}" for name, a in pairs), "")
    return ""
