"""What a rollback says of things that it changes, or leaves, against what the user may expect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.engine.snapshots import generators, shadows
from nbdist.engine.snapshots.entries import Entry
from nbdist.engine.snapshots.parts import Manifest
from nbdist.engine.snapshots.restoring import Plan
from nbdist.engine.snapshots.scope import MODEL, OBJECT, Scope, assignable, is_within
from nbdist.engine.snapshots.targets import Targets
from nbdist.engine.snapshots.trials import was_loaded
from nbdist.engine.training import state
from nbdist.wire.catalog import Record, list_names

_WENT_BACK = (
    "the rollback overwrote {names}, which no optimizer trains. To keep a result such as the best "
    "so far, name the others with `only`"
)
_AT_THE_DEATH = "these numbers are not restored, and at the death were: {}"
_WAS_ITS_OWN = (
    "each rank had its own {}, so this one's went with the old process and stays as it is. Your "
    "own snapshot has it as it was then"
)
_A_VIEW = (
    "{names} went back with `{model}`, since a state_dict() is no copy. To keep weights, use "
    "copy.deepcopy of it"
)
_DREW_ON = "{} did not go back with the random state, since `only` left it out"
_ADDED = "{} came after the snapshot, and stays"
_LENT = "{} came from rank {}"
_COUNTED_ON = (
    "these counters are not restored, and at the snapshot were: {}. If they set the learning rate, "
    "set them back. A snapshot keeps those of an object that `only` names"
)
_MOVED_ON = "`{name}` is another model by now, and stays as it is. The saved one is `{place}`"
_SHOWN_NUMBERS = 20


@dataclass(frozen=True)
class Notes:
    _scope: Scope
    _plan: Plan
    _targets: Targets
    _record: Record
    _manifest: Manifest
    _rank: int
    _in_code: bool

    def surprises(self, chosen: list[Entry], only: Sequence[str] | None) -> list[str]:
        """Notes on models that go back though the user may not mean them, and the reverse."""
        plan, notes = self._plan, []
        models = [entry for entry in chosen if entry.name in plan.models]
        if only:
            moved = ((e, self._targets.moved_on(e, plan.targets)) for e in models if e.name in only)
            return [_MOVED_ON.format(name=e.name, place=place) for e, place in moved if place]
        classes = Counter(entry.class_name for entry in models)
        for entry in () if self._record.is_automatic else models:
            model = plan.models[entry.name]
            is_copy = classes[entry.class_name] > 1 and not entry.is_vital
            if is_copy and self._may_be_a_result(model) and plan.would_change(entry, model):
                notes.append(entry.name)
        return [_WENT_BACK.format(names=list_names(notes))] if notes else []

    def views(self, chosen: list[Entry]) -> list[str]:
        plan = self._plan
        models = ((entry, plan.models[entry.name]) for entry in chosen if entry.name in plan.models)
        found = ((e, model, shadows.views(self._scope, model)) for e, model in models)
        return [
            _A_VIEW.format(names=list_names(names), model=entry.name)
            for entry, model, names in found
            if names and plan.would_change(entry, model)
        ]

    def _may_be_a_result(self, model: Any) -> bool:
        """A moving average or a teacher is mostly frozen, and no `load_state_dict` fills it."""
        named = self._scope.named
        is_live = named.is_trained(model) or named.layout(model) is not state.Layout.OWN
        is_free = any(parameter.requires_grad for parameter in state.parameters_of(model))
        return not is_live and (is_free or was_loaded(model, self._record.time))

    def on_plain_values(self, chosen: list[str]) -> list[str]:
        record, scope = self._record, self._scope
        plain = [name for name in chosen if name in record.plain]
        notes = list(record.counts) if plain else []
        if self._manifest.is_lent:
            notes += [_LENT.format(list_names(plain), record.lender)] * bool(plain)
            notes += [_WAS_ITS_OWN.format(list_names(record.unequal))] * bool(record.unequal)
        added = [
            part
            for name, then in self._manifest.contents.items()
            if any(is_within(own, name) for own in chosen) and scope.has(name)
            for part in assignable(name, scope.evaluate(name))
            if part not in then
        ]
        return notes + [_ADDED.format(list_names(added))] * bool(added)

    def left_as_it_is(self) -> list[str]:
        notes = self._plan.left_as_it_is()
        then = {} if self._manifest.is_lent else self._manifest.other_generators
        now = generators.generator_digests(self._scope.generators()) if then else {}
        if moved := [name for name in then if now.get(name, then[name]) != then[name]]:
            notes.append(_DREW_ON.format(list_names(moved)))
        if reset := self._numbers_reset():
            notes.append((_AT_THE_DEATH if self._record.digest else _COUNTED_ON).format(reset))
        return notes

    def _numbers_reset(self) -> str:
        """Building again resets a step counter or a best score, and each rank may have its own."""
        then = self._record.numbers.get(self._rank, {})
        now = shadows.numbers(self._scope) if then else {}
        names = self._record.names
        changed = (n for n in then if n in now and repr(now[n]) != repr(then[n]))
        left = [n for n in changed if not any(is_within(n, name) for name in names)]
        return "; ".join(f"{name} = {then[name]!r}" for name in left[:_SHOWN_NUMBERS])

    def others(self) -> list[str]:
        """Training state that stays as it is."""
        inside = [found.name for found in self._scope.named.trainers]
        named = (state.unwrap(found.value) for found in self._scope.named.of(state.Kind.SCHEDULER))
        restored = (own for own in named if id(own) in self._plan.targets)
        chained = {id(part) for own in restored for part in getattr(own, "_schedulers", ())}
        copies = () if self._in_code else (item.name for item in shadows.find(self._scope))
        return [c for c in copies if not any(is_within(c, n) for n in self._record.names)] + [
            found.name
            for found in self._scope.named.found
            if id(state.unwrap(found.value)) not in self._plan.targets
            if found.kind.value != OBJECT and found.name not in self._record.names
            if found.kind.value != MODEL or self._counts(found.value)
            if found.kind is not state.Kind.SCALER or found.value.is_enabled()
            if id(found.value) not in chained
            if not any(is_within(found.name, trainer) for trainer in inside)
        ]

    def _counts(self, model: Any) -> bool:
        """A sweep in code would hear of each result that it has put away."""
        named = self._scope.named
        is_live = named.is_trained(model) or named.layout(model) is not state.Layout.OWN
        return is_live if self._in_code else bool(state.parameters_of(model))
