"""The requests that the notebook makes, and the events that come back.

A `Request[T]` is answered by a `Reply` that holds a T. Users' values appear only as parcels.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from nbdist.devices.device import Device
from nbdist.devices.readings import Reading
from nbdist.wire.launch import Address, RankSpec
from nbdist.wire.offers import Fetched, Introduction, NamesReport, Offer, Watch
from nbdist.wire.parcel import Label, Parcel
from nbdist.wire.traffic import GroupSpec, Operation, Snapshot, Traffic

T = TypeVar("T")
INJECTED = ("rank", "local_rank", "world_size", "device")


class Request(Generic[T]):
    pass


# Answers


@dataclass(frozen=True)
class Identity:
    pid: int
    uuid: str | None  # Of the GPU that CUDA really gave the rank.


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Changed:
    """What a look has done to a job's models."""

    state: bool = False  # Weights, a learning rate or a schedule.
    hooks: bool = False  # DDP has lost its own.


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Receipt:
    taken: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    refusal: str = ""
    dropped: frozenset[int] = frozenset()  # Numbers of objects that the rank does not have.
    restored: frozenset[int] = frozenset()  # Those that it had changed, and that were overwritten.


@dataclass(frozen=True)
class Pace:
    """How a call has been stepping. The times are seconds from now."""

    steps: int = 0
    due_in: float = 0.0
    overdue_in: float = 0.0


@dataclass(frozen=True)
class Layout:
    groups: tuple[GroupSpec, ...] = ()
    group_count: int = 1


@dataclass(frozen=True)
class Accumulation:
    """The gradients that an FSDP2 model has yet to reduce."""

    passes: int
    cut_short: bool  # The model was in a forward or backward pass.


@dataclass(frozen=True)
class Checksums:
    sums: dict[str, bytes]  # By name: a model, then what trains it.
    sharded: bool = False


