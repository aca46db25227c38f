"""The output of one call, from all of its ranks."""

from __future__ import annotations

import functools
import itertools
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.output.chart import Chart
from nbdist.output.lines import Line, labelled
from nbdist.output.merging import Merger
from nbdist.output.outlet import Outlet
from nbdist.output.overflow import TAIL_WIDTH, Overflow
from nbdist.output.page import Display, Entry, page_for
from nbdist.output.record import MAX_BYTES, Record
from nbdist.output.terminal import TICK, Terminal
from nbdist.wire.messages import Logged, Note, Printed, Publish

MAX_DISPLAYS = 500  # Later ones are shown as their text. Each costs Jupyter up to two messages.
_CHART_PAUSE = 0.5
_MAX_STREAM_CHANGES = 20  # In one tick. Each is a message, and Jupyter allows 1000 a second.


@dataclass(eq=False)
class _Update:
    display: Display


_Item = tuple[str, str] | Display | _Update  # The tuple is a stream and a line of it.


class Console:
    """Made in the caller's thread, whose cell it keeps. Any thread may then call it."""

    def __init__(
        self,
        ranks: Sequence[int],
        *,
        show: Collection[int] | None,
        folder: str,
        to_rank: Callable[[int, Publish], None],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self._show = show
        self._alone = len(ranks if show is None else show) == 1
        self._to_rank = to_rank
        self._call_later = call_later
        self._outlet = Outlet()
        self._page = page_for(self._outlet)
        self._overflow = Overflow(folder)
        self._merger: Merger[_Item] = Merger()
        self._terminals: dict[tuple[int, str], Terminal] = {}
        self._results: dict[int, dict[str, Any]] = {}
        self._notes: set[str] = set()
        self._displays: dict[int, int] = {}  # How many each rank on the page has there.
        self._clearing: set[int] = set()  # To be cleared when they next show something.
        self._status = ""
        self._chart = Chart()
        self._chart_id = ""
        self._chart_changed = False
        self._next_chart = 0.0
        self._used = self._ticking = self._closed = False

    def catch_up(self, record: Record) -> None:
        """Show what a call has shown elsewhere, and go on from there. The record becomes ours."""
        with self._page.lock:
            if record.is_cut:
                self._say(f"... Only the last {MAX_BYTES >> 20} MiB of the output are kept.")
            ticked = 0.0
            for entry in record.entries:
                for _ in range(int(min(2, (entry.time - ticked) / TICK))):
                    ticked = entry.time
                    self._release()
                    self._merger.age()
                match entry.rank, entry.event:
                    case _, Note(text):
                        self._notes.add(text)
                        self.error(text)
                    case int(rank), Printed(stream, text) if self._shows(rank):
                        self._add_lines(rank, stream, text.split("\n"))
                    case int(rank), Publish() as event:
                        self.receive(rank, event)
                self._used = True
            self._terminals = {k: t for k, t in record.terminals.items() if self._shows(k[0])}
            self._clearing = record.clearing
            self._chart, self._chart_changed = record.chart, bool(record.chart.text())
            self._next_chart = time.monotonic() + 2 * TICK
            self._status = record.status or ""
            self._wake()

    def _shows(self, rank: int) -> bool:
        return self._show is None or rank in self._show

    def receive(self, rank: int, event: Printed | Publish | Logged | Note) -> None:
        with self._page.lock:
            match event:
                case Note(text):
                    self.note(text)
                case Logged(step, values, item, count):
                    self._chart.add(rank, step, values, item, starts=not count)
                    self._chart_changed |= bool(values)
                    # It must not overtake the lines that were printed before it.
                    self._next_chart = self._next_chart or time.monotonic() + 2 * TICK
                case Publish(kind) if kind.startswith("comm_"):
                    if cell := self._outlet.cell:
                        cell.relay_comm(event, functools.partial(self._to_rank, rank))
                case _ if not self._shows(rank):
                    return
                case Printed(stream, text):
                    self._clear_if_waiting(rank)
                    if (rank, stream) not in self._terminals:
                        self._terminals[rank, stream] = Terminal(holds_blanks=stream == "stderr")
                    self._add_lines(rank, stream, self._terminals[rank, stream].feed(text))
                case Publish(kind, content):
                    self._publish(rank, kind, content)
            self._wake()

    def note(self, text: str) -> None:
        """One line from nbdist itself. A repeat is dropped."""
        with self._page.lock:
            if text not in self._notes:
                self._notes.add(text)
                self._say(text)

    def error(self, text: str) -> None:
        """Text that is always shown, after what the ranks have printed so far."""
        with self._page.lock:
            self.flush()
            self._say(text)

    def status(self, text: str | None) -> None:
        """A line that updates in place. One that is removed within a tick is never drawn."""
        with self._page.lock:
            if (text or "") != self._status and not self._closed:
                self._status = text or ""
                self._wake()

    def flush(self) -> None:
        """Show all held text now, partial lines too."""
        with self._page.lock:
            if not self._used:
                return
            for (rank, stream), terminal in self._terminals.items():
                self._add_lines(rank, stream, terminal.finish())
            self._merger.age()
            self._release()
            for line in self._overflow.take_tail():
                self._page.add(line)
            self._draw(final=True)

    def close(self) -> None:
        with self._page.lock:
            self._closed, self._status = True, ""
            if self._used:
                self.flush()
                self._show_results()
                self._page.commit(final=True)

    def _say(self, text: str) -> None:
        self._page.add(Line((), "stderr", text.rstrip("\n")))
        self._page.commit(final=True)

    def _add_lines(self, rank: int, stream: str, texts: list[str]) -> None:
        if texts and self._overflow.full:
            self._overflow.spill(rank, stream, texts)
        elif texts:
            self._merger.add(rank, [(stream, text) for text in texts])

    def _publish(self, rank: int, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output":
            self._clearing.add(rank)
            if not content.get("wait"):
                self._clear_if_waiting(rank)
        elif kind == "update_display_data":
            self._merger.add(rank, [_Update(_display((rank,), content))])
        else:
            self._clear_if_waiting(rank)
            if kind == "execute_result":
                self._results[rank] = content
            elif sum(self._displays.values()) < MAX_DISPLAYS:
                self._displays[rank] = self._displays.get(rank, 0) + 1
                self._merger.add(rank, [_display((rank,), content)])
            else:
                text = str(content["data"].get("text/plain", "<display>"))
                self._add_lines(rank, "stdout", text.split("\n"))

    def _clear_if_waiting(self, rank: int) -> None:
        if rank not in self._clearing:
            return
        self._clearing.remove(rank)
        if not self._outlet.is_notebook:
            return
        # Updates may be for displays in other cells, which this does not clear.
        held = self._merger.take_back(rank)
        self._merger.add(rank, [item for item in held if isinstance(item, _Update)])
        for stream in ("stdout", "stderr"):
            self._terminals.pop((rank, stream), None)
        self._displays.pop(rank, None)
        self._page.erase(rank)
        self._overflow.erase(rank)

    def _wake(self) -> None:
        self._used = True
        if not self._ticking:
            self._ticking = True
            self._call_later(TICK, self._tick)

    def _tick(self) -> None:
        with self._page.lock:
            self._ticking = False
            for (rank, stream), terminal in self._terminals.items():
                self._add_lines(rank, stream, terminal.tick())
            if self._alone:  # There is no one to wait for.
                self._merger.age()
            self._release()
            self._merger.age()
            drawn = self._draw(final=False)
            at_rest = all(terminal.at_rest for terminal in self._terminals.values())
            if self._merger or self._chart_is_behind or not (drawn and at_rest):
                self._wake()

    def _release(self) -> None:
        entries: list[Entry] = []
        for ranks, item in self._merger.release():
            if isinstance(item, _Update):
                self._add_entries(entries)
                self._page.update(item.display)
                entries = []
            elif isinstance(item, Display):
                entries += _with_label(item)
            elif self._overflow.admit(line := Line(ranks, *item)):
                entries.append(line)
            else:
                for rank in ranks:
                    self._overflow.spill(rank, line.stream, [line.text])
                self._spill_held()
        self._add_entries(entries)

    def _spill_held(self) -> None:
        """Past the cap nothing is merged, so that a flood costs no more than writing it down."""
        for rank in self._merger.ranks:
            held = list(self._merger.take_back(rank))
            for stream in ("stdout", "stderr"):
                if texts := [i[1] for i in held if isinstance(i, tuple) and i[0] == stream]:
                    self._overflow.spill(rank, stream, texts)
            self._merger.add(rank, [item for item in held if not isinstance(item, tuple)])
        self._merger.age()

    def _add_entries(self, entries: list[Entry]) -> None:
        lines = [entry for entry in entries if isinstance(entry, Line)]
        changes = sum(a.stream != b.stream for a, b in itertools.pairwise(lines))
        if changes > _MAX_STREAM_CHANGES:
            entries.sort(key=lambda entry: isinstance(entry, Line) and entry.stream == "stderr")
        for entry in entries:
            self._page.add(entry)

    def _draw(self, *, final: bool) -> bool:
        bars = [
            labelled((rank,), text[-TAIL_WIDTH:])
            for (rank, _), terminal in sorted(self._terminals.items())
            for text in terminal.unfinished
        ]
        self._page.live((id(self), "tail"), "".join(map(str, self._overflow.tail())).rstrip())
        self._page.live((id(self), "bars"), "\n".join(bars))
        self._page.live((id(self), "status"), self._status)
        if self._chart_is_behind and (final or time.monotonic() >= self._next_chart):
            self._draw_chart()
        return self._page.commit(final=final)

    @property
    def _chart_is_behind(self) -> bool:
        """Only a notebook can redraw the chart, so elsewhere it waits for the end."""
        return self._chart_changed and (self._closed or self._outlet.is_notebook)

    def _draw_chart(self) -> None:
        started = time.monotonic()
        self._chart_id = self._chart_id or uuid.uuid4().hex
        data = {"text/plain": self._chart.text(), "image/svg+xml": self._chart.svg()}
        self._page.figure(Display(data, id=self._chart_id))
        self._chart_changed = False
        # A large chart is drawn less often, so that it never takes over the IO thread.
        self._next_chart = started + max(_CHART_PAUSE, 20 * (time.monotonic() - started))

    def _show_results(self) -> None:
        results, self._results = self._results, {}
        while results:
            content = results[min(results)]
            ranks = tuple(sorted(r for r in results if results[r]["data"] == content["data"]))
            results = {rank: other for rank, other in results.items() if rank not in ranks}
            self._add_entries(_with_label(_display(ranks, content)))


def _display(ranks: tuple[int, ...], content: dict[str, Any]) -> Display:
    data = dict(content["data"])
    if "text/plain" in data:
        data["text/plain"] = labelled(ranks, str(data["text/plain"]))
    # Ranks run the same code, so they choose the same ids.
    name = (content.get("transient") or {}).get("display_id")
    return Display(data, content.get("metadata") or {}, name and f"{name}@{ranks[0]}", ranks)


def _with_label(display: Display) -> list[Entry]:
    is_text = display.data.keys() <= {"text/plain"}
    return [display] if is_text else [Line(display.ranks, "stdout", ""), display]
