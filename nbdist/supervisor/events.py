"""What can happen to a pool. These are the machine's only inputs, and all of them pickle."""

from __future__ import annotations

import enum
from typing import Any

from nbdist.wire import messages as m
from nbdist.wire.frozen import frozen


@frozen
class Order:
    """What the machine knows of a call. Its code and values stay with the shell."""

    id: int
    ranks: tuple[int, ...]
    stamp: int = 0  # The ranks know the call by this.
    deaths: int = 0  # It was planned for the ranks as they were after this many deaths.
    needs_names: frozenset[int] = frozenset()  # The ranks that get a delivery first.
    any_rank: bool = False  # It runs on one of `ranks`, whichever is free, beside others like it.
    timeout: float | None = None
    noun: str = "call"
    now: bool = False  # It is a look: it runs at the next step boundary of a job that is ahead.
    solo: bool = False  # Its ranks work apart, so none depends on another.


class Cause(enum.Enum):
    """Why calls are stopped. Only a person's stop can replace a rank."""

    BUTTON = "the stop button"  # On a call that has started, it also drops the queue.
    COMMAND = "an interrupt"
    TIME_LIMIT = "a time limit"
    UNWANTED = "a cancellation"


@frozen
class Tick:
    now: float


@frozen
class Submitted:
    order: Order


@frozen
class Stopped:
    calls: tuple[int, ...] | None  # None is all that run or are queued.
    cause: Cause


@frozen
class Paused:
    call: int | None  # None is the one that runs.
    paused: bool


@frozen
class Handed:
    """The call's data has arrived, and the rank's main thread has the request."""

    call: int
    rank: int


@frozen
class Delivered:
    call: int
    rank: int
    receipt: m.Receipt


@frozen
class Ran:
    call: int
    rank: int
    done: m.Done


@frozen
class Finished:
    """The rank's value has been collected, or else its part of the call failed outside its code."""

    call: int
    rank: int
    error: Exception | None = None


@frozen
class Answered:
    """To an `Ask` or a `Spawn`. A rank that dies first never answers."""

    ask: int
    rank: int
    value: Any = None
    error: str = ""


@frozen
class Prompted:
    rank: int
    prompt: m.Prompt


@frozen
class Held:
    rank: int
    held: m.Held


@frozen
class Died:
    rank: int
    death: m.Died


@frozen
class LinksChecked:
    cut: str  # Which host cannot reach which, if any.


@frozen
class Faulted:
    """The supervisor's own code raised, and the shell has ended every call."""

    error: str


@frozen
class Broke:
    """The pool was stopped, or its controller is gone."""

    why: str


Event = (
    Tick
    | Submitted
    | Stopped
    | Paused
    | Handed
    | Delivered
    | Ran
    | Finished
    | Answered
    | Prompted
    | Held
    | Died
    | LinksChecked
    | Faulted
    | Broke
)
