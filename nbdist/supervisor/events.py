"""What can happen to a pool. These are the machine's only inputs, and all of them pickle."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from nbdist.wire import messages as m


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Tick:
    now: float


@dataclass(frozen=True)
class Submitted:
    order: Order


@dataclass(frozen=True)
class Stopped:
    calls: tuple[int, ...] | None  # None is all that run or are queued.
    cause: Cause


@dataclass(frozen=True)
class Paused:
    call: int | None  # None is the one that runs.
    paused: bool


@dataclass(frozen=True)
class Handed:
    """The call's data has arrived, and the rank's main thread has the request."""

    call: int
    rank: int


@dataclass(frozen=True)
class Delivered:
    call: int
    rank: int
    receipt: m.Receipt


@dataclass(frozen=True)
class Ran:
    call: int
    rank: int
    done: m.Done


@dataclass(frozen=True)
class Finished:
    """The rank's value has been collected, or else its part of the call failed outside its code."""

    call: int
    rank: int
    error: Exception | None = None


@dataclass(frozen=True)
class Answered:
    """To an `Ask` or a `Spawn`. A rank that dies first never answers."""

    ask: int
    rank: int
    value: Any = None
    error: str = ""


@dataclass(frozen=True)
class Prompted:
    rank: int
    prompt: m.Prompt


@dataclass(frozen=True)
class Held:
    rank: int
    held: m.Held


@dataclass(frozen=True)
class Died:
    rank: int
    death: m.Died


@dataclass(frozen=True)
class LinksChecked:
    cut: str  # Which host cannot reach which, if any.


@dataclass(frozen=True)
class Faulted:
    """The supervisor's own code raised, and the shell has ended every call."""

    error: str


@dataclass(frozen=True)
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