@dataclass(frozen=True)
class Settled:
    notes: tuple[str, ...] = ()
    checksums: dict[str, Checksums] = field(default_factory=dict)  # Of each DDP model's weights.
    accumulations: dict[str, tuple[Accumulation, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Rescued:
    way_back: str  # For the user. Empty if there is no training state.
    traffic: Traffic


@dataclass(frozen=True)
class Holdings:
    torch_bytes: int | None
    cupy_bytes: int | None


# To a rank's main thread, one at a time


@dataclass(frozen=True)
class Surroundings:
    """What changed in the notebook's process since the rank last heard."""

    cwd: str | None = None
    sys_path: tuple[str, ...] | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)  # As `wire.switches` names them.


@dataclass(frozen=True)
class Deliver(Request[Receipt]):
    offers: tuple[Offer, ...] = ()
    parcels: tuple[Parcel, ...] = ()  # As `wire.sharing` writes it.
    imports: tuple[str, ...] = ()
    surroundings: Surroundings | None = None
    autoreload: bool = False
    stamp: int = 0  # The call's. An Interrupt with this stamp ends the delivery with a refusal.
    fetched: tuple[Fetched, ...] = ()


@dataclass(frozen=True)
class Cell:
    source: str  # Plain Python, padded so that its lines have the editor's numbers.
    filename: str
    sure_writes: frozenset[str] = frozenset()
    futures: int = 0  # The compiler's flags for the notebook's `from __future__` imports.
    profile: bool = False
    trace: str = ""  # The key that its trace is taken by.


@dataclass(frozen=True)
class Run(Request[Done]):
    """Run a cell, or else the function that the parcels hold."""

    stamp: int
    cell: Cell | None = None
    parcels: tuple[Parcel, ...] = ()  # (function, args, kwargs), then the rank's own arguments.
    passes_local_rank: bool = False
    returns: bool = True  # Send the value back.
    lends: bool = False  # Leave its large buffers where they are, until they are released.
    displays: bool = False  # Show the value.
    solo: bool = False  # In a world of one.
    autoreload: bool = False
    keeps_failure: bool = False  # For the debugger, which needs the last failure's frames.
    watch: Watch = field(default_factory=Watch)
    is_look: bool = False  # It runs while a job is held.


@dataclass(frozen=True)
class GoOn(Request[None]):
    number: int  # Of the `Held` that it ends.


@dataclass(frozen=True)
class Ping(Request[Identity]):
    pass


@dataclass(frozen=True)
class Leave(Request[Layout]):
    """Give up the process groups, and say which there were."""

    after_a_death: bool = False  # Look at the training state meanwhile, for a `Rescue`.


@dataclass(frozen=True)
class OpenStore(Request[Address]):
    pass


@dataclass(frozen=True)
class Join(Request[None]):
    store: Address
    layout: Layout


@dataclass(frozen=True)
class Rescue(Request[Rescued]):
    """All ranks together take a snapshot of the survivors' training state."""

    replaced: frozenset[int]


@dataclass(frozen=True)
class Settle(Request[Settled]):
    """Ends a repair."""

    resets: bool  # Clear the models' steps first.


@dataclass(frozen=True)
class DropGradients(Request[None]):
    models: frozenset[str]  # As `Settled.accumulations` names them.


@dataclass(frozen=True)
class ListTouched(Request[frozenset[str]]):
    pass


@dataclass(frozen=True)
class MarkLost(Request[None]):
    names: frozenset[str]
    stamp: int


@dataclass(frozen=True)
class Forget(Request[None]):
    """Drop what a map or an executor kept on the rank. None is all of it."""

    key: str | None


@dataclass(frozen=True)
class Publish(Request[None]):
    """A Jupyter message: a display or comm message from a rank, or a comm message to it."""

    kind: str
    content: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: tuple[bytes, ...] = ()


# To a rank's side thread, at any time


@dataclass(frozen=True)
class Probe(Request[Snapshot]):
    pass


@dataclass(frozen=True)
class Pulse(Request[None]):
    """Asks only for a sign of life. Unlike a probe, it is safe while groups are rebuilt."""


@dataclass(frozen=True)
class Weigh(Request[Holdings]):
    """Reads the allocators' counters."""


@dataclass(frozen=True)
class Introduce(Request[Introduction]):
    """Another notebook takes over."""


@dataclass(frozen=True)
class ListNames(Request[list[str]]):
    pass


@dataclass(frozen=True)
class FreeCache(Request[None]):
    pass


@dataclass(frozen=True)
class Interrupt(Request[None]):
    stamp: int


@dataclass(frozen=True)
class Hold(Request[Pace]):
    """Hold the call at each boundary from its `least`th step on, or with None, no more."""

    stamp: int
    least: int | None


@dataclass(frozen=True)
class Abort(Request[None]):
    """Break the process groups, which frees a main thread that waits in one."""


@dataclass(frozen=True)
class Answer(Request[None]):
    text: str | None  # None is the end of input.


@dataclass(frozen=True)
class Fetch(Request[bytes]):
    segment: str
    offset: int
    size: int


# To a keeper or a side thread


@dataclass(frozen=True)
class Piece(Request[Label | None]):
    """Part of a segment. A keeper answers where it put it, or None if it has no room."""

    segment: str
    total: int
    offset: int
    data: bytes


@dataclass(frozen=True)
class Release(Request[None]):
    segments: tuple[str, ...]


# To a keeper


@dataclass(frozen=True)
class Spawn(Request[int]):
    spec: RankSpec


@dataclass(frozen=True)
class Kill(Request[None]):
    rank: int


@dataclass(frozen=True)
class EndRanks(Request[None]):
    """And all that they have started."""


@dataclass(frozen=True)
class FindChange(Request[str]):
    """The answer is a file that a fresh keeper would load otherwise, or is empty."""

    sys_path: tuple[str, ...] | None


@dataclass(frozen=True)
class Sample(Request[dict[int, Reading]]):
    pass


@dataclass(frozen=True)
class Knock(Request[set[Address]]):
    """The answer has those of these beacons that the host can reach."""

    beacons: frozenset[Address]


# Events. Everything that a rank says passes its keeper, so it arrives in the order it was said.


@dataclass(frozen=True)
class Reply:
    ask: int
    value: Any = None
    error: str = ""  # A fault in nbdist's own handling, as a traceback.


@dataclass(frozen=True)
class Hello:
    """A keeper's greeting, which it repeats as its sign of life."""

    hostname: str
    python: str
    torch: str
    devices: tuple[Device, ...] = ()
    error: str = ""
    shares_memory: bool = False
    beacon: Address | None = None
    infiniband: tuple[str, ...] = ()  # Interfaces that it has and does not use.


@dataclass(frozen=True)
class Printed:
    stream: str
    text: str


@dataclass(frozen=True)
class Prompt:
    text: str
    password: bool = False
    debugger: bool = False
    interrupted: int = 0  # The stamp of the last call that the rank had been told to stop.


@dataclass(frozen=True)
class Held:
    """The call stands at a step boundary, and the main thread takes requests meanwhile."""

    stamp: int
    number: int
    steps: int
    traffic: Traffic


@dataclass(frozen=True)
class Logged:
    step: float | None
    values: dict[str, float]
    item: int | None = None  # Of a map.
    count: int = 0  # How often the item had logged before.


@dataclass(frozen=True)
class Logs:
    data: bytes  # The fields of each Logged as a tuple, pickled one after the other.

    def entries(self) -> Iterator[Logged]:
        stream = io.BytesIO(self.data)
        while stream.tell() < len(self.data):
            yield Logged(*pickle.load(stream))


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Died:
    exit_code: int | None  # Negative for a signal. None if the whole host is lost.
    last_output: str = ""  # Or why the host is lost.
    stack: str = ""  # As faulthandler wrote it.
    item: int | None = None  # Of the map that it was running.


Shown = Printed | Publish | Logged | Note  # As a console takes it.
Output = Printed | Publish | Logs | Note
Event = Reply | Hello | Prompt | Held | Died | Output
