"""What a call has shown so far, as plain data that can be shown again somewhere else.

Only the last state of a bar, a display or a widget is kept, so a night of redrawing takes no room.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.output.chart import Chart
from nbdist.output.terminal import TICK, Terminal
from nbdist.wire.messages import Logged, Note, Printed, Publish, Shown

MAX_BYTES = 16 << 20
_ENTRY_BYTES = 200  # What Python itself needs for one.


@dataclass(eq=False)
class Entry:
    time: float
    rank: int | None  # None for what nbdist itself says.
    event: Printed | Publish | Note  # Printed text is whole lines, without the last newline.
    size: int = 0

    @property
    def is_comm(self) -> bool:
        return isinstance(self.event, Publish) and self.event.kind.startswith("comm_")


class Record:
    def __init__(self, ranks: Sequence[int], show: Collection[int] | None) -> None:
        self.ranks = ranks
        self.show = show
        self.entries: deque[Entry] = deque()
        self.terminals: dict[tuple[int, str], Terminal] = {}
        self.chart = Chart()
        self.status: str | None = None
        self.clearing: set[int] = set()  # To be cleared when they next show something.
        self.is_cut = False  # Its first entries are gone.
        self._bytes = 0
        self._by_id: dict[tuple[int, str], Entry] = {}  # Displays and widgets, which get updates.
        self._ticked = 0.0

    def add(self, rank: int | None, event: Shown) -> list[Entry]:
        """Returns the entries that this completes."""
        done = self._tick()
        if rank is None or isinstance(event, Note):
            assert isinstance(event, Note)
            return [*done, self._append(None, event)]
        if isinstance(event, Logged):
            self.chart.add(rank, event.step, event.values, event.item, starts=not event.count)
        elif isinstance(event, Publish):
            done += self._publish(rank, event)
        else:
            self._clear_if_waiting(rank)
            if (key := (rank, event.stream)) not in self.terminals:
                self.terminals[key] = Terminal(holds_blanks=event.stream == "stderr")
            done += self._lines(*key, self.terminals[key].feed(event.text))
        return done

    def finish(self) -> list[Entry]:
        """Complete the bars and the partial lines."""
        return [e for key, t in self.terminals.items() for e in self._lines(*key, t.finish())]

    def _tick(self) -> list[Entry]:
        """There is no timer. The ticks that a console would have had are made up for here."""
        ticks = int(min(2, (time.time() - self._ticked) / TICK))
        self._ticked = time.time() if ticks else self._ticked
        terminals = [*self.terminals.items()] * ticks
        return [entry for key, t in terminals for entry in self._lines(*key, t.tick())]

    def _lines(self, rank: int, stream: str, lines: list[str]) -> list[Entry]:
        return [self._append(rank, Printed(stream, "\n".join(lines)))] if lines else []

    def _publish(self, rank: int, event: Publish) -> list[Entry]:
        earlier = self._by_id.get((rank, _id_of(event)))
        if event.kind == "clear_output":
            self.clearing.add(rank)
            if not event.content.get("wait"):
                self._clear_if_waiting(rank)
        elif event.kind in ("update_display_data", "comm_msg"):
            if earlier and isinstance(earlier.event, Publish):
                self._put(earlier, _updated(earlier.event, event))
        else:
            if not event.kind.startswith("comm_"):
                self._clear_if_waiting(rank)
            entry = self._append(rank, event)
            if _id_of(event):
                self._by_id[rank, _id_of(event)] = entry
            return [entry]
        return []

    def _clear_if_waiting(self, rank: int) -> None:
        if rank in self.clearing:
            self.clearing.remove(rank)
            self.terminals = {key: t for key, t in self.terminals.items() if key[0] != rank}
            self.entries = deque(e for e in self.entries if e.rank != rank or e.is_comm)
            self._by_id = {key: e for key, e in self._by_id.items() if e.rank != rank or e.is_comm}
            self._bytes = sum(entry.size for entry in self.entries)

    def _append(self, rank: int | None, event: Printed | Publish | Note) -> Entry:
        self.entries.append(entry := Entry(time.time(), rank, event))
        self._put(entry, event)
        return entry

    def _put(self, entry: Entry, event: Printed | Publish | Note) -> None:
        text = str(event.content) if isinstance(event, Publish) else event.text
        size = _ENTRY_BYTES + len(text) + sum(map(len, getattr(event, "buffers", ())))
        self._bytes += size - entry.size
        entry.event, entry.size = event, size
        while self._bytes > MAX_BYTES:
            oldest, self.is_cut = self.entries.popleft(), True
            self._bytes -= oldest.size
            if isinstance(oldest.event, Publish) and oldest.rank is not None:
                key = oldest.rank, _id_of(oldest.event)
                if self._by_id.get(key) is oldest:
                    del self._by_id[key]


def _id_of(event: Publish) -> str:
    content = event.content
    return content.get("comm_id") or (content.get("transient") or {}).get("display_id") or ""


def _updated(earlier: Publish, update: Publish) -> Publish:
    if update.kind == "update_display_data":
        return replace(update, kind=earlier.kind)
    data: dict[str, Any] = earlier.content.get("data", {})
    state = {**data.get("state", {}), **update.content.get("data", {}).get("state", {})}
    return replace(earlier, content={**earlier.content, "data": {**data, "state": state}})
