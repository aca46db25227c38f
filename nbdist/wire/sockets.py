"""Our own sockets on the controller's queues, and the framing between a rank and its keeper."""

from __future__ import annotations

import struct
from typing import Any

import zmq

from nbdist.wire.launch import SILENCE_SECONDS

HEADER = struct.Struct("!IB")  # The size of what follows, and one of these:
EVENT = 0
AFTER_OUTPUT = 1  # It comes after what was printed before it.
IN_ORDER = 2  # And before what follows, so the rank waits for a dot.
QUESTION = 3  # The rank waits for the answer.
SOURCE = struct.Struct("!i")  # Ends a keeper's message. Each frame would be encrypted on its own.
KEEPER = -1  # Stands where a rank's number does, in a keeper's own events.
_MORE, _READABLE = int(zmq.SNDMORE), int(zmq.POLLIN)  # Combining zmq's enums is slower than a send.


def connect(
    context: zmq.Context[Any], info: dict[str, Any], queue: str, address: bytes
) -> zmq.Socket[Any]:
    """An encrypted socket that others reach as `address`. It notices a link that falls silent."""
    socket: zmq.Socket[Any] = context.socket(zmq.DEALER)
    socket.identity = address
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    socket.reconnect_ivl = 20
    # On loopback a dead peer closes the link. One that is only paused must not cost the ranks.
    if info["interface"] != "tcp://127.0.0.1":
        socket.heartbeat_ivl = 2000
        socket.heartbeat_timeout = SILENCE_SECONDS * 1000
    socket.curve_serverkey = info["curve_serverkey"].encode()
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.connect(f"{info['interface']}:{info[queue]}")
    return socket


def send(socket: zmq.Socket[Any], address: bytes, data: bytes) -> None:
    socket.send(address, _MORE)
    socket.send(data)


def has_message(socket: zmq.Socket[Any]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _READABLE)
