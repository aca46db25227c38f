"""What callers may ask of a supervisor, whether it runs in their process or in a named pool's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nbdist.supervisor.call import Call
from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.events import Cause
from nbdist.supervisor.state import Phase, State, Status

_AT_REST = (Status.IDLE, Status.FAILED)


@dataclass(frozen=True)
class Standing:
    """The part of the machine's state that is shown to people."""

    statuses: tuple[Status, ...]
    waits: tuple[Wait | None, ...]
    silent: frozenset[int]  # They were asked something, and have not answered for seconds.
    trouble: str  # Why the pool cannot run all calls.
    has_job: bool  # A call runs that could be paused.
    is_paused: bool  # A job is, or will be at its next step boundary.

    @classmethod
    def of(cls, state: State) -> Standing:
        held = state.aside.held if state.aside else ()
        return cls(
            tuple(
                Status.PAUSED if number in held and rank.status in _AT_REST else rank.status
                for number, rank in enumerate(state.ranks)
            ),
            tuple(rank.wait if rank.status is Status.WAITING else None for rank in state.ranks),
            frozenset(state.silent()),
            state.why,
            any(call.is_job and call.phase is Phase.RUNNING for call in state.calls),
            any(call.paused and not call.stops for call in state.calls),
        )


class Supervising(Protocol):
    """It belongs to the IO loop, but any thread may read `standing`."""

    @property
    def standing(self) -> Standing: ...

    def submit(self, call: Call) -> None: ...

    def stop(self, calls: Sequence[Call] | None, cause: Cause) -> None:
        """Stop these calls, or else everything that runs or is queued."""

    async def stop_and_wait(self, calls: Sequence[Call] | None, cause: Cause) -> None:
        """Until the calls have ended, or are known to be stuck."""

    async def pause(self, call: Call | None, paused: bool) -> None:
        """Hold this job at its next step boundary, or else the one that runs."""

    async def metrics(self) -> list[dict[str, Any]]: ...
