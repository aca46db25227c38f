"""A pool's hosts and ranks, and the way to ask them, as all but the supervisor see a cluster."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

from nbdist.cluster.members import Host, Member
from nbdist.wire import messages as m

T = TypeVar("T")


class Roster(abc.ABC):
    """Any thread may read it. Asking and telling belong to the IO loop."""

    def __init__(self, folder: str, *, is_local: bool) -> None:
        self.folder = folder
        self.is_local = is_local
        self.hosts: list[Host] = []
        self.members: list[Member] = []
        self.client_info: dict[str, Any] = {}  # For ipyparallel's client.
        self.broken = ""  # Why nothing more can run.

    def living(self) -> list[int]:
        return [member.rank for member in self.members if member.ready]

    def reachable(self, ranks: Sequence[int]) -> list[int]:
        """Those that are not on a lost host, if there are any."""
        found = [rank for rank in ranks if not self.hosts[self.members[rank].host].lost]
        return found or list(ranks)

    def tell_living(self, request: m.Request[Any]) -> None:
        for rank in self.living():
            self.tell(rank, request)

    @abc.abstractmethod
    def tell(self, rank: int, request: m.Request[Any]) -> None: ...

    @abc.abstractmethod
    def ask(self, rank: int, request: m.Request[T]) -> asyncio.Future[T]: ...

    @abc.abstractmethod
    def ask_keeper(self, host: int, request: m.Request[T]) -> asyncio.Future[T]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """From any thread but the IO loop's. Returns when processes and files are gone."""
