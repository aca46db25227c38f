"""A call's output: recorded, and passed on to whoever follows it."""

from __future__ import annotations

import itertools
import pickle
import threading
import uuid
from collections.abc import Callable
from typing import Protocol

from nbdist.output.record import Entry, Record
from nbdist.wire.messages import Note, Shown

_PROCESS, _numbers = uuid.uuid4().hex, itertools.count()


class Follower(Protocol):
    """A `Console`, or something that stands for one."""

    def catch_up(self, record: Record) -> None: ...
    def receive(self, rank: int, event: Shown) -> None: ...
    def note(self, text: str) -> None: ...
    def error(self, text: str) -> None: ...
    def status(self, text: str | None) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Transcript:
    """Any thread may call it. `log` hears of each entry once it is complete."""

    def __init__(
        self,
        record: Record,
        *followers: Follower,
        key: str = "",
        log: Callable[[list[Entry]], None] = lambda entries: None,
    ) -> None:
        self.key = key or f"{_PROCESS}-{next(_numbers)}"
        self.record = record
        self._followers = followers
        self._log = log
        self._notes: set[str] = set()
        self._closed = False
        self._lock = threading.RLock()

    def copy(self) -> Record:
        with self._lock:
            record: Record = pickle.loads(pickle.dumps(self.record))
            return record

    def follow(self, follower: Follower) -> None:
        """It gets all that came so far, then the rest, with nothing lost or repeated."""
        with self._lock:
            follower.catch_up(self.copy())
            if self._closed:
                follower.close()
            self._followers += (follower,)

    def unfollow(self, follower: Follower) -> None:
        with self._lock:
            self._followers = tuple(other for other in self._followers if other is not follower)

    def receive(self, rank: int, event: Shown) -> None:
        if isinstance(event, Note):
            return self.note(event.text)
        with self._lock:
            self._log(self.record.add(rank, event))
            for follower in self._followers:
                follower.receive(rank, event)

    def note(self, text: str) -> None:
        with self._lock:
            if text not in self._notes:
                self._notes.add(text)
                self._log(self.record.add(None, Note(text)))
                for follower in self._followers:
                    follower.note(text)

    def error(self, text: str) -> None:
        with self._lock:
            self._log(self.record.finish() + self.record.add(None, Note(text)))
            for follower in self._followers:
                follower.error(text)

    def status(self, text: str | None) -> None:
        with self._lock:
            self.record.status = text
            for follower in self._followers:
                follower.status(text)

    def flush(self) -> None:
        with self._lock:
            self._log(self.record.finish())
            for follower in self._followers:
                follower.flush()

    def close(self) -> None:
        with self._lock:
            self._closed, self.record.status = True, None
            self._log(self.record.finish())
            for follower in self._followers:
                follower.close()
