"""The notebook's sockets on the controller's queues: requests out, events in."""

from __future__ import annotations

import asyncio
import itertools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import zmq

from nbdist.errors import NbdistError
from nbdist.wire import messages as m
from nbdist.wire import sockets
from nbdist.wire.launch import OWNER

T = TypeVar("T")


class Gone(NbdistError):
    """The process that was asked will never answer."""


class Link:
    """Lives on the IO loop. `on_event` gets the keeper's address, any rank, and the event."""

    def __init__(
        self, info: dict[str, Any], on_event: Callable[[bytes, int | None, m.Event], None]
    ) -> None:
        self.heard: set[bytes] = set()  # Keepers. A pulse may be queued behind large replies.
        self.on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._context: zmq.Context[Any] = zmq.Context()
        self._direct = sockets.connect(self._context, info, "mux", OWNER)
        self._control = sockets.connect(self._context, info, "control", OWNER)
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[bytes, asyncio.Future[Any]]] = {}
        self._fd = self._control.fileno()
        self._loop.add_reader(self._fd, self._receive)
        self._receive()

    def ask(self, address: bytes, request: m.Request[T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        number = next(self._numbers)
        self._asked[number] = address, future
        future.add_done_callback(lambda _: self._forget(number))
        self.tell(address, request, number)
        return future

    def _forget(self, number: int) -> None:
        _, future = self._asked.pop(number)
        if not future.cancelled():
            future.exception()  # Nobody need be listening any more.

    def tell(self, address: bytes, request: m.Request[Any], number: int = 0) -> None:
        if self._control.closed:
            return self.give_up("the pool is stopped")
        socket = self._control if isinstance(request, m.Urgent) else self._direct
        sockets.send(socket, address, pickle.dumps((number, request), protocol=5))
        if socket is self._control:  # Sending can swallow zmq's signal that a message has come.
            self._loop.call_soon(self._receive)
        return None

    def give_up(self, why: str, address: bytes | None = None) -> None:
        """Fail what was asked of one process, or of all."""
        for asked, future in list(self._asked.values()):
            if address in (None, asked) and not future.done():
                future.set_exception(Gone(why))

    def _receive(self) -> None:
        if self._control.closed or not sockets.has_message(self._control):
            return
        receive = self._control.recv  # Asking whether more frames follow is slower than a frame.
        keeper, data = receive(), receive()
        if sockets.has_message(self._control):  # One at a time, so that a flood starves nothing.
            self._loop.call_soon(self._receive)
        self.heard.add(keeper)
        event = pickle.loads(data)
        if not isinstance(event, m.Reply):
            (source,) = sockets.SOURCE.unpack(data[-sockets.SOURCE.size :])
            self.on_event(keeper, None if source == sockets.KEEPER else source, event)
        elif (asked := self._asked.get(event.ask)) and not asked[1].done():
            if event.error:
                asked[1].set_exception(NbdistError(event.error))
            else:
                asked[1].set_result(event.value)

    def close(self) -> None:
        if not self._control.closed:
            self._loop.remove_reader(self._fd)
            self._context.destroy(linger=0)
        self.give_up("the pool is stopped")
