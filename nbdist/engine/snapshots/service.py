"""A rank's entry points for snapshots: from users' code, from the magics, and from a repair."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from nbdist.engine import tasks
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.names.namespace import RankNames
from nbdist.engine.snapshots import rescue, saving
from nbdist.engine.snapshots.bindings import Stack
from nbdist.engine.snapshots.entries import Capture
from nbdist.engine.snapshots.loading import Rollback
from nbdist.engine.snapshots.memory import Memory
from nbdist.engine.snapshots.packing import is_storable, local
from nbdist.engine.snapshots.parts import Writer
from nbdist.engine.snapshots.plain import Asked
from nbdist.engine.snapshots.scope import Scope, parse_names
from nbdist.engine.snapshots.targets import Known, forget_steady
from nbdist.engine.snapshots.team import Team
from nbdist.engine.snapshots.trials import Standing, Trials, watch_loads
from nbdist.engine.steering import frames
from nbdist.engine.steering.boundaries import callers
from nbdist.engine.steering.hold import Hold
from nbdist.engine.training import counters, state
from nbdist.engine.uplink import Uplink
from nbdist.errors import SpecError, is_library, is_plumbing
from nbdist.spmd.where import synchronize_device
from nbdist.wire import messages as m
from nbdist.wire.catalog import AUTOMATIC, UNNAMED, Report, read_name
from nbdist.wire.launch import RankSpec

Only = str | Iterable[str] | None
_IN_A_STEP = (
    "gradients that no step has used yet are left out. If they are accumulating, take the "
    "snapshot after the optimizer's step"
)


class Service:
    def __init__(
        self, spec: RankSpec, shell: Any, uplink: Uplink, interrupts: Interrupts, hold: Hold
    ) -> None:
        self._spec = spec
        self._shell = shell
        self._uplink = uplink
        self._interrupts = interrupts
        self._hold = hold
        self._memory = Memory(uplink.ask_keeper)
        self._writer = Writer()
        self._known: defaultdict[int, Known] = defaultdict(dict)  # By slot.
        self._survey: rescue.Survey | None = None
        self._asked = Asked([])
        self._trials = Trials()
        hold.boundaries.listeners.append(self._trials.note_seed)
        counters.count_steps()
        watch_loads()

    def held(self) -> dict[str, list[Any]]:
        """For the memory report, as if it were a variable."""
        return {"%nbdist snapshot": self._memory.mapped()}

    def take(self, name: str | None, only: Only, in_code: bool = False) -> Report:
        name, names = UNNAMED if name is None else read_name(name), parse_names(only)
        if name.startswith(AUTOMATIC):
            raise SpecError(f"names that start with {AUTOMATIC} are for snapshots after a death")
        with self._scope(callers(sys._getframe())) as scope:
            team = self._team(f"nbdist.snapshot({name!r})")
            lost = RankNames.current.lost() - scope.variables.keys()
            capture = Capture(scope)
            report = saving.take(team, self._writer, capture, name, names, lost, self._known)
            self._asked = self._asked.after(report.record, capture.entries)
            if self._hold.boundaries.is_in_a_step and _has_gradients(scope):
                report = replace(report, notes=(*report.notes, _IN_A_STEP))
        return self._told(report) if in_code else report

    def roll_back(self, name: str | None, only: Only, in_code: bool = False) -> Report:
        name, names = None if name is None else read_name(name), parse_names(only)
        with self._scope(callers(sys._getframe())) as scope:
            team = self._team(f"nbdist.rollback({name!r})")
            rollback = Rollback(team, scope, name, in_code, self._known)
            before = Standing.of(scope) if in_code else None
            report = rollback.run(names, self._interrupts.deferred)
            self._asked = self._asked.after(report.record, rollback.entries)
            if before and not report.record.is_automatic:
                notes = self._trials.notes(report.record.time, before, Standing.of(scope))
                report = replace(report, notes=(*report.notes, *notes))
        self._hold.rolled_back()
        RankNames.current.rolled_back()
        return self._told(report) if in_code else report

    def _told(self, report: Report) -> Report:
        for note in report.notes:
            self._uplink.send(m.Note(note))
        return report

    def drop(self, names: list[str] | None) -> list[str]:
        """None drops all. Returns the names."""
        team = self._team("%nbdist snapshots --drop")
        records = team.catalog.records if names is None else map(team.catalog.require, names)
        dropped = [record.name for record in records]
        team.publish(team.catalog.without(dropped))
        if not any(record.plain for record in team.catalog.records):
            self._asked = Asked([])
        if any(name.startswith(AUTOMATIC) for name in dropped):
            RankNames.current.forget_saved()
        return dropped

    def survey(self) -> None:
        """While there are no process groups, so that no `state_dict` can wait for a dead rank."""
        failed = tasks.last_failure.__traceback__ if tasks.last_failure else None
        stack = [frame for frame, _ in traceback.walk_tb(failed)][::-1]
        own, held = _users(stack), _users(reversed(self._hold.frames))
        homes = {f: dict(f.f_locals) for f in own if f.f_code.co_flags & inspect.CO_OPTIMIZED}
        functions = [self._hold.variables(), *homes.values()]
        running = Stack(self._shell.user_ns, [*held, *own], self._hold.functions() | homes, held)
        with _plain_modes():
            plain = self._asked.values(self._new_scope(functions, running))
            scope = self._new_scope(rescue.owners(self._new_scope([]), functions))
            self._survey = rescue.Survey(scope, RankNames.current.is_touched, self._asked, plain)

    def forget_survey(self) -> None:
        self._survey = None

    def rescue(self, replaced: frozenset[int]) -> str:
        if self._survey is None:
            self.survey()
        survey, self._survey = self._survey, None
        assert survey is not None
        team, scope = self._team("the snapshot after a death"), self._new_scope([])
        for known in self._known.values():
            forget_steady(known, scope)
        if spare := team.catalog.spare:  # It may be about to hold other models.
            self._known.pop(spare.number, None)
        with _plain_modes():
            said = rescue.run(team, survey, replaced)
        if survey.is_saved:
            RankNames.current.mark_saved()
        return said

    def _team(self, call: str) -> Team:
        synchronize_device()  # Another stream may still be updating the state.
        return Team(self._spec, self._memory, call)

    @contextlib.contextmanager
    def _scope(self, stack: Iterable[FrameType]) -> Iterator[Scope]:
        own, held = _users(stack), _users(reversed(self._hold.frames))
        with (
            self._hold.jobs_globals(),
            frames.opened(own) as homes,
            self._hold.jobs_random_state(),
            _plain_modes(),
        ):
            homes = self._hold.functions() | homes
            running = Stack(self._shell.user_ns, [*held, *own], homes, held)
            yield self._new_scope(list(homes.values()), running)

    def _new_scope(self, functions: list[dict[str, Any]], stack: Stack | None = None) -> Scope:
        homes = [self._shell.user_ns, *functions]
        return Scope(homes, self._shell.user_ns_hidden, self._hold.variables(), stack)


def _has_gradients(scope: Scope) -> bool:
    optimizers = (state.unwrap(found.value) for found in scope.named.of(state.Kind.OPTIMIZER))
    gradients = (p.grad for own in optimizers for p in state.parameters_of(own))
    return any(not is_storable(own) or local(own).any() for own in gradients if own is not None)


def _users(stack: Iterable[FrameType]) -> list[FrameType]:
    """Outermost first. `stack` starts with the innermost."""
    files = ((frame, frame.f_code.co_filename) for frame in stack)
    return [frame for frame, file in files if not (is_plumbing(file) or is_library(file))][::-1]


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
