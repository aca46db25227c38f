"""Which of the objects that are there now a snapshot's entries go into.

Names move: a loop variable goes on to the next model, and `best` is given a new copy.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbdist.engine.snapshots.entries import Entry
from nbdist.engine.snapshots.packing import local
from nbdist.engine.snapshots.scope import MODEL, PROGRESS, VALUE, Missing, Scope, kind_of
from nbdist.engine.training import state
from nbdist.errors import SpecError

# By name, the models that a snapshot was taken from in this process, or last went into.
Known = dict[str, weakref.ref[Any]]


def remember(known: Known, models: Iterable[tuple[str, Any]]) -> None:
    known.update({name: weakref.ref(state.unwrap(model)) for name, model in models})


class Targets:
    def __init__(self, scope: Scope, entries: Sequence[Entry], known: Known) -> None:
        self._scope = scope
        self._known = known
        self._entries = [entry for entry in entries if entry.kind not in (VALUE, PROGRESS)]
        self._named = {e.name: self._at(e.name, e.kind) for e in self._entries}
        self._claims = Counter(_key(value) for value in self._named.values() if value is not None)

    def _at(self, name: str, kind: str) -> Any:
        with contextlib.suppress(Exception):  # A property may raise.
            value = self._scope.evaluate(name)
            return value if kind_of(value) == kind else None
        return None

    def of(self, entry: Entry) -> list[Any]:
        """What has its name, and what has its place in a list or dict. Raises if there is none."""
        own = self._named[entry.name]
        held = (self._at(name, entry.kind) for name in entry.aliases if "[" in name)
        free = [value for value in held if value is not None and _key(value) not in self._claims]
        placed = list({_key(value): value for value in reversed(free)}.values())
        if placed and (own is None or self._claims[_key(own)] > 1):
            return placed
        is_result = entry.kind == MODEL and entry.name in self._known
        others = [value for value in placed if not is_result or self._scope.named.is_trained(value)]
        return [*others, self._by_name(entry)]

    def _by_name(self, entry: Entry) -> Any:
        try:
            found = self._scope.evaluate(entry.name)
        except Missing:
            others = (self._at(name, entry.kind) for name in entry.aliases)
            if (found := next((v for v in others if v is not None), None)) is None:
                raise
        if found is None and entry.kind == MODEL:
            raise Missing(
                f"`{entry.name}` is None. Give it any {entry.class_name} of the same shape to load "
                "into, such as a copy.deepcopy of the unwrapped model"
            )
        if found is None:
            raise Missing(f"`{entry.name}` is None")
        if kind_of(found) != entry.kind:
            now = type(found).__name__
            raise SpecError(f"`{entry.name}` is no longer a {entry.kind}, but of class {now}")
        return found

    def later_copies(self) -> list[Entry] | None:
        """Those whose names have since been given another model to keep, such as a trial's result.

        None if this process is new, since then all had to be built again.
        """
        if not self._known:
            return None
        models = [entry for entry in self._entries if entry.kind == MODEL]
        trained = [e.name for e in models if e.is_trained and self._named[e.name] is not None]
        fresh = [self._named[name] for name in trained if self._is_new(name)]
        return [
            entry
            for entry in models
            if trained and not entry.is_trained and self._is_new(entry.name)
            if self._is_kept(entry.name, fresh)
        ]

    def is_there(self, name: str) -> bool:
        return self._named.get(name) is not None

    def _is_new(self, name: str) -> bool:
        now = self._named[name]
        return name in self._known and (now is None or self._known[name]() is not state.unwrap(now))

    def _is_kept(self, name: str, fresh: list[Any]) -> bool:
        """A copy of a model that has just been built again is a moving average at its start."""
        if (model := self._named[name]) is None:
            return "[" in name
        return not (self._scope.named.is_trained(model) or any(_equal(model, m) for m in fresh))


def _key(value: Any) -> int:
    return id(state.unwrap(value))


def _equal(first: Any, second: Any) -> bool:
    ours, theirs = (list(map(local, state.parameters_of(model))) for model in (first, second))
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        torch.equal(a.cpu(), b.to("cpu", a.dtype)) for a, b in pairs
    )
