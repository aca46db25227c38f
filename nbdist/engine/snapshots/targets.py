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
from nbdist.engine.snapshots.scope import MODEL, PROGRESS, VALUE, Missing, Scope, is_within, kind_of
from nbdist.engine.training import state
from nbdist.errors import SpecError

# By name, the models that a snapshot was taken from in this process, or last went into.
Known = dict[str, weakref.ref[Any]]


def remember(known: Known, models: Iterable[tuple[str, Any]]) -> None:
    known.update({name: weakref.ref(state.unwrap(model)) for name, model in models})


def forget_steady(known: Known, scope: Scope) -> None:
    """After a death, models are built again. Only a name that had moved on still has a copy."""
    for name, model in list(known.items()):
        with contextlib.suppress(Exception):  # It has moved on.
            if model() is state.unwrap(scope.evaluate(name)):
                del known[name]


class Targets:
    def __init__(
        self,
        scope: Scope,
        entries: Sequence[Entry],
        known: Known,
        only: Sequence[str] | None = None,
    ) -> None:
        self.only = only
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
        if self.only and not self._is_asked(entry.name):
            asked = (self._at(name, entry.kind) for name in filter(self._is_asked, entry.aliases))
            if found := _distinct(asked):
                return found
        own, placed = self._named[entry.name], self._placed(entry)
        if placed and (own is None or self._claims[_key(own)] > 1):
            return placed
        if entry.kind == MODEL and entry.name in self._known:  # The place may have a new result.
            is_trained = self._scope.named.is_trained
            is_left_over = not (self._is_new(entry.name) or is_trained(own))
            placed = [value for value in placed if is_left_over or is_trained(value)]
        return [*placed, self._by_name(entry)]

    def moved_on(self, entry: Entry, restored: set[int]) -> str:
        """Where it goes, if its name has gone on to a model whose id is not in `restored`."""
        own, targets = self._named[entry.name], set(map(_key, self.of(entry)))
        if own is None or _key(own) in restored:
            return ""
        return next((n for n in entry.aliases if _key(self._at(n, entry.kind)) in targets), "")

    def _is_asked(self, name: str) -> bool:
        return any(is_within(name, asked) for asked in self.only or ())

    def _placed(self, entry: Entry) -> list[Any]:
        """What is in its places, unless that is some entry's by name."""
        held = _distinct(self._at(name, entry.kind) for name in entry.aliases if "[" in name)
        return [value for value in held if _key(value) not in self._claims]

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

    def later_copies(self) -> list[Entry]:
        """Those whose names have since been given another model to keep, as a trial's result."""
        models = [entry for entry in self._entries if entry.kind == MODEL]
        new = [entry for entry in models if not entry.is_vital and self._is_new(entry.name)]
        return [e for e in new if self._is_beside_another(e, models) and self._is_kept(e.name)]

    def _is_new(self, name: str) -> bool:
        now = self._named[name]
        return name in self._known and (now is None or self._known[name]() is not state.unwrap(now))

    def _is_beside_another(self, entry: Entry, models: list[Entry]) -> bool:
        """With no optimizer in the snapshot, the one in training is the one that has stayed."""
        others = [other for other in models if self._named[other.name] is not None]
        stayed = (o for o in others if not (self._is_new(o.name) or self._placed(o)))
        is_like_one = any(other.class_name == entry.class_name for other in stayed)
        return is_like_one or any(other.is_vital for other in others)

    def _is_kept(self, name: str) -> bool:
        """A copy of a model that has just been built again is a moving average at its start."""
        named, model = self._scope.named, self._named[name]
        if model is None:
            return "[" in name
        trained = filter(named.is_trained, (found.value for found in named.of(state.Kind.MODEL)))
        fresh = (m for m in trained if not self._scope.has_stepped(m))
        return not (named.is_trained(model) or any(_equal(model, other) for other in fresh))


def _key(value: Any) -> int:
    return id(state.unwrap(value))


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(
        {_key(value): value for value in reversed(list(values)) if value is not None}.values()
    )


def _equal(first: Any, second: Any) -> bool:
    ours, theirs = (list(map(local, state.parameters_of(model))) for model in (first, second))
    alike = (torch.equal(a.cpu(), b.to("cpu", a.dtype)) for a, b in zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(alike)
