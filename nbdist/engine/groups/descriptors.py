"""The file descriptors that groups use, and that torch does not show."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import socket

from nbdist.errors import NbdistError
from nbdist.wire.launch import Address

_SPARE = 16  # A group's own listener and event loop, and files that are open for a moment.
_libc = ctypes.CDLL(None)


def require(peers: int) -> None:
    """gloo and the store end the whole process if they cannot accept a connection."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(peers + _SPARE):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise NbdistError(
                f"it has run out of file descriptors ({error.strerror}; the limit is {_limit()}). "
                "Close some files there, or raise the limit with resource.setrlimit"
            ) from None


def hang_up_on(address: Address) -> None:
    """Shut down this process's connections to a server, which fails whoever waits on one.

    Closing the server would not do. It may be paused or cut off, and workers that were forked from
    its process keep its sockets open.
    """
    host, port = socket.inet_aton(address[0]), address[1].to_bytes(2, "big")
    for fd in _open_now():
        # Through libc, since a socket object would apply the default timeout to any descriptor.
        peer, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
        if _libc.getpeername(fd, peer, ctypes.byref(size)) == 0 and peer.raw[2:4] == port:
            ipv4, mapped_to_ipv6 = peer.raw[4:8], peer.raw[20:24]
            if host in (ipv4, mapped_to_ipv6):
                _libc.shutdown(fd, socket.SHUT_RDWR)


def _open_now() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/dev/fd")]
    except OSError:  # Listing takes a descriptor, and all are in use.
        return list(range(_limit()))


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
