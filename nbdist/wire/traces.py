"""What a rank makes of its own trace. Times are in seconds, on a clock that all ranks share."""

from __future__ import annotations

import enum
from dataclasses import field
from typing import TYPE_CHECKING

from nbdist.wire.frozen import frozen
from nbdist.wire.messages import Request, Urgent
from nbdist.wire.traffic import Frame

if TYPE_CHECKING:  # Importing NumPy would hold up a pool's start.
    from nbdist.values.spans import Spans

MESSAGE = "message"  # The name of both a send and a receive.
OF_JOB = "job"  # The key of the trace of a job that was running already.


class Activity(enum.Enum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"  # Only what no compute overlaps.
    WAITING = "waiting for peers"
    LOADING = "loading data"
    COMPILING = "compiling"
    IDLE = "idle"


class Ending(enum.Enum):
    """Why a window ends."""

    FULL = enum.auto()
    FINISHED = enum.auto()
    FAILED = enum.auto()


@frozen
class Exchange:
    """A collective or a message."""

    name: str
    group: str  # Empty where the trace does not say.
    start: float
    end: float


@frozen
class Stall:
    """Calls that made Python wait for the GPU, which then had nothing queued."""

    name: str
    count: int
    seconds: float  # The idle time that Python could have hidden by running ahead.
    stack: tuple[Frame, ...]


@frozen
class RankTrace:
    start: float
    end: float
    age: float  # Of the cell, at `start`.
    ending: Ending
    steps: tuple[float, ...]  # Their boundaries, from `start` to `end`. Empty if there are none.
    first_step: int  # From 1.
    on_gpu: bool
    # They fill the window. Only the ranks together can tell waiting from communication.
    activities: dict[Activity, Spans]
    exchanges: tuple[Exchange, ...] = ()
    stacks: dict[Activity, tuple[Frame, ...]] = field(default_factory=dict)  # The commonest.
    kernels: int = 0
    stall: Stall | None = None
    recompiles: tuple[str, ...] = ()  # The reason for each.
    events: bytes = b""  # Those of a Chrome trace, with commas between, gzipped.


@frozen
class ReadClock(Urgent[float]):
    pass


@frozen
class RecordsJob(Urgent[bool]):
    """Whether a running job's window is still to fill."""


@frozen
class StopTrace(Request[None]):
    """For the main thread, which alone can stop the profiler."""


@frozen
class TakeTrace(Urgent[RankTrace | str | None]):
    """For the side thread, once the recording has ended. Text says why it could not be made."""

    key: str
    zero: float  # What this rank's clock read when the shared one read 0.
    with_events: bool
