"""The plain values that the user's last snapshot named, so that a death can save them too."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbdist.engine.snapshots.entries import Entry
from nbdist.engine.snapshots.scope import Scope
from nbdist.wire.catalog import Record, list_names

_OFF_BY_ONE = (
    "since your snapshot, `{name}` has gone up by {moved} and the optimizer's steps by {steps}. If "
    "it counts those, set it to {right}"
)
_UNFINISHED = (
    "if {names} counts epochs or batches, the death may have come in the middle of one, or of an "
    "accumulation. Your own snapshot goes back to a moment that you chose"
)


class Value(NamedTuple):
    entry: Entry  # Under the name that it has now. Its pickle is still the snapshot's.
    now: Any
    is_unequal: bool  # Each rank had its own, so another's must not take its place.


class Asked(NamedTuple):
    entries: list[Entry]
    unequal: tuple[str, ...] = ()
    steps: Mapping[str, int] = {}  # By optimizer, if the user chose that moment.

    def after(self, record: Record, entries: list[Entry]) -> Asked:
        """Once this snapshot has been taken or restored."""
        plain = [entry for entry in entries if entry.name in record.plain]
        return Asked(plain, record.unequal, record.step_counts) if plain else self

    def values(self, scope: Scope) -> list[Value]:
        """Those that are still there."""
        scope.recall({entry.owner for entry in self.entries if entry.owner})
        found = []
        for entry in self.entries:
            is_unequal = entry.name in self.unequal
            if not entry.bindings:
                with contextlib.suppress(Exception):  # It is gone, or is a property that raises.
                    found.append(Value(entry, scope.evaluate(entry.name), is_unequal))
            elif followed := scope.stack.follow(entry.bindings):
                now, bindings = followed
                renamed = entry._replace(name=bindings[-1].name, bindings=bindings)
                found.append(Value(renamed, now, is_unequal))
        return found

    def notes(self, values: list[Value], steps: Mapping[str, int]) -> list[str]:
        """A death can come between a step and its count."""
        whole = [v for v in values if type(v.now) is int and v.entry.class_name == "int"]
        counters = {v.entry.name: v for v in whole if not v.is_unequal}
        taken = sorted(steps[name] - then for name, then in self.steps.items() if name in steps)
        moved = {n: v.now - pickle.loads(v.entry.rest.data) for n, v in counters.items()}
        exact = [name for name in moved if moved[name] in taken]
        near = [
            name for name in moved if moved[name] and taken and abs(moved[name] - taken[0]) == 1
        ]
        notes = []
        for name in exact or near:
            right = counters.pop(name).now - moved[name] + taken[0]
            words = {"name": name, "moved": moved[name], "steps": taken[0], "right": right}
            notes += [] if exact else [_OFF_BY_ONE.format(**words)]
        return notes + [_UNFINISHED.format(names=list_names(counters))] * bool(counters)
