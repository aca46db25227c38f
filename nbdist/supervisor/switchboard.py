"""Passes what the ranks say to the console of their latest call, on the output thread."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from nbdist.cluster import loop
from nbdist.output.console import Console
from nbdist.supervisor import group_logs
from nbdist.wire import messages as m


class Switchboard:
    """Only the IO loop calls it."""

    def __init__(self) -> None:
        self.metrics: list[dict[str, Any]] = []
        self._consoles: dict[int, Console] = {}
        self._logged: dict[int, int] = {}
        self._calls: WeakKeyDictionary[Console, int] = WeakKeyDictionary()
        self._call_numbers = itertools.count()
        self._held_logs: set[asyncio.TimerHandle] = set()
        self._posted = self._drawn = 0  # Each has one thread that writes it.

    def connect(self, ranks: Iterable[int], console: Console) -> None:
        self._consoles.update(dict.fromkeys(ranks, console))

    def receive(self, rank: int, event: m.Output, *, groups_broken: bool) -> None:
        if (console := self._consoles.get(rank)) is None:
            return
        if isinstance(event, m.Logs):
            entries = list(event.entries())
            for entry in entries:
                self._record(rank, console, entry)
            self.post(_show_each, console.receive, rank, entries)
            return
        if isinstance(event, m.Printed) and (
            groups_broken or group_logs.has_nccl_error(event.text)
        ):
            rest, logs = group_logs.split_off(event.text)
            if not groups_broken:
                self._hold(console, rank, m.Printed(event.stream, logs))
            event = m.Printed(event.stream, rest)
        self.post(console.receive, rank, event)

    def _record(self, rank: int, console: Console, entry: m.Logged) -> None:
        """A whole map has one console, so it counts as one call."""
        if console not in self._calls:
            self._calls[console] = next(self._call_numbers)
        count = entry.count
        if entry.item is None:
            self._logged[rank] = count = self._logged.get(rank, -1) + 1
        step = count if entry.step is None else entry.step
        source = {"rank": rank, "step": step, "call": self._calls[console], "item": entry.item}
        self.metrics.append({**source, **entry.values})

    def _hold(self, console: Console, rank: int, logs: m.Printed) -> None:
        """NCCL tells of a death before we do. Its logs are shown only if none turns up."""

        def show() -> None:
            self._held_logs.discard(timer)
            self.post(console.receive, rank, logs)

        timer = asyncio.get_running_loop().call_later(group_logs.DEATH_NOTICE_SECONDS, show)
        self._held_logs.add(timer)

    def drop_held_logs(self) -> None:
        while self._held_logs:
            self._held_logs.pop().cancel()

    def post(self, draw: Callable[..., object], *args: Any) -> None:
        def run() -> None:
            try:
                draw(*args)
            finally:
                self._drawn += 1

        self._posted += 1
        loop.draw(run)

    def after_output(self, quick: Callable[..., object], *args: Any) -> None:
        """Call it once the consoles have all that came before. A silent call takes no detour."""
        if self._posted == self._drawn:
            quick(*args)
        else:
            self.post(quick, *args)


def _show_each(show: Callable[[int, m.Logged], None], rank: int, entries: list[m.Logged]) -> None:
    for entry in entries:
        show(rank, entry)
