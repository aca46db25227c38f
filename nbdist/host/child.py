"""A rank's process, as its keeper sees it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from nbdist.host.chatter import Decoder
from nbdist.host.preparation import own_address
from nbdist.wire.launch import RUNNING_ITEM, HostSpec, RankSpec
from nbdist.wire.messages import Died, Logs, Printed, Reply, Request
from nbdist.wire.sockets import EVENT, HEADER, IN_ORDER, QUESTION

# Forking a keeper that has imported torch starts a rank in milliseconds. Only Linux allows it.
FORKS = sys.platform == "linux"
_PIPE_BYTES = 1 << 20
_READ_BYTES = 1 << 16  # For a larger buffer, each read would map fresh memory.
_TAIL_CHARACTERS = 4000
_TELL_SECONDS = 3


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))
    return {fd for fd in listed if os.path.exists(f"/dev/fd/{fd}")}


class Child:
    """Starts the rank, and hands each event of it to `relay` in the order it happened."""

    def __init__(
        self,
        host: HostSpec,
        spec: RankSpec,
        keep: Collection[int],
        relay: Callable[[bytes], None],
        answer: Callable[[Request[Any]], Reply],
    ) -> None:
        self._relay = relay
        self._answer = answer
        self._tail = ""
        self._unread = bytearray()
        self.events, theirs = socket.socketpair()
        (out, their_out), (err, their_err), (logs, their_logs) = os.pipe(), os.pipe(), os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        # For the item that it runs, then the Python stack of a crash. Read only after a death.
        self._crashes = tempfile.TemporaryFile(buffering=0, dir=host.folder)  # noqa: SIM115
        self._crashes.write(RUNNING_ITEM.pack(-1))
        their_crashes = os.dup(self._crashes.fileno())
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(their_out, 1)
            os.dup2(their_err, 2)
            _become_rank(
                host, spec, (theirs.fileno(), their_lifeline, their_crashes, their_logs), keep
            )
        theirs.close()
        for fd in (their_out, their_err, their_logs, their_lifeline, their_crashes):
            os.close(fd)
        self.pipes = {out: "stdout", err: "stderr", logs: "logs"}
        self._decoders = {out: Decoder(), err: Decoder()}
        self.events.setblocking(False)
        self._readable = select.poll()
        for fd in self.pipes:
            self._readable.register(fd, select.POLLIN)
            with contextlib.suppress(OSError, AttributeError):  # A small pipe is only slower.
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def relay_output(self) -> None:
        for fd, _ in self._readable.poll(0):
            stream, data = self.pipes[fd], os.read(fd, _PIPE_BYTES)
            if not data:
                del self.pipes[fd]
                self._readable.unregister(fd)
                os.close(fd)
            elif stream == "logs":  # This read has emptied the pipe, so its entries are whole.
                self._relay(pickle.dumps(Logs(data)))
            elif text := self._decoders[fd].decode(data):
                self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
                self._relay(pickle.dumps(Printed(stream, text)))

    def relay_events(self) -> bool:
        """False once the rank has closed its end."""
        while True:
            try:
                data = self.events.recv(_READ_BYTES)
            except BlockingIOError:
                return True
            except ConnectionError:
                return False
            if not data:
                return False
            self._unread += data
            self._relay_complete_events()
            if len(data) < _READ_BYTES:  # Asking again would only raise.
                return True

    def _relay_complete_events(self) -> None:
        while len(self._unread) >= HEADER.size:
            size, kind = HEADER.unpack_from(self._unread)
            end = HEADER.size + size
            if len(self._unread) < end:
                return
            data = bytes(self._unread[HEADER.size : end])
            del self._unread[:end]
            if kind == QUESTION:
                self._tell(pickle.dumps(self._answer(pickle.loads(data))))
                continue
            if kind != EVENT:
                self.relay_output()
            self._relay(data)
            if kind == IN_ORDER:
                self._tell(b".")

    def _tell(self, data: bytes) -> None:
        """The rank is reading, unless it has died or been paused."""
        self.events.settimeout(_TELL_SECONDS)
        with contextlib.suppress(OSError):
            self.events.sendall(data)
        self.events.setblocking(False)

    def end(self) -> None:
        """Ask the rank to end as a script does."""
        with contextlib.suppress(OSError):
            os.write(self._lifeline, b".")

    def kill(self) -> None:
        """End the rank and its process group, which holds its workers."""
        for send in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)

    def bury(self, status: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.relay_events()
        self.relay_output()
        with self._crashes:
            self._crashes.seek(0)
            (item,) = RUNNING_ITEM.unpack(self._crashes.read(RUNNING_ITEM.size))
            stack = self._crashes.read(_PIPE_BYTES).decode(errors="replace")
        code = os.waitstatus_to_exitcode(status)
        self._relay(pickle.dumps(Died(code, self._tail, stack, None if item < 0 else item)))
        self.events.close()
        for fd in (*self.pipes, self._lifeline):
            os.close(fd)


def _become_rank(
    host: HostSpec, spec: RankSpec, own: tuple[int, ...], keep: Collection[int]
) -> NoReturn:
    """Never returns, so nothing of the keeper's is finalized in the rank."""
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for fd in open_descriptors() - {0, 1, 2, *own, *keep}:
            os.close(fd)
        if FORKS:
            from nbdist.engine.main import main

            main(host, spec, own_address(host), *own)
        else:
            for fd in own:
                os.set_inheritable(fd, True)
            arguments = pickle.dumps((host, spec, own_address(host), *own)).hex()
            command = [sys.executable, "-u", "-m", "nbdist.engine.main"]
            os.execve(sys.executable, command, {**os.environ, "NBDIST_RANK": arguments})
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)
