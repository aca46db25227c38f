"""Requests that are answered at any time, also while users' code runs."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.devices.readings import Reading
from nbdist.wire.launch import Address, RankSpec
from nbdist.wire.messages.answers import (
    Holdings,
    Pace,
)
from nbdist.wire.messages.requests import Request, T
from nbdist.wire.offers import Introduction
from nbdist.wire.parcel import Label
from nbdist.wire.traffic import Frame, Snapshot


class Urgent(Request[T]):
    """It goes by the control socket, so it waits behind no call."""


# To a rank's side thread


@dataclass(frozen=True)
class Probe(Urgent[Snapshot]):
    pass


@dataclass(frozen=True)
class Locate(Urgent[tuple[Frame, ...]]):
    """Asks only for the main thread's stack, and leaves the flight recorder alone."""


@dataclass(frozen=True)
class Pulse(Urgent[None]):
    """Asks only for a sign of life. Unlike a probe, it is safe while groups are rebuilt."""


@dataclass(frozen=True)
class Weigh(Urgent[Holdings]):
    """Reads the allocators' counters."""


@dataclass(frozen=True)
class Introduce(Urgent[Introduction]):
    """Another notebook takes over."""


@dataclass(frozen=True)
class ListNames(Urgent[list[str]]):
    pass


@dataclass(frozen=True)
class FreeCache(Urgent[None]):
    pass


@dataclass(frozen=True)
class Interrupt(Urgent[None]):
    stamp: int


@dataclass(frozen=True)
class Hold(Urgent[Pace]):
    """Hold the call at each boundary from its `least`th step on, or with None, no more."""

    stamp: int
    least: int | None


@dataclass(frozen=True)
class Abort(Urgent[None]):
    """Break the process groups, which frees a main thread that waits in one."""


@dataclass(frozen=True)
class Answer(Urgent[None]):
    text: str | None  # None is the end of input.


@dataclass(frozen=True)
class Fetch(Urgent[bytes]):
    segment: str
    offset: int
    size: int


# To a keeper or a side thread


@dataclass(frozen=True)
class Piece(Urgent[Label | None]):
    """Part of a segment. A keeper answers where it put it, or None if it has no room."""

    segment: str
    total: int
    offset: int
    data: bytes


@dataclass(frozen=True)
class Release(Urgent[None]):
    segments: tuple[str, ...]


# To a keeper


@dataclass(frozen=True)
class Spawn(Urgent[int]):
    spec: RankSpec


@dataclass(frozen=True)
class Kill(Urgent[None]):
    rank: int


@dataclass(frozen=True)
class EndRanks(Urgent[None]):
    """And all that they have started."""


@dataclass(frozen=True)
class FindChange(Urgent[str]):
    """The answer is a file that a fresh keeper would load otherwise, or is empty."""

    sys_path: tuple[str, ...] | None


@dataclass(frozen=True)
class Sample(Urgent[dict[int, Reading]]):
    pass


@dataclass(frozen=True)
class Knock(Urgent[set[Address]]):
    """The answer has those of these beacons that the host can reach."""

    beacons: frozenset[Address]
