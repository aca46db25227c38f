"""Passes what the ranks say to the console of their latest call, on the output thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from nbdist.cluster import loop
from nbdist.output.transcript import Transcript
from nbdist.supervisor import group_logs
from nbdist.wire import messages as m


class Switchboard:
    """Only the IO loop calls it."""

    def __init__(self) -> None:
        self.metrics: list[dict[str, Any]] = []
        self._consoles: dict[int, Transcript] = {}
        self._logged: dict[int, int] = {}
        self._calls: dict[str, int] = {}  # The numbers of those that have logged.
        self._held_logs: set[asyncio.TimerHandle] = set()
        self._posted = self._drawn = 0  # Each has one thread that writes it.

    def connect(self, ranks: Iterable[int], console: Transcript) -> None:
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

    def _record(self, rank: int, console: Transcript, entry: m.Logged) -> None:
        """A whole map has one console, so it counts as one call."""
        call = self._calls.setdefault(console.key, len(self._calls))
        count = entry.count
        if entry.item is None:
            self._logged[rank] = count = self._logged.get(rank, -1) + 1
        step = count if entry.step is None else entry.step
        source = {"rank": rank, "step": step, "call": call, "item": entry.item}
        self.metrics.append({**source, **entry.values})

    def _hold(self, console: Transcript, rank: int, logs: m.Printed) -> None:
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
