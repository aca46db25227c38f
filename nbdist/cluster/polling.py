"""Questions for those who look on: the widget, completion and `%nbdist stacks`."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, TypeVar

from nbdist.cluster.roster import Roster
from nbdist.wire import messages as m

T = TypeVar("T")


class Poller:
    """Gives the answers that come in time. Who is late is not asked again, and counts next time."""

    def __init__(self, cluster: Roster) -> None:
        self._cluster = cluster
        self._asked: dict[tuple[object, m.Request[Any]], asyncio.Future[Any]] = {}

    async def ranks(self, requests: Mapping[int, m.Request[T]], seconds: float) -> dict[int, T]:
        members = self._cluster.members
        # A process that is starting would never get the request.
        keys = {r: (members[r].spec.address, x) for r, x in requests.items() if members[r].ready}
        for rank, key in keys.items():
            if key not in self._asked:
                self._asked[key] = self._cluster.ask(rank, key[1])
        return await self._answers(keys, seconds)

    async def keepers(self, request: m.Request[T], seconds: float) -> dict[int, T]:
        keys = {host: (host, request) for host in range(len(self._cluster.hosts))}
        for host, key in keys.items():
            if key not in self._asked:
                self._asked[key] = self._cluster.ask_keeper(host, request)
        return await self._answers(keys, seconds)

    async def _answers(
        self, keys: Mapping[int, tuple[object, m.Request[T]]], seconds: float
    ) -> dict[int, T]:
        futures = {who: self._asked[key] for who, key in keys.items()}
        if futures:
            await asyncio.wait(futures.values(), timeout=seconds)
        done = {who: future for who, future in futures.items() if future.done()}
        for who in done:
            self._asked.pop(keys[who], None)
        return {who: future.result() for who, future in done.items() if not future.exception()}
