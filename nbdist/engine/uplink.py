"""How a rank speaks: through a socket to its keeper, which also reads its fd 1 and fd 2."""

from __future__ import annotations

import os
import pickle
import socket
import threading
from typing import TypeVar, cast

from nbdist.engine.interrupts import Interrupts
from nbdist.wire.messages import Event, Reply, Request
from nbdist.wire.sockets import HEADER, IN_ORDER, QUESTION

T = TypeVar("T")


class Uplink:
    def __init__(self, fd: int, interrupts: Interrupts) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._interrupts = interrupts
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def send(self, event: Event, kind: int = IN_ORDER) -> None:
        if os.getpid() != self._pid:  # A forked worker would garble the rank's own messages.
            return
        data = pickle.dumps(event, protocol=5)
        with self._interrupts.deferred(), self._lock:
            self._socket.sendall(HEADER.pack(len(data), kind) + data)
            if kind == IN_ORDER:
                self._socket.recv(1)

    def ask_keeper(self, request: Request[T]) -> T:
        data = pickle.dumps(request)
        with self._interrupts.deferred(), self._lock, self._socket.makefile("rb") as answers:
            self._socket.sendall(HEADER.pack(len(data), QUESTION) + data)
            reply: Reply = pickle.load(answers)
        if reply.error:
            raise OSError(f"the keeper failed with {reply.error.strip().splitlines()[-1]}")
        return cast(T, reply.value)
