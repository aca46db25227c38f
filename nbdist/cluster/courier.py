"""Gets packages to the ranks and back, by shared memory where it can and in pieces where not."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.wire import messages as m
from nbdist.wire import remote_memory
from nbdist.wire.parcel import PIECE_BYTES, Label, Package, Parcel, Segment

_WINDOW = 4  # Pieces in flight to one process, which bounds the controller's memory.


class Courier:
    """Serves one call. `progress` hears of bytes moved and bytes to move."""

    def __init__(self, cluster: Cluster, progress: Callable[[int, int], None]) -> None:
        self._cluster = cluster
        self._progress = progress
        self._moved = self._total = 0
        self._on_hosts: dict[tuple[int, str], asyncio.Task[Label | None]] = {}
        self._on_ranks: list[tuple[int, str]] = []

    async def send(self, rank: int, packages: Iterable[Package]) -> tuple[Parcel, ...]:
        parcels = []
        for package in packages:
            if package.parcel.is_inline:
                parcels.append(package.parcel)
                continue
            pairs = zip(package.segments, package.parcel.labels, strict=True)
            labels = [await self._place(rank, segment, label) for segment, label in pairs]
            parcels.append(replace(package.parcel, labels=tuple(labels)))
        return tuple(parcels)

    async def _place(self, rank: int, segment: Segment, label: Label) -> Label:
        host = self._cluster.members[rank].host
        if label.data is not None or (label.path and self._cluster.hosts[host].shares_memory):
            return label
        if not self._cluster.hosts[host].shares_memory:  # Once for all of that host's ranks.
            if (host, segment.id) not in self._on_hosts:
                upload = self._upload(segment, lambda piece: self._cluster.ask_keeper(host, piece))
                self._on_hosts[host, segment.id] = asyncio.create_task(upload)
            if there := await asyncio.shield(self._on_hosts[host, segment.id]):
                return there
        self._on_ranks.append((rank, segment.id))
        await self._upload(segment, lambda piece: self._cluster.ask(rank, piece))
        return Label(segment.id, segment.size)

    async def _upload(self, segment: Segment, ask: Callable[[m.Piece], Any]) -> Label | None:
        def piece(offset: int) -> Any:
            data = segment.read(offset, PIECE_BYTES)
            return ask(m.Piece(segment.id, segment.size, offset, data))

        answers: list[Label | None] = []
        await self._in_pieces(segment.size, piece, lambda _, answer: answers.append(answer))
        return answers[-1]

    async def receive(self, rank: int, parcel: Parcel) -> Package:
        host = self._cluster.hosts[self._cluster.members[rank].host]
        try:
            if host.shares_memory:
                with contextlib.suppress(OSError):
                    return await self._gather(rank, parcel, nearby=True)
                host.lends = False
            return await self._gather(rank, parcel, nearby=False)
        finally:  # Waited for, so that the next cell finds nothing of its own still held.
            await self._cluster.ask(rank, m.Release(tuple(label.id for label in parcel.labels)))

    async def _gather(self, rank: int, parcel: Parcel, *, nearby: bool) -> Package:
        labels = [x if nearby else replace(x, path=None, place=None) for x in parcel.labels]
        fetched = {
            x.id: await (self._borrow(x.place, x.size) if x.place else self._download(rank, x))
            for x in labels
            if x.data is None and x.path is None
        }
        return replace(parcel, labels=tuple(labels)).keep(fetched)

    async def _borrow(self, place: remote_memory.Place, size: int) -> Segment:
        memory = remote_memory.allocate(size)

        def piece(offset: int) -> Any:
            into = memory[offset : offset + PIECE_BYTES]
            return asyncio.ensure_future(asyncio.to_thread(remote_memory.read, place, offset, into))

        await self._in_pieces(size, piece, lambda *_: None)
        return Segment(size, data=memory)

    async def _download(self, rank: int, label: Label) -> Segment:
        segment = Segment(label.size)

        def piece(offset: int) -> Any:
            return self._cluster.ask(rank, m.Fetch(label.id, offset, PIECE_BYTES))

        await self._in_pieces(label.size, piece, segment.write)
        return segment

    async def _in_pieces(
        self, size: int, ask: Callable[[int], Any], take: Callable[[int, Any], None]
    ) -> None:
        self._total += size
        offsets = deque(range(0, size, PIECE_BYTES))
        flying: deque[tuple[int, Any]] = deque()
        try:
            while offsets or flying:
                while offsets and len(flying) < _WINDOW:
                    flying.append((offsets[0], ask(offsets.popleft())))
                offset, answer = flying.popleft()
                take(offset, await answer)
                self._moved += min(PIECE_BYTES, size - offset)
                self._progress(self._moved, self._total)
        finally:
            for _, answer in flying:
                answer.cancel()

    def finish(self) -> None:
        """Drop the copies that keepers hold, and pieces that a rank never opened."""
        for (host, segment), upload in self._on_hosts.items():
            upload.cancel()
            self._cluster.ask_keeper(host, m.Release((segment,)))
        for rank, segment in self._on_ranks:
            self._cluster.tell(rank, m.Release((segment,)))
