"""Notices when the notebook rebinds or changes a name. Time is counted in calls, as stamps."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import TransferError
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.values.split import split
from nbdist.wire import identity
from nbdist.wire.codec import Namespace, explaining_failure
from nbdist.wire.survey import CONTAINERS, Survey, survey

EVERY_RANK = -1
_SETTING_BYTES = 16 << 10


@dataclass
class Record:
    mark: Any
    stamp: int = 0  # When the value last changed.
    bound: int = 0  # When the name was last assigned.
    epoch: int = -1  # When it was last looked at.
    surveys: dict[int, Survey] = field(default_factory=dict)  # By rank, or for EVERY_RANK.
    parts: frozenset[int] = frozenset()
    borrows: bool = False  # Its parameters are a model's, as an optimizer's are.
    is_setting: bool = False  # A class, or a small object that is edited in place.
    problem: str = ""  # Why it cannot be sent.


class Observer:
    def __init__(self, namespace: Namespace, world_size: int) -> None:
        self.namespace = namespace
        self.records: dict[str, Record] = {}
        self.scattered: set[str] = set()
        self.epoch = 0  # Grows whenever notebook code may have run.
        self._world_size = world_size
        self._named: tuple[int, dict[int, list[str]]] = (-1, {})
        self._tokens: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._next_token = itertools.count()

    def shares(self, name: str, value: Any) -> dict[int, Any]:
        """What each rank would get."""
        if isinstance(value, PerRank):
            return dict(value.by_rank)
        if name in self.scattered:
            return dict(enumerate(split(value, self._world_size, name)))
        return {EVERY_RANK: value}

    def observe(self, name: str, stamp: int) -> Record:
        value = self.namespace[name]
        old = self.records.get(name)
        rebound = old is None or not identity.is_marked(value, old.mark)
        if old is not None and not rebound and old.epoch == self.epoch:
            return old
        record = self.records[name] = self.describe(name, value, stamp)
        if old is not None and not rebound:
            record.bound = old.bound
            if not old.surveys or _fingerprints(old) == _fingerprints(record):
                record.stamp = old.stamp
        return record

    def describe(self, name: str, value: Any, stamp: int) -> Record:
        record = Record(identity.mark(value), stamp, stamp, self.epoch)
        record.borrows = kinds.is_optimizer(value) or kinds.is_scheduler(value)
        shares = self.shares(name, value)
        try:
            for rank, share in shares.items():
                with explaining_failure({name: share}, self.namespace):
                    record.surveys[rank] = survey(share, self.namespace, self._named_containers())
        except TransferError as error:
            record.surveys, record.problem = {}, str(error)
        if whole := record.surveys.get(EVERY_RANK):
            parts = [part for reference in whole.parts if (part := reference()) is not None]
            record.parts = frozenset(map(self._give_token, parts))
            whole.parts.clear()
            plain = type(value) is dict or kinds.is_settings(value)
            record.is_setting = isinstance(value, type) or (plain and whole.size < _SETTING_BYTES)
        return record

    def take_as_old(self, names: Iterable[str]) -> None:
        """The ranks have just assigned these, so what the notebook has now came before."""
        for name in self.namespace.keys() & names:
            self.records[name] = Record(identity.mark(self.namespace[name]))

    def assigned_again(self, names: Iterable[str], since_epoch: int) -> None:
        """A cell assigned these, perhaps the same object as before, which no look could tell."""
        for name in self.records.keys() & names:
            if self.records[name].epoch < since_epoch:
                self.records[name].mark = None

    def token(self, value: Any) -> int | None:
        entry = self._tokens.get(id(value))
        return entry[0] if entry else None

    def _give_token(self, part: Any) -> int:
        key = id(part)
        if key not in self._tokens:
            tokens = self._tokens
            tokens[key] = next(self._next_token), weakref.ref(part, lambda _: tokens.pop(key, None))
        return self._tokens[key][0]

    def _named_containers(self) -> dict[int, list[str]]:
        if self._named[0] != self.epoch:
            named: dict[int, list[str]] = {}
            for name, value in list(self.namespace.items()):
                plain = type(value) in CONTAINERS or kinds.is_settings(value)
                if plain and not name.startswith("_"):
                    named.setdefault(id(value), []).append(name)
            self._named = self.epoch, named
        return self._named[1]


def _fingerprints(record: Record) -> dict[int, bytes]:
    return {rank: found.fingerprint for rank, found in record.surveys.items()}
