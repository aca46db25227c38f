"""Keeps a job at a boundary, and serves other requests from there until it may go on.

the job's loop -> a boundary -> Hold: Held goes up -> looks, repairs ... -> GoOn or a stop
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType

from nbdist.engine.interrupts import Interrupts
from nbdist.engine.steering import frames
from nbdist.engine.steering.boundaries import Boundaries, callers
from nbdist.engine.steering.changes import Changes
from nbdist.engine.steering.frames import Scope
from nbdist.engine.steering.rates import Rates
from nbdist.engine.steering.scope import LookScope
from nbdist.engine.steering.side_effects import SideEffects
from nbdist.engine.training import state
from nbdist.errors import is_library, is_plumbing
from nbdist.spmd.where import synchronize_device
from nbdist.wire import messages as m
from nbdist.wire.traffic import Traffic

_WAKE_SECONDS = 0.02  # A stop does not come as a request.


class Hold:
    def __init__(
        self,
        namespace: Scope,
        interrupts: Interrupts,
        send: Callable[[m.Event], None],
        next_request: Callable[[float], Callable[[], None] | None],
        at_rest: Callable[[], AbstractContextManager[Traffic]],
    ) -> None:
        """`at_rest` sets the running call aside, and gives its traffic."""
        self.boundaries = Boundaries(self._hold)
        self.was_stopped = False  # The running call was interrupted at a boundary.
        self.changed = m.Changed()  # By the last look.
        self.frames: list[FrameType] = []  # Of the held job, outermost first.
        self._namespace = namespace
        self._interrupts = interrupts
        self._send = send
        self._next_request = next_request
        self._at_rest = at_rest
        self._scope = LookScope(namespace, self._tell)
        self._rates = Rates(self._tell)
        self._number = 0
        self._used: set[str] = set()  # The names in the held job's own code.
        self._streams = sys.stdout, sys.stderr  # As the job found them.
        self._holding = False
        self._locals: dict[FrameType, Scope] = {}
        self._side_effects: SideEffects | None = None

    def _tell(self, text: str) -> None:
        self._send(m.Note(text))

    @contextlib.contextmanager
    def running(self, request: m.Run) -> Iterator[None]:
        """Around each call, which is either a job or a look at one."""
        self.changed = m.Changed()
        if request.is_look:
            with self._looking(request):
                yield
            return
        self.was_stopped = False
        self._scope.new_job()
        self._streams = sys.stdout, sys.stderr
        self.boundaries.begin(request.stamp)
        try:
            yield
        finally:
            self.boundaries.end()
            self._rates.forget()

    def variables(self) -> Scope:
        """The local variables of the user's functions that are held."""
        return {name: value for scope in self.functions().values() for name, value in scope.items()}

    def go_on(self, number: int) -> None:
        self._holding &= number != self._number

    def jobs_random_state(self) -> AbstractContextManager[None]:
        """For a snapshot or a rollback, whose generators are not a look's to borrow."""
        effects = self._side_effects
        return effects.jobs_random_state() if effects else contextlib.nullcontext()

    def jobs_globals(self) -> AbstractContextManager[None]:
        return self._scope.set_aside()

    def rolled_back(self) -> None:
        self._rates.rolled_back()
        if self._side_effects is not None:
            self._side_effects.keep_buffers()

    def _hold(self, frame: FrameType, stamp: int, steps: int) -> None:
        synchronize_device()
        stack = [f for f in callers(frame) if not is_plumbing(f.f_code.co_filename)][::-1]
        own = (f.f_code for f in stack if f.f_globals is self._namespace)
        self._used = {name for code in own for name in code.co_names}
        self._interrupts.end()
        self._number, self._holding, self.frames = self._number + 1, True, stack
        try:
            with self._at_rest() as traffic:
                self._send(m.Held(stamp, self._number, steps, traffic))
                while self._holding and not self._interrupts.is_requested(stamp):
                    if serve := self._next_request(_WAKE_SECONDS):
                        # A repair finds old process groups in these dicts, as it cannot in frames.
                        with frames.opened(stack) as self._locals:
                            serve()
                        self._locals = {}
        finally:
            self._holding, self._locals, self.frames = False, {}, []
            self._undo_side_effects()
            self.was_stopped = self._interrupts.is_requested(stamp)
            self._interrupts.begin(stamp)

    def functions(self) -> dict[FrameType, Scope]:
        return {f: own for f, own in self._locals.items() if not is_library(f.f_code.co_filename)}

    @contextlib.contextmanager
    def _looking(self, request: m.Run) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._holding:
                stack.enter_context(self._watching_the_job())
                # The job may have sent its own prints to a file.
                stack.enter_context(contextlib.redirect_stdout(self._streams[0]))
                stack.enter_context(contextlib.redirect_stderr(self._streams[1]))
            stack.enter_context(
                self._scope.borrowed(request.cell, self.functions().values(), self._used)
            )
            yield

    @contextlib.contextmanager
    def _watching_the_job(self) -> Iterator[None]:
        # A library's frames may be all that holds the model. Their names come last.
        theirs = {f"_{n}": v for scope in self._locals.values() for n, v in scope.items()}
        variables = theirs | self._namespace | self.variables()
        named = state.named(variables)
        if self._side_effects is None:
            self._side_effects = SideEffects(named, list(variables.values()))
        del theirs, variables
        changes = Changes(named)
        with self._rates.watched(named):
            yield
        self.changed = m.Changed(changes.of_state(), changes.of_hooks())
        if changed := self._side_effects.take_changed_buffers():
            more = f" and {len(changed) - 1} more buffers" * (len(changed) > 1)
            self._tell(
                f"the job goes on with `{changed[0]}`{more} as this cell changed it. If a forward "
                "pass did that, call eval() on the model first"
            )

    def _undo_side_effects(self) -> None:
        side_effects, self._side_effects = self._side_effects, None
        try:
            if side_effects is not None:
                side_effects.undo()
        except Exception as error:  # The job must go on, whatever a look did to its objects.
            self._tell(f"not all that a cell disturbed could be put back for the job ({error!r})")
        self._rates.check_at_next_step()
