"""Saves the models of a pool that `start` has attached to, before a cell can build them afresh."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from nbdist.engine import tasks
from nbdist.wire.catalog import Report, list_names
from nbdist.wire.memory import Part

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool
    from nbdist.pool.job import Job

_PREFIX = "attach-"


class Safekeeping:
    """The snapshot queues behind a running job, so it holds what that job ends with."""

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._control = pool._control
        self._job: Job | None = None
        weights = (row for row in pool.memory() if Part.WEIGHTS.value in row["parts"])
        self._models = list_names(dict.fromkeys(row["name"] for row in weights))
        taken = (r.name.removeprefix(_PREFIX) for r in self._control.catalog().records)
        self._name = f"{_PREFIX}{1 + max(map(int, filter(str.isdecimal, taken)), default=0)}"

    def begin(self) -> None:
        is_busy = any(not job.done() for job in self._pool.jobs)
        if not (self._models or is_busy):
            return
        self._job = self._submit()
        if self._models:
            print(f"It holds {self._models}. A %%prun cell runs as written, and may build afresh.")
        way = f"%nbdist rollback {self._name}"
        if is_busy:
            print(f"When the job ends, its training state is saved for {way}.")
        elif self._job.exception() is None and self._job.result():
            print(f"The training state is saved: {way} brings it back.")
        if self._name != f"{_PREFIX}1":
            print("Earlier ones still take host memory; %nbdist snapshots lists and drops them.")

    def renew(self) -> None:
        """Before a cell. The stop button, or a death, drops the queue with the snapshot in it."""
        job = self._job
        is_current = self._control is self._pool._control and not self._control.is_broken
        if job and is_current and job.done() and job.exception():
            self._job = None
            self._submit()

    def _submit(self) -> Job:
        def finish(answers: Any) -> bool:
            if self._models and not isinstance(answers[0], Report):
                print(f"nbdist: no snapshot was taken: {answers[0]}", file=sys.stderr)
            return isinstance(answers[0], Report)

        return self._pool._submit(tasks.on_snapshots, "take", self._name, None, finish=finish)
