"""A rollback: every rank checks all that it would change, and only then do they change it."""

from __future__ import annotations

import pickle
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from nbdist.engine.snapshots import generators, parts, saving, trainers
from nbdist.engine.snapshots.entries import Entry
from nbdist.engine.snapshots.notes import Notes
from nbdist.engine.snapshots.packing import Unpacker
from nbdist.engine.snapshots.restoring import Plan, Refused
from nbdist.engine.snapshots.scope import (
    GENERATOR,
    MODEL,
    PROGRESS,
    Missing,
    Scope,
    is_within,
)
from nbdist.engine.snapshots.targets import Known, Targets, remember
from nbdist.engine.snapshots.team import Team, describe
from nbdist.engine.training import state
from nbdist.errors import SpecError
from nbdist.spmd.where import get_device
from nbdist.wire.catalog import Report, list_names

_SHOWN_PROBLEMS = 6
_SKIPPED = "`{name}` is not there, and was skipped. To have it, make one and roll back again"
_SPARED = "`{name}` is no longer the model that was saved, and goes back only if `only` names it"
_AS_SAVED = (
    "nbdist: the run goes on as from a checkpoint, so {choice}. For a new run with the new value, "
    "roll back --only the model"
)
_NEW_SCHEDULE = ". Make it before the rollback, since one that is made later starts anew"
_RANDOM_LOST = (
    "the random state was lost with the old process, and stays as it is. If the ranks must draw "
    "the same numbers, as to share out one shuffle, seed them all again"
)
_AGAIN = "this went to `{name}` once more, which counts as the latest. For your own: {line}"


class Finding(NamedTuple):
    names: list[str]  # Of the entries that were asked for.
    asked: set[str]  # The user's names that it knows.
    problems: dict[str, str]
    notes: list[str]
    skips: bool = False


