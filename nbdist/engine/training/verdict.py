"""What the step guard decides, as pure functions."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Mode(enum.Enum):
    """The values of NBDIST_GUARD_STEPS."""

    OFF = "0"
    WAIT = "wait"
    UNDO = "undo"


_MODES = {mode.value: mode for mode in Mode}


def mode(setting: str | None) -> Mode:
    return _MODES.get(setting or "", Mode.WAIT)


@dataclass(frozen=True)
class Position:
    """How far the GPU has come through the optimizer steps that the CPU has queued."""

    begun: int  # Steps that it has reached since the rank started.
    queued: int  # Steps that it has yet to reach.
    in_a_step: bool  # The last step has not ended.
    unseen: bool  # It is busy, perhaps with a compiled or captured step, which leaves no mark.

    @property
    def at_risk(self) -> bool:
        """Whether an update would run on what an aborted collective leaves."""
        return bool(self.queued or self.in_a_step or self.unseen)

    def stands_as(self, earlier: Position) -> bool:
        """Whether a copy that was taken in between is of one moment. The CPU may queue more."""
        return self.begun == earlier.begun and self.at_risk


class Extent(enum.Enum):
    NOTHING = enum.auto()
    TRAINED = enum.auto()
    EVERYTHING = enum.auto()


def extent(trained: int, everything: int, room: int) -> Extent:
    """How much to copy, from sizes in bytes. Running out of memory would cost the rank."""
    if everything <= room:
        return Extent.EVERYTHING
    return Extent.TRAINED if trained <= room else Extent.NOTHING


def quiet_seconds(steps: int, seconds: float) -> float:
    """How long the GPU must reach no step, given the call's pace, to count as standing still."""
    return min(max(0.1, 2 * seconds / steps if steps > 1 else 0), 3.0)


def undone(steps: int) -> str:
    what = {0: "an update that was", 1: "1 optimizer step that was"}.get(steps)
    return (
        f"{what or f'{steps} optimizer steps that were'} queued behind the cancelled collective "
        f"{'have' if steps > 1 else 'has'} been undone, so the weights and the optimizer's state "
        "are sound. Your own counters have run ahead, and other tensors computed there are garbage"
    )


def damaged(rank: int, why: str, what: str = "weights and optimizer state") -> str:
    return (
        f"the {what} on rank {rank} may be damaged: an update was queued behind the cancelled "
        f"collective, and {why}. Load them from a checkpoint. With NBDIST_GUARD_STEPS=wait, no "
        "step is queued before its gradients have arrived"
    )
