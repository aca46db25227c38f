"""A named pool's output on disk, as plain lines under a heading for each call."""

from __future__ import annotations

import logging
import time
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from nbdist.output.lines import labelled
from nbdist.output.record import Entry
from nbdist.pool.named import registry
from nbdist.wire.messages import Publish

FILE_BYTES = 50 << 20  # It keeps the file that it writes, and the one before.


class Log(RotatingFileHandler):
    """A full disk costs lines, and nothing else."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / registry.LOG, maxBytes=FILE_BYTES, backupCount=1)
        self._call = ""

    def _open(self) -> TextIOWrapper:
        return open(
            self.baseFilename, "a", encoding="utf-8", errors="replace", opener=registry.private
        )

    def heading(self, text: str) -> None:
        self._call = ""
        self._write(f"--- {time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    def add(self, key: str, title: str, entries: list[Entry]) -> None:
        if lines := [_text(entry) for entry in entries if not entry.is_comm]:
            if key != self._call:
                self.heading(title)
            self._call = key
            self._write("\n".join(lines))

    def _write(self, text: str) -> None:
        self.handle(logging.makeLogRecord({"msg": text}))


def _text(entry: Entry) -> str:
    event = entry.event
    text = event.content["data"].get("text/plain", "") if isinstance(event, Publish) else event.text
    return labelled(() if entry.rank is None else (entry.rank,), str(text))
