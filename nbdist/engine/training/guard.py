"""Keeps garbage out of the weights when a NCCL collective is aborted.

The CPU queues optimizer steps before their gradients have arrived. An abort lets the GPU go on,
and those steps then write garbage. But until the abort it stands still, with the weights intact:

    a step       leaves a mark on the GPU, and notes the optimizer's counters    steps.py
    the abort    first copies the state to the host, on another stream           backup.py
                 and waits until the host's other ranks have too                 gate.py
    afterwards   the copy and the counters are put back, before users' code goes on
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from nbdist.devices.cgroups import free_host_bytes
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.training import backup, verdict
from nbdist.engine.training.counters import HostState
from nbdist.engine.training.gate import Gate
from nbdist.engine.training.gpu import Gpu
from nbdist.engine.training.steps import Steps, current_mode
from nbdist.wire.launch import RankSpec

_SHARE_OF_MEMORY = 0.8


class StepGuard:
    """It does nothing until it is given a GPU to `watch`."""

    def __init__(self, spec: RankSpec, gate: Gate, tell: Callable[[str], None]) -> None:
        self._spec = spec
        self._gate = gate
        self._tell = tell
        self._watched: tuple[Gpu, Steps] | None = None
        self._lock = threading.Lock()
        self._exposed = False  # The GPU may have work that an abort would let run.
        self._aborting: threading.Thread | None = None
        self._backup: backup.Backup | None = None
        self._undone: tuple[int, list[HostState]] | None = None
        self._warnings: list[str] = []

    def watch(self, gpu: Gpu) -> None:
        self._watched = gpu, Steps(gpu)

    def begin_call(self) -> None:
        if self._watched is None:
            return
        for note in self.take_notes():  # The repair failed before it could tell them.
            self._tell(note)
        with self._lock:
            if self._aborting is None:
                self._exposed = True
                self._gate.enter()

    def end_call(self, *, drained: bool) -> None:
        """`drained` is whether the call ended by waiting for the GPU."""
        with self._lock:
            if drained and self._aborting is None:
                self._stand_down()
        self.recover()

    def abort(self, abort_groups: Callable[[], None]) -> None:
        """From any thread, any number of times. A thread of its own copies, and then aborts."""
        with self._lock:
            if self._exposed and self._aborting is None and current_mode() is verdict.Mode.UNDO:
                self._aborting = threading.Thread(
                    target=self._copy_and_abort, args=(abort_groups,), daemon=True
                )
                self._aborting.start()
            if self._aborting is not None and self._aborting.is_alive():
                return
        abort_groups()

    def _copy_and_abort(self, abort_groups: Callable[[], None]) -> None:
        assert self._watched is not None
        gpu, steps = self._watched
        self._gate.start_copying()
        try:
            if steps.followed:
                room = int(_SHARE_OF_MEMORY * free_host_bytes() / len(self._spec.devices))
                self._backup = backup.take(gpu, steps, room, self._tell)
        except Exception as error:  # The abort must follow, whatever users' objects raise.
            self._warn(error)
        self._gate.wait_for_all()
        abort_groups()

    def restore(self) -> None:
        """On the main thread, as soon as the abort has freed it."""
        if self._watched is None or (saved := self._backup) is None:
            return
        try:
            saved.restore(self._watched[0])
        except Exception as error:
            self._warn(error)
        else:
            self._undone = saved.steps, saved.hosts
            if saved.extent is not verdict.Extent.EVERYTHING:
                why = "the host had room to copy only what is trained"
                what = "weights that no optimizer has, such as a moving average,"
                self._warnings.append(verdict.damaged(self._spec.rank, why, what))
        self._backup = None

    def recover(self) -> None:
        """On the main thread, between calls: see an abort through, if one has begun."""
        if (aborting := self._aborting) is not None:
            aborting.join()
            self.restore()
            with self._lock:
                self._stand_down()
                self._aborting = None
        elif self._watched is not None and self._watched[1].followed:
            # A failed call's steps hold its optimizers, which may be why memory ran out.
            with contextlib.suppress(RuntimeError):  # A ruined context.
                if not self._watched[1].look()[0].at_risk:
                    self._watched[1].forget()

    def _stand_down(self) -> None:
        if self._watched is not None:
            self._exposed = False
            self._gate.leave()
            self._watched[1].forget()

    def _warn(self, error: Exception) -> None:
        why = str(error) if isinstance(error, backup.Lost) else f"the copy failed ({error!r})"
        self._warnings.append(verdict.damaged(self._spec.rank, why))

    def take_notes(self) -> list[str]:
        """After the models' reset, since FSDP1's parameters lie elsewhere until then."""
        if self._undone is not None:
            (steps, hosts), self._undone = self._undone, None
            if any(host.parameters_moved() for host in hosts):
                self._warn(backup.Lost("the model was converted or moved after it"))
            elif not self._warnings:
                return [verdict.undone(steps)]
        notes, self._warnings = self._warnings, []
        return notes


class GuardedInterrupts(Interrupts):
    """Restores the weights first, since an `except` or `finally` block often saves them."""

    def __init__(self, guard: StepGuard) -> None:
        super().__init__()
        self._guard = guard

    def _prepare_to_stop(self) -> None:
        self._guard.restore()
