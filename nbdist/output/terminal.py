"""Just enough of a terminal to tell finished lines from progress bars."""

from __future__ import annotations

import re
from dataclasses import dataclass

TICK = 0.09  # A line waits one to two of these for other ranks to say the same.
MAX_LINE = 1 << 20  # A longer line is broken, which keeps the cost of appending to it bounded.

# Every control sequence but colours, which front ends draw themselves.
_CONTROL = re.compile(r"(\n|\r|\x08+|\x1b\[[0-9;?]{0,12}[A-Za-ln-z])")
_MOVES = re.compile(r"[\r\x08]|\x1b\[[0-9;?]{0,12}[A-Za-ln-z]")
_CUT_OFF = re.compile(r"\x1b(\[[0-9;?]{0,12})?\Z")


@dataclass
class _Row:
    text: str = ""
    redrawn: bool = False  # It was written after a carriage return, as a bar is.
    ticks: int = 0


class Terminal:
    """One stream of one rank.

    A newline after a bar does not finish it, because nested bars step down and back up. It is
    finished by a plain line below it, or once the cursor has stayed below it for a whole tick.
    With `holds_blanks` the same goes for empty lines, by which a bar steps to its position.
    """

    def __init__(self, *, holds_blanks: bool = False) -> None:
        self._holds_blanks = holds_blanks
        self._rows = [_Row()]
        self._cursor = 0
        self._highest = 0  # The top row that the cursor visited since the last tick.
        self._returned = False
        self._held = ""

    def feed(self, text: str) -> list[str]:
        """Take a chunk, cut anywhere, and return the lines that it finishes."""
        text = (self._held + text).replace("\r\n", "\n")
        cut = _CUT_OFF.search(text, max(0, len(text) - 16))
        text, self._held = (text[: cut.start()], cut[0]) if cut else (text, "")
        row = self._rows[0]
        steps_down = self._holds_blanks and not row.text and text.startswith("\n")
        drawing = len(self._rows) > 1 or row.redrawn or self._returned
        if not (drawing or steps_down or _MOVES.search(text)):
            if "\n" in text or not row.text:
                row.ticks = 0
            *lines, row.text = (row.text + text).split("\n")
        else:
            lines = [line for piece in _CONTROL.split(text) if piece for line in self._apply(piece)]
        return lines + self.finish() if len(self._rows[self._cursor].text) > MAX_LINE else lines

    def tick(self) -> list[str]:
        """Let a moment pass, and return the bars that turned out to be finished."""
        lines = self._take(self._highest)
        self._highest = self._cursor
        for row in self._rows:
            row.ticks += 1
        return lines

    def finish(self) -> list[str]:
        """Return everything up to the cursor, finished or not."""
        last = self._rows[self._cursor].text
        lines = self._take(self._cursor) + ([last.rstrip()] if last.strip() else [])
        self._rows, self._cursor, self._highest, self._returned = [_Row()], 0, 0, False
        return lines

    @property
    def unfinished(self) -> list[str]:
        """The bars and the partial line. They wait as long as lines do, so as not to overtake."""
        return [row.text.rstrip() for row in self._rows if row.ticks > 1 and row.text.strip()]

    @property
    def at_rest(self) -> bool:
        """Whether further ticks would change nothing."""
        return self._cursor == 0 and all(row.ticks > 1 or not row.text for row in self._rows)

    def _apply(self, piece: str) -> list[str]:
        row = self._rows[self._cursor]
        if not (row.text or row.redrawn):
            row.ticks = 0
        if piece == "\n":
            may_be_a_step = self._holds_blanks or len(self._rows) > 1
            is_plain = not row.redrawn and (bool(row.text) or not may_be_a_step)
            self._move(1)
            return self._take(self._cursor) if is_plain else []
        if piece == "\r":
            self._returned = True
        elif piece[0] == "\x08":
            row.text, row.redrawn = row.text[: -len(piece)], True
        elif _CONTROL.fullmatch(piece):
            count, command = piece[2:-1], piece[-1]
            if command in "AF":
                self._move(-min(int(count) if count.isdigit() else 1, self._cursor))
            elif command == "G":
                self._returned = True
            elif command == "K" and (self._returned or count == "2"):
                row.text, row.redrawn = "", True
        elif self._returned:
            row.text, row.redrawn, self._returned = piece, True, False
        else:
            row.text += piece
        return []

    def _move(self, rows: int) -> None:
        self._cursor += rows
        self._highest = min(self._highest, self._cursor)
        if self._cursor == len(self._rows):
            self._rows.append(_Row())
        self._returned = bool(self._rows[self._cursor].text)

    def _take(self, count: int) -> list[str]:
        taken, self._rows = self._rows[:count], self._rows[count:]
        self._cursor -= count
        self._highest = max(0, self._highest - count)
        # A bar that was wiped leaves no line.
        return [
            row.text.rstrip() if row.redrawn else row.text
            for row in taken
            if row.text.strip() or not row.redrawn
        ]