class Rollback:
    def __init__(
        self, team: Team, scope: Scope, name: str | None, in_code: bool, known: Mapping[int, Known]
    ) -> None:
        """`known` is by slot, and has a default."""
        self._team = team
        self._scope = scope
        self._record = team.catalog.require(name)
        self._is_default = name is None
        self._in_code = in_code
        self._known = known[self._record.slot.number]

    def run(
        self, only: Sequence[str] | None, uninterrupted: Callable[[], AbstractContextManager[None]]
    ) -> Report:
        team, record = self._team, self._record
        copies, seeded = zip(*team.together(lambda: self._open(only)), strict=True)
        spared, self._seeded_alike = saving.union(copies), saving.equal(seeded)
        findings = team.together(lambda: self._check(only, spared))
        if unknown := [n for n in only or () if not any(n in f.asked for f in findings)]:
            raise SpecError(
                f"snapshot `{record.name}` has no `{unknown[0]}`, but {list_names(record.names)}"
            )
        names = saving.union(finding.names for finding in findings)
        self._refuse_if_any([finding.problems for finding in findings], names)
        with uninterrupted():  # Once one rank goes on, all must.
            try:
                self._refuse_if_any(team.together(self._load), names)
            except BaseException:
                self._plan.undo()
                raise
            self._plan.finish()
            remember(self._known, self._plan.models.items())
            is_whole = only is None and not any(finding.skips for finding in findings)
            if is_whole and (marked := team.catalog.with_restored(record.slot)) is not team.catalog:
                team.publish(marked)
            left = team.share(self._notes.left_as_it_is())
        notes = team.gather_notes([f.notes + own for f, own in zip(findings, left, strict=True)])
        return Report(replace(record, names=names), (*notes, *self._passed_over(), *self._again()))

    @property
    def entries(self) -> list[Entry]:
        return self._manifest.entries

    def _passed_over(self) -> list[str]:
        """A cell that builds the model may end in a snapshot, which is then the latest."""
        return [
            f"snapshot `{other.name}`, from a death, has {other.contents} and was never restored: "
            f"{rollback_line(other.name, in_code=self._in_code)}"
            for other in self._team.catalog.automatic()
            if self._is_default and not (other.restored or self._record.is_automatic)
            if (other.steps or 0) > (self._record.steps or 0)
        ]

    def _again(self) -> list[str]:
        """A sweep that is run again after a death means its own starting point."""
        record = self._record
        own = [other.name for other in self._team.catalog.records if not other.is_automatic]
        if not (self._is_default and record.digest and record.restored and own):
            return []
        return [_AGAIN.format(name=record.name, line=rollback_line(own[-1], in_code=self._in_code))]

    def _open(self, only: Sequence[str] | None) -> tuple[list[str], dict[str, bytes]]:
        """Returns the names to spare and, after a death, how the generators stand now."""
        blocks = saving.open_parts(self._team, self._record.slot)
        self._manifest, self._unpacker = parts.read(*blocks, get_device())
        self._scope.recall({entry.owner for entry in self._manifest.entries if entry.owner})
        self._targets = Targets(self._scope, self._manifest.entries, self._known, only)
        copies = () if only else self._targets.later_copies()
        items = self._scope.items(None) if self._record.is_automatic else ()
        return [e.name for e in copies if not self._misfits(e)], generators.generator_digests(items)

    def _misfits(self, entry: Entry) -> bool:
        """One of another shape is no copy, but a change that the user must hear of."""
        try:
            Plan(self._scope, self._unpacker, self._targets).add(entry)
        except SpecError as error:
            return not isinstance(error, Missing)
        return False

    def _check(self, only: Sequence[str] | None, spared: Sequence[str]) -> Finding:
        manifest, unpacker = self._manifest, self._unpacker
        plan = self._plan = Plan(self._scope, unpacker, self._targets)
        self._notes = Notes(
            self._scope, plan, self._targets, self._record, manifest, self._team.rank, self._in_code
        )
        asked = {n for n in only or () for entry in manifest.entries if _is_meant(entry, n)}
        chosen = [e for e in manifest.entries if not only or any(_is_meant(e, n) for n in only)]
        chosen = [entry for entry in chosen if entry.name not in spared]
        if manifest.is_lent:  # Another rank's numbers are right only where all draw the same.
            chosen = [e for e in chosen if e.kind != GENERATOR or e.name in self._seeded_alike]
        progress = {e.trainer: unpacker.load(e.rest) for e in chosen if e.kind == PROGRESS}
        unfinished = {name for name, own in progress.items() if own.is_unfinished}
        plan.names, plan.is_lent = [entry.name for entry in chosen], manifest.is_lent
        problems, skipped = {}, []
        for entry in sorted(chosen, key=_place):
            try:
                plan.add(entry)
            except Missing as missing:
                if _is_made_later(entry, entry.trainer in unfinished, self._scope):
                    continue
                if entry.kind == GENERATOR:
                    plan.notes.append(f"{missing}, so that generator was skipped")
                elif manifest.is_lent and not entry.is_replicated:
                    skipped.append(entry.name)  # The lender may always have been alone with it.
                else:
                    is_scheduler = entry.kind == state.Kind.SCHEDULER.value
                    problems[entry.name] = str(missing) + _NEW_SCHEDULE * is_scheduler
            except SpecError as error:
                problems[entry.name] = str(error)
            except Exception as error:
                problems[entry.name] = f"`{entry.name}` cannot be loaded ({describe(error)})"
        for name, is_joint in self._only_others_have(manifest.entries, only).items():
            if is_joint:
                problems[name] = f"`{name}` was missing at the snapshot, which has only others'"
            else:
                plan.notes.append(f"the snapshot does not have `{name}`")
        problems |= self._left_behind(chosen) | self._kept_since(chosen, refuses=only is None)
        for name, own in progress.items() if not (problems or skipped) else ():
            self._resume_later(name, own, [e for e in chosen if e.trainer == name], unpacker)
        plan.notes += (
            [] if problems else self._notes.surprises(chosen, only) + self._notes.views(chosen)
        )
        settings = [] if self._in_code else plan.rates  # In a loop they would never end.
        notes = plan.notes + settings + [_SKIPPED.format(name=name) for name in skipped]
        notes += [_SPARED.format(name=name) for name in spared]
        if manifest.random:
            plan.at_finish(_set_random_state, manifest.random)
        else:
            notes.append(_RANDOM_LOST)
        notes += self._record.unfinished([entry.name for entry in chosen])
        notes += self._notes.on_plain_values(plan.names)
        if only is None and (others := self._notes.others()):
            notes.append(f"the snapshot does not have {list_names(others)}")
        return Finding([entry.name for entry in chosen], asked, problems, notes, bool(skipped))

    def _resume_later(
        self, name: str, progress: trainers.Progress, own: list[Entry], unpacker: Unpacker
    ) -> None:
        """A trainer makes its optimizers and schedulers anew as a run starts."""
        trainer, resume = trainers.adapt(self._scope.evaluate(name)), None
        if progress.is_unfinished and not trainer.is_running:
            done = {PROGRESS, *self._plan.models}
            waiting = [e for e in own if e.kind not in done and e.name not in done]
            held = (
                i for e in waiting for i in (*e.tensors.values(), *e.rest.tensors, *e.rest.buffers)
            )
            resume = trainers.Resume(name, progress, waiting, unpacker.copy(held), _resume)
            self._plan.notes.append(
                f"`{name}` goes on from that step when it next starts; a new trainer would not"
            )
        self._plan.at_finish(trainer.at_next_start, resume)

    def _only_others_have(self, own: list[Entry], only: Sequence[str] | None) -> dict[str, bool]:
        """What would be restored on other ranks and not here, and whether the ranks share it."""
        named, lacking = self._scope.named, set(self._record.names) - {e.name for e in own}
        return {
            found.name: named.layout(found.value) is not state.Layout.OWN
            for found in named.found
            if found.name in lacking and id(state.unwrap(found.value)) not in self._plan.targets
            if not only or any(is_within(found.name, name) for name in only)
        }

    def _left_behind(self, chosen: list[Entry]) -> dict[str, str]:
        """Schedulers that alone still hold their optimizer, since that was made again."""
        strangers = {
            found.name.removesuffix(".optimizer")
            for found in self._scope.named.of(state.Kind.OPTIMIZER)
            if found.name not in self._record.names
            if id(state.unwrap(found.value)) not in self._plan.targets
        }
        return {
            entry.name: f"`{entry.name}` holds an earlier optimizer; make it again for the new one"
            for entry in chosen
            if entry.kind == state.Kind.SCHEDULER.value and entry.name in strangers
        }

    def _kept_since(self, chosen: list[Entry], *, refuses: bool) -> dict[str, str]:
        """Models that were put away since, as a trial's result is, and that would be overwritten.

        One that an optimizer trains is what a rollback is for, so it gets only a note.
        """
        named, problems = self._scope.named, {}
        for entry in chosen:
            model = self._plan.models.get(entry.name)
            places = [p for p in named.places(model) if p not in (entry.name, *entry.aliases)]
            if not (places and self._plan.would_change(entry, model)):
                continue
            same = f"`{entry.name}` is the same object as `{places[0]}`"
            if refuses and not named.is_trained(model):
                problems[entry.name] = (
                    f"{same}, which would be overwritten. Leave it out, or name it with the others"
                )
            else:
                self._plan.notes.append(f"{same}, which went back too; a copy.deepcopy would not")
        return problems

    def _load(self) -> dict[str, str]:
        try:
            self._plan.load()
        except Refused as refused:
            return {refused.name: str(refused)}
        return {}

    def _refuse_if_any(self, problems: list[dict[str, str]], names: Sequence[str]) -> None:
        if not any(problems):
            return
        whys = self._team.gather_notes([list(own.values()) for own in problems])
        lines = [f"snapshot `{self._record.name}` was not restored, and nothing was changed:"]
        lines += [f"  {why}" for why in whys[:_SHOWN_PROBLEMS]]
        lines += [f"  and {len(whys) - _SHOWN_PROBLEMS} more"] * (len(whys) > _SHOWN_PROBLEMS)
        if self._record.is_automatic:
            lines.append("After a death, first run the cells that build these, on all ranks.")
        if others := [name for name in names if not any(name in own for own in problems)]:
            line = rollback_line(self._record.name, others, in_code=self._in_code)
            lines.append(f"To restore the rest: {line}")
        raise SpecError("\n".join(lines))


