"""What ranks and keepers say. All that a rank says passes its keeper, and stays in order."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

from nbdist.devices.device import Device
from nbdist.wire.frozen import frozen
from nbdist.wire.launch import Address
from nbdist.wire.messages.requests import Publish
from nbdist.wire.traffic import Traffic


@frozen
class Reply:
    ask: int
    value: Any = None
    error: str = ""  # A fault in nbdist's own handling, as a traceback.


@frozen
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


@frozen
class Printed:
    stream: str
    text: str


@frozen
class Prompt:
    text: str
    password: bool = False
    debugger: bool = False
    interrupted: int = 0  # The stamp of the last call that the rank had been told to stop.


@frozen
class Held:
    """The call stands at a step boundary, and the main thread takes requests meanwhile."""

    stamp: int
    number: int
    steps: int
    traffic: Traffic


@frozen
class Logged:
    step: float | None
    values: dict[str, float]
    item: int | None = None  # Of a map.
    count: int = 0  # How often the item had logged before.


@frozen
class Logs:
    data: bytes  # The fields of each Logged as a tuple, pickled one after the other.

    def entries(self) -> Iterator[Logged]:
        stream = io.BytesIO(self.data)
        while stream.tell() < len(self.data):
            yield Logged(*pickle.load(stream))


@frozen
class Note:
    text: str


@frozen
class Died:
    exit_code: int | None  # Negative for a signal. None if the whole host is lost.
    last_output: str = ""  # Or why the host is lost.
    stack: str = ""  # As faulthandler wrote it.
    item: int | None = None  # Of the map that it was running.


Shown = Printed | Publish | Logged | Note  # As a console takes it.
Output = Printed | Publish | Logs | Note
Event = Reply | Hello | Prompt | Held | Died | Output
