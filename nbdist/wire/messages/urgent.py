"""Requests that are answered at any time, also while users' code runs."""

from __future__ import annotations

from nbdist.devices.readings import Reading
from nbdist.wire.frozen import frozen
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


@frozen
class Probe(Urgent[Snapshot]):
    pass


@frozen
class Locate(Urgent[tuple[Frame, ...]]):
    """Asks only for the main thread's stack, and leaves the flight recorder alone."""


@frozen
class Pulse(Urgent[None]):
    """Asks only for a sign of life. Unlike a probe, it is safe while groups are rebuilt."""


@frozen
class Weigh(Urgent[Holdings]):
    """Reads the allocators' counters."""


@frozen
class Introduce(Urgent[Introduction]):
    """Another notebook takes over."""


@frozen
class ListNames(Urgent[list[str]]):
    pass


@frozen
class FreeCache(Urgent[None]):
    pass


@frozen
class Interrupt(Urgent[None]):
    stamp: int


@frozen
class Hold(Urgent[Pace]):
    """Hold the call at each boundary from its `least`th step on, or with None, no more."""

    stamp: int
    least: int | None


@frozen
class Abort(Urgent[None]):
    """Break the process groups, which frees a main thread that waits in one."""


@frozen
class Answer(Urgent[None]):
    text: str | None  # None is the end of input.


@frozen
class Fetch(Urgent[bytes]):
    segment: str
    offset: int
    size: int


# To a keeper or a side thread


@frozen
class Piece(Urgent[Label | None]):
    """Part of a segment. A keeper answers where it put it, or None if it has no room."""

    segment: str
    total: int
    offset: int
    data: bytes


@frozen
class Release(Urgent[None]):
    segments: tuple[str, ...]


# To a keeper


@frozen
class Spawn(Urgent[int]):
    spec: RankSpec


@frozen
class Kill(Urgent[None]):
    rank: int


@frozen
class EndRanks(Urgent[None]):
    """And all that they have started."""


@frozen
class FindChange(Urgent[str]):
    """The answer is a file that a fresh keeper would load otherwise, or is empty."""

    sys_path: tuple[str, ...] | None


@frozen
class Sample(Urgent[dict[int, Reading]]):
    pass


@frozen
class Knock(Urgent[set[Address]]):
    """The answer has those of these beacons that the host can reach."""

    beacons: frozenset[Address]