def rollback_line(name: str, only: Sequence[str] = (), *, in_code: bool) -> str:
    if in_code:
        return f"nbdist.rollback({name!r}{f', only={list(only)!r}' if only else ''})"
    names = shlex.quote(",".join(own.replace("'", '"') for own in only))
    return f"%nbdist rollback {name}{f' --only {names}' if only else ''}"


def _is_meant(entry: Entry, name: str) -> bool:
    return any(is_within(own, name) for own in (entry.name, *entry.aliases))


def _place(entry: Entry) -> tuple[bool, bool]:
    """A trainer makes its optimizer when it hears of its progress."""
    return entry.kind != MODEL, entry.kind != PROGRESS


def _set_random_state(pickled: bytes) -> None:
    for pair in zip(generators.global_generators(), pickle.loads(pickled), strict=True):
        generators.set_generator_state(*pair)


def _is_made_later(entry: Entry, resumes: bool, scope: Scope) -> bool:
    """Whether it belongs to a trainer that is there, and will make it."""
    has_trainer = any(found.name == entry.trainer for found in scope.named.trainers)
    return has_trainer and (resumes or entry.kind != MODEL)


def _resume(resume: trainers.Resume, trainer: Any) -> None:
    name, progress, waiting, unpacker, _ = resume
    scope = Scope([{"trainer": trainer}], (), ())
    own = [e._replace(name="trainer" + e.name.removeprefix(name), aliases=()) for e in waiting]
    plan = Plan(scope, unpacker, Targets(scope, own, {}))
    with torch.no_grad():
        for entry in own:
            plan.add(entry)
        plan.load()
        plan.finish()
    for choice in dict.fromkeys(plan.choices):
        print(_AS_SAVED.format(choice=re.sub(" of `.*`", "", choice)), file=sys.stderr)
    trainers.adapt(trainer).go_back(progress, starting=True)
