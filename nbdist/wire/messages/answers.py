"""What a rank answers."""

from __future__ import annotations

from dataclasses import field

from nbdist.wire.frozen import frozen
from nbdist.wire.offers import NamesReport
from nbdist.wire.parcel import Parcel
from nbdist.wire.traffic import GroupSpec, Operation, Traffic


@frozen
class Identity:
    pid: int
    uuid: str | None  # Of the GPU that CUDA really gave the rank.


@frozen
class Failure:
    kind: str
    message: str
    traceback: str
    time: float
    exception: Parcel | None = None
    interrupted: bool = False
    from_peer: bool = False  # A connection error, which is what another rank's failure looks like.
    in_a_pass: bool = False  # It cut short a forward or backward pass.
    ruined: bool = False  # The CUDA context can no longer be used.
    between_steps: bool = False  # It was stopped at a step boundary.
    among_messages: bool = False  # A stop may have cut one short, which the counts do not show.
    handling: Failure | None = None  # Its own error, whose `except` or `finally` was cut short.


@frozen
class Changed:
    """What a look has done to a job's models."""

    state: bool = False  # Weights, a learning rate or a schedule.
    hooks: bool = False  # DDP has lost its own.


@frozen
class Done:
    traffic: Traffic
    value: Parcel | None = None
    value_type: str = ""
    failure: Failure | None = None
    names: NamesReport = field(default_factory=NamesReport)
    changed: Changed = Changed()
    profile: bytes = b""
    after_destroy: bool = False  # A script believes that it has ended the process group.
    operations: tuple[Operation, ...] = ()  # Its last collectives, on NCCL only.
    trained: frozenset[tuple[int, ...]] = frozenset()  # The shapes of its arguments' weights.
    threads: tuple[str, ...] = ()  # The user's functions that other threads are still running.

    @property
    def value_follows(self) -> bool:
        """It is too large to be in this message."""
        return self.value is not None and not self.value.is_inline


@frozen
class Receipt:
    taken: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    refusal: str = ""
    dropped: frozenset[int] = frozenset()  # Numbers of objects that the rank does not have.
    restored: frozenset[int] = frozenset()  # Those that it had changed, and that were overwritten.


@frozen
class Pace:
    """How a call has been stepping. The times are seconds from now."""

    steps: int = 0
    due_in: float = 0.0
    overdue_in: float = 0.0


@frozen
class Layout:
    groups: tuple[GroupSpec, ...] = ()
    group_count: int = 1


@frozen
class Accumulation:
    """The gradients that an FSDP2 model has yet to reduce."""

    passes: int
    cut_short: bool  # The model was in a forward or backward pass.


@frozen
class Checksums:
    sums: dict[str, bytes]  # By name: a model, then what trains it.
    sharded: bool = False


@frozen
class Settled:
    notes: tuple[str, ...] = ()
    checksums: dict[str, Checksums] = field(default_factory=dict)  # Of each DDP model's weights.
    accumulations: dict[str, tuple[Accumulation, ...]] = field(default_factory=dict)


@frozen
class Rescued:
    way_back: str  # For the user. Empty if there is no training state.
    traffic: Traffic


@frozen
class Holdings:
    torch_bytes: int | None
    cupy_bytes: int | None
