"""Calls by name between a daemon and a kernel or a command, in order, both ways.

It runs on loopback. Each side proves that it has read the pool's record before anything is
unpickled. It is no zmq socket, since each side must hear at once when the other is gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import inspect
import itertools
import pickle
import struct
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.errors import NbdistError
from nbdist.pool.named.registry import Entry

_HEADER = struct.Struct("!qQ")  # A question's number, 0, or minus the number answered; the size.
_GREETING_SECONDS = 5
_serving: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


class HungUp(NbdistError):
    pass


class Channel:
    """It belongs to one event loop. Handlers run in order, and may return an awaitable."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.handlers: Mapping[str, Callable[..., Any]] = {}
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[asyncio.Future[Any], object]] = {}
        self._answering: set[asyncio.Future[Any]] = set()
        self.closed = asyncio.create_task(self._serve())
        _serving.add(self.closed)
        self.closed.add_done_callback(_serving.discard)

    @classmethod
    async def connect(cls, entry: Entry) -> Channel:
        async def greet() -> Channel:
            reader, writer = await asyncio.open_connection("127.0.0.1", entry.record["port"])
            writer.write(entry.record["key"].encode())
            if not await _says(reader, entry.record["answer"]):
                writer.close()
                raise ConnectionError("another program has its port")
            return cls(reader, writer)

        if entry.mismatch:
            raise NbdistError(entry.mismatch)
        try:
            return await asyncio.wait_for(greet(), 2 * _GREETING_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            why = f" ({error})" if str(error) else ""
            raise HungUp(f"pool {entry.name!r} does not answer{why}") from None

    @classmethod
    async def accept(
        cls, entry: Entry, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Channel | None:
        if await _says(reader, entry.record["key"]):
            writer.write(entry.record["answer"].encode())
            return cls(reader, writer)
        writer.close()
        return None

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def backlog(self) -> int:
        """Bytes that the other side has yet to read."""
        return self._writer.transport.get_write_buffer_size()

    def tell(self, name: str, *args: Any) -> None:
        self._send(0, (name, args))

    def ask(self, name: str, *args: Any) -> asyncio.Future[Any]:
        """The arguments live until the answer, so that shared memory in them can be opened."""
        future = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        if self.is_open:
            self._send(number := next(self._numbers), (name, args))
            self._asked[number] = future, args
        else:
            future.set_exception(HungUp("the connection to the pool has ended"))
        return future

    def close(self) -> None:
        """What was sent still arrives. Nothing more is heard."""
        self._writer.close()
        self._reader.feed_eof()

    def _send(self, number: int, message: object) -> None:
        if self.is_open:
            data = pickle.dumps(message, protocol=5)
            self._writer.write(_HEADER.pack(number, len(data)) + data)

    async def _serve(self) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while self.is_open:
                number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                (self._handle if number >= 0 else self._settle)(
                    abs(number), await self._reader.readexactly(size)
                )
        self._writer.close()
        while self._asked:
            if not (future := self._asked.popitem()[1][0]).done():
                future.set_exception(HungUp("the connection to the pool has ended"))

    def _settle(self, number: int, data: bytes) -> None:
        future, (value, error) = self._asked.pop(number)[0], pickle.loads(data)
        if not future.done():
            future.set_exception(error) if error else future.set_result(value)

    def _handle(self, number: int, data: bytes) -> None:
        def answer(value: Any, error: BaseException | None = None) -> None:
            if error and not isinstance(error, NbdistError):
                error = NbdistError("".join(traceback.format_exception(error)))
            if number:
                self._send(-number, (value, error))

        def awaited(future: asyncio.Future[Any]) -> None:
            self._answering.discard(future)
            error = HungUp("the pool is stopped") if future.cancelled() else future.exception()
            answer(None if error else future.result(), error)

        try:
            name, args = pickle.loads(data)
            value = self.handlers[name](*args)
        except Exception as error:
            if not number:
                loop = asyncio.get_running_loop()
                loop.call_exception_handler({"message": "nbdist failed", "exception": error})
            return answer(None, error)
        if not inspect.isawaitable(value):
            return answer(value)
        self._answering.add(future := asyncio.ensure_future(value))
        return future.add_done_callback(awaited)


async def _says(reader: asyncio.StreamReader, secret: str) -> bool:
    try:
        said = await asyncio.wait_for(reader.readexactly(len(secret)), _GREETING_SECONDS)
    except (OSError, asyncio.IncompleteReadError, asyncio.TimeoutError):
        return False
    return hmac.compare_digest(said, secret.encode())
