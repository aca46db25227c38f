"""What a `map` tells while it runs: how far it is, and which items failed."""

from __future__ import annotations

import time

from nbdist.output.transcript import Transcript

REDRAW_SECONDS = 0.2
_FIRST_DRAW_SECONDS = 1.0
_FAILURES_TOLD = 5


class Progress:
    def __init__(self, console: Transcript, total: int | None) -> None:
        self.finished = 0
        self._console = console
        self._total = total
        self._failed = 0
        self._began = time.monotonic()
        self._next_draw = _FIRST_DRAW_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_due(self) -> bool:
        return self.seconds >= self._next_draw

    def count_failure(self, name: str, cause: str) -> None:
        self._failed += 1
        if self._failed <= _FAILURES_TOLD:
            self._console.note(f"{name} failed, and the map goes on: {cause.splitlines()[0]}")
        else:
            self._console.note("more items failed; each one's exception is in its place")

    def draw(self, remarks: list[str]) -> None:
        from tqdm import tqdm

        self._next_draw = self.seconds + REDRAW_SECONDS
        meter = tqdm.format_meter(self.finished, self._total or 0, self.seconds, 80, "map")
        meter += f", {self._failed} failed" if self._failed else ""
        self._console.status("\n".join([meter, *remarks]))
