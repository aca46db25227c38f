"""`%nbdist trace`: records a running job, from one step boundary to another."""

from __future__ import annotations

import contextlib
import time

from nbdist.engine import tasks
from nbdist.errors import SpecError
from nbdist.notebook.traces.report import A_TIME, Tracing
from nbdist.pool.device_pool import DevicePool
from nbdist.values.durations import UNITS, to_seconds
from nbdist.wire.traces import OF_JOB

_SECONDS = 2.0
_POLL_SECONDS = 0.05


def trace_job(pool: DevicePool, *words: str) -> None:
    seconds, file = read(words)
    tracing, control = Tracing(file, OF_JOB), pool._control
    if control.is_paused:
        raise SpecError("the job is paused, so there is nothing to trace; %nbdist resume goes on")
    if not control.has_job():  # The call below would wait for the items of an open map.
        raise SpecError(
            "no job is running. %%prun --trace traces a cell from its start, and with --solo it "
            "can trace one of a map's trials"
        )
    joined = pool.options(now=True)._call(tasks.trace_job, seconds, keeps_failure=True)
    ranks = [rank for rank, has_job in joined.by_rank.items() if has_job]
    if not ranks:
        raise SpecError(
            "the job ended before its next training step; "
            "%%prun --trace traces a cell from its start"
        )
    with contextlib.suppress(KeyboardInterrupt):  # The stop button ends the window early.
        while control.records_job(ranks):
            time.sleep(_POLL_SECONDS)
    ranks = [rank for rank in ranks if control.status().ranks[rank].alive]
    if ranks:  # This holds the job again or, if it has failed, comes after the repair.
        pool.options(ranks=ranks, now=True)._call(tasks.nothing, keeps_failure=True)
    tracing.show(control, ranks)


def read(words: tuple[str, ...]) -> tuple[float, str]:
    """The seconds and the file, in either order."""
    times = [word for word in words if A_TIME.fullmatch(word)]
    files = [word for word in words if word not in times]
    if len(times) > 1 or len(files) > 1 or any(f[0] == "-" or f.lower() in UNITS for f in files):
        raise SpecError("trace takes a time and a file, as in: %nbdist trace 5s ranks.json.gz")
    return to_seconds(times[0]) if times else _SECONDS, "".join(files)
