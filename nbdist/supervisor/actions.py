"""What the machine has the shell do. These are its only outputs, and all of them pickle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from nbdist.supervisor.deadlock import Wait
from nbdist.supervisor.events import Order
from nbdist.wire import messages as m
from nbdist.wire.frozen import frozen


@frozen
class Outcome:
    """All that happened to a call. `report` turns it into the one error that its caller sees."""

    order: Order
    ranks: tuple[int, ...] = ()  # Where it started. None, if it never did.
    results: Mapping[int, m.Done] = field(default_factory=dict)
    deaths: Mapping[int, m.Died] = field(default_factory=dict)
    vacant: frozenset[int] = frozenset()  # It could not start, as these ranks have no process.
    freed: Mapping[int, Wait] = field(default_factory=dict)  # Ranks that waited in vain.
    error: BaseException | None = None  # Of the call itself, not of a rank's code.
    shown: frozenset[int] = frozenset()  # Ranks whose failure is on the screen already.
    interrupted: bool = False
    timed_out: bool = False
    killed: frozenset[int] = frozenset()
    busy: frozenset[int] = frozenset()  # Ranks that have not stopped yet.
    way_back: str = ""  # After a death, to the training state.


# A call's life


@frozen
class Begin:
    call: int
    ranks: tuple[int, ...]
    is_look: bool = False


@frozen
class Resume:
    """A job that was set aside has its ranks again."""

    call: int
    ranks: tuple[int, ...]


@frozen
class Deliver:
    """Leads to `Handed` and `Delivered`, or to `Finished` with an error."""

    call: int
    rank: int


@frozen
class Run:
    """Leads to `Handed` and `Ran`, and to `Finished` if the value follows."""

    call: int
    rank: int


@frozen
class CancelTransfer:
    call: int
    rank: int


@frozen
class Release:
    """Let the caller go on. It comes once for each call, and may come well before `End`."""

    outcome: Outcome


@frozen
class End:
    call: int


# To the user


@frozen
class Say:
    call: int
    text: str
    urgent: bool = False  # It follows all that the ranks have printed, and may be a repeat.


@frozen
class ShowStatus:
    call: int
    text: str


@frozen
class ShowPrompt:
    call: int
    rank: int
    prompt: m.Prompt


# To the cluster


@frozen
class Ask:
    ask: int
    rank: int
    request: m.Request[Any]


@frozen
class Tell:
    rank: int
    request: m.Request[Any]


@frozen
class Kill:
    rank: int


@frozen
class ForgetNames:
    """The rank's variables are gone."""

    rank: int


@frozen
class Spawn:
    """Start a dead rank's successor. If the answer is an error, no process is left."""

    ask: int
    rank: int
    touched: frozenset[str]  # The survivors changed these, so the notebook's copies are stale.


@frozen
class CheckLinks:
    pass


@frozen
class Wake:
    """Send a `Tick` at this time, in place of any that was asked for before."""

    at: float


Action = (
    Begin
    | Resume
    | Deliver
    | Run
    | CancelTransfer
    | Release
    | End
    | Say
    | ShowStatus
    | ShowPrompt
    | Ask
    | Tell
    | Kill
    | ForgetNames
    | Spawn
    | CheckLinks
    | Wake
)
