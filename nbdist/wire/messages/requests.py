"""Requests to a rank's main thread, which takes them one at a time."""

from __future__ import annotations

from dataclasses import field
from typing import Any, Generic, NamedTuple, TypeVar

from nbdist.wire.frozen import frozen
from nbdist.wire.launch import Address
from nbdist.wire.messages.answers import (
    Done,
    Identity,
    Layout,
    Receipt,
    Rescued,
    Settled,
)
from nbdist.wire.offers import Fetched, Offer, Watch
from nbdist.wire.parcel import Parcel

T = TypeVar("T")
INJECTED = ("rank", "local_rank", "world_size", "device")


class Request(Generic[T]):
    pass


@frozen
class Surroundings:
    """What changed in the notebook's process since the rank last heard."""

    cwd: str | None = None
    sys_path: tuple[str, ...] | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)  # As `wire.switches` names them.


class Reloading(NamedTuple):
    everything: bool = False  # As under %autoreload.
    files: frozenset[tuple[str, int]] = frozenset()  # Modules, each with its file's time.
    patches: bool = False  # Where it can, IPython 9 replaces only what was edited.


_NO_RELOADING, _NO_WATCH = Reloading(), Watch()


@frozen
class Deliver(Request[Receipt]):
    offers: tuple[Offer, ...] = ()
    parcels: tuple[Parcel, ...] = ()  # As `wire.sharing` writes it.
    imports: tuple[str, ...] = ()
    surroundings: Surroundings | None = None
    reloading: Reloading = _NO_RELOADING
    stamp: int = 0  # The call's. An Interrupt with this stamp ends the delivery with a refusal.
    fetched: tuple[Fetched, ...] = ()
    remade: frozenset[str] = frozenset()  # The call assigns these names.
    cleared: tuple[str, ...] = ()  # The modules' functions whose caches the notebook has cleared.


@frozen
class Cell:
    source: str  # Plain Python, padded so that its lines have the editor's numbers.
    filename: str
    sure_writes: frozenset[str] = frozenset()
    futures: int = 0  # The compiler's flags for the notebook's `from __future__` imports.
    profile: bool = False
    trace: str = ""  # The key that its trace is taken by.


@frozen
class Run(Request[Done]):
    """Run a cell, or else the function that the parcels hold."""

    stamp: int
    cell: Cell | None = None
    parcels: tuple[Parcel, ...] = ()  # (function, args, kwargs), then the rank's own arguments.
    passes_local_rank: bool = False
    has_models: bool = False  # In the function or its arguments.
    returns: bool = True  # Send the value back.
    lends: bool = False  # Leave its large buffers where they are, until they are released.
    displays: bool = False  # Show the value.
    solo: bool = False  # In a world of one.
    reloading: Reloading = _NO_RELOADING
    keeps_failure: bool = False  # For the debugger, which needs the last failure's frames.
    watch: Watch = _NO_WATCH
    is_look: bool = False  # It runs while a job is held.


@frozen
class GoOn(Request[None]):
    number: int  # Of the `Held` that it ends.


@frozen
class Ping(Request[Identity]):
    pass


@frozen
class Leave(Request[Layout]):
    """Give up the process groups, and say which there were."""

    after_a_death: bool = False  # Look at the training state meanwhile, for a `Rescue`.


@frozen
class OpenStore(Request[Address]):
    pass


@frozen
class Join(Request[None]):
    store: Address
    layout: Layout


@frozen
class Rescue(Request[Rescued]):
    """All ranks together take a snapshot of the survivors' training state."""

    replaced: frozenset[int]


@frozen
class Settle(Request[Settled]):
    """Ends a repair."""

    resets: bool  # Clear the models' steps first.


@frozen
class DropGradients(Request[None]):
    models: frozenset[str]  # As `Settled.accumulations` names them.


@frozen
class ListTouched(Request[frozenset[str]]):
    pass


@frozen
class MarkLost(Request[None]):
    names: frozenset[str]
    stamp: int


@frozen
class Forget(Request[None]):
    """Drop what a map or an executor kept on the rank. None is all of it."""

    key: str | None


@frozen
class Publish(Request[None]):
    """A Jupyter message: a display or comm message from a rank, or a comm message to it."""

    kind: str
    content: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: tuple[bytes, ...] = ()
