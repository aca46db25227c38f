"""What a rank reports of its process groups, from which deadlocks are worked out."""

from __future__ import annotations

from dataclasses import field, replace
from datetime import timedelta

from nbdist.wire.frozen import frozen

NEW_GROUP = "new_group"  # Making a group is counted as a collective of this imaginary group.
ANYONE = -1


@frozen
class GroupSpec:
    """Enough to make a sub-group again under its old name."""

    name: str
    ranks: tuple[int, ...]
    backend: str
    timeout: timedelta | None = field(default=None, compare=False)
    tag: str | None = field(default=None, compare=False)
    description: str | None = field(default=None, compare=False)


@frozen
class Traffic:
    """Counts since the groups were last built. Groups go by name, peers by global rank."""

    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    collectives: dict[str, int] = field(default_factory=dict)
    sent: dict[tuple[str, int, int], int] = field(default_factory=dict)  # By group, peer and tag.
    received: dict[tuple[str, int, int], int] = field(default_factory=dict)
    making: tuple[str, tuple[int, ...]] | None = None  # The newest sub-group that it asked for.
    background: frozenset[str] = field(default=frozenset(), compare=False)  # Other threads' groups.
    has_helpers: bool = field(default=False, compare=False)  # Other threads are at work.

    def in_foreground(self) -> Traffic:
        """Without the counts of the groups that other threads use."""
        others = self.background
        return replace(
            self,
            collectives={group: n for group, n in self.collectives.items() if group not in others},
            sent={key: n for key, n in self.sent.items() if key[0] not in others},
            received={key: n for key, n in self.received.items() if key[0] not in others},
        )


@frozen
class Operation:
    """A recent collective, as the flight recorder saw it."""

    group: str
    number: int
    name: str
    elements: int | None  # Only where all ranks must agree on it.
    finished: bool
    root: int | None = None  # Its `src` or `dst` in the group, known only while the rank is in it.


@frozen
class Frame:
    filename: str
    line: int
    function: str
    text: str


@frozen
class Snapshot:
    """Where a rank is, as its side thread sees it."""

    traffic: Traffic = field(default_factory=Traffic)
    operations: tuple[Operation, ...] = ()
    stack: tuple[Frame, ...] = ()  # Outermost first, without our frames.
    position: tuple[int, int] = (0, 0)  # Equal in two snapshots if the code has not moved on.
    blocked_in: str | None = None  # Set when the stack is one that may be waiting for a peer.
    cpu_seconds: float = 0.0
    interrupt_pending: bool = False
